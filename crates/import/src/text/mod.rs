//! Logs and pasted tables.
//!
//! A fast `scanner` picks the parts of a log that are worth reading. Those are turned into clean `lines`,
//! from which the other modules read messages, tracebacks and tables.

/// A pattern that is compiled when first used. `{size}` stands for a captured size such as `1.70gib`.
macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
            regex::Regex::new(&$pattern.replace("{size}", $crate::text::size::PATTERN))
                .expect("a valid pattern")
        });
        &*REGEX
    }};
}

mod allocator;
mod escapes;
mod failure;
mod lines;
mod mentions;
mod messages;
mod pools;
mod prefix;
mod recovery;
mod scanner;
mod servers;
mod setting;
mod size;
mod smi;
mod summary;
mod time;
mod traceback;
mod unrecognised;
mod wordings;

use std::io::{self, Read};
use std::mem::discriminant;

pub use failure::{Allocation, Backend, Failure, Frame, Killer, Message, Neighbour, Victim};
pub use pools::PoolFailure;
pub use servers::Refusal;
pub use setting::{Setting, System};
pub use smi::{Point, Samples, Series, Smi, SmiGpu, SmiProcess, Subject};
pub use summary::{Summary, Usage};

use crate::text::lines::Excerpt;
use crate::text::scanner::Scanner;

const MOST_FAILURES_OF_A_SORT: usize = 256;
const MOST_TABLES: usize = 64;

/// All that was recognised in one text, in order. Of endless repeats, the first and the last are kept.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Text {
    pub failures: Vec<Failure>,
    /// The fullest, if there are very many.
    pub smi: Vec<Smi>,
    /// Of all the tables, however many.
    pub samples: Samples,
    pub summaries: Vec<Summary>,
    /// Some wording recurs so often that its repeats in the middle of the log were passed over.
    pub skimmed: bool,
    /// Why reading stopped before the end.
    pub cut_short: Option<String>,
}

impl Text {
    pub fn is_empty(&self) -> bool {
        self.failures.is_empty() && self.smi.is_empty() && self.summaries.is_empty()
    }

    fn add_failure(&mut self, failure: Failure) {
        let alike = |other: &Failure| discriminant(&other.message) == discriminant(&failure.message);
        if self.failures.iter().filter(|other| alike(other)).count() == MOST_FAILURES_OF_A_SORT {
            self.failures.remove(self.failures.iter().rposition(alike).expect("just counted"));
            self.skimmed = true;
        }
        self.failures.push(failure);
    }

    fn add_smi(&mut self, table: Smi) {
        self.smi.push(table);
        if self.smi.len() > MOST_TABLES {
            let emptiest = (0..self.smi.len()).min_by_key(|&index| self.smi[index].used_bytes());
            self.smi.remove(emptiest.expect("there are tables"));
        }
    }

    fn add_summary(&mut self, summary: Summary) {
        self.summaries.truncate(MOST_TABLES - 1);
        self.summaries.push(summary);
    }
}

pub(crate) fn read(source: impl Read) -> io::Result<Text> {
    let mut text = Text::default();
    let mut scanner = Scanner::new(source);
    let mut monitors = smi::Reader::default();
    while let Some(window) = scanner.next(monitors.is_open()) {
        let excerpt = Excerpt::new(&window);
        messages::read(&excerpt).into_iter().for_each(|failure| text.add_failure(failure));
        monitors.read(&excerpt, &mut text.samples).into_iter().for_each(|table| text.add_smi(table));
        summary::read(&excerpt).into_iter().for_each(|summary| text.add_summary(summary));
    }
    monitors.finish(&mut text.samples).into_iter().for_each(|table| text.add_smi(table));
    text.skimmed |= scanner.skimmed;
    // A job that is killed leaves its compressed log unfinished, and the part that exists is the evidence.
    match scanner.error {
        Some(error) if text.is_empty() => Err(error),
        error => Ok(Text { cut_short: error.map(|error| error.to_string()), ..text }),
    }
}
