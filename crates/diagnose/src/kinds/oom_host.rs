//! The host's memory ran out, not the GPU's.
//!
//! In a recording this is a failed request to PyTorch's CPU allocator. In a log it may also be a full
//! /dev/shm, which DataLoader workers report as a bus error, or the kernel's OOM killer.
//!
//! Check the shapes on the line, load the data in pieces, or use fewer workers. In a container, raise the
//! memory limit or `--shm-size`.

use std::rc::Rc;

use super::Evidence;
use crate::case::Case;
use crate::finding::Finding;
use crate::scene::Scene;

pub struct OomHost<'a> {
    pub scene: Rc<Scene<'a>>,
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let evidence = Evidence::OomHost(OomHost { scene: scene.clone() });
    Finding::of_failure(case, scene, evidence, scene.requested.max(scene.failure.live))
}
