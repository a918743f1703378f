//! Failures that come with no account of the card: the driver's, the libraries', the host's and IPC's.

use vramscope_import::text::{Failure, Message, Victim};
use vramscope_report::{Device, Figures, Finding, GIB, Kind, Severity};

use crate::postmortem::allocation;
use crate::postmortem::words::{RECORD, Size, who};

/// No single tensor of this size is meant.
const GIANT_ON_HOST: u64 = 1024 * GIB;

const LESS_HOST_MEMORY: &str = "give the job more host memory, or need less: fewer DataLoader workers, a \
                                smaller prefetch_factor, and a dataset index in NumPy arrays, as each \
                                worker comes to copy Python lists and dicts";
const CONFIRM_KILL: &str =
    "`dmesg -T`, `sacct` or the pod's status says whether the host's OOM killer sent it";

/// The finding for one failure taken alone.
pub(super) fn finding(failure: &Failure) -> Finding {
    let who = who(failure);
    match &failure.message {
        Message::Allocator(message) => allocation::finding(failure, message),
        &Message::AllocatorRetry { device, requested } => {
            let summary = format!(
                "the driver refused {who} more memory, and the allocator freed its cache to try again"
            );
            let fix = format!(
                "the card is nearly full, and each retry stalls the job; to see what fills it, {RECORD}"
            );
            failed_request(note(summary, &fix), device.map(Device::Gpu), requested)
        }
        Message::NvmlAssertion => undetermined(
            format!("{who} ran out of GPU memory, and PyTorch then failed to ask NVML for the figures"),
            "the assertion takes the place of the out-of-memory message where NVML is limited, as on Jetson",
            format!(
                "treat it as an out-of-memory error: print torch.cuda.memory_summary() in a handler, or \
                 {RECORD}"
            ),
        ),
        Message::Driver => driver(failure),
        &Message::Nccl { device, requested } => {
            let what = requested.map_or("its buffers".into(), |bytes| Size(bytes).to_string());
            let finding = undetermined(
                format!(
                    "NCCL could not allocate {what} for {who}, and the log does not say what filled the \
                     card"
                ),
                "NCCL allocates outside PyTorch, which does not give up its idle cache for it",
                format!(
                    "run one collective on each process group before the memory fills, or call \
                     torch.cuda.empty_cache() before this line; to see what fills the card, {RECORD}"
                ),
            );
            failed_request(finding, device.map(Device::Gpu), requested)
        }
        Message::Library { name, status } => undetermined(
            format!("{name} failed in {who} ({status}), which may or may not be a lack of memory"),
            "a full card does this, but so does an earlier kernel's failure, such as an index out of range, \
             or a mismatch of library versions",
            format!(
                "run with CUDA_LAUNCH_BLOCKING=1, or one batch on the CPU, to expose an earlier error; if \
                 none shows, {RECORD}"
            ),
        ),
        &Message::Host { requested, pinned } => {
            failed_request(host(&who, requested, pinned), Some(Device::Cpu), requested)
        }
        &Message::SharedMemory { certain } => shared_memory(certain),
        Message::OomKill { by, victim } => oom_kill(by, victim.as_ref()),
        Message::Killed { loader_worker: true } => Finding {
            details: vec![CONFIRM_KILL.into()],
            ..on_host(
                "a DataLoader worker got SIGKILL, most likely because the host ran out of memory",
                LESS_HOST_MEMORY,
            )
        },
        Message::Killed { loader_worker: false } => undetermined(
            "a process got SIGKILL, and the log does not say from whom".into(),
            "most often the host ran out of memory, but schedulers and launchers send it too. A full GPU \
             does not",
            CONFIRM_KILL.into(),
        ),
        Message::WorkerExited => undetermined(
            "a DataLoader worker died, and the log does not say why".into(),
            "most often the host or /dev/shm ran out of memory, but a crash in the dataset's code looks the \
             same",
            "see `dmesg -T` and `df -h /dev/shm`; with num_workers=0 a crash shows its own traceback".into(),
        ),
        Message::ProducerExited => Finding {
            details: vec![
                "receivers that still use them read freed memory. PyTorch may also warn when none is held \
                 any more"
                    .into(),
            ],
            ..warning(
                Kind::IpcProducerExit,
                format!("{who} exited before the CUDA tensors that it sent were all released"),
                "have receivers clone() what they keep and drop the original, and keep the sender alive \
                 until they have",
            )
        },
        Message::ProducerLimbo => warning(
            Kind::IpcHeld,
            format!(
                "{who} cannot free over 1,000 CUDA blocks, because the processes that it sent them to keep \
                 them"
            ),
            "in the receiver, clone() what must be kept and drop the received tensor at once",
        ),
        Message::DeviceAssertion => note(
            format!("a kernel failed in {who}, as with an index out of range. That is not a lack of memory"),
            "run with CUDA_LAUNCH_BLOCKING=1, or one batch on the CPU, to find the line",
        ),
        Message::WorkerCrashed => note(
            "a DataLoader worker crashed in native code. That is not how a lack of memory shows".into(),
            "run with num_workers=0 and python -X faulthandler to see where",
        ),
        Message::ForkedCuda => note(
            "a forked process tried to use CUDA after its parent had. That is not a lack of memory".into(),
            "keep CUDA out of forked workers, or start them with multiprocessing_context=\"spawn\"",
        ),
        Message::AddressInUse => note(
            "the port for the rendezvous is taken. That is not a lack of memory".into(),
            "stop the leftover job or choose another MASTER_PORT, and check that only one process claims \
             rank 0",
        ),
        Message::Exception { class } => note(
            format!("{who} raised {class}, which is no memory failure that vramscope knows"),
            "cure that error first",
        ),
    }
}

fn undetermined(summary: String, detail: &str, fix: String) -> Finding {
    Finding {
        details: vec![detail.into()],
        fix: Some(fix),
        ..Finding::new(Kind::Undetermined, Severity::Error, summary)
    }
}

fn warning(kind: Kind, summary: String, fix: &str) -> Finding {
    Finding { fix: Some(fix.into()), ..Finding::new(kind, Severity::Warning, summary) }
}

fn note(summary: String, fix: &str) -> Finding {
    Finding { severity: Severity::Note, ..warning(Kind::Undetermined, summary, fix) }
}

fn on_host(summary: impl Into<String>, fix: &str) -> Finding {
    Finding {
        device: Some(Device::Cpu),
        fix: Some(fix.into()),
        ..Finding::new(Kind::OomHost, Severity::Error, summary)
    }
}

fn failed_request(finding: Finding, device: Option<Device>, requested_bytes: Option<u64>) -> Finding {
    Finding { device, figures: Some(Figures { requested_bytes, ..Figures::default() }), ..finding }
}

/// The message is the same wherever it is raised, so only the traceback says what was being allocated.
fn driver(failure: &Failure) -> Finding {
    let mentions = |words: &[&str]| {
        let texts =
            failure.frames.iter().take(3).flat_map(|frame| [&frame.function, &frame.source]).flatten();
        texts.into_iter().any(|text| words.iter().any(|word| text.contains(word)))
    };
    let detail = if mentions(&["pin_memory"]) {
        "it was pinning host memory, which is scarce under WSL, and which opens a context on GPU 0 unless a \
         device is set"
    } else if mentions(&["set_device", "_lazy_init", "mem_get_info", "init_process_group"]) {
        "it was opening its context, so the card was full before it began, or it is on the wrong card"
    } else if mentions(&["capture_", "cuda.graph"]) {
        "it was capturing a CUDA graph, for which the driver needs memory that PyTorch's idle cache may hold"
    } else {
        "this message comes from the driver, not PyTorch's allocator: often a context that does not fit on \
         a full card, perhaps the wrong one"
    };
    undetermined(
        format!("{} ran out of memory in a CUDA call, and the message gives no figures", who(failure)),
        detail,
        format!("see `vramscope top` or nvidia-smi for what else is on the card, or {RECORD}"),
    )
}

fn host(who: &str, requested: Option<u64>, pinned: bool) -> Finding {
    let memory = if pinned { "pinned host memory" } else { "host memory" };
    let summary = match requested {
        Some(bytes) => format!("{who} could not get {} of {memory}", Size(bytes)),
        None => format!("{who} ran out of {memory}"),
    };
    match requested {
        Some(bytes) if bytes >= GIANT_ON_HOST => Finding {
            kind: Kind::OomGiantRequest,
            bytes: requested,
            ..on_host(
                summary,
                "check the shapes on this line: so large a request is nearly always a wrong size or an \
                 unintended broadcast",
            )
        },
        _ if pinned => on_host(
            summary,
            "raise the limit on locked memory (ulimit -l, or docker run --ulimit memlock=-1), or pin less",
        ),
        Some(bytes) if bytes >= 4 * GIB => on_host(
            summary,
            "check the shapes on this line; if they are meant, compute it in chunks or give the job more \
             host memory",
        ),
        _ => on_host(summary, LESS_HOST_MEMORY),
    }
}

fn shared_memory(certain: bool) -> Finding {
    let fix = "enlarge /dev/shm (docker run --shm-size=8g or --ipc=host; in Kubernetes, an emptyDir with \
               medium: Memory), or use fewer workers and a smaller prefetch_factor";
    match certain {
        true => on_host("shared memory (/dev/shm) is full", fix),
        false => Finding {
            details: vec![
                "this error has other causes too; `df -h /dev/shm` while the job runs confirms it".into(),
            ],
            ..on_host("shared memory (/dev/shm) is most likely full", fix)
        },
    }
}

fn oom_kill(by: &str, victim: Option<&Victim>) -> Finding {
    let whom = victim.map_or("a process".into(), |victim| format!("{} (PID {})", victim.name, victim.pid));
    let bytes = victim.and_then(|victim| victim.resident);
    let held = bytes.map_or(String::new(), |bytes| format!(", when it held {}", Size(bytes)));
    Finding {
        bytes,
        pids: victim.map(|victim| victim.pid).into_iter().collect(),
        details: vec![format!("the GPU has no part in this. If the job's memory grew over time, {RECORD}")],
        ..on_host(format!("{by} killed {whom} for lack of host memory{held}"), LESS_HOST_MEMORY)
    }
}
