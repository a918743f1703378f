//! Gradient accumulation in a hand-written loop: the forward and backward passes run once for each part of the batch.

use vramscope_libraries::Purpose;
use vramscope_source::{Access, Call, Form, Node};

use super::share::{Share, Term, share, term_of_loss};
use super::variables::{Variables, is_appended_to, is_given};
use super::{Editor, only};
use crate::step::{Step, Tensor};

/// The statements from the first forward pass to the backward pass.
pub struct Passes<'e> {
    pub statements: Vec<Node<'e>>,
    pub backward: Call<'e>,
}

/// Passes that can run once for each part of a batch.
pub struct Split<'e> {
    backward: Call<'e>,
    /// The statements that run for each part, and those that must still run once.
    kept: Vec<Node<'e>>,
    others: Vec<Node<'e>>,
    variables: Variables<'e>,
}

impl<'e> Split<'e> {
    pub fn of(Passes { statements, backward }: Passes<'e>) -> Option<Split<'e>> {
        let (kept, others) = what_loss_needs(&statements, backward)?;
        Some(Split { backward, variables: Variables::of(&kept)?, kept, others })
    }
}

impl<'e> Editor<'e, '_> {
    pub(super) fn passes(&self) -> Option<Passes<'e>> {
        self.passes_from(|tensor| tensor.with_grad)
    }

    /// A model that runs first and without gradients, as an encoder or a teacher does, is part of the passes if it
    /// would otherwise set the peak.
    pub(super) fn passes_to_split(&self, parts: u64) -> Option<Split<'e>> {
        let is_frozen =
            |it: &Tensor| !it.with_grad && !it.is_evaluation && !it.route.passes(Purpose::Generation);
        let peak = |is_wanted: &dyn Fn(&Tensor) -> bool| {
            let of_step = |step: &Step| {
                let tensors =
                    step.tensors.iter().filter(|it| it.is_forward() && it.per_sample && is_wanted(it));
                Step { tensors: tensors.cloned().collect(), ..Step::default() }.peak().bytes
            };
            self.steps.iter().map(of_step).max().unwrap_or(0)
        };
        let sets_peak = peak(&is_frozen) > peak(&|tensor| tensor.with_grad) / parts;
        let wider = sets_peak.then(|| self.passes_from(|it| it.with_grad || is_frozen(it))).flatten();
        wider.and_then(Split::of).or_else(|| Split::of(self.passes()?))
    }

    fn passes_from(&self, is_first: impl Fn(&Tensor) -> bool) -> Option<Passes<'e>> {
        let mut stacks: Vec<_> = self.steps.iter().filter_map(|step| step.backward_stack).collect();
        stacks.dedup();
        let mut forwards: Vec<_> = crate::step::tensors(self.steps)
            .filter(|t| t.is_forward() && is_first(t))
            .map(|t| t.stack)
            .collect();
        forwards.sort();
        forwards.dedup();
        let forwards: Vec<Node> = forwards.into_iter().flat_map(|stack| self.statements(stack)).collect();
        // A job that died in its first forward pass has not shown where its backward pass is.
        let is_running = |call: &Call| match &stacks[..] {
            [] => forwards.iter().any(|it| it.scope() == call.node.scope()),
            _ => stacks
                .iter()
                .any(|&stack| self.statements(stack).first().is_some_and(|it| it.contains(call.node))),
        };
        let backward = only(self.calls("backward").into_iter().filter(is_running))?;
        // The innermost block that has both.
        backward.node.statements_around().find_map(|last| {
            let block: Vec<Node> =
                last.siblings().into_iter().filter(|it| *it == last || it.precedes(last)).collect();
            let first = block.iter().position(|it| {
                forwards.iter().any(|&forward| it.contains(forward) && !is_definition(*it, forward))
            })?;
            let first = start_of_totals(&block, first);
            Some(Passes { statements: block[first..].to_vec(), backward })
        })
    }
}

/// The index of the first statement that starts a total which the passes add to, as `loss = 0` and `outputs = []` do.
/// The passes begin at `first`.
fn start_of_totals(block: &[Node], first: usize) -> usize {
    let is_added_to = |target: Node| {
        let mut names = block[first..].iter().flat_map(|statement| statement.names());
        names.any(|name| name.text() == target.text() && is_given(name))
    };
    let starts_total = |statement: &Node| {
        statement.assignment().is_some_and(|(target, value)| {
            let is_empty = matches!(value.form(), Form::Sequence(items) if items.is_empty());
            (is_empty || matches!(value.form(), Form::Literal)) && is_added_to(target)
        })
    };
    block[..first].iter().position(starts_total).unwrap_or(first)
}

/// Whether `inner` is in a function that `statement` only defines.
fn is_definition(statement: Node, inner: Node) -> bool {
    inner.scope() != statement.scope()
}

pub fn edit<'e>(editor: &mut Editor<'e, '_>, split: Split<'e>, parts: u64) -> Option<()> {
    let Split { backward, kept, others, variables } = split;
    let Variables { inputs, sizes, results } = variables;
    let (loss, first, last) = (loss_of(backward)?, *kept.first()?, *kept.last()?);
    let share = share(editor, &inputs, &kept)?;
    let share_name = first.source.unused_name("share");
    let varies = |name: Node| {
        let mut names = kept.iter().flat_map(|statement| statement.names());
        inputs.iter().any(|input| input.name == name.text())
            || sizes.iter().any(|(reads, _)| reads.contains(&name))
            || names.any(|it| it.is_assigned() && it.text() == name.text())
    };

    let (mut before, mut inside, mut after) = (Vec::new(), Vec::new(), Vec::new());
    for &statement in &others {
        let clears = statement.calls().any(|call| call.name() == Some("zero_grad"));
        (if clears { &mut before } else { &mut after })
            .push(statement.is_simple().then(|| statement.text().to_owned())?);
        editor.take(statement, statement.remove())?;
    }
    for &name in results.iter().rev() {
        let list = first.source.unused_name(&format!("{name}_parts"));
        before.push(format!("{list} = []"));
        let part = inputs.iter().find(|input| input.name == name).map_or(name, |input| &input.part);
        let term = term_of_loss(name, loss, &kept, &varies);
        let value = match (term, &share) {
            (Some(Term::Mean), Some(Share { counts_labels: true, .. })) => {
                format!("{part}.detach().where({share_name} > 0, 0) * {share_name}")
            }
            (Some(Term::Mean), Some(_)) => format!("{part}.detach() * {share_name}"),
            _ => format!("{part}.detach()"),
        };
        let join =
            if term.is_some() { "sum".into() } else { format!("{}.cat", editor.package(first, "torch")?) };
        inside.push(format!("\t{list}.append({value})"));
        after.insert(0, format!("{name} = {join}({list})"));
    }
    before.push(editor.read_in_parts(&inputs, parts)? + ":");
    before.extend(share.iter().map(|share| format!("\t{share_name} = {}", share.expression)));
    for (reads, index) in sizes {
        let (name, input) = (first.source.unused_name(&format!("{}_part", reads[0].text())), &inputs[index]);
        before.push(format!("\t{name} = {}", input.rows(&input.part)));
        reads.into_iter().try_for_each(|read| editor.replace(read, &name))?;
    }
    editor.put_under(&before.join("\n"), &kept)?;
    if share.is_some() {
        let is_receiver = backward.receiver() == Some(loss);
        let (open, close) = if loss.is_primary() { ("", "") } else { ("(", ")") };
        let (outer_open, outer_close) = if is_receiver { ("(", ")") } else { ("", "") };
        editor.wrap(loss, &format!("{outer_open}{open}"), &format!("{close} * {share_name}{outer_close}"))?;
    }
    let rest = [inside, after].concat();
    if rest.is_empty() { Some(()) } else { editor.insert_after(last, &rest.join("\n")) }
}

/// `loss` in each of `loss.backward()`, `scaler.scale(loss).backward()` and `accelerator.backward(loss)`.
fn loss_of(backward: Call) -> Option<Node> {
    match (backward.arguments().first(), backward.receiver()?.form()) {
        (Some(&loss), _) => Some(loss),
        (None, Form::Call(scaling)) if scaling.name() == Some("scale") => scaling.arguments().pop(),
        (None, _) => backward.receiver(),
    }
}

/// Parts the statements into those that run for each part, and those that must still run once.
fn what_loss_needs<'e>(
    statements: &[Node<'e>],
    backward: Call<'e>,
) -> Option<(Vec<Node<'e>>, Vec<Node<'e>>)> {
    let (mut needed, mut kept, mut others) = (Vec::<&str>::new(), Vec::new(), Vec::new());
    for &statement in statements.iter().rev() {
        let gives_needed = statement.names().any(|name| is_given(name) && needed.contains(&name.text()));
        if !gives_needed && !statement.contains(backward.node) {
            only_reads(statement, &needed).then(|| others.insert(0, statement))?;
            continue;
        }
        // Anything else could have an effect, which would then happen once for each part.
        let is_repeatable = |it: Node| {
            let is_block = it.is_with_or_if() || it.for_header().is_some();
            let appends = it.names().next().is_some_and(is_appended_to);
            is_block || it.assigns_names() || (it.is_simple() && (appends || it.contains(backward.node)))
        };
        if !statement.statements().all(is_repeatable) {
            return None;
        }
        needed.extend(statement.names().filter(|name| name.is_read()).map(Node::text));
        kept.insert(0, statement);
    }
    // A statement that is moved after the loop must not read a value that a later one replaces.
    let is_replaced = |read: Node| {
        kept.iter()
            .filter(|it| read.precedes(**it))
            .flat_map(|it| it.names())
            .any(|it| it.is_assigned() && it.text() == read.text())
    };
    let is_only_backward = loss_of(backward)?.calls().next().is_none();
    let last_forward = kept.iter().rev().nth(usize::from(is_only_backward));
    let precedes_forward = |it: &&Node| last_forward.is_some_and(|&last| it.precedes(last));
    let can_move = others.iter().filter(precedes_forward).all(|&it| is_apart_from_model(it));
    (can_move && !others.iter().flat_map(|it| it.names()).any(is_replaced)).then_some((kept, others))
}

/// Whether a statement surely leaves these variables' values as they are, so that it can run later.
fn only_reads(statement: Node, variables: &[&str]) -> bool {
    let is_in_place = statement.calls().any(|call| call.name().is_some_and(|name| name.ends_with('_')));
    let takes_copy =
        |name: Node| matches!(name.access(), Access::Attribute("item" | "detach" | "zero_grad", Some(_)));
    let mut shared = statement.names().filter(|name| variables.contains(&name.text()));
    !is_in_place && (statement.assigns_names() || shared.all(takes_copy))
}

/// Whether a statement can have no effect on a forward pass that follows it.
fn is_apart_from_model(statement: Node) -> bool {
    const HARMLESS: [&str; 7] = ["zero_grad", "print", "item", "len", "size", "time", "perf_counter"];
    let is_private = |name: Node| {
        name.variable()
            .is_some_and(|variable| variable.references.iter().all(|it| it.scope() == name.scope()))
    };
    statement.calls().all(|call| call.name().is_some_and(|name| HARMLESS.contains(&name)))
        && statement.targets().all(is_private)
}
