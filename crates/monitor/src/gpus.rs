//! The machine's GPUs and the processes on them, as nvidia-smi shows them.

use std::ffi::OsStr;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::nvml;

/// The unversioned name comes only with development packages.
const LIBRARY: &str = "libnvidia-ml.so.1";

/// Why the GPUs cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no NVIDIA driver was found ({LIBRARY} could not be loaded)")]
    NoLibrary,
    #[error("the NVIDIA driver is installed but not running")]
    DriverNotLoaded,
    #[error(
        "the NVIDIA library and the running driver are of different versions; a reboot usually cures this"
    )]
    VersionMismatch,
    #[error("this user may not open the NVIDIA devices (/dev/nvidia*)")]
    NoPermission,
    #[error("the NVIDIA driver reports no GPU")]
    NoDevices,
    #[error("the NVIDIA driver could not be queried: {0}")]
    Other(String),
}

impl From<NvmlError> for Error {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => Self::NoLibrary,
            NvmlError::DriverNotLoaded => Self::DriverNotLoaded,
            NvmlError::LibRmVersionMismatch => Self::VersionMismatch,
            NvmlError::NoPermission => Self::NoPermission,
            other => Self::Other(other.to_string()),
        }
    }
}

/// What does not change about a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// nvidia-smi's index, which need not be CUDA's.
    pub index: u32,
    /// `GPU-xxxxxxxx-...`; empty where the GPU does not answer.
    pub uuid: String,
    pub name: String,
    pub total_bytes: Option<u64>,
}

/// One GPU at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// Without the driver's reservation, except on drivers so old that nvidia-smi includes it too.
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// Each PID once. In a container they may be the host's, and the list may be partial.
    pub processes: Vec<GpuProcess>,
    /// False where the driver refused to list processes, so that an empty list means nothing.
    pub lists_processes: bool,
    /// A MIG card's instances, each with its number. They share no memory, and the figures above are their sums.
    pub instances: Vec<(u32, Sample)>,
}

impl Sample {
    /// The sum of the instances on which any of these processes is, or `None` if that is none.
    pub fn on_instances_of(&self, pids: &[u32]) -> Option<Sample> {
        let has_one = |sample: &&Sample| sample.processes.iter().any(|process| pids.contains(&process.pid));
        self.instances.iter().map(|(_, sample)| sample).filter(has_one).cloned().reduce(add_instances)
    }

    pub fn instance_of(&self, pid: u32) -> Option<u32> {
        let lists_it =
            |(_, sample): &&(u32, Sample)| sample.processes.iter().any(|process| process.pid == pid);
        self.instances.iter().find(lists_it).map(|(number, _)| *number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuProcess {
    pub pid: u32,
    /// Unknown under WSL.
    pub bytes: Option<u64>,
}

/// An open connection to NVML. It creates no CUDA context.
pub struct Gpus {
    nvml: Nvml,
    devices: Vec<Gpu>,
    /// The cards that were in MIG mode at the start.
    divided: Vec<u32>,
}

impl Gpus {
    pub fn open() -> Result<Self, Error> {
        let nvml = Nvml::builder().lib_path(OsStr::new(LIBRARY)).init()?;
        let devices: Vec<_> = (0..nvml.device_count()?).map(|index| describe(&nvml, index)).collect();
        if devices.is_empty() {
            return Err(Error::NoDevices);
        }
        let is_divided = |index: &u32| {
            nvml.device_by_index(*index)
                .and_then(|device| device.mig_mode())
                .is_ok_and(|mode| mode.current != 0)
        };
        let divided = devices.iter().map(|gpu| gpu.index).filter(is_divided).collect();
        Ok(Self { nvml, devices, divided })
    }

    /// Every GPU, in order of index.
    pub fn devices(&self) -> &[Gpu] {
        &self.devices
    }

    pub fn driver_version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    /// The GPU's memory and compute processes. Cheap enough to call many times a second.
    pub fn sample(&self, index: u32) -> Sample {
        self.read(index, &[nvml::List::Compute, nvml::List::Mps])
    }

    /// As [`Self::sample`], with graphics processes (a desktop, a renderer) too, for one more query.
    pub fn sample_with_graphics(&self, index: u32) -> Sample {
        self.read(index, &[nvml::List::Compute, nvml::List::Mps, nvml::List::Graphics])
    }

    fn read(&self, index: u32, lists: &[nvml::List]) -> Sample {
        let Ok(device) = self.nvml.device_by_index(index) else { return Sample::default() };
        let whole = read_handle(&device, lists);
        // Under MIG only a privileged user may query the whole card, but anyone may query its instances.
        let is_divided =
            whole.used_bytes.is_none() || !whole.lists_processes || self.divided.contains(&index);
        let numbers = 0..if is_divided { device.mig_device_count().unwrap_or(0) } else { 0 };
        let read = |number| Some((number, read_handle(&device.mig_device_by_index(number).ok()?, lists)));
        let instances: Vec<(u32, Sample)> = numbers.filter_map(read).collect();
        match instances.iter().map(|(_, sample)| sample.clone()).reduce(add_instances) {
            None => whole,
            Some(_) if whole.lists_processes && whole.used_bytes.is_some() => Sample { instances, ..whole },
            Some(sum) if whole.used_bytes.is_none() => Sample { instances, ..sum },
            Some(sum) => {
                Sample { used_bytes: whole.used_bytes, free_bytes: whole.free_bytes, instances, ..sum }
            }
        }
    }
}

fn describe(nvml: &Nvml, index: u32) -> Gpu {
    let device = nvml.device_by_index(index).ok();
    let device = device.as_ref();
    Gpu {
        index,
        uuid: device.and_then(|device| device.uuid().ok()).unwrap_or_default(),
        name: device.and_then(|device| device.name().ok()).unwrap_or_else(|| "unknown GPU".into()),
        total_bytes: device.and_then(nvml::memory).map(|memory| memory.total),
    }
}

fn read_handle(device: &Device, lists: &[nvml::List]) -> Sample {
    let memory = nvml::memory(device);
    let mut sample = Sample {
        used_bytes: memory.map(|memory| memory.used),
        free_bytes: memory.map(|memory| memory.free),
        ..Sample::default()
    };
    for &list in lists {
        let Some(listed) = nvml::processes(device, list) else { continue };
        sample.lists_processes |= list == nvml::List::Compute;
        // A process that both computes and draws is in two lists, with its whole figure in each.
        let known = sample.processes.len();
        for process in listed {
            if !sample.processes[..known].iter().any(|other| other.pid == process.pid) {
                add_process(&mut sample.processes, process);
            }
        }
    }
    sample
}

fn add_instances(mut sum: Sample, instance: Sample) -> Sample {
    sum.used_bytes = add(sum.used_bytes, instance.used_bytes);
    sum.free_bytes = add(sum.free_bytes, instance.free_bytes);
    sum.lists_processes &= instance.lists_processes;
    for process in instance.processes {
        add_process(&mut sum.processes, process);
    }
    sum
}

fn add_process(processes: &mut Vec<GpuProcess>, process: GpuProcess) {
    match processes.iter_mut().find(|other| other.pid == process.pid) {
        Some(same) => same.bytes = add(same.bytes, process.bytes),
        None => processes.push(process),
    }
}

fn add(left: Option<u64>, right: Option<u64>) -> Option<u64> {
    left?.checked_add(right?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instance(used: u64, processes: &[(u32, Option<u64>)]) -> Sample {
        Sample {
            used_bytes: Some(used),
            free_bytes: Some(100 - used),
            processes: processes.iter().map(|&(pid, bytes)| GpuProcess { pid, bytes }).collect(),
            lists_processes: true,
            instances: Vec::new(),
        }
    }

    #[test]
    fn mig_instances_add_up_and_an_unknown_part_makes_an_unknown_sum() {
        let sum = add_instances(
            instance(30, &[(1, Some(10)), (2, Some(20))]),
            instance(50, &[(1, Some(5)), (2, None), (3, Some(7))]),
        );
        assert_eq!((sum.used_bytes, sum.free_bytes), (Some(80), Some(120)));
        assert_eq!(sum.processes, instance(0, &[(1, Some(15)), (2, None), (3, Some(7))]).processes);
    }

    #[test]
    fn a_process_shares_memory_only_with_its_own_instance() {
        let (ours, theirs) = (instance(30, &[(1, Some(10)), (2, Some(20))]), instance(90, &[(3, Some(90))]));
        let card = Sample { instances: vec![(0, theirs), (4, ours.clone())], ..Sample::default() };
        assert_eq!((card.on_instances_of(&[2]), card.instance_of(2)), (Some(ours), Some(4)));
        assert_eq!(card.on_instances_of(&[9]), None);
    }
}
