//! Finds the stack or the operation that an allocation comes from.
//!
//! There are three ways, and each gives the same id. The quickest is tried first.
//!
//! | Way | Needs |
//! |---|---|
//! | [`Session::identify_expected`] | The thread has shortcuts, and repeats its history. |
//! | `Repeats::find` | The allocation has been made before. |
//! | `Session::describe` | Nothing. It tells the supervisor what is new. |

use std::hint::select_unpredictable;

use vramscope_internals::torch::ThreadLocals;
use vramscope_wire::operation::SMALLEST_DESCRIBED;
use vramscope_wire::{StackId, cold_path};

use crate::session::Session;
use crate::state::memo::mix;
use crate::state::operations::{Sink, Variant};
use crate::state::shapes::{SentShapes, Signature};
use crate::state::shortcuts::{self, Shortcuts};
use crate::state::stacks::python;
use crate::state::thread::{self, Thread};

/// A stack or an operation, and whether the thread works for a backward pass.
pub type Origin = (StackId, bool);

impl Session {
    /// This thread's stack.
    pub fn origin(&self) -> Origin {
        let base = self.passes.base_stack(Thread::current());
        (self.stacks.capture(&self.ring, base.unwrap_or(0)).unwrap_or(0), base.is_some())
    }

    /// As [`Session::origin`], for a block that this thread allocates. A large block gets its operation's id in
    /// place of its stack's.
    #[inline(always)]
    pub fn identify(&self, size: u64) -> Origin {
        self.identify_at(size, thread::depth())
    }

    /// The same, for a hook that has measured the depth of the native stack itself.
    #[inline(never)]
    pub fn identify_at(&self, size: u64, depth: u32) -> Origin {
        let thread = Thread::current();
        self.identify_expected(thread, size, depth).unwrap_or_else(|| self.identify_any(thread, size, depth))
    }

    /// Changes nothing if it gives `None`.
    // All hooks share one copy, which then stays in the processor's cache.
    #[inline(never)]
    #[unsafe(link_section = ".text.hot")]
    pub fn identify_expected(&self, thread: &Thread, size: u64, depth: u32) -> Option<Origin> {
        // SAFETY: nothing here sets them.
        let Shortcuts { stack, own_thread, seed, module_call, torch, task, .. } =
            unsafe { thread.shortcuts.get() }?;
        if let Some(own_thread) = own_thread {
            cold_path();
            (own_thread() == stack.thread()).then_some(())?;
        }
        let (in_backward, is_described) = (*task != 0, size >= SMALLEST_DESCRIBED);
        let frames = self.repeats.expected_frames(&thread.place);
        // SAFETY: the thread's state is still this one, and a freed `module_call` ends the shortcuts.
        let (hash, _) = unsafe { stack.hash(*seed, *module_call, &thread.frames, frames) };
        let forward =
            if in_backward & is_described { self.nodes.forward_operation(&thread.nodes) } else { 0 };
        let variant = Variant { forward, depth, grad_enabled: torch.is_grad_enabled() };
        let key = mix(hash, select_unpredictable(is_described, variant.word(), 0));
        let shape = select_unpredictable(is_described, thread.tensor.signature(size), Signature::NONE);
        let id = self.repeats.expected(&thread.place, key, shape)?;
        thread.tensor.clear();
        self.nodes.note_allocation(&thread.nodes, torch.node_count(), id, in_backward);
        Some((id, in_backward))
    }

    #[inline(never)]
    fn identify_any(&self, thread: &Thread, size: u64, depth: u32) -> Origin {
        let base = self.passes.base_stack(thread);
        let (base, in_backward) = (base.unwrap_or(0), base.is_some());
        let variant = (size >= SMALLEST_DESCRIBED).then(|| Variant {
            forward: if in_backward { self.nodes.forward_operation(&thread.nodes) } else { 0 },
            depth,
            grad_enabled: self.operations.torch().is_grad_enabled(),
        });
        let (hash, frames) = self.stacks.hash(&self.ring, base, self.repeats.expected_frames(&thread.place));
        let key = mix(hash, variant.map_or(0, Variant::word));
        let shape = variant.map_or(Signature::NONE, |_| thread.tensor.signature(size));
        let known = self.repeats.find(&thread.place, key, shape);
        let id = known.unwrap_or_else(|| self.describe((key, frames), base, variant, shape));
        thread.tensor.clear();
        if let Some(torch) = self.operations.known_torch() {
            self.nodes.note_allocation(&thread.nodes, torch.node_count(), id, in_backward);
        }
        // A thread that is in a pass gets its shortcuts as it begins a node.
        if !in_backward && !thread.is_calling_pass.get() && !thread.shortcuts.is_current() {
            self.prepare_shortcuts(thread, 0);
        }
        (id, in_backward)
    }

    #[cold]
    #[inline(never)]
    fn describe(
        &self,
        (key, frames): (u64, u8),
        base: StackId,
        variant: Option<Variant>,
        shape: Signature,
    ) -> StackId {
        let Some(stack) = self.stacks.capture(&self.ring, base) else { return 0 };
        let sink = Sink { ring: &self.ring, stacks: &self.stacks };
        let described = match variant.filter(|_| stack != 0) {
            Some(variant) => self.operations.describe(sink, (stack, variant), shape),
            None => Some((stack, SentShapes::NONE_WANTED)),
        };
        let Some((id, sent)) = described else { return stack };
        if self.knows_repeats {
            self.repeats.remember(&Thread::current().place, key, id, frames, sent);
        }
        id
    }

    /// `task` is the pass whose node this thread is about to run, or 0 outside a pass.
    pub fn prepare_shortcuts(&self, thread: &Thread, task: usize) {
        let generation = shortcuts::generation();
        match self.look_up_shortcuts(thread, task) {
            Some(shortcuts) => thread.shortcuts.set(generation, shortcuts),
            None => thread.shortcuts.clear(),
        }
    }

    /// Shortcuts point to the thread's Python state, so they are only for threads whose state no other can free. One is
    /// the main thread, which is the one to finalise Python. The others are autograd's, while the main thread waits
    /// for a pass. Each of those has one state for its whole life, but a program that embeds Python may replace the
    /// main thread's.
    fn look_up_shortcuts(&self, thread: &Thread, task: usize) -> Option<Shortcuts> {
        let is_autograds = task != 0 && !thread.is_calling_pass.get() && self.passes.holds_main_thread();
        (self.has_short_path && (is_autograds || thread.is_main.get())).then_some(())?;
        let has_shared_nodes = self.operations.known_torch()?.has_shared_nodes;
        let (stack, is_static) = self.stacks.hasher(&self.ring)?;
        let own_thread = (!is_autograds && !is_static).then_some(python()?.own_thread);
        let base = if task == 0 { 0 } else { self.passes.base_stack(thread)? };
        let torch = (*thread.torch.get_or_init(ThreadLocals::find))?;
        let (seed, module_call) = (self.stacks.seed(base), self.stacks.module_call());
        Some(Shortcuts { stack, own_thread, seed, module_call, torch, task, has_shared_nodes })
    }
}
