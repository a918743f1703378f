//! Copies source text into the recording, but only where it is surely the text that a process runs.
//!
//! A file is read when a process first allocates from it, which may be long after Python loaded it. So it
//! counts only if it has not been written since that process started.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use vramscope_libraries::{Finder, Origin};
use vramscope_monitor::process;
use vramscope_recording::{ProcessId, Record};
use vramscope_source::Source;
use vramscope_wire::{Frame, Function};

const LONGEST_SOURCE: u64 = 2 << 20;
const FILES_NAMED: usize = 3;

pub struct Sources {
    job_started: SystemTime,
    files: BTreeMap<String, File>,
    readers: HashMap<ProcessId, Reader>,
    package_lines: HashSet<(String, u32)>,
    /// Absent until the first function is named.
    finder: Option<Finder>,
}

enum File {
    Quoted {
        path: PathBuf,
        text: String,
    },
    /// Some process may run another text than the one that was found.
    InDoubt,
}

/// What one live process has named.
#[derive(Default)]
struct Reader {
    files: HashSet<String>,
    /// The files that its censuses have listed.
    modules: HashSet<String>,
    /// The file of each of its functions that is in a package, of which only single lines are kept.
    package_functions: HashMap<u32, String>,
}

impl Sources {
    pub fn new(job_started: SystemTime) -> Sources {
        let (files, readers, package_lines, finder) = Default::default();
        Sources { job_started, files, readers, package_lines, finder }
    }

    /// A forked child runs what its parent had loaded.
    pub fn inherit(&mut self, child: ProcessId, parent: ProcessId) {
        let files = self.readers.get(&parent).map(|reader| reader.files.clone()).unwrap_or_default();
        self.readers.insert(child, Reader { files, ..Reader::default() });
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.readers.remove(&process);
    }

    /// What to record, now that this process has named a function.
    pub fn for_function(&mut self, process: ProcessId, pid: u32, function: &Function) -> Vec<Record> {
        // The first record is written even if it is empty: without any, a reader infers the folders from paths.
        let is_first = self.finder.is_none();
        let finder = self.finder.get_or_insert_default();
        let folders = finder.look_around(&function.file, pid);
        let origin = finder.installed.classify(&function.file, &function.name).origin;
        let installed = (is_first || !folders.is_empty()).then_some(Record::Installed(folders));
        installed.into_iter().chain(self.source(process, pid, function, origin)).collect()
    }

    /// What to record of a module that the process has imported. A proof that an edit is safe needs them all.
    /// One that was written while the job ran is left out without a notice, since libraries generate modules.
    pub fn for_module(&mut self, process: ProcessId, pid: u32, file: &str) -> Option<Record> {
        let reader = self.readers.entry(process).or_default();
        if self.files.contains_key(file) || !reader.modules.insert(file.into()) {
            return None;
        }
        let path = locate(pid, file);
        let (text, _) = read(&path).filter(|&(_, written)| self.was_loaded_after(pid, written))?;
        // A module with no functions may hold keys and passwords, and a proof needs none of its strings.
        let redacted = (!text.contains("def ")).then(|| Source::parse(&text).without_strings()).flatten();
        let text = redacted.unwrap_or_else(|| {
            self.files.insert(file.into(), File::Quoted { path, text: text.clone() });
            text
        });
        Some(Record::Source { file: file.into(), first_line: 1, text })
    }

    fn was_loaded_after(&self, pid: u32, written: SystemTime) -> bool {
        written <= earliest_load(pid).map_or(self.job_started, |at| at.max(self.job_started))
    }

    fn source(
        &mut self,
        process: ProcessId,
        pid: u32,
        function: &Function,
        origin: Origin,
    ) -> Option<Record> {
        let (file, reader) = (&function.file, self.readers.entry(process).or_default());
        let in_package = origin == Origin::Package;
        if in_package {
            reader.package_functions.insert(function.id, file.clone());
        }
        let known = self.files.get(file);
        let is_wanted = (in_package || origin == Origin::User) && !matches!(known, Some(File::InDoubt));
        if !is_wanted || !reader.files.insert(file.clone()) {
            return None;
        }
        let path = locate(pid, file);
        let (text, written) = read(&path)?;
        let is_sure = match known {
            Some(File::Quoted { text: first, .. }) => *first == text,
            _ => self.was_loaded_after(pid, written),
        };
        if !is_sure {
            self.files.insert(file.clone(), File::InDoubt);
            return Some(Record::SourceInDoubt(file.clone()));
        }
        let is_first = self.files.insert(file.clone(), File::Quoted { path, text: text.clone() }).is_none();
        (is_first && !in_package).then(|| Record::Source { file: file.clone(), first_line: 1, text })
    }

    /// What to record, now that this process has named a line.
    pub fn for_frame(&mut self, process: ProcessId, frame: &Frame) -> Option<Record> {
        let file = self.readers.get(&process)?.package_functions.get(&frame.function)?;
        let File::Quoted { text, .. } = self.files.get(file)? else { return None };
        self.package_lines.insert((file.clone(), frame.line)).then_some(())?;
        let line = text.lines().nth(frame.line.saturating_sub(1) as usize)?;
        Some(Record::Source { file: file.clone(), first_line: frame.line, text: line.into() })
    }

    /// Names the files that were written while the job ran.
    pub fn notices(&self) -> impl Iterator<Item = String> + use<> {
        let (mut in_doubt, mut edited) = (Vec::new(), Vec::new());
        for (name, file) in &self.files {
            match file {
                File::InDoubt => in_doubt.push(name.as_str()),
                File::Quoted { path, text } if read(path).is_some_and(|(now, _)| now != *text) => {
                    edited.push(name.as_str())
                }
                File::Quoted { .. } => (),
            }
        }
        let in_doubt = listed(&in_doubt).map(|files| {
            format!("{files} changed after the job started, and may not be what ran, so no line is quoted from there")
        });
        let edited = listed(&edited).map(|files| {
            format!("{files} changed after the job loaded it; lines are numbered and quoted as they ran")
        });
        in_doubt.into_iter().chain(edited)
    }
}

fn listed(files: &[&str]) -> Option<String> {
    let (named, rest) = files.split_at(files.len().min(FILES_NAMED));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    (!named.is_empty()).then(|| named.join(", ") + &more)
}

/// A relative path starts from the process's own folder.
fn locate(pid: u32, file: &str) -> PathBuf {
    Path::new(&format!("/proc/{pid}/cwd")).join(file).canonicalize().unwrap_or_else(|_| file.into())
}

/// A file's text, and when it was last written.
fn read(path: &Path) -> Option<(String, SystemTime)> {
    fs::metadata(path).ok().filter(|found| found.is_file() && found.len() <= LONGEST_SOURCE)?;
    let text = Source::decode(&fs::read(path).ok()?);
    // The time is read after the text, so that a write in between shows.
    Some((text, written(&fs::metadata(path).ok()?)))
}

/// `mv`, `cp -p` and rsync keep an old modification time, and only the change time shows them. But that also
/// moves whenever uv or conda links a package's file into another environment.
fn written(file: &Metadata) -> SystemTime {
    let (seconds, nanos) =
        if file.nlink() > 1 { (file.mtime(), file.mtime_nsec()) } else { (file.ctime(), file.ctime_nsec()) };
    UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanos as u32)
}

/// When the interpreter that this process runs, or was forked from, can first have read a file.
fn earliest_load(pid: u32) -> Option<SystemTime> {
    let lineage = std::iter::successors(process::stat(pid), |stat| process::stat(stat.ppid));
    let ticks = lineage.take(64).find(|stat| !stat.forked)?.start_time;
    // The kernel rounds the start down to a tick, and Python takes longer than one to reach its first file.
    let since_boot =
        Duration::from_secs_f64((ticks + 1) as f64 / rustix::param::clock_ticks_per_second() as f64);
    let uptime = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).ok()?;
    SystemTime::now().checked_sub(uptime)?.checked_add(since_boot)
}
