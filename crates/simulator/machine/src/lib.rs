//! What the simulator's libraries share: the machine's state, and the vocabulary of NVIDIA's C interfaces.

pub mod abi;
mod chip;
pub mod library;
pub mod loader;
mod memory;
pub mod notes;
pub mod setup;

pub use chip::Chip;
pub use memory::{
    Holder, Import, MACHINE_VARIABLE, MAX_GPUS, Machine, Quirk, Request, Settings, Slot, Usage,
};

pub const CUDA_VERSION: i32 = 13000;

/// Differs between machines, so that simulations running side by side are not taken for one.
pub fn uuid(gpu: usize) -> [u8; 16] {
    let mut uuid = [0x5a; 16];
    uuid[..8].copy_from_slice(&Machine::get().map_or(0, |machine| machine.settings().serial).to_le_bytes());
    uuid[15] = gpu as u8;
    uuid
}

/// As NVML and `CUDA_VISIBLE_DEVICES` spell it.
pub fn uuid_text(gpu: usize) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid(gpu)));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

pub fn pci_bus(gpu: usize) -> usize {
    gpu + 1
}
