//! What each call of the driver means for memory.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxBuildHasher;
use vramscope_wire::driver::{Driver, Owner, Route};
use vramscope_wire::{Detail, Space};

use crate::session::Session;
use crate::{blocks, cuda, libraries, tasks};

const OUT_OF_MEMORY: c_int = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Lookup,
    RetainPrimary,
    ReleasePrimary,
    CreateContext,
    DestroyContext,
    Alloc,
    AllocPitch,
    AllocManaged,
    AllocPinned,
    Pin,
    Free,
    AllocAsync,
    AllocFromPool,
    FreeAsync,
    TrimPool,
    DestroyPool,
    Synchronize,
    CreateHandle,
    RetainHandle,
    ReleaseHandle,
    Map,
    Unmap,
    ExportHandle,
    ImportHandle,
    Export,
    Import,
    CloseImport,
    BeginCapture,
    EndCapture,
    LoadCode,
    /// Asks for a library's module or a kernel's function.
    FindCode,
    /// Asks for a kernel by its name.
    FindCodeByName,
}

impl Call {
    fn may_move_memory(self) -> bool {
        !matches!(self, Call::FreeAsync | Call::LoadCode | Call::Synchronize)
    }
}

pub struct Arguments {
    registers: [u64; 6],
    ipc_handle: Option<[u64; 8]>,
}

impl Arguments {
    /// # Safety
    /// These are valid arguments of the [`Call`] that they will be used with.
    pub unsafe fn new(registers: [u64; 6], ipc_handle: Option<[u64; 8]>) -> Arguments {
        Arguments { registers, ipc_handle }
    }

    /// The argument at `index`, which is a string by the call's signature in cuda.h.
    fn name(&self, index: usize) -> Option<&CStr> {
        let name = self.registers[index] as *const c_char;
        // SAFETY: the driver is about to read the same string.
        (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })
    }

    /// What the argument at `index` points to, once the driver has accepted it.
    fn behind<T: Copy>(&self, index: usize) -> T {
        // SAFETY: the driver has read or written a `T` there, by the call's signature in cuda.h.
        unsafe { (self.registers[index] as *const T).read_unaligned() }
    }
}

thread_local! {
    static REFUSED: Cell<bool> = const { Cell::new(false) };
}

/// Whether the driver refused this thread's last request for memory.
pub fn take_refusal() -> bool {
    REFUSED.take()
}

fn emit(session: &Session, event: Driver) {
    session.ring.detail(&Detail::Driver(event));
}

/// Frees are recorded first: afterwards another thread may be given the same address.
pub fn before(session: &'static Session, call: Call, arguments: &Arguments) {
    let [first, second, ..] = arguments.registers;
    if call.may_move_memory() {
        session.ring.enter_driver();
    }
    match call {
        Call::Free | Call::FreeAsync if first == 0 => (),
        Call::Free => {
            session.totals.forget_reserved();
            emit(session, Driver::Free { address: first });
            blocks::uncount(session, first);
        }
        Call::FreeAsync => blocks::freed_sized(session, first),
        Call::ReleaseHandle => {
            session.totals.forget_reserved();
            emit(session, Driver::Release { handle: first });
        }
        Call::Unmap => {
            if libraries::owner_of_call() != Owner::Allocator {
                emit(session, Driver::Sleep { address: first, size: second });
            }
            emit(session, Driver::Unmap { address: first, size: second });
        }
        Call::CloseImport => emit(session, Driver::ImportEnd { address: first }),
        // Before the call, so that no other thread asks about a pool that is gone.
        Call::DestroyPool => resize_pool(session, first, None, Some(0)),
        Call::BeginCapture => _ = session.contexts.captures.fetch_add(1, Relaxed),
        Call::LoadCode => loads_code(session),
        _ => (),
    }
}

/// The driver loads code when it is first asked for it in a context. Libraries ask again at every launch.
pub fn finds_code(session: &Session, call: Call, arguments: &Arguments) {
    let handle = arguments.registers[1];
    let name = if call == Call::FindCodeByName { arguments.name(2) } else { None };
    // Most processes have one context, and need not ask for it.
    let context = (session.contexts.opened.load(Relaxed) > 1).then(cuda::current_context);
    let (found, key) = (session.contexts.found_code, FxBuildHasher.hash_one((handle, name, context)));
    if found.get(key).is_none() {
        found.insert(key, 0);
        loads_code(session);
    }
}

/// Kernels load in bursts of hundreds, and only the time matters.
fn loads_code(session: &Session) {
    let now = vramscope_wire::now();
    if now.saturating_sub(session.contexts.code_loaded_at.load(Relaxed)) > 50_000_000 {
        session.contexts.code_loaded_at.store(now, Relaxed);
        emit(session, Driver::CodeLoaded);
    }
}

pub fn after(session: &'static Session, call: Call, arguments: &Arguments, status: c_int) {
    match status {
        0 => succeeded(session, call, arguments),
        OUT_OF_MEMORY => refused(session, call, arguments),
        _ => (),
    }
    // A capture that went wrong ends too.
    if call == Call::EndCapture || (call == Call::BeginCapture && status != 0) {
        let _ = session.contexts.captures.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }
    match call {
        // These come once per tensor. The few that make a pool grow are counted by `resize_pool`.
        Call::AllocAsync | Call::AllocFromPool => session.ring.withdraw_from_driver(),
        _ if call.may_move_memory() => session.ring.leave_driver(),
        _ => (),
    }
}

fn succeeded(session: &'static Session, call: Call, arguments: &Arguments) {
    let [first, second, third, fourth, ..] = arguments.registers;
    let result = || arguments.behind::<u64>(0);
    let stack = || session.origin().0;
    let device = || describe(session, cuda::current_device().unwrap_or(0));
    let allocated = |key, size, device, route| {
        REFUSED.set(false);
        // A pool may have made the room, or have shrunk at a wait that was not seen.
        measure_pools(session);
        emit(
            session,
            Driver::Alloc { key, size, device, route, owner: libraries::owner_of_call(), stack: stack() },
        );
        if let Some(context) =
            created_context(session).filter(|_| !matches!(route, Route::Virtual | Route::PinnedVirtual))
        {
            emit(session, Driver::InContext { address: key, context });
        }
    };
    let token = |handle: Option<[u64; 8]>| FxBuildHasher.hash_one(handle);
    match call {
        // Every library retains the primary context again, and only the first call makes it.
        Call::RetainPrimary if set_bit(&session.contexts.primary, second as u8) => {
            opened_context(session, u64::from(second as u8), describe(session, second as u8));
        }
        Call::ReleasePrimary if !cuda::has_primary_context(first as u8) => {
            session.contexts.primary.fetch_and(!bit(first as u8), Relaxed);
            emit(session, Driver::ContextEnd { id: u64::from(first as u8) });
        }
        Call::CreateContext => {
            _ = session.contexts.created.lock().map(|mut created| created.push(result()));
            opened_context(session, result(), device());
        }
        Call::DestroyContext => {
            _ = session
                .contexts
                .created
                .lock()
                .map(|mut created| created.retain(|&context| context != first));
            emit(session, Driver::ContextEnd { id: first });
        }
        // This is when a pool gives back what is over its threshold, which is 0 by default.
        Call::Synchronize => measure_pools(session),
        Call::Alloc => allocated(result(), second, device(), Route::Linear),
        Call::AllocPitch => allocated(result(), arguments.behind::<u64>(1) * fourth, device(), Route::Linear),
        Call::AllocManaged => allocated(result(), second, device(), Route::Managed),
        Call::AllocPinned => {
            allocated(result(), second, device(), Route::Pinned);
            blocks::count(session, result(), second);
        }
        Call::Pin => allocated(first, second, device(), Route::Pinned),
        Call::AllocAsync => allocated_in_pool(session, result(), second, device(), None),
        Call::AllocFromPool => allocated_in_pool(session, result(), second, device(), Some(third)),
        Call::TrimPool => resize_pool(session, first, None, cuda::pool_size(first)),
        Call::CreateHandle => match handle_device(arguments) {
            Some(device) => allocated(result(), second, describe(session, device), Route::Virtual),
            None => allocated(result(), second, device(), Route::PinnedVirtual),
        },
        Call::RetainHandle => emit(session, Driver::Retain { handle: result() }),
        Call::Map => emit(session, Driver::Map { address: first, size: second, handle: fourth }),
        Call::ExportHandle => emit(session, Driver::ExportHandle { handle: second, stack: stack() }),
        Call::ImportHandle => {
            let owner = libraries::owner_of_call();
            if owner == Owner::Allocator {
                tasks::after_import(session);
            }
            emit(session, Driver::ImportHandle { handle: result(), device: device(), owner, stack: stack() });
        }
        Call::Export => {
            emit(
                session,
                Driver::Export { address: second, token: token(Some(arguments.behind(0))), stack: stack() },
            );
        }
        Call::Import => {
            let (address, token) = (result(), token(arguments.ipc_handle));
            let size = cuda::mapping_size(address).unwrap_or(0);
            emit(session, Driver::Import { address, size, token, device: device(), stack: stack() });
            tasks::after_import(session);
        }
        _ => (),
    }
}

fn refused(session: &Session, call: Call, arguments: &Arguments) {
    let size = arguments.registers[1];
    let (device, size) = match call {
        Call::RetainPrimary => (Some(size as u8), 0),
        Call::Alloc | Call::AllocAsync | Call::AllocFromPool => (cuda::current_device(), size),
        Call::CreateHandle => (handle_device(arguments), size),
        _ => return,
    };
    let Some(device) = device.map(|device| describe(session, device)) else { return };
    match (libraries::owner_of_call(), call) {
        // The caching allocator flushes and tries again, and reports by itself if that fails too.
        (Owner::Allocator, Call::Alloc | Call::CreateHandle) => REFUSED.set(true),
        (Owner::Allocator, _) => blocks::out_of_gpu_memory(session, device, size, None, false),
        (Owner::Library(library), _) => {
            blocks::out_of_gpu_memory(session, device, size, Some(library), false)
        }
    }
}

/// The GPU named in a `CUmemAllocationProp`, which may name the host instead.
fn handle_device(arguments: &Arguments) -> Option<u8> {
    const LOCATION_DEVICE: c_int = 1;
    let [_type, _handle_types, location, id]: [c_int; 4] = arguments.behind(2);
    (location == LOCATION_DEVICE).then_some(id as u8)
}

fn bit(device: u8) -> u64 {
    1 << (device % 64)
}

/// Returns whether it was clear.
fn set_bit(set: &AtomicU64, device: u8) -> bool {
    set.load(Relaxed) & bit(device) == 0 && set.fetch_or(bit(device), Relaxed) & bit(device) == 0
}

fn describe(session: &Session, device: u8) -> u8 {
    if set_bit(&session.contexts.described, device) {
        let (uuid, total) = (cuda::uuid(device).unwrap_or_default(), cuda::total_memory(device).unwrap_or(0));
        emit(session, Driver::Device { device, uuid, total });
    }
    device
}

fn opened_context(session: &'static Session, id: u64, device: u8) {
    session.contexts.opened.fetch_add(1, Relaxed);
    let thread = std::fs::read_to_string("/proc/thread-self/comm").unwrap_or_default().trim_end().into();
    let (stack, native) = (session.origin().0, libraries::native_stack());
    emit(session, Driver::Context { id, device, stack, thread, native });
    tasks::after_context(session);
}

/// Reports the primary contexts that were opened unseen.
pub fn find_contexts(session: &'static Session) {
    for device in (0..cuda::device_count()).filter(|&device| cuda::has_primary_context(device)) {
        if set_bit(&session.contexts.primary, device) {
            let (id, device) = (device.into(), describe(session, device));
            emit(
                session,
                Driver::Context { id, device, stack: 0, thread: String::new(), native: Vec::new() },
            );
        }
    }
}

/// This thread's context, unless it is a primary one.
fn created_context(session: &Session) -> Option<u64> {
    let created = session.contexts.created.lock().ok().filter(|created| !created.is_empty())?.clone();
    cuda::current_context().filter(|current| created.contains(current))
}

/// Under `backend:cudaMallocAsync` this is the only trace that a tensor leaves.
fn allocated_in_pool(session: &'static Session, address: u64, size: u64, device: u8, pool: Option<u64>) {
    // Asking about a pool invalidates a graph capture, whose allocations do not come from it anyway.
    if !session.contexts.is_capturing()
        && let Some(pool) = pool.or_else(|| cuda::current_pool(device))
    {
        resize_pool(session, pool, Some(device), cuda::pool_size(pool));
    }
    let origin = session.origin();
    let Ok(mut owners) = session.contexts.pool_owners.lock() else { return };
    if owners.len() > 50_000 {
        owners.clear();
    }
    let owner =
        owners.entry((origin.0, &raw const origin as usize)).or_insert_with(libraries::owner_of_call).clone();
    drop(owners);
    match owner {
        Owner::Allocator => {
            blocks::allocated_sized(session, address, size, Space::Gpu(device), session.identify(size))
        }
        owner => emit(
            session,
            Driver::Alloc { key: address, size, device, route: Route::Pool, owner, stack: origin.0 },
        ),
    }
}

/// The lock is held while a pool is asked, so that no other thread can destroy it meanwhile.
fn measure_pools(session: &Session) {
    let Ok(mut pools) = session.contexts.pools.lock() else { return };
    // An empty pool cannot shrink, and may have been destroyed.
    let in_use = pools.iter_mut().filter(|(_, (_, bytes))| *bytes > 0 && !session.contexts.is_capturing());
    for (&pool, (device, known)) in in_use {
        if let Some(bytes) = cuda::pool_size(pool).filter(|bytes| bytes != known) {
            *known = bytes;
            report_pool(session, pool, *device, bytes);
        }
    }
}

fn report_pool(session: &Session, pool: u64, device: u8, bytes: u64) {
    session.ring.enter_driver();
    emit(session, Driver::Pool { pool, device, bytes });
    session.ring.leave_driver();
}

fn resize_pool(session: &Session, pool: u64, device: Option<u8>, bytes: Option<u64>) {
    let (Ok(mut pools), Some(bytes)) = (session.contexts.pools.lock(), bytes) else { return };
    let known = pools.get(&pool).copied();
    if let Some(device) =
        known.map(|(device, _)| device).or(device).filter(|&device| known != Some((device, bytes)))
    {
        pools.insert(pool, (device, bytes));
        report_pool(session, pool, device, bytes);
    }
}
