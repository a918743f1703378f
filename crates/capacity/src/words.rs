//! Each change in the words of the job's framework, and the mistakes that make some of them necessary.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use vramscope_report::{Bytes, Count, Role};
use vramscope_wire::operation::Dtype;

use crate::job::Job;
use crate::remedies::{Change, is_mostly_frozen, repeated_casts, runs};
use crate::step::{Label, NEVER, Phase, Step, Tensor};

/// A class of blocks that makes less than one part in this of what all of them do is not worth naming.
const NEGLIGIBLE: u64 = 50;

#[derive(Clone, Copy, PartialEq)]
enum Framework {
    Trainer,
    Lightning,
    Plain,
}

use Framework::*;

fn framework(job: &Job) -> Framework {
    match () {
        _ if job.uses(|route| route.trainer) => Trainer,
        _ if job.uses(|route| route.lightning) => Lightning,
        _ => Plain,
    }
}

fn largest<'s, 'a>(steps: &'s [Step<'a>], label: Label) -> Option<&'s Tensor<'a>> {
    let labelled =
        steps.iter().flat_map(|step| &step.tensors).filter(|t| t.label == Some(label) && t.is_forward());
    labelled.rev().max_by_key(|tensor| tensor.bytes)
}

/// The remedy's name, and how to make it.
pub fn remedy(change: Change, job: &Job, steps: &[Step]) -> (String, String) {
    let framework = framework(job);
    let optimizer = job.optimizer().map_or("the optimizer", |optimizer| &optimizer.class);
    let pick = |trainer: &str, lightning: &str, plain: &str| match framework {
        Trainer => format!("{trainer} in TrainingArguments"),
        Lightning => lightning.to_owned(),
        Plain => plain.to_owned(),
    };
    // Trainer's names for optimizers would put AdamW in the place of any other.
    let by_name = |trainer: &str, plain: &str| match optimizer {
        "AdamW" | "the optimizer" => pick(trainer, plain, plain),
        _ => plain.to_owned(),
    };
    let half = if job.has_bfloat16 { "bfloat16" } else { "float16" };
    let (name, how) = match change {
        Change::SmallerBatch(1) => ("half-batch", smaller_batch(job, 2)),
        Change::SmallerBatch(halvings) => ("smaller-batch", smaller_batch(job, 1 << halvings)),
        Change::Checkpointing => ("activation-checkpointing", checkpointing(job, steps)),
        Change::EfficientAttention => ("efficient-attention", attention(job, steps)),
        Change::ChunkedLoss => ("chunked-loss", {
            let each = if job.trains { ", each under torch.utils.checkpoint" } else { "" };
            let place = if framework == Trainer { " (override Trainer.compute_loss)" } else { "" };
            format!("compute the output layer and the loss in 16 chunks of tokens{each}, so that the logits never exist whole{place}")
        }),
        Change::ChunkedBroadcast => ("chunked-broadcast", {
            let each = if job.trains { " under torch.utils.checkpoint" } else { "" };
            format!(
                "check that this broadcast is meant. If it is, compute and reduce it in 16 chunks of rows{each}, or use \
                 torch.cdist or a matrix product, which never write it out"
            )
        }),
        Change::ClearGradients => ("clear-gradients", {
            let when = if framework == Lightning { "in on_train_batch_end" } else { "straight after the optimizer's step" };
            format!("call zero_grad(set_to_none=True) {when}, so that the last step's gradients are gone before the forward pass")
        }),
        Change::CastOnce => ("cast-once", {
            "cast the weights once: keep autocast's cache on (cache_enabled=True), enter autocast once around the \
             whole forward pass, and store frozen weights in autocast's type, since it does not cache those"
                .into()
        }),
        Change::MixedPrecision if !job.has_bfloat16 => ("mixed-precision", pick(
            "set fp16=True",
            "give Trainer precision=\"16-mixed\"",
            "run the forward pass and the loss under torch.autocast(\"cuda\", torch.float16), and scale the loss with a GradScaler",
        )),
        Change::MixedPrecision => ("mixed-precision", pick(
            "set bf16=True",
            "give Trainer precision=\"bf16-mixed\"",
            "run the forward pass and the loss under torch.autocast(\"cuda\", torch.bfloat16)",
        )),
        Change::HalfPrecision => ("half-precision", match framework {
            _ if upcast(job, steps).is_some() => "leave the weights in half precision (bfloat16 or float16), and upcast only those that are trained".into(),
            Lightning => format!("give Trainer precision=\"{}-true\"", if job.has_bfloat16 { "bf16" } else { "16" }),
            _ if job.uses(|route| route.transformers) => format!("load the model with dtype=torch.{half} (torch_dtype before transformers 4.56)"),
            _ => format!("keep the weights and inputs in {half}: model.to(torch.{half}), before it goes to the GPU"),
        }),
        Change::FusedOptimizer => ("fused-optimizer", {
            // Only these two are fused in every PyTorch 2.
            let has_kernel = job.optimizer().is_none_or(|found| ["Adam", "AdamW"].contains(&&*found.class));
            let flag = match framework {
                _ if !has_kernel => "foreach=False",
                Lightning => "fused=True (or foreach=False, if Trainer clips gradients under mixed precision)",
                _ => "fused=True",
            };
            by_name("set optim=\"adamw_torch_fused\"", &format!("give {optimizer} {flag}")) + ", so that its step needs no copy of the model"
        }),
        Change::SmallerOptimizer => ("smaller-optimizer", {
            let class = job.optimizer().map_or("its counterpart in bitsandbytes.optim".into(), |found| format!("bitsandbytes.optim.{}8bit", found.class));
            by_name("install bitsandbytes and set optim=\"adamw_bnb_8bit\"", &format!("keep {optimizer}'s state in 8 bits, with {class}"))
        }),
        Change::Freeze => ("freeze", {
            "if you are fine-tuning, train only adapters: model = peft.get_peft_model(model, peft.LoraConfig(target_modules=\"all-linear\")), before the optimizer is made".into()
        }),
        Change::BucketView => ("bucket-view", match framework {
            Trainer => "set trainer.accelerator.ddp_handler.gradient_as_bucket_view = True before training (transformers 5 or later)".into(),
            Lightning => "give Trainer strategy=DDPStrategy(gradient_as_bucket_view=True)".into(),
            Plain => "give DistributedDataParallel gradient_as_bucket_view=True".into(),
        }),
        Change::ShardOptimizer => ("shard-optimizer", {
            format!("share {optimizer}'s state among the {} ranks, with torch.distributed.optim.ZeroRedundancyOptimizer; call its consolidate_state_dict() on every rank before saving it", job.ranks)
        }),
        Change::ShardModel => ("shard-model", {
            let classes = Some(block_classes(job, steps)).filter(|all| !all.is_empty()).unwrap_or(vec!["block"]);
            let (block, set) = (classes.join(" and "), classes.join(", "));
            let plain = match job.model.modules.iter().any(|module| module.class == "FullyShardedDataParallel") {
                true => format!("give FullyShardedDataParallel auto_wrap_policy=ModuleWrapPolicy({{{set}}})"),
                false => format!("wrap each {block} with torch.distributed.fsdp.fully_shard (PyTorch 2.6 or later), and then the model, in place of DDP and before the optimizer is made"),
            };
            let trainer = format!("shard each {block}: set fsdp=\"full_shard auto_wrap\" (or fsdp=True, where transformers asks for that)");
            pick(&trainer, &format!("give Trainer strategy=FSDPStrategy(auto_wrap_policy={{{set}}})"), &plain)
        }),
    };
    (name.into(), how)
}

fn smaller_batch(job: &Job, parts: u64) -> String {
    let (share, times) = match parts {
        2 => ("half".to_owned(), "twice".to_owned()),
        _ => (format!("1/{parts} of"), format!("{parts} times")),
    };
    match (framework(job), job.batch) {
        (Trainer, _) if !job.trains => {
            format!("use {share} the per_device_eval_batch_size in TrainingArguments")
        }
        _ if !job.trains => format!("run {share} the batch at a time"),
        (Trainer, Some(batch)) => format!(
            "set per_device_train_batch_size={} and {times} the gradient_accumulation_steps in TrainingArguments",
            batch.div_ceil(parts)
        ),
        (Trainer, None) => {
            format!("use {share} the per_device_train_batch_size and {times} the gradient_accumulation_steps")
        }
        (Lightning, _) => format!(
            "use {share} the DataLoader's batch_size, and give Trainer {times} the accumulate_grad_batches"
        ),
        (Plain, _) => format!(
            "run {share} the batch at a time, and accumulate gradients over {parts} backward passes before each step"
        ),
    }
}

/// The classes of the blocks, but for those that make next to nothing. A remedy's figure is for changing all of them.
fn block_classes<'a>(job: &Job<'a>, steps: &[Step]) -> Vec<&'a str> {
    let mut made = BTreeMap::<&str, u64>::new();
    for step in steps {
        for run in runs(job, step) {
            *made.entry(job.model.own_class(run.block)).or_default() +=
                step.tensors[run.tensors].iter().map(|t| t.bytes).sum::<u64>();
        }
    }
    let all: u64 = made.values().sum();
    made.into_iter().filter(|&(_, bytes)| bytes * NEGLIGIBLE >= all).map(|(class, _)| class).collect()
}

/// The outermost module that ran with checkpointing set, but in eval mode, where transformers skips it.
fn skips_checkpointing(job: &Job) -> Option<String> {
    let skips = |id: usize| {
        let found = job.model.modules[id].found.map(|found| &found.module);
        found.is_some_and(|module| {
            module.checkpointing == Some(true)
                && !module.training
                && module.defined_in.starts_with("transformers")
        })
    };
    let inner = (0..job.model.modules.len()).find(|&id| job.model.modules[id].call.is_some() && skips(id))?;
    job.model.lineage(inner).filter(|&id| skips(id)).last().map(|id| job.model.folded_name(id))
}

fn checkpointing(job: &Job, steps: &[Step]) -> String {
    let can_be_asked = |origin: &str| {
        let mut found =
            job.model.modules.iter().filter(|module| module.call.is_some()).filter_map(|module| module.found);
        found.any(|found| found.module.checkpointing.is_some() && found.module.defined_in.starts_with(origin))
    };
    if let Some(module) = skips_checkpointing(job) {
        return format!("call .train() on {module}, and put only its dropout layers in eval mode");
    }
    // The reentrant kind, which transformers 4 takes by default, gives no gradients behind frozen embeddings.
    let kind = is_mostly_frozen(job).then_some("gradient_checkpointing_kwargs={\"use_reentrant\": False}");
    match framework(job) {
        Trainer if job.uses(|route| route.transformers) => {
            let kind = kind.map_or(String::new(), |kind| format!(" and {kind}"));
            format!("set gradient_checkpointing=True{kind} in TrainingArguments")
        }
        _ if can_be_asked("transformers") => {
            format!(
                "call model.gradient_checkpointing_enable({}), and model.train()",
                kind.unwrap_or_default()
            )
        }
        _ if can_be_asked("timm") => "call model.set_grad_checkpointing()".into(),
        _ if can_be_asked("diffusers") => "call model.enable_gradient_checkpointing()".into(),
        _ => format!(
            "checkpoint each {}: call it as torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
            Some(block_classes(job, steps).join(" and "))
                .filter(|all| !all.is_empty())
                .unwrap_or("repeated block".into())
        ),
    }
}

fn attention(job: &Job, steps: &[Step]) -> String {
    let Some(matrix) = largest(steps, Label::Attention) else {
        return "use scaled_dot_product_attention".into();
    };
    let route = job.route(matrix.stack);
    match () {
        _ if matrix.operator.is_unfused_attention => {
            "give scaled_dot_product_attention what its fused kernels take: inputs of four dimensions, [batch, heads, \
             tokens, width], with a width that is a multiple of 8, as many heads of keys as of queries, \
             and a mask that is contiguous"
        }
        _ if route.multihead_attention => "pass need_weights=False to nn.MultiheadAttention, unless you use the weights that it returns",
        _ if route.transformers => "load the model with attn_implementation=\"sdpa\", and leave output_attentions off",
        _ => "compute attention with torch.nn.functional.scaled_dot_product_attention, which never writes out its matrix",
    }
    .into()
}

/// What turned half-precision weights into float32, and how many bytes those now take. Each such weight is a
/// cast that takes the place of a narrower tensor of its shape.
fn upcast(job: &Job, steps: &[Step]) -> Option<(String, u64)> {
    steps.iter().find_map(|step| {
        let dropped = step
            .tensors
            .iter()
            .filter(|t| t.died < NEVER && t.dtype.is_some_and(Dtype::is_half) && t.phase == Phase::Outside);
        let replaced: FxHashSet<_> = dropped.map(|tensor| &tensor.dims).collect();
        let is_upcast = |t: &Tensor| {
            let is_wide_copy =
                t.role == Role::Parameter && t.operator.is_cast && t.dtype == Some(Dtype::FLOAT32);
            is_wide_copy && t.died == NEVER && replaced.contains(&t.dims)
        };
        let (bytes, stack) = (step.bytes(is_upcast), step.tensors.iter().find(|t| is_upcast(t))?.stack);
        let maker = match job.code.blame(stack)? {
            _ if job.route(stack).kbit_preparation => "prepare_model_for_kbit_training".into(),
            place => format!("{}:{}", place.file.rsplit('/').next()?, place.line),
        };
        (bytes * 4 > step.bytes(|t| t.role == Role::Parameter && t.died == NEVER)).then_some((maker, bytes))
    })
}

/// Why the change is needed, where that is a mistake rather than the size of the job.
pub fn cause(change: Change, job: &Job, steps: &[Step]) -> Option<String> {
    match change {
        Change::Checkpointing => skips_checkpointing(job).map(|module| {
            format!("gradient checkpointing is enabled but skipped, because {module} is in eval mode")
        }),
        Change::EfficientAttention => largest(steps, Label::Attention).and_then(|matrix| match () {
            _ if matrix.operator.is_unfused_attention => {
                Some("scaled_dot_product_attention found no fused kernel, and writes out its matrix".into())
            }
            _ if job.route(matrix.stack).multihead_attention => {
                Some("nn.MultiheadAttention writes out its attention matrix, because need_weights is on by default".into())
            }
            _ => None,
        }),
        Change::CastOnce => {
            let repeats = steps.iter().map(|step| repeated_casts(step).len()).max()?;
            Some(format!("weights are cast again on every call, and autograd saves each copy ({} of them)", Count(repeats as u64)))
        }
        Change::HalfPrecision => upcast(job, steps).map(|(maker, bytes)| format!("{maker} upcasts half-precision weights to {} of float32", Bytes(bytes))),
        Change::ShardModel => job.uses(|route| route.fsdp).then(|| "FSDP wraps only the whole model, so it gathers all the weights at once".into()),
        Change::ChunkedBroadcast => {
            let result = steps.iter().flat_map(|step| &step.tensors).find(|t| t.label == Some(Label::Broadcast))?;
            Some(format!("{} broadcasts its inputs to {:?}", result.operator.display(), result.dims))
        }
        _ => None,
    }
}
