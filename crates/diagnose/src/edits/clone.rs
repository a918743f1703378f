//! Proves that `.clone()` on a view keeps the results.
//!
//! The copy has the view's values at the moment that it is made, provided that no other stream is still computing
//! them. So the program may have no stream of its own. The copy differs from the view in three ways.
//!
//! 1. Its memory is its own, so a write to either no longer shows in the other. The tensor is followed from where it
//!    first appears, under every name, and may only be read. Where a library still has it, as in a hook, the version
//!    counters at exit must show that none of the views was ever written to.
//! 2. Its identity, layout and `grad_fn` are others. So it may only go to operators or to a file, and be printed
//!    only if it has no graph.
//! 3. The rest of the tensor is freed sooner. Censuses show that it has no finalizer and no weak reference.

use vramscope_ledger::Holder;
use vramscope_libraries::torch::calls::USES_MEMORY_WITHOUT_REFERENCE;
use vramscope_source::flow::{Creation, Flow, Link, Origin, Relation, Usage};
use vramscope_source::{Form, Node};

use super::analysis::{first_mention, has_hooks};
use super::{Proof, Unproved, allow_only};
use crate::case::Case;
use crate::growth::leak::{Leak, Part};

pub fn prove<'a>(case: &'a Case, flow: &Flow<'a>, leak: &Leak, view: Node<'a>) -> Proof<'a> {
    if let Some(mention) = first_mention(case, USES_MEMORY_WITHOUT_REFERENCE) {
        return Err(Unproved::Used(Usage::Escapes, mention));
    }
    let has_graph =
        leak.parts.iter().filter_map(|part| part.holder).any(|holder| holder.contents.needs_gradients);
    allow_only(flow.uses(view, Link::shares_memory), |reached| match reached.usage {
        Usage::Combined | Usage::Saved => true,
        Usage::Shown | Usage::Formatted => !has_graph,
        _ => false,
    })?;
    let is_unwritten = || is_unwritten_at_exit(case, flow, leak);
    for creation in flow.creations(view).ok_or(Unproved::NotAnalysed)? {
        if !is_the_programs_alone(case, leak, creation) && !is_unwritten() {
            return Err(Unproved::StillShared(creation.node));
        }
        allow_only(Some(flow.uses_from(creation, Link::shares_memory)), |reached| match reached.usage {
            Usage::Combined | Usage::Saved | Usage::Shown | Usage::Formatted | Usage::Attribute => true,
            Usage::Run => reached.relation == Relation::Alias && is_unwritten(),
            _ => false,
        })?;
    }
    Ok(())
}

/// A library's result is the caller's alone if it was allocated in that very call, with none of the user's code in between.
fn is_the_programs_alone(case: &Case, leak: &Leak, creation: Creation) -> bool {
    let is_allocated_here = |part: &Part| case.statement(part.site.stack) == creation.node.statement();
    match creation.origin {
        Origin::New => true,
        Origin::Returned => !has_hooks(case) && leak.parts.iter().all(is_allocated_here),
        Origin::Given => false,
    }
}

/// Whether the last census had every tensor that the leak's lines ever made, each with a version of 0.
/// A write through `.data` or NumPy is not counted, so the user's code may write only to tensors that it made.
fn is_unwritten_at_exit(case: &Case, flow: &Flow, leak: &Leak) -> bool {
    let is_counted = |part: &Part| {
        let is_whole = |holder: &Holder| holder.unwritten_at_exit >= part.site.allocations;
        case.has_finished(part.process) && part.holder.is_some_and(is_whole)
    };
    let writes_to_others = || {
        let files: Vec<Node> = case.sources.values().map(|source| source.root()).collect();
        let is_attribute = |node: Node| matches!(node.form(), Form::Attribute(_, name) if name != "data");
        flow.uses_within(&files, Usage::Written).into_iter().any(|(node, creations)| {
            !is_attribute(node) && creations.iter().any(|creation| creation.origin != Origin::New)
        })
    };
    leak.processes.len() == 1 && leak.parts.iter().all(is_counted) && !writes_to_others()
}
