//! Puts what earlier releases recorded into today's form, so that nothing else need know of them.

use vramscope_source::Source;
use vramscope_wire::census::{Census, Root, Variable};

use crate::{Code, Ledger, Retention};

/// An early census marks the blocks whose variables will never be read again, and lists those variables' names
/// together. Today's lists each block's owners, with the line that their frame is at. A variable that is never
/// read again is also unused at the last line of its scope, so that line stands in for the frame's.
pub(crate) fn census(census: &Census, code: &Code) -> Option<Census> {
    census.holdings.iter().flat_map(|holding| &holding.blocks).any(|seen| seen.stale).then_some(())?;
    let mut migrated = census.clone();
    for holding in migrated.holdings.iter_mut().filter(|it| it.blocks.iter().any(|seen| seen.stale)) {
        let variables = owners(&holding.path.root, &census.stale_names, code);
        let index = migrated.owners.iter().position(|known| *known == variables).unwrap_or_else(|| {
            migrated.owners.push(variables);
            migrated.owners.len() - 1
        });
        for seen in holding.blocks.iter_mut().filter(|seen| seen.stale) {
            seen.owners.get_or_insert(index as u32);
        }
    }
    Some(migrated)
}

fn owners(root: &Root, names: &[String], code: &Code) -> Vec<Variable> {
    let renamed = |new: &String| {
        let mut root = root.clone();
        if let Root::Local { name, .. } | Root::Global { name, .. } = &mut root {
            name.clone_from(new);
        }
        root
    };
    let line = end_of_scope(root, code);
    let aliases = names.iter().map(renamed).filter(|alias| alias != root);
    [root.clone()].into_iter().chain(aliases).map(|root| Variable { root, line, is_plain: false }).collect()
}

fn end_of_scope(root: &Root, code: &Code) -> Option<u32> {
    let parse = |file| code.text_of(file).map(Source::parse);
    match root {
        Root::Local { name, function, file } => {
            Some(parse(file)?.locals(name, function).first()?.scope.last_line())
        }
        Root::Global { name, file, .. } => Some(parse(file)?.global(name).scope.last_line()),
        _ => None,
    }
}

/// The earliest checkpoints have only a timeline of each line's memory, from which its growth is estimated.
pub(crate) fn unversioned_checkpoint(mut ledger: Ledger) -> Ledger {
    for process in &mut ledger.processes {
        for site in process.heaps.iter_mut().flat_map(|heap| &mut heap.sites) {
            site.retention = Retention::of_series(&site.series, &process.clock, site.largest_block);
        }
    }
    ledger
        .notice("an earlier vramscope summarised the start of this recording, so less is known of that part");
    ledger
}

#[cfg(test)]
mod tests {
    use vramscope_wire::census::{Holding, Path, Seen};

    use super::*;

    #[test]
    fn a_block_that_was_marked_unused_gets_its_owners() {
        let mut code = Code::default();
        code.add_source("t.py", 1, "def run():\n    state = copy = load()\n    train()\nrun()\n");
        let root =
            |name: &str| Root::Local { name: name.into(), function: "run".into(), file: "t.py".into() };
        let seen = |stale| {
            let (viewed, usage, shape, owners) = Default::default();
            Seen { address: 1, size: 1, on_gpu: true, ordinal: 0, viewed, usage, shape, stale, owners }
        };
        let path = Path { root: root("state"), steps: Vec::new() };
        let holdings = vec![Holding {
            path,
            lengths: Vec::new(),
            contents: Default::default(),
            blocks: vec![seen(true), seen(false)],
        }];
        let old = Census { holdings, stale_names: vec!["copy".into(), "state".into()], ..Census::default() };

        let new = census(&old, &code).unwrap();

        assert_eq!(
            new.owners,
            [["state", "copy"].map(|name| Variable { root: root(name), line: Some(3), is_plain: false })]
        );
        assert_eq!(
            new.holdings[0].blocks.iter().map(|seen| seen.owners).collect::<Vec<_>>(),
            [Some(0), None]
        );
    }
}
