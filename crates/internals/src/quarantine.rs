//! Puts off every C++ `delete` in the process for a while, so that PyTorch's objects can be read while other
//! threads drop them. Destructors still run, and no thread waits: only the memory goes back later.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::imports::{self, Slot};
use crate::symbol;

type Release = unsafe extern "C" fn(usize);

struct Deferred {
    block: usize,
    next: *mut Deferred,
}

/// In place of a list of deferred blocks, when nothing is being deferred.
const OFF: *mut Deferred = std::ptr::dangling_mut();
/// It takes no lock, which a fork could leave held.
static DEFERRED: AtomicPtr<Deferred> = AtomicPtr::new(OFF);
/// The function that the slots lead to.
static RELEASE: AtomicUsize = AtomicUsize::new(0);

/// While it exists, no object that PyTorch made with `new` is freed.
pub struct Quarantine {
    /// Each redirected slot, with what it held.
    redirected: Vec<(Slot, usize)>,
}

impl Quarantine {
    /// `None` if the calls cannot be redirected.
    ///
    /// # Safety
    /// No other thread changes a slot, and no other quarantine begins, while it exists. The GIL ensures both.
    pub unsafe fn begin() -> Option<Quarantine> {
        static SLOTS: OnceLock<Vec<Slot>> = OnceLock::new();
        let slots = SLOTS.get_or_init(|| find_slots().unwrap_or_default());
        DEFERRED.store(std::ptr::null_mut(), SeqCst);
        // SAFETY: the caller's promise. `defer` takes a block, and this library is never unloaded.
        let redirect = |&slot: &Slot| Some((slot, unsafe { slot.replace(defer as *const () as usize) }?));
        let quarantine = Quarantine { redirected: slots.iter().filter_map(redirect).collect() };
        (!slots.is_empty() && quarantine.redirected.len() == slots.len()).then_some(quarantine)
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        // SAFETY: each slot gets back what it held. Each node came from a `Box`, and its block was to be released.
        unsafe {
            self.redirected.iter().for_each(|&(slot, function)| _ = slot.replace(function));
            let mut next = DEFERRED.swap(OFF, SeqCst);
            while !next.is_null() {
                let deferred = Box::from_raw(next);
                release(deferred.block);
                next = deferred.next;
            }
        }
    }
}

/// libstdc++'s `delete` calls `free`, so one slot covers every library. An allocator such as jemalloc replaces
/// `delete` itself, and PyTorch's calls of that are then redirected.
fn find_slots() -> Option<Vec<Slot>> {
    let (delete, sized_delete) = (c"_ZdlPv", c"_ZdlPvm");
    // SAFETY: only addresses are taken.
    let find = |library| unsafe { symbol::<usize>(library, delete) };
    let standard = find(Some(c"libstdc++.so.6"))?;
    let (release, slots) = match find(None).filter(|&global| global != standard) {
        Some(replacement) => (replacement, imports::slots(&[delete, sized_delete])),
        None => (libc::free as *const () as usize, imports::slots_in(&["libstdc++"], &[c"free"])),
    };
    RELEASE.store(release, SeqCst);
    Some(slots)
}

/// # Safety
/// `block` was given to a redirected function.
unsafe fn release(block: usize) {
    // SAFETY: the caller's promise. `find_slots` stored that function before any slot was redirected.
    unsafe { std::mem::transmute::<usize, Release>(RELEASE.load(SeqCst))(block) }
}

unsafe extern "C" fn defer(block: usize) {
    let deferred = Box::into_raw(Box::new(Deferred { block, next: OFF }));
    // SAFETY: until it is in the list, the node is this thread's alone.
    unsafe {
        let push = |next| {
            (*deferred).next = next;
            (next != OFF).then_some(deferred)
        };
        if DEFERRED.fetch_update(SeqCst, SeqCst, push).is_err() {
            release(Box::from_raw(deferred).block);
        }
    }
}
