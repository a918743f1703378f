//! `torch.cuda.memory_summary()`.

use vramscope_diagnose::postmortem::summary::Struggle;
use vramscope_import::text::{Summary, System};
use vramscope_report::{Bytes, Count, Device, Figures, Finding};

use super::phrases::{record, worded};
use crate::advice::{REUSE_BLOCKS, SET_EXPANDABLE};

pub fn finding(struggle: &Struggle) -> Finding {
    let &Struggle { ref summary, failures, flushes, waste } = struggle;
    let event = match failures {
        0 => format!("had to flush its cache {}", times(flushes)),
        _ => format!("ran out of memory {}", times(failures)),
    };
    let opening = format!("the allocator on {} {event}", place(summary));
    let mut finding = match waste {
        Some(waste) => worded(
            format!("{opening}, and reserves {} more than was ever live", Bytes(waste)),
            format!("{SET_EXPANDABLE}, or {REUSE_BLOCKS}"),
        ),
        None => worded(
            format!("{opening}, and the summary does not say why"),
            format!(
                "explain the out-of-memory message itself, if there is one, or {}",
                record(System::Linux, "")
            ),
        ),
    };
    finding.details.extend(arithmetic(summary));
    if failures > 0 {
        finding.details.push(
            "a summary gives neither the request that failed nor the card's size, and tensors may have been freed since".into(),
        );
        finding.figures = Some(Figures {
            allocated_bytes: summary.allocated.map(|usage| usage.current),
            reserved_bytes: summary.reserved.map(|usage| usage.current),
            ..Figures::default()
        });
    }
    Finding { device: summary.device.map(Device::Gpu), bytes: waste, ..finding }
}

pub fn notice(summary: &Summary) -> Option<String> {
    Some(format!("in the summary of {}, {}.", place(summary), arithmetic(summary)?))
}

fn place(summary: &Summary) -> String {
    summary.device.map_or("a GPU".into(), |index| Device::Gpu(index).to_string())
}

fn arithmetic(summary: &Summary) -> Option<String> {
    let allocated = summary.allocated?;
    let reserved = summary.reserved.map_or(String::new(), |reserved| {
        format!(" and {} is reserved ({} at the peak)", Bytes(reserved.current), Bytes(reserved.peak))
    });
    Some(format!("{} is live ({} at the peak){reserved}", Bytes(allocated.current), Bytes(allocated.peak)))
}

fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{} times", Count(count)) }
}
