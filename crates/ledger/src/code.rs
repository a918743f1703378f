//! Python stacks and source text, shared by all processes so that ranks can be compared.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_libraries::{Class, Installed, Library, Origin, Purpose, Purposes, torch};
use vramscope_source::Source;
use vramscope_terms::Location;
use vramscope_wire::files::Folder;
use vramscope_wire::{Frame, Function, StackId};

/// A Python stack. The default is the empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stack(u32);

/// One frame of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: u32,
    pub function: &'a str,
    pub is_users: bool,
    pub class: Class,
}

impl<'a> Place<'a> {
    pub fn in_users_file(file: &'a str, line: u32, function: &'a str) -> Place<'a> {
        Place { file, line, function, is_users: true, class: Class::default() }
    }

    pub fn is_for(&self, purpose: Purpose) -> bool {
        self.class.is_for(purpose)
    }
}

/// (caller, function, line, instruction)
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Node(Stack, u32, u32, u32);

#[derive(Clone, Serialize, Deserialize)]
struct KnownFunction {
    file: String,
    name: String,
    #[serde(skip)]
    class: Class,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Code {
    functions: Vec<KnownFunction>,
    function_index: FxHashMap<(String, String), u32>,
    nodes: Vec<Node>,
    node_index: FxHashMap<Node, Stack>,
    /// Runs of lines, by file and first line. The user's files are whole.
    sources: BTreeMap<String, BTreeMap<u32, String>>,
    installed: Installed,
    /// The evidence lists its installed folders. Otherwise they are inferred from the paths.
    lists_installed: bool,
    /// The text of each file of settings, by its path. These may hold secrets, so they are read from the disk
    /// when an edit is wanted, and are never recorded.
    #[serde(skip)]
    pub settings: BTreeMap<String, String>,
}

/// What one process's own numbers stand for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Numbering {
    functions: FxHashMap<u32, u32>,
    stacks: FxHashMap<StackId, Stack>,
}

impl Numbering {
    pub fn alias(&mut self, id: StackId, of: StackId) {
        self.stacks.insert(id, self.stack(of));
    }

    pub fn stack(&self, id: StackId) -> Stack {
        self.stacks.get(&id).copied().unwrap_or_default()
    }
}

impl Code {
    pub(crate) fn define_function(
        &mut self,
        numbering: &mut Numbering,
        Function { id, file, name }: &Function,
    ) {
        self.infer_installed(file);
        let next = self.functions.len() as u32;
        let index = *self.function_index.entry((file.clone(), name.clone())).or_insert(next);
        if index == next {
            let class = self.classify(file, name);
            self.functions.push(KnownFunction { file: file.clone(), name: name.clone(), class });
        }
        numbering.functions.insert(*id, index);
    }

    /// `model.forward(x)` passes through no frame of PyTorch's. It is a module's call all the same, where the
    /// source shows that the function overrides a module's method. A stack does not say which class a method is
    /// of, so every function of that name in the file has to.
    fn classify(&self, file: &str, function: &str) -> Class {
        let class = self.installed.classify(file, function);
        let overrides = |text| {
            let source = Source::parse(text);
            let methods = source.functions(function);
            let is_a_modules =
                |&method| source.foreign_bases(method).into_iter().any(Library::has_module_class);
            !methods.is_empty() && methods.iter().all(is_a_modules)
        };
        match class.is_users()
            && function == torch::MODULE_METHOD
            && self.text_of(file).is_some_and(overrides)
        {
            true => Class::users_module_call(),
            false => class,
        }
    }

    pub(crate) fn text_of(&self, file: &str) -> Option<&str> {
        self.sources.get(file)?.get(&1).map(String::as_str)
    }

    pub(crate) fn add_installed(&mut self, folders: &[Folder]) {
        self.lists_installed = true;
        folders.iter().for_each(|folder| self.installed.add(folder.clone()));
    }

    fn infer_installed(&mut self, file: &str) {
        if !self.lists_installed
            && let Some(folder) = Installed::infer(file)
        {
            self.installed.add(folder);
        }
    }

    /// A checkpoint holds no classes, so that a later release's tables apply to it.
    pub(crate) fn classify_again(&mut self) {
        let mut functions = std::mem::take(&mut self.functions);
        for KnownFunction { file, name, class } in &mut functions {
            self.infer_installed(file);
            *class = self.classify(file, name);
        }
        self.functions = functions;
    }

    pub fn installed(&self) -> &Installed {
        &self.installed
    }

    pub fn is_users_file(&self, file: &str) -> bool {
        self.installed.is_users(file)
    }

    pub(crate) fn define_frame(&mut self, numbering: &mut Numbering, frame: &Frame) {
        let Some(&function) = numbering.functions.get(&frame.function) else { return };
        let node = Node(numbering.stack(frame.caller), function, frame.line, frame.instruction);
        let stack = *self.node_index.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            Stack(self.nodes.len() as u32)
        });
        numbering.stacks.insert(frame.id, stack);
    }

    pub(crate) fn add_source(&mut self, file: &str, first_line: u32, text: &str) {
        self.sources.entry(file.into()).or_default().insert(first_line, text.into());
    }

    pub(crate) fn remove_source(&mut self, file: &str) {
        self.sources.remove(file);
    }

    /// Innermost first.
    pub fn places(&self, stack: Stack) -> impl Iterator<Item = Place<'_>> + Clone {
        let node = |stack: Stack| self.nodes.get((stack.0 as usize).checked_sub(1)?);
        std::iter::successors(node(stack), move |inner| node(inner.0)).map(|&Node(_, function, line, _)| {
            let KnownFunction { file, name, class } = &self.functions[function as usize];
            Place { file, line, function: name, is_users: class.is_users(), class: *class }
        })
    }

    /// A stack without so many of its innermost frames.
    pub fn outer(&self, stack: Stack, frames: usize) -> Stack {
        let caller = |stack: Stack| Some(self.nodes.get((stack.0 as usize).checked_sub(1)?)?.0);
        (0..frames).try_fold(stack, |stack, _| caller(stack)).unwrap_or_default()
    }

    pub fn passes_through(&self, stack: Stack, purpose: Purpose) -> bool {
        self.places(stack).any(|place| place.is_for(purpose))
    }

    /// What all of a stack's frames are for.
    pub fn purposes(&self, stack: Stack) -> Purposes {
        self.places(stack).map(|place| place.class.purposes).collect()
    }

    /// The line to show for a stack: the user's innermost, or else the nearest thing to it.
    pub fn blame(&self, stack: Stack) -> Option<Place<'_>> {
        let mut places = self.places(stack);
        let in_other_package = |place: &Place| place.class.origin == Origin::Package;
        places
            .clone()
            .find(|place| place.is_users)
            .or_else(|| places.clone().find(in_other_package))
            .or_else(|| places.next())
    }

    pub fn location(&self, place: Place) -> Location {
        let source = self.line(place.file, place.line).map(str::to_owned);
        Location {
            file: place.file.into(),
            line: place.line,
            function: Some(place.function.into()),
            source,
            ..Location::default()
        }
    }

    pub fn line(&self, file: &str, line: u32) -> Option<&str> {
        let (first_line, text) = self.sources.get(file)?.range(..=line).next_back()?;
        text.lines().nth((line - first_line) as usize)
    }

    /// Whether any recorded stack has a frame in this file.
    pub fn has_frames_in(&self, file: &str) -> bool {
        self.functions.iter().any(|function| function.file == file)
    }

    /// The user's files and their text.
    pub fn users_files(&self) -> impl Iterator<Item = (&str, &str)> {
        let users = self.sources.iter().filter(|(file, _)| self.is_users_file(file));
        users.filter_map(|(file, runs)| Some((file.as_str(), runs.get(&1)?.as_str())))
    }
}
