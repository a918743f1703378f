//! Reads memory that may not be there, so that a wrong guess at a layout is an answer and not a crash.

use std::ffi::{CStr, c_void};

use crate::field;

const PAGE: usize = 4096;

/// Whether the aligned word at `address` can be read. It costs a system call.
pub fn is_readable(address: usize) -> bool {
    if address < PAGE || !address.is_multiple_of(8) {
        return false;
    }
    // The kernel copies the new signal mask in before it refuses the invalid `how`, and changes nothing.
    // SAFETY: only the kernel reads the address, and `errno` is this thread's own.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        libc::syscall(libc::SYS_rt_sigprocmask, -1, address, 0usize, 8usize);
        std::mem::replace(&mut *errno, before) == libc::EINVAL
    }
}

/// Whether `length` bytes, a page at most, can be read from `address`.
pub fn covers(address: usize, length: usize) -> bool {
    is_readable(address) && is_readable((address + length - 1) & !7)
}

pub fn word(base: usize, offset: usize) -> Option<usize> {
    let address = base.wrapping_add(offset);
    // SAFETY: the kernel has just read it.
    is_readable(address).then(|| unsafe { field(address, 0) })
}

/// The start of a terminated string.
pub fn text(address: usize) -> Option<String> {
    const LONGEST: usize = 256;
    let mut bytes = Vec::new();
    for at in (address & !7..).step_by(8).take(LONGEST / 8) {
        bytes.extend(&word(at, 0)?.to_le_bytes()[address.saturating_sub(at)..]);
        if let Ok(text) = CStr::from_bytes_until_nul(&bytes) {
            return Some(text.to_string_lossy().into());
        }
    }
    Some(String::from_utf8_lossy(&bytes).into())
}

/// A symbol of a library that is already loaded, or with no library, of the program.
///
/// # Safety
/// `T` is a function pointer that can call the symbol, or `usize`.
pub unsafe fn symbol<T>(library: Option<&CStr>, name: &CStr) -> Option<T> {
    // SAFETY: the caller's promise, and the name is terminated. The handle is kept, so the address stays valid.
    unsafe {
        let handle = match library {
            Some(library) => succeeded(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?,
            None => libc::RTLD_DEFAULT,
        };
        symbol_in(handle, name)
    }
}

/// # Safety
/// As for [`symbol`], with a handle that `dlsym` takes.
pub unsafe fn symbol_in<T>(handle: *mut c_void, name: &CStr) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { succeeded(libc::dlsym(handle, name.as_ptr())).map(|address| std::mem::transmute_copy(&address)) }
}

fn succeeded(result: *mut c_void) -> Option<*mut c_void> {
    if result.is_null() {
        // SAFETY: no preconditions. The job would take this error for its own.
        unsafe { libc::dlerror() };
    }
    (!result.is_null()).then_some(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_read_is_refused() {
        let known = [7usize, u64::from_le_bytes(*b"a name i") as usize, u64::from(b's') as usize];
        let at = known.as_ptr().expose_provenance();
        assert_eq!((word(at, 0), text(at + 10).as_deref()), (Some(7), Some("name is")));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: it makes a new mapping, which nothing else uses.
        let closed = unsafe { libc::mmap(std::ptr::null_mut(), PAGE, libc::PROT_NONE, flags, -1, 0) };
        for address in [0, 8, at + 1, closed as usize, usize::MAX & !7] {
            assert_eq!(word(address, 0), None, "{address:x}");
        }
    }
}
