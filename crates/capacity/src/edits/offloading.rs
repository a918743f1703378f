//! Edits that keep weights, activations or the KV cache in the host's memory, by the libraries' own switches.

use vramscope_libraries::{diffusers, transformers, trl};
use vramscope_source::{Change, Node};

use super::models::Named;
use super::trainer::Value;
use super::{Editor, only};
use crate::changes::device_map::DeviceMap;
use crate::changes::offload_blocks::OffloadBlocks;
use crate::model::ModuleId;

/// `device_map` wants a limit for the host too, and would otherwise go on to the disk.
const HOST_LIMIT: &str = "1024GiB";

impl<'e> Editor<'e, '_> {
    pub(super) fn largest_model(&self) -> Option<ModuleId> {
        let modules = &self.job.model.modules;
        (0..modules.len())
            .filter(|&id| modules[id].call.is_some())
            .map(|id| self.job.model.root(id))
            .max_by_key(|&id| modules[id].size)
    }

    /// The statements of a hand-written loop from the forward pass up to the backward pass.
    pub(super) fn forward_statements(&self) -> Option<Vec<Node<'e>>> {
        let mut statements = self.passes()?.statements;
        statements.pop();
        Some(statements).filter(|all| !all.is_empty())
    }

    /// Keeps the model or the pipeline that runs this module off the GPU, and then runs `code`. `{}` stands for its name.
    fn hand_over(&mut self, id: ModuleId, code: &str) -> Option<Node<'e>> {
        let invocation = self.invocation(id)?;
        let (target, _) =
            self.first_assignment(invocation.object.last_name()?, Some(vec![invocation.statement]))?;
        let Named { expression, after } = self.end_of_setup(invocation)?;
        let earlier = self.changes.len();
        self.leave_on_host(&[target])?;
        let code = code.replace("{}", &expression);
        // The new line takes the place of one that only moved the object.
        let removes_it = |(_, it): &(usize, Change)| {
            it.bytes.start <= after.bytes().start && after.bytes().end <= it.bytes.end
        };
        match self.changes[earlier..].iter().position(removes_it) {
            Some(removal) => self.changes[earlier + removal].1 = after.replace_lines(&code)?,
            None => self.insert_after(after, &code)?,
        }
        Some(after)
    }
}

pub fn models(editor: &mut Editor) -> Option<()> {
    editor.requires("accelerate")?;
    editor.hand_over(editor.largest_model()?, "{}.enable_model_cpu_offload()").map(drop)
}

pub fn blocks(editor: &mut Editor, change: &OffloadBlocks) -> Option<()> {
    let invocation = editor.invocation(change.root)?;
    let (statement, attribute) = (invocation.statement, editor.attribute_for(invocation, change.root));
    let code = if change.library == Some(&diffusers::LIBRARY) {
        let torch = editor.package(statement, "torch")?;
        let arguments = format!("{torch}.device(\"cuda\"), num_blocks_per_group=1, use_stream=True");
        // The pipeline's other models still go to the card.
        let others = if attribute.is_empty() { "" } else { "\n{}.to(\"cuda\")" };
        format!("{{}}{attribute}.enable_group_offload({arguments}){others}")
    } else {
        let accelerate = editor.package(statement, "accelerate").filter(|_| attribute.is_empty())?;
        format!("{accelerate}.cpu_offload({{}}, \"cuda\")")
    };
    editor
        .hand_over(change.root, &code)
        .filter(|after| std::ptr::eq(after.source, statement.source))
        .map(drop)
}

pub fn device_map(editor: &mut Editor, DeviceMap { root, max_memory, .. }: &DeviceMap) -> Option<()> {
    editor.requires("accelerate")?;
    let limits = format!("{{0: \"{}MiB\", \"cpu\": \"{HOST_LIMIT}\"}}", max_memory >> 20);
    if let Some(loader) = editor.loader(*root) {
        editor.set_keyword(loader, transformers::names::DEVICE_MAP, "\"auto\"")?;
        editor.set_keyword(loader, transformers::names::MEMORY_LIMITS, &limits)?;
        return editor.leave_on_host(&[loader.node.statement()?.assignment()?.0]).map(drop);
    }
    // A part of a pipeline is offloaded by the pipeline's own switches.
    let statement =
        editor.invocation(*root).filter(|&it| editor.attribute_for(it, *root).is_empty())?.statement;
    let (accelerate, classes) =
        (editor.package(statement, "accelerate")?, crate::blocks::classes(editor.job, editor.steps));
    let map =
        format!("{accelerate}.infer_auto_device_map({{}}, {limits}, no_split_module_classes={classes:?})");
    editor.hand_over(*root, &format!("{accelerate}.dispatch_model({{}}, {map})")).map(drop)
}

pub fn cache(editor: &mut Editor) -> Option<()> {
    let statements =
        editor.statements(editor.largest(|tensor| tensor.is(crate::step::Label::KvCache))?.stack);
    let call = only(statements.first()?.calls().filter(|call| call.name() == Some("generate")))?;
    editor.set_keyword(call, transformers::names::CACHE, "\"offloaded\"")
}

pub fn activations(editor: &mut Editor) -> Option<()> {
    if editor.job.trainer.is_some() {
        editor.trainer_call().filter(|&call| editor.is_trls(call))?;
        return editor.set_argument(trl::names::OFFLOAD_ACTIVATIONS, Value::On);
    }
    let forward = editor.forward_statements()?;
    let torch = editor.package(forward[0], "torch")?;
    editor.put_under(&format!("with {torch}.autograd.graph.save_on_cpu(pin_memory=True):"), &forward)
}
