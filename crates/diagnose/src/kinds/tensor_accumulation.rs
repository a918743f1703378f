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
//! A hook that is given to `register_hook` or `register_comm_hook` is kept by C++. If the hook leads back to its own
//! tensor or model, not even `gc.collect()` frees them.
//!
//! | Growth | Is |
//! |---|---|
//! | A buffer that fills and stays level, or is emptied now and then | Left alone |
//! | A list that one comprehension fills, once | Left alone |
//! | Results that the loop gathers and then uses whole | A note |
//! | Records of which only other fields are used, or only the best | An error |
//! | A history that every iteration reads, such as a KV cache | A note |
//! | The same in training, if each new item is computed from the others, as in a Krylov basis | A note |
//! | A history that goes into every step's loss, such as a penalty for each earlier task | A note |
//! | A buffer or queue that has a bound, and is not full yet | A note, unless the GPU fills first |
//! | Results of a GPU job that are kept on the CPU, up to 1 GiB | A note |
//!
//! A note becomes an error if the job runs out of memory because of it.

use vramscope_ledger::Holder;
use vramscope_libraries::torch::REGISTER_NATIVE_HOOK;
use vramscope_libraries::{Cure, CureEdit, Intent};
use vramscope_report::{Device, GIB, Severity};
use vramscope_source::{Node, Store, Use};
use vramscope_wire::census::{Root, Step};

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::edits::{bound_queue, reset};
use crate::finding::{Doubt, Finding};
use crate::growth::fate::{self, Fate};
use crate::growth::leak::{Extent, Leak, Part};
use crate::growth::trend::{Course, Trend};
use crate::holders::{Held, is_one_of_many};
use crate::idioms::Cut;
use crate::lines::{self, Label, Line};
use crate::paths::{growing_container, is_a_chain};
use crate::retainer::{self, Retainer};

/// Host memory is plentiful beside a GPU's, and moving results there is the usual cure.
const WORTH_AN_ALARM_ON_THE_HOST: u64 = GIB;

pub struct TensorAccumulation<'a> {
    pub extent: Extent<'a>,
    /// The user's variable or attribute that keeps them, with the keys and attributes that lead to the container.
    pub name: Option<String>,
    pub keeper: Keeper<'a>,
}

/// What sort of thing keeps the tensors, which decides the cure.
pub enum Keeper<'a> {
    Library(&'static Cure),
    /// Results that are gathered, and then used together.
    Results,
    /// A container with a maximum length.
    Buffer,
    /// One tensor that is made longer each time.
    Concatenation,
    /// Each object refers to the one before it.
    LinkedList,
    /// The outputs of a Lightning module's steps, which this hook should drop.
    EpochOutputs(&'static str),
    /// A container of models or optimizers.
    Models,
    /// An object of this class has no name, and this call gives C++ a hook.
    NativeHook {
        class: &'a str,
        call: Node<'a>,
    },
    /// Attributes that are set on one object after another, and have served once the call that sets them returns.
    Attributes(Vec<&'a str>),
    /// `cleared_if` is the test around a `clear()` that only some ranks pass.
    Container {
        is_dict: bool,
        cleared_if: Option<Node<'a>>,
    },
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, leak: &Leak<'a>) -> Option<Finding<'a>> {
    let lead = leak.parts.iter().find(|part| part.holder.is_some()).unwrap_or(leak.lead());
    let holder = leak.holder(|_| true);
    let (trend, retainer) = (lead.trend?, leak.retainer(case, holder));
    let stores = retainer.as_ref().map_or(Vec::new(), |it| it.stores(case, lead.site.stack, Cut::Drop));
    let name = retainer.as_ref().map(|retainer| retainer.name);
    let kept_by = |keeper| {
        // A library's cure is a method of the object that the user has.
        let name = retainer.as_ref().map(|retainer| match keeper {
            Keeper::Library(_) => retainer.name.into(),
            _ => growing_entry(leak, retainer),
        });
        let evidence = |extent| Evidence::TensorAccumulation(TensorAccumulation { extent, name, keeper });
        leak.finding(case, holder, retainer::store_lines(case, &stores), evidence)
    };
    let fits_the_device = |bound: u64| {
        let when_full = leak.bytes_when_full(trend.run.rises, bound);
        case.ledger.device_of(lead.heap).total.is_none_or(|total| when_full <= total)
    };
    if let Some(cure) = lead.container(case).and_then(|(_, container)| container.cure.as_ref()) {
        let queue = name.filter(|_| matches!(cure.edit, Some(CureEdit::BoundQueue)));
        if let Some(bound) = queue.and_then(|queue| bound_queue::written_bound(case, leak, queue))
            && fits_the_device(bound)
        {
            let doubt = Some(Doubt::Bounded(Some(bound)));
            return Some(Finding { severity: Severity::Note, doubt, ..kept_by(Keeper::Buffer) });
        }
        let patch = name.and_then(|name| reset::by_library(case, leak, cure, name));
        return Some(Finding {
            patch,
            ..in_a_library(case, leak, cure, &stores, kept_by(Keeper::Library(cure)))
        });
    }
    if trend.course != Course::Growing || (holder.is_none() && awaits_first_pass(case, leak)) {
        return None;
    }
    if let Some(Root::Unnamed { class }) = holder.map(|holder| &holder.path.root)
        && holder.is_some_and(|holder| !is_one_of_many(&holder.path))
        && let Some(call) = native_hook(case, leak)
    {
        let mut finding = kept_by(Keeper::NativeHook { class, call });
        lines::insert(&mut finding.lines, 1, Some(Line::of(case, call, Label::RegistersHook)));
        return Some(finding);
    }
    if let Some(attributes) = spent_attributes(case, leak).filter(|_| stores.is_empty()) {
        return Some(kept_by(Keeper::Attributes(attributes)));
    }
    let fate = fate::of(case, lead, &trend, retainer.as_ref());
    if matches!(fate, Fate::Kept) && lead.process.failures.is_empty() && fate::is_filled_once(case, lead.site)
    {
        return None;
    }
    let (doubt, read) = match fate {
        Fate::Gathered(read) => (Some(Doubt::UsedTogether), Some(Line::of(case, read, Label::AllUsed))),
        Fate::ReadEachIteration(read) => {
            (Some(Doubt::ReadEachIteration), Some(Line::of(case, read, Label::Read)))
        }
        Fate::Bounded(bound) if bound.is_none_or(fits_the_device) => (Some(Doubt::Bounded(bound)), None),
        Fate::Bounded(_) | Fate::Kept => {
            ((trend.is_resizing && trend.backwards() == 0).then_some(Doubt::Lengthens), None)
        }
    };
    let (hook, patch) = retainer.as_ref().and_then(|it| reset::at_epoch_end(it, &stores)).unzip();
    let mut finding = kept_by(match (doubt, hook) {
        (Some(Doubt::UsedTogether), _) => Keeper::Results,
        (Some(Doubt::Bounded(_)), _) => Keeper::Buffer,
        (_, Some(hook)) => Keeper::EpochOutputs(hook),
        _ => keeper(case, leak, &trend, holder, retainer.as_ref()),
    });
    finding.patch = patch.filter(|_| doubt.is_none());
    finding.holder = finding.holder.or(name.map(Held::BySource));
    let is_on_the_host = leak.device == Device::Cpu && !lead.process.driver.contexts.is_empty();
    if doubt.is_some() || (is_on_the_host && leak.bytes < WORTH_AN_ALARM_ON_THE_HOST) {
        (finding.severity, finding.doubt) = (Severity::Note, doubt.or(finding.doubt));
        lines::insert(&mut finding.lines, 2, read);
    } else if let (Fate::Kept, Some(retainer)) = (fate, &retainer)
        && holder.is_some()
        && !stores.is_empty()
        && !is_ever_shortened(retainer)
    {
        // However few the iterations, the source shows that nothing ever takes the tensors out.
        (finding.severity, finding.doubt) = (alarm_if(true, leak.bytes, Severity::Error), None);
        let reads = fate::whole_reads(case, lead, retainer, &stores);
        lines::insert(&mut finding.lines, 2, Line::only(case, reads, Label::ReadButNeverEmptied));
    }
    Some(finding)
}

/// `cache['frames']` or `trainer._outputs` in place of `cache` or `trainer`, where that part alone grows.
fn growing_entry(leak: &Leak, retainer: &Retainer) -> String {
    let Some((before, within)) = retainer.steps else { return retainer.name.into() };
    let written = |step: &Step| match step {
        Step::Key(key) => Some(format!("['{key}']")),
        Step::Attribute { name, .. } => Some(format!(".{name}")),
        _ => None,
    };
    let keys: Vec<String> = within.iter().map_while(written).collect();
    let entry = [before, &within[..keys.len()]].concat();
    let is_alone =
        leak.parts.iter().filter_map(|part| part.holder).all(|it| it.path.steps.starts_with(&entry));
    match is_alone && within.get(keys.len()).and_then(growing_container).is_some() {
        true => format!("{}{}", retainer.name, keys.concat()),
        false => retainer.name.into(),
    }
}

/// The user's one call that gives C++ a hook, among those in functions that were running as the tensors were made.
fn native_hook<'a>(case: &'a Case, leak: &Leak) -> Option<Node<'a>> {
    let mut calls: Vec<Node> =
        REGISTER_NATIVE_HOOK.iter().flat_map(|name| case.calls(name)).map(|call| call.node).collect();
    if calls.len() > 1 {
        calls.retain(|call| case.statements_on(leak.lead().site.stack).any(|it| it.scope() == call.scope()));
    }
    calls.pop().filter(|_| calls.is_empty())
}

/// The attributes that hold a whole leak, if each call sets them anew and only that call reads them.
///
/// A cache is set under a test, or is read before it is set.
fn spent_attributes<'a>(case: &'a Case, leak: &Leak<'a>) -> Option<Vec<&'a str>> {
    let spent = |part: &Part<'a>| {
        let Step::Attribute { name, .. } = part.holder?.path.steps.last()? else { return None };
        let running: Vec<Node> = case.statements_on(part.site.stack).collect();
        let sets_it = |statement: &Node| {
            statement.assignment().is_some_and(|(target, _)| target.last_name() == Some(name))
                && statement.guards().next().is_none()
        };
        let is_later_in_the_call = |read: Node| {
            let is_in_a_function = read.scope() != read.source.root();
            is_in_a_function && running.iter().any(|now| now.scope() == read.scope() && now.precedes(read))
        };
        let mut reads = case.attributes(name);
        reads.retain(|it| !matches!(it.usage(), Use::Bound | Use::Deleted));
        let is_spent = !reads.is_empty() && reads.into_iter().all(is_later_in_the_call);
        (is_spent && part.holder?.usage.is_none() && running.iter().any(sets_it)).then_some(name.as_str())
    };
    let mut names: Vec<&str> = leak.parts.iter().map(spent).collect::<Option<_>>()?;
    names.sort();
    names.dedup();
    Some(names)
}

fn is_ever_shortened(retainer: &Retainer) -> bool {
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

fn in_a_library<'a>(
    case: &'a Case,
    leak: &Leak,
    cure: &'static Cure,
    stores: &[Store],
    mut finding: Finding<'a>,
) -> Finding<'a> {
    let calls = || cure.calls.iter().flat_map(|name| case.calls(name)).map(|call| call.node);
    let has_run =
        |call: &Node| case.statements_on(leak.lead().site.stack).any(|it| it.scope() == call.scope());
    let label = Label::StartsKeeping(cure);
    let line = Line::only(case, calls(), label).or_else(|| Line::only(case, calls().filter(has_run), label));
    lines::insert(&mut finding.lines, 1 + stores.len().min(1), line);
    let worst = if finding.growth.is_some() { Severity::Error } else { Severity::Warning };
    // What the library does with the tensors is known, so even a few iterations leave no doubt.
    Finding {
        severity: alarm_if(cure.intent != Intent::Requested, leak.bytes, worst),
        doubt: None,
        ..finding
    }
}

fn keeper<'a>(
    case: &Case,
    leak: &Leak,
    trend: &Trend,
    holder: Option<&Holder>,
    retainer: Option<&Retainer<'a>>,
) -> Keeper<'a> {
    match holder {
        _ if trend.is_resizing => Keeper::Concatenation,
        Some(holder) if is_a_chain(&holder.path) => Keeper::LinkedList,
        Some(holder) if holder.usage.is_some() => Keeper::Models,
        _ => {
            let innermost =
                holder.and_then(|it| it.path.steps.iter().filter_map(growing_container).next_back());
            Keeper::Container {
                is_dict: innermost.is_some_and(|class| {
                    !case.defines_class(class) && class.to_lowercase().ends_with("dict")
                }),
                cleared_if: retainer.and_then(|retainer| clearing_test(case, leak, retainer)),
            }
        }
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
