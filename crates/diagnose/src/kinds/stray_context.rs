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
//! The fix depends on what opened the context, which its Python and native stacks show. A process that
//! really computes on several GPUs, or keeps tensors of its own on a second one, is left alone.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_ledger::{Context, Heap, HeapKind, Holder, Process, Stack};
use vramscope_report::{Bytes, Finding, Kind, Location, MIB, Severity, Table};
use vramscope_source::{Form, Node};

use crate::case::{Case, distinct, imported_holder, pids};
use crate::edits::{Patch, load, with_fix};
use crate::thresholds::is_most;

const TABLE_ROWS: usize = 10;
/// This many allocations on a GPU are work. Fewer, of less than this in all, only try it out.
const AT_WORK: u64 = 8;
const PROBE_BYTES: u64 = 8 * MIB;
/// Scalars on another rank's GPU take less than this, and are one in this many of the process's allocations at most.
const SCALARS_BYTES: u64 = MIB / 16;
const SCALARS_RARITY: u64 = 3;
/// A process that is still running may be about to start work.
const GRACE_SECONDS: f64 = 10.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    /// A worker was handed CUDA tensors.
    Dragged,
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
}

#[derive(Clone, Copy)]
struct Stray<'a> {
    process: &'a Process,
    context: &'a Context,
    bytes: u64,
}

pub fn check(case: &Case) -> Vec<Finding> {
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
    by_cause.into_iter().filter_map(|(cause, strays)| finding(case, cause, &strays)).collect()
}

fn allocations(process: &Process, device: usize) -> u64 {
    process.tensors_on(device).map_or(0, |heap| heap.allocations)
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
    let is_torchs = |name: &str| ["nccl", "torch", "cublas"].iter().any(|part| name.contains(part));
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
    // Receiving tensors is a reason to be there, unless they only came along with a task.
    let mut imports =
        heaps().filter(|heap| matches!(heap.kind, HeapKind::Imported(_))).flat_map(|heap| &heap.sites);
    if imports.any(|site| !is_unpickling_a_task(case, site.stack)) {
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
            && process.failures.is_empty();
    };
    let Some(heap) = process.tensors_on(device).filter(|heap| heap.allocations > 0) else {
        return allocations(process, home) >= AT_WORK;
    };
    let is_another_ranks = ledger.rank_of(process).is_some()
        && ledger.processes.iter().any(|other| {
            other.id != process.id && ledger.rank_of(other).is_some() && self::home(other) == Some(device)
        });
    let by_accident = |site: &vramscope_ledger::Site| {
        case.ledger.code.passes_through(site.stack, "torch/serialization.py")
            || case.ledger.code.passes_through(site.stack, "torch/distributed/")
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
    let mut on_gpus = process
        .heaps
        .iter()
        .filter(|heap| heap.is_tensors() && case.device(heap) != vramscope_report::Device::Cpu);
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
    let code = &case.ledger.code;
    let unpickles = |place: vramscope_ledger::Place| {
        place.is("multiprocessing/pool.py", "worker")
            || place.is("futures/process.py", "_process_worker")
            || place.is("multiprocessing/spawn.py", "_main")
    };
    let innermost_user = code.places(stack).position(|place| place.is_users).unwrap_or(usize::MAX);
    let unpickler = code.places(stack).position(unpickles);
    unpickler.is_some_and(|at| at < innermost_user) && code.passes_through(stack, "torch/")
}

/// Plain `pickle` restores a tensor through `torch.load`, to which nobody can pass `map_location`.
fn is_unpickling_a_message(case: &Case, stack: Stack) -> bool {
    case.ledger.code.places(stack).any(|place| place.is("torch/storage.py", "_load_from_bytes"))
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
    let through = |file| !context.stack_is_nearby && case.ledger.code.passes_through(context.stack, file);
    let natively = |name: &str| {
        context.native.iter().filter_map(|frame| frame.symbol.as_ref()).any(|symbol| symbol.contains(name))
    };
    let has_imports = process.heaps.iter().any(|heap| matches!(heap.kind, HeapKind::Imported(_)));
    match () {
        _ if has_imports && through("torch/multiprocessing/reductions.py") => Cause::Dragged,
        _ if process.is_loader_worker() => Cause::WorkerUsesCuda,
        _ if through("torch/serialization.py") && is_unpickling_a_message(case, context.stack) => {
            Cause::Unpickled
        }
        _ if through("torch/serialization.py") => Cause::Load,
        _ if home(process).is_none_or(|home| home == context.device) => Cause::Idle,
        _ if context.thread.contains("gloo") || natively("Gloo") => Cause::Gloo,
        _ if through("torch/distributed/") => Cause::Collective,
        _ if natively("copy_device_to_device") || natively("EventPool") => Cause::PeerCopy,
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

fn finding(case: &Case, cause: Cause, strays: &[Stray]) -> Option<Finding> {
    let devices: BTreeSet<usize> = strays.iter().map(|stray| stray.context.device).collect();
    let worst = devices
        .iter()
        .rev()
        .map(|&device| together(strays, device))
        .max_by_key(|group| (waste(group), group.len()))?;
    let Stray { process, context, .. } = *worst.first()?;
    let processes: Vec<&Process> = worst.iter().map(|stray| stray.process).collect();
    let (device, bytes, one) =
        (case.ledger.devices[context.device].device, waste(&worst), processes.len() == 1);
    let amount = if bytes > 0 { Bytes(bytes).to_string() } else { "a context".into() };
    let why = match (cause, one) {
        (Cause::WorkerUsesCuda, _) => "by using CUDA outside the training process",
        (_, true) => "where it does no work",
        (_, false) => "where they do no work",
    };
    let summary = format!(
        "{} {} {amount} on {device}, {why}",
        case.who(&processes),
        if one { "wastes" } else { "waste" }
    );
    let holder = (cause == Cause::Dragged)
        .then(|| processes.iter().find_map(|process| imported_holder(process)))
        .flatten();
    let patch = load::call_on(case, context.stack).filter(|_| cause == Cause::Load).and_then(load::onto_cpu);
    let fix = fix(case, cause, process, context, holder, patch.as_ref());
    let finding = Finding {
        device: Some(device),
        bytes: Some(bytes).filter(|&bytes| bytes > 0),
        holder: holder.map(|holder| holder.path.to_string()),
        locations: locations(case, cause, process, context),
        table: table(case, strays),
        details: at_other_times(case, strays, &worst).into_iter().collect(),
        saves_bytes: Some(bytes).filter(|&bytes| bytes > 0),
        pids: pids(&strays.iter().map(|stray| stray.process).collect::<Vec<_>>()),
        ..Finding::new(Kind::StrayContext, Severity::Warning, summary)
    };
    Some(with_fix(case, finding, fix, patch))
}

/// The table marks these ranks too, and the headline does not count them.
fn at_other_times(case: &Case, strays: &[Stray], worst: &[Stray]) -> Option<String> {
    let is_counted = |stray: &Stray| worst.iter().any(|counted| counted.process.id == stray.process.id);
    let is_left_out = |stray: &&Stray| stray.context.device == worst[0].context.device && !is_counted(stray);
    let ranks: Vec<&Process> = (strays.iter().filter(is_left_out).map(|stray| stray.process))
        .filter(|process| !process.is_loader_worker() && case.ledger.rank_of(process).is_some())
        .collect();
    (!ranks.is_empty()).then(|| format!("{} did the same at another time", case.who(&ranks)))
}

fn locations(case: &Case, cause: Cause, process: &Process, context: &Context) -> Vec<Location> {
    if cause == Cause::Dragged {
        // The worker opened it while unpickling, with no line of the user's on its stack.
        let sends = case.ledger.parent_of(process).into_iter().flat_map(|parent| parent.sends.keys());
        let started =
            sends.copied().find(|&stack| case.ledger.code.places(stack).any(|place| place.is_users));
        let loader = case.only(
            case.calls("DataLoader").into_iter().map(|call| call.node),
            "the workers' arguments are chosen here",
        );
        return distinct([
            started.and_then(|stack| case.blame(stack, "workers start here, and are sent CUDA tensors")),
            loader.filter(|_| process.is_loader_worker()),
            started.and_then(|stack| case.caller(stack)),
        ]);
    }
    let label = if context.stack_is_nearby {
        "a library's thread opened the context while this line, or one soon after, ran"
    } else {
        "the context is opened here"
    };
    distinct([case.blame(context.stack, label), case.caller(context.stack)])
}

fn fix(
    case: &Case,
    cause: Cause,
    process: &Process,
    context: &Context,
    holder: Option<&Holder>,
    patch: Option<&Patch>,
) -> String {
    const ONE_VISIBLE: &str = "give each rank one GPU before CUDA starts: set CUDA_VISIBLE_DEVICES to the local rank's entry in its present \
         list, or to the local rank if it is unset. Then use device 0, but keep the real rank in init_process_group";
    const SET_DEVICE: &str = "call torch.cuda.set_device(local_rank) before anything else touches CUDA";
    match cause {
        Cause::Dragged => dragged_fix(process, holder),
        Cause::WorkerUsesCuda => "have the dataset and collate_fn return CPU tensors, and move each batch in the training loop: \
             pin_memory=True on the loader, then batch.to(device, non_blocking=True)"
            .into(),
        Cause::Load => {
            let how = match load::call_on(case, context.stack) {
                Some(_) => patch.and_then(Patch::quote).unwrap_or("pass map_location='cpu' (or this rank's own device)".into()),
                None => "a library calls it here, so have that load onto the CPU, or save the file from CPU tensors".into(),
            };
            format!("torch.load puts tensors back on the GPU that they were saved from: {how}")
        }
        Cause::Unpickled => "a pickled CUDA tensor is restored on the GPU that it came from: call .cpu() or .item() on each tensor \
             before it goes into all_gather_object, broadcast_object_list or pickle"
            .into(),
        Cause::Gloo => format!("{ONE_VISIBLE}. set_device alone does not cure this on gloo, whose threads start on device 0"),
        Cause::Collective => format!("{SET_DEVICE}, as collectives use the current device. From PyTorch 2.3, also pass that device to init_process_group as device_id"),
        Cause::PeerCopy => "a copy between GPUs opens a context on every visible one: list only the GPUs that this process uses in CUDA_VISIBLE_DEVICES".into(),
        Cause::WrongDevice if case.ledger.rank_of(process).is_some() => {
            match case.statement(context.stack).and_then(named_device) {
                Some(index) => format!("this line names device {index} in every rank: name the rank's own, such as torch.device('cuda', local_rank). Or {ONE_VISIBLE}"),
                None => format!("a CUDA call that names no device uses the current one, which .to(device) does not change: {SET_DEVICE}, \
                     in each thread that uses it, and name only the rank's own device. Or {ONE_VISIBLE}"),
            }
        }
        Cause::WrongDevice => "this line uses a GPU that the rest does not: name the device in it, call torch.cuda.set_device first, \
             or list only the GPU that you use in CUDA_VISIBLE_DEVICES"
            .into(),
        Cause::Idle => "keep CUDA calls out of this process, or move this one into the process that does the work. \
             torch.cuda.device_count() opens no context. Nor does is_available(), but CUDA then fails in children that are forked afterwards"
            .into(),
    }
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

fn dragged_fix(process: &Process, holder: Option<&Holder>) -> String {
    use vramscope_wire::census::{Root, Step};
    let carrier = holder.map(|holder| (&holder.path.root, &holder.path.steps[..]));
    match carrier {
        Some((Root::Local { name, .. }, [Step::Method { name: method, class }, ..])) => format!(
            "{name} is the bound method {class}.{method}, so each worker gets a copy of the whole {class}, CUDA tensors included. \
             Make it a plain function, or a method of an object that holds no model"
        ),
        Some((Root::Local { name, .. }, [Step::Attribute { name: attribute, class }, ..])) if process.is_loader_worker() => format!(
            "each worker gets a copy of {name}, and {class}.{attribute} brings CUDA tensors with it. Keep there only the plain values \
             or CPU tensors that the workers need"
        ),
        _ if process.is_loader_worker() => "each worker gets a copy of the dataset, collate_fn and worker_init_fn: keep CUDA tensors and models out of them".into(),
        _ => "the workers' function or arguments bring CUDA tensors with them: pass plain values or CPU tensors".into(),
    }
}

/// MiB by process and GPU, with the strays marked.
fn table(case: &Case, strays: &[Stray]) -> Option<Table> {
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
    let cell = |process: &Process, device: usize| match () {
        _ if !process.driver.remainders.contains_key(&device) => "-  ".to_owned(),
        _ if strays.iter().any(|stray| stray.process.id == process.id && stray.context.device == device) => {
            format!("{} !", cost(case, process, device) / MIB)
        }
        _ => format!("{}  ", (cost(case, process, device) + libraries(process, device)) / MIB),
    };
    let row = |process: &&Process| {
        [ledger.role_of(process)]
            .into_iter()
            .chain(devices.iter().map(|&device| cell(process, device)))
            .collect()
    };
    let header = ["MiB".to_owned()]
        .into_iter()
        .chain(devices.iter().map(|&device| format!("{}  ", ledger.devices[device].device)))
        .collect();
    (waste(strays) > 0).then(|| Table { header, rows: processes.iter().map(row).collect() })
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
