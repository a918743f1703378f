//! The job's live processes: their arrival, their events and their end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use vramscope_monitor::process::{self, Stat};
use vramscope_recording::{Entry, HostMemory, Process, ProcessId, Record, Time};
use vramscope_wire::{Detail, Event, Ring, handshake};

use crate::backlog::{Backlog, Round};
use crate::deaths;
use crate::journal::Journal;
use crate::wakeup::Wakeup;

/// How often /proc is read, for an exec, or for an exit where the kernel has no pidfds.
const EXEC_CHECK: Duration = Duration::from_millis(1000);
const EXIT_CHECK: Duration = Duration::from_millis(20);
/// A long round makes room in the rings after each so many events, which take a few milliseconds.
const ROOM_CHECK: usize = 32_768;

pub struct Member {
    pub id: ProcessId,
    /// A launcher that never loads PyTorch has none.
    pub ring: Option<Ring>,
    gone: bool,
    exit_signal: Option<OwnedFd>,
    stat: Option<Stat>,
    checked: Instant,
    next_host_sample: Instant,
    reported_dropped: u64,
    reported_failure: bool,
    backlog: Backlog,
}

pub struct Members {
    listener: handshake::Listener,
    job: u32,
    pub by_pid: BTreeMap<u32, Member>,
    /// The processes that could not be recorded, by the reason.
    pub unrecorded: BTreeMap<String, Vec<u32>>,
}

impl Members {
    pub fn new(listener: handshake::Listener, job: u32) -> Members {
        Members { listener, job, by_pid: BTreeMap::new(), unrecorded: BTreeMap::new() }
    }

    /// Sleeps until a process arrives or ends, until `wakeup`, or for `timeout`.
    pub fn wait(&mut self, timeout: Duration, wakeup: &Wakeup) {
        let signals = self.by_pid.values().filter_map(|member| member.exit_signal.as_ref());
        let mut files: Vec<PollFd> = signals.map(|file| PollFd::new(file, PollFlags::IN)).collect();
        files.push(PollFd::new(&self.listener, PollFlags::IN));
        files.extend(wakeup.file().map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)));
        let _ = poll(&mut files, timeout.try_into().ok().as_ref());
        wakeup.clear();
        let ended: Vec<bool> = files.iter().map(|file| !file.revents().is_empty()).collect();
        let signalled = self.by_pid.values_mut().filter(|member| member.exit_signal.is_some());
        signalled.zip(ended).for_each(|(member, ended)| member.gone |= ended);
        for (&pid, member) in &mut self.by_pid {
            if member.checked.elapsed() >= if member.exit_signal.is_some() { EXEC_CHECK } else { EXIT_CHECK }
            {
                member.check(pid);
            }
        }
    }

    pub fn check_all(&mut self) {
        self.by_pid.iter_mut().for_each(|(&pid, member)| member.check(pid));
    }

    pub fn admit(&mut self, journal: &mut Journal, watch: &mut impl FnMut(ProcessId, &Detail)) {
        for (pid, ring) in self.listener.arrivals() {
            let ring = match ring {
                Ok(ring) => ring,
                Err(error) => {
                    self.note_unrecorded(pid, &error);
                    continue;
                }
            };
            // A second ring from one pid means an exec, or a reused pid.
            if let Some(member) = self.by_pid.get_mut(&pid).filter(|member| member.ring.is_some()) {
                member.gone = true;
                self.drain(journal, watch);
            }
            self.expect(pid, journal);
            self.by_pid.entry(pid).and_modify(|member| member.ring = Some(ring));
        }
    }

    /// Makes a process known before its ring comes.
    pub fn expect(&mut self, pid: u32, journal: &mut Journal) {
        if !self.by_pid.contains_key(&pid) {
            self.enrol(pid, journal);
        }
    }

    fn note_unrecorded(&mut self, pid: u32, error: &std::io::Error) {
        let reason = match error.kind() {
            std::io::ErrorKind::FileTooLarge => {
                "the limit on file sizes (ulimit -f) is too low for its buffer of events, so raise it to 9 MiB"
                    .into()
            }
            _ => format!("its buffer of events could not be made: {error}"),
        };
        let pids = self.unrecorded.entry(reason).or_insert_with_key(|reason| {
            crate::say(format_args!("process {pid} is not recorded: {reason}"));
            Vec::new()
        });
        pids.push(pid);
    }

    fn enrol(&mut self, pid: u32, journal: &mut Journal) -> ProcessId {
        let stat = process::stat(pid);
        let parent = self.recorded_ancestor(pid, journal);
        // A fork of a launcher has its command line, and is none.
        let is_launcher = is_launcher(pid)
            && parent.is_none_or(|_| {
                stat.as_ref().is_none_or(|stat| process::command(stat.ppid) != process::command(pid))
            });
        let name = stat.as_ref().map_or("process".into(), |stat| stat.name.clone());
        let id = journal.ledger.processes.len() as ProcessId;
        journal.record(Record::Process(Process { pid: Some(pid), parent, name, is_launcher }));
        let parent_pid = parent.and_then(|parent| journal.ledger.processes[parent as usize].about.pid);
        if let Some(parent) =
            parent.filter(|_| stat.as_ref().is_some_and(|stat| stat.forked && Some(stat.ppid) == parent_pid))
        {
            journal.sources.inherit(id, parent);
        }
        let exit_signal = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let (now, gone) = (Instant::now(), stat.is_none());
        let member = Member {
            id,
            ring: None,
            gone,
            exit_signal,
            stat,
            checked: now,
            next_host_sample: now,
            reported_dropped: 0,
            reported_failure: false,
            backlog: Backlog::new(id),
        };
        self.by_pid.insert(pid, member);
        id
    }

    fn recorded_ancestor(&mut self, pid: u32, journal: &mut Journal) -> Option<ProcessId> {
        let parent_of = |&pid: &u32| {
            (pid != self.job).then(|| process::stat(pid))?.map(|stat| stat.ppid).filter(|&parent| parent > 1)
        };
        let ancestors: Vec<u32> = std::iter::successors(parent_of(&pid), parent_of).take(64).collect();
        ancestors.into_iter().find_map(|ancestor| match self.by_pid.get(&ancestor) {
            Some(member) => Some(member.id),
            None => is_launcher(ancestor).then(|| self.enrol(ancestor, journal)),
        })
    }

    /// Moves every waiting event to the journal, and returns how many words the fullest ring held.
    ///
    /// Tensors of different processes need no order among themselves. Driver calls and exits do: a free
    /// in one process makes the room for an allocation in another.
    pub fn drain(&mut self, journal: &mut Journal, watch: &mut impl FnMut(ProcessId, &Detail)) -> u64 {
        let round = Round {
            origin: journal.start,
            began: journal.time(vramscope_wire::now()),
            has_exit: self.by_pid.values().any(|member| member.gone),
        };
        let mut members: Vec<&mut Member> = self.by_pid.values_mut().collect();
        let fullest = members.iter_mut().map(|member| member.begin(round)).max().unwrap_or(0);
        let mut queue = BinaryHeap::new();
        for (index, member) in members.iter_mut().enumerate() {
            queue.extend(member.next_time(journal).map(|time| Reverse((time, index))));
        }
        let mut unchecked = 0;
        while let Some(Reverse((_, index))) = queue.pop() {
            let member = &mut *members[index];
            let Some(run) = member.backlog.take_run() else {
                journal.record(Record::Exit(member.id));
                continue;
            };
            if let Some(Entry::Event(_, _, Event::Detail(detail))) = run.last() {
                watch(member.id, detail);
            }
            unchecked += run.len();
            journal.events(run);
            queue.extend(member.next_time(journal).map(|time| Reverse((time, index))));
            if unchecked >= ROOM_CHECK {
                unchecked = 0;
                for (index, member) in members.iter_mut().enumerate() {
                    queue.extend(member.make_room().map(|time| Reverse((time, index))));
                }
            }
        }
        for (&pid, member) in &mut self.by_pid {
            // The job's own end is in the tally.
            if member.gone && pid != self.job {
                member.report_death(pid, journal);
            }
            member.report_losses(pid, journal);
        }
        self.by_pid.retain(|_, member| !member.gone);
        fullest
    }

    /// How many driver calls each process has made, or `None` if one is in the middle of one.
    pub fn driver_calls(&self) -> Option<Vec<(ProcessId, u64)>> {
        let calls =
            self.by_pid.values().filter_map(|member| Some((member.id, member.ring.as_ref()?.driver_calls())));
        calls.filter(|(_, calls)| *calls != Some(0)).map(|(id, calls)| Some((id, calls?))).collect()
    }

    /// Samples one forked child's private memory, since the kernel walks its page tables to answer.
    pub fn sample_host_memory(&mut self, journal: &mut Journal) {
        let now = Instant::now();
        let is_child = |member: &Member| {
            let process = &journal.ledger.processes[member.id as usize];
            process.about.parent.is_some() && process.backwards == 0 && process.driver.contexts.is_empty()
        };
        let children = self.by_pid.values().filter(|member| is_child(member)).count() as u32;
        let due =
            self.by_pid.iter_mut().filter(|(_, member)| is_child(member) && member.next_host_sample <= now);
        let Some((&pid, member)) = due.min_by_key(|(_, member)| member.next_host_sample) else { return };
        let memory = process::memory(pid).filter(|memory| memory.anonymous_bytes > 0);
        // A young worker is watched closely, since it may live for less than a second.
        let age = journal.ledger.now.seconds_since(journal.ledger.processes[member.id as usize].started);
        let affordable = now.elapsed() * children * if age < 3.0 { 4 } else { 100 };
        member.next_host_sample =
            now + affordable.max(Duration::from_secs_f64((age / 10.0).clamp(0.02, 30.0)));
        if let Some(memory) = memory {
            journal.record(Record::HostMemory(
                member.id,
                HostMemory { anonymous: memory.anonymous_bytes, private: memory.private_dirty_bytes },
            ));
        }
    }

    pub fn request(&self, pid: u32, tasks: u32) {
        if let Some(ring) = self.by_pid.get(&pid).and_then(|member| member.ring.as_ref()) {
            ring.request(tasks);
        }
    }
}

fn is_launcher(pid: u32) -> bool {
    process::command(pid).is_some_and(|command| process::is_launcher(&command))
}

impl Member {
    fn check(&mut self, pid: u32) {
        self.checked = Instant::now();
        let same_program = |(then, now): (&Stat, Stat)| {
            // A process that hides itself from ptrace shows a stack address of 0.
            let has_execed =
                self.ring.is_some() && now.start_stack != 0 && now.start_stack != then.start_stack;
            !now.zombie && now.start_time == then.start_time && !has_execed
        };
        self.gone |= !self.stat.as_ref().zip(process::stat(pid)).is_some_and(same_program);
    }

    fn begin(&mut self, round: Round) -> u64 {
        self.ring.as_ref().map_or(0, |ring| self.backlog.begin(round, ring, self.gone))
    }

    /// When its next run of events ends, or else when it exited. An exit at an unknown time comes last.
    fn next_time(&mut self, journal: &Journal) -> Option<Time> {
        let ring = self.ring.as_ref();
        let exited = || ring.and_then(Ring::exited_at).map_or(Time(u64::MAX), |at| journal.time(at));
        ring.and_then(|ring| self.backlog.next_time(ring, self.gone)).or_else(|| self.gone.then(exited))
    }

    /// If that gives it a run after its last one, returns when the run ends.
    fn make_room(&mut self) -> Option<Time> {
        let ring = self.ring.as_ref().filter(|_| !self.gone)?;
        let had_run = self.backlog.has_run();
        self.backlog.make_room(ring, false);
        self.backlog.next_time(ring, false).filter(|_| !had_run)
    }

    fn report_death(&self, pid: u32, journal: &mut Journal) {
        let signal = deaths::fatal_signal(pid, self.exit_signal.as_ref());
        let own_status = || self.ring.as_ref()?.status().map(i32::from);
        if let Some(status) = signal.map(|signal| 128 + signal).or_else(own_status) {
            journal.record(Record::Status(self.id, status));
        }
        let Some(signal) = signal else { return };
        let (ledger, name) = (&journal.ledger, deaths::signal_name(signal));
        let process = &ledger.processes[self.id as usize];
        // `fit` kills processes itself, and judges for itself which kills are failures.
        let is_simulated = ledger.job.as_ref().is_some_and(|job| job.is_simulated);
        let is_killed_rank = signal == libc::SIGKILL && ledger.rank_of(process).is_some() && !is_simulated;
        if deaths::is_crash(signal) || is_killed_rank {
            let (role, seconds) = (ledger.role_of(process), ledger.now.seconds());
            journal.notice(format!("{role} (pid {pid}) died of {name} at {seconds:.1} s"));
        }
    }

    fn report_losses(&mut self, pid: u32, journal: &mut Journal) {
        let Some(ring) = &self.ring else { return };
        let lost = self.backlog.dropped.saturating_sub(self.reported_dropped);
        if lost > 0 {
            self.reported_dropped += lost;
            journal.record(Record::Dropped(self.id, lost));
        }
        if let Some(at) = ring
            .failed_at()
            .filter(|_| !std::mem::replace(&mut self.reported_failure, ring.failed_at().is_some()))
        {
            let seconds = journal.time(at).seconds();
            journal.record(Record::Gap(format!(
                "the agent in process {pid} failed and turned itself off at {seconds:.1} s; nothing later was seen there"
            )));
            // From here on it is a process like any other that is not recorded.
            self.gone = true;
            journal.record(Record::Exit(self.id));
        }
    }
}
