//! Edits that make less of a model's output at a time.

use vramscope_libraries::{diffusers, transformers};
use vramscope_source::{Access, Node};

use super::Editor;
use crate::changes::sliced_decoding::SlicedDecoding;
use crate::changes::used_logits::UsedLogits;

pub fn slice_decoding(
    editor: &mut Editor,
    SlicedDecoding { module, tiles, slices, .. }: &SlicedDecoding,
) -> Option<()> {
    let invocation = editor.invocation(*module)?;
    let named = editor.end_of_setup(invocation)?;
    let attribute = editor.attribute_for(invocation, *module);
    let switches = [
        slices.then_some(diffusers::names::ENABLE_SLICING),
        tiles.then_some(diffusers::names::ENABLE_TILING),
    ]
    .into_iter()
    .flatten();
    let lines: Vec<String> =
        switches.map(|method| format!("{}{attribute}.{method}()", named.expression)).collect();
    editor.insert_after(named.after, &lines.join("\n"))
}

/// Only where every use of the logits takes the last position.
pub fn keep_used_logits(editor: &mut Editor, change: &UsedLogits) -> Option<()> {
    let call = editor.invocation(change.head)?.call;
    takes_last_position(call.node, false)
        .then(|| editor.set_keyword(call, transformers::names::LOGITS_KEPT, "1"))?
}

/// `value` is the model's output, or its logits.
fn takes_last_position(value: Node, is_logits: bool) -> bool {
    match value.access() {
        Access::Attribute("logits", None) if !is_logits => {
            value.selection().is_some_and(|it| takes_last_position(it, true))
        }
        Access::Attribute("past_key_values" | "hidden_states", None) => !is_logits,
        Access::Index(_) if is_logits => {
            let indices = value.selection().map_or(Vec::new(), Node::indices);
            matches!(indices[..], [rows, position, ..] if rows.text() != "..." && position.text() == "-1")
        }
        Access::Whole => {
            let assignment =
                value.statement().and_then(Node::assignment).filter(|&(_, given)| given == value);
            assignment.and_then(|(target, _)| target.variable()).is_some_and(|variable| {
                let mut reads = variable.references.iter().filter(|it| it.is_read()).peekable();
                variable.writes.len() == 1
                    && reads.peek().is_some()
                    && reads.all(|&read| takes_last_position(read, is_logits))
            })
        }
        _ => false,
    }
}
