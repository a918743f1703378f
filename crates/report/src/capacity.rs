//! What fills a device, and what each change to the job would save.

use std::cmp::Reverse;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Location, Role, Table};

/// What is less than a fiftieth of the whole gets no row.
const LEAST_ROW: u64 = 50;
const PARTS_PER_ROW: usize = 3;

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

/// Such as "16 x float32[8, 1024, 4096] from silu in model.layers.*.mlp, activations.py:103".
impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = if self.count > 1 { format!("{} x ", self.count) } else { String::new() };
        let pieces = [
            self.shape.as_ref().map(|shape| format!("{count}{shape}")),
            self.operation.as_ref().map(|operation| format!("from {operation}")),
            self.module.as_ref().map(|module| format!("in {module}")),
        ];
        let what = pieces.into_iter().flatten().collect::<Vec<_>>().join(" ");
        let place = self.library_location.as_ref().or(self.location.as_ref());
        let place = place.map(|at| format!("{}:{}", at.file.rsplit('/').next().unwrap_or_default(), at.line));
        let clauses: Vec<String> =
            Some(what).filter(|what| !what.is_empty()).into_iter().chain(place).collect();
        f.write_str(&clauses.join(", "))
    }
}

/// Parts that are the same kind of thing.
pub struct PartGroup<'a> {
    pub what: String,
    pub bytes: u64,
    /// Largest first.
    pub parts: Vec<&'a Part>,
}

impl PartGroup<'_> {
    /// Those that are large enough to mention, largest first.
    pub fn all(parts: &[Part]) -> Vec<PartGroup<'_>> {
        let mut groups: Vec<PartGroup> = Vec::new();
        for part in parts {
            match groups.iter_mut().find(|group| group.what == part.what()) {
                Some(group) => {
                    group.bytes += part.bytes;
                    group.parts.push(part);
                }
                None => groups.push(PartGroup { what: part.what(), bytes: part.bytes, parts: vec![part] }),
            }
        }
        let whole: u64 = groups.iter().map(|group| group.bytes).sum();
        groups.retain(|group| group.bytes >= whole / LEAST_ROW);
        groups.sort_by_key(|group| Reverse(group.bytes));
        groups
    }

    /// A row for each group, and under it the largest of its parts that a step makes.
    pub fn table(parts: &[Part]) -> Table {
        let (whole, groups) = (parts.iter().map(|part| part.bytes).sum::<u64>(), PartGroup::all(parts));
        let is_shown = |part: &&&Part| {
            let lasts = matches!(part.role, Role::Parameter | Role::Gradient | Role::OptimizerState);
            !lasts && part.bytes >= whole / LEAST_ROW && !part.to_string().is_empty()
        };
        let mut rows = Vec::new();
        for PartGroup { what, bytes, parts } in &groups {
            rows.push(vec![Bytes(*bytes).to_string(), what.clone()]);
            let largest = parts.iter().filter(is_shown).take(PARTS_PER_ROW);
            rows.extend(largest.map(|part| vec![Bytes(part.bytes).to_string(), format!("  {part}")]));
        }
        let rest = whole - groups.iter().map(|group| group.bytes).sum::<u64>();
        rows.extend((rest > 0).then(|| vec![Bytes(rest).to_string(), "everything else".into()]));
        Table { header: Vec::new(), rows }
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
