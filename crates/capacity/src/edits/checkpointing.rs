//! Activation checkpointing: by the library's switch, in the loop that calls the blocks, or around each block's `forward`.

use std::collections::BTreeMap;

use vramscope_libraries::transformers;
use vramscope_source::{Call, Change, Form, Node};

use super::models::Named;
use super::trainer::Value;
use super::{Editor, only};
use crate::changes::checkpointing::{Checkpointing, Switch};
use crate::model::ModuleId;

const IMPORT: &str = "import torch.utils.checkpoint";
const CHECKPOINT: &str = "torch.utils.checkpoint.checkpoint";
const NOT_REENTRANT: &str = "gradient_checkpointing_kwargs={\"use_reentrant\": False}";
/// `.data` keeps autograd from seeing a change to tensors that the first run has saved.
const KEEP_STATISTICS: &str = "@contextlib.contextmanager
def {name}(block):
\t\"\"\"Batch norm must not update its statistics again when a checkpointed block is recomputed.\"\"\"
\tsaved = [buffer.clone() for buffer in block.buffers()]
\ttry:
\t\tyield
\tfinally:
\t\tfor buffer, value in zip(block.buffers(), saved):
\t\t\tbuffer.data.copy_(value)

";

pub fn edit(editor: &mut Editor, change: &Checkpointing) -> Option<()> {
    let mut lists = BTreeMap::<ModuleId, Vec<ModuleId>>::new();
    for &block in &change.blocks {
        lists.entry(editor.job.model.modules[block].parent?).or_default().push(block);
    }
    let has_switch = change.is_all && !change.repeats_batch_norm;
    match &change.switch {
        Switch::LeaveEvalMode(..) => None,
        Switch::Trainer(_) if has_switch => {
            editor.set_argument(transformers::names::CHECKPOINTING, Value::On)?;
            let call = editor.trainer_call().filter(|it| {
                change.must_not_be_reentrant
                    && it.keyword(transformers::names::CHECKPOINTING_OPTIONS).is_none()
            });
            call.map_or(Some(()), |call| editor.take(call.node, call.add_arguments(None, NOT_REENTRANT)))
        }
        // A layer of transformers also has to turn its cache off, which only the library's own switch does.
        Switch::Trainer(library) | Switch::Model(library) if **library == transformers::LIBRARY => {
            by_transformers(editor, change, &lists)
        }
        _ => by_hand(editor, change, &lists),
    }
}

fn by_transformers(
    editor: &mut Editor,
    change: &Checkpointing,
    lists: &BTreeMap<ModuleId, Vec<ModuleId>>,
) -> Option<()> {
    let model = &editor.job.model;
    for (&list, blocks) in lists {
        let outermost = model
            .lineage(list)
            .filter(|&id| model.modules[id].library() == Some(&transformers::LIBRARY))
            .last()?;
        let whole = editor.name_of(outermost)?;
        // The library's model may be wrapped later, as by PEFT, so the path starts from that model.
        let inward: Vec<&str> = model
            .lineage(list)
            .take_while(|&id| id != outermost)
            .filter_map(|id| model.modules[id].name())
            .collect();
        let is_plain = whole.expression.starts_with("self.") || model.modules[outermost].parent.is_none();
        let variable =
            if is_plain { whole.expression.as_str() } else { whole.expression.split('.').next()? };
        let path: String = inward.iter().rev().map(|name| format!(".{name}")).collect();
        editor.insert_after(
            whole.after,
            &format!("{variable}.gradient_checkpointing_enable({NOT_REENTRANT})"),
        )?;
        if blocks.len() < model.modules[list].children.len() {
            let layer = whole.after.source.unused_name("layer");
            let rest = format!(
                "for {layer} in {variable}{path}[{}:]:\n\t{layer}.gradient_checkpointing = False",
                blocks.len()
            );
            editor.insert_after(whole.after, &rest)?;
        }
    }
    (!change.repeats_batch_norm).then_some(())
}

/// Two models of one class share their code, which is edited once.
fn by_hand(
    editor: &mut Editor,
    change: &Checkpointing,
    lists: &BTreeMap<ModuleId, Vec<ModuleId>>,
) -> Option<()> {
    let (mut loops, mut wrapped) = (Vec::new(), Vec::<(Node, Vec<String>)>::new());
    for (&list, blocks) in lists {
        let modules = &editor.job.model.modules;
        let is_first_ones = blocks.iter().enumerate().all(|(at, &block)| modules[block].index() == Some(at));
        let count = Some(blocks.len()).filter(|&count| count < modules[list].children.len());
        if let Some((header, call)) =
            loop_call(editor, blocks[0]).filter(|_| is_first_ones && !change.repeats_batch_norm)
        {
            if !loops.contains(&header) {
                loops.push(header);
                in_own_loop(editor, header, call, count)?;
            }
            continue;
        }
        let chosen: Vec<Named> = match is_first_ones {
            true => {
                let Named { expression, after } = editor.name_of(list)?;
                let slice = count.map_or(String::new(), |count| format!("[:{count}]"));
                vec![Named { expression: format!("*{expression}{slice}"), after }]
            }
            false => blocks.iter().map(|&block| editor.name_of(block)).collect::<Option<_>>()?,
        };
        for Named { expression, after } in chosen {
            match wrapped.iter_mut().find(|(known, _)| *known == after) {
                Some((_, items)) if items.contains(&expression) => (),
                Some((_, items)) => items.push(expression),
                None => wrapped.push((after, vec![expression])),
            }
        }
    }
    for (at, (after, items)) in wrapped.iter().enumerate() {
        let single = only(items).and_then(|item| item.strip_prefix('*'));
        let blocks = single.map_or_else(|| format!("[{}]", items.join(", ")), str::to_owned);
        let is_first = !wrapped[..at].iter().any(|(earlier, _)| std::ptr::eq(earlier.source, after.source));
        wrap_forward(editor, *after, &blocks, change.repeats_batch_norm, is_first)?;
    }
    Some(())
}

/// The `for` of the user's that goes through the blocks, and its call of one.
fn loop_call<'e>(editor: &Editor<'e, '_>, block: ModuleId) -> Option<(Node<'e>, Call<'e>)> {
    let modules = &editor.job.model.modules;
    let list = modules[modules[block].parent?].name()?;
    let statement = *editor.statements(modules[block].call?).first()?;
    let header = statement.loop_statements().next()?;
    let (target, over) = header.for_header().filter(|(_, over)| over.mentions(list))?;
    let is_block = |call: &Call| {
        call.callee().is_some_and(|it| matches!(it.form(), Form::Name(name) if target.mentions(name)))
    };
    let is_plain = over.last_name() == Some(list)
        || matches!(over.form(), Form::Call(it) if it.name() == Some("enumerate") && it.arguments().len() == 1);
    Some((header, only(statement.calls().filter(is_block)).filter(|_| is_plain)?))
}

fn in_own_loop<'e>(
    editor: &mut Editor<'e, '_>,
    header: Node<'e>,
    call: Call<'e>,
    first: Option<usize>,
) -> Option<()> {
    let (callee, (target, over)) = (call.callee()?, header.for_header()?);
    let arguments = call.node.text()[callee.text().len()..]
        .trim()
        .strip_prefix('(')?
        .strip_suffix(')')?
        .trim()
        .trim_end_matches(',');
    let checkpointed = format!("{CHECKPOINT}({}, {arguments}, use_reentrant=False)", callee.text());
    editor.import(header, IMPORT);
    let Some(count) = first else { return editor.replace(call.node, checkpointed) };
    let index = match over.form() {
        Form::Call(_) => target.unpacked().first()?.text().to_owned(),
        _ => {
            let index = header.source.unused_name("index");
            editor.take(target, Change::insert(target.bytes().start, format!("{index}, ")))?;
            editor.wrap(over, "enumerate(", ")")?;
            index
        }
    };
    let either = format!("{checkpointed} if {index} < {count} else {}", call.node.text());
    let is_whole_value = call.node.statement()?.assignment().is_some_and(|(_, value)| value == call.node);
    editor.replace(call.node, if is_whole_value { either } else { format!("({either})") })
}

fn wrap_forward(
    editor: &mut Editor,
    after: Node,
    blocks: &str,
    has_statistics: bool,
    is_first: bool,
) -> Option<()> {
    let (block, keeper) = (after.source.unused_name("block"), after.source.unused_name("statistics_kept"));
    editor.import(after, "import functools");
    let mut arguments = format!("{CHECKPOINT}, {block}.forward, use_reentrant=False");
    if has_statistics {
        editor.import(after, "import contextlib");
        arguments += &format!(
            ",\n\t\tcontext_fn=lambda {block}={block}: (contextlib.nullcontext(), {keeper}({block}))"
        );
        let outermost = after.source.root().statements().find(|it| it.contains(after))?;
        if is_first {
            editor.insert_before(outermost, &KEEP_STATISTICS.replace("{name}", &keeper))?;
        }
    }
    editor.import(after, IMPORT);
    editor.insert_after(
        after,
        &format!("for {block} in {blocks}:\n\t{block}.forward = functools.partial(\n\t\t{arguments})"),
    )
}
