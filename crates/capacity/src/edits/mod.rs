//! Each change as an edit to the user's files or command, written as a person would write it.
//!
//! An edit here is a proposal, made from the recorded stacks and the form of the source. Nothing in this folder
//! proves it. `fit --fix` runs the edited job and compares it with the original, and `fix` calls it unsafe.

mod attention;
mod batch;
mod checkpointing;
mod clearing;
mod inputs;
mod loss;
mod models;
mod offloading;
mod optimizer;
mod outputs;
mod planner;
mod precision;
mod project;
mod setting;
mod share;
mod split;
mod stages;
#[cfg(test)]
mod tests;
mod trainer;
mod variables;

use vramscope_ledger::Stack;
use vramscope_source::{self as source, Call, Node};

pub use self::clearing::LateClearing;
pub use self::planner::{Edited, Patch, Planner};
pub use self::project::{Project, is_settings, settings_to_read};
pub use self::share::Weighting;
use crate::changes::Change;
use crate::job::Job;
use crate::step::{Step, Tensor};

/// The project with these changes made. `None` if one of them cannot be written.
fn make(job: &Job, steps: &[Step], project: &Project, changes: &[Change]) -> Option<Project> {
    changes.iter().try_fold(project.clone(), |project, change| {
        let command = project.command.clone();
        let mut editor = Editor { job, steps, project: &project, changes: Vec::new(), command };
        edit(&mut editor, change)?;
        project.changed(&editor.changes, editor.command)
    })
}

fn edit(editor: &mut Editor, change: &Change) -> Option<()> {
    match change {
        Change::BucketView(view) => optimizer::bucket_view(editor, view),
        Change::Checkpointing(change) => checkpointing::edit(editor, change),
        Change::ChunkedLoss(change) => loss::edit(editor, change),
        Change::ClearGradients(clear) => optimizer::clear_gradients(editor, clear),
        Change::DeviceMap(map) => offloading::device_map(editor, map),
        Change::EfficientAttention(why) => attention::edit(editor, why),
        Change::FusedOptimizer(fused) => optimizer::fuse(editor, fused),
        Change::HalfPrecision(half) => precision::half(editor, half),
        Change::MixedPrecision(mixed) => precision::mixed(editor, mixed),
        Change::OffloadActivations(_) => offloading::activations(editor),
        Change::OffloadBlocks(blocks) => offloading::blocks(editor, blocks),
        Change::OffloadCache(_) => offloading::cache(editor),
        Change::OffloadModels(_) => offloading::models(editor),
        Change::OffloadOptimizer(offload) => optimizer::page(editor, offload),
        Change::Qlora(qlora) => precision::qlora(editor, qlora),
        Change::QuantisedWeights(weights) => {
            precision::quantise(editor, weights.root, weights.library, weights.bits)
        }
        Change::ReleaseStages(release) => stages::edit(editor, release),
        Change::ShardOptimizer(_) => optimizer::shard(editor),
        Change::SlicedDecoding(decoding) => outputs::slice_decoding(editor, decoding),
        Change::SmallerBatch(smaller) => batch::edit(editor, smaller),
        Change::SmallerOptimizer(_) => optimizer::shrink(editor),
        Change::UsedLogits(logits) => outputs::keep_used_logits(editor, logits),
        // These need decisions that only the job's author can make.
        Change::CastOnce(_) | Change::ChunkedBroadcast(_) | Change::Freeze(_) | Change::ShardModel(_) => None,
    }
}

/// Gathers what one change does to a project.
struct Editor<'e, 'a> {
    job: &'e Job<'a>,
    steps: &'e [Step<'a>],
    project: &'e Project,
    /// Each with the index of its file.
    changes: Vec<(usize, source::Change)>,
    command: Vec<String>,
}

impl<'e, 'a> Editor<'e, 'a> {
    /// Takes a change to the file that `node` is in, and fails if there is none.
    fn take(&mut self, node: Node, change: impl Into<Option<source::Change>>) -> Option<()> {
        self.changes.push((self.project.index_of(node.source)?, change.into()?));
        Some(())
    }

    fn replace(&mut self, node: Node, text: impl Into<String>) -> Option<()> {
        self.take(node, node.replace(text))
    }

    fn insert_before(&mut self, statement: Node, code: &str) -> Option<()> {
        self.take(statement, statement.insert_before(code))
    }

    fn insert_after(&mut self, statement: Node, code: &str) -> Option<()> {
        self.take(statement, statement.insert_after(code))
    }

    fn wrap(&mut self, node: Node, before: &str, after: &str) -> Option<()> {
        self.take(node, source::Change::insert(node.bytes().start, before.into()))?;
        self.take(node, source::Change::insert(node.bytes().end, after.into()))
    }

    /// Puts consecutive statements in a block of their own.
    fn put_under(&mut self, header: &str, statements: &[Node]) -> Option<()> {
        self.insert_before(*statements.first()?, header)?;
        for &statement in statements {
            statement.indented()?.into_iter().try_for_each(|change| self.take(statement, change))?;
        }
        Some(())
    }

    fn set_keyword(&mut self, call: Call, name: &str, value: &str) -> Option<()> {
        match call.keyword(name) {
            Some(old) => self.replace(old, value),
            None => self.take(call.node, call.add_arguments(None, &format!("{name}={value}"))),
        }
    }

    /// Adds an import to the file that `node` is in, unless that has it.
    fn import(&mut self, node: Node, import: &str) {
        let change = self.project.index_of(node.source).zip(node.source.import(import));
        self.changes.extend(change.filter(|change| !self.changes.contains(change)));
    }

    /// The name by which code at `node` reaches a package, which is imported if need be. Fails if it is not installed.
    fn package(&mut self, node: Node<'e>, package: &'static str) -> Option<&'e str> {
        self.requires(package)?;
        node.name_of_package(package).or_else(|| {
            self.import(node, &format!("import {package}"));
            Some(package)
        })
    }

    fn requires(&self, package: &str) -> Option<()> {
        (!self.project.missing_packages.iter().any(|missing| missing == package)).then_some(())
    }

    /// The statements of the user's that a stack is in, innermost first.
    fn statements(&self, stack: Stack) -> Vec<Node<'e>> {
        let places = self.job.code.places(stack).filter(|place| place.is_users);
        places.filter_map(|place| self.project.statement(place.file, place.line)).collect()
    }

    /// The calls of functions of this name, in all of the user's files.
    fn calls(&self, name: &str) -> Vec<Call<'e>> {
        self.project.modules().flat_map(|source| source.calls(name)).collect()
    }

    /// The largest tensor of this kind.
    fn largest(&self, wanted: impl Fn(&Tensor) -> bool) -> Option<&'e Tensor<'a>> {
        crate::step::tensors(self.steps).filter(|tensor| wanted(tensor)).max_by_key(|tensor| tensor.bytes)
    }
}

/// The item, if there is exactly one.
fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}
