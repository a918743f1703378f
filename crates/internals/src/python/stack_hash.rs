//! Hashes a thread's Python stack. This runs for every allocation, so it reads as little as it can.

use std::cell::Cell;

use super::{Layout, TAGS};
use crate::field;

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Where one thread's frames last were, outermost first. Each link of a list must be loaded before the next can be.
/// But frames lie where they did before, so the processor is led to run ahead on that guess while the link is being
/// checked. No address here is followed until a live frame has linked to it.
pub struct FrameGuesses([Cell<usize>; 256]);

impl FrameGuesses {
    #[expect(clippy::new_without_default, reason = "a thread-local needs a constant")]
    pub const fn new() -> FrameGuesses {
        FrameGuesses([const { Cell::new(0) }; 256])
    }

    /// Gives `link`, and remembers it as the frame at this depth.
    #[inline(always)]
    fn follow(&self, depth: u8, link: usize) -> usize {
        let guess = &self.0[usize::from(depth)];
        let mut address = guess.get();
        // Without this the compiler would use `link` in both cases, as it knows that the two are equal.
        // SAFETY: there is no instruction.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags))
        };
        if guess.get() != link {
            guess.set(link);
            address = link;
        }
        address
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
    /// In 3.10 an instruction is an index into its code, and later it is an address.
    has_indices: bool,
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
            has_indices: self.minor == 10,
        }
    }
}

impl StackHasher {
    /// The address of the state that it reads.
    #[inline(always)]
    pub fn thread(&self) -> usize {
        self.thread
    }

    /// A number that tells this stack from every other in live code, and the lowest byte of its count of frames.
    /// For each frame that runs `method`, the number also depends on `self` and its class. A thread with no frames
    /// gets `seed`. A wrong count of `expected` frames only costs time.
    ///
    /// # Safety
    /// The state is alive and is the calling thread's own. `method` is no live code object, or that of a method.
    #[inline(always)]
    pub unsafe fn hash(&self, seed: u64, method: usize, guesses: &FrameGuesses, expected: u8) -> (u64, u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.has_indices {
                false => self.walk::<false>(seed, method, guesses, expected),
                true => self.walk::<true>(seed, method, guesses, expected),
            }
        }
    }

    /// # Safety
    /// As for [`StackHasher::hash`].
    #[inline(always)]
    unsafe fn walk<const HASHES_CODE: bool>(
        &self,
        seed: u64,
        method: usize,
        guesses: &FrameGuesses,
        expected: u8,
    ) -> (u64, u8) {
        let add = |hash: u64, word: usize| hash.wrapping_add(word as u64).wrapping_mul(MULTIPLIER);
        // SAFETY: the caller's promise. A thread that is inside a C call cannot change its own frames.
        unsafe {
            let mut frame: usize = field(self.thread, self.top_frame.into());
            if let Some(offset) = self.c_frame {
                frame = field(frame, offset.into());
            }
            let (mut hash, mut depth) = (seed, expected);
            while frame != 0 {
                let code = field::<usize>(frame, self.code.into()) & !TAGS;
                hash = add(hash, field(frame, self.instruction.into()));
                if HASHES_CODE {
                    hash = add(hash, code);
                }
                if code == method {
                    let object = field::<usize>(frame, self.locals.into()) & !TAGS;
                    // A debugger can delete the variable.
                    if object != 0 {
                        hash = add(hash, object ^ crate::calls::class_address(object).rotate_left(17));
                    }
                }
                depth = depth.wrapping_sub(1);
                frame = guesses.follow(depth, field(frame, self.previous.into()));
            }
            (hash, expected.wrapping_sub(depth))
        }
    }
}
