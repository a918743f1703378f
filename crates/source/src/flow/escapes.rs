//! What follows when a value is printed, saved, or handed to code that was not analysed.

use super::graph::{Binding, Cell, Graph, Shape, Usage, Value};
use crate::Node;

impl<'a> Graph<'a> {
    /// Notes a use of the cell's values and of all that they contain, by code that changes none of them.
    pub fn observe(&mut self, cell: Cell, usage: Usage, node: Node<'a>) {
        self.note(cell, usage, node);
        // A container formats its items with `repr`.
        let inner = if usage == Usage::Formatted { Usage::Shown } else { usage };
        self.watch(cell, move |graph, value| match value {
            _ if !graph.is_first(task_of(usage), node.id(), value) => (),
            Value::Container(container) => graph.observe(graph.containers[container].all, inner, node),
            Value::Instance(class) if inner == Usage::Shown => {
                for field in graph.classes[class].fields.clone().unwrap_or_default() {
                    let attribute = graph.instance_attribute(class, field);
                    graph.observe(attribute, inner, node);
                }
            }
            Value::Instance(_) => graph.escape_value(value, node),
            _ => (),
        });
    }

    /// Code that was not analysed gets the cell's values. It may read, change and call all that they reach.
    pub fn escape(&mut self, cell: Cell, node: Node<'a>) {
        self.note(cell, Usage::Escapes, node);
        self.watch(cell, move |graph, value| graph.escape_value(value, node));
    }

    pub fn escape_value(&mut self, value: Value, node: Node<'a>) {
        if !self.is_first("escape", 0, value) {
            return;
        }
        match value {
            Value::Container(container) => {
                let (all, unkeyed, keys) = self.cells_of(container);
                self.escape(all, node);
                self.escape(keys, node);
                self.give_foreign(unkeyed, node);
                self.give_foreign(keys, node);
            }
            Value::Function(function) => self.call_from_outside(function, 0),
            Value::Method(function) => self.call_from_outside(function, 1),
            Value::Class(class) => self.escape_value(Value::Instance(class), node),
            Value::Instance(class) => {
                self.classes[class].escaped = Some(node);
                self.expose_instance(class);
                for cell in self.classes[class].attributes.values().copied().collect::<Vec<_>>() {
                    self.escape_variable(cell, node);
                }
                self.for_each_class(class, move |graph, base| {
                    for cell in graph.classes[base].variables.values().copied().collect::<Vec<_>>() {
                        graph.escape_variable(cell, node);
                    }
                });
            }
            Value::Module(name) => self.escape_modules(|module, graph| module == &*graph.name(name), node),
            _ => (),
        }
    }

    /// Code that was not analysed may also assign to it.
    pub fn escape_variable(&mut self, cell: Cell, node: Node<'a>) {
        self.escape(cell, node);
        self.give_foreign(cell, node);
    }

    pub fn escape_modules(&mut self, is_chosen: impl Fn(&str, &Graph) -> bool, node: Node<'a>) {
        let modules = self.globals.iter().filter(|(module, _)| is_chosen(module, self));
        for cell in modules.flat_map(|(_, globals)| globals.values().copied()).collect::<Vec<_>>() {
            self.escape_variable(cell, node);
        }
    }

    /// A library gets the cell's values in order to run them. See [`super::Effect::Runs`].
    pub fn expose(&mut self, cell: Cell, node: Node<'a>) {
        self.note(cell, Usage::Run, node);
        self.expose_models(cell);
        self.watch(cell, move |graph, value| match value {
            Value::Container(container) if graph.is_first("run", node.id(), value) => {
                graph.expose(graph.containers[container].all, node)
            }
            Value::Function(_) | Value::Method(_) | Value::Class(_) => graph.escape_value(value, node),
            _ => (),
        });
    }

    /// A library that has a model also has the models inside it.
    fn expose_models(&mut self, cell: Cell) {
        self.watch(cell, move |graph, value| match value {
            Value::Instance(class) => graph.expose_instance(class),
            Value::Container(container) if graph.is_first("expose", 0, value) => {
                graph.expose_models(graph.containers[container].all)
            }
            _ => (),
        });
    }

    pub fn expose_instance(&mut self, class: usize) {
        if std::mem::replace(&mut self.classes[class].is_exposed, true) {
            return;
        }
        for (name, cell) in self.classes[class].attributes.clone() {
            self.expose_attribute(name, cell);
        }
        self.for_each_class(class, move |graph, base| {
            for (name, cell) in graph.classes[base].variables.clone() {
                graph.expose_attribute(name, cell);
            }
            graph.call_methods_from_outside(base, class, |_| true);
        });
    }

    /// The library may hand the instance back as a value of unknown class, so only the name finds the attribute.
    pub fn expose_attribute(&mut self, name: &'a str, cell: Cell) {
        let [read, written] = self.exposed_attribute(name);
        self.copy(cell, read);
        self.copy(written, cell);
        self.expose_models(cell);
    }

    pub fn exposed_attribute(&mut self, name: &'a str) -> [Cell; 2] {
        if !self.exposed_attributes.contains_key(name) {
            let cells = [self.cell(), self.cell()];
            self.exposed_attributes.insert(name, cells);
        }
        self.exposed_attributes[name]
    }

    /// Calls the methods that `base` defines, on an instance of `class`.
    pub fn call_methods_from_outside(&mut self, base: usize, class: usize, is_chosen: impl Fn(&str) -> bool) {
        let methods = self.classes[base].methods.clone().into_iter().filter(|(name, _)| is_chosen(name));
        for function in methods.flat_map(|(_, functions)| functions) {
            let bound = usize::from(self.functions[function].binding != Binding::Nothing);
            self.bind(function, class);
            self.call_from_outside(function, bound);
        }
    }

    /// The first `bound` parameters already have their values.
    pub fn call_from_outside(&mut self, index: usize, bound: usize) {
        if !self.is_first("outside", bound, Value::Function(index)) {
            return;
        }
        let function = &mut self.functions[index];
        function.is_called = true;
        let (node, result, rest) = (function.node, function.result, function.rest);
        for (_, parameter) in function.parameters.clone().into_iter().skip(bound) {
            self.give_foreign(parameter, node);
        }
        for container in rest.into_iter().flatten() {
            self.give_foreign(self.containers[container].unkeyed, node);
        }
        self.escape(result, node);
    }

    /// Keys and the members of sets are found by their hash, which for a tensor is its identity.
    pub fn store_key(&mut self, container: usize, key: Cell, node: Node<'a>) {
        if matches!(self.containers[container].shape, Shape::Dict | Shape::Set) {
            self.copy(key, self.containers[container].keys);
            self.observe(key, Usage::Escapes, node);
        }
    }
}

fn task_of(usage: Usage) -> &'static str {
    match usage {
        Usage::Shown | Usage::Formatted => "show",
        Usage::Saved => "save",
        Usage::Restored => "restore",
        Usage::RestoredByUnknown => "restore by unknown",
        _ => "observe",
    }
}
