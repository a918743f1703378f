//! Kernels, streams and events. All work is done the moment that it is asked for, by doing nothing.

use std::sync::atomic::{AtomicUsize, Ordering};

use vramscope_sim_machine::abi::{Out, Status};
use vramscope_sim_machine::{Chip, Machine, export_alike};

use crate::capture::refuse_during_any_capture;
use crate::device::{bind, noted};
use crate::driver::{cuCtxSynchronize, cuStreamSynchronize};
use crate::python;

pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

macro_rules! export_makers {
    ($($name:ident),+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(handle: Out<usize>) -> Status {
            bind()?;
            handle.give(new_handle())
        }
    )+};
}

// A user object's destructor is never called, so what a graph owns is counted until the job ends.
export_makers! {
    cudaEventCreate, cudaEventCreateWithFlags, cudaGraphInstantiate, cudaGraphInstantiateWithFlags,
    cudaIpcOpenEventHandle, cudaStreamCreate, cudaStreamCreateWithFlags, cudaStreamCreateWithPriority,
    cudaUserObjectCreate
}

export_alike! { bind() =>
    cudaFuncSetAttribute, cudaHostRegister, cudaHostUnregister, cudaMemcpy2DAsync, cudaMemcpyToSymbol,
    cudaMemPrefetchAsync, cudaMemset, cudaMemsetAsync, cudaProfilerStart, cudaProfilerStop, cudaStreamQuery,
}

fn launch() -> Status {
    if let Some(machine) = Machine::get() {
        machine.count_launch();
    }
    python::count_launch();
    bind()
}

export_alike! { launch() =>
    __cudaLaunchKernel, cudaGraphLaunch, cudaLaunchCooperativeKernel, cudaLaunchKernel, cudaLaunchKernelExC,
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamGetPriority(_stream: usize, priority: Out<i32>) -> Status {
    priority.give(0)
}

export_alike! { Ok(()) =>
    cudaDeviceSetGraphMemAttribute, cudaEventDestroy, cudaEventQuery, cudaEventSynchronize, cudaGraphDestroy,
    cudaGraphExecDestroy, cudaGraphRetainUserObject, cudaIpcGetEventHandle, cudaStreamDestroy,
    cudaUserObjectRelease,
}

/// Graphs have no memory of their own here: what a capture allocates is counted in the device's pool.
#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetGraphMemAttribute(_device: i32, _attribute: i32, bytes: Out<u64>) -> Status {
    bytes.give(0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceSynchronize() -> Status {
    refuse_during_any_capture()?;
    bind()?;
    noted(cuCtxSynchronize())
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamSynchronize(stream: usize) -> Status {
    bind()?;
    noted(cuStreamSynchronize(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    bind()?;
    least.give(0)?;
    greatest.give(-5)
}

/// Programs divide by it.
#[unsafe(no_mangle)]
extern "C" fn cudaEventElapsedTime(milliseconds: Out<f32>) -> Status {
    milliseconds.give(10.0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchHostFunc(_stream: usize, function: extern "C" fn(usize), data: usize) -> Status {
    function(data);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamAddCallback(
    stream: usize,
    function: extern "C" fn(usize, Status, usize),
    data: usize,
) -> Status {
    function(stream, Ok(()), data);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(kernel: Out<usize>, function: usize) -> Status {
    kernel.give(function)
}

#[unsafe(no_mangle)]
extern "C" fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: Out<i32>) -> Status {
    bind()?;
    blocks.give(2)
}

#[unsafe(no_mangle)]
extern "C" fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<i32>) -> Status {
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks)
}

#[unsafe(no_mangle)]
extern "C" fn cudaOccupancyMaxActiveClusters(clusters: Out<i32>) -> Status {
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(clusters)
}

/// The start of `cudaFuncAttributes`.
#[repr(C)]
struct FunctionAttributes {
    memory: [usize; 3],
    threads_per_block: i32,
    registers: i32,
    ptx_version: i32,
    binary_version: i32,
    rest: [i32; 4],
}

#[unsafe(no_mangle)]
extern "C" fn cudaFuncGetAttributes(attributes: Out<FunctionAttributes>) -> Status {
    bind()?;
    // A card runs the kernels of its generation's first chip, but Turing has its own. CUB and attention check this.
    let version = Machine::get().map_or(0, |machine| match machine.settings().chip {
        Chip { major: 7, minor: 5, .. } => 75,
        chip => chip.major * 10,
    });
    attributes.give(FunctionAttributes {
        memory: [0; 3],
        threads_per_block: 1024,
        registers: 32,
        ptx_version: version,
        binary_version: version,
        rest: [0; 4],
    })
}
