//! Stray contexts in a list without PIDs, where a process's rows on two GPUs cannot be matched.

use vramscope_import::text::Smi;
use vramscope_report::{Bytes, Device, Finding, Kind, Severity};

use crate::advice::{ONE_GPU_EACH, WORKERS_OFF_GPU};
use crate::logs::card::are_alike;
use crate::logs::smi::processes::working;
use crate::logs::smi::stray::PLAINLY_SMALLER;
use vramscope_diagnose::occupancy::{LARGEST_CONTEXT, SMALLEST_CONTEXT};

/// Many more than any machine has would make the search slow.
const MOST_ROWS: usize = 256;

pub(super) fn finding(table: &Smi) -> Option<Finding> {
    let rows = || working(table).filter(|(process, _)| process.pid.is_none());
    let candidates =
        rows().take(MOST_ROWS).filter(|&(_, bytes)| bytes >= SMALLEST_CONTEXT).filter_map(|(small, size)| {
            let same_owner = || rows().filter(move |(other, _)| other.name == small.name);
            let alike: Vec<u64> = same_owner()
                .filter(|&(other, bytes)| other.gpu == small.gpu && are_alike(size, bytes))
                .map(|(_, bytes)| bytes)
                .collect();
            let (here, elsewhere): (Vec<_>, Vec<_>) = same_owner()
                .filter(|&(_, bytes)| bytes >= PLAINLY_SMALLER * size)
                .partition(|(other, _)| other.gpu == small.gpu);
            // One for each of the other ranks is telling, even if they are larger than a context.
            let matches_ranks =
                alike.len() == elsewhere.len() && (alike.len() > 1 || size <= LARGEST_CONTEXT);
            let could_be_workers = alike.len() > 1 && size <= LARGEST_CONTEXT;
            (!here.is_empty() && (matches_ranks || could_be_workers)).then_some((
                small.gpu?,
                alike,
                matches_ranks,
            ))
        });
    let (gpu, sizes, matches_ranks) = candidates.max_by_key(|(_, sizes, _)| sizes.iter().sum::<u64>())?;
    let (device, bytes) = (Device::Gpu(gpu), sizes.iter().sum());
    let who = if sizes.len() == 1 {
        "a small process holds".into()
    } else {
        format!("{} small processes of one size hold", sizes.len())
    };
    let (guess, fix) = match matches_ranks {
        true => (
            "there is one for each large process of the same owner on the other GPUs, so they are probably those ranks",
            ONE_GPU_EACH,
        ),
        false => ("they look like workers of the large process beside them", WORKERS_OFF_GPU),
    };
    Some(Finding {
        device: Some(device),
        bytes: Some(bytes),
        saves_bytes: Some(bytes),
        details: vec![guess.into(), "`gpustat -p` or nvidia-smi gives the PIDs that would confirm it".into()],
        fix: Some(fix.into()),
        ..Finding::new(Kind::StrayContext, Severity::Warning, format!("{who} {} on {device}", Bytes(bytes)))
    })
}
