//! Attention that never writes out its matrix: by a library's switch, or in place of the usual hand-written form.

use vramscope_libraries::transformers;
use vramscope_source::{Call, Form, Node};

use super::{Editor, only};
use crate::changes::efficient_attention::EfficientAttention;
use crate::step::Label;

pub fn edit(editor: &mut Editor, why: &EfficientAttention) -> Option<()> {
    let softmax = editor.largest(|tensor| tensor.is(Label::Attention) && tensor.is_forward())?;
    let statement = editor.statements(softmax.stack).first().copied();
    match why {
        EfficientAttention::NoKernelFits => None,
        EfficientAttention::SwitchIsOff(_) => {
            let eager = editor.project.modules().flat_map(|source| source.strings_with("eager"));
            let site = only(eager.filter(|it| {
                it.statement().is_some_and(|it| it.text().contains(transformers::names::ATTENTION))
            }))?;
            editor.replace(site, "\"sdpa\"")
        }
        EfficientAttention::WeightsAreReturned => {
            let statement = statement?;
            let call = only(statement.calls().filter(|call| call.arguments().len() == 3))?;
            let is_dropped = match (call.node.selection(), statement.assignment()) {
                (Some(selection), _) => selection.text().ends_with("[0]"),
                (None, Some((targets, _))) => {
                    targets.unpacked().get(1)?.variable()?.references.iter().all(|it| !it.is_read())
                }
                (None, None) => false,
            };
            is_dropped.then(|| editor.set_keyword(call, "need_weights", "False"))?
        }
        EfficientAttention::WrittenByHand => by_hand(editor, statement?),
    }
}

/// Follows `softmax(q @ k.T * scale, masked) @ v` back from its last product, through the variables on the way.
pub(super) fn by_hand<'e>(editor: &mut Editor<'e, '_>, statement: Node<'e>) -> Option<()> {
    let products = statement.scope().inwards().filter(|node| !node.precedes(statement));
    let (product, chain) = products.filter_map(|node| Some((node, Chain::before(node)?))).next()?;
    // The matrix goes, so nothing else may read it.
    let is_inside =
        |read: Node| product.contains(read) || chain.statements.iter().any(|it| it.contains(read));
    for statement in &chain.statements {
        let variable = statement.assignment()?.0.variable()?;
        let is_replaced =
            product.statement()?.assignment().is_some_and(|(target, _)| target.text() == variable.name);
        let mut reads =
            variable.references.iter().filter(|it| it.is_read() && !(is_replaced && product.precedes(**it)));
        reads.all(|&read| is_inside(read)).then(|| editor.take(*statement, statement.remove()))??;
    }
    let torch = editor.package(product, "torch")?;
    editor.replace(
        product,
        format!("{torch}.nn.functional.scaled_dot_product_attention({})", chain.arguments.join(", ")),
    )
}

struct Chain<'e> {
    /// The assignments that it goes through.
    statements: Vec<Node<'e>>,
    arguments: Vec<String>,
}

impl<'e> Chain<'e> {
    fn before(product: Node<'e>) -> Option<Chain<'e>> {
        let (weights, values) = matrix_product(product)?;
        let mut chain = Chain { statements: Vec::new(), arguments: Vec::new() };
        let mut node = chain.value_of(weights)?;
        if let Some(dropout) =
            as_call(node).filter(|call| call.name().is_some_and(|name| name.contains("drop")))
        {
            let layer = dropout.callee().filter(|it| it.text().starts_with("self."))?.text();
            chain.arguments.push(format!("dropout_p={layer}.p if self.training else 0.0"));
            node = chain.value_of(only(dropout.arguments())?)?;
        }
        let softmax = as_call(node).filter(|call| call.name() == Some("softmax"))?;
        let mut operands = softmax.arguments();
        softmax.keyword("dim").or_else(|| operands.pop()).filter(|it| it.text() == "-1")?;
        node = chain.value_of(operands.pop().or(softmax.receiver())?)?;
        if let Some(masking) = as_call(node).filter(|call| call.name() == Some("masked_fill")) {
            let [mask, filling] = masking.arguments()[..] else { return None };
            (filling.text().contains('-') && filling.text().contains("inf")).then_some(())?;
            chain.arguments.push(format!("attn_mask=~{}", mask.as_operand()));
            node = chain.value_of(masking.receiver()?)?;
        }
        let (scale, scores) = match node.operation() {
            Some((scores, "*", factor)) => (factor.text().into(), chain.value_of(scores)?),
            Some((scores, "/", divisor)) => {
                (format!("1 / {}", divisor.as_operand()), chain.value_of(scores)?)
            }
            _ => ("1.0".to_owned(), node),
        };
        let (queries, keys) = matrix_product(scores)?;
        chain.arguments.push(format!("scale={scale}"));
        chain.arguments.splice(0..0, [queries, untransposed(keys)?, values].map(|it| it.text().to_owned()));
        // The inputs are now read at the last product, so no statement on the way may give them new values.
        let first = chain.statements.last().copied().or(product.statement())?;
        let last = product.statement()?;
        let mut between = last.siblings().into_iter().filter(|it| first.precedes(*it) && it.precedes(last));
        between.all(|it| chain.statements.contains(&it)).then_some(chain)
    }

    /// For a variable, what the nearest statement before it in its block assigns.
    fn value_of(&mut self, node: Node<'e>) -> Option<Node<'e>> {
        let Form::Name(name) = node.form() else { return Some(node) };
        let own = node.statement()?;
        let statement = own
            .siblings()
            .into_iter()
            .rfind(|it| it.precedes(own) && it.names().any(|it| it.is_assigned() && it.text() == name))?;
        self.statements.push(statement);
        statement.assignment().filter(|(target, _)| target.text() == name).map(|(_, value)| value)
    }
}

fn as_call(node: Node) -> Option<Call> {
    if let Form::Call(call) = node.form() { Some(call) } else { None }
}

fn matrix_product(node: Node) -> Option<(Node, Node)> {
    match (node.operation(), as_call(node)) {
        (Some((left, "@", right)), _) => Some((left, right)),
        (_, Some(call)) if call.name() == Some("matmul") => match call.arguments()[..] {
            [left, right] => Some((left, right)),
            [right] => Some((call.receiver()?, right)),
            _ => None,
        },
        _ => None,
    }
}

fn untransposed(keys: Node) -> Option<Node> {
    match keys.form() {
        Form::Attribute(keys, "mT") => Some(keys),
        Form::Call(call) if call.name() == Some("transpose") => {
            let mut dimensions: Vec<&str> = call.arguments().into_iter().map(Node::text).collect();
            dimensions.sort();
            call.receiver().filter(|_| dimensions == ["-1", "-2"] || dimensions == ["2", "3"])
        }
        _ => None,
    }
}
