//! Finds everything that a program may do with a value.
//!
//! This is a points-to analysis of all the user's files together. It ignores the order of statements, so its
//! answers hold on every path and for every input. It knows a closed list of Python's forms and built-in functions,
//! and the caller's [`Library`]. A value that meets anything else is reported as [`Usage::Escapes`].
//!
//! It assumes two things of installed code. That code reaches only what it is given, and does not search the
//! stack or the heap. And its arithmetic operators only compute.

mod attributes;
mod calls;
mod escapes;
mod expressions;
mod formats;
mod graph;
mod items;
mod library;
mod scopes;
mod standard;
mod statements;

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use self::graph::{Callee, Origin, Usage};
use self::graph::{Cell, Cells, Container, DataClass, Graph, Shape, Value};
pub use self::library::{Effect, Gives, Library, Link, ModelMethod, Operation};
use self::statements::Builder;
use crate::{Call, Node, Source};

/// One of the user's files.
pub struct Module<'a> {
    /// As in `sys.modules`, which may have one file under several.
    pub names: Vec<&'a str>,
    pub is_package: bool,
    pub source: &'a Source,
}

pub struct Flow<'a> {
    cells: Cells<'a>,
    containers: Vec<Container<'a>>,
    names: Vec<Rc<str>>,
    /// By class: whether it has a property or a special method.
    implicit_classes: Vec<bool>,
    expressions: FxHashMap<usize, Cell>,
    callees: FxHashMap<usize, Vec<Callee<'a>>>,
    /// Where the script's globals can be reached from another module, or by a computed name.
    pub reaches_script: Option<Node<'a>>,
}

/// Something that is done with a value, or with one that comes from it.
#[derive(Clone, Copy)]
pub struct Reached<'a> {
    pub usage: Usage,
    pub node: Node<'a>,
    pub relation: Relation,
    /// The value there has no dimensions.
    pub is_scalar: bool,
}

/// What a value is to the one that was followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Relation {
    /// It may share its memory.
    Alias,
    /// The same, by way of [`Link::Untracked`].
    Untracked,
    Derived,
}

/// A place where a tensor first appears.
#[derive(Clone, Copy)]
pub struct Creation<'a> {
    pub origin: Origin,
    pub node: Node<'a>,
    cell: Cell,
}

impl<'a> Flow<'a> {
    /// `None` if the program is too large, has a syntax error, or searches its own stack or heap.
    pub fn analyse(modules: &[Module<'a>], library: impl Library + 'a) -> Option<Flow<'a>> {
        let mut builder = Builder::new(Graph::new(Rc::new(library)));
        builder
            .graph
            .globals
            .extend(modules.iter().flat_map(|module| &module.names).map(|&name| (name, Default::default())));
        for module in modules {
            builder.graph.is_abandoned |= !module.source.is_valid();
            builder.file(module.names.first()?, module.is_package, module.source.root());
        }
        let Builder { mut graph, scopes, .. } = builder;
        scopes.join(&mut graph);
        for Module { names, .. } in modules {
            names.iter().for_each(|&alias| _ = graph.globals.insert(alias, graph.globals[names[0]].clone()));
        }
        graph.solve();
        // A function that nothing here calls may be found by its name, as a test is.
        for class in 0..graph.classes.len() {
            let methods = graph.classes[class].methods.values().flatten();
            for function in methods.copied().filter(|&it| !graph.functions[it].is_called).collect::<Vec<_>>()
            {
                let bound = usize::from(graph.bind(function, class) == Value::Method(function));
                graph.call_from_outside(function, bound);
            }
        }
        graph.solve();
        for function in 0..graph.functions.len() {
            if !graph.functions[function].is_called {
                graph.call_from_outside(function, 0);
                graph.solve();
            }
        }
        for function in graph.functions.iter().filter(|function| function.is_wrapped) {
            let callers = graph
                .callees
                .values_mut()
                .filter(|callees| callees.contains(&Callee::Function(function.node)));
            callers.for_each(|callees| callees.push(Callee::Other));
        }
        let implicit_classes = graph.classes.iter().map(|class| class.has_implicit_methods).collect();
        let Graph { cells, containers, names, expressions, callees, reaches_script, is_abandoned, .. } =
            graph;
        (!is_abandoned).then_some(Flow {
            implicit_classes,
            cells,
            containers,
            names,
            expressions,
            callees,
            reaches_script,
        })
    }

    /// `None` for an expression that was not analysed, or that nothing was found to reach.
    fn cell(&self, expression: Node) -> Option<Cell> {
        self.expressions.get(&expression.id()).copied().filter(|&cell| !self.cells[cell].values.is_empty())
    }

    fn is_always(&self, expression: Node, test: impl Fn(Value) -> bool) -> bool {
        self.cell(expression).is_some_and(|cell| self.cells[cell].values.iter().copied().all(test))
    }

    pub fn is_tensor(&self, expression: Node) -> bool {
        self.is_always(expression, |value| matches!(value, Value::Data { class: DataClass::Tensor, .. }))
    }

    pub fn is_array(&self, expression: Node) -> bool {
        self.is_always(expression, |value| matches!(value, Value::Data { class: DataClass::Array, .. }))
    }

    /// Whether it is always a tensor, an array, or something of a library's.
    pub fn has_no_containers(&self, expression: Node) -> bool {
        self.is_always(expression, |value| value.may_be_tensor() || value == Value::None)
    }

    /// Whether it is a tuple that is written out, or the several results of a known operation.
    pub fn is_tuple(&self, expression: Node) -> bool {
        self.is_always(expression, |value| match value {
            Value::Container(container) => self.containers[container].shape == Shape::Tuple,
            _ => value == Value::Data { class: DataClass::Several, is_scalar: false },
        })
    }

    /// Whether it is always something of a library's whose name passes the test.
    pub fn is_imported(&self, expression: Node, test: impl Fn(&str) -> bool) -> bool {
        self.is_always(expression, |value| matches!(value, Value::Imported(name) if test(&self.names[name])))
    }

    /// Whether it may be an object that runs the user's code with no call in the source, as a property does.
    pub fn may_run_unseen_code(&self, expression: Node) -> bool {
        let is_implicit =
            |value: &Value| matches!(*value, Value::Instance(class) if self.implicit_classes[class]);
        self.cell(expression).is_some_and(|cell| self.cells[cell].values.iter().any(is_implicit))
    }

    /// It is empty for a call that nothing was found to reach.
    pub fn callees(&self, call: Call) -> &[Callee<'a>] {
        self.callees.get(&call.node.id()).map_or(&[], Vec::as_slice)
    }

    /// Whether it is an expression whose value is taken, and not a target or a method that is called.
    pub fn is_evaluated(&self, node: Node) -> bool {
        self.expressions.contains_key(&node.id())
    }

    /// Each use of this kind inside these statements or functions, with where the value first appears.
    pub fn uses_within(&self, places: &[Node], wanted: Usage) -> Vec<(Node<'a>, Vec<Creation<'a>>)> {
        let uses = self.cells.iter().flat_map(|(cell, data)| data.uses.iter().map(move |&used| (cell, used)));
        let is_inside = |node: Node| places.iter().any(|place| place.contains(node));
        let inside = uses.filter(|&(_, (usage, node))| usage == wanted && is_inside(node));
        inside.map(|(cell, (_, node))| (node, self.creations_of(cell))).collect()
    }

    /// The places where the memory of this expression's tensor may first appear.
    pub fn creations(&self, expression: Node) -> Option<Vec<Creation<'a>>> {
        self.cell(expression).map(|cell| self.creations_of(cell))
    }

    fn creations_of(&self, cell: Cell) -> Vec<Creation<'a>> {
        let (mut pending, mut seen, mut found) = (vec![cell], FxHashSet::from_iter([cell]), Vec::new());
        while let Some(cell) = pending.pop() {
            let data = &self.cells[cell];
            found.extend(data.origins.iter().map(|&(origin, node)| Creation { origin, node, cell }));
            pending.extend(data.aliased.iter().filter(|&&earlier| seen.insert(earlier)));
        }
        found
    }

    /// All that is done with an expression's value, and with what comes from it by the links that are `followed`.
    /// If the value is a container, that includes its items.
    pub fn uses(&self, expression: Node<'a>, followed: impl Fn(Link) -> bool) -> Option<Vec<Reached<'a>>> {
        let (mut cells, mut next) = (vec![self.cell(expression)?], 0);
        while let Some(&cell) = cells.get(next) {
            for value in &self.cells[cell].values {
                let Value::Container(container) = *value else { continue };
                let container = &self.containers[container];
                let items = container.keyed.values().chain([&container.unkeyed, &container.all]);
                cells.extend(items.filter(|item| !cells.contains(item)).collect::<Vec<_>>());
            }
            next += 1;
        }
        Some(self.follow(cells, expression, &followed))
    }

    /// The same, from where a tensor first appears. So it covers every name that the tensor has.
    pub fn uses_from(&self, creation: Creation<'a>, followed: impl Fn(Link) -> bool) -> Vec<Reached<'a>> {
        self.follow(vec![creation.cell], creation.node, &followed)
    }

    fn follow(&self, cells: Vec<Cell>, start: Node<'a>, followed: &dyn Fn(Link) -> bool) -> Vec<Reached<'a>> {
        let mut pending: Vec<_> = cells.into_iter().map(|cell| (cell, Relation::Alias)).collect();
        let (mut seen, mut found) = (FxHashSet::default(), Vec::new());
        while let Some((cell, relation)) = pending.pop() {
            if !seen.insert((cell, relation)) {
                continue;
            }
            let data = &self.cells[cell];
            let mut tensors = data.values.iter().filter(|value| value.may_be_tensor());
            let is_scalar = tensors.all(|value| matches!(value, Value::Data { is_scalar: true, .. }));
            found.extend(data.uses.iter().map(|&(usage, node)| Reached { usage, node, relation, is_scalar }));
            for &(next, link) in
                data.successors.iter().filter(|&&(_, link)| link == Link::Same || followed(link))
            {
                let step = match link {
                    Link::Untracked => Relation::Untracked,
                    _ if link.shares_memory() => Relation::Alias,
                    _ => Relation::Derived,
                };
                // A result with no value has had nothing done with it, which would pass for harmless.
                if link != Link::Same && self.cells[next].values.is_empty() {
                    found.push(Reached { usage: Usage::Escapes, node: start, relation, is_scalar });
                }
                pending.push((next, relation.max(step)));
            }
            // What is written into a tensor shows under each of that tensor's names.
            for &(target, node) in data.written_into.iter().filter(|_| followed(Link::Computed)) {
                for creation in self.creations_of(target) {
                    match creation.origin {
                        Origin::New => pending.push((creation.cell, Relation::Derived)),
                        _ => found.push(Reached { usage: Usage::Escapes, node, relation, is_scalar }),
                    }
                }
            }
        }
        found.sort_by_key(|reached| reached.node.bytes().start);
        found
    }
}
