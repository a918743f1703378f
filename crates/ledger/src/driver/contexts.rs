//! A context's life. Its end frees what was allocated in it, with no call for each block.

use serde::{Deserialize, Serialize};
use vramscope_recording::Time;
use vramscope_wire::driver::{NativeFrame, Route};

use crate::{Books, HeapKind, Process, Stack};

const CONTEXTS_KEPT: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Context {
    /// A primary context's is its device's ordinal.
    pub(super) id: u64,
    pub device: usize,
    pub stack: Stack,
    /// Its thread had no Python frames, so `stack` is where the process last allocated.
    pub stack_is_nearby: bool,
    pub thread: String,
    pub native: Vec<NativeFrame>,
    pub opened: Time,
    pub open: bool,
}

impl Process {
    pub(super) fn open_context(&mut self, context: Context) {
        let remainder = self.driver.remainders.entry(context.device).or_default();
        (remainder.awaits_context, remainder.gone) = (true, false);
        if self.driver.contexts.len() >= CONTEXTS_KEPT {
            self.driver.contexts.retain(|context| context.open);
        }
        self.driver.contexts.push(context);
    }

    pub(super) fn end_context(&mut self, id: u64, books: &mut Books) {
        let contexts = &mut self.driver.contexts;
        let Some(ended) = contexts.iter_mut().find(|context| context.id == id && context.open) else {
            return;
        };
        ended.open = false;
        let device = ended.device;
        let left = contexts.iter().filter(|context| context.open && context.device == device).count() as u64;
        let was_last = contexts.iter().all(|context| !context.open);
        // The next sample corrects this guess that contexts are of one size.
        let remainder = self.driver.remainders.entry(device).or_default();
        remainder.context = remainder.context / (left + 1) * left;
        (remainder.least_context, remainder.awaits_context) = (0, left > 0);
        if left == 0 {
            remainder.unexplained = 0;
        }
        // Virtual memory and pools belong to no context.
        let blocks = self.driver.blocks.iter().filter(|(_, (_, route))| *route != Route::Pool);
        let freed = blocks.filter(|(key, (block, _))| {
            match (self.driver.homes.get(key), self.heaps[usize::from(block.heap)].kind) {
                (Some(&home), _) => home == id,
                (None, HeapKind::Segments(on) | HeapKind::Libraries(on) | HeapKind::Managed(on)) => {
                    u64::from(on) == id
                }
                (None, _) => was_last,
            }
        });
        for key in freed.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.free_from_driver(key, books);
        }
    }
}
