//! What differs when `vramscope attach` loads the agent into a process that is already running.
//!
//! The loader has long since bound PyTorch's calls, so they are redirected, and put back afterwards. The CUDA
//! runtime keeps the driver's functions to itself, so calls of the driver are not seen.

use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustc_hash::FxHashSet;
use vramscope_internals::imports::{self, Slot};
use vramscope_wire::allocator::Totals;
use vramscope_wire::handshake::{self, Call};
use vramscope_wire::{Detail, now};

use crate::session::{self, Session};
use crate::{driver, errands, stacks, symbols, torch};

/// A backward pass that began before the agent came is taken to be over once no node has begun for this long.
const PASS_IS_OVER: u64 = 250_000_000;

/// The process that `attach` was given, under whose number it listens. Forked children inherit it.
static TARGET: AtomicU32 = AtomicU32::new(0);
/// Each redirected slot, with what it held. It is locked only with the GIL, so never at a fork.
static REDIRECTED: Mutex<Vec<(Slot, usize)>> = Mutex::new(Vec::new());

/// A late session's own state.
pub struct Late {
    supervisor: u32,
    /// The live GPU blocks that this session has seen made.
    blocks: Mutex<FxHashSet<u64>>,
    /// A bit set of the GPUs whose totals have been sent.
    counted: AtomicU64,
    /// When a pass whose start was not seen may last have been at work.
    unseen_pass_at: AtomicU64,
}

impl Late {
    pub fn new(supervisor: u32) -> Late {
        Late { supervisor, blocks: Mutex::default(), counted: 0.into(), unseen_pass_at: now().into() }
    }

    pub fn is_abandoned(&self) -> bool {
        // SAFETY: signal 0 is never delivered.
        let is_refused = unsafe { libc::kill(self.supervisor as libc::pid_t, 0) } != 0;
        is_refused && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
    }

    /// The supervisor cannot know the size of a block from before, so it gets the total whenever one is freed.
    #[cold]
    pub fn count(&self, session: &'static Session, address: u64, is_new: bool, totals: Totals) {
        let Ok(mut blocks) = self.blocks.lock() else { return };
        let is_known = if is_new { blocks.insert(address) } else { blocks.remove(&address) };
        let bit = 1 << (totals.device % 64);
        if self.counted.fetch_or(bit, Relaxed) & bit == 0 || !is_known {
            session.ring.detail(&Detail::Totals(totals));
        }
    }

    pub fn note_unseen_pass(&self) {
        self.unseen_pass_at.store(now(), Relaxed);
    }

    pub fn may_be_in_unseen_pass(&self) -> bool {
        now().saturating_sub(self.unseen_pass_at.load(Relaxed)) < PASS_IS_OVER
    }
}

/// The `attach` that a forked child should join, if its parent was being watched.
pub fn inherited_run() -> Option<String> {
    Some(TARGET.load(Relaxed)).filter(|&target| target != 0).map(handshake::attach_run)
}

/// Every way of attaching ends by calling this, on any thread. If no `attach` is waiting, it changes nothing.
#[unsafe(no_mangle)]
extern "C-unwind" fn vramscope_attach() {
    errands::with_gil(|| _ = std::panic::catch_unwind(join));
}

fn join() -> Option<()> {
    let lineage = std::iter::successors(Some(std::process::id()), |&pid| parent_of(pid));
    let (target, call) =
        lineage.take(64).find_map(|pid| Some((pid, Call::to(&handshake::attach_run(pid)).ok()?)))?;
    let watching = session::current().and_then(|session| session.late.as_ref());
    if watching.is_some_and(|late| late.supervisor == call.supervisor) {
        return None;
    }
    TARGET.store(target, Relaxed);
    let session = session::replace(call)?;
    // The helper thread is the one to leave, and an unknown Python gets none.
    if stacks::python().is_none() {
        leave(session);
        return None;
    }
    let mut redirected = REDIRECTED.lock().ok()?;
    if redirected.is_empty() {
        let names: Vec<&CStr> = torch::wrapped().collect();
        // SAFETY: the agent exports a wrapper under each of these names, and is never unloaded. The GIL is held.
        let redirect = |slot: Slot| Some((slot, unsafe { slot.replace(symbols::own(names[slot.name])?) }?));
        redirected.extend(imports::slots(&names).into_iter().filter_map(redirect));
    }
    Some(())
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // It begins "pid (name) state parent", and the name can be anything.
    let parent = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
    (parent != 0).then_some(parent)
}

/// Ends a late session, and puts PyTorch's calls back unless another has begun. The caller holds the GIL.
pub fn leave(session: &'static Session) {
    if session::end(session)
        && let Ok(mut redirected) = REDIRECTED.lock()
    {
        // SAFETY: each gets back the function that it held. The GIL is held.
        redirected.drain(..).for_each(|(slot, function)| _ = unsafe { slot.replace(function) });
    }
    // A thread may still be inside a wrapper, so the session is emptied and never freed.
    session.ring.exit();
    session.ring.discard();
    session.stacks.clear();
    session.operations.clear();
    if let Some(Ok(mut blocks)) = session.late.as_ref().map(|late| late.blocks.lock()) {
        *blocks = FxHashSet::default();
    }
}

/// The census library calls this once it knows that asking the driver is safe: PyTorch has started CUDA here.
#[unsafe(no_mangle)]
extern "C" fn vramscope_find_contexts() {
    session::record(driver::find_contexts);
}
