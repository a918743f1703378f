//! Which arguments of a format string are printed as plain numbers.

use super::graph::Usage;

/// The argument that a field takes.
#[derive(Debug, PartialEq)]
pub enum Argument<'a> {
    Position(usize),
    Name(&'a str),
}

/// The fields of `str.format`'s template, each with its use, which is absent where it prints only a number.
/// `None` if a field does more than name an argument.
pub fn braces(template: &str) -> Option<Vec<(Argument<'_>, Option<Usage>)>> {
    let (mut fields, mut rest) = (Vec::new(), template);
    while let Some((_, after)) = rest.split_once('{') {
        if let Some(after) = after.strip_prefix('{') {
            rest = after;
            continue;
        }
        let field;
        (field, rest) = after.split_once('}').filter(|(field, _)| !field.contains('{'))?;
        let (name, specification) = field.split_once(':').unwrap_or((field, ""));
        let argument = match name.parse() {
            _ if name.contains(['.', '[', '!']) => return None,
            _ if name.is_empty() => Argument::Position(fields.len()),
            Ok(position) => Argument::Position(position),
            Err(_) => Argument::Name(name),
        };
        fields.push((argument, specification.is_empty().then_some(Usage::Formatted)));
    }
    Some(fields)
}

/// For each conversion of the `%` operator's template, whether it prints only a number.
/// `None` if the conversions do not take one argument each, in order.
pub fn percents(template: &str) -> Option<Vec<bool>> {
    let (mut conversions, mut rest) = (Vec::new(), template);
    while let Some((_, after)) = rest.split_once('%') {
        let mut after = after.trim_start_matches(|c: char| c.is_ascii_digit() || "#-+ .".contains(c)).chars();
        match after.next()? {
            '%' => (),
            's' | 'r' | 'a' => conversions.push(false),
            'd' | 'i' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G' => conversions.push(true),
            _ => return None,
        }
        rest = after.as_str();
    }
    Some(conversions)
}

#[cfg(test)]
mod tests {
    use super::Argument::*;
    use super::*;

    #[test]
    fn a_specification_makes_a_field_a_number() {
        let plain = Some(Usage::Formatted);
        assert_eq!(braces("{{}} {} {:.3f}"), Some(vec![(Position(0), plain), (Position(1), None)]));
        assert_eq!(braces("{1:g} {loss}"), Some(vec![(Position(1), None), (Name("loss"), plain)]));
        assert!(["{0.grad_fn}", "{!r}", "{:{width}}"].into_iter().all(|text| braces(text).is_none()));
        assert_eq!(percents("%s: %5.2f%%"), Some(vec![false, true]));
        assert_eq!([percents("%(loss)f"), percents("%*d")], [None, None]);
    }
}
