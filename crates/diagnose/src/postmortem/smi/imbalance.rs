//! One GPU of a job that carries much more than the others.

use std::collections::BTreeMap;

use vramscope_import::text::Smi;
use vramscope_report::GIB;

use super::processes::working;
use crate::occupancy::LARGEST_CONTEXT;
use crate::thresholds::is_half_or_more;

/// A launcher starts its ranks one after another, so their PIDs are close.
const PID_STEP: u32 = 200;
/// The lightest peer has at least this share of what the heaviest peer has.
const AGREEING: f64 = 0.75;

pub struct Imbalance {
    pub gpu: u32,
    pub pid: Option<u32>,
    pub bytes: u64,
    /// What the next heaviest GPU carries.
    pub peers_bytes: u64,
    pub owners: Owners,
}

/// Whose the memory on the compared GPUs is.
#[derive(Clone, Copy, PartialEq)]
pub enum Owners {
    Unlisted,
    OneProcess,
    Ranks,
}

#[derive(Clone, Copy)]
struct Load {
    gpu: u32,
    pid: Option<u32>,
    bytes: u64,
}

pub(super) fn find(table: &Smi) -> Option<Imbalance> {
    let mut programs: BTreeMap<&Option<String>, Vec<Load>> = BTreeMap::new();
    for (process, bytes) in working(table) {
        let load = process.gpu.map(|gpu| Load { gpu, pid: process.pid, bytes });
        programs.entry(&process.name).or_default().extend(load);
    }
    if table.processes().iter().all(|process| process.pid.is_none()) {
        let in_use =
            table.gpus.iter().filter_map(|gpu| Some(Load { gpu: gpu.index, pid: None, bytes: gpu.used? }));
        return lopsided(&in_use.filter(|load| load.bytes > LARGEST_CONTEXT).collect::<Vec<_>>());
    }
    programs.into_values().find_map(|mut loads| {
        loads.sort_by_key(|load| load.pid);
        loads
            .chunk_by(|one, next| next.pid.zip(one.pid).is_some_and(|(next, one)| next - one <= PID_STEP))
            .find_map(lopsided)
    })
}

fn lopsided(loads: &[Load]) -> Option<Imbalance> {
    let mut loads = loads.to_vec();
    loads.sort_by_key(|load| load.bytes);
    let (heavy, peers) = loads.split_last()?;
    let (lightest, next) = (peers.first()?, peers.last()?);
    let excess = heavy.bytes - next.bytes;
    let peers_agree = lightest.bytes as f64 >= next.bytes as f64 * AGREEING;
    if excess < GIB
        || !is_half_or_more(excess, next.bytes)
        || !peers_agree
        || peers.iter().any(|peer| peer.gpu == heavy.gpu)
    {
        return None;
    }
    let owners = match heavy.pid {
        None => Owners::Unlisted,
        Some(_) if peers.iter().all(|peer| peer.pid == heavy.pid) => Owners::OneProcess,
        Some(_) => Owners::Ranks,
    };
    Some(Imbalance { gpu: heavy.gpu, pid: heavy.pid, bytes: heavy.bytes, peers_bytes: next.bytes, owners })
}
