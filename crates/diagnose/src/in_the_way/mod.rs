//! Where a job did not fit, finds what it held at that moment and had no need of. That cure comes before any other.

mod gradients;
mod models;

use std::rc::Rc;

use vramscope_ledger::{Account, Holder, Routine};
use vramscope_libraries::Purpose;
use vramscope_libraries::torch;
use vramscope_report::{Percent, Role};
use vramscope_source::{Future, Node, Use};
use vramscope_wire::Space;

use crate::case::Case;
use crate::edits::{Patch, load, release};
use crate::finding::Finding;
use crate::holders::{Held, shortened};
use crate::kinds::Evidence;
use crate::lines::{self, Label, Line};
use crate::scene::Scene;
use crate::unused::{self, Unused};

/// Less than this much of what was live is not worth the user's first look.
const WORTH_NAMING: Percent = Percent(10.0);

pub enum Needless<'a> {
    /// A checkpoint on the GPU, beside the model. `edited` is the call that would read it onto the CPU.
    Checkpoint { edited: Option<String>, failed_while_loading: bool },
    /// The variable of this name holds tensors on the GPU, which `load_state_dict` copies.
    LoadedState { name: &'a str, bytes: u64 },
    /// These variables' old values stay alive while this line runs. `release` is the statement that frees them.
    OldValues { names: Vec<&'a str>, bytes: u64, line: u32, release: String },
    /// Training's gradients, in a phase that only runs the model. Each statement drops some, after its line.
    SpentGradients { bytes: u64, clearings: Vec<(String, u32)> },
    /// FSDP keeps whole gradients under `no_sync`. Sharding them would save so much.
    UnshardedGradients { bytes: u64, how: SkipsSync },
    /// The DDP wrapper of this name keeps its buckets, though its model has left the device.
    Buckets { name: &'a str, bytes: u64 },
    /// A model that does not run from this line on, or not until that statement is over.
    IdleModel { expression: String, bytes: u64, line: u32, runs_again: bool },
    /// The frames before a graph break at this line keep variables that the function deletes after it.
    GraphBreak { line: u32 },
}

/// How the user keeps FSDP from reducing gradients.
#[derive(Clone, Copy, PartialEq)]
pub enum SkipsSync {
    NoSync,
    /// `set_requires_gradient_sync`
    Flag,
    /// accelerate's `accumulate`
    Accumulate,
}

struct Found<'a> {
    needless: Needless<'a>,
    /// What letting go saves, where that is known.
    bytes: Option<u64>,
    holder: Option<Held<'a>>,
    line: Option<Line<'a>>,
    patch: Option<Patch<'a>>,
}

/// The finding for a job that did not fit, with any needless memory's line, holder and edit.
pub(crate) fn finding<'a>(
    case: &'a Case<'a>,
    scene: &Rc<Scene<'a>>,
    evidence: impl FnOnce(Option<Needless<'a>>) -> Evidence<'a>,
) -> Finding<'a> {
    let plain = |needless| Finding::of_failure(case, scene, evidence(needless), scene.failure.live);
    let found = second_copy(case, scene)
        .or_else(|| loaded_state(case, scene))
        .or_else(|| gradients::spent(case, scene))
        .or_else(|| gradients::unsharded(case, scene))
        .or_else(|| graph_break(case, scene))
        .or_else(|| models::buckets(case, scene))
        .or_else(|| old_value(case, scene))
        .or_else(|| models::idle(case, scene));
    match found {
        Some(Found { needless, bytes, holder, line, patch }) => {
            let mut finding = Finding { saves_bytes: bytes, holder, patch, ..plain(Some(needless)) };
            lines::insert(&mut finding.lines, 1, line);
            finding
        }
        None => plain(None),
    }
}

/// Whether what another phase left takes more than the idle cache does, and so is the better cause.
pub(crate) fn outweighs_cache<'a>(case: &'a Case<'a>, scene: &Scene<'a>) -> bool {
    let found = gradients::spent(case, scene)
        .or_else(|| gradients::unsharded(case, scene))
        .or_else(|| models::buckets(case, scene))
        .or_else(|| models::idle(case, scene));
    found.is_some_and(|found| found.bytes > Some(scene.idle().max(scene.shortfall())))
}

/// A checkpoint that is read onto the device, beside the model that it is to be copied into.
fn second_copy<'a>(case: &'a Case, &Scene { process, failure, .. }: &Scene) -> Option<Found<'a>> {
    let sites = &process.heaps[failure.heap].sites;
    let is_loaded = |site: u32| sites[site as usize].call.is_some_and(|call| call.routine == Routine::Load);
    let (weights, others): (Vec<&Account>, Vec<&Account>) =
        failure.accounts.iter().partition(|account| account.role == Role::Parameter);
    let loaded: Vec<&Account> =
        others.into_iter().filter(|account| is_loaded(account.site) && account.role == Role::Other).collect();
    let bytes: u64 = loaded.iter().map(|account| account.bytes).sum();
    let is_loading = case.ledger.code.passes_through(failure.stack, Purpose::Serialization);
    let stack =
        loaded.iter().max_by_key(|account| account.bytes).map(|account| sites[account.site as usize].stack);
    let stack = if is_loading {
        failure.stack
    } else {
        stack.filter(|_| WORTH_NAMING.is_reached(bytes, failure.live))?
    };
    let call = load::call_on(case, stack);
    let is_restored_from = !case.calls("load_state_dict").is_empty();
    if failure.oom.space == Space::Cpu || weights.is_empty() || call.is_none() || !is_restored_from {
        return None;
    }
    let patch = call.and_then(|call| load::onto_cpu(case, call));
    let edited = patch.as_ref().and_then(Patch::quote);
    Some(Found {
        needless: Needless::Checkpoint { edited, failed_while_loading: is_loading },
        bytes: Some(bytes + if is_loading { failure.oom.requested } else { 0 }),
        holder: None,
        line: call.map(|call| Line::of(case, call.node, Label::LoadsOntoGpu)),
        patch,
    })
}

/// A state that was put together on the device, where the job failed while `load_state_dict` copied it.
fn loaded_state<'a>(case: &'a Case, &Scene { process, failure, .. }: &Scene<'a>) -> Option<Found<'a>> {
    let mut calls = case.statements_on(failure.stack).flat_map(Node::calls);
    let call = calls.find(|call| call.name() == Some("load_state_dict"))?;
    let given = *call.arguments().first().filter(|_| failure.oom.space != Space::Cpu)?;
    let given_holder = |account: &Account| {
        let site = &process.heaps[failure.heap].sites[account.site as usize];
        let is_given =
            |holder: &&Holder| holder.path.root.variable().is_some_and(|name| given.mentions(name));
        let holder = site.holders.iter().find(is_given).filter(|_| account.role == Role::Other)?;
        Some((account.bytes.min(holder.bytes), holder, site.stack))
    };
    let state: Vec<_> = failure.accounts.iter().filter_map(given_holder).collect();
    let bytes = state.iter().map(|&(bytes, ..)| bytes).sum();
    let (_, largest, made_at) = state.into_iter().max_by_key(|&(bytes, ..)| bytes)?;
    let name = largest.path.root.variable().filter(|_| WORTH_NAMING.is_reached(bytes, failure.live))?;
    Some(Found {
        needless: Needless::LoadedState { name, bytes },
        bytes: Some(bytes),
        holder: Some(shortened(case, &largest.path)),
        line: Line::blamed(case, made_at, Label::MakesState),
        patch: None,
    })
}

/// `torch.compile` runs what follows a graph break in a new frame, under the frame of what came before.
fn graph_break<'a>(case: &'a Case, &Scene { failure, .. }: &Scene<'a>) -> Option<Found<'a>> {
    let resumed = case.ledger.code.places(failure.stack).filter_map(|place| {
        let source = case.sources.get(place.file)?;
        source.statement_at(torch::graph_break_line(place.function)?)
    });
    let at = resumed.last()?;
    let deletes =
        |node: Node| at.precedes(node) && node.variable().is_some() && matches!(node.usage(), Use::Deleted);
    at.scope().inwards().any(deletes).then(|| Found {
        needless: Needless::GraphBreak { line: at.line() },
        bytes: None,
        holder: None,
        line: Some(Line::of(case, at, Label::BreaksGraph)),
        patch: None,
    })
}

/// Variables whose values would not have been read again, such as last batch's output or the last model.
fn old_value<'a>(case: &'a Case, scene: &Scene<'a>) -> Option<Found<'a>> {
    let Scene { process, failure, .. } = *scene;
    let is_at_failure = |unused: &Unused| unused.owned[0].at_failure && unused.owned[0].heap == failure.heap;
    let all = unused::find(case, process, |unused| {
        is_at_failure(unused) && (unused.future > Future::Needed || is_being_assigned(unused))
    });
    let old = all.into_iter().next().filter(|old| WORTH_NAMING.is_reached(old.bytes(), failure.live))?;
    let (now, bytes, release) = (old.now?, old.bytes(), release::statement(&old.variables, None));
    // The line has run before with no old value beside it, and it fitted. But step 1 had no optimizer state yet,
    // so in step 2 the projection decides.
    let would_fit = failure.backwards != 1 || scene.needs().saturating_sub(bytes) <= scene.room();
    let cures = now.is_simple() && old.future != Future::Unused && would_fit;
    let patch = release::before(case, &old, now).filter(|_| cures);
    Some(Found {
        needless: Needless::OldValues { names: old.names(), bytes, line: now.line(), release },
        bytes: Some(bytes),
        holder: old.holder(case),
        line: Some(Line::of(case, now, Label::OldValueAlive)),
        patch,
    })
}

/// Functions that read a global keep it from being proved unused, even while it is being given a new value.
fn is_being_assigned(unused: &Unused) -> bool {
    unused.now.filter(|now| now.is_simple()).is_some_and(|now| {
        unused.variables.iter().all(|variable| {
            let here: Vec<&Node> =
                variable.references.iter().filter(|reference| now.contains(**reference)).collect();
            !here.is_empty() && here.iter().all(|reference| matches!(reference.usage(), Use::Bound))
        })
    })
}
