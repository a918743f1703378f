//! Changes to a file's text that keep its layout and its comments.

use std::ops::Range;

use crate::{Call, Node, Source};

/// These bytes become that text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub bytes: Range<usize>,
    pub text: String,
}

impl Change {
    pub fn insert(at: usize, text: String) -> Change {
        Change { bytes: at..at, text }
    }
}

impl Source {
    /// The text with these changes made. `None` if two of them overlap.
    pub fn changed(&self, changes: &[Change]) -> Option<String> {
        self.changed_within(0..self.text().len(), changes)
    }

    fn changed_within(&self, bytes: Range<usize>, changes: &[Change]) -> Option<String> {
        let mut changes: Vec<&Change> = changes.iter().collect();
        changes.sort_by_key(|change| (change.bytes.start, change.bytes.end));
        changes.dedup();
        let (mut text, mut done) = (String::new(), bytes.start);
        for change in changes {
            text += self.text().get(done..change.bytes.start)?;
            text += &change.text;
            done = change.bytes.end;
        }
        Some(text + self.text().get(done..bytes.end)?)
    }

    /// The same change, without the text at its start that it leaves as it is.
    pub fn without_common_start(&self, Change { bytes, text }: Change) -> Change {
        let old = self.text().get(bytes.clone()).unwrap_or_default();
        let same = common_bytes(old.chars(), text.chars());
        Change { bytes: bytes.start + same..bytes.end, text: text[same..].into() }
    }

    /// The same change, without the text at either end that it leaves as it is.
    pub fn narrowed(&self, change: Change) -> Change {
        let Change { bytes, text } = self.without_common_start(change);
        let old = self.text().get(bytes.clone()).unwrap_or_default();
        let same = common_bytes(old.chars().rev(), text.chars().rev());
        Change { bytes: bytes.start..bytes.end - same, text: text[..text.len() - same].into() }
    }

    /// The text without its comments and the contents of its strings, but for keys. Its lines keep their numbers.
    pub fn without_strings(&self) -> Option<String> {
        let nodes: Vec<Node> = self.root().inwards().collect();
        let is_key =
            |string: Node| string.is_field("pair", "key") || string.is_field("subscript", "subscript");
        let strings =
            nodes.iter().filter(|node| node.is("string_content") && !node.parent().is_some_and(is_key));
        let blank = |node: Node| {
            node.replace(if node.is("comment") {
                String::new()
            } else {
                "\\\n".repeat(node.text().matches('\n').count())
            })
        };
        let changes: Vec<Change> = strings.copied().chain(self.comments()).map(blank).collect();
        self.changed(&changes)
    }

    /// This word, with a number after it if the file has it anywhere.
    pub fn unused_name(&self, word: &str) -> String {
        let mut names = [word.to_owned()].into_iter().chain((2..).map(|number| format!("{word}{number}")));
        names.find(|name| self.identifiers(name).is_empty()).unwrap_or_default()
    }

    pub fn line_end(&self) -> &'static str {
        if self.text().split('\n').next().is_some_and(|first| first.ends_with('\r')) { "\r\n" } else { "\n" }
    }
}

impl<'a> Node<'a> {
    /// Its own text with these changes made, if they all lie in it.
    pub fn changed(self, changes: &[Change]) -> Option<String> {
        self.source.changed_within(self.bytes(), changes)
    }

    pub fn replace(self, text: impl Into<String>) -> Change {
        Change { bytes: self.bytes(), text: text.into() }
    }

    /// Calls one of the expression's methods.
    pub fn call_method(self, method: &str) -> Change {
        match self.text() {
            text if self.is_primary() => self.replace(format!("{text}.{method}()")),
            text => self.replace(format!("({text}).{method}()")),
        }
    }

    /// Whether `:=` is allowed in its place, and would bind a variable of its function or its file.
    pub fn admits_walrus(self) -> bool {
        let in_class_body = self.outwards_in_scope().any(|node| node.is("class_definition"));
        !in_class_body
            && !self.outwards_in_scope().any(|node| matches!(node.kind(), "for_in_clause" | "interpolation"))
    }

    /// What stands before a statement on its line, if that is only indentation.
    pub(crate) fn indentation(self) -> Option<&'a str> {
        let before = &self.source.text()[self.source.line_start(self.bytes().start)..self.bytes().start];
        before.trim().is_empty().then_some(before)
    }

    /// The end of a statement's last line, if only a comment follows it there.
    pub(crate) fn end_of_line(self) -> Option<usize> {
        // A block takes in the comment after its last statement, and that takes in a carriage return.
        let end = self.bytes().start + self.text().trim_end().len();
        let rest = self.source.text()[end..].split(['\r', '\n']).next()?;
        let is_alone = rest.trim_start().chars().next().is_none_or(|first| first == '#');
        is_alone.then_some(end + rest.len())
    }

    /// New code, indented as this statement is. A tab in it stands for one more level.
    fn laid_out(self, code: &str) -> Option<String> {
        let (indentation, end) = (self.indentation()?, self.source.line_end());
        let indented = |line: &str| match line {
            "" => String::new(),
            _ => indentation.to_owned() + &line.replace('\t', self.source.indent()),
        };
        Some(code.split('\n').map(indented).collect::<Vec<_>>().join(end))
    }

    pub fn insert_before(self, code: &str) -> Option<Change> {
        let (lines, end) = (self.laid_out(code)?, self.source.line_end());
        Some(Change::insert(
            self.bytes().start,
            format!("{}{end}{}", lines.trim_start(), self.indentation()?),
        ))
    }

    pub fn replace_lines(self, code: &str) -> Option<Change> {
        Some(self.replace(self.laid_out(code)?.trim_start()))
    }

    pub fn insert_after(self, code: &str) -> Option<Change> {
        Some(Change::insert(
            self.end_of_line()?,
            format!("{}{}", self.source.line_end(), self.laid_out(code)?),
        ))
    }

    /// Puts a method with one statement after this method.
    pub fn add_method(self, header: &str, statement: &str) -> Option<Change> {
        let (end, outer, inner) =
            (self.source.line_end(), self.indentation()?, self.body().first()?.indentation()?);
        Some(Change::insert(self.end_of_line()?, format!("{end}{end}{outer}{header}{end}{inner}{statement}")))
    }

    /// Puts a simple statement in a block of its own, under a header such as `with torch.no_grad():`.
    pub fn put_under(self, header: &str) -> Option<Change> {
        let indentation = self.indentation()?;
        // Indenting would change such a string, and a generator would leave the block open while it waits.
        let is_fragile = |part: Node| {
            (part.is("string") && part.line() < part.last_line()) || part.is("yield") || part.is("await")
        };
        if !self.is_simple() || self.end_of_line().is_none() || self.inwards().any(is_fragile) {
            return None;
        }
        let step = if indentation.starts_with('\t') { "\t" } else { "    " };
        let body = self.text().replace('\n', &format!("\n{step}"));
        Some(self.replace(format!("{header}{}{indentation}{step}{body}", self.source.line_end())))
    }
}

impl Call<'_> {
    /// Gives a parameter this value, whether or not the call passes it now.
    pub fn set_argument(self, position: usize, name: &str, value: &str) -> Option<Change> {
        if self.unpacks() {
            return None;
        }
        let added = || Some(Change::insert(self.items().pop()?.bytes().end, format!(", {name}={value}")));
        self.argument(position, name).map(|old| old.replace(value)).or_else(added)
    }

    /// Adds arguments after this keyword's, or else after the last. They get a line of their own if the others have.
    pub fn add_arguments(self, after: Option<&str>, arguments: &str) -> Option<Change> {
        let (items, list) = (self.items(), self.node.field("arguments").filter(|it| it.is("argument_list"))?);
        let named = after.and_then(|name| self.keyword(name)).and_then(Node::parent);
        let Some(last) = named.or(items.last().copied()) else {
            return Some(Change::insert(list.bytes().start + 1, arguments.into()));
        };
        let is_column = items.len() > 1 && items.iter().all(|item| item.indentation().is_some());
        let gap = match last.indentation().filter(|_| is_column) {
            Some(indentation) => format!("{}{indentation}", self.node.source.line_end()),
            None => " ".into(),
        };
        Some(Change::insert(last.bytes().end, format!(",{gap}{arguments}")))
    }

    pub fn remove_keyword(self, name: &str) -> Option<Change> {
        let (items, value) = (self.items(), self.keyword(name)?);
        let index = items.iter().position(|item| item.contains(value))?;
        let bytes = match (items[..index].last(), items.get(index + 1)) {
            (Some(before), _) => before.bytes().end..items[index].bytes().end,
            (None, Some(after)) => items[index].bytes().start..after.bytes().start,
            (None, None) => return Some(self.node.field("arguments")?.replace("()")),
        };
        Some(Change { bytes, text: String::new() })
    }
}

fn common_bytes(old: impl Iterator<Item = char>, new: impl Iterator<Item = char>) -> usize {
    old.zip(new).take_while(|(old, new)| old == new).map(|(old, _)| old.len_utf8()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, change: impl Fn(&Source) -> Option<Change>) -> Option<String> {
        let source = Source::parse(text);
        let changed = source.changed(&[change(&source)?])?;
        assert!(Source::parse(&changed).is_valid(), "{changed}");
        Some(changed)
    }

    #[test]
    fn new_lines_follow_the_files_own_layout() {
        let text = "if a:\r\n\tx = f(1,\r\n\t      2)  # why\r\ny = 1";
        let after = |line| edited(text, |source| source.statement_at(line)?.insert_after("del x")).unwrap();
        assert!(after(2).ends_with("# why\r\n\tdel x\r\ny = 1"));
        assert!(after(1).ends_with("# why\r\ndel x\r\ny = 1"));
        assert!(after(4).ends_with("y = 1\r\ndel x"));
        let wrapped = edited(text, |source| source.statement_at(2)?.put_under("with g():")).unwrap();
        assert!(wrapped.contains("\twith g():\r\n\t\tx = f(1,\r\n\t\t      2)  # why"));
    }

    #[test]
    fn a_statement_that_shares_its_line_gets_no_neighbour() {
        assert_eq!(edited("f(x); g(x)\n", |source| source.statement_at(1)?.insert_after("del x")), None);
        assert_eq!(
            edited("if a: f(x)\n", |source| source.calls("f")[0].node.statement()?.insert_before("g()")),
            None
        );
    }

    #[test]
    fn arguments_are_set_and_removed() {
        let set = |text| edited(text, |source| source.calls("load")[0].set_argument(1, "to", "'cpu'"));
        assert_eq!(set("load(f(p),\n)['a']").unwrap(), "load(f(p), to='cpu',\n)['a']");
        assert_eq!(set("load(p, device)").unwrap(), "load(p, 'cpu')");
        assert_eq!(set("load(p, **options)"), None);
        let without = |text| edited(text, |source| source.calls("f")[0].remove_keyword("k")).unwrap();
        assert_eq!(["f(k=1,)", "f(a, k=1)", "f(k=1, j=2)"].map(without), ["f()", "f(a)", "f(j=2)"]);
    }

    #[test]
    fn a_file_of_settings_loses_its_strings_and_keeps_its_lines() {
        let text = "KEY = 'sk-1'  # old: sk-0\nPEM = '''a\nb'''\nLOGS = {'loss': [], 'to': f'x{KEY}'}\n";
        let redacted = Source::parse(text).without_strings().unwrap();
        assert_eq!(redacted, "KEY = ''  \nPEM = '''\\\n'''\nLOGS = {'loss': [], 'to': f'{KEY}'}\n");
        assert!(Source::parse(&redacted).is_valid());
    }

    #[test]
    fn changes_that_overlap_are_refused() {
        let change = |bytes| Change { bytes, text: "x".into() };
        assert_eq!(Source::parse("abcd").changed(&[change(0..2), change(1..3)]), None);
        assert_eq!(Source::parse("abcd").changed(&[change(0..2), change(0..2)]).unwrap(), "xcd");
    }
}
