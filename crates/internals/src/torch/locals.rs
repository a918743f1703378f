//! Where one thread keeps its grad mode and its count of autograd nodes.
//!
//! PyTorch's getters for these each call into the loader, which is too slow for every allocation. So each variable
//! is found once, by having PyTorch change it and seeing which byte of the library's thread-locals moves. The change
//! is undone at once, and no other thread can see it.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

use crate::probe::symbol;

/// Only the thread that found these may use them, so the type is not `Send`.
#[derive(Clone, Copy)]
pub struct ThreadLocals {
    node_count: NonNull<u64>,
    modes: NonNull<u8>,
    grad_bit: u8,
}

impl ThreadLocals {
    /// Those of the calling thread.
    pub fn find() -> Option<ThreadLocals> {
        let (modes, grad_bit) = find_grad_mode()?;
        Some(ThreadLocals { node_count: find_node_count()?, modes, grad_bit })
    }

    /// What `c10::GradMode::is_enabled` would give.
    #[inline(always)]
    pub fn is_grad_enabled(&self) -> bool {
        // SAFETY: the variable lasts as long as this thread, which alone writes it.
        unsafe { self.modes.read() & self.grad_bit != 0 }
    }

    /// What `at::sequence_number::peek` would give.
    #[inline(always)]
    pub fn node_count(&self) -> u64 {
        // SAFETY: as above.
        unsafe { self.node_count.read() }
    }
}

fn find_grad_mode() -> Option<(NonNull<u8>, u8)> {
    const LIBRARY: Option<&CStr> = Some(c"libc10.so");
    // SAFETY: the signatures are those of c10/core/GradMode.h.
    let (get, set): (extern "C" fn() -> bool, extern "C" fn(bool)) = unsafe {
        (
            symbol(LIBRARY, c"_ZN3c108GradMode10is_enabledEv")?,
            symbol(LIBRARY, c"_ZN3c108GradMode11set_enabledEb")?,
        )
    };
    let was_enabled = get();
    let block = Block::of_library_with(get as usize)?;
    let changed = block.first_change(|| set(!was_enabled));
    set(was_enabled);
    // SAFETY: the byte lies in this thread's block.
    changed
        .filter(|&(byte, bits)| bits.is_power_of_two() && (unsafe { byte.read() } & bits != 0) == was_enabled)
}

fn find_node_count() -> Option<NonNull<u64>> {
    const LIBRARY: Option<&CStr> = Some(c"libtorch_cpu.so");
    // SAFETY: the signatures are those of ATen/SequenceNumber.h.
    let (peek, increment): (extern "C" fn() -> u64, extern "C" fn() -> u64) = unsafe {
        (
            symbol(LIBRARY, c"_ZN2at15sequence_number4peekEv")?,
            symbol(LIBRARY, c"_ZN2at15sequence_number17get_and_incrementEv")?,
        )
    };
    let count = peek();
    // Adding one always changes the lowest byte, which comes first.
    let variable = Block::of_library_with(peek as usize)?.first_change(|| _ = increment())?.0.cast::<u64>();
    // SAFETY: an aligned word that starts in this thread's block lies within it.
    unsafe {
        (variable.is_aligned() && variable.read() == count + 1).then(|| variable.write(count))?;
    }
    (peek() == count).then_some(variable)
}

/// The calling thread's copy of one library's thread-locals.
struct Block(NonNull<[u8]>);

impl Block {
    /// The loader makes the block when the thread first uses it, so call `function` beforehand.
    fn of_library_with(function: usize) -> Option<Block> {
        type Search = (usize, Option<Block>);
        unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid description, and `search` is the pair below.
            let (library, segments, (function, found)) = unsafe {
                let segments = std::slice::from_raw_parts((*library).dlpi_phdr, (*library).dlpi_phnum.into());
                (&*library, segments, &mut *search.cast::<Search>())
            };
            let of_type = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
            let offset = (*function as u64).wrapping_sub(library.dlpi_addr);
            let is_it = of_type(libc::PT_LOAD).any(|load| offset.wrapping_sub(load.p_vaddr) < load.p_memsz);
            if is_it {
                let parts = NonNull::new(library.dlpi_tls_data.cast()).zip(of_type(libc::PT_TLS).next());
                *found =
                    parts.map(|(at, tls)| Block(NonNull::slice_from_raw_parts(at, tls.p_memsz as usize)));
            }
            is_it.into()
        }
        let mut search: Search = (function, None);
        // SAFETY: the callback matches, and the pair outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    /// The first byte that `change` changes, and which of its bits.
    fn first_change(&self, change: impl FnOnce()) -> Option<(NonNull<u8>, u8)> {
        // SAFETY: the loader has initialised the whole block, and no reference to it lasts past this line.
        let copy = || unsafe { self.0.as_ref() }.to_vec();
        let before = copy();
        change();
        let changes = before.into_iter().zip(copy()).map(|(before, after)| before ^ after);
        let (index, bits) = changes.enumerate().find(|&(_, bits)| bits != 0)?;
        // SAFETY: the index is within the block.
        Some((unsafe { self.0.cast::<u8>().add(index) }, bits))
    }
}
