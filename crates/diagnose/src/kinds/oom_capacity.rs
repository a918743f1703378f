//! The step does not fit. Nothing leaks.
//!
//! The finding says how much the step needs, what fills that, and which changes would make it fit. The need
//! is a projection, since the job died before its peak. Each change has the peak that it would leave, from a
//! replay of the job's own step. [When it does not fit](../capacity.md) has the changes and their accuracy.
//!
//! A job can fit its first step and die in its second. Adam's state, twice the parameters, appears only at
//! the end of step 1, and the projection counts it from the start.

use std::rc::Rc;

use super::Evidence;
use crate::case::Case;
use crate::finding::Finding;
use crate::in_the_way::{self, Needless};
use crate::scene::Scene;

pub struct OomCapacity<'a> {
    pub scene: Rc<Scene<'a>>,
    pub needless: Option<Needless<'a>>,
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    in_the_way::finding(case, scene, |needless| {
        Evidence::OomCapacity(OomCapacity { scene: scene.clone(), needless })
    })
}
