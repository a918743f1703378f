//! A stand-in for `libnvidia-ml.so.1`: the simulated machine, as nvidia-smi would see it.

#![allow(non_snake_case)]

mod device;
mod memory;

use std::ffi::c_char;

use vramscope_sim_machine::abi::{Code, Out, Status, TextBuffer, code};
use vramscope_sim_machine::{CUDA_VERSION, Machine, export_alike};

const INVALID_ARGUMENT: Code = code(2);
const NOT_SUPPORTED: Code = code(3);
const NO_PERMISSION: Code = code(4);
const NOT_FOUND: Code = code(6);
const INSUFFICIENT_SIZE: Code = code(7);
const DRIVER_NOT_LOADED: Code = code(9);
const FUNCTION_NOT_FOUND: Code = code(13);

fn machine() -> Result<&'static Machine, Code> {
    Machine::get().ok_or(DRIVER_NOT_LOADED)
}

export_alike! { machine().map(drop) => nvmlInit, nvmlInit_v2, nvmlInitWithFlags, nvmlShutdown }

// Asked for by PyTorch and by nvitop, which both go on without an answer.
export_alike! { Err(NOT_SUPPORTED) =>
    nvmlDeviceGetBAR1MemoryInfo, nvmlDeviceGetClockInfo, nvmlDeviceGetComputeMode,
    nvmlDeviceGetDecoderUtilization, nvmlDeviceGetDisplayActive, nvmlDeviceGetDisplayMode,
    nvmlDeviceGetDriverModel, nvmlDeviceGetEncoderUtilization, nvmlDeviceGetFanSpeed,
    nvmlDeviceGetMaxClockInfo, nvmlDeviceGetMigMode,
    nvmlDeviceGetNvLinkRemoteDeviceType, nvmlDeviceGetNvLinkRemotePciInfo_v2, nvmlDeviceGetPciInfo_v3,
    nvmlDeviceGetPerformanceState, nvmlDeviceGetPersistenceMode, nvmlDeviceGetPowerManagementLimit,
    nvmlDeviceGetPowerUsage, nvmlDeviceGetProcessUtilization, nvmlDeviceGetTemperature,
    nvmlDeviceGetTotalEccErrors, nvmlDeviceGetUtilizationRates,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(status: Status) -> *const c_char {
    if status.is_ok() { c"Success" } else { c"Error in the simulated NVML" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetDriverVersion(version: TextBuffer, size: u32) -> Status {
    version.give(size, "580.0.0")
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetNVMLVersion(version: TextBuffer, size: u32) -> Status {
    version.give(size, "13.580.0.0")
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion(version: Out<i32>) -> Status {
    version.give(CUDA_VERSION)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) -> Status {
    version.give(CUDA_VERSION)
}
