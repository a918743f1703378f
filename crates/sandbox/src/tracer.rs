//! The loop that answers the job's checked calls, one at a time.

use std::collections::HashMap;
use std::io;

use libc::{c_int, c_long, user_regs_struct};

use crate::calls::{self, Checked};
use crate::files::Files;
use crate::network::{Review, Sockets};
use crate::processes;
use crate::tracee::{BUFFER_BYTES, Call, Reply, Tracee, with_call};

/// How `PTRACE_O_TRACESYSGOOD` marks the stop after a call.
const CALL_RETURNED: c_int = libc::SIGTRAP | 0x80;
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
/// The kernel's own result for a call that is restarted or fails with `EINTR`, as the signal's handler asks.
const ERESTARTSYS: i64 = 512;
const WAIT_MILLISECONDS: u64 = 10;

pub struct Tracer<'a> {
    files: Files<'a>,
    sockets: Sockets,
    threads: HashMap<Tracee, Thread>,
}

#[derive(Default)]
struct Thread {
    /// Where the tracer writes arguments. The stack will not do, since Go's stacks have no room to spare.
    buffer: Option<u64>,
    /// A descriptor that the thread must close before its next checked call.
    unwanted: Option<u64>,
    /// The call that is running, with the registers that the thread had when it asked.
    running: Option<(Running, user_regs_struct)>,
}

enum Running {
    /// The thread's own call, with arguments that must be put back.
    Changed,
    Reviewed,
    /// Calls of the tracer's, after which the thread makes its own call again.
    MapBuffer,
    CloseUnwanted,
    Wait,
}

impl<'a> Tracer<'a> {
    pub fn new(files: Files<'a>, sockets: Sockets) -> Tracer<'a> {
        Tracer { files, sockets, threads: HashMap::new() }
    }

    /// Returns once `first` has ended and no other process is left, with the status that a shell would give.
    pub fn run(mut self, first: Tracee) -> c_int {
        let mut ending = None;
        while let Some((thread, status)) = Tracee::wait() {
            if !libc::WIFSTOPPED(status) {
                self.threads.remove(&thread);
                if thread == first {
                    let by_signal = libc::WIFSIGNALED(status).then(|| 128 + libc::WTERMSIG(status));
                    ending = Some(by_signal.unwrap_or(libc::WEXITSTATUS(status)));
                    self.threads.keys().copied().for_each(processes::kill);
                }
            } else if ending.is_some() || self.on_stop(thread, status).is_err_and(|error| !has_died(&error)) {
                // A new thread begins with a stop, so none is missed.
                processes::kill(thread);
            }
        }
        ending.unwrap_or(1)
    }

    fn on_stop(&mut self, thread: Tracee, status: c_int) -> io::Result<()> {
        self.threads.entry(thread).or_default();
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_SECCOMP, _) => self.on_call(thread),
            (0, CALL_RETURNED) => self.on_return(thread),
            (0, signal) => thread.resume(signal),
            (libc::PTRACE_EVENT_EXEC, _) => {
                self.threads.remove(&thread.former_self()?);
                self.threads.insert(thread, Thread::default());
                thread.resume(0)
            }
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => thread.stay_stopped(),
            _ => thread.resume(0),
        }
    }

    fn on_call(&mut self, thread: Tracee) -> io::Result<()> {
        let asked = thread.registers()?;
        let state = self.threads.entry(thread).or_default();
        let mut run = |running, number: c_long, arguments| {
            state.running = Some((running, asked));
            thread.set_registers(with_call(asked, number, arguments))?;
            thread.run_until_call_returns()
        };
        if let Some(descriptor) = state.unwanted.take() {
            return run(Running::CloseUnwanted, libc::SYS_close, [descriptor, 0, 0, 0, 0, 0]);
        }
        let Some(buffer) = state.buffer else {
            let (access, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let arguments = [0, BUFFER_BYTES, access as u64, kind as u64, u64::MAX, 0];
            return run(Running::MapBuffer, libc::SYS_mmap, arguments);
        };
        let mut call = Call::new(thread, &asked, buffer);
        let original = (call.number, call.arguments);
        let reply = match calls::checked(call.number) {
            Some(Checked::File(kind)) => self.files.check(kind, &mut call),
            Some(Checked::Socket(kind)) => self.sockets.check(kind, &mut call, &mut self.files),
            Some(Checked::Process(kind)) => processes::check(kind, &mut call),
            None => Err(io::Error::from_raw_os_error(libc::ENOSYS)),
        };
        let result = match reply {
            Ok(Reply::Run) if (call.number, call.arguments) == original => return thread.resume(0),
            Ok(Reply::Run) => return run(Running::Changed, call.number, call.arguments),
            Ok(Reply::RunAndReview) => return run(Running::Reviewed, call.number, call.arguments),
            Ok(Reply::WaitAndRepeat) => {
                return run(Running::Wait, libc::SYS_poll, [0, 0, WAIT_MILLISECONDS, 0, 0, 0]);
            }
            Ok(Reply::Return(value)) => value,
            Err(error) => -i64::from(error.raw_os_error().unwrap_or(libc::EIO)) as u64,
        };
        // The kernel skips a call whose number is -1.
        thread.set_registers(user_regs_struct { orig_rax: u64::MAX, rax: result, ..asked })?;
        thread.resume(0)
    }

    fn on_return(&mut self, thread: Tracee) -> io::Result<()> {
        let state = self.threads.entry(thread).or_default();
        let Some((running, asked)) = state.running.take() else { return thread.resume(0) };
        let result = thread.registers()?.rax;
        let returning = user_regs_struct { rax: result, ..asked };
        let again =
            user_regs_struct { rax: asked.orig_rax, rip: asked.rip - SYSCALL_INSTRUCTION_BYTES, ..asked };
        thread.set_registers(match running {
            Running::CloseUnwanted => again,
            Running::Wait if result == 0 => again,
            // A signal ended the sleep. The kernel now treats the thread's own call as the one interrupted.
            Running::Wait => user_regs_struct { rax: -ERESTARTSYS as u64, ..asked },
            _ if (result as i64) < 0 => returning,
            Running::Changed => returning,
            Running::MapBuffer => {
                state.buffer = Some(result);
                again
            }
            Running::Reviewed => match self.sockets.review(&Call::new(thread, &asked, 0), result) {
                Review::Keep => returning,
                Review::CloseAndRepeat => {
                    state.unwanted = Some(result);
                    again
                }
            },
        })?;
        thread.resume(0)
    }
}

/// A stopped thread can be killed at any moment, or be ended by another thread's `execve`.
fn has_died(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}
