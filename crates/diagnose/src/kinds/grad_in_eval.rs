//! Activations are saved for a backward pass that never comes.
//!
//! `model.eval()` does not turn gradients off. Without `torch.no_grad()` a forward pass keeps every
//! layer's activations until its result is dropped.
//!
//! ```python
//! with torch.no_grad():
//!     error = loss_fn(model(x), y)
//! ```
//!
//! It is reported when a graph is dropped with no backward pass, and it set the process's peak or was
//! in the way when an allocation failed. If training's own peak is as high, or a training step was
//! only skipped, it is a note.
//!
//! [`vramscope fix`](../fix.md) adds the `with`, if no backward pass used anything that the statement saved.

use vramscope_ledger::{Heap, Process, Site};
use vramscope_report::{Bytes, Finding, Kind, Location, Role, Severity};
use vramscope_wire::census::Module;

use crate::case::{Case, alarm_if, distinct, pids};
use crate::edits::{no_grad, with_fix};
use crate::scene::Scene;
use crate::thresholds::{WORTH_AN_ALARM, is_most};

const FIX: &str = "run this forward pass under `with torch.no_grad():` or torch.inference_mode(); model.eval() alone does not turn gradients off";
const FIX_BESIDE_TRAINING: &str = "this line also trains: run it under `with torch.set_grad_enabled(training):`, which is no_grad for \
     evaluation. If a step skips its backward pass, `del` its loss and outputs before the next one starts";

/// The graph sets the peak if what was live with it is this share of the peak. Less will do if it is above training's.
const AT_THE_PEAK: f64 = 0.9;
const NEAR_THE_PEAK: f64 = 0.7;
/// Blocks of this many times a line's first size are not training's batches.
const LARGER_BATCH: u64 = 2;
/// To be a failure's cause, the activations are one part in this many of what was live.
const OF_ALL_LIVE: u64 = 5;

pub fn check<'a>(case: &'a Case<'a>) -> Vec<Finding> {
    case.tensor_heaps().filter_map(|(process, heap)| in_heap(case, process, heap)).collect()
}

fn in_heap(case: &Case, process: &Process, heap: &Heap) -> Option<Finding> {
    let graph = &heap.unused_graph;
    // Without gradients a layer still needs its input and its output.
    let wasted = graph.bytes.saturating_sub(graph.largest);
    let (&lead, _) = graph
        .by_site
        .iter()
        .max_by_key(|&(site, bytes)| (bytes, site))
        .filter(|_| wasted >= WORTH_AN_ALARM)?;
    let site = &heap.sites[lead as usize];
    // A training step that is skipped now and then drops its graph too.
    let is_its_habit = is_most(site.saved_in_vain, site.saved.saturating_sub(site.live_blocks));
    let exceeds_training = graph.live >= heap.peak_in_training + WORTH_AN_ALARM;
    // Graphs that wait in a queue for their pass need their gradients, even if some are dropped.
    if site.used_later > 0 || (!is_its_habit && !exceeds_training) {
        return None;
    }
    let sets_peak =
        graph.live as f64 >= heap.peak as f64 * if exceeds_training { NEAR_THE_PEAK } else { AT_THE_PEAK };
    // Its graph is as large as any step's, and adds to the peak by lasting into the next.
    let is_skipped_step =
        !is_its_habit && !graph.is_repeated && site.largest_block < LARGER_BATCH * site.first_block;
    let effect = if sets_peak { ", and that sets the peak" } else { "; the peak is elsewhere" };
    let summary = format!(
        "{} on {}{} is saved for a backward pass that never comes{effect}",
        Bytes(graph.bytes),
        case.device(heap),
        case.in_whom(&[process])
    );
    let finding = Finding {
        device: Some(case.device(heap)),
        bytes: Some(graph.bytes),
        locations: locations(case, site),
        saves_bytes: Some(wasted),
        pids: pids(&[process]),
        ..Finding::new(
            Kind::GradInEval,
            alarm_if(sets_peak && !is_skipped_step, wasted, Severity::Warning),
            summary,
        )
    };
    let fix = if is_its_habit { FIX } else { FIX_BESIDE_TRAINING };
    Some(with_fix(case, finding, fix, no_grad::patch(case, process, site)))
}

pub fn at_failure(case: &Case, scene: &Scene) -> Option<Finding> {
    let activations = scene.failure.accounts.iter().filter(|account| account.role == Role::Activation);
    let site: &Site = &scene.heap.sites[activations.max_by_key(|account| account.bytes)?.site as usize];
    let bytes = scene.live_as(Role::Activation);
    // The backward pass might have been about to come. It was not, if this line's graphs never had one,
    // or the model was in eval() mode and none of them has had one yet.
    let consumed = site.saved.saturating_sub(site.saved_in_vain + site.most_blocks);
    let is_evaluation = consumed == 0
        && (site.saved_in_vain > 0 || (scene.failure.in_eval_mode && !trains_the_rest(scene.process)))
        && !scene.failure.oom.in_backward;
    (is_evaluation && bytes >= scene.shortfall() && bytes * OF_ALL_LIVE >= scene.failure.live).then(|| {
        let why =
            format!(" while {} was saved for a backward pass, in what looks like evaluation", Bytes(bytes));
        let finding = scene.finding(case, Kind::GradInEval, &why, bytes);
        let locations = locations(case, site).into_iter().chain(finding.locations.clone()).map(Some);
        let finding = Finding { locations: distinct(locations), saves_bytes: Some(bytes), ..finding };
        with_fix(case, finding, FIX, no_grad::patch(case, scene.process, site))
    })
}

/// A frozen backbone is put in eval mode while a prompt or an adapter is trained through it.
fn trains_the_rest(process: &Process) -> bool {
    let modules = || process.models.modules.values().map(|found| &found.module);
    let is_trained = |module: &Module| module.parameters.iter().any(|parameter| parameter.requires_grad);
    modules().next().is_some() && modules().all(|module| module.training || !is_trained(module))
}

/// The call of the model comes first, since the edit goes there.
fn locations(case: &Case, site: &Site) -> Vec<Location> {
    distinct([
        no_grad::model_call(case, site).map(|place| case.at(place, "runs with gradients enabled")),
        case.blame(site.stack, "saved here"),
        case.caller(site.stack),
    ])
}
