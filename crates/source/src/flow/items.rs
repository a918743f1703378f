//! Subscripts, iteration, and the methods of lists, dicts and their like.

use super::calls::Invocation;
use super::graph::{Callee, Cell, DataClass, Graph, Key, Shape, Usage, Value};
use super::library::Link;
use crate::Node;

/// What stands between a subscript's brackets.
#[derive(Clone, Copy)]
pub struct Index<'a> {
    pub cell: Cell,
    pub key: Option<Key<'a>>,
    pub is_slice: bool,
}

impl<'a> Graph<'a> {
    /// Its `all`, `unkeyed` and `keys`.
    pub fn cells_of(&self, container: usize) -> (Cell, Cell, Cell) {
        let container = &self.containers[container];
        (container.all, container.unkeyed, container.keys)
    }

    /// The cell for one key. The items of a list move, so a list has none.
    pub fn slot(&mut self, container: usize, key: Option<Key<'a>>) -> Option<Cell> {
        let key = key.filter(|key| match self.containers[container].shape {
            Shape::Tuple | Shape::Pipeline(_) => matches!(key, Key::Position(_)),
            Shape::Dict => matches!(key, Key::Text(_)),
            Shape::Sequence | Shape::Set => false,
        })?;
        if let Some(&slot) = self.containers[container].keyed.get(&key) {
            return Some(slot);
        }
        let (slot, (all, unkeyed, _)) = (self.cell(), self.cells_of(container));
        self.copy(unkeyed, slot);
        self.copy(slot, all);
        self.containers[container].keyed.insert(key, slot);
        Some(slot)
    }

    pub fn put(&mut self, container: usize, key: Option<Key<'a>>, value: Cell) {
        let slot = self.slot(container, key).unwrap_or(self.containers[container].unkeyed);
        self.copy(value, slot);
    }

    fn get(&mut self, container: usize, key: Option<Key<'a>>, result: Cell) {
        let slot = self.slot(container, key).unwrap_or(self.containers[container].all);
        self.copy(slot, result);
    }

    /// Makes `result` a new sequence of these items.
    pub fn collect(&mut self, items: Cell, node: Node<'a>, result: Cell) {
        let container = self.container(node, Shape::Sequence);
        self.put(container, None, items);
        self.add(result, Value::Container(container));
    }

    pub fn tuple(&mut self, items: &[Cell], node: Node<'a>) -> Cell {
        let tuple = self.container(node, Shape::Tuple);
        for (position, &item) in items.iter().enumerate() {
            self.put(tuple, Some(Key::Position(position)), item);
        }
        self.cell_of(Value::Container(tuple))
    }

    /// A piece of something that is no container of the user's: a row of a tensor, or a library's item.
    pub fn part(&mut self, whole: Cell, value: Value, node: Node<'a>, result: Cell) {
        match value {
            Value::Data { class, .. } => {
                let class = if class == DataClass::Several { DataClass::Unknown } else { class };
                self.link(whole, result, Link::View);
                self.add(result, Value::Data { class, is_scalar: false });
            }
            Value::Foreign => {
                self.link(whole, result, Link::View);
                self.add(result, value);
            }
            // A tensor's shape counts as a number.
            Value::Text | Value::Number => self.add(result, value),
            Value::None => (),
            // What a special method returns has escaped.
            _ => self.give_foreign(result, node),
        }
    }

    /// What a loop over it gets, or with a `position`, what unpacking puts there.
    pub fn iterate(&mut self, iterable: Cell, position: Option<usize>, node: Node<'a>) -> Cell {
        let result = self.cell();
        self.watch(iterable, move |graph, value| match value {
            Value::Container(container) if graph.containers[container].shape == Shape::Dict => {
                graph.add(result, Value::Text);
                graph.copy(graph.containers[container].keys, result);
            }
            Value::Container(container) => graph.get(container, position.map(Key::Position), result),
            _ => graph.part(iterable, value, node, result),
        });
        result
    }

    /// What `**` gets from it, or `dict()`.
    pub fn mapped_values(&mut self, mapping: Cell, node: Node<'a>) -> Cell {
        let result = self.cell();
        self.watch(mapping, move |graph, value| match value {
            Value::Container(container) if graph.containers[container].shape == Shape::Dict => {
                graph.get(container, None, result)
            }
            Value::Container(container) => {
                let pairs = graph.containers[container].all;
                let [keys, values] = [0, 1].map(|position| graph.iterate(pairs, Some(position), node));
                graph.escape(keys, node);
                graph.copy(values, result);
            }
            _ => graph.part(mapping, value, node, result),
        });
        result
    }

    /// Adds the entries of a mapping to a dict.
    pub fn merge(&mut self, dict: usize, mapping: Cell, node: Node<'a>) {
        let values = self.mapped_values(mapping, node);
        self.put(dict, None, values);
        // Every key was noted as a use when it was first stored, so none needs following.
        self.give_foreign(self.containers[dict].keys, node);
    }

    pub fn subscript(&mut self, object: Cell, index: Index<'a>, node: Node<'a>) -> Cell {
        let result = self.cell();
        self.watch(object, move |graph, value| match value {
            // A slice is a copy. Taking it for the original only adds flows.
            Value::Container(container) if index.is_slice => {
                let (all, unkeyed, _) = graph.cells_of(container);
                graph.copy(all, unkeyed);
                graph.add(result, value);
            }
            Value::Container(container) => {
                graph.store_key(container, index.cell, node);
                graph.get(container, index.key, result);
            }
            _ => {
                graph.index_by(object, value, index.cell, node);
                graph.part(object, value, node, result);
            }
        });
        result
    }

    fn index_by(&mut self, object: Cell, value: Value, index: Cell, node: Node<'a>) {
        match value {
            Value::Data { .. } => self.observe(index, Usage::Combined, node),
            _ => self.escape(index, node),
        }
        self.watch(index, move |graph, value| {
            if matches!(value, Value::Data { .. }) {
                graph.note(object, Usage::Combined, node);
            }
        });
    }

    pub fn store_item(&mut self, object: Cell, index: Index<'a>, item: Cell, node: Node<'a>) {
        self.watch(object, move |graph, value| match value {
            Value::Container(container) => {
                let item = if index.is_slice { graph.iterate(item, None, node) } else { item };
                graph.store_key(container, index.cell, node);
                graph.put(container, index.key, item);
            }
            Value::Data { .. } => {
                graph.index_by(object, value, index.cell, node);
                graph.note(item, Usage::Combined, node);
                graph.write(object, item, node);
            }
            Value::None | Value::Number | Value::Text => (),
            _ => {
                if value == Value::Foreign {
                    graph.note(object, Usage::Written, node);
                }
                graph.escape(index.cell, node);
                graph.escape(item, node);
            }
        });
    }

    /// Returns false if the method is not known.
    pub fn container_method(&mut self, container: usize, name: &str, call: &Invocation<'a>) -> bool {
        let (node, result, (all, _, keys)) = (call.node, call.result, self.cells_of(container));
        let (shape, key) = (self.containers[container].shape, call.first_key());
        let mut callee = Callee::Mutator;
        match (name, &call.positional[..]) {
            _ if call.unpacked.is_some() && name != "update" => return false,
            ("append" | "appendleft" | "add" | "put" | "put_nowait", &[item]) | ("insert", &[_, item]) => {
                self.store_key(container, item, node);
                self.put(container, None, item);
            }
            ("update", mappings) if shape == Shape::Dict => {
                mappings.iter().for_each(|&mapping| self.merge(container, mapping, node));
                call.unpacked.into_iter().for_each(|values| self.put(container, None, values));
                for &(name, value) in &call.keywords {
                    self.put(container, Some(Key::Text(name)), value);
                }
            }
            ("extend" | "extendleft", &[items]) => {
                let items = self.iterate(items, None, node);
                self.put(container, None, items);
            }
            ("get" | "pop" | "popleft" | "get_nowait" | "setdefault", arguments) => {
                arguments.first().into_iter().for_each(|&key| self.store_key(container, key, node));
                let default = arguments.get(1).copied().unwrap_or_else(|| self.cell_of(Value::None));
                match name {
                    "setdefault" => self.put(container, key, default),
                    "get" | "pop" if shape == Shape::Dict => self.copy(default, result),
                    _ => (),
                }
                self.get(container, key, result);
            }
            ("clear" | "reverse" | "sort", []) if call.keywords.is_empty() => (),
            (_, []) if call.keywords.is_empty() => {
                callee = Callee::Pure;
                let names = self.cell_of(Value::Text);
                self.copy(keys, names);
                match name {
                    "values" => self.collect(all, node, result),
                    "keys" => self.collect(names, node, result),
                    "items" => {
                        let pair = self.tuple(&[names, all], node);
                        self.collect(pair, node, result);
                    }
                    "copy" => self.add(result, Value::Container(container)),
                    "qsize" | "empty" | "full" => self.add(result, Value::Number),
                    _ => return false,
                }
            }
            _ => return false,
        }
        self.note_callee(node, callee);
        true
    }

    /// The methods that read a dict, on a library's object such as a loaded checkpoint.
    pub fn foreign_dict_method(&mut self, object: Cell, name: &str, call: &Invocation<'a>) -> bool {
        let (node, [keys, values]) = (call.node, [self.cell(), self.cell()]);
        self.give_foreign(keys, node);
        self.part(object, Value::Foreign, node, values);
        match name {
            "keys" => self.collect(keys, node, call.result),
            "values" => self.collect(values, node, call.result),
            "items" => {
                let pair = self.tuple(&[keys, values], node);
                self.collect(pair, node, call.result);
            }
            "get" | "pop" => self.copy(values, call.result),
            _ => return false,
        }
        call.arguments().into_iter().for_each(|argument| self.escape(argument, node));
        self.note_callee(node, Callee::Other);
        true
    }

    /// `+`, `*` and their like. They are taken only to compute, unless one of the user's classes defines them.
    pub fn arithmetic(&mut self, [left, right]: [Cell; 2], link: Link, node: Node<'a>, result: Cell) {
        for (operand, other) in [(left, right), (right, left)] {
            self.watch(operand, move |graph, value| match value {
                // The result is a new container. Taking it for each of the old ones only adds flows.
                Value::Container(container) => {
                    let (all, unkeyed, _) = graph.cells_of(container);
                    graph.copy(all, unkeyed);
                    graph.add(result, value);
                    if link == Link::Discrete {
                        graph.observe(all, Usage::Escapes, node);
                    }
                }
                Value::Instance(_) => {
                    graph.escape(other, node);
                    graph.give_foreign(result, node);
                }
                Value::Text => graph.add(result, value),
                _ if value.may_be_tensor() => {
                    graph.link(operand, result, link);
                    graph.note(other, Usage::Combined, node);
                }
                _ => (),
            });
        }
        self.watch(left, move |graph, one| {
            if let Some(one) = as_operand(one) {
                graph.watch(right, move |graph, other| {
                    match as_operand(other).map(|other| combined(one, other)) {
                        Some(Value::Number) => graph.add(result, Value::Number),
                        Some(value) => graph.originate(result, value, super::Origin::New, node),
                        None => (),
                    }
                });
            }
        });
    }
}

fn as_operand(value: Value) -> Option<Value> {
    match value {
        Value::Number | Value::Data { .. } => Some(value),
        _ => value.is_foreign().then_some(Value::Data { class: DataClass::Unknown, is_scalar: false }),
    }
}

fn combined(one: Value, other: Value) -> Value {
    match (one, other) {
        (Value::Data { class, is_scalar }, Value::Data { class: other, is_scalar: is_other_scalar }) => {
            let class = match (class, other) {
                (DataClass::Tensor, _) | (_, DataClass::Tensor) => DataClass::Tensor,
                _ => DataClass::Unknown,
            };
            Value::Data { class, is_scalar: is_scalar && is_other_scalar }
        }
        (Value::Number, value) | (value, _) => value,
    }
}
