//! A small made-up training job, for tests.

use vramscope_ledger::{Code, FoundModule};
use vramscope_libraries::{Flag, Library, Purpose};
use vramscope_report::{MIB, Role};
use vramscope_wire::census::{self, Optimizer, Parameter};
use vramscope_wire::operation::Dtype;

use crate::changes::Replay;
use crate::job::Job;
use crate::model::{Model, Module, ModuleId};
use crate::operators::Operator;
use crate::step::{Label, Phase, Save, Step, Tensor, highest};
use crate::time::Time;

/// The size of one layer's weight. Tests count in these.
pub const UNIT: u64 = MIB;
pub const WIDTH: u64 = 512;
pub const LAYERS: usize = 4;
/// The size of one layer's activation, in units.
pub const ACTIVATION: u64 = 8;
pub const ROOT: ModuleId = 0;

/// Four blocks of one linear layer each, trained by AdamW.
///
/// It has 4 units of weights, 8 of optimizer state and 4 of gradients. Each layer's result is saved, and takes 8.
/// The peak is 52, as the backward pass begins: weights, state, four results and one gradient of a result.
pub struct Network {
    pub batch: u64,
    /// Otherwise the layers are the root's own children.
    pub has_blocks: bool,
    /// The last step's gradients are dropped only after the forward pass.
    pub clears_late: bool,
    /// With more than one, it has DDP's buckets.
    pub ranks: u64,
    pub optimizer: (&'static str, &'static [(&'static str, &'static str)]),
    /// The Python module that defines the root's class, and the root's flags.
    pub defined_in: &'static str,
    pub root_flags: &'static [(Flag, bool)],
    pub layer_flags: &'static [(Flag, bool)],
    pub is_training: bool,
}

impl Default for Network {
    fn default() -> Self {
        Network {
            batch: 128,
            has_blocks: true,
            clears_late: false,
            ranks: 1,
            optimizer: ("AdamW", &[]),
            defined_in: "__main__",
            root_flags: &[],
            layer_flags: &[],
            is_training: true,
        }
    }
}

pub fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// A float32 tensor that is made by `operator` in the forward pass, and lives from one event to another.
pub fn tensor(operator: &'static str, dims: &[u64], born: i64, died: i64) -> Tensor<'static> {
    Tensor {
        bytes: 4 * dims.iter().product::<u64>(),
        dims: dims.into(),
        dtype: Some(Dtype::FLOAT32),
        born: Time::at(born),
        died: Time::at(died),
        operator: Operator::named(operator),
        phase: Phase::Forward,
        per_sample: true,
        with_grad: true,
        ..Tensor::default()
    }
}

/// The peak with the change made, in units.
pub fn peak_with(change: &impl Replay, job: &Job<'static>, steps: &[Step<'static>]) -> f64 {
    let mut steps = steps.to_vec();
    steps.iter_mut().for_each(|step| change.replay(job, step));
    highest(&steps) as f64 / UNIT as f64
}

/// The change's only degree.
pub fn only<C: Replay>(job: &Job, steps: &[Step]) -> C {
    let mut degrees = C::find(job, steps);
    assert_eq!(degrees.len(), 1);
    degrees.remove(0)
}

impl Network {
    /// The forward pass takes the events from here, ten for each layer.
    pub const FORWARD: i64 = 100;
    pub const BACKWARD: i64 = 200;

    pub fn peak(&self) -> u64 {
        highest(&self.build().1) / UNIT
    }

    pub fn layer(&self, index: usize) -> ModuleId {
        if self.has_blocks { 2 + 2 * index } else { 1 + index }
    }

    pub fn build(&self) -> (Job<'static>, Vec<Step<'static>>) {
        let (class, settings) = self.optimizer;
        let settings = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let job = Job {
            code: leak(Code::default()),
            model: self.model(),
            purposes: (self.ranks > 1).then_some(Purpose::Ddp).into_iter().collect(),
            trainer: None,
            arguments: &[],
            optimizer: Some(leak(Optimizer { class: class.into(), settings })),
            ranks: self.ranks,
            has_bfloat16: true,
            accumulates: false,
            trains: true,
            loss_is_unseen: false,
            batch: Some(self.batch),
        };
        let mut step = Step { backward: Some(Time::at(Self::BACKWARD)), ..Step::default() };
        step.add((0..LAYERS).flat_map(|index| self.tensors_of(index)));
        (job, vec![step])
    }

    fn model(&self) -> Model<'static> {
        let module = |class: &'static str, name: String, parent: Option<ModuleId>, flags: &[(Flag, bool)]| {
            let attribute = |flag| Library::flags().find(|&(known, _)| known == flag).unwrap().1;
            let weight = Parameter { address: 0, dims: vec![WIDTH, WIDTH], requires_grad: true };
            let module = census::Module {
                parent: parent.map(|id| id as u64),
                name,
                class: class.into(),
                defined_in: if parent.is_none() { self.defined_in } else { "__main__" }.into(),
                training: self.is_training,
                flags: flags.iter().map(|&(flag, value)| (attribute(flag).into(), value)).collect(),
                parameters: (class == "Layer").then_some(weight).into_iter().collect(),
                ..census::Module::default()
            };
            Module::new(
                class,
                Some(leak(FoundModule { module, births: Vec::new() })),
                parent,
                Some(Default::default()),
            )
        };
        let mut modules = vec![module("Net", "model".into(), None, self.root_flags)];
        for index in 0..LAYERS {
            modules.extend(self.has_blocks.then(|| module("Block", index.to_string(), Some(ROOT), &[])));
            let parent = if self.has_blocks { modules.len() - 1 } else { ROOT };
            modules.push(module("Layer", format!("layer{index}"), Some(parent), self.layer_flags));
        }
        Model::of(modules)
    }

    fn tensors_of(&self, index: usize) -> Vec<Tensor<'static>> {
        let module = Some(self.layer(index));
        let forward = Self::FORWARD + 10 * index as i64;
        let backward = Self::BACKWARD + 1 + 10 * (LAYERS - 1 - index) as i64;
        let square = |role, phase, born, died| Tensor {
            role,
            phase,
            module,
            per_sample: false,
            ..tensor("", &[WIDTH, WIDTH], born, died)
        };
        let lasting = |role| square(role, Phase::Outside, -1, i64::MAX);
        let rows = ACTIVATION * UNIT / 4 / WIDTH / self.batch;
        let result = Tensor {
            module,
            call: index as u32,
            bytes: ACTIVATION * UNIT,
            ..tensor("linear", &[self.batch, rows, WIDTH], forward, backward + 1)
        };
        let save = Save { at: result.born, by: result.operator, module, is_own: true, ..Save::default() };
        let cleared = if self.clears_late { Self::BACKWARD - 1 } else { Self::FORWARD - 1 };
        let mut tensors = vec![
            lasting(Role::Parameter),
            lasting(Role::OptimizerState),
            lasting(Role::OptimizerState),
            square(Role::Gradient, Phase::Backward, -1, cleared),
            Tensor {
                operator: Operator::named("_foreach_sqrt"),
                ..square(Role::Other, Phase::Optimizer, 1, 2)
            },
            Tensor { role: Role::Activation, saves: [save].into(), ..result.clone() },
            Tensor { phase: Phase::Backward, ..result.living(Time::at(backward)..Time::at(backward + 3)) },
            square(Role::Gradient, Phase::Backward, backward + 2, i64::MAX),
        ];
        let bucket = Tensor { label: Some(Label::Buckets), ..lasting(Role::Communication) };
        tensors.extend((self.ranks > 1).then_some(bucket));
        tensors
    }
}

#[test]
fn the_network_has_the_peak_that_its_tests_count_from() {
    assert_eq!(Network::default().peak(), 52);
}
