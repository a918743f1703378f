//! The sentences that show a failed allocation's arithmetic, whatever its cause.

use crate::logs::card::Card;
use crate::logs::words::{Size, gib, listed};
use vramscope_diagnose::occupancy::{Cause, IMPRECISION, LARGEST_CONTEXT, MUCH_IDLE};

/// "of 23.65 GiB: 10.33 live, 1.07 idle cache, 12.21 not this allocator's, 0.04 free"
pub(super) fn arithmetic(card: &Card) -> String {
    let rest = match (card.idle, card.free) {
        (Some(_), Some(_)) => "not this allocator's",
        (None, _) => "idle cache or not this allocator's",
        (_, None) => "free or not this allocator's",
    };
    let parts = [
        (Some(card.live), "live"),
        ((card.graph_pools > 0).then_some(card.graph_pools), "idle in graph pools"),
        (card.idle, "idle cache"),
        (
            (!card.overcommitted)
                .then(|| card.total.saturating_sub(card.reserved() + card.free.unwrap_or(0))),
            rest,
        ),
        (card.free, "free"),
    ];
    let parts: Vec<String> =
        parts.iter().filter_map(|&(bytes, name)| Some(format!("{:.2} {name}", gib(bytes?)))).collect();
    format!("of {:.2} GiB: {}", gib(card.total), parts.join(", "))
}

pub(super) fn foreign_parts(card: &Card) -> Vec<String> {
    let mut details = Vec::new();
    if card.overcommitted {
        details.push(
            "the allocator counts more than it has on the card: Windows and WSL spill to host memory, and a \
             pluggable allocator may unmap live tensors"
                .into(),
        );
    }
    let mut parts = Vec::new();
    parts.extend(
        card.own_outside
            .filter(|_| !card.overcommitted)
            .map(|own| format!("{} in this process's context and libraries", Size(own))),
    );
    if !card.neighbours.is_empty() {
        let pids = listed("PID", card.neighbours.iter().map(|other| other.pid));
        parts.push(format!("{} in {pids}", Size(card.neighbours_bytes())));
    }
    if !parts.is_empty() {
        parts.extend(
            (card.unaccounted > card.total / IMPRECISION)
                .then(|| format!("{} with no listed owner", Size(card.unaccounted))),
        );
        details.push(format!("not this allocator's: {}", parts.join(", ")));
    }
    if let Some(pid) = card.assumed_self.filter(|_| !card.neighbours.is_empty()) {
        details.push(format!(
            "PID {pid} is taken for the failing process, by its size: in a container, NVML gives the host's \
             PIDs"
        ));
    }
    details
}

/// What else would have made room.
pub(super) fn contributors(cause: Cause, card: &Card) -> Vec<String> {
    if matches!(cause, Cause::Cap | Cause::RoomLeft | Cause::TooFewFigures)
        || card.live + card.request > card.total
    {
        return Vec::new();
    }
    let name = |obstacle| match obstacle {
        Cause::Fragmentation => "idle cache",
        Cause::GraphPools => "idle graph pools",
        Cause::StrayContexts => "other processes' contexts",
        Cause::OtherProcesses => "other processes' memory",
        _ => "memory outside this allocator",
    };
    let others = card.occupancy().obstacles().into_iter().filter(|&(obstacle, _)| obstacle != cause);
    let mut details: Vec<String> = others
        .map(|(obstacle, bytes)| format!("{} of {} is in the way too", Size(bytes), name(obstacle)))
        .collect();
    let spare = card.neighbours_bytes().max(card.foreign().saturating_sub(LARGEST_CONTEXT));
    if cause == Cause::Capacity
        && card.free.is_some()
        && card.idle.is_some()
        && spare > card.shortfall().max(card.total / IMPRECISION)
    {
        details.push(
            "clearing the card of all else would let this request through, but leave little room".into(),
        );
    }
    details.extend(card.limit.map(|limit| format!("the process is also capped at {}", Size(limit))));
    details
}

pub(super) fn hint_verdict(cause: Cause, card: &Card) -> Option<String> {
    let idle = card.idle?;
    let why = match cause {
        Cause::Fragmentation => return Some("PyTorch's hint about fragmentation does apply here".into()),
        Cause::GiantRequest => "no layout makes the request fit".into(),
        Cause::RoomLeft | Cause::Cap if idle < card.request => format!("only {} is idle", Size(idle)),
        _ if card.live + card.request > card.total => {
            "live tensors and the request alone exceed the card".into()
        }
        _ if idle < card.total / MUCH_IDLE => {
            format!("only {} is idle, {:.1}% of the card", Size(idle), gib(idle) * 100.0 / gib(card.total))
        }
        _ if idle < card.shortfall() => format!("all {} of idle cache would not make room", Size(idle)),
        _ => {
            return Some(format!(
                "PyTorch's hint about fragmentation is not the main cure: it could win back {} at most",
                Size(idle)
            ));
        }
    };
    Some(format!("PyTorch's hint about fragmentation does not apply: {why}"))
}
