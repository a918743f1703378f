//! What a worker does with the tensors that it is started with.
//!
//! An update in place allocates nothing, so no event shows it. Only the source can.

use vramscope_ledger::Process;
use vramscope_source::{Call, Form, How, Node, Use};

use crate::case::Case;

/// Whether a function that its parent may have given it writes to tensors in place.
pub fn may_update_in_place(case: &Case, worker: &Process) -> bool {
    let mut functions = tasks(case, worker);
    if functions.iter().any(|task| task.names().any(is_assigned_through)) {
        return true;
    }
    let mut followed = 0;
    while let Some(&function) = functions.get(followed) {
        for call in function.statements().flat_map(Node::calls) {
            if writes_to_a_tensor(call) {
                return true;
            }
            let callees: Vec<Node> =
                case.callees(call).into_iter().filter(|it| !functions.contains(it)).collect();
            functions.extend(callees);
        }
        followed += 1;
    }
    false
}

/// The user's functions that are passed to a call, where the parent sent tensors. A subclass of `Process` has `run`.
fn tasks<'a>(case: &'a Case, worker: &Process) -> Vec<Node<'a>> {
    let sends = case.ledger.parent_of(worker).into_iter().flat_map(|parent| parent.sends.keys());
    let mut scopes: Vec<Node> = sends.filter_map(|&stack| case.statement(stack)).map(Node::scope).collect();
    scopes.dedup();
    let calls = scopes.into_iter().flat_map(|scope| {
        scope.statements().filter(move |statement| statement.scope() == scope).flat_map(Node::calls)
    });
    let passed = calls.flat_map(|call| {
        call.arguments().into_iter().chain(call.keywords().into_iter().map(|(_, value)| value))
    });
    let names = passed.filter_map(Node::last_name).chain(["run"]);
    names.flat_map(|name| case.sources.values().flat_map(move |source| source.functions(name))).collect()
}

/// As in `weights += 1` and `weights[rank] = 0`, for a parameter or an item of one.
fn is_assigned_through(name: Node) -> bool {
    let is_given = name.variable().is_some_and(|it| it.is_parameter() || !it.looped_over().is_empty());
    let target =
        name.selection().filter(|it| matches!(it.form(), Form::Attribute(_, "data"))).unwrap_or(name);
    let Use::Filled(store) = target.usage() else { return false };
    is_given && (store.how == How::Augmented || !store.subscripts().is_empty())
}

/// The name of each of PyTorch's operators that work in place ends with one underscore.
fn writes_to_a_tensor(call: Call) -> bool {
    let name = call.name().unwrap_or_default();
    (name.ends_with('_') && !name.ends_with("__"))
        || name == "load_state_dict"
        || call.keyword("out").is_some()
}
