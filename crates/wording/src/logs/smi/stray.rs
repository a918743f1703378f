//! Processes with a context on a GPU where, by their size, they do no work.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_import::text::{Neighbour, Smi, SmiProcess};
use vramscope_report::{Bytes, Device, Finding, Kind, MIB, Severity, Table};

use crate::advice::{ONE_GPU_EACH, WORKERS_OFF_GPU};
use crate::logs::card::like_sized_contexts;
use crate::logs::smi::processes::working;
use crate::logs::words::listed;
use vramscope_diagnose::occupancy::{LARGEST_CONTEXT, SMALLEST_CONTEXT};
use vramscope_diagnose::thresholds::is_most;

const MOST_TABLE_ROWS: usize = 16;
/// A stray context is at most one part in this many of what its process has at home.
pub(super) const PLAINLY_SMALLER: u64 = 3;
const IDLE_PERCENT: u32 = 5;

type Held<'a> = (&'a SmiProcess, u64);

pub(super) fn finding(table: &Smi) -> Option<Finding> {
    let mut by_pid: BTreeMap<u32, Vec<Held>> = BTreeMap::new();
    for (pid, held) in working(table).filter_map(|held| Some((held.0.pid?, held))) {
        by_pid.entry(pid).or_default().push(held);
    }
    // Each process's largest row comes first: that GPU is its own.
    by_pid.values_mut().for_each(|rows| rows.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes)));
    on_other_gpus(table, &by_pid).or_else(|| of_workers(&by_pid))
}

fn on_other_gpus(table: &Smi, by_pid: &BTreeMap<u32, Vec<Held>>) -> Option<Finding> {
    // Ranks are several programs of one name, each at home on a GPU of its own.
    let mut homes: BTreeMap<&Option<String>, BTreeSet<Option<u32>>> = BTreeMap::new();
    for rows in by_pid.values() {
        homes.entry(&rows[0].0.name).or_default().insert(rows[0].0.gpu);
    }
    let mut strays: Vec<Held> = Vec::new();
    for rows in by_pid.values() {
        let (home, at_home) = rows[0];
        let peers = &homes[&home.name];
        let is_stray = |&(row, bytes): &Held| match peers.len() > 1 && peers.contains(&row.gpu) {
            // On another rank's GPU, with perhaps a checkpoint beside the context.
            true => bytes < at_home && (bytes <= LARGEST_CONTEXT || !is_most(bytes, at_home)),
            // One process may well drive several GPUs, so the difference has to be plain.
            false => {
                bytes <= LARGEST_CONTEXT
                    && bytes * PLAINLY_SMALLER <= at_home
                    && !is_sole_user_of_busy_gpu(table, row)
            }
        };
        strays.extend(rows[1..].iter().filter(|held| held.1 >= SMALLEST_CONTEXT && is_stray(held)));
    }
    let mut by_gpu: BTreeMap<Option<u32>, u64> = BTreeMap::new();
    strays.iter().for_each(|&(row, bytes)| *by_gpu.entry(row.gpu).or_default() += bytes);
    let (&gpu, &bytes) = by_gpu.iter().rev().max_by_key(|&(_, bytes)| bytes)?;
    let pids: BTreeSet<u32> =
        strays.iter().filter(|(row, _)| row.gpu == gpu).filter_map(|(row, _)| row.pid).collect();
    let place = gpu.map_or("a second GPU".into(), |index| Device::Gpu(index).to_string());
    let (holds, they) = if pids.len() == 1 { ("holds", "it seems") } else { ("hold", "they seem") };
    let summary = format!(
        "{} {holds} {} on {place}, where {they} to do no work",
        listed("PID", pids.iter().copied()),
        Bytes(bytes)
    );
    let mut details =
        vec!["nvidia-smi shows only sizes; `vramscope run` names the line that opens each context".into()];
    let wasted: u64 = by_gpu.values().sum();
    details.extend(
        (by_gpu.len() > 1)
            .then(|| format!("such contexts take {} on {} GPUs in all", Bytes(wasted), by_gpu.len())),
    );
    Some(Finding {
        device: gpu.map(Device::Gpu),
        bytes: Some(bytes),
        saves_bytes: Some(wasted),
        pids: pids.into_iter().collect(),
        table: matrix(by_pid, &strays),
        details,
        fix: Some(ONE_GPU_EACH.into()),
        ..Finding::new(Kind::StrayContext, Severity::Warning, summary)
    })
}

fn is_sole_user_of_busy_gpu(table: &Smi, row: &SmiProcess) -> bool {
    let is_busy =
        table.gpus.iter().any(|gpu| Some(gpu.index) == row.gpu && gpu.utilisation > Some(IDLE_PERCENT));
    is_busy && working(table).all(|(other, _)| other.gpu != row.gpu || other.pid == row.pid)
}

/// Several small processes of one size, beside a large one of the same program.
fn of_workers(by_pid: &BTreeMap<u32, Vec<Held>>) -> Option<Finding> {
    let mut programs: BTreeMap<(Option<u32>, &Option<String>), Vec<Neighbour>> = BTreeMap::new();
    for (&pid, (row, bytes)) in by_pid.iter().map(|(pid, rows)| (pid, rows[0])) {
        programs.entry((row.gpu, &row.name)).or_default().push(Neighbour { pid, bytes });
    }
    programs.into_iter().find_map(|((gpu, _), processes)| {
        let parent = processes.iter().max_by_key(|process| process.bytes)?;
        let workers = like_sized_contexts(&processes);
        (!is_most(workers.first()?.bytes, parent.bytes)).then_some(())?;
        let bytes = workers.iter().map(|worker| worker.bytes).sum();
        let pids: Vec<u32> = workers.iter().map(|worker| worker.pid).collect();
        let place = gpu.map_or(String::new(), |index| format!(" on {}", Device::Gpu(index)));
        let summary = format!(
            "{} hold {}{place}, each no more than a context",
            listed("PID", pids.iter().copied()),
            Bytes(bytes)
        );
        Some(Finding {
            device: gpu.map(Device::Gpu),
            bytes: Some(bytes),
            saves_bytes: Some(bytes),
            pids,
            details: vec![format!(
                "they look like workers of PID {}, though small jobs of their own would look the same",
                parent.pid
            )],
            fix: Some(WORKERS_OFF_GPU.into()),
            ..Finding::new(Kind::StrayContext, Severity::Warning, summary)
        })
    })
}

/// MiB by process and GPU, with the strays marked.
fn matrix(by_pid: &BTreeMap<u32, Vec<Held>>, strays: &[Held]) -> Option<Table> {
    let gpus: BTreeSet<u32> = by_pid.values().flatten().map(|(row, _)| row.gpu).collect::<Option<_>>()?;
    let cell = |rows: &[Held], gpu: u32| match rows.iter().find(|(row, _)| row.gpu == Some(gpu)) {
        Some(held) => format!("{}{}", held.1 / MIB, if strays.contains(held) { " !" } else { "  " }),
        None => "-  ".into(),
    };
    let row = |(pid, rows): (&u32, &Vec<Held>)| {
        [format!("PID {pid}")].into_iter().chain(gpus.iter().map(|&gpu| cell(rows, gpu))).collect()
    };
    (by_pid.len().max(gpus.len()) <= MOST_TABLE_ROWS).then(|| Table {
        header: ["MiB".into()]
            .into_iter()
            .chain(gpus.iter().map(|&gpu| Device::Gpu(gpu).to_string()))
            .collect(),
        rows: by_pid.iter().map(row).collect(),
    })
}
