//! Passes over a log at the speed of a substring search, and stops where there is something to read.

use std::io::{self, Read};

use aho_corasick::{AhoCorasick, MatchKind};

const BLOCK_BYTES: usize = 256 << 10;
/// Enough for the rest of a message or table that starts at the end of a block.
const LOOKAHEAD_BYTES: usize = 64 << 10;
/// A message may start in one block and have its anchor in the next.
const OVERLAP_BYTES: usize = 512;
/// Pastes are short, and may be wrapped in the middle of any anchor, so the start is read whatever it holds.
const BLOCKS_ALWAYS_READ: u64 = 4;
/// After this many blocks an anchor is dropped, so that a log full of one message stays fast.
const BLOCKS_PER_ANCHOR: u32 = 16;

/// Every wording and table holds at least one of these, and the long ones several. The vectorised search takes 64.
const ANCHORS: &[&str] = &[
    "ut of memory",
    "ried to allocate",
    "total capac",
    "by PyTorch",
    "Allocation on device",
    "Device limit",
    "MemoryError",
    "MemoryAllocation",
    "OutOf",
    "OUT_OF_MEMORY",
    "_STATUS_",
    "CUFFT_",
    "nable to find a",
    "Failed to CUDA",
    "NVML_SUCCESS",
    "with OOM",
    "OOMKilled",
    "oom-kill",
    "oom_kill",
    "Killed",
    "SIGKILL",
    "DataLoader worker",
    "bus error",
    "/torch_",
    "/dev/shm",
    "shared memory",
    "annot allocate memory",
    "bad_alloc",
    "Producer process",
    "device-side assert",
    "most recent call",
    "Memory-Usage",
    "rocesses:",
    "memory summary",
    " [MiB]",
    "less than desired",
    "max seq len",
    "cache blocks",
    "memory profiling",
    "is unbalanced",
    "fraction-static",
    "enough host",
    " the disk",
    "signal 9",
    "code 137",
    "terminate called",
    "result=2 ",
    "requested buffer",
    "RESOURCE_EXHAUSTED",
    "ResourceExhausted",
    "OOM when",
    "out of resource",
    "paging file",
    "return code =",
    "core dumped",
    " MB |",
    "FB Memory",
    "# gpu",
    "nvalid buffer size",
    "system memory",
    "video memory",
    "SYSTEM_ERROR",
    "SegmentVA",
    "MemPool",
];

const _: () = assert!(ANCHORS.len() <= 64);

/// One block to read, between its neighbours.
pub(super) struct Window<'a> {
    pub before: &'a [u8],
    pub block: &'a [u8],
    pub after: &'a [u8],
    /// The number of the block's first line.
    pub line: u64,
}

pub(super) struct Scanner<R> {
    source: R,
    /// The previous block, the current one and the next, each ending with a line where it can.
    blocks: [Vec<u8>; 3],
    /// The start of the line that the newest block ended before.
    rest: Vec<u8>,
    ended: bool,
    blocks_seen: u64,
    line: u64,
    /// Each anchor that is still looked for, with the blocks that it has been found in.
    anchors: Vec<(&'static str, u32)>,
    searcher: AhoCorasick,
    pub skimmed: bool,
    pub error: Option<io::Error>,
}

impl<R: Read> Scanner<R> {
    pub fn new(source: R) -> Self {
        let anchors = ANCHORS.iter().map(|&anchor| (anchor, 0)).collect::<Vec<_>>();
        let mut scanner = Scanner {
            source,
            blocks: Default::default(),
            rest: Vec::new(),
            ended: false,
            blocks_seen: 0,
            line: 1,
            searcher: searcher(&anchors),
            anchors,
            skimmed: false,
            error: None,
        };
        scanner.advance();
        scanner
    }

    /// The next block that is worth reading; with `adjacent`, the very next.
    pub fn next(&mut self, adjacent: bool) -> Option<Window<'_>> {
        loop {
            self.line += memchr::memchr_iter(b'\n', &self.blocks[1]).count() as u64;
            self.advance();
            if self.blocks[1].is_empty() {
                return None;
            }
            self.blocks_seen += 1;
            // The end is where a job dies, so it is read even when every anchor has been dropped.
            if adjacent || self.blocks_seen <= BLOCKS_ALWAYS_READ || self.ended || self.holds_anchor() {
                let [before, block, after] = &self.blocks;
                let after = &after[..after.len().min(LOOKAHEAD_BYTES)];
                return Some(Window { before, block, after, line: self.line });
            }
        }
    }

    fn advance(&mut self) {
        self.blocks.rotate_left(1);
        let block = &mut self.blocks[2];
        block.clear();
        block.append(&mut self.rest);
        if self.ended {
            return;
        }
        block.reserve(BLOCK_BYTES + OVERLAP_BYTES);
        let wanted = BLOCK_BYTES - block.len();
        self.error = self.source.by_ref().take(wanted as u64).read_to_end(block).err();
        self.ended = self.error.is_some() || block.len() < BLOCK_BYTES;
        if !self.ended {
            let half = BLOCK_BYTES / 2;
            let line_end =
                memchr::memrchr(b'\n', &block[half..]).or_else(|| memchr::memrchr(b'\r', &block[half..]));
            self.rest.extend(block.drain(line_end.map_or(BLOCK_BYTES, |at| half + at + 1)..));
        }
    }

    fn holds_anchor(&mut self) -> bool {
        let [_, block, after] = &mut self.blocks;
        let length = block.len();
        block.extend_from_slice(&after[..after.len().min(OVERLAP_BYTES)]);
        let mut found = [false; ANCHORS.len()];
        self.searcher.find_iter(&block).for_each(|anchor| found[anchor.pattern()] = true);
        block.truncate(length);
        for ((_, blocks), found) in self.anchors.iter_mut().zip(found) {
            *blocks += u32::from(found);
        }
        if self.anchors.iter().any(|&(_, blocks)| blocks == BLOCKS_PER_ANCHOR) {
            self.anchors.retain(|&(_, blocks)| blocks < BLOCKS_PER_ANCHOR);
            self.searcher = searcher(&self.anchors);
            self.skimmed = true;
        }
        found.contains(&true)
    }
}

fn searcher(anchors: &[(&str, u32)]) -> AhoCorasick {
    // Only the leftmost kinds get the vectorised search.
    let patterns = anchors.iter().map(|&(anchor, _)| anchor);
    AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(patterns).expect("a few short patterns")
}
