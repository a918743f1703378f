//! A whole job as a Perfetto trace: counters for memory, slices for backward passes, instants for the rest.

mod schema;
mod writer;

use std::collections::HashSet;
use std::io::{self, Write};

use crate::{Owner, Timeline, What, timelines};
use vramscope_ledger::{Ledger, Process, Stack};
use vramscope_recording::{Entry, Part, Time};
use vramscope_report::{Bytes, Category, Device, Report};
use vramscope_wire::{Detail, Event};

use self::writer::{Track, Writer};

/// What the counters of all devices share.
const SLICES: usize = 32_000;
/// Above any real PID. Perfetto would merge two processes that have the same one.
const SPARE_PIDS: u32 = 1 << 23;

/// One node's place in the trace.
struct Machine<'a> {
    ledger: &'a Ledger,
    /// Its start on the job's clock.
    offset: u64,
    /// Such as " on node 3", or nothing.
    suffix: String,
    /// For each process that has anything to show.
    processes: Vec<Option<Track>>,
}

/// `report` is that of `ledgers`, and each of those came from one of `parts`.
pub fn write(to: impl Write, report: &Report, ledgers: &[Ledger], parts: &[Part]) -> io::Result<()> {
    let (mut writer, mut pids) = (Writer::new(to), HashSet::new());
    for (index, (ledger, part)) in ledgers.iter().zip(parts).enumerate() {
        let node = report.nodes.get(index);
        let suffix = node.map_or(String::new(), |node| format!(" on node {}", node.node));
        let mut describe = |process: &Process| {
            let own = process.about.pid.unwrap_or(0);
            let pid = if own > 0 && !pids.contains(&own) { own } else { SPARE_PIDS + pids.len() as u32 };
            let aside = if pid == own { String::new() } else { format!(" (pid {own})") };
            pids.insert(pid);
            writer.process(pid, &format!("{}{suffix}{aside}", ledger.role_of(process)))
        };
        let is_shown = |process: &Process| {
            !process.heaps.is_empty() || !process.driver.contexts.is_empty() || !process.marks.is_empty()
        };
        let processes =
            ledger.processes.iter().map(|process| is_shown(process).then(|| describe(process))).collect();
        let machine = Machine {
            ledger,
            offset: node.map_or(0, |node| (node.started_seconds * 1e9) as u64),
            suffix,
            processes,
        };
        let slices = (SLICES / report.devices.len().max(1)).clamp(32, 4000);
        for timeline in timelines(ledger, part, slices, crate::threads_for(1)) {
            machine.counters(&mut writer, &timeline);
        }
        machine.backward_passes(&mut writer, part);
        ledger.processes.iter().for_each(|process| machine.instants(&mut writer, process));
    }
    findings(&mut writer, report);
    writer.finish()
}

/// Each is put at the end of the job, which is when it is known.
fn findings(writer: &mut Writer<impl Write>, report: &Report) {
    let end = report.job.as_ref().map_or(0, |job| (job.seconds * 1e9) as u64);
    for finding in &report.findings {
        let name = format!("{}[{}]", finding.severity, finding.kind);
        let line = finding.locations.first().map(|at| format!("{}:{}", at.file, at.line));
        let details = [
            ("summary", Some(finding.summary.clone())),
            ("line", line),
            ("holder", finding.holder.clone()),
            ("fix", finding.fix.clone()),
        ];
        let track = writer.track(None, &name);
        writer.instant(track, end, &name, &details);
    }
}

fn label(what: &What) -> String {
    match what {
        What::Tensors { role, .. } => role.to_string(),
        What::Unsorted => "tensors, not itemised".into(),
        What::Else { category: Category::Library, name: Some(name) } => name.clone(),
        What::Else { category, .. } => category.to_string(),
    }
}

impl Machine<'_> {
    fn nanos(&self, time: Time) -> u64 {
        self.offset.saturating_add(time.0.saturating_mul(100_000))
    }

    fn counters(&self, writer: &mut Writer<impl Write>, timeline: &Timeline) {
        // The moments of one tick are set a nanosecond apart, to keep their order.
        let mut times: Vec<u64> = timeline.moments.iter().map(|moment| self.nanos(moment.time)).collect();
        (1..times.len()).for_each(|at| times[at] = times[at].max(times[at - 1].saturating_add(1)));
        let device = match self.ledger.devices[timeline.device].device {
            Device::Cpu => "CPU".into(),
            gpu => gpu.to_string(),
        };
        let group = writer.track(None, &format!("{device}{}", self.suffix));
        let track_of =
            |owner: &Owner| if let Owner::Recorded(id) = owner { Some(*id as usize) } else { None };
        let mut write = |process: Option<usize>, name: &str, bytes: &[u64]| {
            let parent = process.and_then(|id| self.processes[id]).unwrap_or(group);
            writer.counter(parent, &format!("{device}: {name}"), &times, bytes);
        };
        timeline.sums(|_| Some(())).values().for_each(|bytes| write(None, "used", bytes));
        let is_tensors = |what: &What| !matches!(what, What::Else { .. });
        for (process, bytes) in timeline.sums(|key| track_of(&key.owner).filter(|_| is_tensors(&key.what))) {
            write(Some(process), "all tensors", &bytes);
        }
        for ((process, name), bytes) in timeline.sums(|key| Some((track_of(&key.owner), label(&key.what)))) {
            write(process, &name, &bytes);
        }
    }

    fn backward_passes(&self, writer: &mut Writer<impl Write>, part: &Part) {
        let track = |(process, parent): (&Process, &Option<Track>)| {
            Some((writer.track(Some(parent.filter(|_| process.backwards > 0)?), "backward passes"), false))
        };
        let mut tracks: Vec<Option<(Track, bool)>> =
            self.ledger.processes.iter().zip(&self.processes).map(track).collect();
        Ledger::replay(part, |ledger, entry| {
            let Entry::Event(_, id, Event::Detail(detail)) = entry else { return };
            let Some(Some((track, is_open))) = tracks.get_mut(*id as usize) else { return };
            let begins = match **detail {
                Detail::Backward(_) => true,
                Detail::BackwardEnd => false,
                _ => return,
            };
            // A pass that raised has no end of its own.
            if std::mem::replace(is_open, begins) {
                writer.end(*track, self.nanos(ledger.now));
            }
            if begins {
                writer.begin(*track, self.nanos(ledger.now), "backward");
            }
        });
    }

    fn instants(&self, writer: &mut Writer<impl Write>, process: &Process) {
        let Some(track) = self.processes[process.id as usize] else { return };
        let line = |stack: Stack| {
            ("line", self.ledger.code.blame(stack).map(|at| format!("{}:{}", at.file, at.line)))
        };
        for (time, name) in &process.marks {
            writer.instant(track, self.nanos(*time), name, &[]);
        }
        for context in &process.driver.contexts {
            let name = format!("context on {}", self.ledger.devices[context.device].device);
            writer.instant(track, self.nanos(context.opened), &name, &[line(context.stack)]);
        }
        for failure in &process.failures {
            let requested = ("requested", Some(Bytes(failure.oom.requested).to_string()));
            writer.instant(
                track,
                self.nanos(failure.time),
                "out of memory",
                &[requested, line(failure.stack)],
            );
        }
    }
}
