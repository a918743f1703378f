//! A process has a context on a GPU where it does no work.
//!
//! A CUDA context costs several hundred MiB, and only the process's exit frees it. Ranks open one on
//! GPU 0 by touching it before `set_device`, by `torch.load` without `map_location`, or through gloo's
//! threads, or by unpickling another rank's tensors in `all_gather_object`. Spawned DataLoader workers open one when their dataset or `collate_fn` drags a CUDA tensor
//! along.
//!
//! ```python
//! torch.cuda.set_device(local_rank)  # before anything else touches CUDA
//! weights = torch.load(path, map_location="cpu")
//! ```
//!
//! Two more causes show only over the whole job. The workers of a pool whose tasks each name a GPU go from one to the
//! next, and leave a context on every one. And workers that set `CUDA_VISIBLE_DEVICES` after CUDA has started all land
//! on the same GPU, while the others stay empty.
//!
//! The fix depends on what opened the context, which its Python and native stacks show. A process that
//! really computes on several GPUs, or keeps tensors of its own on a second one, is left alone.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_ledger::{Context, Heap, HeapKind, Holder, Process, Site, Stack};
use vramscope_libraries::torch::{DATA_LOADER, GLOO, PEER_COPY_SYMBOLS};
use vramscope_libraries::{Binary, Origin, Purpose};
use vramscope_report::{Device, MIB, Severity};
use vramscope_source::{Form, Node};

use super::Evidence;
use crate::case::{Case, imported_holder};
use crate::edits::{load, set_device};
use crate::finding::Finding;
use crate::holders::Held;
use crate::lines::{Label, Line, in_order};
use crate::placement::{self, AT_WORK, allocations};
use crate::thresholds::is_most;
use crate::workers::may_update_in_place;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const TABLE_ROWS: usize = 10;
/// A few allocations on a GPU, of less than this in all, only try it out.
const PROBE_BYTES: u64 = 8 * MIB;
/// Scalars on another rank's GPU take less than this, and the process allocates at least this many times as often at home.
const SCALARS_BYTES: u64 = MIB / 16;
const SCALARS_RARITY: u64 = 3;
/// A process that is still running may be about to start work.
const GRACE_SECONDS: f64 = 10.0;

pub struct StrayContext<'a> {
    pub cause: Cause,
    /// The processes that were on the finding's GPU together, at the worst moment.
    pub together: Vec<&'a Process>,
    /// Ranks that were there only at another time.
    pub at_other_times: Vec<&'a Process>,
    /// What brought CUDA tensors into a worker.
    pub carrier: Option<&'a Holder>,
    /// The user's own line calls `torch.load`. A library may make that call in their place.
    pub user_loads: bool,
    /// The GPU whose number is written into the line.
    pub named_device: Option<u32>,
    /// Otherwise the finding's bytes are only the tensors.
    pub is_context_measured: bool,
    /// Absent where no context was measured.
    pub usage: Option<Usage<'a>>,
}

/// What each process has on each GPU.
pub struct Usage<'a> {
    pub devices: Vec<Device>,
    pub processes: Vec<(&'a Process, Vec<Presence>)>,
}

pub enum Presence {
    Absent,
    Stray(u64),
    Working(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A worker was handed CUDA tensors.
    SentToWorker,
    WorkerUsesCuda,
    Load,
    /// Another process's CUDA tensors were unpickled, as by `all_gather_object`.
    Unpickled,
    Gloo,
    Collective,
    PeerCopy,
    WrongDevice,
    /// It has no other GPU, and does nothing on this one.
    Idle,
    /// Workers go from GPU to GPU with their tasks.
    Roaming,
    /// It works here because it set `CUDA_VISIBLE_DEVICES` after CUDA had read that.
    VisibleTooLate,
}

#[derive(Clone, Copy)]
struct Stray<'a> {
    process: &'a Process,
    context: &'a Context,
    bytes: u64,
}

pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let mut by_cause = BTreeMap::<Cause, Vec<Stray>>::new();
    // Allocations that were dropped could have been its work.
    for process in case.ledger.processes.iter().filter(|process| process.dropped == 0) {
        let mut seen = BTreeSet::new();
        let contexts = process
            .driver
            .contexts
            .iter()
            .filter(|context| seen.insert(context.device) && is_stray(case, process, context));
        let strays: Vec<Stray> = contexts
            .map(|context| Stray { process, context, bytes: cost(case, process, context.device) })
            .collect();
        // Later ones tend to follow from the first: a copy off the wrong GPU opens contexts on all.
        if let Some(first) = strays.first() {
            by_cause.entry(cause(case, first)).or_default().extend(strays);
        }
    }
    let misplaced = [
        (Cause::Roaming, placement::left_by_roaming(case)),
        (Cause::VisibleTooLate, placement::against_visible_devices(case)),
    ];
    for (cause, contexts) in misplaced {
        let stray = |(process, context): (&'a Process, &'a Context)| Stray {
            process,
            context,
            bytes: cost(case, process, context.device),
        };
        by_cause.insert(cause, contexts.into_iter().map(stray).collect());
    }
    by_cause.into_iter().filter_map(|(cause, strays)| finding(case, cause, &strays)).collect()
}

/// The GPU where it allocates most.
fn home(process: &Process) -> Option<usize> {
    let devices = process.driver.contexts.iter().map(|context| context.device);
    devices
        .max_by_key(|&device| allocations(process, device))
        .filter(|&device| allocations(process, device) > 0)
}

fn is_stray(case: &Case, process: &Process, context: &Context) -> bool {
    let (ledger, device) = (case.ledger, context.device);
    let heaps = || process.heaps.iter().filter(|heap| heap.device == device);
    let is_torchs = |name: &str| Binary::named(name).is_some_and(|binary| binary.comes_with_pytorch);
    let own_libraries =
        heaps().filter(|heap| matches!(heap.kind, HeapKind::Libraries(_) | HeapKind::Managed(_)));
    if own_libraries.flat_map(|heap| &heap.sites).any(|site| !site.library.as_deref().is_some_and(is_torchs))
    {
        return false;
    }
    if process.is_loader_worker() {
        return true;
    }
    if process.earlier.is_some() {
        return is_on_another_ranks_gpu(case, process, device);
    }
    // Receiving tensors is a reason to be there, unless they only came along with a task that leaves them alone.
    let mut imports =
        heaps().filter(|heap| matches!(heap.kind, HeapKind::Imported(_))).flat_map(|heap| &heap.sites);
    let has_imports = imports.clone().next().is_some();
    if imports.any(|site| !is_unpickling_a_task(case, site.stack))
        || (has_imports && may_update_in_place(case, process))
    {
        return false;
    }
    let Some(home) = home(process).filter(|_| !only_probed_before_its_children(case, process)) else {
        let has_had_time = process.ended.is_some()
            || ledger.exit_status.is_some()
            || ledger.now.seconds_since(context.opened) > GRACE_SECONDS;
        let others_work =
            ledger.processes.iter().any(|other| other.id != process.id && home(other).is_some());
        return has_had_time
            && others_work
            && ledger.rank_of(process).is_none()
            && process.failures.is_empty()
            && !process.has_died();
    };
    let Some(heap) = process.tensors_on(device).filter(|heap| heap.allocations > 0) else {
        return allocations(process, home) >= AT_WORK;
    };
    let is_another_ranks = ledger.rank_of(process).is_some()
        && ledger.processes.iter().any(|other| {
            other.id != process.id && ledger.rank_of(other).is_some() && self::home(other) == Some(device)
        });
    let by_accident = |site: &Site| {
        case.ledger.code.passes_through(site.stack, Purpose::Serialization)
            || case.ledger.code.passes_through(site.stack, Purpose::Distributed)
    };
    let only_by_accident = heap.sites.iter().all(by_accident);
    let only_scalars = is_another_ranks
        && heap.peak < SCALARS_BYTES
        && heap.allocations * SCALARS_RARITY <= allocations(process, home);
    let only_at_set_up = is_over_early(process, heap) && (is_another_ranks || heap.peak < MIB);
    device != home
        && allocations(process, home) >= AT_WORK
        && (only_by_accident || only_at_set_up || only_scalars)
}

/// After an attach, other libraries and earlier imports are unseen, and could be a reason to be on a GPU.
fn is_on_another_ranks_gpu(case: &Case, process: &Process, device: usize) -> bool {
    let works = |rank: &Process| {
        case.ledger.rank_of(rank).and(home(rank)).filter(|&home| allocations(rank, home) >= AT_WORK)
    };
    works(process).is_some_and(|home| home != device)
        && allocations(process, device) == 0
        && case.ledger.processes.iter().any(|other| works(other) == Some(device))
}

/// A parent that tried the GPU out with a tensor or two, and then left the work to its children.
fn only_probed_before_its_children(case: &Case, process: &Process) -> bool {
    let mut on_gpus =
        process.heaps.iter().filter(|heap| heap.is_tensors() && case.device(heap) != Device::Cpu);
    let working = case
        .ledger
        .processes
        .iter()
        .filter(|child| child.about.parent == Some(process.id) && home(child).is_some());
    let Some(first_start) = working.map(|child| child.started).min() else { return false };
    let latest = process.clock.buckets.last().map(|bucket| bucket.time);
    process.sends.is_empty()
        && latest < Some(first_start)
        && on_gpus.all(|heap| heap.allocations <= AT_WORK && heap.peak < PROBE_BYTES)
}

fn is_over_early(process: &Process, heap: &Heap) -> bool {
    heap.sites.iter().all(|site| !is_most(site.last_tick, process.clock.ticks) && !site.in_backward)
}

fn is_unpickling_a_task(case: &Case, stack: Stack) -> bool {
    let places = case.ledger.code.places(stack);
    places.clone().take_while(|place| !place.is_users).any(|place| place.is_for(Purpose::ReceivesTask))
        && places.clone().any(|place| place.class.origin == Origin::PyTorch)
}

/// A short-lived process may be gone before NVML is asked. Its context cost what its neighbours' did.
fn cost(case: &Case, process: &Process, device: usize) -> u64 {
    let measured = |process: &Process| {
        process
            .driver
            .remainders
            .get(&device)
            .map(|remainder| remainder.peak_context)
            .filter(|&bytes| bytes > 0)
    };
    let context = measured(process).or_else(|| case.ledger.processes.iter().filter_map(measured).min());
    context.unwrap_or(0) + process.tensors_on(device).map_or(0, |heap| heap.peak_reserved)
}

fn cause(case: &Case, Stray { process, context, .. }: &Stray) -> Cause {
    let through =
        |purpose| !context.stack_is_nearby && case.ledger.code.passes_through(context.stack, purpose);
    let symbols = || context.native.iter().filter_map(|frame| frame.symbol.as_ref());
    let imports =
        process.heaps.iter().find(|heap| matches!(heap.kind, HeapKind::Imported(_))).map(|heap| heap.device);
    match () {
        _ if imports.is_some() && through(Purpose::ReceivesTensor) => Cause::SentToWorker,
        _ if process.is_loader_worker() => Cause::WorkerUsesCuda,
        _ if through(Purpose::UnpicklesTensor) => Cause::Unpickled,
        _ if through(Purpose::Serialization) => Cause::Load,
        _ if home(process).or(imports).is_none_or(|home| home == context.device) => Cause::Idle,
        _ if context.thread.contains(GLOO) || symbols().any(|it| it.to_lowercase().contains(GLOO)) => {
            Cause::Gloo
        }
        _ if through(Purpose::Distributed) => Cause::Collective,
        _ if symbols().any(|it| PEER_COPY_SYMBOLS.iter().any(|part| it.contains(part))) => Cause::PeerCopy,
        _ => Cause::WrongDevice,
    }
}

/// The strays on one GPU that were there together, at the worst moment. Workers come and go with each epoch.
fn together<'a>(strays: &[Stray<'a>], device: usize) -> Vec<Stray<'a>> {
    let here = || strays.iter().filter(move |stray| stray.context.device == device);
    let at = |moment: &Stray| {
        let is_there = |stray: &&Stray| {
            stray.context.opened <= moment.context.opened
                && stray.process.ended.is_none_or(|end| end > moment.context.opened)
        };
        here().filter(is_there).copied().collect::<Vec<_>>()
    };
    here().take(256).map(at).max_by_key(|group| (waste(group), group.len())).unwrap_or_default()
}

fn waste(strays: &[Stray]) -> u64 {
    strays.iter().map(|stray| stray.bytes).sum()
}

fn finding<'a>(case: &'a Case<'a>, cause: Cause, strays: &[Stray<'a>]) -> Option<Finding<'a>> {
    let devices: BTreeSet<usize> = strays.iter().map(|stray| stray.context.device).collect();
    let worst = devices
        .iter()
        .rev()
        .map(|&device| together(strays, device))
        .max_by_key(|group| (waste(group), group.len()))?;
    let Stray { process, context, .. } = *worst.first()?;
    let together: Vec<&Process> = worst.iter().map(|stray| stray.process).collect();
    let carrier =
        together.iter().find_map(|process| imported_holder(process)).filter(|_| cause == Cause::SentToWorker);
    let load = load::call_on(case, context.stack).filter(|_| cause == Cause::Load);
    let gives_one_gpu =
        together.iter().all(|process| placement::visible(process).is_some_and(|list| list.len() == 1));
    let setting = visible_devices_setting(case).filter(|_| cause == Cause::VisibleTooLate && gives_one_gpu);
    let named_device = case.statement(context.stack).and_then(named_device);
    let lacks_set_device = matches!(cause, Cause::Collective | Cause::WrongDevice) && named_device.is_none();
    let patch = match load {
        Some(call) => load::onto_cpu(case, call),
        None if lacks_set_device => set_device::for_each_rank(case, &together, context.device),
        None => setting.and_then(|setting| set_device::in_place_of(case, setting)),
    };
    let evidence = StrayContext {
        cause,
        together,
        at_other_times: at_other_times(case, strays, &worst),
        carrier,
        user_loads: load.is_some(),
        named_device,
        is_context_measured: case.ledger.processes.iter().any(|process| {
            process.driver.remainders.get(&context.device).is_some_and(|it| it.peak_context > 0)
        }),
        usage: (waste(strays) > 0).then(|| usage(case, strays)),
    };
    let bytes = Some(waste(&worst)).filter(|&bytes| bytes > 0);
    let device = case.ledger.devices[context.device].device;
    Some(Finding {
        bytes,
        saves_bytes: bytes,
        holder: carrier.map(|holder| Held::along(case, (*holder.path).clone())),
        lines: lines(case, cause, process, context),
        processes: strays.iter().map(|stray| stray.process).collect(),
        patch,
        ..Finding::new(case, Evidence::StrayContext(evidence), Severity::Warning, device)
    })
}

fn at_other_times<'a>(case: &Case, strays: &[Stray<'a>], worst: &[Stray]) -> Vec<&'a Process> {
    let is_counted = |stray: &Stray| worst.iter().any(|counted| counted.process.id == stray.process.id);
    let is_left_out = |stray: &&Stray| stray.context.device == worst[0].context.device && !is_counted(stray);
    let processes = strays.iter().filter(is_left_out).map(|stray| stray.process);
    processes.filter(|process| case.ledger.rank_of(process).is_some()).collect()
}

fn lines<'a>(case: &'a Case, cause: Cause, process: &Process, context: &Context) -> Vec<Line<'a>> {
    if cause == Cause::SentToWorker {
        // The worker opened the context while unpickling, with no line of the user's on its stack.
        let sends = case.ledger.parent_of(process).into_iter().flat_map(|parent| parent.sends.keys());
        let started =
            sends.copied().find(|&stack| case.ledger.code.places(stack).any(|place| place.is_users));
        let loaders = case.calls(DATA_LOADER).into_iter().map(|call| call.node);
        return in_order([
            started.and_then(|stack| Line::blamed(case, stack, Label::StartsWorkers)),
            Line::only(case, loaders, Label::ChoosesWorkerArguments).filter(|_| process.is_loader_worker()),
            started.and_then(|stack| Line::caller(case, stack)),
        ]);
    }
    let label = if context.stack_is_nearby { Label::OpensContextNearby } else { Label::OpensContext };
    let setting = visible_devices_setting(case).filter(|_| cause == Cause::VisibleTooLate);
    in_order([
        setting.map(|statement| Line::of(case, statement, Label::SetsVisibleDevices)),
        Line::blamed(case, context.stack, label),
        Line::caller(case, context.stack),
    ])
}

/// The user's one statement that assigns to `os.environ["CUDA_VISIBLE_DEVICES"]`.
fn visible_devices_setting<'a>(case: &'a Case) -> Option<Node<'a>> {
    let strings = case.sources.values().flat_map(|source| source.strings_with(VISIBLE_DEVICES));
    let mut settings = strings.filter_map(|string| {
        string.statement().filter(|it| it.assignment().is_some_and(|(target, _)| target.contains(string)))
    });
    settings.next().filter(|_| settings.next().is_none())
}

/// The GPU whose number is written into a statement.
fn named_device(statement: Node) -> Option<u32> {
    const TAKE_A_DEVICE: [&str; 8] =
        ["cuda", "to", "device", "set_device", "mem_get_info", "synchronize", "Stream", "current_stream"];
    let in_string = statement.own_parts().find_map(|part| part.string()?.strip_prefix("cuda:")?.parse().ok());
    let mut arguments = statement.calls().flat_map(|call| {
        let takes_one = call.name().is_some_and(|name| TAKE_A_DEVICE.contains(&name));
        call.arguments().into_iter().filter(move |_| takes_one).chain(call.keyword("device"))
    });
    in_string.or_else(|| {
        arguments.find_map(|it| it.text().parse().ok().filter(|_| matches!(it.form(), Form::Literal)))
    })
}

fn usage<'a>(case: &Case<'a>, strays: &[Stray]) -> Usage<'a> {
    let ledger = case.ledger;
    let mut processes: Vec<&Process> =
        ledger.processes.iter().filter(|process| !process.driver.contexts.is_empty()).collect();
    processes.truncate(TABLE_ROWS);
    processes.sort_by_key(|process| (ledger.rank_of(process).is_none(), ledger.rank_of(process)));
    let mut devices: Vec<usize> =
        processes.iter().flat_map(|process| &process.driver.contexts).map(|context| context.device).collect();
    devices.sort_by_key(|&device| ledger.devices[device].device);
    devices.dedup();
    let libraries = |process: &Process, device: usize| {
        let heaps = process.heaps.iter().filter(|heap| matches!(heap.kind, HeapKind::Libraries(_)));
        heaps.filter(|heap| heap.device == device).map(|heap| heap.peak).sum::<u64>()
    };
    let presence = |process: &Process, device: usize| match () {
        _ if !process.driver.remainders.contains_key(&device) => Presence::Absent,
        _ if strays.iter().any(|stray| stray.process.id == process.id && stray.context.device == device) => {
            Presence::Stray(cost(case, process, device))
        }
        _ => Presence::Working(cost(case, process, device) + libraries(process, device)),
    };
    let row = |process| (process, devices.iter().map(|&device| presence(process, device)).collect());
    Usage {
        devices: devices.iter().map(|&device| ledger.devices[device].device).collect(),
        processes: processes.into_iter().map(row).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_written_number_names_a_device() {
        let named_device =
            |text| named_device(vramscope_source::Source::parse(text).statement_at(1).unwrap());
        for text in ["x.to(\"cuda:1\")", "ones(3, device = 1)", "x.cuda(1)", "torch.cuda.mem_get_info(1)"] {
            assert_eq!(named_device(text), Some(1), "{text}");
        }
        for text in ["x.cuda()", "x.to(f'cuda:{rank}')", "torch.cuda.manual_seed(0)", "x.cuda(1 + rank)"] {
            assert_eq!(named_device(text), None, "{text}");
        }
    }
}
