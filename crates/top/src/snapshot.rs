//! The machine at one moment. These types are the JSON of `vramscope top`, so a field may be added here
//! but never renamed or removed. What is not known is `None`.

use std::sync::Arc;

use serde::Serialize;
use vramscope_report::{Category, Device, Finding, MIB, Row};

use crate::observe::{Identity, Member};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Snapshot {
    pub format: u32,
    pub driver_version: Option<String>,
    pub devices: Vec<GpuUse>,
    /// Of the recorded jobs, so far.
    pub findings: Vec<Finding>,
    /// What could not be seen, a sentence each.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct GpuUse {
    pub device: Device,
    pub name: String,
    pub uuid: Option<String>,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// Used, but charged to none of `processes`.
    pub unlisted_bytes: Option<u64>,
    /// Largest first.
    pub processes: Vec<ProcessUse>,
    /// A MIG card's instances, which share no memory. Any other card has none.
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Instance {
    /// nvidia-smi's "MIG Dev".
    pub number: u32,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
}

/// One process on one GPU.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessUse {
    /// In this PID namespace, unless the process is marked as not visible.
    pub pid: u32,
    pub ppid: Option<u32>,
    pub user: Option<String>,
    /// The script or program, without its arguments, which may hold secrets.
    pub name: Option<String>,
    pub rank: Option<u32>,
    pub role: Option<String>,
    #[serde(skip)]
    pub(crate) kind: ProcessKind,
    pub bytes: Option<u64>,
    /// The MIG instance that it is on.
    pub instance: Option<u32>,
    pub marks: Vec<Mark>,
    pub recorded: bool,
    /// What a recorded process's memory is, at its supervisor's last sample.
    pub rows: Vec<Row>,
    /// Mapped from other processes by IPC, and charged to them.
    pub imported_bytes: Option<u64>,
    /// PyTorch counts it, but its pages are unmapped, so it is no part of `bytes`.
    pub asleep_bytes: Option<u64>,
    #[serde(skip)]
    pub(crate) identity: Option<Arc<Identity>>,
    #[serde(skip)]
    pub(crate) member: Option<Member>,
}

/// A process's part in its job. `role` says the same in words, with numbers and names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ProcessKind {
    Main,
    Launcher,
    Rank,
    LoaderWorker,
    Worker,
    /// Any other program that a recorded job has started.
    Other,
    #[default]
    Unknown,
}

/// Something that nvidia-smi shows but does not explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mark {
    StrayContext,
    LikelyStrayContext,
    PeerMapping,
    Orphan,
    NotVisible,
}

impl Mark {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Mark::StrayContext => "stray context",
            Mark::LikelyStrayContext => "stray context?",
            Mark::PeerMapping => "peer mapping",
            Mark::Orphan => "orphan",
            Mark::NotVisible => "not visible",
        }
    }

    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Mark::StrayContext => "It has a context here but does its work elsewhere.",
            Mark::LikelyStrayContext => {
                "It holds more on another GPU, and a sibling works on this one. `vramscope run` would \
                 confirm it and name the line."
            }
            Mark::PeerMapping => {
                "No context and no cost: most likely it maps a peer's buffers here, as NCCL does."
            }
            Mark::Orphan => "A worker that outlived its parent. Its memory returns when it exits.",
            Mark::NotVisible => {
                "The PID is not one of ours: it is the host's number for a process in this or another \
                 container, or /proc hides it."
            }
        }
    }
}

impl Snapshot {
    /// Every process, once for each GPU that it is on.
    pub(crate) fn uses(&self) -> impl Iterator<Item = (&GpuUse, &ProcessUse)> {
        self.devices.iter().flat_map(|gpu| gpu.processes.iter().map(move |process| (gpu, process)))
    }

    pub(crate) fn uses_of(&self, pid: u32) -> impl Iterator<Item = (&GpuUse, &ProcessUse)> {
        self.uses().filter(move |(_, process)| process.pid == pid)
    }
}

impl GpuUse {
    /// The unlisted memory, if it is more than the driver's own bookkeeping, a few MiB for each process.
    pub(crate) fn hidden_bytes(&self) -> Option<u64> {
        self.unlisted_bytes.filter(|&bytes| bytes > (32 + 16 * self.processes.len() as u64) * MIB)
    }
}

impl ProcessUse {
    pub(crate) fn bytes_in(&self, category: Category) -> u64 {
        self.rows.iter().filter(|row| row.category == category).map(|row| row.bytes).sum()
    }

    pub(crate) fn recorded_bytes(&self) -> u64 {
        self.rows.iter().map(|row| row.bytes).sum()
    }

    /// "rank 1, train.py, pid 4021"
    pub(crate) fn title(&self) -> String {
        title(self.pid, self.role.as_deref(), self.name.as_deref())
    }
}

pub(crate) fn title(pid: u32, role: Option<&str>, name: Option<&str>) -> String {
    let pid = format!("pid {pid}");
    [role, name, Some(&pid)].into_iter().flatten().collect::<Vec<_>>().join(", ")
}
