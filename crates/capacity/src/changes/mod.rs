//! Changes to a job, one in each file. To add one, implement [`Replay`] and name it in the list below.

pub mod bucket_view;
pub mod cast_once;
pub mod checkpointing;
pub mod chunked_broadcast;
pub mod chunked_loss;
pub mod clear_gradients;
pub mod device_map;
pub mod efficient_attention;
pub mod freeze;
pub mod fused_optimizer;
pub mod half_precision;
pub mod mixed_precision;
pub mod offload_activations;
pub mod offload_blocks;
pub mod offload_cache;
pub mod offload_models;
pub mod offload_optimizer;
pub mod qlora;
pub mod quantised_weights;
pub mod release_stages;
pub mod shard_model;
pub mod shard_optimizer;
pub mod sliced_decoding;
pub mod smaller_batch;
pub mod smaller_optimizer;
pub mod used_logits;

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

    /// Whether it runs a library's own kernels or loops, whose time the replay only knows a lower bound of.
    fn may_be_slower_than_replayed(&self) -> bool {
        false
    }

    /// Whether it cannot be made together with `other`, or would then be pointless. Either of the two may say so.
    fn excludes(&self, _other: &Change) -> bool {
        false
    }

    /// What it is made to, where a job can have several of this change. Each one's degrees are listed together.
    fn subject(&self) -> usize {
        0
    }

    /// A list of remedies shows the first degree of which this holds.
    fn is_usual(&self) -> bool {
        true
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
    /// They are kept unless the job reads the logits of an earlier position, which only its source shows.
    KeptIfOnlyLastLogitsAreUsed,
    Changed(Difference),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Precision,
    /// The optimizer's state would be in float32, where it was in half precision.
    WiderState,
    OnlyAdaptersTrain,
    /// Batch norm would normalise over fewer samples.
    BatchStatistics,
    /// Each tile of a picture is decoded without its surroundings, and the seams are blended.
    Tiles,
    /// Each sample is compared with the others of its batch, as with in-batch negatives.
    SamplesAreCompared,
}

impl Results {
    pub fn are_changed(self) -> bool {
        matches!(self, Results::Changed(_))
    }

    /// They are kept on a condition that the recording cannot settle.
    pub fn are_in_doubt(self) -> bool {
        self != Results::Kept && !self.are_changed()
    }
}

/// How reluctant a user should be to make a change, apart from the time that it costs. Efforts add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Effort(pub u32);

impl Effort {
    /// A line is moved.
    pub const MOVE_A_LINE: Effort = Effort(2);
    /// An argument or a call is replaced.
    pub const FLIP_A_SWITCH: Effort = Effort(3);
    /// A few lines.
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
            let subjects = all.iter().flat_map(|all| all.chunk_by(|one, next| one.subject() == next.subject()));
            subjects.filter(|degrees| job.is_on_gpu || !degrees[0].needs_gpu()).map(<[Change]>::to_vec).collect()
        }
    };
}

impl Change {
    fn needs_gpu(&self) -> bool {
        use Change::*;
        let moves_weights =
            matches!(self, ReleaseStages(_) | OffloadModels(_) | OffloadBlocks(_) | DeviceMap(_));
        moves_weights || matches!(self, OffloadCache(_) | OffloadActivations(_) | OffloadOptimizer(_))
    }
}

// Each is replayed on what the ones before it leave.
changes! {
    freeze::Freeze,
    clear_gradients::ClearGradients,
    cast_once::CastOnce,
    efficient_attention::EfficientAttention,
    mixed_precision::MixedPrecision,
    half_precision::HalfPrecision,
    qlora::Qlora,
    quantised_weights::QuantisedWeights,
    checkpointing::Checkpointing,
    used_logits::UsedLogits,
    chunked_loss::ChunkedLoss,
    chunked_broadcast::ChunkedBroadcast,
    sliced_decoding::SlicedDecoding,
    smaller_batch::SmallerBatch,
    fused_optimizer::FusedOptimizer,
    smaller_optimizer::SmallerOptimizer,
    bucket_view::BucketView,
    shard_optimizer::ShardOptimizer,
    shard_model::ShardModel,
    offload_optimizer::OffloadOptimizer,
    offload_activations::OffloadActivations,
    offload_cache::OffloadCache,
    device_map::DeviceMap,
    offload_blocks::OffloadBlocks,
    release_stages::ReleaseStages,
    offload_models::OffloadModels,
}
