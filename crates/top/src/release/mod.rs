//! Has recorded processes give back what they no longer use, and measures what came back.

mod outcome;
mod text;

use std::fmt;
use std::time::{Duration, Instant};

use crate::control::{Released, Supervisor};
use vramscope_report::{Device, FORMAT};

pub use self::outcome::{DeviceOutcome, Holder, Outcome, ProcessOutcome, Remainder};
use crate::observe::{Job, Member, describe};
use crate::{Observer, ProcessUse, Snapshot};

const PATIENCE: Duration = Duration::from_secs(2);
/// How long a supervisor may take to notice the release. A busy process never holds still for it.
const SETTLING: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Pid(u32),
    /// Every process on the GPU of this nvidia-smi index.
    Gpu(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Pid(pid) => write!(f, "pid {pid}"),
            Target::Gpu(index) => write!(f, "all on GPU {index}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no process {0}; `vramscope top` lists those on each GPU")]
    NoSuchProcess(u32),
    #[error("there is no GPU {index}; this machine has {count}, numbered from 0 as in nvidia-smi")]
    NoSuchGpu { index: u32, count: usize },
    #[error(transparent)]
    Driver(#[from] vramscope_monitor::Error),
}

pub fn release(observer: &mut Observer, target: Target) -> Result<Outcome, Error> {
    let (before, jobs) = observer.observe(PATIENCE);
    let mut notices = before.notices.clone();
    let chosen = match target {
        Target::Gpu(index) => {
            let count = observer.open()?.devices().len();
            let gpu = before.devices.iter().find(|gpu| gpu.device == Device::Gpu(index));
            let gpu = gpu.ok_or(Error::NoSuchGpu { index, count })?;
            notices.extend(gpu.hidden_bytes().map(text::hidden_notice));
            gpu.processes.clone()
        }
        Target::Pid(pid) => match before.uses_of(pid).next() {
            Some((_, process)) => vec![process.clone()],
            None => {
                notices.extend(descendants_notice(&before, pid));
                vec![unlisted(observer, &jobs, pid).ok_or(Error::NoSuchProcess(pid))?]
            }
        },
    };
    let answers = ask(&chosen);
    let after = if answers.iter().any(Option::is_some) { settled(observer, &chosen) } else { before.clone() };
    let outcomes = chosen.iter().zip(answers).map(|(process, answer)| {
        let has_exited =
            process.identity.is_some() && observer.identify(process.pid).is_none_or(|who| who.zombie);
        ProcessOutcome::new(process, answer, has_exited, &before, &after)
    });
    let processes: Vec<_> = outcomes.collect();
    let devices = processes.iter().flat_map(|process| &process.devices);
    let returned_bytes = devices.map(|device| device.returned_bytes).sum();
    Ok(Outcome { format: FORMAT, returned_bytes, processes, notices })
}

/// The processes that `release` could ask only after attaching to them.
pub fn unrecorded(observer: &mut Observer, target: Target) -> Vec<u32> {
    let (snapshot, jobs) = observer.observe(PATIENCE);
    let mut pids: Vec<u32> = match target {
        Target::Pid(pid) => vec![pid],
        Target::Gpu(index) => {
            let uses = snapshot
                .uses()
                .filter(|(gpu, process)| gpu.device == Device::Gpu(index) && !process.recorded);
            uses.map(|(_, process)| process.pid).collect()
        }
    };
    pids.retain(|&pid| !jobs.iter().flat_map(Job::running).any(|(own, _)| own == pid));
    pids
}

/// A process that NVML does not list may still be recorded, and hold garbage or others' tensors.
fn unlisted(observer: &mut Observer, jobs: &[Job], pid: u32) -> Option<ProcessUse> {
    let mut process = describe(observer.identify(pid)?, None);
    for job in jobs {
        if let Some((_, recorded)) = job.running().find(|&(own, _)| own == pid) {
            process.role = Some(recorded.role.clone());
            process.member = Some(Member { supervisor: job.supervisor.clone(), pid, is_listed: false });
            process.recorded = true;
        }
    }
    Some(process)
}

fn descendants_notice(snapshot: &Snapshot, pid: u32) -> Option<String> {
    let descends = |process: &&ProcessUse| {
        process.identity.as_ref().is_some_and(|who| who.ancestors().any(|ancestor| ancestor.pid == pid))
    };
    let mut pids: Vec<_> =
        snapshot.uses().map(|(_, process)| process).filter(descends).map(|found| found.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    let list = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
    (!pids.is_empty())
        .then(|| format!("the GPU memory is held by its descendants ({list}); name one, or use --gpu"))
}

/// One request to each job. A process that is not recorded has no answer.
fn ask(chosen: &[ProcessUse]) -> Vec<Option<Released>> {
    let members = || chosen.iter().filter_map(|process| process.member.as_ref());
    let mut replies: Vec<(&Supervisor, Result<Vec<Released>, String>)> = Vec::new();
    for Member { supervisor, .. } in members() {
        if replies.iter().all(|(asked, _)| *asked != supervisor) {
            let own = members().filter(|member| member.supervisor == *supervisor);
            let pids: Vec<_> = own.map(|member| member.pid).collect();
            replies.push((supervisor, supervisor.release(&pids).map_err(|error| error.to_string())));
        }
    }
    let answer = |member: &Member| {
        let refused = |why| Released { refusal: Some(why), ..Released::default() };
        match &replies.iter().find(|(asked, _)| **asked == member.supervisor)?.1 {
            Ok(all) => {
                let own = all.iter().find(|released| released.pid == member.pid).cloned();
                Some(own.unwrap_or_else(|| refused("it is no longer part of its job".into())))
            }
            Err(error) => Some(refused(format!("its job did not answer ({error})"))),
        }
    };
    chosen.iter().map(|process| answer(process.member.as_ref()?)).collect()
}

/// Waits until each job's account of its memory has caught up with NVML's.
fn settled(observer: &mut Observer, chosen: &[ProcessUse]) -> Snapshot {
    let deadline = Instant::now() + SETTLING;
    loop {
        let (snapshot, jobs) = observer.observe(PATIENCE);
        let agrees = |pid| {
            snapshot.uses_of(pid).all(|(gpu, process)| {
                let mut moments =
                    jobs.iter().flat_map(|job| &job.report.devices).filter_map(|device| device.now.as_ref());
                match process.member.as_ref().is_some_and(|member| member.is_listed) {
                    true => process.bytes.is_none_or(|bytes| bytes == process.recorded_bytes()),
                    false => moments.any(|now| Some(now.used_bytes) == gpu.used_bytes),
                }
            })
        };
        if chosen.iter().filter(|process| process.recorded).all(|process| agrees(process.pid))
            || Instant::now() > deadline
        {
            return snapshot;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}
