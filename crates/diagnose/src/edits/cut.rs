//! Calls `.detach()` or `.clone()` on each tensor that goes into a container.
//!
//! The holder's path says how deep in the container the tensors lie, and so whether the stored value is a
//! tensor or a tuple of them. A value that may also be a number is tested first.

use vramscope_source::{Change, Form, How, Node, Store, Use};
use vramscope_wire::census::Step;

use super::Patch;
use crate::case::Case;
use crate::growth::leak::Leak;
use crate::libraries::torch::{BACKWARD_CALLS, Cut, TENSOR_RESULTS, may_reach_backward};
use crate::retainer::Retainer;

/// A test writes its value out three times, which is unreadable for a long one.
const MOST_NAMES_REPEATED: usize = 2;

pub fn patch<'a>(
    case: &'a Case,
    leak: &Leak,
    retainer: &Retainer<'a>,
    stores: &[Store<'a>],
    cut: Cut,
    is_safe: bool,
) -> Option<Patch<'a>> {
    let (before, within) = retainer.steps?;
    let is_array = |step: &Step| matches!(step, Step::Attribute { class, .. } if class == "numpy.ndarray");
    let (depth, method) = match within.iter().position(is_array) {
        Some(depth) => (depth, "copy"),
        None => (within.len(), if cut == Cut::Detach { "detach" } else { "clone" }),
    };
    let object =
        before.iter().rev().nth(1).and_then(|step| {
            if let Step::Attribute { name, .. } = step { Some(name.as_str()) } else { None }
        });
    let derived = if cut == Cut::Detach {
        Derived::from(case, leak, stores.first()?.target)
    } else {
        Derived::default()
    };
    let made_it = |value: Node| {
        let mut statements = leak.parts.iter().flat_map(|part| case.statements_on(part.site.stack));
        statements.any(|statement| value.statement() == Some(statement))
    };
    let mut changes = Vec::new();
    for store in stores {
        let paths = || leak.parts.iter().filter_map(|part| part.holder).map(|holder| &holder.path);
        let is_seen = |key: &Node| {
            key.string().is_some_and(|key| paths().any(|path| path.steps.contains(&Step::Key(key.into()))))
        };
        let was_seen = stores.len() == 1 || store.subscripts().iter().any(is_seen);
        // Subscripts that the path lacks go into a tensor, as in `buffer[index] = row`.
        let depth = depth.max(store.subscripts().len()).checked_sub(store.depth())?;
        if let Some(change) = item_by_item(store, &within[within.len().saturating_sub(depth)..], method, cut)
        {
            changes.push((store.value, change));
            continue;
        }
        let mut values = Vec::new();
        for value in tensors_in(case, new_part(store)?, depth, cut)? {
            values.extend(at_callers(case, value, object.or(retainer.root), cut).unwrap_or(vec![value]));
        }
        for &value in &values {
            let is_sure = (was_seen
                && values.len() == 1
                && (has_tensor_operand(value) || !may_be_anything(value, cut)))
                || derived.is_tensor(value)
                || (is_tensor_result(value) && made_it(value));
            let value = if is_sure || cut != Cut::Detach {
                value
            } else {
                only_operand(value, store).unwrap_or(value)
            };
            changes.push((value, if is_sure { value.call_method(method) } else { tested(value, method)? }));
        }
    }
    // A census shows one way to each block, so another container may keep the same graph unseen.
    for value in derived.also_kept(stores) {
        let change =
            if derived.is_tensor(value) { Some(value.call_method(method)) } else { tested(value, method) };
        changes.extend(change.map(|change| (value, change)));
    }
    Patch::new(changes, is_safe)
}

/// Starts each turn from a new leaf, as `x = step(x)` must where the next turn takes a gradient with respect to `x`.
pub fn new_leaf<'a>(retainer: &Retainer<'a>, stores: &[Store<'a>], is_safe: bool) -> Option<Patch<'a>> {
    let [store] = stores else { return None };
    let is_one_tensor = store.how == How::Derived && !store.is_shared() && retainer.steps?.1.is_empty();
    let change = store.value.call_method("detach().requires_grad_");
    Patch::new(vec![(store.value, change)], is_safe).filter(|_| is_one_tensor)
}

/// For a value that is not written out, and whose items the path shows to be the tensors.
fn item_by_item(store: &Store, within: &[Step], method: &str, cut: Cut) -> Option<Change> {
    let (value, [Step::Item { container }]) = (store.value, within) else { return None };
    let is_opaque =
        matches!(value.form(), Form::Name(_) | Form::Attribute(..) | Form::Subscript(_) | Form::Call(_));
    let maker = match (store.how, container.as_str()) {
        _ if !is_opaque || store.is_shared() || written_out(value).is_some() => return None,
        (How::Extended, "list" | "deque") => "",
        (How::Added, "tuple") => "tuple",
        _ => return None,
    };
    let item = match cut {
        Cut::Detach => format!("item.{method}() if {} else item", test(value, "item", method)),
        _ if maker.is_empty() => format!("item.{method}()"),
        _ => return None,
    };
    let items = format!("{item} for item in {}", value.text());
    Some(value.replace(if maker.is_empty() { items } else { format!("{maker}({items})") }))
}

/// The tuple, list or dict that a variable is given in its one assignment, if nothing adds to it or differentiates it.
fn written_out(name: Node<'_>) -> Option<Node<'_>> {
    let variable = name.variable()?;
    let [value] = variable.values()?[..] else { return None };
    let is_filled = variable.references.iter().any(|it| matches!(it.usage(), Use::Filled(_)));
    (matches!(value.form(), Form::Sequence(_) | Form::Dict(_))
        && !is_filled
        && !may_reach_backward(name, true))
    .then_some(value)
}

fn is_tensor_result(value: Node) -> bool {
    matches!(value.form(), Form::Call(call) if call.receiver().is_some() && call.name().is_some_and(|name| TENSOR_RESULTS.contains(&name)))
}

fn has_tensor_operand(value: Node) -> bool {
    matches!(value.form(), Form::Arithmetic(sides) if sides.iter().any(|&side| is_tensor_result(side) || has_tensor_operand(side)))
}

/// The places in one function that read the leaked tensors, or values computed from them with their history.
#[derive(Default)]
struct Derived<'a>(Vec<Node<'a>>);

impl<'a> Derived<'a> {
    fn from(case: &'a Case, leak: &Leak, store: Node<'a>) -> Derived<'a> {
        let statements = leak.parts.iter().flat_map(|part| case.statements_on(part.site.stack));
        let results =
            statements.filter(|statement| statement.scope() == store.scope()).flat_map(Node::targets);
        let mut names: Vec<&str> = results
            .filter(|result| matches!(result.usage(), Use::Bound))
            .filter_map(Node::last_name)
            .collect();
        names.sort();
        names.dedup();
        let reads =
            names.into_iter().flat_map(|name| store.source.trail(name, |node| Cut::Detach.is_made_by(node)));
        Derived(reads.filter(|read| read.scope() == store.scope()).collect())
    }

    fn is_in(&self, value: Node) -> bool {
        self.0.iter().any(|&read| value.contains(read))
    }

    /// Whether a value is a tensor's own method's result, as `output.mean()` is.
    fn is_tensor(&self, value: Node) -> bool {
        let values = value
            .variable()
            .map_or(Some(vec![value]), |variable| variable.values().filter(|_| !is_rewritten(value)));
        self.is_in(value)
            && values.is_some_and(|values| !values.is_empty() && values.into_iter().all(is_tensor_result))
    }

    /// Such values that the same loop puts in other containers, which never lead to a backward pass.
    fn also_kept(&self, known: &[Store<'a>]) -> Vec<Node<'a>> {
        let turn = known.first().and_then(|store| store.target.loop_statements().next());
        let mut statements: Vec<Node> = self.0.iter().filter_map(|read| read.statement()).collect();
        statements.retain(|statement| statement.is_simple() && statement.loop_statements().next() == turn);
        statements.sort_by_key(|statement| statement.bytes().start);
        statements.dedup();
        let stored =
            statements.into_iter().flat_map(Node::targets).filter_map(|target| match target.usage() {
                Use::Filled(store)
                    if matches!(store.how, How::Added | How::Augmented) && !store.is_shared() =>
                {
                    Some(store)
                }
                _ => None,
            });
        let is_new = |store: &Store| {
            known.iter().all(|other| other.target != store.target) && !may_reach_backward(store.target, true)
        };
        let is_single =
            |value: &Node| matches!(value.form(), Form::Name(_) | Form::Call(_)) && self.is_in(*value);
        stored
            .filter(is_new)
            .map(|store| store.value)
            .filter(|value| is_single(value) && !Cut::Detach.is_needless_for(*value))
            .collect()
    }
}

/// Whether a variable is somewhere given a value that is made from its own, as in `loss = loss.item()`.
fn is_rewritten(name: Node) -> bool {
    let is_derived =
        |reference: &Node| matches!(reference.usage(), Use::Filled(store) if store.how == How::Derived);
    name.variable().is_some_and(|variable| variable.references.iter().any(is_derived))
}

/// What a store adds. In `total = total + x` that is only `x`.
fn new_part<'a>(store: &Store<'a>) -> Option<Node<'a>> {
    match store.value.form() {
        _ if store.is_shared() => None,
        Form::Arithmetic(sides) if store.how == How::Derived && sides[0].text() == store.target.text() => {
            sides.last().copied()
        }
        _ => Some(store.value),
    }
}

/// The expressions that lie so many containers deep in a value, and may need the cut. `None` if it is not written out that far.
fn tensors_in<'a>(case: &Case, value: Node<'a>, depth: usize, cut: Cut) -> Option<Vec<Node<'a>>> {
    let is_record = |name: &str| name == "dict" || case.defines_class(name);
    let (parts, depth) = match value.form() {
        _ if cut.is_needless_for(value) => return Some(Vec::new()),
        Form::Either(one, other) => (vec![one, other], depth),
        Form::Sequence(parts) | Form::Dict(parts) => (parts, depth.saturating_sub(1)),
        Form::Call(call) if depth > 0 && call.name().is_some_and(is_record) && !call.unpacks() => (
            call.arguments().into_iter().chain(call.keywords().into_iter().map(|(_, value)| value)).collect(),
            depth - 1,
        ),
        Form::Comprehension if depth > 0 => (vec![value.element()?], depth - 1),
        Form::Name(_) if depth > 0 => (vec![written_out(value)?], depth),
        Form::Comprehension | Form::Other => return None,
        _ => return (depth == 0).then(|| vec![value]),
    };
    let found: Option<Vec<_>> = parts.into_iter().map(|part| tensors_in(case, part, depth, cut)).collect();
    Some(found?.concat())
}

/// The `x` in `0.9 * mean + 0.1 * x`, if nothing else in it can bring new history.
fn only_operand<'a>(value: Node<'a>, store: &Store) -> Option<Node<'a>> {
    let Form::Arithmetic(sides) = value.form() else { return None };
    let is_new = |side: &Node| {
        let is_old = |part: Node| part.text() == store.target.text() || Cut::Detach.is_needless_for(part);
        !is_old(*side)
            && !matches!(side.form(), Form::Arithmetic(parts) if parts.iter().all(|&part| is_old(part)))
    };
    let [side] = sides.into_iter().filter(is_new).collect::<Vec<_>>()[..] else { return None };
    Some(only_operand(side, store).unwrap_or(side))
}

fn names_in(value: Node<'_>) -> Vec<Node<'_>> {
    match value.form() {
        Form::Name(_) => vec![value],
        Form::Arithmetic(sides) => sides.into_iter().flat_map(names_in).collect(),
        _ => Vec::new(),
    }
}

/// Whether the same line may be given other things than the tensor that was seen.
fn may_be_anything(value: Node, cut: Cut) -> bool {
    names_in(value).into_iter().any(|name| {
        name.variable().is_some_and(|variable| {
            let is_sometimes_plain = |values: Vec<Node>| values.iter().any(|&it| cut.is_needless_for(it));
            let is_sometimes_cut = variable.references.iter().any(|reference| {
                matches!(reference.usage(), Use::Filled(store) if Cut::Drop.is_made_by(store.value))
            });
            variable.is_parameter()
                || !variable.looped_over().is_empty()
                || is_sometimes_cut
                || variable.values().is_some_and(is_sometimes_plain)
        })
    })
}

/// For a value that is made of a function's parameters, as in a meter's `update`: the arguments that the
/// calls on this object pass. The function must do nothing with them that needs their history.
fn at_callers<'a>(case: &'a Case, value: Node<'a>, object: Option<&str>, cut: Cut) -> Option<Vec<Node<'a>>> {
    let parameters: Vec<_> =
        names_in(value).into_iter().map(|name| name.variable()?.parameter()).collect::<Option<_>>()?;
    let computes = |node: Node| {
        (node.is_returned() && matches!(node.form(), Form::Name(_)))
            || BACKWARD_CALLS.iter().any(|name| node.last_name() == Some(name))
    };
    let mut calls = case.calls(value.function());
    calls.retain(|call| object.is_some() && call.receiver().and_then(Node::last_name) == object);
    if parameters.is_empty() || calls.is_empty() || value.scope().inwards().any(computes) {
        return None;
    }
    let arguments =
        calls.iter().flat_map(|&call| parameters.iter().filter_map(move |it| it.argument_in(call)));
    let found: Option<Vec<_>> = arguments.map(|argument| tensors_in(case, argument, 0, cut)).collect();
    Some(found?.concat()).filter(|found| !found.is_empty())
}

/// The test evaluates the value a second time, so it may call nothing but the likes of `len`.
fn tested(value: Node, method: &str) -> Option<Change> {
    let text = value.text();
    let either = format!("{} if {} else {text}", value.call_method(method).text, test(value, text, method));
    (value.calls().all(|call| Cut::Drop.is_made_by(call.node))
        && names_in(value).len() <= MOST_NAMES_REPEATED)
        .then(|| value.replace(if value.is_operand() { format!("({either})") } else { either }))
}

/// Asks whether `text` has the method, in the file that `at` is in.
fn test(at: Node, text: &str, method: &str) -> String {
    match at.source.imported_as("torch") {
        Some(torch) if method != "copy" => format!("{torch}.is_tensor({text})"),
        _ => format!("hasattr({text}, \"{method}\")"),
    }
}
