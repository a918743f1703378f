//! How the stand-ins for cuBLAS, cuDNN and NCCL get a context and memory of their own.

#![allow(non_snake_case)]

use crate::abi::{Code, Status};

crate::driver_functions! {
    fn cuMemAlloc(address: &mut usize, size: usize);
    fn cuMemFree(base: usize);
}

/// Makes the thread's context current, as any call that needs one does.
#[inline]
pub fn bind() -> Status {
    unsafe extern "C" {
        /// From the runtime's stand-in, which is always preloaded beside these libraries.
        safe fn cudaStreamQuery(stream: usize) -> Status;
    }
    cudaStreamQuery(0)
}

/// Asks twice, because only a retry may use the overdraft.
pub fn allocate(size: usize) -> Result<usize, Code> {
    let mut base = 0;
    cuMemAlloc(&mut base, size).or_else(|_| cuMemAlloc(&mut base, size))?;
    Ok(base)
}
