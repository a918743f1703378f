//! Whether the lines after a failure show that the program went on.
//!
//! Progress alone shows nothing: a program that dies writes out its buffered output after its traceback.

use crate::text::lines::Line;
use crate::text::{Frame, traceback};

/// A program that goes on with less says so within this many lines.
const LINES_TO_A_RETRY: usize = 5;
const MOST_LINES_AHEAD: usize = 2000;

/// `lines` start with the failure's own, and `frames` are its traceback.
pub(super) fn follows(lines: &[Line], frames: &[Frame]) -> bool {
    if lines.iter().take(LINES_TO_A_RETRY).any(|line| line.text.contains("failed, retrying")) {
        return true;
    }
    let ahead = lines.iter().enumerate().take(MOST_LINES_AHEAD).skip(1);
    let own = || ahead.clone().filter(|(_, line)| line.writer.id == lines[0].writer.id);
    let announces_retry = own().take(LINES_TO_A_RETRY).any(|(_, line)| is_retry(&line.text));
    // A handler's traceback starts in the function that caught the error, and a fatal one at the top level.
    let handler = frames.last().filter(|frame| !is_top_level(frame));
    if !announces_retry && handler.is_none() {
        return false;
    }
    let mut unchained = own().take_while(|(_, line)| !chains_exceptions(&line.text));
    if !unchained.any(|(_, line)| is_progress(&line.text)) {
        return false;
    }
    let dies_later = |handler: &Frame| {
        let raised = unchained.find(|(_, line)| traceback::exception_class(&line.text).is_some());
        let outermost = raised.and_then(|(index, _)| traceback::ending_at(&lines[..=index]).frames.pop());
        outermost.is_some_and(|frame| is_top_level(&frame) && frame.file == handler.file)
    };
    announces_retry || handler.is_some_and(dies_later)
}

fn is_top_level(frame: &Frame) -> bool {
    frame.function.as_deref().is_none_or(|name| name == "<module>")
}

fn is_retry(line: &str) -> bool {
    regex!(r"(?i-u)\b(?:(?:re)?trying (?:again|with|[0-9])|retrying|falling back|skipping|reducing|halving)")
        .is_match(line)
        && regex!(r"(?i-u)fail|\boom\b|memory|batch[ _]size").is_match(line)
}

fn is_progress(line: &str) -> bool {
    regex!(r#"(?i-u)\b(?:epoch|step|iter(?:ation)?|loss)["':= \[]+[0-9]|[0-9](?:it/s|s/it)"#).is_match(line)
}

fn chains_exceptions(line: &str) -> bool {
    line.contains("During handling of the above") || line.contains("was the direct cause of")
}
