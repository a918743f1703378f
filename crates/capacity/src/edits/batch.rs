//! A smaller batch: in a trainer's arguments, in a loader, in a loop over slices, or around one call.

use vramscope_libraries::{Purpose, Setting, lightning, transformers};
use vramscope_source::{Access, Call, Form, Node};

use super::inputs::{Input, by_name};
use super::models::Invocation;
use super::setting::Scale;
use super::{Editor, only, split};
use crate::changes::smaller_batch::SmallerBatch;

const BATCH_SIZE: &str = "batch_size";
/// What is added to a total with one of these in it grows with the batch, as a list of its results does.
const SIZES_AND_SUMS: [&str; 8] = ["len", "size", "shape", "numel", "sum", "tolist", "list", "batch_decode"];
/// PyTorch's layers whose first dimension is the time, unless they are given `batch_first`.
const TIME_FIRST: [&str; 4] = ["RNN", "GRU", "LSTM", "MultiheadAttention"];
/// A loop's loader is followed through this many names and wrappers.
const MOST_STEPS: usize = 8;

pub fn edit(editor: &mut Editor, change: &SmallerBatch) -> Option<()> {
    let (parts, trains) = (change.parts, change.trains && !change.is_evaluation);
    match (trains, change.trainer) {
        (true, None) => split::edit(editor, editor.passes_to_split(parts)?, parts),
        (true, Some(trainer)) => {
            let accumulation = trainer.setting(Setting::Accumulation)?;
            if editor.is_under_lightning() {
                divide_lightnings_loader(editor, change)?;
            } else {
                editor.scale_argument(
                    trainer.setting(Setting::TrainBatch)?,
                    change.batch_argument?,
                    Scale::Down(parts),
                )?;
            }
            editor.scale_argument(accumulation, change.accumulation_argument.unwrap_or(1), Scale::Up(parts))
        }
        (false, Some(trainer)) if editor.is_under_transformers() => editor.scale_argument(
            trainer.setting(Setting::EvalBatch)?,
            change.batch_argument?,
            Scale::Down(parts),
        ),
        (false, _) => divide_for_inference(editor, change),
    }
}

fn size_in(call: Call) -> Option<Node> {
    if call.name() == Some("DataLoader") { call.argument(1, BATCH_SIZE) } else { call.keyword(BATCH_SIZE) }
}

fn divide_lightnings_loader(editor: &mut Editor, change: &SmallerBatch) -> Option<()> {
    let loaders = editor.calls("DataLoader");
    let given = only(editor.calls("fit")).and_then(|fit| fit.argument(1, lightning::names::TRAINING_LOADER));
    let site = (given.and_then(|loader| size_behind(editor, loader)))
        .or_else(|| {
            size_in(only(loaders.iter().copied().filter(|it| it.node.function() == "train_dataloader"))?)
        })
        .or_else(|| size_in(only(loaders)?))?;
    editor.scale(site, change.batch, Scale::Down(change.parts))?;
    let trainer = editor.trainer_call()?;
    for count in lightning::names::COUNTING_BATCHES.iter().filter_map(|name| trainer.keyword(name)) {
        match count.integer() {
            Some(batches) => editor.replace(count, (batches * change.parts).to_string())?,
            // A float is a share of the epoch, and a name could be either.
            None => matches!(count.form(), Form::Literal).then_some(())?,
        }
    }
    Some(())
}

/// The expression that sets the size of the batches that `batches` gives.
fn size_behind<'e>(editor: &Editor<'e, '_>, batches: Node<'e>) -> Option<Node<'e>> {
    let mut node = batches;
    for _ in 0..MOST_STEPS {
        node = match node.form() {
            Form::Call(call) => match (call.name()?, &call.arguments()[..]) {
                _ if size_in(call).is_some() => return size_in(call),
                ("range" | "trange", &[_, _, step]) | ("split", &[.., step]) | ("batched", &[_, step]) => {
                    return Some(step);
                }
                // Such as `enumerate`, `zip` and `tqdm`.
                (_, &[inner, ..]) => inner,
                _ => return None,
            },
            Form::Name(_) => editor.assigned(node).or_else(|| one_of_alike(node))?,
            Form::Attribute(_, name) => editor.first_assignment(name, None)?.1,
            _ => return None,
        };
    }
    None
}

/// For a variable that each branch gives its own loader, one of them, if all take their size from the same setting.
fn one_of_alike(name: Node) -> Option<Node> {
    let values = name.variable()?.values()?;
    let size = |value: &Node<'_>| match value.form() {
        Form::Call(call) => {
            size_in(call).filter(|size| size.key().is_some()).map(|size| size.text().to_owned())
        }
        _ => None,
    };
    let first = size(values.first()?)?;
    values.iter().all(|value| size(value).as_ref() == Some(&first)).then(|| values[values.len() - 1])
}

fn divide_for_inference<'e>(editor: &mut Editor<'e, '_>, change: &SmallerBatch) -> Option<()> {
    let largest = editor
        .largest(|tensor| tensor.per_sample && tensor.is_new() && !(change.trains && tensor.with_grad))?;
    let statements = editor.statements(largest.stack);
    // A library's call that takes data and a `batch_size` goes through all the data, whatever the size.
    let is_users = |call: &Call| {
        editor.project.modules().any(|source| !source.functions(call.name().unwrap_or_default()).is_empty())
    };
    let in_call = |statement: &Node<'e>| {
        statement.calls().filter(|call| !call.arguments().is_empty() && !is_users(call)).find_map(size_in)
    };
    let in_loop = |statement: &Node<'e>| {
        let loops = statement.source.loops_at(statement.line()).into_iter();
        loops.filter_map(|it| Some((size_behind(editor, it.over?)?, it.node))).next()
    };
    let found = statements
        .iter()
        .find_map(|statement| in_loop(statement).or_else(|| Some((in_call(statement)?, *statement))));
    let by_only_loader = || {
        let site = only(editor.calls("DataLoader")).filter(|_| !change.trains).and_then(size_in)?;
        Some((site, statements.iter().find_map(|statement| statement.loop_statements().next())?))
    };
    let Some((site, body)) = found.or_else(by_only_loader) else {
        let module = largest.module.or_else(|| editor.largest(|tensor| tensor.module.is_some())?.module)?;
        return call_in_parts(editor, editor.invocation(module)?, change.parts);
    };
    // The step of a loop over the tokens of a row is no batch.
    let is_batch = editor
        .value(site, change.batch)
        .zip(change.batch)
        .is_none_or(|(value, batch)| batch.is_multiple_of(value));
    if !is_batch || counts_batches(editor, body) {
        return None;
    }
    let scale = Scale::Down(change.parts);
    let is_step =
        site.calls_around().next().is_some_and(|call| matches!(call.name(), Some("range" | "trange")));
    let is_read_in_loop = site.key().is_some_and(|key| {
        body.source
            .reads_of(key)
            .iter()
            .any(|&it| body.contains(it) && it != site && it.text() == site.text() && !it.is_only_shown())
    });
    match site.integer() {
        Some(_) if is_step => divide_literal_step(editor, site, scale),
        // The width of slices has to change with the step, so only the origin of both can be edited.
        None if is_step || is_read_in_loop => editor.scale_at_origin(site, change.batch, scale),
        // The training may take its own batch's size from the same place.
        None if change.trains => editor.scale_here(site, scale),
        _ => (editor.scale_at_origin(site, change.batch, scale))
            .or_else(|| editor.scale_for_all(site, change.batch, scale))
            .or_else(|| editor.scale_here(site, scale)),
    }
}

/// Whether a loop's results depend on how many batches it has: by an early end, its counter, or a sum of the
/// batches' means.
fn counts_batches(editor: &Editor, body: Node) -> bool {
    let is_counting =
        |over: Node| matches!(over.form(), Form::Call(call) if call.name() == Some("enumerate"));
    let header = body.for_header();
    let counter = header
        .filter(|&(_, over)| is_counting(over))
        .and_then(|(target, _)| target.unpacked().first().copied());
    // A test such as `index % 10 == 0` decides what is logged.
    let is_used = |name: Node| {
        name.is_read() && !name.is_only_shown() && !name.statement().is_some_and(|it| it.is_with_or_if())
    };
    let uses_counter = counter
        .is_some_and(|counter| body.names().any(|name| name.text() == counter.text() && is_used(name)));
    let ends_early = body.statements().any(|it| it.text() == "break")
        || header.is_some_and(|(_, over)| over.mentions("islice"));
    let adds_means = |total: Node| {
        let is_weighed =
            total.statement().is_some_and(|it| SIZES_AND_SUMS.iter().any(|name| it.mentions(name)));
        let is_divided =
            |it: &Node| it.statement().is_some_and(|it| !body.contains(it) && it.text().contains('/'));
        let is_averaged = !editor.project.has_short_batch
            && total.variable().is_some_and(|it| it.references.iter().any(is_divided));
        !is_weighed && !is_averaged
    };
    uses_counter
        || ends_early
        || body.names().filter(|name| name.is_assigned() && name.is_read()).any(adds_means)
}

/// As in `for at in range(0, n, 64): x[at:at + 64]`.
fn divide_literal_step(editor: &mut Editor, step: Node, scale: Scale) -> Option<()> {
    let size = step.integer()?;
    let widths: Vec<Node> =
        step.statement()?.inwards().filter(|it| it.integer() == Some(size) && it.is_in_slice()).collect();
    widths.first()?;
    widths.into_iter().chain([step]).try_for_each(|node| editor.replace(node, scale.of(size).to_string()))
}

/// Runs one call of a model once for each part of its inputs, and joins the results.
fn call_in_parts<'e>(
    editor: &mut Editor<'e, '_>,
    Invocation { call, object, .. }: Invocation<'e>,
    parts: u64,
) -> Option<()> {
    // A pipeline draws its noise for the whole batch at once, so the parts would get other pictures.
    if editor.job.uses(Purpose::ImageGeneration) {
        return None;
    }
    let takes_sequences = editor.job.model.modules.iter().any(|module| TIME_FIRST.contains(&module.class));
    if takes_sequences && editor.project.modules().all(|source| source.identifiers("batch_first").is_empty())
    {
        return None;
    }
    let is_batched = |name: &Node| {
        let keyword = call.keywords().into_iter().find(|(_, value)| value.contains(*name));
        !call.callee().is_some_and(|callee| callee.contains(*name))
            && keyword.is_none_or(|(keyword, _)| transformers::names::BATCHED.contains(&keyword))
    };
    let inputs: Vec<Input> =
        by_name(call.node.names().filter(is_batched)).into_iter().filter_map(Input::new).collect();
    let torch = editor.package(call.node, "torch")?;
    if call.name() != Some("generate") {
        // A model of transformers gives an object, one of whose fields is the tensor.
        let result = match call.node.access() {
            Access::Attribute(_, None) | Access::Index(_) => call.node.selection()?,
            _ => call.node,
        };
        editor
            .take(result, vramscope_source::Change::insert(result.bytes().start, format!("{torch}.cat([")))?;
        let clause = editor.read_in_parts(&inputs, parts)?;
        return editor
            .take(result, vramscope_source::Change::insert(result.bytes().end, format!(" {clause}])")));
    }
    // Each part stops when its own rows are done, so the shorter ones are padded as `generate` pads.
    let config = format!("{}.generation_config", object.text());
    let padding = call.keyword("pad_token_id").map_or_else(
        || format!("next(it for it in ({config}.pad_token_id, {config}.eos_token_id, 0) if it is not None)"),
        |given| given.text().into(),
    );
    let (clause, row) = (editor.read_in_parts(&inputs, parts)?, call.node.source.unused_name("row"));
    let start = format!("{torch}.nn.utils.rnn.pad_sequence([{row} {clause} for {row} in ");
    editor.wrap(call.node, &start, &format!("], batch_first=True, padding_value={padding})"))
}
