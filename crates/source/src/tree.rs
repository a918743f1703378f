//! A file and its syntax tree.

use std::cell::OnceCell;
use std::ops::Range;

use tree_sitter::{Parser, Tree};

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A Python file. It is parsed at the first question that its text alone cannot answer.
pub struct Source {
    text: String,
    tree: OnceCell<Tree>,
}

/// A statement, an expression or a block.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub source: &'a Source,
    inner: tree_sitter::Node<'a>,
}

impl Source {
    pub fn parse(text: &str) -> Source {
        Source { text: text.into(), tree: OnceCell::new() }
    }

    /// A file's text as Python numbers its lines: with no byte order mark, and a lone carriage return as a line feed.
    pub fn decode(file: &[u8]) -> String {
        let text = String::from_utf8_lossy(file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file));
        text.split("\r\n").map(|part| part.replace('\r', "\n")).collect::<Vec<_>>().join("\r\n")
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn root(&self) -> Node<'_> {
        let tree = self.tree.get_or_init(|| {
            let mut parser = Parser::new();
            parser.set_language(&tree_sitter_python::LANGUAGE.into()).expect("Cargo.lock pairs the two");
            parser.parse(&self.text, None).expect("the parser has a language, and no time limit")
        });
        Node { source: self, inner: tree.root_node() }
    }

    pub fn is_valid(&self) -> bool {
        !self.root().inner.has_error()
    }

    /// The line and column of a byte. Both count from 1, and a column is a character.
    pub fn position(&self, byte: usize) -> (u32, u32) {
        let before = &self.text[..byte];
        let column = before[self.line_start(byte)..].chars().count();
        (before.matches('\n').count() as u32 + 1, column as u32 + 1)
    }

    /// The byte at a line and column, which may be just past the line's end.
    pub fn offset(&self, line: u32, column: u32) -> Option<usize> {
        let mut starts = [0].into_iter().chain(self.text.match_indices('\n').map(|(at, _)| at + 1));
        let start = starts.nth(line.checked_sub(1)? as usize)?;
        let text = self.text[start..].split('\n').next()?;
        let mut columns = text.char_indices().map(|(at, _)| at).chain([text.len()]);
        Some(start + columns.nth(column.checked_sub(1)? as usize)?)
    }

    pub(crate) fn line_start(&self, byte: usize) -> usize {
        self.text[..byte].rfind('\n').map_or(0, |at| at + 1)
    }

    /// The statement that a line begins in. That is the whole `if` or `for` where the line is its header.
    pub fn statement_at(&self, line: u32) -> Option<Node<'_>> {
        let start = self.offset(line, 1)?;
        let first = start + self.text[start..].split('\n').next()?.find(|c: char| !c.is_whitespace())?;
        self.node_at(first..first + 1)?.statement()
    }

    fn node_at(&self, bytes: Range<usize>) -> Option<Node<'_>> {
        let inner = self.root().inner.descendant_for_byte_range(bytes.start, bytes.end)?;
        Some(Node { source: self, inner })
    }

    /// The string literals that have this in them.
    pub fn strings_with(&self, part: &str) -> Vec<Node<'_>> {
        let nodes = self.text.match_indices(part).filter_map(|(at, part)| self.node_at(at..at + part.len()));
        nodes.filter(|node| node.is("string_content")).filter_map(Node::parent).collect()
    }

    /// Wherever this word is an identifier, and so not part of a comment, a string or a longer word.
    pub fn identifiers(&self, name: &str) -> Vec<Node<'_>> {
        let words = self.text.match_indices(name).map(|(at, word)| at..at + word.len());
        let nodes = words.filter_map(|word| self.node_at(word.clone()).filter(|node| node.bytes() == word));
        nodes.filter(|node| node.is("identifier")).collect()
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.inner == other.inner
    }
}

impl<'a> Node<'a> {
    pub fn bytes(self) -> Range<usize> {
        self.inner.byte_range()
    }

    pub fn text(self) -> &'a str {
        self.source.text.get(self.bytes()).unwrap_or_default()
    }

    pub fn line(self) -> u32 {
        self.inner.start_position().row as u32 + 1
    }

    pub fn last_line(self) -> u32 {
        self.inner.end_position().row as u32 + 1
    }

    pub fn contains(self, other: Node) -> bool {
        std::ptr::eq(self.source, other.source)
            && self.bytes().start <= other.bytes().start
            && other.bytes().end <= self.bytes().end
    }

    /// Whether it ends before `other` begins.
    pub fn precedes(self, other: Node) -> bool {
        self.bytes().end <= other.bytes().start
    }

    /// It differs for every node of every tree that is alive.
    pub(crate) fn id(self) -> usize {
        self.inner.id()
    }

    /// Whether this keyword or operator is one of its own parts.
    pub(crate) fn has_token(self, token: &str) -> bool {
        self.inner.children(&mut self.inner.walk()).any(|child| !child.is_named() && child.kind() == token)
    }

    pub(crate) fn kind(self) -> &'static str {
        self.inner.kind()
    }

    pub(crate) fn is(self, kind: &str) -> bool {
        self.kind() == kind
    }

    pub(crate) fn parent(self) -> Option<Node<'a>> {
        Some(Node { inner: self.inner.parent()?, ..self })
    }

    pub(crate) fn field(self, name: &str) -> Option<Node<'a>> {
        Some(Node { inner: self.inner.child_by_field_name(name)?, ..self })
    }

    /// Whether it is that part of its parent, which is of that kind.
    pub(crate) fn is_field(self, kind: &str, field: &str) -> bool {
        self.parent().is_some_and(|parent| parent.is(kind) && parent.field(field) == Some(self))
    }

    /// Without punctuation or comments.
    pub(crate) fn children(self) -> Vec<Node<'a>> {
        let mut cursor = self.inner.walk();
        let children = self.inner.named_children(&mut cursor).filter(|child| !child.is_extra());
        children.map(|inner| Node { inner, ..self }).collect()
    }

    /// Itself, and then each node around it.
    pub(crate) fn outwards(self) -> impl Iterator<Item = Node<'a>> {
        std::iter::successors(Some(self), |node| node.parent())
    }

    /// Itself and all that is in it, in the order of the text.
    pub fn inwards(self) -> impl Iterator<Item = Node<'a>> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            pending.extend(node.children().into_iter().rev());
            Some(node)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_a_character() {
        let source = Source::parse("a = 1\r\né = 'ü' + b\n");
        let byte = source.text().find('b').unwrap();
        assert_eq!(source.position(byte), (2, 11));
        assert_eq!(source.offset(2, 11), Some(byte));
        assert_eq!([source.offset(2, 13), source.offset(9, 1), source.offset(0, 0)], [None; 3]);
    }

    #[test]
    fn a_lone_carriage_return_ends_a_line() {
        assert_eq!(Source::decode(b"\xef\xbb\xbfa\rb\r\r\nc\n"), "a\nb\n\r\nc\n");
    }

    #[test]
    fn a_word_in_a_comment_or_a_string_is_no_identifier() {
        let source = Source::parse("x = 'x'  # x\nxx = f'{x}'\n");
        assert_eq!(source.identifiers("x").iter().map(|node| node.line()).collect::<Vec<_>>(), [1, 2]);
    }
}
