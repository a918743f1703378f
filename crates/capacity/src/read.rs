//! From one of the ledger's windows to a step.

use rustc_hash::FxHashMap;
use vramscope_ledger::{Failure, Heap, Life, Process, Stack, Window};
use vramscope_libraries::Purpose;
use vramscope_report::Role;
use vramscope_wire::StackId;

use crate::job::Job;
use crate::labels;
use crate::model::ModuleId;
use crate::operators::Operator;
use crate::owners;
use crate::route::Route;
use crate::step::{Phase, Save, Step, Tensor};
use crate::time::Time;
use crate::work::Work;

pub struct Reader<'j, 'a> {
    job: &'j Job<'a>,
    process: &'a Process,
    heap: &'a Heap,
    /// The module that owns each parameter, by the birth of its block.
    owners: FxHashMap<u64, ModuleId>,
    routes: FxHashMap<Stack, Route>,
}

impl<'j, 'a> Reader<'j, 'a> {
    pub fn new(job: &'j Job<'a>, process: &'a Process, heap: &'a Heap) -> Self {
        Reader { job, process, heap, owners: job.model.owners(), routes: FxHashMap::default() }
    }

    /// With a failure, the tensor that was refused is the step's last.
    pub fn step(&mut self, window: &Window, failure: Option<&Failure>) -> Step<'a> {
        let time = |event: u64| {
            if event > window.start { Time::at((event - window.start) as i64) } else { Time::BEFORE }
        };
        let tensor = |life: &Life| {
            let site = &self.heap.sites[life.site as usize];
            let tensor = self.describe(life.origin, site.stack, site.in_backward, life.size);
            let tensor =
                Tensor { born: time(life.born), died: life.died.map_or(Time::NEVER, time), ..tensor };
            self.with_role(tensor, life)
        };
        let mut step = Step {
            start: window.start,
            tensors: window.lives.iter().map(tensor).collect(),
            backward: window.backward.map(|(began, _)| time(began)),
            backward_stack: window.backward.map(|(_, stack)| stack),
            is_cut: window.is_cut,
            ..Step::default()
        };
        let new = step.tensors.iter().filter(|tensor| tensor.is_new()).count();
        let launches = (window.allocations as f64 / new.max(1) as f64).max(1.0);
        // Each of a training job's windows is a whole step. Those of any other job are pieces of one run.
        let runs = if self.process.backwards == 0 { 1 + window.others_alike } else { 1 } as f64;
        step.tensors.iter_mut().for_each(|tensor| tensor.work = Work { runs, launches, ..tensor.work });
        owners::find_missing(self.job, &mut step, window);
        if self.process.ended.is_some() && window.backward.is_none() {
            keep_weights_through_exit(&mut step);
        }
        let listed: u64 = step.live_at(time(window.peak_at)).map(|tensor| tensor.bytes).sum();
        step.small = window.peak.saturating_sub(listed);
        if let Some(Failure { oom, stack, .. }) = failure.filter(|failure| failure.oom.library.is_none()) {
            let refused = self.describe(oom.stack, *stack, oom.in_backward, oom.requested);
            let last_save = window.saves.last().map(|&(at, _)| time(at));
            let born = last_save.into_iter().chain(step.backward).fold(step.end(), Time::max).next_event();
            // What a tensor is for comes out after it is made, so this one goes by the last from its line.
            let alike = step.tensors.iter().rfind(|t| t.stack == refused.stack && t.phase == refused.phase);
            let role =
                alike.map(|t| t.role).filter(|&role| !matches!(role, Role::Activation | Role::Workspace));
            let is_gathered = refused.route.ends_in(Purpose::Fsdp) && refused.phase == Phase::Forward;
            let role = if is_gathered { Role::Communication } else { role.unwrap_or_default() };
            step.tensors.push(Tensor { born, died: Time::NEVER, role, ..refused });
        }
        find_forward_pass(&mut step);
        attach_saves(&mut step, window, time);
        labels::assign(self.job, &mut step);
        step
    }

    fn route(&mut self, stack: Stack) -> Route {
        *self.routes.entry(stack).or_insert_with(|| Route::of(self.job.code, stack))
    }

    /// What an allocation's origin says of it.
    fn describe(&mut self, origin: StackId, stack: Stack, in_backward: bool, bytes: u64) -> Tensor<'a> {
        let (operations, route) = (&self.process.operations, self.route(stack));
        let operation = operations.get(origin);
        // A compiled forward pass runs with autograd off, and saves only as it ends.
        let is_compiled = route.passes(Purpose::CompiledTraining);
        let is_checkpointed = route.passes(Purpose::ActivationCheckpointing);
        let with_grad = operation.map(|operation| operation.grad_enabled || is_compiled);
        // An optimizer's step may call a closure that runs the model, as Lightning's does.
        let is_optimizers = with_grad.map_or(route.ends_in(Purpose::Optimizer), |with_grad| !with_grad);
        let phase = match () {
            _ if in_backward && is_checkpointed && with_grad != Some(false) => Phase::Recompute,
            _ if in_backward => Phase::Backward,
            _ if operations.module_of(origin).is_some() || is_compiled => Phase::Forward,
            _ if route.passes(Purpose::Optimizer) && is_optimizers => Phase::Optimizer,
            _ => Phase::Outside,
        };
        let own = Operator::of(operations.operators(origin));
        let is_gradient = phase == Phase::Backward && !route.passes(Purpose::Fsdp);
        let forward = operation.and_then(|operation| operation.forward).filter(|_| is_gradient);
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
            route: self.route(stack),
            dtype: shape.map(|shape| shape.dtype),
            dims: shape.map_or_else(Default::default, |shape| shape.dims.as_slice().into()),
            may_have_other_dims: operation.is_some_and(|operation| operation.may_have_other_shape(bytes)),
            with_grad: with_grad.unwrap_or(true),
            is_checkpointed,
            ..Tensor::default()
        }
    }

    fn with_role(&mut self, tensor: Tensor<'a>, life: &Life) -> Tensor<'a> {
        let route = self.route(self.heap.sites[life.site as usize].stack);
        let is_fsdps = (route.ends_in(Purpose::Fsdp) && tensor.phase == Phase::Forward)
            || (route.passes(Purpose::Fsdp) && tensor.phase == Phase::Backward);
        let (is_compiled, has_failed) =
            (route.passes(Purpose::CompiledTraining), self.heap.tape.failed.is_some());
        let role = match life.role {
            // While a module runs, its gathered weights stand where its parameters do.
            Role::Other | Role::Activation | Role::Parameter if is_fsdps => Role::Communication,
            Role::Parameter | Role::Buffer => {
                let module = self.owners.get(&life.born).copied().or(tensor.module);
                return Tensor { role: life.role, phase: Phase::Outside, module, ..tensor };
            }
            // What a gradient penalty takes with `create_graph` is part of a graph, and no weight's gradient.
            Role::Gradient if tensor.with_grad && !tensor.dims.is_empty() && !is_compiled => Role::Other,
            // Under checkpointing autograd keeps these by a hook of its own, which is not seen.
            Role::Other if tensor.phase == Phase::Recompute => Role::Activation,
            Role::Other if is_compiled && tensor.outlives_step() && has_failed => Role::Activation,
            Role::Other if tensor.phase == Phase::Optimizer && tensor.outlives_step() && !has_failed => {
                Role::OptimizerState
            }
            role => role,
        };
        Tensor { role, ..tensor }
    }
}

/// Python frees the models as it exits, which is no part of the job's work.
fn keep_weights_through_exit(step: &mut Step) {
    let last_birth = step.tensors.last().map_or(Time::START, |last| last.born);
    let freed = step.tensors.iter_mut().filter(|t| t.role == Role::Parameter && t.died > last_birth);
    freed.for_each(|weight| weight.died = Time::NEVER);
}

/// A loss is often computed outside any module, and a snapshot shows no modules at all.
fn find_forward_pass(step: &mut Step) {
    let backward = step.backward.unwrap_or(Time::NEVER);
    let mut has_begun = false;
    for tensor in step.tensors.iter_mut().filter(|tensor| (Time::START..backward).contains(&tensor.born)) {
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
