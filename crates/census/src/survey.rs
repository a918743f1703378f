//! The censuses of a recorded job: how long each may take, and what the supervisor is told.

use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use vramscope_wire::Detail;
use vramscope_wire::census::Census;
use vramscope_wire::task::INTRODUCE;

use crate::agent;
use crate::heap::{self, Reached};
use crate::inert::{Call, Pause, Torch, failed_features};
use crate::missing::Missing;

/// When the walk must end, and when its description. What follows is bounded by the size of an event, so a
/// pause stays under 100 ms.
pub const END_OF_WALK: Duration = Duration::from_millis(55);
const END_OF_DESCRIPTION: Duration = Duration::from_millis(75);

static MISSING: Mutex<Missing> = Mutex::new(Missing::new());
/// A bit set of the failed features that the supervisor knows of.
static TOLD: AtomicU32 = AtomicU32::new(0);

/// A new supervisor has come.
pub fn forget() {
    _ = MISSING.try_lock().map(|mut missing| *missing = Missing::new());
    TOLD.store(0, Relaxed);
}

pub fn describe_dataset(pause: &Pause, calls: &[Call]) {
    let dataset = pause.with_share(0.25, || heap::dataset_containers(calls));
    if !dataset.is_empty() {
        agent::submit(&Detail::Census(Census { tasks: INTRODUCE, dataset, ..Census::default() }));
    }
}

pub fn take_census<'s>(torch: Option<&'s Torch<'s>>, calls: Vec<Call<'s>>, tasks: u32, live: u64) {
    let missing = |found: u64| live as i64 - found as i64;
    // Only a thread that vanished in a fork can have left it locked.
    let mut history = MISSING.try_lock().ok();
    let choose = |reached: Reached| {
        history.as_mut()?.choose(missing(reached.bytes), tasks, reached.is_building_module)
    };
    let unread = || (Census { partial: true, ..Census::default() }, None);
    let (census, searched) =
        torch.map_or_else(unread, |torch| heap::take(torch, calls, END_OF_DESCRIPTION, choose));
    if let Some((mut history, (search, found))) = history.zip(searched) {
        history.note(search, missing(found));
    }
    agent::submit(&Detail::Census(Census { tasks, allowed: agent::take_allowed(), ..census }));
}

/// Each is told once.
pub fn tell_failed_features() {
    for feature in failed_features() {
        if TOLD.fetch_or(1 << feature as u32, Relaxed) >> feature as u32 & 1 == 0 {
            agent::submit(&Detail::Notice(feature.notice()));
        }
    }
}
