//! Python's rules for which variable a name means.
//!
//! A binding anywhere in a function makes the name local to all of it. So reads are collected first, and are
//! joined to their variables once every file has been read.

use rustc_hash::FxHashMap;

use super::graph::{Cell, Graph, Origin, Value};
use crate::Node;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind<'a> {
    /// With the module's name.
    Module(&'a str),
    Class(usize),
    Function(usize),
    Comprehension,
}

struct Scope<'a> {
    kind: Kind<'a>,
    parent: Option<usize>,
    variables: FxHashMap<&'a str, Cell>,
    /// The names that are declared `global` (true) or `nonlocal` (false).
    declared: FxHashMap<&'a str, bool>,
    /// The modules of `from module import *`.
    starred: Vec<Value>,
}

#[derive(Default)]
pub struct Scopes<'a> {
    all: Vec<Scope<'a>>,
    reads: Vec<(usize, Node<'a>, Cell)>,
    nonlocal_writes: Vec<(usize, &'a str, Cell)>,
    /// Where `globals`, `locals`, `eval` and their like can reach variables without naming them.
    reflections: Vec<(usize, Node<'a>)>,
}

impl<'a> Scopes<'a> {
    pub fn open(&mut self, kind: Kind<'a>, parent: Option<usize>) -> usize {
        let (variables, declared, starred) = Default::default();
        self.all.push(Scope { kind, parent, variables, declared, starred });
        self.all.len() - 1
    }

    fn outwards(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&scope| self.all[scope].parent)
    }

    pub fn kinds(&self, scope: usize) -> impl Iterator<Item = Kind<'a>> {
        self.outwards(scope).map(|scope| self.all[scope].kind)
    }

    fn module(&self, scope: usize) -> usize {
        self.outwards(scope).last().unwrap_or(scope)
    }

    /// The scope that `:=` binds in.
    pub fn outside_comprehensions(&self, scope: usize) -> usize {
        self.outwards(scope).find(|&scope| self.all[scope].kind != Kind::Comprehension).unwrap_or(scope)
    }

    pub fn declare(&mut self, scope: usize, name: &'a str, is_global: bool) {
        self.all[scope].declared.insert(name, is_global);
    }

    pub fn import_all(&mut self, scope: usize, module: Value) {
        self.all[scope].starred.push(module);
    }

    pub fn read(&mut self, scope: usize, name: Node<'a>, cell: Cell) {
        self.reads.push((scope, name, cell));
    }

    /// The cell that a binding of this name writes to.
    pub fn bind(&mut self, graph: &mut Graph<'a>, scope: usize, name: &'a str) -> Cell {
        let owner = match self.all[scope].declared.get(name) {
            Some(true) => self.module(scope),
            Some(false) => {
                self.nonlocal_writes.push((scope, name, graph.cell()));
                return self.nonlocal_writes[self.nonlocal_writes.len() - 1].2;
            }
            None => scope,
        };
        *self.all[owner].variables.entry(name).or_insert_with(|| graph.cell())
    }

    /// With `is_immediate`, only the variables that are bound so far can be reached.
    pub fn reflect(&mut self, graph: &mut Graph<'a>, scope: usize, call: Node<'a>, is_immediate: bool) {
        if !is_immediate {
            return self.reflections.push((scope, call));
        }
        for &cell in self.outwards(scope).flat_map(|scope| self.all[scope].variables.values()) {
            graph.escape_variable(cell, call);
        }
    }

    /// The variables that a read may get. One in a class's body falls back on the scopes around the class.
    fn resolve(&self, from: usize, name: &str) -> Vec<Cell> {
        let mut found = Vec::new();
        for index in self.outwards(from) {
            let scope = &self.all[index];
            let is_class = matches!(scope.kind, Kind::Class(_));
            if scope.declared.get(name) == Some(&true) {
                found.extend(self.all[self.module(from)].variables.get(name));
                break;
            }
            if let Some(&cell) = scope.variables.get(name).filter(|_| !is_class || index == from) {
                found.push(cell);
                if !is_class {
                    break;
                }
            }
        }
        found
    }

    pub fn join(mut self, graph: &mut Graph<'a>) {
        for scope in &self.all {
            match scope.kind {
                Kind::Module(name) => graph.globals.entry(name).or_default().extend(&scope.variables),
                Kind::Class(class) => graph.classes[class].variables.extend(&scope.variables),
                Kind::Function(_) | Kind::Comprehension => (),
            }
        }
        for &(scope, name, cell) in &self.nonlocal_writes {
            self.resolve(scope, name).into_iter().for_each(|variable| graph.copy(cell, variable));
        }
        for &(scope, name, cell) in &self.reads {
            let variables = self.resolve(scope, name.text());
            variables.iter().for_each(|&variable| graph.copy(variable, cell));
            if variables.is_empty() {
                self.read_unbound(graph, scope, name, cell);
            }
        }
        for (scope, call) in std::mem::take(&mut self.reflections) {
            self.reflect(graph, scope, call, true);
        }
    }

    fn read_unbound(&self, graph: &mut Graph<'a>, scope: usize, name: Node<'a>, cell: Cell) {
        let builtin = graph.intern(&format!("builtins.{}", name.text()));
        graph.originate(cell, Value::Imported(builtin), Origin::Given, name);
        for &module in &self.all[self.module(scope)].starred {
            let Value::Module(module) = module else { continue };
            let module = graph.name(module);
            // That module may have the name from a `*` of its own.
            let own = graph.globals.get(&*module).and_then(|globals| globals.get(name.text()));
            let all = graph.globals.values().filter_map(|globals| globals.get(name.text()));
            let sources: Vec<Cell> = own.map_or_else(|| all.copied().collect(), |&own| vec![own]);
            sources.into_iter().for_each(|source| graph.copy(source, cell));
        }
    }
}
