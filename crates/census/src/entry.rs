//! What the agent calls, once it has the GIL.

use std::panic::catch_unwind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::Detail;
use vramscope_wire::census::Release;
use vramscope_wire::task::{ATTACHED, CAPTURING, CENSUS, EXIT, GRAPH_BUSY, LATE, OOM, RELEASE};

use crate::inert::{Call, Pause, Torch};
use crate::interpreter::{self, Gil};
use crate::{agent, identity, survey};

/// `live` is roughly how many bytes of tensors there are. Returns the tasks that it is too early for.
///
/// # Safety
/// The calling thread holds the GIL. Backward passes are held off, unless the tasks say otherwise.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn vramscope_run_tasks(tasks: u32, live: u64) -> u32 {
    // SAFETY: the caller's promise.
    let gil = unsafe { Gil::assume() };
    if tasks & RELEASE != 0 {
        let refusal = match tasks & CAPTURING {
            // SAFETY: as above. This thread may be ended in there, which could not pass `fenced`.
            0 => unsafe { interpreter::release() }.err(),
            _ => Some("it is capturing a CUDA graph"),
        };
        fenced(|| agent::submit(&Detail::Release(Release { refusal: refusal.map(String::from) })));
        return 0;
    }
    interpreter::watch_for_exit(gil);
    interpreter::watch_for_oom(gil);
    if tasks & ATTACHED != 0 {
        identity::forget();
        survey::forget();
    }
    if tasks & (LATE | CENSUS) == LATE | CENSUS && gil.has_started_cuda() {
        agent::find_contexts();
        fenced(|| {
            interpreter::totals(gil).into_iter().for_each(|totals| agent::submit(&Detail::Totals(totals)))
        });
    }
    let group = process_group(gil);
    let look_around = |pause: &Pause| {
        let mut calls = Vec::new();
        let has_all_calls = pause.with_share(0.25, || pause.completes(|| calls = pause.calls()));
        if identity::is_unpickling_itself(&calls) && tasks & (OOM | EXIT) == 0 {
            return tasks & CENSUS;
        }
        if identity::introduce(pause, &calls, group).loader_worker.is_some() {
            survey::describe_dataset(pause, &calls);
        }
        if tasks & CENSUS != 0 {
            // The agent cannot hold off a pass that began before it came.
            let may_be_in_pass =
                tasks & LATE != 0 && (!has_all_calls || calls.iter().any(Call::runs_backward));
            // SAFETY: the caller's promise.
            let torch = unsafe { Torch::find(pause, tasks & GRAPH_BUSY == 0 && !may_be_in_pass) };
            survey::take_census(torch.as_ref(), calls, tasks, live);
        }
        0
    };
    // SAFETY: the caller's promise. Python sets no error between two bytecodes, nor before a callback.
    let too_early = fenced(|| unsafe { Pause::during(survey::END_OF_WALK, look_around) }).flatten();
    fenced(survey::tell_failed_features);
    too_early.unwrap_or(0)
}

/// This process's rank and the world's size. Only C++ knows them, so they are asked for before the census.
fn process_group(gil: Gil) -> Option<(u32, u32)> {
    let ask = |method| {
        // SAFETY: the GIL is held, and nothing runs between the search and the call.
        unsafe {
            let found =
                fenced(|| Pause::during(survey::END_OF_WALK, |pause| identity::group_method(pause, method)));
            let (method, group) = found???;
            gil.call_method(method, group)
        }
    };
    Some((ask("rank")?, ask("size")?))
}

/// A panic in `work` turns the census off for good.
fn fenced<T>(work: impl FnOnce() -> T) -> Option<T> {
    static QUIET: AtomicBool = AtomicBool::new(false);
    static BROKEN: AtomicBool = AtomicBool::new(false);
    if !QUIET.swap(true, Relaxed) {
        // The job's stderr is not ours to write on.
        std::panic::set_hook(Box::new(|_| ()));
    }
    let result = (!BROKEN.load(Relaxed)).then(|| catch_unwind(std::panic::AssertUnwindSafe(work)))?;
    if result.is_err() {
        BROKEN.store(true, Relaxed);
        agent::submit(&Detail::Notice(
            "the census failed and turned itself off, so later holders were not seen".into(),
        ));
    }
    result.ok()
}
