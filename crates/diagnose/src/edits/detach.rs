//! Proves that `.detach()` on a value keeps the results.
//!
//! The detached tensor has the same memory, so the same values now and later. It differs from the original in four ways.
//!
//! 1. It has no graph, and nor has what is computed from it. So neither may reach a backward pass, a library, `print`
//!    or a file, or have its autograd fields read. Only operators, and reading their results as numbers, are allowed.
//! 2. It is another object. So it may not be compared by identity, hashed, or asked for an attribute of the user's.
//! 3. An in-place operation on one of the two no longer changes the other's graph or shape. So it is never written to,
//!    and no tensor is reshaped in place.
//! 4. The graph is freed sooner. Censuses show that nothing in it has a finalizer or a weak reference.

use vramscope_libraries::torch::calls::RESHAPES_IN_PLACE;
use vramscope_source::flow::{Flow, Link, Origin, Reached, Relation, Usage};
use vramscope_source::{Form, Node, Use};

use super::analysis::first_mention;
use super::{Proof, Unproved, allow_only};
use crate::case::Case;

pub fn prove<'a>(case: &'a Case, flow: &Flow<'a>, value: Node<'a>, is_kept_itself: bool) -> Proof<'a> {
    allow_only(flow.uses(value, continues_graph), ignores_graph)?;
    let creations = flow.creations(value).ok_or(Unproved::NotAnalysed)?;
    let has_no_other_name =
        creations.iter().all(|made| made.origin == Origin::New && value.contains(made.node));
    match reshaping(case).filter(|_| is_kept_itself && !has_no_other_name) {
        Some(node) => Err(Unproved::Used(Usage::Written, node)),
        None => Ok(()),
    }
}

pub fn continues_graph(link: Link) -> bool {
    matches!(link, Link::View | Link::Computed)
}

/// Whether a use is the same with and without a graph.
pub fn ignores_graph(reached: &Reached) -> bool {
    match reached.usage {
        Usage::Combined => true,
        Usage::Formatted => reached.is_scalar,
        Usage::Written => reached.relation == Relation::Derived,
        _ => false,
    }
}

fn reshaping<'a>(case: &'a Case) -> Option<Node<'a>> {
    let replaces_memory = |attribute: &Node| {
        matches!(attribute.form(), Form::Attribute(object, _) if object.text() != "self")
            && matches!(attribute.usage(), Use::Bound | Use::Filled(_))
            && attribute.statement().and_then(Node::assignment).is_some()
    };
    first_mention(case, RESHAPES_IN_PLACE)
        .or_else(|| case.attributes("data").into_iter().find(replaces_memory))
}
