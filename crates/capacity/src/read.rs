//! From one of the ledger's windows to a step.

use rustc_hash::FxHashMap;
use vramscope_ledger::{Failure, Life, Stack, Window};
use vramscope_libraries::Purpose;
use vramscope_report::Role;
use vramscope_wire::StackId;

use crate::job::Job;
use crate::labels;
use crate::operators::Operator;
use crate::step::{BEFORE, NEVER, Phase, Save, Step, Tensor, Time};

/// With a failure, the tensor that was refused is the step's last.
pub fn step<'a>(job: &Job<'a>, window: &Window, failure: Option<&Failure>) -> Step<'a> {
    let time = |event: u64| if event > window.start { (event - window.start) as Time } else { BEFORE };
    let tensor = |life: &Life| {
        let site = &job.heap.sites[life.site as usize];
        let tensor = describe(job, life.origin, site.stack, site.in_backward, life.size);
        let tensor = Tensor { born: time(life.born), died: life.died.map_or(NEVER, time), ..tensor };
        with_role(job, tensor, life)
    };
    let mut step = Step {
        start: window.start,
        tensors: window.lives.iter().map(tensor).collect(),
        backward: window.backward.map(|(began, _)| time(began)),
        small: 0,
        is_cut: window.is_cut,
    };
    let listed = |step: &Step, at: Time| step.live_at(at).map(|tensor| tensor.bytes).sum::<u64>();
    step.small = window.peak.saturating_sub(listed(&step, time(window.peak_at)));
    if let Some(Failure { oom, stack, .. }) = failure.filter(|failure| failure.oom.library.is_none()) {
        let refused = describe(job, oom.stack, *stack, oom.in_backward, oom.requested);
        let last_save = window.saves.last().map_or(0.0, |&(at, _)| time(at));
        let born = step.end().max(last_save).max(step.backward.unwrap_or(0.0)) + 1.0;
        // What a tensor is for comes out after it is made, so this one goes by the last from its line.
        let alike = step
            .tensors
            .iter()
            .rfind(|tensor| tensor.stack == refused.stack && tensor.phase == refused.phase);
        let role = alike
            .map(|tensor| tensor.role)
            .filter(|&role| !matches!(role, Role::Activation | Role::Workspace));
        step.tensors.push(Tensor { born, died: NEVER, role: role.unwrap_or_default(), ..refused });
    }
    find_forward_pass(&mut step);
    attach_saves(&mut step, window, time);
    labels::assign(job, &mut step);
    step
}

/// What an allocation's origin says of it.
fn describe<'a>(job: &Job<'a>, origin: StackId, stack: Stack, in_backward: bool, bytes: u64) -> Tensor<'a> {
    let (operations, route) = (&job.process.operations, job.route(stack));
    let operation = operations.get(origin);
    let with_grad = operation.map(|operation| operation.grad_enabled || route.compiled_training);
    let in_module = operations.module_of(origin).is_some();
    // An optimizer's step may call a closure that runs the model, as Lightning's does.
    let is_innermost = || job.code.places(stack).next().is_some_and(|place| place.is_for(Purpose::Optimizer));
    let phase = match () {
        _ if in_backward && route.checkpoint && with_grad != Some(false) => Phase::Recompute,
        _ if in_backward => Phase::Backward,
        _ if in_module || route.compiled_training => Phase::Forward,
        _ if route.optimizer && with_grad.map_or_else(is_innermost, |with_grad| !with_grad) => {
            Phase::Optimizer
        }
        _ => Phase::Outside,
    };
    let own = Operator::of(operations.operators(origin));
    let forward =
        operation.and_then(|operation| operation.forward).filter(|_| phase == Phase::Backward && !route.fsdp);
    let (source, stack) = forward.unwrap_or((origin, stack));
    let operator = match forward {
        Some(_) => Operator {
            is_cast: own.is_cast,
            is_autocast: false,
            ..Operator::of(operations.operators(source))
        },
        None => own,
    };
    let shape = operation.and_then(|operation| operation.shape(bytes));
    Tensor {
        bytes,
        phase,
        module: operations.module_of(source).map(|id| id as usize),
        operator,
        call: operations.get(source).map_or(source, |operation| operation.call),
        stack,
        dtype: shape.map(|shape| shape.dtype),
        dims: shape.map_or_else(Default::default, |shape| shape.dims.as_slice().into()),
        with_grad: with_grad.unwrap_or(true),
        is_checkpointed: route.checkpoint,
        ..Tensor::default()
    }
}

fn with_role<'a>(job: &Job<'a>, tensor: Tensor<'a>, life: &Life) -> Tensor<'a> {
    let owner = job.owners.get(&life.born).copied();
    let route = job.route(job.heap.sites[life.site as usize].stack);
    let is_fsdps = (route.ends_in_fsdp && tensor.phase == Phase::Forward)
        || (route.fsdp && tensor.phase == Phase::Backward);
    match life.role {
        // While a module runs, its gathered weights stand where its parameters do.
        Role::Other | Role::Activation | Role::Parameter if is_fsdps => {
            Tensor { role: Role::Communication, ..tensor }
        }
        Role::Parameter | Role::Buffer => {
            let module = owner.or(tensor.module);
            Tensor { role: life.role, phase: Phase::Outside, module, ..tensor }
        }
        // What a gradient penalty takes with `create_graph` is part of a graph, and no weight's gradient.
        Role::Gradient if tensor.with_grad && !tensor.dims.is_empty() && !route.compiled_training => {
            Tensor { role: Role::Other, ..tensor }
        }
        // Under checkpointing autograd keeps these by a hook of its own, which is not seen.
        Role::Other if tensor.phase == Phase::Recompute => Tensor { role: Role::Activation, ..tensor },
        Role::Other if route.compiled_training && tensor.died == NEVER && job.heap.tape.failed.is_some() => {
            Tensor { role: Role::Activation, ..tensor }
        }
        Role::Other
            if tensor.phase == Phase::Optimizer && tensor.died == NEVER && job.heap.tape.failed.is_none() =>
        {
            Tensor { role: Role::OptimizerState, ..tensor }
        }
        role => Tensor { role, ..tensor },
    }
}

/// A loss is often computed outside any module, and a snapshot shows no modules at all.
fn find_forward_pass(step: &mut Step) {
    let backward = step.backward.unwrap_or(NEVER);
    let mut has_begun = false;
    for tensor in step.tensors.iter_mut().filter(|tensor| (0.0..backward).contains(&tensor.born)) {
        let is_working = matches!(tensor.role, Role::Activation | Role::Other);
        let computes = tensor.operator.is_product() || (tensor.is_saved() && tensor.operator.name.is_empty());
        has_begun |=
            is_working && (tensor.phase == Phase::Forward || (tensor.phase == Phase::Outside && computes));
        // What is built after a first, trial pass is no part of it.
        has_begun &=
            !matches!(tensor.role, Role::Parameter | Role::OptimizerState) || tensor.module.is_some();
        if has_begun && is_working && tensor.phase == Phase::Outside {
            tensor.phase = Phase::Forward;
        }
    }
}

/// An operator saves its inputs just before it allocates its result, and its result just after.
fn attach_saves<'a>(step: &mut Step<'a>, window: &Window, time: impl Fn(u64) -> Time) {
    let mut saves = FxHashMap::<usize, Vec<Save<'a>>>::default();
    for &(at, born) in &window.saves {
        let Ok(index) = window.lives.binary_search_by_key(&born, |life| life.born) else { continue };
        let (at, saved, known) = (time(at), &step.tensors[index], saves.entry(index).or_default());
        let next = step.tensors.partition_point(|tensor| tensor.born < at);
        let is_latest = step.tensors[..next].last().is_some_and(|latest| latest.call == saved.call);
        let is_own = known.is_empty() && is_latest && saved.operator.saves_its_result();
        let saver = if is_own { Some(saved) } else { step.tensors.get(next) };
        known.extend(saver.map(|by| Save {
            at,
            by: by.operator,
            module: by.module,
            stack: by.stack,
            is_own,
        }));
    }
    for (index, saves) in saves {
        step.tensors[index].saves = saves.into();
    }
}
