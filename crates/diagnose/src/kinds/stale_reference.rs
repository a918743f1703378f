//! Something large stays bound after its use.
//!
//! ```python
//! checkpoint = torch.load(path)
//! model.load_state_dict(checkpoint["model"])
//! del checkpoint  # or it stays on the GPU for the whole run
//! ```
//!
//! It is reported when the source shows that a variable's value will never be read again, reference counts
//! show that nothing else holds its tensors, and the job goes on for long afterwards. A variable that was never
//! read at all is only a note, since it may be there to take up room on purpose. A loaded checkpoint in an
//! attribute is reported if only the function that restores from it mentions that attribute. So are the
//! weights of a model that is gone, where the graph of one of its outputs still keeps them.
//!
//! `vramscope fix` adds the `del`. It assigns `None` where `del` could fail: the name may not be
//! bound, or is deleted again later.

use vramscope_ledger::{Holder, Owned, Process, Routine, Site};
use vramscope_report::{Device, Percent, Role, Severity};
use vramscope_source::{Future, Node, Use};
use vramscope_wire::census::Step;

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::edits::{Patch, load, release};
use crate::finding::Finding;
use crate::growth::leak::{self, Extent, Leak};
use crate::idioms::Cut;
use crate::lines::{Label, Line, in_order};
use crate::paths::{first_container, has_graph};
use crate::thresholds::{CENSUSES_TO_LAST, WORTH_AN_ALARM, is_half_or_more};
use crate::unused::{self, Unused};

/// It must stay for this much of the run, and be this much of the peak.
const LINGERING: Percent = Percent(25.0);
const MATERIAL: Percent = Percent(20.0);
/// A value that has lived through this many backward passes is no step's own.
const STEPS_OUTLIVED: u64 = 8;
/// A timeline counts in whole KiB.
const ROUNDING: u64 = 1024;

pub enum StaleReference<'a> {
    /// `loaded_onto_gpu` means that the user's own `torch.load` put it there.
    Variables { names: Vec<&'a str>, releases: Vec<Release>, loaded_onto_gpu: bool },
    /// A checkpoint stays in an attribute after it has been restored from.
    Checkpoint { extent: Extent<'a>, attribute: &'a str, release: Release },
    /// The graph of this Python expression keeps the weights of a model that is gone.
    Weights { extent: Extent<'a>, output: String },
}

/// A Python statement that frees the memory, and where it goes.
pub struct Release {
    pub statement: String,
    pub after_line: Option<u32>,
    /// Otherwise it assigns `None`.
    pub is_del: bool,
}

pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let mut findings = Vec::new();
    for process in &case.ledger.processes {
        let is_done_with = |unused: &Unused| match unused.future {
            Future::Unused => true,
            Future::Replaced => unused.owned[0].age >= STEPS_OUTLIVED,
            Future::Needed => false,
        };
        let mut groups: Vec<Vec<Stale>> = Vec::new();
        for unused in unused::find(case, process, is_done_with) {
            let is_new = !groups.iter().flatten().any(|earlier| earlier.unused.shares_a_variable(&unused));
            if is_new && unused.bytes() >= WORTH_AN_ALARM && lingers(process, unused.owned[0]) {
                let stale = Stale::new(process, unused);
                match groups.iter_mut().find(|group| group[0].goes_with(&stale)) {
                    Some(group) => group.push(stale),
                    None => groups.push(vec![stale]),
                }
            }
        }
        findings.extend(groups.iter().map(|group| in_variables(case, process, group)));
    }
    findings.extend(checkpoints_in_attributes(case));
    findings.extend(weights_in_graphs(case));
    findings
}

fn lingers(process: &Process, owned: &Owned) -> bool {
    let site = &process.heaps[owned.heap].sites[owned.site as usize];
    let levels = site.series.levels(&process.clock);
    let later = levels.get(process.clock.bucket_of(owned.tick)..).unwrap_or_default();
    let held = later.iter().filter(|level| level.low + ROUNDING >= owned.site_bytes).count();
    // What the failing step itself had made is a part of that step, and its finding names it.
    let is_from_set_up = site.saved == 0 && site.call.is_none_or(|call| call.routine != Routine::Forward);
    LINGERING.is_reached(held as u64, levels.len() as u64) || (owned.at_failure && is_from_set_up)
}

fn was_loaded(site: &Site) -> bool {
    site.call.is_some_and(|call| call.routine == Routine::Load)
}

/// Variables that hold the same memory, and where they can be let go.
struct Stale<'a> {
    unused: Unused<'a>,
    site: &'a Site,
    /// The statement that reads one of them last.
    last_use: Option<Node<'a>>,
    /// The one after which they have served.
    done: Option<Node<'a>>,
}

impl<'a> Stale<'a> {
    fn new(process: &'a Process, unused: Unused<'a>) -> Stale<'a> {
        let (owned, variables) = (unused.owned[0], &unused.variables);
        let last_uses = variables.iter().filter_map(|variable| match unused.now {
            Some(now) => variable.last_use(now),
            None => variable.reads().last()?.statement(),
        });
        let last_use = last_uses.max_by_key(|statement| statement.bytes().end);
        // A loop's variable may get its value after the last time that anything is read.
        let bindings = variables
            .iter()
            .flat_map(|variable| &variable.references)
            .filter(|it| matches!(it.usage(), Use::Bound));
        let bindings = bindings
            .filter_map(|binding| binding.statement_beside(unused.now.filter(|now| binding.precedes(*now))?));
        let done = last_use
            .and_then(|last_use| bindings.chain([last_use]).max_by_key(|statement| statement.bytes().end));
        Stale { site: &process.heaps[owned.heap].sites[owned.site as usize], unused, last_use, done }
    }

    /// What one function leaves bound until it returns is one oversight.
    fn goes_with(&self, other: &Stale) -> bool {
        let place =
            |stale: &Stale| (stale.unused.owned[0].heap, stale.unused.future, stale.last_use.is_some());
        self.unused.future == Future::Unused
            && place(self) == place(other)
            && self.unused.variables[0].scope == other.unused.variables[0].scope
    }

    fn release(&self) -> Release {
        let (variables, done) = (&self.unused.variables, self.done);
        Release {
            statement: release::statement(variables, done),
            after_line: done.map(|done| done.last_line()),
            is_del: done
                .is_some_and(|done| variables.iter().all(|variable| variable.can_be_deleted_after(done))),
        }
    }

    fn patch(&self, case: &'a Case) -> Option<Patch<'a>> {
        // A name that is used again may be read on some way from there that does not pass the frame's line.
        let done = self.unused.now.and(self.done).filter(|_| self.unused.future == Future::Unused);
        release::after(case, &self.unused, done?)
    }

    fn lines(&self, case: &Case<'a>) -> [Option<Line<'a>>; 2] {
        let reads = self.unused.variables.iter().flat_map(|variable| variable.reads());
        let last_read = reads
            .filter(|read| self.last_use.is_some_and(|it| it.contains(*read)))
            .max_by_key(|read| read.bytes().end);
        [
            Line::blamed(case, self.site.stack, Label::Allocated),
            last_read.map(|read| Line::of(case, read, Label::LastUsed)),
        ]
    }
}

/// The largest comes first.
fn in_variables<'a>(case: &'a Case<'a>, process: &'a Process, all: &[Stale<'a>]) -> Finding<'a> {
    let (lead, bytes) = (&all[0], all.iter().map(|stale| stale.unused.bytes()).sum::<u64>());
    let heap = &process.heaps[lead.unused.owned[0].heap];
    let device = case.device(heap);
    let matters = all.iter().any(|stale| was_loaded(stale.site)) || MATERIAL.is_reached(bytes, heap.peak);
    let is_beside_the_point = device == Device::Cpu && !process.driver.contexts.is_empty();
    let severity =
        alarm_if(matters && lead.last_use.is_some() && !is_beside_the_point, bytes, Severity::Warning);
    let evidence = StaleReference::Variables {
        names: all.iter().flat_map(|stale| stale.unused.names()).collect(),
        releases: all.iter().map(Stale::release).collect(),
        loaded_onto_gpu: was_loaded(lead.site)
            && device != Device::Cpu
            && load::call_on(case, lead.site.stack).is_some(),
    };
    let patches: Option<Vec<Patch>> = all.iter().map(|stale| stale.patch(case)).collect();
    Finding {
        bytes: Some(bytes),
        saves_bytes: Some(bytes),
        holder: lead.unused.holder(case),
        lines: in_order(
            all.iter().flat_map(|stale| stale.lines(case)).chain([Line::caller(case, lead.site.stack)]),
        ),
        processes: vec![process],
        patch: patches.and_then(Patch::joined),
        ..Finding::new(case, Evidence::StaleReference(evidence), severity, device)
    }
}

/// Any code may read an attribute, so this asks for more: it was loaded, restored from, and is no weight.
fn checkpoints_in_attributes<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let is_kept = |site: &Site, holder: &Holder| {
        was_loaded(site) && site.saved == 0 && holder.sightings >= CENSUSES_TO_LAST
    };
    let finding =
        |leak: &Leak<'a>| {
            let (lead, holder) = (leak.lead(), leak.holder(|_| true)?);
            let name =
                holder.path.steps.iter().rev().find_map(|step| {
                    if let Step::Attribute { name, .. } = step { Some(name) } else { None }
                })?;
            let reads: Vec<Node> = case
                .attributes(name)
                .into_iter()
                .filter(|it| !matches!(it.usage(), Use::Bound | Use::Deleted))
                .collect();
            let last = *reads.last()?;
            let restores = reads
                .iter()
                .flat_map(|read| read.calls_around())
                .any(|call| call.name() == Some("load_state_dict"));
            let levels = lead.site.series.levels(&lead.process.clock);
            let held = levels.iter().filter(|level| level.low + ROUNDING >= holder.bytes).count();
            let lasts = is_half_or_more(held as u64, levels.len() as u64);
            if !restores
                || !lasts
                || lead.process.backwards < STEPS_OUTLIVED
                || reads.iter().any(|read| read.scope() != last.scope())
            {
                return None;
            }
            let ((statement, patch), edit) =
                (release::attribute(case, holder, &reads)?, format!("{} = None", last.text()));
            let release = Release { statement: edit, after_line: Some(statement.last_line()), is_del: false };
            let evidence = |extent| {
                Evidence::StaleReference(StaleReference::Checkpoint { extent, attribute: name, release })
            };
            let lines = vec![Line::of(case, last, Label::LastUsed)];
            Some(Finding { patch, ..leak.finding(case, Some(holder), lines, evidence) })
        };
    leak::held(case, is_kept).iter().filter(|leak| leak.bytes >= WORTH_AN_ALARM).filter_map(finding).collect()
}

/// A census reaches a weight through a graph only if no module has it any more.
fn weights_in_graphs<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let is_orphan = |site: &Site, holder: &Holder| {
        site.role == Role::Parameter
            && has_graph(&holder.path)
            && (holder.at_failure || holder.sightings >= CENSUSES_TO_LAST)
    };
    let finding = |leak: &Leak<'a>| {
        let holder = leak.holder(|_| true)?;
        let output = first_container(&holder.path);
        let retainer = leak.retainer(case, Some(holder));
        let bindings = retainer
            .iter()
            .flat_map(|retainer| retainer.uses())
            .filter(|(_, usage)| matches!(usage, Use::Bound));
        let bindings = bindings
            .filter_map(|(binding, _)| binding.statement()?.assignment())
            .filter(|&(_, value)| !Cut::Detach.is_needless_for(value));
        let made = bindings.map(|(_, value)| Line::of(case, value, Label::GraphKept)).take(1).collect();
        let evidence = |extent| Evidence::StaleReference(StaleReference::Weights { extent, output });
        Some(leak.finding(case, Some(holder), made, evidence))
    };
    leak::held(case, is_orphan)
        .iter()
        .filter(|leak| leak.bytes >= WORTH_AN_ALARM)
        .filter_map(finding)
        .collect()
}
