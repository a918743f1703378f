//! The change in each device's peak, and for the one that changed most, by role and by line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Category, Device, DeviceReport, LineUse, Location, Report, Role, Row};
use serde::Serialize;

use crate::diff::{Change, lines};

/// Named as in the run after.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceChange {
    pub device: Device,
    pub node: Option<u32>,
    #[serde(flatten)]
    pub change: Change,
}

#[derive(Clone, Debug, Serialize)]
pub struct RoleChange {
    pub category: Category,
    /// For tensors.
    pub role: Option<Role>,
    /// For a library.
    pub name: Option<String>,
    #[serde(flatten)]
    pub change: Change,
}

/// With neither location, it is all that has no line, or none that both reports name.
#[derive(Clone, Debug, Serialize)]
pub struct LineChange {
    pub before: Option<Location>,
    pub after: Option<Location>,
    #[serde(flatten)]
    pub change: Change,
}

impl DeviceChange {
    pub fn name(&self) -> String {
        self.node.map_or(self.device.to_string(), |node| format!("{} of node {node}", self.device))
    }
}

#[derive(Default)]
pub(crate) struct Peaks {
    pub devices: Vec<DeviceChange>,
    pub roles: Vec<RoleChange>,
    pub lines: Vec<LineChange>,
}

type Side<'a> = Option<&'a DeviceReport>;

/// Neighbours come and go on a shared GPU, and must not fail a build.
fn own_rows(device: Side<'_>) -> impl Iterator<Item = &Row> {
    device.into_iter().flat_map(|device| device.jobs_peak().own_rows())
}

fn sum(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

fn own_bytes(device: Side) -> u64 {
    sum(own_rows(device).map(|row| row.bytes))
}

/// By their order, since a scheduler hands out other indices each time.
fn pairs<'a>(before: &'a Report, after: &'a Report, on_cpu: bool) -> Vec<[Side<'a>; 2]> {
    let of = |report: &'a Report| -> Vec<Side> {
        report.devices.iter().filter(|device| (device.device == Device::Cpu) == on_cpu).map(Some).collect()
    };
    let (before, after) = (of(before), of(after));
    if before.len() == after.len() {
        return before.into_iter().zip(after).map(Into::into).collect();
    }
    vec![[before, after].map(|side| side.into_iter().max_by_key(|&device| own_bytes(device)).flatten())]
}

pub(crate) fn compare(before: &Report, after: &Report) -> Peaks {
    let change = |[before, after]: [Side; 2]| Change::new(own_bytes(before), own_bytes(after));
    let mut all = Vec::new();
    for on_cpu in [false, true] {
        let mut pairs = pairs(before, after, on_cpu);
        pairs.sort_by_key(|&pair| {
            Reverse((change(pair).change_bytes.unsigned_abs(), change(pair).after_bytes))
        });
        all.append(&mut pairs);
    }
    let Some(&first) = all.first() else { return Peaks::default() };
    let device = |pair: [Side; 2]| {
        pair[1].or(pair[0]).map(|named| DeviceChange {
            device: named.device,
            node: named.node,
            change: change(pair),
        })
    };
    Peaks {
        devices: all.into_iter().filter_map(device).collect(),
        roles: roles(first),
        lines: by_line(first, change(first)),
    }
}

fn roles(sides: [Side; 2]) -> Vec<RoleChange> {
    let mut sums = BTreeMap::<_, [u64; 2]>::new();
    for (side, row) in (0..2).flat_map(|side| own_rows(sides[side]).map(move |row| (side, row))) {
        let name = row.name.as_ref().filter(|_| row.category == Category::Library);
        let rest = row.bytes.saturating_sub(sum(row.lines.iter().map(|line| line.bytes)));
        for (role, bytes) in row.lines.iter().map(|line| (Some(line.role), line.bytes)).chain([(None, rest)])
        {
            let total = &mut sums.entry((row.category, role, name)).or_default()[side];
            *total = total.saturating_add(bytes);
        }
    }
    let mut roles: Vec<RoleChange> = (sums.into_iter().filter(|(_, bytes)| *bytes != [0, 0]))
        .map(|((category, role, name), [before, after])| RoleChange {
            category,
            role,
            name: name.cloned(),
            change: Change::new(before, after),
        })
        .collect();
    roles.sort_by_key(|role| Reverse(role.change.change_bytes.unsigned_abs()));
    roles
}

/// A report names only its largest lines.
struct Named<'a> {
    lines: Vec<(&'a Location, u64)>,
    /// The most that a line can hold and go unnamed.
    unnamed: u64,
}

fn named(device: Side<'_>) -> Named<'_> {
    let mut lines = BTreeMap::<_, (&Location, u64)>::new();
    let mut unnamed = 0u64;
    for row in own_rows(device) {
        for (at, bytes) in row.lines.iter().filter_map(|line| Some((line.location.as_ref()?, line.bytes))) {
            let total = &mut lines.entry((&at.file, at.line)).or_insert((at, 0)).1;
            *total = total.saturating_add(bytes);
        }
        let (with, without): (Vec<&LineUse>, Vec<_>) =
            row.lines.iter().partition(|line| line.location.is_some());
        let smallest = with.iter().map(|line| line.bytes).min().unwrap_or(0);
        unnamed = unnamed.saturating_add(smallest.min(sum(without.iter().map(|line| line.bytes))));
    }
    Named { lines: lines.into_values().collect(), unnamed }
}

fn by_line(sides: [Side; 2], whole: Change) -> Vec<LineChange> {
    let [before, after] = sides.map(named);
    let [old, new] = [&before, &after].map(|side| side.lines.iter().map(|&(at, _)| at).collect::<Vec<_>>());
    let mut added: Vec<_> = after.lines.iter().map(Some).collect();
    let mut pairs: Vec<_> = (before.lines.iter().zip(lines::pair(&old, &new)))
        .map(|(line, partner)| (Some(line), partner.and_then(|index| added[index].take())))
        .collect();
    pairs.extend(added.into_iter().flatten().map(|line| (None, Some(line))));
    // A line that has only crossed the edge of what a report names has not come or gone.
    pairs.retain(|pair| match *pair {
        (Some(&(_, bytes)), None) => bytes > after.unnamed,
        (None, Some(&(_, bytes))) => bytes > before.unnamed,
        _ => true,
    });
    let bytes = |line: Option<&(&Location, u64)>| line.map_or(0, |&(_, bytes)| bytes);
    let place = |line: Option<&(&Location, u64)>| line.map(|&(at, _)| at.clone());
    let mut changes: Vec<LineChange> = (pairs.into_iter())
        .map(|(old, new)| LineChange {
            before: place(old),
            after: place(new),
            change: Change::new(bytes(old), bytes(new)),
        })
        .collect();
    let rest = |whole: u64, of: fn(&Change) -> u64| {
        whole.saturating_sub(sum(changes.iter().map(|line| of(&line.change))))
    };
    let rest =
        Change::new(rest(whole.before_bytes, |c| c.before_bytes), rest(whole.after_bytes, |c| c.after_bytes));
    changes.extend((rest != Change::default()).then_some(LineChange {
        before: None,
        after: None,
        change: rest,
    }));
    changes.sort_by_key(|line| Reverse(line.change.change_bytes.unsigned_abs()));
    changes
}
