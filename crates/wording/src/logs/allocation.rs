//! The finding for an out-of-memory message of one of PyTorch's device allocators.

use vramscope_import::text::{Allocation, Backend, Failure, Program, Setting, System};
use vramscope_report::{Device, Figures, Finding, Kind};

use crate::advice::{CHECK_SHAPES, ONE_GPU_EACH, WORKERS_OFF_GPU};
use crate::advice::{RAISE_CAP, SET_EXPANDABLE};
use crate::logs::advice::Advice;
use crate::logs::card::Card;
use crate::logs::evidence::{arithmetic, contributors, foreign_parts, hint_verdict};
use crate::logs::words::{Size, error, gib, listed, who};
use crate::oom;
use vramscope_diagnose::occupancy::{Cause, Occupancy};

/// A request of one part in this many of the card may come from a wrong shape.
const LARGE_REQUEST: u64 = 4;
/// A neighbour is named if it holds one part in this many of what all of them do.
const WORTH_NAMING: u64 = 10;

pub(super) fn finding(failure: &Failure, message: &Allocation) -> Finding {
    let place = match (message.backend, message.device) {
        (Backend::Mps, _) => "the Apple GPU".into(),
        (_, Some(index)) => Device::Gpu(index).to_string(),
        (_, None) => "a GPU".into(),
    };
    let opening = match message.requested {
        Some(request) if !message.overflowed => {
            format!("{} could not get {} on {place}", who(failure), Size(request))
        }
        _ => format!("{} ran out of memory on {place}", who(failure)),
    };
    let system = if message.backend == Backend::Mps { System::Mac } else { failure.setting.system };
    let advice = Advice(Setting { system, ..failure.setting });
    let verdict = match Card::new(message) {
        Some(card) => from_card(&card, message, failure.rank, advice),
        None if message.backend == Backend::Mps => {
            mps(message, advice).unwrap_or_else(|| without_figures(message, advice))
        }
        None => without_figures(message, advice),
    };
    Finding {
        summary: format!("{opening}: {}", verdict.summary),
        device: message.device.map(Device::Gpu),
        figures: Some(Figures {
            requested_bytes: message.requested.filter(|_| !message.overflowed),
            total_bytes: message.total,
            allocated_bytes: message.allocated,
            reserved_bytes: message.reserved,
            free_bytes: message.free,
            limit_bytes: message.limit,
        }),
        ..verdict
    }
}

fn verdict(bytes: Option<u64>, fix: impl Into<String>) -> Finding {
    Finding { bytes, ..error(Kind::Undetermined, "", fix) }
}

fn with_cause(cause: Cause, card: &Occupancy, finding: Finding) -> Finding {
    Finding { kind: oom::kind(cause), summary: oom::reason(cause, card, Size), ..finding }
}

fn with_reason(kind: Kind, bytes: Option<u64>, reason: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { bytes, ..error(kind, reason, fix) }
}

fn from_card(card: &Card, message: &Allocation, rank: Option<u32>, advice: Advice) -> Finding {
    let cause = card.occupancy().cause();
    let mut finding = with_cause(cause, &card.occupancy(), cure(cause, card, message, rank, advice));
    let mut details = vec![arithmetic(card)];
    if let Some(free) = message.free.filter(|_| card.free.is_none()) {
        details.push(format!(
            "the message's {} of free memory is more than the card, so it is not believed",
            Size(free)
        ));
    }
    details.extend(foreign_parts(card));
    details.append(&mut finding.details);
    details.extend(contributors(cause, card));
    details.extend(message.hint.then(|| hint_verdict(cause, card)).flatten());
    Finding { details, ..finding }
}

fn cure(cause: Cause, card: &Card, message: &Allocation, rank: Option<u32>, advice: Advice) -> Finding {
    let idle = card.idle.unwrap_or(0);
    match cause {
        Cause::GiantRequest => verdict(Some(card.request), CHECK_SHAPES),
        Cause::Capacity => capacity(card, advice),
        Cause::Cap => verdict(card.limit, RAISE_CAP),
        Cause::Fragmentation => verdict(Some(idle), defragment(message, advice)),
        Cause::GraphPools => verdict(
            Some(card.graph_pools),
            "capture fewer graphs. Those that always replay in the order of their capture, and never at once, can share \
             one pool: torch.cuda.graph(graph, pool=first.pool()). In any other order one overwrites another's output",
        ),
        Cause::StrayContexts => stray_contexts(card, message.device),
        Cause::OtherProcesses => other_processes(card, message.device, rank, advice),
        Cause::OutsideAllocator => {
            let outside = card.own_outside.unwrap_or(0);
            let fix = match advice.0.program {
                Program::Server(engine) => advice.for_server(engine),
                _ => format!(
                    "look for a second allocator in the process (TensorFlow and JAX take most of a card when \
                     they start; also CuPy, DALI, cuFFT plans and NCCL communicators), or {}",
                    advice.record(", which names the library")
                ),
            };
            verdict(Some(outside), fix)
        }
        Cause::Foreign => Finding {
            details: vec![
                "that is more than a context takes. It is most likely other processes', but this message \
                 cannot rule out a library within this one"
                    .into(),
            ],
            ..verdict(
                Some(card.unaccounted),
                format!(
                    "look in {} while the job runs; stop or move what else is on this GPU, be it another job \
                     or this job's own workers",
                    advice.monitor()
                ),
            )
        },
        Cause::RoomLeft => room_left(card, advice),
        Cause::TooFewFigures => {
            let fix = match message.backend {
                Backend::CudaMallocAsync => {
                    "run once with the native allocator (unset backend:cudaMallocAsync), whose message says \
                     more, and see nvidia-smi for other processes"
                }
                _ => "see what else is on the device while the job runs",
            };
            verdict(None, fix)
        }
    }
}

fn capacity(card: &Card, advice: Advice) -> Finding {
    let Card { live, request, total, .. } = *card;
    let (is_server, need_less) = (matches!(advice.0.program, Program::Server(_)), advice.need_less());
    let fix = match request >= total / LARGE_REQUEST && advice.0.program == Program::Unknown {
        true => format!(
            "this one request is {}% of the card: {CHECK_SHAPES}. Otherwise {need_less}",
            request * 100 / total.max(1)
        ),
        false => need_less,
    };
    let leak = || {
        format!(
            "one message cannot tell a large step from a leak. If earlier steps fitted, {}",
            advice.record("")
        )
    };
    Finding { details: (!is_server).then(leak).into_iter().collect(), ..verdict(Some(live), fix) }
}

fn defragment(message: &Allocation, advice: Advice) -> String {
    if let Program::Server(engine) = advice.0.program {
        return advice.for_server(engine);
    }
    match message.backend {
        backend if backend == Backend::Xpu || !advice.has_expandable_segments() => {
            "keep tensor sizes the same from step to step, or run the largest batch first".into()
        }
        _ if message.old_wording => {
            "run the largest batch first, or pad to a few sizes. From PyTorch 1.10, try \
             PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128; from 2.1, expandable_segments:True is the \
             better cure"
                .into()
        }
        _ => {
            format!(
                "{SET_EXPANDABLE}. If that is on already, or is not supported, run the largest \
             batch first or pad to a few sizes"
            )
        }
    }
}

fn stray_contexts(card: &Card, device: Option<u32>) -> Finding {
    let contexts = card.bare_contexts();
    let bytes = contexts.iter().map(|context| context.bytes).sum();
    let detail = "processes of one small size are usually this job's other ranks or workers".into();
    let fix = match device {
        Some(0) | None => {
            format!("if they are ranks, {ONE_GPU_EACH}. If they are workers, {WORKERS_OFF_GPU}")
        }
        Some(_) => format!("{WORKERS_OFF_GPU}. If they are ranks, {ONE_GPU_EACH}"),
    };
    Finding {
        details: vec![detail],
        pids: contexts.iter().map(|context| context.pid).collect(),
        saves_bytes: Some(bytes),
        ..verdict(Some(bytes), fix)
    }
}

fn other_processes(card: &Card, device: Option<u32>, rank: Option<u32>, advice: Advice) -> Finding {
    let bytes = card.others_bytes();
    let large =
        card.neighbours.iter().filter(|other| other.bytes * WORTH_NAMING >= bytes).map(|other| other.pid);
    let pids: Vec<u32> = large.collect();
    let mut fix = match pids.is_empty() {
        true => format!("see them in {}, on the host; stop them, or use another GPU", advice.monitor()),
        false => format!(
            "see what runs as {} in {}; stop it, or use another GPU",
            listed("PID", pids.iter().copied()),
            advice.monitor()
        ),
    };
    if device == Some(0) && (rank.is_some_and(|rank| rank > 0) || pids.len() > 1) {
        fix += &format!(". If they are this job's ranks, all on GPU 0, {ONE_GPU_EACH}");
    }
    Finding { pids, ..verdict(Some(bytes), fix) }
}

fn room_left(card: &Card, advice: Advice) -> Finding {
    let unprinted = if card.limit.is_some() {
        ""
    } else {
        "a cap that this version does not print (set_per_process_memory_fraction); "
    };
    let detail = format!(
        "it may be {unprinted}a limit of WSL, Windows, MPS or a vGPU; a driver's limit on one allocation; \
         or a neighbour that freed its memory just afterwards"
    );
    let fix = format!(
        "look for such a limit, and {}",
        advice.record(", which sees the card at the moment of the failure")
    );
    Finding { details: vec![detail], ..verdict(None, fix) }
}

/// Apple's memory is unified, and the limit is a multiple of what Metal recommends, not a card's size.
fn mps(message: &Allocation, advice: Advice) -> Option<Finding> {
    let (request, live, other, limit) =
        (message.requested?, message.allocated?, message.other_allocations?, message.limit?);
    let finding = if request > limit {
        with_reason(
            Kind::OomGiantRequest,
            Some(request),
            format!("that is more than all {} allowed", Size(limit)),
            CHECK_SHAPES,
        )
    } else if other > live.max(request) {
        let reason = format!("Metal holds {} for it outside PyTorch's allocator", Size(other));
        let fix = "keep input shapes the same, as compiled graphs are cached for each, and call \
                   torch.mps.empty_cache()";
        with_reason(Kind::OutsideAllocator, Some(other), reason, fix)
    } else {
        let reason = format!("its own allocations take {} of the {} allowed", Size(live), Size(limit));
        with_reason(Kind::OomCapacity, Some(live), reason, advice.need_less())
    };
    let details = vec![
        format!(
            "of {:.2} GiB allowed: {:.2} in PyTorch's allocator, {:.2} outside it",
            gib(limit),
            gib(live),
            gib(other)
        ),
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit but adds no memory, so the machine may swap \
         or stall"
            .into(),
    ];
    Some(Finding { details, ..finding })
}

fn without_figures(message: &Allocation, advice: Advice) -> Finding {
    if message.overflowed {
        let fix = "look for a negative, overflowed or uninitialised size on this line";
        return with_reason(Kind::OomGiantRequest, None, "it asked for more than an exbibyte", fix);
    }
    let card = Occupancy {
        request: message.requested.unwrap_or(0),
        total: message.total,
        free: message.free,
        limit: message.limit,
        ..Occupancy::default()
    };
    if message.refused_by_limit {
        return with_cause(Cause::Cap, &card, verdict(message.limit, RAISE_CAP));
    }
    if message.total.is_some_and(|total| card.request > total) {
        return with_cause(Cause::GiantRequest, &card, verdict(message.requested, CHECK_SHAPES));
    }
    let detail = match (message.backend, message.requested, message.device) {
        (Backend::CudaMallocAsync, None, None) => {
            Some("from PyTorch 2.3, a bug cuts cudaMallocAsync's message short on device 0")
        }
        (Backend::Cuda | Backend::Rocm, Some(_), None) => {
            Some("PyTorch 2.3 cuts this message short on device 0; 2.4 prints it whole")
        }
        _ => None,
    };
    let fix = match advice.0.program {
        Program::Server(engine) => advice.for_server(engine),
        _ => format!("get the whole message, or {}", advice.record("")),
    };
    Finding {
        details: detail.map(str::to_owned).into_iter().collect(),
        ..with_reason(Kind::Undetermined, None, "the message lacks the figures that would say why", fix)
    }
}
