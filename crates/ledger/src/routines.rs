//! Calls into PyTorch and the libraries around it whose memory is bounded by their input.
//!
//! Inside one such call a line may allocate for every layer, sample or tensor, and keep it all. That is no
//! growth. What counts is how much is still there when the next call comes.

use serde::{Deserialize, Serialize};

use crate::{Code, Place, Stack};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routine {
    Forward,
    Backward,
    OptimizerStep,
    /// Fetching and collating one batch.
    Batch,
    /// Reading a checkpoint.
    Load,
    /// Making, moving, copying, wrapping or sharding a model.
    Build,
}

/// (part of the file's path, function, routine). An empty function stands for all in that file.
const FRAMES: &[(&str, &str, Routine)] = &[
    ("torch/nn/modules/module.py", "_call_impl", Routine::Forward),
    // A module's `forward` is sometimes called directly.
    ("", "forward", Routine::Forward),
    ("torch/utils/data/_utils/fetch.py", "fetch", Routine::Batch),
    ("torch/utils/data/_utils/collate.py", "", Routine::Batch),
    ("torch/serialization.py", "", Routine::Load),
    ("safetensors/torch.py", "", Routine::Load),
    ("torch/distributed/checkpoint/", "", Routine::Load),
    ("torch/nn/modules/module.py", "load_state_dict", Routine::Load),
    ("torch/optim/optimizer.py", "load_state_dict", Routine::Load),
    ("transformers/modeling_utils.py", "from_pretrained", Routine::Load),
    ("torch/nn/modules/module.py", "_apply", Routine::Build),
    ("torch/nn/modules/module.py", "state_dict", Routine::Build),
    ("torch/nn/", "__init__", Routine::Build),
    ("/copy.py", "deepcopy", Routine::Build),
    ("torch/distributed/fsdp/", "__init__", Routine::Build),
    ("torch/distributed/fsdp/", "fully_shard", Routine::Build),
    ("torch/distributed/tensor/parallel/", "parallelize_module", Routine::Build),
    ("accelerate/big_modeling.py", "", Routine::Build),
    ("peft/tuners/tuners_utils.py", "inject_adapter", Routine::Build),
];

/// The outermost call of a routine on a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub routine: Routine,
    /// The frames outside it.
    pub caller: Stack,
}

/// What a process was last seen doing, on its main thread and on all others.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Calls {
    latest: [(Option<Call>, u64); 2],
    count: u64,
    /// Calls of models, counting those that directly follow each other from one line as one.
    pub forwards: u64,
}

impl Calls {
    /// Takes note of an allocation, and returns the number of the call that it is in.
    #[inline]
    pub fn enter(&mut self, call: Option<Call>, in_thread: bool) -> u64 {
        let latest = &mut self.latest[usize::from(in_thread)];
        if latest.0 != call {
            self.count += 1;
            self.forwards += u64::from(call.is_some_and(|call| call.routine == Routine::Forward));
            *latest = (call, self.count);
        }
        latest.1
    }

    /// A backward pass comes between two calls, even if it allocates nothing.
    pub fn interrupt(&mut self) {
        self.latest = Default::default();
    }
}

impl Call {
    pub(crate) fn on(code: &Code, stack: Stack, in_backward: bool) -> Option<Call> {
        if in_backward {
            return Some(Call { routine: Routine::Backward, caller: Stack::default() });
        }
        let places: Vec<Place> = code.places(stack).collect();
        let routine_of = |place: &Place| {
            let is_it = |(file, function, _): &&(&str, &str, Routine)| {
                place.file.contains(file) && (function.is_empty() || place.function == *function)
            };
            FRAMES.iter().find(is_it).map(|&(.., routine)| routine)
        };
        let outermost =
            places.iter().enumerate().rev().find_map(|(depth, place)| Some((depth, routine_of(place)?)));
        let runs_a_model = outermost.is_some_and(|(_, routine)| routine == Routine::Forward);
        let step =
            optimizer_step(&places).filter(|_| !runs_a_model).map(|depth| (depth, Routine::OptimizerStep));
        let (depth, routine) = step.or(outermost)?;
        Some(Call { routine, caller: code.outer(stack, depth + 1) })
    }
}

/// The depth of `Optimizer.step`, unless that has called a closure, as Lightning has it do for the whole step.
fn optimizer_step(places: &[Place]) -> Option<usize> {
    let depth = places.iter().position(|place| place.is("torch/optim/optimizer.py", "wrapper"))?;
    let step = places[..depth].iter().rfind(|place| place.function == "step")?;
    let is_its_own = |place: &Place| place.file == step.file || place.file.contains("torch/");
    places[..depth].iter().all(is_its_own).then_some(depth)
}

pub(crate) fn is_in_thread(code: &Code, stack: Stack) -> bool {
    code.places(stack).last().is_some_and(|outermost| outermost.file.ends_with("/threading.py"))
}
