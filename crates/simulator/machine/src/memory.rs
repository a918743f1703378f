//! Who holds how much on each GPU, in one file that every simulated process maps.
//!
//! A process holds a record lock on its slot's byte of the file. The kernel drops that lock at exit, kill
//! or exec, and fork does not pass it on, so "the lock is held" is exactly "the memory is still in use".

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::{io, mem, ptr};

use crate::Chip;

pub const MACHINE_VARIABLE: &str = "VRAMSCOPE_SIM_BOARD";
pub const MAX_GPUS: usize = 16;
const MAX_SLOTS: usize = 4096;
const MAX_IMPORTS: usize = 2048;
/// The byte whose lock makes "check for room, then take it" one step.
const CHARGING: usize = MAX_SLOTS;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Settings {
    pub serial: u64,
    pub capacity: u64,
    pub context_bytes: u64,
    /// For each process on each GPU.
    pub quota: u64,
    /// How far past its capacity a GPU can be filled, by those who insist.
    pub overdraft: u64,
    /// The last bytes of the capacity, which also go only to those who insist. So a job that comes close to the
    /// limit shows how much of its cache it can really give back.
    pub margin: u64,
    pub chip: Chip,
    pub gpus: u32,
    pub pid_offset: u32,
    pub quirk: Quirk,
}

/// A way in which NVML falls short.
#[repr(u64)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    None,
    HiddenProcesses,
    Mig,
    OldDriver,
    UnifiedMemory,
    Wsl,
}

#[repr(C)]
struct Shared {
    settings: Settings,
    launches: AtomicU64,
    peaks: [AtomicU64; MAX_GPUS],
    peaks_without_benchmarks: [AtomicU64; MAX_GPUS],
    peak_demand: [AtomicU64; MAX_GPUS],
    seats_taken: AtomicUsize,
    slots: [SeatState; MAX_SLOTS],
}

#[repr(C)]
struct SeatState {
    /// A bit for each GPU that lists the process.
    listed: AtomicU32,
    bytes: [AtomicU64; MAX_GPUS],
    imports_used: AtomicUsize,
    imports: [ImportState; MAX_IMPORTS],
}

/// Vacant while `bytes` is zero.
#[repr(C)]
struct ImportState {
    bytes: AtomicU64,
    block: AtomicU64,
    exporter: AtomicU32,
    gpu: AtomicU32,
}

/// Another process's block, mapped by IPC.
#[derive(Clone, Copy)]
pub struct Import {
    pub exporter: usize,
    /// Identifies the block among its exporter's.
    pub block: u64,
    pub bytes: u64,
    pub gpu: usize,
}

pub struct Holder {
    /// In the asker's PID namespace; zero if it is not visible there.
    pub pid: u32,
    pub bytes: u64,
}

/// The most that a GPU has held.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub peak: u64,
    /// The same, leaving out each [`Request::Benchmark`].
    pub peak_without_benchmarks: u64,
    /// The same, of the moments when a request had just been refused, and so caches had been given back.
    /// It counts a request that even the overdraft could not meet, and then passes `peak`.
    pub peak_demand: u64,
}

pub struct Machine {
    file: File,
    shared: &'static Shared,
}

impl Machine {
    pub fn create(path: &Path, settings: Settings) -> io::Result<()> {
        let file = File::create_new(path)?;
        file.set_len(size_of::<Shared>() as u64)?;
        // SAFETY: `Settings` is plain data without padding.
        let bytes: [u8; size_of::<Settings>()] = unsafe { mem::transmute(settings) };
        file.write_all_at(&bytes, 0)
    }

    /// The machine that this process was started on.
    pub fn get() -> Option<&'static Machine> {
        static BOARD: OnceLock<Option<Machine>> = OnceLock::new();
        BOARD.get_or_init(|| Machine::open(std::env::var_os(MACHINE_VARIABLE)?.as_ref())).as_ref()
    }

    pub fn open(path: &Path) -> Option<Machine> {
        let file = File::options().read(true).write(true).open(path).ok()?;
        let (size, access) = (size_of::<Shared>(), libc::PROT_READ | libc::PROT_WRITE);
        if file.metadata().ok()?.len() != size as u64 {
            return None;
        }
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let address =
            unsafe { libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        // SAFETY: `create` wrote the settings, which never change. The rest is atomics, and is never unmapped.
        (address != libc::MAP_FAILED).then(|| Machine { file, shared: unsafe { &*address.cast() } })
    }

    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub fn usage(&self, gpu: usize) -> Usage {
        Usage {
            peak: self.shared.peaks[gpu].load(SeqCst),
            peak_without_benchmarks: self.shared.peaks_without_benchmarks[gpu].load(SeqCst),
            peak_demand: self.shared.peak_demand[gpu].load(SeqCst),
        }
    }

    pub fn count_launch(&self) {
        self.shared.launches.fetch_add(1, SeqCst);
    }

    /// Of kernels, by all processes.
    pub fn launches(&self) -> u64 {
        self.shared.launches.load(SeqCst)
    }

    pub fn take_slot(&'static self) -> Option<Slot> {
        let index = self.shared.seats_taken.fetch_add(1, SeqCst);
        let state = self.shared.slots.get(index)?;
        self.lock(libc::F_SETLK, libc::F_WRLCK, index)?;
        Some(Slot { machine: self, index, state })
    }

    /// The living process in this slot.
    pub fn occupant(&self, slot: usize) -> Option<u32> {
        // Unlike F_GETLK, this sees the caller's own lock too.
        let lock = self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, slot)?;
        (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid as u32)
    }

    /// A shared block is charged to its exporter, and to one importer once the exporter has gone.
    pub fn holders(&self, gpu: usize) -> Vec<Holder> {
        let mut inherited = HashSet::new();
        let mut holders = Vec::new();
        for (index, slot) in self.shared.slots.iter().enumerate().take(self.shared.seats_taken.load(SeqCst)) {
            if slot.listed.load(SeqCst) & (1 << gpu) == 0 {
                continue;
            }
            let Some(pid) = self.occupant(index) else {
                slot.listed.store(0, SeqCst);
                continue;
            };
            let mut bytes = slot.bytes[gpu].load(SeqCst);
            for import in &slot.imports[..slot.imports_used.load(SeqCst)] {
                let (size, exporter) = (import.bytes.load(SeqCst), import.exporter.load(SeqCst));
                if size > 0
                    && import.gpu.load(SeqCst) as usize == gpu
                    && self.occupant(exporter as usize).is_none()
                    && inherited.insert((exporter, import.block.load(SeqCst)))
                {
                    bytes += size;
                }
            }
            holders.push(Holder { pid, bytes });
        }
        holders
    }

    pub fn used(&self, gpu: usize) -> u64 {
        self.holders(gpu).iter().map(|holder| holder.bytes).sum()
    }

    pub fn free(&self, gpu: usize) -> u64 {
        self.settings().capacity.saturating_sub(self.used(gpu))
    }

    fn lock(&self, command: i32, kind: i32, byte: usize) -> Option<libc::flock> {
        let mut lock =
            libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
        // SAFETY: each of the commands used here takes a pointer to a `flock`.
        while unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) } != 0 {
            if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
                return None;
            }
        }
        Some(lock)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Ordinary,
    /// The job cannot do without it, so it may use the overdraft.
    Insistent,
    /// The workspace in which `cudnn.benchmark` tries its engines. It would be smaller on a fuller card.
    Benchmark,
}

/// This process's place on the machine.
pub struct Slot {
    machine: &'static Machine,
    index: usize,
    state: &'static SeatState,
}

impl Slot {
    pub fn index(&self) -> usize {
        self.index
    }

    /// Takes the bytes if the GPU and the quota have room.
    pub fn charge(&mut self, gpu: usize, bytes: u64, request: Request) -> bool {
        let may_overdraw = request == Request::Insistent;
        self.machine.lock(libc::F_SETLKW, libc::F_WRLCK, CHARGING);
        let shared = self.machine.shared;
        let allowed = shared.settings.quota.saturating_sub(self.state.bytes[gpu].load(SeqCst));
        let room = match may_overdraw {
            true => shared.settings.capacity + shared.settings.overdraft,
            false => shared.settings.capacity - shared.settings.margin,
        };
        let used = self.machine.used(gpu).saturating_add(bytes);
        let fits = used <= room && bytes <= allowed;
        if may_overdraw {
            shared.peak_demand[gpu].fetch_max(used, SeqCst);
        }
        if fits {
            shared.peaks[gpu].fetch_max(used, SeqCst);
            if request != Request::Benchmark {
                shared.peaks_without_benchmarks[gpu].fetch_max(used, SeqCst);
            }
            self.state.bytes[gpu].fetch_add(bytes, SeqCst);
            self.state.listed.fetch_or(1 << gpu, SeqCst);
        }
        self.machine.lock(libc::F_SETLK, libc::F_UNLCK, CHARGING);
        fits
    }

    pub fn refund(&mut self, gpu: usize, bytes: u64) {
        self.state.bytes[gpu].fetch_sub(bytes, SeqCst);
    }

    /// Returns the slot to pass to [`Self::close_import`].
    pub fn open_import(&mut self, import: Import) -> Option<usize> {
        let slot = self.state.imports.iter().position(|slot| slot.bytes.load(SeqCst) == 0)?;
        let state = &self.state.imports[slot];
        state.exporter.store(import.exporter as u32, SeqCst);
        state.block.store(import.block, SeqCst);
        state.gpu.store(import.gpu as u32, SeqCst);
        state.bytes.store(import.bytes, SeqCst);
        self.state.imports_used.fetch_max(slot + 1, SeqCst);
        self.state.listed.fetch_or(1 << import.gpu, SeqCst);
        Some(slot)
    }

    pub fn close_import(&mut self, slot: usize) {
        self.state.imports[slot].bytes.store(0, SeqCst);
    }
}
