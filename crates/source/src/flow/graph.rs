//! The constraint graph of an inclusion-based (Andersen) points-to analysis, and its solver.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::library::{Library, Link, Operation};
use crate::Node;

/// A program that needs more work than this gets no answers. It is about a second.
const MOST_STEPS: u64 = 4_000_000;

/// Something that holds values: an expression, a variable, an attribute, or the items of a container.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cell(usize);

/// All the objects of one kind. A number is an index into the graph's table for that kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Value {
    None,
    Number,
    Text,
    /// The result of a known operation.
    Data {
        class: DataClass,
        is_scalar: bool,
    },
    /// Anything that comes from code which was not analysed.
    Foreign,
    /// A library's module, function or object, by its name.
    Imported(usize),
    Layer(Option<Operation>),
    Container(usize),
    Function(usize),
    /// A function whose first parameter has been bound.
    Method(usize),
    Class(usize),
    Instance(usize),
    /// One of the user's modules or packages, by its name.
    Module(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum DataClass {
    Tensor,
    Array,
    /// A tuple of tensors.
    Several,
    Unknown,
}

impl Value {
    pub fn is_foreign(self) -> bool {
        matches!(self, Value::Foreign | Value::Imported(_) | Value::Layer(_))
    }

    pub fn may_be_tensor(self) -> bool {
        self.is_foreign() || matches!(self, Value::Data { .. })
    }
}

/// Something that is done with a value, other than computing with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Usage {
    /// It goes to code that was not analysed, or its identity matters.
    Escapes,
    /// It goes to a model that was not analysed.
    Run,
    /// `print`, `str` or `repr`.
    Shown,
    /// `format` with no specification, which for a scalar gives only the number.
    Formatted,
    Saved,
    /// It is changed in place.
    Written,
    /// It meets what may be another tensor in one operation.
    Combined,
    /// An attribute that tensors do not have is read from it.
    Attribute,
    /// A model or an optimizer copies its tensors.
    Restored,
    /// It goes to the method that does so, of an object whose class is not known.
    RestoredByUnknown,
}

/// Where a tensor first appears in the user's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A known operation made it, so nothing else refers to it.
    New,
    /// A library returned it.
    Returned,
    /// A library passed it in, or may have stored it there.
    Given,
}

type Watcher<'a> = Rc<dyn Fn(&mut Graph<'a>, Value) + 'a>;

#[derive(Default)]
pub struct CellData<'a> {
    pub values: Vec<Value>,
    pub successors: Vec<(Cell, Link)>,
    /// The cells whose memory this one may share.
    pub aliased: Vec<Cell>,
    /// The tensors that this one is written into.
    pub written_into: Vec<(Cell, Node<'a>)>,
    pub uses: Vec<(Usage, Node<'a>)>,
    pub origins: Vec<(Origin, Node<'a>)>,
}

pub struct Cells<'a>(Vec<CellData<'a>>);

impl<'a> Cells<'a> {
    pub fn iter(&self) -> impl Iterator<Item = (Cell, &CellData<'a>)> {
        self.0.iter().enumerate().map(|(index, data)| (Cell(index), data))
    }
}

impl<'a> std::ops::Index<Cell> for Cells<'a> {
    type Output = CellData<'a>;

    fn index(&self, cell: Cell) -> &CellData<'a> {
        &self.0[cell.0]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    Position(usize),
    Text(&'a str),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    /// A list, a deque, a queue or an iterator.
    Sequence,
    Tuple,
    Set,
    Dict,
    /// See [`super::Effect::Pipeline`]. It has this many members at known positions.
    Pipeline(usize),
}

pub struct Container<'a> {
    pub shape: Shape,
    pub all: Cell,
    /// What was stored under a key that is not known.
    pub unkeyed: Cell,
    pub keyed: FxHashMap<Key<'a>, Cell>,
    pub keys: Cell,
}

pub struct Function<'a> {
    pub node: Node<'a>,
    pub parameters: Vec<(&'a str, Cell)>,
    /// How many of the parameters can be given by position.
    pub positional: usize,
    /// The containers of `*args` and `**kwargs`.
    pub rest: [Option<usize>; 2],
    pub result: Cell,
    pub binding: Binding,
    pub is_called: bool,
    /// A decorator that is not known stands between it and its callers.
    pub is_wrapped: bool,
}

/// What a function's first parameter is given when it is looked up on an instance.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    Nothing,
    Instance,
    Class,
    Property,
}

pub struct Class<'a> {
    pub node: Node<'a>,
    pub bases: Cell,
    pub methods: FxHashMap<&'a str, Vec<usize>>,
    pub variables: FxHashMap<&'a str, Cell>,
    /// Those of its instances.
    pub attributes: FxHashMap<&'a str, Cell>,
    /// Present for a dataclass.
    pub fields: Option<Vec<&'a str>>,
    /// Where an instance first went to code that was not analysed.
    pub escaped: Option<Node<'a>>,
    /// A library has an instance, and may call its methods or hand it back.
    pub is_exposed: bool,
    /// It has a property or a special method, which runs with no call in the source.
    pub has_implicit_methods: bool,
}

/// What a call may run.
#[derive(Clone, Copy, PartialEq)]
pub enum Callee<'a> {
    /// An [`Operation`], or a built-in function that changes nothing.
    Pure,
    /// A method that changes a container.
    Mutator,
    Function(Node<'a>),
    Other,
}

pub struct Graph<'a> {
    pub library: Rc<dyn Library + 'a>,
    pub cells: Cells<'a>,
    /// By cell.
    watchers: Vec<Vec<Watcher<'a>>>,
    pub containers: Vec<Container<'a>>,
    pub functions: Vec<Function<'a>>,
    pub classes: Vec<Class<'a>>,
    /// The globals of each of the user's modules, by the module's name.
    pub globals: FxHashMap<&'a str, FxHashMap<&'a str, Cell>>,
    /// The attributes that the user's code assigns, on whatever object.
    pub assigned_attributes: FxHashSet<&'a str>,
    /// By name: what exposed instances have in that attribute, and what may be put there from outside.
    pub exposed_attributes: FxHashMap<&'a str, [Cell; 2]>,
    pub expressions: FxHashMap<usize, Cell>,
    pub callees: FxHashMap<usize, Vec<Callee<'a>>>,
    /// The analysis gave up, so the graph is incomplete.
    pub is_abandoned: bool,
    /// Where the script's globals can be reached from another module, or by a computed name.
    pub reaches_script: Option<Node<'a>>,
    pub names: Vec<Rc<str>>,
    name_numbers: FxHashMap<Rc<str>, usize>,
    members: FxHashSet<(Cell, Value)>,
    links: FxHashSet<(Cell, Cell, Link)>,
    sites: FxHashMap<(usize, Shape), usize>,
    done: FxHashSet<(&'static str, usize, Value)>,
    pending: VecDeque<(Watcher<'a>, Value)>,
    steps: u64,
}

impl<'a> Graph<'a> {
    pub fn new(library: Rc<dyn Library + 'a>) -> Graph<'a> {
        Graph {
            library,
            cells: Cells(Vec::new()),
            watchers: Vec::new(),
            containers: Vec::new(),
            functions: Vec::new(),
            classes: Vec::new(),
            globals: FxHashMap::default(),
            assigned_attributes: FxHashSet::default(),
            exposed_attributes: FxHashMap::default(),
            expressions: FxHashMap::default(),
            callees: FxHashMap::default(),
            is_abandoned: false,
            reaches_script: None,
            names: Vec::new(),
            name_numbers: FxHashMap::default(),
            members: FxHashSet::default(),
            links: FxHashSet::default(),
            sites: FxHashMap::default(),
            done: FxHashSet::default(),
            pending: VecDeque::new(),
            steps: 0,
        }
    }

    pub fn cell(&mut self) -> Cell {
        self.cells.0.push(CellData::default());
        self.watchers.push(Vec::new());
        Cell(self.watchers.len() - 1)
    }

    pub fn cell_of(&mut self, value: Value) -> Cell {
        let cell = self.cell();
        self.add(cell, value);
        cell
    }

    pub fn intern(&mut self, name: &str) -> usize {
        if let Some(&number) = self.name_numbers.get(name) {
            return number;
        }
        self.names.push(name.into());
        self.name_numbers.insert(name.into(), self.names.len() - 1);
        self.names.len() - 1
    }

    pub fn name(&self, number: usize) -> Rc<str> {
        self.names[number].clone()
    }

    /// True the first time that it is asked. It ends the recursion through values that contain themselves.
    pub fn is_first(&mut self, task: &'static str, place: usize, value: Value) -> bool {
        self.done.insert((task, place, value))
    }

    pub fn add(&mut self, cell: Cell, value: Value) {
        let mut targets = vec![cell];
        while let Some(cell) = targets.pop() {
            self.steps += 1;
            if self.members.insert((cell, value)) {
                let data = &mut self.cells.0[cell.0];
                data.values.push(value);
                self.pending.extend(self.watchers[cell.0].iter().map(|watcher| (watcher.clone(), value)));
                let copies = data.successors.iter().filter(|&&(_, link)| link == Link::Same);
                targets.extend(copies.map(|&(next, _)| next));
            }
        }
    }

    /// Adds a value that may be a tensor, and that appears here first.
    pub fn originate(&mut self, cell: Cell, value: Value, origin: Origin, node: Node<'a>) {
        let origins = &mut self.cells.0[cell.0].origins;
        if origins.iter().all(|&(known, _)| known != origin) {
            origins.push((origin, node));
        }
        self.add(cell, value);
    }

    pub fn give_foreign(&mut self, cell: Cell, node: Node<'a>) {
        self.originate(cell, Value::Foreign, Origin::Given, node);
    }

    pub fn link(&mut self, from: Cell, to: Cell, link: Link) {
        if from == to || !self.links.insert((from, to, link)) {
            return;
        }
        self.cells.0[from.0].successors.push((to, link));
        self.cells.0[to.0].aliased.extend(link.shares_memory().then_some(from));
        if link == Link::Same {
            self.cells.0[from.0].values.clone().into_iter().for_each(|value| self.add(to, value));
        }
    }

    pub fn copy(&mut self, from: Cell, to: Cell) {
        self.link(from, to, Link::Same);
    }

    /// Calls `watcher` with each value that the cell has, or ever gets.
    pub fn watch(&mut self, cell: Cell, watcher: impl Fn(&mut Graph<'a>, Value) + 'a) {
        let watcher: Watcher = Rc::new(watcher);
        self.pending.extend(self.cells[cell].values.iter().map(|&value| (watcher.clone(), value)));
        self.watchers[cell.0].push(watcher);
    }

    /// Notes a use of the cell's own values, and not of what they contain.
    pub fn note(&mut self, cell: Cell, usage: Usage, node: Node<'a>) {
        let uses = &mut self.cells.0[cell.0].uses;
        if uses.last() != Some(&(usage, node)) {
            uses.push((usage, node));
        }
    }

    /// Notes that `source` is written into the tensor `target`.
    pub fn write(&mut self, target: Cell, source: Cell, node: Node<'a>) {
        self.note(target, Usage::Written, node);
        self.cells.0[source.0].written_into.push((target, node));
    }

    pub fn note_callee(&mut self, call: Node<'a>, callee: Callee<'a>) {
        let known = self.callees.entry(call.id()).or_default();
        known.extend((!known.contains(&callee)).then_some(callee));
    }

    /// The container of this shape that an expression makes. All that it ever makes are one.
    pub fn container(&mut self, node: Node, shape: Shape) -> usize {
        if let Some(&container) = self.sites.get(&(node.id(), shape)) {
            return container;
        }
        let [all, unkeyed, keys] = [(); 3].map(|()| self.cell());
        self.copy(unkeyed, all);
        self.containers.push(Container { shape, all, unkeyed, keyed: FxHashMap::default(), keys });
        self.sites.insert((node.id(), shape), self.containers.len() - 1);
        self.containers.len() - 1
    }

    pub fn solve(&mut self) {
        while let Some((watcher, value)) = self.pending.pop_front() {
            self.steps += 1;
            if self.steps > MOST_STEPS {
                self.is_abandoned = true;
                return self.pending.clear();
            }
            watcher(self, value);
        }
    }
}
