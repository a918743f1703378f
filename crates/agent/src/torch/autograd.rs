//! Backward passes, their nodes, and the tensors that are saved for them.

use vramscope_internals::{calls, torch};
use vramscope_wire::{Backward, Detail, cold_path};

use crate::session::{self, Session};
use crate::state::shortcuts;
use crate::state::thread::Thread;
use crate::symbols::hooks;
use crate::unwinding::watched_call;
use crate::{blocks, short_path, tasks};

hooks!(
    /// `torch::autograd::Engine::execute`. `result` is the returned vector.
    #[wraps(
        c"libtorch_cpu.so",
        "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"
    )]
    fn execute(
        real: Real,
        result: usize,
        engine: usize,
        roots: usize,
        inputs: usize,
        keep_graph: u8,
        create_graph: u8,
        accumulate: u8,
        outputs: usize,
    ) -> usize {
        around_pass([keep_graph, create_graph, accumulate], move || {
            real(result, engine, roots, inputs, keep_graph, create_graph, accumulate, outputs)
        })
    }

    /// Later releases take one more flag.
    #[wraps(
        c"libtorch_cpu.so",
        "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b"
    )]
    fn execute_with_flag(
        real: Real,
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
        around_pass([keep_graph, create_graph, accumulate], move || {
            real(result, engine, roots, inputs, keep_graph, create_graph, accumulate, outputs, flag)
        })
    }

    /// `torch::autograd::Engine::evaluate_function`, which runs a node and adds its results to others.
    /// Nothing follows the real call, so the wrapper jumps to it.
    #[wraps(
        c"libtorch_cpu.so",
        "_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeERNS0_11InputBufferERKS2_INS0_10ReadyQueueEE"
    )]
    fn evaluate(real: Real, engine: usize, task: usize, node: usize, inputs: usize, queue: usize) {
        // SAFETY: the engine holds the pass and the node while it runs the node.
        unsafe {
            let task = calls::pointee(task);
            if short_path::node(task, node).is_none() {
                cold_path();
                session::record(move |session| enter_node(session, task, node));
            }
        }
        real(engine, task, node, inputs, queue);
    }

    /// The constructor of `torch::autograd::SavedVariable`.
    #[wraps(c"libtorch_cpu.so", "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb")]
    fn save(real: Real, this: usize, tensor: usize, is_output: u8, is_inplace_on_view: u8) {
        real(this, tensor, is_output, is_inplace_on_view);
        // SAFETY: the variable has just been constructed, and only this thread knows of it.
        unsafe {
            if short_path::saved(this).is_none() {
                cold_path();
                session::record(move |session| {
                    let layout = torch::layout()?;
                    _ = session.layout.set(layout);
                    blocks::saved(session, layout, this);
                    Some(())
                });
            }
        }
    }
);

/// # Safety
/// The node is alive.
unsafe fn enter_node(session: &Session, task: usize, node: usize) {
    // A node that runs with no pass in progress is part of one that began before the agent came.
    if let Some(late) = session.late.as_ref().filter(|_| session.passes.is_idle()) {
        late.note_unseen_pass();
    }
    // SAFETY: the caller's promise.
    let number = unsafe { calls::sequence_number(node, session.operations.torch().has_shared_nodes) };
    let thread = Thread::current();
    thread.nodes.enter(number, thread.nested_passes.get() > 0);
    session.prepare_shortcuts(thread, task);
}

fn leave_nested_pass() {
    Thread::current().nested_passes.update(|count| count - 1);
    // The thread works for the outer pass again.
    shortcuts::invalidate();
}

/// `pass` is `Copy`, and so has no destructor for an exception to run.
fn around_pass([keep_graph, create_graph, accumulate]: [u8; 3], pass: impl Fn() -> usize + Copy) -> usize {
    let begun = session::record(move |session| {
        let (stack, is_nested) = session.origin();
        let number = session.passes.remember(stack);
        if !is_nested {
            session.passes.begin_outermost(stack);
            let [retain_graph, create_graph, accumulates] =
                [keep_graph, create_graph, accumulate].map(|flag| flag != 0);
            session.ring.detail(&Detail::Backward(Backward {
                stack,
                retain_graph,
                create_graph,
                accumulates,
            }));
        }
        (number, is_nested)
    });
    let Some((number, is_nested)) = begun else { return pass() };
    let result = if is_nested {
        Thread::current().nested_passes.update(|count| count + 1);
        let result = watched_call!(pass, on_unwind = leave_nested_pass);
        leave_nested_pass();
        result
    } else {
        watched_call!(pass, on_unwind = || session::record(end_pass))
    };
    session::record(move |session| {
        session.passes.forget(number);
        if !is_nested {
            end_pass(session);
            tasks::after_backward(session);
        }
    });
    result
}

fn end_pass(session: &Session) {
    if session.passes.end_outermost() {
        session.ring.detail(&Detail::BackwardEnd);
    }
}
