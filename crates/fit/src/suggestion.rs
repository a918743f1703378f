//! Points from a job that ran out of memory to the `fit` command that tries a change to it.

use vramscope_report::{Device, Kind, MIB, Report};

use crate::cards::model_of;

pub fn suggest(report: &mut Report) {
    let Some(job) = report.job.as_ref().filter(|_| report.fit.is_none() && report.nodes.is_empty()) else {
        return;
    };
    let Ok(command) = shlex::try_join(job.command.iter().map(String::as_str)) else { return };
    let gpus = report.devices.iter().filter_map(|found| match found.device {
        Device::Gpu(index) => Some(index),
        Device::Cpu => None,
    });
    // A job that died early may not have reached the GPUs of all its ranks.
    let ranks = report.processes.iter().filter_map(|process| Some(process.rank? as usize + 1));
    let gpus = match ranks.chain([gpus.count()]).max() {
        Some(count @ 2..) => format!(" --gpus {count}"),
        _ => String::new(),
    };
    for finding in report.findings.iter_mut().filter(|finding| finding.kind == Kind::OomCapacity) {
        let device = report.devices.iter().find(|found| Some(found.device) == finding.device);
        let Some((name, total)) = device.and_then(|device| device.name.as_ref().zip(device.total_bytes))
        else {
            continue;
        };
        let card =
            model_of(name).map_or(format!("--memory {}MiB", total / MIB), |model| format!("--gpu {model}"));
        finding.details.push(format!("to try a change with no GPU: vramscope fit {card}{gpus} -- {command}"));
    }
}
