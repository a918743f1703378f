//! Bytes as clean lines, each with its writer.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use crate::text::escapes;
use crate::text::prefix::{self, Writer};
use crate::text::scanner::Window;

/// The widths at which terminals and mail programs wrap.
const WRAP_WIDTHS: RangeInclusive<usize> = 30..=260;
const BORDERS: [char; 2] = ['|', '+'];

pub(super) struct Line {
    /// Without prefixes, colours or control characters.
    pub text: String,
    /// In the file, as an editor counts.
    pub number: u64,
    pub writer: Writer,
    /// What joins it to the line before, if it looks like the wrapped rest of that one.
    pub joint: Option<&'static str>,
    /// In characters, prefixes included.
    width: usize,
}

pub(super) struct Excerpt {
    pub lines: Vec<Line>,
    /// What starts in these lines belongs to this excerpt. The others are context.
    pub own: Range<usize>,
}

impl Excerpt {
    pub fn new(window: &Window) -> Self {
        let mut lines = Vec::new();
        let count = |bytes| memchr::memchr_iter(b'\n', bytes).count() as u64;
        split(window.before, window.line - count(window.before), &mut lines);
        let start = lines.len();
        split(window.block, window.line, &mut lines);
        let own = start..lines.len();
        split(window.after, window.line + count(window.block), &mut lines);
        find_wraps(&mut lines);
        Excerpt { lines, own }
    }

    /// The lines that `begins` picks, with their indices, each with the rest that seems to be wrapped from it.
    pub fn unwrapped(&self, begins: impl Fn(&str) -> bool + Copy) -> impl Iterator<Item = (usize, String)> {
        self.lines.iter().enumerate().filter(move |(_, line)| begins(&line.text)).map(move |(index, line)| {
            let rest = self.lines[index + 1..]
                .iter()
                .take(8)
                .map_while(|line| Some([line.joint.filter(|_| !begins(&line.text))?, &line.text]));
            (index, [line.text.as_str()].into_iter().chain(rest.flatten()).collect())
        })
    }

    /// The rows of boxed tables, unwrapped and from after their first bar, with their indices.
    pub fn table_rows(&self) -> impl Iterator<Item = (usize, Cow<'_, str>)> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = next + self.lines[next..].iter().position(|line| line.text.contains(['|', '│']))?;
            // nvitop draws its box, whose left side has been taken for a prefix.
            if !self.lines[start].text.contains('|') {
                next = start + 1;
                return Some((start, Cow::Owned(self.lines[start].text.replace('│', "|"))));
            }
            let mut row = Cow::Borrowed(self.lines[start].text.split_once('|')?.1);
            next = start + 1;
            for line in self.lines[next..].iter().take(3) {
                let is_closed = row.trim_end().ends_with(BORDERS);
                // A row that was cut just after an inner bar looks closed, but its rest starts with no bar.
                let goes_on = match line.joint {
                    Some(_) => !is_closed || !line.text.starts_with(BORDERS),
                    None => {
                        !is_closed
                            && (!line.text.trim_start().starts_with(BORDERS) || line.text.trim() == "|")
                    }
                };
                if !goes_on {
                    break;
                }
                row.to_mut().extend([line.joint.unwrap_or(" "), &line.text]);
                next += 1;
            }
            Some((start, row))
        })
    }
}

fn split(bytes: &[u8], first_number: u64, lines: &mut Vec<Line>) {
    for (number, stored) in (first_number..).zip(String::from_utf8_lossy(bytes).lines()) {
        // A progress bar redraws itself after CR, and a traceback may start on top of it.
        for shown in escapes::unquote(stored.trim_start_matches('\u{feff}')).split(['\n', '\r']) {
            let plain = escapes::plain(shown);
            let (writer, text) = prefix::split(&plain);
            if !text.trim().is_empty() {
                lines.push(Line {
                    text: text.to_owned(),
                    number,
                    writer,
                    joint: None,
                    width: plain.chars().count(),
                });
            }
        }
    }
}

/// Text is taken for wrapped when several lines reach its greatest width.
fn find_wraps(lines: &mut [Line]) {
    let width = lines.iter().map(|line| line.width).max().unwrap_or(0);
    let reaching =
        |slack| lines.iter().filter(|line| line.width + slack >= width && !is_whole_row(&line.text)).count();
    if !WRAP_WIDTHS.contains(&width) || (reaching(0) < 2 && reaching(12) < 3) {
        return;
    }
    let starts_afresh = regex!(r#"^(?:\s*File "|\s*Traceback \(|[A-Za-z_.]*[a-z]Error: )"#);
    for index in 1..lines.len() {
        let (before, writer) = (lines[index - 1].width, lines[index - 1].writer);
        let line = &mut lines[index];
        let first_word = line.text.split(' ').next().unwrap_or("").chars().count();
        if line.writer.id == 0 && before + 1 + first_word > width && !starts_afresh.is_match(&line.text) {
            line.joint = Some(if before == width { "" } else { " " });
            line.writer = writer;
        }
    }
}

fn is_whole_row(text: &str) -> bool {
    text.trim().strip_prefix(BORDERS).is_some_and(|rest| rest.ends_with(BORDERS))
}
