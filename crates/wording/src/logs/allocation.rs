//! An out-of-memory message from one of PyTorch's device allocators.

use vramscope_diagnose::occupancy::{Cause, Occupancy};
use vramscope_diagnose::postmortem::allocation::{Request, Shortage};
use vramscope_diagnose::postmortem::card::Card;
use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_import::text::{Allocation, Backend, System};
use vramscope_libraries::Purpose;
use vramscope_report::{Device, Figures, Finding};

use super::phrases::{Size, monitor, numbered, record, when, who, worded};
use super::remedies::{self, MAP_TO_CPU, REBUILD};
use super::{arithmetic, messages, servers};
use crate::advice::{CHECK_SHAPES, ONE_GPU_EACH, RAISE_CAP, REUSE_BLOCKS, SET_EXPANDABLE, WORKERS_OFF_GPU};
use crate::oom;

pub fn finding(explained: &Explained, message: &Allocation, shortage: &Shortage) -> Finding {
    let place = match (message.backend, message.device) {
        (Backend::Mps, _) => "the Apple GPU".into(),
        (_, Some(index)) => Device::Gpu(index).to_string(),
        (_, None) => "a GPU".into(),
    };
    let requested = message.requested.filter(|_| !message.overflowed);
    let failed =
        requested.map_or("ran out of memory".into(), |bytes| format!("could not get {}", Size(bytes)));
    let summary =
        format!("{} {failed} on {place}{}: {}", who(explained), when(explained), reason(message, shortage));

    let mut details = arithmetic::figures(message, shortage);
    details.extend(doubt(explained, message, shortage));
    details.extend(message.custom_pool.then(|| messages::CUSTOM_POOL.into()));
    details.extend(arithmetic::other_ways(shortage));
    let bytes = bytes(message, shortage);
    Finding {
        details,
        bytes,
        saves_bytes: bytes.filter(|_| shortage.cause == Cause::StrayContexts),
        pids: match (shortage.cause, &shortage.card) {
            (Cause::StrayContexts, Some(card)) => {
                card.bare_contexts().iter().map(|context| context.pid).collect()
            }
            (Cause::OtherProcesses, _) => shortage.large_neighbours.clone(),
            _ => Vec::new(),
        },
        device: message.device.map(Device::Gpu),
        figures: Some(Figures {
            requested_bytes: requested,
            total_bytes: message.total,
            allocated_bytes: message.allocated,
            reserved_bytes: message.reserved,
            free_bytes: message.free,
            limit_bytes: message.limit,
        }),
        ..worded(summary, fix(explained, message, shortage))
    }
}

fn reason(message: &Allocation, shortage: &Shortage) -> String {
    if let Some(card) = &shortage.card {
        return oom::reason(shortage.cause, &card.occupancy(), Size);
    }
    let size = |bytes: Option<u64>| Size(bytes.unwrap_or(0));
    match shortage.cause {
        Cause::GiantRequest if message.overflowed => "it asked for more than an exbibyte".into(),
        Cause::TooFewFigures => "the message lacks the figures that would say why".into(),
        Cause::OutsideAllocator => {
            format!("Metal holds {} for it outside PyTorch's allocator", size(message.other_allocations))
        }
        Cause::Capacity => {
            format!(
                "its own allocations take {} of the {} allowed",
                size(message.allocated),
                size(message.limit)
            )
        }
        cause => {
            let Allocation { total, free, limit, .. } = *message;
            let request = message.requested.unwrap_or(0);
            oom::reason(cause, &Occupancy { request, total, free, limit, ..Occupancy::default() }, Size)
        }
    }
}

/// What is in the way.
fn bytes(message: &Allocation, shortage: &Shortage) -> Option<u64> {
    let card = shortage.card.as_ref().map(Card::occupancy);
    match shortage.cause {
        Cause::GiantRequest => message.requested.filter(|_| !message.overflowed),
        Cause::Capacity => card.map_or(message.allocated, |card| Some(card.live)),
        Cause::Cap => card.map_or(message.limit, |card| card.limit),
        Cause::OutsideAllocator => card.map_or(message.other_allocations, |card| card.outside),
        Cause::Fragmentation => card?.idle,
        Cause::GraphPools => Some(card?.graph_pools),
        Cause::StrayContexts => Some(card?.bare_contexts),
        Cause::OtherProcesses => Some(card?.others),
        Cause::Foreign => Some(card?.unowned),
        Cause::RoomLeft | Cause::TooFewFigures => None,
    }
}

/// What the message leaves open.
fn doubt(explained: &Explained, message: &Allocation, shortage: &Shortage) -> Option<String> {
    let context = &explained.context;
    let may_be_in_a_loop = matches!(
        context.activity,
        None | Some(
            Purpose::Trainer | Purpose::Backward | Purpose::ActivationCheckpointing | Purpose::NoGrad
        )
    );
    Some(match shortage.cause {
        Cause::Capacity if may_be_in_a_loop && shortage.card.is_some() => format!(
            "one message cannot tell a large step from a leak. If earlier steps fitted, {}",
            record(context.system, "")
        ),
        Cause::StrayContexts => {
            "processes of one small size are usually this job's other ranks or workers".into()
        }
        Cause::Foreign => {
            "that is more than a context takes. It is most likely other processes', but this message \
                           cannot rule out a library within this one"
                .into()
        }
        Cause::RoomLeft if !message.custom_pool => {
            let cap = "a cap that this version does not print (set_per_process_memory_fraction); ";
            format!(
                "it may be {}a limit of WSL, Windows, MPS or a vGPU; a driver's limit on one allocation; or a \
                 neighbour that freed its memory just afterwards",
                if message.limit.is_some() { "" } else { cap }
            )
        }
        Cause::TooFewFigures if message.backend == Backend::CudaMallocAsync => {
            "this is the cudaMallocAsync backend, which prints fewer figures than PyTorch's own allocator"
                .into()
        }
        _ => return None,
    })
}

fn fix(explained: &Explained, message: &Allocation, shortage: &Shortage) -> String {
    let (context, system) = (&explained.context, explained.context.system);
    let for_server = servers::need_less(explained);
    let fix = match shortage.cause {
        Cause::GiantRequest => smaller_request(explained, message, shortage),
        Cause::Capacity => return need_less(explained, shortage),
        Cause::Cap => RAISE_CAP.into(),
        Cause::Fragmentation => for_server.unwrap_or_else(|| defragment(message, system)),
        Cause::GraphPools => for_server.unwrap_or(SHARE_GRAPH_POOLS.into()),
        Cause::StrayContexts if message.device.is_none_or(|device| device == 0) => {
            format!("if they are ranks, {ONE_GPU_EACH}. If they are workers, {WORKERS_OFF_GPU}")
        }
        Cause::StrayContexts => format!("{WORKERS_OFF_GPU}. If they are ranks, {ONE_GPU_EACH}"),
        Cause::OtherProcesses => stop_neighbours(explained, message, &shortage.large_neighbours),
        Cause::OutsideAllocator if message.backend == Backend::Mps => {
            "keep input shapes the same, as compiled graphs are cached for each, and call torch.mps.empty_cache()".into()
        }
        Cause::OutsideAllocator => for_server.unwrap_or_else(|| {
            format!(
                "look for a second allocator in the process, such as another framework that it imports, or {}",
                record(system, ", which names the library")
            )
        }),
        Cause::Foreign => format!(
            "look in {} while the job runs; stop or move what else is on this GPU, be it another job or this job's \
             own workers",
            monitor(system)
        ),
        Cause::RoomLeft if message.custom_pool => messages::SEE_POOLS_WARNINGS.into(),
        Cause::RoomLeft if system == System::Windows => {
            "Windows backs GPU memory with the host's: close other programs or enlarge the paging file".into()
        }
        Cause::RoomLeft => format!(
            "look for such a limit, and {}",
            record(system, ", which sees the card at the moment of the failure")
        ),
        Cause::TooFewFigures => {
            return format!("{}. To rule out other processes, look in {}", need_less(explained, shortage), monitor(system));
        }
    };
    // A checkpoint goes to the GPU that it was saved from, which may be somebody else's.
    let is_misplaced = matches!(shortage.cause, Cause::OtherProcesses | Cause::Foreign);
    let may_not_be_enough =
        shortage.is_nearly_full && context.engine.is_none() && shortage.cause != Cause::GiantRequest;
    match context.activity {
        Some(Purpose::TorchLoad) if is_misplaced => {
            format!("{MAP_TO_CPU}. If this GPU is the one that you meant, {fix}")
        }
        _ if may_not_be_enough => {
            format!(
                "{fix}. The card is nearly full even so; if that is not enough, {}",
                remedies::need_less(explained)
            )
        }
        _ => fix,
    }
}

const SHARE_GRAPH_POOLS: &str = "capture fewer graphs. Those that always replay in the order of their capture, and \
                                 never at once, can share one pool: torch.cuda.graph(graph, pool=first.pool()). In any \
                                 other order one overwrites another's output";

fn need_less(explained: &Explained, shortage: &Shortage) -> String {
    let in_general = remedies::need_less(explained);
    match remedies::for_operation(explained).filter(|_| shortage.request >= Request::Large) {
        Some(cure) => format!("{cure}. Otherwise {in_general}"),
        None if shortage.request >= Request::Dominant && explained.context.activity.is_none() => {
            format!("this one request is very large: {CHECK_SHAPES}. Otherwise {in_general}")
        }
        None => in_general,
    }
}

fn smaller_request(explained: &Explained, message: &Allocation, shortage: &Shortage) -> String {
    let context = &explained.context;
    let is_absurd = shortage.request == Request::Absurd;
    // Whoever runs a ready-made program chooses the size of its input, and not its tensors' shapes.
    let is_ready_made = context.engine.is_some()
        || matches!(
            context.activity,
            Some(Purpose::ImageGeneration | Purpose::ImageDecoding | Purpose::Generation)
        );
    match remedies::for_operation(explained) {
        _ if is_absurd && context.is_in_unknown_package => {
            format!("{REBUILD}. Otherwise check the sizes that it is given")
        }
        _ if message.overflowed => {
            "look for a negative, overflowed or uninitialised size on this line".into()
        }
        Some(cure) => cure.into(),
        None if is_ready_made => {
            "make the input much smaller, such as its resolution, length or number of frames. No \
                                  offloading makes room for one tensor of this size"
                .into()
        }
        None if is_absurd && !context.is_in_pytorch => {
            format!("{CHECK_SHAPES}. If the line calls an extension: {REBUILD}")
        }
        None => format!("{CHECK_SHAPES} (for attention, with scaled_dot_product_attention)"),
    }
}

fn defragment(message: &Allocation, system: System) -> String {
    if message.expandable {
        format!("expandable segments are on already: {REUSE_BLOCKS}")
    } else if message.backend == Backend::Xpu || system != System::Linux {
        REUSE_BLOCKS.into()
    } else if message.old_wording {
        format!(
            "{REUSE_BLOCKS}. From PyTorch 1.10, try PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128; from 2.1, \
             expandable_segments:True is the better cure"
        )
    } else {
        format!("{SET_EXPANDABLE}. If that is on already, or is not supported, {REUSE_BLOCKS}")
    }
}

fn stop_neighbours(explained: &Explained, message: &Allocation, pids: &[u32]) -> String {
    let monitor = monitor(explained.context.system);
    let stop = match pids {
        [] => format!("see them in {monitor}, on the host; stop them, or use another GPU"),
        _ => format!(
            "see what runs as {} in {monitor}; stop it, or use another GPU",
            numbered("PID", pids.iter().copied())
        ),
    };
    let may_be_ranks = explained.failure.rank.is_some_and(|rank| rank > 0) || pids.len() > 1;
    if message.device == Some(0) && may_be_ranks && explained.context.engine.is_none() {
        return format!("{stop}. If they are this job's ranks, all on GPU 0, {ONE_GPU_EACH}");
    }
    stop
}
