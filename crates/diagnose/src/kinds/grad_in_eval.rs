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
//! `vramscope fix` adds the `with`, if no backward pass used anything that the statement saved.

use std::rc::Rc;

use vramscope_ledger::{Heap, Process, Site};
use vramscope_report::{Percent, Role, Severity};
use vramscope_wire::census::Module;

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::edits::no_grad;
use crate::finding::Finding;
use crate::lines::{Label, Line, in_order};
use crate::scene::Scene;
use crate::thresholds::{WORTH_AN_ALARM, is_most};

/// The graph sets the peak if what was live with it is this share of the peak. Less will do if it is above training's.
const AT_THE_PEAK: f64 = 0.9;
const NEAR_THE_PEAK: f64 = 0.7;
/// Blocks of this many times a line's first size are not training's batches.
const LARGER_BATCH: u64 = 2;
/// To be a failure's cause, the activations are this much of what was live.
const OF_ALL_LIVE: Percent = Percent(20.0);

pub enum GradInEval<'a> {
    /// The graph was dropped unused. The same line may run for training too.
    Dropped { sets_peak: bool, also_trains: bool },
    /// The graph was in the way of this failure.
    InTheWay(Rc<Scene<'a>>),
}

pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    case.tensor_heaps().filter_map(|(process, heap)| in_heap(case, process, heap)).collect()
}

fn in_heap<'a>(case: &'a Case<'a>, process: &'a Process, heap: &Heap) -> Option<Finding<'a>> {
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
    let is_usually_unused = is_most(site.saved_in_vain, site.saved.saturating_sub(site.live_blocks));
    let exceeds_training = graph.live >= heap.peak_in_training + WORTH_AN_ALARM;
    // Graphs that wait in a queue for their pass need their gradients, even if some are dropped.
    if site.used_later > 0 || (!is_usually_unused && !exceeds_training) {
        return None;
    }
    let sets_peak =
        graph.live as f64 >= heap.peak as f64 * if exceeds_training { NEAR_THE_PEAK } else { AT_THE_PEAK };
    // Its graph is as large as any step's, and adds to the peak by lasting into the next.
    let is_skipped_step =
        !is_usually_unused && !graph.is_repeated && site.largest_block < LARGER_BATCH * site.first_block;
    let evidence = Evidence::GradInEval(GradInEval::Dropped { sets_peak, also_trains: !is_usually_unused });
    let severity = alarm_if(sets_peak && !is_skipped_step, wasted, Severity::Warning);
    Some(Finding {
        bytes: Some(graph.bytes),
        saves_bytes: Some(wasted),
        lines: in_order(lines(case, site)),
        processes: vec![process],
        patch: no_grad::patch(case, process, site),
        ..Finding::new(case, evidence, severity, case.device(heap))
    })
}

pub(crate) fn at_failure<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Option<Finding<'a>> {
    let activations = scene.failure.accounts.iter().filter(|account| account.role == Role::Activation);
    let site: &Site = &scene.heap.sites[activations.max_by_key(|account| account.bytes)?.site as usize];
    let bytes = scene.live_as(Role::Activation);
    // The backward pass might have been about to come. It was not, if this line's graphs never had one,
    // or the model was in eval() mode and none of them has had one yet.
    let consumed = site.saved.saturating_sub(site.saved_in_vain + site.most_blocks);
    let is_evaluation = consumed == 0
        && (site.saved_in_vain > 0 || (scene.failure.in_eval_mode && !trains_the_rest(scene.process)))
        && !scene.failure.oom.in_backward;
    (is_evaluation && bytes >= scene.shortfall() && OF_ALL_LIVE.is_reached(bytes, scene.failure.live)).then(
        || {
            let finding = Finding::of_failure(
                case,
                scene,
                Evidence::GradInEval(GradInEval::InTheWay(scene.clone())),
                bytes,
            );
            Finding {
                lines: in_order(lines(case, site).into_iter().chain(finding.lines.iter().cloned().map(Some))),
                saves_bytes: Some(bytes),
                patch: no_grad::patch(case, scene.process, site),
                ..finding
            }
        },
    )
}

/// A frozen backbone is put in eval mode while a prompt or an adapter is trained through it.
fn trains_the_rest(process: &Process) -> bool {
    let modules = || process.models.modules.values().map(|found| &found.module);
    let is_trained = |module: &Module| module.parameters.iter().any(|parameter| parameter.requires_grad);
    modules().next().is_some() && modules().all(|module| module.training || !is_trained(module))
}

/// The call of the model comes first, since the edit goes there.
fn lines<'a>(case: &Case<'a>, site: &Site) -> [Option<Line<'a>>; 3] {
    [
        no_grad::model_call(case, site).map(|place| Line::at(place, Label::GradientsEnabled)),
        Line::blamed(case, site.stack, Label::Saved),
        Line::caller(case, site.stack),
    ]
}
