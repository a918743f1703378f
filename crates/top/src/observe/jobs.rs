//! Asks the supervisors of recorded jobs, and joins their answers to NVML's list.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use vramscope_report::{Absence, Category, DeviceReport, ProcessReport, Report, Row};

use super::identity::Directory;
use crate::control::Supervisor;
use crate::snapshot::ProcessKind;
use crate::{GpuUse, Mark, ProcessUse};

pub(crate) struct Job {
    pub supervisor: Supervisor,
    pub report: Report,
}

/// How to reach a recorded process.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub supervisor: Supervisor,
    /// The supervisor's number for it, which differs from ours if the job is in a container.
    pub pid: u32,
    /// False where NVML does not know it by its PID, so that its size is the supervisor's figure.
    pub is_listed: bool,
}

/// Each question has a thread of its own, so that a stopped job holds up no other.
#[derive(Default)]
pub(super) struct Questions(Vec<(Supervisor, Receiver<io::Result<Report>>)>);

impl Questions {
    pub fn ask(&mut self) {
        for supervisor in Supervisor::all() {
            if self.0.iter().all(|(asked, _)| *asked != supervisor) {
                let (sender, answer) = mpsc::channel();
                self.0.push((supervisor.clone(), answer));
                // Without a thread the sender is dropped, which counts as silence.
                let _ = thread::Builder::new().spawn(move || sender.send(supervisor.report()).ok());
            }
        }
    }

    /// An answer that comes too late is kept for the next round.
    pub fn answers(&mut self, patience: Duration, notices: &mut Vec<String>) -> Vec<Job> {
        let deadline = Instant::now() + patience;
        let (mut jobs, mut foreign, mut silent) = (Vec::new(), 0, 0);
        for (supervisor, answer) in std::mem::take(&mut self.0) {
            match answer.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Ok(report)) => jobs.push(Job { supervisor, report }),
                Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => foreign += 1,
                Ok(Err(error)) if has_ended(&error) => {}
                Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => silent += 1,
                Err(RecvTimeoutError::Timeout) => {
                    silent += 1;
                    self.0.push((supervisor, answer));
                }
            }
        }
        for (count, whose) in [(foreign, "of other users"), (silent, "that gave no readable answer")] {
            if count > 0 {
                notices.push(format!("recorded jobs {whose} ({count}) are shown as if not recorded"));
            }
        }
        jobs
    }
}

fn has_ended(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

impl Job {
    pub fn running(&self) -> impl Iterator<Item = (u32, &ProcessReport)> {
        self.report
            .processes
            .iter()
            .filter(|process| process.running)
            .filter_map(|process| Some((process.pid?, process)))
    }

    /// Adds what the job knows of its processes on this GPU.
    pub(super) fn annotate(&self, gpu: &mut GpuUse, directory: &mut Directory) {
        let same = |device: &&DeviceReport| match (&device.uuid, &gpu.uuid) {
            (Some(theirs), Some(ours)) => theirs == ours,
            _ => device.device == gpu.device,
        };
        let Some(device) = self.report.devices.iter().find(same) else { return };
        let all_rows = device.now.as_ref().map_or(&[][..], |now| &now.rows);
        for (pid, recorded) in self.running() {
            let is_own = |row: &&Row| row.pid == Some(pid) && row.category != Category::OtherProcesses;
            let rows: Vec<Row> = all_rows.iter().filter(is_own).cloned().collect();
            let bytes = rows.iter().map(|row| row.bytes).sum();
            let listed = listed(gpu, pid);
            let Some(index) = listed.or_else(|| insert_unlisted(gpu, pid, bytes, directory)) else {
                continue;
            };
            let process = &mut gpu.processes[index];
            process.recorded = true;
            process.member =
                Some(Member { supervisor: self.supervisor.clone(), pid, is_listed: listed.is_some() });
            process.role = Some(recorded.role.clone());
            process.kind = kind_in_job(process, recorded, &self.report.processes);
            process.rank = recorded.rank.or(process.rank);
            let rest = unmeasured(&rows, process.bytes);
            process.rows =
                rows.into_iter().chain(rest).map(|row| Row { pid: Some(process.pid), ..row }).collect();
            process.asleep_bytes = device.now.as_ref().map(|now| {
                let own =
                    now.off_card.iter().filter(|off| off.pid == Some(pid) && off.reason == Absence::Asleep);
                own.map(|off| off.bytes).sum()
            });
            process.imported_bytes = recorded
                .devices
                .iter()
                .find(|used| used.device == device.device)
                .map(|used| used.imported_bytes);
        }
    }
}

/// The recording knows ranks and loader workers better than /proc does.
fn kind_in_job(process: &ProcessUse, recorded: &ProcessReport, job: &[ProcessReport]) -> ProcessKind {
    let is_in_job = |pid: &u32| job.iter().any(|member| member.pid == Some(*pid));
    let parent = process.identity.as_ref().and_then(|identity| identity.parent.as_ref());
    let is_child =
        parent.is_some_and(|parent| is_in_job(parent.lasting.namespace_pids.last().unwrap_or(&parent.pid)));
    match process.kind {
        _ if recorded.is_loader_worker => ProcessKind::LoaderWorker,
        _ if recorded.rank.is_some() => ProcessKind::Rank,
        ProcessKind::Main | ProcessKind::Rank if is_child => ProcessKind::Other,
        ProcessKind::Main if job.iter().any(|member| member.rank.is_some()) => ProcessKind::Launcher,
        kind => kind,
    }
}

/// Until its supervisor has a sample of a new context, the driver lists more than the rows explain.
fn unmeasured(rows: &[Row], listed: Option<u64>) -> Option<Row> {
    let bytes = listed?.saturating_sub(rows.iter().map(|row| row.bytes).sum());
    let is_early = bytes > 0 && rows.iter().all(|row| row.category != Category::Context);
    is_early.then(|| Row { pid: None, category: Category::Unexplained, bytes, name: None, lines: Vec::new() })
}

/// The one listed process that has this number, in our PID namespace or in one nested in it.
fn listed(gpu: &GpuUse, pid: u32) -> Option<usize> {
    let has_number = |process: &ProcessUse| {
        process.identity.as_ref().is_some_and(|who| who.lasting.namespace_pids.contains(&pid))
    };
    let mut matches = (0..gpu.processes.len()).filter(|&index| has_number(&gpu.processes[index]));
    matches.next().filter(|_| matches.next().is_none())
}

/// Inside a container NVML lists our process under the host's PID, or not at all. The supervisor knows
/// its size, so it takes the place of the nameless entry nearest to that, or of unlisted memory.
fn insert_unlisted(gpu: &mut GpuUse, pid: u32, bytes: u64, directory: &mut Directory) -> Option<usize> {
    if bytes == 0 || gpu.processes.iter().any(|process| process.pid == pid && process.identity.is_some()) {
        return None;
    }
    let identity = directory.identify(pid).filter(|who| directory.has_loaded_driver(who) == Some(true))?;
    let nameless =
        (0..gpu.processes.len()).filter(|&index| gpu.processes[index].marks.contains(&Mark::NotVisible));
    let distance =
        |&index: &usize| gpu.processes[index].bytes.map_or(u64::MAX, |listed| listed.abs_diff(bytes));
    let instance = nameless.min_by_key(distance).and_then(|nearest| gpu.processes.remove(nearest).instance);
    gpu.processes.push(ProcessUse { instance, ..super::describe(identity, Some(bytes)) });
    Some(gpu.processes.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_that_is_not_yet_measured_is_unexplained() {
        let row = |category, bytes| Row { pid: None, category, bytes, name: None, lines: Vec::new() };
        let rest = |rows: &[Row], listed| unmeasured(rows, listed).map(|row| (row.category, row.bytes));
        assert_eq!(rest(&[row(Category::Tensors, 256)], Some(776)), Some((Category::Unexplained, 520)));
        assert_eq!(rest(&[row(Category::Tensors, 256)], None), None);
        assert_eq!(rest(&[row(Category::Context, 520)], Some(776)), None);
    }
}
