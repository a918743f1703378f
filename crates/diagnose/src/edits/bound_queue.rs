//! Gives a queue a small `maxsize`. Its sender then waits for its receiver, so the edit is never safe.

use vramscope_source::{Call, Node};

use super::{Patch, Unproved};
use crate::case::Case;

/// One message for the receiver to take at once, and one more to absorb a slow turn of the sender.
const MAXSIZE: &str = "2";

/// The call that makes the queue: the only such call, or the one in the statement that binds the queue's name.
pub fn maker<'a>(case: &'a Case, queue: Node) -> Option<Call<'a>> {
    let mut calls = [case.calls("Queue"), case.calls("JoinableQueue")].concat();
    if calls.len() > 1 {
        let binds_it = |statement: Node| statement.targets().any(|it| it.last_name() == queue.last_name());
        calls.retain(|call| call.node.statement().is_some_and(binds_it));
    }
    calls.pop().filter(|_| calls.is_empty())
}

pub fn patch(maker: Call<'_>) -> Option<Patch<'_>> {
    let without_arguments =
        || Some(maker.node.replace(format!("{}(maxsize={MAXSIZE})", maker.node.text().strip_suffix("()")?)));
    let change = maker.set_argument(0, "maxsize", MAXSIZE).or_else(without_arguments)?;
    Patch::new(vec![(maker.node, change)], Err(Unproved::BlocksSender))
}
