//! Explains the rows that puzzle people in nvidia-smi.

use std::collections::HashMap;

use vramscope_report::{Category, Device, Kind, LARGEST_CONTEXT, MIB};

use crate::snapshot::ProcessKind;
use crate::{Mark, ProcessUse, Snapshot};

/// Where a process holds most. `device` is `None` for a tie.
#[derive(Default)]
struct Home {
    device: Option<Device>,
    bytes: u64,
}

pub(crate) fn add(snapshot: &mut Snapshot) {
    let mut homes: HashMap<u32, Home> = HashMap::new();
    for (gpu, process) in snapshot.uses() {
        let (home, bytes) = (homes.entry(process.pid).or_default(), process.bytes.unwrap_or(0));
        if bytes >= home.bytes {
            *home = Home { device: (bytes > home.bytes).then_some(gpu.device), bytes };
        }
    }
    for gpu in &mut snapshot.devices {
        let at_home = |process: &&ProcessUse| homes[&process.pid].device == Some(gpu.device);
        let residents: Vec<ProcessUse> = gpu.processes.iter().filter(at_home).cloned().collect();
        for process in &mut gpu.processes {
            let home = &homes[&process.pid];
            let is_away = home.device.is_some_and(|home| home != gpu.device);
            let is_idle = !works_here(process);
            // A finding names one GPU of several, and also the processes that suffer from the stray contexts.
            let is_named = snapshot.findings.iter().any(|finding| {
                let fits = match finding.device == Some(gpu.device) {
                    true => is_away || is_idle || process.kind == ProcessKind::LoaderWorker,
                    false => is_away && is_idle && process.imported_bytes.unwrap_or(0) == 0,
                };
                fits && finding.kind == Kind::StrayContext && finding.pids.contains(&process.pid)
            });
            let mark = match process.bytes {
                Some(..MIB) if home.bytes >= MIB => Mark::PeerMapping,
                _ if is_named => Mark::StrayContext,
                Some(..=LARGEST_CONTEXT)
                    if !process.recorded
                        && is_away
                        && residents.iter().any(|other| are_kin(process, other)) =>
                {
                    Mark::LikelyStrayContext
                }
                _ => continue,
            };
            process.marks.push(mark);
        }
    }
}

fn works_here(process: &ProcessUse) -> bool {
    process.bytes_in(Category::Tensors) + process.bytes_in(Category::IdleCache) > 0
}

/// Ranks of one job: the same script, started by one parent or (as Lightning does) by rank 0.
fn are_kin(process: &ProcessUse, other: &ProcessUse) -> bool {
    let is_part_of_job = process.role.is_some();
    is_part_of_job
        && process.name == other.name
        && (process.ppid == other.ppid || process.ppid == Some(other.pid))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{gpu, holding, identity, rank};

    /// Each GPU's MiB for ranks 0 and 1, and the marks that result.
    fn marks(gpus: &[[Option<u64>; 2]]) -> Vec<(usize, u32, Mark)> {
        let launcher = identity(9, "torchrun|train.py", None);
        let on_gpu = |sizes: &[Option<u64>; 2]| {
            (0..2).filter_map(|n| Some(holding(&rank(n + 10, n, &launcher), sizes[n as usize]?))).collect()
        };
        let devices = gpus.iter().zip(0..).map(|(sizes, index)| gpu(index, on_gpu(sizes))).collect();
        let mut snapshot = Snapshot { devices, ..Snapshot::default() };
        add(&mut snapshot);
        let mut found = Vec::new();
        for (index, gpu) in snapshot.devices.iter().enumerate() {
            for process in &gpu.processes {
                found.extend(process.marks.iter().map(|&mark| (index, process.pid - 10, mark)));
            }
        }
        found
    }

    #[test]
    fn a_small_foothold_on_a_siblings_gpu() {
        assert_eq!(marks(&[[Some(670), Some(520)], [None, Some(670)]]), [(0, 1, Mark::LikelyStrayContext)]);
    }

    #[test]
    fn an_empty_row_is_no_context() {
        let expected = [(0, 1, Mark::PeerMapping), (1, 0, Mark::PeerMapping)];
        assert_eq!(marks(&[[Some(900), Some(0)], [Some(0), Some(900)]]), expected);
    }

    #[test]
    fn healthy_layouts() {
        let model_parallel = [[Some(900), None], [Some(600), None], [None, Some(900)], [None, Some(600)]];
        let sharing_one_gpu = [[Some(9000), Some(600)]];
        let large_on_both = [[Some(9000), Some(4000)], [Some(4000), Some(9000)]];
        for layout in [&model_parallel[..], &sharing_one_gpu, &large_on_both] {
            assert_eq!(marks(layout), []);
        }
    }
}
