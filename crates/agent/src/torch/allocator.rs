//! PyTorch's CUDA, CPU and shared-memory allocators.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::{Detail, Oom, Space, allocator, cold_path};

use super::cache;
use crate::blocks::{allocated, allocated_sized, freed_sized, out_of_gpu_memory};
use crate::session::{self, Session};
use crate::short_path::{self, GpuEvent};
use crate::state::thread::{self, Thread};
use crate::symbols::hooks;
use crate::unwinding::watched_call;
use crate::{driver, tasks};

/// `c10::Device`, passed by value: its type, then its index.
type Device = u16;
const CPU: u8 = 0;
const CUDA: u8 = 1;

thread_local! {
    /// The mapping that PyTorch is about to report is of a private file.
    static MAPS_PRIVATELY: Cell<bool> = const { Cell::new(false) };
}

hooks!(
    #[wraps(c"libc10.so", "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
    fn report_usage(real: Real, address: u64, change: i64, live: u64, reserved: u64, device: Device) {
        let [kind, index] = device.to_le_bytes();
        let event = GpuEvent { address, live, reserved, device: index };
        match kind {
            CUDA if change > 0 => gpu_allocated(event, change as u64),
            CUDA => gpu_freed(event),
            // While PyTorch's profiler runs, the ordinary CPU allocator reports here too, with a running total.
            CPU if live == 0 => mapping_changed(address, change),
            _ => (),
        }
        real(address, change, live, reserved, device);
    }

    #[wraps(c"libc10.so", "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
    fn report_oom(real: Real, size: i64, live: u64, reserved: u64, device: Device) {
        if let [CUDA, index] = device.to_le_bytes() {
            session::record(move |session| {
                session.ring.detail(&Detail::Reserved { device: index, bytes: reserved });
                // A late session does not see the driver refuse.
                let is_capped = !driver::take_refusal() && session.late.is_none();
                out_of_gpu_memory(session, index, size as u64, None, is_capped);
            });
        }
        real(size, live, reserved, device);
    }

    #[wraps(c"libc10.so", "_ZN3c109alloc_cpuEm")]
    fn alloc_cpu(real: Real, size: u64) -> u64 {
        report_failed_request();
        let Some(origin) =
            (size > 0).then(|| session::record(move |session| session.identify(size))).flatten()
        else {
            return real(size);
        };
        Thread::current().cpu_request.set(Some((size, origin.0, origin.1)));
        let address = real(size);
        Thread::current().cpu_request.set(None);
        session::record(move |session| allocated_sized(session, address, size, Space::Cpu, origin));
        address
    }

    #[wraps(c"libc10.so", "_ZN3c108free_cpuEPv")]
    fn free_cpu(real: Real, address: u64) {
        report_failed_request();
        // Before the real free, after which another thread may be given the same address.
        if address != 0 {
            session::record(move |session| freed_sized(session, address));
        }
        real(address);
    }

    /// `at::MapAllocator::makeDataPtr`. With no flags it maps a file privately, as `torch.load(mmap=True)` does.
    /// PyTorch reports that as it does shared memory, but it is only the kernel's cache of the file.
    #[wraps(
        c"libtorch_cpu.so",
        "_ZN2at12MapAllocator11makeDataPtrESt17basic_string_viewIcSt11char_traitsIcEEimPm"
    )]
    fn map_file(
        real: Real,
        result: usize,
        length: usize,
        path: usize,
        flags: c_int,
        size: usize,
        mapped: usize,
    ) -> usize {
        MAPS_PRIVATELY.set(flags == 0);
        let map = move || real(result, length, path, flags, size, mapped);
        let result = watched_call!(map, on_unwind = || MAPS_PRIVATELY.set(false));
        MAPS_PRIVATELY.set(false);
        result
    }

    /// PyTorch calls this once for each storage that it sends by CUDA IPC. `result` is the returned `DataPtr`.
    #[wraps(c"libtorch_cuda.so", "_ZN5torch24GetNewRefCountedSentDataEPvN3c106DeviceE")]
    fn send(real: Real, result: usize, address: u64, device: Device) -> usize {
        session::record(move |session| {
            session.ring.detail(&Detail::Sent { address, stack: session.origin().0 })
        });
        real(result, address, device)
    }
);

#[inline(always)]
fn gpu_allocated(event: GpuEvent, size: u64) {
    let depth = thread::depth();
    if short_path::gpu_allocation(event, size, depth).is_none() {
        cold_path();
        session::record(move |session| {
            note_reserved(session, event, true);
            allocated(
                session,
                event.address,
                size,
                Space::Gpu(event.device),
                session.identify_at(size, depth),
            );
            note_live(session, event, true);
        });
    }
}

#[inline(always)]
fn gpu_freed(event: GpuEvent) {
    if short_path::gpu_free(event).is_none() {
        cold_path();
        session::record(move |session| {
            note_reserved(session, event, false);
            session.ring.free(event.address);
            note_live(session, event, false);
        });
    }
}

#[cold]
fn mapping_changed(address: u64, change: i64) {
    session::record(move |session| match change {
        _ if MAPS_PRIVATELY.take() => (),
        1.. => {
            let size = change as u64;
            allocated_sized(session, address, size, Space::Shared, session.identify(size));
        }
        _ => freed_sized(session, address),
    });
}

fn note_reserved(session: &'static Session, event: GpuEvent, is_new: bool) {
    if session.totals.gpu(event.device).reserved.load(Relaxed) != event.reserved {
        cache_resized(session, event.device, event.reserved, is_new);
    }
}

fn note_live(session: &'static Session, event: GpuEvent, is_new: bool) {
    let GpuEvent { address, live, reserved, device } = event;
    if let Some(late) = &session.late {
        late.count(
            &session.ring,
            address,
            is_new,
            allocator::Totals { device, live, reserved, is_exact: true },
        );
    }
    tasks::after_change(session, &session.totals.gpu(device).level, live);
}

#[cold]
#[inline(never)]
fn cache_resized(session: &'static Session, device: u8, bytes: u64, for_a_tensor: bool) {
    let before = session.totals.gpu(device).reserved.swap(bytes, Relaxed);
    let is_from_before = before == 0 && session.late.is_some();
    if is_from_before {
        driver::find_contexts(session);
    }
    if !session.totals.has_settings.swap(true, Relaxed) {
        cache::report_settings(&session.ring);
    }
    if for_a_tensor && bytes > before && !is_from_before {
        cache::report_growth(&session.ring, device, bytes - before);
    }
    if before == 0 {
        // By its first tensor PyTorch has started CUDA, and can take an OOM observer.
        tasks::after_context(session);
    }
    session.ring.detail(&Detail::Reserved { device, bytes });
}

#[inline]
pub fn report_failed_request() {
    if let Some((requested, stack, in_backward)) = Thread::current().cpu_request.take() {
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
