//! Finds the objects whose freeing a program could notice.
//!
//! An object is *plain* if it has no weak reference, and its class is on a closed list or adds only Python attributes
//! and methods to one that is. Freeing it sooner then does nothing but free memory.

use rustc_hash::FxHashMap;
use vramscope_libraries::Library;

use super::walk::{EntryId, Walk};
use crate::inert::Object;

pub struct Finalizers<'w, 's> {
    walk: &'w Walk<'s>,
    plain_classes: FxHashMap<Object<'s>, bool>,
    /// By entry: a class keeps it, and so it outlives any instance.
    is_in_class: Vec<bool>,
}

impl<'w, 's> Finalizers<'w, 's> {
    pub fn new(walk: &'w Walk<'s>) -> Finalizers<'w, 's> {
        let mut is_in_class: Vec<bool> = Vec::with_capacity(walk.entries.len());
        for (id, entry) in (0..).zip(&walk.entries) {
            let is_inside = entry.via.parent().is_some_and(|parent| is_in_class[parent as usize]);
            is_in_class.push(is_inside || walk.object(id).is_some_and(Object::is_class));
        }
        Finalizers { walk, plain_classes: FxHashMap::default(), is_in_class }
    }

    /// Whether an entry is plain, with the things that it refers to and that are no entries.
    /// `None` if the time has run out.
    pub fn is_plain(&mut self, id: EntryId) -> Option<bool> {
        let walk = self.walk;
        let Some(object) = walk.object(id).filter(|_| !self.is_in_class[id as usize]) else {
            return Some(true);
        };
        let mut is_plain = self.has_plain_class(object) && !object.has_weak_reference();
        let is_whole = object.is_module()
            || object.referents(|referent| {
                is_plain &= match referent.is_container() {
                    // The walk only samples a long container.
                    true => walk.has_seen(referent) || walk.is_fixture(referent),
                    false => self.has_plain_class(referent),
                };
                is_plain
            });
        (is_whole || !is_plain).then_some(is_plain)
    }

    fn has_plain_class(&mut self, object: Object<'s>) -> bool {
        let walk = self.walk;
        *self.plain_classes.entry(object.class()).or_insert_with(|| {
            let is_listed = |class: Object| Library::is_plain_class(&class.name());
            let native_base = walk.names.module_class.and_then(|python| object.class().native_base(python));
            !object.class().has_finalizer()
                && (object.is_class() || walk.torch.is_tensor(object) || native_base.is_some_and(is_listed))
        })
    }

    /// For each of these entries, whether all is plain that the walk reached by way of it.
    pub fn are_plain_below(&mut self, tops: &[EntryId]) -> Option<Vec<bool>> {
        let entries = &self.walk.entries;
        let (mut is_wanted, mut is_plain) = (vec![false; entries.len()], vec![true; entries.len()]);
        tops.iter().for_each(|&top| is_wanted[top as usize] = true);
        // An entry comes after the one that it was reached from.
        for (index, entry) in entries.iter().enumerate() {
            is_wanted[index] |= entry.via.parent().is_some_and(|parent| is_wanted[parent as usize]);
        }
        for index in (0..entries.len()).rev().filter(|&index| is_wanted[index]) {
            is_plain[index] = is_plain[index] && self.is_plain(index as EntryId)?;
            if let Some(parent) = entries[index].via.parent() {
                is_plain[parent as usize] &= is_plain[index];
            }
        }
        Some(tops.iter().map(|&top| is_plain[top as usize]).collect())
    }
}

/// The value of the last variable or attribute on the way to an entry.
pub fn named_value(walk: &Walk, id: EntryId) -> EntryId {
    let parent = |id: EntryId| walk.entry(id).via.parent();
    let is_part_of_value = |id: &EntryId| {
        walk.object(*id).is_none_or(|object| {
            let is_namespace = parent(*id).and_then(|owner| walk.object(owner)?.namespace()) == Some(object);
            walk.torch.is_tensor(object) || (object.length().is_some() && !is_namespace)
        })
    };
    std::iter::successors(Some(id), |&id| parent(id).filter(is_part_of_value)).last().unwrap_or(id)
}
