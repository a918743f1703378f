//! Runs a model's call under `torch.no_grad()`.

use vramscope_ledger::{Place, Process, Routine, Site};

use super::Patch;
use crate::case::Case;
use crate::libraries::torch::may_reach_backward;

/// The user's line that calls the model in which a site lies.
pub fn model_call<'a>(case: &Case<'a>, site: &Site) -> Option<Place<'a>> {
    let call = site.call.filter(|call| call.routine == Routine::Forward)?;
    case.ledger.code.places(call.caller).find(|place| place.is_users)
}

/// It is given only if no backward pass used anything that the statement saved, whoever called it.
pub fn patch<'a>(case: &'a Case, process: &Process, site: &Site) -> Option<Patch<'a>> {
    let call = model_call(case, site)?;
    let statement = case.statement_on(call)?;
    let header = format!("with {}.no_grad():", statement.source.imported_as("torch")?);
    let lines = statement.line()..=statement.last_line();
    let is_under = |other: &&Site| {
        case.ledger
            .code
            .places(other.stack)
            .any(|place| place.file == call.file && lines.contains(&place.line))
    };
    let mut under = process.heaps.iter().flat_map(|heap| &heap.sites).filter(is_under);
    // After a failure, the pass that would have used it may have been still to come.
    let may_be_awaited =
        !case.has_finished(process) && statement.targets().any(|result| may_reach_backward(result, false));
    if may_be_awaited || under.any(|other| other.in_backward || other.used > 0) {
        return None;
    }
    // A pass that keeps its graph frees nothing, and so leaves no trace of what it used.
    let keeps_graphs = process.backward_sites.values().any(|pass| pass.retain_graph);
    let is_settled = case.has_finished(process)
        || (process.backwards == 0
            && case.calls("backward").is_empty()
            && process.census.optimizers.is_empty());
    Patch::new(vec![(statement, statement.put_under(&header)?)], is_settled && !keeps_graphs)
}
