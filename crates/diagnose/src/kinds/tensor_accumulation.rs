//! Tensors pile up in a container, cache, hook or closure.
//!
//! ```python
//! history.append(logits.detach())        # the whole tensor, every step
//! history.append(logits.argmax(1).cpu()) # only what is needed, off the GPU
//! ```
//!
//! It is reported when the tensors from a line are still growing in number at the end of the loop that
//! makes them, and outlive their use. So are the logits that transformers' `Trainer` gathers for
//! `compute_metrics`. Where a library keeps them, the fix is that library's own, such as a metric's `reset()`,
//! peft's `delete_adapter` or accelerate's `free_memory()`.
//!
//! | Growth | Is |
//! |---|---|
//! | A buffer that fills and stays level, or is emptied now and then | Left alone |
//! | Results that the loop gathers and then uses whole | A note |
//! | Records of which only other fields are used, or only the best | An error |
//! | A history that every turn reads, such as a KV cache | A note |
//! | A buffer that has a bound, and is not full yet | A note, unless the GPU fills first |
//! | Results of a GPU job that are kept on the CPU, up to 1 GiB | A note |
//!
//! A note becomes an error if the job runs out of memory because of it.

use vramscope_ledger::Holder;
use vramscope_report::{Count, Device, Finding, GIB, Kind, Location, Severity};
use vramscope_source::{Node, Store, Use};

use crate::case::{Case, alarm_if, inserted};
use crate::growth::fate::{self, Fate};
use crate::growth::leak::Leak;
use crate::growth::trend::{Course, Trend};
use crate::libraries::torch::Cut;
use crate::libraries::{Cure, Purpose};
use crate::paths::{growing_container, is_a_chain};
use crate::retainer::{self, Retainer};

/// Host memory is plentiful beside a GPU's, and moving results there is the usual cure.
const WORTH_AN_ALARM_ON_THE_HOST: u64 = GIB;

pub fn finding<'a>(case: &'a Case, leak: &'a Leak<'a>) -> Option<Finding> {
    let (lead, holder) =
        (leak.parts.iter().find(|part| part.holder.is_some()).unwrap_or(leak.lead()), leak.holder(|_| true));
    let (trend, retainer) = (lead.trend?, leak.retainer(case, holder));
    let stores =
        retainer.as_ref().map_or(Vec::new(), |retainer| retainer.stores(case, lead.site.stack, Cut::Drop));
    if let Some(cure) = lead.known(case).and_then(|known| known.cure.as_ref()) {
        return Some(in_a_library(case, leak, cure, retainer.as_ref(), &stores));
    }
    if trend.course != Course::Growing || (holder.is_none() && awaits_first_pass(case, leak)) {
        return None;
    }
    let name = retainer.as_ref().map(|retainer| retainer.name);
    let what = name.map_or("is tensors that are never freed".into(), |name| {
        format!("is tensors that pile up in {name}")
    });
    let mut finding =
        leak.finding(case, Kind::TensorAccumulation, &what, holder, retainer::locations(case, &stores));
    finding.holder = finding.holder.or(retainer.as_ref().map(Retainer::as_holder));
    finding.fix = Some(fix(case, leak, &trend, holder, retainer.as_ref()));
    let is_on_the_host = leak.device == Device::Cpu && !lead.process.driver.contexts.is_empty();
    let note = |finding: Finding, why: String, place: Option<Location>| Finding {
        severity: Severity::Note,
        locations: inserted(&finding.locations, 2, place),
        details: Vec::new(),
        doubt: Some(why),
        ..finding
    };
    let bounded = |finding| Finding {
        fix: Some("if memory is short, lower the bound or store less of each".into()),
        ..finding
    };
    let outgrows_the_device = |bound: u64| {
        let whole = u128::from(leak.recorded / (trend.run.rises + 1)) * u128::from(bound);
        case.ledger.device_of(lead.heap).total.is_some_and(|total| whole > total.into())
    };
    Some(match fate::of(case, lead, &trend, retainer.as_ref()) {
        Fate::Gathered(used) => {
            let why =
                "they are gathered in order to be used together, so this matters only if memory is short";
            let fix = match leak.device {
                Device::Cpu => "keep less of each, or work through them in pieces",
                _ => "keep less of each, move each to the CPU as it comes, or work through them in pieces",
            };
            note(
                Finding { fix: Some(fix.into()), ..finding },
                why.into(),
                Some(case.span(used, "all used here")),
            )
        }
        Fate::Consulted(read) => note(
            finding,
            "every turn reads all of them, as with a KV cache".into(),
            Some(case.span(read, "read here")),
        ),
        Fate::Bounded(Some(bound)) if !outgrows_the_device(bound) => note(
            bounded(finding),
            format!("it takes at most {} items, and is not full yet", Count(bound)),
            None,
        ),
        Fate::Bounded(None) => {
            note(bounded(finding), "it is held to a set length, which it has not reached".into(), None)
        }
        _ if trend.is_resizing && trend.backwards() == 0 => {
            note(finding, "a KV cache grows like this, and is bounded by the sequence length".into(), None)
        }
        _ if is_on_the_host && leak.bytes < WORTH_AN_ALARM_ON_THE_HOST => {
            Finding { severity: Severity::Note, ..finding }
        }
        // However few the turns, the source shows that nothing ever takes them out.
        Fate::Kept
            if holder.is_some()
                && !stores.is_empty()
                && retainer.as_ref().is_some_and(|it| !is_ever_relieved(it)) =>
        {
            let reads = retainer.iter().flat_map(|it| fate::whole_reads(case, lead, it, &stores));
            Finding {
                severity: alarm_if(true, leak.bytes, Severity::Error),
                doubt: None,
                locations: inserted(&finding.locations, 2, case.only(reads, "read here, but never emptied")),
                ..finding
            }
        }
        _ => finding,
    })
}

fn is_ever_relieved(retainer: &Retainer) -> bool {
    let bindings = retainer.uses().filter(|(reference, usage)| {
        matches!(usage, Use::Bound) && reference.loop_statements().next().is_some()
    });
    bindings.count() > 0 || retainer.uses().any(|(_, usage)| matches!(usage, Use::Evicted))
}

/// Activations that no census saw, in a job that stopped before the backward pass that would have freed them.
fn awaits_first_pass(case: &Case, leak: &Leak) -> bool {
    let process = leak.lead().process;
    let has_had_none = leak.lead().trend.is_some_and(|trend| trend.backwards() == 0);
    let is_used = leak.is_mostly(|part| part.site.used > 0);
    has_had_none && leak.is_mostly(|part| part.site.saved > 0) && (is_used || !case.has_finished(process))
}

fn in_a_library(
    case: &Case,
    leak: &Leak,
    cure: &Cure,
    retainer: Option<&Retainer>,
    stores: &[Store],
) -> Finding {
    let named =
        |text: &str| text.replace("{name}", retainer.map_or("the container", |retainer| retainer.name));
    let what = format!("is tensors that pile up in {}", named(cure.holder));
    let finding = leak.finding(
        case,
        Kind::TensorAccumulation,
        &what,
        leak.holder(|_| true),
        retainer::locations(case, stores),
    );
    let calls: Vec<Node> =
        cure.calls.iter().flat_map(|name| case.calls(name)).map(|call| call.node).collect();
    let has_run = |call: &Node| {
        case.statements_on(leak.lead().site.stack).any(|statement| statement.scope() == call.scope())
    };
    let place = case
        .only(calls.iter().copied(), cure.label)
        .or_else(|| case.only(calls.iter().copied().filter(has_run), cure.label));
    let severity = if finding.growth.is_some() { Severity::Error } else { Severity::Warning };
    Finding {
        // What the library does with them is known, so few turns leave no doubt.
        severity: alarm_if(cure.purpose != Purpose::Requested, leak.bytes, severity),
        doubt: None,
        locations: inserted(&finding.locations, 1 + stores.len().min(1), place),
        fix: Some(named(cure.fix)),
        ..finding
    }
}

fn fix(
    case: &Case,
    leak: &Leak,
    trend: &Trend,
    holder: Option<&Holder>,
    retainer: Option<&Retainer>,
) -> String {
    let Some(retainer @ Retainer { name, .. }) = retainer else {
        let tool = if case.ledger.job.is_some() {
            "vramscope.holders(), called in the loop,"
        } else {
            "`vramscope run`"
        };
        return format!(
            "find what keeps this line's results from step to step, and let go of them; {tool} names holders"
        );
    };
    let off_gpu = if leak.device == Device::Cpu { "" } else { ", or .cpu() to move it off the GPU" };
    if trend.is_resizing {
        return format!("keep a running summary in place of {name}, or cut it to a fixed length{off_gpu}");
    }
    if holder.is_some_and(|holder| is_a_chain(&holder.path)) {
        return format!(
            "each object keeps the one before it through .{name}: set that to None once it is not needed"
        );
    }
    if holder.is_some_and(|holder| holder.usage.is_some()) {
        return format!(
            "{name} keeps each model or optimizer alive: put only its results there, keep only the best so far, or \
             torch.save its state_dict and keep the path"
        );
    }
    let innermost =
        holder.and_then(|holder| holder.path.steps.iter().filter_map(growing_container).next_back());
    let is_keyed = innermost.is_some_and(|class| class.to_lowercase().ends_with("dict"));
    let bound = if is_keyed { "evict its oldest keys" } else { "a deque with maxlen" };
    let fix = format!(
        "empty {name} once its contents are used, or bound it ({bound}), or store less: .item() for a single number{off_gpu}"
    );
    match clearing_test(case, leak, retainer) {
        Some(test) => format!(
            "{name} is cleared only under `if {}`: clear it in every process that fills it. Otherwise, {fix}",
            test.text()
        ),
        None => fix,
    }
}

/// The test around a `clear()`, if some ranks are spared: those are the ones that pass it.
fn clearing_test<'a>(case: &Case, leak: &Leak, retainer: &Retainer<'a>) -> Option<Node<'a>> {
    let ranks = case.ledger.processes.iter().filter(|process| case.ledger.rank_of(process).is_some());
    let mut clearings = retainer.uses().filter(|(_, usage)| matches!(usage, Use::Emptied));
    clearings
        .find_map(|(reference, _)| reference.guards().next())
        .filter(|_| ranks.count() > leak.processes.len())
}
