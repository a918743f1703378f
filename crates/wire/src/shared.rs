//! A memfd seen as atomic words. It outlives a killed process, and takes none of /dev/shm.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub(crate) struct Shared<const WORDS: usize>(NonNull<[AtomicU64; WORDS]>);

// SAFETY: the mapping is reached only as atomics, and belongs to no thread.
unsafe impl<const WORDS: usize> Send for Shared<WORDS> {}
// SAFETY: as above.
unsafe impl<const WORDS: usize> Sync for Shared<WORDS> {}

impl<const WORDS: usize> Shared<WORDS> {
    const BYTES: usize = WORDS * size_of::<u64>();

    pub fn create() -> io::Result<(Self, OwnedFd)> {
        // Growing a file past this limit raises SIGXFSZ, which would kill the job.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < Self::BYTES as u64) {
            return Err(rustix::io::Errno::FBIG.into());
        }
        let file = memfd_create("vramscope", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, Self::BYTES as u64)?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> io::Result<Self> {
        if fstat(&file)?.st_size as usize != Self::BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { mmap(std::ptr::null_mut(), Self::BYTES, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(start.cast()).map(Shared).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Lets go of the file. Private zeros take its place, so a thread that is still writing comes to no harm.
    pub fn discard(&self) {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: it replaces exactly this mapping, at once, and any bits are valid there.
        let _ = unsafe {
            mmap_anonymous(self.0.as_ptr().cast(), Self::BYTES, access, flags | MapFlags::NORESERVE)
        };
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping is this long, page-aligned, valid for any bits, and lasts until `drop`.
        unsafe { self.0.as_ref() }
    }

    /// Half of a word, since futexes have 32 bits. That word must not be used through `words`.
    pub fn futex(&self, word: usize) -> &AtomicU32 {
        // SAFETY: in bounds and aligned, and no access of another size touches this word.
        unsafe { AtomicU32::from_ptr(self.words()[word].as_ptr().cast()) }
    }
}

impl<const WORDS: usize> Drop for Shared<WORDS> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and every borrow of it has ended.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), Self::BYTES) };
    }
}

/// Starts to take a value's cache line from whichever core wrote it last.
#[inline]
pub fn prefetch<T>(value: &T) {
    // SAFETY: a prefetch changes nothing, and is ignored by processors that lack it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) &raw const *value, options(nostack, preserves_flags, readonly));
    }
}

/// The pid and user at a socket's other end. rustix cannot give the pid 0 of a process outside our namespace.
pub(crate) fn peer(socket: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (to, mut length) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `peer`.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut length) };
    if status == 0 { Ok((peer.pid as u32, peer.uid)) } else { Err(io::Error::last_os_error()) }
}
