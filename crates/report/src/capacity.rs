//! What fills a device, and what each change to the job would save.

use serde::{Deserialize, Serialize};

use crate::{Location, Role};

/// One process's need of one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capacity {
    /// The peak of live tensors that the job was heading for: projected after a failure, and else the peak.
    pub needs_allocated_bytes: Option<u64>,
    /// The live tensors at the process's own peak, largest first. They add up to it.
    pub peak_parts: Vec<Part>,
    /// Those that keep the results come first, and then those with the lowest peak.
    pub remedies: Vec<Remedy>,
    /// The savings that the job makes already, such as "activation checkpointing".
    pub already_on: Vec<String>,
}

/// Like tensors of like layers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Part {
    /// Such as `model.layers.*.mlp`. A module that has no name goes by its class.
    pub module: Option<String>,
    /// Such as `silu`, or `silu backward`.
    pub operation: Option<String>,
    pub role: Role,
    /// What they are, where the role does not say: "logits", "attention matrices", "KV cache".
    pub name: Option<String>,
    /// Such as `float32[8, 1024, 4096]`.
    pub shape: Option<String>,
    pub count: u64,
    pub bytes: u64,
    /// The user's innermost line.
    pub location: Option<Location>,
    /// The innermost line of a library other than PyTorch, where one lies between that and the operator.
    pub library_location: Option<Location>,
}

impl Part {
    /// Its name, or else its role.
    pub fn what(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.role.to_string())
    }
}

/// One change to the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remedy {
    /// Such as `half-batch`.
    pub name: String,
    /// The peak of live tensors with this one change made.
    pub peak_allocated_bytes: Option<u64>,
    /// What to do, in the words of the job's framework.
    pub how: String,
    pub changes_results: bool,
}
