//! Memory that comes with its address: device, managed and pinned, and its sharing by IPC.

use vramscope_sim_machine::Import;
use vramscope_sim_machine::abi::{Code, INVALID_VALUE, IpcHandle, NOT_FOUND, OUT_OF_MEMORY, Out, Status};

use crate::pages::{GRANULE, Pages};
use crate::state::{Driver, RETRYING, driver};

const MEMORY_TYPE: i32 = 2;
const IS_MANAGED: i32 = 8;
const DEVICE_ORDINAL: i32 = 9;

pub struct Block {
    pages: Pages,
    ordinal: usize,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pooled,
    /// Never charged: pages move to the GPU when a kernel touches them, and no kernel runs.
    Managed,
    Pinned,
    Imported {
        slot: usize,
    },
}

impl Driver {
    pub fn allocate(&mut self, ordinal: usize, size: usize, kind: Kind) -> Result<usize, Code> {
        if size == 0 {
            return Err(INVALID_VALUE);
        }
        let pages = Pages::usable(size)?;
        match kind {
            Kind::Device => {
                self.charge(ordinal, size.next_multiple_of(GRANULE))?;
                RETRYING.set(false);
            }
            Kind::Pooled => self.take_from_pool(ordinal, size)?,
            Kind::Managed | Kind::Pinned | Kind::Imported { .. } => {}
        }
        let base = pages.base;
        self.blocks.insert(base, Block { pages, ordinal, kind });
        Ok(base)
    }

    /// Frees the block at `base`, if it is of a kind that the calling function may free.
    pub fn free(&mut self, base: usize, allowed: fn(Kind) -> bool) -> Status {
        if base == 0 {
            return Ok(());
        }
        let block = self.blocks.get(&base).filter(|block| allowed(block.kind)).ok_or(INVALID_VALUE)?;
        let (ordinal, size) = (block.ordinal, block.pages.size);
        match block.kind {
            Kind::Device => self.refund(ordinal, size.next_multiple_of(GRANULE)),
            Kind::Pooled => self.devices[ordinal].pool.put_back(size),
            Kind::Imported { slot } => self.slot.close_import(slot),
            Kind::Managed | Kind::Pinned => {}
        }
        self.blocks.remove(&base);
        Ok(())
    }

    fn block_at(&self, address: usize) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        block.pages.contains(address, 1).then_some(block)
    }

    /// Describes a block of this process to another.
    pub fn export(&self, ordinal: usize, block: usize, size: usize) -> IpcHandle {
        let words = [self.slot.index(), block, size, self.devices[ordinal].gpu];
        IpcHandle::from_words(words.map(|word| word as u64))
    }

    /// Returns the import's slot and size. The exporter must be another process, and alive.
    pub fn import(&mut self, handle: IpcHandle) -> Result<(usize, usize), Code> {
        let [exporter, block, bytes, gpu] = handle.words();
        let import = Import { exporter: exporter as usize, block, bytes, gpu: gpu as usize };
        let is_sound = bytes > 0 && gpu < self.machine.settings().gpus.into();
        if !is_sound
            || import.exporter == self.slot.index()
            || self.machine.occupant(import.exporter).is_none()
        {
            return Err(INVALID_VALUE);
        }
        Ok((self.slot.open_import(import).ok_or(OUT_OF_MEMORY)?, bytes as usize))
    }
}

pub fn allocate_here(address: Out<usize>, size: usize, kind: Kind) -> Status {
    let mut driver = driver()?;
    let ordinal = driver.current()?;
    address.give(driver.allocate(ordinal, size, kind)?)
}

pub fn is_on_device(kind: Kind) -> bool {
    matches!(kind, Kind::Device | Kind::Pooled | Kind::Managed)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<usize>, size: usize) -> Status {
    allocate_here(address, size, Kind::Device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocManaged(address: Out<usize>, size: usize, _flags: u32) -> Status {
    allocate_here(address, size, Kind::Managed)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(base: usize) -> Status {
    driver()?.free(base, is_on_device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(address: Out<usize>, size: usize, _flags: u32) -> Status {
    allocate_here(address, size, Kind::Pinned)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(address: Out<usize>, size: usize) -> Status {
    allocate_here(address, size, Kind::Pinned)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(base: usize) -> Status {
    driver()?.free(base, |kind| kind == Kind::Pinned)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAddressRange_v2(base: Out<usize>, size: Out<usize>, address: usize) -> Status {
    let driver = driver()?;
    let linear = driver.block_at(address).map(|block| (block.pages.base, block.pages.size));
    let mapped = || driver.vmm.mapping_at(address).map(|mapping| (mapping.base, mapping.size));
    let range = linear.or_else(mapped).ok_or(NOT_FOUND)?;
    base.give(range.0)?;
    size.give(range.1)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttribute(value: Out<u32>, attribute: i32, address: usize) -> Status {
    let driver = driver()?;
    let linear = driver.block_at(address).map(|block| (block.ordinal, block.kind));
    let mapped = || driver.vmm.mapping_at(address).map(|mapping| (mapping.ordinal, Kind::Device));
    let (ordinal, kind) = linear.or_else(mapped).ok_or(INVALID_VALUE)?;
    value.give(match attribute {
        MEMORY_TYPE if kind == Kind::Pinned => 1,
        MEMORY_TYPE => 2,
        IS_MANAGED => (kind == Kind::Managed).into(),
        DEVICE_ORDINAL => ordinal as u32,
        _ => return Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) -> Status {
    let driver = driver()?;
    let block = driver.block_at(address).filter(|block| block.kind == Kind::Device).ok_or(INVALID_VALUE)?;
    handle.give(driver.export(block.ordinal, block.pages.base, block.pages.size))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(address: Out<usize>, handle: IpcHandle, _flags: u32) -> Status {
    let mut driver = driver()?;
    let ordinal = driver.current()?;
    let (slot, size) = driver.import(handle)?;
    let base = driver.allocate(ordinal, size, Kind::Imported { slot });
    address.give(base.inspect_err(|_| driver.slot.close_import(slot))?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcCloseMemHandle(base: usize) -> Status {
    driver()?.free(base, |kind| matches!(kind, Kind::Imported { .. }))
}
