//! The fullest processes of a device, with their tensors by module and their remedies.

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;
use serde_json::Value;
use vramscope_report::render::Style;
use vramscope_report::{Device, Need, Part, Remedy, Report};

use crate::page::document::make_printable;
use crate::page::stacks::excerpt;

const PROCESSES_SHOWN: usize = 8;
/// About what a part takes in the file, with a share left for the timeline.
const BYTES_FOR_A_PART: usize = 400;
const FEWEST_PARTS: usize = 6;

#[derive(Serialize)]
struct Usage<'a> {
    /// An index among the page's owners.
    owner: usize,
    need: Need,
    /// The need as the terminal gives it.
    need_text: String,
    parts: Vec<Part>,
    /// The size of the parts that the page has no room for.
    other_bytes: u64,
    /// The index of the finding, if it leaks here.
    leak: Option<usize>,
    cure: Option<&'a Remedy>,
    remedies: Vec<&'a Remedy>,
    already_on: &'a [String],
}

/// `owners` are indices among the report's processes. `room` is the device's share of the file.
pub(crate) fn of(
    report: &Report,
    owners: Range<usize>,
    device: Device,
    room: usize,
    style: &Style,
) -> Vec<Value> {
    let capacity = |owner: usize| {
        let capacity = &report.processes[owner].devices.iter().find(|on| on.device == device)?.capacity;
        Some((owner, capacity, capacity.need.filter(|_| !capacity.needed_parts().is_empty())?))
    };
    let mut uses: Vec<_> = owners.filter_map(capacity).collect();
    let stated = report.findings.iter().find_map(|finding| finding.need);
    uses.sort_by_key(|&(_, _, need)| Reverse((Some(need) == stated, need.tensor_bytes)));
    uses.truncate(PROCESSES_SHOWN.min(room / BYTES_FOR_A_PART / FEWEST_PARTS).max(1));
    let most = (room / BYTES_FOR_A_PART / uses.len().max(1)).max(FEWEST_PARTS);
    let usages = uses.into_iter().map(|(owner, capacity, need)| {
        let mut parts = capacity.needed_parts().to_vec();
        let other_bytes = parts.drain(most.min(parts.len())..).map(|part| part.bytes).sum();
        for at in parts.iter_mut().flat_map(|part| part.location.iter_mut().chain(&mut part.library_location))
        {
            (at.file, at.source) = (style.shorten(&at.file).into(), at.source.as_deref().map(excerpt));
        }
        let leak = report.leak_in(&report.processes[owner], device);
        let usage = Usage {
            owner,
            need,
            need_text: need.text(need.unit()),
            parts,
            other_bytes,
            leak: leak.and_then(|leak| report.findings.iter().position(|it| std::ptr::eq(it, leak))),
            cure: capacity.cure.as_ref(),
            remedies: capacity.other_remedies().collect(),
            already_on: &capacity.already_on,
        };
        let mut usage = serde_json::to_value(usage).expect("it has no maps, so it is valid JSON");
        make_printable(&mut usage);
        usage
    });
    usages.collect()
}
