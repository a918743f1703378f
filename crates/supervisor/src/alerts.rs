//! Diagnoses the job while it runs: to warn early, and to ask for the censuses that a finding lacks.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use vramscope_ledger::Ledger;
use vramscope_report::{Bytes, Finding, Kind};
use vramscope_wire::errand::{CENSUS, SEARCH};

use crate::members::Members;
use crate::say;

const INTERVAL: Duration = Duration::from_secs(1);
/// The wait after a diagnosis, as a multiple of what it took: while the job is young or a warning is
/// near, and otherwise.
const REST: (u32, u32) = (50, 500);
const YOUTH: Duration = Duration::from_secs(10);
const LONGEST_CENSUS_INTERVAL: Duration = Duration::from_secs(600);
const SOON_SECONDS: f64 = 3600.0;
/// Set-up can look like a fault for a moment, so a finding must last this long before it is announced.
const PERSISTENCE: Duration = Duration::from_secs(3);

pub struct Alerts {
    started: Instant,
    due: Instant,
    first_seen: HashMap<Kind, Instant>,
    announced: HashSet<Kind>,
    announced_oom: bool,
    /// By pid: when it may next be asked for a census, and the wait before that.
    censuses: HashMap<u32, (Instant, Duration)>,
}

impl Alerts {
    pub fn new() -> Alerts {
        let (first_seen, announced, censuses) = Default::default();
        // Under `fit` only a workspace is refused, which the job does without.
        let announced_oom = vramscope_fit::is_simulated();
        let started = Instant::now();
        Alerts { started, due: started + INTERVAL, first_seen, announced, announced_oom, censuses }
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

    pub fn review(&mut self, ledger: &Ledger, members: &Members) {
        let began = Instant::now();
        if began < self.due {
            return;
        }
        let findings = vramscope_wording::findings(std::slice::from_ref(ledger));
        let is_pressing = began < self.started + YOUTH
            || findings.iter().any(|finding| is_urgent(finding) && !self.announced.contains(&finding.kind));
        self.due = began + INTERVAL.max(began.elapsed() * if is_pressing { REST.0 } else { REST.1 });
        self.censuses.retain(|pid, _| members.by_pid.contains_key(pid));
        let suspects = findings.iter().filter(|finding| {
            finding.growth.is_some() || finding.holder.is_none() && finding.kind == Kind::HostGrowth
        });
        for &pid in suspects.flat_map(|finding| &finding.pids) {
            let (next, wait) = self.censuses.entry(pid).or_insert((began, INTERVAL));
            if *next <= began {
                members.request(pid, CENSUS | SEARCH);
                *wait = LONGEST_CENSUS_INTERVAL.min(*wait * 2);
                *next = began + *wait;
            }
        }
        let urgent: Vec<&Finding> = findings.iter().filter(|finding| is_urgent(finding)).collect();
        self.first_seen.retain(|kind, _| urgent.iter().any(|finding| finding.kind == *kind));
        for finding in urgent {
            if self.first_seen.entry(finding.kind).or_insert(began).elapsed() >= PERSISTENCE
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
