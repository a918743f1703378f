//! The walk of the Python heap.
//!
//! It starts from the user's own names and follows `tp_traverse`, breadth first, so the first path to a
//! tensor is the shortest. That usually finds everything within a millisecond. Only what is then still
//! missing is searched for: in garbage, and in libraries' globals.

mod dataset;
mod garbage;
mod holdings;
mod inventory;
mod island;
mod models;
mod naming;
mod notebook;
mod owners;
mod paths;
mod roots;
mod walk;

use std::time::{Duration, Instant};

pub use dataset::containers as dataset_containers;
pub use inventory::{Inventory, inventory};
use vramscope_wire::census::Census;

use self::models::Models;
use self::owners::Owners;
use self::roots::Roots;
use self::walk::Walk;
use crate::inert::{Call, Torch};

/// A census is one event, which has room for this many of each. The largest holdings are kept.
const MOST_HOLDINGS: usize = 1000;
const MOST_MODULES: usize = 4000;

/// The walk has until the deadline that is set, and its description until `end`. Given the bytes that the
/// user's names reach, `searches` says whether to look for the rest.
///
/// Also returns the bytes that were found, if there was a search.
pub fn take<'s>(
    torch: &'s Torch<'s>,
    calls: Vec<Call<'s>>,
    end: Duration,
    searches: impl Fn(u64) -> bool,
) -> (Census, Option<u64>) {
    let (still, began) = (torch.still, Instant::now());
    let roots = still.with_share(0.25, || Roots::find(still, calls));
    let (mut walk, mut users) = (Walk::new(torch, &roots), Vec::new());
    let mut is_whole = still.completes(|| {
        users = still.with_share(0.25, || roots.users());
        walk.from(roots.given_to_worker());
        walk.from(users.iter().cloned());
        walk.from(roots.library_calls());
    });
    let owners = still.with_share(0.5, || Owners::find(&walk, &users));
    // What a search finds is held by no name, which only a whole walk can show.
    let searches = is_whole && searches(walk.found_bytes);
    if searches {
        is_whole = search(&roots, &mut walk);
    }

    still.allow(end);
    let models = still.with_share(0.3, || Models::find(&walk, MOST_MODULES));
    let mut census = holdings::describe(&walk, &models, owners, |_| true);
    census.partial |= !is_whole || !torch.reads_graphs() || census.holdings.len() > MOST_HOLDINGS;
    census.holdings.truncate(MOST_HOLDINGS);
    census.exhaustive = searches && !census.partial;
    models.add_to(&mut census);
    let found = searches.then_some(walk.found_bytes);
    drop(walk);
    census.pause_micros = began.elapsed().as_micros() as u64;
    (census, found)
}

/// Goes on from where the user's names end, and says whether it got through the libraries.
fn search<'s>(roots: &Roots<'s>, walk: &mut Walk<'s>) -> bool {
    let (still, unreached) = (walk.still, garbage::Unreached::find(walk));
    still.completes(|| {
        unreached.walk_garbage(walk);
        walk.open_libraries();
        walk.from(roots.library_globals());
        walk.through_large_containers();
    }) && still.completes(|| unreached.walk_unnamed(walk))
}
