//! Borrows one thread with ptrace, for as long as it takes to start another.
//!
//! No breakpoint is set, and no code that is in use is changed: the [stub](crate::stub) goes into padding.
//! One call then points the thread at it. If the tracer dies before that call, the kernel lets the thread go
//! on as it was. If it dies after, the stub needs nothing more from it.

use std::fs::{self, File};
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use libc::{c_int, c_uint, pid_t, user_regs_struct as Registers};

use crate::image::{Image, Mapping, mappings};
use crate::{Refusal, Target, stub};

/// A thread that is in the kernel, and cannot be woken, is given up after this long.
const TO_STOP: Duration = Duration::from_millis(100);
/// The main thread takes the job's signals, so it is left alone unless no other will do in this time.
const SPARING_MAIN: Duration = Duration::from_millis(200);
const BETWEEN_TRIES: Duration = Duration::from_millis(2);

// What the kernel leaves in rax when it interrupts a call, from linux/errno.h. The last has its own way to go on.
const RESTART: RangeInclusive<i64> = -514..=-512;
const RESTART_BLOCK: i64 = -516;
const SYSCALL_LENGTH: u64 = 2;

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
    while Instant::now() < deadline {
        target.check_state()?;
        let others: Vec<pid_t> = threads(target).filter(|&thread| thread != pid as pid_t).collect();
        let main = (others.is_empty() || began.elapsed() >= SPARING_MAIN).then_some(pid as pid_t);
        for thread in others.into_iter().chain(main).filter(|&thread| may_be_safe(target, thread)) {
            // A thread that never stops cannot be let go, except by the end of the thread that traces it.
            let attempt = std::thread::scope(|scope| scope.spawn(|| borrower.borrow(thread)).join());
            match attempt.unwrap_or(Ok(false)) {
                Ok(true) => return Ok(()),
                // A thread that is exiting, or that someone else traces, is refused in the same way.
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied
                        && borrower.is_free_to_trace(thread) =>
                {
                    return Err(forbidden(pid, &error));
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                    return Err(forbidden(pid, &error));
                }
                _ => (),
            }
        }
        std::thread::sleep(BETWEEN_TRIES + began.elapsed() / 100);
    }
    Err(Refusal::Silent(pid))
}

fn forbidden(pid: u32, error: &io::Error) -> Refusal {
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|text| text.trim().parse().ok())
    {
        Some(level @ 1..) => Refusal::Yama(pid, level),
        _ => Refusal::Forbidden(pid, error.kind().to_string()),
    }
}

fn threads(target: &Target) -> impl Iterator<Item = pid_t> {
    let entries = fs::read_dir(target.file("task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Whether a call is a wait that neither the C library's allocator nor its loader ever makes. Their own locks
/// wait with plain `FUTEX_WAIT`, and condition variables and semaphores do not.
fn is_idle_wait(call: i64, second_argument: u64) -> bool {
    match call {
        libc::SYS_futex => second_argument as c_int & 0x7f == libc::FUTEX_WAIT_BITSET,
        libc::SYS_poll | libc::SYS_ppoll | libc::SYS_select | libc::SYS_pselect6 => true,
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait | libc::SYS_read | libc::SYS_recvfrom => true,
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_wait4 | libc::SYS_waitid => true,
        _ => false,
    }
}

/// Looks without stopping it. A stop makes a few calls fail with EINTR, and only Python's main thread is
/// sure to expect that.
fn may_be_safe(target: &Target, thread: pid_t) -> bool {
    let text = fs::read_to_string(target.file(&format!("task/{thread}/syscall"))).unwrap_or_default();
    let [call, _, second, ..] = text.split(' ').collect::<Vec<_>>()[..] else { return true };
    let (call, second) =
        (call.parse().unwrap_or(-1), u64::from_str_radix(second.trim_start_matches("0x"), 16));
    let can_fail =
        matches!(call, libc::SYS_epoll_wait | libc::SYS_epoll_pwait | libc::SYS_read | libc::SYS_recvfrom);
    call == -1 || is_idle_wait(call, second.unwrap_or(0)) && (!can_fail || thread == target.pid as pid_t)
}

impl Borrower<'_> {
    fn is_free_to_trace(&self, thread: pid_t) -> bool {
        let status = crate::target::status(thread as u32);
        let field = |name| status.as_ref()?.field(name).next();
        field("TracerPid") == Some("0") && matches!(field("State"), Some("R" | "S"))
    }

    /// Says whether the thread was at a safe point, and has been sent on its errand.
    fn borrow(&self, thread: pid_t) -> io::Result<bool> {
        // This file stays with the program that it was opened on.
        let memory = File::options().write(true).open(self.target.file("mem"))?;
        // Since the map was read the process may have become another program, or the pid another process's.
        let map = mappings(self.target);
        let is_mapped = |code: &Range<u64>| map.iter().any(|mapping| mapping.addresses == *code);
        if self.image.operators.is_empty() || !self.image.operators.iter().all(is_mapped) {
            return Ok(false);
        }
        request(libc::PTRACE_SEIZE, thread, 0)?;
        memory.write_all_at(&self.stub, self.address)?;
        request(libc::PTRACE_INTERRUPT, thread, 0)?;
        let stop = await_stop(thread)?;
        let is_ours = stop == libc::SIGTRAP | libc::PTRACE_EVENT_STOP << 8;
        let sent = if is_ours { self.divert(thread, &memory, &map) } else { Ok(false) };
        // A signal that came first goes on to the thread.
        request(libc::PTRACE_DETACH, thread, if stop >> 8 == 0 { stop as usize } else { 0 })?;
        sent
    }

    fn divert(&self, thread: pid_t, memory: &File, map: &[Mapping]) -> io::Result<bool> {
        // SAFETY: all of its fields are numbers.
        let mut registers: Registers = unsafe { std::mem::zeroed() };
        request(libc::PTRACE_GETREGS, thread, &raw mut registers as usize)?;
        let Some(mut registers) = self.resumption(registers, thread == self.target.pid as pid_t) else {
            return Ok(false);
        };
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
        request(libc::PTRACE_SETREGS, thread, &raw const registers as usize).map(|()| true)
    }

    /// The registers with which the thread is to go on afterwards, if it holds none of the C library's locks.
    fn resumption(&self, mut registers: Registers, is_main: bool) -> Option<Registers> {
        let (call, result) = (registers.orig_rax as i64, registers.rax as i64);
        if call < 0 {
            let mut safe =
                self.image.operators.iter().cloned().chain(self.image.function("_PyEval_EvalFrameDefault"));
            return safe.any(|code| code.contains(&registers.rip)).then_some(registers);
        }
        let is_interrupted =
            RESTART.contains(&result) || [RESTART_BLOCK, -i64::from(libc::EINTR)].contains(&result);
        (is_interrupted && is_idle_wait(call, registers.rsi)).then_some(())?;
        if is_main {
            // A signal's handler may run during the stub. Python hears of that only if its wait ends, as it
            // does for any signal, and it then waits for the rest of the time.
            registers.rax = -i64::from(libc::EINTR) as u64;
        } else {
            registers.rax = if result == RESTART_BLOCK { libc::SYS_restart_syscall } else { call } as u64;
            registers.rip -= SYSCALL_LENGTH;
        }
        Some(registers)
    }
}

fn request(request: c_uint, thread: pid_t, data: usize) -> io::Result<()> {
    // SAFETY: where a request takes a pointer, its caller passes that of a whole `Registers`.
    let status = unsafe { libc::ptrace(request, thread, 0usize, data) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Returns the signal, with the kind of stop above it.
fn await_stop(thread: pid_t) -> io::Result<c_int> {
    let deadline = Instant::now() + TO_STOP;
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
