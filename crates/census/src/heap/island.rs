//! Proves from reference counts that nothing outside a set of objects keeps them.
//!
//! This is the cycle collector's own argument, which is sound for any set, without the collecting.

use rustc_hash::FxHashMap;

use crate::inert::{Object, Torch};

const MOST_OBJECTS: usize = 100_000;

/// Some objects and all the data that they reach, with the references among them.
pub struct Island<'s> {
    pub objects: Vec<Object<'s>>,
    /// Each object's referents, as a range of `edges`.
    starts: Vec<u32>,
    edges: Vec<u32>,
    index: FxHashMap<Object<'s>, u32>,
}

impl<'s> Island<'s> {
    /// Stopping early only leaves some references uncounted, and so makes fewer objects look owned.
    pub fn around(
        seeds: impl IntoIterator<Item = Object<'s>>,
        excludes: impl Fn(Object<'s>) -> bool,
    ) -> Island<'s> {
        let mut island =
            Island { objects: Vec::new(), starts: vec![0], edges: Vec::new(), index: FxHashMap::default() };
        let seeds = seeds.into_iter().take_while(|seed| seed.pause.step());
        seeds.filter(|&seed| !excludes(seed)).for_each(|seed| _ = island.add(seed));
        while let Some(&object) = island.objects.get(island.starts.len() - 1) {
            let finished = object.referents(|referent| {
                if !excludes(referent) {
                    let index = island.add(referent);
                    island.edges.extend(index);
                }
                true
            });
            island.starts.push(island.edges.len() as u32);
            if !finished {
                break;
            }
        }
        island
    }

    fn add(&mut self, object: Object<'s>) -> Option<u32> {
        if self.objects.len() == MOST_OBJECTS {
            return self.index.get(&object).copied();
        }
        Some(*self.index.entry(object).or_insert_with(|| {
            self.objects.push(object);
            self.objects.len() as u32 - 1
        }))
    }

    pub fn referents(&self, index: usize) -> impl Iterator<Item = usize> {
        let range = self.starts.get(index + 1).map_or(0..0, |&end| self.starts[index] as usize..end as usize);
        self.edges[range].iter().map(|&referent| referent as usize)
    }

    /// For each object, whether something outside refers to it.
    pub fn held_from_outside(&self, torch: &'s Torch<'s>) -> Vec<bool> {
        let mut outside: Vec<i64> = self.objects.iter().map(|object| object.references().into()).collect();
        self.edges.iter().for_each(|&referent| outside[referent as usize] -= 1);
        // A tensor that C++ also has a handle to counts that as one reference to its Python object.
        let is_only_held_natively =
            |object| torch.tensor(object).is_some_and(|tensor| tensor.fields().owners() > 1);
        outside
            .iter()
            .zip(&self.objects)
            .map(|(&count, &object)| count > 1 || (count == 1 && !is_only_held_natively(object)))
            .collect()
    }

    /// For each object, whether nothing outside reaches it.
    pub fn owned(&self, held_from_outside: &[bool]) -> Vec<bool> {
        let mut owned: Vec<bool> = held_from_outside.iter().map(|held| !held).collect();
        let mut pending: Vec<usize> = (0..owned.len()).filter(|&index| !owned[index]).collect();
        while let Some(index) = pending.pop() {
            pending.extend(self.referents(index).filter(|&referent| std::mem::take(&mut owned[referent])));
        }
        owned
    }
}
