//! Has `torch.load` read a checkpoint onto the CPU.

use vramscope_ledger::Stack;
use vramscope_source::{Call, Form, Node};

use super::Patch;
use crate::case::Case;
use crate::libraries::torch::Cut;

/// The user's own call of `torch.load` on a stack. A library may make that call in their place.
pub fn call_on<'a>(case: &'a Case, stack: Stack) -> Option<Call<'a>> {
    let places: Vec<_> = case.ledger.code.places(stack).collect();
    let load = places.iter().rposition(|place| place.is_for(vramscope_libraries::Purpose::TorchLoad))?;
    let mut calls = case.statement_on(*places.get(load + 1)?)?.calls();
    calls.find(|call| {
        call.name() == Some("load")
            && call.receiver().is_none_or(|module| {
                module.text() == call.node.source.imported_as("torch").unwrap_or("torch")
            })
    })
}

pub fn onto_cpu(call: Call<'_>) -> Option<Patch<'_>> {
    let change = call.set_argument(1, "map_location", "\"cpu\"")?;
    Patch::new(vec![(call.node, change)], is_only_restored_from(call.node, true))
}

/// Whether all that becomes of a loaded value is to be copied into a model or an optimizer, or to give numbers.
fn is_only_restored_from(value: Node, may_be_named: bool) -> bool {
    let copies = |call: Call| call.name() == Some("load_state_dict") && call.keyword("assign").is_none();
    if value.calls_around().any(|call| copies(call) || Cut::Drop.is_made_by(call.node)) {
        return true;
    }
    let target = value.statement().and_then(Node::assignment).map(|(target, _)| target);
    let variable = target
        .filter(|target| may_be_named && matches!(target.form(), Form::Name(_)))
        .and_then(Node::variable);
    variable.is_some_and(|variable| {
        let is_harmless = |read: Node| is_only_restored_from(read, false);
        variable.reads().all(is_harmless)
    })
}
