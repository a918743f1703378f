//! The host's memory ran out, not the GPU's.
//!
//! In a recording this is a failed request to PyTorch's CPU allocator. In a log it may also be a full
//! /dev/shm, which DataLoader workers report as a bus error, or the kernel's OOM killer.
//!
//! Check the shapes on the line, load the data in pieces, or use fewer workers. In a container, raise the
//! memory limit or `--shm-size`.

use vramscope_report::{Bytes, Finding, Kind};

use crate::case::Case;
use crate::scene::Scene;

pub fn finding(case: &Case, scene: &Scene) -> Finding {
    let why = format!(
        " on the host, asking for {} with {} in CPU tensors",
        Bytes(scene.requested),
        Bytes(scene.failure.live)
    );
    let fix = match scene.requested > scene.failure.live {
        true => {
            "this one request is most of the need: check the shapes on this line for an unintended broadcast, or compute it in chunks"
        }
        false => "hold fewer CPU tensors at once, or raise the job's memory limit",
    };
    let bytes = scene.requested.max(scene.failure.live);
    Finding { fix: Some(fix.into()), details: Vec::new(), ..scene.finding(case, Kind::OomHost, &why, bytes) }
}
