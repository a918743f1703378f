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
//! Drop what is received once it is used, or pass it through a [`vramscope.Channel`](../channel.md),
//! whose memory is bounded. A job that passes weights or gradients through a `Queue` gets a note that shows how.

use vramscope_ledger::{Heap, Process, Routine, Site};
use vramscope_report::{Finding, Kind, Role, Severity};

use crate::case::{Case, counted, distinct, imported_holder, pids};
use crate::growth::leak::{IN_LOOP_VARIABLES, Leak};
use crate::libraries::torch::{Cut, MODEL_PARTS};
use crate::retainer::{self, Retainer};

pub fn claims(leak: &Leak) -> bool {
    leak.is_mostly(|part| part.site.sent > 0 && part.holder.is_none())
}

/// A note for a job that passes weights or gradients through a queue again and again.
pub fn check<'a>(case: &'a Case<'a>) -> Vec<Finding> {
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
        process.sends.keys().any(|&stack| case.ledger.code.passes_through(stack, "multiprocessing/queues.py"))
    };
    let note = |(process, heap): (&Process, &Heap)| {
        let sites: Vec<&Site> = heap.sites.iter().filter(is_a_models).collect();
        let (lead, sent) =
            (sites.iter().max_by_key(|site| site.largest_block)?, sites.iter().map(|site| site.sent).sum());
        let summary = format!(
            "{} passes weights or gradients through a Queue: {}, each of which stays in its memory until the receiver drops it",
            case.role(process),
            counted(sent, "tensor")
        );
        let fix = "a Channel has fixed buffers, and lets a sender exit at any time. In the receiver, make \
                   `updates = vramscope.Channel(like=model.state_dict())` in place of the Queue, and read it in \
                   `with updates.receive() as message:`. In the sender, call `updates.send(model.state_dict())`";
        Some(Finding {
            device: Some(case.device(heap)),
            locations: distinct([case.blame(lead.stack, "what is sent is made here")]),
            fix: Some(fix.into()),
            pids: pids(&[process]),
            ..Finding::new(Kind::IpcHeld, Severity::Note, summary)
        })
    };
    case.tensor_heaps().filter(|(process, _)| through_a_queue(process)).filter_map(note).collect()
}

pub fn finding(case: &Case, leak: &Leak) -> Finding {
    let receives = |process: &&Process| {
        leak.processes.iter().any(|sender| process.driver.exporters.contains_key(&sender.id))
    };
    let receivers = case.ledger.processes.iter().filter(receives);
    // Where senders cannot be told apart, any process that holds imports is a candidate.
    let best = |receivers: &mut dyn Iterator<Item = &Process>| {
        receivers
            .filter_map(|process| {
                Some((
                    process.id,
                    imported_holder(process).filter(|holder| holder.blocks > IN_LOOP_VARIABLES)?.bytes,
                ))
            })
            .max_by_key(|&(_, bytes)| bytes)
    };
    let receiver = best(&mut receivers.clone())
        .or_else(|| best(&mut case.ledger.processes.iter()))
        .map(|(id, _)| &case.ledger.processes[id as usize]);
    let Some((receiver, holder)) = receiver.and_then(|receiver| Some((receiver, imported_holder(receiver)?)))
    else {
        let fix = "a sent CUDA tensor stays until its receiver has taken and dropped it: see that every message is received and then let go, \
                   and bound the queue with maxsize. vramscope.Channel keeps this memory bounded";
        return Finding {
            fix: Some(fix.into()),
            ..leak.finding(
                case,
                Kind::IpcHeld,
                "was sent to another process and never given back",
                None,
                Vec::new(),
            )
        };
    };
    let received = receiver.driver.exporters.values().next().copied().unwrap_or_default();
    let keeping = retainer::lines(case, &holder.path, received, Cut::Copy);
    let what = format!("was sent to {}, which keeps it", case.role(receiver));
    let finding = leak.finding(case, Kind::IpcHeld, &what, None, keeping);
    let name = Retainer::on(case, &holder.path).map_or("the receiver", |retainer| retainer.name);
    let first = finding.locations.iter().take(2).cloned().map(Some);
    Finding {
        holder: Some(holder.path.to_string()),
        locations: distinct(first.chain([case.blame(received, "received here")]).collect::<Vec<_>>()),
        fix: Some(format!(
            "in {}, drop each message once it is used: put only what you need in {name}, such as a number or a .cpu() copy. \
             Or pass the tensors through vramscope.Channel, whose memory is bounded",
            case.role(receiver)
        )),
        pids: [finding.pids.clone(), pids(&[receiver])].concat(),
        ..finding
    }
}
