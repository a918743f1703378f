//! Made-up machines for the tests.

use std::sync::Arc;

use vramscope_report::{
    Category, Device, Finding, Growth, Kind, LineUse, Location, MIB, Role, Row, Severity,
};

use crate::observe::{Identity, Lasting, describe, marks, nameless};
use crate::{GpuUse, ProcessUse, Snapshot};

/// The command's words are separated by `|`.
pub fn identity(pid: u32, command: &str, parent: Option<&Arc<Identity>>) -> Arc<Identity> {
    let command: Vec<String> = command.split('|').map(str::to_owned).collect();
    Arc::new(Identity {
        pid,
        short_name: command[0].clone(),
        command,
        lasting: Arc::new(Lasting { user: Some("ada".into()), ..Lasting::default() }),
        parent: parent.cloned(),
        ..Identity::default()
    })
}

pub fn rank(pid: u32, rank: u32, parent: &Arc<Identity>) -> Arc<Identity> {
    let plain = Arc::unwrap_or_clone(identity(pid, "python|-u|train.py|--epochs|3", Some(parent)));
    let lasting = Lasting { rank: Some(rank), started_by_torchrun: true, ..(*plain.lasting).clone() };
    Arc::new(Identity { lasting: Arc::new(lasting), ..plain })
}

pub fn holding(identity: &Arc<Identity>, mib: u64) -> ProcessUse {
    describe(identity.clone(), Some(mib * MIB))
}

pub fn gpu(index: u32, processes: Vec<ProcessUse>) -> GpuUse {
    let (total, used) = (24_576 * MIB, processes.iter().filter_map(|process| process.bytes).sum::<u64>());
    GpuUse {
        device: Device::Gpu(index),
        name: "NVIDIA GeForce RTX 4090".into(),
        uuid: Some(format!("GPU-{index}")),
        total_bytes: Some(total),
        used_bytes: Some(used),
        free_bytes: total.checked_sub(used),
        unlisted_bytes: Some(0),
        processes,
        instances: Vec::new(),
    }
}

fn recorded(identity: &Arc<Identity>, parts: &[(Category, u64)]) -> ProcessUse {
    let source = Some("history.append(loss)".into());
    let location = Location { file: "/home/ada/train.py".into(), line: 31, source, ..Location::default() };
    let row = |&(category, mib): &(Category, u64)| {
        let line = LineUse {
            location: Some(location.clone()),
            earlier_holder: None,
            role: Role::Activation,
            bytes: mib * MIB,
        };
        Row {
            pid: Some(identity.pid),
            category,
            bytes: mib * MIB,
            name: (category == Category::Library).then(|| "NCCL".into()),
            lines: (category == Category::Tensors).then_some(line).into_iter().collect(),
        }
    };
    let rows = parts.iter().map(row).collect();
    ProcessUse { recorded: true, rows, ..holding(identity, parts.iter().map(|(_, mib)| mib).sum()) }
}

/// A recorded job with a leak and a stray context, among neighbours that show every other mark.
pub fn busy_machine() -> Snapshot {
    use Category::{Context, IdleCache, Library, Tensors};
    let init = identity(1, "init", None);
    let launcher =
        identity(4000, "python|/env/bin/torchrun|train.py", Some(&identity(900, "bash", Some(&init))));
    let ranks = [rank(4021, 0, &launcher), rank(4022, 1, &launcher)];
    let working = [(Tensors, 9000), (IdleCache, 4096), (Context, 610), (Library, 388)];
    let orphan = identity(3100, "python|-c|from multiprocessing.spawn import spawn_main", Some(&init));
    let hostile = identity(5000, "python|\x1b[2J\"a\"\n.py", Some(&init));
    let first = gpu(
        0,
        vec![recorded(&ranks[0], &working), recorded(&ranks[1], &[(Context, 520)]), holding(&orphan, 500)],
    );
    let second = gpu(1, vec![recorded(&ranks[1], &working), holding(&hostile, 700), holding(&ranks[0], 0)]);
    let third = gpu(2, vec![nameless(2_345_678, Some(2000 * MIB))]);
    let third = GpuUse { used_bytes: Some(23_000 * MIB), unlisted_bytes: Some(21_000 * MIB), ..third };
    let fourth =
        gpu(3, vec![ProcessUse { bytes: None, ..holding(&identity(6000, "ollama", Some(&init)), 0) }]);
    let fourth =
        GpuUse { total_bytes: None, used_bytes: None, free_bytes: None, unlisted_bytes: None, ..fourth };
    let on_gpu_0 = |pid, finding| Finding { device: Some(Device::Gpu(0)), pids: vec![pid], ..finding };
    let leak = Finding {
        fix: Some("keep loss.item()".into()),
        growth: Some(Growth { bytes_per_second: Some(3e6), ..Growth::default() }),
        ..Finding::new(Kind::GraphRetained, Severity::Error, "9000 MiB on GPU 0 is kept by an autograd graph")
    };
    let stray = Finding::new(Kind::StrayContext, Severity::Warning, "rank 1 wastes 520 MiB on GPU 0");
    let mut snapshot = Snapshot {
        devices: vec![first, second, third, fourth],
        findings: vec![on_gpu_0(4021, leak), on_gpu_0(4022, stray)],
        notices: vec!["on GPU 3 the driver does not say how much memory is used".into()],
        ..Snapshot::default()
    };
    marks::add(&mut snapshot);
    snapshot
}
