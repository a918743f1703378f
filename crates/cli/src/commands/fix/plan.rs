//! The edits that will be made, across all files.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};

use anyhow::Context;
use similar::TextDiff;
use vramscope_report::render::Style;
use vramscope_report::{Finding, printable};

use super::file::File;
use super::probe::Statement;
use crate::recordings::Recording;

#[derive(Default)]
pub struct Plan<'a> {
    files: BTreeMap<&'a str, File>,
    pub findings: Vec<&'a Finding>,
}

impl<'a> Plan<'a> {
    /// Takes all of a finding's edits or none, and says which.
    pub fn add(&mut self, finding: &'a Finding, recording: &Recording) -> anyhow::Result<bool> {
        let mut changes = BTreeMap::new();
        for name in finding.edits.iter().map(|edit| edit.file.as_str()) {
            if !self.files.contains_key(name) {
                let mut sources = recording.ledgers.iter().flat_map(|ledger| ledger.code.users_files());
                let (_, text) =
                    sources.find(|&(file, _)| file == name).context("the recording lacks the source")?;
                self.files.insert(name, File::open(name, text)?);
            }
            let Some(all) = self.files[name].with(finding.edits.iter().filter(|edit| edit.file == name))
            else {
                return Ok(false);
            };
            changes.insert(name, all);
        }
        for (name, file) in &mut self.files {
            changes.remove(name).into_iter().for_each(|all| file.set(all));
        }
        self.findings.push(finding);
        Ok(true)
    }

    fn changed(&self) -> impl Iterator<Item = &File> {
        self.files.values().filter(|file| file.edited() != file.original)
    }

    /// Edits every file or none.
    pub fn write(&self) -> anyhow::Result<()> {
        let staged: Vec<_> =
            self.changed().map(|file| file.stage(file.edited())).collect::<Result<_, _>>()?;
        for (done, staged) in staged.into_iter().enumerate() {
            if let Err(error) = staged.commit() {
                self.changed().take(done).try_for_each(File::restore)?;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Each edited statement as it is after the edits, with the finding that it is for.
    pub fn statements(&self) -> impl Iterator<Item = (&'a Finding, Statement<'_>)> {
        let edits =
            self.findings.iter().flat_map(|&finding| finding.edits.iter().map(move |edit| (finding, edit)));
        edits.filter_map(|(finding, edit)| {
            let file = self.files.get(edit.file.as_str())?;
            Some((finding, Statement { path: &file.path, lines: file.lines_of(edit)? }))
        })
    }

    /// The number that a recorded line has after the edits.
    pub fn line_after(&self, file: &str, line: u32) -> u32 {
        self.files.get(file).and_then(|file| file.line_after(line)).unwrap_or(line)
    }

    /// Exact bytes for `patch -p0`, and escaped ones for a terminal.
    pub fn print(&self, style: &Style) -> anyhow::Result<()> {
        let mut patch = Vec::new();
        for file in self.changed() {
            let (path, edited) = (file.path.to_string_lossy(), file.edited());
            let name = style.shorten(&path);
            TextDiff::from_lines(&file.original[..], &edited[..])
                .unified_diff()
                .header(name, name)
                .to_writer(&mut patch)?;
        }
        if io::stdout().is_terminal() {
            let lines = String::from_utf8_lossy(&patch)
                .lines()
                .map(|line| printable(line).into_owned() + "\n")
                .collect::<String>();
            patch = lines.into_bytes();
        }
        match io::stdout().write_all(&patch).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot print"),
            _ => Ok(()),
        }
    }

    pub fn undo(&self) -> anyhow::Result<()> {
        for file in self.changed() {
            let is_as_left = std::fs::read(&file.path).is_ok_and(|now| now == file.edited());
            anyhow::ensure!(
                is_as_left,
                "{} changed while the job ran, so the edits were not undone",
                file.path.display()
            );
        }
        self.changed().try_for_each(File::restore)
    }
}
