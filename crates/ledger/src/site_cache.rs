//! What an allocation needs of its site, by the process's number for its stack.
//!
//! A job has more sites than the processor's cache has room for. But stacks are numbered in the order in which a step
//! reaches them, so the processor reads this table ahead.

use vramscope_terms::Role;
use vramscope_wire::{Alloc, Space};

use crate::Stack;

/// It keeps a process's table under 6 MB.
const MOST_STACKS: usize = 1 << 18;

/// The facts about a site that never change.
#[derive(Clone, Copy)]
pub struct KnownSite {
    pub heap: u16,
    pub site: u32,
    pub stack: Stack,
    pub role: Role,
    pub in_backward: bool,
}

/// A stack that allocates in several ways has the latest here.
#[derive(Clone, Default)]
pub struct SiteCache(Vec<Option<(Space, KnownSite)>>);

impl SiteCache {
    #[inline]
    pub fn get(&self, alloc: &Alloc) -> Option<KnownSite> {
        let (space, known) = (*self.0.get(alloc.stack as usize)?)?;
        (space == alloc.space && known.in_backward == alloc.in_backward).then_some(known)
    }

    pub fn insert(&mut self, alloc: &Alloc, known: KnownSite) {
        let index = alloc.stack as usize;
        if index < MOST_STACKS {
            self.0.resize(self.0.len().max(index + 1), None);
            self.0[index] = Some((alloc.space, known));
        }
    }
}
