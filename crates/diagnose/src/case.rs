//! A ledger, with the helpers that every check needs.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use vramscope_ledger::{Heap, HeapKind, Holder, Ledger, Place, Process, Stack};
use vramscope_report::{Device, Severity};
use vramscope_source::{Call, Form, Node, Source};

use crate::program::Program;
use crate::thresholds::WORTH_AN_ALARM;

pub struct Case<'a> {
    pub ledger: &'a Ledger,
    /// The user's own files.
    pub sources: BTreeMap<&'a str, Rc<Source>>,
    /// Worked out at the first edit.
    pub(crate) program: OnceCell<Option<Program>>,
    /// Absent where the job has only one.
    pub node: Option<&'a vramscope_report::Node>,
}

impl<'a> Case<'a> {
    pub fn new(ledger: &'a Ledger, node: Option<&'a vramscope_report::Node>) -> Case<'a> {
        Case {
            ledger,
            node,
            program: OnceCell::new(),
            sources: ledger
                .code
                .users_files()
                .map(|(file, text)| (file, Source::parse(text).into()))
                .collect(),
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

    pub fn file_of(&self, node: Node) -> &'a str {
        let found = self.sources.iter().find(|(_, source)| std::ptr::eq(source.as_ref(), node.source));
        found.map_or("", |(file, _)| file)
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

pub fn alarm_if(alarming: bool, bytes: u64, severity: Severity) -> Severity {
    if alarming && bytes >= WORTH_AN_ALARM { severity } else { Severity::Note }
}
