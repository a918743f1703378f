//! Backward passes, and the tensors that are saved for them.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use vramscope_internals::torch;
use vramscope_wire::{Backward, Detail, StackId};

use crate::late::Late;
use crate::session::{self, Session};
use crate::symbols::{real, wrapped};
use crate::unwinding::watched_call;

wrapped! {
    EXECUTE: extern "C-unwind" fn(usize, usize, usize, usize, u8, u8, u8, usize) -> usize = c"libtorch_cpu.so",
        c"_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_";
    EXECUTE_WITH_FLAG: extern "C-unwind" fn(usize, usize, usize, usize, u8, u8, u8, usize, u8) -> usize = c"libtorch_cpu.so",
        c"_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b";
    SAVE: extern "C-unwind" fn(usize, usize, u8, u8)
        = c"libtorch_cpu.so", c"_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb";
}

real! {
    CURRENT_TASK: extern "C-unwind" fn() -> c_int
        = c"libtorch_cpu.so", c"_ZN5torch8autograd25get_current_graph_task_idEv";
}

const REMEMBERED: usize = 64;

/// The backward passes in progress.
#[derive(Default)]
pub struct Passes {
    /// Threads that called one and have not returned.
    active: AtomicU32,
    started: AtomicU64,
    /// By task id, which PyTorch counts up from 0 as we do. 0 once finished.
    stacks: Stacks,
    latest: AtomicU32,
    has_task_ids: AtomicBool,
    /// A census is reading the graph, and a pass would free it from under the reader.
    held: AtomicBool,
}

struct Stacks([AtomicU32; REMEMBERED]);

impl Default for Stacks {
    fn default() -> Self {
        Stacks(std::array::from_fn(|_| AtomicU32::new(0)))
    }
}

thread_local! {
    /// This thread has called a pass, so its own frames already lead to the call.
    static CALLING: Cell<bool> = const { Cell::new(false) };
}

impl Passes {
    /// Keeps new passes from starting until `resume`, and says whether none is in progress.
    pub fn hold(&self, session: &Session) -> bool {
        self.held.store(true, SeqCst);
        self.active.load(SeqCst) == 0 && !session.late.as_ref().is_some_and(Late::may_be_in_unseen_pass)
    }

    /// A node that runs with no pass in progress is part of one that began before the agent came.
    #[inline]
    pub fn note_node(&self, session: &Session) {
        if let Some(late) = session.late.as_ref().filter(|_| self.active.load(Relaxed) == 0) {
            late.note_unseen_pass();
        }
    }

    pub fn resume(&self) {
        self.held.store(false, Release);
    }

    fn task(&self) -> Option<usize> {
        let current = self.has_task_ids.load(Relaxed).then(|| CURRENT_TASK.get())??;
        usize::try_from(current()).ok()
    }
}

/// The stack to blame for an allocation, and whether it is part of a backward pass.
///
/// Autograd's threads have no frames of their own, so theirs continue from the line that called `backward`.
#[inline(never)]
pub fn origin(session: &Session) -> (StackId, bool) {
    let passes = &session.passes;
    let task = if passes.active.load(Relaxed) == 0 { None } else { passes.task() };
    let base = match task {
        Some(task) if !CALLING.get() => match passes.stacks.0[task % REMEMBERED].load(Relaxed) {
            0 => passes.latest.load(Relaxed),
            stack => stack,
        },
        _ => 0,
    };
    (session.stacks.capture(&session.ring, base), task.is_some())
}

fn finish(session: &Session) {
    if CALLING.replace(false) {
        // A child that was forked inside a pass starts from zero.
        let _ = session.passes.active.fetch_update(SeqCst, SeqCst, |active| active.checked_sub(1));
        session.ring.detail(&Detail::BackwardEnd);
    }
}

/// Returns the pass's number, and whether it is an outermost one.
fn begin(session: &Session, backward: Backward) -> (u64, bool) {
    let passes = &session.passes;
    let number = passes.started.fetch_add(1, Relaxed);
    if number == 0 {
        passes.has_task_ids.store(CURRENT_TASK.get().is_some(), Relaxed);
    }
    let (stack, nested) = origin(session);
    passes.stacks.0[number as usize % REMEMBERED].store(stack, Relaxed);
    if !nested {
        passes.latest.store(stack, Relaxed);
        CALLING.set(true);
        passes.active.fetch_add(1, SeqCst);
        while passes.held.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        std::sync::atomic::fence(Acquire);
        session.ring.detail(&Detail::Backward(Backward { stack, ..backward }));
    }
    (number, !nested)
}

/// `torch::autograd::Engine::execute`. `result` is the returned vector.
#[unsafe(export_name = "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_")]
extern "C-unwind" fn execute(
    result: usize,
    engine: usize,
    roots: usize,
    inputs: usize,
    keep_graph: u8,
    create_graph: u8,
    accumulate: u8,
    outputs: usize,
) -> usize {
    let Some(real) = EXECUTE.get() else { return result };
    around_pass([keep_graph, create_graph, accumulate], move || {
        real(result, engine, roots, inputs, keep_graph, create_graph, accumulate, outputs)
    })
}

/// Later releases take one more flag.
#[unsafe(export_name = "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b")]
extern "C-unwind" fn execute_with_flag(
    result: usize,
    engine: usize,
    roots: usize,
    inputs: usize,
    keep_graph: u8,
    create_graph: u8,
    accumulate: u8,
    outputs: usize,
    flag: u8,
) -> usize {
    let Some(real) = EXECUTE_WITH_FLAG.get() else { return result };
    around_pass([keep_graph, create_graph, accumulate], move || {
        real(result, engine, roots, inputs, keep_graph, create_graph, accumulate, outputs, flag)
    })
}

/// `pass` is `Copy`, and so has no destructor for an exception to run.
fn around_pass<F: Fn() -> usize + Copy>([keep_graph, create_graph, accumulate]: [u8; 3], pass: F) -> usize {
    let backward = Backward {
        stack: 0,
        retain_graph: keep_graph != 0,
        create_graph: create_graph != 0,
        accumulates: accumulate != 0,
    };
    let begun = session::record(move |session| begin(session, backward));
    watched_call!(call_outermost, || session::record(finish));
    extern "C-unwind" fn run<F: Fn() -> usize>(pass: usize) -> usize {
        // SAFETY: that is the address of the closure below, which outlives the call.
        unsafe { (*(pass as *const F))() }
    }
    let result = match begun {
        Some((_, true)) => call_outermost(&raw const pass as usize, run::<F>),
        _ => pass(),
    };
    if let Some((number, outermost)) = begun {
        session::record(move |session| {
            session.passes.stacks.0[number as usize % REMEMBERED].store(0, Relaxed);
            if outermost {
                finish(session);
                session.errands.after_backward(session);
            }
        });
    }
    result
}

/// The constructor of `torch::autograd::SavedVariable`.
#[unsafe(export_name = "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb")]
extern "C-unwind" fn save(this: usize, tensor: usize, is_output: u8, is_inplace_on_view: u8) {
    let Some(real) = SAVE.get() else { return };
    real(this, tensor, is_output, is_inplace_on_view);
    session::record(move |session| {
        // What it kept is read, not what it was given: under checkpointing or offloading that is nothing.
        // SAFETY: the variable has just been constructed, and only this thread knows of it.
        if let Some(storage) = torch::layout().and_then(|layout| unsafe { layout.tensor_in(this) }?.storage())
        {
            session.ring.saved(storage.data);
        }
    });
}
