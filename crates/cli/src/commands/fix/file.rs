//! One of the user's files: checked against the recording, changed byte for byte, and replaced in one step.

use std::fs::{self, Metadata};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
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
            let change = self.source.narrowed(Change { bytes, text: text.clone() });
            changes.push(Some(change).filter(|change| !change.text.contains(char::REPLACEMENT_CHARACTER))?);
        }
        Source::parse(&self.source.changed(&changes)?).is_valid().then_some(changes)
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

    /// Writes `new` beside the file, to be put in its place once every file's is ready.
    pub fn stage(&self, new: &[u8]) -> anyhow::Result<tempfile::NamedTempFile> {
        let name = self.path.display();
        ensure!(
            !self.metadata.permissions().readonly(),
            "{name} is read-only: make it writable, or use --diff"
        );
        let write = || {
            let mut staged = tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new(".")))?;
            staged.write_all(new)?;
            // Only root can give a file away. Anyone else's edit becomes theirs, as in any editor.
            let _ = fchown(staged.as_file(), Some(self.metadata.uid()), Some(self.metadata.gid()));
            staged.as_file().set_permissions(self.metadata.permissions())?;
            staged.as_file().sync_all().map(|()| staged)
        };
        write().with_context(|| format!("cannot write beside {name}"))
    }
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
