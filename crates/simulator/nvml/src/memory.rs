//! A GPU's memory and processes, in each version of the calls.

use vramscope_sim_machine::abi::{Code, Out, Status};
use vramscope_sim_machine::{Machine, Quirk};

use crate::device::Handle;
use crate::{FUNCTION_NOT_FOUND, INSUFFICIENT_SIZE, NO_PERMISSION, NOT_SUPPORTED, machine};

#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
struct Process {
    pid: u32,
    bytes: u64,
}

#[repr(C)]
struct ProcessV2 {
    process: Process,
    mig_instances: [u32; 2],
}

fn permitted(handle: Handle) -> Result<(&'static Machine, usize), Code> {
    let machine = machine()?;
    if machine.settings().quirk == Quirk::Mig && !handle.is_instance() {
        return Err(NO_PERMISSION);
    }
    Ok((machine, handle.gpu()?))
}

fn needs_new_driver() -> Status {
    if machine()?.settings().quirk == Quirk::OldDriver { Err(FUNCTION_NOT_FOUND) } else { Ok(()) }
}

fn memory(handle: Handle) -> Result<Memory, Code> {
    let (machine, gpu) = permitted(handle)?;
    if machine.settings().quirk == Quirk::UnifiedMemory {
        return Err(NOT_SUPPORTED);
    }
    let (total, used) = (machine.settings().capacity, machine.used(gpu));
    Ok(Memory { total, free: total.saturating_sub(used), used })
}

fn list<Record>(
    handle: Handle,
    count: &mut u32,
    records: *mut Record,
    wrap: fn(Process) -> Record,
) -> Status {
    let (machine, gpu) = permitted(handle)?;
    let settings = machine.settings();
    let mut holders = machine.holders(gpu);
    // Since 535.113, drivers leave out the processes that the caller's PID namespace cannot see.
    holders.retain(|holder| holder.pid != 0 && settings.quirk != Quirk::HiddenProcesses);
    let room = std::mem::replace(count, holders.len() as u32);
    if *count > room {
        return Err(INSUFFICIENT_SIZE);
    }
    for (index, holder) in holders.iter().enumerate() {
        let bytes = if settings.quirk == Quirk::Wsl { u64::MAX } else { holder.bytes };
        // SAFETY: the caller vouches for `room` records.
        unsafe { records.add(index).write(wrap(Process { pid: holder.pid + settings.pid_offset, bytes })) };
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(handle: Handle, out: Out<Memory>) -> Status {
    out.give(memory(handle)?)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, out: Out<MemoryV2>) -> Status {
    needs_new_driver()?;
    let Memory { total, free, used } = memory(handle)?;
    out.give(MemoryV2 { version: 2 << 24 | size_of::<MemoryV2>() as u32, total, reserved: 0, free, used })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses(
    handle: Handle,
    count: &mut u32,
    records: *mut Process,
) -> Status {
    list(handle, count, records, |process| process)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    handle: Handle,
    count: &mut u32,
    records: *mut ProcessV2,
) -> Status {
    needs_new_driver()?;
    list(handle, count, records, |process| ProcessV2 { process, mig_instances: [u32::MAX; 2] })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: &mut u32,
    records: *mut ProcessV2,
) -> Status {
    nvmlDeviceGetComputeRunningProcesses_v2(handle, count, records)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(_: Handle, count: Out<u32>) -> Status {
    count.give(0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMPSComputeRunningProcesses_v3(_: Handle, count: Out<u32>) -> Status {
    count.give(0)
}
