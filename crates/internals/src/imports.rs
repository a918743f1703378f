//! Redirects PyTorch's calls in a process that is already running, by changing its libraries' global offset tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;

use crate::field;

// From elf.h.
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_JMPREL: u64 = 23;
const DT_PLTRELSZ: u64 = 2;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;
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
    is_relro: bool,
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
            let allow = |access| !self.is_relro || libc::mprotect(page, PAGE, access) == 0;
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
    relro: Range<usize>,
}

/// The slots for these functions in PyTorch's own libraries.
pub fn slots(names: &[&CStr]) -> Vec<Slot> {
    slots_in(&["libtorch", "libc10"], names)
}

/// The same in the libraries whose file names start with one of `prefixes`. They must never be unloaded.
pub fn slots_in(prefixes: &[&str], names: &[&CStr]) -> Vec<Slot> {
    type Search<'a> = (&'a [&'a str], Vec<Library>);
    unsafe extern "C" fn add(library: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `search` is the pair below.
        unsafe {
            let (prefixes, found) = &mut *search.cast::<Search>();
            found.extend(Library::if_named(&*library, prefixes));
        }
        0
    }
    let mut search: Search = (prefixes, Vec::new());
    // SAFETY: the callback matches, and the pair outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut search).cast()) };
    // The search comes afterwards, since the callback runs under the loader's lock.
    search.1.iter().filter_map(|library| library.slots(names)).flatten().collect()
}

impl Library {
    /// # Safety
    /// The loader has made `library`.
    unsafe fn if_named(library: &libc::dl_phdr_info, prefixes: &[&str]) -> Option<Library> {
        // SAFETY: the caller's promise.
        let (path, segments) = unsafe {
            let segments = std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
            (CStr::from_ptr(library.dlpi_name), segments)
        };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
        prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes())).then_some(())?;
        let base = library.dlpi_addr as usize;
        let segment = |kind| segments.iter().find(|segment| segment.p_type == kind);
        // Only the whole pages of this segment are made read-only.
        let relro = segment(libc::PT_GNU_RELRO).map_or(0..0, |relro| {
            let start = base + relro.p_vaddr as usize;
            start..(start + relro.p_memsz as usize) / PAGE * PAGE
        });
        Some(Library { base, dynamic: base + segment(libc::PT_DYNAMIC)?.p_vaddr as usize, relro })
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
            let (symbols, strings) = (table(DT_SYMTAB)?, table(DT_STRTAB)?);
            let relocations = |tag, size| Some(table(tag)?..table(tag)? + value(size)?);
            let calls = relocations(DT_JMPREL, DT_PLTRELSZ).unwrap_or_default().step_by(RELOCATION_SIZE);
            // A library that is built with -fno-plt has its slots here, after those that name no symbol.
            let data = relocations(DT_RELA, DT_RELASZ).unwrap_or_default().step_by(RELOCATION_SIZE);
            let slot = |relocation: usize| {
                matches!(field(relocation, 8), R_X86_64_JUMP_SLOT | R_X86_64_GLOB_DAT).then_some(())?;
                let symbol = symbols + SYMBOL_SIZE * field::<u32>(relocation, 12) as usize;
                let own = CStr::from_ptr((strings + field::<u32>(symbol, 0) as usize) as *const c_char);
                let name = names.iter().position(|&name| name == own)?;
                let address = self.base + field::<usize>(relocation, 0);
                Some(Slot { name, address, is_relro: self.relro.contains(&address) })
            };
            Some(calls.chain(data.skip(value(DT_RELACOUNT).unwrap_or(0))).filter_map(slot).collect())
        }
    }
}
