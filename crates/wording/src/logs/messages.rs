//! The finding for each message. Those with an account of their own are in other files; here are the
//! driver's, the libraries', the host's and IPC's.

use vramscope_import::text::{Failure, Message, Program, Victim};
use vramscope_report::{Device, Figures, Finding, GIB, Kind, Severity};

use crate::logs::advice::Advice;
use crate::logs::words::{Size, error, who};
use crate::logs::{allocation, pools, servers};

/// No single tensor of this size is meant.
const GIANT_ON_HOST: u64 = 1024 * GIB;

/// The finding for one failure taken alone.
pub(super) fn finding(failure: &Failure) -> Finding {
    let (who, advice) = (who(failure), Advice(failure.setting));
    let record = advice.record("");
    match &failure.message {
        Message::Allocator(message) => allocation::finding(failure, message),
        Message::Pool(message) => pools::finding(failure, message),
        Message::Server(engine, refusal) => servers::finding(failure, *engine, refusal),
        Message::OutsidePool => undetermined(
            "JAX or TensorFlow found no room on the GPU for its compiled code".into(),
            "that lies outside its pool, which takes most of the card as the program starts",
            format!(
                "leave more outside the pool: in JAX, lower XLA_PYTHON_CLIENT_MEM_FRACTION; in TensorFlow, set \
                 TF_FORCE_GPU_ALLOW_GROWTH=true. See what else is on the card in {}",
                advice.monitor()
            ),
        ),
        Message::WeightsOffloaded => Finding {
            details: vec![format!(
                "device_map goes by the memory that is free, so a model that is still loaded counts against it; {} shows that",
                advice.monitor()
            )],
            ..error(
                Kind::OomCapacity,
                "the model's weights do not fit in the free GPU memory, so it was not loaded",
                "free the GPU, or use a smaller model, fewer bits for each weight, or more GPUs",
            )
        },
        &Message::KernelResources { is_shared_memory, required, limit } => {
            let what = if is_shared_memory { "on-chip shared memory" } else { "threads, registers or tensor memory" };
            let figures = required.zip(limit).map_or(String::new(), |(required, limit)| format!(" (it needs {required}, and the limit is {limit})"));
            note(
                format!(
                    "a kernel needs more {what} than this GPU has for one block{figures}. That is not the \
                     card's memory, and freeing GPU memory will not help"
                ),
                "give the kernel smaller blocks or a lower num_stages, or use another backend for that operation",
            )
        }
        &Message::AllocatorRetry { device, requested, free, total } => {
            let summary = format!(
                "the driver refused {who} more memory, and its allocator tried again"
            );
            let fix = format!(
                "the card is nearly full, and each retry stalls the job; to see what fills it, {record}"
            );
            let figures = Figures { requested_bytes: requested, free_bytes: free, total_bytes: total, ..Figures::default() };
            Finding { device: device.map(Device::Gpu), figures: Some(figures), ..note(summary, &fix) }
        }
        Message::NvmlAssertion => undetermined(
            format!("{who} ran out of GPU memory, and PyTorch then failed to ask NVML for the figures"),
            "the assertion takes the place of the out-of-memory message where NVML is limited, as on Jetson",
            format!(
                "treat it as an out-of-memory error: print torch.cuda.memory_summary() in a handler, or \
                 {record}"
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
                     torch.cuda.empty_cache() before this line; to see what fills the card, {record}"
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
                 none shows, {record}"
            ),
        ),
        &Message::Host { requested, pinned } => {
            failed_request(host(&who, requested, pinned, advice), Some(Device::Cpu), requested)
        }
        Message::PagingFile => Finding {
            details: vec!["Windows promises no more than its memory and its paging file together, and counts GPU memory and mapped files too".into()],
            ..on_host(
                format!("Windows would give {who} no more host memory: its paging file is too small"),
                "enlarge the paging file, or let Windows manage its size on a drive with free space: System \
                 Properties > Advanced > Performance > Advanced > Virtual memory",
            )
        },
        &Message::SharedMemory { certain } => shared_memory(certain),
        Message::OomKill { by, victim } => oom_kill(by, victim.as_ref(), advice),
        Message::Killed { loader_worker: true } => Finding {
            details: vec![advice.confirm_kill().into()],
            ..on_host(
                "a DataLoader worker got SIGKILL, most likely because the host ran out of memory",
                &advice.less_host_memory(),
            )
        },
        Message::Killed { loader_worker: false } => {
            let mut finding = undetermined(
                "a process got SIGKILL, and the log does not say from whom".into(),
                "most often the host ran out of memory, but schedulers and launchers send it too. A full GPU \
                 does not",
                format!("{}. If it did, {}", advice.confirm_kill(), advice.less_host_memory()),
            );
            finding.details.extend(failure.setting.host_use.map(|used| format!("DeepSpeed last saw {used}% of the host's memory in use")));
            finding
        }
        Message::WorkerExited => undetermined(
            "a DataLoader worker died, and the log does not say why".into(),
            "most often the host ran out of memory, or of shared memory, but a crash in the dataset's code looks the \
             same",
            advice.after_worker_died(),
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
        Message::Exited => note("a process failed, and the log does not say why".into(), "look in that process's own output"),
        Message::Exception { class } => note(
            format!("{who} raised {class}, which is no memory failure that vramscope knows"),
            "cure that error first",
        ),
    }
}

fn undetermined(summary: String, detail: &str, fix: String) -> Finding {
    Finding { details: vec![detail.into()], ..error(Kind::Undetermined, summary, fix) }
}

fn warning(kind: Kind, summary: String, fix: &str) -> Finding {
    Finding { fix: Some(fix.into()), ..Finding::new(kind, Severity::Warning, summary) }
}

fn note(summary: String, fix: &str) -> Finding {
    Finding { severity: Severity::Note, ..warning(Kind::Undetermined, summary, fix) }
}

fn on_host(summary: impl Into<String>, fix: &str) -> Finding {
    Finding { device: Some(Device::Cpu), ..error(Kind::OomHost, summary, fix) }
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
    } else if mentions(&["_lazy_init"]) {
        "it was starting CUDA, so the card was full before it began, or it is on the wrong card"
    } else if mentions(&["set_device", "init_process_group"]) {
        "it was probably opening its context, so the card was full before it began, or it is on the wrong card"
    } else if mentions(&["mem_get_info"]) {
        "this call only asks for figures. It fails on a card that is full, or repeats the error of an earlier call"
    } else if mentions(&["capture_", "cuda.graph"]) {
        "it was capturing a CUDA graph, for which the driver needs memory that PyTorch's idle cache may hold"
    } else {
        "this message comes from the driver, not PyTorch's allocator: often a context that does not fit on \
         a full card, perhaps the wrong one"
    };
    let advice = Advice(failure.setting);
    let others = format!("see what else is on the card in {}", advice.monitor());
    let fix = match failure.setting.program {
        Program::Unknown => format!("{others}, or {}", advice.record("")),
        _ => format!("{others}. If nothing is, {}", advice.need_less()),
    };
    undetermined(
        format!("{} ran out of memory in a CUDA call, and the message gives no figures", who(failure)),
        detail,
        fix,
    )
}

fn host(who: &str, requested: Option<u64>, pinned: bool, advice: Advice) -> Finding {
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
        _ => on_host(summary, &advice.less_host_memory()),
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

fn oom_kill(by: &str, victim: Option<&Victim>, advice: Advice) -> Finding {
    let whom = victim.map_or("a process".into(), |victim| format!("{} (PID {})", victim.name, victim.pid));
    let bytes = victim.and_then(|victim| victim.resident);
    let held = bytes.map_or(String::new(), |bytes| format!(", when it held {}", Size(bytes)));
    Finding {
        bytes,
        pids: victim.map(|victim| victim.pid).into_iter().collect(),
        details: vec![format!(
            "the GPU has no part in this. If the job's memory grew over time, {}",
            advice.record("")
        )],
        ..on_host(format!("{by} killed {whom} for lack of host memory{held}"), &advice.less_host_memory())
    }
}
