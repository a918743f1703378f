//! Changes to a job, each as a rewriting of its steps.

mod batch;
mod checkpoint;
mod matrices;
mod optimizer;
mod precision;
mod sharding;

use vramscope_report::{Remedy, Role};

pub use self::checkpoint::runs;
pub use self::optimizer::is_mostly_frozen;
pub use self::precision::repeated_casts;
use crate::job::{Job, setting};
use crate::step::{self, Label, Step};
use crate::words;

/// A change that takes less than a twentieth off the peak is not worth its trouble, by itself.
const LEAST_SAVING: u64 = 20;
/// The allocator's cache needs about a tenth more than the tensors in it.
const HEADROOM: u64 = 10;
const MOST_CHANGES: u32 = 4;
/// The batch is cut to a 64th at most.
const MOST_HALVINGS: u32 = 6;

/// In the order in which they are applied: each works on what the ones before it leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Freeze,
    ClearGradients,
    CastOnce,
    EfficientAttention,
    MixedPrecision,
    HalfPrecision,
    Checkpointing,
    ChunkedLoss,
    ChunkedBroadcast,
    /// Halved this many times.
    SmallerBatch(u32),
    FusedOptimizer,
    SmallerOptimizer,
    BucketView,
    ShardOptimizer,
    ShardModel,
}

use Change::*;

#[rustfmt::skip]
const CHANGES: [Change; 15] = [
    Freeze, ClearGradients, CastOnce, EfficientAttention, MixedPrecision, HalfPrecision, Checkpointing, ChunkedLoss, ChunkedBroadcast,
    SmallerBatch(1), FusedOptimizer, SmallerOptimizer, BucketView, ShardOptimizer, ShardModel,
];

/// Each pair does one job in two ways.
const RIVALS: [(Change, Change); 5] = [
    (MixedPrecision, HalfPrecision),
    (FusedOptimizer, SmallerOptimizer),
    (ShardOptimizer, ShardModel),
    (BucketView, ShardModel),
    (CastOnce, HalfPrecision),
];

/// A remedy, and the mistake that makes it necessary, if there is one.
#[derive(Clone, Debug)]
pub struct Saving {
    pub remedy: Remedy,
    pub cause: Option<String>,
}

impl Saving {
    pub fn leaves_slack_in(&self, room: u64) -> bool {
        self.remedy.peak_allocated_bytes.is_some_and(|peak| peak + peak / HEADROOM <= room)
    }
}

/// Changes to be made together. Each of its remedies has the peak with it and those before it made.
#[derive(Clone, Debug)]
pub struct Plan {
    pub savings: Vec<Saving>,
    pub peak: u64,
}

impl Change {
    fn applies(self, job: &Job, steps: &[Step]) -> bool {
        let has = |label| {
            steps.iter().any(|step| step.tensors.iter().any(|t| t.label == Some(label) && t.born >= 0.0))
        };
        match self {
            Freeze => optimizer::can_freeze(job),
            ClearGradients => !job.accumulates() && steps.iter().any(batch::keeps_gradients),
            CastOnce => steps.iter().any(|step| !precision::repeated_casts(step).is_empty()),
            EfficientAttention => matrices::can_fuse_attention(job, steps),
            MixedPrecision => job.trains && precision::is_float32(steps) && !precision::is_mixed(steps),
            // Training wholly in float16 overflows.
            HalfPrecision => {
                (precision::is_float32(steps) && (job.has_bfloat16 || !job.trains))
                    || words::cause(self, job, steps).is_some()
            }
            Checkpointing => job.trains && !checkpoint::is_on(steps),
            ChunkedLoss => has(Label::Logits) && matrices::has_loss(steps),
            ChunkedBroadcast => has(Label::Broadcast),
            SmallerBatch(halvings) => job.batch.map_or(halvings == 1, |batch| batch >> halvings > 0),
            FusedOptimizer => optimizer::has_temporaries(job, steps),
            SmallerOptimizer => optimizer::has_large_state(job, steps),
            BucketView => has_label(steps, Label::Buckets),
            ShardOptimizer => job.ranks > 1 && !job.uses(|route| route.fsdp || route.zero),
            ShardModel => {
                job.ranks > 1 && (!job.uses(|route| route.fsdp) || sharding::wraps_only_root(job, steps))
            }
        }
    }

    fn apply<'a>(self, job: &Job<'a>, step: &mut Step<'a>) {
        match self {
            Freeze => optimizer::freeze(step),
            ClearGradients => batch::clear_gradients(step),
            CastOnce => precision::cast_once(step),
            EfficientAttention => matrices::fuse_attention(job, step),
            MixedPrecision => precision::autocast(job, step),
            HalfPrecision => precision::halve(job, step),
            Checkpointing => checkpoint::blocks(job, step),
            ChunkedLoss => matrices::chunk_loss(step),
            ChunkedBroadcast => matrices::chunk_broadcast(step),
            SmallerBatch(halvings) => batch::divide(job, step, 1 << halvings),
            FusedOptimizer => optimizer::fuse(step),
            SmallerOptimizer => optimizer::quantise(step),
            BucketView => sharding::view_buckets(step),
            ShardOptimizer => sharding::shard_optimizer(job, step),
            ShardModel => sharding::shard_model(job, step),
        }
    }

    /// Whether the job would compute something else, beyond the order of its roundings.
    fn changes_results(self, job: &Job) -> bool {
        match self {
            Freeze | MixedPrecision | HalfPrecision | SmallerOptimizer => true,
            SmallerBatch(_) => {
                job.trains && job.model.modules.iter().any(|module| module.class.contains("BatchNorm"))
            }
            _ => false,
        }
    }

    /// How reluctant a user should be, among changes that all keep the results or all do not.
    fn cost(self) -> u32 {
        match self {
            ClearGradients | CastOnce | FusedOptimizer | BucketView | EfficientAttention => 0,
            MixedPrecision | ChunkedBroadcast | ShardOptimizer => 2,
            SmallerBatch(halvings) => 2 * halvings,
            Checkpointing | ChunkedLoss => 3,
            ShardModel | SmallerOptimizer => 6,
            HalfPrecision => 8,
            Freeze => 12,
        }
    }

    fn saving(self, job: &Job, steps: &[Step], peak: Option<u64>) -> Saving {
        let (name, how) = words::remedy(self, job, steps);
        let remedy =
            Remedy { name, peak_allocated_bytes: peak, how, changes_results: self.changes_results(job) };
        Saving { remedy, cause: words::cause(self, job, steps) }
    }
}

fn has_label(steps: &[Step], label: Label) -> bool {
    steps.iter().any(|step| step.tensors.iter().any(|tensor| tensor.label == Some(label)))
}

fn peak_with<'a>(changes: &[Change], job: &Job<'a>, steps: &[Step<'a>]) -> u64 {
    let mut steps = steps.to_vec();
    for step in &mut steps {
        changes.iter().for_each(|change| change.apply(job, step));
    }
    step::highest(&steps)
}

pub fn singly<'a>(job: &Job<'a>, steps: &[Step<'a>], needs: u64) -> Vec<Saving> {
    let is_whole = steps.iter().all(|step| step.backward.is_none() || !step.is_cut);
    let saving = |change: Change| {
        // A snapshot, or a compiled model, shows activations but not which block each belongs to.
        if change == Checkpointing && steps.iter().all(|step| runs(job, step).is_empty()) {
            let activations = |step: &Step| {
                step.live_at(step.peak().at)
                    .filter(|t| t.is_saved() && t.label.is_none())
                    .map(|t| t.bytes)
                    .sum::<u64>()
            };
            let hides_blocks = job.uses(|route| route.compiled_training)
                || job.model.modules.iter().filter(|module| module.call.is_some()).count() <= 2;
            let is_worthwhile = hides_blocks
                && steps.iter().any(|step| {
                    activations(step) * 4 > needs && step.tensors.iter().filter(|t| t.is_saved()).count() > 20
                });
            return is_worthwhile.then(|| change.saving(job, steps, None));
        }
        let peak = peak_with(&[change], job, steps);
        (peak < needs - needs / LEAST_SAVING).then(|| change.saving(job, steps, is_whole.then_some(peak)))
    };
    let mut savings: Vec<Saving> =
        CHANGES.into_iter().filter(|change| change.applies(job, steps)).filter_map(saving).collect();
    savings.sort_by_key(|Saving { remedy, .. }| {
        (remedy.changes_results, remedy.peak_allocated_bytes.unwrap_or(u64::MAX))
    });
    savings
}

/// A set with no room to spare is the last resort.
pub fn plan<'a>(job: &Job<'a>, steps: &[Step<'a>], room: u64) -> Option<Plan> {
    let useful = |change: &Change| change.applies(job, steps) && !matches!(change, SmallerBatch(_));
    let others: Vec<Change> = CHANGES.into_iter().filter(useful).collect();
    let most_halvings =
        (1..=MOST_HALVINGS).take_while(|&halvings| SmallerBatch(halvings).applies(job, steps)).count() as u32;
    let mut sets: Vec<Vec<Change>> = Vec::new();
    for chosen in (0..1u32 << others.len()).filter(|chosen| chosen.count_ones() < MOST_CHANGES) {
        let has =
            |change| others.iter().enumerate().any(|(bit, &other)| other == change && chosen >> bit & 1 == 1);
        if RIVALS.iter().any(|&(one, other)| has(one) && has(other)) {
            continue;
        }
        let with_batch = |halvings: u32| -> Vec<Change> {
            let set = CHANGES.into_iter().filter_map(|change| match change {
                SmallerBatch(_) => (halvings > 0).then_some(SmallerBatch(halvings)),
                _ => has(change).then_some(change),
            });
            set.collect()
        };
        sets.extend((0..=most_halvings).map(with_batch));
    }
    sets.retain(|set| !set.is_empty());
    let is_cure = |change: Change| words::cause(change, job, steps).is_some();
    let cures: Vec<Change> = others.iter().copied().filter(|&change| is_cure(change)).collect();
    // Curing a mistake costs nothing.
    sets.sort_by_cached_key(|set| {
        let sacrifices = || set.iter().filter(|change| !cures.contains(change));
        let cost: u32 = sacrifices().map(|change| 2 + change.cost()).sum();
        (sacrifices().any(|change| change.changes_results(job)), cost, set.len())
    });
    let (mut tight, mut hopeless) = (None, Vec::<Vec<Change>>::new());
    for set in &sets {
        let rest: Vec<Change> =
            set.iter().copied().filter(|change| !matches!(change, SmallerBatch(_))).collect();
        if hopeless.contains(&rest) {
            continue;
        }
        let peak = peak_with(set, job, steps);
        // One replay with the smallest batch spares those with all the others.
        let smallest = || {
            CHANGES.map(|change| if change == SmallerBatch(1) { SmallerBatch(most_halvings) } else { change })
        };
        let is_in = |change: &Change| matches!(change, SmallerBatch(_)) || rest.contains(change);
        if set.contains(&SmallerBatch(1))
            && peak_with(&smallest().into_iter().filter(is_in).collect::<Vec<_>>(), job, steps) > room
        {
            hopeless.push(rest);
        }
        if peak + peak / HEADROOM <= room {
            tight = Some((set, peak));
            break;
        }
        tight = tight.filter(|&(_, lowest)| lowest <= peak).or((peak <= room).then_some((set, peak)));
    }
    let (set, peak) = tight?;
    let saving = |last: usize| set[last].saving(job, steps, Some(peak_with(&set[..=last], job, steps)));
    Some(Plan { savings: (0..set.len()).map(saving).collect(), peak })
}

pub fn already_on(job: &Job, steps: &[Step]) -> Vec<String> {
    let any = |test: fn(&step::Tensor) -> bool| steps.iter().any(|step| step.tensors.iter().any(test));
    let weights = precision::weights_dtype(steps).filter(|dtype| dtype.is_half());
    let is_fused = job.optimizer().is_some_and(|optimizer| setting(optimizer, "fused") == Some("True"));
    let on = [
        checkpoint::is_on(steps).then_some("activation checkpointing"),
        any(|t| t.operator.name == "scaled_dot_product_attention" && !t.operator.is_unfused_attention)
            .then_some("fused attention"),
        weights.map(|dtype| dtype.name()),
        (weights.is_none() && precision::is_mixed(steps)).then_some("mixed precision"),
        is_fused.then_some("a fused optimizer"),
        (job.trains && any(|t| t.role == Role::Parameter) && optimizer::is_mostly_frozen(job))
            .then_some("frozen weights"),
        job.uses(|route| route.zero).then_some("a sharded optimizer"),
        job.uses(|route| route.fsdp).then_some("FSDP"),
    ];
    on.into_iter().flatten().map(str::to_owned).collect()
}
