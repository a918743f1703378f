//! Turns a walk into a census: each storage once, by its shortest path, and like paths together.

use std::cmp::Reverse;
use std::rc::Rc;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_wire::census::{Census, Holding, Path, Root, Seen, Step, Usage};

use super::clock::CpuTime;
use super::naming;
use super::object::Object;
use super::walk::{EntryId, Found, Via, Walk};

/// The largest are kept. This many fit in one event.
const MOST_STORAGES: usize = 40_000;
const LONGEST_PATH: usize = 48;
const WORTH_MEASURING: u64 = 32 << 10;
/// A root with more lone tensors than this, such as a model, has them told together.
const MOST_LONE_PATHS: usize = 6;

/// A path, and for saved tensors their node's class and its name for them.
type Group<'s> = (usize, Option<(Object<'s>, Rc<str>)>);

pub fn describe<'s>(walk: &Walk<'s>, stale: &FxHashSet<u64>, deadline: CpuTime) -> Census {
    let mut census = Census { objects: walk.entries.len() as u64, ..Census::default() };
    let usages = usages(walk, &mut census);
    let mut by_storage = FxHashMap::<u64, Vec<&Found>>::default();
    walk.found.iter().for_each(|found| by_storage.entry(found.storage.data).or_default().push(found));
    let mut storages: Vec<Vec<&Found>> = by_storage.into_values().collect();
    storages.sort_by_key(|tensors| (Reverse(tensors[0].storage.bytes), tensors[0].entry));
    let mut paths =
        Paths { walk, known: FxHashMap::default(), by_entry: FxHashMap::default(), all: Vec::new() };
    // For each: the deepest node, and the blocks.
    let mut groups = FxHashMap::<Group, (usize, Vec<Seen>)>::default();
    for (count, tensors) in storages.iter().enumerate() {
        if count == MOST_STORAGES || (count % 32 == 31 && CpuTime::now() >= deadline) {
            census.partial = true;
            break;
        }
        let first = tensors[0];
        let saved = first.saved.as_ref().map(|(node, name, _)| (walk.graphs.class_of(*node), name.clone()));
        let (deepest, blocks) = groups.entry((paths.of(first.entry), saved)).or_default();
        *deepest = first.saved.as_ref().map_or(0, |(node, ..)| *node.max(deepest));
        let shape = blocks
            .last()
            .is_none_or(|last| last.size != first.storage.bytes && blocks.len() < 64)
            .then(|| shape(walk, first))
            .flatten();
        blocks.push(Seen {
            shape,
            stale: stale.contains(&first.storage.data),
            ..seen(walk, tensors, &usages)
        });
    }
    let holding = |((path, saved), (deepest, blocks)): (Group, (usize, Vec<Seen>))| {
        let mut path = paths.spell(path);
        path.steps.extend(saved.map(|(_, name)| walk.graphs.step(deepest, &name)));
        Holding { path, blocks, lengths: Vec::new() }
    };
    census.holdings = merged(groups.into_iter().map(holding).collect());
    census
}

fn seen<'s>(walk: &Walk<'s>, tensors: &[&Found<'s>], usages: &FxHashMap<Object<'s>, Usage>) -> Seen {
    let storage = tensors[0].storage;
    let object = |found: &Found| found.saved.is_none().then(|| walk.entries[found.entry as usize].object);
    let measures = storage.bytes >= WORTH_MEASURING && tensors.len() <= 64;
    let viewed =
        measures.then(|| tensors.iter().map(|found| walk.torch.viewed_bytes(object(found)?)).sum()).flatten();
    let usage = tensors.iter().find_map(|found| usages.get(&object(found)?)).copied();
    Seen {
        address: storage.data,
        size: storage.bytes,
        on_gpu: storage.on_gpu,
        viewed,
        usage,
        shape: None,
        stale: false,
        owners: None,
    }
}

fn shape<'s>(walk: &Walk<'s>, found: &Found<'s>) -> Option<String> {
    let tensor = match found.saved {
        // Older releases have no way to a saved tensor that does not unpack it.
        Some((.., saved)) => walk.torch.still.keep(saved.bound().getattr("data").ok()?),
        None => walk.entries[found.entry as usize].object,
    };
    walk.torch.shape(tensor)
}

/// What modules and optimizers say that their tensors are for.
fn usages<'s>(walk: &Walk<'s>, census: &mut Census) -> FxHashMap<Object<'s>, Usage> {
    let values = |owner: Object<'s>, name| {
        owner
            .namespace()
            .and_then(|all| all.get(name))
            .into_iter()
            .flat_map(Object::entries)
            .map(|(_, value)| value)
    };
    let mut usages: FxHashMap<Object, Usage> =
        walk.gradients.iter().map(|&gradient| (gradient, Usage::Gradient)).collect();
    for &module in &walk.modules {
        let is_training =
            module.namespace().and_then(|all| all.get(c"training")?.bound().extract::<bool>().ok())
                != Some(false);
        for parameter in values(module, c"_parameters").filter(|&parameter| walk.torch.is_tensor(parameter)) {
            let bytes = walk
                .torch
                .native(parameter)
                .and_then(|native| native.storage())
                .map_or(0, |storage| storage.bytes);
            *(if is_training { &mut census.train_bytes } else { &mut census.eval_bytes }) += bytes;
        }
        usages.extend(values(module, c"_buffers").map(|buffer| (buffer, Usage::Buffer)));
    }
    for &optimizer in &walk.optimizers {
        usages.extend(
            values(optimizer, c"state")
                .flat_map(Object::entries)
                .map(|(_, state)| (state, Usage::OptimizerState)),
        );
        census.optimizers.push(optimizer.class().name());
    }
    census.optimizers.sort();
    census.optimizers.dedup();
    let tensors = walk.found.iter().map(|found| walk.entries[found.entry as usize].object);
    let parameters = tensors
        .filter(|tensor| walk.torch.parameter_class.is_some_and(|class| tensor.class().derives_from(class)));
    usages.extend(parameters.map(|parameter| (parameter, Usage::Parameter)));
    usages
}

enum Link {
    Root(Path),
    /// From an earlier path, whose length this also gives.
    Step(usize, Step, usize),
}

/// Paths as a tree, so that the ten thousand items of one list share theirs.
struct Paths<'w, 's> {
    walk: &'w Walk<'s>,
    all: Vec<Link>,
    known: FxHashMap<(Option<usize>, Path), usize>,
    by_entry: FxHashMap<EntryId, usize>,
}

impl Paths<'_, '_> {
    fn of(&mut self, entry: EntryId) -> usize {
        let entries = &self.walk.entries;
        let ancestors = std::iter::successors(Some(entry), |&id| entries[id as usize].via.parent());
        let unnamed: Vec<EntryId> = ancestors.take_while(|id| !self.by_entry.contains_key(id)).collect();
        for id in unnamed.into_iter().rev() {
            let path = self.extend(id);
            self.by_entry.insert(id, path);
        }
        self.by_entry[&entry]
    }

    /// The entry's parent has its path already.
    fn extend(&mut self, id: EntryId) -> usize {
        let (walk, still) = (self.walk, self.walk.torch.still);
        let object = |id: EntryId| walk.entries[id as usize].object;
        let (parent, step) = match walk.entries[id as usize].via {
            Via::Root(root) => return self.root(root),
            Via::Grad(parent) => (parent, Some(Step::Grad)),
            Via::Graph { tensor, node, name } => (tensor, Some(walk.graphs.short_step(node as usize, name))),
            Via::Reference(parent) => (
                parent,
                naming::step(
                    still,
                    walk.entries[parent as usize].via.parent().map(object),
                    object(parent),
                    object(id),
                ),
            ),
        };
        let before = self.by_entry[&parent];
        let (length, last) = match &self.all[before] {
            Link::Root(_) => (0, None),
            Link::Step(_, last, length) => (*length, Some(last)),
        };
        // A linked list is one path, not one for each depth.
        let repeats = |step: &Step| {
            naming::continues_traceback(last, step)
                || matches!(step, Step::Attribute { .. } | Step::Inside { .. }) && Some(step) == last
        };
        let Some(step) = step.filter(|step| length < LONGEST_PATH && !repeats(step)) else { return before };
        let key = (Some(before), Path { root: Root::Handling, steps: vec![step.clone()] });
        self.intern(key, Link::Step(before, step, length + 1))
    }

    fn root(&mut self, index: u32) -> usize {
        let mut path = Path { root: self.walk.roots[index as usize].clone(), steps: Vec::new() };
        if let (Root::Garbage { cycle: length, .. }, Some(cycle)) =
            (&mut path.root, self.walk.cycles.get(&index))
        {
            path.steps = naming::steps_along(self.walk.torch.still, &cycle[..cycle.len().min(LONGEST_PATH)]);
            *length = path.steps.len() as u32;
        }
        self.intern((None, path.clone()), Link::Root(path))
    }

    fn intern(&mut self, key: (Option<usize>, Path), link: Link) -> usize {
        *self.known.entry(key).or_insert_with(|| {
            self.all.push(link);
            self.all.len() - 1
        })
    }

    fn spell(&self, index: usize) -> Path {
        match &self.all[index] {
            Link::Root(path) => path.clone(),
            Link::Step(before, step, _) => {
                let mut path = self.spell(*before);
                path.steps.push(step.clone());
                path
            }
        }
    }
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
        path.steps.pop_if(|last| matches!(last, Step::Attribute { name, .. } if name == "_modules"));
        kept.push(Holding {
            path,
            lengths: Vec::new(),
            blocks: group.into_iter().flat_map(|holding| holding.blocks).collect(),
        });
    }
    kept.sort_by_cached_key(|holding| {
        Reverse((holding.blocks.iter().map(|seen| seen.size).sum::<u64>(), holding.blocks[0].address))
    });
    kept
}
