//! Borrows one thread with ptrace, for as long as it takes to start another.
//!
//! No breakpoint is set, and no code that is in use is changed: the [stub](crate::stub) goes into padding.
//! One call then points the thread at it. If the tracer dies before that call, the kernel lets the thread go
//! on as it was. If it dies after, the stub needs nothing more from it.
//!
//! A wait is never cut short. After the stub, the thread gets back the registers that it was stopped with, and
//! the kernel resumes the call as it does after any stop. The call ends early only if one of the job's own
//! signals has come meanwhile, which would have ended it anyway.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use libc::{c_int, c_uint, pid_t, user_regs_struct as Registers};
use vramscope_monitor::process;

use crate::image::{Image, Mapping, mappings};
use crate::waits::{self, Activity, Observer, is_idle_wait};
use crate::{Refusal, Target, stub};

/// A thread that is in the kernel, and cannot be woken, is given up after this long.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// For this long only idle threads are tried, and not the main one, which takes the job's signals.
const BEST_THREADS_ONLY: Duration = Duration::from_millis(200);
const BETWEEN_TRIES: Duration = Duration::from_millis(2);

// From linux/errno.h. The kernel leaves one of these in rax, negated, when it is going to restart a call.
const ERESTARTSYS: i64 = 512;
const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;
const SYSCALL_LENGTH: u64 = 2;

// How `waitid` reports a stop by `PTRACE_INTERRUPT`, and one at the start or end of a system call.
const INTERRUPT_STOP: c_int = libc::SIGTRAP | libc::PTRACE_EVENT_STOP << 8;
const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;

struct Borrower<'a> {
    target: &'a Target,
    image: &'a Image,
    stub: Vec<u8>,
    address: u64,
}

pub fn start_thread(target: &Target, image: &Image, agent: &Path, deadline: Instant) -> Result<(), Refusal> {
    let pid = target.pid;
    if target.status()?.field("x86_Thread_features").any(|feature| feature == "shstk") {
        return Err(Refusal::Unsuitable(pid, "it has a shadow stack"));
    }
    if !is_x86_feature_detected!("xsave") {
        return Err(Refusal::Unsuitable(pid, "the processor lacks XSAVE"));
    }
    let stub = stub::assemble(image, agent).map_err(|name| Refusal::MissingFunction(pid, name))?;
    let padding = image.padding.iter().find(|padding| padding.start + stub.len() as u64 <= padding.end);
    let address = padding.ok_or(Refusal::Unsuitable(pid, "its libraries have no room to spare"))?.start;
    let (borrower, began) = (Borrower { target, image, stub, address }, Instant::now());
    let mut observer = Observer::default();
    while Instant::now() < deadline {
        target.check_state()?;
        let mut threads = process::threads(pid);
        threads.sort_by_key(|&thread| thread == pid);
        let (is_alone, takes_any) = (threads.len() == 1, began.elapsed() >= BEST_THREADS_ONLY);
        for thread in threads {
            let is_wanted = |activity| match activity {
                Activity::Idle => takes_any || is_alone || thread != pid,
                Activity::Running => takes_any,
                Activity::Unsafe => false,
            };
            if !is_wanted(observer.activity(target, thread)) {
                continue;
            }
            // A thread that never stops cannot be let go, except by the end of the thread that traces it.
            let attempt = std::thread::scope(|scope| scope.spawn(|| borrower.borrow(thread as pid_t)).join());
            match attempt.unwrap_or(Ok(false)) {
                Ok(true) => return Ok(()),
                Ok(false) => (),
                Err(error) => match error.raw_os_error() {
                    // A thread that is exiting, or that someone else traces, is refused in the same way.
                    Some(libc::EPERM | libc::EACCES) if is_free_to_trace(thread) => {
                        return Err(Refusal::forbidden(pid, &error));
                    }
                    Some(libc::ENOSYS) => return Err(Refusal::forbidden(pid, &error)),
                    Some(libc::EIO) if target.is_alive() => {
                        return Err(Refusal::Unsuitable(pid, "the kernel forbids writing to its code"));
                    }
                    _ => (),
                },
            }
        }
        std::thread::sleep(BETWEEN_TRIES + began.elapsed() / 500);
    }
    Err(Refusal::Silent(pid))
}

fn is_free_to_trace(thread: u32) -> bool {
    let status = process::status(thread);
    let field = |name| status.as_ref()?.field(name).next();
    field("TracerPid") == Some("0") && matches!(field("State"), Some("R" | "S"))
}

impl Borrower<'_> {
    /// Says whether the thread was at a safe point, and has been sent into the stub.
    fn borrow(&self, thread: pid_t) -> io::Result<bool> {
        // This file stays with the program that it was opened on.
        let memory = File::options().write(true).open(self.target.file("mem"))?;
        // Since the map was read the process may have become another program, or the pid another process's.
        let map = mappings(self.target);
        let is_mapped = |code: &Range<u64>| map.iter().any(|mapping| mapping.addresses == *code);
        if self.image.operators.is_empty() || !self.image.operators.iter().all(is_mapped) {
            return Ok(false);
        }
        // Without this option, a tracer that died during a system call's stop would leave the thread a SIGTRAP.
        request(libc::PTRACE_SEIZE, thread, libc::PTRACE_O_TRACESYSGOOD as usize)?;
        memory.write_all_at(&self.stub, self.address)?;
        // All that took time, in which the thread may have begun a call that a stop would cut short.
        if waits::is_in_other_call(self.target, thread as u32) {
            return Ok(false);
        }
        request(libc::PTRACE_INTERRUPT, thread, 0)?;
        let stop = await_stop(thread)?;
        let stopped = restart_if_failed(thread)?;
        if stop != INTERRUPT_STOP || !self.divert(thread, stopped, &memory, &map)? {
            return detach(thread, stop).map(|()| false);
        }
        // From here on the stub can finish by itself, so an error only means that nobody follows it.
        Ok(self.follow_stub(thread, &stopped).unwrap_or(true))
    }

    fn divert(&self, thread: pid_t, stopped: Registers, memory: &File, map: &[Mapping]) -> io::Result<bool> {
        let Some(mut registers) = self.resumption(stopped) else { return Ok(false) };
        registers.rsp -= stub::RED_ZONE + 8;
        let is_roomy = |stack: &Mapping| {
            stack.is_writable
                && (stack.addresses.start + stub::STACK..stack.addresses.end).contains(&registers.rsp)
        };
        if !map.iter().any(is_roomy) {
            return Ok(false);
        }
        memory.write_all_at(&registers.rip.to_le_bytes(), registers.rsp)?;
        // The kernel would otherwise restart the call, two bytes before the stub.
        (registers.rip, registers.orig_rax) = (self.address, u64::MAX);
        set_registers(thread, &registers).map(|()| true)
    }

    /// The registers with which the stub goes back by itself, if the thread holds none of the C library's locks.
    fn resumption(&self, mut registers: Registers) -> Option<Registers> {
        let (call, error) = (registers.orig_rax as i64, (registers.rax as i64).wrapping_neg());
        if call < 0 {
            let mut safe =
                self.image.operators.iter().cloned().chain(self.image.function("_PyEval_EvalFrameDefault"));
            return safe.any(|code| code.contains(&registers.rip)).then_some(registers);
        }
        registers.rax = match error {
            ERESTARTSYS..=ERESTARTNOHAND => call,
            ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall,
            _ => return None,
        } as u64;
        registers.rip -= SYSCALL_LENGTH;
        is_idle_wait(call, registers.rsi).then_some(registers)
    }

    /// Runs the stub to its end, and puts back the `stopped` registers. Says whether the new thread was started.
    ///
    /// Left alone, the stub would run the handler of a signal that came meanwhile, and then wait again. The job
    /// would not learn of that signal until its wait was over.
    fn follow_stub(&self, thread: pid_t, stopped: &Registers) -> io::Result<bool> {
        let code = self.address..self.address + self.stub.len() as u64;
        // The stub's own calls block signals and unblock them. Each stops at its start and at its end.
        let mut stops_in_stub = 0;
        while stops_in_stub < 4 {
            request(libc::PTRACE_SYSCALL, thread, 0)?;
            let stop = await_stop(thread)?;
            if stop != SYSCALL_STOP {
                // Until its first call, the stub has changed only general registers.
                let has_begun = stops_in_stub > 0;
                if !has_begun {
                    set_registers(thread, stopped)?;
                }
                return detach(thread, stop).map(|()| has_begun);
            }
            stops_in_stub += u32::from(code.contains(&registers(thread)?.rip));
        }
        // The kernel restarts a call only on its way out of this kind of stop.
        request(libc::PTRACE_INTERRUPT, thread, 0)?;
        request(libc::PTRACE_CONT, thread, 0)?;
        let stop = await_stop(thread)?;
        set_registers(thread, stopped)?;
        detach(thread, stop).map(|()| true)
    }
}

/// A stop makes a few calls, such as `epoll_wait`, fail with EINTR. This has the kernel restart the call instead,
/// unless a signal's handler runs. Returns the thread's registers.
fn restart_if_failed(thread: pid_t) -> io::Result<Registers> {
    let mut registers = registers(thread)?;
    let (call, result) = (registers.orig_rax as i64, registers.rax as i64);
    // `close` has given up its descriptor even when it fails.
    if call >= 0 && call != libc::SYS_close && result == -i64::from(libc::EINTR) {
        registers.rax = -ERESTARTNOHAND as u64;
        set_registers(thread, &registers)?;
    }
    Ok(registers)
}

fn registers(thread: pid_t) -> io::Result<Registers> {
    // SAFETY: all of its fields are numbers.
    let mut registers: Registers = unsafe { std::mem::zeroed() };
    request(libc::PTRACE_GETREGS, thread, &raw mut registers as usize)?;
    Ok(registers)
}

fn set_registers(thread: pid_t, registers: &Registers) -> io::Result<()> {
    request(libc::PTRACE_SETREGS, thread, &raw const *registers as usize)
}

/// If the thread has stopped for a signal, the signal goes on to it.
fn detach(thread: pid_t, stop: c_int) -> io::Result<()> {
    request(libc::PTRACE_DETACH, thread, if stop >> 8 == 0 { stop as usize } else { 0 })
}

fn request(request: c_uint, thread: pid_t, data: usize) -> io::Result<()> {
    // SAFETY: where a request takes a pointer, its caller passes that of a whole `Registers`.
    let status = unsafe { libc::ptrace(request, thread, 0usize, data) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Returns the signal, with the kind of stop above it.
fn await_stop(thread: pid_t) -> io::Result<c_int> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    while Instant::now() < deadline {
        // Without WNOWAIT the kernel would forget a signal, which would be lost if the tracer died next.
        let options = libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        // SAFETY: all of its fields are numbers, and `waitid` fills in those of a child's change of state.
        unsafe {
            let mut change: libc::siginfo_t = std::mem::zeroed();
            if libc::waitid(libc::P_PID, thread as libc::id_t, &mut change, options) != 0 {
                return Err(io::Error::last_os_error());
            } else if change.si_pid() != 0 {
                return Ok(change.si_status());
            }
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    Err(io::ErrorKind::TimedOut.into())
}
