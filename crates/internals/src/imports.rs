//! Redirects a function in a process that is already running, by changing each library's table of imports.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use crate::field;

// From elf.h.
const STRINGS: u64 = 5;
const SYMBOLS: u64 = 6;
const CALLS: u64 = 23;
const CALLS_SIZE: u64 = 2;
const RELOCATION_SIZE: usize = 24;
const SYMBOL_SIZE: usize = 24;
const PAGE: usize = 4096;

/// Sends the calls of `name` that go through a loaded library's PLT to `replacement`.
///
/// # Safety
/// `replacement` is a function of the same signature, which lasts as long as the process.
pub unsafe fn redirect(name: &CStr, replacement: usize) {
    unsafe extern "C" fn in_library(
        library: *mut libc::dl_phdr_info,
        _: usize,
        wanted: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader keeps the library while this runs, and `wanted` is the pair below.
        unsafe {
            let (name, replacement) = *wanted.cast::<(&CStr, usize)>();
            _ = redirect_in(&*library, name, replacement);
        }
        0
    }
    let mut wanted = (name, replacement);
    // SAFETY: the pair outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(in_library), (&raw mut wanted).cast()) };
}

/// # Safety
/// As for [`redirect`], with `library` loaded.
unsafe fn redirect_in(library: &libc::dl_phdr_info, name: &CStr, replacement: usize) -> Option<()> {
    let base = library.dlpi_addr as usize;
    // SAFETY: all of these tables are mapped while the library is loaded. glibc has made the addresses in its
    // dynamic section absolute. The slot is an aligned word that other threads only read.
    unsafe {
        let segments = std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
        let segment = |kind| segments.iter().find(|segment| segment.p_type == kind);
        let dynamic = base + segment(libc::PT_DYNAMIC)?.p_vaddr as usize;
        let entries =
            || (0..).map(|index| field::<[u64; 2]>(dynamic, 16 * index)).take_while(|[tag, _]| *tag != 0);
        let value = |wanted| entries().find(|[tag, _]| *tag == wanted).map(|[_, value]| value as usize);
        let [calls, symbols, strings] = [value(CALLS)?, value(SYMBOLS)?, value(STRINGS)?]
            .map(|at| if at < base { base + at } else { at });
        let is_wanted = |&relocation: &usize| {
            let symbol = symbols + SYMBOL_SIZE * field::<u32>(relocation, 12) as usize;
            CStr::from_ptr((strings + field::<u32>(symbol, 0) as usize) as *const c_char) == name
        };
        let slot = base
            + field::<usize>(
                (calls..calls + value(CALLS_SIZE)?).step_by(RELOCATION_SIZE).find(is_wanted)?,
                0,
            );
        // The loader has made the whole pages of this segment read-only.
        let is_sealed = segment(libc::PT_GNU_RELRO).is_some_and(|sealed| {
            let start = base + sealed.p_vaddr as usize;
            (start..(start + sealed.p_memsz as usize) / PAGE * PAGE).contains(&slot)
        });
        let allow =
            |access| !is_sealed || libc::mprotect((slot / PAGE * PAGE) as *mut c_void, PAGE, access) == 0;
        allow(libc::PROT_READ | libc::PROT_WRITE)
            .then(|| AtomicUsize::from_ptr(slot as *mut usize).store(replacement, Release))?;
        allow(libc::PROT_READ).then_some(())
    }
}
