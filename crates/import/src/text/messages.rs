//! Finds messages in lines.
//!
//! Wordings are matched against *squeezed* text: lower case, with no spaces or line ends. However a paste
//! was wrapped or respaced, it squeezes to the same.

use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_automata::{Input, Match};

use crate::text::lines::{Excerpt, Line};
use crate::text::wordings::WORDINGS;
use crate::text::{Failure, Message, mentions, recovery, setting, size, traceback, unrecognised};

/// Room for a list of a hundred processes.
const LONGEST_MESSAGE: usize = 4096;
/// Other ranks' lines may come between those of one message.
const MOST_LINES_OF_A_MESSAGE: usize = 128;
const LEAD_BYTES: usize = 200;
/// Of each wording in one excerpt, this many are read, and the last.
const MOST_REPEATS: usize = 128;

static ANY_WORDING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new_many(&WORDINGS.iter().map(|(pattern, _)| pattern).collect::<Vec<_>>()).expect("valid patterns")
});

/// A place where a wording matched. All of it is squeezed.
pub(super) struct Found<'a> {
    /// What precedes the match on its line.
    pub lead: &'a str,
    pub matched: &'a str,
    /// The match and what its writer wrote next, up to the next message of this wording.
    pub text: &'a str,
}

impl Found<'_> {
    pub fn capture(&self, pattern: &regex::Regex) -> Option<&str> {
        Some(pattern.captures(self.text)?.iter().skip(1).flatten().next()?.as_str())
    }

    pub fn amount(&self, pattern: &regex::Regex) -> Option<u64> {
        size::amount(self.capture(pattern)?)
    }

    pub fn request(&self, pattern: &regex::Regex) -> Option<u64> {
        size::request(self.capture(pattern)?)
    }

    pub fn number(&self, pattern: &regex::Regex) -> Option<u32> {
        self.capture(pattern)?.parse().ok()
    }
}

pub(super) fn squeeze(text: &str) -> impl Iterator<Item = char> {
    let kept = text.bytes().filter(|byte| byte.is_ascii_graphic() && !b"`*|\\".contains(byte));
    kept.map(|byte| char::from(byte.to_ascii_lowercase()))
}

struct Squeezed<'a> {
    lines: &'a [Line],
    text: String,
    /// Where each line starts in `text`, and where the last ends.
    starts: Vec<usize>,
}

impl<'a> Squeezed<'a> {
    fn new(lines: &'a [Line]) -> Self {
        let (mut text, mut starts) = (String::new(), vec![0]);
        for line in lines {
            text.extend(squeeze(&line.text));
            starts.push(text.len());
        }
        Squeezed { lines, text, starts }
    }

    fn line_at(&self, offset: usize) -> usize {
        self.starts.partition_point(|&start| start <= offset) - 1
    }

    fn message(&self, found: Match) -> Option<Message> {
        let (first, last) = (self.line_at(found.start()), self.line_at(found.end() - 1));
        let mut text =
            self.text[found.start()..self.starts[last + 1].min(found.end() + LONGEST_MESSAGE)].to_owned();
        let writer = self.lines[first].writer.id;
        for (index, line) in self.lines.iter().enumerate().skip(last + 1).take(MOST_LINES_OF_A_MESSAGE) {
            if line.writer.id == writer || line.writer.id == 0 {
                let squeezed = &self.text[self.starts[index]..self.starts[index + 1]];
                text.push_str(&squeezed[..squeezed.len().min(LONGEST_MESSAGE.saturating_sub(text.len()))]);
            }
        }
        let mut later = ANY_WORDING.find_iter(Input::new(&text).range(found.len()..));
        let end =
            later.find(|next| next.pattern() == found.pattern()).map_or(text.len(), |next| next.start());
        let matched = &text[..found.len()];
        if mentions::is_mention(self.lead(found), &text[found.len()..]) {
            return None;
        }
        WORDINGS[found.pattern()].1(&Found { lead: self.lead(found), matched, text: &text[..end] })
    }

    fn lead(&self, found: Match) -> &str {
        let line = self.line_at(found.start());
        let first = line - usize::from(self.lines[line].joint.is_some());
        &self.text[self.starts[first].max(found.start().saturating_sub(LEAD_BYTES))..found.start()]
    }
}

/// The failures that start in the excerpt's own lines, in order.
pub(super) fn read(excerpt: &Excerpt) -> Vec<Failure> {
    let squeezed = Squeezed::new(&excerpt.lines);
    let mut matches = vec![Vec::new(); WORDINGS.len()];
    for found in ANY_WORDING.find_iter(&squeezed.text) {
        if excerpt.own.contains(&squeezed.line_at(found.start())) {
            matches[found.pattern()].truncate(MOST_REPEATS);
            matches[found.pattern()].push(found);
        }
    }
    let mut matches = matches.concat();
    matches.sort_by_key(Match::start);

    let mentioned: Vec<usize> = matches.iter().map(|found| squeezed.line_at(found.start())).collect();
    let handler_words = regex!(r"warn(?:ing)?[^/]|retry|skipping|fallingback|recover");
    let mut failures: Vec<(usize, Failure)> = Vec::new();
    for found in matches {
        let index = squeezed.line_at(found.start());
        let Some(message) = squeezed.message(found) else { continue };
        let lead = squeezed.lead(found);
        let failure = failure(excerpt, index, message);
        let handled = (handler_words.is_match(lead) && !lead.contains("ncclwarn"))
            || recovery::follows(&excerpt.lines[index..], &failure.frames);
        failures.push((index, Failure { handled, ..failure }));
    }
    let recognised: Vec<usize> = failures.iter().map(|&(index, _)| index).collect();
    let bare = |line: &Line| {
        line.text.trim() == "Killed" || regex!(r"line [0-9]+: +[0-9]+ Killed ").is_match(&line.text)
    };
    let others = excerpt.own.clone().filter(|index| !recognised.contains(index)).filter_map(|index| {
        let line = &excerpt.lines[index];
        let class = traceback::exception_class(&line.text);
        // A known wording that its reader has turned down is a look-alike, unless it was raised.
        let may_be_new = class.is_some() || !mentioned.contains(&index);
        let message = match (class, unrecognised::read(&line.text, class.is_some()).filter(|_| may_be_new)) {
            (Some("MemoryError"), _) if !regex!(r"(?i)cuda|gpu|device").is_match(&line.text) => {
                Message::Host { requested: None, pinned: false }
            }
            (_, Some(message)) => message,
            (Some(class), None) => Message::Exception { class: class.to_owned() },
            (None, None) if line.joint.is_none() && bare(line) => Message::Killed { loader_worker: false },
            (None, None) => return None,
        };
        Some((index, message))
    });
    for (index, message) in others.take(MOST_REPEATS) {
        let failure = failure(excerpt, index, message);
        if !failure.frames.is_empty() || !matches!(failure.message, Message::Exception { .. }) {
            failures.push((index, failure));
        }
    }
    failures.sort_by_key(|&(index, _)| index);
    failures.into_iter().map(|(_, failure)| failure).collect()
}

fn failure(excerpt: &Excerpt, index: usize, message: Message) -> Failure {
    let line = &excerpt.lines[index];
    let mut traceback = traceback::ending_at(&excerpt.lines[..=index]);
    if traceback.frames.is_empty() && matches!(message, Message::Allocator(_) | Message::Driver) {
        traceback = traceback::pasted_after(&excerpt.lines[index + 1..]).unwrap_or(traceback);
    }
    let rank = line.writer.rank.or(traceback.spawned_process);
    let setting = setting::of(&message, &traceback.frames, &excerpt.lines, index);
    Failure { message, line: line.number, rank, frames: traceback.frames, handled: false, setting }
}
