//! Works out why an allocation failed, and folds the failure into its cause if another finding names that.

use vramscope_capacity::Analysis;
use vramscope_ledger::{Failure, Heap, Ledger, Process, Share};
use vramscope_report::{Bytes, Device, Figures, Finding, Kind, Location, Role, Severity};
use vramscope_wire::Space;

use crate::case::{Case, counted, distinct, pids};
use crate::kinds::{
    fragmentation, grad_in_eval, oom_capacity, oom_giant_request, oom_host, oom_memory_cap,
    oom_other_processes, outside_allocator, undetermined,
};
use crate::occupancy::{Cause, Occupancy, SEGMENT_ROUNDING};

/// A failure, with its arithmetic.
pub struct Scene<'a> {
    pub process: &'a Process,
    pub failure: &'a Failure,
    pub heap: &'a Heap,
    pub device: Device,
    pub requested: u64,
    pub total: Option<u64>,
    pub free: Option<u64>,
    pub is_capped: bool,
    /// The cap, where that is what refused it and its size is known.
    pub cap: Option<u64>,
    /// The failing process's part of the device.
    pub own: Share,
    pub analysis: Analysis<'a>,
}

/// Programs catch failures on purpose: to find a batch size, or to try a faster algorithm.
pub fn was_fatal(ledger: &Ledger, process: &Process, failure: &Failure) -> bool {
    let went_on = process.backwards > failure.backwards + 1 || process.clock.ticks > failure.tick + 200;
    let keeps_failing = process.failure_count >= 8 && process.failures[0].backwards > 1;
    // A child's failure need not fail the job.
    let died_of_it =
        process.about.parent.is_some() && process.ended.is_some() && process.clock.ticks <= failure.tick + 2;
    keeps_failing || died_of_it || (!went_on && ledger.exit_status != Some(0))
}

pub fn explain(case: &Case, findings: &mut Vec<Finding>) {
    let mut scenes: Vec<Scene> =
        case.ledger.processes.iter().filter_map(|process| Scene::new(case, process)).collect();
    scenes.sort_by_key(|scene| (!scene.was_fatal(case), scene.failure.time));
    for scene in &scenes {
        let severity = if scene.was_fatal(case) { Severity::Error } else { Severity::Note };
        match (0..findings.len())
            .filter(|&index| scene.is_caused_by(&findings[index]))
            .max_by_key(|&index| findings[index].bytes)
        {
            Some(cause) if findings[cause].figures.is_some() => (),
            Some(cause) => scene.fold_into(case, &mut findings[cause], severity),
            None if severity == Severity::Note
                && findings.iter().any(|finding| finding.figures.is_some()) => {}
            None => {
                let mut finding = scene.classify(case);
                // Ranks fail alike, and the first failure says it all.
                if let Some(first) =
                    findings.iter_mut().find(|first| first.kind == finding.kind && first.figures.is_some())
                {
                    first.pids.extend(finding.pids);
                    continue;
                }
                finding.severity = severity;
                finding.details.extend((severity == Severity::Note).then(|| scene.recovery()));
                findings.retain(|earlier| {
                    !(earlier.kind == finding.kind
                        && earlier.device == finding.device
                        && earlier.severity <= severity)
                });
                findings.push(finding);
            }
        }
    }
}

impl<'a> Scene<'a> {
    fn new(case: &Case<'a>, process: &'a Process) -> Option<Scene<'a>> {
        let failure = process.failures.last()?;
        let heap = &process.heaps[failure.heap];
        let device = case.ledger.device_of(heap);
        let total = failure.oom.total.or(device.total);
        let own = failure
            .split
            .shares
            .iter()
            .find(|share| share.process == process.id)
            .cloned()
            .unwrap_or_default();
        // The allocator also refuses by itself when it runs out of addresses, or a custom pool does. A cap
        // that had room for the request was then not the reason.
        let has_addresses_limit = undetermined::limits_addresses(process);
        let was_at_cap = |cap: u64| {
            failure.reserved + failure.oom.requested + SEGMENT_ROUNDING > cap
                && total.is_none_or(|total| cap < total)
        };
        let is_capped = failure.oom.capped && failure.allowed.map_or(!has_addresses_limit, was_at_cap);
        Some(Scene {
            process,
            failure,
            heap,
            device: device.device,
            requested: failure.oom.requested,
            total,
            free: failure.oom.free.or(total.map(|total| total.saturating_sub(failure.split.used))),
            is_capped,
            cap: failure.allowed.filter(|_| is_capped),
            analysis: Analysis::new(case.ledger, process, failure.heap, Some(failure)),
            own,
        })
    }

    fn was_fatal(&self, case: &Case) -> bool {
        was_fatal(case.ledger, self.process, self.failure)
    }

    fn recovery(&self) -> String {
        format!("the job caught this and went on ({} in all)", counted(self.process.failure_count, "failure"))
    }

    /// The peak of live tensors that the job was heading for from here.
    pub fn needs(&self) -> u64 {
        self.failure.live + self.analysis.still_to_come().max(self.requested)
    }

    /// The most that the allocator could have had, with everything else where it was.
    pub fn room(&self) -> u64 {
        let within_reach = self.failure.reserved + self.free.unwrap_or(0);
        // Of a cap whose size was not seen, it is known only that this request passed it.
        let cap = self
            .cap
            .or(self.is_capped.then_some(self.failure.reserved + self.requested - self.requested.min(1)));
        cap.map_or(within_reach, |cap| cap.min(within_reach))
    }

    fn occupancy(&self) -> Occupancy {
        Occupancy {
            request: self.requested,
            total: self.total,
            free: self.free,
            live: self.failure.live,
            needs: Some(self.needs()),
            idle: Some(self.idle()),
            limit: self.cap,
            was_capped: Some(self.is_capped),
            context: Some(self.own.context),
            outside: Some(self.own.libraries.values().sum::<u64>() + self.own.unexplained),
            others: self.others(),
            ..Occupancy::default()
        }
    }

    /// How much more room it needed.
    pub fn shortfall(&self) -> u64 {
        let room = if self.is_capped {
            self.cap.map(|cap| cap.saturating_sub(self.failure.reserved))
        } else {
            self.free
        };
        self.requested.saturating_sub(room.unwrap_or(0)).max(1)
    }

    pub fn idle(&self) -> u64 {
        self.failure.reserved.saturating_sub(self.failure.live)
    }

    /// What other processes held. They are no part of a cap's refusal.
    pub fn others(&self) -> u64 {
        let split = &self.failure.split;
        let recorded: u64 = self.failure.neighbours.iter().map(|neighbour| neighbour.share.total()).sum();
        let all = recorded + split.others.iter().filter_map(|other| other.bytes).sum::<u64>() + split.hidden;
        if self.is_capped { 0 } else { all }
    }

    pub fn live_as(&self, role: Role) -> u64 {
        self.failure.accounts.iter().filter(|account| account.role == role).map(|account| account.bytes).sum()
    }

    /// Whether the request would have fitted without the memory that `finding` is about.
    fn is_caused_by(&self, finding: &Finding) -> bool {
        let bytes = finding.bytes.unwrap_or(0);
        let counts_towards_cap = match finding.kind {
            Kind::StrayContext | Kind::OutsideAllocator | Kind::IpcProducerExit => false,
            Kind::GraphRetained | Kind::TensorAccumulation | Kind::ReferenceCycle | Kind::ViewPinsStorage => {
                true
            }
            Kind::ExceptionPinsFrames | Kind::StaleReference | Kind::IpcHeld | Kind::HostGrowth => true,
            _ => return false,
        };
        let is_own = self.process.about.pid.is_none_or(|pid| finding.pids.contains(&pid));
        let was_in_the_way = !self.is_capped || (is_own && counts_towards_cap);
        // A failure settles the doubt that made it a note, if it is a large part of what was there.
        // On the host it has nowhere to be moved to, so there a request as large as all of it is the trouble.
        let is_outweighed = self.device == Device::Cpu && self.failure.oom.requested >= bytes;
        let is_credible = finding.is_alarm()
            || (bytes * 4 >= self.failure.live && finding.saves_bytes.is_some() && !is_outweighed);
        // The need is only a projection, so a cause has to cover no more than half of what it lacks.
        let lacking = self.shortfall().max(self.needs().saturating_sub(self.room()) / 2);
        finding.device == Some(self.device) && was_in_the_way && is_credible && bytes >= lacking
    }

    fn fold_into(&self, case: &Case, cause: &mut Finding, severity: Severity) {
        cause.severity = cause.severity.max(severity);
        cause.summary += &format!(", and {}", self.headline(case));
        cause.details.push(self.arithmetic());
        cause.figures = Some(self.figures());
        cause.locations =
            distinct(std::mem::take(&mut cause.locations).into_iter().map(Some).chain([self.location(case)]));
    }

    fn classify(&self, case: &Case) -> Finding {
        if !matches!(self.failure.oom.space, Space::Gpu(_)) {
            return oom_host::finding(case, self);
        }
        let occupancy = self.occupancy();
        let unless_evaluating = |finding: fn(&Case, &Scene) -> Finding| {
            grad_in_eval::at_failure(case, self).unwrap_or_else(|| finding(case, self))
        };
        match occupancy.cause() {
            Cause::GiantRequest => oom_giant_request::finding(case, self, occupancy.whole()),
            Cause::OtherProcesses | Cause::StrayContexts | Cause::Foreign => {
                oom_other_processes::finding(case, self)
            }
            Cause::OutsideAllocator => outside_allocator::at_failure(case, self),
            Cause::Fragmentation | Cause::GraphPools => fragmentation::at_failure(case, self),
            Cause::RoomLeft => undetermined::finding(case, self),
            Cause::Cap => unless_evaluating(oom_memory_cap::finding),
            Cause::Capacity | Cause::TooFewFigures => unless_evaluating(oom_capacity::finding),
        }
    }

    /// Such as "rank 0 ran out of memory in step 2".
    pub fn headline(&self, case: &Case) -> String {
        let steps = self
            .process
            .steps(&case.ledger.code)
            .filter(|_| self.process.backwards > 1)
            .unwrap_or(self.process.backwards);
        let done = (self.failure.backwards * steps).checked_div(self.process.backwards);
        let after_backward = self.failure.oom.in_backward
            || case.ledger.code.passes_through(self.failure.stack, "torch/optim/");
        let step = done
            .map_or(String::new(), |done| format!(" in step {}", (done + u64::from(!after_backward)).max(1)));
        format!("{} ran out of memory{step}", case.role(self.process))
    }

    pub fn location(&self, case: &Case) -> Option<Location> {
        let asker =
            self.failure.oom.library.as_ref().map_or("asked".into(), |library| format!("{library} asked"));
        let what = if self.requested == 0 { "a context".into() } else { Bytes(self.requested).to_string() };
        let pass = if self.failure.oom.in_backward { ", in the backward pass" } else { "" };
        case.blame(self.failure.stack, format!("{asker} for {what} here{pass}, and failed"))
    }

    pub fn arithmetic(&self) -> String {
        let libraries = self.own.libraries.values().sum::<u64>();
        let in_job =
            self.failure.neighbours.iter().map(|other| other.share.total()).sum::<u64>().min(self.others());
        let tensors = [(self.failure.live, "live"), (self.idle(), "idle cache")];
        let outside = [
            (self.own.context, "context"),
            (libraries, "libraries"),
            (self.own.unexplained, "unexplained"),
            (in_job, "the job's other processes"),
            (self.others() - in_job, "other processes"),
        ];
        let (whole, parts) = match (self.cap, self.total) {
            (Some(cap), _) => (format!("of the {} allowed", Bytes(cap)), tensors.to_vec()),
            (None, Some(total)) => (
                format!("of {}", Bytes(total)),
                [&tensors[..], &outside, &[(self.free.unwrap_or(0), "free")]].concat(),
            ),
            (None, None) => ("at the failure".into(), tensors.to_vec()),
        };
        let parts: Vec<String> = parts
            .iter()
            .filter(|(bytes, name)| *bytes > 0 || *name == "live")
            .map(|(bytes, name)| format!("{} {name}", Bytes(*bytes)))
            .collect();
        format!("{whole}: {}", parts.join(", "))
    }

    fn figures(&self) -> Figures {
        Figures {
            requested_bytes: Some(self.requested).filter(|&bytes| bytes > 0),
            total_bytes: self.total,
            allocated_bytes: Some(self.failure.live),
            reserved_bytes: Some(self.failure.reserved).filter(|_| self.device != Device::Cpu),
            free_bytes: self.free,
            limit_bytes: self.cap,
        }
    }

    /// What every out-of-memory finding has. `why` follows the headline, and `bytes` is what was in the way.
    pub fn finding(&self, case: &Case, kind: Kind, why: &str, bytes: u64) -> Finding {
        Finding {
            device: Some(self.device),
            bytes: Some(bytes),
            locations: distinct([self.location(case), case.caller(self.failure.stack)]),
            figures: Some(self.figures()),
            details: vec![self.arithmetic()],
            pids: pids(&[self.process]),
            ..Finding::new(kind, Severity::Error, format!("{}{why}", self.headline(case)))
        }
    }
}
