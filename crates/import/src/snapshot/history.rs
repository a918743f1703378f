//! Squares a device's trace with its final state.
//!
//! A trace is a ring that starts wherever recording or its length allows, and only the final state is whole.
//! So what was live at the start is what the trace frees without allocating, and what it never mentions.

use hashbrown::{HashMap, HashSet};

use crate::snapshot::{Action, Block, Entry};

/// The allocator rounds every request up to this.
const GRANULE: u64 = 512;

/// One device from the start of its trace to the snapshot.
#[derive(Debug, Default)]
pub(super) struct History {
    pub first_reserved: u64,
    pub first_blocks: Vec<Block>,
    /// Applied to the first state, these give exactly the final one.
    pub entries: Vec<Entry>,
    /// The idle bytes, at the end, of segments that hold a live block.
    pub cache_between_blocks: u64,
}

impl History {
    pub fn new(reserved: u64, blocks: Vec<Block>, mut entries: Vec<Entry>) -> History {
        drop_if_one_sided(&mut entries);
        let mut first_blocks = Vec::new();
        // Each address that the trace has used, with the index of its allocation while that is live.
        let mut seen: HashMap<u64, Option<usize>> = HashMap::new();
        let mut reserved_in_trace = 0i128;
        for (index, entry) in entries.iter_mut().enumerate() {
            match entry.action {
                Action::Alloc => {
                    entry.size = entry.size.next_multiple_of(GRANULE);
                    seen.insert(entry.address, Some(index));
                }
                // A free's frames are those of the line that dropped the tensor, so its maker is not known.
                Action::Free if seen.insert(entry.address, None).is_none() => {
                    let size = entry.size.next_multiple_of(GRANULE);
                    first_blocks.push(Block { address: entry.address, size, origin: Default::default() });
                }
                Action::Reserve | Action::Map => reserved_in_trace += i128::from(entry.size),
                Action::Release | Action::Unmap => reserved_in_trace -= i128::from(entry.size),
                Action::Free | Action::Oom => {}
            }
        }
        let time = entries.last().map_or(0, |entry| entry.time);
        let closing = |action, address, size, origin| Entry { action, address, size, time, origin };

        // Where recording stopped before the snapshot was taken, the two disagree, and the state is right.
        let kept: HashSet<u64> = blocks.iter().map(|block| block.address).collect();
        let mut gone: Vec<u64> = seen
            .iter()
            .filter(|&(address, live)| live.is_some() && !kept.contains(address))
            .map(|(&address, _)| address)
            .collect();
        gone.sort_unstable();
        entries.extend(gone.into_iter().map(|address| closing(Action::Free, address, 0, Default::default())));
        let first_reserved = i128::from(reserved) - reserved_in_trace;
        if first_reserved < 0 {
            entries.push(closing(
                Action::Unmap,
                0,
                (-first_reserved).try_into().unwrap_or(u64::MAX),
                Default::default(),
            ));
        }
        for block in blocks {
            match seen.get(&block.address) {
                None => first_blocks.push(block),
                // A block that was not worth splitting is larger than its request.
                Some(&Some(index)) => entries[index].size = block.size,
                Some(None) => entries.push(closing(Action::Alloc, block.address, block.size, block.origin)),
            }
        }
        History {
            first_reserved: first_reserved.max(0).try_into().unwrap_or(u64::MAX),
            first_blocks,
            entries,
            cache_between_blocks: 0,
        }
    }
}

/// `skip_actions` can leave out every allocation or every free. An address that then comes twice proves it,
/// and the other half says nothing about what was live when.
fn drop_if_one_sided(entries: &mut Vec<Entry>) {
    for (present, absent) in [(Action::Alloc, Action::Free), (Action::Free, Action::Alloc)] {
        let mut addresses = HashSet::new();
        if entries.iter().all(|entry| entry.action != absent)
            && entries.iter().any(|entry| entry.action == present && !addresses.insert(entry.address))
        {
            entries.retain(|entry| entry.action != present);
        }
    }
}
