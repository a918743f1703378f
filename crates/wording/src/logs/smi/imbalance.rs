//! One GPU of a job that carries much more than the others.

use std::collections::BTreeMap;

use vramscope_import::text::Smi;
use vramscope_report::{Bytes, Device, Finding, GIB, Kind, Severity};

use crate::logs::smi::processes::working;
use crate::logs::words::RECORD;
use vramscope_diagnose::occupancy::LARGEST_CONTEXT;
use vramscope_diagnose::thresholds::is_half_or_more;

/// A launcher starts its ranks one after another, so their PIDs are close.
const PID_STEP: u32 = 200;
/// The lightest peer has at least this share of what the heaviest peer has.
const AGREEING: f64 = 0.75;

#[derive(Clone, Copy)]
struct Load {
    gpu: u32,
    pid: Option<u32>,
    bytes: u64,
}

pub(super) fn finding(table: &Smi) -> Option<Finding> {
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

fn lopsided(loads: &[Load]) -> Option<Finding> {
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
    let is_one_process = peers.iter().all(|peer| peer.pid == heavy.pid);
    let (severity, detail, fix) = match heavy.pid {
        None => (
            Severity::Note,
            "no PID is listed, so these may be separate jobs",
            format!("if they are one job, {RECORD}"),
        ),
        Some(_) if is_one_process => (
            Severity::Note,
            "one process drives them all. nn.DataParallel gathers outputs and gradients on its first GPU; a \
             model split by hand may be meant to be uneven",
            "in place of nn.DataParallel, use DistributedDataParallel with one process for each GPU".into(),
        ),
        Some(_) => (
            Severity::Warning,
            "the processes look like ranks of one job. nvidia-smi counts idle cache too, so this may be a \
             past peak",
            format!(
                "look for work that only this rank does (evaluation, gathering, checkpoints) or for longer \
                 inputs; to see the line, {RECORD}"
            ),
        ),
    };
    let device = Device::Gpu(heavy.gpu);
    let summary =
        format!("{device} carries {}, and its peers at most {}", Bytes(heavy.bytes), Bytes(next.bytes));
    Some(Finding {
        device: Some(device),
        bytes: Some(excess),
        pids: heavy.pid.into_iter().collect(),
        details: vec![detail.into()],
        fix: Some(fix),
        ..Finding::new(Kind::RankImbalance, severity, summary)
    })
}
