//! Which parts of a container's items a read of it looks at.

use crate::{Loop, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field<'a> {
    Key(&'a str),
    Attribute(&'a str),
    Position(usize),
}

impl<'a> Node<'a> {
    /// The part of it that the expression around it picks. A method may look at any.
    pub fn field_picked(self) -> Option<Field<'a>> {
        let parent = self.parent()?;
        if self.is_field("attribute", "object") {
            return self
                .method_call()
                .is_none()
                .then_some(Field::Attribute(parent.field("attribute")?.text()));
        }
        let index = parent.field("subscript").filter(|_| self.is_field("subscript", "value"))?;
        index.string().map(Field::Key).or_else(|| index.text().parse().ok().map(Field::Position))
    }

    /// Where a loop goes through this container and reads only some fields of each item: those fields.
    pub fn fields_read(self) -> Option<Vec<Field<'a>>> {
        let is_numbered = |call: &crate::Call| call.arguments().first() == Some(&self);
        let (over, is_paired) = match self.method_call().or(self.calls_around().next().filter(is_numbered)) {
            None => (self, false),
            Some(call) if call.name() == Some("values") => (call.node, false),
            Some(call) if matches!(call.name()?, "items" | "enumerate") => (call.node, true),
            Some(_) => return None,
        };
        let header = over.parent()?;
        let whole = match () {
            _ if over.is_field("for_statement", "right") => header,
            _ if over.is_field("for_in_clause", "right") => header.parent()?,
            _ => return None,
        };
        let target = header.field("left")?;
        let item = if is_paired { *target.children().get(1)? } else { target };
        if item.is("identifier") {
            return whole.reads_of(item).map(Node::field_picked).collect();
        }
        let names = item.children();
        let read = (0..names.len()).filter(|&position| whole.reads_of(names[position]).next().is_some());
        names.iter().all(|name| name.is("identifier")).then(|| read.map(Field::Position).collect())
    }

    /// The other mentions in it of a loop's variable.
    fn reads_of(self, variable: Node<'a>) -> impl Iterator<Item = Node<'a>> {
        self.inwards().filter(move |&node| {
            node != variable
                && node.is("identifier")
                && node.text() == variable.text()
                && node.as_reference() == Some(node)
        })
    }
}

impl<'a> Loop<'a> {
    /// The fields that a `for` statement picks from its variables.
    pub fn fields_picked(self) -> impl Iterator<Item = Field<'a>> {
        let variables = self.node.field("left").into_iter().flat_map(Node::inwards);
        variables.flat_map(move |variable| self.node.reads_of(variable)).filter_map(Node::field_picked)
    }
}

#[cfg(test)]
mod tests {
    use super::Field::*;
    use crate::Source;

    #[test]
    fn a_loop_shows_which_fields_it_reads() {
        for (text, expected) in [
            ("min(row['loss'] for row in log)", Some(vec![Key("loss")])),
            (
                "for k, row in log.items(): print(k, row.score, row[1])",
                Some(vec![Attribute("score"), Position(1)]),
            ),
            ("for i, (rate, model) in enumerate(log): print(i, rate)", Some(vec![Position(0)])),
            ("for name in log: print(name)", None),
            ("[row.cpu() for row in log]", None),
            ("for first, *rest in log: use(rest)", None),
            ("for row in pad(log): row['a']", None),
            ("cat(log)", None),
        ] {
            assert_eq!(Source::parse(text).references("log")[0].fields_read(), expected, "{text}");
        }
    }
}
