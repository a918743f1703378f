//! Finds each line of one run in another, whose files may have been edited, moved or renamed.

use std::collections::BTreeMap;

use crate::Location;

/// An edit leaves a line at least this much like it was.
const SIMILAR: f64 = 0.6;
/// Past this many unmatched lines in one function, it was rewritten rather than edited.
const MOST_EDITS: usize = 64;

type Key<'a> = (Option<&'a str>, Option<&'a str>, Option<&'a str>, Option<u32>);

/// The file's own name, since two checkouts differ in the rest.
fn file(at: &Location) -> Option<&str> {
    at.file.rsplit('/').next()
}

fn text(at: &Location) -> Option<&str> {
    at.source.as_deref().map(str::trim)
}

fn function(at: &Location) -> Option<&str> {
    at.function.as_deref()
}

struct Matching<'a> {
    sides: [&'a [&'a Location]; 2],
    /// For each line of each side, its index in the other.
    partners: [Vec<Option<usize>>; 2],
}

impl<'a> Matching<'a> {
    /// The lines that are still unmatched, by key, in the order of their files.
    fn groups(&self, key: impl Fn(&'a Location) -> Option<Key<'a>>) -> Vec<[Vec<usize>; 2]> {
        let mut groups = BTreeMap::<Key, [Vec<usize>; 2]>::new();
        for (side, lines) in self.sides.iter().enumerate() {
            let mut open: Vec<usize> =
                (0..lines.len()).filter(|&index| self.partners[side][index].is_none()).collect();
            open.sort_by_key(|&index| (&lines[index].file, lines[index].line));
            for (key, index) in open.into_iter().filter_map(|index| Some((key(lines[index])?, index))) {
                groups.entry(key).or_default()[side].push(index);
            }
        }
        groups.into_values().collect()
    }

    fn join(&mut self, before: usize, after: usize) {
        if self.partners[0][before].is_none() && self.partners[1][after].is_none() {
            (self.partners[0][before], self.partners[1][after]) = (Some(after), Some(before));
        }
    }

    fn join_in_order(&mut self, groups: Vec<[Vec<usize>; 2]>) {
        for [before, after] in groups {
            before.into_iter().zip(after).for_each(|(before, after)| self.join(before, after));
        }
    }

    fn join_edits(&mut self, groups: Vec<[Vec<usize>; 2]>) {
        for [before, after] in groups.iter().filter(|sides| sides.iter().all(|side| side.len() <= MOST_EDITS))
        {
            let start = |side: usize, index: usize| {
                text(self.sides[side][index]).unwrap_or("").chars().take(200).collect::<String>()
            };
            let pairs = before.iter().flat_map(|&one| after.iter().map(move |&other| (one, other)));
            let mut scored: Vec<_> = pairs
                .map(|pair| (strsim::sorensen_dice(&start(0, pair.0), &start(1, pair.1)), pair))
                .collect();
            scored.retain(|&(score, _)| score >= SIMILAR);
            scored.sort_by(|one, other| other.0.total_cmp(&one.0));
            scored.into_iter().for_each(|(_, (before, after))| self.join(before, after));
        }
    }
}

/// For each line in `before`, its index in `after`. Neither list may repeat a line.
pub(crate) fn pair(before: &[&Location], after: &[&Location]) -> Vec<Option<usize>> {
    let mut matching =
        Matching { sides: [before, after], partners: [vec![None; before.len()], vec![None; after.len()]] };
    // From the surest evidence to the weakest: shifted, in a renamed file, moved to another function, edited.
    matching.join_in_order(matching.groups(|at| Some((file(at), function(at), Some(text(at)?), None))));
    matching.join_in_order(matching.groups(|at| Some((None, function(at), Some(text(at)?), None))));
    matching.join_in_order(matching.groups(|at| Some((None, None, Some(text(at)?), None))));
    matching.join_edits(matching.groups(|at| text(at).map(|_| (None, function(at), None, None))));
    // A snapshot has no source. A function that allocates on as many lines as before has only shifted.
    if [before, after].iter().any(|side| side.iter().any(|at| text(at).is_none())) {
        let lacks_text = |groups: &[Vec<usize>; 2]| {
            (0..2).any(|side| groups[side].iter().any(|&index| text([before, after][side][index]).is_none()))
        };
        let mut functions = matching.groups(|at| Some((file(at), function(at), None, None)));
        functions.retain(|sides| lacks_text(sides) && sides[0].len() == sides[1].len());
        matching.join_in_order(functions);
        let mut numbers = matching.groups(|at| Some((file(at), function(at), None, Some(at.line))));
        numbers.retain(lacks_text);
        matching.join_in_order(numbers);
    }
    let [partners, _] = matching.partners;
    partners
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(before: &[(&str, u32, &str, &str)], after: &[(&str, u32, &str, &str)]) -> Vec<Option<usize>> {
        let location = |&(file, line, function, source): &(&str, u32, &str, &str)| Location {
            file: file.into(),
            line,
            function: Some(function.into()),
            source: (!source.is_empty()).then(|| source.into()),
            ..Location::default()
        };
        let [before, after] = [before, after].map(|side| side.iter().map(location).collect::<Vec<_>>());
        pair(&before.iter().collect::<Vec<_>>(), &after.iter().collect::<Vec<_>>())
    }

    #[test]
    fn text_counts_for_more_than_numbers() {
        let before = [
            ("/a/t.py", 5, "f", "x = relu(x)"),
            ("/a/t.py", 6, "f", "y = big(x)"),
            ("/a/t.py", 7, "f", "x = relu(x)"),
        ];
        let after = [
            ("/b/t.py", 5, "f", "mask = ones(9)"),
            ("/b/t.py", 8, "f", "  x = relu(x)"),
            ("/b/t.py", 6, "f", "x = relu(x)"),
            ("/b/u.py", 1, "g", "y = big(x)"),
        ];
        assert_eq!(paired(&before, &after), [Some(2), Some(3), Some(1)]);
    }

    #[test]
    fn an_edit_is_followed_and_a_replacement_is_not() {
        let before =
            [("t.py", 5, "f", "batch = torch.zeros(64, 1024)"), ("t.py", 6, "f", "kept.append(loss)")];
        let after =
            [("t.py", 6, "f", "weights = load(path)"), ("t.py", 9, "f", "batch = torch.zeros(128, 1024)")];
        assert_eq!(paired(&before, &after), [Some(1), None]);
    }

    #[test]
    fn lines_without_source_go_by_their_order() {
        let before = [("t.py", 5, "f", ""), ("t.py", 6, "f", ""), ("t.py", 20, "g", "")];
        let after =
            [("t.py", 6, "f", ""), ("t.py", 7, "f", ""), ("t.py", 19, "g", ""), ("t.py", 20, "g", "")];
        assert_eq!(paired(&before, &after), [Some(0), Some(1), Some(3)]);
    }
}
