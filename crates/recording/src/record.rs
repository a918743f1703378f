//! What a recording holds. Add fields with defaults, and never rename one.

use serde::{Deserialize, Serialize};
use vramscope_wire::Event;
use vramscope_wire::files::Folder;

/// Since the job started, in tenths of a millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    #[inline]
    pub fn from_nanos(nanos: u64) -> Time {
        Time(nanos / 100_000)
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / 10_000.0
    }

    pub fn seconds_since(self, earlier: Time) -> f64 {
        Time(self.0.saturating_sub(earlier.0)).seconds()
    }
}

/// Counts up from 0 in the order of [`Record::Process`]. Unlike a pid it is never reused.
pub type ProcessId = u32;

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Event(Time, ProcessId, Event),
    Record(Time, Box<Record>),
}

impl Entry {
    pub fn record(time: Time, record: Record) -> Entry {
        Entry::Record(time, Box::new(record))
    }

    /// Empties a list, more quickly than `Vec::clear`, which makes a call for each entry though few own anything.
    pub fn clear(entries: &mut Vec<Entry>) {
        for entry in entries.drain(..) {
            if let Entry::Event(_, _, Event::Alloc(_) | Event::Free { .. } | Event::Saved { .. }) = entry {
                std::mem::forget(entry);
            }
        }
    }

    #[inline]
    pub fn time(&self) -> Time {
        match self {
            Entry::Event(time, ..) | Entry::Record(time, _) => *time,
        }
    }
}

/// What the supervisor saw for itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Job(Job),
    Gpu(Gpu),
    Process(Process),
    Exit(ProcessId),
    /// The status of a process that has ended, as a shell gives it. It is missing where that could not be found out.
    Status(ProcessId, i32),
    /// So many more of its events were lost, at this point in their order.
    Dropped(ProcessId, u64),
    /// Its events so far only set out what was there before its history begins, as in a snapshot.
    Baseline(ProcessId),
    /// From a snapshot: so much of the cache of its GPU of this ordinal lies between live blocks.
    #[serde(rename = "Splinters")]
    CacheBetweenBlocks {
        process: ProcessId,
        device: u8,
        bytes: u64,
    },
    Sample(Sample),
    HostMemory(ProcessId, HostMemory),
    /// Consecutive lines of a source file.
    Source {
        file: String,
        first_line: u32,
        text: String,
    },
    /// Some process may run another text of this file than was recorded, so none of it may be quoted.
    SourceInDoubt(String),
    Notice(String),
    /// A notice that some of the job was not recorded, where the events that were lost cannot be counted.
    Gap(String),
    /// The name of the signal that killed the job. It comes just before the end.
    Killed(String),
    /// The job's exit status, as a shell gives it.
    End(i32),
    /// More folders of installed code. They come before any function that is in them. Recordings of the first
    /// release have no such record.
    Installed(Vec<Folder>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// With secrets masked.
    pub command: Vec<String>,
    pub host: String,
    pub started_unix_micros: u64,
    pub recorder_version: String,
    /// What the parts of one job have in common. Absent for a job with a single part.
    pub shared_id: Option<String>,
    pub node: Option<u32>,
    pub nodes: Option<u32>,
    /// How often torchrun or Slurm had started it before.
    pub restart: u32,
    /// It ran under `fit`, whose GPUs let a job take more than they have.
    pub is_simulated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// nvidia-smi's.
    pub index: u32,
    pub uuid: String,
    pub name: Option<String>,
    pub total: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: Option<u32>,
    /// Its nearest recorded ancestor.
    pub parent: Option<ProcessId>,
    pub name: String,
    /// torchrun or its like.
    pub is_launcher: bool,
}

/// NVML's figures for one GPU, at a moment when no recorded process was moving memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub gpu: u32,
    pub used: Option<u64>,
    pub processes: Vec<Listed>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    /// As NVML gives it, which may be the host's number for it.
    pub pid: u32,
    pub process: Option<ProcessId>,
    pub name: Option<String>,
    pub bytes: Option<u64>,
    /// Which instance of a MIG card it is on.
    pub instance: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostMemory {
    pub anonymous: u64,
    /// Written pages that no other process shares.
    pub private: u64,
}
