//! A traced thread, and the system call at which it has stopped.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, mem, ptr};

use libc::{c_int, c_long, c_uint, c_void, iovec, pid_t, user_regs_struct};
use rustix::io::Errno;

const PAGE: u64 = 4096;
/// Each thread has a buffer of this size for the arguments that the tracer writes. Few of its pages are touched.
pub const BUFFER_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pub pid_t);

impl Tracee {
    /// Traces this child and all its descendants, which are killed if this process ends.
    pub fn seize(self) -> io::Result<()> {
        let options = libc::PTRACE_O_EXITKILL
            | libc::PTRACE_O_TRACESECCOMP
            | libc::PTRACE_O_TRACESYSGOOD
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK;
        // SAFETY: this request takes a number.
        unsafe { self.request(libc::PTRACE_SEIZE, options as usize as *mut c_void) }?;
        // A container may allow tracing, and not this. The child is a fork, so it has the constant too.
        self.read(ptr::from_ref(&PAGE) as u64, 1).map(drop)
    }

    /// The next thread that stops or ends, and its status. `None` once there is no thread left.
    pub fn wait() -> Option<(Tracee, c_int)> {
        let mut status = 0;
        // SAFETY: the status is writable.
        let thread =
            rustix::io::retry_on_intr(|| match unsafe { libc::waitpid(-1, &mut status, libc::__WALL) } {
                ..0 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::CHILD)),
                thread => Ok(thread),
            });
        Some((Tracee(thread.ok()?), status))
    }

    /// Lets the thread run, with `signal` delivered unless that is 0.
    pub fn resume(self, signal: c_int) -> io::Result<()> {
        // SAFETY: this request takes a number.
        unsafe { self.request(libc::PTRACE_CONT, signal as usize as *mut c_void) }
    }

    pub fn run_until_call_returns(self) -> io::Result<()> {
        // SAFETY: this request takes a number.
        unsafe { self.request(libc::PTRACE_SYSCALL, ptr::null_mut()) }
    }

    /// Leaves the thread stopped by job control, until SIGCONT.
    pub fn stay_stopped(self) -> io::Result<()> {
        // SAFETY: this request takes nothing.
        unsafe { self.request(libc::PTRACE_LISTEN, ptr::null_mut()) }
    }

    /// After `execve`, the ID that the thread had before.
    pub fn former_self(self) -> io::Result<Tracee> {
        let mut id: libc::c_ulong = 0;
        // SAFETY: the kernel writes one `unsigned long`.
        unsafe { self.request(libc::PTRACE_GETEVENTMSG, (&raw mut id).cast()) }?;
        Ok(Tracee(id as pid_t))
    }

    pub fn registers(self) -> io::Result<user_regs_struct> {
        // SAFETY: the structure is plain numbers, and is what the kernel writes.
        unsafe {
            let mut registers: user_regs_struct = mem::zeroed();
            self.request(libc::PTRACE_GETREGS, (&raw mut registers).cast())?;
            Ok(registers)
        }
    }

    pub fn set_registers(self, mut registers: user_regs_struct) -> io::Result<()> {
        // SAFETY: the structure is what the kernel reads.
        unsafe { self.request(libc::PTRACE_SETREGS, (&raw mut registers).cast()) }
    }

    /// `data` must be what `request` expects.
    unsafe fn request(self, request: c_uint, data: *mut c_void) -> io::Result<()> {
        // SAFETY: the caller vouches for `data`.
        let status = unsafe { libc::ptrace(request, self.0, ptr::null_mut::<c_void>(), data) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    pub fn read(self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let local = iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
        let remote = iovec { iov_base: address as *mut c_void, iov_len: length };
        // SAFETY: `local` describes `bytes`.
        whole(unsafe { libc::process_vm_readv(self.0, &local, 1, &remote, 1, 0) }, length)?;
        Ok(bytes)
    }

    pub fn read_words<const N: usize>(self, address: u64) -> io::Result<[u64; N]> {
        let bytes = self.read(address, 8 * N)?;
        Ok(std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index])))
    }

    pub fn read_path(self, mut address: u64) -> io::Result<PathBuf> {
        let mut bytes = Vec::new();
        while bytes.len() < libc::PATH_MAX as usize {
            // The next page may not be mapped.
            let length = (PAGE - address % PAGE).min(256);
            bytes.extend(self.read(address, length as usize)?);
            if let Ok(text) = CStr::from_bytes_until_nul(&bytes) {
                return Ok(OsStr::from_bytes(text.to_bytes()).into());
            }
            address += length;
        }
        Err(Errno::NAMETOOLONG.into())
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let local = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = iovec { iov_base: address as *mut c_void, iov_len: bytes.len() };
        // SAFETY: `local` describes `bytes`, which are only read.
        whole(unsafe { libc::process_vm_writev(self.0, &local, 1, &remote, 1, 0) }, bytes.len())
    }

    /// The link in /proc for a descriptor, which may be `AT_FDCWD`.
    pub fn descriptor_link(self, descriptor: c_int) -> PathBuf {
        match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.0).into(),
            _ => format!("/proc/{}/fd/{descriptor}", self.0).into(),
        }
    }
}

fn whole(copied: isize, wanted: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == wanted => Ok(()),
        Ok(_) => Err(Errno::FAULT.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// A call that has not run yet. The kernel runs it with whatever number and arguments are left here.
pub struct Call {
    pub thread: Tracee,
    pub number: c_long,
    pub arguments: [u64; 6],
    /// What is left of the thread's buffer.
    free: std::ops::Range<u64>,
}

/// What becomes of a call that does not fail.
pub enum Reply {
    Run,
    /// The tracer has done the work, and the call returns this without running.
    Return(u64),
    /// It runs, and the tracer then looks at its result.
    RunAndReview,
    /// The thread sleeps briefly, and then makes the call again.
    WaitAndRepeat,
}

impl Call {
    pub fn new(thread: Tracee, registers: &user_regs_struct, buffer: u64) -> Call {
        let &user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = registers;
        let arguments = [rdi, rsi, rdx, r10, r8, r9];
        Call { thread, number: orig_rax as c_long, arguments, free: buffer..buffer + BUFFER_BYTES }
    }

    pub fn int(&self, position: usize) -> c_int {
        self.arguments[position] as c_int
    }

    /// Copies `bytes` into the thread's memory, where they stay until the call returns. Gives their address.
    pub fn store(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let address = self.free.start;
        self.free.start += (bytes.len() as u64).next_multiple_of(8);
        if self.free.start > self.free.end {
            return Err(Errno::TOOBIG.into());
        }
        self.thread.write(address, bytes)?;
        Ok(address)
    }

    pub fn store_path(&mut self, path: &Path) -> io::Result<u64> {
        self.store(&[path.as_os_str().as_bytes(), b"\0"].concat())
    }

    pub fn store_words(&mut self, words: &[u64]) -> io::Result<u64> {
        self.store(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    pub fn set_path(&mut self, position: usize, path: &Path) -> io::Result<()> {
        self.arguments[position] = self.store_path(path)?;
        Ok(())
    }
}

/// `registers`, changed to make another call.
pub fn with_call(registers: user_regs_struct, number: c_long, arguments: [u64; 6]) -> user_regs_struct {
    let [rdi, rsi, rdx, r10, r8, r9] = arguments;
    user_regs_struct { orig_rax: number as u64, rdi, rsi, rdx, r10, r8, r9, ..registers }
}
