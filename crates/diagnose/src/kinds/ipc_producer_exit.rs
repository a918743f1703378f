//! A sender exits while its CUDA tensors are still held.
//!
//! A received CUDA tensor is the sender's memory. Once the sender has gone, CUDA does not define what
//! using it does, and the whole segment that it lies in stays on the GPU until the receiver lets go.
//!
//! ```python
//! gradient = updates.get().clone()  # the receiver's own copy; then let the sender go
//! ```
//!
//! It is an error when the receiver goes on working after the sender has gone. PyTorch prints "Producer
//! process has been terminated" whenever a sender ends with tensors that it has not been given back, also where
//! nothing uses them again. That gets a note which says so. With a [`vramscope.Channel`](../channel.md) a sender may
//! exit at any time.

use std::collections::BTreeSet;

use vramscope_ledger::{Process, Stranded};
use vramscope_report::{Bytes, Finding, Kind, Role, Severity};

use crate::case::{Case, alarm_if, distinct, imported_holder, pids};
use crate::libraries::torch::Cut;
use crate::retainer;

/// Holding for this long is no accident of the order in which processes end.
const LINGERING_SECONDS: f64 = 5.0;

pub fn check(case: &Case) -> Vec<Finding> {
    let findings: Vec<Finding> =
        case.ledger.processes.iter().filter_map(|receiver| in_receiver(case, receiver)).collect();
    if findings.is_empty() { harmless(case).into_iter().collect() } else { findings }
}

/// Senders that ended with tensors still lent out, where no receiver did any work with them afterwards.
fn harmless(case: &Case) -> Option<Finding> {
    let processes = &case.ledger.processes;
    let is_holding = |receiver: &&Process| {
        receiver.driver.stranded.iter().any(|stranded| came_by_pytorch(case, receiver, stranded))
    };
    let receivers: Vec<&Process> = processes.iter().filter(is_holding).collect();
    let lent = |sender: &Process| {
        sender.heaps.iter().flat_map(|heap| &heap.sites).map(|site| site.live_as(Role::Sent)).sum::<u64>()
    };
    let was_held = |sender: &Process| {
        receivers.iter().flat_map(|it| &it.driver.stranded).any(|stranded| stranded.exporter == sender.id)
    };
    let senders: Vec<&Process> =
        processes.iter().filter(|it| it.ended.is_some() && (lent(it) > 0 || was_held(it))).collect();
    let sites =
        senders.first()?.heaps.iter().flat_map(|heap| heap.sites.iter().map(move |site| (heap, site)));
    let (heap, site) = sites.filter(|(_, site)| site.sent > 0).max_by_key(|(_, site)| site.largest_block)?;
    let (when, fix) = match receivers.is_empty() {
        true => (
            "before it had taken back all that it sent. No receiver still held any".into(),
            "have the sender drop what it sent and call torch.cuda.ipc_collect() before it exits",
        ),
        false => (
            format!("while {} still held what was sent. No work was seen after that", case.who(&receivers)),
            "drop the received tensors, or .clone() them, before letting their sender exit",
        ),
    };
    Some(Finding {
        device: Some(case.device(heap)),
        holder: receivers.iter().find_map(|receiver| imported_holder(receiver)).map(|holder| holder.path.to_string()),
        locations: distinct([case.blame(site.stack, "allocated here, in the sender")]),
        details: vec!["if PyTorch printed \"Producer process has been terminated\", this is why, and here it does no harm".into()],
        fix: Some(format!("to be rid of the warning, {fix}")),
        pids: pids(&senders),
        ..Finding::new(Kind::IpcProducerExit, Severity::Note, format!("{} exited {when}", case.who(&senders)))
    })
}

/// A `Channel` maps memory too, and is made to outlive its senders.
fn came_by_pytorch(case: &Case, receiver: &Process, stranded: &Stranded) -> bool {
    let stack = receiver.heaps[stranded.heap].sites[stranded.site as usize].stack;
    !case.ledger.code.passes_through(stack, "/vramscope/") && case.ledger.code.passes_through(stack, "torch/")
}

fn in_receiver(case: &Case, receiver: &Process) -> Option<Finding> {
    let ledger = case.ledger;
    let site = |stranded: &Stranded| &receiver.heaps[stranded.heap].sites[stranded.site as usize];
    let end = |stranded: &Stranded| stranded.until.unwrap_or((receiver.clock.ticks, ledger.now));
    let outlasts = |stranded: &&Stranded| {
        came_by_pytorch(case, receiver, stranded)
            && (end(stranded).0 > stranded.from.0
                || end(stranded).1.seconds_since(stranded.from.1) > LINGERING_SECONDS)
    };
    let all: Vec<&Stranded> = receiver.driver.stranded.iter().filter(outlasts).collect();
    let held_at = |moment: &&Stranded| {
        all.iter()
            .filter(|other| other.from.1 <= moment.from.1 && end(other).1 >= moment.from.1)
            .map(|other| other.bytes)
            .sum::<u64>()
    };
    let (first, bytes) = (all.first()?, all.iter().map(held_at).max()?);
    let senders: Vec<&Process> = all
        .iter()
        .map(|stranded| stranded.exporter)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(|id| &ledger.processes[id as usize])
        .collect();
    let (device, holder) = (case.device(&receiver.heaps[first.heap]), imported_holder(receiver));
    let sent = senders[0]
        .heaps
        .iter()
        .flat_map(|heap| &heap.sites)
        .filter(|site| site.sent > 0)
        .max_by_key(|site| site.largest_block);
    let retainer =
        holder.and_then(|holder| retainer::lines(case, &holder.path, site(first).stack, Cut::Copy).pop());
    let summary = format!(
        "{} exited while {} still held {} of what was sent, on {device}",
        case.who(&senders),
        case.role(receiver),
        Bytes(bytes)
    );
    let total = all.iter().map(|stranded| stranded.bytes).sum();
    Some(Finding {
        device: Some(device),
        bytes: Some(bytes),
        holder: holder.map(|holder| holder.path.to_string()),
        locations: distinct([
            case.blame(site(first).stack, "received here"),
            retainer,
            sent.and_then(|site| case.blame(site.stack, "allocated here, in the sender")),
        ]),
        details: vec!["a received CUDA tensor is the sender's memory, and using it after the sender has gone is undefined".into()],
        fix: Some(
            ".clone() each tensor on receipt and drop the original before letting its sender exit, or send .cpu() copies. \
             With vramscope.Channel a sender may exit at any time"
                .into(),
        ),
        pids: pids(&[receiver]),
        ..Finding::new(Kind::IpcProducerExit, alarm_if(true, total, Severity::Error), summary)
    })
}
