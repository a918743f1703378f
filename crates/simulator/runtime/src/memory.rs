//! Allocation, IPC and copies.

use vramscope_sim_machine::abi::{IpcHandle, Out, Status};

use crate::capture::{is_any_capture_under_way, refuse_unsafe_call};
use crate::device::{bind, noted, start};
use crate::driver::*;
use crate::python;

/// Only small copies move data, so that large simulated tensors cost the host no memory.
const LARGEST_REAL_COPY: usize = 1 << 20;

// `cudaMemcpyKind`
const DEVICE_TO_HOST: i32 = 2;
const DEVICE_TO_DEVICE: i32 = 3;

/// The start of `cudaPointerAttributes`.
#[repr(C)]
struct PointerAttributes {
    kind: i32,
    device: i32,
    device_address: usize,
    host_address: usize,
}

/// Exports runtime functions that, once a check has passed, are a driver function with the same arguments.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) after $check:ident => $target:ident;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> Status {
            $check()?;
            noted($target($($argument),*))
        }
    )+};
}

fn bind_outside_capture() -> Status {
    refuse_unsafe_call()?;
    bind()
}

forward! {
    cudaMemGetInfo(free: Out<u64>, total: Out<u64>) after bind => cuMemGetInfo;
    cudaMallocManaged(address: Out<usize>, size: usize, flags: u32) after bind => cuMemAllocManaged;
    cudaHostAlloc(address: Out<usize>, size: usize, flags: u32) after bind => cuMemHostAlloc;
    cudaFree(base: usize) after bind_outside_capture => cuMemFree;
    cudaFreeHost(base: usize) after start => cuMemFreeHost;
    cudaIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) after bind => cuIpcGetMemHandle;
    cudaIpcOpenMemHandle(address: Out<usize>, handle: IpcHandle, flags: u32) after bind => cuIpcOpenMemHandle;
    cudaIpcCloseMemHandle(base: usize) after start => cuIpcCloseMemHandle;
    cudaDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) after start => cuDeviceGetDefaultMemPool;
    cudaMallocAsync(address: Out<usize>, size: usize, stream: usize) after bind => cuMemAllocAsync;
    cudaFreeAsync(base: usize, stream: usize) after bind => cuMemFreeAsync;
    cudaMemPoolGetAttribute(pool: usize, attribute: i32, value: usize) after start => cuMemPoolGetAttribute;
    cudaMemPoolSetAttribute(pool: usize, attribute: i32, value: usize) after start => cuMemPoolSetAttribute;
    cudaMemPoolTrimTo(pool: usize, keep: usize) after start => cuMemPoolTrimTo;
}

#[unsafe(no_mangle)]
extern "C" fn cudaMalloc(address: Out<usize>, size: usize) -> Status {
    bind_outside_capture()?;
    let mut base = 0;
    if size > 0 {
        // During a capture PyTorch cannot give back its cache, so it would not ask again.
        let retried = cuMemAlloc(&mut base, size).or_else(|error| {
            if is_any_capture_under_way() { cuMemAlloc(&mut base, size) } else { Err(error) }
        });
        noted(retried)?;
    }
    address.give(base)
}

#[unsafe(no_mangle)]
extern "C" fn cudaMallocHost(address: Out<usize>, size: usize) -> Status {
    cudaHostAlloc(address, size, 0)
}

/// Under unified addressing, pinned memory has the same address on the host and on the device.
#[unsafe(no_mangle)]
extern "C" fn cudaHostGetDevicePointer(on_device: Out<usize>, on_host: usize) -> Status {
    on_device.give(on_host)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPointerGetAttributes(out: Out<PointerAttributes>, address: usize) -> Status {
    const MEMORY_TYPE: i32 = 2;
    const DEVICE_ORDINAL: i32 = 9;
    let mut found = PointerAttributes { kind: 0, device: 0, device_address: 0, host_address: 0 };
    if cuPointerGetAttribute(&mut found.kind, MEMORY_TYPE, address).is_ok() {
        cuPointerGetAttribute(&mut found.device, DEVICE_ORDINAL, address)?;
        found.device_address = address;
    }
    out.give(found)
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpy(to: *mut u8, from: *const u8, size: usize, kind: i32) -> Status {
    let is_blind = kind == DEVICE_TO_HOST && python::reads_blindly();
    if (1..=LARGEST_REAL_COPY).contains(&size) {
        // SAFETY: the caller vouches for both ranges, and simulated device memory is the host's.
        unsafe { if is_blind { to.write_bytes(0, size) } else { to.copy_from(from, size) } };
    }
    bind()
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpyAsync(to: *mut u8, from: *const u8, size: usize, kind: i32) -> Status {
    cudaMemcpy(to, from, size, kind)
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpyPeerAsync(to: *mut u8, _: i32, from: *const u8, _: i32, size: usize) -> Status {
    cudaMemcpy(to, from, size, DEVICE_TO_DEVICE)
}
