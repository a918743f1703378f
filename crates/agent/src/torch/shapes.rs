//! Nearly every tensor is made by one of two functions, which are told its shape and then call the allocator.
//!
//! Every argument is of the integer class, so each is passed on as the word that it came in. Nothing follows
//! the real call, so the wrapper jumps to it, and spares the processor a return that it would mispredict.

use vramscope_wire::operation::Dtype;

use crate::state::thread::Thread;
use crate::symbols::hooks;

hooks!(
    /// `at::detail::empty_generic`. `result` is the returned tensor.
    #[wraps(
        c"libtorch_cpu.so",
        "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE"
    )]
    fn empty(
        real: Real,
        result: usize,
        dims: usize,
        rank: usize,
        allocator: usize,
        keys: usize,
        dtype: usize,
        format: usize,
    ) -> usize {
        // SAFETY: PyTorch's own arguments.
        unsafe { Thread::current().tensor.announce(dims, rank, Dtype(dtype as u8)) };
        real(result, dims, rank, allocator, keys, dtype, format)
    }

    /// `at::detail::empty_strided_generic`.
    #[wraps(
        c"libtorch_cpu.so",
        "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE"
    )]
    fn empty_strided(
        real: Real,
        result: usize,
        dims: usize,
        rank: usize,
        strides: usize,
        stride_count: usize,
        allocator: usize,
        keys: usize,
        dtype: usize,
    ) -> usize {
        // SAFETY: PyTorch's own arguments.
        unsafe { Thread::current().tensor.announce(dims, rank, Dtype(dtype as u8)) };
        real(result, dims, rank, strides, stride_count, allocator, keys, dtype)
    }
);
