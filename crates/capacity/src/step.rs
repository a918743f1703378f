//! One iteration of a job's loop, as the lifetimes of its tensors.

use std::ops::Range;
use std::rc::Rc;

use vramscope_ledger::Stack;
use vramscope_report::{MIB, Role};
use vramscope_wire::StackId;
use vramscope_wire::operation::Dtype;

use crate::cost::Copies;
use crate::model::ModuleId;
use crate::operators::Operator;
use crate::route::Route;
use crate::time::Time;
use crate::work::Work;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Building the model, loading a batch, and whatever else is none of the others.
    #[default]
    Outside,
    Forward,
    /// A checkpointed forward pass, run again inside the backward pass.
    Recompute,
    Backward,
    Optimizer,
}

/// What a tensor is, where its role does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    Logits,
    Attention,
    WeightCast,
    KvCache,
    GatheredShards,
    Buckets,
    /// One elementwise result that dwarfs all that it could have been computed from.
    Broadcast,
}

/// Autograd kept a tensor for an operator's gradient.
#[derive(Clone, Copy, Debug, Default)]
pub struct Save<'a> {
    pub at: Time,
    pub by: Operator<'a>,
    pub module: Option<ModuleId>,
    pub stack: Stack,
    /// The operator saved its own result.
    pub is_own: bool,
}

/// In a backward pass, the module, operator, call and stack are those whose gradient is being computed.
#[derive(Clone, Debug, Default)]
pub struct Tensor<'a> {
    pub bytes: u64,
    pub born: Time,
    pub died: Time,
    pub role: Role,
    pub phase: Phase,
    pub label: Option<Label>,
    pub module: Option<ModuleId>,
    pub operator: Operator<'a>,
    /// The Python call that made it, which is another for each module.
    pub call: StackId,
    pub stack: Stack,
    pub route: Route,
    pub dtype: Option<Dtype>,
    /// Empty if not known.
    pub dims: Rc<[u64]>,
    /// Its operation may have made several shapes of this size, and `dims` are those of the first.
    pub may_have_other_dims: bool,
    /// It grows with the batch.
    pub per_sample: bool,
    /// Autograd was recording when it was made.
    pub with_grad: bool,
    pub is_checkpointed: bool,
    /// The job failed before it came to this tensor.
    pub is_projected: bool,
    /// A job that trains made it while it evaluated.
    pub is_evaluation: bool,
    pub saves: Rc<[Save<'a>]>,
    pub work: Work,
}

impl<'a> Tensor<'a> {
    pub fn elements(&self) -> Option<u64> {
        (!self.dims.is_empty())
            .then(|| self.dims.iter().fold(1u64, |product, &dim| product.saturating_mul(dim)))
    }

    pub fn is_live_at(&self, time: Time) -> bool {
        self.born <= time && time < self.died
    }

    /// It was made in this step.
    pub fn is_new(&self) -> bool {
        self.born >= Time::START
    }

    pub fn outlives_step(&self) -> bool {
        self.died == Time::NEVER
    }

    /// It was made in this step's forward pass.
    pub fn is_forward(&self) -> bool {
        self.phase == Phase::Forward && self.is_new()
    }

    pub fn is_saved(&self) -> bool {
        self.role == Role::Activation
    }

    pub fn is(&self, label: Label) -> bool {
        self.label == Some(label)
    }

    pub fn is_float(&self) -> bool {
        self.dtype.is_none_or(|dtype| dtype.is_half() || dtype == Dtype::FLOAT32)
    }

    /// A parameter that was not replaced during the step.
    pub fn is_weight(&self) -> bool {
        self.role == Role::Parameter && self.outlives_step()
    }

    /// A gradient that this step's backward pass gave to a parameter that had none.
    pub fn is_new_gradient(&self) -> bool {
        self.role == Role::Gradient && self.is_new()
    }

    pub fn is_old_gradient(&self) -> bool {
        self.role == Role::Gradient && !self.is_new()
    }

    pub fn is_optimizers_temporary(&self) -> bool {
        self.phase == Phase::Optimizer && self.role == Role::Other
    }

    /// A copy, which takes none of the arithmetic that made this one.
    pub fn living(&self, life: Range<Time>) -> Tensor<'a> {
        let work = Work { flops: 0.0, weights: 0, temporaries: 0.0, ..self.work };
        Tensor { born: life.start, died: life.end, work, ..self.clone() }
    }

    /// A tensor whose type is not known is taken for float32.
    pub fn cast(&self, dtype: Dtype) -> Tensor<'a> {
        let bytes = self.bytes / self.dtype.unwrap_or(Dtype::FLOAT32).size() * dtype.size();
        Tensor { bytes, dtype: Some(dtype), ..self.clone() }
    }
}

#[derive(Clone, Default)]
pub struct Step<'a> {
    /// Its place among the ledger's events.
    pub start: u64,
    /// In order of birth.
    pub tensors: Vec<Tensor<'a>>,
    /// When its backward pass began.
    pub backward: Option<Time>,
    /// Where that was called from.
    pub backward_stack: Option<Stack>,
    /// The bytes in blocks too small to be listed, which are taken to be constant.
    pub small: u64,
    /// The recording has only a part of it.
    pub is_cut: bool,
    /// Its time counts towards a change's cost.
    pub is_timed: bool,
    /// What changes make it copy, and what they keep on the host.
    pub copies: Copies,
    pub host_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct Peak {
    pub bytes: u64,
    pub at: Time,
}

/// A share of a size: `times / over`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fraction {
    pub times: u64,
    pub over: u64,
}

impl Fraction {
    pub const NONE: Fraction = Fraction { times: 0, over: 1 };

    pub const fn one_in(over: u64) -> Fraction {
        Fraction { times: 1, over }
    }

    pub fn of(self, bytes: u64) -> u64 {
        (u128::from(bytes) * u128::from(self.times) / u128::from(self.over)) as u64
    }
}

impl<'a> Step<'a> {
    /// What is live just after each tensor is made.
    pub fn levels(&self) -> impl Iterator<Item = u64> {
        let dying = self.tensors.iter().filter(|tensor| !tensor.outlives_step());
        let mut deaths: Vec<(Time, u64)> = dying.map(|t| (t.died.max(t.born), t.bytes)).collect();
        deaths.sort_unstable();
        let mut deaths = deaths.into_iter().peekable();
        let (mut born, mut freed) = (self.small, 0);
        self.tensors.iter().map(move |tensor| {
            born += tensor.bytes;
            while let Some((_, bytes)) = deaths.next_if(|&(died, _)| died <= tensor.born) {
                freed += bytes;
            }
            born.saturating_sub(freed)
        })
    }

    pub fn peak(&self) -> Peak {
        let mut peak = Peak { bytes: self.small, at: Time::BEFORE };
        for (bytes, tensor) in self.levels().zip(&self.tensors) {
            if bytes > peak.bytes {
                peak = Peak { bytes, at: tensor.born };
            }
        }
        peak
    }

    pub fn live_at(&self, time: Time) -> impl Iterator<Item = &Tensor<'a>> {
        self.tensors.iter().filter(move |tensor| tensor.is_live_at(time))
    }

    /// The time of its last event.
    pub fn end(&self) -> Time {
        let times = self.tensors.iter().flat_map(|tensor| [tensor.born, tensor.died]);
        times.filter(|&time| time < Time::NEVER).fold(Time::START, Time::max)
    }

    /// When the forward pass that it trains on began.
    pub fn forward_start(&self) -> Option<Time> {
        self.tensors.iter().find(|tensor| tensor.is_forward() && tensor.with_grad).map(|first| first.born)
    }

    /// Whether an optimizer allocated anything before this moment.
    pub fn has_optimized_by(&self, time: Time) -> bool {
        self.tensors.iter().any(|t| t.phase == Phase::Optimizer && t.is_new() && t.born < time)
    }

    /// The gradients of the step before that are still there in the forward pass, though they are done with. Either
    /// the optimizer has used them, or they are dropped before the backward pass could add to them.
    pub fn stale_gradient_test(&self) -> impl Fn(&Tensor) -> bool + use<> {
        let (start, backward) = (self.forward_start(), self.backward.unwrap_or(Time::NEVER));
        let has_optimized = start.is_some_and(|start| self.has_optimized_by(start));
        move |tensor| {
            tensor.is_old_gradient()
                && start.is_some_and(|start| tensor.died > start)
                && (has_optimized || tensor.died < backward)
        }
    }

    pub fn bytes(&self, wanted: impl Fn(&Tensor<'a>) -> bool) -> u64 {
        self.tensors.iter().filter(|tensor| wanted(tensor)).map(|tensor| tensor.bytes).sum()
    }

    pub fn add(&mut self, tensors: impl IntoIterator<Item = Tensor<'a>>) {
        self.tensors.extend(tensors);
        self.tensors.sort_by_key(|tensor| tensor.born);
    }

    pub fn scale(&mut self, fraction: Fraction, wanted: impl Fn(&Tensor<'a>) -> bool) {
        for tensor in self.tensors.iter_mut().filter(|tensor| wanted(tensor)) {
            tensor.bytes = fraction.of(tensor.bytes);
        }
    }

    /// These tensors are made in so many parts, one after another.
    pub fn split(&mut self, parts: u64, wanted: impl Fn(&Tensor<'a>) -> bool) {
        for tensor in self.tensors.iter_mut().filter(|tensor| wanted(tensor)) {
            tensor.bytes /= parts;
            tensor.work.runs *= parts as f64;
        }
    }

    /// Each new gradient is added to one that exists already, and is then dropped.
    pub fn add_gradients_in_place(&mut self) {
        for gradient in self.tensors.iter_mut().filter(|tensor| tensor.is_new_gradient()) {
            (gradient.role, gradient.died) = (Role::Other, gradient.born.after_next_event());
        }
    }
}

/// How much of a block may be no part of its tensor. The allocator rounds up to 512 bytes, and may leave up to a MiB more
/// in a large block.
pub fn slack(block: u64) -> u64 {
    512 + if block > MIB { MIB } else { 0 }
}

pub fn tensors<'s, 'a>(steps: &'s [Step<'a>]) -> impl DoubleEndedIterator<Item = &'s Tensor<'a>> + Clone {
    steps.iter().flat_map(|step| &step.tensors)
}

pub fn highest(steps: &[Step]) -> u64 {
    steps.iter().map(|step| step.peak().bytes).max().unwrap_or(0)
}
