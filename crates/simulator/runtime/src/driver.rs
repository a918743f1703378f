//! The driver functions that the runtime calls.

use vramscope_sim_machine::abi::{IpcHandle, Out, TextBuffer};

vramscope_sim_machine::driver_functions! {
    fn cuInit(flags: u32);
    fn cuDeviceGet(device: &mut i32, ordinal: i32);
    fn cuDeviceGetCount(count: &mut i32);
    fn cuDeviceGetName(name: &mut [u8; 256], size: u32, device: i32);
    fn cuDeviceGetUuid(uuid: &mut [u8; 16], device: i32);
    fn cuDeviceGetPCIBusId(id: TextBuffer, size: u32, device: i32);
    fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32);
    fn cuDeviceTotalMem(total: &mut u64, device: i32);
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32);
    fn cuCtxSetCurrent(context: usize);
    fn cuCtxSynchronize();
    fn cuStreamBeginCapture(stream: usize, mode: i32);
    fn cuStreamEndCapture(stream: usize, graph: &mut usize);
    fn cuStreamSynchronize(stream: usize);
    fn cuMemGetInfo(free: Out<u64>, total: Out<u64>);
    fn cuMemAlloc(address: &mut usize, size: usize);
    fn cuMemAllocManaged(address: Out<usize>, size: usize, flags: u32);
    fn cuMemFree(base: usize);
    fn cuMemHostAlloc(address: Out<usize>, size: usize, flags: u32);
    fn cuMemFreeHost(base: usize);
    fn cuPointerGetAttribute(value: &mut i32, attribute: i32, address: usize);
    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: usize);
    fn cuIpcOpenMemHandle(address: Out<usize>, handle: IpcHandle, flags: u32);
    fn cuIpcCloseMemHandle(base: usize);
    fn cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32);
    fn cuMemAllocAsync(address: Out<usize>, size: usize, stream: usize);
    fn cuMemFreeAsync(base: usize, stream: usize);
    fn cuMemPoolGetAttribute(pool: usize, attribute: i32, value: usize);
    fn cuMemPoolSetAttribute(pool: usize, attribute: i32, value: usize);
    fn cuMemPoolTrimTo(pool: usize, keep: usize);
}
