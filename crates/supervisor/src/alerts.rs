//! Diagnoses the job while it runs: to warn early, and to ask for the censuses that a finding lacks.
//!
//! Diagnosis works on a copy of the ledger in a thread of its own, so the recorder goes on taking events.

use std::collections::{HashMap, HashSet};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use vramscope_ledger::Ledger;
use vramscope_report::{Bytes, Finding, Kind};
use vramscope_wire::task::{CENSUS, SEARCH};

use crate::journal::Journal;
use crate::members::Members;
use crate::say;

const INTERVAL: Duration = Duration::from_secs(1);
/// The wait after a diagnosis, as a multiple of what it took: while the job is young or a warning is
/// near, and otherwise.
const PRESSING_REST: u32 = 50;
const USUAL_REST: u32 = 500;
/// A diagnosis makes the ledger learn a repeated step again, and such a step shows nothing new.
const DELAY_WHILE_FOLDING: Duration = Duration::from_secs(10);
const AFTER_A_PANIC: Duration = Duration::from_secs(24 * 3600);
const YOUTH: Duration = Duration::from_secs(10);
const LONGEST_CENSUS_INTERVAL: Duration = Duration::from_secs(600);
const SOON_SECONDS: f64 = 3600.0;
/// Set-up can look like a fault for a moment, so a finding must last this long before it is announced.
const PERSISTENCE: Duration = Duration::from_secs(3);

pub struct Alerts {
    started: Instant,
    due: Instant,
    /// The job is young, or a warning is near.
    is_pressing: bool,
    /// The diagnosis that is under way. It gives its findings and the time that it took.
    running: Option<JoinHandle<(Vec<Finding>, Duration)>>,
    first_seen: HashMap<Kind, Instant>,
    announced: HashSet<Kind>,
    announced_oom: bool,
    /// By pid: when it may next be asked for a census, and the wait before that.
    censuses: HashMap<u32, (Instant, Duration)>,
}

impl Alerts {
    pub fn new() -> Alerts {
        let (first_seen, announced, announced_oom, censuses) = Default::default();
        let started = Instant::now();
        Alerts {
            started,
            due: started + INTERVAL,
            is_pressing: true,
            running: None,
            first_seen,
            announced,
            announced_oom,
            censuses,
        }
    }

    pub fn ignore_oom(&mut self) {
        self.announced_oom = true;
    }

    pub fn announce_oom(&mut self, ledger: &Ledger) {
        let failed = ledger.processes.iter().find_map(|process| Some((process, process.failures.first()?)));
        if let Some((process, failure)) = failed.filter(|_| !std::mem::replace(&mut self.announced_oom, true))
        {
            let device = ledger.device_of(&process.heaps[failure.heap]).device;
            let place = ledger
                .code
                .blame(failure.stack)
                .map_or(String::new(), |at| format!(" at {}:{}", at.file, at.line));
            let request = if failure.oom.requested == 0 {
                "a context".into()
            } else {
                Bytes(failure.oom.requested).to_string()
            };
            say(format_args!(
                "warning: {} is out of memory on {device}, asking for {request}{place}",
                ledger.role_of(process)
            ));
        }
    }

    pub fn review(&mut self, journal: &mut Journal, members: &Members) {
        let may_wait = journal.is_folding() && !self.is_pressing;
        let due = if may_wait { self.due + DELAY_WHILE_FOLDING } else { self.due };
        if let Some(finished) = self.running.take_if(|running| running.is_finished()) {
            match finished.join() {
                Ok((findings, took)) => self.act_on(&findings, took, members),
                // The bug has been printed, and would only be printed again.
                Err(_) => self.due += AFTER_A_PANIC,
            }
        } else if self.running.is_none() && Instant::now() >= due {
            let (began, ledger) = (Instant::now(), journal.whole_ledger().clone());
            let diagnose = move || (vramscope_wording::findings(&[ledger]), began.elapsed());
            self.due = began + INTERVAL;
            self.running = thread::Builder::new().name("diagnosis".into()).spawn(diagnose).ok();
        }
    }

    fn act_on(&mut self, findings: &[Finding], took: Duration, members: &Members) {
        let now = Instant::now();
        self.is_pressing = now < self.started + YOUTH
            || findings.iter().any(|finding| is_urgent(finding) && !self.announced.contains(&finding.kind));
        self.due = self.due.max(now + took * if self.is_pressing { PRESSING_REST } else { USUAL_REST });
        self.censuses.retain(|pid, _| members.by_pid.contains_key(pid));
        let suspects = findings.iter().filter(|finding| {
            finding.growth.is_some() || finding.holder.is_none() && finding.kind == Kind::HostGrowth
        });
        for &pid in suspects.flat_map(|finding| &finding.pids) {
            let (next, wait) = self.censuses.entry(pid).or_insert((now, INTERVAL));
            if *next <= now {
                members.request(pid, CENSUS | SEARCH);
                *wait = LONGEST_CENSUS_INTERVAL.min(*wait * 2);
                *next = now + *wait;
            }
        }
        let urgent: Vec<&Finding> = findings.iter().filter(|finding| is_urgent(finding)).collect();
        self.first_seen.retain(|kind, _| urgent.iter().any(|finding| finding.kind == *kind));
        for finding in urgent {
            if self.first_seen.entry(finding.kind).or_insert(now).elapsed() >= PERSISTENCE
                && self.announced.insert(finding.kind)
            {
                let place = finding
                    .locations
                    .first()
                    .map_or(String::new(), |at| format!(" ({}:{})", at.file, at.line));
                let so_far = if finding.growth.is_some() {
                    "; if it does not level off, the GPU will soon be full"
                } else {
                    ""
                };
                say(format_args!("warning[{}]: {}{place}{so_far}", finding.kind, finding.summary));
            }
        }
    }
}

fn is_urgent(finding: &Finding) -> bool {
    let fills_soon = finding
        .growth
        .as_ref()
        .and_then(|growth| growth.seconds_until_full)
        .is_some_and(|left| left < SOON_SECONDS);
    finding.is_alarm() && (finding.kind == Kind::StrayContext || fills_soon)
}
