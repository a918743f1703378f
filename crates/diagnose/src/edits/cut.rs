//! Calls `.detach()` or `.clone()` on each tensor that goes into a container.
//!
//! The holder's path says how deep in the container the tensors lie, and so whether the stored value is a
//! tensor or a tuple of them. A value that may also be a number is tested first.

use vramscope_source::{Change, Form, How, Node, Store, Use};
use vramscope_wire::census::Step;

use super::Patch;
use crate::case::Case;
use crate::keeper::Keeper;
use crate::libraries::torch::{BACKWARD_CALLS, Cut};

pub fn patch<'a>(
    case: &'a Case,
    keeper: &Keeper<'a>,
    stores: &[Store<'a>],
    cut: Cut,
    is_safe: bool,
) -> Option<Patch<'a>> {
    let (before, mut within) = keeper.steps?;
    let mut method = if cut == Cut::Detach { "detach" } else { "clone" };
    if let [outer @ .., Step::Attribute { class, .. }] = within
        && class == "numpy.ndarray"
    {
        let is_array =
            |step: &Step| matches!(step, Step::Attribute { class, .. } if class == "numpy.ndarray");
        (within, method) = (&outer[..outer.iter().position(is_array).unwrap_or(outer.len())], "copy");
    }
    let owner =
        before.iter().rev().nth(1).and_then(|step| {
            if let Step::Attribute { name, .. } = step { Some(name.as_str()) } else { None }
        });
    let mut changes = Vec::new();
    for store in stores {
        let is_seen = |key: &Node| key.string().is_some_and(|key| within.contains(&Step::Key(key.into())));
        let has_run = stores.len() == 1 || store.subscripts().iter().any(is_seen);
        let mut values = Vec::new();
        for value in tensors_in(case, new_part(store)?, within.len().checked_sub(store.depth())?, cut)? {
            values.extend(at_callers(case, value, owner.or(keeper.root), cut).unwrap_or(vec![value]));
        }
        for &value in &values {
            let is_sure = has_run && values.len() == 1 && !may_be_anything(value, cut);
            changes.push((value, if is_sure { value.call_method(method) } else { tested(value, method)? }));
        }
    }
    Patch::new(changes, is_safe)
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
    let is_record =
        |name: &str| name == "dict" || case.sources.values().any(|source| source.defines_class(name));
    let (parts, depth) = match value.form() {
        _ if cut.is_needless_for(value) => return Some(Vec::new()),
        Form::Either(one, other) => (vec![one, other], depth),
        Form::Sequence(parts) | Form::Dict(parts) => (parts, depth.saturating_sub(1)),
        Form::Call(call) if depth > 0 && call.name().is_some_and(is_record) && !call.unpacks() => (
            call.arguments().into_iter().chain(call.keywords().into_iter().map(|(_, value)| value)).collect(),
            depth - 1,
        ),
        Form::Comprehension | Form::Other => return None,
        _ => return (depth == 0).then(|| vec![value]),
    };
    let found: Option<Vec<_>> = parts.into_iter().map(|part| tensors_in(case, part, depth, cut)).collect();
    Some(found?.concat())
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
    names_in(value).into_iter().all(|name| {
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
    }) && !names_in(value).is_empty()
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

/// The test evaluates the value a second time, so it must have no call in it.
fn tested(value: Node, method: &str) -> Option<Change> {
    let text = value.text();
    let test = if value.source.imports("torch") && method != "copy" {
        format!("torch.is_tensor({text})")
    } else {
        format!("hasattr({text}, \"{method}\")")
    };
    let either = format!("{} if {test} else {text}", value.call_method(method).text);
    value
        .calls()
        .next()
        .is_none()
        .then(|| value.replace(if value.is_operand() { format!("({either})") } else { either }))
}
