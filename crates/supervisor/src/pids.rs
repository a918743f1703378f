//! Matches NVML's pids to recorded processes. In some containers NVML gives the host's numbers.

use std::collections::HashMap;

use vramscope_ledger::{Ledger, Process};
use vramscope_monitor::process;
use vramscope_recording::{Listed, ProcessId, Time};
use vramscope_report::Device;

/// A pid that is first listed this soon after its process ended is still that process.
const SECONDS_TO_EXIT: f64 = 1.0;

#[derive(Default)]
pub struct Pids {
    /// When each (GPU, pid) that is listed now was first listed, and the name of a local process of that pid.
    listed: HashMap<(u32, u32), (Time, Option<String>)>,
    /// Kept for as long as the pid is listed, which goes on for a while after its process has exited.
    owners: HashMap<u32, ProcessId>,
}

impl Pids {
    pub fn note(&mut self, gpu: u32, sample: &vramscope_monitor::Sample, now: Time) {
        self.listed
            .retain(|&(on, pid), _| on != gpu || sample.processes.iter().any(|process| process.pid == pid));
        for pid in sample.processes.iter().map(|process| process.pid) {
            // A host's pid may be that of an unrelated process here.
            let name = || process::has_mapped(pid, "libcuda.so")?.then(|| name_of(pid))?;
            self.listed.entry((gpu, pid)).or_insert_with(|| (now, name()));
        }
        self.owners.retain(|pid, _| self.listed.keys().any(|(_, listed)| listed == pid));
    }

    /// `None` while a recorded process could be any of several in the list.
    pub fn identify(
        &mut self,
        gpu: u32,
        sample: &vramscope_monitor::Sample,
        ledger: &Ledger,
    ) -> Option<Vec<Listed>> {
        let has_context = |process: &&Process| {
            let mut contexts = process.driver.contexts.iter();
            process.ended.is_none()
                && contexts
                    .any(|context| context.open && ledger.devices[context.device].device == Device::Gpu(gpu))
        };
        let mut residents: Vec<&Process> = ledger.processes.iter().filter(has_context).collect();
        residents.sort_by_key(|process| process.about.pid);
        // A process whose context has ended may be listed still, and may even have exited unsampled.
        for pid in sample.processes.iter().map(|process| process.pid) {
            let since = self.listed.get(&(gpu, pid)).map_or(ledger.now, |(since, _)| *since);
            let is_it = |process: &&Process| {
                process.about.pid == Some(pid)
                    && process.ended.is_none_or(|ended| since.seconds_since(ended) < SECONDS_TO_EXIT)
                    && process
                        .driver
                        .contexts
                        .iter()
                        .any(|context| ledger.devices[context.device].device == Device::Gpu(gpu))
            };
            let has_ended = |id: &ProcessId| ledger.processes[*id as usize].ended.is_some();
            if self.owners.get(&pid).is_none_or(has_ended) {
                self.owners
                    .extend(ledger.processes.iter().rev().find(is_it).map(|process| (pid, process.id)));
            }
        }
        let listed_pids =
            || sample.processes.iter().filter(|process| process.bytes != Some(0)).map(|process| process.pid);
        let missing: Vec<&&Process> = residents
            .iter()
            .filter(|p| listed_pids().all(|pid| self.owners.get(&pid) != Some(&p.id)))
            .collect();
        let first_listed =
            |process: &Process| if process.earlier.is_some() { Time(0) } else { process.started };
        if let Some(earliest) = missing.iter().map(|process| first_listed(process)).min() {
            let is_new_stranger = |pid: &u32| {
                self.listed
                    .get(&(gpu, *pid))
                    .is_some_and(|(since, name)| *since >= earliest && name.is_none())
            };
            let mut strangers: Vec<u32> =
                listed_pids().filter(|pid| !self.owners.contains_key(pid)).filter(is_new_stranger).collect();
            if !strangers.is_empty() && strangers.len() != missing.len() {
                return None;
            }
            // Both namespaces number processes in the order in which they start.
            strangers.sort();
            self.owners.extend(strangers.into_iter().zip(missing.iter().map(|process| process.id)));
        }
        let describe = |process: &vramscope_monitor::GpuProcess| {
            let recorded = self.owners.get(&process.pid).copied();
            let name = self
                .listed
                .get(&(gpu, process.pid))
                .and_then(|(_, name)| name.clone())
                .filter(|_| recorded.is_none());
            Listed {
                pid: process.pid,
                process: recorded,
                name,
                bytes: process.bytes,
                instance: sample.instance_of(process.pid),
            }
        };
        Some(sample.processes.iter().map(describe).collect())
    }
}

/// Such as `serve.py`, since nearly every process on a GPU is called `python`.
fn name_of(pid: u32) -> Option<String> {
    let (name, command) = (process::stat(pid)?.name, process::command(pid).unwrap_or_default());
    let script = command
        .iter()
        .find(|word| name.starts_with("python") && word.ends_with(".py") && !word.contains([' ', '=']));
    Some(script.and_then(|path| path.rsplit('/').next()).map_or(name, Into::into))
}
