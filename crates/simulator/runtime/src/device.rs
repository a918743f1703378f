//! Each thread's device and last error, and the rule for when a context appears: at `cudaSetDevice`, or at
//! the first call that needs one on the thread's device, which starts as 0.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use vramscope_sim_machine::abi::{Out, Status, Text, TextBuffer};
use vramscope_sim_machine::{CUDA_VERSION, MAX_GPUS, loader};

use crate::driver::*;

thread_local! {
    static DEVICE: Cell<i32> = const { Cell::new(0) };
    static LAST_ERROR: Cell<Status> = const { Cell::new(Ok(())) };
}

/// Fields of `cudaDeviceProp` by byte offset, each with the device attribute that fills it.
#[rustfmt::skip]
const CUDA_12_PROPERTIES: &[(usize, i32)] = &[
    (296, 8), (304, 12), (308, 10), (320, 1), (324, 2), (328, 3), (332, 4), (336, 5), (340, 6), (344, 7),
    (348, 13), (360, 75), (364, 76), (388, 16), (584, 33), (604, 41), (608, 36), (612, 37), (616, 38),
    (624, 39), (640, 81), (648, 82), (652, 83), (696, 97), (712, 106), (744, 115),
];
#[rustfmt::skip]
const CUDA_13_PROPERTIES: &[(usize, i32)] = &[
    (296, 8), (304, 12), (308, 10), (320, 1), (324, 2), (328, 3), (332, 4), (336, 5), (340, 6), (344, 7),
    (360, 75), (364, 76), (384, 16), (568, 33), (588, 41), (596, 38), (604, 39), (624, 81), (632, 82),
    (636, 83), (672, 97), (688, 106), (720, 115),
];

/// Keeps a failure for `cudaGetLastError`.
pub fn noted(status: Status) -> Status {
    status.inspect_err(|_| LAST_ERROR.set(status))
}

pub fn start() -> Status {
    static STARTED: OnceLock<Status> = OnceLock::new();
    noted(*STARTED.get_or_init(|| cuInit(0)))
}

/// Makes the primary context of the thread's device current, creating it if need be.
pub fn bind() -> Status {
    static CONTEXTS: [AtomicUsize; MAX_GPUS] = [const { AtomicUsize::new(0) }; MAX_GPUS];
    start()?;
    let known = &CONTEXTS[DEVICE.get() as usize];
    let mut context = known.load(SeqCst);
    if context == 0 {
        noted(cuDevicePrimaryCtxRetain(&mut context, DEVICE.get()))?;
        known.store(context, SeqCst);
    }
    cuCtxSetCurrent(context)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Status {
    LAST_ERROR.replace(Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Status {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaDriverGetVersion(version: Out<i32>) -> Status {
    version.give(CUDA_VERSION)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: Out<i32>) -> Status {
    let mut visible = 0;
    let status = start().and_then(|()| cuDeviceGetCount(&mut visible));
    count.give(visible).and(status)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDevice(device: Out<i32>) -> Status {
    start()?;
    device.give(DEVICE.get())
}

#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(ordinal: i32) -> Status {
    start()?;
    noted(cuDeviceGet(&mut 0, ordinal))?;
    DEVICE.set(ordinal);
    bind()
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> Status {
    start()?;
    noted(cuDeviceGetAttribute(value, attribute, device))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetPCIBusId(id: TextBuffer, size: u32, device: i32) -> Status {
    start()?;
    noted(cuDeviceGetPCIBusId(id, size, device))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceCanAccessPeer(can: Out<i32>) -> Status {
    start()?;
    can.give(0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(out: Out<[u8; 1008]>, device: i32) -> Status {
    give_properties(out, CUDA_13_PROPERTIES, device)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(out: Out<[u8; 1032]>, device: i32) -> Status {
    give_properties(out, CUDA_12_PROPERTIES, device)
}

fn give_properties<const SIZE: usize>(out: Out<[u8; SIZE]>, fields: &[(usize, i32)], device: i32) -> Status {
    start()?;
    let (mut name, mut uuid, mut total) = ([0; 256], [0; 16], 0);
    noted(cuDeviceGetName(&mut name, 256, device))?;
    cuDeviceGetUuid(&mut uuid, device)?;
    cuDeviceTotalMem(&mut total, device)?;
    let mut properties = [0; SIZE];
    let mut put = |offset: usize, bytes: &[u8]| properties[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0, &name);
    put(256, &uuid);
    put(288, &total.to_le_bytes());
    for &(offset, attribute) in fields {
        let mut value = 0;
        cuDeviceGetAttribute(&mut value, attribute, device)?;
        put(offset, &value.to_le_bytes());
    }
    out.give(properties)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPointByVersion(
    name: Text,
    function: Out<usize>,
    version: i32,
    flags: u64,
    missing: Out<i32>,
) -> Status {
    let found = loader::entry_point(name.as_c_str(), version, flags);
    function.give(found.unwrap_or(0))?;
    missing.give(found.is_none().into())
}

/// The call of CUDA 12.4 and before.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPoint(
    name: Text,
    function: Out<usize>,
    flags: u64,
    missing: Out<i32>,
) -> Status {
    cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION, flags, missing)
}
