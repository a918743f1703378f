//! `cuGetProcAddress`, through which libraries find every other function.

use vramscope_sim_machine::abi::{Out, Status, Text};

use crate::device::*;
use crate::kernels::*;
use crate::linear::*;
use crate::missing::*;
use crate::pool::*;
use crate::vmm::*;

const PER_THREAD_STREAM: u64 = 2;

macro_rules! by_name {
    ($($function:ident),+ $(,)?) => {
        &[$((stringify!($function), $function as *const ())),+]
    };
}

/// Callers ask for these without their `_v2`.
const FUNCTIONS: &[(&str, *const ())] = by_name![
    cuCtxGetCurrent,
    cuCtxGetDevice,
    cuCtxGetLimit,
    cuCtxSetCurrent,
    cuCtxSetLimit,
    cuCtxSynchronize,
    cuDeviceGet,
    cuDeviceGetAttribute,
    cuDeviceGetCount,
    cuDeviceGetDefaultMemPool,
    cuDeviceGetMemPool,
    cuDeviceGetName,
    cuDeviceGetPCIBusId,
    cuDeviceGetUuid_v2,
    cuDevicePrimaryCtxGetState,
    cuDevicePrimaryCtxRelease_v2,
    cuDevicePrimaryCtxRetain,
    cuDeviceTotalMem_v2,
    cuDriverGetVersion,
    cuFuncGetAttribute,
    cuFuncSetAttribute,
    cuFuncSetCacheConfig,
    cuGetErrorString,
    cuGetExportTable,
    cuGetProcAddress_v2,
    cuInit,
    cuIpcCloseMemHandle,
    cuIpcGetMemHandle,
    cuIpcOpenMemHandle_v2,
    cuLaunchKernel,
    cuLaunchKernelEx,
    cuLogsRegisterCallback,
    cuLogsUnregisterCallback,
    cuMemAddressFree,
    cuMemAddressReserve,
    cuMemAlloc_v2,
    cuMemAllocAsync,
    cuMemAllocFromPoolAsync,
    cuMemAllocHost_v2,
    cuMemAllocManaged,
    cuMemCreate,
    cuMemExportToShareableHandle,
    cuMemFree_v2,
    cuMemFreeAsync,
    cuMemFreeHost,
    cuMemGetAddressRange_v2,
    cuMemGetAllocationGranularity,
    cuMemGetInfo_v2,
    cuMemHostAlloc,
    cuMemImportFromShareableHandle,
    cuMemMap,
    cuMemPoolGetAttribute,
    cuMemPoolSetAttribute,
    cuMemPoolTrimTo,
    cuMemRelease,
    cuMemRetainAllocationHandle,
    cuMemSetAccess,
    cuMemUnmap,
    cuModuleGetFunction,
    cuModuleLoadData,
    cuModuleUnload,
    cuOccupancyMaxActiveClusters,
    cuPointerGetAttribute,
    cuStreamBeginCapture_v2,
    cuStreamEndCapture,
    cuStreamIsCapturing,
    cuStreamSynchronize,
    cuTensorMapEncodeIm2col,
    cuTensorMapEncodeTiled,
];

/// As in the real driver, one name can mean several functions, by version and by flags.
fn find(name: &str, version: i32, flags: u64) -> Option<*const ()> {
    match name {
        "cuGetProcAddress" if version < 12000 => Some(cuGetProcAddress as *const ()),
        "cuMemAllocAsync" if flags == PER_THREAD_STREAM => Some(cuMemAllocAsync_ptsz as *const ()),
        "cuMemFreeAsync" if flags == PER_THREAD_STREAM => Some(cuMemFreeAsync_ptsz as *const ()),
        _ => {
            let known = FUNCTIONS.iter().find(|(full, _)| full.trim_end_matches("_v2") == name);
            known.map(|&(_, function)| function).or_else(|| stub_for(name))
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress_v2(
    name: Text,
    function: Out<*const ()>,
    version: i32,
    flags: u64,
    missing: Out<i32>,
) -> Status {
    let found = find(name.as_str(), version, flags);
    missing.give(found.is_none().into())?;
    function.give(found.unwrap_or(std::ptr::null()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(name: Text, function: Out<*const ()>, version: i32, flags: u64) -> Status {
    function.give(find(name.as_str(), version, flags).ok_or(vramscope_sim_machine::abi::NOT_FOUND)?)
}
