//! What the driver knows about this process.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use vramscope_sim_machine::abi::{
    Code, INVALID_CONTEXT, INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, OUT_OF_MEMORY, Status,
};
use vramscope_sim_machine::{Machine, Request, Slot, notes, uuid_text};

use crate::callers::wants_workspace;
use crate::linear::Block;
use crate::pool::Pool;
use crate::vmm::Virtual;

static STARTED: OnceLock<Option<Started>> = OnceLock::new();

thread_local! {
    /// The thread's context, as its handle; zero for none.
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
    /// The thread was refused memory, and has not yet got what it was after.
    pub static RETRYING: Cell<bool> = const { Cell::new(false) };
    /// The thread has asked how much is free, as `cudnn.benchmark` does before it takes its workspace.
    pub static HAS_ASKED_FOR_ROOM: Cell<bool> = const { Cell::new(false) };
}

struct Started {
    pid: u32,
    driver: Mutex<Driver>,
}

pub struct Driver {
    pub machine: &'static Machine,
    pub slot: Slot,
    /// By CUDA's ordinal.
    pub devices: Vec<Device>,
    /// By base address.
    pub blocks: BTreeMap<usize, Block>,
    pub vmm: Virtual,
}

pub struct Device {
    /// NVML's index.
    pub gpu: usize,
    pub has_context: bool,
    pub pool: Pool,
}

/// Reads `CUDA_VISIBLE_DEVICES`, once.
pub fn start() -> Status {
    STARTED.get_or_init(|| {
        let machine = Machine::get()?;
        let list = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let devices = visible(list.as_deref(), machine.settings().gpus as usize)
            .into_iter()
            .map(|gpu| Device { gpu, has_context: false, pool: Pool::default() })
            .collect();
        let driver = Driver {
            machine,
            slot: machine.take_slot()?,
            devices,
            blocks: BTreeMap::new(),
            vmm: Virtual::default(),
        };
        Some(Started { pid: std::process::id(), driver: Mutex::new(driver) })
    });
    if driver()?.devices.is_empty() { Err(NO_DEVICE) } else { Ok(()) }
}

/// Fails in the child of a fork, as the real driver does, and so never waits for a lock that was copied.
pub fn driver() -> Result<MutexGuard<'static, Driver>, Code> {
    let started = STARTED.get().and_then(Option::as_ref).filter(|started| started.pid == std::process::id());
    Ok(started.ok_or(NOT_INITIALIZED)?.driver.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Indices or unambiguous UUID prefixes, up to the first entry that is neither.
fn visible(list: Option<&str>, gpus: usize) -> Vec<usize> {
    let Some(list) = list else { return (0..gpus).collect() };
    let by_uuid = |prefix: &str| {
        let mut matches =
            (0..gpus).filter(|&gpu| prefix.starts_with("GPU-") && uuid_text(gpu).starts_with(prefix));
        matches.next().filter(|_| matches.next().is_none())
    };
    let named = |entry: &str| entry.parse().ok().filter(|&gpu| gpu < gpus).or_else(|| by_uuid(entry));
    list.split(',').map(str::trim).map_while(named).take(gpus).collect()
}

/// Contexts and pools are one to a device, so their handles are the ordinal, moved away from null.
pub fn handle_of(ordinal: usize) -> usize {
    (ordinal + 1) << 12
}

impl Driver {
    pub fn ordinal(&self, ordinal: i32) -> Result<usize, Code> {
        usize::try_from(ordinal).ok().filter(|&ordinal| ordinal < self.devices.len()).ok_or(INVALID_DEVICE)
    }

    pub fn gpu(&self, ordinal: i32) -> Result<usize, Code> {
        Ok(self.devices[self.ordinal(ordinal)?].gpu)
    }

    pub fn ordinal_of(&self, handle: usize) -> Option<usize> {
        (0..self.devices.len()).find(|&ordinal| handle_of(ordinal) == handle)
    }

    /// The ordinal of the thread's context.
    pub fn current(&self) -> Result<usize, Code> {
        self.ordinal_of(CURRENT.get()).ok_or(INVALID_CONTEXT)
    }

    /// A full GPU refuses once, so that the caller gives back its cache. The retry may use the overdraft.
    pub fn charge(&mut self, ordinal: usize, bytes: usize) -> Status {
        let (gpu, settings) = (self.devices[ordinal].gpu, self.machine.settings());
        let is_benchmark = HAS_ASKED_FOR_ROOM.get() && settings.overdraft > 0 && wants_workspace();
        HAS_ASKED_FOR_ROOM.set(is_benchmark);
        // PyTorch can do without a workspace, by a slower engine. So that is never part of what a job needs.
        if settings.overdraft > 0
            && self.machine.free(gpu) < bytes as u64 + settings.margin
            && wants_workspace()
        {
            if RETRYING.replace(!RETRYING.get()) {
                notes::write(notes::NO_WORKSPACE, &bytes.to_string());
            }
            return Err(OUT_OF_MEMORY);
        }
        let request = match () {
            () if is_benchmark => Request::Benchmark,
            () if RETRYING.get() => Request::Insistent,
            () => Request::Ordinary,
        };
        if self.slot.charge(gpu, bytes as u64, request) {
            return Ok(());
        }
        RETRYING.set(true);
        Err(OUT_OF_MEMORY)
    }

    /// For callers that have no cache to give back, and so never retry.
    pub fn insist(&mut self, ordinal: usize, bytes: usize) -> Status {
        let mut charge = |request| self.slot.charge(self.devices[ordinal].gpu, bytes as u64, request);
        if charge(Request::Ordinary) || charge(Request::Insistent) { Ok(()) } else { Err(OUT_OF_MEMORY) }
    }

    pub fn refund(&mut self, ordinal: usize, bytes: usize) {
        self.slot.refund(self.devices[ordinal].gpu, bytes as u64);
    }
}
