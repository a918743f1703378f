//! Runs a model's call under `torch.no_grad()`.
//!
//! The statement then computes the same values, with no graph. That is safe on three conditions.
//!
//! 1. All that it runs does the same without gradients. Every call in it, and in the user's functions that it reaches,
//!    is a listed operator or layer. No hook, property, special method or decorator runs, and autocast is never on, since its cache would keep casts that
//!    have no history.
//! 2. Those functions keep nothing: they store only in their own variables, and write only to tensors that they made.
//! 3. The statement's own results are used as a detached tensor may be. See `detach`.

use vramscope_ledger::{Place, Process, Routine, Site};
use vramscope_source::flow::{Callee, Creation, Flow, Library, Link, Operation, Origin, Usage};
use vramscope_source::{Call, Form, How, Node, Use};

use super::analysis::{first_mention, flow, has_hooks};
use super::detach::{continues_graph, ignores_graph};
use super::operators::Operators;
use super::{Patch, Proof, Unproved, allow_only};
use crate::case::Case;
use crate::idioms::may_reach_backward;

/// The user's line that calls the model in which a site lies.
pub fn model_call<'a>(case: &Case<'a>, site: &Site) -> Option<Place<'a>> {
    let call = site.call.filter(|call| call.routine == Routine::Forward)?;
    case.ledger.code.places(call.caller).find(|place| place.is_users)
}

/// It is given only if no backward pass used anything that the statement saved, whoever called it.
pub fn patch<'a>(case: &'a Case, process: &Process, site: &Site) -> Option<Patch<'a>> {
    let call = model_call(case, site)?;
    let statement = case.statement_on(call)?;
    let header = format!("with {}.no_grad():", statement.name_of_package("torch")?);
    let lines = statement.line()..=statement.last_line();
    let is_under = |other: &&Site| {
        case.ledger
            .code
            .places(other.stack)
            .any(|place| place.file == call.file && lines.contains(&place.line))
    };
    let mut under = process.heaps.iter().flat_map(|heap| &heap.sites).filter(is_under);
    // After a failure, the pass that would have used it may have been still to come.
    let may_be_awaited =
        !case.has_finished(process) && statement.targets().any(|result| may_reach_backward(result, false));
    if may_be_awaited || under.any(|other| other.in_backward || other.used > 0) {
        return None;
    }
    Patch::new(vec![(statement, statement.put_under(&header)?)], prove(case, process, statement))
}

fn prove<'a>(case: &'a Case, process: &Process, statement: Node<'a>) -> Proof<'a> {
    let flow = flow(case)?;
    if has_hooks(case) {
        return Err(Unproved::Hooks);
    }
    if process.operations.has_autocast() || first_mention(case, "autocast").is_some() {
        return Err(Unproved::Autocast);
    }
    let functions = functions_run_by(flow, statement)?;
    functions.iter().try_for_each(|&function| keeps_nothing(function))?;
    let places = [&functions[..], &[statement]].concat();
    if let Some(object) =
        places.iter().flat_map(|place| place.inwards()).find(|&part| flow.may_run_unseen_code(part))
    {
        return Err(Unproved::UnknownWithoutGradients(object));
    }
    for usage in [Usage::Escapes, Usage::Run, Usage::Shown, Usage::Formatted, Usage::Saved, Usage::Written] {
        for (node, creations) in flow.uses_within(&functions, usage) {
            let is_own = |made: &_| is_made_in(&places, made);
            // Whoever else calls the function gets its result too, and that is no part of this call.
            if !(functions.contains(&node) || (usage == Usage::Written && creations.iter().all(is_own))) {
                return Err(Unproved::UnknownWithoutGradients(node));
            }
        }
    }
    // The user's functions pass their arguments on only as their results.
    let is_argument = |part: Node| {
        part.calls_around().any(|call| flow.callees(call).iter().any(|it| matches!(it, Callee::Function(_))))
    };
    let is_result = |part: &Node| match part.form() {
        Form::Call(call) => flow.callees(call) != [Callee::Mutator] && !never_has_graph(flow, call),
        form => {
            matches!(form, Form::Arithmetic(_) | Form::Attribute(..) | Form::Subscript(_))
                && flow.is_evaluated(*part)
        }
    };
    for result in statement.inwards().filter(is_result).filter(|&part| !is_argument(part)) {
        allow_only(flow.uses(result, continues_graph), |reached| {
            reached.usage == Usage::Attribute || ignores_graph(reached)
        })?;
    }
    Ok(())
}

/// Whether it is a tensor's method that ends the graph, as `detach` does, or a view of such a result.
fn never_has_graph(flow: &Flow, call: Call) -> bool {
    let method = call.name().filter(|_| flow.callees(call) == [Callee::Pure]);
    let operation = method.and_then(|name| Operators { has_hooks: false }.tensor_method(name, call));
    match (call.receiver().map(Node::form), operation) {
        (Some(Form::Call(inner)), Some(Operation { link: Some(Link::View), in_place: false, .. })) => {
            never_has_graph(flow, inner)
        }
        (Some(_), Some(operation)) => !operation.link.is_some_and(continues_graph),
        _ => false,
    }
}

fn is_made_in(places: &[Node], creation: &Creation) -> bool {
    creation.origin == Origin::New && places.iter().any(|place| place.contains(creation.node))
}

/// The user's functions that a statement may run, if all else that it may run is listed.
fn functions_run_by<'a>(flow: &Flow<'a>, statement: Node<'a>) -> Result<Vec<Node<'a>>, Unproved<'a>> {
    let (mut functions, mut pending) = (Vec::new(), vec![statement]);
    while let Some(place) = pending.pop() {
        let calls = place
            .inwards()
            .filter_map(|part| if let Form::Call(call) = part.form() { Some(call) } else { None });
        for call in calls {
            let unknown = Err(Unproved::UnknownWithoutGradients(call.node));
            if flow.callees(call).is_empty() {
                return unknown;
            }
            for &callee in flow.callees(call) {
                match callee {
                    Callee::Pure => (),
                    Callee::Mutator if place == statement || is_on_own_list(call) => (),
                    Callee::Function(function) if functions.contains(&function) => (),
                    Callee::Function(function) => {
                        functions.push(function);
                        pending.push(function);
                    }
                    Callee::Mutator | Callee::Other => return unknown,
                }
            }
        }
    }
    Ok(functions)
}

fn is_on_own_list(call: Call) -> bool {
    call.receiver().is_some_and(is_own_container)
}

/// Whether it is a local that only ever holds a list or dict that is written out.
fn is_own_container(name: Node) -> bool {
    let values = name.variable().filter(|variable| variable.scope == name.scope()).and_then(|it| it.values());
    values.is_some_and(|values| {
        values.iter().all(|value| matches!(value.form(), Form::Sequence(_) | Form::Dict(_)))
    })
}

fn keeps_nothing(function: Node<'_>) -> Proof<'_> {
    let statements = function.inwards().filter(|&part| part != function && part.statement() == Some(part));
    let is_kept = |target: &Node| match target.usage() {
        Use::Filled(store) if matches!(store.how, How::Added | How::Extended) || store.depth() > 0 => {
            !is_own_container(*target)
        }
        _ => target.variable().is_none_or(|variable| !function.contains(variable.scope)),
    };
    let kept =
        statements.flat_map(Node::targets).find(is_kept).or(function.inwards().find(|part| part.is_yield()));
    kept.map_or(Ok(()), |target| Err(Unproved::UnknownWithoutGradients(target)))
}
