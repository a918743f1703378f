//! An outcome in words.

use vramscope_report::{Bytes, printable};

use super::{DeviceOutcome, Outcome};
use crate::snapshot::title;
use crate::view::detail::figure;
use crate::view::size;

const OPTIONS: [&str; 5] = [
    "Only a process under `vramscope run`, of your own user, can be asked. For any other:",
    "  - add --attach, if it is yours and uses PyTorch;",
    "  - call vramscope.release() in it, or gc.collect() and torch.cuda.empty_cache();",
    "  - restart it as `vramscope run -- COMMAND`;",
    "  - or end it: exit returns everything, the context too.",
];

impl Outcome {
    /// What `vramscope release` prints.
    pub fn text(&self) -> String {
        self.lines().iter().map(|line| format!("{}\n", printable(line))).collect()
    }

    /// Not yet made printable.
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for process in &self.processes {
            let title = title(process.pid, process.role.as_deref(), process.name.as_deref());
            lines.push(match &process.refusal {
                Some(why) => format!("{title}: nothing released: {why}"),
                None if process.devices.is_empty() => {
                    format!("{title}: released, but it is listed on no GPU")
                }
                None => title,
            });
            for device in &process.devices {
                match process.refusal {
                    Some(_) => lines.push(format!("  {}: holds {}", device.device, size(device.after_bytes))),
                    None => add_device(&mut lines, device),
                }
            }
            lines.push(String::new());
        }
        if self.processes.iter().any(|process| !process.recorded) {
            lines.extend(OPTIONS.into_iter().chain([""]).map(str::to_owned));
        }
        lines.extend(self.notices.iter().map(|notice| format!("vramscope: {notice}")));
        lines.push(match self.processes.is_empty() {
            true => "vramscope: no process is listed on that GPU".into(),
            false => format!("vramscope: {} returned", size(self.returned_bytes)),
        });
        lines
    }
}

fn add_device(lines: &mut Vec<String>, device: &DeviceOutcome) {
    let figures = device.before_bytes.zip(device.after_bytes);
    let change =
        figures.map_or(String::new(), |(before, after)| format!(" ({} -> {})", Bytes(before), Bytes(after)));
    let lead = if device.remaining.is_empty() { "" } else { ". What remains:" };
    lines.push(format!("  {}: returned {}{change}{lead}", device.device, size(device.returned_bytes)));
    for remainder in &device.remaining {
        lines.push(figure(remainder.bytes, format!("{}: {}", remainder.category, remainder.reason)));
        lines.extend(remainder.holders.iter().map(|held| figure(held.bytes, format!("  {}", held.holder))));
    }
}

pub(super) fn hidden_notice(bytes: u64) -> String {
    format!("{} belongs to no listed process: another container's, or the driver's own", Bytes(bytes))
}
