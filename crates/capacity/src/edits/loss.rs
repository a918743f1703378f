//! A loss that never has all the logits at once: by Liger's switch, or by a function that goes through them in chunks.

use vramscope_libraries::transformers;
use vramscope_source::{Call, Form, Node};

use super::trainer::Value;
use super::{Editor, only};
use crate::changes::chunked_loss::ChunkedLoss;
use crate::step::Label;

const FUNCTION: &str = "def {name}(head, hidden, targets, ignore_index=-100):
\t\"\"\"The mean cross entropy of `head(hidden)`, whose logits exist for one chunk of tokens at a time.\"\"\"
\tdef total(hidden, targets):
\t\treturn torch.nn.functional.cross_entropy(head(hidden).float(), targets, ignore_index=ignore_index, reduction=\"sum\")
\tchunks = zip(hidden.flatten(0, -2).chunk({chunks}), targets.flatten().chunk({chunks}))
\tlosses = [torch.utils.checkpoint.checkpoint(total, *chunk, use_reentrant=False) for chunk in chunks]
\treturn sum(losses) / (targets != ignore_index).sum()

";
/// Methods that only give the logits the shape and type that the loss takes.
const RESHAPING: [&str; 5] = ["view", "reshape", "flatten", "float", "contiguous"];

pub fn edit(editor: &mut Editor, change: &ChunkedLoss) -> Option<()> {
    by_hand(editor, change.chunks).or_else(|| {
        editor
            .requires("liger_kernel")
            .filter(|()| change.has_librarys_loss && editor.is_under_transformers())?;
        editor.set_argument(transformers::names::FUSED_LOSS, Value::On)
    })
}

fn by_hand(editor: &mut Editor, chunks: u64) -> Option<()> {
    let stack = editor.largest(|tensor| tensor.is(Label::Logits) && tensor.is_forward())?.stack;
    let scope = editor.statements(stack).first()?.scope();
    let loss = only(editor.calls("cross_entropy").into_iter().filter(|call| call.node.scope() == scope))?;
    let [logits, targets] = loss.arguments()[..] else { return None };
    let options: String = loss
        .keywords()
        .iter()
        .map(|&(name, value)| (name == "ignore_index").then(|| format!(", {}", value.text())))
        .collect::<Option<_>>()?;
    let (head, made_in) = output_layer(logits)?;
    let heads = editor.job.model.heads();
    heads.iter().find(|&&(id, _)| editor.job.model.modules[id].name() == head.name())?;
    let (name, hidden) = (scope.source.unused_name("chunked_cross_entropy"), only(head.arguments())?);
    // The variable keeps its place in the code, and now holds the output layer's input.
    let hidden = match made_in {
        Some(variable) => {
            let renamed = scope.source.unused_name("hidden");
            editor.replace(variable, &renamed)?;
            editor.replace(head.node, hidden.text())?;
            renamed
        }
        None => hidden.text().into(),
    };
    editor.import(scope, "import torch.utils.checkpoint");
    let outermost = scope.source.root().statements().find(|it| it.contains(loss.node))?;
    editor.insert_before(
        outermost,
        &FUNCTION.replace("{name}", &name).replace("{chunks}", &chunks.to_string()),
    )?;
    editor.replace(
        loss.node,
        format!("{name}({}, {hidden}, {}{options})", head.callee()?.text(), targets.text()),
    )
}

/// The call that makes the logits, and the variable that holds them if there is one. Nothing else may read that.
fn output_layer(logits: Node) -> Option<(Call, Option<Node>)> {
    let mut node = logits;
    loop {
        match node.form() {
            Form::Call(call) if RESHAPING.contains(&call.name()?) => node = call.receiver()?,
            Form::Call(call) => return Some((call, None)),
            _ => break,
        }
    }
    let variable = node.variable()?;
    let is_private = variable.references.iter().all(|&it| !it.is_read() || logits.contains(it));
    match only(variable.values()?)?.form() {
        Form::Call(call) if is_private => Some((call, variable.writes.first().copied())),
        _ => None,
    }
}
