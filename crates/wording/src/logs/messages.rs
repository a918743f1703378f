//! The words for each message, taken alone. The larger families have files of their own.

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_import::text::Message;
use vramscope_libraries::{Purpose, torch};
use vramscope_report::{Device, Figures, Finding, Kind};

use super::phrases::{Size, detailed, monitor, record, when, who, worded};
use super::remedies::{self, MAP_TO_CPU, REBUILD};
use super::{allocation, host, pools, servers};
use crate::advice::CHECK_SHAPES;

pub const CUSTOM_POOL: &str =
    "the request was to a MemPool's own allocator, which can refuse while the card has room";
pub const SEE_POOLS_WARNINGS: &str =
    "see what the MemPool's allocator printed just before, and check its own limits";

pub fn finding(explained: &Explained) -> Finding {
    let (who, system) = (who(explained), explained.context.system);
    let record = record(system, "");
    match &explained.failure.message {
        Message::Allocator(message) => {
            let shortage = explained.shortage.as_ref().expect("an allocator's message has its shortage");
            allocation::finding(explained, message, shortage)
        }
        Message::Pool(message) => pools::finding(explained, message),
        Message::OutsidePool => pools::outside_pool(explained),
        Message::Server(engine, refusal) => servers::finding(explained, engine, refusal),

        Message::Driver if explained.kind == Kind::OomHost => host::pinning(explained),
        Message::Driver => driver(explained),
        Message::NativeAllocation => detailed(
            format!("compiled code in {who} could not get GPU memory, and the message gives no figures"),
            "it asks the driver itself, so it cannot use a framework's idle cache",
            format!("see in {} whether the card is full. If it is not, note that {REBUILD}", monitor(system)),
        ),
        Message::WeightsOffloaded => detailed(
            "the model's weights do not fit in the free GPU memory, so it was not loaded",
            format!(
                "device_map goes by the memory that is free, so a model that is still loaded counts against it; {} shows that",
                monitor(system)
            ),
            "free the GPU, or use a smaller model, fewer bits for each weight, or more GPUs",
        ),
        &Message::MetalBuffer { requested } => {
            let size = requested.map_or(String::new(), |bytes| format!(" of {}", Size(bytes)));
            let fix = match remedies::for_operation(explained) {
                Some(cure) => cure.into(),
                None if explained.context.activity.is_some() => {
                    "use a smaller input or batch, or half precision".into()
                }
                None => format!("{CHECK_SHAPES}, or use a smaller input"),
            };
            let finding = detailed(
                format!("{who} asked for one tensor{size}, which is more than Metal allows in one buffer"),
                "the limit depends on the machine's memory, and freeing memory does not raise it",
                fix,
            );
            Finding { bytes: requested, ..failed_request(finding, None, requested) }
        }
        Message::AddressSpace => detailed(
            format!(
                "{who} ran out of virtual addresses for expandable segments, and not of the card's memory"
            ),
            "each segment reserves addresses for more than the whole card, and each CUDA stream has segments of its own",
            format!(
                "use fewer CUDA streams, lower {} in PYTORCH_ALLOC_CONF, or lift `ulimit -v`",
                torch::ADDRESSES_LIMIT
            ),
        ),
        Message::CustomPool => {
            detailed(format!("{who} could not get GPU memory"), CUSTOM_POOL, SEE_POOLS_WARNINGS)
        }
        &Message::AllocatorRetry { device, requested, free, total } => Finding {
            device: device.map(Device::Gpu),
            figures: Some(Figures {
                requested_bytes: requested,
                free_bytes: free,
                total_bytes: total,
                ..Figures::default()
            }),
            ..worded(
                format!("the driver refused {who} more memory, and its allocator tried again"),
                format!(
                    "the card is nearly full, and each retry stalls the job; to see what fills it, {record}"
                ),
            )
        },
        Message::NvmlAssertion => detailed(
            format!(
                "{who} ran out of GPU memory{}, and PyTorch then failed to ask NVML for the figures",
                when(explained)
            ),
            "the assertion takes the place of the out-of-memory message where NVML is limited, as on Jetson or MIG",
            remedies::need_less(explained),
        ),
        &Message::Nccl { device, requested } => {
            let what = requested.map_or("its buffers".into(), |bytes| Size(bytes).to_string());
            let fix = servers::need_less(explained).unwrap_or_else(|| {
                format!(
                    "run one collective on each process group before the memory fills, or call \
                     torch.cuda.empty_cache() before this line; to see what fills the card, {record}"
                )
            });
            let finding = detailed(
                format!(
                    "NCCL could not allocate {what} for {who}, and the log does not say what filled the card"
                ),
                "NCCL allocates outside the framework's allocator, which does not give up its idle cache for it",
                fix,
            );
            failed_request(finding, device.map(Device::Gpu), requested)
        }
        Message::Library { name, status } => detailed(
            format!(
                "{name} failed in {who} ({}), which may or may not be a lack of memory",
                status.as_deref().unwrap_or("no usable algorithm")
            ),
            "a full card does this, but so does an earlier kernel's failure, such as an index out of range, or a \
             mismatch of library versions",
            format!(
                "see in {} whether the card is full. If it is not, run with CUDA_LAUNCH_BLOCKING=1, or one batch on \
                 the CPU, to expose an earlier error",
                monitor(system)
            ),
        ),
        Message::Unrecognised { quote } => {
            let fix = match explained.context.activity {
                Some(_) => format!("if the GPU's memory is meant, {}", remedies::need_less(explained)),
                None => "watch the GPU's and the host's memory while the job runs. If one fills, use a smaller input, \
                         batch or model"
                    .into(),
            };
            detailed(
                format!(
                    "{who} reported an error about memory{}, in a wording that was not recognised",
                    when(explained)
                ),
                format!("the log says: {quote}"),
                fix,
            )
        }

        &Message::Host { requested, pinned } => host::allocation(explained, requested, pinned),
        &Message::HostTooSmall { needed, available } => host::too_small(needed, available),
        &Message::Mapping { bytes } => host::mapping(explained, bytes),
        Message::PagingFile => host::paging_file(explained),
        &Message::SharedMemory { certain } => host::shared_memory(certain),
        Message::OomKill { by, victim } => host::oom_kill(explained, *by, victim.as_ref()),
        Message::Killed { loader_worker: true } => host::loader_worker_killed(explained),
        Message::Killed { loader_worker: false } => host::killed(explained),
        Message::RemoteWorkerDied => host::remote_worker_died(explained),
        Message::WorkerExited => host::loader_worker_died(explained),

        Message::ProducerExited => detailed(
            format!("{who} exited before the CUDA tensors that it sent were all released"),
            "receivers that still use them read freed memory. PyTorch may also warn when none is held any more",
            "have receivers clone() what they keep and drop the original, and keep the sender alive until they have",
        ),
        Message::ProducerLimbo => worded(
            format!(
                "{who} cannot free over 1,000 CUDA blocks, because the processes that it sent them to keep them"
            ),
            "in the receiver, clone() what must be kept and drop the received tensor at once",
        ),

        &Message::KernelResources { is_shared_memory, required, limit } => {
            let what = if is_shared_memory {
                "on-chip shared memory"
            } else {
                "threads, registers or tensor memory"
            };
            let figures = (required.zip(limit)).map_or(String::new(), |(required, limit)| {
                format!(" (it needs {required}, and the limit is {limit})")
            });
            worded(
                format!(
                    "a kernel needs more {what} than this GPU has for one block{figures}. That is not the card's \
                     memory, and freeing GPU memory will not help"
                ),
                "give the kernel smaller blocks or a lower num_stages, or use another backend for that operation",
            )
        }
        Message::DeviceAssertion => worded(
            format!("a kernel failed in {who}, as with an index out of range. That is not a lack of memory"),
            "run with CUDA_LAUNCH_BLOCKING=1, or one batch on the CPU, to find the line",
        ),
        Message::WorkerCrashed => worded(
            "a DataLoader worker crashed in native code. That is not how a lack of memory shows",
            "run with num_workers=0 and python -X faulthandler to see where",
        ),
        Message::ForkedCuda => worded(
            "a forked process tried to use CUDA after its parent had. That is not a lack of memory",
            "keep CUDA out of forked workers, or start them with multiprocessing_context=\"spawn\"",
        ),
        Message::AddressInUse => worded(
            "a port that the job needs is taken. That is not a lack of memory",
            "stop the leftover job or choose another port, such as MASTER_PORT, and check that only one process claims rank 0",
        ),
        Message::Exited => {
            worded("a process failed, and its cause was not recognised", "look in that process's own output")
        }
        Message::Exception { class } => worded(
            format!("{who} raised {class}, which was not recognised as a memory failure"),
            "cure that error first",
        ),
    }
}

fn failed_request(finding: Finding, device: Option<Device>, requested_bytes: Option<u64>) -> Finding {
    Finding { device, figures: Some(Figures { requested_bytes, ..Figures::default() }), ..finding }
}

/// The message is the same wherever it is raised, so only the traceback says what was being allocated.
fn driver(explained: &Explained) -> Finding {
    let context = &explained.context;
    let look = format!("see what else is on the card in {}", monitor(context.system));
    let other_card = format!("{look}. If it is taken, choose a free one with CUDA_VISIBLE_DEVICES");
    let (detail, fix) = if context.activity == Some(Purpose::TorchLoad) {
        (
            "the GPU that the checkpoint was saved from may be full",
            format!("{MAP_TO_CPU}. If it still fails, {look}"),
        )
    } else if context.failed_in(Purpose::StartsCuda) {
        ("it was starting CUDA, so the card was full before it began, or it is on the wrong card", other_card)
    } else if context.failed_in(Purpose::SelectsDevice) {
        (
            "it was probably opening its context, so the card was full before it began, or it is on the wrong card",
            other_card,
        )
    } else {
        let detail = if context.failed_in(Purpose::QueriesMemory) {
            "this call only asks for figures. It fails on a card that is full, or repeats the error of an earlier call"
        } else if context.failed_in(Purpose::CapturesGraphs) {
            "it was capturing a CUDA graph, for which the driver needs memory that PyTorch's idle cache may hold"
        } else {
            "this message comes from the driver, which does not say who holds the card's memory"
        };
        // The general remedy is PyTorch's, and a log without a traceback may be any program's.
        let less = match context.activity {
            Some(_) => remedies::need_less(explained),
            None => "use a smaller batch, input or model".into(),
        };
        (detail, format!("{look}. If nothing is, {less}"))
    };
    let summary = format!(
        "{} ran out of memory in a call to the GPU's driver{}, and the message gives no figures",
        who(explained),
        when(explained)
    );
    detailed(summary, detail, fix)
}
