//! Tells when a C++ exception, or the end of a thread, passes through a wrapper.
//!
//! A destructor cannot: it would have to resume the unwinding, and the unwinder that is linked in here cannot
//! resume another's. A personality routine is only told that the frame is going, and resumes nothing.

pub type Thunk = extern "C-unwind" fn(usize) -> usize;

/// Has `watcher` call `work`. That is `Copy`, and so has no destructor for an exception to run.
#[inline]
pub fn call_through<F: Fn() -> usize + Copy>(
    watcher: extern "C-unwind" fn(usize, Thunk) -> usize,
    work: F,
) -> usize {
    extern "C-unwind" fn thunk<F: Fn() -> usize>(work: usize) -> usize {
        // SAFETY: that is the address of `work` below, which outlives the call.
        unsafe { (*(work as *const F))() }
    }
    watcher(&raw const work as usize, thunk::<F>)
}

/// Returns `$work()`, and calls `$on_unwind` if that unwinds.
macro_rules! watched_call {
    ($work:expr, on_unwind = $on_unwind:expr) => {{
        #[unsafe(naked)]
        extern "C-unwind" fn watcher(argument: usize, thunk: $crate::unwinding::Thunk) -> usize {
            /// Its arguments and answer are those of the Itanium ABI.
            extern "C" fn personality(_version: i32, actions: i32) -> i32 {
                const CLEANUP_PHASE: i32 = 2;
                const CONTINUE_UNWINDING: i32 = 8;
                if actions & CLEANUP_PHASE != 0 {
                    $on_unwind();
                }
                CONTINUE_UNWINDING
            }
            std::arch::naked_asm!(
                ".cfi_startproc",
                // The routine's address, as four bytes relative to here.
                ".cfi_personality 0x1b, {personality}",
                // A call needs the stack aligned to 16 bytes.
                "push rax",
                ".cfi_adjust_cfa_offset 8",
                "call rsi",
                "pop rcx",
                ".cfi_adjust_cfa_offset -8",
                "ret",
                ".cfi_endproc",
                personality = sym personality,
            )
        }
        $crate::unwinding::call_through(watcher, $work)
    }};
}
pub(crate) use watched_call;
