//! How the CUDA allocator is set up, and which stream its cache grows for.

use vramscope_wire::allocator::{Growth, Settings};
use vramscope_wire::{Detail, Ring};

use crate::symbols::{self, real};

const OLD_VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";
const NEW_VARIABLE: &str = "PYTORCH_ALLOC_CONF";

/// `c10::cuda::CUDAStream`, which is returned in two registers.
#[repr(C)]
struct Stream {
    device: u16,
    id: i64,
}

real! {
    CURRENT_STREAM: extern "C-unwind" fn(i8) -> Stream = c"libc10_cuda.so", c"_ZN3c104cuda20getCurrentCUDAStreamEa";
}

/// The allocator has read its settings by now.
#[cold]
pub fn report_settings(ring: &Ring) {
    let find = |name| symbols::in_library(c"libc10_cuda.so", name);
    // The new name came with a new parser. The old one, where it is set, still replaces it whole.
    let knows_new_name = find(
            c"_ZN3c104cuda20CUDACachingAllocator19CUDAAllocatorConfig20parseAllocatorConfigERKNS_16CachingAllocator15ConfigTokenizerEmRb",
        );
    let read = |name| std::env::var(name).ok();
    let variable =
        if knows_new_name.is_some() && read(OLD_VARIABLE).is_none() { NEW_VARIABLE } else { OLD_VARIABLE };
    ring.detail(&Detail::AllocatorSettings(Settings {
        variable: variable.into(),
        value: read(variable).unwrap_or_default(),
        visible_devices: read("CUDA_VISIBLE_DEVICES"),
    }));
}

/// The allocator has just asked for this device's stream itself, so asking again starts nothing.
pub fn report_growth(ring: &Ring, device: u8, bytes: u64) {
    if let Some(current_stream) = CURRENT_STREAM.get() {
        let stream = current_stream(device as i8).id;
        ring.detail(&Detail::Growth(Growth { device, stream, bytes }));
    }
}
