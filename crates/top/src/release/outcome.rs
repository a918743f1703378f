//! What a release did. These types are the JSON of `vramscope release`.

use crate::control::Released;
use serde::Serialize;
use vramscope_report::{Category, Device, Row};

use crate::view::detail::line_label;
use crate::{GpuUse, Mark, ProcessUse, Snapshot};

const HOLDERS_SHOWN: usize = 5;

#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub format: u32,
    pub returned_bytes: Option<u64>,
    pub processes: Vec<ProcessOutcome>,
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ProcessOutcome {
    pub pid: u32,
    pub name: Option<String>,
    pub role: Option<String>,
    pub recorded: bool,
    /// Why nothing was released, if so.
    pub refusal: Option<String>,
    pub devices: Vec<DeviceOutcome>,
}

/// NVML's figures for one process on one GPU.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceOutcome {
    pub device: Device,
    pub before_bytes: Option<u64>,
    pub after_bytes: Option<u64>,
    /// Zero if the process refused, or has meanwhile taken more than it gave.
    pub returned_bytes: Option<u64>,
    /// Largest first.
    pub remaining: Vec<Remainder>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Remainder {
    pub category: Category,
    pub bytes: u64,
    pub reason: String,
    /// For live tensors: the largest holders, or failing those the lines that allocated them.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    pub holder: String,
    pub bytes: u64,
}

impl ProcessOutcome {
    pub(super) fn new(
        process: &ProcessUse,
        answer: Option<Released>,
        has_exited: bool,
        before: &Snapshot,
        after: &Snapshot,
    ) -> Self {
        let refusal = match &answer {
            _ if has_exited => Some("it has exited".into()),
            Some(answer) => answer.refusal.clone(),
            None if process.marks.contains(&Mark::NotVisible) => Some("it is not visible from here".into()),
            None if process.identity.as_ref().is_some_and(|who| who.lasting.is_another_users) => {
                Some("it belongs to another user".into())
            }
            None => Some("it is not recorded".into()),
        };
        let answer = answer.unwrap_or_default();
        let on_gpu = |(gpu, earlier): (&GpuUse, &ProcessUse)| {
            let later = after
                .uses_of(process.pid)
                .find(|(same, _)| same.device == gpu.device)
                .map(|(_, later)| later);
            let after_bytes = if has_exited { Some(0) } else { later.and_then(|later| later.bytes) };
            let fall = earlier.bytes.zip(after_bytes).map(|(before, after)| before.saturating_sub(after));
            let rows =
                later.iter().flat_map(|later| &later.rows).filter(|row| row.bytes > 0 && refusal.is_none());
            let mut remaining: Vec<_> = rows.map(|row| Remainder::new(row, gpu.device, &answer)).collect();
            remaining.sort_by_key(|remainder| std::cmp::Reverse(remainder.bytes));
            DeviceOutcome {
                device: gpu.device,
                before_bytes: earlier.bytes,
                after_bytes,
                returned_bytes: if refusal.is_some() { Some(0) } else { fall },
                remaining,
            }
        };
        ProcessOutcome {
            pid: process.pid,
            name: process.name.clone(),
            role: process.role.clone(),
            recorded: process.recorded,
            devices: before.uses_of(process.pid).map(on_gpu).collect(),
            refusal,
        }
    }
}

impl Remainder {
    fn new(row: &Row, device: Device, answer: &Released) -> Self {
        let reason = match row.category {
            Category::Context => "only exit frees a context".into(),
            Category::Library => {
                format!("{} keeps it, outside PyTorch's cache", row.name.as_deref().unwrap_or("a library"))
            }
            Category::Tensors => "the program still refers to them".into(),
            Category::IdleCache => "in segments that live tensors or graphs pin, or taken again".into(),
            Category::Ipc => "freed once every process that shares it has dropped it".into(),
            Category::OtherProcesses | Category::Unexplained => {
                "taken by a route that is not recorded".into()
            }
        };
        let named =
            answer.holders.iter().filter(|held| held.device == device && row.category == Category::Tensors);
        let mut holders: Vec<_> =
            named.map(|held| Holder { holder: held.holder.clone(), bytes: held.bytes }).collect();
        if holders.is_empty() {
            let allocated = |line| format!("allocated at {}", line_label(line));
            holders
                .extend(row.lines.iter().map(|line| Holder { holder: allocated(line), bytes: line.bytes }));
        }
        holders.truncate(HOLDERS_SHOWN);
        Remainder { category: row.category, bytes: row.bytes, reason, holders }
    }
}
