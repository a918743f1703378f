//! The names that a walk starts from.

use std::rc::Rc;

use std::sync::Mutex;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_libraries::torch::{MODULE_CLASS, OPTIMIZER_CLASS, PARAMETER_CLASS};
use vramscope_libraries::{Finder, Installed, Library};
use vramscope_wire::census::Root;

use crate::inert::{Call, Object, Pause};

/// Most names lead to no tensor, so they share their scope, and are spelled out only when needed.
#[derive(Clone)]
pub struct Name<'s> {
    scope: Rc<Root>,
    variable: Option<Object<'s>>,
    pub object: Object<'s>,
    /// The line that its frame is at, if it has one.
    pub line: Option<u32>,
    /// It is not among its object's references, and deleting it frees nothing.
    pub is_borrowed: bool,
}

impl<'s> Name<'s> {
    pub fn new(root: Root, object: Object<'s>) -> Name<'s> {
        Name { scope: root.into(), variable: None, object, line: None, is_borrowed: false }
    }

    /// Whether it is a local or a global that was found in its frame or its module.
    pub fn is_variable(&self) -> bool {
        self.variable.is_some()
    }

    pub fn root(&self) -> Root {
        let mut root = Root::clone(&self.scope);
        if let (Root::Local { name, .. } | Root::Global { name, .. }, Some(variable)) =
            (&mut root, self.variable)
        {
            *name = variable.text().unwrap_or_default();
        }
        root
    }
}

struct Module<'s> {
    name: Object<'s>,
    globals: Object<'s>,
    /// Present for the user's own.
    users_file: Option<String>,
}

pub struct Roots<'s> {
    pause: &'s Pause,
    calls: Vec<Call<'s>>,
    modules: Vec<Module<'s>>,
    users_modules: FxHashSet<String>,
    pub module_class: Option<Object<'s>>,
    pub optimizer_class: Option<Object<'s>>,
    pub parameter_class: Option<Object<'s>>,
    /// The classes in which trainers keep their arguments.
    pub argument_classes: Vec<Object<'s>>,
}

/// Judges a file as the supervisor does. Only a file outside the folders that are known costs a look at the disk.
fn is_library(file: &str) -> bool {
    static FINDER: Mutex<Option<Finder>> = Mutex::new(None);
    match FINDER.try_lock() {
        Ok(mut finder) => !finder.get_or_insert_default().is_users(file, std::process::id()),
        // A fork may have copied the lock while another thread held it.
        Err(_) => !Installed::classify_by_path(file, "").is_users(),
    }
}

impl<'s> Roots<'s> {
    pub fn find(pause: &'s Pause, calls: Vec<Call<'s>>) -> Roots<'s> {
        // Modules come package by package, and a library's submodules are a library's. There are thousands.
        let mut library: Option<String> = None;
        let describe = |(name, module): (Object<'s>, Object<'s>)| {
            let globals = module.is_module().then(|| module.namespace())??;
            if library.as_ref().is_some_and(|prefix| name.starts_with(prefix)) {
                return Some(Module { name, globals, users_file: None });
            }
            let text = name.text()?;
            let is_main = matches!(text.as_str(), "__main__" | "__mp_main__");
            // Python takes `__file__` from a script that has ended, and the census at exit comes later.
            let loaded = || globals.get("__loader__")?.attribute("path")?.text();
            let file = globals.get("__file__").and_then(Object::text);
            let users_file = file.or_else(|| is_main.then(|| loaded().unwrap_or_default()));
            let users_file = users_file.filter(|file| !is_library(file));
            library =
                text.split('.').next().filter(|_| users_file.is_none()).map(|package| format!("{package}."));
            Some(Module { name, globals, users_file })
        };
        let mut modules: Vec<Module> = pause.modules().filter_map(describe).collect();
        modules.sort_by_key(|module| module.users_file.is_none() || !module.name.is_text("__main__"));
        let users = modules.iter().filter(|module| module.users_file.is_some());
        let users_modules = users.filter_map(|module| module.name.text()).collect();
        let class =
            |(module, name)| modules.iter().find(|found| found.name.is_text(module))?.globals.get(name);
        Roots {
            pause,
            calls,
            users_modules,
            module_class: class(MODULE_CLASS),
            optimizer_class: class(OPTIMIZER_CLASS),
            parameter_class: class(PARAMETER_CLASS),
            argument_classes: Library::all().iter().filter_map(|it| it.arguments.and_then(class)).collect(),
            modules,
        }
    }

    /// Every module's globals. A walk enters them only by name, never through a function that has them.
    pub fn namespaces(&self) -> impl Iterator<Item = Object<'s>> {
        self.modules.iter().map(|module| module.globals).chain(self.calls.iter().map(Call::globals))
    }

    /// The name and the file of each module of the user's that is written in Python.
    pub fn users_files(&self) -> Vec<(String, String)> {
        let files = self.modules.iter().filter_map(|module| Some((module.users_file.as_ref()?, module.name)));
        let sources = files.filter(|(file, _)| !file.ends_with(".so") && !file.ends_with(".pyc"));
        sources.filter_map(|(file, name)| Some((name.text()?, file.clone()))).collect()
    }

    pub fn is_users_class(&self, class: Object) -> bool {
        class
            .attribute("__module__")
            .and_then(Object::text)
            .is_some_and(|module| self.users_modules.contains(&module))
    }

    /// Layers that have yet to be put in their model are on Python's own stack, where no name reaches them.
    pub fn is_building_module(&self) -> bool {
        let is_module = |object: Object| self.module_class.is_some_and(|class| object.is_instance(class));
        let mut constructors = self.calls.iter().filter(|call| call.function == "__init__");
        constructors.any(|call| call.slots().next().is_some_and(|slot| is_module(slot.value)))
    }

    fn calls_in(&self, libraries: bool) -> impl Iterator<Item = &Call<'s>> {
        self.calls
            .iter()
            .take_while(|_| self.pause.long_step())
            .filter(move |call| is_library(&call.file) == libraries)
    }

    /// In a loader worker, how a tensor arrived matters more than any shorter way to it.
    pub fn given_to_worker(&self) -> impl Iterator<Item = Name<'s>> {
        let is_given =
            |name: &Name| matches!(name.root().variable(), Some("dataset" | "collate_fn" | "init_fn"));
        self.calls.iter().filter(|call| call.is_worker_loop()).flat_map(locals).filter(is_given)
    }

    /// Globals come before locals, and outer calls before inner ones, since their names last longer.
    pub fn users(&self) -> Vec<Name<'s>> {
        let calls: Vec<&Call> = self.calls_in(false).collect();
        let top_levels: FxHashMap<Object, &Call> = calls
            .iter()
            .rev()
            .filter(|call| call.function == "<module>")
            .map(|&call| (call.globals(), call))
            .collect();
        let modules = self
            .modules
            .iter()
            .filter_map(|module| Some((module.users_file.as_deref()?, module.globals, module.name.text()?)));
        // `runpy` and `exec` give code globals that no module has.
        let unlisted = calls.iter().map(|call| (call.file.as_str(), call.globals(), "__main__".into()));
        let (mut names, mut seen) = (Vec::new(), FxHashSet::default());
        for (file, namespace, module) in
            modules.chain(unlisted).filter(|(_, namespace, _)| seen.insert(*namespace))
        {
            // Only a script's own top level is sure that no other module reads its globals.
            let top_level = top_levels.get(&namespace).filter(|_| module == "__main__");
            names.extend(globals(&module, namespace, file, top_level.map(|call| call.line())));
        }
        names.extend(calls.into_iter().take_while(|_| self.pause.long_step()).flat_map(locals));
        let last = Root::Global { name: "last_value".into(), module: "sys".into(), file: String::new() };
        names.extend(self.pause.global("sys", "last_value").map(|object| Name::new(last, object)));
        names.extend(self.pause.handled_exception().map(|object| Name::new(Root::Handling, object)));
        names
    }

    pub fn library_calls(&self) -> impl Iterator<Item = Name<'s>> {
        self.calls_in(true).flat_map(locals)
    }

    pub fn library_globals(&self) -> impl Iterator<Item = Name<'s>> {
        let libraries = self.modules.iter().filter(|module| module.users_file.is_none());
        // What the job itself imported comes last in `sys.modules`, and is likeliest to hold its tensors.
        libraries
            .rev()
            .flat_map(|module| globals(&module.name.text().unwrap_or_default(), module.globals, "", None))
    }
}

fn locals<'s>(call: &Call<'s>) -> impl Iterator<Item = Name<'s>> + use<'s> {
    let scope = Rc::new(Root::Local {
        name: String::new(),
        function: call.function.clone(),
        file: call.file.clone(),
    });
    let line = call.line();
    call.slots().filter(|slot| slot.value.is_container()).map(move |slot| Name {
        scope: scope.clone(),
        variable: Some(slot.name),
        object: slot.value,
        line: (!slot.is_borrowed).then_some(line),
        is_borrowed: slot.is_borrowed,
    })
}

fn globals<'s>(
    module: &str,
    namespace: Object<'s>,
    file: &str,
    line: Option<u32>,
) -> impl Iterator<Item = Name<'s>> + use<'s> {
    let scope = Rc::new(Root::Global { name: String::new(), module: module.into(), file: file.into() });
    let is_data = |&(name, object): &(Object, Object)| {
        object.is_container() && !object.is_module() && name.is_plain_name()
    };
    namespace.entries().filter(is_data).map(move |(name, object)| Name {
        scope: scope.clone(),
        variable: Some(name),
        object,
        line,
        is_borrowed: false,
    })
}
