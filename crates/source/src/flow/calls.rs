//! Calls of the user's functions and classes, and of libraries.

use std::rc::Rc;

use super::attributes::Inherited;
use super::graph::{Callee, Cell, DataClass, Graph, Key, Origin, Shape, Usage, Value};
use super::library::{Effect, Gives, Link, ModelMethod, Operation};
use crate::{Call, Node};

/// One call, with the cells of its arguments.
#[derive(Clone)]
pub struct Invocation<'a> {
    pub node: Node<'a>,
    pub positional: Vec<Cell>,
    pub keywords: Vec<(&'a str, Cell)>,
    /// What `*` and `**` pass, and the positional arguments after them.
    pub unpacked: Option<Cell>,
    pub result: Cell,
}

impl<'a> Invocation<'a> {
    pub fn arguments(&self) -> Vec<Cell> {
        let keywords = self.keywords.iter().map(|&(_, cell)| cell);
        self.positional.iter().copied().chain(keywords).chain(self.unpacked).collect()
    }

    pub fn keyword(&self, name: &str) -> Option<Cell> {
        self.keywords.iter().find(|&&(known, _)| known == name).map(|&(_, cell)| cell)
    }

    pub fn syntax(&self) -> Call<'a> {
        Call { node: self.node }
    }

    pub fn first_key(&self) -> Option<Key<'a>> {
        self.syntax().arguments().first()?.string().map(Key::Text)
    }

    /// A call that the callee makes in turn.
    pub fn nested(&self, positional: Vec<Cell>, result: Cell) -> Invocation<'a> {
        Invocation { node: self.node, positional, keywords: Vec::new(), unpacked: None, result }
    }
}

/// Whether Python calls a method of this name with no call in the source.
pub fn is_special(name: &str) -> bool {
    name.starts_with("__") && name.ends_with("__") && !matches!(name, "__init__" | "__call__")
}

impl<'a> Graph<'a> {
    pub fn call(&mut self, callee: Cell, call: Invocation<'a>) {
        self.watch(callee, move |graph, value| match value {
            Value::Function(function) => graph.call_function(function, 0, &call),
            Value::Method(function) => graph.call_function(function, 1, &call),
            Value::Class(class) => graph.construct(class, &call),
            Value::Instance(_) => graph.call_method_of(callee, value, "__call__", &call),
            Value::Imported(name) => graph.call_library(&graph.name(name), &call),
            Value::Layer(operation) => graph.call_layer(operation, &call),
            Value::Container(container) => graph.call_pipeline(container, &call),
            Value::None => (),
            _ => {
                graph.note(callee, Usage::Escapes, call.node);
                graph.call_unknown(&call);
            }
        });
    }

    pub fn call_unknown(&mut self, call: &Invocation<'a>) {
        call.arguments().into_iter().for_each(|argument| self.escape(argument, call.node));
        self.return_foreign(call);
    }

    fn return_foreign(&mut self, call: &Invocation<'a>) {
        self.note_callee(call.node, Callee::Other);
        self.originate(call.result, Value::Foreign, Origin::Returned, call.node);
    }

    fn run_arguments(&mut self, call: &Invocation<'a>) {
        call.arguments().into_iter().for_each(|argument| self.expose(argument, call.node));
    }

    fn call_function(&mut self, index: usize, bound: usize, call: &Invocation<'a>) {
        let function = &mut self.functions[index];
        function.is_called = true;
        let (parameters, [rest, options]) = (function.parameters.clone(), function.rest);
        let (node, result, positional) = (function.node, function.result, function.positional);
        for (position, &argument) in (bound..).zip(&call.positional) {
            match parameters[..positional].get(position) {
                Some(&(_, parameter)) => self.copy(argument, parameter),
                None => rest.into_iter().for_each(|rest| self.put(rest, None, argument)),
            }
        }
        for &(keyword, argument) in &call.keywords {
            match parameters.iter().find(|&&(name, _)| name == keyword) {
                Some(&(_, parameter)) => self.copy(argument, parameter),
                None => {
                    options.into_iter().for_each(|dict| self.put(dict, Some(Key::Text(keyword)), argument))
                }
            }
        }
        if let Some(unpacked) = call.unpacked {
            let unfilled = parameters.iter().skip(positional.min(bound + call.positional.len()));
            unfilled.for_each(|&(_, parameter)| self.copy(unpacked, parameter));
            [rest, options].into_iter().flatten().for_each(|container| self.put(container, None, unpacked));
        }
        self.copy(result, call.result);
        self.note_callee(call.node, Callee::Function(node));
    }

    fn construct(&mut self, class: usize, call: &Invocation<'a>) {
        self.add(call.result, Value::Instance(class));
        if self.is_first("construct", 0, Value::Class(class)) {
            self.for_each_class(class, move |graph, base| {
                graph.call_methods_from_outside(base, class, is_special)
            });
        }
        let Some(fields) = self.classes[class].fields.clone() else {
            let (initialise, classes) =
                (Invocation { result: self.cell(), ..call.clone() }, self.cell_of(Value::Class(class)));
            return self.call_inherited(classes, class, "__init__", &initialise);
        };
        let unpacked = fields.iter().filter_map(|&field| Some((field, call.unpacked?)));
        let named = fields.iter().copied().zip(call.positional.iter().copied()).chain(call.keywords.clone());
        for (field, argument) in named.chain(unpacked).collect::<Vec<_>>() {
            let attribute = self.instance_attribute(class, field);
            self.copy(argument, attribute);
        }
        self.note_callee(call.node, Callee::Pure);
    }

    /// Calls a method of an instance of `class`, as `classes` and their bases define it.
    pub fn call_inherited(&mut self, classes: Cell, class: usize, name: &'a str, call: &Invocation<'a>) {
        let (method, inherited) = (self.cell(), Self::library_method(class, name, call));
        self.look_up(classes, class, name, method, inherited);
        self.call(method, call.clone());
    }

    fn library_method(class: usize, name: &'a str, call: &Invocation<'a>) -> Inherited<'a> {
        let call = call.clone();
        Rc::new(move |graph, base| match base {
            Some(base) if graph.library.is_model_class(&base) => {
                graph.call_model(Value::Instance(class), name, &call)
            }
            Some(base) => graph.call_library(&format!("{base}().{name}"), &call),
            None => graph.call_unknown(&call),
        })
    }

    pub fn call_method(&mut self, receiver: Cell, name: &'a str, call: Invocation<'a>) {
        self.watch(receiver, move |graph, value| graph.call_method_of(receiver, value, name, &call));
    }

    fn call_method_of(&mut self, receiver: Cell, value: Value, name: &'a str, call: &Invocation<'a>) {
        let node = call.node;
        match value {
            Value::Instance(class) => {
                let method = self.cell();
                self.member(class, name, method, Self::library_method(class, name, call));
                self.call(method, call.clone());
            }
            Value::Container(container)
                if !matches!(self.containers[container].shape, Shape::Pipeline(_)) =>
            {
                if !self.container_method(container, name, call) {
                    self.escape_value(value, node);
                    self.call_unknown(call);
                }
            }
            Value::Container(_) | Value::Layer(_) => self.call_model(value, name, call),
            Value::Foreign | Value::Data { .. } => self.call_tensor_method(receiver, value, name, call),
            Value::Text => {
                call.arguments().into_iter().for_each(|argument| self.observe(argument, Usage::Shown, node));
                self.return_foreign(call);
            }
            Value::None => (),
            Value::Number => self.add(call.result, value),
            _ => {
                let callee = self.cell();
                self.attribute_of(receiver, value, name, node, callee);
                self.call(callee, call.clone());
            }
        }
    }

    /// A receiver of unknown class may be a tensor, and may as well be something that keeps its arguments.
    fn call_tensor_method(&mut self, receiver: Cell, value: Value, name: &str, call: &Invocation<'a>) {
        let (node, is_unknown) = (call.node, value == Value::Foreign);
        if is_unknown && self.foreign_dict_method(receiver, name, call) {
            return;
        }
        if is_unknown && self.library.model_method(name, call.syntax()) == Some(ModelMethod::Restores) {
            return self.restore(Usage::RestoredByUnknown, call);
        }
        let Some(operation) = self.library.tensor_method(name, call.syntax()) else {
            self.note(receiver, Usage::Escapes, node);
            return self.call_unknown(call);
        };
        if is_unknown {
            call.arguments().into_iter().for_each(|argument| self.escape(argument, node));
        }
        self.operate(operation, receiver, Some(value), &call.arguments(), call);
    }

    /// A method that every model has.
    fn call_model(&mut self, model: Value, name: &str, call: &Invocation<'a>) {
        let (node, itself) = (call.node, self.cell_of(model));
        match (self.library.model_method(name, call.syntax()), call.first_key(), &call.positional[..]) {
            (Some(ModelMethod::Itself), ..) => {
                self.add(call.result, model);
                self.note_callee(node, Callee::Other);
            }
            (Some(ModelMethod::Inert), ..) => self.call_unknown(call),
            (Some(ModelMethod::Calls(method)), ..) if matches!(model, Value::Instance(_)) => {
                self.call_method(itself, method, call.clone())
            }
            (Some(ModelMethod::SetsAttribute), Some(Key::Text(name)), &[_, value]) => {
                self.store_attribute(itself, name, value, node);
                self.note_callee(node, Callee::Other);
            }
            (Some(ModelMethod::Restores), ..) => self.restore(Usage::Restored, call),
            (Some(ModelMethod::Runs), ..) => {
                self.expose(itself, node);
                self.run_arguments(call);
                self.return_foreign(call);
            }
            _ => {
                self.escape_value(model, node);
                self.call_unknown(call);
            }
        }
    }

    fn restore(&mut self, usage: Usage, call: &Invocation<'a>) {
        call.arguments().into_iter().for_each(|argument| self.observe(argument, usage, call.node));
        self.return_foreign(call);
    }

    fn call_layer(&mut self, operation: Option<Operation>, call: &Invocation<'a>) {
        match (operation, &call.arguments()[..]) {
            (Some(operation), [first, others @ ..]) => self.operate(operation, *first, None, others, call),
            _ => {
                self.run_arguments(call);
                self.return_foreign(call);
            }
        }
    }

    /// Members at known positions are called in order. Any other may come after any.
    fn call_pipeline(&mut self, container: usize, call: &Invocation<'a>) {
        let Shape::Pipeline(known) = self.containers[container].shape else { return self.call_unknown(call) };
        if self.library.model_method("__call__", call.syntax()) == Some(ModelMethod::Runs) {
            return self.call_model(Value::Container(container), "__call__", call);
        }
        // A pipeline that is met twice in one call may contain itself.
        if !self.is_first("pipeline", call.node.id(), Value::Container(container)) {
            self.escape_value(Value::Container(container), call.node);
            return self.call_unknown(call);
        }
        let mut input = self.cell();
        call.arguments().into_iter().for_each(|argument| self.copy(argument, input));
        for position in 0..known.max(1) {
            let member = self.slot(container, Some(Key::Position(position))).unwrap_or(input);
            let output = self.cell();
            self.call(member, call.nested(vec![input], output));
            if known == 0 {
                self.copy(output, input);
            }
            input = output;
        }
        self.copy(input, call.result);
    }

    fn call_library(&mut self, name: &str, call: &Invocation<'a>) {
        if self.call_standard(name, call) {
            return;
        }
        let (node, result) = (call.node, call.result);
        match self.library.function(name, call.syntax()) {
            None => return self.call_unknown(call),
            // With keywords alone, the first argument need not be the input.
            Some(Effect::Operation(_)) if call.positional.is_empty() && call.keywords.len() > 1 => {
                return self.call_unknown(call);
            }
            Some(Effect::Operation(operation)) => {
                let (none, arguments) = (self.cell_of(Value::None), call.arguments());
                let (&first, others) = arguments.split_first().unwrap_or((&none, &[]));
                return self.operate(operation, first, None, others, call);
            }
            Some(Effect::Saves) => {
                call.arguments().into_iter().for_each(|cell| self.observe(cell, Usage::Saved, node))
            }
            Some(Effect::Restores) => self.restore(Usage::Restored, call),
            Some(Effect::Layer(operation)) => {
                self.run_arguments(call);
                self.add(result, Value::Layer(operation));
            }
            Some(Effect::Pipeline) => self.make_pipeline(call),
            Some(Effect::List) => _ = self.call_standard("builtins.list", call),
            Some(Effect::Runs) => {
                self.run_arguments(call);
                self.return_foreign(call);
            }
            Some(Effect::Object) => {
                self.run_arguments(call);
                let object = self.intern(&format!("{name}()"));
                self.originate(result, Value::Imported(object), Origin::Returned, node);
            }
        }
        self.note_callee(node, Callee::Other);
    }

    fn make_pipeline(&mut self, call: &Invocation<'a>) {
        let known = if call.unpacked.is_some() { 0 } else { call.positional.len() };
        let pipeline = self.container(call.node, Shape::Pipeline(known));
        for (position, member) in call.arguments().into_iter().enumerate() {
            self.put(pipeline, (position < known).then_some(Key::Position(position)), member);
        }
        self.add(call.result, Value::Container(pipeline));
    }

    /// `receiver` is the value that `first` has, where the operation is a method.
    fn operate(
        &mut self,
        operation: Operation,
        first: Cell,
        receiver: Option<Value>,
        others: &[Cell],
        call: &Invocation<'a>,
    ) {
        let (node, result) = (call.node, call.result);
        let (first, others) = (self.flatten(&[first], node), self.flatten(others, node));
        if let Some(link) = operation.link {
            let is_computing = link == Link::Computed || operation.in_place;
            if operation.in_place {
                self.write(first, others, node);
            }
            self.link(others, result, if is_computing { Link::Computed } else { Link::Discrete });
            if is_computing || link == Link::Discrete {
                [first, others].into_iter().for_each(|operand| self.note(operand, Usage::Combined, node));
            }
        }
        self.result_of(operation, first, receiver, node, result);
        self.note_callee(node, Callee::Pure);
    }

    pub fn result_of(
        &mut self,
        operation: Operation,
        first: Cell,
        receiver: Option<Value>,
        node: Node<'a>,
        result: Cell,
    ) {
        let (class, is_scalar) = match operation.gives {
            Gives::Tensor => (DataClass::Tensor, false),
            Gives::Scalar => (DataClass::Tensor, true),
            Gives::Array => (DataClass::Array, false),
            Gives::Several => (DataClass::Several, false),
            Gives::Unknown | Gives::Number => (DataClass::Unknown, false),
        };
        let value = match receiver {
            // Tensors, arrays and other classes have methods of one name. Only `numpy` says what it gives.
            Some(Value::Data { class: own, .. }) if class == DataClass::Tensor => {
                Value::Data { class: own, is_scalar }
            }
            Some(_) if class == DataClass::Tensor => Value::Data { class: DataClass::Unknown, is_scalar },
            _ => Value::Data { class, is_scalar },
        };
        match operation.link {
            // A library's object may have a method of this name that returns the object, as a model's `to` does.
            Some(link)
                if link.shares_memory() && receiver == Some(Value::Foreign) && class != DataClass::Array =>
            {
                self.link(first, result, link);
                self.add(result, Value::Foreign);
            }
            Some(link) if link.shares_memory() => {
                self.link(first, result, link);
                self.add(result, value);
            }
            Some(link) => {
                self.link(first, result, link);
                self.originate(result, value, Origin::New, node);
            }
            None if operation.gives == Gives::Number => self.add(result, Value::Number),
            None => self.originate(result, value, Origin::New, node),
        }
    }

    /// The cells' values, and all that their containers hold.
    fn flatten(&mut self, cells: &[Cell], node: Node<'a>) -> Cell {
        let flat = self.cell();
        cells.iter().for_each(|&cell| self.copy(cell, flat));
        self.watch(flat, move |graph, value| match value {
            Value::Container(container) => graph.copy(graph.containers[container].all, flat),
            _ => graph.escape_value(value, node),
        });
        flat
    }
}
