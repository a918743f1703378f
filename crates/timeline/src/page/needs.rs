//! The fullest processes of a device, with their tensors by module and their remedies.

use std::cmp::Reverse;

use serde::Serialize;
use serde_json::Value;
use vramscope_report::render::Style;
use vramscope_report::{Capacity, Device, Part, ProcessReport};

use crate::page::document::make_printable;
use crate::page::stacks::excerpt;

const PROCESSES_SHOWN: usize = 8;
/// About what a part takes in the file, with a share left for the timeline.
const BYTES_FOR_A_PART: usize = 400;
const FEWEST_PARTS: usize = 6;

#[derive(Serialize)]
struct Need<'a> {
    name: &'a str,
    peak: u64,
    #[serde(flatten)]
    capacity: Capacity,
}

/// `processes` come with the names that the page gives them. `room` is the device's share of the file.
pub(crate) fn of<'a>(
    processes: impl Iterator<Item = (&'a ProcessReport, &'a str)>,
    device: Device,
    room: usize,
    style: &Style,
) -> Vec<Value> {
    let uses = processes
        .filter_map(|(process, name)| Some((process.devices.iter().find(|on| on.device == device)?, name)));
    let mut uses: Vec<_> = uses.filter(|(used, _)| !used.capacity.peak_parts.is_empty()).collect();
    uses.sort_by_key(|(used, _)| Reverse(used.peak_allocated_bytes));
    uses.truncate(PROCESSES_SHOWN.min(room / BYTES_FOR_A_PART / FEWEST_PARTS).max(1));
    let most = (room / BYTES_FOR_A_PART / uses.len().max(1)).max(FEWEST_PARTS);
    let needs = uses.into_iter().map(|(used, name)| {
        let mut capacity = used.capacity.clone();
        let parts = &mut capacity.peak_parts;
        let bytes = parts.drain(most.min(parts.len())..).map(|part| part.bytes).sum();
        let (module, rest) = (Some("(not itemised)".into()), Some("smaller parts".into()));
        parts.extend((bytes > 0).then(|| Part { module, name: rest, bytes, ..Part::default() }));
        for at in parts.iter_mut().flat_map(|part| part.location.iter_mut().chain(&mut part.library_location))
        {
            (at.file, at.source) = (style.shorten(&at.file).into(), at.source.as_deref().map(excerpt));
        }
        let need = Need { name, peak: used.peak_allocated_bytes, capacity };
        let mut need = serde_json::to_value(need).expect("a need has no maps, so it is valid JSON");
        make_printable(&mut need);
        need
    });
    needs.collect()
}
