//! How a process's CUDA allocator is set up, and which streams its cache belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramscope_wire::allocator::{Growth, Settings};
use vramscope_wire::driver::{Driver, Owner, Route};

use crate::LARGEST_BLOCK;

/// PyTorch has 32 streams of each of up to four priorities.
const STREAMS_KEPT: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocator {
    pub settings: Option<Settings>,
    /// It maps pages into expandable segments, however that was asked for.
    pub is_expandable: bool,
    /// All that it has ever reserved, by ordinal and stream.
    grown: BTreeMap<(u8, i64), u64>,
}

impl Allocator {
    pub(crate) fn note_driver(&mut self, event: &Driver) {
        self.is_expandable |=
            matches!(event, Driver::Alloc { route: Route::Virtual, owner: Owner::Allocator, .. });
    }

    pub(crate) fn note_growth(&mut self, Growth { device, stream, bytes }: Growth) {
        if self.grown.len() < STREAMS_KEPT || self.grown.contains_key(&(device, stream)) {
            let grown = self.grown.entry((device, stream)).or_default();
            *grown = grown.saturating_add(bytes.min(LARGEST_BLOCK));
        }
    }

    /// What each stream of a device has reserved.
    pub fn by_stream(&self, ordinal: u8) -> Vec<u64> {
        self.grown.range((ordinal, i64::MIN)..=(ordinal, i64::MAX)).map(|(_, &bytes)| bytes).collect()
    }
}
