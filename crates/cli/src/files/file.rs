//! One of the user's files: checked against the recording, changed byte for byte, and replaced in one step.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::Access;
use tempfile::NamedTempFile;
use vramscope_libraries::Finder;
use vramscope_report::Edit;
use vramscope_source::{BYTE_ORDER_MARK, Change, Source};

pub struct File {
    /// With links followed, so that a link stays one.
    pub path: PathBuf,
    pub original: Vec<u8>,
    metadata: Metadata,
    source: Source,
    changes: Vec<Change>,
}

impl File {
    /// `recorded` is the text that the job ran.
    pub fn open(name: &str, recorded: &str) -> anyhow::Result<File> {
        let unreadable = || format!("cannot read {name}: run `vramscope fix` where the job's source is");
        let path = Path::new(name).canonicalize().with_context(unreadable)?;
        let (original, metadata) = (fs::read(&path).with_context(unreadable)?, fs::metadata(&path)?);
        ensure!(
            Finder::default().is_users(&path.to_string_lossy(), std::process::id())
                && !is_in_a_distribution(&path),
            "{name} is part of an installed package, which is never edited"
        );
        ensure!(
            Source::decode(&original) == recorded,
            "{name} has changed since it was recorded, so nothing was edited: record the job again"
        );
        Ok(File { path, original, metadata, source: Source::parse(recorded), changes: Vec::new() })
    }

    /// These edits with those that it has. `None` if they overlap, or would copy bytes that are not UTF-8.
    pub fn with<'a>(&self, edits: impl Iterator<Item = &'a Edit>) -> Option<Vec<Change>> {
        let mut changes = self.changes.clone();
        for Edit { start, end, text, .. } in edits {
            let bytes =
                self.source.offset(start.line, start.column)?..self.source.offset(end.line, end.column)?;
            let change = self.source.without_common_start(Change { bytes, text: text.clone() });
            changes.push(Some(change).filter(|change| !change.text.contains(char::REPLACEMENT_CHARACTER))?);
        }
        let is_valid = Source::parse(&self.source.changed(&changes)?).is_valid();
        // A file of settings is no Python.
        (is_valid || !self.source.is_valid()).then_some(changes)
    }

    pub fn set(&mut self, changes: Vec<Change>) {
        self.changes = changes;
        self.changes.sort_by_key(|change| (change.bytes.start, change.bytes.end));
        self.changes.dedup();
    }

    /// All that no change covers is copied as it is, whatever its encoding.
    pub fn edited(&self) -> Vec<u8> {
        let mut edited = self.original.clone();
        for Change { bytes, text } in self.changes.iter().rev() {
            edited.splice(self.on_disk(bytes.start)..self.on_disk(bytes.end), text.bytes());
        }
        edited
    }

    /// The recorded text has no byte order mark, and one character for each run of bytes that is not UTF-8.
    fn on_disk(&self, mut offset: usize) -> usize {
        let mut passed = self.original.len() - body(&self.original).len();
        for chunk in body(&self.original).utf8_chunks() {
            if offset <= chunk.valid().len() {
                break;
            }
            offset -= chunk.valid().len() + char::REPLACEMENT_CHARACTER.len_utf8();
            passed += chunk.valid().len() + chunk.invalid().len();
        }
        passed + offset
    }

    /// The lines of the statement that an edit changes or adds, in the edited file.
    pub fn lines_of(&self, edit: &Edit) -> Option<RangeInclusive<u32>> {
        let start = self.source.offset(edit.start.line, edit.start.column)?;
        let earlier: Vec<Change> = self
            .changes
            .iter()
            .filter(|it| it.bytes.end <= start && it.bytes.start < start)
            .cloned()
            .collect();
        let shift = earlier.iter().map(|it| it.text.len() as isize - it.bytes.len() as isize).sum();
        let edited = Source::parse(&self.source.changed(&self.changes)?);
        let skipped = edit.text.len() - edit.text.trim_start().len();
        let (line, _) = edited.position(
            Some(start.checked_add_signed(shift)? + skipped)
                .filter(|&at| edited.text().is_char_boundary(at))?,
        );
        edited.statement_at(line).map(|statement| statement.line()..=statement.last_line())
    }

    /// Where a line is after the changes. One that was replaced may be any of the lines that they write.
    pub fn lines_after(&self, line: u32) -> Option<Vec<u32>> {
        let text = self.source.text();
        let start = self.source.offset(line, 1)?;
        let first = start + text[start..].find(|c: char| !c.is_whitespace())?;
        let added = |it: &Change| {
            it.text.matches('\n').count() as i32 - text[it.bytes.clone()].matches('\n').count() as i32
        };
        let moved = |at: usize, except: Option<&Change>| {
            let earlier = self.changes.iter().filter(|&it| it.bytes.end <= at && Some(it) != except);
            self.source.position(at).0.saturating_add_signed(earlier.map(added).sum())
        };
        let rest = first + 1..self.source.offset(line + 1, 1).unwrap_or(text.len());
        let rewrites =
            |it: &Change| it.bytes.contains(&first) || (rest.contains(&it.bytes.start) && added(it) != 0);
        if !self.changes.iter().any(rewrites) {
            return Some(vec![moved(first, None)]);
        }
        let written = |change: &Change| {
            let start = moved(change.bytes.start, Some(change));
            start..=start + change.text.trim_end().matches('\n').count() as u32
        };
        Some(self.changes.iter().flat_map(written).collect())
    }

    /// Prepares to give the file this text, and fails if it may not or cannot be written.
    pub fn stage(&self, text: Vec<u8>) -> anyhow::Result<Staged<'_>> {
        let name = self.path.display();
        // Replacing a file needs no right to write it, and root has that right to a file that is read-only.
        let may_write = rustix::fs::access(&self.path, Access::WRITE_OK).is_ok();
        ensure!(
            may_write && !self.metadata.permissions().readonly(),
            "{name} is read-only: make it writable, or use --diff"
        );
        let replacement = self.replacement(&text).ok();
        Ok(Staged { path: &self.path, text, replacement })
    }

    /// A file beside this one with the same owner, mode and extended attributes, which include its ACL.
    fn replacement(&self, text: &[u8]) -> io::Result<NamedTempFile> {
        let mut new = NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new(".")))?;
        new.write_all(text)?;
        fchown(new.as_file(), Some(self.metadata.uid()), Some(self.metadata.gid()))?;
        new.as_file().set_permissions(self.metadata.permissions())?;
        // The folder may have given it attributes that the old file lacks.
        for name in xattr::list(new.path()).into_iter().flatten() {
            if xattr::get(&self.path, &name)?.is_none() {
                xattr::remove(new.path(), &name)?;
            }
        }
        for name in xattr::list(&self.path).into_iter().flatten() {
            xattr::set(new.path(), &name, &xattr::get(&self.path, &name)?.unwrap_or_default())?;
        }
        new.as_file().sync_all().map(|()| new)
    }

    pub fn restore(&self) -> anyhow::Result<()> {
        self.stage(self.original.clone())?.commit()
    }
}

pub struct Staged<'a> {
    path: &'a Path,
    text: Vec<u8>,
    /// Absent where no new file can be made like the old one, as when that is another user's.
    replacement: Option<NamedTempFile>,
}

impl Staged<'_> {
    pub fn commit(self) -> anyhow::Result<()> {
        let written = match self.replacement {
            Some(new) => new.persist(self.path).map(drop).map_err(io::Error::from),
            None => overwrite(self.path, &self.text),
        };
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The file is lengthened first, so a full disk shows before any of its text has changed.
fn overwrite(path: &Path, text: &[u8]) -> io::Result<()> {
    let file = fs::OpenOptions::new().write(true).open(path)?;
    let length = file.metadata()?.len();
    let added = file
        .write_all_at(text.get(length as usize..).unwrap_or_default(), length)
        .and_then(|()| file.sync_all());
    added.inspect_err(|_| _ = file.set_len(length))?;
    file.write_all_at(text, 0)?;
    file.set_len(text.len() as u64)?;
    file.sync_all()
}

/// Whether an installer has listed it as its own, as `pip install --target` does in any folder.
fn is_in_a_distribution(path: &Path) -> bool {
    path.ancestors().skip(1).any(|folder| {
        let row = format!("{},", path.strip_prefix(folder).unwrap_or(path).display());
        let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        entries
            .filter(|entry| entry.extension().is_some_and(|extension| extension == "dist-info"))
            .filter_map(|entry| fs::read_to_string(entry.join("RECORD")).ok())
            .any(|record| record.lines().any(|line| line.starts_with(&row)))
    })
}

fn body(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes)
}
