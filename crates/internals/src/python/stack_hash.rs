//! Hashes a thread's Python stack. This runs for every allocation, so it reads as little as it can.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::cell::Cell;

use super::{Layout, TAGS};
use crate::field;

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The innermost frames are in the processor's cache already.
const FRAMES_AHEAD: usize = 8;

/// Where one thread's frames were in its last walk, innermost first. Each link of a list must be loaded before the
/// next can be, so a walk prefetches these addresses. It never follows one.
pub struct RecentFrames([Cell<usize>; 256 + FRAMES_AHEAD]);

impl RecentFrames {
    #[expect(clippy::new_without_default, reason = "a thread-local needs a constant")]
    pub const fn new() -> RecentFrames {
        RecentFrames([const { Cell::new(0) }; 256 + FRAMES_AHEAD])
    }
}

/// One thread's state, with the offsets that lead through its frames.
#[derive(Clone, Copy)]
pub struct StackHasher {
    thread: usize,
    top_frame: u8,
    c_frame: Option<u8>,
    previous: u8,
    code: u8,
    instruction: u8,
    locals: u16,
}

impl Layout {
    /// `thread` is the address of a `PyThreadState`.
    pub fn stack_hasher(&self, thread: usize) -> StackHasher {
        StackHasher {
            thread,
            top_frame: self.top_frame as u8,
            c_frame: self.c_frame.map(|offset| offset as u8),
            previous: self.previous as u8,
            code: self.code as u8,
            instruction: self.instruction as u8,
            locals: self.locals as u16,
        }
    }
}

impl StackHasher {
    /// A number that tells this stack from every other in live code. For each frame that runs `method`, the
    /// number also depends on `self` and its class. A thread with no frames gets `seed`.
    ///
    /// # Safety
    /// The state is alive and is the calling thread's own. `method` is no live code object, or that of a method.
    #[inline(always)]
    pub unsafe fn hash(&self, seed: u64, method: usize, recent: &RecentFrames) -> u64 {
        let add = |hash: u64, word: usize| hash.wrapping_add(word as u64).wrapping_mul(MULTIPLIER);
        // SAFETY: the caller's promise. A thread that is inside a C call cannot change its own frames.
        unsafe {
            let mut frame: usize = field(self.thread, self.top_frame.into());
            if let Some(offset) = self.c_frame {
                frame = field(frame, offset.into());
            }
            let (mut hash, mut depth) = (seed, 0u8);
            while frame != 0 {
                _mm_prefetch::<_MM_HINT_T0>(recent.0[usize::from(depth) + FRAMES_AHEAD].get() as *const i8);
                recent.0[usize::from(depth)].set(frame);
                depth = depth.wrapping_add(1);
                let code = field::<usize>(frame, self.code.into()) & !TAGS;
                // In 3.10 an instruction is a small index, which the rotation keeps clear of the code's address.
                hash = add(hash, field::<usize>(frame, self.instruction.into()) ^ code.rotate_left(17));
                if code == method {
                    let object = field::<usize>(frame, self.locals.into()) & !TAGS;
                    // A debugger can delete the variable.
                    if object != 0 {
                        hash = add(hash, object ^ crate::calls::class_address(object).rotate_left(17));
                    }
                }
                frame = field(frame, self.previous.into());
            }
            hash
        }
    }
}
