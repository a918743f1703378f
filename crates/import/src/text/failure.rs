//! What a log says went wrong.

use vramscope_libraries::Library;

use crate::text::{PoolFailure, Refusal, Setting, pools};

/// One message, with what surrounds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub message: Message,
    /// Where it starts in the log.
    pub line: u64,
    pub rank: Option<u32>,
    /// Its traceback, innermost first.
    pub frames: Vec<Frame>,
    /// The words before it speak of a warning or a retry, as a handler's would, or those after it show a recovery.
    pub handled: bool,
    pub setting: Setting,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: Option<String>,
    pub source: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// One of PyTorch's device allocators gave up.
    Allocator(Allocation),
    /// The allocator's warning that the driver refused it. It frees its cache and tries again.
    AllocatorRetry {
        device: Option<u32>,
        requested: Option<u64>,
        free: Option<u64>,
        total: Option<u64>,
    },
    /// Another library's allocator gave up.
    Pool(PoolFailure),
    /// XLA found no room for compiled code, which lies outside its pool.
    OutsidePool,
    Server(&'static Library, Refusal),
    /// One tensor is larger than Metal's largest buffer.
    MetalBuffer {
        requested: Option<u64>,
    },
    /// No virtual addresses were left for another expandable segment.
    AddressSpace,
    /// The allocator behind a `MemPool` refused, and the rest of the message is missing.
    CustomPool,
    /// C++ code threw `bad_alloc` for memory on the device, as Thrust does.
    NativeAllocation,
    /// transformers or accelerate would have had to put weights on the CPU or the disk, and refused to.
    WeightsOffloaded,
    /// A Triton or Pallas kernel needs more of a multiprocessor than it has.
    KernelResources {
        is_shared_memory: bool,
        required: Option<u32>,
        limit: Option<u32>,
    },
    /// The allocator ran out, and failed again while asking NVML for the figures.
    NvmlAssertion,
    /// The runtime or the driver said "out of memory".
    Driver,
    /// NCCL could not allocate its own buffers on the device.
    Nccl {
        device: Option<u32>,
        requested: Option<u64>,
    },
    /// cuBLAS, cuDNN or the like failed in a way that a lack of memory can cause.
    Library {
        name: &'static str,
        /// Absent where no algorithm could be used.
        status: Option<String>,
    },
    /// An allocation of host memory failed.
    Host {
        requested: Option<u64>,
        pinned: bool,
    },
    /// A program's own check says that a model does not fit in the host's memory.
    HostTooSmall {
        needed: u64,
        available: u64,
    },
    /// `mmap` of a file failed for lack of memory.
    Mapping {
        bytes: Option<u64>,
    },
    /// Windows would commit no more memory.
    PagingFile,
    /// `certain` is false for a bus error, which has other causes too.
    SharedMemory {
        certain: bool,
    },
    /// The kernel, Slurm, Kubernetes or Ray says that it killed for lack of memory.
    OomKill {
        by: Killer,
        victim: Option<Victim>,
    },
    /// A process got SIGKILL, from a sender that is not named.
    Killed {
        loader_worker: bool,
    },
    /// A cluster has lost a worker process, and only lists what may have ended it.
    RemoteWorkerDied,
    /// A DataLoader worker is gone, and the message does not say why.
    WorkerExited,
    /// A DataLoader worker died of a fault in its own code, such as a segmentation fault.
    WorkerCrashed,
    ProducerExited,
    /// Over 1000 blocks that the sender has freed are still held by receivers.
    ProducerLimbo,
    /// A kernel's assertion, such as an index out of range.
    DeviceAssertion,
    ForkedCuda,
    AddressInUse,
    /// A shell or a launcher says that a process failed, in a way that says nothing of memory.
    Exited,
    /// Any other exception that ends a traceback.
    Exception {
        class: String,
    },
    /// An error that speaks of a lack of memory, in no wording that is known.
    Unrecognised {
        quote: String,
    },
}

impl Message {
    /// The libraries that print this wording. Others may have copied it, so it names none of them.
    pub fn possible_authors(&self) -> Vec<&'static Library> {
        match self {
            Message::Pool(failure) => failure.authors.to_vec(),
            Message::OutsidePool => pools::XLA.to_vec(),
            Message::Server(engine, _) => vec![engine],
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Killer {
    Kernel,
    /// The kernel, at a cgroup's limit.
    Cgroup,
    Scheduler,
    Container,
    /// A cluster's own watch on each node's memory.
    MemoryMonitor,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    #[default]
    Cuda,
    CudaMallocAsync,
    Rocm,
    Xpu,
    Mps,
}

/// The figures of an out-of-memory message, in bytes. Which are given depends on the version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    pub backend: Backend,
    /// As the process numbers its devices.
    pub device: Option<u32>,
    pub requested: Option<u64>,
    /// `requested` is only a lower bound: "more than 1EB".
    pub overflowed: bool,
    pub total: Option<u64>,
    pub free: Option<u64>,
    /// As printed, so with `private_pools` included.
    pub allocated: Option<u64>,
    /// Allocated and idle together.
    pub reserved: Option<u64>,
    /// Free blocks within the pools of CUDA graphs.
    pub private_pools: Option<u64>,
    pub limit: Option<u64>,
    /// The message itself says that the cap refused the request.
    pub refused_by_limit: bool,
    /// On MPS, what the process holds outside the allocator.
    pub other_allocations: Option<u64>,
    /// NVML's figure for this process, where the message names it as such.
    pub this_process: Option<u64>,
    /// The rest of NVML's list. In a container the failing process is among them.
    pub processes: Vec<Neighbour>,
    /// It carries the stock advice about fragmentation.
    pub hint: bool,
    /// It says that expandable segments are on.
    pub expandable: bool,
    /// It says that the allocator behind a `MemPool` refused.
    pub custom_pool: bool,
    /// It is worded as before PyTorch 2.1, which brought expandable segments.
    pub old_wording: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub pid: u32,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Victim {
    pub pid: u32,
    pub name: String,
    pub resident: Option<u64>,
}
