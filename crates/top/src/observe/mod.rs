//! Takes snapshots.

mod identity;
mod jobs;
pub(crate) mod marks;

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use vramscope_monitor::{Error, Gpu, Gpus};
use vramscope_report::{Device, FORMAT, Finding};

use self::identity::Directory;
pub(crate) use self::identity::Identity;
#[cfg(test)]
pub(crate) use self::identity::Lasting;
use self::jobs::Questions;
pub(crate) use self::jobs::{Job, Member};
use crate::{GpuUse, Instance, Mark, ProcessUse, Snapshot};

/// Holds NVML open, and remembers what need not be read twice.
#[derive(Default)]
pub struct Observer {
    gpus: Option<Gpus>,
    directory: Directory,
    questions: Questions,
}

impl Observer {
    /// Never fails: what cannot be read is unknown, and a notice says why.
    pub fn snapshot(&mut self) -> Snapshot {
        self.observe(Duration::from_secs(2)).0
    }

    /// Waits at most `patience` for recorded jobs.
    pub(crate) fn observe(&mut self, patience: Duration) -> (Snapshot, Vec<Job>) {
        let mut snapshot = Snapshot { format: FORMAT, ..Snapshot::default() };
        self.questions.ask();
        if let Err(error) = self.open() {
            snapshot.notices.push(error.to_string());
        }
        let jobs = self.questions.answers(patience, &mut snapshot.notices);
        self.directory.next_round();
        if let Some(gpus) = &self.gpus {
            snapshot.driver_version = gpus.driver_version();
            for gpu in gpus.devices() {
                snapshot.devices.push(read_gpu(gpus, gpu, &mut self.directory, &mut snapshot.notices));
            }
        }
        self.distrust_unproven_pids(&mut snapshot);
        for gpu in &mut snapshot.devices {
            for job in &jobs {
                job.annotate(gpu, &mut self.directory);
            }
            gpu.processes.sort_by_key(|process| (Reverse(process.bytes), process.pid));
            let listed: Option<u64> = gpu.processes.iter().map(|process| process.bytes).sum();
            gpu.unlisted_bytes = gpu.used_bytes.zip(listed).map(|(used, listed)| used.saturating_sub(listed));
        }
        snapshot.findings = jobs.iter().flat_map(|job| findings(job, &snapshot)).collect();
        snapshot.findings.sort_by_key(|finding| Reverse(finding.severity));
        marks::add(&mut snapshot);
        (snapshot, jobs)
    }

    /// Tried again at every snapshot, since an exporter may start before the driver does.
    pub(crate) fn open(&mut self) -> Result<&Gpus, Error> {
        let gpus = self.gpus.take().map_or_else(Gpus::open, Ok)?;
        Ok(self.gpus.insert(gpus))
    }

    pub(crate) fn identify(&mut self, pid: u32) -> Option<Arc<Identity>> {
        self.directory.identify(pid)
    }

    /// Where NVML speaks the host's PIDs, one of them can be an unrelated process's here. Our own user's
    /// are caught by their mappings. Another user's cannot be checked, so it loses the benefit of the doubt.
    fn distrust_unproven_pids(&mut self, snapshot: &mut Snapshot) {
        let is_proven = |directory: &mut Directory, process: &ProcessUse| {
            process.identity.as_ref().is_some_and(|who| directory.has_loaded_driver(who) == Some(true))
        };
        if snapshot.uses().all(|(_, process)| process.identity.is_some())
            || vramscope_monitor::process::is_host_namespace()
            || snapshot.uses().any(|(_, process)| is_proven(&mut self.directory, process))
        {
            return;
        }
        for process in snapshot.devices.iter_mut().flat_map(|gpu| &mut gpu.processes) {
            *process = ProcessUse { instance: process.instance, ..nameless(process.pid, process.bytes) };
        }
    }
}

fn read_gpu(gpus: &Gpus, gpu: &Gpu, directory: &mut Directory, notices: &mut Vec<String>) -> GpuUse {
    let device = Device::Gpu(gpu.index);
    let mut sample = gpus.sample_with_graphics(gpu.index);
    let mut identify =
        |pid| directory.identify(pid).filter(|who| directory.has_loaded_driver(who) != Some(false));
    // A process that has just exited is missing from /proc too, but it is not listed a second time.
    if sample.processes.iter().any(|process| identify(process.pid).is_none()) {
        sample = gpus.sample_with_graphics(gpu.index);
    }
    let processes = sample.processes.iter().map(|process| {
        let found = match identify(process.pid) {
            Some(identity) => describe(identity, process.bytes),
            None => nameless(process.pid, process.bytes),
        };
        ProcessUse { instance: sample.instance_of(process.pid), ..found }
    });
    let instances = sample.instances.iter().map(|(number, own)| Instance {
        number: *number,
        total_bytes: own.used_bytes.zip(own.free_bytes).and_then(|(used, free)| used.checked_add(free)),
        used_bytes: own.used_bytes,
        free_bytes: own.free_bytes,
    });
    let unknowns = [
        (sample.used_bytes.is_none(), "does not say how much memory is used"),
        (!sample.lists_processes, "does not list processes"),
        (
            sample.processes.iter().any(|process| process.bytes.is_none()),
            "does not say what each process holds",
        ),
    ];
    for (_, what) in unknowns.into_iter().filter(|(applies, _)| *applies) {
        notices.push(format!("on {device} the driver {what}"));
    }
    GpuUse {
        device,
        name: gpu.name.clone(),
        uuid: Some(gpu.uuid.clone()).filter(|uuid| !uuid.is_empty()),
        // Under MIG only the instances have figures.
        total_bytes: gpu.total_bytes.or_else(|| sample.used_bytes?.checked_add(sample.free_bytes?)),
        used_bytes: sample.used_bytes,
        free_bytes: sample.free_bytes,
        unlisted_bytes: None,
        processes: processes.collect(),
        instances: instances.collect(),
    }
}

pub(crate) fn describe(identity: Arc<Identity>, bytes: Option<u64>) -> ProcessUse {
    ProcessUse {
        pid: identity.pid,
        ppid: identity.parent.as_ref().map(|parent| parent.pid),
        user: identity.lasting.user.clone(),
        name: Some(identity.name()),
        rank: identity.lasting.rank,
        role: identity.role(),
        kind: identity.kind(),
        bytes,
        marks: identity.is_orphan().then_some(Mark::Orphan).into_iter().collect(),
        identity: Some(identity),
        ..ProcessUse::default()
    }
}

pub(crate) fn nameless(pid: u32, bytes: Option<u64>) -> ProcessUse {
    ProcessUse { pid, bytes, marks: vec![Mark::NotVisible], ..ProcessUse::default() }
}

/// The job's findings, with our numbers for its processes.
fn findings(job: &Job, snapshot: &Snapshot) -> Vec<Finding> {
    let our_number = |pid: u32| {
        let is_it = |member: &Member| member.supervisor == job.supervisor && member.pid == pid;
        let found = snapshot.uses().find(|(_, process)| process.member.as_ref().is_some_and(is_it));
        found.map_or(pid, |(_, process)| process.pid)
    };
    let renumber = |finding: &Finding| Finding {
        pids: finding.pids.iter().copied().map(our_number).collect(),
        ..finding.clone()
    };
    job.report.findings.iter().map(renumber).collect()
}
