//! nvidia-smi and other monitors.

use std::collections::BTreeSet;

use vramscope_diagnose::postmortem::smi::{
    Cell, Climb, Evidence, Imbalance, Observation, Owners, Strays, Unowned,
};
use vramscope_import::text::{Subject, System};
use vramscope_report::{Bytes, Count, Device, Finding, Growth, MIB, Table};

use super::phrases::{detailed, monitor, numbered, record, worded};
use crate::advice::{ONE_GPU_EACH, WORKERS_OFF_GPU};

const MOST_TABLE_ROWS: usize = 16;

pub fn finding(observation: &Observation) -> Finding {
    match observation {
        Observation::Climb(found, system) => climb(found, *system),
        Observation::Strays(found) => strays(found),
        Observation::Imbalance(found) => imbalance(found),
        Observation::Unowned(found, system) => unowned(found, *system),
    }
}

fn climb(climb: &Climb, system: System) -> Finding {
    let &Climb { subject: Subject { gpu, pid }, from, to, bytes_per_second, seconds_until_full, .. } = climb;
    let name = match (pid, gpu.map(Device::Gpu)) {
        (Some(pid), Some(gpu)) => format!("the memory of PID {pid} on {gpu}"),
        (Some(pid), None) => format!("the GPU memory of PID {pid}"),
        (None, Some(gpu)) => format!("the memory in use on {gpu}"),
        (None, None) => "the memory in use on the GPU".into(),
    };
    let rate = match (bytes_per_second, climb.bytes_per_sample) {
        (Some(rate), _) if rate * 60.0 >= MIB as f64 => format!(", {} a minute", Bytes((rate * 60.0) as u64)),
        (Some(rate), _) => format!(", {} an hour", Bytes((rate * 3600.0) as u64)),
        (None, Some(bytes)) => format!(", {} a sample", Bytes(bytes)),
        (None, None) => String::new(),
    };
    let details = [
        Some(format!(
            "over {} samples, of which the first fifth is left out as start-up",
            Count(climb.samples)
        )),
        seconds_until_full.map(|seconds| {
            format!("at that rate the card is full in about {:.0} minutes", (seconds / 60.0).ceil())
        }),
        Some("a monitor cannot tell tensors that leak from a cache that grows".into()),
    ];
    Finding {
        device: gpu.map(Device::Gpu),
        bytes: Some(to - from),
        pids: pid.into_iter().collect(),
        growth: Some(Growth { bytes_per_second, seconds_until_full, ..Growth::default() }),
        details: details.into_iter().flatten().collect(),
        ..worded(
            format!("{name} grows steadily from {} to {}{rate}", Bytes(from), Bytes(to)),
            record(system, ", which names what grows and its line"),
        )
    }
}

fn strays(strays: &Strays) -> Finding {
    let (device, held) = (strays.gpu.map(Device::Gpu), Bytes(strays.bytes));
    let (pids, on_gpu) =
        (numbered("PID", strays.pids.iter().copied()), device.map(|device| format!(" on {device}")));
    let finding = match strays.evidence {
        Evidence::AtHomeElsewhere { ref cells, total_bytes, gpus } => {
            let (hold, they_seem) =
                if strays.pids.len() == 1 { ("holds", "it seems") } else { ("hold", "they seem") };
            let place = on_gpu.unwrap_or(" on a second GPU".into());
            let mut finding = detailed(
                format!("{pids} {hold} {held}{place}, where {they_seem} to do no work"),
                "nvidia-smi shows only sizes; `vramscope run` names the line that opens each context",
                ONE_GPU_EACH,
            );
            finding.details.extend(
                (gpus > 1)
                    .then(|| format!("such contexts take {} on {gpus} GPUs in all", Bytes(total_bytes))),
            );
            Finding { saves_bytes: Some(total_bytes), table: matrix(cells), ..finding }
        }
        Evidence::BesideParent { parent } => detailed(
            format!("{pids} hold {held}{}, each no more than a context", on_gpu.unwrap_or_default()),
            format!(
                "they look like workers of PID {parent}, though small jobs of their own would look the same"
            ),
            WORKERS_OFF_GPU,
        ),
        Evidence::Unnumbered { count, are_ranks } => {
            let who = if count == 1 {
                "a small process holds".into()
            } else {
                format!("{count} small processes of one size hold")
            };
            let (guess, fix) = match are_ranks {
                true => (
                    "there is one for each large process of the same owner on the other GPUs, so they are probably those ranks",
                    ONE_GPU_EACH,
                ),
                false => ("they look like workers of the large process beside them", WORKERS_OFF_GPU),
            };
            Finding {
                details: vec![
                    guess.into(),
                    "`gpustat -p` or nvidia-smi gives the PIDs that would confirm it".into(),
                ],
                ..worded(format!("{who} {held}{}", on_gpu.unwrap_or_default()), fix)
            }
        }
    };
    let saves_bytes = finding.saves_bytes.or(Some(strays.bytes));
    Finding { device, bytes: Some(strays.bytes), saves_bytes, pids: strays.pids.clone(), ..finding }
}

/// MiB by process and GPU, with the strays marked.
fn matrix(cells: &[Cell]) -> Option<Table> {
    let gpus: BTreeSet<u32> = cells.iter().map(|cell| cell.gpu).collect::<Option<_>>()?;
    let pids: BTreeSet<u32> = cells.iter().map(|cell| cell.pid).collect();
    let text = |pid, gpu| match cells.iter().find(|cell| (cell.pid, cell.gpu) == (pid, Some(gpu))) {
        Some(cell) => format!("{}{}", cell.bytes / MIB, if cell.is_stray { " !" } else { "  " }),
        None => "-  ".into(),
    };
    let row = |&pid: &u32| {
        [format!("PID {pid}")].into_iter().chain(gpus.iter().map(|&gpu| text(pid, gpu))).collect()
    };
    (pids.len().max(gpus.len()) <= MOST_TABLE_ROWS).then(|| Table {
        header: ["MiB".into()]
            .into_iter()
            .chain(gpus.iter().map(|&gpu| Device::Gpu(gpu).to_string()))
            .collect(),
        rows: pids.iter().map(row).collect(),
    })
}

fn imbalance(imbalance: &Imbalance) -> Finding {
    let &Imbalance { gpu, pid, bytes, peers_bytes, owners } = imbalance;
    let record = record(System::Linux, "");
    let (detail, fix) = match owners {
        Owners::Unlisted => {
            ("no PID is listed, so these may be separate jobs", format!("if they are one job, {record}"))
        }
        Owners::OneProcess => (
            "one process drives them all. nn.DataParallel gathers outputs and gradients on its first GPU; a model split \
             by hand may be meant to be uneven",
            "in place of nn.DataParallel, use DistributedDataParallel with one process for each GPU".into(),
        ),
        Owners::Ranks => (
            "the processes look like ranks of one job. nvidia-smi counts idle cache too, so this may be a past peak",
            format!(
                "look for work that only this rank does (evaluation, gathering, checkpoints) or for longer inputs; to \
                 see the line, {record}"
            ),
        ),
    };
    let device = Device::Gpu(gpu);
    let summary = format!("{device} carries {}, and its peers at most {}", Bytes(bytes), Bytes(peers_bytes));
    Finding {
        device: Some(device),
        bytes: Some(bytes - peers_bytes),
        pids: pid.into_iter().collect(),
        ..detailed(summary, detail, fix)
    }
}

fn unowned(unowned: &Unowned, system: System) -> Finding {
    let device = Device::Gpu(unowned.gpu);
    let finding = detailed(
        format!("{} on {device} has no owner that the monitor can name", Bytes(unowned.bytes)),
        "in a container, a monitor cannot see the owners; on a host, they are often workers that outlived their job",
        match system {
            System::Windows => format!("look in {}", monitor(system)),
            _ => "on the host, run `vramscope top`, or `fuser -v /dev/nvidia*`".into(),
        },
    );
    Finding { device: Some(device), bytes: Some(unowned.bytes), ..finding }
}
