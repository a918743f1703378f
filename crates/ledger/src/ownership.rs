//! What letting go of the user's variables would give back, as censuses proved it from reference counts.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_wire::census::{Census, Path, Seen, Variable};
use vramscope_wire::task;

use crate::{Block, Process};

const KEPT: usize = 256;
const SMALLEST: u64 = 1 << 20;

/// The blocks of one heap that nothing but these variables held, at one census.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owned {
    pub variables: Vec<Variable>,
    pub heap: usize,
    pub bytes: u64,
    /// The site that made most of it, with its part, and the path to its largest block.
    pub site: u32,
    pub site_bytes: u64,
    pub path: Arc<Path>,
    pub tick: u64,
    /// How many backward passes the youngest block had lived through.
    pub age: u64,
    pub at_failure: bool,
}

#[derive(Default)]
struct Tally {
    by_site: FxHashMap<u32, u64>,
    largest: Option<(u64, Arc<Path>)>,
    youngest: u32,
}

/// Adds up one census, by list of owners and by heap.
#[derive(Default)]
pub(crate) struct Ownership(FxHashMap<(u32, u16), Tally>);

impl Ownership {
    pub fn add(&mut self, seen: &Seen, block: &Block, path: &Arc<Path>) {
        let Some(owners) = seen.owners else { return };
        let tally = self.0.entry((owners, block.heap)).or_default();
        *tally.by_site.entry(block.site).or_default() += block.size;
        tally.youngest = tally.youngest.max(block.step);
        if tally.largest.as_ref().is_none_or(|&(size, _)| block.size > size) {
            tally.largest = Some((block.size, path.clone()));
        }
    }
}

impl Process {
    pub(crate) fn keep_ownership(&mut self, ownership: Ownership, census: &Census) {
        let at_failure = census.tasks & task::OOM != 0;
        let finish = |((owners, heap), tally): ((u32, u16), Tally)| {
            let (&site, &site_bytes) = tally.by_site.iter().max_by_key(|&(site, bytes)| (bytes, site))?;
            Some(Owned {
                variables: census.owners.get(owners as usize)?.clone(),
                heap: heap.into(),
                bytes: tally.by_site.values().sum(),
                site,
                site_bytes,
                path: tally.largest?.1,
                tick: self.clock.ticks,
                age: self.backwards.saturating_sub(tally.youngest.into()),
                at_failure,
            })
        };
        let found: Vec<Owned> =
            ownership.0.into_iter().filter_map(finish).filter(|new| new.bytes >= SMALLEST).collect();
        let kept = &mut self.census.owned;
        kept.retain(|old| !(at_failure && old.at_failure));
        for new in found {
            let is_same = |old: &&mut Owned| {
                (&old.variables, old.heap, old.bytes, old.at_failure)
                    == (&new.variables, new.heap, new.bytes, at_failure)
            };
            match kept.iter_mut().find(is_same) {
                Some(old) => old.age = old.age.max(new.age),
                None => kept.push(new),
            }
        }
        kept.sort_by_key(|owned| (!owned.at_failure, std::cmp::Reverse(owned.bytes), owned.tick));
        kept.truncate(KEPT);
    }
}
