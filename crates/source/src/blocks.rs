//! Runs of statements: what they read, and how to indent, remove and import for them.

use crate::{Call, Change, Node, Source, Use};

/// What an expression does with a variable's value first.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// `value(...)`
    Called,
    /// `value.name`, with the call if that is a method's.
    Attribute(&'a str, Option<Call<'a>>),
    /// `value[index]`
    Index(Node<'a>),
    /// `*value`
    Unpacked,
    /// `**value`
    UnpackedAsKeywords,
    Whole,
}

impl Source {
    /// One level of indentation, as the file's first block has it.
    pub fn indent(&self) -> &str {
        let blocks = self.root().inwards().filter(|node| node.is("block"));
        blocks.filter_map(|block| block.children().first()?.indentation()).next().unwrap_or("    ")
    }

    /// The change that adds this import after the file's first ones, unless it has the import already.
    pub fn import(&self, import: &str) -> Option<Change> {
        let statements = self.root().children();
        let is_import = |statement: &Node| statement.kind().contains("import");
        let first: Vec<&Node> =
            statements.iter().skip_while(|it| !is_import(it)).take_while(|it| is_import(it)).collect();
        let is_there = |statement: &&Node| match import.strip_prefix("import ") {
            Some(path) => {
                statement.is("import_statement") && statement.children().iter().any(|it| it.text() == path)
            }
            None => statement.text() == import,
        };
        if first.iter().any(is_there) {
            return None;
        }
        match first.last() {
            Some(last) => last.insert_after(import),
            None => statements.iter().find(|it| !it.text().starts_with(['"', '\'']))?.insert_before(import),
        }
    }
}

impl<'a> Node<'a> {
    /// The statements of its block, itself included.
    pub fn siblings(self) -> Vec<Node<'a>> {
        self.parent().map_or(Vec::new(), Node::children)
    }

    /// The statement that it is in, and each one around that, as far as its function.
    pub fn statements_around(self) -> impl Iterator<Item = Node<'a>> {
        self.outwards_in_scope().filter(|node| node.is_statement())
    }

    /// Itself and the statements in its blocks.
    pub fn statements(self) -> impl Iterator<Item = Node<'a>> {
        self.inwards().filter(|node| node.is_statement())
    }

    /// The statements of a function or of a `for`.
    pub fn body(self) -> Vec<Node<'a>> {
        self.field("body").map_or(Vec::new(), Node::children)
    }

    /// The blocks of which one runs: that of a `with` or a `for`, or those of an `if` that has an `else`.
    pub fn paths(self) -> Option<Vec<Vec<Node<'a>>>> {
        if self.is("with_statement") || self.is("for_statement") {
            return Some(vec![self.body()]);
        }
        let clauses = self.children().into_iter().filter(|it| it.is("elif_clause") || it.is("else_clause"));
        let branches: Vec<Node> = [self].into_iter().chain(clauses).collect();
        let block =
            |branch: &Node<'a>| branch.field("consequence").map_or_else(|| branch.body(), Node::children);
        (self.is("if_statement") && branches.last()?.is("else_clause"))
            .then(|| branches.iter().map(block).collect())
    }

    /// The target of a `for`, and what it goes through.
    pub fn for_header(self) -> Option<(Node<'a>, Node<'a>)> {
        self.is("for_statement").then(|| self.field("left").zip(self.field("right")))?
    }

    /// Whether it is a `with` or an `if`, whose block runs at most once.
    pub fn is_with_or_if(self) -> bool {
        matches!(self.kind(), "with_statement" | "if_statement")
    }

    /// Whether it is an assignment of any kind to plain names alone.
    pub fn assigns_names(self) -> bool {
        let is_plain =
            |target: Node| target.inwards().all(|it| it.is("identifier") || it.kind().contains("pattern"));
        let assignment = self.children().pop().filter(|it| it.kind().ends_with("assignment"));
        self.is("expression_statement") && assignment.and_then(|it| it.field("left")).is_some_and(is_plain)
    }

    /// The items of `a, b` on either side of an assignment. Anything else is one item.
    pub fn unpacked(self) -> Vec<Node<'a>> {
        let is_several =
            matches!(self.kind(), "pattern_list" | "tuple_pattern" | "expression_list" | "tuple");
        if is_several { self.children() } else { vec![self] }
    }

    /// The plain names in it, but for those of attributes and keywords.
    pub fn names(self) -> impl Iterator<Item = Node<'a>> {
        self.inwards().filter(|node| node.is("identifier") && node.as_reference() == Some(*node))
    }

    /// Whether this name is given a value here, by any kind of assignment.
    pub fn is_assigned(self) -> bool {
        self.assigned_by().is_some() || matches!(self.usage(), Use::Bound)
    }

    /// Whether this name's value is used here.
    pub fn is_read(self) -> bool {
        let is_written = self.is_assigned() || matches!(self.usage(), Use::Deleted);
        !is_written || self.is_field("augmented_assignment", "left")
    }

    pub fn access(self) -> Access<'a> {
        let Some(parent) = self.parent() else { return Access::Whole };
        match parent.kind() {
            "call" => Access::Called,
            "attribute" => {
                let call = parent.parent().filter(|_| parent.is_field("call", "function"));
                Access::Attribute(
                    parent.field("attribute").map_or("", Node::text),
                    call.map(|node| Call { node }),
                )
            }
            "subscript" if self.has_field("value") => {
                parent.field("subscript").map_or(Access::Whole, Access::Index)
            }
            "list_splat" => Access::Unpacked,
            "dictionary_splat" => Access::UnpackedAsKeywords,
            _ => Access::Whole,
        }
    }

    /// Whether it is a part of what is between the square brackets of a slice.
    pub fn is_in_slice(self) -> bool {
        self.outwards_in_scope().any(|node| node.is("slice"))
    }

    /// Indents each of a statement's lines by one level. `None` where that would change its meaning.
    pub fn indented(self) -> Option<Vec<Change>> {
        let is_fragile = |part: Node| {
            (part.is("string") && part.line() < part.last_line()) || part.is("yield") || part.is("await")
        };
        if self.indentation().is_none() || self.end_of_line().is_none() || self.inwards().any(is_fragile) {
            return None;
        }
        let (source, indent) = (self.source, self.source.indent());
        let first_word = |line: u32| {
            let start = source.offset(line, 1)?;
            Some(start + source.text()[start..].split('\n').next()?.find(|c: char| !c.is_whitespace())?)
        };
        let starts = (self.line()..=self.last_line()).filter_map(first_word);
        Some(starts.map(|at| Change::insert(at, indent.into())).collect())
    }

    /// Takes away a statement's lines. The only statement of a block becomes `pass`.
    pub fn remove(self) -> Option<Change> {
        if self.siblings().len() == 1 {
            return Some(self.replace("pass"));
        }
        let (start, end) = (self.bytes().start - self.indentation()?.len(), self.end_of_line()?);
        let line_end = self.source.text()[end..].find('\n').map_or(0, |at| at + 1);
        Some(Change { bytes: start..end + line_end, text: String::new() })
    }

    /// Takes away the `index`th target and value of an assignment such as `a, b = c, d`.
    pub fn remove_pairs(self, indices: &[usize]) -> Option<Vec<Change>> {
        let (targets, values) = self.assignment()?;
        let rest = |side: Node<'a>| -> Vec<&str> {
            let items = side.unpacked().into_iter().enumerate();
            items.filter(|(index, _)| !indices.contains(index)).map(|(_, item)| item.text()).collect()
        };
        if rest(targets).is_empty() {
            return Some(vec![self.remove()?]);
        }
        Some([targets, values].map(|side| side.replace(rest(side).join(", "))).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_blocks_are_indented_as_the_file_is() {
        let source = Source::parse("import a\r\nif a:\r\n  with b:\r\n    f(1,\r\n      2)\r\n  g()\r\n");
        let statement = source.statement_at(3).unwrap();
        let mut changes = vec![statement.insert_before("for c in d:").unwrap()];
        changes.extend(statement.indented().unwrap());
        changes.extend(statement.insert_after("\tif c:\n\t\th()"));
        changes.extend(
            [source.import("import a"), source.import("import e"), source.statement_at(6).unwrap().remove()]
                .into_iter()
                .flatten(),
        );
        let expected = "import a\nimport e\nif a:\n  for c in d:\n    with b:\n      f(1,\n        2)\n    if c:\n      h()\n";
        assert_eq!(source.changed(&changes).unwrap(), expected.replace('\n', "\r\n"));
    }

    #[test]
    fn an_import_stays_below_the_docstring() {
        let source = Source::parse("'''Text.'''\nf()\n");
        assert_eq!(
            source.changed(&[source.import("import a").unwrap()]).unwrap(),
            "'''Text.'''\nimport a\nf()\n"
        );
    }
}
