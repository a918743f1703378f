//! The weight of each part's loss, where a hand-written loop runs its batch in parts.

use vramscope_source::{Access, Node};

use super::Editor;
use super::inputs::{Holds, Input};

/// The label that PyTorch's losses leave out unless they are given another.
const USUAL_IGNORED: i64 = -100;

/// What a part's loss is multiplied by.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Weighting {
    /// Its share of the rows, for a mean.
    #[default]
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

/// A part's weight. The inner `None` is for a loss that needs none.
pub fn share(editor: &Editor, inputs: &[Input], kept: &[Node]) -> Option<Option<Share>> {
    let first = inputs.first()?;
    let calls = || kept.iter().flat_map(|it| it.statements()).flat_map(Node::calls);
    // A later batch may have padding, unless the labels are the tokens that the model embeds.
    let may_be_padded = inputs.len() > 1 || first.holds != Holds::Tensor;
    // The first step's counts can agree with a shift by chance, so something must be seen to shift the labels.
    let may_shift = editor.job.model.library().is_some()
        || editor.project.modules().any(|source| source.text().contains("1:]"));
    let (ignored, slice) =
        match (editor.project.weighting, calls().find_map(|call| call.keyword("ignore_index"))) {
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
