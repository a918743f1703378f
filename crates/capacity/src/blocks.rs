//! The calls of a model's repeated blocks in a step.

use std::collections::BTreeMap;
use std::ops::Range;

use vramscope_report::Percent;

use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Step, Tensor};
use crate::time::Time;

/// A workspace, or the result of a module that all the blocks share, may come between the tensors of one call.
const MOST_FOREIGN_TENSORS: usize = 2;
/// A class of blocks that makes less of what all blocks make is not worth naming.
const LEAST_NAMED: Percent = Percent(2.0);

/// One forward call of a repeated block.
pub struct BlockCall {
    pub block: ModuleId,
    /// Indices into the step's tensors.
    pub tensors: Range<usize>,
    /// When the next tensor was made.
    pub end: Time,
}

pub fn calls(job: &Job, step: &Step) -> Vec<BlockCall> {
    let block_of = |tensor: &Tensor| job.model.block(tensor.module).filter(|_| tensor.is_forward());
    let (mut calls, mut start) = (Vec::<BlockCall>::new(), 0);
    for tensors in step.tensors.chunk_by(|one, next| block_of(one) == block_of(next)) {
        let after = start + tensors.len();
        if let Some(block) = block_of(&tensors[0]) {
            let end = step.tensors.get(after).map_or(Time::NEVER, |next| next.born);
            match calls.last_mut() {
                Some(call) if call.block == block && start - call.tensors.end <= MOST_FOREIGN_TENSORS => {
                    (call.tensors.end, call.end) = (after, end)
                }
                _ => calls.push(BlockCall { block, tensors: start..after, end }),
            }
        }
        start = after;
    }
    calls
}

/// The classes of the blocks that ran, without those that make next to nothing.
pub fn classes(job: &Job, steps: &[Step]) -> Vec<String> {
    let mut made = BTreeMap::<&str, u64>::new();
    for step in steps {
        for call in calls(job, step) {
            let bytes: u64 = step.tensors[call.tensors].iter().map(|tensor| tensor.bytes).sum();
            *made.entry(job.model.own_class(call.block)).or_default() += bytes;
        }
    }
    let all: u64 = made.values().sum();
    made.retain(|_, bytes| *bytes >= LEAST_NAMED.of(all));
    made.into_keys().map(str::to_owned).collect()
}
