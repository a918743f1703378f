//! Whether a running frame can still read the value that one of its variables has now.

use crate::{Node, Use, Variable};

/// These reach variables without naming them.
const REFLECTION: [&str; 5] = ["locals", "globals", "vars", "exec", "eval"];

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
        let is_lazy = |node: Node| node.is("generator_expression") && !node.is_field("call", "arguments");
        read.scope() != self.scope || read.outwards_in_scope().any(is_lazy)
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
        let is_own = |reference: &Node| reference.statement() == Some(statement) && statement.is_simple();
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

    /// Whether code that runs after this statement could reach it without naming it, as `globals()` does.
    pub fn may_be_reflected_after(&self, statement: Node) -> bool {
        let source = self.scope.source;
        let resumes = statement.loop_statements().last().unwrap_or(statement);
        let mut calls =
            REFLECTION.iter().flat_map(|name| source.calls(name)).filter(|call| call.receiver().is_none());
        calls.any(|call| match call.name() {
            Some("vars") if !call.arguments().is_empty() => false,
            _ if call.node.scope() == self.scope => !call.node.precedes(resumes),
            name => self.scope == source.root() && !matches!(name, Some("locals" | "vars")),
        })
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

impl<'a> Node<'a> {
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
            source.global("w").may_be_reflected_after(source.statement_at(2).unwrap())
        };
        assert!(!is_reflected("c = globals()\nuse(w)\nmodel.eval(); vars(args)\n"));
        assert!(is_reflected("w = 1\nuse(w)\ntrain(**globals())\n"));
        assert!(is_reflected("def f(k): return globals()[k]\nuse(w)\n"));
    }
}
