//! Names the call that has no stand-in.
//!
//! A missing function of the driver's is looked up by name, and gets a stub that reports the name when called.
//! Any other missing function runs in one of NVIDIA's real libraries. The real runtime, and each copy of it
//! inside another library, starts by asking the driver for its private tables.

use std::sync::{Mutex, MutexGuard, PoisonError};

use vramscope_sim_machine::abi::{NOT_SUPPORTED, Status};
use vramscope_sim_machine::notes;

use crate::callers::callers;

/// Compilers and the profiler call the driver too, and go on without an answer.
const HARMLESS: [&str; 3] = ["libnvrtc", "libnvJitLink", "libcupti"];
const NVIDIA: [&str; 3] = ["libcu", "libnv", "libnccl"];
/// The driver's own frames, and `pthread_once`, inside which a library starts up.
const PLUMBING: [&str; 3] = ["libcuda.", "libc.", "libpthread."];

type Stub = extern "C" fn() -> Status;

/// A C function pointer carries no data, so each name needs a function of its own. CUDA 13 has about 700.
const STUBS_IN_ROW: usize = 32;

macro_rules! stub_table {
    ($($index:literal)+) => {{
        const fn row<const ROW: usize>() -> [Stub; STUBS_IN_ROW] {
            [$(stub::<ROW, $index>),+]
        }
        [$(row::<$index>()),+]
    }};
}

static STUBS: [[Stub; STUBS_IN_ROW]; STUBS_IN_ROW] =
    stub_table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

/// The name that each stub stands for, in the order of `STUBS`.
fn names() -> MutexGuard<'static, Vec<String>> {
    static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// PyTorch insists on finding every function that it might use, so a missing one fails only when it is called.
pub fn stub_for(name: &str) -> Option<*const ()> {
    let mut names = names();
    let index = names.iter().position(|known| known == name).unwrap_or_else(|| {
        names.push(name.into());
        names.len() - 1
    });
    STUBS.as_flattened().get(index).map(|&stub| stub as *const ())
}

extern "C" fn stub<const ROW: usize, const COLUMN: usize>() -> Status {
    report_stub(ROW * STUBS_IN_ROW + COLUMN)
}

#[inline(never)]
fn report_stub(index: usize) -> Status {
    match entry_call() {
        // The job called NVIDIA's library, so that library's function is the one to simulate.
        Some(call) if is_among(&call.library, &NVIDIA) => call.report(),
        _ => notes::write(notes::MISSING, &names()[index]),
    }
    Err(NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetExportTable() -> Status {
    if let Some(call) = entry_call() {
        call.report();
    }
    Err(NOT_SUPPORTED)
}

struct Call {
    library: String,
    function: Option<String>,
}

impl Call {
    fn report(&self) {
        if !is_among(&self.library, &HARMLESS) {
            let function = self.function.as_deref().unwrap_or("a function");
            notes::write(notes::MISSING, &format!("{function} in {}", self.library));
        }
    }
}

/// The call by which the job entered the library that is now calling the driver.
fn entry_call() -> Option<Call> {
    let mut calls = callers().filter(|(library, _)| !is_among(library, &PLUMBING)).peekable();
    let innermost = calls.peek()?.0.clone();
    let inside = calls.take_while(|(library, _)| *library == innermost || is_among(library, &NVIDIA));
    inside.last().map(|(library, function)| Call { library, function })
}

fn is_among(library: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| library.starts_with(prefix))
}
