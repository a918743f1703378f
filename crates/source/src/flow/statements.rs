//! Turns statements into constraints. A form that is not known lets all its values escape.

use super::calls::is_special;
use super::graph::{Binding, Cell, Class, Function, Graph, Origin, Shape, Value};
use super::library::Link;
use super::scopes::{Kind, Scopes};
use crate::{Form, Node};

/// Deeper syntax than this is generated code, and would overflow the stack.
const DEEPEST: usize = 150;

/// These methods take over every access to an attribute.
const ATTRIBUTE_HOOKS: [&str; 4] = ["__getattr__", "__getattribute__", "__setattr__", "__new__"];

pub struct Builder<'a> {
    pub graph: Graph<'a>,
    pub scopes: Scopes<'a>,
    pub scope: usize,
    /// What a relative import starts from.
    package: &'a str,
    depth: usize,
}

impl<'a> Builder<'a> {
    pub fn new(graph: Graph<'a>) -> Builder<'a> {
        Builder { graph, scopes: Scopes::default(), scope: 0, package: "", depth: 0 }
    }

    pub fn file(&mut self, module: &'a str, is_package: bool, root: Node<'a>) {
        self.package =
            if is_package { module } else { module.rsplit_once('.').map_or("", |(package, _)| package) };
        self.scope = self.scopes.open(Kind::Module(module), None);
        self.statement(root);
    }

    /// Runs `build` one level deeper, unless that is too deep.
    pub fn deeper<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.depth += 1;
        self.graph.is_abandoned |= self.depth > DEEPEST;
        let built = (!self.graph.is_abandoned).then(|| build(self));
        self.depth -= 1;
        built
    }

    pub fn inside<T>(&mut self, kind: Kind<'a>, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.scope;
        self.scope = self.scopes.open(kind, Some(outer));
        let built = build(self);
        self.scope = outer;
        built
    }

    fn statement(&mut self, node: Node<'a>) {
        self.deeper(|builder| builder.known_statement(node));
    }

    fn known_statement(&mut self, node: Node<'a>) -> Option<()> {
        match node.kind() {
            // A test only asks for a truth value.
            "module"
            | "block"
            | "expression_statement"
            | "if_statement"
            | "elif_clause"
            | "else_clause"
            | "while_statement"
            | "try_statement"
            | "finally_clause"
            | "except_clause"
            | "with_statement"
            | "with_clause"
            | "assert_statement"
            | "case_clause"
            | "if_clause"
            | "delete_statement" => node.children().into_iter().for_each(|child| self.statement(child)),
            "pass_statement" | "break_statement" | "continue_statement" | "future_import_statement" => (),
            "assignment" => _ = self.assignment(node),
            "augmented_assignment" => self.augmented_assignment(node)?,
            "for_statement" => {
                self.loop_header(node)?;
                [node.field("body"), node.field("alternative")]
                    .into_iter()
                    .flatten()
                    .for_each(|it| self.statement(it));
            }
            "return_statement" => {
                let value = match node.children().pop() {
                    Some(value) => self.expression(value),
                    None => self.graph.cell_of(Value::None),
                };
                self.graph.copy(value, self.graph.functions[self.function()?].result);
            }
            "with_item" | "as_pattern" => self.context(node),
            "global_statement" | "nonlocal_statement" => {
                for name in node.children() {
                    self.scopes.declare(self.scope, name.text(), node.is("global_statement"));
                }
            }
            "import_statement" | "import_from_statement" => self.import(node),
            "function_definition" | "class_definition" => self.definition(node, &[])?,
            "decorated_definition" => {
                let decorators = node.children().into_iter().filter(|child| child.is("decorator"));
                let decorators: Vec<Node> = decorators.filter_map(|it| it.children().pop()).collect();
                self.definition(node.field("definition")?, &decorators)?
            }
            "case_pattern" => {
                for name in node.inwards().filter(|part| part.is("identifier")) {
                    let captured = self.expression(name);
                    self.graph.escape_variable(captured, node);
                    self.assign(name, captured);
                }
            }
            kind if kind.ends_with("_statement") => {
                for child in node.children() {
                    if child.is("block") { self.statement(child) } else { self.escaping(child) }
                }
            }
            _ => _ = self.expression(node),
        }
        Some(())
    }

    pub fn escaping(&mut self, node: Node<'a>) {
        let value = self.expression(node);
        self.graph.escape(value, node);
    }

    pub fn function(&self) -> Option<usize> {
        self.scopes
            .kinds(self.scope)
            .find_map(|kind| if let Kind::Function(index) = kind { Some(index) } else { None })
    }

    /// An item of `with`, or `except ... as name`.
    fn context(&mut self, node: Node<'a>) {
        for part in node.children() {
            match part.kind() {
                "as_pattern" => self.context(part),
                "as_pattern_target" => {
                    let value = self.graph.cell();
                    self.graph.give_foreign(value, node);
                    self.assign(part.children().pop().unwrap_or(part), value);
                }
                _ => self.escaping(part),
            }
        }
    }

    /// Binds the target of a `for` statement or clause.
    pub fn loop_header(&mut self, node: Node<'a>) -> Option<()> {
        let iterable = self.expression(node.field("right")?);
        let item = self.graph.iterate(iterable, None, node);
        self.assign(node.field("left")?, item);
        Some(())
    }

    fn assignment(&mut self, node: Node<'a>) -> Option<Cell> {
        let right = node.field("right")?;
        let value = if right.is("assignment") { self.assignment(right)? } else { self.expression(right) };
        self.assign(node.field("left")?, value);
        Some(value)
    }

    fn augmented_assignment(&mut self, node: Node<'a>) -> Option<()> {
        let target = node.field("left")?;
        let (old, operand, new) =
            (self.expression(target), self.expression(node.field("right")?), self.graph.cell());
        self.graph.arithmetic([old, operand], Link::Computed, node, new);
        self.graph.watch(old, move |graph, value| match value {
            Value::Container(container) if graph.containers[container].shape == Shape::Dict => {
                graph.merge(container, operand, node)
            }
            Value::Container(container) => {
                let items = graph.iterate(operand, None, node);
                graph.put(container, None, items);
            }
            Value::Text => graph.observe(operand, super::Usage::Shown, node),
            _ if value.may_be_tensor() => graph.write(old, operand, node),
            _ => (),
        });
        self.assign(target, new);
        Some(())
    }

    pub fn assign(&mut self, target: Node<'a>, value: Cell) {
        let parts = target.children();
        match (target.kind(), &parts[..]) {
            ("identifier" | "as_pattern_target", _) => self.bind(target.text(), value),
            ("attribute", &[object, name]) => {
                let object = self.expression(object);
                self.graph.store_attribute(object, name.text(), value, target);
            }
            ("subscript", &[object, ..]) => {
                let (object, index) = (self.expression(object), self.index(target));
                self.graph.store_item(object, index, value, target);
            }
            ("parenthesized_expression", &[inner]) => self.assign(inner, value),
            ("tuple_pattern", &[inner]) if !target.text().contains(',') => self.assign(inner, value),
            ("list_splat_pattern" | "list_splat", &[rest]) => {
                let list = self.graph.cell();
                self.graph.collect(value, target, list);
                self.assign(rest, list);
            }
            ("pattern_list" | "tuple_pattern" | "list_pattern" | "tuple" | "list", _) => {
                let has_star = parts.iter().any(|part| part.kind().starts_with("list_splat"));
                for (position, &part) in parts.iter().enumerate() {
                    let item = self.graph.iterate(value, (!has_star).then_some(position), target);
                    self.assign(part, item);
                }
            }
            _ => self.graph.is_abandoned = true,
        }
    }

    pub fn bind(&mut self, name: &'a str, value: Cell) {
        let variable = self.scopes.bind(&mut self.graph, self.scope, name);
        self.graph.copy(value, variable);
    }

    fn import(&mut self, node: Node<'a>) {
        if node.mentions("__main__") {
            self.graph.reaches_script.get_or_insert(node);
        }
        let from = node.field("module_name");
        let module = from.map(|from| self.graph.module(&absolute(self.package, from.text())));
        for item in node.children().into_iter().filter(|&item| Some(item) != from) {
            let (path, alias) =
                (item.field("name").unwrap_or(item).text(), item.field("alias").map(Node::text));
            let first = path.split('.').next().unwrap_or(path);
            let value = match module {
                Some(module) if item.is("wildcard_import") => {
                    return self.scopes.import_all(self.scope, module);
                }
                Some(module) => {
                    let module = self.graph.cell_of(module);
                    self.graph.attribute(module, path, item)
                }
                None => {
                    let (module, cell) =
                        (self.graph.module(if alias.is_some() { path } else { first }), self.graph.cell());
                    self.graph.originate(cell, module, Origin::Given, item);
                    cell
                }
            };
            self.bind(alias.unwrap_or(first), value);
        }
    }

    fn definition(&mut self, node: Node<'a>, decorators: &[Node<'a>]) -> Option<()> {
        let name = node.field("name")?.text();
        let has = |names: &[&str]| decorators.iter().any(|it| names.contains(&decorator_name(*it)));
        let owner = self.scopes.kinds(self.scope).next()?;
        let value = match (node.is("class_definition"), owner) {
            (true, _) => Value::Class(self.class(node, has(&["dataclass"]))?),
            (false, Kind::Class(class)) => {
                let binding = match () {
                    () if has(&["staticmethod"]) => Binding::Nothing,
                    () if has(&["classmethod"]) => Binding::Class,
                    () if has(&["property", "setter", "cached_property"]) => Binding::Property,
                    () => Binding::Instance,
                };
                let function = self.function_body(node, binding)?;
                self.graph.classes[class].methods.entry(name).or_default().push(function);
                Value::Function(function)
            }
            (false, _) => Value::Function(self.function_body(node, Binding::Nothing)?),
        };
        const KNOWN: [&str; 7] = [
            "dataclass",
            "staticmethod",
            "classmethod",
            "property",
            "setter",
            "cached_property",
            "abstractmethod",
        ];
        for &decorator in decorators.iter().filter(|&&it| !KNOWN.contains(&decorator_name(it))) {
            self.decorate(value, decorator);
        }
        if !matches!((value, owner), (Value::Function(_), Kind::Class(_))) {
            let cell = self.graph.cell_of(value);
            self.bind(name, cell);
        }
        Some(())
    }

    /// A decorator may do anything with the function, its arguments and its results.
    fn decorate(&mut self, decorated: Value, node: Node<'a>) {
        let decorator = self.expression(node);
        self.graph.escape(decorator, node);
        self.graph.watch(decorator, move |graph, value| {
            if matches!(value, Value::Imported(name) if graph.library.is_transparent(&graph.name(name))) {
                return;
            }
            graph.escape_value(decorated, node);
            if let Value::Function(index) = decorated {
                graph.functions[index].is_wrapped = true;
                let function = &graph.functions[index];
                let rest = function.rest.into_iter().flatten().map(|rest| graph.containers[rest].all);
                let cells =
                    function.parameters.iter().map(|&(_, cell)| cell).chain(rest).chain([function.result]);
                cells.collect::<Vec<_>>().into_iter().for_each(|cell| graph.escape_variable(cell, node));
            }
        });
    }

    /// Of a `def` or a `lambda`.
    pub fn function_body(&mut self, node: Node<'a>, binding: Binding) -> Option<usize> {
        let (index, result, body) = (self.graph.functions.len(), self.graph.cell(), node.field("body")?);
        let function = Function {
            node,
            parameters: Vec::new(),
            positional: 0,
            rest: [None; 2],
            result,
            binding,
            is_called: false,
            is_wrapped: false,
        };
        self.graph.functions.push(function);
        let parameters = node.field("parameters").map(Node::children).unwrap_or_default();
        let defaults: Vec<_> =
            parameters.iter().map(|it| it.field("value").map(|value| self.expression(value))).collect();
        self.inside(Kind::Function(index), |builder| {
            let mut takes_positions = true;
            for (parameter, default) in parameters.into_iter().zip(defaults) {
                takes_positions &= !parameter.text().starts_with('*');
                builder.parameter(index, parameter, default, takes_positions);
            }
            if node.is("lambda") {
                let value = builder.expression(body);
                return builder.graph.copy(value, result);
            }
            builder.statement(body);
            // The function may end with no `return`, and a coroutine's result goes through the event loop.
            if !body
                .children()
                .pop()
                .is_some_and(|last| matches!(last.kind(), "return_statement" | "raise_statement"))
            {
                builder.graph.add(result, Value::None);
            }
            if node.text().starts_with("async") {
                builder.graph.escape_variable(result, node);
            }
        });
        Some(index)
    }

    fn parameter(
        &mut self,
        function: usize,
        node: Node<'a>,
        default: Option<Cell>,
        is_positional: bool,
    ) -> Option<()> {
        let name = node.inwards().find(|part| part.is("identifier"))?.text();
        let cell = self.graph.cell();
        self.bind(name, cell);
        default.into_iter().for_each(|default| self.graph.copy(default, cell));
        let stars = node.text().bytes().take_while(|&byte| byte == b'*').count();
        if stars > 0 {
            let rest = self.graph.container(node, if stars == 1 { Shape::Sequence } else { Shape::Dict });
            self.graph.add(cell, Value::Container(rest));
            self.graph.functions[function].rest[stars.min(2) - 1] = Some(rest);
        } else {
            self.graph.functions[function].parameters.push((name, cell));
            self.graph.functions[function].positional += usize::from(is_positional);
        }
        Some(())
    }

    fn class(&mut self, node: Node<'a>, is_dataclass: bool) -> Option<usize> {
        let (index, bases, body) = (self.graph.classes.len(), self.graph.cell(), node.field("body")?);
        let written = node.field("superclasses").map(Node::children).unwrap_or_default();
        let annotated = body.children().into_iter().filter_map(|statement| statement.children().pop());
        let fields = annotated.filter(|it| it.is("assignment") && it.field("type").is_some());
        let fields = fields.filter_map(|it| Some(it.field("left")?.text())).collect();
        let (methods, variables, attributes) = Default::default();
        let fields = is_dataclass.then_some(fields);
        self.graph.classes.push(Class {
            node,
            bases,
            methods,
            variables,
            attributes,
            fields,
            escaped: None,
            is_exposed: false,
            has_implicit_methods: false,
        });
        for base in written.iter().filter(|base| base.text() != "object") {
            let base = self.expression(*base);
            self.graph.copy(base, bases);
        }
        self.inside(Kind::Class(index), |builder| builder.statement(body));
        let class = &self.graph.classes[index];
        // Inherited fields come first, and `InitVar` goes to a method.
        let has_unknown_fields = is_dataclass
            && (!written.is_empty() || class.methods.contains_key("__init__") || body.mentions("InitVar"));
        let is_opaque =
            has_unknown_fields || ATTRIBUTE_HOOKS.iter().any(|hook| class.methods.contains_key(hook));
        let metaclass = written.iter().any(|base| base.is("keyword_argument"));
        if is_opaque || metaclass {
            self.graph.classes[index].fields = None;
            self.graph.escape_value(Value::Class(index), node);
            self.graph.give_foreign(bases, node);
        }
        self.graph.for_each_class(index, move |graph, base| graph.inherit(index, base));
        Some(index)
    }
}

impl<'a> Graph<'a> {
    /// What the instances of `class` get from one of the user's classes that it is or derives from.
    fn inherit(&mut self, class: usize, base: usize) {
        let node = self.classes[base].node;
        let is_implicit = |(name, functions): (&&str, &Vec<usize>)| {
            is_special(name) || functions.iter().any(|&it| self.functions[it].binding == Binding::Property)
        };
        self.classes[class].has_implicit_methods |= self.classes[base].methods.iter().any(is_implicit);
        if base != class && (self.classes[base].fields.is_some() || self.classes[base].escaped == Some(node))
        {
            self.escape_value(Value::Class(class), node);
            self.give_foreign(self.classes[class].bases, node);
        }
        // A function in a class's variable is bound like a method, which shifts its arguments.
        for variable in self.classes[base].variables.values().copied().collect::<Vec<_>>() {
            self.watch(variable, move |graph, value| {
                if matches!(value, Value::Function(_)) {
                    graph.escape_value(Value::Class(class), node);
                }
            });
        }
        self.watch(self.classes[base].bases, move |graph, value| match value {
            Value::Class(_) => (),
            Value::Imported(name) if graph.library.is_model_class(&graph.name(name)) => (),
            _ => graph.expose_instance(class),
        });
    }
}

/// `dataclass` for each of `dataclass`, `dataclasses.dataclass` and `dataclass(slots=True)`.
fn decorator_name(decorator: Node<'_>) -> &str {
    match decorator.form() {
        Form::Call(call) => call.name(),
        _ => decorator.last_name(),
    }
    .unwrap_or_default()
}

/// The module that `from path import` means inside this package.
fn absolute(package: &str, path: &str) -> String {
    let name = path.trim_start_matches('.');
    let Some(levels) = (path.len() - name.len()).checked_sub(1) else { return path.into() };
    let parts: Vec<&str> = package.split('.').collect();
    let kept = parts[..parts.len().saturating_sub(levels)].iter().copied().chain([name]);
    kept.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".")
}
