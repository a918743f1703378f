//! Finds the memory that outlives its iteration, and groups it by what holds it. The rules in `kinds` name each group.

pub(crate) mod fate;
pub mod leak;
pub(crate) mod rate;
pub(crate) mod trend;

use vramscope_ledger::{HeapKind, Holder, Place, Process, Routine, Site, Stack};
use vramscope_libraries::{Intent, Purpose};
use vramscope_report::Role;
use vramscope_source::{How, Loop, Node, Use};
use vramscope_wire::Space;
use vramscope_wire::census::{Root, Usage};

use self::leak::{IN_LOOP_VARIABLES, Leak, Part};
use self::trend::{Course, RISES_TO_MENTION, Trend};
use crate::case::Case;
use crate::holders::{is_cycle, is_one_of_many};
use crate::idioms::{Cut, feeds_one_callee, is_over_a_model};
use crate::paths::{growing_container, has_graph, is_autograd_cycle, is_unnamed, starts_in_passing};
use crate::retainer::Retainer;
use crate::thresholds::is_half_or_more;

/// One call into C++ may have this many temporaries at once.
const MOST_TEMPORARIES: u64 = 16;
/// Among so few blocks, those in loop variables cannot be told from the rest.
const TOO_FEW_TO_CHOOSE: u64 = 2 * IN_LOOP_VARIABLES;

pub(crate) fn find<'a>(case: &'a Case<'a>) -> Vec<Leak<'a>> {
    let mut parts = Vec::new();
    for process in &case.ledger.processes {
        let heaps =
            process.heaps.iter().filter(|heap| matches!(heap.kind, HeapKind::Tensors(_) | HeapKind::Pinned));
        for (heap, site) in heaps.flat_map(|heap| heap.sites.iter().map(move |site| (heap, site))) {
            let Some(trend) = trend_of(case, process, site) else { continue };
            let part =
                Part { process, heap, site, holder: holder(site), bytes: trend.bytes, trend: Some(trend) };
            let is_growth =
                |part: &Part| outlives_its_iteration(case, part, &trend) && !replaces_earlier(part, &trend);
            parts.extend(Some(part).filter(is_growth));
        }
    }
    leak::group(case, parts)
}

/// An engine makes its KV cache piece by piece, up to a size that it has chosen beforehand. That is no growth.
pub(crate) fn trend_of<'a>(case: &Case, process: &Process, site: &'a Site) -> Option<Trend<'a>> {
    Trend::of(&site.retention, site.series.highest(), process)
        .filter(|_| !case.ledger.code.passes_through(site.stack, Purpose::MakesKvCache))
}

fn holder(site: &Site) -> Option<&Holder> {
    let explains = |holder: &&Holder| {
        (holder.blocks > IN_LOOP_VARIABLES || site.most_blocks <= TOO_FEW_TO_CHOOSE)
            && is_half_or_more(holder.bytes, site.untraced)
    };
    // What became garbage only as the program ended is better known by the name that it had before.
    let has_died =
        |holder: &&Holder| matches!(holder.path.root, Root::Garbage { .. }) && !is_cycle(site, holder);
    site.holders
        .iter()
        .filter(explains)
        .min_by_key(|holder| (has_died(holder), starts_in_passing(&holder.path), is_unnamed(&holder.path)))
}

/// In a buffer that was full before an attach, new blocks pile up just as fast as the earlier ones are freed.
fn replaces_earlier(Part { process, holder, .. }: &Part, trend: &Trend) -> bool {
    let Some(earlier) = &process.earlier else { return false };
    // The first half also frees what the step that was under way had made.
    let (middle, top) = (trend.run.marks[trend.run.marks.len() / 2 - 1], trend.top);
    let added = top.blocks.saturating_sub(middle.blocks);
    added > 0
        && is_half_or_more(earlier.freed_between(middle.tick, top.tick), added)
        && !holder.is_some_and(|holder| earlier.has_lengthened(holder))
}

fn outlives_its_iteration(case: &Case, part: &Part, trend: &Trend) -> bool {
    let Part { site, holder, .. } = *part;
    let is_graph = holder.is_some_and(|holder| has_graph(&holder.path));
    // What levels off is a fault only as a graph, or where a library gathers it.
    let may_be_gathered =
        trend.course == Course::Emptied && holder.is_none_or(|holder| holder.usage.is_none());
    if (trend.course != Course::Growing && !is_graph && !may_be_gathered)
        || holder.is_some_and(|it| is_cycle(site, it))
    {
        return false;
    }
    let known = part.container(case).map(|(_, container)| container);
    match known.map(|known| &known.cure) {
        Some(None) => false,
        Some(Some(cure)) if cure.intent != Intent::None => true,
        _ if trend.course != Course::Growing && !is_graph => false,
        _ if holder.is_some_and(|holder| is_autograd_cycle(&holder.path)) => has_steps(case, part, trend),
        _ if belongs_to_a_model(part) => piles_up_models(part, trend, known.is_some()),
        _ => has_steps(case, part, trend) && !only_lengthens(case, part, trend) && !is_not_its_own(part),
    }
}

/// Weights, and what is bounded by them: gradients, the optimizer's state and history, and buckets.
fn belongs_to_a_model(Part { site, holder, .. }: &Part) -> bool {
    let usage = holder.and_then(|holder| holder.usage);
    // A differentiable gradient is not bounded by its parameter.
    let is_differentiable = usage == Some(Usage::Gradient) && site.saved > 0;
    (usage.is_some() && !is_differentiable)
        || matches!(site.role, Role::Parameter | Role::OptimizerState | Role::Communication)
        || site.call.is_some_and(|call| call.routine == Routine::OptimizerStep)
}

/// Whether more weights keep coming while the job works, and not one model being built or unfrozen.
fn piles_up_models(Part { site, holder, .. }: &Part, trend: &Trend, is_known: bool) -> bool {
    let usage = holder.and_then(|holder| holder.usage);
    let is_weights = site.role == Role::Parameter || matches!(usage, Some(Usage::Parameter | Usage::Buffer));
    let is_in_a_collection = holder.is_some_and(|holder| is_one_of_many(&holder.path));
    // A network that is deepened stage by stage trains for many steps between additions.
    let grows_with_each_step = is_half_or_more(trend.run.rises_with_passes, trend.backwards());
    trend.run.rises_with_passes >= RISES_TO_MENTION
        && (is_in_a_collection
            || (is_weights
                && (is_known || holder.is_none_or(|it| is_unnamed(&it.path)) || grows_with_each_step)))
}

/// Whether the growth spans iterations of a loop that could go on, and is not the work of one bounded call.
fn has_steps(case: &Case, part: &Part, trend: &Trend) -> bool {
    let Part { site, holder, .. } = *part;
    let code = &case.ledger.code;
    let is_in_users_container = holder.is_some_and(|holder| {
        let is_filled = |retainer: Retainer| !retainer.stores(case, site.stack, Cut::Drop).is_empty();
        holder.path.steps.iter().any(|step| growing_container(step).is_some())
            && Retainer::on(case, &holder.path).is_some_and(is_filled)
    });
    let loops_on = |stack| -> Vec<Loop> {
        code.places(stack)
            .filter_map(|place| Some(case.sources.get(place.file)?.loops_at(place.line)))
            .flatten()
            .collect()
    };
    if let Some(call) = site.call.filter(|_| site.retention.calls <= 1) {
        // Calls from one line cannot be told apart if their loop allocates nothing else.
        let is_alone_in = |around: &Loop| !allocates_elsewhere_in(case, part, call.caller, around);
        let inside = code.places(site.stack).count().saturating_sub(code.places(call.caller).count());
        let dies_with_the_call = holder.is_some_and(|holder| {
            let is_its_frame = |place: Place| matches!(&holder.path.root, Root::Local { function, file, .. } if (place.file, place.function) == (file, function));
            code.places(site.stack).take(inside).any(is_its_frame)
        });
        let is_graph = holder.is_some_and(|holder| has_graph(&holder.path));
        let is_recurrent =
            |around: &Loop| case.statement(call.caller).is_some_and(|it| feeds_one_callee(it, around));
        let keeps_each = |around: &Loop| {
            (is_in_users_container && is_alone_in(around))
                || (is_graph && (around.collects() || is_recurrent(around)))
        };
        return !dies_with_the_call && loops_on(call.caller).first().is_some_and(keeps_each);
    }
    if trend.run.rises_with_passes >= RISES_TO_MENTION {
        return true;
    }
    // A model is often read or sharded piece by piece, with no work in between.
    if site.call.is_some_and(|call| matches!(call.routine, Routine::Build | Routine::Load)) {
        return false;
    }
    let loops = loops_on(site.call.map_or(site.stack, |call| call.caller));
    // A library may call the user's code again and again, and a snapshot has no source to show its loops.
    let mut users_first = code.places(site.stack).skip_while(|place| !place.is_users);
    let may_loop = |place: Place| !case.sources.contains_key(place.file);
    let is_one_call = case.ledger.job.is_some()
        && holder.is_none()
        && site.sent == 0
        && site.most_blocks <= MOST_TEMPORARIES;
    match &loops[..] {
        _ if is_one_call && !trend.is_resizing && Retainer::from_source(case, site.stack).is_none() => false,
        [] => users_first.any(may_loop) || (is_in_users_container && code.places(site.stack).any(may_loop)),
        loops => !loops.iter().all(is_over_a_model),
    }
}

fn allocates_elsewhere_in(case: &Case, part: &Part, caller: Stack, around: &Loop) -> bool {
    let (file, lines) = (case.file_of(around.node), around.node.line()..=around.node.last_line());
    let sites = part.process.heaps.iter().filter(|heap| heap.is_tensors()).flat_map(|heap| &heap.sites);
    let mut others =
        sites.filter(|other| other.call.is_none_or(|call| call.caller != caller) && other.allocations > 0);
    others.any(|other| {
        case.ledger.code.places(other.stack).any(|place| place.file == file && lines.contains(&place.line))
    })
}

/// Each iteration's tensor is larger than the last, as with batches sorted by length, but is not made from it.
fn only_lengthens(case: &Case, part: &Part, trend: &Trend) -> bool {
    let feeds_itself =
        |target: Node| matches!(target.usage(), Use::Filled(store) if store.how == How::Derived);
    trend.is_resizing
        && !case.statement(part.site.stack).is_some_and(|statement| statement.targets().any(feeds_itself))
}

/// A mapped file takes no memory. And a cuBLAS handle's workspace is the handle's doing, which `outside-allocator` reports.
fn is_not_its_own(Part { process, heap, site, holder, .. }: &Part) -> bool {
    let is_mapped = heap.kind == HeapKind::Tensors(Space::Shared)
        && site.call.is_some_and(|call| call.routine == Routine::Load);
    let mut libraries = process
        .heaps
        .iter()
        .filter(|heap| matches!(heap.kind, HeapKind::Libraries(_)))
        .flat_map(|heap| &heap.sites);
    is_mapped
        || (holder.is_none()
            && libraries.any(|taken| {
                taken.stack == site.stack && is_half_or_more(taken.most_blocks, site.most_blocks)
            }))
}
