//! Native stacks, and the libraries that their addresses lie in.
//!
//! `dladdr` is avoided: it takes the loader's lock, which a thread inside `dlopen` may hold while it
//! waits for the CUDA runtime's lock, which our caller holds.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;

use vramscope_wire::driver::{NativeFrame, Owner};

use crate::symbols;

pub struct Library {
    pub path: CString,
    pub base: usize,
    pub span: Range<usize>,
}

impl Library {
    pub fn name(&self) -> String {
        match self.path.to_string_lossy().rsplit('/').next() {
            Some("") | None => "the executable".into(),
            Some(name) => name.into(),
        }
    }
}

pub fn loaded() -> Vec<Library> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `all` is the vector below.
        let (info, headers, path, all) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (&*info, headers, CStr::from_ptr((*info).dlpi_name), &mut *all.cast::<Vec<Library>>())
        };
        let base = info.dlpi_addr as usize;
        all.push(Library { path: path.into(), base, span: span(base, headers) });
        0
    }
    let mut all = Vec::new();
    // SAFETY: the callback matches, and the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

pub fn is_agent(address: usize) -> bool {
    unsafe extern "C" {
        /// The linker gives each library its own.
        static __ehdr_start: libc::Elf64_Ehdr;
    }
    // SAFETY: the ELF header and the program headers that it points to are mapped with the library.
    let (base, headers) = unsafe {
        let base = &raw const __ehdr_start as usize;
        (
            base,
            std::slice::from_raw_parts(
                (base + __ehdr_start.e_phoff as usize) as *const _,
                __ehdr_start.e_phnum.into(),
            ),
        )
    };
    span(base, headers).contains(&address)
}

fn span(base: usize, headers: &[libc::Elf64_Phdr]) -> Range<usize> {
    let segments = || headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
    let start = segments().map(|segment| segment.p_vaddr).min().unwrap_or(0) as usize;
    let end = segments().map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0) as usize;
    base.wrapping_add(start)..base.wrapping_add(end)
}

/// Return addresses outside the agent, innermost first.
pub fn return_addresses(limit: usize) -> Vec<usize> {
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            data: *mut c_void,
        ) -> c_int;
        fn _Unwind_GetIP(context: *mut c_void) -> usize;
    }
    unsafe extern "C" fn step(context: *mut c_void, found: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes its own context, and `found` is the vector below.
        let (address, found) = unsafe { (_Unwind_GetIP(context), &mut *found.cast::<Vec<usize>>()) };
        if !is_agent(address) {
            found.push(address);
        }
        c_int::from(found.len() == found.capacity())
    }
    let mut found = Vec::with_capacity(limit);
    // SAFETY: the callback matches, and the vector outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut found).cast()) };
    found
}

fn callers(libraries: &[Library], limit: usize) -> impl Iterator<Item = (&Library, usize)> {
    return_addresses(limit).into_iter().filter_map(|address| {
        Some((libraries.iter().find(|library| library.span.contains(&address))?, address))
    })
}

pub fn native_stack() -> Vec<NativeFrame> {
    let frame = |(library, address): (&Library, usize)| NativeFrame {
        library: library.path.to_string_lossy().into(),
        offset: (address - library.base) as u64,
        symbol: None,
    };
    callers(&loaded(), 32).map(frame).collect()
}

/// The library on whose behalf the driver is being called. A CUDA runtime stands for its caller.
pub fn owner_of_call() -> Owner {
    let libraries = loaded();
    let callers: Vec<&Library> = callers(&libraries, 16).map(|(library, _)| library).collect();
    // Pluggable allocators put their own library between PyTorch's allocator and the driver.
    if callers.iter().any(|library| library.name().starts_with("libc10_cuda")) {
        return Owner::Allocator;
    }
    let is_runtime = |library: &Library| {
        library.name().starts_with("libcudart")
            || preloaded_runtime().is_some_and(|at| library.span.contains(&at))
    };
    let owner = callers.iter().find(|library| !is_runtime(library)).or(callers.first());
    Owner::Library(owner.map_or("an unknown library".into(), |library| library.name()))
}

/// An address in whatever library stands in for the CUDA runtime under another name.
pub fn preloaded_runtime() -> Option<usize> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static ADDRESS: AtomicUsize = AtomicUsize::new(usize::MAX);
    if ADDRESS.load(Relaxed) == usize::MAX {
        ADDRESS.store(symbols::global(c"cudaMalloc").unwrap_or(0), Relaxed);
    }
    Some(ADDRESS.load(Relaxed)).filter(|&address| address != 0)
}
