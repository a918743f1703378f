//! How a library shows in a log, which has only paths and lines of source, and what to do when it runs out.

use crate::{Installed, Library, Origin, Purpose};

pub struct InLogs {
    /// A log names the library if it has one of these, in either case.
    pub names: &'static [&'static str],
    /// Starts of paths that are the library's wherever they lie, since it is often run from a checkout.
    pub source_folders: &'static [&'static str],
    /// Words that it prints beside a failure, and what they show it to be doing.
    pub lines: &'static [(&'static str, Purpose)],
    /// Native code has no frames, so a call into it shows only in a traceback's source. Each row has the start of
    /// an installed path, or nothing for any file, a part of a line of source, and what that line is for.
    pub calls: &'static [(&'static str, &'static str, Purpose)],
    /// How to need less memory for the row's first purpose, where the log shows all of its purposes.
    pub remedies: &'static [(&'static [Purpose], &'static str)],
    /// How its own allocator takes memory, where it has one.
    pub pool_habit: Option<&'static str>,
}

impl InLogs {
    pub(crate) const NONE: InLogs =
        InLogs { names: &[], source_folders: &[], lines: &[], calls: &[], remedies: &[], pool_habit: None };
}

/// All that is known of one frame of a printed traceback.
pub struct LoggedFrame {
    pub origin: Origin,
    pub library: Option<&'static Library>,
    /// Each with the library whose table gives it.
    pub purposes: Vec<(&'static Library, Purpose)>,
}

impl LoggedFrame {
    pub fn new(file: &str, function: &str, source: &str) -> LoggedFrame {
        // A log may come from Windows.
        let file = file.replace('\\', "/");
        let class = Installed::classify_by_path(&file, function);
        let (origin, library, path) = match in_checkout(&file).filter(|_| class.is_users()) {
            Some((library, path)) => (Origin::Package, Some(library), Some(path)),
            None => (class.origin, class.library(), class.installed_path(&file)),
        };
        let is_under = |start: &str| path.is_some_and(|path| path.starts_with(start));
        let mut purposes = Vec::new();
        for &library in Library::all() {
            let frames = library
                .frames
                .iter()
                .filter(|(start, name, _)| is_under(start) && (name.is_empty() || *name == function));
            let calls =
                library.logs.calls.iter().filter(|(start, text, _)| {
                    (start.is_empty() || is_under(start)) && source.contains(text)
                });
            purposes.extend(frames.chain(calls).map(|&(.., purpose)| (library, purpose)));
        }
        LoggedFrame { origin, library, purposes }
    }
}

/// The library, and the file's path below its checkout.
fn in_checkout(file: &str) -> Option<(&'static Library, &str)> {
    let starts = [0].into_iter().chain(file.match_indices('/').map(|(slash, _)| slash + 1));
    starts.map(|start| &file[start..]).find_map(|path| {
        let owns =
            |library: &&Library| library.logs.source_folders.iter().any(|folder| path.starts_with(folder));
        Some((Library::all().iter().copied().find(owns)?, path))
    })
}
