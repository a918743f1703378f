//! Edits to the optimizer, to its gradients, and to DDP's buckets for them.

use vramscope_libraries::optimizers::ADAMW;
use vramscope_libraries::transformers;
use vramscope_source::{Call, Change, Node};

use super::trainer::Value;
use super::{Editor, LateClearing, only};
use crate::changes::bucket_view::BucketView;
use crate::changes::clear_gradients::ClearGradients;
use crate::changes::fused_optimizer::FusedOptimizer;
use crate::changes::offload_optimizer::{OffloadOptimizer, Offloader};

/// Arguments that choose among PyTorch's kernels, which other libraries' optimizers do not take.
const KERNEL_CHOICES: [&str; 2] = ["foreach", "fused"];

impl<'e> Editor<'e, '_> {
    fn optimizer_call(&self) -> Option<Call<'e>> {
        only(self.calls(&self.job.optimizer?.class))
    }

    /// For a trainer that makes its own AdamW.
    fn name_optimizer(&mut self, name: &str) -> Option<()> {
        let is_trainers = self.is_under_transformers()
            && self.job.optimizer?.class == ADAMW
            && self.calls(ADAMW).is_empty();
        is_trainers.then(|| self.set_argument(transformers::names::OPTIMIZER, Value::Text(name)))?
    }

    /// Puts one of bitsandbytes' classes in the place of the optimizer. `{}` stands for the optimizer's own class.
    fn use_bitsandbytes(&mut self, class: &str, trainers_name: &str) -> Option<()> {
        self.requires("bitsandbytes")?;
        let Some(call) = self.optimizer_call() else { return self.name_optimizer(trainers_name) };
        // `**` may pass those arguments too.
        let package = self.package(call.node, "bitsandbytes").filter(|_| !call.unpacks_keywords())?;
        for name in KERNEL_CHOICES {
            self.take(call.node, call.remove_keyword(name));
        }
        self.replace(call.callee()?, format!("{package}.optim.{}", class.replace("{}", call.name()?)))
    }
}

pub fn fuse(editor: &mut Editor, change: &FusedOptimizer) -> Option<()> {
    match editor.optimizer_call() {
        None => editor.name_optimizer(transformers::names::FUSED_ADAMW),
        // Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        Some(call) if !change.has_fused_kernel || editor.is_under_lightning() => {
            editor.set_keyword(call, "foreach", "False")
        }
        Some(call) => match call.keyword("foreach") {
            Some(value) => {
                editor.take(value, Change { bytes: value.as_keyword()?.bytes(), text: "fused=True".into() })
            }
            None => editor.set_keyword(call, "fused", "True"),
        },
    }
}

pub fn shrink(editor: &mut Editor) -> Option<()> {
    editor.use_bitsandbytes("{}8bit", transformers::names::EIGHT_BIT_ADAMW)
}

pub fn page(editor: &mut Editor, change: &OffloadOptimizer) -> Option<()> {
    // bitsandbytes' Adam decays the weights as AdamW does.
    let has_no_decay = |call: Call| {
        call.name() == Some("Adam") && call.arguments().len() < 3 && call.keyword("weight_decay").is_none()
    };
    let is_same = editor.job.optimizer?.class == ADAMW || editor.optimizer_call().is_some_and(has_no_decay);
    (change.by == Offloader::Paging && is_same)
        .then(|| editor.use_bitsandbytes("Paged{}32bit", transformers::names::PAGED_ADAMW))?
}

pub fn shard(editor: &mut Editor) -> Option<()> {
    let call =
        editor.optimizer_call().filter(|call| call.arguments().len() < 3 && editor.job.trainer.is_none())?;
    let (callee, arguments) = (call.callee()?, call.arguments());
    // Saving its state takes a call on every rank, at a place that only the job's author knows.
    let (target, _) = call.node.statement()?.assignment()?;
    if editor
        .calls("state_dict")
        .iter()
        .any(|it| it.receiver().and_then(Node::last_name) == target.last_name())
    {
        return None;
    }
    editor.import(callee, "from torch.distributed.optim import ZeroRedundancyOptimizer");
    editor.replace(callee, "ZeroRedundancyOptimizer")?;
    editor.take(callee, Change::insert(arguments.first()?.bytes().end, format!(", {}", callee.text())))?;
    arguments.get(1).map_or(Some(()), |&rate| editor.wrap(rate, "lr=", ""))
}

pub fn bucket_view(editor: &mut Editor, change: &BucketView) -> Option<()> {
    let wrappers = ["DistributedDataParallel", "DDP", "DDPStrategy"];
    let call = only(wrappers.iter().flat_map(|name| editor.calls(name)))
        .filter(|_| change.trainer.is_none() || editor.is_under_lightning())?;
    editor.set_keyword(call, "gradient_as_bucket_view", "True")
}

/// With one backward pass and one step, and no other reader of `.grad`, the gradients are dead after the step.
pub fn clear_gradients(editor: &mut Editor, change: &ClearGradients) -> Option<()> {
    let backward = editor.passes().filter(|_| change.trainer.is_none())?.backward.node;
    let scope = backward.scope();
    let here = |name| editor.calls(name).into_iter().filter(move |call| call.node.scope() == scope);
    only(here("backward"))?;
    only(here("zero_grad"))?;
    let clearing = LateClearing::around(backward).filter(|it| it.steps_owner)?;
    let (statement, step) = (clearing.zero_grad.node.statement()?, clearing.step);
    let is_read = editor.project.modules().any(|source| !source.references("grad").is_empty());
    // A step that is skipped would leave its gradients to the next one.
    let may_skip_step = step
        .siblings()
        .into_iter()
        .filter(|it| it.precedes(step))
        .flat_map(Node::statements)
        .any(|it| it.text() == "continue");
    if is_read || may_skip_step || !statement.siblings().contains(&step) {
        return None;
    }
    editor.take(statement, statement.remove())?;
    editor.take(step, clearing.clear_after_step())
}
