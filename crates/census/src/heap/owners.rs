//! Finds the variables whose deletion would free each storage.
//!
//! The walk has seen some of each thing's references. Where it has seen all of them, the thing is held by
//! whatever holds its holders, and so in the end by a set of variables. Otherwise nothing is claimed.

use rustc_hash::FxHashMap;
use vramscope_wire::census::Variable;

use super::finalizers::Finalizers;
use super::roots::Name;
use super::walk::{EntryId, Walk};

const WORTH_A_PROOF: u64 = 1 << 20;
/// Only variables that hold this much are searched for finalizers.
const WORTH_AN_EDIT: u64 = 4 << 20;
/// No advice would have the user delete more.
const MOST_VARIABLES: u32 = 16;

/// A bit for each variable.
type Set = u128;
/// Something else holds it too.
const OTHER: Set = 1 << (Set::BITS - 1);

#[derive(Default)]
pub struct Owners<'s> {
    variables: Vec<Name<'s>>,
    /// By index in [`Walk::found`].
    storages: Vec<Set>,
    /// The variables that reach nothing with a finalizer or a weak reference.
    plain: Set,
    numbers: FxHashMap<Set, u32>,
    /// The sets that have been given a number.
    pub sets: Vec<Vec<Variable>>,
}

impl<'s> Owners<'s> {
    pub fn find(walk: &Walk<'s>, names: &[Name<'s>]) -> Owners<'s> {
        let prove = || {
            let mut bound: Vec<(EntryId, &Name)> = names
                .iter()
                .take_while(|_| walk.pause.step())
                .filter(|name| name.is_variable())
                .filter_map(|name| Some((walk.entry_of(name.object)?, name)))
                .collect();
            // Those that get no bit count as something else, so the likeliest owners come first.
            bound.sort_by_key(|&(id, name)| {
                (!walk.entry(id).leads_to_tensor, name.object.builtin().is_some() || name.object.is_class())
            });
            bound.truncate(Set::BITS as usize - 1);
            let entries = of_entries(walk, &bound)?;
            let storages = of_storages(walk, &entries)?;
            Some(Owners {
                plain: plain_variables(walk, &entries, &storages).unwrap_or(0),
                variables: bound.into_iter().map(|(_, name)| name.clone()).collect(),
                storages,
                ..Owners::default()
            })
        };
        (walk.found_bytes >= WORTH_A_PROOF).then(prove).flatten().unwrap_or_default()
    }

    /// The index in [`Owners::sets`] of the variables that hold this storage.
    pub fn of(&mut self, storage: usize) -> Option<u32> {
        let set = *self
            .storages
            .get(storage)
            .filter(|&&set| set & OTHER == 0 && (1..=MOST_VARIABLES).contains(&set.count_ones()))?;
        Some(*self.numbers.entry(set).or_insert_with(|| {
            let members = self.variables.iter().enumerate().filter(|(bit, _)| set >> bit & 1 == 1);
            let variable = |(bit, name): (usize, &Name)| Variable {
                root: name.root(),
                line: name.line,
                is_plain: self.plain >> bit & 1 == 1,
            };
            self.sets.push(members.map(variable).collect());
            self.sets.len() as u32 - 1
        }))
    }
}

fn plain_variables(walk: &Walk, entries: &[Set], storages: &[Set]) -> Option<Set> {
    let mut bytes = FxHashMap::<Set, u64>::default();
    for (&set, found) in storages.iter().zip(&walk.found).filter(|&(set, _)| set & OTHER == 0) {
        *bytes.entry(set).or_default() += found.storage.bytes;
    }
    let mut plain =
        bytes.into_iter().filter(|&(_, bytes)| bytes >= WORTH_AN_EDIT).fold(0, |all, (set, _)| all | set);
    let (mut finalizers, mut sets) = (Finalizers::new(walk), entries.to_vec());
    for (id, entry) in (0..).zip(&walk.entries) {
        // Some steps are no counted references, such as the one from a node to its `ctx`.
        sets[id as usize] |= entry.via.parent().map_or(0, |parent| sets[parent as usize]);
        if sets[id as usize] & plain != 0 && !finalizers.is_plain(id)? {
            plain &= !sets[id as usize];
        }
    }
    Some(plain)
}

fn of_entries(walk: &Walk, bound: &[(EntryId, &Name)]) -> Option<Vec<Set>> {
    let count = walk.entries.len();
    let (mut sets, mut seen) = (vec![0; count], vec![0; count]);
    for (bit, &(id, name)) in bound.iter().enumerate() {
        sets[id as usize] |= 1 << bit;
        seen[id as usize] += u32::from(!name.is_borrowed);
    }
    // Each entry's references, as a linked list of their indices, counted from 1.
    let (mut latest, mut earlier) = (vec![0; count], Vec::with_capacity(walk.references.len()));
    for (number, &(from, to)) in (1u32..).zip(&walk.references) {
        earlier.push(std::mem::replace(&mut latest[from as usize], number));
        seen[to as usize] += 1;
        walk.pause.step().then_some(())?;
    }
    for ((set, seen), entry) in sets.iter_mut().zip(seen).zip(&walk.entries) {
        *set |= if walk.pause.step().then(|| entry.item.references())? == seen { 0 } else { OTHER };
    }
    // Entries come after what they were reached from, so most are settled in one pass.
    let mut pending: Vec<usize> = (0..count).rev().collect();
    let mut is_pending = vec![true; count];
    while let Some(from) = pending.pop() {
        is_pending[from] = false;
        let mut number = latest[from] as usize;
        while let Some(index) = number.checked_sub(1) {
            let to = walk.references[index].1 as usize;
            if sets[from] & !sets[to] != 0 {
                sets[to] |= sets[from];
                pending.extend((!std::mem::replace(&mut is_pending[to], true)).then_some(to));
            }
            number = walk.pause.step().then_some(earlier[index] as usize)?;
        }
    }
    Some(sets)
}

fn of_storages(walk: &Walk, entries: &[Set]) -> Option<Vec<Set>> {
    let mut storages = vec![(0, 0); walk.found.len()];
    for &(id, index) in &walk.tensors {
        let (set, tensors) = &mut storages[index as usize];
        // NumPy and DLPack make a second storage over the same memory, and it keeps the first in its own way.
        let is_same = walk.tensor(id)?.fields().storage().map(|own| own.of)
            == Some(walk.found[index as usize].storage.of);
        *set |= if is_same { entries[id as usize] } else { OTHER };
        *tensors += walk.pause.step().then_some(1)?;
    }
    let settle = |((set, tensors), found): ((Set, u32), &super::walk::Found)| {
        let is_whole = found.storage.owners == tensors
            || set & OTHER == 0 && walk.pause.long_step() && walk.torch.users_of(&found.storage) == tensors;
        if is_whole { set } else { OTHER }
    };
    Some(storages.into_iter().zip(&walk.found).map(settle).collect())
}
