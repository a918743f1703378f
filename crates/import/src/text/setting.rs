//! What the lines around a failure show of the machine and the program.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use vramscope_libraries::{Library, Purpose};

use crate::text::lines::Line;
use crate::text::{Frame, Message, size};

/// This many lines before a failure are searched. A launcher's summary comes long after the cause.
const LINES_BACK: usize = 400;
/// A library's own account of a failure lies within this many lines of it.
const LINES_JUST_BEFORE: usize = 2;
const LINES_JUST_AFTER: usize = 4;
/// The traceback that names a library may come after its native code's message.
const LINES_AHEAD: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum System {
    /// Or one that the log does not give away.
    #[default]
    Linux,
    Windows,
    Mac,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setting {
    pub system: System,
    /// The libraries that the log names nearby. They are looked for only if the message may be a library's own.
    pub named: Vec<&'static Library>,
    /// What libraries' own words, or their prefix on the failure's line, show them to be doing.
    pub signs: Vec<(&'static Library, Purpose)>,
    /// What a serving engine last said that its weights take.
    pub weights: Option<u64>,
    /// A serving engine was given the size of its KV cache, and so ignores its share of the GPU.
    pub has_fixed_cache: bool,
    /// The last report of the host's memory in use, in percent.
    pub host_use: Option<f64>,
}

/// The failure starts on the line at `index`.
pub(super) fn of(message: &Message, frames: &[Frame], lines: &[Line], index: usize) -> Setting {
    let around = |before, after: usize| {
        lines[index.saturating_sub(before)..lines.len().min(index + after + 1)]
            .iter()
            .map(|line| line.text.as_str())
    };
    let recent = || around(LINES_BACK, 0).rev();
    let last = |pattern: &regex::Regex| recent().find_map(|line| Some(pattern.captures(line)?[1].to_owned()));
    let weights =
        regex!(r"(?:odel (?:loading|weights) t[a-z]+|Load weight end.*mem usage=) ?([0-9.]+ ?Gi?B)");

    let mut signs: Vec<_> =
        lines[index].writer.engine.map(|engine| (engine, Purpose::Serving)).into_iter().collect();
    for &library in Library::all() {
        let is_near =
            |words: &str| around(LINES_JUST_BEFORE, LINES_JUST_AFTER).any(|line| line.contains(words));
        let printed = library.logs.lines.iter().filter(|(words, _)| is_near(words));
        signs.extend(printed.map(|&(_, purpose)| (library, purpose)));
    }
    Setting {
        system: system(frames, around(LINES_JUST_BEFORE, LINES_JUST_AFTER)),
        named: if message.possible_authors().is_empty() {
            Vec::new()
        } else {
            named(around(LINES_BACK, LINES_AHEAD))
        },
        signs,
        weights: last(weights).and_then(|weights| size::amount(&weights)),
        has_fixed_cache: recent().any(|line| line.contains("as specified by kv_cache_memory")),
        host_use: last(regex!(r"CPU Virtual Memory: .*percent = ([0-9.]+)%"))
            .and_then(|used| used.parse().ok()),
    }
}

fn system<'a>(frames: &'a [Frame], near: impl Iterator<Item = &'a str>) -> System {
    let files = || frames.iter().map(|frame| frame.file.as_str());
    let of_windows =
        regex!(r#"(?:^|["' ])[A-Za-z]:[\\/][A-Za-z]|\[WinError |\(os error 1455\)|GPU video memory|\\c10\\"#);
    let of_mac = regex!(r"^/Users/|^/opt/homebrew/|kIOGPUCommandBuffer");
    let texts: Vec<&str> = files().chain(near).collect();
    if texts.iter().any(|text| of_windows.is_match(text)) {
        System::Windows
    } else if texts.iter().any(|text| of_mac.is_match(text)) {
        System::Mac
    } else {
        System::Linux
    }
}

fn named<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<&'static Library> {
    static NAMES: LazyLock<(AhoCorasick, Vec<&Library>)> = LazyLock::new(|| {
        let all = Library::all()
            .iter()
            .flat_map(|&library| library.logs.names.iter().map(move |name| (name, library)));
        let (names, libraries): (Vec<&&str>, _) = all.unzip();
        (
            AhoCorasick::builder().ascii_case_insensitive(true).build(names).expect("a few short names"),
            libraries,
        )
    });
    let (searcher, libraries) = &*NAMES;
    let mut named = Vec::new();
    for found in lines.flat_map(|line| searcher.find_overlapping_iter(line)) {
        if !named.contains(&libraries[found.pattern()]) {
            named.push(libraries[found.pattern()]);
        }
    }
    named
}
