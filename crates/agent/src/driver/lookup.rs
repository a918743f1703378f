//! The three ways in which code finds the driver: exported names, `dlsym` and `cuGetProcAddress`.
//!
//! One name resolves to several functions, by version and stream flag, so each distinct pointer gets a
//! wrapper of its own. All wrappers have one signature, which forwards any call of the driver unchanged.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use super::calls::{self, Arguments, Call};
use crate::cuda::DRIVER;
use crate::symbols::{self, Dlsym, real, terminated};
use crate::{libraries, session};

/// The first 64 bytes of stack arguments: a `CUipcMemHandle`, or parameters past the sixth. Where the
/// caller passed fewer, these are bytes of its own frame, which are copied and never looked at.
type Spilled = std::mem::MaybeUninit<[u64; 8]>;
type Entry = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, Spilled) -> c_int;

const NOT_INITIALIZED: c_int = 3;
const SLOTS: usize = 128;

macro_rules! entry_points {
    (exported { $($call:ident: $($name:ident)*;)* } looked_up { $($other_call:ident: $($other:ident)*;)* }) => {
        const NAMES: &[(&str, Call)] = &[
            $($((stringify!($name), Call::$call),)*)* $($((stringify!($other), Call::$other_call),)*)*
        ];
        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, spilled: Spilled) -> c_int {
                real! { REAL: Entry = DRIVER, terminated(concat!(stringify!($name), "\0")); }
                let Some(real) = REAL.get() else { return NOT_INITIALIZED };
                // SAFETY: the caller's own arguments, for the function that it meant.
                unsafe { intercept(Call::$call, real, [a, b, c, d, e, f], spilled) }
            }
        )*)*
    };
}

entry_points! {
    exported {
        Lookup: cuGetProcAddress cuGetProcAddress_v2;
        RetainPrimary: cuDevicePrimaryCtxRetain;
        ReleasePrimary: cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2
            cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2;
        CreateContext: cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4;
        DestroyContext: cuCtxDestroy_v2;
        Alloc: cuMemAlloc_v2;
        AllocPitch: cuMemAllocPitch_v2;
        AllocManaged: cuMemAllocManaged;
        AllocPinned: cuMemAllocHost_v2 cuMemHostAlloc;
        Pin: cuMemHostRegister_v2;
        Free: cuMemFree_v2 cuMemFreeHost cuMemHostUnregister;
        AllocAsync: cuMemAllocAsync cuMemAllocAsync_ptsz;
        AllocFromPool: cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz;
        FreeAsync: cuMemFreeAsync cuMemFreeAsync_ptsz;
        TrimPool: cuMemPoolTrimTo;
        DestroyPool: cuMemPoolDestroy;
        Synchronize: cuCtxSynchronize cuCtxSynchronize_v2 cuStreamSynchronize cuStreamSynchronize_ptsz
            cuEventSynchronize;
        CreateHandle: cuMemCreate;
        RetainHandle: cuMemRetainAllocationHandle;
        ReleaseHandle: cuMemRelease;
        Map: cuMemMap;
        Unmap: cuMemUnmap;
        ExportHandle: cuMemExportToShareableHandle;
        ImportHandle: cuMemImportFromShareableHandle;
        Export: cuIpcGetMemHandle;
        Import: cuIpcOpenMemHandle cuIpcOpenMemHandle_v2;
        CloseImport: cuIpcCloseMemHandle;
        BeginCapture: cuStreamBeginCapture cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz
            cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz;
        EndCapture: cuStreamEndCapture cuStreamEndCapture_ptsz;
        LoadCode: cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary
            cuLibraryLoadData cuLibraryLoadFromFile cuCtxSetLimit cuStreamCreate cuStreamCreateWithPriority
            cuGraphInstantiateWithFlags cuGraphInstantiateWithParams cuGraphInstantiateWithParams_ptsz;
        FindCode: cuLibraryGetModule cuKernelGetFunction;
        FindCodeByName: cuModuleGetFunction cuLibraryGetKernel;
    }
    // Exported, these are the obsolete 32-bit interface. For cuGetProcAddress they name the current one.
    looked_up {
        CreateContext: cuCtxCreate;
        DestroyContext: cuCtxDestroy;
        Alloc: cuMemAlloc;
        AllocPitch: cuMemAllocPitch;
        AllocPinned: cuMemAllocHost;
        Pin: cuMemHostRegister;
        Free: cuMemFree;
    }
}

const OBSOLETE_EXPORTS: usize = 7;
/// The CUDA version from which `cuGetProcAddress` gives 64-bit sizes.
const FIRST_WIDE_VERSION: c_int = 3020;

fn call_named(name: &CStr, exported_only: bool) -> Option<u8> {
    let names = &NAMES[..NAMES.len() - if exported_only { OBSOLETE_EXPORTS } else { 0 }];
    names.iter().position(|(known, _)| known.as_bytes() == name.to_bytes()).map(|index| index as u8)
}

static REALS: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];
static CALLS: [AtomicU8; SLOTS] = [const { AtomicU8::new(0) }; SLOTS];

unsafe extern "C" fn wrapper<const SLOT: usize>(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    spilled: Spilled,
) -> c_int {
    let call = NAMES[usize::from(CALLS[SLOT].load(Acquire))].1;
    // SAFETY: a wrapper is handed out only once its slot holds the function that the caller asked for.
    unsafe {
        intercept(
            call,
            std::mem::transmute::<usize, Entry>(REALS[SLOT].load(Relaxed)),
            [a, b, c, d, e, f],
            spilled,
        )
    }
}

macro_rules! wrappers {
    ($($row:literal)*) => { [$(wrappers!($row: 0 1 2 3 4 5 6 7)),*] };
    ($row:literal: $($column:literal)*) => { [$(wrapper::<{ $row * 8 + $column }> as Entry),*] };
}
static WRAPPERS: [[Entry; 8]; SLOTS / 8] = wrappers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// What to hand out in place of `real`: its wrapper, or itself if there are none left.
fn wrap(name_index: u8, real: usize) -> usize {
    let claim =
        |slot: &AtomicUsize| slot.compare_exchange(0, real, AcqRel, Acquire).unwrap_or_else(|held| held);
    let wanted = real != 0 && !libraries::is_agent(real);
    let Some(slot) = wanted.then(|| REALS.iter().position(|slot| [0, real].contains(&claim(slot)))).flatten()
    else {
        return real;
    };
    CALLS[slot].store(name_index, Release);
    WRAPPERS.as_flattened()[slot] as usize
}

thread_local! {
    /// Another interposer may sit between two of our wrappers. Only the outer one records.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// # Safety
/// `real` is the function that `call` describes, and the arguments are valid for it.
unsafe fn intercept(call: Call, real: Entry, registers: [u64; 6], spilled: Spilled) -> c_int {
    let [a, b, c, d, e, f] = registers;
    // SAFETY: the caller's promise.
    let forward = || unsafe { real(a, b, c, d, e, f, spilled) };
    if matches!(call, Call::FindCode | Call::FindCodeByName) {
        // SAFETY: the caller's promise.
        let arguments = unsafe { Arguments::new(registers, None) };
        session::record(|session| calls::finds_code(session, call, &arguments));
        return forward();
    }
    if call == Call::Lookup {
        let status = forward();
        if status == 0 && a != 0 && b != 0 && c as c_int >= FIRST_WIDE_VERSION {
            // SAFETY: the driver has just read this name and written this result.
            let (name, result) = unsafe { (CStr::from_ptr(a as *const c_char), &mut *(b as *mut usize)) };
            *result = call_named(name, false).map_or(*result, |index| wrap(index, *result));
        }
        return status;
    }
    if INSIDE.replace(true) {
        return forward();
    }
    // SAFETY: the caller's promise. For an import, the spilled bytes are the handle.
    let arguments =
        unsafe { Arguments::new(registers, (call == Call::Import).then(|| spilled.assume_init())) };
    let began = session::record(|session| calls::before(session, call, &arguments));
    let status = forward();
    if began.is_some() {
        session::record(|session| calls::after(session, call, &arguments, status));
    }
    INSIDE.set(false);
    status
}

/// Ends in a jump, not a call: `RTLD_NEXT` and `RTLD_DEFAULT` are relative to the return address.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {choose}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        choose = sym choose_dlsym,
    )
}

unsafe extern "C" fn choose_dlsym(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // With a pseudo-handle the lookup finds the agent's exported names by itself, or means to skip them.
    let is_library = handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT && !name.is_null();
    // SAFETY: dlsym's caller passes a terminated name.
    let name =
        is_library.then(|| unsafe { CStr::from_ptr(name) }).filter(|name| name.to_bytes().starts_with(b"cu"));
    if name.is_some_and(|name| call_named(name, true).is_some()) {
        dlsym_wrapping
    } else {
        symbols::next_dlsym()
    }
}

unsafe extern "C" fn dlsym_wrapping(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: dlsym's own arguments.
    let (real, name) = unsafe { (symbols::next_dlsym()(handle, name), CStr::from_ptr(name)) };
    call_named(name, true).map_or(real, |index| wrap(index, real as usize) as *mut c_void)
}
