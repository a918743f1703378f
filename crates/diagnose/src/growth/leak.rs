//! Memory that has one cause, and what every finding about a leak has in common.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use vramscope_ledger::{Heap, Holder, Process, Site};
use vramscope_libraries::{Container, Sighting};
use vramscope_report::{Device, KIB, Percent, Severity};
use vramscope_wire::census::{Path, Root};

use super::rate;
use super::trend::{Course, Trend};
use crate::case::{Case, alarm_if};
use crate::finding::{Doubt, Finding};
use crate::holders::{first_entry, held_by, names_on};
use crate::kinds::Evidence;
use crate::lines::{Label, Line, in_order};
use crate::paths::{first_container, has_graph, starts_in_passing};
use crate::retainer::Retainer;
use crate::thresholds::is_most;

/// The latest block or two are usually still in a loop variable, which is not the holder.
pub const IN_LOOP_VARIABLES: u64 = 2;
const WORTH_A_NOTE: u64 = 256 * KIB;
/// A line with no known holder joins the leak of a line that has one, if that line is this share of its size.
const COMPARABLE: Percent = Percent(25.0);
/// A line is shown beside the largest if it is at least this share of its size.
const WORTH_SHOWING: Percent = Percent(12.5);
const OTHERS_SHOWN: usize = 2;

/// One line's part in a leak.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub process: &'a Process,
    pub heap: &'a Heap,
    pub site: &'a Site,
    pub holder: Option<&'a Holder>,
    pub bytes: u64,
    /// Absent for memory that is wrongly held, but was not growing at the end.
    pub trend: Option<Trend<'a>>,
}

impl<'a> Part<'a> {
    /// All that a census found in this holder.
    pub fn held(process: &'a Process, heap: &'a Heap, site: &'a Site, holder: &'a Holder) -> Part<'a> {
        Part { process, heap, site, holder: Some(holder), bytes: holder.bytes, trend: None }
    }

    /// The library's container that holds it, with that container's number.
    pub fn container(&self, case: &Case) -> Option<(usize, &'static Container)> {
        let code = &case.ledger.code;
        let places = code.places(self.site.stack);
        let sighting = Sighting {
            installed: code.installed(),
            path: self.holder.map(|holder| &*holder.path),
            frames: places.filter_map(|it| Some((it.class.installed_path(it.file)?, it.function))).collect(),
            // With `queue.Queue` in the source too, the class may be either.
            is_users_class: &|class| case.defines_class(class) && case.attributes(class).is_empty(),
            imports: &|package, class| case.sources.values().any(|source| source.takes_from(package, class)),
        };
        sighting.container()
    }

    /// What its holder had when an attach began to count. Its own line may have made the last of that.
    fn earlier(&self) -> Option<u64> {
        self.process.earlier.as_ref()?;
        Some(self.holder?.earlier + self.trend?.start.bytes)
    }

    /// Whether the two grew at the same time.
    fn is_beside(&self, other: &Part) -> bool {
        self.trend.zip(other.trend).is_none_or(|(one, other)| one.overlaps(&other))
    }

    /// A census sees one block's shape, which stands for the rest only if all are of one size.
    fn shape(&self) -> Option<&'a String> {
        let is_uniform = self.site.smallest_block == self.site.largest_block;
        self.holder.filter(|holder| is_uniform && holder.viewed == holder.bytes)?.shape.as_ref()
    }
}

/// Memory that has one cause.
pub struct Leak<'a> {
    /// Those on the device where there is most, largest first.
    pub parts: Vec<Part<'a>>,
    /// Every process that shows it, on any device.
    pub processes: Vec<&'a Process>,
    pub device: Device,
    pub bytes: u64,
    /// What its parts add up to. The rest is what their holders had before an attach.
    pub recorded: u64,
    /// What it takes on each of the other devices.
    bytes_elsewhere: BTreeMap<Device, u64>,
}

/// The evidence that every kind of leak has.
pub struct Extent<'a> {
    /// The processes that show it on the finding's device, and those that show it on another.
    pub here: Vec<&'a Process>,
    pub elsewhere: Vec<&'a Process>,
    /// What was there before an attach, and whether all of that was counted.
    pub earlier: Option<(u64, bool)>,
    /// Why a census would have named no holder. Absent for a snapshot, which has no censuses.
    pub unseen: Option<Unseen>,
}

#[derive(Clone, Copy)]
pub enum Unseen {
    BeyondPython,
    CensusWasPartial,
    RunTooShort,
}

/// What the parts of one leak have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Library(usize),
    /// The path as far as the user's container. Its keys, and what its items are made of, do not count.
    Container(String),
}

fn cause(case: &Case, part: &Part) -> Option<Cause> {
    if let Some((number, Container { cure: Some(_), .. })) = part.container(case) {
        return Some(Cause::Library(number));
    }
    let path = &part.holder.filter(|holder| !starts_in_passing(&holder.path))?.path;
    if let Root::Garbage { class, .. } = &path.root {
        return Some(Cause::Container(class.clone()));
    }
    let before = &path.steps[..names_on(path).first().map_or(0, |name| name.steps)];
    let steps = before[..first_entry(before).unwrap_or(before.len())].into();
    Some(Cause::Container(first_container(&Path { root: path.root.clone(), steps })))
}

pub fn group<'a>(case: &Case<'a>, mut parts: Vec<Part<'a>>) -> Vec<Leak<'a>> {
    parts.sort_by_key(|part| Reverse(part.bytes));
    let causes: Vec<Option<Cause>> = parts.iter().map(|part| cause(case, part)).collect();
    let mut groups = BTreeMap::<(bool, Option<&Cause>), Vec<Part>>::new();
    for (part, own) in parts.iter().zip(&causes) {
        // What a census missed of a graph, or saw too early, goes with the rest of that process's leak.
        let is_comparable = |other: &Part| {
            part.is_beside(other)
                && std::ptr::eq(other.heap, part.heap)
                && COMPARABLE.is_reached(other.bytes, part.bytes)
        };
        let traced = || {
            parts
                .iter()
                .zip(&causes)
                .find_map(|(other, cause)| cause.as_ref().filter(|_| is_comparable(other)))
        };
        groups.entry((part.site.sent > 0, own.as_ref().or_else(traced))).or_default().push(*part);
    }
    let leaks = groups.into_values().filter_map(|parts| gather(case, parts));
    leaks.filter(|leak| leak.bytes >= WORTH_A_NOTE).collect()
}

/// Memory that its holder alone shows to be wrongly held, whether or not it grows.
pub fn held<'a>(case: &Case<'a>, test: impl Fn(&Site, &Holder) -> bool) -> Vec<Leak<'a>> {
    let is_named = |holder: &&Holder| {
        !matches!(holder.path.root, Root::Garbage { .. } | Root::Unnamed { .. } | Root::Autograd(_))
            && (holder.usage.is_none() || has_graph(&holder.path))
    };
    let mut parts = Vec::new();
    for (process, heap) in case.tensor_heaps() {
        for site in &heap.sites {
            let mut holders =
                site.holders.iter().filter(is_named).filter(|holder| test(site, holder)).peekable();
            let Some(&first) = holders.peek() else { continue };
            // A dict's entries are held in ways that differ only by their keys.
            let bytes = holders.filter(|other| other.time == first.time).map(|other| other.bytes).sum();
            parts.push(Part { bytes, ..Part::held(process, heap, site, first) });
        }
    }
    group(case, parts)
}

/// Makes one leak of these parts, which come largest first.
fn gather<'a>(case: &Case<'a>, mut parts: Vec<Part<'a>>) -> Option<Leak<'a>> {
    // Parts that add up to more than the heap ever held were there at different times, and the largest speaks for them.
    let mut in_heaps = BTreeMap::<*const Heap, (Part, u64)>::new();
    for part in &parts {
        in_heaps.entry(part.heap).or_insert((*part, 0)).1 += part.bytes;
    }
    parts.retain(|part| {
        let (largest, sum) = &in_heaps[&std::ptr::from_ref(part.heap)];
        *sum <= part.heap.peak || part.is_beside(largest)
    });
    let mut by_device = BTreeMap::<Device, u64>::new();
    for part in &parts {
        *by_device.entry(case.device(part.heap)).or_default() += part.bytes;
    }
    let (&device, &recorded) = by_device.iter().max_by_key(|&(device, bytes)| (bytes, Reverse(device)))?;
    by_device.remove(&device);
    let processes: BTreeMap<_, _> = parts.iter().map(|part| (part.process.id, part.process)).collect();
    parts.retain(|part| case.device(part.heap) == device);
    parts.sort_by_key(|part| Reverse(part.bytes));
    let earlier: u64 = parts.iter().filter_map(Part::earlier).sum();
    Some(Leak {
        parts,
        processes: processes.into_values().collect(),
        device,
        bytes: recorded + earlier,
        recorded,
        bytes_elsewhere: by_device,
    })
}

impl<'a> Leak<'a> {
    /// What a container of `bound` items would hold, if each rise added one item.
    pub fn bytes_when_full(&self, rises: u64, bound: u64) -> u64 {
        (self.recorded / (rises + 1)).saturating_mul(bound)
    }

    pub fn lead(&self) -> &Part<'a> {
        &self.parts[0]
    }

    /// The share of its bytes that are in parts that pass `test`.
    pub fn share(&self, test: impl Fn(&Part) -> bool) -> f64 {
        self.parts.iter().filter(|part| test(part)).map(|part| part.bytes).sum::<u64>() as f64
            / self.recorded as f64
    }

    /// Whether most of its bytes are in parts that pass `test`.
    pub fn is_mostly(&self, test: impl Fn(&Part) -> bool) -> bool {
        is_most(self.parts.iter().filter(|part| test(part)).map(|part| part.bytes).sum(), self.recorded)
    }

    /// What keeps it in the user's code: by this holder, or by the source alone if no census looked.
    pub fn retainer(&self, case: &'a Case, holder: Option<&'a Holder>) -> Option<Retainer<'a>> {
        match holder {
            Some(holder) => {
                Some(Retainer::on(case, &holder.path)?.or_its_source(case, self.lead().site.stack))
            }
            None => Retainer::from_source(case, self.lead().site.stack).filter(|_| !self.is_beyond_python()),
        }
    }

    /// The holder of its largest part that has one whose path passes `test`.
    pub fn holder(&self, test: impl Fn(&Path) -> bool) -> Option<&'a Holder> {
        let holders = self.parts.iter().filter_map(|part| part.holder).filter(|holder| test(&holder.path));
        holders.min_by_key(|holder| starts_in_passing(&holder.path))
    }

    /// A whole census looked for it, and no Python object held it.
    pub fn is_beyond_python(&self) -> bool {
        self.is_mostly(|part| {
            part.holder.is_none() && part.site.untraced > IN_LOOP_VARIABLES * part.site.largest_block
        }) || self.lead().process.backward_sites.values().any(|site| site.create_graph && site.accumulates)
    }

    /// What every kind has. `evidence` completes it.
    pub(crate) fn finding(
        &self,
        case: &'a Case<'a>,
        holder: Option<&Holder>,
        keeping: Vec<Line<'a>>,
        evidence: impl FnOnce(Extent<'a>) -> Evidence<'a>,
    ) -> Finding<'a> {
        let Part { process, heap, site, trend, .. } = *self.lead();
        let trend = trend.filter(|trend| trend.course == Course::Growing);
        let established = self.is_mostly(|part| part.trend.is_none_or(|trend| trend.established));
        let worst = if trend.is_some() { Severity::Error } else { Severity::Warning };
        let others =
            self.parts[1..].iter().filter(|part| WORTH_SHOWING.is_reached(part.bytes, self.lead().bytes));
        let lines = [self.line_of(case, self.lead())]
            .into_iter()
            .chain(keeping.into_iter().map(Some))
            .chain(others.take(OTHERS_SHOWN).map(|part| self.line_of(case, part)))
            .chain([Line::caller(case, site.stack)]);
        let severity = alarm_if(established, self.bytes, worst);
        Finding {
            bytes: Some(self.bytes),
            bytes_elsewhere: self.bytes_elsewhere.clone(),
            saves_bytes: Some(self.bytes),
            processes: self.processes.clone(),
            holder: holder.map(|holder| held_by(case, holder)),
            lines: in_order(lines),
            growth: trend.map(|trend| rate::of(case, process, heap, &trend, self.recorded)),
            doubt: (!established).then_some(Doubt::GrewBriefly),
            ..Finding::new(case, evidence(self.extent(case, holder)), severity, self.device)
        }
    }

    fn extent(&self, case: &Case, holder: Option<&Holder>) -> Extent<'a> {
        let process = self.lead().process;
        let is_here = |it: &&Process| self.parts.iter().any(|part| part.process.id == it.id);
        let (here, elsewhere) = self.processes.iter().copied().partition(is_here);
        let is_whole = process.earlier.as_ref().is_some_and(|earlier| earlier.is_whole);
        let unseen = (holder.is_none() && case.ledger.job.is_some()).then(|| match () {
            _ if self.is_beyond_python() => Unseen::BeyondPython,
            _ if process.census.latest_is_partial => Unseen::CensusWasPartial,
            _ => Unseen::RunTooShort,
        });
        let earlier = (self.bytes > self.recorded).then(|| (self.bytes - self.recorded, is_whole));
        Extent { here, elsewhere, earlier, unseen }
    }

    /// The line that allocates a part, with all that the leak has from that line.
    fn line_of(&self, case: &Case<'a>, part: &Part<'a>) -> Option<Line<'a>> {
        let line =
            |part: &Part| case.ledger.code.blame(part.site.stack).map(|place| (place.file, place.line));
        let on_this_line = || self.parts.iter().filter(|other| line(other) == line(part));
        let bytes: u64 = on_this_line().map(|part| part.bytes).sum();
        let block = part.site.largest_block.max(1);
        let shape = part.shape().filter(|_| on_this_line().all(|other| other.shape() == part.shape()));
        let blocks = shape.map(|shape| ((bytes + block / 2) / block, shape.as_str()));
        Line::blamed(
            case,
            part.site.stack,
            Label::Leaks { bytes, blocks, in_backward: part.site.in_backward },
        )
    }
}
