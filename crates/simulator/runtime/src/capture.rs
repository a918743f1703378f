//! Graph capture, as far as memory goes: which calls are refused during one, and spoil it.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use vramscope_sim_machine::abi::{Code, INVALID_VALUE, Out, Status, code};

use crate::device::{bind, noted};
use crate::driver::{cuStreamBeginCapture, cuStreamEndCapture};
use crate::work::new_handle;

const NOT_DURING_CAPTURE: Code = code(900);
const CAPTURE_SPOILED: Code = code(901);

// `cudaStreamCaptureMode`
const GLOBAL: i32 = 0;
const RELAXED: i32 = 2;

struct Capture {
    /// The stream that began it, and then those that have waited for one of its events.
    streams: Vec<usize>,
    /// Those that were last recorded in one of its streams.
    events: HashSet<usize>,
    graph: usize,
    mode: i32,
    thread: usize,
    spoiled: bool,
}

thread_local! {
    static MODE: Cell<i32> = const { Cell::new(GLOBAL) };
}

fn captures() -> MutexGuard<'static, Vec<Capture>> {
    static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Unlike `thread::current`, this works while the thread's locals are being destroyed.
fn this_thread() -> usize {
    MODE.with(|mode| mode.as_ptr().addr())
}

fn refuse_if(conflicts: impl Fn(&Capture) -> bool) -> Status {
    let mut status = Ok(());
    for capture in captures().iter_mut().filter(|capture| conflicts(capture)) {
        capture.spoiled = true;
        status = Err(NOT_DURING_CAPTURE);
    }
    noted(status)
}

/// The rule for `cudaMalloc` and `cudaFree`, from the manual of `cudaThreadExchangeStreamCaptureMode`.
pub fn refuse_unsafe_call() -> Status {
    let (mode, thread) = (MODE.get(), this_thread());
    refuse_if(|capture| match capture.thread == thread {
        true => mode != RELAXED && capture.mode != RELAXED,
        false => mode == GLOBAL && capture.mode == GLOBAL,
    })
}

pub fn refuse_during_any_capture() -> Status {
    refuse_if(|_| true)
}

pub fn is_any_capture_under_way() -> bool {
    !captures().is_empty()
}

/// `cudaStreamCaptureStatus`, and the graph being made.
fn state_of(stream: usize) -> (i32, usize) {
    let captures = captures();
    let capture = captures.iter().find(|capture| capture.streams.contains(&stream));
    capture.map_or((0, 0), |capture| (1 + i32::from(capture.spoiled), capture.graph))
}

#[unsafe(no_mangle)]
extern "C" fn cudaThreadExchangeStreamCaptureMode(mode: &mut i32) -> Status {
    *mode = MODE.replace(*mode);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamBeginCapture(stream: usize, mode: i32) -> Status {
    bind()?;
    noted(cuStreamBeginCapture(stream, mode))?;
    captures().push(Capture {
        streams: vec![stream],
        events: HashSet::new(),
        graph: new_handle(),
        mode,
        thread: this_thread(),
        spoiled: false,
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    noted(cuStreamEndCapture(stream, &mut 0))?;
    let mut captures = captures();
    let index = captures.iter().position(|capture| capture.streams[0] == stream).ok_or(INVALID_VALUE)?;
    let capture = captures.swap_remove(index);
    if capture.spoiled { noted(Err(CAPTURE_SPOILED)) } else { graph.give(capture.graph) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecord(event: usize, stream: usize) -> Status {
    for capture in captures().iter_mut() {
        match capture.streams.contains(&stream) {
            true => capture.events.insert(event),
            false => capture.events.remove(&event),
        };
    }
    bind()
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecordWithFlags(event: usize, stream: usize) -> Status {
    cudaEventRecord(event, stream)
}

/// This is how FSDP's and NCCL's streams join a capture.
#[unsafe(no_mangle)]
extern "C" fn cudaStreamWaitEvent(stream: usize, event: usize) -> Status {
    for capture in captures().iter_mut() {
        if capture.events.contains(&event) && !capture.streams.contains(&stream) {
            capture.streams.push(stream);
        }
    }
    bind()
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamIsCapturing(stream: usize, status: Out<i32>) -> Status {
    bind()?;
    status.give(state_of(stream).0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamGetCaptureInfo(
    stream: usize,
    status: Out<i32>,
    id: Out<usize>,
    graph: Out<usize>,
) -> Status {
    bind()?;
    let state = state_of(stream);
    status.give(state.0)?;
    id.give(state.1)?;
    graph.give(state.1)
}

/// The name in CUDA 12.
#[unsafe(no_mangle)]
extern "C" fn cudaStreamGetCaptureInfo_v2(
    stream: usize,
    status: Out<i32>,
    id: Out<usize>,
    graph: Out<usize>,
) -> Status {
    cudaStreamGetCaptureInfo(stream, status, id, graph)
}

/// PyTorch warns of a graph that has no node.
#[unsafe(no_mangle)]
extern "C" fn cudaGraphGetNodes(_graph: usize, _nodes: usize, count: Out<usize>) -> Status {
    count.give(1)
}
