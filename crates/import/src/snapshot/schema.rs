//! From a pickle's dicts and lists to a [`Snapshot`]. Keys that are not known are ignored.

use std::collections::BTreeMap;

use crate::pickle::{Pickle, Record, Value};
use crate::snapshot::history::History;
use crate::snapshot::stacks::StackReader;
use crate::snapshot::{Action, Block, Entry, Snapshot};

/// Events name a device in one byte, and keep some values for the host.
const MOST_DEVICES: u64 = 128;
/// No device has 16 TiB, and a million sizes below that still have a sum.
const LARGEST_SIZE: u64 = 1 << 44;
/// PyTorch refuses more than an exbibyte before it reaches the allocator.
const LARGEST_REQUEST: u64 = 1 << 60;
/// A list may be named many times through the memo, and a small file could so describe trillions of blocks.
const VISITS_PER_CELL: usize = 2;

/// `free_completed` follows once other streams are done with the block, but the tensor is gone by then.
const ACTIONS: [(&str, Action); 8] = [
    ("alloc", Action::Alloc),
    ("free_requested", Action::Free),
    ("free", Action::Free),
    ("segment_alloc", Action::Reserve),
    ("segment_map", Action::Map),
    ("segment_free", Action::Release),
    ("segment_unmap", Action::Unmap),
    ("oom", Action::Oom),
];

/// What is wrong, as the end of "it is no memory snapshot: ...".
type Fault = &'static str;

#[derive(Default)]
struct DeviceState {
    reserved: u64,
    cache_between_blocks: u64,
    /// The tensors that are live at the end.
    blocks: Vec<Block>,
    trace: Vec<Entry>,
}

struct Reader<'a> {
    pickle: &'a Pickle,
    stacks: StackReader<'a>,
    devices: BTreeMap<u8, DeviceState>,
    visits_left: usize,
}

pub(super) fn read(pickle: &Pickle, root: Value) -> Result<Snapshot, Fault> {
    let visits_left = VISITS_PER_CELL * pickle.cells();
    let mut reader =
        Reader { pickle, stacks: StackReader::new(pickle), devices: BTreeMap::new(), visits_left };
    let top = pickle.record(root);
    let field = |name| top?.get(pickle.find(name));
    // Before 2.0, and from memory_snapshot() still, it is the list of segments alone.
    let segments = if top.is_some() { field("segments") } else { Some(root) };
    for &segment in reader.list(segments, "it has no list of segments")? {
        reader.segment(pickle.record(segment).ok_or("a segment is not a dict")?)?;
    }
    if let Some(traces) = field("device_traces") {
        for (ordinal, &trace) in reader.list(Some(traces), "device_traces is not a list")?.iter().enumerate()
        {
            reader.trace(ordinal as u64, trace)?;
        }
    }
    let settings = field("allocator_settings").and_then(|settings| pickle.record(settings));
    let expandable =
        settings.and_then(|settings| settings.get(pickle.find("expandable_segments"))) == Some(Value::TRUE);
    let history = |(ordinal, state): (u8, DeviceState)| {
        (
            ordinal,
            History {
                cache_between_blocks: state.cache_between_blocks,
                ..History::new(state.reserved, state.blocks, state.trace)
            },
        )
    };
    Ok(Snapshot {
        devices: reader.devices.into_iter().map(history).collect(),
        stacks: reader.stacks.finish(),
        expandable,
    })
}

impl<'a> Reader<'a> {
    fn list(&mut self, value: Option<Value>, fault: Fault) -> Result<&'a [Value], Fault> {
        let (items, _) = value.and_then(|value| self.pickle.sequence(value)).ok_or(fault)?;
        let left = self.visits_left.checked_sub(items.len());
        self.visits_left =
            left.ok_or("it names the same lists over and over, past the limit of twice each")?;
        Ok(items)
    }

    fn size(&self, value: Option<Value>) -> Option<u64> {
        self.pickle.int(value?).filter(|&size| size < LARGEST_SIZE)
    }

    fn device(&mut self, ordinal: u64) -> Result<&mut DeviceState, Fault> {
        if ordinal >= MOST_DEVICES {
            return Err("it has a device past the limit of 128");
        }
        Ok(self.devices.entry(ordinal as u8).or_default())
    }

    fn segment(&mut self, segment: Record) -> Result<(), Fault> {
        let pickle = self.pickle;
        let int = |name| pickle.int(segment.get(pickle.find(name))?);
        let total = self
            .size(segment.get(pickle.find("total_size")))
            .ok_or("a segment has no possible total_size")?;
        let start =
            int("address").filter(|&address| address < u64::MAX - total).ok_or("a segment has no address")?;
        let [size, state, frames, history, active] =
            ["size", "state", "frames", "history", "active_allocated"].map(|text| pickle.find(text));
        let (mut blocks, mut offset) = (Vec::new(), 0);
        for &block in self.list(segment.get(pickle.find("blocks")), "a segment has no list of blocks")? {
            let block = pickle.record(block).ok_or("a block is not a dict")?;
            let size = self.size(block.get(size)).ok_or("a block has no possible size")?;
            if size > total - offset {
                return Err("a segment's blocks are larger than it is");
            }
            if Some(block.get(state).ok_or("a block has no state")?) == active && size > 0 {
                // To 2.0, the frames are in a history, the block's own allocation first.
                let from_history =
                    || pickle.record(*pickle.sequence(block.get(history)?)?.0.first()?)?.get(frames);
                let origin = self.stacks.read(block.get(frames).or_else(from_history));
                // Blocks tile their segment, and had no address of their own before 2.1.
                blocks.push(Block { address: start + offset, size, origin });
            }
            offset += size;
        }
        let device = self.device(int("device").unwrap_or(0))?;
        // An expandable segment can give back the pages between its blocks.
        if !blocks.is_empty() && segment.get(pickle.find("is_expandable")) != Some(Value::TRUE) {
            device.cache_between_blocks += total - blocks.iter().map(|block| block.size).sum::<u64>();
        }
        device.blocks.append(&mut blocks);
        device.reserved += total;
        if device.reserved < LARGEST_SIZE { Ok(()) } else { Err("its segments are larger than any device") }
    }

    fn trace(&mut self, ordinal: u64, trace: Value) -> Result<(), Fault> {
        let pickle = self.pickle;
        // With `skip_actions=["free_requested"]`, the later entry is the only sign that a tensor has gone.
        let stand_in = pickle.find("free_requested").is_none().then_some(("free_completed", Action::Free));
        let actions: Vec<_> =
            ACTIONS.into_iter().chain(stand_in).map(|(name, action)| (pickle.find(name), action)).collect();
        let [action, address, free, size, time, frames] =
            ["action", "addr", "device_free", "size", "time_us", "frames"].map(|key| pickle.find(key));
        let mut entries = Vec::new();
        for &entry in self.list(Some(trace), "a trace is not a list")? {
            let entry = pickle.record(entry).ok_or("an entry of a trace is not a dict")?;
            let name = entry.get(action).ok_or("an entry of a trace has no action")?;
            let Some(&(_, action)) = actions.iter().find(|&&(known, _)| known == Some(name)) else {
                continue;
            };
            let int = |key| pickle.int(entry.get(key)?);
            // A request that fails may be absurd.
            let (address, size) = match action {
                Action::Oom => {
                    (self.size(entry.get(free)).or(Some(0)), int(size).map(|size| size.min(LARGEST_REQUEST)))
                }
                _ => (int(address), self.size(entry.get(size))),
            };
            let (address, size) =
                address.zip(size).ok_or("an entry of a trace has no possible address or size")?;
            let origin = self.stacks.read(entry.get(frames));
            entries.push(Entry { action, address, size, time: int(time).unwrap_or(0), origin });
        }
        if !entries.is_empty() {
            self.device(ordinal)?.trace = entries;
        }
        Ok(())
    }
}
