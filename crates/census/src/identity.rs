//! Which rank or worker this process is.

use std::sync::Mutex;

use vramscope_libraries::Purpose;
use vramscope_wire::{Detail, Identity};

use crate::agent;
use crate::inert::{Builtin, Call, Object, Pause};

/// A spawned process has no target and no arguments until it has unpickled them.
pub fn is_unpickling_itself(calls: &[Call]) -> bool {
    let is_in = |purpose| calls.iter().any(|call| call.is_for(purpose));
    is_in(Purpose::Spawned) && !is_in(Purpose::RunsTarget)
}

/// What the supervisor was last told, and by which pid.
static TOLD: Mutex<Option<(u32, Identity)>> = Mutex::new(None);

/// A new supervisor has come.
pub fn forget() {
    _ = TOLD.try_lock().map(|mut told| told.take());
}

/// Tells the supervisor, if there is news.
pub fn introduce(pause: &Pause, calls: &[Call], group: Option<(u32, u32)>) -> Identity {
    let mut identity = discover(pause, calls, group);
    let Ok(mut told) = TOLD.try_lock() else { return identity };
    let before = told.take().filter(|(pid, _)| *pid == std::process::id()).map(|(_, before)| before);
    if let Some(before) = &before {
        // A process group may be destroyed, and a loop may end, long before the process does.
        if before.world_size.is_some() && identity.world_size.is_none() {
            (identity.rank, identity.world_size, identity.rank_is_inherited) =
                (before.rank, before.world_size, false);
        }
        identity.loader_worker = identity.loader_worker.or(before.loader_worker);
    }
    if before.as_ref() != Some(&identity) {
        agent::submit(&Detail::Identity(identity.clone()));
    }
    *told = Some((std::process::id(), identity.clone()));
    identity
}

fn discover(pause: &Pause, calls: &[Call], group: Option<(u32, u32)>) -> Identity {
    let as_number = |object: Object| u32::try_from(object.integer()?).ok();
    let process = pause.global("multiprocessing.process", "_current_process");
    let of_process = |name| process?.attribute(name);
    let target = of_process("_target").filter(|target| target.builtin() == Some(Builtin::Function));
    let target = target.and_then(|target| target.function()).map(|code| (code.file(), code.name()));
    // `mp.spawn` starts `_wrap(function, index, ...)`.
    let spawned = of_process("_args")
        .filter(|_| target.as_ref().is_some_and(|(file, name)| Purpose::RunsRank.is_served_by(file, name)))
        .and_then(|arguments| as_number(arguments.item(1)?));
    let (target_file, target) = target.unzip();
    let (group_rank, world_size) = group.unzip();
    let rank = group_rank.or(spawned);
    let number = |name: &str| std::env::var(name).ok()?.parse::<u32>().ok();
    let from_scheduler = || number("SLURM_PROCID").filter(|_| number("SLURM_STEP_NUM_TASKS") > Some(1));
    let worker_loop = calls.iter().rfind(|call| call.is_worker_loop());
    Identity {
        rank: rank
            .or_else(|| number("RANK").or_else(|| number("OMPI_COMM_WORLD_RANK")).or_else(from_scheduler)),
        rank_is_inherited: rank.is_none(),
        world_size,
        loader_worker: worker_loop.and_then(|call| as_number(call.local("worker_id")?)),
        target,
        target_file,
        child_number: of_process("_identity").and_then(|numbers| as_number(numbers.items().last()?)),
    }
}

/// The addresses of a method of `ProcessGroup`, and of the default group.
pub fn group_method(pause: &Pause, method: &str) -> Option<(usize, usize)> {
    let group = pause.global("torch.distributed.distributed_c10d", "_world")?.attribute("_default_pg")?;
    // A subclass could override it in Python.
    let class =
        pause.global("torch._C._distributed_c10d", "ProcessGroup").filter(|&class| class == group.class())?;
    Some((class.attribute(method)?.address(), group.address()))
}
