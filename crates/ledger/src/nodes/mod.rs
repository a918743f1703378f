//! Several nodes as one job. A node is one `vramscope run`, and leaves one part of a recording.
//!
//! This decides which parts belong together, numbers them, and puts them on one clock.

mod clock;
mod grouping;
mod layout;

use crate::Ledger;
pub use grouping::{Conflict, JOB_VARIABLE, Mismatch, SLURM_STEP, check, conflict, runs};
pub use layout::{Layout, sort};

/// In order, each once: a restarted rank is several processes.
pub fn ranks_of(ledger: &Ledger) -> Vec<u32> {
    let mut ranks: Vec<u32> = ledger.processes.iter().filter_map(|process| ledger.rank_of(process)).collect();
    ranks.sort();
    ranks.dedup();
    ranks
}

pub fn world_size(ledger: &Ledger) -> Option<u32> {
    ledger
        .processes
        .iter()
        .rev()
        .filter(|process| ledger.rank_of(process).is_some())
        .find_map(|process| process.identity.world_size)
}

/// In Unix seconds, by its own host's clock.
fn started(ledger: &Ledger) -> f64 {
    ledger.job.as_ref().map_or(0.0, |job| job.started_unix_micros as f64 / 1e6)
}
