//! Has `torch.load` read a checkpoint onto the CPU.
//!
//! The tensors then have the same values on another device. That is safe if all that becomes of them is to be copied
//! into a model or an optimizer by PyTorch's own `load_state_dict`, or to be read as numbers. On the way they may pass
//! through variables, containers and the user's functions.

use vramscope_ledger::Stack;
use vramscope_libraries::torch::calls::CUSTOMISES_LOADING;
use vramscope_source::flow::{Callee, Usage};
use vramscope_source::{Call, Form, Node, Use};

use super::analysis::{first_mention, flow};
use super::{Patch, Proof, Unproved, allow_only};
use crate::case::Case;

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

pub fn onto_cpu<'a>(case: &'a Case, call: Call<'a>) -> Option<Patch<'a>> {
    let change = call.set_argument(1, "map_location", "\"cpu\"")?;
    Patch::new(vec![(call.node, change)], prove(case, call))
}

fn prove<'a>(case: &'a Case, call: Call<'a>) -> Proof<'a> {
    let flow = flow(case)?;
    // The old argument is no longer evaluated.
    let old_calls = call.argument(1, "map_location").into_iter().flat_map(Node::calls);
    let has_effects = |call: &Call| call.name() != Some("device") && flow.callees(*call) != [Callee::Pure];
    if let Some(node) =
        old_calls.filter(has_effects).map(|call| call.node).next().or(first_mention(case, CUSTOMISES_LOADING))
    {
        return Err(Unproved::Used(Usage::Escapes, node));
    }
    allow_only(flow.uses(call.node, |_| true), |reached| match reached.usage {
        Usage::Restored => true,
        Usage::RestoredByUnknown => {
            case.sources.values().all(|source| source.functions("load_state_dict").is_empty())
                && matches!(reached.node.form(), Form::Call(call) if call.receiver().is_some_and(|it| is_model(case, it)))
        }
        _ => false,
    })
}

/// Whether a census found a model under this name, and nothing else is ever given the name.
fn is_model(case: &Case, receiver: Node) -> bool {
    let Some(name) = receiver.last_name() else { return false };
    let mut modules = case.ledger.processes.iter().flat_map(|process| process.models.modules.values());
    let bindings = receiver.source.references(name).into_iter().filter(|it| matches!(it.usage(), Use::Bound));
    bindings.count() <= 1 && modules.any(|found| found.module.name == name)
}
