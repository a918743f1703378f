//! Failures of the host's memory, and deaths that may be one.

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_import::text::{Killer, Message, System, Victim};
use vramscope_libraries::Purpose;
use vramscope_report::{Device, Figures, Finding, GIB, Kind, MIB};

use super::phrases::{Size, detailed, record, when, who, worded};

/// From this size, one request deserves a look before all else that the job holds.
const LARGE_REQUEST: u64 = 4 * GIB;
/// A host is seldom so full that it cannot map this much, since mapping takes no memory yet.
const SMALL_MAPPING: u64 = 256 * MIB;

fn on_host(finding: Finding, requested_bytes: Option<u64>) -> Finding {
    let figures = requested_bytes.map(|_| Figures { requested_bytes, ..Figures::default() });
    Finding { device: Some(Device::Cpu), figures, ..finding }
}

pub fn allocation(explained: &Explained, requested: Option<u64>, pinned: bool) -> Finding {
    let memory = if pinned { "pinned host memory" } else { "host memory" };
    let failed = requested
        .map_or(format!("ran out of {memory}"), |bytes| format!("could not get {} of {memory}", Size(bytes)));
    let summary = format!("{} {failed}{}", who(explained), when(explained));
    let is_giant = explained.kind == Kind::OomGiantRequest;
    let fix = match requested {
        _ if is_giant => "check the shapes on this line: so large a request is nearly always a wrong size or an \
                          unintended broadcast"
            .into(),
        _ if pinned => "pin less, or raise the limit on locked memory (ulimit -l, or docker run --ulimit memlock=-1)".into(),
        Some(LARGE_REQUEST..) if !is_loading(explained) => {
            "check the shapes on this line; if they are meant, use a smaller input, compute it in chunks or give the \
             job more host memory"
                .into()
        }
        _ => need_less(explained),
    };
    let finding =
        Finding { bytes: requested.filter(|_| is_giant), ..on_host(worded(summary, fix), requested) };
    Finding { figures: Some(finding.figures.clone().unwrap_or_default()), ..finding }
}

pub fn pinning(explained: &Explained) -> Finding {
    let summary = format!("{} ran out of memory while pinning host memory", who(explained));
    let detail = "the driver has the same words for the host's pinned memory as for the card's. Pinned memory cannot be \
                  swapped, and Windows and WSL allow much less of it";
    let fix = "pin less, or set pin_memory=False. If even a small tensor fails, the context that pinning opens did not \
               fit on the current GPU, which is GPU 0 unless another is chosen";
    on_host(detailed(summary, detail, fix), None)
}

pub fn too_small(needed: u64, available: u64) -> Finding {
    let summary = format!(
        "the model needs {} of the host's memory, and {} is available",
        Size(needed),
        Size(available)
    );
    let detail =
        "this is RAM, and not the GPU's memory. In a container, the page cache may be counted as used";
    let fix = "close other programs or raise the container's limit, or use a smaller or more quantised model or a \
               shorter context";
    on_host(detailed(summary, detail, fix), Some(needed))
}

pub fn mapping(explained: &Explained, bytes: Option<u64>) -> Finding {
    let size = bytes.map_or("a file".into(), |bytes| format!("{} of a file", Size(bytes)));
    let summary = format!("{} could not map {size} into memory", who(explained));
    let finding = match bytes {
        Some(SMALL_MAPPING..) => detailed(
            summary,
            "the kernel refuses a private mapping that RAM and swap could not back, or that passes `ulimit -v`",
            "add RAM or swap, lift `ulimit -v`, or split the file into smaller shards",
        ),
        _ => detailed(
            summary,
            "so small a mapping usually fails because the process has vm.max_map_count mappings already, and not for \
             lack of RAM. Each tensor that another process has shared is one mapping",
            "clone() the shared tensors that you keep, such as a loader's batches, or raise vm.max_map_count with sysctl",
        ),
    };
    on_host(finding, bytes)
}

pub fn paging_file(explained: &Explained) -> Finding {
    let finding = detailed(
        format!("Windows would give {} no more host memory: its paging file is too small", who(explained)),
        "Windows promises no more than its memory and its paging file together, and counts GPU memory and mapped files too",
        "enlarge the paging file, or let Windows manage its size on a drive with free space: System Properties > \
         Advanced > Performance > Advanced > Virtual memory",
    );
    on_host(finding, None)
}

pub fn shared_memory(is_certain: bool) -> Finding {
    let fix = "enlarge /dev/shm (docker run --shm-size=8g or --ipc=host; in Kubernetes, an emptyDir with medium: \
               Memory), or use fewer workers and a smaller prefetch_factor";
    let doubt = "this error has other causes too; `df -h /dev/shm` while the job runs confirms it";
    let finding = match is_certain {
        true => worded("shared memory (/dev/shm) is full", fix),
        false => detailed("shared memory (/dev/shm) is most likely full", doubt, fix),
    };
    on_host(finding, None)
}

pub fn oom_kill(explained: &Explained, killer: Killer, victim: Option<&Victim>) -> Finding {
    let by = match killer {
        Killer::Kernel => "the kernel",
        Killer::Cgroup => "the kernel, at a cgroup's limit,",
        Killer::Scheduler => "the scheduler",
        Killer::Container => "the container runtime",
        Killer::MemoryMonitor => "the cluster's memory monitor",
    };
    let whom = victim.map_or("a process".into(), |victim| format!("{} (PID {})", victim.name, victim.pid));
    let bytes = victim.and_then(|victim| victim.resident);
    let held = bytes.map_or(String::new(), |bytes| format!(", when it held {}", Size(bytes)));
    let finding = detailed(
        format!("{by} killed {whom} for lack of host memory{held}"),
        format!(
            "this is RAM, and not the GPU's memory. If the job's memory grew over time, {}",
            record(explained.context.system, "")
        ),
        need_less(explained),
    );
    Finding { bytes, pids: victim.map(|victim| victim.pid).into_iter().collect(), ..on_host(finding, None) }
}

pub fn loader_worker_killed(explained: &Explained) -> Finding {
    let summary = "a DataLoader worker got SIGKILL, most likely because the host ran out of memory";
    on_host(detailed(summary, confirm_kill(explained), need_less(explained)), None)
}

pub fn killed(explained: &Explained) -> Finding {
    let mut finding = detailed(
        "a process got SIGKILL, and the log does not say from whom",
        "most often the host ran out of memory, but schedulers and launchers send it too. A full GPU does not",
        format!("{}. If it did, {}", confirm_kill(explained), need_less(explained)),
    );
    let last_seen = explained.failure.setting.host_use;
    finding
        .details
        .extend(last_seen.map(|used| format!("the log last showed {used}% of the host's memory in use")));
    finding
}

pub fn remote_worker_died(explained: &Explained) -> Finding {
    detailed(
        "a worker process died, and the log does not say why",
        "most often the host ran out of memory, but a crash in native code looks the same. The worker's own log would show a crash",
        format!("on the worker's node, {}. If it did, {}", confirm_kill(explained), need_less(explained)),
    )
}

pub fn loader_worker_died(explained: &Explained) -> Finding {
    let look = match explained.context.system {
        System::Linux => "see `dmesg -T` and `df -h /dev/shm`",
        System::Windows | System::Mac => confirm_kill(explained),
    };
    detailed(
        "a DataLoader worker died, and the log does not say why",
        "most often the host ran out of memory, or of shared memory, but a crash in the dataset's code looks the same",
        format!("{look}; with num_workers=0 a crash shows its own traceback"),
    )
}

fn confirm_kill(explained: &Explained) -> &'static str {
    match explained.context.system {
        System::Linux => {
            "`dmesg -T`, `sacct` or the pod's status says whether the host's OOM killer ended it"
        }
        System::Windows | System::Mac => "watch the host's memory while the job runs",
    }
}

fn is_loading(explained: &Explained) -> bool {
    matches!(
        explained.context.activity,
        Some(Purpose::Load | Purpose::TorchLoad | Purpose::Build | Purpose::LoadsServedWeights)
    )
}

fn need_less(explained: &Explained) -> String {
    let (failure, context) = (&explained.failure, &explained.context);
    let more = match context.system {
        System::Windows => "close other programs, enlarge the paging file or add memory",
        _ => "give the job more host memory",
    };
    let is_in_loader =
        failure.message == Message::Killed { loader_worker: true } || context.shows(Purpose::MakesInputs);
    let less = match context.activity {
        _ if failure.setting.host_use.is_some() => "offload less to the CPU, or run fewer ranks on each node",
        _ if is_in_loader => {
            "use fewer DataLoader workers and a smaller prefetch_factor, and keep the dataset's index in arrays, as each \
             worker comes to copy Python's lists and dicts"
        }
        _ if is_loading(explained) => {
            "load the weights in half precision or quantised, and on one rank at a time"
        }
        Some(Purpose::Save) => "gather the state on one rank only, or save a sharded checkpoint",
        Some(Purpose::ImageGeneration | Purpose::ImageDecoding | Purpose::Generation | Purpose::Serving) => {
            "use a smaller input, or smaller or quantised weights, and offload less to the CPU"
        }
        _ => {
            "hold less at once. Every rank and every worker has its own copy of the weights and data that it loads"
        }
    };
    format!("{more}, or {less}")
}
