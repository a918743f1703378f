//! What the code does with a variable or an attribute, wherever it names one.

use crate::{Call, Form, Node, Source};

const ADDING_METHODS: [&str; 8] =
    ["append", "appendleft", "add", "insert", "setdefault", "put", "put_nowait", "push"];
const EXTENDING_METHODS: [&str; 3] = ["extend", "extendleft", "update"];
const EVICTING_METHODS: [&str; 5] = ["pop", "popleft", "popitem", "remove", "discard"];
/// `heapq` and `bisect` take the list as their first argument.
const ADDING_FUNCTIONS: [&str; 4] = ["heappush", "insort", "insort_left", "insort_right"];
const EVICTING_FUNCTIONS: [&str; 3] = ["heappop", "heappushpop", "heapreplace"];
/// These look at a container and not at its items.
const MEASURING_FUNCTIONS: [&str; 5] = ["len", "bool", "type", "isinstance", "id"];

#[derive(Clone, Copy)]
pub enum Use<'a> {
    /// It is given a value that does not come from the old one: by `=`, `for`, `as`, or as a parameter.
    Bound,
    Deleted,
    Filled(Store<'a>),
    /// `clear()`
    Emptied,
    /// Some items are taken out.
    Evicted,
    /// Only its length or its keys matter, or one item, the best one or the latest few are read.
    Partial,
    /// All of it is passed on, returned or gone through.
    Whole,
}

#[derive(Clone, Copy)]
pub struct Store<'a> {
    /// The variable or attribute.
    pub target: Node<'a>,
    pub how: How<'a>,
    pub value: Node<'a>,
}

impl<'a> Store<'a> {
    /// The subscripts between the target and what is stored to: two in `log[a][b].append(x)`.
    pub fn subscripts(self) -> Vec<Node<'a>> {
        let subscripted = self.target.outwards().take_while(|node| node.is_field("subscript", "value"));
        subscripted.filter_map(|node| node.parent()?.field("subscript")).collect()
    }

    /// How many containers deep in the target the value ends up.
    pub fn depth(self) -> usize {
        let subscripts = self.subscripts().len();
        let item = self.target.outwards().nth(subscripts);
        let calls = std::iter::successors(item.and_then(Node::method_call), |call| call.node.method_call());
        subscripts + if self.how == How::Added { calls.count() } else { 0 }
    }

    /// Whether the statement gives the value, or parts of it, to other names as well.
    pub fn is_shared(self) -> bool {
        let is_another = |node: Node| {
            matches!(node.kind(), "pattern_list" | "tuple_pattern")
                || (node.is("assignment") && node.is_field("assignment", "right"))
        };
        self.target.statement().is_some_and(|statement| statement.own_parts().any(is_another))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum How<'a> {
    /// `log.append(x)` or `log[key] = x`
    Added,
    /// `log.extend(xs)`
    Extended,
    /// `total += x`
    Augmented,
    /// `total = f(total, x)`
    Derived,
    /// `buffer.copy_(x)`, with the method's name.
    InPlace(&'a str),
}

impl Source {
    /// Each variable and each `object.name` of this name.
    pub fn references(&self, name: &str) -> Vec<Node<'_>> {
        self.identifiers(name).into_iter().filter_map(Node::as_reference).collect()
    }
}

impl<'a> Node<'a> {
    pub(crate) fn as_reference(self) -> Option<Node<'a>> {
        let labels = ["keyword_argument", "function_definition", "class_definition"];
        match self.parent()? {
            parent if self.is_field("attribute", "attribute") => Some(parent),
            _ if labels.iter().any(|kind| self.is_field(kind, "name")) => None,
            parent if matches!(parent.kind(), "dotted_name" | "global_statement" | "nonlocal_statement") => {
                None
            }
            _ => Some(self),
        }
    }

    /// What happens to this reference.
    pub fn usage(self) -> Use<'a> {
        let deeper = |node: &Node<'a>| node.parent().filter(|_| node.is_field("subscript", "value"));
        let item = std::iter::successors(Some(self), deeper).last().unwrap_or(self);
        let is_item = item != self;
        let store = |how, value| Use::Filled(Store { target: self, how, value });
        if let Some(assignment) = item.assigned_by() {
            let Some(value) = assignment.assigned_value() else { return Use::Bound };
            let reads_itself = value.inwards().any(|part| part.is_same_as(item));
            return match value.form() {
                Form::Subscript(object) if object.text() == self.text() => Use::Evicted,
                // As in `best = sorted(best)[:3]`.
                Form::Subscript(object)
                    if reads_itself && value.is_an_end() && object.is_call_of("sorted") =>
                {
                    Use::Evicted
                }
                _ if assignment.is("augmented_assignment") => store(How::Augmented, value),
                _ if reads_itself => store(How::Derived, value),
                _ if is_item => store(How::Added, value),
                _ => Use::Bound,
            };
        }
        match item.outwards().skip(1).find(|node| !node.is("expression_list")) {
            Some(statement) if statement.is("delete_statement") => {
                return if is_item { Use::Evicted } else { Use::Deleted };
            }
            _ if self.is_parameter() || self.is_target() => return Use::Bound,
            _ => (),
        }
        if let Some(usage) = item.method_call().and_then(|call| self.usage_by_method(call)) {
            return usage;
        }
        if let Some(call) = item.calls_around().next().filter(|call| call.arguments().first() == Some(&item))
        {
            match (call.name().unwrap_or_default(), &call.arguments()[..]) {
                (name, &[_, value]) if ADDING_FUNCTIONS.contains(&name) => return store(How::Added, value),
                (name, _) if EVICTING_FUNCTIONS.contains(&name) => return Use::Evicted,
                _ => (),
            }
        }
        let is_tested = |parent: Node| {
            matches!(parent.kind(), "comparison_operator" | "not_operator" | "boolean_operator")
                || parent.field("condition") == Some(self)
        };
        let is_measured = self.parent().is_some_and(|list| list.is("argument_list"))
            && self
                .calls_around()
                .next()
                .and_then(Call::name)
                .is_some_and(|name| MEASURING_FUNCTIONS.contains(&name));
        let is_searched = self
            .calls_around()
            .next()
            .is_some_and(|call| matches!(call.name(), Some("max" | "min")) && call.keyword("key").is_some());
        // In a dict of lists, `log["loss"]` is the container.
        let picks_one = is_item
            && item.field("subscript").is_some_and(|index| !matches!(index.kind(), "slice" | "string"));
        if picks_one
            || (is_item && matches!(item.slice_bounds(), Some((Some(start), None)) if start.is_negated()))
            || is_measured
            || is_searched
            || self.parent().is_some_and(is_tested)
        {
            Use::Partial
        } else {
            Use::Whole
        }
    }

    /// Whether it is written as `other` is, or gets that attribute by `getattr`.
    fn is_same_as(self, other: Node) -> bool {
        match (self.form(), other.form()) {
            (Form::Call(call), Form::Attribute(object, name)) if call.name() == Some("getattr") => {
                matches!(call.arguments()[..], [of, key, ..] if of.text() == object.text() && key.string() == Some(name))
            }
            _ => self.text() == other.text() && self.kind() == other.kind(),
        }
    }

    /// Whether it is a slice such as `log[:5]` or `log[-n:]`, whose length does not grow with the container's.
    fn is_an_end(self) -> bool {
        match self.slice_bounds() {
            Some((Some(start), None)) => start.is_negated(),
            Some((None, Some(stop))) => !stop.is_negated(),
            _ => false,
        }
    }

    /// Whether this reference's statement cuts it to a set length, as `log = log[-n:]` and `del log[:-n]` do.
    pub fn is_trimmed(self) -> bool {
        let deleted = self.parent().and_then(Node::slice_bounds).is_some_and(|bounds| match bounds {
            (Some(start), None) => !start.is_negated(),
            (None, Some(stop)) => stop.is_negated(),
            _ => false,
        });
        matches!(self.usage(), Use::Evicted)
            && self.assigned_by().and_then(Node::assigned_value).map_or(deleted, Node::is_an_end)
    }

    /// The start and stop of `x[start:stop]`, if it has no stride.
    fn slice_bounds(self) -> Option<(Option<Node<'a>>, Option<Node<'a>>)> {
        self.field("subscript")?.bounds()
    }

    fn is_negated(self) -> bool {
        self.is("unary_operator") && self.field("operator").is_some_and(|operator| operator.is("-"))
    }

    fn is_call_of(self, function: &str) -> bool {
        matches!(self.form(), Form::Call(call) if call.name() == Some(function))
    }

    /// Whether it is `a % b`, or a variable or attribute that is somewhere given such a value.
    pub fn wraps_around(self) -> bool {
        let is_remainder = |node: Node| {
            node.unbracketed().field("operator").is_some_and(|operator| matches!(operator.kind(), "%" | "%="))
                && node.unbracketed().field("left").is_some_and(|left| !left.is("string"))
        };
        let references = match self.form() {
            Form::Name(name) => self.source.variable(name, self).references,
            Form::Attribute(_, name) => self.source.references(name),
            _ => Vec::new(),
        };
        let mut assignments =
            references.into_iter().filter(|it| it.text() == self.text()).filter_map(Node::assigned_by);
        is_remainder(self)
            || assignments.any(|it| is_remainder(it) || it.assigned_value().is_some_and(is_remainder))
    }

    /// The call in `self.method(...)`.
    pub(crate) fn method_call(self) -> Option<Call<'a>> {
        let method = self.parent().filter(|_| self.is_field("attribute", "object"))?;
        Some(Call { node: method.parent().filter(|_| method.is_field("call", "function"))? })
    }

    fn usage_by_method(self, first: Call<'a>) -> Option<Use<'a>> {
        let store = |how, value| Use::Filled(Store { target: self, how, value });
        let mut usage = None;
        for call in std::iter::successors(Some(first), |call| call.node.method_call()) {
            let (method, mut arguments) = (call.name()?, call.arguments());
            match method {
                "clear" => return Some(Use::Emptied),
                "get" | "setdefault" if call.node.method_call().is_some() => usage = Some(Use::Partial),
                "get" => return Some(Use::Partial),
                "put" | "put_nowait" => return Some(store(How::Added, *arguments.first()?)),
                _ if ADDING_METHODS.contains(&method) => return Some(store(How::Added, arguments.pop()?)),
                _ if EXTENDING_METHODS.contains(&method) => {
                    return Some(store(How::Extended, *arguments.first()?));
                }
                _ if EVICTING_METHODS.contains(&method) => return Some(Use::Evicted),
                // In `mean.mul_(decay).add_(x).div_(n)` the others only scale.
                "mul_" | "div_" if usage.is_some() => (),
                _ if method.ends_with('_') => {
                    let value = arguments.into_iter().find(|value| !matches!(value.form(), Form::Literal));
                    usage = value.map(|value| store(How::InPlace(method), value)).or(usage);
                }
                _ => break,
            }
        }
        usage
    }

    /// Itself, with the brackets and commas of any unpacking that it is part of.
    fn whole_target(self) -> Node<'a> {
        let is_pattern = |node: &Node| {
            matches!(node.kind(), "pattern_list" | "tuple_pattern" | "list_pattern" | "list_splat_pattern")
        };
        self.outwards().skip(1).take_while(is_pattern).last().unwrap_or(self)
    }

    pub(crate) fn assigned_by(self) -> Option<Node<'a>> {
        let target = self.whole_target();
        let assigns =
            target.is_field("assignment", "left") || target.is_field("augmented_assignment", "left");
        target.parent().filter(|_| assigns)
    }

    /// The right end of `a = b = value`.
    pub(crate) fn assigned_value(self) -> Option<Node<'a>> {
        let chain = std::iter::successors(self.field("right"), |right| {
            right.is("assignment").then(|| right.field("right"))?
        });
        chain.last()
    }

    /// Whether `for`, `as` or `:=` binds it.
    pub(crate) fn is_target(self) -> bool {
        let target = self.whole_target();
        target.is_field("for_statement", "left")
            || target.is_field("for_in_clause", "left")
            || target.is_field("named_expression", "name")
            || target.parent().is_some_and(|parent| parent.is("as_pattern_target"))
    }

    pub(crate) fn is_parameter(self) -> bool {
        self.parent().is_some_and(|parent| match parent.kind() {
            "parameters" | "lambda_parameters" | "typed_parameter" | "dictionary_splat_pattern" => true,
            "list_splat_pattern" => parent.is_parameter(),
            _ => parent.field("name") == Some(self) && parent.kind().ends_with("default_parameter"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(text: &str) -> String {
        match Source::parse(text).references("log").first().map(|reference| reference.usage()) {
            Some(Use::Filled(store)) => format!("{:?} {}", store.how, store.value.text()),
            Some(Use::Bound) => "bound".into(),
            Some(Use::Deleted) => "deleted".into(),
            Some(Use::Emptied) => "emptied".into(),
            Some(Use::Evicted) => "evicted".into(),
            Some(Use::Partial) => "partial".into(),
            Some(Use::Whole) => "whole".into(),
            None => "none".into(),
        }
    }

    #[test]
    fn a_bound_shows_in_a_slice_or_a_remainder() {
        let trims = |text| Source::parse(text).references("log")[0].is_trimmed();
        assert!(
            ["log = log[-n:]", "del log[:-9]", "del log[k:]", "log = sorted(log)[:3]"].into_iter().all(trims)
        );
        assert!(!["log = log[1:]", "del log[0]", "del log[:2]", "x = log[-9:]"].into_iter().any(trims));
        let wraps = |text| {
            let source = Source::parse(text);
            source.references("log")[0].parent().unwrap().field("subscript").unwrap().wraps_around()
        };
        assert!(
            ["log[i % n] = x", "log[s.at] = x; s.at = (s.at + 1) % n", "log[i] = x; i %= n"]
                .into_iter()
                .all(wraps)
        );
        assert!(!["log[i] = x; i += 1", "log['step%d' % i] = x"].into_iter().any(wraps));
    }

    #[test]
    fn each_use_is_told_from_the_others() {
        for (text, expected) in [
            ("self.log['a'].append((1, f(x)))", "Added (1, f(x))"),
            ("log.setdefault(k, []).append(x)", "Added x"),
            ("if i % 2: log[i] = x", "Added x"),
            ("entry = log[key] = Entry()", "Added Entry()"),
            ("log.extend(xs)", "Extended xs"),
            ("for x in xs: log += x * 2", "Augmented x * 2"),
            ("out, log = cell(x, log)", "Derived cell(x, log)"),
            ("log[k] = log[k] + x", "Derived log[k] + x"),
            ("log.mul_(0.9).add_(y, alpha=a).div_(n)", "InPlace(\"add_\") y"),
            ("s.log = getattr(s, 'log', 0) + x", "Derived getattr(s, 'log', 0) + x"),
            ("self.log = log", "bound"),
            ("log: list[Tensor] = []", "bound"),
            ("def f(x, *log): pass", "bound"),
            ("def f(log: int = 1): pass", "bound"),
            ("for i, (log, y) in z: pass", "bound"),
            ("with f() as log: pass", "bound"),
            ("del x, log", "deleted"),
            ("del log[0]", "evicted"),
            ("log = log[-9:]", "evicted"),
            ("print(log.pop())", "evicted"),
            ("heapq.heappush(log, (score, x))", "Added (score, x)"),
            ("heapq.heappop(log)", "evicted"),
            ("log = sorted(log, key=f)[:3]", "evicted"),
            ("torch.stack(log[-n:])", "partial"),
            ("torch.stack(log[1:])", "whole"),
            ("torch.stack(log[:-1])", "whole"),
            ("torch.stack(log[::10])", "whole"),
            ("log.clear()", "emptied"),
            ("x = log[-1]", "partial"),
            ("print(len(log))", "partial"),
            ("if k in log: pass", "partial"),
            ("best = max(log.values(), key=score)", "partial"),
            ("torch.cat(log)", "whole"),
            ("torch.cat(log['a'])", "whole"),
            ("for x in log.values(): pass", "whole"),
            ("def f(x=log): pass", "whole"),
            ("blog.append(f(log=1))", "none"),
        ] {
            assert_eq!(usage(text), expected, "{text}");
        }
    }
}
