//! Stray contexts in a list without PIDs, where a process's rows on two GPUs cannot be matched.

use vramscope_import::text::Smi;

use super::processes::working;
use super::stray::{Evidence, PLAINLY_SMALLER, Strays};
use crate::occupancy::{LARGEST_CONTEXT, SMALLEST_CONTEXT};
use crate::postmortem::card::are_alike;

/// Many more than any machine has would make the search slow.
const MOST_ROWS: usize = 256;

pub(super) fn find(table: &Smi) -> Option<Strays> {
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
    let evidence = Evidence::Unnumbered { count: sizes.len(), are_ranks: matches_ranks };
    Some(Strays { gpu: Some(gpu), bytes: sizes.iter().sum(), pids: Vec::new(), evidence })
}
