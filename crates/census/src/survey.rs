//! The censuses of a recorded job: how long each may take, when it searches, and what the supervisor is told.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32};
use std::time::Duration;

use vramscope_wire::Detail;
use vramscope_wire::census::Census;
use vramscope_wire::errand::{EXIT, INTRODUCE, OOM, SEARCH};

use crate::agent;
use crate::heap;
use crate::inert::{Call, Still, Torch, failed_features};

/// When the walk must end, and when its description. What follows is bounded by the size of an event, so a
/// pause stays under 100 ms.
pub const END_OF_WALK: Duration = Duration::from_millis(55);
const END_OF_DESCRIPTION: Duration = Duration::from_millis(75);
const WORTH_A_SEARCH: i64 = 8 << 20;

/// The bytes that the last search could not find. Searching again is worthwhile only once there are more.
static UNFOUND: AtomicI64 = AtomicI64::new(i64::MIN);
/// A bit set of the failed features that the supervisor knows of.
static TOLD: AtomicU32 = AtomicU32::new(0);

/// A new supervisor has come.
pub fn forget() {
    UNFOUND.store(i64::MIN, Relaxed);
    TOLD.store(0, Relaxed);
}

pub fn describe_dataset(still: &Still, calls: &[Call]) {
    let dataset = still.with_share(0.25, || heap::dataset_containers(calls));
    if !dataset.is_empty() {
        agent::submit(&Detail::Census(Census { errands: INTRODUCE, dataset, ..Census::default() }));
    }
}

pub fn take_census<'s>(torch: Option<&'s Torch<'s>>, calls: Vec<Call<'s>>, errands: u32, live: u64) {
    let missing = |found: u64| live as i64 - found as i64;
    let searches = |found: u64| {
        let more = missing(found).saturating_sub(UNFOUND.fetch_min(missing(found), Relaxed));
        errands & (SEARCH | OOM | EXIT) != 0
            && more >= WORTH_A_SEARCH
            && !(0..WORTH_A_SEARCH).contains(&missing(found))
    };
    let unread = || (Census { partial: true, ..Census::default() }, None);
    let (census, found) =
        torch.map_or_else(unread, |torch| heap::take(torch, calls, END_OF_DESCRIPTION, searches));
    if let Some(found) = found {
        UNFOUND.store(missing(found), Relaxed);
    }
    agent::submit(&Detail::Census(Census { errands, allowed: agent::take_allowed(), ..census }));
}

/// Each is told once.
pub fn tell_failed_features() {
    for feature in failed_features() {
        if TOLD.fetch_or(1 << feature as u32, Relaxed) >> feature as u32 & 1 == 0 {
            agent::submit(&Detail::Notice(feature.notice()));
        }
    }
}
