//! Changes to a job, one in each file. To add one, implement [`Replay`] and name it in the list below.

pub mod bucket_view;
pub mod cast_once;
pub mod checkpointing;
pub mod chunked_broadcast;
pub mod chunked_loss;
pub mod clear_gradients;
pub mod efficient_attention;
pub mod freeze;
pub mod fused_optimizer;
pub mod half_precision;
pub mod mixed_precision;
pub mod shard_model;
pub mod shard_optimizer;
pub mod smaller_batch;
pub mod smaller_optimizer;

use std::ops::Deref;

use crate::job::Job;
use crate::step::Step;

/// What each change says of itself. A value holds all the facts that are needed to word it.
pub trait Replay {
    /// The degrees to which this job can be so changed, mildest first. It has none unless the job has what the
    /// change is made to.
    fn find(job: &Job, steps: &[Step]) -> Vec<Self>
    where
        Self: Sized;

    /// Its name in the JSON.
    fn name(&self) -> &'static str;

    /// Rewrites the lifetimes and sizes of the step's tensors, as they would be with the change made.
    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>);

    fn results(&self) -> Results;

    fn effort(&self) -> Effort;

    /// Whether it mends a mistake, so that the job then does what its author meant it to.
    fn mends_mistake(&self) -> bool {
        false
    }

    /// Whether it cannot be made together with `other`, or would then be pointless. Either of the two may say so.
    fn excludes(&self, _other: &Change) -> bool {
        false
    }

    /// If not, the change is offered with no figure.
    fn can_be_replayed(&self) -> bool {
        true
    }
}

/// A change keeps the results if the same arithmetic is done on the same samples, in whatever order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Results {
    Kept,
    /// They are kept unless the loss compares the samples of a batch, and the recording does not show the loss.
    KeptIfSamplesAreIndependent,
    Changed(Difference),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Precision,
    OnlyAdaptersTrain,
    /// Batch norm would normalise over fewer samples.
    BatchStatistics,
    /// Batch norm would update its running statistics twice in each step.
    RunningStatistics,
    /// Each sample is compared with the others of its batch, as with in-batch negatives.
    SamplesAreCompared,
}

impl Results {
    pub fn are_changed(self) -> bool {
        matches!(self, Results::Changed(_))
    }
}

/// How reluctant a user should be to make a change, for the work and the time that it costs. Efforts add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Effort(pub u32);

impl Effort {
    /// A line is moved, and the job is no slower.
    pub const MOVE_A_LINE: Effort = Effort(2);
    /// An argument or a call is replaced, and the job is no slower.
    pub const FLIP_A_SWITCH: Effort = Effort(3);
    /// A few lines, or a somewhat slower job.
    pub const SMALL: Effort = Effort(5);
    /// A framework's method has to be overridden.
    pub const MODERATE: Effort = Effort(6);
    /// A new dependency, or another way to save and load the model.
    pub const LARGE: Effort = Effort(9);
    /// The job may no longer converge as it did.
    pub const RISKY: Effort = Effort(11);
    /// It becomes a different job.
    pub const DRASTIC: Effort = Effort(15);
}

macro_rules! changes {
    ($($file:ident::$change:ident),* $(,)?) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Change {
            $($change($file::$change)),*
        }

        impl Deref for Change {
            type Target = dyn Replay;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Change::$change(change) => change),*
                }
            }
        }

        /// The degrees of each change that applies, in the order in which changes are replayed.
        pub(crate) fn find_all(job: &Job, steps: &[Step]) -> Vec<Vec<Change>> {
            let all: Vec<Vec<Change>> =
                vec![$($file::$change::find(job, steps).into_iter().map(Change::$change).collect()),*];
            all.into_iter().filter(|degrees| !degrees.is_empty()).collect()
        }
    };
}

// Each is replayed on what the ones before it leave.
changes! {
    freeze::Freeze,
    clear_gradients::ClearGradients,
    cast_once::CastOnce,
    efficient_attention::EfficientAttention,
    mixed_precision::MixedPrecision,
    half_precision::HalfPrecision,
    checkpointing::Checkpointing,
    chunked_loss::ChunkedLoss,
    chunked_broadcast::ChunkedBroadcast,
    smaller_batch::SmallerBatch,
    fused_optimizer::FusedOptimizer,
    smaller_optimizer::SmallerOptimizer,
    bucket_view::BucketView,
    shard_optimizer::ShardOptimizer,
    shard_model::ShardModel,
}
