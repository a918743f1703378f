//! Paths as a tree, so that the ten thousand items of one list share theirs.

use rustc_hash::FxHashMap;
use vramscope_wire::census::{Length, Path, Root, Step};

use super::naming;
use super::walk::{EntryId, Via, Walk};
use crate::inert::Object;

const LONGEST_PATH: usize = 48;
/// Of a longer chain of references, such as a linked list, only this many at each end are named.
const NAMED_AT_EACH_END: usize = 256;

/// An index into [`Paths::links`].
pub type PathId = u32;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Link {
    Root(Root),
    Step(PathId, Step),
}

struct Described {
    link: Link,
    steps: usize,
    /// Of the longest container that the step stands for.
    length: Option<Length>,
}

pub struct Paths<'w, 's> {
    walk: &'w Walk<'s>,
    links: Vec<Described>,
    known: FxHashMap<Link, PathId>,
    /// One more than each entry's path, or 0.
    by_entry: Vec<PathId>,
}

impl<'w, 's> Paths<'w, 's> {
    pub fn new(walk: &'w Walk<'s>) -> Paths<'w, 's> {
        Paths { walk, links: Vec::new(), known: FxHashMap::default(), by_entry: vec![0; walk.entries.len()] }
    }

    /// `None` once the time is up, since a name may then have been missed.
    pub fn of(&mut self, entry: EntryId) -> Option<PathId> {
        let walk = self.walk;
        let ancestors = std::iter::successors(Some(entry), |&id| walk.entry(id).via.parent());
        let unnamed: Vec<EntryId> = ancestors.take_while(|&id| self.by_entry[id as usize] == 0).collect();
        let middle = NAMED_AT_EACH_END..unnamed.len().saturating_sub(NAMED_AT_EACH_END);
        for (index, &id) in unnamed.iter().enumerate().rev() {
            let before = walk.entry(id).via.parent().map_or(0, |parent| self.by_entry[parent as usize] - 1);
            let path = if middle.contains(&index) { before } else { self.extend(before, id) };
            self.by_entry[id as usize] = walk.pause.step().then_some(path + 1)?;
        }
        Some(self.by_entry[entry as usize] - 1)
    }

    fn extend(&mut self, before: PathId, id: EntryId) -> PathId {
        let walk = self.walk;
        let from_node = |node, saved: String| {
            let node = walk.node(node).map(|node| node.name()).unwrap_or_default();
            Step::Graph { chain: String::new(), repeats: 0, node, saved }
        };
        let step = match walk.entry(id).via {
            Via::Root(root) => return self.root(root),
            Via::Same(_) | Via::Edge { .. } => return before,
            Via::Grad(_) => Step::Grad,
            Via::Base(_) => Step::Attribute { name: "_base".into(), class: "Tensor".into() },
            Via::Saved { node, name } => from_node(node, format!("saved {name}")),
            Via::Leaf(node) => from_node(node, "its leaf tensor".into()),
            Via::Context(node) => from_node(node, "ctx".into()),
            Via::Reference(parent) => {
                let above = walk.entry(parent).via.parent().and_then(|above| walk.object(above));
                let Some((parent, child)) = walk.object(parent).zip(walk.object(id)) else { return before };
                return naming::step(above, parent, child)
                    .map_or(before, |step| self.add(before, step, Some(parent)));
            }
        };
        self.add(before, step, None)
    }

    fn add(&mut self, before: PathId, step: Step, from: Option<Object>) -> PathId {
        let Described { link, steps, .. } = &self.links[before as usize];
        let last = if let Link::Step(_, last) = link { Some(last) } else { None };
        // A linked list is one path, not one for each depth.
        let repeats = matches!(step, Step::Attribute { .. } | Step::Inside { .. }) && Some(&step) == last;
        if repeats || naming::continues_traceback(last, &step) || *steps >= LONGEST_PATH {
            return before;
        }
        self.append(before, step, from)
    }

    fn append(&mut self, before: PathId, step: Step, from: Option<Object>) -> PathId {
        let length =
            matches!(step, Step::Item { .. }).then(|| from.and_then(Object::length).unwrap_or_default());
        let path = self.intern(Link::Step(before, step), self.links[before as usize].steps + 1);
        let known = &mut self.links[path as usize].length;
        *known = known.iter().copied().chain(length).max_by_key(|length| length.items);
        path
    }

    fn root(&mut self, index: u32) -> PathId {
        let mut root = self.walk.roots[index as usize].root();
        let cycle =
            self.walk.cycles.get(&index).map_or(&[][..], |cycle| &cycle[..cycle.len().min(LONGEST_PATH)]);
        let steps = naming::steps_along(cycle);
        if let Root::Garbage { cycle, .. } = &mut root {
            *cycle = steps.len() as u32;
        }
        let start = self.intern(Link::Root(root), 0);
        steps.into_iter().fold(start, |before, (step, from)| self.append(before, step, Some(from)))
    }

    fn intern(&mut self, link: Link, steps: usize) -> PathId {
        self.walk.pause.long_step();
        *self.known.entry(link).or_insert_with_key(|link| {
            self.links.push(Described { link: link.clone(), steps, length: None });
            self.links.len() as PathId - 1
        })
    }

    /// With the length of each container on the way.
    pub fn spell(&self, path: PathId) -> (Path, Vec<Length>) {
        let Described { link, length, .. } = &self.links[path as usize];
        match link {
            Link::Root(root) => (Path { root: root.clone(), steps: Vec::new() }, Vec::new()),
            Link::Step(before, step) => {
                self.walk.pause.long_step();
                let (mut path, mut lengths) = self.spell(*before);
                path.steps.push(step.clone());
                lengths.extend(*length);
                (path, lengths)
            }
        }
    }

    /// The commonest node between a graph's tensor and this node, and how often it comes.
    pub fn chain_before(&self, node: EntryId) -> Option<(String, u32)> {
        let walk = self.walk;
        let before = |&id: &EntryId| {
            if let Via::Edge { previous, .. } = walk.entry(id).via { Some(previous) } else { None }
        };
        let mut counts = FxHashMap::default();
        for node in std::iter::successors(before(&node), before).map_while(|id| walk.node(id)) {
            counts.entry(node.kind()).or_insert((0, node)).0 += 1;
            walk.pause.step().then_some(())?;
        }
        counts
            .into_values()
            .map(|(count, node)| (count, node.name()))
            .max()
            .map(|(count, name)| (name, count))
    }
}
