use std::fmt;

use serde::{Deserialize, Serialize};

/// Where memory lives: `cpu`, or `gpu:N` with nvidia-smi's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Device {
    Gpu(u32),
    Cpu,
}

/// The name used in sentences.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Gpu(index) => write!(f, "GPU {index}"),
            Device::Cpu => f.write_str("the CPU"),
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> String {
        match device {
            Device::Gpu(index) => format!("gpu:{index}"),
            Device::Cpu => "cpu".into(),
        }
    }
}

impl TryFrom<String> for Device {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.strip_prefix("gpu:").and_then(|index| index.parse().ok()) {
            Some(index) => Ok(Device::Gpu(index)),
            None if text == "cpu" => Ok(Device::Cpu),
            None => Err(format!("{text:?} is neither cpu nor gpu:N")),
        }
    }
}
