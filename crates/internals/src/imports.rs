//! Redirects PyTorch's calls in a process that is already running, by changing its libraries' tables of imports.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;

use crate::field;

// From elf.h.
const STRINGS: u64 = 5;
const SYMBOLS: u64 = 6;
const CALLS: u64 = 23;
const CALLS_SIZE: u64 = 2;
const DATA: u64 = 7;
const DATA_SIZE: u64 = 8;
const RELATIVE_COUNT: u64 = 0x6fff_fff9;
const GLOBAL_SLOT: u32 = 6;
const JUMP_SLOT: u32 = 7;
const RELOCATION_SIZE: usize = 24;
const SYMBOL_SIZE: usize = 24;
const PAGE: usize = 4096;

/// Where one library keeps the address of a function that it calls.
#[derive(Clone, Copy)]
pub struct Slot {
    /// Its index among the names that were asked for.
    pub name: usize,
    address: usize,
    /// The loader has made its page read-only.
    is_sealed: bool,
}

impl Slot {
    /// Returns the function that it held.
    ///
    /// # Safety
    /// `function` has the signature of the slot's name, and lasts as long as the process. No other thread is
    /// changing a slot.
    pub unsafe fn replace(self, function: usize) -> Option<usize> {
        let page = (self.address / PAGE * PAGE) as *mut c_void;
        // SAFETY: the slot is an aligned word that other threads only read, and its page stays readable.
        unsafe {
            let allow = |access| !self.is_sealed || libc::mprotect(page, PAGE, access) == 0;
            let before = allow(libc::PROT_READ | libc::PROT_WRITE)
                .then(|| AtomicUsize::from_ptr(self.address as *mut usize).swap(function, AcqRel));
            allow(libc::PROT_READ);
            before
        }
    }
}

struct Library {
    base: usize,
    dynamic: usize,
    sealed: Range<usize>,
}

/// The slots for these functions in PyTorch's own libraries, which are never unloaded.
pub fn slots(names: &[&CStr]) -> Vec<Slot> {
    unsafe extern "C" fn add(library: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `all` is the vector below.
        unsafe { (*all.cast::<Vec<Library>>()).extend(Library::if_pytorchs(&*library)) };
        0
    }
    let mut libraries = Vec::<Library>::new();
    // SAFETY: the callback matches, and the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut libraries).cast()) };
    // The search comes afterwards, since the callback runs under the loader's lock.
    libraries.iter().filter_map(|library| library.slots(names)).flatten().collect()
}

impl Library {
    /// # Safety
    /// The loader has made `library`.
    unsafe fn if_pytorchs(library: &libc::dl_phdr_info) -> Option<Library> {
        // SAFETY: the caller's promise.
        let (path, segments) = unsafe {
            let segments = std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
            (CStr::from_ptr(library.dlpi_name), segments)
        };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
        (name.starts_with(b"libtorch") || name.starts_with(b"libc10")).then_some(())?;
        let base = library.dlpi_addr as usize;
        let segment = |kind| segments.iter().find(|segment| segment.p_type == kind);
        // Only the whole pages of this segment are sealed.
        let sealed = segment(libc::PT_GNU_RELRO).map_or(0..0, |sealed| {
            let start = base + sealed.p_vaddr as usize;
            start..(start + sealed.p_memsz as usize) / PAGE * PAGE
        });
        Some(Library { base, dynamic: base + segment(libc::PT_DYNAMIC)?.p_vaddr as usize, sealed })
    }

    fn slots(&self, names: &[&CStr]) -> Option<Vec<Slot>> {
        // SAFETY: all of these tables are mapped while the library is loaded.
        unsafe {
            let entries = || {
                (0..)
                    .map(|index| field::<[u64; 2]>(self.dynamic, 16 * index))
                    .take_while(|[tag, _]| *tag != 0)
            };
            let value = |wanted| entries().find(|[tag, _]| *tag == wanted).map(|[_, value]| value as usize);
            // glibc makes the addresses in a writable dynamic section absolute.
            let table = |tag| value(tag).map(|at| if at < self.base { self.base + at } else { at });
            let (symbols, strings) = (table(SYMBOLS)?, table(STRINGS)?);
            let relocations = |tag, size| Some(table(tag)?..table(tag)? + value(size)?);
            let calls = relocations(CALLS, CALLS_SIZE).unwrap_or_default().step_by(RELOCATION_SIZE);
            // A library that is built with -fno-plt has its slots here, after those that name no symbol.
            let data = relocations(DATA, DATA_SIZE).unwrap_or_default().step_by(RELOCATION_SIZE);
            let slot = |relocation: usize| {
                matches!(field(relocation, 8), JUMP_SLOT | GLOBAL_SLOT).then_some(())?;
                let symbol = symbols + SYMBOL_SIZE * field::<u32>(relocation, 12) as usize;
                let own = CStr::from_ptr((strings + field::<u32>(symbol, 0) as usize) as *const c_char);
                let name = names.iter().position(|&name| name == own)?;
                let address = self.base + field::<usize>(relocation, 0);
                Some(Slot { name, address, is_sealed: self.sealed.contains(&address) })
            };
            Some(calls.chain(data.skip(value(RELATIVE_COUNT).unwrap_or(0))).filter_map(slot).collect())
        }
    }
}
