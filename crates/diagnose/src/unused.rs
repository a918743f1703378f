//! Memory that only the user's variables hold, where the source shows that they will not be read again.

use std::collections::HashMap;

use vramscope_ledger::{Owned, Process};
use vramscope_source::{Field, Future, Node, Variable};
use vramscope_wire::census::{self, Path, Root};

use crate::case::Case;
use crate::holders::{Held, shortened};
use crate::retainer;

/// Variables of one frame that must all go for their memory to be freed.
pub struct Unused<'a> {
    pub variables: Vec<Variable<'a>>,
    /// The largest first. All are of one heap and one census.
    pub owned: Vec<&'a Owned>,
    /// The statement that the frame was at.
    pub now: Option<Node<'a>>,
    /// The least final of the variables' futures.
    pub future: Future,
}

impl<'a> Unused<'a> {
    pub fn bytes(&self) -> u64 {
        self.owned.iter().map(|owned| owned.bytes).sum()
    }

    pub fn names(&self) -> Vec<&'a str> {
        self.variables.iter().map(|variable| variable.name).collect()
    }

    /// A way to the memory from the first variable, which the others usually come from.
    pub fn holder(&self, case: &Case) -> Option<Held<'a>> {
        let first = Some(self.variables.first()?.name);
        let path = self.owned.iter().map(|owned| &*owned.path).find(|path| path.root.variable() == first);
        let mut roots = self.owned.iter().flat_map(|owned| &owned.variables).map(|variable| &variable.root);
        let bare = Path { root: roots.find(|root| root.variable() == first)?.clone(), steps: Vec::new() };
        Some(shortened(case, path.unwrap_or(&bare)))
    }

    pub fn shares_a_variable(&self, other: &Unused) -> bool {
        self.variables.iter().any(|own| other.variables.iter().any(|it| is_same(own, it)))
    }
}

fn is_same(one: &Variable, other: &Variable) -> bool {
    (one.name, one.scope) == (other.name, other.scope)
}

/// What a process's variables held that passes `test`, the largest first. Those that share memory go together.
pub fn find<'a>(case: &'a Case, process: &'a Process, test: impl Fn(&Unused) -> bool) -> Vec<Unused<'a>> {
    let mut groups: Vec<Unused> = Vec::new();
    let mut resolved = Resolved::new();
    for mut new in process.census.owned.iter().filter_map(|owned| of(case, owned, &mut resolved)).filter(test)
    {
        let moment = |unused: &Unused| (unused.owned[0].tick, unused.owned[0].heap);
        let joins = |old: &mut Unused| moment(old) == moment(&new) && old.shares_a_variable(&new);
        for old in groups.extract_if(.., joins).collect::<Vec<_>>() {
            new.variables.retain(|own| !old.variables.iter().any(|it| is_same(own, it)));
            new.variables.extend(old.variables);
            new.owned.extend(old.owned);
            new.future = new.future.min(old.future);
        }
        new.variables.sort_by_key(|variable| variable.references.first().map(|first| first.bytes().start));
        new.owned.sort_by_key(|owned| std::cmp::Reverse(owned.bytes));
        groups.push(new);
    }
    groups.sort_by_key(|unused| (std::cmp::Reverse(unused.bytes()), unused.owned[0].tick));
    groups
}

/// Each variable, the statement that its frame was at, and its future there. Many censuses see the same.
type Resolved<'a> = HashMap<&'a census::Variable, Option<(Variable<'a>, Option<Node<'a>>, Future)>>;

fn of<'a>(case: &'a Case, owned: &'a Owned, known: &mut Resolved<'a>) -> Option<Unused<'a>> {
    let resolve = |census::Variable { root, line, .. }: &'a census::Variable| {
        let mut candidates = retainer::variables(case, root).into_iter();
        let line = (*line)?;
        let variable = candidates.find(|it| (it.scope.line()..=it.scope.last_line()).contains(&line))?;
        let (now, future) = (variable.scope.source.statement_at(line), variable.future(line));
        (!may_be_read_elsewhere(case, root)).then_some((variable, now, future))
    };
    let resolved = owned
        .variables
        .iter()
        .map(|variable| known.entry(variable).or_insert_with(|| resolve(variable)).clone());
    let resolved: Vec<_> = resolved.collect::<Option<_>>()?;
    let (scope, now) = resolved.first().map(|(variable, now, _)| (variable.scope, *now))?;
    let future = resolved.iter().map(|&(.., future)| future).min()?;
    let variables: Vec<Variable> = resolved.into_iter().map(|(variable, ..)| variable).collect();
    variables.iter().all(|variable| variable.scope == scope).then(|| Unused {
        variables,
        owned: vec![owned],
        now,
        future,
    })
}

/// Whether another of the user's files imports the script, and has this global's name.
fn may_be_read_elsewhere(case: &Case, root: &Root) -> bool {
    let Root::Global { name, file, module } = root else { return false };
    let stem = std::path::Path::new(file).file_stem().and_then(|stem| stem.to_str()).unwrap_or(module);
    let mut others = case.sources.iter().filter(|(other, _)| *other != file);
    others.any(|(_, source)| {
        let is_looked_up =
            |table: &Node| matches!(table.field_picked(), Some(Field::Key(key)) if key == module);
        (source.imports_from(stem)
            || source.imports_from("__main__")
            || source.references("modules").iter().any(is_looked_up))
            && source.may_import(name)
    })
}
