use serde::{Deserialize, Serialize};

/// One `vramscope run` among those of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub node: u32,
    pub host: String,
    pub ranks: Vec<u32>,
    /// On the job's clock, which starts with the earliest node.
    pub started_seconds: f64,
    pub seconds: f64,
    pub exit_status: Option<i32>,
}
