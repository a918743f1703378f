//! Devices and their primary contexts.

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard, PoisonError};

use vramscope_sim_machine::abi::{self, Out, Status, TextBuffer};
use vramscope_sim_machine::{CUDA_VERSION, Request, pci_bus, uuid};

use crate::state::{self, CURRENT, HAS_ASKED_FOR_ROOM, driver, handle_of};

// `CUdevice_attribute`
const MULTIPROCESSORS: i32 = 16;
const PCI_BUS_ID: i32 = 33;
const L2_CACHE: i32 = 38;
const THREADS_PER_MULTIPROCESSOR: i32 = 39;
const MAJOR: i32 = 75;
const MINOR: i32 = 76;
const SHARED_PER_MULTIPROCESSOR: i32 = 81;
const SHARED_PER_BLOCK_ON_REQUEST: i32 = 97;
/// The attributes that every chip is given. The others are zero.
const ATTRIBUTES: &[(i32, i32)] = &[
    (1, 1024),       // threads per block
    (2, 1024),       // block size: x
    (3, 1024),       // y
    (4, 64),         // z
    (5, i32::MAX),   // grid size: x
    (6, 65_535),     // y
    (7, 65_535),     // z
    (8, 49_152),     // shared memory per block
    (10, 32),        // warp size
    (12, 65_536),    // registers per block
    (13, 1_410_000), // clock, in kHz
    (36, 1_215_000), // memory clock
    (37, 5120),      // memory bus width
    (41, 1),         // unified addressing
    (82, 65_536),    // registers per multiprocessor
    (83, 1),         // managed memory
    (102, 1),        // virtual memory management
    (103, 1),        // handles as file descriptors
    (106, 32),       // blocks per multiprocessor
    (115, 1),        // memory pools
];

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> Status {
    state::start()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    version.give(CUDA_VERSION)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    let meaning = match status {
        Ok(()) => c"no error",
        Err(abi::INVALID_VALUE) => c"invalid argument",
        Err(abi::OUT_OF_MEMORY) => c"out of memory",
        Err(abi::NOT_INITIALIZED) => c"initialization error",
        Err(abi::NOT_SUPPORTED) => c"operation not supported",
        Err(_) => c"error in the simulated driver",
    };
    text.give(meaning.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    count.give(driver()?.devices.len() as i32)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    driver()?.ordinal(ordinal)?;
    device.give(ordinal)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetName(name: TextBuffer, size: u32, device: i32) -> Status {
    let driver = driver()?;
    driver.ordinal(device)?;
    name.give(size, driver.machine.settings().chip.name())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) -> Status {
    out.give(uuid(driver()?.gpu(device)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) -> Status {
    cuDeviceGetUuid_v2(out, device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetPCIBusId(id: TextBuffer, size: u32, device: i32) -> Status {
    id.give(size, &format!("0000:{:02X}:00.0", pci_bus(driver()?.gpu(device)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: i32, device: i32) -> Status {
    let driver = driver()?;
    let (gpu, chip) = (driver.gpu(device)?, driver.machine.settings().chip);
    value.give(match attribute {
        MULTIPROCESSORS => chip.multiprocessors,
        L2_CACHE => chip.l2_bytes,
        THREADS_PER_MULTIPROCESSOR => chip.threads_per_multiprocessor(),
        MAJOR => chip.major,
        MINOR => chip.minor,
        SHARED_PER_MULTIPROCESSOR => chip.shared_memory().0,
        SHARED_PER_BLOCK_ON_REQUEST => chip.shared_memory().1,
        PCI_BUS_ID => pci_bus(gpu) as i32,
        _ => ATTRIBUTES.iter().find(|(known, _)| *known == attribute).map_or(0, |&(_, value)| value),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(total: Out<u64>, device: i32) -> Status {
    let driver = driver()?;
    driver.ordinal(device)?;
    total.give(driver.machine.settings().capacity)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) -> Status {
    let driver = driver()?;
    active.give(driver.devices[driver.ordinal(device)?].has_context.into())?;
    flags.give(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) -> Status {
    let mut driver = driver()?;
    let ordinal = driver.ordinal(device)?;
    if !driver.devices[ordinal].has_context {
        let cost = driver.machine.settings().context_bytes;
        driver.insist(ordinal, cost as usize)?;
        driver.devices[ordinal].has_context = true;
    }
    context.give(handle_of(ordinal))
}

/// The runtime never lets go of its own reference, so a context lasts until exit.
#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    driver()?.ordinal(device).map(drop)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    CURRENT.set(context);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Status {
    context.give(CURRENT.get())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    device.give(driver()?.current()? as i32)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    let driver = driver()?;
    HAS_ASKED_FOR_ROOM.set(true);
    free.give(driver.machine.free(driver.devices[driver.current()?].gpu))?;
    total.give(driver.machine.settings().capacity)
}

/// The runtime keeps the state of captures, but passes them through here, where an interposer looks.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: usize, _mode: i32) -> Status {
    driver()?.current()?;
    capturing_streams().insert(stream);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: usize, status: Out<i32>) -> Status {
    status.give(capturing_streams().contains(&stream).into())
}

fn capturing_streams() -> MutexGuard<'static, BTreeSet<usize>> {
    static STREAMS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    driver()?.current()?;
    capturing_streams().remove(&stream);
    graph.give(stream)
}

/// For tests: charges this process on the GPU of NVML's index `gpu`, through no call of CUDA's, until it
/// exits. Zero bytes make NVML list the process with none, as it lists a peer's mapping.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_sim_take_unseen(gpu: i32, bytes: usize) -> Status {
    // Even a process that is shown no device can be charged.
    let _ = state::start();
    let mut driver = driver()?;
    let gpu = u32::try_from(gpu).ok().filter(|&gpu| gpu < driver.machine.settings().gpus);
    let fits = driver.slot.charge(gpu.ok_or(abi::INVALID_DEVICE)? as usize, bytes as u64, Request::Ordinary);
    if fits { Ok(()) } else { Err(abi::OUT_OF_MEMORY) }
}

/// The simulated driver logs nothing, so the callback is never called.
#[unsafe(no_mangle)]
pub extern "C" fn cuLogsRegisterCallback(_callback: usize, _data: usize, handle: Out<usize>) -> Status {
    handle.give(1)
}

vramscope_sim_machine::export_alike! { Ok(()) => cuLogsUnregisterCallback }
