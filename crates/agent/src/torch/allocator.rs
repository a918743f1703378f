//! PyTorch's CUDA, CPU and shared-memory allocators.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::{Alloc, Detail, Oom, Space, StackId, allocator};

use super::cache::Cache;
use super::sizes::Sizes;
use super::{autograd, operations};
use crate::errands::Level;
use crate::session::{self, Session};
use crate::symbols::wrapped;
use crate::{driver, libraries};

/// `c10::Device`, passed by value: its type, then its index.
type Device = u16;
const CPU: u8 = 0;
const CUDA: u8 = 1;
const MOST_GPUS: usize = 64;

wrapped! {
    REPORT_USAGE: extern "C-unwind" fn(u64, i64, u64, u64, Device)
        = c"libc10.so", c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
    REPORT_OOM: extern "C-unwind" fn(i64, u64, u64, Device)
        = c"libc10.so", c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";
    ALLOC_CPU: extern "C-unwind" fn(u64) -> u64 = c"libc10.so", c"_ZN3c109alloc_cpuEm";
    FREE_CPU: extern "C-unwind" fn(u64) = c"libc10.so", c"_ZN3c108free_cpuEPv";
    MAP_FILE: extern "C-unwind" fn(usize, usize, usize, c_int, usize, usize) -> usize
        = c"libtorch_cpu.so", c"_ZN2at12MapAllocator11makeDataPtrESt17basic_string_viewIcSt11char_traitsIcEEimPm";
    LEND: extern "C-unwind" fn(usize, u64, Device) -> usize
        = c"libtorch_cuda.so", c"_ZN5torch24GetNewRefCountedSentDataEPvN3c106DeviceE";
}

/// Running totals, to notice changes.
pub struct Totals {
    reserved: [AtomicU64; MOST_GPUS],
    gpus: [Level; MOST_GPUS],
    cache: OnceLock<Cache>,
    sizes: Sizes,
    /// The blocks in `sizes`: CPU, shared, pinned and cudaMallocAsync ones together.
    sized_bytes: AtomicU64,
    sized: Level,
}

impl Totals {
    pub fn new() -> Totals {
        Totals {
            reserved: std::array::from_fn(|_| AtomicU64::new(0)),
            gpus: std::array::from_fn(|_| Level::new()),
            cache: OnceLock::new(),
            sizes: Sizes::new(),
            sized_bytes: AtomicU64::new(0),
            sized: Level::new(),
        }
    }

    /// Roughly how many bytes of tensors are live.
    pub fn live(&self) -> u64 {
        self.gpus.iter().chain([&self.sized]).map(Level::bytes).sum()
    }

    /// The driver has taken memory back, so the allocator's next total is news even if it repeats the last.
    pub fn forget_reserved(&self) {
        self.reserved.iter().for_each(|reserved| reserved.store(u64::MAX, Relaxed));
    }
}

/// It is not inlined, so that the seldom used allocators find its code in the processor's cache too.
#[inline(never)]
fn allocated(session: &Session, address: u64, size: u64, space: Space, origin: (StackId, bool)) {
    let stack = operations::identify(session, size, origin);
    session.ring.alloc(Alloc { address, size, stack, space, in_backward: origin.1 });
}

/// For allocators that report no totals of their own.
#[inline]
pub fn allocated_sized(
    session: &'static Session,
    address: u64,
    size: u64,
    space: Space,
    origin: (StackId, bool),
) {
    allocated(session, address, size, space, origin);
    count(session, address, size);
}

/// Adds a block to the total that paces the census.
#[inline]
pub fn count(session: &'static Session, address: u64, size: u64) {
    let totals = &session.totals;
    match totals.sizes.insert(address, size) {
        Some(size) => totals.sized.observe(session, totals.sized_bytes.fetch_add(size, Relaxed) + size),
        None => session.errands.tick(session),
    }
}

#[inline]
pub fn freed_sized(session: &'static Session, address: u64) {
    session.ring.free(address);
    uncount(session, address);
}

#[inline]
pub fn uncount(session: &'static Session, address: u64) {
    let totals = &session.totals;
    // A job on a GPU frees small CPU blocks all the time, and often has no large one to look for.
    if totals.sized_bytes.load(Relaxed) > 0
        && let Some(size) = totals.sizes.remove(address)
    {
        totals.sized.observe(session, totals.sized_bytes.fetch_sub(size, Relaxed).saturating_sub(size));
    }
}

#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
extern "C-unwind" fn report_usage(address: u64, change: i64, live: u64, reserved: u64, device: Device) {
    match device.to_le_bytes() {
        [CUDA, index] => session::record(move |session| {
            let slot = usize::from(index) % MOST_GPUS;
            if session.totals.reserved[slot].load(Relaxed) != reserved {
                cache_resized(session, index, reserved, change > 0);
            }
            if change > 0 {
                allocated(session, address, change as u64, Space::Gpu(index), autograd::origin(session));
            } else {
                session.ring.free(address);
            }
            if let Some(late) = &session.late {
                let totals = allocator::Totals { device: index, live, reserved, is_exact: true };
                late.count(session, address, change > 0, totals);
            }
            session.totals.gpus[slot].observe(session, live);
        }),
        [CPU, _] => session::record(move |session| match live {
            _ if MAPS_PRIVATELY.take() => (),
            0 if change > 0 => {
                allocated_sized(session, address, change as u64, Space::Shared, autograd::origin(session));
            }
            0 => freed_sized(session, address),
            // While PyTorch's profiler runs, the ordinary CPU allocator reports here too, with a running total.
            _ => (),
        }),
        _ => None,
    };
    if let Some(real) = REPORT_USAGE.get() {
        real(address, change, live, reserved, device);
    }
}

#[cold]
fn cache_resized(session: &'static Session, device: u8, bytes: u64, for_a_tensor: bool) {
    let before = session.totals.reserved[usize::from(device) % MOST_GPUS].swap(bytes, Relaxed);
    let is_from_before = before == 0 && session.late.is_some();
    if is_from_before {
        driver::find_contexts(session);
    }
    let cache = session.totals.cache.get_or_init(|| Cache::find(session));
    if for_a_tensor && bytes > before && !is_from_before {
        cache.grew(session, device, bytes - before);
    }
    if before == 0 {
        // By its first tensor PyTorch has started CUDA, and can take an OOM observer.
        session.errands.after_context(session);
    }
    session.ring.detail(&Detail::Reserved { device, bytes });
}

#[unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
extern "C-unwind" fn report_oom(size: i64, live: u64, reserved: u64, device: Device) {
    if let [CUDA, index] = device.to_le_bytes() {
        session::record(move |session| {
            session.ring.detail(&Detail::Reserved { device: index, bytes: reserved });
            // A late session does not see the driver refuse.
            let is_capped = !driver::take_refusal() && session.late.is_none();
            out_of_gpu_memory(session, index, size as u64, None, is_capped);
        });
    }
    if let Some(real) = REPORT_OOM.get() {
        real(size, live, reserved, device);
    }
}

pub fn out_of_gpu_memory(
    session: &Session,
    device: u8,
    requested: u64,
    library: Option<String>,
    capped: bool,
) {
    let (stack, in_backward) = autograd::origin(session);
    let stack = if library.is_none() {
        operations::identify(session, requested, (stack, in_backward))
    } else {
        stack
    };
    let (free, total) =
        (!session.contexts.is_capturing()).then(|| driver::free_and_total(device)).flatten().unzip();
    let (space, native) = (Space::Gpu(device), libraries::native_stack());
    session.ring.detail(&Detail::Oom(Oom {
        space,
        requested,
        stack,
        in_backward,
        library,
        capped,
        free,
        total,
        native,
    }));
}

thread_local! {
    /// The CPU request in progress. `alloc_cpu` fails by throwing, which leaves it set.
    static REQUEST: Cell<Option<(u64, StackId, bool)>> = const { Cell::new(None) };
}

#[inline]
pub fn report_failed_request() {
    if let Some((requested, stack, in_backward)) = REQUEST.take() {
        session::record(move |session| {
            let (library, free, total, native) = (None, None, None, Vec::new());
            let oom = Oom {
                space: Space::Cpu,
                requested,
                stack,
                in_backward,
                library,
                capped: false,
                free,
                total,
                native,
            };
            session.ring.detail(&Detail::Oom(oom));
        });
    }
}

#[unsafe(export_name = "_ZN3c109alloc_cpuEm")]
extern "C-unwind" fn alloc_cpu(size: u64) -> u64 {
    let Some(real) = ALLOC_CPU.get() else { return 0 };
    report_failed_request();
    let Some(origin) = (size > 0).then(|| session::record(autograd::origin)).flatten() else {
        return real(size);
    };
    REQUEST.set(Some((size, origin.0, origin.1)));
    let address = real(size);
    REQUEST.set(None);
    session::record(move |session| allocated_sized(session, address, size, Space::Cpu, origin));
    address
}

#[unsafe(export_name = "_ZN3c108free_cpuEPv")]
extern "C-unwind" fn free_cpu(address: u64) {
    report_failed_request();
    // Before the real free, after which another thread may be given the same address.
    if address != 0 {
        session::record(move |session| freed_sized(session, address));
    }
    if let Some(real) = FREE_CPU.get() {
        real(address);
    }
}

thread_local! {
    static MAPS_PRIVATELY: Cell<bool> = const { Cell::new(false) };
}

/// `at::MapAllocator::makeDataPtr`. With no flags it maps a file privately, as `torch.load(mmap=True)` does.
/// PyTorch reports that as it does shared memory, but it is only the kernel's cache of the file.
#[unsafe(export_name = "_ZN2at12MapAllocator11makeDataPtrESt17basic_string_viewIcSt11char_traitsIcEEimPm")]
extern "C-unwind" fn map_file(
    result: usize,
    length: usize,
    path: usize,
    flags: c_int,
    size: usize,
    mapped: usize,
) -> usize {
    let Some(real) = MAP_FILE.get() else { return result };
    MAPS_PRIVATELY.set(flags == 0);
    let result = real(result, length, path, flags, size, mapped);
    MAPS_PRIVATELY.set(false);
    result
}

/// PyTorch calls this once for each storage that it sends by CUDA IPC. `result` is the returned `DataPtr`.
#[unsafe(export_name = "_ZN5torch24GetNewRefCountedSentDataEPvN3c106DeviceE")]
extern "C-unwind" fn lend(result: usize, address: u64, device: Device) -> usize {
    session::record(move |session| {
        session.ring.detail(&Detail::Sent { address, stack: autograd::origin(session).0 })
    });
    LEND.get().map_or(result, |real| real(result, address, device))
}
