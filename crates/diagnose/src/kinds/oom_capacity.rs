//! The step does not fit. Nothing leaks.
//!
//! The finding says how much the job needs, the largest parts of that, and the fastest change that makes
//! it fit. The need is a projection, since the job died before its peak. A change's figure comes from a replay of the
//! job's own step. `--remedies` lists the other changes, and docs/capacity.md explains them.
//!
//! Where the job held something that it had no use for, such as gradients during a rollout, letting go of that is the
//! fix. docs/phases.md lists the cases.
//!
//! A job can fit its first step and die in its second. Adam's state, twice the parameters, appears only at
//! the end of step 1, and the projection counts it from the start.

use std::rc::Rc;

use vramscope_capacity::Assessment;
use vramscope_report::{Percent, Role};

use super::Evidence;
use crate::case::Case;
use crate::finding::Finding;
use crate::in_the_way::{self, Needless};
use crate::scene::Scene;

/// Less optimizer state than this share of what was live explains nothing.
const LEAST_STATE: Percent = Percent(2.0);

pub struct OomCapacity<'a> {
    pub scene: Rc<Scene<'a>>,
    pub needless: Option<Needless<'a>>,
    /// Step 1 fitted only because its peak came before the optimizer had made its state.
    pub state_came_late: bool,
    pub leak: Leak,
}

/// How surely a leak has been ruled out.
#[derive(Clone, Copy, PartialEq)]
pub enum Leak {
    /// Steps repeated, and nothing grew.
    RuledOut,
    NotSeen,
    /// Events were dropped.
    Unknown,
}

impl<'a> OomCapacity<'a> {
    pub(crate) fn new(scene: &Rc<Scene<'a>>, needless: Option<Needless<'a>>) -> Self {
        let Scene { process, failure, heap, .. } = **scene;
        let had_no_state = !heap.first_step.iter().any(|account| account.role == Role::OptimizerState);
        let is_second_pass = failure.backwards == 1 + u64::from(failure.oom.in_backward);
        let state_came_late = had_no_state
            && is_second_pass
            && scene.analysis.projection().has_stepped
            && LEAST_STATE.is_reached(scene.live_as(Role::OptimizerState), failure.live);
        let leak = match () {
            _ if process.dropped > 0 => Leak::Unknown,
            _ if failure.backwards > 1 && process.repeats_backward() => Leak::RuledOut,
            _ => Leak::NotSeen,
        };
        OomCapacity { scene: scene.clone(), needless, state_came_late, leak }
    }

    pub fn assessment(&self) -> &Assessment {
        self.scene.assessment()
    }

    /// Whether letting go of the needless memory makes the job fit, with no other change.
    pub fn is_cured_by_release(&self) -> bool {
        let Assessment { need, room, .. } = self.assessment();
        match self.needless {
            Some(Needless::Checkpoint { failed_while_loading, .. }) => failed_while_loading,
            Some(Needless::LoadedState { .. }) => true,
            Some(
                Needless::OldValues { bytes, .. }
                | Needless::SpentGradients { bytes, .. }
                | Needless::UnshardedGradients { bytes, .. }
                | Needless::Buckets { bytes, .. }
                | Needless::IdleModel { bytes, .. },
            ) => room.is_some_and(|room| need.tensor_bytes.saturating_sub(bytes) <= room.with_slack()),
            Some(Needless::GraphBreak { .. }) | None => false,
        }
    }
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    in_the_way::finding(case, scene, |needless| Evidence::OomCapacity(OomCapacity::new(scene, needless)))
}
