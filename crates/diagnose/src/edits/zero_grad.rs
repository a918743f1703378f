//! Drops gradients as soon as the optimizer has used them.
//!
//! It applies where one block clears the gradients, runs a backward pass and steps, in that order. The block's next
//! turn would drop them unused, so an optimizer sees no difference. Other code may read `.grad` in between, which is
//! not ruled out, so the edit is never safe.

use vramscope_ledger::Process;
use vramscope_source::{Call, Node};

use super::{Patch, Unproved};
use crate::case::Case;

/// The calls of one turn of training that clears its gradients first.
#[derive(Clone, Copy)]
pub struct LateClearing<'a> {
    pub zero_grad: Call<'a>,
    pub step: Node<'a>,
}

impl LateClearing<'_> {
    pub fn statement(&self) -> String {
        let owner = self.zero_grad.receiver().map_or("optimizer", Node::text);
        format!("{owner}.zero_grad(set_to_none=True)")
    }
}

/// One for each of the process's lines that write gradients. Empty unless all of them are of this shape.
pub fn find<'a>(case: &'a Case, process: &Process) -> Vec<LateClearing<'a>> {
    let passes = process.backward_sites.iter().filter(|(_, pass)| pass.accumulates);
    let each = passes.map(|(&stack, _)| case.statements_on(stack).find_map(|pass| around(case, pass)));
    let mut found: Vec<LateClearing> = each.collect::<Option<_>>().unwrap_or_default();
    found.sort_by_key(|it| it.step.line());
    found.dedup_by_key(|it| it.step);
    found
}

fn around<'a>(case: &'a Case, pass: Node<'a>) -> Option<LateClearing<'a>> {
    let beside = |name| case.calls(name).into_iter().filter(move |call| call.node.scope() == pass.scope());
    let zero_grad = beside("zero_grad").rfind(|call| call.node.precedes(pass))?;
    let owner = zero_grad.receiver()?.text();
    let runs_with_it = |call: &Call| {
        call.node.loop_statements().eq(zero_grad.node.loop_statements())
            && call.node.guards().eq(zero_grad.node.guards())
    };
    let steps: Vec<Call> =
        beside("step").filter(|call| pass.precedes(call.node)).filter(runs_with_it).collect();
    // A gradient scaler takes the optimizer as its argument, and a model may be cleared in the optimizer's place.
    let names_owner =
        |call: &&Call| call.receiver().into_iter().chain(call.arguments()).any(|it| it.text() == owner);
    let step = steps.iter().find(names_owner).or(steps.last())?.node.statement()?;
    Some(LateClearing { zero_grad, step })
}

pub fn after_steps<'a>(clearings: &[LateClearing<'a>]) -> Option<Patch<'a>> {
    let change = |it: &LateClearing<'a>| Some((it.step, it.step.insert_after(&it.statement())?));
    Patch::new(clearings.iter().map(change).collect::<Option<_>>()?, Err(Unproved::DropsGradients))
}
