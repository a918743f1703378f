//! The sentences that show a failed allocation's arithmetic, whatever its cause.

use vramscope_diagnose::occupancy::{Cause, IMPRECISION};
use vramscope_diagnose::postmortem::allocation::{Hint, Shortage};
use vramscope_diagnose::postmortem::card::Card;
use vramscope_import::text::Allocation;

use super::phrases::{Size, gib, numbered};

/// Where the memory was.
pub fn figures(message: &Allocation, shortage: &Shortage) -> Vec<String> {
    let Some(card) = &shortage.card else { return on_apple_gpu(message).unwrap_or_default() };
    let disbelieved = message.free.filter(|_| card.free.is_none()).map(|free| {
        format!("the message's {} of free memory is more than the card, so it is not believed", Size(free))
    });
    [parts(card)].into_iter().chain(disbelieved).chain(foreign_parts(card)).collect()
}

fn on_apple_gpu(message: &Allocation) -> Option<Vec<String>> {
    let [limit, live, other] = [message.limit?, message.allocated?, message.other_allocations?].map(gib);
    Some(vec![
        format!("of {limit:.2} GiB allowed: {live:.2} in PyTorch's allocator, {other:.2} outside it"),
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit but adds no memory, so the machine may swap or stall".into(),
    ])
}

/// "of 23.65 GiB: 10.33 live, 1.07 idle cache, 12.21 not this allocator's, 0.04 free"
fn parts(card: &Card) -> String {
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

fn foreign_parts(card: &Card) -> Vec<String> {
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
        let pids = numbered("PID", card.neighbours.iter().map(|other| other.pid));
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

/// What else would have made room, and what would not.
pub fn other_ways(shortage: &Shortage) -> Vec<String> {
    let Some(card) = &shortage.card else { return Vec::new() };
    let name = |obstacle| match obstacle {
        Cause::Fragmentation => "idle cache",
        Cause::GraphPools => "idle graph pools",
        Cause::StrayContexts => "other processes' contexts",
        Cause::OtherProcesses => "other processes' memory",
        _ => "memory outside this allocator",
    };
    let in_the_way = |&(obstacle, bytes): &(Cause, u64)| {
        format!("{} of {} is in the way too", Size(bytes), name(obstacle))
    };
    let mut details: Vec<String> = shortage.obstacles.iter().map(in_the_way).collect();
    if shortage.would_pass_alone {
        details.push(
            "clearing the card of all else would let this request through, but leave little room".into(),
        );
    }
    let other_cap = card.limit.filter(|_| shortage.cause != Cause::Cap);
    details.extend(other_cap.map(|limit| format!("the process is also capped at {}", Size(limit))));
    details.extend(
        shortage.hint.map(|hint| format!("PyTorch's hint about fragmentation {}", worth(hint, card))),
    );
    details
}

fn worth(hint: Hint, card: &Card) -> String {
    match hint {
        Hint::Applies => "does apply here".into(),
        Hint::MayHelp { idle } => {
            format!("may get this request through, but wins back {} at most", Size(idle))
        }
        Hint::NoLayoutFits => "does not apply: live tensors and the request alone exceed the card".into(),
        Hint::TooLittleIdle { idle } => {
            format!(
                "does not apply: only {} is idle, {:.1}% of the card",
                Size(idle),
                gib(idle) * 100.0 / gib(card.total)
            )
        }
    }
}
