//! What holds for all of a process's steps: its modules, its framework, its optimizer and its batch.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_ledger::{Code, Heap, Ledger, Process, Stack};
use vramscope_libraries::Purpose;
use vramscope_report::Role;
use vramscope_wire::census::Optimizer;

use crate::model::{Model, ModuleId};
use crate::step::{NEVER, Phase, Step, Tensor};

const FSDP: &str = "torch/distributed/fsdp/";
/// Parts of the names of cards from before Ampere.
const WITHOUT_BFLOAT16: [&str; 8] =
    ["Tesla", "GTX", "RTX 20", "TITAN", "Quadro", "V100", "NVIDIA T4", "NVIDIA T1"];

/// What a stack passes through.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub trainer: bool,
    pub lightning: bool,
    pub transformers: bool,
    pub transformers_loss: bool,
    pub generate: bool,
    pub kv_cache: bool,
    pub checkpoint: bool,
    pub optimizer: bool,
    pub ddp: bool,
    pub fsdp: bool,
    /// FSDP's own code made the call, and not a module that it wraps.
    pub ends_in_fsdp: bool,
    pub zero: bool,
    pub multihead_attention: bool,
    pub kbit_preparation: bool,
    /// A compiled forward pass that is to have a backward pass. It runs with autograd off, and saves only as it ends.
    pub compiled_training: bool,
}

impl Route {
    fn of(code: &Code, stack: Stack) -> Route {
        let ends_in_fsdp = code.places(stack).next().is_some_and(|place| place.file.contains(FSDP));
        let mut route = Route { ends_in_fsdp, ..Route::default() };
        for place in code.places(stack).filter(|place| !place.is_users) {
            let within = |path: &str| place.file.contains(path);
            route.trainer |= within("transformers/trainer.py");
            route.lightning |= within("lightning/pytorch/") || within("pytorch_lightning/");
            route.transformers |= within("transformers/models/");
            route.transformers_loss |= within("transformers/loss/");
            route.generate |= within("transformers/generation/");
            route.kv_cache |= within("transformers/cache_utils.py");
            route.checkpoint |= within("torch/utils/checkpoint.py");
            route.optimizer |= within("torch/optim/");
            route.ddp |= within("torch/nn/parallel/distributed.py");
            route.fsdp |= within(FSDP);
            route.zero |= within("zero_redundancy_optimizer.py");
            route.multihead_attention |= place.is_for(Purpose::MultiheadAttention);
            route.compiled_training |= place.is_for(Purpose::CompiledTraining);
            route.kbit_preparation |= place.function == "prepare_model_for_kbit_training";
        }
        route
    }
}

pub struct Job<'a> {
    pub code: &'a Code,
    pub process: &'a Process,
    pub heap: &'a Heap,
    pub model: Model<'a>,
    /// The module that owns each parameter, by the birth of its block.
    pub owners: FxHashMap<u64, ModuleId>,
    pub ranks: u64,
    pub has_bfloat16: bool,
    routes: FxHashMap<Stack, Route>,
    pub trains: bool,
    /// The leading dimension of its activations.
    pub batch: Option<u64>,
}

impl<'a> Job<'a> {
    pub fn new(ledger: &'a Ledger, process: &'a Process, heap: usize) -> Job<'a> {
        let (code, heap, model) = (&ledger.code, &process.heaps[heap], Model::new(process));
        let stacks = heap.sites.iter().map(|site| site.stack).chain(process.failures.iter().map(|f| f.stack));
        let owned = model.modules.iter().enumerate().rev().flat_map(|(id, module)| {
            module
                .found
                .into_iter()
                .flat_map(|found| found.births.iter().flatten())
                .map(move |&born| (born, id))
        });
        let card = ledger.device_of(heap).name.as_deref().unwrap_or_default();
        Job {
            code,
            process,
            heap,
            owners: owned.collect(),
            model,
            ranks: process.identity.world_size.map_or(1, u64::from).max(1),
            has_bfloat16: has_bfloat16(card),
            routes: stacks.map(|stack| (stack, Route::of(code, stack))).collect(),
            trains: false,
            batch: None,
        }
    }

    pub fn learn_from(&mut self, steps: &[Step]) {
        self.trains = steps.iter().any(|step| step.backward.is_some());
        self.batch = steps.iter().max_by_key(|step| step.bytes(|t| t.is_forward())).and_then(batch_of);
    }

    pub fn route(&self, stack: Stack) -> Route {
        self.routes.get(&stack).copied().unwrap_or_else(|| Route::of(self.code, stack))
    }

    pub fn uses(&self, part: impl Fn(&Route) -> bool) -> bool {
        self.routes.values().any(part)
    }

    /// It runs several backward passes for each step of its optimizer.
    pub fn accumulates(&self) -> bool {
        self.process.backwards > self.process.optimizer_steps + 1
    }

    pub fn optimizer(&self) -> Option<&'a Optimizer> {
        // A wrapper, such as accelerate's, is listed beside the optimizer that does the work.
        let optimizers = &self.process.models.optimizers;
        optimizers.iter().find(|optimizer| state_per_parameter(optimizer).is_some()).or(optimizers.first())
    }

    /// The parameters in this step that get gradients, each once, with their modules.
    pub fn trained<'s>(&self, step: &'s Step<'a>) -> Vec<&'s Tensor<'a>> {
        let weights =
            self.model.modules.iter().enumerate().flat_map(|(id, m)| m.weights().map(move |w| (id, w)));
        let frozen: FxHashSet<_> =
            weights.filter(|(_, w)| !w.is_trained).map(|(id, w)| (Some(id), w.dims)).collect();
        // A second model that never runs with gradients, such as a moving average, gets none.
        let root = |tensor: &Tensor| tensor.module.map(|id| self.model.root(id));
        // A step with two backward passes begins after the first, and only what they left shows who ran.
        let is_in_graph = |t: &&Tensor| {
            let is_left = (t.phase == Phase::Forward && t.is_saved()) || t.phase == Phase::Backward;
            t.with_grad && (t.is_forward() || (is_left && t.module.is_some()))
        };
        let running: FxHashSet<_> = step.tensors.iter().filter(is_in_graph).map(root).collect();
        let is_trained = |tensor: &&Tensor| {
            tensor.role == Role::Parameter
                && tensor.died == NEVER
                && tensor.is_float()
                && !frozen.contains(&(tensor.module, tensor.dims.clone()))
                && (tensor.module.is_none() || running.is_empty() || running.contains(&root(tensor)))
        };
        step.tensors.iter().filter(is_trained).collect()
    }
}

fn has_bfloat16(card: &str) -> bool {
    card.contains("Ada") || !WITHOUT_BFLOAT16.iter().any(|part| card.contains(part))
}

pub fn setting<'a>(optimizer: &'a Optimizer, name: &str) -> Option<&'a str> {
    optimizer.settings.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}

/// How many tensors of a parameter's size one of torch.optim's classes keeps for it.
pub fn state_per_parameter(optimizer: &Optimizer) -> Option<u64> {
    let is_set = |name| {
        u64::from(setting(optimizer, name).is_some_and(|v| !matches!(v, "0" | "0.0" | "False" | "None")))
    };
    Some(match optimizer.class.as_str() {
        "Adam" | "AdamW" => 2 + is_set("amsgrad"),
        "NAdam" | "RAdam" | "Adamax" | "Adadelta" | "Rprop" => 2,
        "RMSprop" => 1 + is_set("momentum") + is_set("centered"),
        "Adagrad" | "ASGD" | "Muon" => 1,
        "SGD" => is_set("momentum"),
        _ => return None,
    })
}

/// The least leading dimension that a tenth of the activations have, and that the commonest is a multiple of.
/// Products fold the batch into a larger one. A mask or a table of positions has a leading 1, but those are few.
pub fn batch_of(step: &Step) -> Option<u64> {
    let is_data = |t: &&Tensor| {
        t.is_forward() || (t.phase == Phase::Outside && matches!(t.role, Role::Activation | Role::Input))
    };
    // A copy is made because the dimensions were permuted, so its first may be any of them.
    let is_copy =
        |t: &Tensor| t.operator.is_autocast || matches!(t.operator.name, "contiguous" | "reshape" | "stack");
    [3, 2].into_iter().find_map(|rank| {
        let mut by_leading = BTreeMap::<u64, u64>::new();
        for tensor in step.tensors.iter().filter(is_data).filter(|t| t.dims.len() >= rank && !is_copy(t)) {
            *by_leading.entry(tensor.dims[0]).or_default() += tensor.bytes;
        }
        let all: u64 = by_leading.values().sum();
        let (&commonest, _) = by_leading.iter().max_by_key(|&(_, bytes)| bytes)?;
        let is_batch =
            |&(leading, bytes): &(u64, u64)| bytes * 10 >= all && commonest.is_multiple_of(leading);
        by_leading.into_iter().find(is_batch).map(|(leading, _)| leading)
    })
}
