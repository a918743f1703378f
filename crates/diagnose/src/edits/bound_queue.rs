//! Gives a queue a small `maxsize`. Its sender then waits for its receiver, so the edit is never safe.

use vramscope_source::{Call, Node};

use super::{Patch, Unproved};
use crate::case::Case;
use crate::growth::leak::{IN_LOOP_VARIABLES, Leak, Part};

/// One message for the receiver to take at once, and one more to absorb a slow turn of the sender.
const MAXSIZE: &str = "2";

/// The call that makes the queue: the only such call, or the one in the statement that binds the queue's name.
pub fn maker<'a>(case: &'a Case, name: &str) -> Option<Call<'a>> {
    let mut calls = [case.calls("Queue"), case.calls("JoinableQueue")].concat();
    if calls.len() > 1 {
        let binds_it = |statement: Node| statement.targets().any(|it| it.last_name() == Some(name));
        calls.retain(|call| call.node.statement().is_some_and(binds_it));
    }
    calls.pop().filter(|_| calls.is_empty())
}

/// The queue's written `maxsize`, if the backlog has stayed within it.
pub fn written_bound(case: &Case, leak: &Leak, name: &str) -> Option<u64> {
    let bound: u64 = maker(case, name)?.argument(0, "maxsize")?.text().parse().ok()?;
    // The sender and the receiver each have a message or two in hand.
    let is_within = leak.lead().trend?.run.rises <= bound.saturating_add(2 * IN_LOOP_VARIABLES);
    (bound > 0 && is_within).then_some(bound)
}

/// Whether something takes messages out while the sender runs. Otherwise a bound would stop the job for good.
fn is_being_read(case: &Case, leak: &Leak) -> bool {
    let Part { process, site, .. } = *leak.lead();
    let running: Vec<Node> = case.statements_on(site.stack).map(Node::scope).collect();
    let has_reader = case.attributes("get").iter().any(|get| !running.contains(&get.scope()));
    let is_received = case.ledger.processes.iter().any(|it| it.driver.exporters.contains_key(&process.id));
    is_received || (has_reader && site.allocations > site.most_blocks + IN_LOOP_VARIABLES)
}

pub fn patch<'a>(case: &'a Case, leak: &Leak, name: &str) -> Option<Patch<'a>> {
    // Such a call would raise on a full queue.
    let may_not_wait = |put: &Call| put.argument(1, "block").is_some() || put.keyword("timeout").is_some();
    if !case.calls("put_nowait").is_empty() || case.calls("put").iter().any(may_not_wait) {
        return None;
    }
    let maker = maker(case, name).filter(|_| is_being_read(case, leak))?;
    let without_arguments =
        || Some(maker.node.replace(format!("{}(maxsize={MAXSIZE})", maker.node.text().strip_suffix("()")?)));
    let change = maker.set_argument(0, "maxsize", MAXSIZE).or_else(without_arguments)?;
    Patch::new(vec![(maker.node, change)], Err(Unproved::BlocksSender))
}
