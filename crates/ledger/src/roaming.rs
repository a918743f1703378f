//! Whether a process uses its GPUs together, or leaves one for another.

use serde::{Deserialize, Serialize};
use vramscope_wire::operation::SMALLEST_DESCRIBED;

use crate::roles::WORKSPACE_SIZES;
use crate::{Block, Process};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Roaming {
    /// The heap of its latest tensor on a GPU.
    latest: Option<u16>,
    has_moved: bool,
    has_used_two_at_once: bool,
}

impl Process {
    /// Whether it has had tensors on several GPUs, but only ever on one at a time.
    pub fn uses_gpus_in_turn(&self) -> bool {
        self.roaming.has_moved && !self.roaming.has_used_two_at_once
    }

    /// Takes note of a new tensor in the GPU heap of this index.
    #[inline]
    pub(crate) fn follow_gpu(&mut self, heap: u16) {
        let Some(left) = self.roaming.latest.replace(heap).filter(|&latest| latest != heap) else { return };
        // cuBLAS keeps its workspace for as long as the process lives.
        let stays = |block: &Block| {
            block.heap == left && block.size >= SMALLEST_DESCRIBED && !WORKSPACE_SIZES.contains(&block.size)
        };
        self.roaming.has_moved = true;
        self.roaming.has_used_two_at_once =
            self.roaming.has_used_two_at_once || self.blocks.values().any(stays);
    }
}
