use std::fmt;

use serde::{Deserialize, Serialize};

/// What a tensor is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Parameter,
    Buffer,
    Gradient,
    OptimizerState,
    /// DDP's buckets and other buffers for collectives.
    Communication,
    /// Saved for a backward pass.
    Activation,
    Input,
    Workspace,
    /// Sent to another process by CUDA IPC.
    Sent,
    #[default]
    Other,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Role::Parameter => "parameters",
            Role::Buffer => "module buffers",
            Role::Gradient => "gradients",
            Role::OptimizerState => "optimizer state",
            Role::Communication => "communication buffers",
            Role::Activation => "activations",
            Role::Input => "inputs",
            Role::Workspace => "workspaces",
            Role::Sent => "sent by IPC",
            Role::Other => "other tensors",
        })
    }
}
