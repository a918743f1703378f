//! Makes signals reach the job as they would without a supervisor in between: once each.
//!
//! The job stays in our process group, so the terminal is its own. A signal that is sent to us alone
//! must be passed on, and one that is sent to the group must not, yet the two look the same. So a
//! witness process sits in the group and reports what it receives.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use libc::{c_char, c_int, pid_t, sigset_t};
use rustix::event::{PollFd, PollFlags, poll};

/// Slurm and systemd signal a job's processes one by one, so the witness's turn may come after ours.
const GRACE: Duration = Duration::from_millis(50);
/// How long a witness that gets no CPU is waited for, and how long a report that matches nothing is kept.
const PATIENCE: Duration = Duration::from_secs(1);
const STOPS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// 0 once the job has ended, since its pid may then be reused.
static JOB: AtomicI32 = AtomicI32::new(0);

/// Before `main`, Rust ignores SIGPIPE and opens any standard stream that is closed. What we inherited must
/// be read earlier.
static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);
static STREAM_WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
/// The original `argv`, which is what `ps` shows.
static ARGUMENTS: AtomicPtr<*mut c_char> = AtomicPtr::new(std::ptr::null_mut());
#[used]
#[unsafe(link_section = ".init_array")]
static READ_INHERITANCE: extern "C" fn(c_int, *mut *mut c_char) = {
    extern "C" fn read(_count: c_int, arguments: *mut *mut c_char) {
        ARGUMENTS.store(arguments, Relaxed);
        // SAFETY: only a disposition changes, and Rust's start-up is about to set the same one.
        unsafe {
            PIPE_WAS_IGNORED.store(libc::signal(libc::SIGPIPE, libc::SIG_IGN) == libc::SIG_IGN, Relaxed);
            for (stream, was_closed) in (0..).zip(&STREAM_WAS_CLOSED) {
                was_closed.store(libc::fcntl(stream, libc::F_GETFD) < 0, Relaxed);
            }
        }
    }
    read
};

pub struct Relay {
    inherited_mask: sigset_t,
    child_disposition: libc::sighandler_t,
    started: Sender<()>,
}

impl Relay {
    /// Must come before any thread is started, so that all inherit the mask. The last `job_words` of our
    /// arguments are the job's command.
    pub fn prepare(job_words: usize) -> io::Result<Relay> {
        let mut inherited_mask = every_signal();
        // A fault of our own still ends us. A file size limit or a closed pipe only fails our writes.
        // SAFETY: both sets are initialised, and no handler is installed.
        let child_disposition = unsafe {
            libc::sigprocmask(libc::SIG_BLOCK, &every_signal(), &mut inherited_mask);
            libc::signal(libc::SIGCHLD, libc::SIG_DFL)
        };
        let (witness, (started, start)) =
            (Witness::start(std::env::args_os().len().saturating_sub(job_words))?, channel());
        std::thread::Builder::new().spawn(move || start.recv().map(|()| relay(witness)))?;
        Ok(Relay { inherited_mask, child_disposition, started })
    }

    /// Gives the job the mask, dispositions and closed streams that we were given.
    pub fn restore_in(&self, job: &mut Command) {
        let (mask, on_child) = (self.inherited_mask, self.child_disposition);
        let on_pipe = if PIPE_WAS_IGNORED.load(Relaxed) { libc::SIG_IGN } else { libc::SIG_DFL };
        // SAFETY: the closure makes only calls that are safe between fork and exec.
        unsafe {
            job.pre_exec(move || {
                let closed = (0..).zip(&STREAM_WAS_CLOSED).filter(|(_, closed)| closed.load(Relaxed));
                closed.for_each(|(stream, _)| _ = libc::close(stream));
                libc::signal(libc::SIGPIPE, on_pipe);
                libc::signal(libc::SIGCHLD, on_child);
                libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
                Ok(())
            });
        }
    }

    pub fn relay_to(self, job: u32) {
        JOB.store(job as i32, Relaxed);
        let _ = self.started.send(());
    }
}

#[derive(Clone, Copy)]
struct Signal {
    number: c_int,
    code: c_int,
    /// 0 for the kernel, and for a process of an outer namespace.
    sender: pid_t,
    /// What `sigqueue` sent with it.
    value: libc::sigval,
}

impl Signal {
    /// Makes only a system call, so a forked child may use it.
    fn next(patience: Duration) -> Option<Signal> {
        let timeout =
            libc::timespec { tv_sec: patience.as_secs() as _, tv_nsec: patience.subsec_nanos().into() };
        // SAFETY: zeros are a valid `siginfo_t`, and its fields are plain numbers whichever kind it is.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let number = libc::sigtimedwait(&every_signal(), &mut info, &timeout);
            let sender = if info.si_code <= libc::SI_USER { info.si_pid() } else { 0 };
            (number > 0).then(|| Signal { number, code: info.si_code, sender, value: info.si_value() })
        }
    }

    /// Whether the kernel raised it about the supervisor's own children, writes or CPU time.
    fn is_about_us(&self) -> bool {
        self.sender == own_pid() || (self.code > 0 && [libc::SIGCHLD, libc::SIGXCPU].contains(&self.number))
    }

    fn send_to(&self, pid: pid_t) {
        // SAFETY: neither call touches memory.
        unsafe {
            match self.code {
                libc::SI_QUEUE => libc::sigqueue(pid, self.number, self.value),
                _ => libc::kill(pid, self.number),
            };
        }
    }
}

fn relay(mut witness: Witness) {
    let (mut waiting, mut asked_to_stop) = (VecDeque::<(Instant, Signal)>::new(), false);
    loop {
        let due = waiting.front().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        match Signal::next(due.unwrap_or(PATIENCE)) {
            Some(signal) if signal.is_about_us() => (),
            Some(signal) => {
                // As in the kernel, a stop and a continuation each cancel the other while it is pending.
                if STOPS.contains(&signal.number) {
                    waiting.retain(|(_, earlier)| earlier.number != libc::SIGCONT);
                    asked_to_stop = true;
                } else if signal.number == libc::SIGCONT {
                    waiting.retain(|(_, earlier)| !STOPS.contains(&earlier.number));
                    asked_to_stop = false;
                }
                waiting.push_back((Instant::now() + GRACE, signal));
            }
            None if waiting.is_empty() => witness.forget_unmatched(),
            None => (),
        }
        while let Some((_, signal)) = waiting.front().copied().filter(|(due, _)| *due <= Instant::now()) {
            waiting.pop_front();
            let (went_to_group, job) = (witness.saw(&signal), JOB.load(Relaxed));
            // SAFETY: neither call touches memory.
            if job != 0 && !(went_to_group && unsafe { libc::getpgid(job) == libc::getpgrp() }) {
                signal.send_to(job);
            }
        }
        // A shell gets its terminal back only when we stop too. We do not follow a job that was stopped by
        // its own pid, since whoever did that will continue it alone.
        if let Some(stop) = (asked_to_stop && waiting.is_empty()).then(stopped_by).flatten() {
            asked_to_stop = false;
            if !is_pending(libc::SIGCONT) {
                take_default_action(stop);
            }
        }
    }
}

/// The signal that keeps the job stopped, if one does.
fn stopped_by() -> Option<c_int> {
    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_raw(JOB.load(Relaxed))?), options).ok()??.stopping_signal()
}

struct Witness {
    pid: pid_t,
    reports: PipeReader,
    /// Numbers and senders that it has reported, and that we have not matched yet.
    seen: Vec<[c_int; 2]>,
}

impl Witness {
    fn start(own_words: usize) -> io::Result<Witness> {
        let ((reports, pipe), supervisor) = (io::pipe()?, own_pid());
        // SAFETY: there is one thread, and the forked child makes only system calls until it is killed.
        unsafe {
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    libc::prctl(libc::PR_SET_NAME, c"signal-witness".as_ptr());
                    rename(own_words);
                    (0..3).for_each(|stream| _ = libc::close(stream));
                    while libc::getppid() == supervisor {
                        if let Some(Signal { number, sender, .. }) = Signal::next(PATIENCE * 60) {
                            let report = [number, sender];
                            libc::write(pipe.as_raw_fd(), report.as_ptr().cast(), size_of_val(&report));
                        }
                    }
                    libc::_exit(0)
                }
                pid => Ok(Witness { pid, reports, seen: Vec::new() }),
            }
        }
    }

    /// Whether it has received this signal too.
    fn saw(&mut self, signal: &Signal) -> bool {
        // The highest signal is delivered last, so its report comes after those of all that are pending.
        let marker = [libc::SIGRTMAX(), own_pid()];
        // SAFETY: the call touches no memory, and the witness is our child, which is never reaped.
        unsafe { libc::kill(self.pid, marker[0]) };
        while let Some(report) = self.report(PATIENCE).filter(|report| *report != marker) {
            self.seen.push(report);
        }
        let found = self.seen.iter().position(|report| *report == [signal.number, signal.sender]);
        found.map(|at| self.seen.swap_remove(at)).is_some()
    }

    /// Signals that were sent to the witness alone would otherwise stand in for later ones.
    fn forget_unmatched(&mut self) {
        let reports = std::iter::from_fn(|| self.report(Duration::ZERO));
        self.seen = reports.filter(|[_, sender]| *sender != own_pid()).collect();
    }

    fn report(&mut self, patience: Duration) -> Option<[c_int; 2]> {
        let ready = poll(&mut [PollFd::new(&self.reports, PollFlags::IN)], patience.try_into().ok().as_ref());
        let mut report = [[0; 4]; 2];
        (ready == Ok(1) && self.reports.read_exact(report.as_flattened_mut()).is_ok())
            .then(|| report.map(c_int::from_ne_bytes))
    }
}

/// Leaves only the job's words in the witness's command line. A signal that is sent by pattern, as with
/// `pkill -f`, then reaches the witness just when it reaches the job.
fn rename(own_words: usize) {
    let mut name = b"witness".iter();
    for index in 0..own_words {
        // SAFETY: these are among the process's own arguments, which are writable and not read again.
        let word = unsafe {
            let start = *ARGUMENTS.load(Relaxed).add(index);
            std::slice::from_raw_parts_mut(start.cast::<u8>(), libc::strlen(start))
        };
        word.fill_with(|| name.next().copied().unwrap_or(b' '));
    }
}

fn own_pid() -> pid_t {
    std::process::id() as pid_t
}

fn every_signal() -> sigset_t {
    // SAFETY: zeros are a valid set.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigfillset(&mut set);
        set
    }
}

fn is_pending(signal: c_int) -> bool {
    let mut pending = every_signal();
    // SAFETY: the set is initialised.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, signal) == 1 }
}

/// Dies or stops, as a process with no handler would.
fn take_default_action(signal: c_int) {
    // SAFETY: zeros are a valid, empty set, and the calls only change what this signal does to this process.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

pub fn job_has_ended() {
    JOB.store(0, Relaxed);
}

/// The status as a shell gives it.
pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Ends as the job did. A shell stops a script only if its child died of the Ctrl-C itself.
pub fn pass_on(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // We must leave no core over the job's own.
        let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        take_default_action(signal);
    }
    ExitCode::from(shell_status(status) as u8)
}
