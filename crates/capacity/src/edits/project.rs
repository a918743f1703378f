//! The user's files and command, with the edits that have been made to them so far.

use std::path::Path;
use std::rc::Rc;

use similar::{DiffTag, TextDiff};
use vramscope_ledger::Code;
use vramscope_report::{Edit, Position};
use vramscope_source::{Change, Node, Source};

use super::Weighting;

/// Files that hold settings as `key: value`, `key = value` or `--key value`.
const SETTINGS_EXTENSIONS: [&str; 5] = [".yaml", ".yml", ".json", ".toml", ".sh"];

pub fn is_settings(file: &str) -> bool {
    SETTINGS_EXTENSIONS.iter().any(|extension| file.ends_with(extension))
}

/// A module that only holds settings is recorded without its strings.
fn is_recorded_whole(code: &Code, name: &str, text: &str) -> bool {
    text.contains("def ") || code.has_frames_in(name)
}

/// The files that `code.settings` should have: such modules, and the files of settings that the command or a module
/// names. A module's may be relative to its own folder.
pub fn settings_to_read(code: &Code, command: &[String]) -> Vec<String> {
    let words = command.iter().filter_map(|word| word.rsplit('=').next());
    let mut names: Vec<String> = words.filter(|word| is_settings(word)).map(str::to_owned).collect();
    for (module, text) in code.users_files() {
        if !is_recorded_whole(code, module, text) {
            names.push(module.into());
        } else if SETTINGS_EXTENSIONS.iter().any(|extension| text.contains(extension)) {
            let source = Source::parse(text);
            let strings = SETTINGS_EXTENSIONS.iter().flat_map(|extension| source.strings_with(extension));
            for name in strings.filter_map(Node::string).filter(|name| is_settings(name)) {
                names.extend([name.into(), Path::new(module).with_file_name(name).display().to_string()]);
            }
        }
    }
    names
}

#[derive(Clone, Default)]
pub struct Project {
    files: Vec<Rc<File>>,
    pub command: Vec<String>,
    /// How the parts of a batch are weighed, where a hand-written loop is split, if a simulated run has shown that.
    pub weighting: Option<Weighting>,
    /// A loader ends in a batch that is smaller than its others.
    pub has_short_batch: bool,
    /// Packages that an edit must not use.
    pub missing_packages: Vec<String>,
}

struct File {
    name: String,
    is_module: bool,
    original: Rc<str>,
    source: Source,
    /// Where the first word of each recorded line is now.
    lines: Vec<usize>,
}

impl File {
    fn new(name: &str, is_module: bool, original: Rc<str>, text: &str) -> File {
        let starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
        let first_word = |start: usize| text.len() - text[start..].trim_start_matches([' ', '\t']).len();
        let lines = starts.map(first_word).collect();
        File { name: name.into(), is_module, original, source: Source::parse(text), lines }
    }

    fn changed(&self, changes: &[Change]) -> Option<File> {
        let source = Source::parse(&self.source.changed(changes)?);
        let mut changes: Vec<&Change> = changes.iter().collect();
        changes.sort_by_key(|change| (change.bytes.start, change.bytes.end));
        changes.dedup();
        let moved = |&at: &usize| {
            let at = changes.iter().find(|it| it.bytes.contains(&at)).map_or(at, |it| it.bytes.start);
            let earlier = changes.iter().filter(|it| it.bytes.end <= at);
            earlier.fold(at, |at, it| at + it.text.len() - it.bytes.len())
        };
        let (name, original, lines) =
            (self.name.clone(), self.original.clone(), self.lines.iter().map(moved).collect());
        (!self.is_module || source.is_valid()).then_some(File { name, original, source, lines, ..*self })
    }

    fn edits(&self) -> Vec<Edit> {
        let (before, after) = (Source::parse(&self.original), self.source.text());
        let diff = TextDiff::from_lines(&*self.original, after);
        let start = |line: usize| before.offset(line as u32 + 1, 1).unwrap_or(self.original.len());
        let position = |at: usize| {
            let (line, column) = before.position(at);
            Position { line, column }
        };
        let edit = |operation: &similar::DiffOp| {
            let (lines, text) = (operation.old_range(), diff.new_slices()[operation.new_range()].concat());
            let whole = Change { bytes: start(lines.start)..start(lines.end), text };
            // The rest of a line of settings may be a secret, and edits go into the JSON.
            let Change { bytes, text } = if is_settings(&self.name) { before.narrowed(whole) } else { whole };
            Edit { file: self.name.clone(), start: position(bytes.start), end: position(bytes.end), text }
        };
        diff.ops().iter().filter(|operation| operation.tag() != DiffTag::Equal).map(edit).collect()
    }
}

impl Project {
    pub fn new(code: &Code, command: Vec<String>) -> Project {
        let modules = code.users_files().filter(|(name, text)| is_recorded_whole(code, name, text));
        let mut project = Project::of(modules, command);
        code.settings.iter().for_each(|(name, text)| project.add_settings(name, text));
        project
    }

    pub(super) fn of<'t>(modules: impl Iterator<Item = (&'t str, &'t str)>, command: Vec<String>) -> Project {
        let files = modules.map(|(name, text)| Rc::new(File::new(name, true, text.into(), text))).collect();
        Project { files, command, ..Project::default() }
    }

    /// Adds a file of settings, which may be a module.
    pub(super) fn add_settings(&mut self, name: &str, text: &str) {
        if self.original(name).is_none() {
            self.files.push(Rc::new(File::new(name, name.ends_with(".py"), text.into(), text)));
        }
    }

    /// A file's text before any edit.
    pub fn original(&self, name: &str) -> Option<&str> {
        self.files.iter().find(|file| file.name == name).map(|file| &*file.original)
    }

    /// All that has been changed, as whole lines of the original modules.
    pub fn edits(&self) -> Vec<Edit> {
        self.files
            .iter()
            .filter(|file| *file.original != *file.source.text())
            .flat_map(|file| file.edits())
            .collect()
    }

    /// Makes edits that refer to the files as they now are. The result goes with a new recording of the edited job.
    pub fn with_edits(&self, edits: &[Edit]) -> Option<Project> {
        let change = |Edit { file, start, end, text }: &Edit| {
            let index = self.files.iter().position(|known| known.name == *file)?;
            let offset = |at: &Position| self.files[index].source.offset(at.line, at.column);
            Some((index, Change { bytes: offset(start)?..offset(end)?, text: text.clone() }))
        };
        let changes: Vec<_> = edits.iter().map(change).collect::<Option<_>>()?;
        let mut project = self.changed(&changes, self.command.clone())?;
        for file in &mut project.files {
            *file = Rc::new(File::new(&file.name, file.is_module, file.original.clone(), file.source.text()));
        }
        Some(project)
    }

    /// `None` if changes overlap or break the syntax, or if nothing changes.
    pub(super) fn changed(&self, changes: &[(usize, Change)], command: Vec<String>) -> Option<Project> {
        let mut project = Project { command, ..self.clone() };
        let mut has_changed = project.command != self.command;
        for (index, file) in project.files.iter_mut().enumerate() {
            let own: Vec<Change> = changes.iter().filter(|it| it.0 == index).map(|it| it.1.clone()).collect();
            if !own.is_empty() {
                let changed = file.changed(&own)?;
                has_changed |= changed.source.text() != file.source.text();
                *file = Rc::new(changed);
            }
        }
        has_changed.then_some(project)
    }

    pub(super) fn modules(&self) -> impl Iterator<Item = &Source> {
        self.files.iter().filter(|file| file.is_module).map(|file| &file.source)
    }

    /// Each file of settings, with its index and its name.
    pub(super) fn settings(&self) -> impl Iterator<Item = (usize, &str, &Source)> {
        let files = self.files.iter().enumerate().filter(|(_, file)| !file.is_module);
        files.map(|(index, file)| (index, file.name.as_str(), &file.source))
    }

    pub(super) fn index_of(&self, source: &Source) -> Option<usize> {
        self.files.iter().position(|file| std::ptr::eq(&file.source, source))
    }

    /// The statement that was at this line when the job was recorded.
    pub(super) fn statement(&self, file: &str, line: u32) -> Option<Node<'_>> {
        let file = self.files.iter().find(|known| known.name == file)?;
        let &at = file.lines.get(line.checked_sub(1)? as usize)?;
        file.source.statement_at(file.source.position(at).0)
    }
}
