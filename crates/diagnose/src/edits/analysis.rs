//! The flow of values through all the user's files, worked out once for all edits.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use vramscope_libraries::torch::calls::{LAYER_OPTIONS, REGISTERS_FORWARD_HOOK};
use vramscope_source::flow::{Flow, Module};
use vramscope_source::{Call, Form, Node, Source, Use};

use super::Unproved;
use super::operators::Operators;
use crate::case::Case;
use crate::program::{File, Program};

/// `None` unless the recording lists the user's modules, and has the text of each.
fn analyse(case: &Case) -> Option<Program> {
    let mut names = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (module, file) in case.ledger.processes.iter().flat_map(|process| &process.census.users_modules) {
        names.entry(file).or_default().insert(module);
    }
    // A module that the user's code does not import was made or loaded by a library.
    let is_needed = |module: &&str| {
        let last = module.rsplit('.').next().unwrap_or(module);
        *module == "__main__" || case.sources.values().any(|source| source.imports_from(last))
    };
    let is_missing = |(file, modules): (&&str, &BTreeSet<&str>)| {
        !case.sources.contains_key(file) && modules.iter().any(is_needed)
    };
    if names.is_empty() || names.iter().any(is_missing) {
        return None;
    }
    let file = |(&path, source): (&&str, &Rc<Source>)| File {
        // A file that `runpy` or `exec` ran is no module.
        module_names: names
            .get(path)
            .map_or(vec![path.into()], |all| all.iter().map(|&it| it.into()).collect()),
        is_package: path.ends_with("/__init__.py"),
        source: source.clone(),
    };
    let operators = Operators { has_hooks: has_hooks(case) };
    Some(Program::new(case.sources.iter().map(file).collect(), |files| {
        let modules = files.iter().map(|File { module_names, is_package, source }| Module {
            names: module_names.iter().map(String::as_str).collect(),
            is_package: *is_package,
            source,
        });
        Flow::analyse(&modules.collect::<Vec<_>>(), operators)
    }))
}

pub fn flow<'a>(case: &'a Case) -> Result<&'a Flow<'a>, Unproved<'a>> {
    let program = case.program.get_or_init(|| analyse(case)).as_ref().ok_or(Unproved::NotRecorded)?;
    program.borrow_dependent().as_ref().ok_or(Unproved::NotAnalysed)
}

/// Whether any code comes between a model's call and its `forward`, or changes what a layer does.
/// A hook may be gone before a census sees it.
pub fn has_hooks(case: &Case) -> bool {
    let is_set = |option: &str| {
        let is_of_another =
            |it: &Node| matches!(it.form(), Form::Attribute(object, _) if object.text() != "self");
        let is_named =
            |call: &Call| call.arguments().get(1).is_some_and(|name| name.string() == Some(option));
        case.attributes(option)
            .iter()
            .any(|it| is_of_another(it) && matches!(it.usage(), Use::Bound | Use::Filled(_)))
            || case.calls("setattr").iter().any(is_named)
    };
    case.ledger.processes.iter().any(|process| process.census.has_hooks)
        || first_mention(case, REGISTERS_FORWARD_HOOK).is_some()
        || LAYER_OPTIONS.split(' ').any(is_set)
}

/// Where the user's code names or defines one of these words.
pub fn first_mention<'a>(case: &'a Case, words: &str) -> Option<Node<'a>> {
    let mentions =
        |source: &'a Rc<Source>| words.split(' ').find_map(|word| source.identifiers(word).first().copied());
    case.sources.values().find_map(mentions)
}
