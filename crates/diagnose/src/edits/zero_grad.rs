//! Drops gradients as soon as the optimizer has used them.
//!
//! It applies where one block clears the gradients, runs a backward pass and steps, in that order. The block's next
//! turn would drop them unused, so an optimizer sees no difference. Other code may read `.grad` in between, which is
//! not ruled out, so the edit is never safe.

pub use vramscope_capacity::edits::LateClearing;
use vramscope_ledger::Process;

use super::{Patch, Unproved};
use crate::case::Case;

/// One for each of the process's lines that write gradients. Empty unless all of them are of this shape.
pub fn find<'a>(case: &'a Case, process: &Process) -> Vec<LateClearing<'a>> {
    let passes = process.backward_sites.iter().filter(|(_, pass)| pass.accumulates);
    let each = passes.map(|(&stack, _)| case.statements_on(stack).find_map(LateClearing::around));
    let mut found: Vec<LateClearing> = each.collect::<Option<_>>().unwrap_or_default();
    found.sort_by_key(|it| it.step.line());
    found.dedup_by_key(|it| it.step);
    found
}

pub fn after_steps<'a>(clearings: &[LateClearing<'a>]) -> Option<Patch<'a>> {
    let change = |it: &LateClearing<'a>| Some((it.step, it.clear_after_step()?));
    Patch::new(clearings.iter().map(change).collect::<Option<_>>()?, Err(Unproved::DropsGradients))
}
