//! The changes with which `vramscope fit --fix` made a job fit.

use serde::{Deserialize, Serialize};

use crate::Edit;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FitPlan {
    pub changes: Vec<PlannedChange>,
    /// The estimated time with the changes, over the time without. Absent where it cannot be estimated.
    pub slowdown: Option<f64>,
    /// How much more of the host's memory the job takes.
    pub host_bytes: u64,
    pub changes_results: bool,
    pub edits: Vec<Edit>,
    /// The command that runs the changed job.
    pub command: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedChange {
    /// A remedy's name, or the kind of the finding that it cures.
    pub name: String,
    pub how: String,
}

/// How an edited job was seen to differ from the original, or could not be shown not to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Samples,
    Steps,
    /// An epoch ends in a short batch, whose parts a trainer weighs as if they were whole.
    LastBatch,
    LossWeights,
    /// The loss is no weighted sum of means and sums, as far as the simulation shows.
    LossUnknown,
    SamplesMeet,
    /// A `collate_fn` would get fewer samples, and its rows depend on other samples or on draws of its own.
    Collation,
    RunningStatistics,
}
