//! One process as a PyTorch memory snapshot, for `torch.cuda._memory_viz` and pytorch.org/memory_viz.

mod gather;
mod pickle;

use std::collections::BTreeMap;

use vramscope_ledger::{Code, Ledger, Place, Process, Stack};
use vramscope_recording::Part;

use self::gather::{Action, Gathered, Span};

/// The allocator keeps blocks of up to 1 MiB in segments of this size.
const SMALL_SEGMENT: u64 = 2 << 20;

pub struct Snapshot {
    pub pickle: Vec<u8>,
    /// How it differs from what PyTorch would have written, a sentence each.
    pub notices: Vec<String>,
}

#[derive(PartialEq, Eq, Hash)]
enum Shared<'a> {
    Stack(Stack),
    Frame(Place<'a>),
}

type Pickler<'a> = pickle::Pickler<Shared<'a>>;

struct Segment {
    span: Span,
    is_expandable: bool,
    /// Live, in order.
    blocks: Vec<Span>,
}

/// `process` is one of `ledger`'s, which came from `part`. `None` if its raw events are gone.
pub fn of(ledger: &Ledger, process: &Process, part: &Part) -> Option<Snapshot> {
    let gathered = gather::gather(part, process)?;
    let started = ledger.job.as_ref().map_or(0, |job| job.started_unix_micros);
    let devices = gathered
        .trace
        .iter()
        .map(|action| action.span.device)
        .chain(gathered.blocks.iter().map(|block| block.device));
    let pickle = Pickler::pickle(|out| {
        out.dict(|out| {
            out.word("segments")
                .list(segments(&gathered), |out, segment| write_segment(out, &ledger.code, &segment));
            out.word("device_traces").list(0..=devices.max().unwrap_or(0), |out, device| {
                let own = gathered.trace.iter().filter(|action| action.span.device == device);
                out.list(own, |out, action| write_action(out, &ledger.code, action, started));
            });
        });
    });
    let mut notices = Vec::new();
    notices.extend(gathered.on_cpu.then(|| "it used no GPU, so its CPU tensors stand as device 0".into()));
    notices.extend(
        gathered
            .is_partial
            .then(|| format!("the trace has only its latest {} entries", gathered.trace.len())),
    );
    Some(Snapshot { pickle, notices })
}

/// A block in no known segment, as on the CPU or from the stream-ordered allocator, gets one to itself.
fn segments(gathered: &Gathered) -> Vec<Segment> {
    let mut segments = BTreeMap::<u64, Segment>::new();
    for &(span, is_expandable) in gathered.segments.values() {
        match segments.values_mut().next_back() {
            Some(last) if is_expandable && last.is_expandable && last.span.end() == span.address => {
                last.span.size += span.size
            }
            _ => _ = segments.insert(span.address, Segment { span, is_expandable, blocks: Vec::new() }),
        }
    }
    let mut alone = Vec::new();
    for &block in &gathered.blocks {
        let fits = |segment: &&mut Segment| {
            block.end() <= segment.span.end()
                && segment.blocks.last().is_none_or(|last| last.end() <= block.address)
        };
        match segments.range_mut(..=block.address).next_back().map(|(_, segment)| segment).filter(fits) {
            Some(segment) => segment.blocks.push(block),
            None => alone.push(Segment { span: block, is_expandable: false, blocks: vec![block] }),
        }
    }
    segments.into_values().chain(alone).collect()
}

impl Span {
    fn end(&self) -> u64 {
        self.address.saturating_add(self.size)
    }
}

fn write_frames<'a>(out: &mut Pickler<'a>, code: &'a Code, stack: Stack) {
    out.word("frames").shared(Shared::Stack(stack), |out| {
        out.list(code.places(stack), |out, place| {
            out.shared(Shared::Frame(place), |out| {
                out.dict(|out| {
                    out.word("filename")
                        .text(place.file)
                        .word("line")
                        .int(place.line.into())
                        .word("name")
                        .text(place.function);
                });
            });
        });
    });
}

fn write_segment<'a>(
    out: &mut Pickler<'a>,
    code: &'a Code,
    Segment { span, is_expandable, blocks }: &Segment,
) {
    // Blocks tile their segment, so each gap is an inactive one.
    let gap = |address: u64, end: u64| {
        (Span { address, size: end - address, stack: Stack::default(), ..*span }, false)
    };
    let (mut tiles, mut next) = (Vec::new(), span.address);
    for block in blocks {
        tiles.extend([gap(next, block.address), (*block, true)]);
        next = block.end();
    }
    tiles.push(gap(next, span.end()));
    let live = blocks.iter().map(|block| block.size).sum();
    out.dict(|out| {
        out.word("device")
            .int(span.device.into())
            .word("address")
            .int(span.address)
            .word("total_size")
            .int(span.size);
        out.word("allocated_size").int(live).word("active_size").int(live).word("requested_size").int(live);
        out.word("segment_type").word(if span.size <= SMALL_SEGMENT { "small" } else { "large" });
        out.word("stream")
            .int(0)
            .word("segment_pool_id")
            .pair(0, 0)
            .word("is_expandable")
            .bool(*is_expandable);
        write_frames(out, code, span.stack);
        out.word("blocks").list(
            tiles.into_iter().filter(|(tile, _)| tile.size > 0),
            |out, (tile, is_live)| {
                out.dict(|out| {
                    out.word("address").int(tile.address).word("size").int(tile.size);
                    out.word("requested_size").int(if is_live { tile.size } else { 0 });
                    out.word("state").word(if is_live { "active_allocated" } else { "inactive" });
                    write_frames(out, code, tile.stack);
                });
            },
        );
    });
}

fn write_action<'a>(
    out: &mut Pickler<'a>,
    code: &'a Code,
    &Action { name, time, span }: &Action,
    started: u64,
) {
    out.dict(|out| {
        out.word("action")
            .word(name)
            .word(if name == "oom" { "device_free" } else { "addr" })
            .int(span.address);
        out.word("size").int(span.size).word("stream").int(0);
        out.word("time_us").int(started.saturating_add(time.0.saturating_mul(100)));
        write_frames(out, code, span.stack);
    });
}
