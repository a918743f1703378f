//! A process grows because another keeps the tensors that it sent.
//!
//! A CUDA tensor that goes through a queue is not copied. It stays in the sender's memory until the
//! receiver drops it, so the process that grows is not the one at fault. A message that is never received,
//! or whose receiver was killed, stays for as long as the sender lives.
//!
//! ```python
//! history.append(updates.get())  # pins the sender's memory
//! ```
//!
//! A sender that is faster than its receiver leaves the whole backlog on the GPU. The finding then names the queue:
//! give it a small `maxsize`, or send CPU tensors. A queue that fills a `maxsize` which the GPU has room for is a note.
//!
//! A handle from `reduce_tensor`, as weight updates use, keeps its tensor until a receiver has rebuilt and dropped it.
//!
//! Drop what is received once it is used, or pass it through a `vramscope.Channel`,
//! whose memory is bounded. A job that passes weights or gradients through a `Queue` gets a note that shows how.

use vramscope_ledger::{Heap, Holder, Process, Routine, Site};
use vramscope_libraries::Purpose;
use vramscope_libraries::python::UNSENT_MESSAGES;
use vramscope_libraries::torch::MAKE_IPC_HANDLE;
use vramscope_report::{Device, Role, Severity};
use vramscope_source::{Call, Node};
use vramscope_wire::census::{Path, Step};

use super::Evidence;
use crate::case::{Case, imported_holder};
use crate::edits::bound_queue;
use crate::finding::{Doubt, Finding};
use crate::growth::leak::{Extent, IN_LOOP_VARIABLES, Leak, Part};
use crate::holders::{Held, names_on};
use crate::idioms::{Cut, MODEL_PARTS};
use crate::lines::{self, Label, Line, in_order};
use crate::retainer::{self, Retainer};

pub enum IpcHeld<'a> {
    /// `container` is the receiver's name for what keeps the tensors.
    Kept { extent: Extent<'a>, receiver: &'a Process, container: Option<&'a str> },
    /// No receiver was seen to hold them.
    NeverReturned(Extent<'a>),
    /// The user's own code made the handles, and they were not all rebuilt.
    NeverRebuilt(Extent<'a>),
    /// They wait in this queue, which a receiver is reading.
    Backlog { extent: Extent<'a>, queue: &'a str },
    /// A process has sent so many weights or gradients through a queue.
    ThroughQueue { sender: &'a Process, tensors: u64 },
}

pub(crate) fn claims(leak: &Leak) -> bool {
    let is_on_its_way = |part: &Part| match part.holder {
        Some(holder) => leak.device != Device::Cpu && is_unsent(&holder.path),
        None => part.site.sent > 0,
    };
    leak.is_mostly(is_on_its_way)
}

/// Whether the path goes through the messages that wait for room in a queue's pipe.
fn is_unsent(path: &Path) -> bool {
    let is_buffer = |step: &Step| matches!(step, Step::Attribute { name, class } if name == UNSENT_MESSAGES && class.ends_with("Queue"));
    path.steps.iter().any(is_buffer)
}

/// A note for a job that passes weights or gradients through a queue again and again.
pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let is_a_models = |site: &&Site| {
        let names_them = || {
            case.statement(site.stack)
                .is_some_and(|it| MODEL_PARTS.iter().chain(&["grad"]).any(|name| it.mentions(name)))
        };
        site.sent > 1
            && (site.role == Role::Parameter
                || site.call.is_some_and(|call| matches!(call.routine, Routine::Build | Routine::Backward))
                || names_them())
    };
    let through_a_queue = |process: &Process| {
        process.sends.keys().any(|&stack| case.ledger.code.passes_through(stack, Purpose::Queue))
    };
    let note = |(process, heap): (&'a Process, &'a Heap)| {
        let sites: Vec<&Site> = heap.sites.iter().filter(is_a_models).collect();
        let lead = sites.iter().max_by_key(|site| site.largest_block)?;
        let evidence =
            IpcHeld::ThroughQueue { sender: process, tensors: sites.iter().map(|site| site.sent).sum() };
        Some(Finding {
            lines: in_order([Line::blamed(case, lead.stack, Label::MakesMessage)]),
            processes: vec![process],
            ..Finding::new(case, Evidence::IpcHeld(evidence), Severity::Note, case.device(heap))
        })
    };
    case.tensor_heaps().filter(|(process, _)| through_a_queue(process)).filter_map(note).collect()
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, leak: &Leak<'a>) -> Finding<'a> {
    // No holder is looked for in the sender, so its absence needs no explanation.
    let explained = |extent| Extent { unseen: None, ..extent };
    if let Some(finding) = leak.holder(is_unsent).and_then(|holder| backlog(case, leak, Some(holder))) {
        return finding;
    }
    let holding = case.ledger.processes.iter().filter_map(|process| {
        Some((process, imported_holder(process).filter(|holder| holder.blocks > IN_LOOP_VARIABLES)?))
    });
    // Where senders cannot be told apart, any process that holds imports is a candidate.
    let receives =
        |it: &Process| leak.processes.iter().any(|sender| it.driver.exporters.contains_key(&sender.id));
    let Some((receiver, holder)) = holding.max_by_key(|(process, holder)| (receives(process), holder.bytes))
    else {
        if let Some(call) = maker_of_handles(case, leak.lead().process) {
            let evidence = |extent| Evidence::IpcHeld(IpcHeld::NeverRebuilt(explained(extent)));
            return leak.finding(case, None, vec![Line::of(case, call, Label::MakesHandle)], evidence);
        }
        let evidence = |extent| Evidence::IpcHeld(IpcHeld::NeverReturned(explained(extent)));
        return backlog(case, leak, None).unwrap_or_else(|| leak.finding(case, None, Vec::new(), evidence));
    };
    let received = receiver.driver.exporters.values().next().copied().unwrap_or_default();
    let container = Retainer::on(case, &holder.path).map(|retainer| retainer.name);
    let evidence =
        |extent| Evidence::IpcHeld(IpcHeld::Kept { extent: explained(extent), receiver, container });
    let mut finding =
        leak.finding(case, None, retainer::lines(case, &holder.path, received, Cut::Copy), evidence);
    finding.holder = Some(Held::Path((*holder.path).clone()));
    finding.lines.truncate(2);
    lines::insert(&mut finding.lines, 2, Line::blamed(case, received, Label::Received));
    finding.processes.push(receiver);
    finding
}

/// The user's call that turns a tensor into a handle. Unpickling does not rebuild such a tensor.
fn maker_of_handles<'a>(case: &'a Case, sender: &Process) -> Option<Node<'a>> {
    let mut calls = sender.sends.keys().filter_map(|&stack| case.statement(stack)).flat_map(Node::calls);
    calls.find(|call| call.name().is_some_and(|name| MAKE_IPC_HANDLE.contains(&name))).map(|call| call.node)
}

/// `holder` leads to the queue, if a census saw messages that it had not yet sent.
fn backlog<'a>(case: &'a Case<'a>, leak: &Leak<'a>, holder: Option<&'a Holder>) -> Option<Finding<'a>> {
    let running: Vec<Node> = case.statements_on(leak.lead().site.stack).map(Node::scope).collect();
    let mut puts = [case.calls("put"), case.calls("put_nowait")].concat();
    puts.retain(|put| running.contains(&put.node.scope()) && put.node.loop_statements().next().is_some());
    let queue = match holder {
        Some(holder) => names_on(&holder.path).into_iter().find(|name| name.text != UNSENT_MESSAGES)?.text,
        None => queue_by_source(case, leak, &puts)?,
    };
    let put = puts.iter().find(|put| put.receiver().and_then(Node::last_name) == Some(queue));
    let lines = [(put.copied(), Label::Queued), (bound_queue::maker(case, queue), Label::MakesQueue)];
    let lines =
        lines.into_iter().filter_map(|(call, label)| Some(Line::of(case, call?.node, label))).collect();
    let evidence =
        |extent| Evidence::IpcHeld(IpcHeld::Backlog { extent: Extent { unseen: None, ..extent }, queue });
    let finding = leak.finding(case, holder, lines, evidence);
    Some(match bound_that_fits(case, leak, queue) {
        Some(bound) => {
            Finding { severity: Severity::Note, doubt: Some(Doubt::Bounded(Some(bound))), ..finding }
        }
        None => Finding { patch: bound_queue::patch(case, leak, queue), ..finding },
    })
}

/// The queue's written `maxsize`, if that explains the backlog and the device has room for a full queue.
fn bound_that_fits(case: &Case, leak: &Leak, queue: &str) -> Option<u64> {
    let bound = bound_queue::written_bound(case, leak, queue)?;
    let rises = leak.lead().trend?.run.rises;
    let when_full = leak.bytes_when_full(rises, bound);
    let fits = case.ledger.device_of(leak.lead().heap).total.is_some_and(|total| when_full <= total);
    // A bound that the backlog never came near has played no part.
    (fits && crate::thresholds::is_most(rises, bound)).then_some(bound)
}

/// A queue pickles its messages in a thread of its own, so only the source says which queue has sent them.
fn queue_by_source<'a>(case: &Case, leak: &Leak, puts: &[Call<'a>]) -> Option<&'a str> {
    let (sender, code) = (leak.lead().process, &case.ledger.code);
    let is_received = case.ledger.processes.iter().any(|it| it.driver.exporters.contains_key(&sender.id));
    let is_by_queue = sender.sends.keys().all(|&stack| code.passes_through(stack, Purpose::Queue));
    let queue = puts.first()?.receiver()?;
    let is_the_only_one = puts.iter().all(|other| other.receiver().map(Node::text) == Some(queue.text()));
    queue.last_name().filter(|_| is_received && is_by_queue && is_the_only_one)
}
