//! What each variable is to the statements that will run once for each part of a batch.

use vramscope_source::{Access, Form, Node};

use super::inputs::{Holds, Input, by_name};
use super::only;

#[derive(Default)]
pub struct Variables<'e> {
    /// Those that hold the batch.
    pub inputs: Vec<Input<'e>>,
    /// The reads of each variable that holds the number of an input's rows, with that input's index.
    pub sizes: Vec<(Vec<Node<'e>>, usize)>,
    /// Those that the statements set, and that are read elsewhere.
    pub results: Vec<&'e str>,
}

impl<'e> Variables<'e> {
    /// `None` if one part would affect the next.
    pub fn of(statements: &[Node<'e>]) -> Option<Variables<'e>> {
        let (first, mut found, mut sizes) = (*statements.first()?, Variables::default(), Vec::new());
        for group in by_name(statements.iter().flat_map(|statement| statement.names())) {
            let (name, is_assigned) = (group[0], group.iter().any(|name| name.is_assigned()));
            let elsewhere = reads_elsewhere(name, statements);
            if is_assigned && is_read_first(&group) {
                // `x = x.to(device)` is such a variable, and so is a recurrent state.
                let input = Input::new(group).filter(|_| is_drawn_afresh(name, first))?;
                if elsewhere.iter().any(|&read| first.precedes(read)) {
                    found.results.push((input.holds == Holds::Tensor).then_some(name.text())?);
                }
                found.inputs.push(input);
            } else if is_assigned {
                found.results.extend((!elsewhere.is_empty()).then_some(name.text()));
            } else if group.iter().any(|&name| is_appended_to(name)) {
                return None;
            } else if let Some(measured) = measured_by(name) {
                sizes.push((group, measured));
            } else if changes_each_step(name, first) {
                found.inputs.extend(Input::new(group));
            }
        }
        let index = |measured: Node| found.inputs.iter().position(|input| input.name == measured.text());
        found.sizes =
            sizes.into_iter().filter_map(|(reads, measured)| Some((reads, index(measured)?))).collect();
        Some(found)
    }
}

/// Whether a name gets a value here, or one more item.
pub fn is_given(name: Node) -> bool {
    name.is_assigned() || is_appended_to(name)
}

pub fn is_appended_to(name: Node) -> bool {
    matches!(name.access(), Access::Attribute("append", Some(_)))
}

/// Whether the statements may use the value that the variable had before them. A comprehension's variable has none.
fn is_read_first(group: &[Node]) -> bool {
    let is_comprehensions = |name: &Node| {
        name.variable().is_some_and(|variable| matches!(variable.scope.form(), Form::Comprehension))
    };
    let writes: Vec<Node> =
        group.iter().filter(|it| it.is_assigned()).filter_map(|it| it.statement()).collect();
    let is_assigned_before = |read: Node| {
        let mut earlier = read.statements_around().flat_map(|around| {
            around.siblings().into_iter().filter(move |it| it.precedes(around) || *it == around)
        });
        earlier.any(|it| match it.contains(read) {
            true => it.for_header().is_some_and(|(_, over)| writes.contains(&it) && !over.contains(read)),
            false => always_assigns(it, &writes),
        })
    };
    group.iter().any(|name| name.is_read() && !is_comprehensions(name) && !is_assigned_before(*name))
}

/// Whether one of `writes` runs on every path through a statement. A loop is taken to run at least once.
fn always_assigns(statement: Node, writes: &[Node]) -> bool {
    let assigns = |block: &Vec<Node>| block.iter().any(|&it| always_assigns(it, writes));
    writes.contains(&statement) || statement.paths().is_some_and(|blocks| blocks.iter().all(assigns))
}

fn reads_elsewhere<'e>(name: Node<'e>, statements: &[Node]) -> Vec<Node<'e>> {
    let references = name.variable().map_or(Vec::new(), |variable| variable.references);
    let is_outside = |it: &Node| !statements.iter().any(|statement| statement.contains(*it));
    references.into_iter().filter(|it| it.is_read() && is_outside(it)).collect()
}

/// Whether each step gives a variable a value that does not come from its last one, before the statement `first`.
fn is_drawn_afresh(name: Node, first: Node) -> bool {
    let Some(variable) = name.variable().filter(|_| changes_each_step(name, first)) else { return false };
    let Some(step) = first.loop_statements().next() else { return variable.is_parameter() };
    variable.writes.iter().any(|&write| {
        let is_target = step.for_header().is_some_and(|(target, _)| target.contains(write));
        let assignment = write.statement().filter(|it| first.siblings().contains(it) && it.precedes(first));
        is_target
            || assignment.and_then(Node::assignment).is_some_and(|(_, value)| !value.mentions(name.text()))
    })
}

/// `x`, for a variable that is set to `len(x)`, `x.size(0)` or `x.shape[0]`.
fn measured_by(name: Node) -> Option<Node> {
    let value = only(name.variable()?.values()?)?;
    let is_zero = |indices: &[Node]| matches!(indices, [index] if index.integer() == Some(0));
    let measured = match value.form() {
        Form::Call(call) if call.name() == Some("len") => only(call.arguments()),
        Form::Call(call) if call.name() == Some("size") && is_zero(&call.arguments()) => call.receiver(),
        Form::Subscript(shape) if is_zero(&value.indices()) => match shape.form() {
            Form::Attribute(tensor, "shape") => Some(tensor),
            Form::Call(call) if call.name() == Some("size") => call.receiver(),
            _ => None,
        },
        _ => None,
    };
    measured.filter(|it| matches!(it.form(), Form::Name(_)))
}

/// Whether a variable gets a new value in each step, and is not the loop's own counter.
fn changes_each_step(name: Node, first: Node) -> bool {
    let Some(variable) = name.variable() else { return false };
    let is_counter = variable.looped_over().into_iter().any(|(over, position)| match over.form() {
        Form::Call(call) => {
            matches!((call.name(), position), (Some("range" | "trange"), _) | (Some("enumerate"), Some(0)))
        }
        _ => false,
    });
    // A loop over the parts of an accumulation may lie inside the one that draws the batch.
    let is_fresh = match first.loop_statements().last() {
        Some(outermost) => variable.writes.iter().any(|&write| outermost.contains(write)),
        None => variable.scope == first.scope(),
    };
    let is_number =
        variable.values().is_some_and(|values| values.iter().any(|it| matches!(it.form(), Form::Literal)));
    is_fresh && !is_counter && !is_number
}
