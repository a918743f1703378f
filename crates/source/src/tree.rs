//! A file and its syntax tree.
//!
//! tree-sitter finds a node's parent by searching from the root. So its tree is copied into a table once, and every
//! step from one node to another then takes constant time.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tree_sitter::Parser;

use crate::variables::Resolved;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A Python file. It is parsed at the first question that its text alone cannot answer.
pub struct Source {
    text: String,
    line_starts: Vec<usize>,
    tree: OnceCell<Tree>,
    /// By name. Many findings ask about the same variables.
    pub(crate) resolved: RefCell<FxHashMap<String, Rc<Resolved>>>,
}

struct Tree {
    /// In the order of the text. The root is first.
    nodes: Vec<Entry>,
    identifiers: FxHashMap<String, Vec<usize>>,
    has_error: bool,
}

struct Entry {
    kind: &'static str,
    /// What it is to its parent.
    field: Option<&'static str>,
    bytes: Range<usize>,
    rows: [usize; 2],
    parent: Option<usize>,
    children: Vec<usize>,
    /// It is neither punctuation nor a comment.
    is_significant: bool,
}

/// A statement, an expression or a block.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub source: &'a Source,
    pub(crate) index: usize,
}

impl Tree {
    fn parse(text: &str) -> Tree {
        let mut parser = Parser::new();
        parser.set_language(&tree_sitter_python::LANGUAGE.into()).expect("Cargo.lock pairs the two");
        let parsed = parser.parse(text, None).expect("the parser has a language, and no time limit");
        let mut tree = Tree {
            nodes: Vec::new(),
            identifiers: FxHashMap::default(),
            has_error: parsed.root_node().has_error(),
        };
        let (mut cursor, mut parent) = (parsed.walk(), None);
        loop {
            let index = tree.add(text, cursor.node(), cursor.field_name(), parent);
            if cursor.goto_first_child() {
                parent = Some(index);
                continue;
            }
            while !cursor.goto_next_sibling() {
                let Some(above) = parent.filter(|_| cursor.goto_parent()) else { return tree };
                parent = tree.nodes[above].parent;
            }
        }
    }

    fn add(
        &mut self,
        text: &str,
        node: tree_sitter::Node,
        field: Option<&'static str>,
        parent: Option<usize>,
    ) -> usize {
        let (index, kind, bytes) = (self.nodes.len(), node.kind(), node.byte_range());
        if let Some(word) = text.get(bytes.clone()).filter(|_| kind == "identifier") {
            self.identifiers.entry(word.into()).or_default().push(index);
        }
        parent.into_iter().for_each(|parent| self.nodes[parent].children.push(index));
        let (rows, is_significant) =
            ([node.start_position().row, node.end_position().row], node.is_named() && !node.is_extra());
        self.nodes.push(Entry { kind, field, bytes, rows, parent, children: Vec::new(), is_significant });
        index
    }
}

impl Source {
    pub fn parse(text: &str) -> Source {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Source { text: text.into(), line_starts, tree: OnceCell::new(), resolved: RefCell::default() }
    }

    /// A file's text as Python numbers its lines: with no byte order mark, and a lone carriage return as a line feed.
    pub fn decode(file: &[u8]) -> String {
        let text = String::from_utf8_lossy(file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file));
        text.split("\r\n").map(|part| part.replace('\r', "\n")).collect::<Vec<_>>().join("\r\n")
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    fn tree(&self) -> &Tree {
        self.tree.get_or_init(|| Tree::parse(&self.text))
    }

    pub(crate) fn node(&self, index: usize) -> Node<'_> {
        Node { source: self, index }
    }

    pub fn root(&self) -> Node<'_> {
        self.node(0)
    }

    pub fn is_valid(&self) -> bool {
        !self.tree().has_error
    }

    /// The line and column of a byte. Both count from 1, and a column is a character.
    pub fn position(&self, byte: usize) -> (u32, u32) {
        let column = self.text[self.line_start(byte)..byte].chars().count();
        (self.line_starts.partition_point(|&start| start <= byte) as u32, column as u32 + 1)
    }

    /// The byte at a line and column, which may be just past the line's end.
    pub fn offset(&self, line: u32, column: u32) -> Option<usize> {
        let start = *self.line_starts.get(line.checked_sub(1)? as usize)?;
        let text = self.text[start..].split('\n').next()?;
        let mut columns = text.char_indices().map(|(at, _)| at).chain([text.len()]);
        Some(start + columns.nth(column.checked_sub(1)? as usize)?)
    }

    pub(crate) fn line_start(&self, byte: usize) -> usize {
        self.line_starts[self.line_starts.partition_point(|&start| start <= byte) - 1]
    }

    /// The statement that a line begins in. That is the whole `if` or `for` where the line is its header.
    pub fn statement_at(&self, line: u32) -> Option<Node<'_>> {
        let start = self.offset(line, 1)?;
        let first = start + self.text[start..].split('\n').next()?.find(|c: char| !c.is_whitespace())?;
        self.node_at(first..first + 1).statement()
    }

    /// The smallest node that has all these bytes.
    fn node_at(&self, bytes: Range<usize>) -> Node<'_> {
        let nodes = &self.tree().nodes;
        let child_around = |&index: &usize| {
            let children = &nodes[index].children;
            let first = children.partition_point(|&child| nodes[child].bytes.end < bytes.end);
            children.get(first).copied().filter(|&child| nodes[child].bytes.start <= bytes.start)
        };
        self.node(std::iter::successors(Some(0), child_around).last().unwrap_or(0))
    }

    /// The string literals that have this in them.
    pub fn strings_with(&self, part: &str) -> Vec<Node<'_>> {
        let nodes = self.text.match_indices(part).map(|(at, part)| self.node_at(at..at + part.len()));
        nodes.filter(|node| node.is("string_content")).filter_map(Node::parent).collect()
    }

    pub(crate) fn comments(&self) -> impl Iterator<Item = Node<'_>> {
        (0..self.tree().nodes.len()).map(|index| self.node(index)).filter(|node| node.is("comment"))
    }

    /// Wherever this word is an identifier, and so not part of a comment, a string or a longer word.
    pub fn identifiers(&self, name: &str) -> Vec<Node<'_>> {
        // Most of a project's files never have to be parsed.
        if self.tree.get().is_none() && !self.text.contains(name) {
            return Vec::new();
        }
        self.tree().identifiers.get(name).into_iter().flatten().map(|&index| self.node(index)).collect()
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index && std::ptr::eq(self.source, other.source)
    }
}

impl<'a> Node<'a> {
    fn entry(self) -> &'a Entry {
        &self.source.tree().nodes[self.index]
    }

    pub fn bytes(self) -> Range<usize> {
        self.entry().bytes.clone()
    }

    pub fn text(self) -> &'a str {
        self.source.text.get(self.bytes()).unwrap_or_default()
    }

    pub fn line(self) -> u32 {
        self.entry().rows[0] as u32 + 1
    }

    pub fn last_line(self) -> u32 {
        self.entry().rows[1] as u32 + 1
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
        std::ptr::from_ref(self.entry()).addr()
    }

    fn all_children(self) -> impl Iterator<Item = Node<'a>> {
        self.entry().children.iter().map(move |&index| self.source.node(index))
    }

    /// Whether this keyword or operator is one of its own parts.
    pub(crate) fn has_token(self, token: &str) -> bool {
        self.all_children().any(|child| !child.entry().is_significant && child.is(token))
    }

    pub(crate) fn kind(self) -> &'static str {
        self.entry().kind
    }

    pub(crate) fn is(self, kind: &str) -> bool {
        self.kind() == kind
    }

    pub(crate) fn parent(self) -> Option<Node<'a>> {
        Some(self.source.node(self.entry().parent?))
    }

    pub(crate) fn field(self, name: &str) -> Option<Node<'a>> {
        self.all_children().find(|child| child.has_field(name))
    }

    /// Whether it is that part of its parent.
    pub(crate) fn has_field(self, name: &str) -> bool {
        self.entry().field == Some(name)
    }

    /// The same, where the parent is of that kind.
    pub(crate) fn is_field(self, kind: &str, field: &str) -> bool {
        self.has_field(field) && self.parent().is_some_and(|parent| parent.is(kind))
    }

    /// Without punctuation or comments.
    pub(crate) fn children(self) -> Vec<Node<'a>> {
        self.all_children().filter(|child| child.entry().is_significant).collect()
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
