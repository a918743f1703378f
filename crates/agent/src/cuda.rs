//! Questions for the driver. None of them creates a context or takes memory.

use std::ffi::c_int;

use crate::symbols::real;

pub const DRIVER: &std::ffi::CStr = c"libcuda.so.1";

real! {
    CONTEXT_DEVICE: extern "C" fn(&mut c_int) -> c_int = DRIVER, c"cuCtxGetDevice";
    CONTEXT: extern "C" fn(&mut u64) -> c_int = DRIVER, c"cuCtxGetCurrent";
    PRIMARY_STATE: extern "C" fn(c_int, &mut u32, &mut c_int) -> c_int = DRIVER, c"cuDevicePrimaryCtxGetState";
    COUNT: extern "C" fn(&mut c_int) -> c_int = DRIVER, c"cuDeviceGetCount";
    UUID: extern "C" fn(&mut [u8; 16], c_int) -> c_int = DRIVER, c"cuDeviceGetUuid";
    TOTAL: extern "C" fn(&mut u64, c_int) -> c_int = DRIVER, c"cuDeviceTotalMem_v2";
    MEMORY: extern "C" fn(&mut u64, &mut u64) -> c_int = DRIVER, c"cuMemGetInfo_v2";
    RANGE: extern "C" fn(&mut u64, &mut u64, u64) -> c_int = DRIVER, c"cuMemGetAddressRange_v2";
    CAPTURE_MODE: extern "C" fn(&mut c_int) -> c_int = DRIVER, c"cuThreadExchangeStreamCaptureMode";
    DEVICE_POOL: extern "C" fn(&mut u64, c_int) -> c_int = DRIVER, c"cuDeviceGetMemPool";
    POOL_ATTRIBUTE: extern "C" fn(u64, c_int, &mut u64) -> c_int = DRIVER, c"cuMemPoolGetAttribute";
}

/// The result of a call that writes it through a pointer.
fn ask<T: Default>(call: impl FnOnce(&mut T) -> Option<c_int>) -> Option<T> {
    let mut answer = T::default();
    (call(&mut answer)? == 0).then_some(answer)
}

/// Another thread may begin a graph capture at any moment, and in the default mode a question from this
/// one would invalidate it.
fn beside_captures<T>(question: impl FnOnce() -> T) -> T {
    const RELAXED: c_int = 2;
    let mut mode = RELAXED;
    let exchange = CAPTURE_MODE.get().filter(|exchange| exchange(&mut mode) == 0);
    let answer = question();
    if let Some(exchange) = exchange {
        exchange(&mut mode);
    }
    answer
}

pub fn device_count() -> u8 {
    ask(|count| Some(COUNT.get()?(count))).map_or(0, |count: c_int| count as u8)
}

pub fn current_device() -> Option<u8> {
    ask(|device| Some(CONTEXT_DEVICE.get()?(device))).map(|device: c_int| device as u8)
}

pub fn current_context() -> Option<u64> {
    ask(|context| Some(CONTEXT.get()?(context)))
}

pub fn has_primary_context(device: u8) -> bool {
    ask(|active| Some(PRIMARY_STATE.get()?(device.into(), &mut 0, active)))
        .is_some_and(|active: c_int| active != 0)
}

/// As NVML spells it.
pub fn uuid(device: u8) -> Option<String> {
    let bytes: [u8; 16] = ask(|uuid| Some(UUID.get()?(uuid, device.into())))?;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    Some(format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
}

pub fn total_memory(device: u8) -> Option<u64> {
    ask(|total| Some(TOTAL.get()?(total, device.into())))
}

pub fn free_and_total(device: u8) -> Option<(u64, u64)> {
    current_device().filter(|&current| current == device)?;
    ask(|(free, total): &mut (u64, u64)| Some(MEMORY.get()?(free, total)))
}

pub fn mapping_size(address: u64) -> Option<u64> {
    ask(|size| Some(RANGE.get()?(&mut 0, size, address)))
}

pub fn current_pool(device: u8) -> Option<u64> {
    beside_captures(|| ask(|pool| Some(DEVICE_POOL.get()?(pool, device.into()))))
}

pub fn pool_size(pool: u64) -> Option<u64> {
    const RESERVED_MEM_CURRENT: c_int = 5;
    beside_captures(|| ask(|bytes| Some(POOL_ATTRIBUTE.get()?(pool, RESERVED_MEM_CURRENT, bytes))))
}
