//! This process's connection to the supervisor, and the fence that keeps panics out of the job.

use std::any::Any;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use vramscope_internals::torch::Layout;
use vramscope_wire::handshake::Call;
use vramscope_wire::{Detail, Ring, SUPERVISOR_VARIABLE};

use crate::redirect;
use crate::state::contexts::Contexts;
use crate::state::late::{self, Late};
use crate::state::nodes::Nodes;
use crate::state::operations::Operations;
use crate::state::passes::Passes;
use crate::state::repeats::Repeats;
use crate::state::schedule::Schedule;
use crate::state::stacks::{self, Stacks, python};
use crate::state::totals::Totals;
use crate::state::{shortcuts, thread};

/// All state that a forked child must not inherit. The child starts a new one, so no lock in here can be
/// left held by a thread that it does not have.
///
/// The fields that the short path reads come first.
#[repr(C, align(64))]
pub struct Session {
    pub ring: Ring,
    pub repeats: &'static Repeats,
    pub nodes: &'static Nodes,
    /// PyTorch's, once a tensor has been saved for a backward pass.
    pub layout: OnceLock<&'static Layout>,
    /// Whether repeated allocations are recognised.
    pub knows_repeats: bool,
    /// Whether the hooks may also take their short path, which a late session's may not.
    pub has_short_path: bool,
    pub pid: u32,
    pub schedule: Schedule,
    pub totals: Totals,
    pub stacks: Stacks,
    pub operations: Operations,
    pub passes: Passes,
    pub contexts: Contexts,
    /// Present if the process was running before it was recorded.
    pub late: Option<Late>,
}

/// One of the three states below, or the address of the session.
#[unsafe(link_section = ".data.hot")]
static STATE: AtomicUsize = AtomicUsize::new(UNSTARTED);
const UNSTARTED: usize = 0;
const STARTING: usize = 1;
const OFF: usize = 2;

/// The name of the `vramscope run` that started this process.
pub fn own_run() -> &'static str {
    static RUN: OnceLock<String> = OnceLock::new();
    RUN.get_or_init(|| std::env::var(SUPERVISOR_VARIABLE).unwrap_or_default())
}

/// Runs `work` if this process is being recorded. A panic in it turns the agent off for good.
#[inline(never)]
pub fn record<T>(work: impl FnOnce(&'static Session) -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| current().or_else(start).map(work))).unwrap_or_else(|panic| {
        turn_off(panic);
        None
    })
}

#[cold]
#[inline(never)]
fn turn_off(_panic: Box<dyn Any + Send>) {
    if let Some(session) = current() {
        session.ring.fail();
    }
    STATE.store(OFF, Release);
}

/// The session, if there is one already.
#[inline(always)]
pub fn current() -> Option<&'static Session> {
    let state = STATE.load(Acquire);
    // SAFETY: any greater value is the address of a leaked session.
    (state > OFF).then(|| unsafe { &*(state as *const Session) })
}

/// Only a parent is told a process's status, and the supervisor is the parent of just one.
pub fn note_status(status: c_int) {
    if let Some(session) = current().filter(|session| session.pid == std::process::id()) {
        session.ring.set_status(status as u8);
    }
}

#[cold]
#[inline(never)]
fn start() -> Option<&'static Session> {
    if STATE.load(Relaxed) == OFF {
        return None;
    }
    if STATE.compare_exchange(UNSTARTED, STARTING, AcqRel, Acquire).is_err() {
        // Another thread is a few system calls from done, and counts must be exact.
        while STATE.load(Acquire) == STARTING {
            std::thread::yield_now();
        }
        return current();
    }
    let inherited = late::inherited_run();
    open(Call::to(inherited.as_deref().unwrap_or(own_run())).ok(), inherited.is_some())
}

/// Starts a late session in place of any other, whose supervisor is told that it has stopped.
pub fn replace(call: Call) -> Option<&'static Session> {
    let (state, before) = (STATE.load(Acquire), current());
    (state != STARTING && STATE.compare_exchange(state, STARTING, AcqRel, Acquire).is_ok()).then_some(())?;
    before.inspect(|before| before.ring.fail());
    open(Some(call), true)
}

/// Ends a late session, and puts PyTorch's calls back unless another has begun. The caller holds the GIL.
pub fn leave(session: &'static Session) {
    _ = STATE.compare_exchange(&raw const *session as usize, OFF, AcqRel, Acquire);
    if STATE.load(Acquire) == OFF {
        redirect::undo();
    }
    // A thread may still be inside a wrapper, so the session is emptied and never freed.
    session.ring.exit();
    session.ring.discard();
    session.stacks.clear();
    session.operations.clear();
    session.late.iter().for_each(Late::clear);
}

/// The state is `STARTING`, and this thread has set it.
fn open(call: Option<Call>, is_late: bool) -> Option<&'static Session> {
    prepare_process();
    let Some((supervisor, Ok(ring))) = call.map(|call| (call.supervisor, call.hand_over_ring())) else {
        STATE.store(OFF, Release);
        return None;
    };
    if is_late {
        ring.detail(&Detail::Attached);
    }
    let knows_repeats = vramscope_wire::takes_short_path();
    let session = Box::leak(Box::new(Session {
        pid: std::process::id(),
        ring,
        stacks: Stacks::new(),
        operations: Operations::new(),
        repeats: Repeats::new(),
        nodes: Nodes::new(),
        layout: OnceLock::new(),
        knows_repeats,
        has_short_path: knows_repeats && !is_late,
        totals: Totals::new(),
        passes: Passes::default(),
        contexts: Contexts::default(),
        schedule: Schedule::new(is_late),
        late: is_late.then(|| Late::new(supervisor)),
    }));
    shortcuts::invalidate();
    STATE.store(&raw const *session as usize, Release);
    if let Err(reason) = stacks::find_python(&stacks::Destructors { code: free_code, class: free_class }) {
        session.ring.detail(&Detail::Notice(reason));
    }
    Some(session)
}

/// Stands in `PyCode_Type.tp_dealloc`. A dead code object's address is reused, so what is known of it must go.
unsafe extern "C-unwind" fn free_code(code: usize) {
    if current().is_some() {
        record(|session| session.stacks.forget_code(code));
    }
    if let Some(python) = python() {
        // Python frees the code of its modules before it takes its threads' states apart.
        if (python.is_finalizing)() != 0 {
            shortcuts::invalidate();
        }
        // SAFETY: CPython's own argument, passed on.
        unsafe { (python.destructors.code)(code) }
    }
}

/// Stands in `PyType_Type.tp_dealloc`, for the same reason.
unsafe extern "C-unwind" fn free_class(class: usize) {
    if current().is_some() {
        record(|session| session.stacks.forget_class(class));
    }
    if let Some(python) = python() {
        // SAFETY: CPython's own argument, passed on.
        unsafe { (python.destructors.class)(class) }
    }
}

/// What children inherit, and so must not do again.
fn prepare_process() {
    static PREPARED: AtomicBool = AtomicBool::new(false);
    if !PREPARED.swap(true, Relaxed) {
        thread::find_distance();
        // The job's stderr is not ours to write on. The report says that the agent stopped.
        std::panic::set_hook(Box::new(|_| ()));
        // SAFETY: the handler is safe in a child that has a single thread.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
        unsafe extern "C" {
            safe fn on_exit(handler: extern "C" fn(c_int, usize), argument: usize) -> c_int;
        }
        extern "C" fn handler(status: c_int, _: usize) {
            note_status(status);
        }
        on_exit(handler, 0);
    }
}

extern "C" fn after_fork_in_child() {
    if let Some(session) = current() {
        // SAFETY: no other thread exists here, and the session is never used again. Unmapping lets the
        // parent's ring be freed when the parent ends.
        drop(unsafe { std::ptr::read(&session.ring) });
    }
    if STATE.load(Relaxed) != OFF {
        STATE.store(UNSTARTED, Release);
    }
}
