//! Instances' attributes, and the cycle collector's lists.

use super::{Layout, TAGS};
use crate::{field, probe};

const FLAGS: usize = 168;
const BASIC_SIZE: usize = 32;
const BASE: usize = 256;
const DICT_OFFSET: usize = 288;
const INLINE_VALUES: usize = 1 << 2;
const MANAGED_DICT: usize = 1 << 4;
pub(super) const DICT_SUBCLASS: usize = 1 << 29;

/// Where an object keeps its attributes. Asking CPython would make it a `__dict__`.
#[derive(Clone, Copy)]
pub enum Attributes {
    None,
    Dict(usize),
    /// From 3.11: values in a row, whose keys the class has. A value that is not set is null.
    Shared {
        keys: usize,
        values: usize,
        count: usize,
    },
}

impl Attributes {
    /// The addresses of the words that hold each shared key and its value.
    pub fn slots(self) -> impl Iterator<Item = (usize, usize)> {
        let (keys, values, count) = match self {
            Attributes::Shared { keys, values, count } => (keys, values, count),
            _ => (0, 0, 0),
        };
        (0..count).map(move |index| (keys + 16 * index, values + 8 * index))
    }
}

impl Layout {
    /// # Safety
    /// `object` is alive, the caller holds the GIL, and [`Layout::probe_attributes`] has given known answers.
    #[inline]
    pub unsafe fn attributes(&self, object: usize) -> Attributes {
        // SAFETY: the caller's promise.
        let read = |base: usize, offset: usize| Some(unsafe { field(base.wrapping_add(offset), 0) });
        self.find_attributes(object, read).unwrap_or(Attributes::None)
    }

    /// As [`Layout::attributes`], but safe if the layout is wrong.
    pub fn probe_attributes(&self, object: usize) -> Option<Attributes> {
        self.find_attributes(object, probe::word)
    }

    #[inline]
    fn find_attributes(
        &self,
        object: usize,
        read: impl Fn(usize, usize) -> Option<usize>,
    ) -> Option<Attributes> {
        let dict = |address| if address == 0 { Attributes::None } else { Attributes::Dict(address) };
        let before = |bytes: usize| read(object, bytes.wrapping_neg());
        let class = read(object, 8)?;
        let flags = read(class, FLAGS)?;
        if self.minor == 10 || flags & MANAGED_DICT == 0 {
            let offset = read(class, DICT_OFFSET)?;
            return Some(dict(if offset as isize > 0 { read(object, offset)? } else { 0 }));
        }
        let (values, capacity) = match (self.minor, before(24)?) {
            (11, 0) => (before(32)?, usize::MAX),
            (12, tagged) if tagged & 1 == 1 => (tagged + 1, usize::MAX),
            (13.., 0) if flags & INLINE_VALUES != 0 => {
                let start = object + read(class, BASIC_SIZE)?;
                let [capacity, _, _, is_valid, ..] = read(start, 0)?.to_le_bytes();
                (if is_valid == 1 { start + 8 } else { 0 }, capacity.into())
            }
            (_, address) => return Some(dict(address)),
        };
        if values == 0 {
            return Some(Attributes::None);
        }
        // The entries of a `PyDictKeysObject` follow its header and its table of indices.
        let table = read(class, self.shared_keys)?;
        let [_, index_bytes, ..] = read(table, 8)?.to_le_bytes();
        let keys = table.checked_add(32 + 1usize.checked_shl(index_bytes.into())?)?;
        Some(Attributes::Shared { keys, values, count: read(table, 24)?.min(capacity) })
    }
}

pub(super) fn has_flag(object: usize, flag: usize) -> bool {
    probe::word(object, 8).and_then(|class| probe::word(class, FLAGS)).is_some_and(|flags| flags & flag != 0)
}

/// Whether there is something at `address` whose class is a class.
pub fn is_object(address: usize) -> bool {
    const TYPE_SUBCLASS: usize = 1 << 31;
    probe::word(address, 8).is_some_and(|class| has_flag(class, TYPE_SUBCLASS))
}

/// The Python object that a C++ object points to at `slot`, if it is a live instance of `class` that points back.
pub fn wrapper_in(native: usize, slot: usize, class: usize) -> Option<usize> {
    const DEEPEST: usize = 16;
    let object = probe::word(native, slot)?;
    let mut bases = std::iter::successors(probe::word(object, 8), |&class| probe::word(class, BASE));
    let is_instance = bases.by_ref().take(DEEPEST).any(|base| base == class);
    let points_back = || instance_fields(class).any(|offset| probe::word(object, offset) == Some(native));
    (is_instance && probe::word(object, 0)? as u32 > 0 && points_back()).then_some(object)
}

/// The offsets of the words that follow the header in an instance of `class`.
fn instance_fields(class: usize) -> impl Iterator<Item = usize> {
    (16..probe::word(class, BASIC_SIZE).unwrap_or(0)).step_by(8)
}

/// The heads of the collector's three lists.
#[derive(Clone, Copy)]
pub struct Generations(usize);

/// A tracked object follows its two links: next, then previous.
const LINKS: usize = 16;
const GENERATION: usize = 24;

impl Generations {
    /// The known answer is that `newest`, the last object that was tracked, ends the youngest list, and that
    /// the heads of the two others are its neighbours.
    pub fn find(newest: usize) -> Option<Generations> {
        let link = |node: usize, offset: usize| probe::word(node, offset).map(|link| link & !TAGS);
        let youngest = link(newest - LINKS, 0).filter(|&head| link(head, 8) == Some(newest - LINKS))?;
        let is_in_ring = |head| {
            [(0, 8), (8, 0)]
                .iter()
                .all(|&(out, back)| link(head, out).and_then(|node| link(node, back)) == Some(head))
        };
        Some(Generations(youngest)).filter(|generations| generations.heads().all(is_in_ring))
    }

    fn heads(self) -> impl Iterator<Item = usize> {
        (0..3).map(move |generation| self.0 + generation * GENERATION)
    }

    /// Youngest generation first, and newest first within each.
    ///
    /// # Safety
    /// The caller holds the GIL while the result is in use, and nothing is tracked or freed meanwhile.
    pub unsafe fn objects(self) -> impl Iterator<Item = usize> {
        // SAFETY: the caller's promise keeps every link valid.
        let previous = |node: usize| unsafe { field::<usize>(node, 8) & !TAGS };
        self.heads().flat_map(move |head| {
            std::iter::successors(Some(previous(head)), move |&node| Some(previous(node)))
                .take_while(move |&node| node != head)
                .map(|node| node + LINKS)
        })
    }
}
