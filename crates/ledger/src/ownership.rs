//! What letting go of the user's variables would give back, as censuses proved it from reference counts.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_wire::census::{Census, Path, Root, Seen, Variable};
use vramscope_wire::errand;

use crate::{Block, Process};

const KEPT: usize = 256;
const SMALLEST: u64 = 1 << 20;

/// The blocks of one heap that nothing but these variables held, at one census.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owned {
    pub variables: Vec<Variable>,
    /// Older recordings do not say where each frame was, but that it would never read its variable again.
    pub is_known_unused: bool,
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

#[derive(Clone, PartialEq, Eq, Hash)]
enum Owners {
    Listed(u32),
    Unused(Root),
}

/// Adds up one census.
#[derive(Default)]
pub(crate) struct Ownership(FxHashMap<(Owners, u16), Tally>);

impl Ownership {
    pub fn add(&mut self, seen: &Seen, block: &Block, path: &Arc<Path>) {
        let unused = || seen.stale.then(|| Owners::Unused(path.root.clone()));
        let Some(owners) = seen.owners.map(Owners::Listed).or_else(unused) else { return };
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
        let at_failure = census.errands & errand::OOM != 0;
        let finish = |((owners, heap), tally): ((Owners, u16), Tally)| {
            let (&site, &site_bytes) = tally.by_site.iter().max_by_key(|&(site, bytes)| (bytes, site))?;
            Some(Owned {
                variables: match &owners {
                    Owners::Listed(index) => census.owners.get(*index as usize)?.clone(),
                    Owners::Unused(root) => with_aliases(root, &census.stale_names),
                },
                is_known_unused: matches!(owners, Owners::Unused(_)),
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

/// Older recordings list the unused names of a whole census together.
fn with_aliases(root: &Root, names: &[String]) -> Vec<Variable> {
    let renamed = |new: &String| {
        let mut root = root.clone();
        if let Root::Local { name, .. } | Root::Global { name, .. } = &mut root {
            name.clone_from(new);
        }
        root
    };
    let aliases = names.iter().map(renamed).filter(|alias| alias != root);
    [root.clone()].into_iter().chain(aliases).map(|root| Variable { root, line: None }).collect()
}
