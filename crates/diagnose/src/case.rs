//! A ledger, with the helpers that every check needs.

use std::collections::BTreeMap;

use vramscope_ledger::{Heap, HeapKind, Holder, Ledger, Place, Process, Stack, Title};
use vramscope_report::{Count, Device, Location, Severity};
use vramscope_source::{Call, Form, Node, Source};

use crate::thresholds::WORTH_AN_ALARM;

const NAMES_SPELLED_OUT: usize = 4;
const RANKS_SPELLED_OUT: usize = 8;

pub struct Case<'a> {
    pub ledger: &'a Ledger,
    /// The user's own files.
    pub sources: BTreeMap<&'a str, Source>,
}

impl<'a> Case<'a> {
    pub fn new(ledger: &'a Ledger) -> Case<'a> {
        Case {
            ledger,
            sources: ledger.code.users_files().map(|(file, text)| (file, Source::parse(text))).collect(),
        }
    }

    /// Every process's CPU and GPU tensors.
    pub fn tensor_heaps(&self) -> impl Iterator<Item = (&'a Process, &'a Heap)> + use<'a> {
        let heaps = |process: &'a Process| {
            process.heaps.iter().filter(|heap| heap.is_tensors()).map(move |heap| (process, heap))
        };
        self.ledger.processes.iter().flat_map(heaps)
    }

    pub fn device(&self, heap: &Heap) -> Device {
        self.ledger.device_of(heap).device
    }

    pub fn role(&self, process: &Process) -> String {
        match self.ledger.title_of(process) {
            Title::Main => "the main process".into(),
            Title::Launcher => "the launcher".into(),
            Title::Other(name) => name,
        }
    }

    /// Such as "ranks 1 and 2", or "5 loader workers".
    pub fn who(&self, processes: &[&Process]) -> String {
        let ranks: Option<Vec<u32>> = processes.iter().map(|process| self.ledger.rank_of(process)).collect();
        match (processes, ranks) {
            ([], _) => "no process".into(),
            ([process], _) => self.role(process),
            (_, Some(ranks)) if ranks.len() > RANKS_SPELLED_OUT => format!("{} ranks", ranks.len()),
            (_, Some(mut ranks)) => {
                ranks.sort();
                format!("ranks {}", listed(ranks.iter().map(u32::to_string)))
            }
            _ if processes.iter().all(|process| process.is_loader_worker()) => {
                format!("{} loader workers", processes.len())
            }
            _ if processes.len() > NAMES_SPELLED_OUT => format!("{} processes", processes.len()),
            _ if self.role(processes[0]) == self.role(processes[1]) => {
                format!("{} processes", processes.len())
            }
            _ => listed(processes.iter().map(|process| self.role(process))),
        }
    }

    /// " in rank 3", or nothing where the job has only one process that matters.
    pub fn in_whom(&self, processes: &[&Process]) -> String {
        if matches!(processes, [only] if self.ledger.title_of(only) == Title::Main) {
            String::new()
        } else {
            format!(" in {}", self.who(processes))
        }
    }

    pub fn at(&self, place: Place, label: impl Into<String>) -> Location {
        Location { label: Some(label.into()), ..self.ledger.code.location(place) }
    }

    pub fn blame(&self, stack: Stack, label: impl Into<String>) -> Option<Location> {
        self.ledger.code.blame(stack).map(|place| self.at(place, label))
    }

    /// The user's line that calls the one that a stack is blamed on.
    pub fn caller(&self, stack: Stack) -> Option<Location> {
        let mut users = self.ledger.code.places(stack).filter(|place| place.is_users);
        let inner = users.next()?;
        let outer = users.find(|outer| (outer.file, outer.line) != (inner.file, inner.line))?;
        let is_entry_point =
            self.sources.get(outer.file).is_some_and(|source| source.is_entry_point(outer.line));
        (!is_entry_point).then(|| self.at(outer, Location::CALLER))
    }

    pub fn file_of(&self, node: Node) -> &'a str {
        let found = self.sources.iter().find(|(_, source)| std::ptr::eq(*source, node.source));
        found.map_or("", |(file, _)| file)
    }

    /// The part of a node that is on its first line.
    pub fn span(&self, node: Node, label: impl Into<String>) -> Location {
        let (line, first) = node.source.position(node.bytes().start);
        let width = node.text().lines().next().unwrap_or_default().chars().count() as u32;
        let place = Place { file: self.file_of(node), line, function: node.function(), is_users: true };
        Location { columns: Some((first, first + width)), ..self.at(place, label) }
    }

    pub fn statement(&self, stack: Stack) -> Option<Node<'_>> {
        self.statement_on(self.ledger.code.blame(stack)?)
    }

    pub fn statement_on(&self, place: Place) -> Option<Node<'_>> {
        self.sources.get(place.file)?.statement_at(place.line)
    }

    /// The user's statements on a stack, innermost first.
    pub fn statements_on(&self, stack: Stack) -> impl Iterator<Item = Node<'_>> {
        self.ledger.code.places(stack).filter_map(|place| self.statement_on(place))
    }

    /// The user's calls of functions or methods of this name.
    pub fn calls(&self, name: &str) -> Vec<Call<'_>> {
        self.sources.values().flat_map(|source| source.calls(name)).collect()
    }

    /// The user's functions that a call may run. Calling an object of their own class runs one of its methods.
    pub fn callees<'n>(&'n self, call: Call<'n>) -> Vec<Node<'n>> {
        let named = |name: &str| self.sources.values().flat_map(|it| it.functions(name)).collect::<Vec<_>>();
        let Some(name) = call.name() else { return Vec::new() };
        let bindings = call.node.source.references(name).into_iter().filter_map(|reference| {
            reference.statement()?.assignment().filter(|(target, _)| *target == reference)
        });
        let classes: Vec<&str> = bindings
            .filter_map(|(_, value)| if let Form::Call(made) = value.form() { made.name() } else { None })
            .collect();
        let methods = [named("__call__"), named("forward")].concat().into_iter();
        methods
            .filter(|it| it.class().is_some_and(|class| classes.contains(&class)))
            .chain(named(name))
            .collect()
    }

    pub fn defines_class(&self, name: &str) -> bool {
        self.sources.values().any(|source| source.defines_class(name))
    }

    /// Every `object.name` in the user's files.
    pub fn attributes(&self, name: &str) -> Vec<Node<'_>> {
        let references = self.sources.values().flat_map(|source| source.references(name));
        references.filter(|reference| matches!(reference.form(), Form::Attribute(..))).collect()
    }

    /// The place of the one node, if there is just one.
    pub fn only<'n>(&self, nodes: impl IntoIterator<Item = Node<'n>>, label: &str) -> Option<Location> {
        let mut nodes = nodes.into_iter();
        nodes.next().filter(|_| nodes.next().is_none()).map(|node| self.span(node, label))
    }

    /// Whether a process ran to its end, so that nothing it had begun was still to be used.
    pub fn has_finished(&self, process: &Process) -> bool {
        self.ledger.exit_status == Some(0) && process.failures.is_empty()
    }
}

/// What holds most of the memory that a process has received.
pub fn imported_holder(process: &Process) -> Option<&Holder> {
    let heaps = process.heaps.iter().filter(|heap| matches!(heap.kind, HeapKind::Imported(_)));
    let holders = heaps.flat_map(|heap| &heap.sites).filter_map(|site| site.holders.first());
    holders.max_by_key(|holder| (holder.bytes, holder.time))
}

/// The first of each line, in order, the user's before a library's. A later one that marks a part of the line adds its label.
pub fn distinct(locations: impl IntoIterator<Item = Option<Location>>) -> Vec<Location> {
    let mut kept: Vec<Location> = Vec::new();
    for location in locations.into_iter().flatten() {
        match kept.iter_mut().find(|known| (&known.file, known.line) == (&location.file, location.line)) {
            Some(Location { label: Some(label), .. }) if location.columns.is_some() => {
                label.extend(location.label.iter().flat_map(|more| [", and ", more]))
            }
            Some(_) => (),
            None => kept.push(location),
        }
    }
    kept.sort_by_key(|location| vramscope_wire::files::is_library(&location.file));
    kept
}

/// Puts `new` among a finding's locations, after the first `kept` of them.
pub fn inserted(locations: &[Location], kept: usize, new: Option<Location>) -> Vec<Location> {
    let (first, rest) = locations.split_at(kept.min(locations.len()));
    distinct(first.iter().cloned().map(Some).chain([new]).chain(rest.iter().cloned().map(Some)))
}

pub fn pids(processes: &[&Process]) -> Vec<u32> {
    processes.iter().filter_map(|process| process.about.pid).collect()
}

pub fn alarm_if(alarming: bool, bytes: u64, severity: Severity) -> Severity {
    if alarming && bytes >= WORTH_AN_ALARM { severity } else { Severity::Note }
}

/// "a", "a and b", "a, b and c".
pub fn listed(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// "1 step", "1,200 steps".
pub fn counted(count: u64, noun: &str) -> String {
    let ending = if count == 1 {
        ""
    } else if noun.ends_with('s') {
        "es"
    } else {
        "s"
    };
    format!("{} {noun}{ending}", Count(count))
}
