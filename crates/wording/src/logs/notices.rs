//! What was not read, or not recognised.

use vramscope_diagnose::postmortem::{Notice, Skipped};
use vramscope_import::Error;
use vramscope_import::text::{Failure, Message};
use vramscope_report::Count;

use super::phrases::first_of;
use super::summary;

/// A folder may have thousands of files.
const FILES_NAMED: usize = 3;

pub fn sentences(notices: &[Notice]) -> Vec<String> {
    let (mut sentences, mut empty, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for notice in notices {
        match *notice {
            Notice::Unrecognised { log, failure: None, .. } => empty.push(log.name.clone()),
            Notice::Unrecognised { log, has_tables, failure: Some(failure) } => {
                let what = if has_tables { "only tables were" } else { "nothing was" };
                failed.push(format!("{what} recognised in {}. {}.", log.name, other_failure(failure)));
            }
            Notice::CutShort { log, reason } => sentences.push(format!("{} was read only in part: {reason}.", log.name)),
            Notice::Skimmed(log) => {
                sentences.push(format!("{} repeats some messages so often that not every repeat was read.", log.name));
            }
            Notice::FullestOfSeveralTables => sentences.push("of several tables, the fullest is shown.".into()),
            Notice::TableLacksFigures => sentences.push(
                "nvidia-smi gives no figure for some of the memory here, as with unified memory, Windows and WSL. \
                 torch.cuda.memory_summary() does."
                    .into(),
            ),
            Notice::Summary(table) => sentences.extend(summary::notice(table)),
        }
    }
    let empty = (!empty.is_empty()).then(|| {
        format!(
            "nothing was recognised in {}. Expected a log with a memory failure, a GPU monitor's output, \
             memory_summary() or a snapshot.",
            first_of(empty.into_iter(), FILES_NAMED)
        )
    });
    shortened(failed, "logs show a failure that was not recognised")
        .into_iter()
        .chain(empty)
        .chain(sentences)
        .collect()
}

fn other_failure(failure: &Failure) -> String {
    match &failure.message {
        Message::Exception { class } => {
            format!("Its first exception, {class}, was not recognised as a memory failure")
        }
        _ => format!("A process failed at line {}, and its cause was not recognised", Count(failure.line)),
    }
}

pub fn skipped(files: &[Skipped]) -> Vec<String> {
    // A damaged file matters more than one that was never a log.
    let mut files: Vec<&Skipped> = files.iter().collect();
    files.sort_by_key(|file| matches!(file.reason, Error::Binary | Error::Unsupported { .. }));
    let sentences = files.iter().map(|Skipped { name, reason }| format!("{name} was not read: {reason}."));
    shortened(sentences.collect(), "files were not read")
}

fn shortened(mut sentences: Vec<String>, the_rest: &str) -> Vec<String> {
    let more = sentences.len().saturating_sub(FILES_NAMED);
    if more > 1 {
        sentences.truncate(FILES_NAMED);
        sentences.push(format!("{more} more {the_rest}."));
    }
    sentences
}
