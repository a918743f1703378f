//! Attributes of instances, classes, modules and tensors.

use std::rc::Rc;

use super::graph::{Binding, Cell, Graph, Usage, Value};
use crate::Node;

/// A loop such as `node = node.parent` would otherwise make ever longer names.
const LONGEST_NAME: usize = 8;

/// Is called for a name that may come from a library's base class, with that class's name if it is known.
pub type Inherited<'a> = Rc<dyn Fn(&mut Graph<'a>, Option<Rc<str>>) + 'a>;

impl<'a> Graph<'a> {
    pub fn instance_attribute(&mut self, class: usize, name: &'a str) -> Cell {
        if let Some(&cell) = self.classes[class].attributes.get(name) {
            return cell;
        }
        let cell = self.cell();
        self.classes[class].attributes.insert(name, cell);
        if let Some(node) = self.classes[class].escaped {
            self.escape_variable(cell, node);
        }
        if self.classes[class].is_exposed {
            self.expose_attribute(name, cell);
        }
        cell
    }

    /// Visits a class, and each of the user's classes that it derives from.
    pub fn for_each_class(&mut self, class: usize, visit: impl Fn(&mut Graph<'a>, usize) + 'a) {
        let lineage = self.cell_of(Value::Class(class));
        self.watch(lineage, move |graph, value| {
            if let Value::Class(class) = value {
                graph.copy(graph.classes[class].bases, lineage);
                visit(graph, class);
            }
        });
    }

    /// Gives a method its first parameter, and returns what the look-up gives.
    pub fn bind(&mut self, function: usize, class: usize) -> Value {
        let first = self.functions[function].parameters.first().map(|&(_, cell)| cell);
        let value = match self.functions[function].binding {
            Binding::Nothing => return Value::Function(function),
            Binding::Class => Value::Class(class),
            Binding::Instance | Binding::Property => Value::Instance(class),
        };
        match first.filter(|_| self.functions[function].positional > 0) {
            Some(first) => self.add(first, value),
            None => self.escape_value(value, self.functions[function].node),
        }
        Value::Method(function)
    }

    /// Looks a name up in `classes` and their bases, for an instance of `class`. All bases are searched.
    pub fn look_up(
        &mut self,
        classes: Cell,
        class: usize,
        name: &'a str,
        result: Cell,
        inherited: Inherited<'a>,
    ) {
        let lineage = self.cell();
        self.copy(classes, lineage);
        self.watch(lineage, move |graph, value| {
            let base = match value {
                Value::Class(base) => base,
                Value::Imported(base) => return inherited(graph, Some(graph.name(base))),
                _ => return inherited(graph, None),
            };
            let methods = graph.classes[base].methods.get(name).cloned().unwrap_or_default();
            for &function in &methods {
                let method = graph.bind(function, class);
                if graph.functions[function].binding == Binding::Property {
                    graph.functions[function].is_called = true;
                    graph.copy(graph.functions[function].result, result);
                } else {
                    graph.add(result, method);
                }
            }
            match graph.classes[base].variables.get(name) {
                Some(&variable) => graph.copy(variable, result),
                None if methods.is_empty() => graph.copy(graph.classes[base].bases, lineage),
                None => (),
            }
        });
    }

    /// The attribute or member of an instance. A library's base class is taken to lack what the user's code assigns.
    pub fn member(&mut self, class: usize, name: &'a str, result: Cell, inherited: Inherited<'a>) {
        let (attribute, classes) = (self.instance_attribute(class, name), self.cell_of(Value::Class(class)));
        self.copy(attribute, result);
        let inherited =
            if self.assigned_attributes.contains(name) { Rc::new(|_: &mut Graph, _| ()) } else { inherited };
        self.look_up(classes, class, name, result, inherited);
    }

    pub fn attribute(&mut self, object: Cell, name: &'a str, node: Node<'a>) -> Cell {
        self.is_abandoned |= matches!(name, "__globals__" | "f_globals" | "f_locals");
        let result = self.cell();
        self.watch(object, move |graph, value| graph.attribute_of(object, value, name, node, result));
        result
    }

    pub fn attribute_of(&mut self, object: Cell, value: Value, name: &'a str, node: Node<'a>, result: Cell) {
        match value {
            // These are the ways from an object to its insides, such as `__dict__` and `_buffers`.
            Value::Instance(_) | Value::Class(_) if name.starts_with('_') && !self.is_users_name(name) => {
                self.escape_value(value, node);
                self.give_foreign(result, node);
            }
            Value::Instance(class) => {
                let inherited = move |graph: &mut Graph<'a>, _| {
                    // The name may be a bound method, which leads to the instance. `training` does not.
                    if name != "training" {
                        graph.expose_instance(class);
                    }
                    graph.give_foreign(result, node);
                };
                self.member(class, name, result, Rc::new(inherited));
            }
            Value::Class(class) => self.class_attribute(class, name, node, result),
            Value::Module(module) => self.module_attribute(&self.name(module), name, node, result),
            Value::Imported(parent) => self.imported_attribute(&self.name(parent), name, node, result),
            Value::Foreign | Value::Data { .. } => self.tensor_attribute(object, value, name, node, result),
            Value::None => (),
            _ => {
                self.escape_value(value, node);
                self.give_foreign(result, node);
            }
        }
    }

    fn is_users_name(&self, name: &str) -> bool {
        self.assigned_attributes.contains(name)
            || self
                .classes
                .iter()
                .any(|class| class.methods.contains_key(name) || class.variables.contains_key(name))
    }

    fn class_attribute(&mut self, class: usize, name: &'a str, node: Node<'a>, result: Cell) {
        self.for_each_class(class, move |graph, base| {
            for function in graph.classes[base].methods.get(name).cloned().unwrap_or_default() {
                let is_bound = graph.functions[function].binding == Binding::Class;
                let value = if is_bound { graph.bind(function, class) } else { Value::Function(function) };
                graph.add(result, value);
            }
            graph.classes[base]
                .variables
                .get(name)
                .copied()
                .into_iter()
                .for_each(|cell| graph.copy(cell, result));
            graph.watch(graph.classes[base].bases, move |graph, base| {
                if base.is_foreign() {
                    graph.give_foreign(result, node);
                    graph.expose_instance(class);
                }
            });
        });
    }

    /// One of the user's modules or packages, or else a library's.
    pub fn module(&mut self, name: &str) -> Value {
        let is_inside = |module: &&str| {
            module.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let number = self.intern(name);
        if self.globals.keys().any(is_inside) { Value::Module(number) } else { Value::Imported(number) }
    }

    fn module_attribute(&mut self, module: &str, name: &'a str, node: Node<'a>, result: Cell) {
        let global = self.globals.get(module).and_then(|globals| globals.get(name)).copied();
        global.into_iter().for_each(|global| self.copy(global, result));
        match self.module(&format!("{module}.{name}")) {
            submodule @ Value::Module(_) => self.add(result, submodule),
            _ if global.is_some() => (),
            _ => {
                self.escape_modules(|other, _| other == module, node);
                self.give_foreign(result, node);
            }
        }
    }

    fn imported_attribute(&mut self, parent: &str, name: &'a str, node: Node<'a>, result: Cell) {
        let path = format!("{parent}.{name}");
        match path.as_str() {
            "sys.modules" => {
                self.reaches_script.get_or_insert(node);
                self.escape_modules(|_, _| true, node)
            }
            "importlib.import_module" => self.escape_modules(|module, _| module != "__main__", node),
            // These reach every frame or every object.
            "sys._getframe"
            | "inspect.currentframe"
            | "inspect.stack"
            | "gc.get_objects"
            | "gc.get_referrers" => self.is_abandoned = true,
            _ => (),
        }
        let value = if path.split('.').count() > LONGEST_NAME {
            Value::Foreign
        } else {
            Value::Imported(self.intern(&path))
        };
        self.originate(result, value, super::Origin::Given, node);
        if parent.ends_with(')') {
            let [exposed, _] = self.exposed_attribute(name);
            self.copy(exposed, result);
        }
    }

    fn tensor_attribute(&mut self, object: Cell, value: Value, name: &'a str, node: Node<'a>, result: Cell) {
        if value == Value::Foreign {
            let [exposed, _] = self.exposed_attribute(name);
            self.copy(exposed, result);
        }
        match self.library.tensor_attribute(name) {
            Some(Some(operation)) => self.result_of(operation, object, Some(value), node, result),
            Some(None) => {
                self.note(object, Usage::Escapes, node);
                self.give_foreign(result, node);
            }
            None => {
                self.note(object, Usage::Attribute, node);
                self.part(object, Value::Foreign, node, result);
            }
        }
    }

    pub fn store_attribute(&mut self, object: Cell, name: &'a str, item: Cell, node: Node<'a>) {
        self.assigned_attributes.insert(name);
        self.watch(object, move |graph, value| match value {
            Value::Instance(class) => {
                let attribute = graph.instance_attribute(class, name);
                graph.copy(item, attribute);
                // A property's setter gets the value.
                graph.for_each_class(class, move |graph, base| {
                    if graph.classes[base].methods.contains_key(name) {
                        graph.escape(item, node);
                        graph.call_methods_from_outside(base, class, |method| method == name);
                    }
                });
            }
            Value::None => (),
            _ => {
                graph.note(object, Usage::Written, node);
                graph.escape_value(value, node);
                graph.escape(item, node);
                let [_, written] = graph.exposed_attribute(name);
                graph.give_foreign(written, node);
            }
        });
    }
}
