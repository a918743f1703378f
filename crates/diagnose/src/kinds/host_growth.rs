//! Host memory grows: workers' copy-on-read pages, shared memory or pinned memory.
//!
//! A forked DataLoader worker shares its parent's pages until it writes to them, and reading a Python
//! object writes its reference count. So over an epoch each worker copies a dataset that is a long list.
//! An array has one reference count, however long it is.
//!
//! ```python
//! self.paths = [...]             # each worker ends up with a copy
//! self.paths = np.array([...])   # stays shared
//! ```
//!
//! Batches from workers live in shared memory, so keeping them fills /dev/shm and uses up descriptors.
//! Pinned memory cannot be swapped, and PyTorch keeps it in a cache once it is freed. From PyTorch 2.13,
//! `torch.accelerator.empty_host_cache()` gives that back.

use vramscope_ledger::{HeapKind, Process};
use vramscope_report::{Bytes, Count, Device, Finding, Kind, Severity};
use vramscope_source::{Form, Node, Use};
use vramscope_wire::Space;
use vramscope_wire::census::Container;

use crate::case::{Case, alarm_if, distinct, pids};
use crate::growth::leak::Leak;
use crate::libraries::torch::Cut;
use crate::retainer::{self, Retainer};
use crate::thresholds::WORTH_AN_ALARM;

/// The interpreter's own pages, which every forked worker copies.
const INTERPRETERS_PAGES: u64 = WORTH_AN_ALARM / 2;
/// Each of several workers need only add this much for an alarm in all.
const WORTH_FILLING: u64 = WORTH_AN_ALARM / 2;
const WORTH_COPYING: u64 = WORTH_AN_ALARM / 4;
/// A forked worker starts with at most this share of its pages its own.
const OWN_AT_FORK: f64 = 0.8;
/// It has copied at least this share of the container.
const COPIED_SHARE: f64 = 0.25;
const WORKERS_COMPARED: usize = 256;

pub fn claims(leak: &Leak) -> bool {
    leak.is_mostly(|part| matches!(part.heap.kind, HeapKind::Tensors(Space::Shared) | HeapKind::Pinned))
}

/// Shared or pinned memory that piles up.
pub fn finding<'a>(case: &'a Case, leak: &'a Leak<'a>) -> Finding {
    let holder = leak.holder(|_| true);
    let retainer = leak.retainer(case, holder);
    let stores = retainer
        .as_ref()
        .map_or(Vec::new(), |retainer| retainer.stores(case, leak.lead().site.stack, Cut::Copy));
    let name = retainer.map_or(String::new(), |retainer| format!(" in {}", retainer.name));
    let (what, fix) = match leak.lead().heap.kind {
        HeapKind::Pinned => (
            "is pinned memory",
            format!(
                "let go of the pinned tensors{name} once they are copied, or reuse one pinned buffer of the largest size"
            ),
        ),
        _ => (
            "is shared memory",
            format!(
                "a tensor from another process keeps its whole mapping: drop those{name} once used, or keep a .clone() of only the part that you need"
            ),
        ),
    };
    Finding {
        fix: Some(fix),
        ..leak.finding(case, Kind::HostGrowth, what, holder, retainer::locations(case, &stores))
    }
}

/// Workers that copy, or fill, their dataset.
pub fn check(case: &Case) -> Option<Finding> {
    let workers: Vec<(&Process, &Container, u64, bool)> =
        case.ledger.processes.iter().filter_map(worker_growth).collect();
    let &(_, container, _, fills) = workers.iter().max_by_key(|&&(_, _, bytes, _)| bytes)?;
    // Each epoch has new workers, so only those that were alive together add up.
    let beside = |one: &Process| {
        let overlaps =
            |other: &Process| other.started <= one.started && other.ended.is_none_or(|end| end > one.started);
        workers.iter().filter(|(other, ..)| overlaps(other)).collect::<Vec<_>>()
    };
    let together = workers
        .iter()
        .take(WORKERS_COMPARED)
        .map(|(one, ..)| beside(one))
        .max_by_key(|group| group.iter().map(|worker| worker.2).sum::<u64>())?;
    let (processes, bytes): (Vec<&Process>, u64) =
        (together.iter().map(|worker| worker.0).collect(), together.iter().map(|worker| worker.2).sum());
    let retainer = Retainer::on(case, &container.path)?;
    let name = retainer.name;
    let contents = format!(
        "a {} of {} Python objects, about {}",
        container.class,
        Count(container.length),
        Bytes(container.bytes)
    );
    let is_array = |value: Node| ["np", "numpy", "torch"].iter().any(|package| value.mentions(package));
    let bindings =
        retainer.uses().filter(|(_, usage)| matches!(usage, Use::Bound)).filter_map(|(it, _)| it.statement());
    let made = case
        .only(bindings.filter(|it| it.assignment().is_some_and(|(_, value)| !is_array(value))), &contents);
    let is_indexed = |reference: &Node| {
        let mut parts = reference.statement().into_iter().flat_map(Node::own_parts);
        parts.any(|part| matches!(part.form(), Form::Subscript(object) if object == *reference))
    };
    let (summary, place, fix) = match fills {
        true => (
            format!(
                "{} filled {} of private memory, each with its own {name}",
                case.who(&processes),
                Bytes(bytes)
            ),
            retainer::lines(case, &container.path, Default::default(), Cut::Drop).pop(),
            format!(
                "each worker has its own copy of the dataset, so a cache in it is neither shared nor bounded: bound {name}, or remove it"
            ),
        ),
        false => (
            format!(
                "{} copied {} of the dataset's pages just by reading {name}",
                case.who(&processes),
                Bytes(bytes)
            ),
            case.only(
                retainer.references.iter().copied().filter(is_indexed),
                "reading an object writes its reference count, which copies its page",
            ),
            format!(
                "hold {name} in one flat buffer, such as a numpy array of fixed-width items, a tensor or an Arrow table, which workers can read without copying"
            ),
        ),
    };
    Some(Finding {
        device: Some(Device::Cpu),
        bytes: Some(bytes),
        holder: Some(container.path.to_string()),
        locations: distinct([place, made]),
        fix: Some(fix),
        saves_bytes: Some(bytes),
        pids: pids(&processes),
        ..Finding::new(Kind::HostGrowth, alarm_if(true, bytes, Severity::Warning), summary)
    })
}

/// A worker's largest container, the private bytes that it accounts for, and whether the worker fills it.
fn worker_growth(process: &Process) -> Option<(&Process, &Container, u64, bool)> {
    let (first, highest) = process.host?;
    let (first_size, container) =
        process.census.dataset.iter().max_by_key(|(_, container)| container.bytes)?;
    let fresh = highest.anonymous.saturating_sub(first.anonymous);
    let filled = container.bytes.saturating_sub(*first_size).min(fresh);
    if filled >= WORTH_FILLING && filled >= *first_size {
        return Some((process, container, filled, true));
    }
    // A spawned worker's pages are all its own from the start. The interpreter's own are copied in any case.
    let was_forked = first.private as f64 <= first.anonymous as f64 * OWN_AT_FORK;
    let all: u64 = process.census.dataset.iter().map(|(_, container)| container.bytes).sum();
    let copied = highest.private.saturating_sub(fresh + INTERPRETERS_PAGES).min(all);
    (was_forked && copied as f64 >= container.bytes as f64 * COPIED_SHARE && copied >= WORTH_COPYING)
        .then_some((process, container, copied, false))
}
