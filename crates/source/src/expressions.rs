//! Expressions, as far as diagnosis tells them apart.

use crate::{Node, Source};

/// What an expression is, with any brackets around it taken off.
#[derive(Clone)]
pub enum Form<'a> {
    Name(&'a str),
    /// `object.name`
    Attribute(Node<'a>, &'a str),
    /// `object[...]`
    Subscript(Node<'a>),
    Call(Call<'a>),
    /// A tuple, list or set that is written out.
    Sequence(Vec<Node<'a>>),
    /// The values of a dict that is written out.
    Dict(Vec<Node<'a>>),
    /// The operands of `+`, `*` and their like.
    Arithmetic(Vec<Node<'a>>),
    /// The two values of `a if test else b`.
    Either(Node<'a>, Node<'a>),
    Comprehension,
    /// A number, a string, `True`, `False` or `None`.
    Literal,
    Other,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub node: Node<'a>,
}

impl<'a> Node<'a> {
    pub(crate) fn unbracketed(self) -> Node<'a> {
        let inside = |node: &Node<'a>| node.is("parenthesized_expression").then(|| node.children().pop())?;
        std::iter::successors(Some(self), inside).last().unwrap_or(self)
    }

    pub fn form(self) -> Form<'a> {
        self.unbracketed().known_form().unwrap_or(Form::Other)
    }

    fn known_form(self) -> Option<Form<'a>> {
        Some(match self.kind() {
            "identifier" => Form::Name(self.text()),
            "attribute" => Form::Attribute(self.field("object")?, self.field("attribute")?.text()),
            "subscript" => Form::Subscript(self.field("value")?),
            "call" => Form::Call(Call { node: self }),
            "tuple" | "list" | "set" | "expression_list" => Form::Sequence(self.children()),
            "dictionary" => Form::Dict(
                self.children().into_iter().map(|item| item.field("value").unwrap_or(item)).collect(),
            ),
            "binary_operator" | "unary_operator" => Form::Arithmetic(self.children()),
            "conditional_expression" => Form::Either(*self.children().first()?, self.children().pop()?),
            "list_comprehension"
            | "set_comprehension"
            | "dictionary_comprehension"
            | "generator_expression" => Form::Comprehension,
            "integer" | "float" | "string" | "concatenated_string" | "true" | "false" | "none" => {
                Form::Literal
            }
            _ => return None,
        })
    }

    /// `total` for each of `total`, `self.total` and `self.total[0]`.
    pub fn last_name(self) -> Option<&'a str> {
        let mut node = self;
        loop {
            match node.form() {
                Form::Name(name) | Form::Attribute(_, name) => return Some(name),
                Form::Subscript(object) => node = object,
                _ => return None,
            }
        }
    }

    /// What each turn of a comprehension gives. For a dict that is the value.
    pub fn element(self) -> Option<Node<'a>> {
        let body = self.unbracketed().field("body").filter(|_| matches!(self.form(), Form::Comprehension))?;
        Some(if body.is("pair") { body.field("value")? } else { body })
    }

    /// What a string with no escapes or fields says.
    pub fn string(self) -> Option<&'a str> {
        match self.children()[..] {
            [_, content, _] if self.is("string") && content.is("string_content") => Some(content.text()),
            _ => None,
        }
    }

    pub fn integer(self) -> Option<u64> {
        self.is("integer").then(|| self.text().replace('_', "").parse().ok())?
    }

    /// Its text, in brackets unless an operator or `.method()` can follow it as it is.
    pub fn as_operand(self) -> String {
        if self.is_primary() { self.text().into() } else { format!("({})", self.text()) }
    }

    /// The left operand, the operator and the right operand of `a * b` and its like.
    pub fn operation(self) -> Option<(Node<'a>, &'a str, Node<'a>)> {
        let node = Some(self.unbracketed()).filter(|node| node.is("binary_operator"))?;
        Some((node.field("left")?, node.field("operator")?.text(), node.field("right")?))
    }

    /// What stands between the brackets of `object[a, b]`. Empty for any other expression.
    pub fn indices(self) -> Vec<Node<'a>> {
        let subscript = Some(self.unbracketed()).filter(|node| node.is("subscript"));
        subscript.into_iter().flat_map(Node::children).skip(1).collect()
    }

    /// The start and the stop of the slices `start:` and `:stop`.
    pub fn bounds(self) -> Option<(Option<Node<'a>>, Option<Node<'a>>)> {
        let slice = Some(self).filter(|index| index.is("slice"))?;
        let text = slice.text().trim();
        match slice.children()[..] {
            [stop] if text.strip_suffix(stop.text()).is_some_and(|rest| rest.trim() == ":") => {
                Some((None, Some(stop)))
            }
            [start] if text.ends_with(':') => Some((Some(start), None)),
            _ => None,
        }
    }

    /// The `self.name` or `self[index]` that it is the object of.
    pub fn selection(self) -> Option<Node<'a>> {
        self.parent().filter(|_| self.is_field("attribute", "object") || self.is_field("subscript", "value"))
    }

    /// The two sides of a comparison such as `a > b`.
    pub fn compared(self) -> Option<[Node<'a>; 2]> {
        self.is("comparison_operator").then(|| self.children().try_into().ok())?
    }

    /// Whether this word is an identifier in it.
    pub fn mentions(self, name: &str) -> bool {
        self.inwards().any(|node| node.is("identifier") && node.text() == name)
    }

    pub fn is_yield(self) -> bool {
        self.is("yield")
    }

    /// Whether `.method()` can follow it without brackets.
    pub fn is_primary(self) -> bool {
        matches!(self.kind(), "identifier" | "attribute" | "subscript" | "call" | "parenthesized_expression")
    }

    /// Whether `a if test else b` would need brackets in its place.
    pub fn is_operand(self) -> bool {
        self.parent()
            .is_some_and(|parent| parent.kind().ends_with("_operator") || parent.is("conditional_expression"))
    }

    /// The calls that it is an argument of, or part of one, innermost first.
    pub fn calls_around(self) -> impl Iterator<Item = Call<'a>> {
        let arguments = self.outwards_in_scope().filter(|node| node.is_field("call", "arguments"));
        arguments.filter_map(|arguments| Some(Call { node: arguments.parent()? }))
    }

    /// The calls in a statement, apart from those in its blocks. An outer one comes before those in it.
    pub fn calls(self) -> impl Iterator<Item = Call<'a>> {
        self.own_parts().filter(|node| node.is("call")).map(|node| Call { node })
    }
}

impl<'a> Call<'a> {
    /// `load` for both `load(path)` and `torch.load(path)`.
    pub fn name(self) -> Option<&'a str> {
        match self.node.field("function")?.form() {
            Form::Name(name) | Form::Attribute(_, name) => Some(name),
            _ => None,
        }
    }

    /// What is called.
    pub fn callee(self) -> Option<Node<'a>> {
        self.node.field("function")
    }

    /// What stands before the last dot.
    pub fn receiver(self) -> Option<Node<'a>> {
        self.callee().filter(|callee| callee.is("attribute"))?.field("object")
    }

    /// All between its brackets, with each keyword's name.
    pub(crate) fn items(self) -> Vec<Node<'a>> {
        match self.node.field("arguments") {
            Some(list) if list.is("argument_list") => list.children(),
            generator => generator.into_iter().collect(),
        }
    }

    /// The positional ones.
    pub fn arguments(self) -> Vec<Node<'a>> {
        let is_named = |item: &Node| matches!(item.kind(), "keyword_argument" | "dictionary_splat");
        self.items().into_iter().filter(|item| !is_named(item)).collect()
    }

    pub fn keywords(self) -> Vec<(&'a str, Node<'a>)> {
        let keywords = self.items().into_iter().filter(|item| item.is("keyword_argument"));
        keywords.filter_map(|item| Some((item.field("name")?.text(), item.field("value")?))).collect()
    }

    pub fn keyword(self, name: &str) -> Option<Node<'a>> {
        self.keywords().into_iter().find(|&(known, _)| known == name).map(|(_, value)| value)
    }

    /// The value of a parameter that may be given by its name or at its position.
    pub fn argument(self, position: usize, name: &str) -> Option<Node<'a>> {
        self.keyword(name).or_else(|| self.arguments().get(position).copied())
    }

    pub fn unpacks_keywords(self) -> bool {
        self.items().iter().any(|item| item.is("dictionary_splat"))
    }

    /// Whether `*` or `**` may pass arguments that are not written out.
    pub fn unpacks(self) -> bool {
        self.items().iter().any(|item| matches!(item.kind(), "list_splat" | "dictionary_splat"))
    }
}

impl Source {
    /// Each call of a function or method of this name.
    pub fn calls(&self, name: &str) -> Vec<Call<'_>> {
        let callees = self.references(name).into_iter().filter(|node| node.is_field("call", "function"));
        callees.filter_map(|callee| Some(Call { node: callee.parent()? })).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_gives_its_arguments() {
        let source =
            Source::parse("def load(): pass\nw = torch.load(f(p),  # why\n  weights_only=True)['load']\n");
        let [call] = source.calls("load")[..] else { panic!() };
        assert_eq!(call.receiver().unwrap().text(), "torch");
        assert_eq!(call.argument(0, "f").unwrap().text(), "f(p)");
        assert_eq!(call.argument(5, "weights_only").unwrap().text(), "True");
        assert!(call.argument(1, "map_location").is_none() && !call.unpacks());
        assert!(Source::parse("load(p, **options)").calls("load")[0].unpacks());
    }
}
