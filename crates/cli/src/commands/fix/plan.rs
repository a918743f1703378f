//! The findings whose edits will be made.

use vramscope_capacity::edits::is_settings;
use vramscope_report::Finding;

use super::probe::Statement;
use crate::files::Files;
use crate::recordings::Recording;

#[derive(Default)]
pub struct Plan<'a> {
    pub files: Files,
    pub findings: Vec<&'a Finding>,
}

impl<'a> Plan<'a> {
    /// Takes all of a finding's edits or none, and says which.
    pub fn add(&mut self, finding: &'a Finding, recording: &Recording) -> anyhow::Result<bool> {
        let sources = || recording.ledgers.iter().flat_map(|ledger| ledger.code.users_files());
        let recorded = |name: &str| {
            let settings = recording.ledgers.iter().find_map(|ledger| ledger.code.settings.get(name));
            settings.map(String::as_str).or_else(|| Some(sources().find(|&(file, _)| file == name)?.1))
        };
        let is_taken = self.files.add(&finding.edits, recorded)?;
        self.findings.extend(is_taken.then_some(finding));
        Ok(is_taken)
    }

    /// Each edited statement as it is after the edits, with the finding that it is for.
    pub fn statements(&self) -> impl Iterator<Item = (&'a Finding, Statement<'_>)> {
        let edits =
            self.findings.iter().flat_map(|&finding| finding.edits.iter().map(move |edit| (finding, edit)));
        // A file of settings is read, and not run.
        edits.filter(|(_, edit)| !is_settings(&edit.file)).filter_map(|(finding, edit)| {
            let file = self.files.get(edit.file.as_str())?;
            Some((finding, Statement { path: &file.path, lines: file.lines_of(edit)? }))
        })
    }

    /// Where a recorded line is after the edits.
    pub fn lines_after(&self, file: &str, line: u32) -> Vec<u32> {
        self.files.get(file).and_then(|file| file.lines_after(line)).unwrap_or(vec![line])
    }
}
