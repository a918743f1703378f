//! Whether a running frame can still read the value that one of its variables has now.

use crate::{Call, Form, Node, Use, Variable};

/// The built-in functions that reach variables without naming them.
const REFLECTION: [&str; 7] = ["locals", "globals", "vars", "dir", "exec", "eval", "breakpoint"];
/// The built-in functions that are done with an iterable when they return.
const EAGER: [&str; 11] =
    ["all", "any", "dict", "frozenset", "len", "list", "max", "min", "sorted", "sum", "tuple"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Future {
    /// It may be read.
    Needed,
    /// The variable gets a new value before anything reads it.
    Replaced,
    Unused,
}

/// What a statement does first with a variable.
#[derive(Clone, Copy, PartialEq)]
enum Touch {
    Reads,
    Replaces,
    /// It may leave by `break` or `continue`, and so skip what follows.
    Jumps,
    Nothing,
}

impl<'a> Variable<'a> {
    pub fn reads(&self) -> impl Iterator<Item = Node<'a>> {
        self.references
            .iter()
            .copied()
            .filter(|reference| !matches!(reference.usage(), Use::Bound | Use::Deleted))
    }

    /// What becomes of its value, for a frame that is now at this line.
    pub fn future(&self, line: u32) -> Future {
        let reads: Vec<Node> = self.reads().collect();
        let Some(now) = self.scope.source.statement_at(line).filter(|now| now.scope() == self.scope) else {
            return Future::Needed;
        };
        if self.references.is_empty() || reads.iter().any(|&read| self.is_deferred(read)) {
            return Future::Needed;
        }
        let resumes = now.loop_statements().last().unwrap_or(now);
        if reads.iter().all(|read| read.precedes(resumes)) {
            let is_bound_again = |it: &Node| resumes.contains(*it) && matches!(it.usage(), Use::Bound);
            return if self.references.iter().any(is_bound_again) {
                Future::Replaced
            } else {
                Future::Unused
            };
        }
        // An exception can skip the assignment, and go on to code that reads the old value.
        let may_be_caught = now.outwards_in_scope().any(|node| node.is("try_statement"));
        if may_be_caught || self.is_read_after(now, &reads) { Future::Needed } else { Future::Replaced }
    }

    /// A function or a generator that was made earlier can run later.
    fn is_deferred(&self, read: Node) -> bool {
        read.scope() != self.scope || read.may_run_later()
    }

    /// Whether some way on from the start of `now` reads it before it has a new value.
    fn is_read_after(&self, now: Node<'a>, reads: &[Node]) -> bool {
        let mut may_jump = false;
        for node in now.outwards_in_scope().filter(|node| node.is_statement()) {
            let comes_round = node != now && node.is_loop_statement();
            if comes_round && self.is_read_in_next_turn(node, reads) {
                return true;
            }
            let siblings = node.parent().map(Node::children).unwrap_or_default();
            let ahead = siblings.into_iter().filter(|&next| next == now || node.precedes(next));
            for touch in ahead.map(|statement| self.touch(statement, reads)) {
                match touch {
                    Touch::Reads => return true,
                    Touch::Replaces if !may_jump => return false,
                    _ => may_jump |= touch == Touch::Jumps,
                }
            }
        }
        false
    }

    fn is_read_in_next_turn(&self, header: Node<'a>, reads: &[Node]) -> bool {
        let Some(body) = header.field("body") else { return true };
        // A `for` evaluates what it goes through only once.
        let is_done = |read: &Node| header.field("right").is_some_and(|over| over.contains(*read));
        if reads.iter().any(|read| header.contains(*read) && !body.contains(*read) && !is_done(read)) {
            return true;
        }
        let is_target =
            header.field("left").is_some_and(|left| self.references.iter().any(|&it| left.contains(it)));
        let mut touches = body.children().into_iter().map(|statement| self.touch(statement, reads));
        !is_target
            && touches.find(|touch| matches!(touch, Touch::Reads | Touch::Replaces)) == Some(Touch::Reads)
    }

    fn touch(&self, statement: Node<'a>, reads: &[Node]) -> Touch {
        if statement.is("with_statement") {
            let Some(body) = statement.field("body") else { return Touch::Reads };
            let in_header = reads.iter().any(|&read| statement.contains(read) && !body.contains(read));
            let mut touches = body.children().into_iter().map(|inner| self.touch(inner, reads));
            match touches.find(|&touch| touch != Touch::Nothing) {
                Some(Touch::Replaces) if !in_header => return Touch::Replaces,
                _ => (),
            }
        }
        // `name: int` binds nothing.
        let is_own = |reference: &Node| {
            reference.statement() == Some(statement)
                && statement.is_simple()
                && reference.assigned_by().is_none_or(|it| it.assigned_value().is_some())
        };
        match () {
            _ if reads.iter().any(|&read| statement.contains(read)) => Touch::Reads,
            _ if self.references.iter().filter(|it| is_own(it)).any(|it| !it.is_target()) => Touch::Replaces,
            _ if statement
                .inwards()
                .any(|it| matches!(it.kind(), "break_statement" | "continue_statement")) =>
            {
                Touch::Jumps
            }
            _ => Touch::Nothing,
        }
    }

    /// A call that could reach it without naming it once this statement has run, as `globals()` does.
    pub fn reflection_after(&self, statement: Node) -> Option<Node<'a>> {
        let source = self.scope.source;
        let resumes = statement.loop_statements().last().unwrap_or(statement);
        let mut calls =
            REFLECTION.iter().flat_map(|name| source.calls(name)).filter(|call| call.is_reflection());
        let reaches = |call: &Call| match call.name() {
            _ if call.node.scope() == self.scope => {
                !(call.node.precedes(resumes) && call.is_consumed_at_once())
            }
            Some("globals" | "exec" | "eval" | "breakpoint") => self.scope == source.root(),
            _ => false,
        };
        calls.find(reaches).map(|call| call.node)
    }

    /// The statement after which it can be let go, for a frame that is now at `now`. That is the one that
    /// holds its last read, in the innermost block that is certain to be left on the way.
    pub fn last_use(&self, now: Node<'a>) -> Option<Node<'a>> {
        self.reads().filter(|read| read.precedes(now)).last()?.statement_beside(now)
    }

    /// Whether it surely has a value once this statement is done, and no `del` of it is still to come.
    pub fn can_be_deleted_after(&self, statement: Node) -> bool {
        let is_sure = |reference: &Node| {
            let mut around = reference.outwards_in_scope().filter(|node| node.is_statement());
            let Some(top) =
                around.find(|outer| outer.parent().is_some_and(|block| block.contains(statement)))
            else {
                return reference.is_parameter();
            };
            let mut inside = reference.outwards().skip(1).take_while(|&node| top.contains(node));
            let is_conditional = |node: Node| {
                let branches =
                    ["conditional_expression", "boolean_operator", "for_in_clause", "match_statement"];
                node.is_loop_statement()
                    || branches.contains(&node.kind())
                    || matches!(node.kind(), "if_statement" | "try_statement")
            };
            (top == statement || top.precedes(statement)) && !inside.any(is_conditional)
        };
        let turn = statement.loop_statements().next();
        let is_renewed = |reference: &&Node| turn.is_none_or(|turn| turn.contains(**reference));
        self.references.iter().all(|reference| !matches!(reference.usage(), Use::Deleted))
            && self.references.iter().filter(is_renewed).any(is_sure)
    }
}

impl Call<'_> {
    pub(crate) fn is_reflection(self) -> bool {
        self.receiver().is_none()
            && match self.name() {
                Some("vars" | "dir") => self.items().is_empty(),
                name => name.is_some_and(|name| REFLECTION.contains(&name)),
            }
    }

    /// Whether the namespace that it gives is only looked through there and then. Code that `exec` runs could keep it.
    pub(crate) fn is_consumed_at_once(self) -> bool {
        let view =
            self.node.method_call().filter(|call| matches!(call.name(), Some("items" | "keys" | "values")));
        let view = view.map_or(self.node, |call| call.node);
        let is_indexed = view.is_field("subscript", "value")
            && view.parent().is_some_and(|item| item.assigned_by().is_none());
        !matches!(self.name(), Some("exec" | "eval")) && (is_indexed || view.is_exhausted_at_once())
    }
}

impl<'a> Node<'a> {
    /// Whether it is in a generator expression that may outlive its statement.
    pub fn may_run_later(self) -> bool {
        let is_lazy = |node: Node| {
            node.is("generator_expression")
                && !node.first_iterable().is_some_and(|iterable| iterable.contains(self))
                && !node.is_exhausted_at_once()
        };
        self.outwards_in_scope().any(|node| is_lazy(node) || node.is("type_alias_statement"))
    }

    /// Whether the expression or statement that it is in goes through it, and keeps nothing that could do so later.
    fn is_exhausted_at_once(self) -> bool {
        let Some(parent) = self.parent() else { return false };
        let call = if parent.is("argument_list") { parent.parent() } else { Some(parent) };
        if let Some(Form::Call(call)) = call.map(Node::form) {
            let is_builtin = |name| {
                EAGER.contains(&name)
                    && self.source.global(name).values().is_some_and(|it| it.is_empty())
                    && self.source.functions(name).is_empty()
            };
            return match call.receiver() {
                None => call.name().is_some_and(is_builtin),
                Some(receiver) => receiver.is("string") && call.name() == Some("join"),
            };
        }
        match parent.kind() {
            "for_statement" | "list_splat" => true,
            "for_in_clause" => {
                parent.parent().is_some_and(|it| !it.is("generator_expression") || it.is_exhausted_at_once())
            }
            _ => false,
        }
    }

    /// The statement around it that is in the innermost block which also holds `other`.
    pub fn statement_beside(self, other: Node) -> Option<Node<'a>> {
        let mut statements = self.outwards_in_scope().filter(|node| node.is_statement());
        statements.find(|statement| statement.parent().is_some_and(|block| block.contains(other)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;

    const SCRIPT: &str = "\
settings = dict(globals())
with open(path) as file:
    old, kept, late = load(file)
if resume:
    maybe = load()
    use(maybe)
def report():
    return kept
model.restore(old)
for epoch in range(9):
    early = make()
    with no_grad():
        scores, loss = model(early)
    state = cell(state)
    if loss:
        continue
    skipped = make()
    show(scores, skipped)
print(f'{late}', skipped)
del old
";

    #[test]
    fn a_value_is_needed_if_any_way_on_reads_it() {
        let source = Source::parse(SCRIPT);
        let future = |name, line| source.global(name).future(line);
        assert_eq!([future("old", 11), future("maybe", 11)], [Future::Unused; 2]);
        assert_eq!([future("scores", 13), future("scores", 11), future("early", 14)], [Future::Replaced; 3]);
        for (name, line) in [
            ("old", 9),
            ("kept", 11),
            ("late", 11),
            ("early", 13),
            ("state", 14),
            ("skipped", 14),
            ("absent", 11),
            ("old", 8),
        ] {
            assert_eq!(future(name, line), Future::Needed, "{name} at {line}");
        }
    }

    #[test]
    fn a_read_that_can_happen_later_keeps_a_value() {
        let future = |text: &str| Source::parse(text).global("w").future(3);
        for text in [
            "w = 1\nb = enumerate(w[i] for i in r)\nrun()\n",
            "w = 1\ndef sum(g): return g\nrun(sum(w for i in r))\n",
            "w = 1\nuse(w)\nrun()\ndef f(w=w): pass\n",
            "w = 1\nuse(w)\nrun()\nprint([w for w in w])\n",
            "w = 1\nuse(w)\nrun()\ndef f():\n    class C:\n        w = 2\n    return w\n",
            "w = 1\nuse(w)\nrun()\nw: int\nuse(w)\n",
        ] {
            assert_eq!(future(text), Future::Needed, "{text}");
        }
        assert_eq!(future("w = 1\nb = sum(w[i] for i in r), (x for x in w)\nrun()\n"), Future::Unused);
    }

    #[test]
    fn del_needs_a_name_that_is_surely_bound_and_not_deleted_again() {
        let source = Source::parse(SCRIPT);
        let now = source.statement_at(11).unwrap();
        let last_use = |name| source.global(name).last_use(now).unwrap();
        assert_eq!([last_use("old").line(), last_use("maybe").line()], [9, 4]);
        let deletable = |name| source.global(name).can_be_deleted_after(source.statement_at(9).unwrap());
        assert_eq!(["old", "maybe", "late"].map(deletable), [false, false, true]);
    }

    #[test]
    fn reflection_counts_only_if_it_can_run_later() {
        let is_reflected = |text: &str| {
            let source = Source::parse(text);
            source.global("w").reflection_after(source.statement_at(2).unwrap()).is_some()
        };
        assert!(!is_reflected("c = dict(globals())\nuse(w)\nmodel.eval(); vars(args)\n"));
        assert!(!is_reflected("c = {k: v for k, v in globals().items()}\nuse(w)\n"));
        assert!(is_reflected("c = globals()\nuse(w)\n"));
        assert!(is_reflected("exec(text)\nuse(w)\n"));
        assert!(is_reflected("w = 1\nuse(w)\ntrain(**globals())\n"));
        assert!(is_reflected("def f(k): return globals()[k]\nuse(w)\n"));
    }
}
