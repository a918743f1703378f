//! Turns expressions into constraints. A form that is not known lets all its values escape.

use super::calls::Invocation;
use super::formats::{self, Argument};
use super::graph::{Binding, Callee, Cell, Key, Shape, Usage, Value};
use super::items::Index;
use super::library::Link;
use super::scopes::Kind;
use super::statements::Builder;
use crate::{Call, Form, Node};

impl<'a> Builder<'a> {
    pub fn expression(&mut self, node: Node<'a>) -> Cell {
        if let Some(&cell) = self.graph.expressions.get(&node.id()) {
            return cell;
        }
        let result = self.graph.cell();
        self.graph.expressions.insert(node.id(), result);
        self.deeper(|builder| {
            if builder.known_expression(node, result).is_none() {
                node.children().into_iter().for_each(|child| builder.escaping(child));
                builder.graph.give_foreign(result, node);
            }
        });
        result
    }

    fn pass_on(&mut self, node: Node<'a>, result: Cell) {
        let value = self.expression(node);
        self.graph.copy(value, result);
    }

    fn known_expression(&mut self, node: Node<'a>, result: Cell) -> Option<()> {
        let parts = node.children();
        match (node.kind(), &parts[..]) {
            ("identifier", _) => self.scopes.read(self.scope, node, result),
            ("none" | "ellipsis", _) => self.graph.add(result, Value::None),
            ("integer" | "float" | "true" | "false" | "not_operator" | "slice", _) => {
                parts.iter().for_each(|&part| _ = self.expression(part));
                self.graph.add(result, Value::Number);
            }
            ("string", _) => {
                parts
                    .iter()
                    .filter(|part| part.is("interpolation"))
                    .for_each(|&field| self.interpolation(field));
                self.graph.add(result, Value::Text);
            }
            ("parenthesized_expression" | "concatenated_string" | "boolean_operator", _) => {
                parts.iter().for_each(|&part| self.pass_on(part, result))
            }
            ("conditional_expression", &[one, test, other]) => {
                self.expression(test);
                [one, other].into_iter().for_each(|part| self.pass_on(part, result));
            }
            ("named_expression", &[name, value]) => {
                let (value, scope) = (self.expression(value), self.scopes.outside_comprehensions(self.scope));
                let variable = self.scopes.bind(&mut self.graph, scope, name.text());
                [variable, result].into_iter().for_each(|cell| self.graph.copy(value, cell));
            }
            ("attribute", &[object, name]) => {
                let object = self.expression(object);
                let attribute = self.graph.attribute(object, name.text(), node);
                self.graph.copy(attribute, result);
            }
            ("subscript", &[object, ..]) => {
                let (object, index) = (self.expression(object), self.index(node));
                let item = self.graph.subscript(object, index, node);
                self.graph.copy(item, result);
            }
            ("call", _) => self.call(Call { node }, result)?,
            ("unary_operator", &[operand]) => {
                let operands = [self.expression(operand), self.graph.cell_of(Value::Number)];
                self.graph.arithmetic(operands, Link::Computed, node, result);
            }
            ("binary_operator", &[left, right]) => self.binary(node, [left, right], result),
            ("comparison_operator", _) => {
                parts.windows(2).for_each(|pair| self.compare(node, [pair[0], pair[1]], result))
            }
            ("tuple" | "expression_list" | "list" | "set", _) => self.display(node, result),
            ("dictionary", _) => self.entries(node, &parts, result),
            (
                "list_comprehension"
                | "set_comprehension"
                | "dictionary_comprehension"
                | "generator_expression",
                _,
            ) => self.comprehension(node, result)?,
            ("lambda", _) => {
                let function = self.function_body(node, Binding::Nothing)?;
                self.graph.add(result, Value::Function(function));
            }
            ("yield", _) => {
                let function = &self.graph.functions[self.function()?];
                let (site, generator) = (function.node, function.result);
                let mut item = parts
                    .first()
                    .map(|&part| self.expression(part))
                    .unwrap_or_else(|| self.graph.cell_of(Value::None));
                if node.has_token("from") {
                    item = self.graph.iterate(item, None, node);
                }
                self.graph.collect(item, site, generator);
                self.graph.give_foreign(result, node);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn index(&mut self, subscript: Node<'a>) -> Index<'a> {
        let (cell, parts) = (self.graph.cell(), subscript.children().split_off(1));
        parts.iter().for_each(|&part| self.pass_on(part, cell));
        let key = match parts[..] {
            [only] => only.string().map(Key::Text).or_else(|| only.text().parse().ok().map(Key::Position)),
            _ => None,
        };
        Index { cell, key, is_slice: parts.iter().any(|part| part.is("slice")) }
    }

    /// A field of an f-string.
    fn interpolation(&mut self, field: Node<'a>) {
        let Some(value) = field.field("expression").map(|value| self.expression(value)) else { return };
        let specification = field.field("format_specifier").filter(|it| it.text() != ":");
        for nested in specification.into_iter().flat_map(Node::children) {
            self.interpolation(nested);
        }
        match specification {
            _ if field.field("type_conversion").is_some() => self.graph.observe(value, Usage::Shown, field),
            Some(_) => (),
            None => self.graph.observe(
                value,
                if field.has_token("=") { Usage::Shown } else { Usage::Formatted },
                field,
            ),
        }
    }

    fn binary(&mut self, node: Node<'a>, [left, right]: [Node<'a>; 2], result: Cell) {
        let operands = [self.expression(left), self.expression(right)];
        if node.has_token("%") {
            let values = match right.form() {
                Form::Sequence(values) if right.unbracketed().is("tuple") => values,
                _ => vec![right],
            };
            let conversions =
                left.template().and_then(formats::percents).filter(|it| it.len() == values.len());
            if let Some(conversions) = conversions {
                for (value, _) in values.into_iter().zip(conversions).filter(|&(_, is_number)| !is_number) {
                    let cell = self.expression(value);
                    self.graph.observe(cell, Usage::Shown, value);
                }
                return self.graph.add(result, Value::Text);
            }
            self.graph.watch(operands[0], move |graph, value| {
                if value == Value::Text || value.is_foreign() {
                    graph.observe(operands[1], Usage::Shown, node);
                }
            });
        }
        self.graph.arithmetic(operands, Link::Computed, node, result);
    }

    fn compare(&mut self, node: Node<'a>, sides: [Node<'a>; 2], result: Cell) {
        let [left, right] = sides.map(|side| self.expression(side));
        let operator = &node.source.text()[sides[0].bytes().end..sides[1].bytes().start];
        let has = |word| operator.split(|c: char| !c.is_alphabetic()).any(|found| found == word);
        if has("is") {
            if !sides.iter().any(|side| side.is("none")) {
                [left, right].into_iter().for_each(|side| self.graph.note(side, Usage::Escapes, node));
            }
        } else if has("in") {
            // A container tries identity before it compares.
            self.graph.observe(left, Usage::Escapes, node);
            self.graph.watch(right, move |graph, value| match value {
                Value::Container(container) if graph.containers[container].shape != Shape::Dict => {
                    graph.observe(graph.containers[container].all, Usage::Escapes, node)
                }
                _ => (),
            });
        } else {
            self.graph.arithmetic([left, right], Link::Discrete, node, result);
        }
        self.graph.add(result, Value::Number);
    }

    /// A tuple, list or set that is written out.
    fn display(&mut self, node: Node<'a>, result: Cell) {
        let parts = node.children();
        let shape = match node.kind() {
            "set" => Shape::Set,
            "tuple" | "expression_list" if !parts.iter().any(|part| part.is("list_splat")) => Shape::Tuple,
            _ => Shape::Sequence,
        };
        let container = self.graph.container(node, shape);
        for (position, part) in parts.into_iter().enumerate() {
            let item = self.unpacked(part).unwrap_or_else(|| self.expression(part));
            self.graph.store_key(container, item, node);
            self.graph.put(container, Some(Key::Position(position)), item);
        }
        self.graph.add(result, Value::Container(container));
    }

    /// The values that `*items` or `**options` gives.
    fn unpacked(&mut self, node: Node<'a>) -> Option<Cell> {
        matches!(node.kind(), "list_splat" | "dictionary_splat").then_some(())?;
        let whole = self.expression(node.children().pop()?);
        Some(if node.is("list_splat") {
            self.graph.iterate(whole, None, node)
        } else {
            self.graph.mapped_values(whole, node)
        })
    }

    fn entries(&mut self, node: Node<'a>, entries: &[Node<'a>], result: Cell) {
        let dict = self.graph.container(node, Shape::Dict);
        for &entry in entries {
            match entry.children()[..] {
                [key, value] => {
                    let [key_cell, value] = [key, value].map(|part| self.expression(part));
                    self.graph.store_key(dict, key_cell, entry);
                    self.graph.put(dict, key.string().map(Key::Text), value);
                }
                [mapping] => {
                    let mapping = self.expression(mapping);
                    self.graph.merge(dict, mapping, entry);
                }
                _ => self.graph.is_abandoned = true,
            }
        }
        self.graph.add(result, Value::Container(dict));
    }

    fn comprehension(&mut self, node: Node<'a>, result: Cell) -> Option<()> {
        let body = node.field("body")?;
        let clauses: Vec<Node> = node.children().into_iter().filter(|&part| part != body).collect();
        // The first iterable belongs to the scope outside.
        self.expression(clauses.first()?.field("right")?);
        self.inside(Kind::Comprehension, |builder| {
            for clause in clauses {
                if clause.is("for_in_clause") {
                    builder.loop_header(clause);
                } else {
                    clause.children().into_iter().for_each(|test| _ = builder.expression(test));
                }
            }
            if body.is("pair") {
                return builder.entries(node, &[body], result);
            }
            let item = builder.expression(body);
            if node.is("set_comprehension") {
                builder.graph.observe(item, Usage::Escapes, node);
            }
            builder.graph.collect(item, node, result);
        });
        Some(())
    }

    fn call(&mut self, call: Call<'a>, result: Cell) -> Option<()> {
        let (node, callee) = (call.node, call.node.field("function")?);
        let mut invocation =
            Invocation { node, positional: Vec::new(), keywords: Vec::new(), unpacked: None, result };
        for item in call.items() {
            if let Some((name, value)) =
                item.field("name").zip(item.field("value")).filter(|_| item.is("keyword_argument"))
            {
                invocation.keywords.push((name.text(), self.expression(value)));
                continue;
            }
            let unpacked = self.unpacked(item);
            if unpacked.is_none() && invocation.unpacked.is_none() {
                invocation.positional.push(self.expression(item));
                continue;
            }
            let value = unpacked.unwrap_or_else(|| self.expression(item));
            let all = *invocation.unpacked.get_or_insert_with(|| self.graph.cell());
            self.graph.copy(value, all);
        }
        if call.is_reflection() {
            let is_at_top = self.function().is_none() && node.loop_statements().next().is_none();
            self.scopes.reflect(&mut self.graph, self.scope, node, is_at_top && call.is_consumed_at_once());
        }
        match (call.receiver(), call.name()) {
            (Some(receiver), Some(name)) if self.format(receiver, name, &invocation).is_none() => {
                if self.call_super(receiver, name, &invocation).is_none() {
                    let receiver = self.expression(receiver);
                    self.graph.call_method(receiver, name, invocation);
                }
            }
            (Some(_), Some(_)) => (),
            _ => {
                let callee = self.expression(callee);
                self.graph.call(callee, invocation);
            }
        }
        Some(())
    }

    /// `"...".format(...)`
    fn format(&mut self, receiver: Node<'a>, name: &str, call: &Invocation<'a>) -> Option<()> {
        let template = receiver.template().filter(|_| name == "format" && call.unpacked.is_none())?;
        for (argument, usage) in formats::braces(template)? {
            let cell = match argument {
                Argument::Position(position) => call.positional.get(position).copied(),
                Argument::Name(name) => call.keyword(name),
            };
            usage.into_iter().zip(cell).for_each(|(usage, cell)| self.graph.observe(cell, usage, call.node));
        }
        self.graph.add(call.result, Value::Text);
        self.graph.note_callee(call.node, Callee::Pure);
        Some(())
    }

    /// `super().name(...)`
    fn call_super(&mut self, receiver: Node<'a>, name: &'a str, call: &Invocation<'a>) -> Option<()> {
        matches!(receiver.form(), Form::Call(call) if call.receiver().is_none() && call.name() == Some("super")).then_some(())?;
        let mut kinds = self.scopes.kinds(self.scope);
        let (Kind::Function(method), Kind::Class(owner)) = (kinds.next()?, kinds.next()?) else {
            return None;
        };
        drop(kinds);
        let (&(_, itself), call) = (self.graph.functions[method].parameters.first()?, call.clone());
        self.graph.watch(itself, move |graph, value| match value {
            Value::Instance(class) => {
                // With several bases, the next class in order may be a sibling of this one.
                let (bases, own) = (graph.cell(), graph.classes[owner].bases);
                graph.copy(own, bases);
                if graph.classes[class].node.field("superclasses").is_some_and(|it| it.children().len() > 1) {
                    graph.escape_value(value, call.node);
                    graph.call_unknown(&call);
                }
                graph.call_inherited(bases, class, name, &call);
            }
            _ => graph.call_unknown(&call),
        });
        Some(())
    }
}

impl<'a> Node<'a> {
    /// The text of one or more string literals that have no fields of their own, with their quotes and escapes.
    pub(super) fn template(self) -> Option<&'a str> {
        let literal = self.unbracketed();
        let is_plain =
            !literal.has_token("comment") && !literal.inwards().any(|part| part.is("interpolation"));
        (matches!(literal.kind(), "string" | "concatenated_string") && is_plain).then(|| literal.text())
    }
}
