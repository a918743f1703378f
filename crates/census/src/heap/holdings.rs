//! Turns a walk into a census: each storage once, by its shortest path, and like paths together.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use vramscope_libraries::torch::CHILDREN;
use vramscope_wire::census::{Census, Contents, Holding, Path, Root, Seen, Step, Usage};

use super::finalizers::{Finalizers, named_value};
use super::models::Models;
use super::owners::Owners;
use super::paths::{PathId, Paths};
use super::walk::{EntryId, Found, Via, Walk};

/// The largest are kept. This many fit in one event.
const MOST_STORAGES: usize = 40_000;
const WORTH_MEASURING: u64 = 32 << 10;
/// A root with more lone tensors than this, such as a model, has them told together.
const MOST_LONE_PATHS: usize = 6;

/// What all the tensors on one storage say about it.
#[derive(Clone, Copy)]
struct Use {
    viewed: Option<u64>,
    usage: Option<Usage>,
    contents: Contents,
}

struct Group {
    path: PathId,
    /// If a graph saved them: the node that is furthest from its tensor.
    deepest: Option<EntryId>,
    blocks: Vec<Seen>,
    contents: Contents,
}

/// What is true of no tensors at all.
const NO_CONTENTS: Contents = Contents { is_plain: Some(true), needs_gradients: false, is_unwritten: true };

pub fn describe(walk: &Walk, models: &Models, mut owners: Owners, wanted: impl Fn(&Found) -> bool) -> Census {
    let pause = walk.pause;
    let mut largest: Vec<(Reverse<u64>, usize)> = walk
        .found
        .iter()
        .enumerate()
        .filter(|(_, found)| wanted(found))
        .map(|(index, found)| (Reverse(found.storage.bytes), index))
        .collect();
    let count = largest.len();
    if count > MOST_STORAGES {
        largest.select_nth_unstable(MOST_STORAGES);
        largest.truncate(MOST_STORAGES);
    }
    largest.sort_unstable();
    let uses = pause.with_share(0.25, || uses(walk, models));
    let are_plain = pause.with_share(0.2, || {
        let values = walk.found.iter().map(|found| pause.step().then(|| named_value(walk, found.first)));
        Finalizers::new(walk).are_plain_below(&values.collect::<Option<Vec<_>>>()?)
    });
    let mut paths = Paths::new(walk);
    let (mut groups, mut numbers) = (Vec::<Group>::new(), FxHashMap::default());
    let add = |&(_, index): &(_, usize)| {
        let Found { storage, first } = walk.found[index];
        let path = paths.of(first)?;
        let number = *numbers.entry(path).or_insert(groups.len());
        groups.extend((number == groups.len()).then(|| Group {
            path,
            deepest: None,
            blocks: Vec::new(),
            contents: NO_CONTENTS,
        }));
        let Group { deepest, blocks, contents, .. } = &mut groups[number];
        let unknown = Contents { needs_gradients: true, ..Contents::default() };
        let is_plain = are_plain.as_ref().map(|all| all[index]);
        *contents =
            contents.and(Contents { is_plain, ..uses.get(index).map_or(unknown, |all| all.contents) });
        if let Via::Saved { node, .. } = walk.entry(first).via {
            *deepest = Some(node).max(*deepest);
        }
        let has_new_size = blocks.last().is_none_or(|last| last.size != storage.bytes && blocks.len() < 64);
        blocks.push(Seen {
            address: storage.data,
            size: storage.bytes,
            on_gpu: storage.on_gpu,
            ordinal: storage.ordinal,
            viewed: uses.get(index).and_then(|all| all.viewed).filter(|_| storage.bytes >= WORTH_MEASURING),
            usage: uses.get(index).and_then(|all| all.usage),
            shape: has_new_size.then(|| walk.tensor(first)?.shape()).flatten(),
            stale: false,
            owners: owners.of(index),
        });
        Some(())
    };
    pause.with_share(0.5, || largest.iter().try_for_each(add));
    let holding = |Group { path, deepest, blocks, contents }| {
        let (mut path, lengths) = paths.spell(path);
        if let (Some(Step::Graph { chain, repeats, .. }), Some(node)) = (path.steps.last_mut(), deepest) {
            (*chain, *repeats) = pause.with_share(0.5, || paths.chain_before(node)).unwrap_or_default();
        }
        Holding { path, blocks, lengths, contents }
    };
    // Merging and freeing them takes as long again.
    let holdings = merged(
        pause.with_share(0.4, || groups.into_iter().take_while(|_| pause.long_step()).map(holding).collect()),
    );
    let partial = holdings.iter().map(|holding| holding.blocks.len()).sum::<usize>() < count;
    Census { objects: walk.entries.len() as u64, partial, holdings, owners: owners.sets, ..Census::default() }
}

/// By index in [`Walk::found`]. It is empty if the time ran out, since a part of the tensors could mislead.
fn uses(walk: &Walk, models: &Models) -> Vec<Use> {
    let mut uses = vec![Use { viewed: Some(0), usage: None, contents: NO_CONTENTS }; walk.found.len()];
    for &(id, index) in &walk.tensors {
        let (entry, Use { viewed, usage, contents }) = (walk.entry(id), &mut uses[index as usize]);
        let bytes = match (entry.is_saved, entry.is_used) {
            (true, _) => None,
            (_, true) => walk.tensor(id).and_then(|tensor| tensor.fields().bytes()),
            _ => Some(0),
        };
        *viewed = viewed.zip(bytes).map(|(sum, more)| sum.saturating_add(more));
        if let Some(tensor) = walk.tensor(id).map(|tensor| tensor.fields()) {
            contents.needs_gradients |= tensor.requires_grad();
            contents.is_unwritten &= tensor.version() == Some(0);
        }
        *usage = usage.or_else(|| models.usage(walk, id));
        if !walk.pause.step() {
            return Vec::new();
        }
    }
    uses
}

/// Joins the many lone tensors of one object, such as a model's weights, under the path that they share.
fn merged(holdings: Vec<Holding>) -> Vec<Holding> {
    let is_lone = |holding: &Holding| {
        holding.blocks.len() < 3
            && !holding
                .path
                .steps
                .iter()
                .any(|step| matches!(step, Step::Graph { .. } | Step::Traceback { .. }))
    };
    let (lone, mut kept): (Vec<_>, Vec<_>) = holdings.into_iter().partition(is_lone);
    let mut by_owner = FxHashMap::<Path, Vec<Holding>>::default();
    for holding in lone {
        let Path { root, steps } = &holding.path;
        let owner = if let Root::Garbage { cycle, .. } = root { *cycle as usize } else { 1 };
        by_owner
            .entry(Path { root: root.clone(), steps: steps.iter().take(owner).cloned().collect() })
            .or_default()
            .push(holding);
    }
    for group in by_owner.into_values() {
        if group.len() <= MOST_LONE_PATHS {
            kept.extend(group);
            continue;
        }
        let mut path = group[0].path.clone();
        let shared =
            |other: &Holding| path.steps.iter().zip(&other.path.steps).take_while(|(a, b)| a == b).count();
        path.steps.truncate(group.iter().map(shared).min().unwrap_or(0));
        path.steps.pop_if(|last| matches!(last, Step::Attribute { name, .. } if name == CHILDREN));
        let containers = path.steps.iter().filter(|step| matches!(step, Step::Item { .. })).count();
        let lengths = group[0].lengths.iter().copied().take(containers).collect();
        kept.push(Holding {
            path,
            lengths,
            contents: group.iter().fold(NO_CONTENTS, |all, holding| all.and(holding.contents)),
            blocks: group.into_iter().flat_map(|holding| holding.blocks).collect(),
        });
    }
    kept.sort_by_cached_key(|holding| {
        Reverse((holding.blocks.iter().map(|seen| seen.size).sum::<u64>(), holding.blocks[0].address))
    });
    kept
}
