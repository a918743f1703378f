//! Phrases that several findings share.

use std::fmt;

use vramscope_import::text::{Failure, Frame};
use vramscope_libraries::Installed;
use vramscope_report::{Bytes, Finding, GIB, Kind, Location, Severity};

pub(super) const RECORD: &str = "run the job again under `vramscope run -- COMMAND`";

const NAMES_SHOWN: usize = 6;

/// A size in the unit that PyTorch's message has, so that the reader can find it there.
#[derive(Clone, Copy)]
pub(super) struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 > GIB { write!(f, "{:.2} GiB", gib(self.0)) } else { Bytes(self.0).fmt(f) }
    }
}

pub(super) fn error(kind: Kind, summary: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { fix: Some(fix.into()), ..Finding::new(kind, Severity::Error, summary) }
}

pub(super) fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB as f64
}

/// "rank 3", "ranks 1, 2 and 5", "PIDs 1, 2, 3, 4, 5, 6 and 9 more".
pub(super) fn listed(noun: &str, numbers: impl IntoIterator<Item = u32>) -> String {
    let mut numbers: Vec<u32> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.dedup();
    let mut names: Vec<String> = numbers.iter().take(NAMES_SHOWN).map(u32::to_string).collect();
    if numbers.len() > NAMES_SHOWN {
        names.push(format!("{} more", numbers.len() - NAMES_SHOWN));
    }
    let last = names.pop().unwrap_or_default();
    if names.is_empty() {
        format!("{noun} {last}")
    } else {
        format!("{noun}s {} and {last}", names.join(", "))
    }
}

/// The subject of a sentence about a failure.
pub(super) fn who(failure: &Failure) -> String {
    failure.rank.map_or("the process".into(), |rank| format!("rank {rank}"))
}

/// The user's innermost line and its caller. Where no line is the user's, the innermost of all.
pub(super) fn locations(frames: &[Frame]) -> Vec<Location> {
    let location = |frame: &Frame, label: &str| Location {
        columns: None,
        file: frame.file.clone(),
        line: frame.line,
        function: frame.function.clone(),
        source: frame.source.clone(),
        label: Some(label.into()),
    };
    let mut users = frames.iter().filter(|frame| !is_library(&frame.file));
    match users.next() {
        Some(innermost) => {
            let caller = users.find(|frame| (&frame.file, frame.line) != (&innermost.file, innermost.line));
            [location(innermost, "failed here")]
                .into_iter()
                .chain(caller.map(|frame| location(frame, "called from here")))
                .collect()
        }
        None => {
            frames.first().map(|frame| location(frame, "failed here, in a library")).into_iter().collect()
        }
    }
}

/// A log may come from Windows too.
fn is_library(file: &str) -> bool {
    !Installed::classify_by_path(&file.replace('\\', "/"), "").is_users()
}
