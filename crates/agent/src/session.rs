//! This process's connection to the supervisor, and the fence that keeps panics out of the job.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use vramscope_wire::{CENSUS_VARIABLE, Detail, Ring, SUPERVISOR_VARIABLE, handshake};

use crate::driver::Contexts;
use crate::errands::Errands;
use crate::stacks::Stacks;
use crate::torch::allocator::Totals;
use crate::torch::autograd::Passes;
use crate::torch::operations::Operations;

/// All state that a forked child must not inherit. The child starts a new one, so no lock in here can be
/// left held by a thread that it does not have.
pub struct Session {
    pid: u32,
    pub ring: Ring,
    pub stacks: Stacks,
    pub operations: Operations,
    pub totals: Totals,
    pub passes: Passes,
    pub contexts: Contexts,
    pub errands: Errands,
}

pub struct Settings {
    supervisor: String,
    pub census: Option<CString>,
}

/// One of the three states below, or the address of the session.
static STATE: AtomicUsize = AtomicUsize::new(UNSTARTED);
const UNSTARTED: usize = 0;
const STARTING: usize = 1;
const OFF: usize = 2;

pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings {
        supervisor: std::env::var(SUPERVISOR_VARIABLE).unwrap_or_default(),
        census: std::env::var_os(CENSUS_VARIABLE).and_then(|path| CString::new(path.into_vec()).ok()),
    })
}

/// Runs `work` if this process is being recorded. A panic in it turns the agent off for good.
#[inline(never)]
pub fn record<T>(work: impl FnOnce(&'static Session) -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| current().or_else(start).map(work))).unwrap_or_else(|_| {
        if let Some(session) = current() {
            session.ring.fail();
        }
        STATE.store(OFF, Release);
        None
    })
}

/// The session, if there is one already.
#[inline]
pub fn current() -> Option<&'static Session> {
    let state = STATE.load(Acquire);
    // SAFETY: any greater value is the address of a leaked session.
    (state > OFF).then(|| unsafe { &*(state as *const Session) })
}

/// The child of a `vfork` shares its parent's memory, and so its session.
pub fn exiting() {
    if let Some(session) = current().filter(|session| session.pid == std::process::id()) {
        crate::torch::allocator::report_failed_request();
        session.ring.exit();
    }
}

/// Stops or resumes recording, so that a benchmark can compare the two within one process.
#[unsafe(no_mangle)]
extern "C" fn vramscope_pause(paused: bool) {
    static PAUSED: AtomicUsize = AtomicUsize::new(OFF);
    match (paused, STATE.load(Acquire)) {
        (true, state) if state > OFF => PAUSED.store(STATE.swap(OFF, AcqRel), Relaxed),
        (false, OFF) => STATE.store(PAUSED.swap(OFF, Relaxed), Release),
        _ => (),
    }
}

#[cold]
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
    prepare_process();
    let Ok(ring) = handshake::connect(&settings().supervisor) else {
        STATE.store(OFF, Release);
        return None;
    };
    let session = Box::leak(Box::new(Session {
        pid: std::process::id(),
        ring,
        stacks: Stacks::new(),
        operations: Operations::new(),
        totals: Totals::new(),
        passes: Passes::default(),
        contexts: Contexts::default(),
        errands: Errands::new(),
    }));
    STATE.store(&raw const *session as usize, Release);
    if let Err(reason) = crate::stacks::find_python() {
        session.ring.detail(&Detail::Notice(reason));
    }
    Some(session)
}

/// What children inherit, and so must not do again.
fn prepare_process() {
    static PREPARED: AtomicBool = AtomicBool::new(false);
    if !PREPARED.swap(true, Relaxed) {
        // The job's stderr is not ours to write on. The report says that the agent stopped.
        std::panic::set_hook(Box::new(|_| ()));
        // SAFETY: the handler is safe in a child that has a single thread.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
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
