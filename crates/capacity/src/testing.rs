//! Small made-up jobs, for tests.

use vramscope_ledger::{Code, FoundModule};
use vramscope_libraries::{Flag, Library, Purpose, Speeds};
use vramscope_report::{MIB, Role};
use vramscope_wire::census::{self, Optimizer, Parameter};
use vramscope_wire::operation::Dtype;

use crate::changes::Replay;
use crate::job::Job;
use crate::model::{Model, Module, ModuleId};
use crate::operators::Operator;
use crate::route::Route;
use crate::step::{Label, Phase, Save, Step, Tensor, highest};
use crate::time::Time;
use crate::{cost, work};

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

pub fn slowdown_with(change: &impl Replay, job: &Job<'static>, steps: &[Step<'static>]) -> f64 {
    let mut step = steps[0].clone();
    change.replay(job, &mut step);
    cost::seconds(job, &step, cost::Host::Fast) / cost::seconds(job, &steps[0], cost::Host::Fast)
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
            is_on_gpu: true,
            speeds: Speeds::of("H100"),
            accumulates: false,
            passes_per_update: 1.0,
            operators_are_seen: true,
            trains: true,
            loss_is_unseen: false,
            batch: Some(self.batch),
        };
        let mut step = Step { backward: Some(Time::at(Self::BACKWARD)), is_timed: true, ..Step::default() };
        step.add((0..LAYERS).flat_map(|index| self.tensors_of(index)));
        work::assign(&job, &mut step);
        (job, vec![step])
    }

    fn model(&self) -> Model<'static> {
        let module = |class: &'static str, name: String, parent: Option<ModuleId>, flags: &[(Flag, bool)]| {
            let weight = Parameter { address: 0, dims: vec![WIDTH, WIDTH], requires_grad: true };
            let module = census::Module {
                defined_in: if parent.is_none() { self.defined_in } else { "__main__" }.into(),
                training: self.is_training,
                flags: flags.iter().map(|&(flag, value)| (attribute(flag), value)).collect(),
                parameters: (class == "Layer").then_some(weight).into_iter().collect(),
                ..described(class, &name, parent)
            };
            called(class, module)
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

/// An encoder, a denoiser and a decoder that run in turn, with no gradients. Each is a list of four layers.
///
/// Their weights take 8, 16 and 8 units. A layer's result lives until the next one is made, and takes 2 units, or 16 in
/// the decoder. So the peak is 64, in the decoder's turn.
pub struct Pipeline {
    pub prompts: usize,
    /// A library's pipeline calls them, and its decoder can slice and tile.
    pub is_librarys: bool,
}

impl Default for Pipeline {
    fn default() -> Self {
        Pipeline { prompts: 2, is_librarys: false }
    }
}

impl Pipeline {
    pub const ITERATIONS: usize = 20;
    /// Each model has a root, and a block and its layer for each of the four.
    pub const DENOISER: ModuleId = 1 + 2 * LAYERS;
    const BATCH: u64 = 4;

    pub fn build(&self) -> (Job<'static>, Vec<Step<'static>>) {
        let purposes: Vec<Purpose> =
            self.is_librarys.then_some(Purpose::ImageGeneration).into_iter().collect();
        let route = Route { all: purposes.iter().copied().collect(), ..Route::default() };
        let job = Job {
            model: self.model(),
            purposes: route.all,
            optimizer: None,
            trains: false,
            batch: Some(Self::BATCH),
            ..Network::default().build().0
        };
        let layers = |stage: usize| (0..LAYERS).map(move |index| stage * Self::DENOISER + 2 + 2 * index);
        let mut step = Step { is_timed: true, ..Step::default() };
        step.add(weights_of(&job.model));
        let stages = [vec![0], vec![1; Self::ITERATIONS], vec![2]].concat().repeat(self.prompts);
        let calls = stages.into_iter().flat_map(|stage| layers(stage).map(move |id| (stage, id)));
        step.add(calls.zip(0..).map(|((stage, id), turn)| {
            let (operator, channels) = if stage == 2 { ("conv2d", 256) } else { ("linear", 32) };
            let is_last = layers(stage).next_back() == Some(id);
            let died = 10 * turn + if is_last { 1 } else { 11 };
            let result = tensor(operator, &[Self::BATCH, channels, 64, 64], 10 * turn, died);
            Tensor { module: Some(id), call: id as u32, with_grad: false, route, ..result }
        }));
        work::assign(&job, &mut step);
        (job, vec![step])
    }

    fn model(&self) -> Model<'static> {
        let mut modules = Vec::new();
        for (name, rows) in [("encoder", 2 * WIDTH), ("denoiser", 4 * WIDTH), ("decoder", 2 * WIDTH)] {
            let root = modules.len();
            let defined_in = if self.is_librarys { "diffusers.models" } else { "__main__" };
            let mut whole = census::Module { defined_in: defined_in.into(), ..described("Net", name, None) };
            if self.is_librarys && name == "decoder" {
                whole.flags =
                    [Flag::DecodesInSlices, Flag::DecodesInTiles].map(|it| (attribute(it), false)).into();
                whole.tile_side = Some(32);
            }
            modules.push(called("Net", whole));
            add_blocks(&mut modules, root, rows);
        }
        Model::of(modules)
    }
}

/// A library's language model, with no gradients: a table, four blocks of one layer each, and an output layer.
///
/// The table and the output layer take 8 units each, and a block 1. Each block leaves 2 units of KV cache.
pub struct Language {
    /// How many `generate` makes after its first pass. With none, the job calls the model itself, and gets 16 units of
    /// logits.
    pub tokens: i64,
}

impl Language {
    const BATCH: u64 = 8;
    const VOCABULARY: u64 = 4096;
    const HEAD: ModuleId = 2 + 2 * LAYERS;

    pub fn build(&self) -> (Job<'static>, Vec<Step<'static>>) {
        let all = (self.tokens > 0).then_some(Purpose::Generation).into_iter().collect();
        let job = Job {
            model: Self::model(),
            purposes: all,
            batch: Some(Self::BATCH),
            ..Pipeline::default().build().0
        };
        let mut step = Step { is_timed: true, ..Step::default() };
        step.add(weights_of(&job.model));
        let made = |module: ModuleId, label, tensor: Tensor<'static>| Tensor {
            module: Some(module),
            call: module as u32,
            label: Some(label),
            with_grad: false,
            route: Route { all, ..Route::default() },
            ..tensor
        };
        for start in (0..=self.tokens).map(|pass| 100 * pass) {
            let part = |index: usize| {
                let born = start + 10 * index as i64;
                made(
                    3 + 2 * index,
                    Label::KvCache,
                    tensor("cat", &[Self::BATCH, 128, WIDTH], born, born + 101),
                )
            };
            let rows = Self::BATCH * if self.tokens == 0 { 128 } else { 1 };
            let logits = tensor("linear", &[rows, Self::VOCABULARY], start + 50, start + 70);
            step.add((0..LAYERS).map(part).chain([made(Self::HEAD, Label::Logits, logits)]));
        }
        work::assign(&job, &mut step);
        (job, vec![step])
    }

    fn model() -> Model<'static> {
        let root = census::Module {
            defined_in: "transformers.models.some".into(),
            ..described("Net", "model", None)
        };
        let mut table = layer("table", ROOT, Self::VOCABULARY);
        table.is_table = true;
        let mut modules = vec![called("Net", root), table];
        add_blocks(&mut modules, ROOT, WIDTH);
        modules.push(layer("head", ROOT, Self::VOCABULARY));
        Model::of(modules)
    }
}

fn weights_of(model: &Model<'static>) -> Vec<Tensor<'static>> {
    let weight = |(id, module): (ModuleId, &Module)| {
        let tensor = tensor("", module.matrix()?, -1, i64::MAX);
        Some(Tensor {
            role: Role::Parameter,
            phase: Phase::Outside,
            module: Some(id),
            per_sample: false,
            ..tensor
        })
    };
    model.modules.iter().enumerate().filter_map(weight).collect()
}

fn add_blocks(modules: &mut Vec<Module<'static>>, root: ModuleId, rows: u64) {
    for index in 0..LAYERS {
        modules.push(called("Block", described("Block", &index.to_string(), Some(root))));
        modules.push(layer("layer", modules.len() - 1, rows));
    }
}

fn layer(name: &str, parent: ModuleId, rows: u64) -> Module<'static> {
    let parameters = vec![Parameter { address: 0, dims: vec![rows, WIDTH], requires_grad: true }];
    called("Layer", census::Module { parameters, ..described("Layer", name, Some(parent)) })
}

fn attribute(flag: Flag) -> String {
    Library::flags().find(|&(known, _)| known == flag).unwrap().1.into()
}

fn described(class: &str, name: &str, parent: Option<ModuleId>) -> census::Module {
    let parent = parent.map(|id| id as u64);
    census::Module { parent, name: name.into(), class: class.into(), ..census::Module::default() }
}

/// A module that has run.
fn called(class: &'static str, module: census::Module) -> Module<'static> {
    let parent = module.parent.map(|id| id as usize);
    Module::new(
        class,
        Some(leak(FoundModule { module, births: Vec::new() })),
        parent,
        Some(Default::default()),
    )
}

#[test]
fn the_network_has_the_peak_that_its_tests_count_from() {
    assert_eq!(Network::default().peak(), 52);
    assert_eq!(highest(&Pipeline::default().build().1), 64 * UNIT);
}
