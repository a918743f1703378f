//! How the CUDA allocator is set up, and which stream its cache grows for.

use vramscope_wire::Detail;
use vramscope_wire::allocator::{Growth, Settings};

use crate::session::Session;
use crate::symbols;

const OLD_VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";
const NEW_VARIABLE: &str = "PYTORCH_ALLOC_CONF";

/// `c10::cuda::CUDAStream`, which is returned in two registers.
#[repr(C)]
struct Stream {
    device: u16,
    id: i64,
}

/// What is needed of PyTorch's CUDA library.
pub struct Cache {
    current_stream: Option<extern "C-unwind" fn(i8) -> Stream>,
}

impl Cache {
    /// Reports the settings, which the allocator has read by now.
    #[cold]
    pub fn find(session: &Session) -> Cache {
        let find = |name| symbols::in_library(c"libc10_cuda.so", name);
        // The new name came with a new parser. The old one, where it is set, still replaces it whole.
        let knows_new_name = find(
            c"_ZN3c104cuda20CUDACachingAllocator19CUDAAllocatorConfig20parseAllocatorConfigERKNS_16CachingAllocator15ConfigTokenizerEmRb",
        );
        let read = |name| std::env::var(name).ok();
        let variable = if knows_new_name.is_some() && read(OLD_VARIABLE).is_none() {
            NEW_VARIABLE
        } else {
            OLD_VARIABLE
        };
        session.ring.detail(&Detail::AllocatorSettings(Settings {
            variable: variable.into(),
            value: read(variable).unwrap_or_default(),
            visible_devices: read("CUDA_VISIBLE_DEVICES"),
        }));
        let current_stream = find(c"_ZN3c104cuda20getCurrentCUDAStreamEa");
        // SAFETY: that is the signature of `c10::cuda::getCurrentCUDAStream`.
        let signed = |at| unsafe { std::mem::transmute::<usize, extern "C-unwind" fn(i8) -> Stream>(at) };
        Cache { current_stream: current_stream.map(signed) }
    }

    /// The allocator has just asked for this device's stream itself, so asking again starts nothing.
    pub fn grew(&self, session: &Session, device: u8, bytes: u64) {
        if let Some(current_stream) = self.current_stream {
            let stream = current_stream(device as i8).id;
            session.ring.detail(&Detail::Growth(Growth { device, stream, bytes }));
        }
    }
}
