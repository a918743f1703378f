//! How PyTorch's CUDA allocator is set up, and whom it reserves for.

use serde::{Deserialize, Serialize};

/// The environment when the allocator first reserved anything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The variable that this PyTorch takes the allocator's settings from, and its value.
    pub variable: String,
    pub value: String,
    pub visible_devices: Option<String>,
}

/// The allocator has reserved more, which only this stream can use again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    pub device: u8,
    pub stream: i64,
    pub bytes: u64,
}

/// What the allocator holds on one GPU, in a process that made some of it before it was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub device: u8,
    pub live: u64,
    pub reserved: u64,
    /// It was read under the allocator's lock, so it is in order with the events.
    pub is_exact: bool,
}
