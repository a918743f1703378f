//! Processes with a context on a GPU where, by their size, they do no work.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_import::text::{Neighbour, Smi, SmiProcess};

use super::processes::working;
use crate::occupancy::{LARGEST_CONTEXT, SMALLEST_CONTEXT};
use crate::postmortem::card::like_sized_contexts;
use crate::thresholds::is_most;

/// A stray context is at least this many times smaller than what its process has on its own GPU.
pub(super) const PLAINLY_SMALLER: u64 = 3;
const IDLE_PERCENT: u32 = 5;

pub struct Strays {
    /// The GPU on which they take the most, and what they take there.
    pub gpu: Option<u32>,
    pub bytes: u64,
    pub pids: Vec<u32>,
    pub evidence: Evidence,
}

pub enum Evidence {
    /// Each process has much more on another GPU.
    AtHomeElsewhere { cells: Vec<Cell>, total_bytes: u64, gpus: usize },
    /// They are small and of one size, beside a large process of the same program.
    BesideParent { parent: u32 },
    /// The same, in a list without PIDs. They are ranks if there is one for each large process on the other GPUs.
    Unnumbered { count: usize, are_ranks: bool },
}

/// What one process has on one GPU.
pub struct Cell {
    pub pid: u32,
    pub gpu: Option<u32>,
    pub bytes: u64,
    pub is_stray: bool,
}

type Held<'a> = (&'a SmiProcess, u64);

pub(super) fn find(table: &Smi) -> Option<Strays> {
    let mut by_pid: BTreeMap<u32, Vec<Held>> = BTreeMap::new();
    for (pid, held) in working(table).filter_map(|held| Some((held.0.pid?, held))) {
        by_pid.entry(pid).or_default().push(held);
    }
    // Each process's largest row comes first: that GPU is its own.
    by_pid.values_mut().for_each(|rows| rows.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes)));
    on_other_gpus(table, &by_pid).or_else(|| of_workers(&by_pid))
}

fn on_other_gpus(table: &Smi, by_pid: &BTreeMap<u32, Vec<Held>>) -> Option<Strays> {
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
    let cells = by_pid.iter().flat_map(|(&pid, rows)| {
        let strays = &strays;
        rows.iter().map(move |held| Cell {
            pid,
            gpu: held.0.gpu,
            bytes: held.1,
            is_stray: strays.contains(held),
        })
    });
    let evidence = Evidence::AtHomeElsewhere {
        cells: cells.collect(),
        total_bytes: by_gpu.values().sum(),
        gpus: by_gpu.len(),
    };
    Some(Strays { gpu, bytes, pids: pids.into_iter().collect(), evidence })
}

fn is_sole_user_of_busy_gpu(table: &Smi, row: &SmiProcess) -> bool {
    let is_busy =
        table.gpus.iter().any(|gpu| Some(gpu.index) == row.gpu && gpu.utilisation > Some(IDLE_PERCENT));
    is_busy && working(table).all(|(other, _)| other.gpu != row.gpu || other.pid == row.pid)
}

/// Several small processes of one size, beside a large one of the same program.
fn of_workers(by_pid: &BTreeMap<u32, Vec<Held>>) -> Option<Strays> {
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
        Some(Strays { gpu, bytes, pids, evidence: Evidence::BesideParent { parent: parent.pid } })
    })
}
