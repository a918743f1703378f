//! Lets go of variables.

use vramscope_source::{Node, Variable};

use super::Patch;

/// `del` where every name is sure to be bound and none is deleted again. Otherwise assigning `None`, which
/// frees as much and cannot fail.
pub fn statement(variables: &[Variable], after: Option<Node>) -> String {
    let names: Vec<&str> = variables.iter().map(|variable| variable.name).collect();
    match after.is_some_and(|after| variables.iter().all(|variable| variable.can_be_deleted_after(after))) {
        true => format!("del {}", names.join(", ")),
        false => format!("{} = None", names.join(" = ")),
    }
}

pub fn after<'a>(variables: &[Variable<'a>], last_use: Node<'a>) -> Option<Patch<'a>> {
    let change = last_use.insert_after(&statement(variables, Some(last_use)))?;
    Patch::new(vec![(last_use, change)], !is_reflected(variables, last_use))
}

pub fn before<'a>(variables: &[Variable<'a>], now: Node<'a>, is_safe: bool) -> Option<Patch<'a>> {
    let change = now.insert_before(&statement(variables, None))?;
    Patch::new(vec![(now, change)], is_safe && !is_reflected(variables, now))
}

fn is_reflected(variables: &[Variable], from: Node) -> bool {
    variables.iter().any(|variable| variable.may_be_reflected_after(from))
}
