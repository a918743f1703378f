//! The traceback above a message, as CPython, IPython, rich or pytest prints it.

use crate::text::Frame;
use crate::text::lines::Line;

/// Dozens of ranks may be writing deep tracebacks at once.
const MOST_LINES_BACK: usize = 4000;
/// Of one writer's lines, at most this many lie between two frames: context, carets and local variables.
const LONGEST_GAP: usize = 24;
const LINES_TO_A_PASTE: usize = 5;
const MOST_FRAMES: usize = 200;
const LONGEST_TEXT: usize = 400;

#[derive(Default)]
pub(super) struct Traceback {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The index that `mp.spawn` gave the process.
    pub spawned_process: Option<u32>,
}

/// The class, if this is the line that ends a traceback.
pub(super) fn exception_class(line: &str) -> Option<&str> {
    let line = line.trim_start();
    let found = regex!(
        r"^(?:[A-Za-z_][A-Za-z0-9_]*\.)*(?:[A-Z][A-Za-z0-9]{0,60})?(?:Error|Exception|Interrupt)(?::| *$)"
    )
    .find(line)?;
    found.as_str().trim_end_matches([':', ' ']).rsplit('.').next()
}

/// The traceback of the message on the last of `lines`.
pub(super) fn ending_at(lines: &[Line]) -> Traceback {
    let mut upwards = unwrapped_upwards(lines);
    let is_raised = upwards.next().is_some_and(|message| exception_class(&message).is_some());
    read(upwards, is_raised)
}

/// People often paste the message first, and then its traceback without the last line. `lines` follow the message.
pub(super) fn pasted_after(lines: &[Line]) -> Option<Traceback> {
    let starts_soon = lines.iter().take(LINES_TO_A_PASTE).any(|line| line.text.contains("File \""));
    let is_open =
        lines.len() < MOST_LINES_BACK && lines.iter().all(|line| exception_class(&line.text).is_none());
    (starts_soon && is_open).then(|| read(unwrapped_upwards(lines), true))
}

fn read(mut upwards: impl Iterator<Item = String>, is_raised: bool) -> Traceback {
    let mut traceback = Traceback::default();
    // The lines under the frame that comes next, the nearest last.
    let mut below: Vec<String> = Vec::new();
    while let Some(line) = upwards.next() {
        if let Some(frame) = frame(&line, &below) {
            traceback.frames.push(frame);
            below.clear();
        } else if line.contains("(most recent call last)") {
            let above = upwards.next().unwrap_or_default();
            // A worker's traceback is quoted within that of the line which waited for it.
            if !line.contains("Original Traceback") {
                let spawned = regex!(r"-- Process ([0-9]+) terminated").captures(&above);
                traceback.spawned_process = spawned.and_then(|index| index[1].parse().ok());
                break;
            }
        } else if exception_class(&line).is_some() {
            // Only a message of several lines goes on under its class. Otherwise this is an earlier error.
            let goes_on =
                line.contains("NCCL") || line.trim_end().ends_with(':') || line.contains("ncclUnhandled");
            if is_raised || !traceback.frames.is_empty() || !goes_on {
                break;
            }
            below.clear();
        } else {
            below.push(line);
        }
        if below.len() > LONGEST_GAP || traceback.frames.len() == MOST_FRAMES {
            break;
        }
    }
    traceback
}

/// The lines of the last line's writer, from the last upwards, with wrapped lines put together.
fn unwrapped_upwards(lines: &[Line]) -> impl Iterator<Item = String> {
    let writer = lines.last().map(|line| line.writer.id);
    let mut own = lines.iter().rev().take(MOST_LINES_BACK).filter(move |line| Some(line.writer.id) == writer);
    std::iter::from_fn(move || {
        let mut line = own.next()?;
        let mut parts = vec![line.text.as_str()];
        // An indented line under a full one is that frame's source, and no part of it.
        while let Some(joint) = line.joint.filter(|_| !line.text.starts_with("   ")) {
            let Some(above) = own.next() else { break };
            parts.extend([joint, &above.text]);
            line = above;
        }
        Some(parts.into_iter().rev().collect())
    })
}

fn frame(line: &str, below: &[String]) -> Option<Frame> {
    let next = below.last().map_or("", String::as_str);
    if line.contains("File") {
        // Where the wrapping was not even, a frame is still known by being incomplete.
        return python_frame(line, next).or_else(|| marked_frame(line, below)).or_else(|| {
            python_frame(&format!("{line}{next}"), below.iter().rev().nth(1).map_or("", String::as_str))
        });
    }
    marked_frame(line, below)
}

fn python_frame(line: &str, next: &str) -> Option<Frame> {
    let found = regex!(r#"File\s*"([^"]+)",\s*line\s*([0-9]+)(?:,\s*in\s*(\S+)|\s*$)"#).captures(line)?;
    // An unknown prefix is as long on the source's line as on this one.
    let prefix = line[..found.get(0)?.start()].trim_end().len();
    let source = next.get(prefix..).filter(|source| prefix == 0 || source.starts_with("  "));
    new_frame(&found[1], &found[2], found.get(3).map(|name| name.as_str()), source)
}

/// A heading over an excerpt in which an arrow marks the line.
fn marked_frame(line: &str, below: &[String]) -> Option<Frame> {
    let line = line.trim_matches([' ', '│']);
    let arrow = regex!(r"^\s*(?:-+>|❱) *([0-9]+)[ │]*([^│]*)");
    let numbered = regex!(concat!(
        r"^(?:File )?(?<file>[^ ]+\.py|<[^ ]+>):(?<line>[0-9]+)[,:]? in ?(?<name>[^ (]*)",
        r"|^(?:Cell|Input) (?<cell>In ?\[[0-9]+\])(?:, line (?<row>[0-9]+))?"
    ));
    let unnumbered = regex!(r"^(?<file>[^ ]+\.py|<ipython-input[^ ]+>) in (?<name>[^ (]+)");
    let heading = numbered.captures(line).or_else(|| unnumbered.captures(line))?;
    let part = |name| heading.name(name).map(|part| part.as_str());
    let marked = below.iter().rev().find_map(|line| arrow.captures(line));
    let number = part("line").or(part("row")).or(marked.as_ref().map(|marked| &marked[1]))?;
    // pytest prints the line alone, with no arrow.
    let alone = below.last().filter(|_| line.contains(": in ")).map(String::as_str);
    let source = marked.as_ref().map(|marked| &marked[2]).or(alone);
    new_frame(part("file").or(part("cell"))?, number, part("name"), source)
}

fn new_frame(file: &str, line: &str, function: Option<&str>, source: Option<&str>) -> Option<Frame> {
    let brief = |text: &str| text.trim().chars().take(LONGEST_TEXT).collect::<String>();
    let optional = |text: Option<&str>| text.map(brief).filter(|text| !text.is_empty());
    Some(Frame {
        file: brief(file),
        line: line.parse().ok()?,
        function: optional(function),
        source: optional(source),
    })
}
