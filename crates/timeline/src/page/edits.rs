//! A finding's edits as the lines that they leave, for a reader to copy.

use vramscope_ledger::Code;
use vramscope_report::{Edit, Position};

/// The lines that the edits touch, as they would then read, without their common indentation.
pub(crate) fn edited_lines(edits: &[Edit], code: &Code) -> Option<String> {
    let mut edits: Vec<&Edit> = edits.iter().collect();
    edits.sort_by_key(|edit| (&edit.file, edit.start));
    let mut lines = Vec::new();
    for run in edits.chunk_by(|one, next| one.file == next.file && one.end.line == next.start.line) {
        let (first, last) = (run[0].start.line, run[run.len() - 1].end.line);
        let old: Vec<&str> =
            (first..=last).map(|line| code.line(&run[0].file, line)).collect::<Option<_>>()?;
        let new = apply(run, &old, first);
        lines.extend(new.lines().filter(|line| !old.contains(line)).map(str::to_owned));
    }
    let indent = lines.iter().map(|line| line.len() - line.trim_start_matches([' ', '\t']).len()).min()?;
    Some(lines.iter().map(|line| &line[indent..]).collect::<Vec<_>>().join("\n"))
}

/// `edits` are in order, and lie within `lines`, which begin at line `first`.
fn apply(edits: &[&Edit], lines: &[&str], first: u32) -> String {
    let offset = |Position { line, column }| {
        let before: usize =
            lines[..(line - first) as usize].iter().map(|line| line.chars().count() + 1).sum();
        before + column as usize - 1
    };
    let mut text: Vec<char> = lines.join("\n").chars().collect();
    for edit in edits.iter().rev() {
        let [start, end] = [edit.start, edit.end].map(|at| offset(at).min(text.len()));
        text.splice(start..end, edit.text.chars());
    }
    text.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_edits_of_one_line_are_both_made() {
        let at = |column| Position { line: 7, column };
        let insert = |column| Edit {
            file: "a.py".into(),
            start: at(column),
            end: at(column),
            text: ".detach()".into(),
        };
        assert_eq!(apply(&[&insert(7), &insert(10)], &["é = (a, b)"], 7), "é = (a.detach(), b.detach())");
    }
}
