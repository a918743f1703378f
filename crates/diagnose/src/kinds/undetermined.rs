//! Something failed, and the evidence does not say why.
//!
//! A wrong cause costs more than none, so vramscope says what it saw and what would decide it. In a
//! recording this is a request that the driver refused although it reported room for it. MPS, vGPU and
//! container quotas do that, as does a neighbour that let go just afterwards. In a log it is a message
//! without figures, or one that has several possible causes.

use vramscope_report::{Bytes, Finding, Kind};

use crate::case::Case;
use crate::scene::{ADDRESSES_LIMIT, Scene, limits_addresses};

pub fn finding(case: &Case, scene: &Scene) -> Finding {
    let why = format!(", though {} reported {} free", scene.device, Bytes(scene.free.unwrap_or(0)));
    let fix = match scene.failure.oom.capped {
        true if limits_addresses(scene.process) => {
            format!("the allocator refused without asking the driver: raise or remove {ADDRESSES_LIMIT} in its settings")
        }
        true => "the allocator refused without asking the driver, and no memory fraction was in the way: check the \
                 allocator of any torch.cuda.MemPool that is in use"
            .into(),
        false => "check for a quota (MPS, vGPU or a GPU-sharing container), and watch `vramscope top` for a neighbour \
                  that comes and goes"
            .into(),
    };
    Finding { fix: Some(fix), bytes: None, ..scene.finding(case, Kind::Undetermined, &why, 0) }
}
