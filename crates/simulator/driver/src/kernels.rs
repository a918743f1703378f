//! Kernels that are compiled as the job runs. They load, and do nothing.

use vramscope_sim_machine::abi::{Out, Status};
use vramscope_sim_machine::export_alike;

use crate::state::driver;

const SOME_HANDLE: usize = 0x1000;

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleLoadData(module: Out<usize>) -> Status {
    module.give(SOME_HANDLE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleGetFunction(function: Out<usize>) -> Status {
    function.give(SOME_HANDLE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncGetAttribute(value: Out<i32>, attribute: i32) -> Status {
    const THREADS_PER_BLOCK: i32 = 0;
    value.give(if attribute == THREADS_PER_BLOCK { 1024 } else { 0 })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuOccupancyMaxActiveClusters(clusters: Out<i32>) -> Status {
    clusters.give(2)
}

export_alike! { driver().map(|driver| driver.machine.count_launch()) => cuLaunchKernel, cuLaunchKernelEx }

// Triton's helper links to these, and does not load without them.
export_alike! { Ok(()) =>
    cuCtxGetLimit, cuCtxSetLimit, cuFuncSetAttribute, cuFuncSetCacheConfig, cuModuleUnload,
    cuTensorMapEncodeIm2col, cuTensorMapEncodeTiled,
}
