//! The supervisor's loop.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vramscope_ledger::Ledger;
use vramscope_recording::Record;
use vramscope_report::Numbered;
use vramscope_wire::task::CENSUS;
use vramscope_wire::{Detail, Ring, handshake};

use super::{deaths, launch, signals, symbols};
use crate::alerts::Alerts;
use crate::journal::Journal;
use crate::members::Members;
use crate::requests::Requests;
use crate::sampler::Sampler;
use crate::wakeup::Wakeup;

const TICK: Duration = Duration::from_millis(10);
const LONG_TICK: Duration = Duration::from_millis(50);
/// Each tick finds the processor's caches cold, so a settled job's events are best taken many at a time.
const LONGEST_TICK: Duration = Duration::from_millis(125);
const SHORT_TICK: Duration = Duration::from_millis(1);
/// With this many words in one ring after a tick, waiting another could fill that ring.
const BUSY: u64 = Ring::WORDS / 8;
/// If a long tick brought no ring this many words, the longest will not be busy.
const FEW: u64 = BUSY * LONG_TICK.as_millis() as u64 / LONGEST_TICK.as_millis() as u64;
/// A job has settled when for this long it has only repeated its steps: no process has come or gone, and the
/// driver has not been called. Waking costs as much as a thousand events, so it is then watched less closely.
const SETTLING: Duration = Duration::from_secs(3);

pub struct Recorder {
    pub journal: Journal,
    pub members: Members,
    sampler: Result<Sampler, String>,
    requests: Requests,
    pub alerts: Alerts,
    wakeup: Wakeup,
    settles_at: Instant,
}

impl Recorder {
    pub fn new(mut journal: Journal, rings: handshake::Listener, run: &str, job: u32) -> Recorder {
        // Each live process costs a descriptor. The job has started, so its own limits stay as they were.
        for resource in [Resource::Nofile, Resource::Cpu] {
            let most = getrlimit(resource).maximum;
            let _ = setrlimit(resource, Rlimit { current: most, maximum: most });
        }
        let wakeup = Wakeup::new();
        Recorder {
            requests: Requests::listen(run, wakeup.clone()),
            sampler: Sampler::start(&mut journal, wakeup.clone()),
            journal,
            members: Members::new(rings, job),
            alerts: Alerts::new(),
            wakeup,
            settles_at: Instant::now() + SETTLING,
        }
    }

    pub fn record(mut self, job: &mut Child, program: &OsStr) -> Ledger {
        let kills_before = deaths::kills_for_memory();
        let status = loop {
            if let Some(status) = job.try_wait().transpose() {
                break status;
            }
            self.turn();
        };
        signals::job_has_ended();
        self.conclude(|recorder| recorder.blind_spot(program).into_iter().collect());
        if let Ok(status) = status {
            if !status.success() && deaths::kills_for_memory() > kills_before {
                self.journal.notice(
                    "while the job ran, the kernel killed a process of its control group for want of RAM"
                        .into(),
                );
            }
            if let Some(signal) = status.signal() {
                self.journal.record(Record::Killed(deaths::signal_name(signal)));
            }
            self.journal.record(Record::End(signals::shell_status(status)));
        }
        self.journal.finish()
    }

    /// Takes in what has happened, and then sleeps a little.
    pub fn turn(&mut self) {
        let fullest = self.tick();
        self.alerts.review(&mut self.journal, &self.members);
        self.members.sample_host_memory(&mut self.journal);
        self.journal.flush_if_due();
        let pause = match fullest {
            BUSY.. => SHORT_TICK,
            1..FEW if self.is_settled() => LONGEST_TICK,
            _ if self.is_settled() => LONG_TICK,
            _ => TICK,
        };
        self.members.wait(pause, &self.wakeup);
    }

    fn is_settled(&self) -> bool {
        Instant::now() >= self.settles_at
    }

    /// Ends the recording of a job that goes on.
    pub fn finish(mut self, notices: Vec<String>) -> Ledger {
        self.conclude(|_| notices);
        self.journal.finish()
    }

    /// Takes in the last events, and notes what was not seen.
    fn conclude(&mut self, limits: impl FnOnce(&Recorder) -> Vec<String>) {
        self.members.check_all();
        self.tick();
        for (reason, pids) in &self.members.unrecorded {
            self.journal
                .record(Record::Gap(format!("nothing was recorded in {}: {reason}", Numbered("pid", pids))));
        }
        let notices: Vec<String> = limits(self).into_iter().chain(self.journal.sources.notices()).collect();
        notices.into_iter().for_each(|notice| self.journal.notice(notice));
    }

    /// Returns how many words the fullest ring held.
    fn tick(&mut self) -> u64 {
        let (round, requests) =
            (self.sampler.as_ref().ok().and_then(Sampler::answer), self.requests.arrivals());
        let (live_before, mut failed) = (self.members.by_pid.len(), false);
        let mut used_driver = false;
        let watch = &mut |process, detail: &Detail| {
            failed |= matches!(detail, Detail::Oom(_));
            used_driver |= matches!(detail, Detail::Driver(_));
            self.requests.watch(process, detail);
        };
        self.members.admit(&mut self.journal, watch);
        let fullest = self.members.drain(&mut self.journal, watch);
        if used_driver || fullest >= BUSY || self.members.by_pid.len() != live_before {
            self.settles_at = Instant::now() + SETTLING;
        }
        let is_settled = self.is_settled();
        if let Ok(sampler) = &mut self.sampler {
            sampler.advance(round, is_settled, &self.members, &mut self.journal);
        }
        self.requests.answer(requests, &mut self.journal, &self.members);
        let ledger = &self.journal.ledger;
        if failed {
            self.alerts.announce_oom(ledger);
        }
        if self.members.by_pid.len() < live_before {
            // A sender may have gone. Who holds what it sent can be seen only while they do.
            for (&pid, member) in &self.members.by_pid {
                if ledger.processes[member.id as usize]
                    .driver
                    .stranded
                    .iter()
                    .any(|stranded| stranded.until.is_none())
                {
                    self.members.request(pid, CENSUS);
                }
            }
        }
        fullest
    }

    /// The one thing that most limited what could be seen.
    fn blind_spot(&self, program: &OsStr) -> Option<String> {
        let processes = &self.journal.ledger.processes;
        if processes.iter().all(|process| process.heaps.is_empty() && process.driver.contexts.is_empty()) {
            if !self.members.unrecorded.is_empty() {
                return None;
            }
            return Some(match launch::resolve(program).filter(|path| symbols::is_static(path)) {
                Some(path) => format!(
                    "nothing was seen: {} is statically linked, so the agent cannot be loaded into it",
                    path.display()
                ),
                None => {
                    "nothing was seen: no process made a PyTorch tensor or used CUDA with the agent loaded"
                        .into()
                }
            });
        }
        let used_gpu = processes.iter().any(|process| !process.driver.contexts.is_empty());
        let unseen = if used_gpu {
            "the cost of contexts and of other processes was not seen"
        } else {
            "only CPU tensors were seen"
        };
        self.sampler.as_ref().err().map(|reason| format!("{unseen}: {reason}"))
    }
}
