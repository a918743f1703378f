//! Folders and archives. Their files are read where they are, and nothing is unpacked to disk.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Component, Path};

use walkdir::WalkDir;

use crate::open::{self, Content};
use crate::{Error, Input};

/// These limits hold for all that one folder or archive contains, at any depth.
const MOST_FILES: usize = 10_000;
const MOST_UNPACKED_BYTES: u64 = 32 << 30;
const MOST_NESTED_ARCHIVES: usize = 3;
/// A zip's index is at its end, so the whole archive is held in memory.
const LARGEST_ZIP: u64 = 512 << 20;

/// Source code quotes the messages that it handles, and is no evidence that they were printed.
const SOURCE_EXTENSIONS: [&str; 9] = ["py", "pyi", "sh", "c", "cc", "cpp", "cu", "h", "rs"];

/// Receives each file as it is read. A file of a folder or archive is named by its path through them.
pub trait Visitor {
    /// A file on disk is about to be read. Its length is known unless it is a pipe.
    fn begin(&mut self, name: &str, length: Option<u64>);
    fn advance(&mut self, bytes: u64);
    fn found(&mut self, name: String, input: Input);
    /// A file among others could not be read, which spoils none of the rest.
    fn skipped(&mut self, name: String, reason: Error);
}

/// Reads a file, an archive or a folder.
pub fn read_path(path: &Path, visitor: &mut dyn Visitor) -> Result<(), Error> {
    let visitor = RefCell::new(visitor);
    let mut walk = Walk::new(&visitor);
    let name = path.display().to_string();
    if path.is_dir() { walk.folder(path) } else { walk.file(path, &name, Place::Given) }?;
    walk.finish()
}

/// Reads a file or an archive from a pipe.
pub fn read_stream(name: &str, source: &mut dyn Read, visitor: &mut dyn Visitor) -> Result<(), Error> {
    visitor.begin(name, None);
    let visitor = RefCell::new(visitor);
    let mut walk = Walk::new(&visitor);
    walk.stream(name, &mut Watched(source, &visitor), Place::Given)?;
    walk.finish()
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// The user named this file, so it is read whatever it looks like.
    Given,
    Inside,
}

/// The walk tells the visitor of each file, while the reader beneath it tells of progress.
type Shared<'a, 'v> = &'a RefCell<&'v mut dyn Visitor>;

struct Walk<'a, 'v> {
    visitor: Shared<'a, 'v>,
    files: usize,
    unpacked_bytes: u64,
    open_archives: usize,
    has_read_any: bool,
    first_skipped: Option<String>,
}

impl<'a, 'v> Walk<'a, 'v> {
    fn new(visitor: Shared<'a, 'v>) -> Self {
        Walk {
            visitor,
            files: 0,
            unpacked_bytes: 0,
            open_archives: 0,
            has_read_any: false,
            first_skipped: None,
        }
    }

    fn finish(self) -> Result<(), Error> {
        if self.has_read_any { Ok(()) } else { Err(Error::NothingToRead(self.first_skipped)) }
    }

    fn folder(&mut self, root: &Path) -> Result<(), Error> {
        // Links to folders are not followed, so the walk cannot loop. All is listed first, to refuse quickly.
        let entries = WalkDir::new(root).sort_by_file_name().into_iter();
        let mut files = Vec::new();
        for entry in
            entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.file_name().as_ref()))
        {
            match entry {
                // Opening a pipe or a device could wait for ever.
                Ok(entry) if entry.path().is_file() && !is_source(entry.path()) => {
                    self.count(0)?;
                    files.push(entry.into_path());
                }
                Ok(_) => {}
                Err(error) => {
                    let name = error.path().unwrap_or(root).display().to_string();
                    let reason = error.into_io_error().unwrap_or(io::ErrorKind::Other.into());
                    self.go_on(name, Err(reason.into()))?;
                }
            }
        }
        for path in files {
            let name = path.display().to_string();
            let result = self.file(&path, &name, Place::Inside);
            self.go_on(name, result)?;
        }
        Ok(())
    }

    fn file(&mut self, path: &Path, name: &str, place: Place) -> Result<(), Error> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        self.visitor.borrow_mut().begin(name, metadata.is_file().then_some(metadata.len()));
        self.stream(name, &mut Watched(&mut file, self.visitor), place)
    }

    fn stream(&mut self, name: &str, source: &mut dyn Read, place: Place) -> Result<(), Error> {
        match open::open(source)? {
            Content::Tar(source) => self.archive(|walk| walk.tar(name, source)),
            Content::Zip(source) => self.archive(|walk| walk.zip(name, source)),
            Content::Binary(_) if place == Place::Inside => Err(Error::Binary),
            content => {
                let input = crate::read_content(content)?;
                self.has_read_any = true;
                self.visitor.borrow_mut().found(name.into(), input);
                Ok(())
            }
        }
    }

    fn archive(&mut self, read: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        if self.open_archives == MOST_NESTED_ARCHIVES {
            return Err(Error::TooLarge("archives that are nested more than 3 deep"));
        }
        self.open_archives += 1;
        let result = read(self);
        self.open_archives -= 1;
        result
    }

    fn tar(&mut self, name: &str, source: impl Read) -> Result<(), Error> {
        for entry in tar::Archive::new(source).entries()? {
            let mut entry = match entry {
                Ok(entry) => entry,
                // What came before the damage is still evidence.
                Err(error) => return self.go_on(format!("the rest of {name}"), Err(error.into())),
            };
            self.count(entry.size())?;
            if entry.header().entry_type().is_file() || entry.header().entry_type().is_gnu_sparse() {
                let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                self.member(name, &path, &mut entry)?;
            }
        }
        Ok(())
    }

    fn zip(&mut self, name: &str, source: impl Read) -> Result<(), Error> {
        let mut bytes = Vec::new();
        if source.take(LARGEST_ZIP + 1).read_to_end(&mut bytes)? as u64 > LARGEST_ZIP {
            return Err(Error::TooLarge("a zip archive of more than 512 MiB"));
        }
        let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
        let mut members = Vec::new();
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index)?;
            self.count(entry.size())?;
            members.extend(entry.is_file().then(|| (entry.name().to_owned(), entry.size(), index)));
        }
        members.sort();
        for (path, size, index) in members {
            match archive.by_index(index) {
                // The limit has counted the size that the index states, so no more than that is read.
                Ok(entry) => self.member(name, &path, &mut entry.take(size.saturating_add(1)))?,
                Err(error) => self.go_on(format!("{name}/{path}"), Err(error.into()))?,
            }
        }
        Ok(())
    }

    fn member(&mut self, archive: &str, path: &str, source: &mut dyn Read) -> Result<(), Error> {
        if is_hidden(path.as_ref()) || is_source(path.as_ref()) {
            return Ok(());
        }
        let name = format!("{archive}/{}", path.trim_start_matches("./"));
        let result = self.stream(&name, source, Place::Inside);
        self.go_on(name, result)
    }

    fn count(&mut self, unpacked_bytes: u64) -> Result<(), Error> {
        self.files += 1;
        self.unpacked_bytes = self.unpacked_bytes.saturating_add(unpacked_bytes);
        if self.files > MOST_FILES {
            Err(Error::TooLarge("more than 10,000 files"))
        } else if self.unpacked_bytes > MOST_UNPACKED_BYTES {
            Err(Error::TooLarge("more than 32 GiB once unpacked"))
        } else {
            Ok(())
        }
    }

    /// Only a limit ends the walk. Any other failure is one file's.
    fn go_on(&mut self, name: String, result: Result<(), Error>) -> Result<(), Error> {
        match result {
            Ok(()) | Err(Error::TooLarge(_)) => result,
            Err(reason) => {
                self.first_skipped.get_or_insert_with(|| format!("{name}: {reason}"));
                self.visitor.borrow_mut().skipped(name, reason);
                Ok(())
            }
        }
    }
}

/// Such as `.git`, and the `._` files that macOS adds to an archive.
fn is_hidden(path: &Path) -> bool {
    let is_dotted = |part: &OsStr| part.as_encoded_bytes().starts_with(b".");
    path.components().any(|part| matches!(part, Component::Normal(part) if is_dotted(part)))
}

fn is_source(path: &Path) -> bool {
    path.extension().is_some_and(|extension| SOURCE_EXTENSIONS.iter().any(|source| extension == *source))
}

struct Watched<'r, 'a, 'v>(&'r mut dyn Read, Shared<'a, 'v>);

impl Read for Watched<'_, '_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.borrow_mut().advance(length as u64))
    }
}
