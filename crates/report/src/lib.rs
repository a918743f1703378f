//! The verdict as data. These types are the JSON that `run`, `report` and `explain` write, so a field
//! may be added here but never renamed or removed. What is not known is `None`.

mod capacity;
pub mod diff;
mod engine;
mod finding;
mod fit;
mod percent;
mod plan;
pub mod render;
mod text;
mod usage;

pub use capacity::{Basis, Capacity, Need, Outcome, Part, PartGroup, PartKind, Remedy};
pub use engine::{Engine, EnginePhase};
pub use finding::{Affected, Applicability, Edit, Figures, Finding, Growth, Kind, Position, Severity, Table};
pub use fit::{CardVerdict, Ending, Fit, GpuNeed, Guess, SearchTrial, Unreached, Verdict, real_name};
pub use percent::Percent;
pub use plan::{FitPlan, Mismatch, PlannedChange};
pub use text::{Bytes, Count, GIB, KIB, MIB, Numbered, Unit, printable};
pub use usage::{
    Absence, Category, DeviceReport, DeviceUse, EXITING, LineUse, Moment, OffCard, Phase, ProcessReport, Row,
    UnusedPart,
};
pub use vramscope_terms::{Device, LARGEST_CONTEXT, Location, Node, Role};

use serde::{Deserialize, Serialize};

/// The version of the JSON shape.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub format: u32,
    pub dropped_events: u64,
    /// Events are missing, so byte counts may be off.
    pub approximate: bool,
    /// Most important first.
    pub findings: Vec<Finding>,
    pub processes: Vec<ProcessReport>,
    pub devices: Vec<DeviceReport>,
    /// What could not be seen or read, a sentence each.
    pub notices: Vec<String>,
    /// Absent where the evidence is not a recording.
    pub job: Option<Job>,
    /// Something died in the text that `explain` read, whether or not for lack of memory.
    pub log_shows_crash: bool,
    /// Empty unless several nodes were joined.
    pub nodes: Vec<Node>,
    /// Only `vramscope fit` gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fit: Option<Fit>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// With secrets masked.
    pub command: Vec<String>,
    pub seconds: f64,
    /// As a shell gives it. Absent while the job runs, or if the recording was cut short.
    pub exit_status: Option<i32>,
    /// The signal that killed it, such as `SIGSEGV`.
    pub signal: Option<String>,
}

impl Job {
    /// Such as "died of SIGSEGV", if it is known to have failed.
    pub fn failure(&self) -> Option<String> {
        let status = self.exit_status.filter(|&status| status != 0)?;
        Some(
            self.signal
                .as_ref()
                .map_or(format!("failed with status {status}"), |signal| format!("died of {signal}")),
        )
    }
}

impl Default for Report {
    fn default() -> Self {
        Report {
            format: FORMAT,
            dropped_events: 0,
            approximate: false,
            findings: Vec::new(),
            processes: Vec::new(),
            devices: Vec::new(),
            notices: Vec::new(),
            job: None,
            log_shows_crash: false,
            nodes: Vec::new(),
            fit: None,
        }
    }
}

impl Report {
    /// The leak that makes this process grow on this device. No change of its size would cure that.
    pub fn leak_in(&self, process: &ProcessReport, device: Device) -> Option<&Finding> {
        let is_leak = |finding: &&Finding| {
            finding.is_alarm() && finding.growth.is_some() && finding.device == Some(device)
        };
        self.findings.iter().filter(is_leak).find(|finding| finding.is_in(process))
    }

    /// The use of a device whose need the verdict gives, or else the fullest.
    pub fn neediest(&self) -> Option<(&ProcessReport, &DeviceUse)> {
        let stated = self.findings.iter().find(|finding| finding.need.is_some());
        let uses =
            self.processes.iter().flat_map(|process| process.devices.iter().map(move |used| (process, used)));
        uses.rev().filter(|(_, used)| !used.capacity.needed_parts().is_empty()).max_by_key(
            |(process, used)| {
                let is_stated = stated.is_some_and(|it| it.is_in(process) && it.device == Some(used.device));
                (is_stated, used.device != Device::Cpu, used.capacity.needs_allocated_bytes)
            },
        )
    }

    /// The severity of the worst finding that the user has not accepted.
    pub fn worst(&self) -> Option<Severity> {
        self.findings.iter().filter(|finding| !finding.accepted).map(|finding| finding.severity).max()
    }
}
