//! Finding and naming GPUs.

use vramscope_sim_machine::abi::{Code, Out, Status, Text, TextBuffer};
use vramscope_sim_machine::{Quirk, pci_bus, uuid_text};

use crate::{INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, machine};

/// The GPU's index plus one, so that none is null, with a flag for its MIG instance.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(usize);

impl Handle {
    const INSTANCE: usize = 1 << 8;

    pub fn gpu(self) -> Result<usize, Code> {
        let gpus = machine()?.settings().gpus as usize;
        (self.0 & !Self::INSTANCE).checked_sub(1).filter(|&gpu| gpu < gpus).ok_or(INVALID_ARGUMENT)
    }

    pub fn is_instance(self) -> bool {
        self.0 & Self::INSTANCE != 0
    }
}

fn find(is_wanted: impl Fn(usize) -> bool) -> Result<Handle, Code> {
    let gpu = (0..machine()?.settings().gpus as usize).find(|&gpu| is_wanted(gpu));
    gpu.map(|gpu| Handle(gpu + 1)).ok_or(NOT_FOUND)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> Status {
    count.give(machine()?.settings().gpus)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<Handle>) -> Status {
    handle.give(find(|gpu| gpu == index as usize).or(Err(INVALID_ARGUMENT))?)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByUUID(uuid: Text, handle: Out<Handle>) -> Status {
    handle.give(find(|gpu| uuid_text(gpu) == uuid.as_str())?)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(id: Text, handle: Out<Handle>) -> Status {
    let bus = id.as_str().rsplit(':').nth(1).and_then(|bus| usize::from_str_radix(bus, 16).ok());
    handle.give(find(|gpu| Some(pci_bus(gpu)) == bus)?)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(handle: Handle, index: Out<u32>) -> Status {
    index.give(handle.gpu()? as u32)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(handle: Handle, minor: Out<u32>) -> Status {
    minor.give(handle.gpu()? as u32)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetName(_: Handle, name: TextBuffer, size: u32) -> Status {
    name.give(size, machine()?.settings().chip.name())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCudaComputeCapability(_: Handle, major: Out<i32>, minor: Out<i32>) -> Status {
    let chip = machine()?.settings().chip;
    major.give(chip.major)?;
    minor.give(chip.minor)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUUID(handle: Handle, uuid: TextBuffer, size: u32) -> Status {
    uuid.give(size, &uuid_text(handle.gpu()?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(_: Handle, count: Out<u32>) -> Status {
    count.give((machine()?.settings().quirk == Quirk::Mig).into())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(card: Handle, index: u32, instance: Out<Handle>) -> Status {
    match (machine()?.settings().quirk, index) {
        (Quirk::Mig, 0) => instance.give(Handle(card.0 | Handle::INSTANCE)),
        (Quirk::Mig, _) => Err(NOT_FOUND),
        _ => Err(NOT_SUPPORTED),
    }
}

/// The start of `nvmlGpuFabricInfoV_t`.
#[repr(C)]
struct Fabric {
    version_cluster_status_and_clique: [u32; 7],
    state: u8,
}

/// PyTorch's expandable segments need an answer. State zero says that there is no fabric.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(_: Handle, fabric: &mut Fabric) -> Status {
    fabric.state = 0;
    Ok(())
}
