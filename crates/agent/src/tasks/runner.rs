//! Gets the GIL, and calls the census library.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use vramscope_wire::task::{
    CAPTURING, CENSUS, EXIT, GRAPH_BUSY, INTRODUCE, LATE, LEAVE, OOM, RELEASE, SEARCH,
};
use vramscope_wire::{Detail, now, thread_time};

use super::workers;
use crate::session::{self, Session};
use crate::state::late::Late;
use crate::state::level::WORTH_A_CENSUS;
use crate::state::schedule::Reason;
use crate::state::stacks::python;
use crate::symbols::{self, real};

const MILLISECOND: u64 = 1_000_000;
/// How long the helper leaves a task to the main thread.
const MAIN_THREAD_TIMEOUT: Duration = Duration::from_millis(40);
/// How long a census waits for a backward pass to end.
const LONGEST_WAIT: u64 = 2000 * MILLISECOND;
/// How often a late session looks whether its supervisor is still there.
const SUPERVISOR_CHECK: Duration = Duration::from_millis(250);
/// A bit of a request that only wakes the helper.
const WAKE: u32 = 1 << 31;

real! {
    ADD_PENDING_CALL: extern "C" fn(extern "C-unwind" fn(usize) -> c_int, usize) -> c_int = c"", c"Py_AddPendingCall";
    TAKE_GIL: extern "C-unwind" fn() -> c_int = c"", c"PyGILState_Ensure";
    DROP_GIL: extern "C-unwind" fn(c_int) = c"", c"PyGILState_Release";
}

/// Takes the tasks and the live bytes, and returns the tasks that it was too early for.
type CensusEntry = extern "C-unwind" fn(u32, u64) -> u32;

fn python_is_running() -> bool {
    python().is_some_and(|python| (python.is_initialized)() != 0 && (python.is_finalizing)() == 0)
}

/// Adds these to the pending tasks, and has a thread come for them.
#[inline(never)]
pub fn request(session: &'static Session, tasks: u32) {
    let runner = &session.schedule.runner;
    let pending = session.schedule.pending.fetch_or(tasks, AcqRel) | tasks;
    if pending == 0 || runner.is_stopped.load(Relaxed) || !python_is_running() {
        return;
    }
    if !runner.is_queued.swap(true, AcqRel) {
        runner.queued_at.store(now(), Relaxed);
        if ADD_PENDING_CALL.get().is_none_or(|add| add(on_main_thread, 0) != 0) {
            runner.is_queued.store(false, Release);
        }
    }
    // A process that holds little gets no thread: Python warns when one with threads forks.
    if session.schedule.pending.load(Relaxed) & CENSUS != 0 {
        start_helper(session);
    }
    if runner.has_helper.load(Relaxed) {
        session.ring.request(WAKE);
    }
}

extern "C-unwind" fn on_main_thread(_: usize) -> c_int {
    session::record(|session| {
        session.schedule.runner.is_queued.store(false, Release);
        session.stacks.adopt_main_thread();
    });
    run(0);
    0
}

pub fn start_helper(session: &'static Session) {
    if !python_is_running() || session.schedule.runner.has_helper.swap(true, AcqRel) {
        return;
    }
    // A bare pthread, because CPython ends late threads with pthread_exit, which Rust's threads turn into
    // an abort. It inherits a full signal mask, so that it never takes a signal that the job waits for.
    // SAFETY: every pointer is to a local that outlives the call, and the two ABIs differ only in unwinding.
    unsafe {
        let (mut all, mut before, mut thread) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        type Start = extern "C" fn(*mut c_void) -> *mut c_void;
        let start = std::mem::transmute::<extern "C-unwind" fn(*mut c_void) -> *mut c_void, Start>(helper);
        if libc::pthread_create(&mut thread, std::ptr::null(), start, (&raw const *session).cast_mut().cast())
            == 0
        {
            libc::pthread_detach(thread);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}

/// CPython may end the thread in here, so `work` is `Copy`, and has no destructor.
pub fn with_gil(work: impl FnOnce() + Copy) {
    if let (Some(take_gil), Some(drop_gil)) = (TAKE_GIL.get(), DROP_GIL.get()) {
        let state = take_gil();
        work();
        drop_gil(state);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Pending,
    Release,
    Leave,
}

extern "C-unwind" fn helper(session: *mut c_void) -> *mut c_void {
    // SAFETY: the name is terminated, and short enough. Sessions are never freed.
    let session = unsafe {
        libc::prctl(libc::PR_SET_NAME, c"vramscope".as_ptr());
        &*session.cast::<Session>()
    };
    while let Ok(Some(work)) = catch_unwind(AssertUnwindSafe(|| await_work(session))) {
        with_gil(|| match work {
            Work::Pending => run(0),
            Work::Release => [RELEASE, CENSUS].into_iter().for_each(run),
            Work::Leave => _ = catch_unwind(AssertUnwindSafe(|| session::leave(session))),
        });
        session.schedule.runner.helper_is_busy.store(false, Release);
        if work == Work::Leave {
            break;
        }
    }
    std::ptr::null_mut()
}

/// Returns once there is work for this thread, or `None` once there will be no more.
fn await_work(session: &'static Session) -> Option<Work> {
    let (schedule, runner) = (&session.schedule, &session.schedule.runner);
    let is_pending = || schedule.pending.load(Acquire) != 0;
    // Another thread may store a later time between the two reads.
    let waited = || now().saturating_sub(runner.queued_at.load(Relaxed));
    let is_overdue = || is_pending() && waited() >= MAIN_THREAD_TIMEOUT.as_nanos() as u64;
    loop {
        let timeout =
            is_pending().then_some(MAIN_THREAD_TIMEOUT).or(session.late.as_ref().map(|_| SUPERVISOR_CHECK));
        let asked = session.ring.await_requests(timeout);
        let is_current = session::current().is_some_and(|current| std::ptr::eq(current, session));
        if is_current && asked & (RELEASE | CENSUS) == CENSUS && schedule.affords(Reason::Supervisor) {
            request(session, asked & (CENSUS | SEARCH));
        }
        runner.helper_is_busy.store(true, SeqCst);
        let is_over = |late: &Late| !is_current || asked & LEAVE != 0 || late.is_abandoned();
        let work = match () {
            _ if runner.is_stopped.load(SeqCst) || !python_is_running() => None,
            _ if session.late.as_ref().is_some_and(is_over) => Some(Work::Leave),
            _ if !is_current => None,
            _ if asked & RELEASE != 0 => Some(Work::Release),
            _ if is_overdue() => Some(Work::Pending),
            _ => {
                runner.helper_is_busy.store(false, SeqCst);
                continue;
            }
        };
        runner.queued_at.store(now(), Relaxed);
        runner.helper_is_busy.store(work.is_some(), SeqCst);
        return work;
    }
}

/// Does the pending tasks and these. The caller holds the GIL.
///
/// A release runs finalisers, which may end this thread or fork, so the call is outside `record`.
fn run(tasks: u32) {
    let Some(session) = session::current() else { return };
    if session.schedule.runner.is_running.swap(true, AcqRel) {
        return;
    }
    if let Some(Some((entry, tasks, live, began))) = session::record(|session| begin(session, tasks)) {
        let too_early = entry(tasks, live);
        session::record(|session| {
            if tasks & (RELEASE | OOM) == 0 {
                session.schedule.spent.fetch_add(thread_time().saturating_sub(began), Relaxed);
            }
            if too_early != 0 {
                // Whichever comes first retries: the next event, or the helper.
                session.schedule.defer(too_early);
                session.schedule.pending.fetch_or(too_early, AcqRel);
            }
        });
    }
    // Not in `record`, which does nothing once the agent is off. A backward pass may be waiting for this.
    session.passes.resume();
    session.schedule.runner.is_running.store(false, Release);
}

fn begin(session: &'static Session, extra: u32) -> Option<(CensusEntry, u32, u64, u64)> {
    let (pending, runner) = (&session.schedule.pending, &session.schedule.runner);
    let mut tasks = match extra {
        RELEASE if session.contexts.is_capturing() => RELEASE | CAPTURING,
        RELEASE => RELEASE,
        _ => pending.swap(0, AcqRel) | extra,
    };
    let entry = census_entry(session).filter(|_| tasks != 0 && python_is_running())?;
    let began = now();
    let may_be_in_unseen_pass = session.late.as_ref().is_some_and(Late::may_be_in_unseen_pass);
    if tasks & CENSUS != 0 && session.passes.hold() && !may_be_in_unseen_pass {
        runner.waiting_since.store(0, Relaxed);
    } else if tasks & CENSUS != 0 {
        session.passes.resume();
        let since =
            runner.waiting_since.compare_exchange(0, began, Relaxed, Relaxed).map_or_else(|at| at, |_| began);
        if tasks & (OOM | EXIT) == 0 && began.saturating_sub(since) < LONGEST_WAIT {
            // Saying who it is reads no graph, and a worker may be gone before the wait is over.
            pending.fetch_or(tasks & !INTRODUCE, AcqRel);
            tasks = Some(tasks & INTRODUCE).filter(|&now| now != 0)?;
        } else {
            runner.waiting_since.store(0, Relaxed);
            tasks |= GRAPH_BUSY;
        }
    }
    tasks |= if session.late.is_some() { LATE } else { 0 };
    Some((entry, tasks, session.totals.live(), thread_time()))
}

/// It lies beside the agent, under the same name but for one word.
fn load_census() -> Option<usize> {
    let (agent, path) = symbols::agent()?;
    // The agent may have been preloaded through a link.
    let path = std::fs::canonicalize(OsStr::from_bytes(path.to_bytes())).ok()?;
    let path = path.with_file_name(path.file_name()?.to_str()?.replace("agent", "census"));
    let path = CString::new(path.into_os_string().into_vec()).ok()?;
    // SAFETY: the strings are terminated, the results are checked, and the census library defines both so.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        let find = |name: &CStr| {
            let address =
                (!library.is_null()).then(|| symbols::next_dlsym()(library, name.as_ptr()) as usize);
            address.filter(|&address| address != 0)
        };
        std::mem::transmute::<usize, extern "C" fn(*mut c_void)>(find(c"vramscope_meet_agent")?)(agent);
        find(c"vramscope_run_tasks")
    }
}

fn census_entry(session: &Session) -> Option<CensusEntry> {
    const MISSING: usize = 1;
    static ENTRY: AtomicUsize = AtomicUsize::new(0);
    if ENTRY.load(Relaxed) == 0 {
        let entry = load_census();
        if entry.is_none() {
            let notice = "holders are not seen: the census library did not load";
            session.ring.detail(&Detail::Notice(notice.into()));
        }
        ENTRY.store(entry.unwrap_or(MISSING), Relaxed);
    }
    let entry = Some(ENTRY.load(Relaxed)).filter(|&entry| entry != MISSING)?;
    // SAFETY: the census library of this version exports it with this signature.
    Some(unsafe { std::mem::transmute::<usize, CensusEntry>(entry) })
}

/// The census library calls this, with the GIL, from PyTorch's OOM observer and from Python's `atexit`.
#[unsafe(no_mangle)]
extern "C-unwind" fn vramscope_run_tasks_now(tasks: u32) {
    let worthwhile = session::current().is_some_and(|session| session.totals.live() >= WORTH_A_CENSUS);
    run(if worthwhile || tasks & OOM != 0 { tasks } else { tasks & INTRODUCE });
}

/// The census library calls this last in Python's `atexit`, without the GIL. Afterwards no other thread
/// touches the interpreter on the agent's behalf, and none of PyTorch's is still queued behind the census.
#[unsafe(no_mangle)]
extern "C" fn vramscope_python_exiting() {
    session::record(|session| {
        let runner = &session.schedule.runner;
        runner.is_stopped.store(true, SeqCst);
        session.ring.request(WAKE);
        let deadline = now() + 1000 * MILLISECOND;
        while (runner.helper_is_busy.load(SeqCst) || workers::are_busy()) && now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
        session.stacks.close_to_other_threads();
    });
}
