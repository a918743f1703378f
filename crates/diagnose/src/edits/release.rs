//! Lets go of variables and attributes.
//!
//! `del name` and `name = None` change two things.
//!
//! 1. A later read fails, or gets `None`. So on no path may the value be read again: not by name, by a function or a
//!    generator that was made earlier, by reflection, or from another module. No `with` may swallow the exception
//!    that would skip its next assignment.
//! 2. What it holds is freed sooner. The census shows that all of that is plain data with no finalizer and no weak
//!    reference, and the program never uses memory by its address or from a stream or a graph of its own.

use vramscope_ledger::Holder;
use vramscope_libraries::torch::calls::USES_MEMORY_WITHOUT_REFERENCE;
use vramscope_source::flow::{Flow, Library, Usage};
use vramscope_source::{Future, Node, Use, Variable};

use super::analysis::{first_mention, flow};
use super::operators::Operators;
use super::{Patch, Proof, Unproved, allow_only};
use crate::case::Case;
use crate::unused::Unused;

/// `del` where every name is sure to be bound and none is deleted again. Otherwise assigning `None`, which
/// frees as much and cannot fail.
pub fn statement(variables: &[Variable], after: Option<Node>) -> String {
    let names: Vec<&str> = variables.iter().map(|variable| variable.name).collect();
    match after.is_some_and(|after| variables.iter().all(|variable| variable.can_be_deleted_after(after))) {
        true => format!("del {}", names.join(", ")),
        false => format!("{} = None", names.join(" = ")),
    }
}

pub fn after<'a>(case: &'a Case, unused: &Unused<'a>, last_use: Node<'a>) -> Option<Patch<'a>> {
    let change = last_use.insert_after(&statement(&unused.variables, Some(last_use)))?;
    Patch::new(vec![(last_use, change)], prove(case, unused, last_use))
}

pub fn before<'a>(case: &'a Case, unused: &Unused<'a>, now: Node<'a>) -> Option<Patch<'a>> {
    let change = now.insert_before(&statement(&unused.variables, None))?;
    Patch::new(vec![(now, change)], prove(case, unused, now))
}

fn prove<'a>(case: &'a Case, unused: &Unused<'a>, place: Node<'a>) -> Proof<'a> {
    let flow = flow(case)?;
    let refuse = |node: Option<Node<'a>>| node.map_or(Ok(()), |node| Err(Unproved::StillNeeded(node)));
    for variable in &unused.variables {
        refuse(variable.reads().last().filter(|_| unused.future == Future::Needed))?;
        refuse(variable.reflection_after(place))?;
        refuse(flow.reaches_script.filter(|_| variable.scope == variable.scope.source.root()))?;
    }
    if unused.future == Future::Replaced {
        let repeated = place.loop_statements().last().unwrap_or(place);
        refuse(
            repeated.context_managers().into_iter().find(|&manager| !only_switches_a_mode(flow, manager)),
        )?;
    }
    let recorded = unused.owned.iter().flat_map(|owned| &owned.variables);
    frees_only_memory(case, recorded.map(|variable| variable.is_plain))
}

fn only_switches_a_mode(flow: &Flow, manager: Node) -> bool {
    flow.is_imported(manager, |name| Operators { has_hooks: false }.is_transparent(name))
}

fn frees_only_memory<'a>(case: &'a Case, mut are_plain: impl Iterator<Item = bool>) -> Proof<'a> {
    if let Some(mention) = first_mention(case, USES_MEMORY_WITHOUT_REFERENCE) {
        return Err(Unproved::StillNeeded(mention));
    }
    if are_plain.all(|is_plain| is_plain) { Ok(()) } else { Err(Unproved::Finalizer) }
}

/// Sets an attribute to `None` after the last of its `reads`, which are all that the user's code has and are in one function.
pub fn attribute<'a>(
    case: &'a Case,
    holder: &Holder,
    reads: &[Node<'a>],
) -> Option<(Node<'a>, Option<Patch<'a>>)> {
    let (&first, &last) = reads.first().zip(reads.last())?;
    // The function may be called again, so it must set the attribute itself on the way to every read.
    let assignments =
        case.attributes(last.last_name()?).into_iter().filter(|it| matches!(it.usage(), Use::Bound));
    let assignment =
        assignments.filter(|it| it.text() == last.text()).filter_map(Node::statement).find(|&it| {
            it.scope() == last.scope()
                && it.precedes(first)
                && reads.iter().all(|&read| it.statement_beside(read) == Some(it))
        });
    let done = last.statement_beside(assignment.unwrap_or(first))?;
    let prove = || {
        let (_, value) = assignment.and_then(Node::assignment).ok_or(Unproved::StillNeeded(first))?;
        if let Some(&read) = reads.iter().find(|read| read.may_run_later()) {
            return Err(Unproved::StillNeeded(read));
        }
        // Whatever is given the object can read its attributes.
        allow_only(flow(case)?.uses(value, |_| false), |reached| reached.usage == Usage::Restored)?;
        frees_only_memory(case, [holder.contents.is_plain == Some(true)].into_iter())
    };
    let change = done.insert_after(&format!("{} = None", last.text()));
    Some((done, change.and_then(|change| Patch::new(vec![(done, change)], prove()))))
}
