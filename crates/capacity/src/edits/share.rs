//! The weight of each part's loss, where a hand-written loop runs its batch in parts.

use vramscope_source::{Access, Form, Node};

use super::Editor;
use super::inputs::{Holds, Input};

/// The label that PyTorch's losses leave out unless they are given another.
const USUAL_IGNORED: i64 = -100;

/// What a part's loss is multiplied by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weighting {
    /// Its share of the rows, for a mean.
    Rows,
    /// Nothing, for a sum.
    Sum,
    /// Its share of the labels that count. A causal language model does not predict the first of a row.
    /// `is_seen` says that the first batch had labels that do not count.
    Labels { ignored: i64, is_seen: bool, skips_first: bool },
}

pub struct Share {
    pub expression: String,
    /// A part may have none that count, and its mean is then NaN.
    pub counts_labels: bool,
}

/// No trial has shown the labels of a job that failed on a real card. Its loss may have padding among them.
fn weighting(editor: &Editor) -> Weighting {
    let has_labels = editor.largest(|tensor| tensor.operator.is_cross_entropy()).is_some();
    let skips_first = editor.job.model.library().is_some();
    let by_labels = Weighting::Labels { ignored: USUAL_IGNORED, is_seen: false, skips_first };
    let names_ignored = editor.project.modules().any(|source| !source.identifiers("ignore_index").is_empty());
    let is_usual = has_labels && !names_ignored;
    editor.project.weighting.unwrap_or(if is_usual { by_labels } else { Weighting::Rows })
}

/// A part's weight. The inner `None` is for a loss that needs none.
pub fn share(editor: &Editor, inputs: &[Input], kept: &[Node]) -> Option<Option<Share>> {
    let first = inputs.first()?;
    let calls = || kept.iter().flat_map(|it| it.statements()).flat_map(Node::calls);
    // A later batch may have padding, unless the labels are the tokens that the model embeds.
    let may_be_padded = inputs.len() > 1 || first.holds != Holds::Tensor;
    // The first step's counts can agree with a shift by chance, so something must be seen to shift the labels.
    let may_shift = editor.job.model.library().is_some()
        || editor.project.modules().any(|source| source.root().inwards().any(drops_first));
    let (ignored, slice) = match (weighting(editor), calls().find_map(|call| call.keyword("ignore_index"))) {
        (Weighting::Sum, _) => return Some(None),
        (Weighting::Labels { ignored, is_seen, skips_first }, _)
            if is_seen || ignored != USUAL_IGNORED || may_be_padded =>
        {
            (ignored.to_string(), if skips_first && may_shift { "[:, 1:]" } else { "" })
        }
        (_, Some(ignored)) => (ignored.text().into(), ""),
        (_, None) => {
            let expression = format!("{} / {}", first.rows(&first.part), first.rows(first.name));
            return Some(Some(Share { expression, counts_labels: false }));
        }
    };
    let passed = calls().find_map(|call| call.keyword("labels"));
    let labels =
        inputs.iter().find(|input| passed.is_some_and(|it| it.mentions(input.name))).or(inputs.last())?;
    let item = match (labels.holds, passed.map(|it| it.names().next().map(Node::access))) {
        (_, Some(Some(Access::Index(index)))) if labels.holds != Holds::Tensor => {
            format!("[{}]", index.text())
        }
        (Holds::Tensor, _) => String::new(),
        (Holds::Dict, _) => "[\"labels\"]".into(),
        (Holds::Sequence, _) => "[-1]".into(),
    };
    let count = |value: &str| format!("({value}{item}{slice} != {ignored}).sum()");
    let expression = format!("{} / {}", count(&labels.part), count(labels.name));
    Some(Some(Share { expression, counts_labels: true }))
}

/// As `labels[:, 1:]` and `labels[..., 1:]` do.
fn drops_first(node: Node) -> bool {
    let bounds = node.indices().last().and_then(|index| index.bounds());
    matches!(bounds, Some((Some(start), None)) if start.integer() == Some(1))
}

/// How the parts' values of a number in the loss make up the whole batch's.
#[derive(Clone, Copy)]
pub enum Term {
    Mean,
    Sum,
}

/// `None` if the variable is neither the loss nor a term of it. `varies` says whether a name's value differs from
/// part to part. A division by such a value makes a mean of two sums, as `total / count` does.
pub fn term_of_loss(
    name: &str,
    expression: Node,
    statements: &[Node],
    varies: &dyn Fn(Node) -> bool,
) -> Option<Term> {
    match expression.form() {
        Form::Name(own) if own == name => Some(Term::Mean),
        Form::Name(own) => {
            let assignments = statements.iter().flat_map(|it| it.statements()).filter_map(Node::assignment);
            let mut values =
                assignments.filter(|&(target, value)| target.text() == own && value.precedes(expression));
            values.find_map(|(_, value)| term_of_loss(name, value, statements, varies))
        }
        Form::Arithmetic(operands) => {
            let term =
                operands.iter().find_map(|&operand| term_of_loss(name, operand, statements, varies))?;
            let divides_by_count = expression.operation().is_some_and(|(_, operator, divisor)| {
                matches!(operator, "/" | "//") && divisor.names().any(varies)
            });
            Some(if divides_by_count { Term::Sum } else { term })
        }
        _ => None,
    }
}
