//! Something failed, and the evidence does not say why.
//!
//! A wrong cause costs more than none, so vramscope says what it saw and what would decide it. In a
//! recording this is a request that the driver refused although it reported room for it. MPS, vGPU and
//! container quotas do that, as does a neighbour that let go just afterwards. In a log it is a message
//! without figures, or one that has several possible causes.

use std::rc::Rc;

use super::Evidence;
use crate::case::Case;
use crate::finding::Finding;
use crate::scene::{Scene, limits_addresses};

pub struct Undetermined<'a> {
    pub scene: Rc<Scene<'a>>,
    pub refuser: Refuser,
}

/// What refused a request that there was room for.
pub enum Refuser {
    /// The allocator, whose settings limit its addresses.
    AddressLimit,
    /// The allocator, for no reason that is recorded.
    Allocator,
    Driver,
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let refuser = match scene.failure.oom.capped {
        true if limits_addresses(scene.process) => Refuser::AddressLimit,
        true => Refuser::Allocator,
        false => Refuser::Driver,
    };
    let evidence = Evidence::Undetermined(Undetermined { scene: scene.clone(), refuser });
    Finding { bytes: None, ..Finding::of_failure(case, scene, evidence, 0) }
}
