//! The functions of Python's standard library that are known to the analysis.

use super::calls::Invocation;
use super::formats;
use super::graph::{Callee, Graph, Origin, Shape, Usage, Value};
use super::library::Link;

impl<'a> Graph<'a> {
    /// Returns false if the function is not known, or is called in a way that is not.
    pub fn call_standard(&mut self, name: &str, call: &Invocation<'a>) -> bool {
        let (node, result) = (call.node, call.result);
        let mut callee = Callee::Pure;
        match (name.strip_prefix("builtins.").unwrap_or(name), &call.positional[..]) {
            ("print" | "str" | "repr", _) => {
                call.arguments().into_iter().for_each(|argument| self.observe(argument, Usage::Shown, node));
                self.add(result, Value::Text);
                callee = if name == "builtins.print" { Callee::Other } else { callee };
            }
            (
                "len" | "float" | "int" | "bool" | "isinstance" | "any" | "all" | "time.time"
                | "time.perf_counter",
                _,
            ) => self.add(result, Value::Number),
            // A tensor becomes a `float` on the way in.
            (
                "math.exp" | "math.log" | "math.sqrt" | "math.isnan" | "math.isfinite" | "math.ceil"
                | "math.floor",
                _,
            ) => self.add(result, Value::Number),
            ("range", _) => {
                let number = self.cell_of(Value::Number);
                self.collect(number, node, result);
            }
            _ if call.unpacked.is_some() => return false,
            ("logging.getLogger", _) => {
                let logger = self.intern("logging.getLogger()");
                self.originate(result, Value::Imported(logger), Origin::Returned, node);
                callee = Callee::Other;
            }
            (name, arguments) if is_logging(name) && call.keywords.is_empty() => {
                let template = call.syntax().arguments().first().and_then(|message| message.template());
                let are_numbers = template.and_then(formats::percents).unwrap_or_default();
                for (position, &argument) in arguments.iter().enumerate() {
                    if position == 0 || are_numbers.get(position - 1) != Some(&true) {
                        self.observe(argument, Usage::Shown, node);
                    }
                }
                self.add(result, Value::None);
                callee = Callee::Other;
            }
            ("abs" | "round", &[operand, ..]) => {
                let number = self.cell_of(Value::Number);
                self.arithmetic([operand, number], Link::Computed, node, result);
            }
            ("sum", &[items, ref start @ ..]) if call.keywords.is_empty() => {
                let (items, total) = (self.iterate(items, None, node), self.cell_of(Value::Number));
                start.iter().for_each(|&start| self.copy(start, total));
                self.arithmetic([total, items], Link::Computed, node, result);
                self.copy(total, result);
            }
            (name @ ("min" | "max" | "sorted"), arguments) => {
                let items = self.cell();
                for &argument in arguments {
                    let item =
                        if arguments.len() == 1 { self.iterate(argument, None, node) } else { argument };
                    self.copy(item, items);
                }
                let order = call.keyword("key").map_or(items, |key| {
                    let order = self.cell();
                    self.call(key, call.nested(vec![items], order));
                    order
                });
                self.observe(order, Usage::Combined, node);
                call.keyword("default").into_iter().for_each(|default| self.copy(default, result));
                if name == "sorted" { self.collect(items, node, result) } else { self.copy(items, result) }
            }
            ("next" | "random.choice", &[items, ref default @ ..]) => {
                let item = self.iterate(items, None, node);
                [item].iter().chain(default).for_each(|&item| self.copy(item, result));
                callee = Callee::Mutator;
            }
            (
                "list" | "tuple" | "iter" | "reversed" | "collections.deque" | "random.sample"
                | "itertools.cycle",
                arguments,
            ) => {
                if name == "builtins.iter" && arguments.len() > 1 {
                    return false;
                }
                let first =
                    arguments.first().copied().or(call.keyword("iterable")).unwrap_or_else(|| self.cell());
                let items = self.iterate(first, None, node);
                self.collect(items, node, result);
            }
            ("queue.Queue" | "queue.SimpleQueue", _) => {
                let nothing = self.cell();
                self.collect(nothing, node, result);
            }
            (name @ ("enumerate" | "zip"), arguments) if !arguments.is_empty() => {
                let mut parts: Vec<_> =
                    arguments.iter().map(|&items| self.iterate(items, None, node)).collect();
                if name == "enumerate" {
                    parts = vec![self.cell_of(Value::Number), parts[0]];
                }
                let item = self.tuple(&parts, node);
                self.collect(item, node, result);
            }
            ("dict" | "collections.OrderedDict", _) => {
                let dict = self.container(node, Shape::Dict);
                self.add(result, Value::Container(dict));
                return self.container_method(dict, "update", call);
            }
            ("collections.defaultdict", &[factory]) if call.keywords.is_empty() => {
                let (dict, item) = (self.container(node, Shape::Dict), self.cell());
                self.call(factory, call.nested(Vec::new(), item));
                self.put(dict, None, item);
                self.add(result, Value::Container(dict));
            }
            ("dataclasses.field", []) => {
                call.keyword("default").into_iter().for_each(|default| self.copy(default, result));
                if let Some(factory) = call.keyword("default_factory") {
                    self.call(factory, call.nested(Vec::new(), result));
                }
            }
            _ => return false,
        }
        self.note_callee(node, callee);
        true
    }
}

fn is_logging(function: &str) -> bool {
    function.rsplit_once('.').is_some_and(|(owner, level)| {
        matches!(owner, "logging" | "logging.getLogger()")
            && matches!(level, "debug" | "info" | "warning" | "error")
    })
}
