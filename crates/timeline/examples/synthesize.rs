//! Writes the recording of a made-up data-parallel job, for benchmarks and tests.
//!
//!     cargo run --release --example synthesize -- DIR --nodes 128 --ranks 8 --events 200000000 --leak 517
//!
//! Each rank has a GPU and trains a stack of layers with Adam. Sequence lengths vary at random from step
//! to step, so that sizes do not compress away.

use std::path::PathBuf;

use clap::Parser;
use vramscope_ledger::Ledger;
use vramscope_recording::{Entry, Gpu, Job, Listed, Part, Process, Readers, Record, Sample, Time, Writer};
use vramscope_wire::driver::Driver;
use vramscope_wire::{Alloc, Backward, Detail, Event, Frame, Function, Identity, Space};

/// In KiB: a writer needs room for two checkpoints.
const SMALLEST_CAP: u64 = 448;
const MIB: u64 = 1 << 20;
const CAPACITY: u64 = 81_920 * MIB;
const CONTEXT: u64 = 520 * MIB;
const STEP: Time = Time(2_000);
/// What the leaking rank has kept by the end.
const LEAKED: u64 = 12_000 * MIB;

#[derive(Parser)]
struct Options {
    folder: PathBuf,
    #[arg(long, default_value_t = 1)]
    nodes: u32,
    /// On each node
    #[arg(long, default_value_t = 8)]
    ranks: u32,
    /// In the whole job, roughly
    #[arg(long, default_value_t = 1_000_000)]
    events: u64,
    /// The distinct stacks of a forward pass
    #[arg(long, default_value_t = 400)]
    sites: u32,
    /// The rank that keeps a tensor from every step
    #[arg(long)]
    leak: Option<u32>,
    /// Each part's size, in KiB. Its newest segment stays even if that is larger
    #[arg(long, default_value_t = 1 << 20)]
    cap: u64,
}

/// (file, function, line) for each frame, outermost first.
type Stack<'a> = &'a [(&'a str, &'a str, u32)];

const TRAIN: &str = "/job/train.py";
const MODEL: &str = "/job/model.py";
const MODULE: &str = "/env/site-packages/torch/nn/modules/module.py";
const ADAM: &str = "/env/site-packages/torch/optim/adam.py";
const TRAIN_TEXT: &str = "model = Model().cuda()\nfor batch in loader:\n    output = model(batch)\n    \
                          output.sum().backward()\n    optimizer.step()\n    history.append(output.detach().clone())\n";

/// One node's part, written as its supervisor would.
struct Node {
    writer: Writer,
    ledger: Ledger,
    now: Time,
    frames: u32,
    random: u64,
}

impl Node {
    fn add(&mut self, entry: Entry) -> std::io::Result<()> {
        self.ledger.apply(&entry);
        self.writer.write(&entry)
    }

    fn record(&mut self, record: Record) -> std::io::Result<()> {
        self.add(Entry::record(self.now, record))
    }

    fn event(&mut self, rank: u32, event: impl Into<Event>) -> std::io::Result<()> {
        self.add(Entry::Event(self.now, rank, event.into()))
    }

    fn allocate(
        &mut self,
        rank: u32,
        address: u64,
        size: u64,
        stack: u32,
        in_backward: bool,
    ) -> std::io::Result<()> {
        self.event(
            rank,
            Event::Alloc(Alloc { address: address << 28, size, stack, space: Space::Gpu(0), in_backward }),
        )
    }

    fn free(&mut self, rank: u32, address: u64) -> std::io::Result<()> {
        self.event(rank, Event::Free { address: address << 28 })
    }

    /// Defines it in every rank, under one number.
    fn stack(&mut self, frames: Stack) -> std::io::Result<u32> {
        let mut caller = 0;
        for &(file, name, line) in frames {
            self.frames += 1;
            let id = self.frames;
            for rank in 0..self.ledger.processes.len() as u32 {
                self.event(rank, Detail::Function(Function { id, file: file.into(), name: name.into() }))?;
                self.event(rank, Detail::Frame(Frame { id, caller, function: id, line, instruction: 0 }))?;
            }
            caller = id;
        }
        Ok(caller)
    }

    /// Keeps the cache a little ahead of the tensors, and has NVML agree.
    fn reserve(&mut self, rank: u32) -> std::io::Result<()> {
        let heap = self.ledger.processes[rank as usize].heaps.first();
        let (live, reserved) = heap.map_or((0, 0), |heap| (heap.live, heap.reserved));
        if reserved < live + 64 * MIB {
            let bytes = (live + 64 * MIB).next_multiple_of(128 * MIB);
            self.event(rank, Detail::Reserved { device: 0, bytes })?;
            let listed = Listed {
                pid: 100 + rank,
                process: Some(rank),
                bytes: Some(bytes + CONTEXT),
                ..Listed::default()
            };
            self.record(Record::Sample(Sample { gpu: rank, used: listed.bytes, processes: vec![listed] }))?;
        }
        Ok(())
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) % bound
    }
}

fn start(options: &Options, number: u32) -> std::io::Result<Node> {
    let writer = Writer::create(
        &options.folder.join(format!("node{number}")),
        options.cap.max(SMALLEST_CAP) << 10,
        Readers::Owner,
    )?;
    let mut node = Node { writer, ledger: Ledger::default(), now: Time(0), frames: 0, random: number.into() };
    let shared = options.nodes > 1;
    node.record(Record::Job(Job {
        command: ["torchrun", "train.py"].map(Into::into).into(),
        host: format!("host{number}"),
        started_unix_micros: 1_700_000_000_000_000 + 1000 * u64::from(number),
        recorder_version: env!("CARGO_PKG_VERSION").into(),
        shared_id: shared.then(|| "job synthetic".into()),
        node: shared.then_some(number),
        nodes: shared.then_some(options.nodes),
        restart: 0,
        is_simulated: false,
    }))?;
    node.record(Record::Source { file: TRAIN.into(), first_line: 1, text: TRAIN_TEXT.into() })?;
    let text = (0..options.sites).map(|line| format!("x = self.layer{line}(x)\n")).collect();
    node.record(Record::Source { file: MODEL.into(), first_line: 1, text })?;
    for local in 0..options.ranks {
        let uuid = format!("GPU-{number}-{local}");
        node.record(Record::Gpu(Gpu {
            index: local,
            uuid: uuid.clone(),
            name: Some("Synthetic".into()),
            total: Some(CAPACITY),
        }))?;
        node.record(Record::Process(Process {
            pid: Some(100 + local),
            name: "python".into(),
            ..Process::default()
        }))?;
        let (rank, world_size) = (Some(number * options.ranks + local), Some(options.nodes * options.ranks));
        node.event(local, Detail::Identity(Identity { rank, world_size, ..Identity::default() }))?;
        node.event(local, Detail::Driver(Driver::Device { device: 0, uuid, total: CAPACITY }))?;
        let (thread, native) = Default::default();
        node.event(local, Detail::Driver(Driver::Context { id: 1, device: 0, stack: 0, thread, native }))?;
    }
    Ok(node)
}

fn train(options: &Options, number: u32, node: &mut Node) -> std::io::Result<()> {
    let sites = u64::from(options.sites);
    let weights = node.stack(&[(TRAIN, "<module>", 1), (MODULE, "_apply", 930)])?;
    let backward = node.stack(&[(TRAIN, "<module>", 4)])?;
    let adam = node.stack(&[(TRAIN, "<module>", 5), (ADAM, "_init_group", 180)])?;
    let kept = node.stack(&[(TRAIN, "<module>", 6)])?;
    let mut layers = Vec::new();
    for site in 0..options.sites {
        let (call, block) = ((MODULE, "_call_impl", 1790), (MODEL, "forward", 1 + site / 20));
        layers.push(node.stack(&[(TRAIN, "<module>", 3), call, block, call, (MODEL, "block", 1 + site)])?);
    }
    let (ranks, weight) = (0..options.ranks, (4000 * MIB / sites).next_multiple_of(512));
    let [weights_at, states_at, saved_at, gradients_at, scratch_at, kept_at] =
        [1, 2, 3, 4, 5, 6].map(|area| area * sites);
    for (rank, site) in ranks.clone().flat_map(|rank| (0..sites).map(move |site| (rank, site))) {
        node.allocate(rank, weights_at + site, weight, weights, false)?;
        node.reserve(rank)?;
    }
    let steps = (options.events / u64::from(options.nodes * options.ranks) / (7 * sites)).max(1);
    for step in 0..steps {
        let at =
            |third: u64, site: u64| Time((step + 1) * STEP.0 + (third * sites + site) * STEP.0 / (3 * sites));
        let lengths: Vec<u64> = ranks.clone().map(|_| 900 + node.below(100)).collect();
        if step > 0 && step % steps.div_ceil(4) == 0 {
            node.event(0, Detail::Mark(format!("epoch {}", step / steps.div_ceil(4))))?;
        }
        for (site, &stack) in (0..).zip(&layers) {
            node.now = at(0, site);
            for rank in ranks.clone() {
                let size = (lengths[rank as usize] * (1 + site % 7) * 5 * MIB / sites).next_multiple_of(512);
                node.allocate(rank, saved_at + site, size, stack, false)?;
                node.event(rank, Event::Saved { address: (saved_at + site) << 28 })?;
                node.reserve(rank)?;
            }
        }
        for rank in ranks.clone() {
            node.event(
                rank,
                Detail::Backward(Backward { stack: backward, accumulates: true, ..Backward::default() }),
            )?;
        }
        for site in 0..sites {
            node.now = at(1, site);
            for rank in ranks.clone() {
                node.allocate(rank, scratch_at, lengths[rank as usize] << 12, backward, true)?;
                node.allocate(rank, gradients_at + site, weight, backward, true)?;
                node.free(rank, scratch_at)?;
                node.free(rank, saved_at + sites - 1 - site)?;
            }
        }
        node.now = at(2, sites / 2);
        for rank in ranks.clone() {
            node.event(rank, Detail::BackwardEnd)?;
            for site in 0..sites {
                if step == 0 {
                    node.allocate(rank, states_at + site, 2 * weight, adam, false)?;
                }
                node.free(rank, gradients_at + site)?;
            }
            if options.leak == Some(number * options.ranks + rank) {
                node.allocate(rank, kept_at + step, (LEAKED / steps).next_multiple_of(512), kept, false)?;
            }
        }
        node.writer.flush()?;
        if node.writer.segment_is_full() {
            node.writer.start_segment(&node.ledger.checkpoint())?;
        }
    }
    ranks.into_iter().try_for_each(|rank| node.record(Record::Exit(rank)))?;
    node.record(Record::End(0))
}

/// Deletes a part's oldest segments until it is this small.
fn prune(part: &std::path::Path, bytes: u64) -> std::io::Result<()> {
    let mut size = 0;
    let segments = Part::find(part).map_err(std::io::Error::other)?.remove(0).segments;
    for (age, segment) in segments.iter().rev().enumerate() {
        size += segment.metadata()?.len();
        if age > 0 && size > bytes {
            std::fs::remove_file(segment)?;
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    std::fs::create_dir_all(&options.folder)?;
    let mut entries = 0;
    for number in 0..options.nodes {
        let mut node = start(&options, number)?;
        train(&options, number, &mut node)?;
        entries += node.ledger.sequence();
        node.writer.finish()?;
        prune(&options.folder.join(format!("node{number}")), options.cap << 10)?;
    }
    println!("{entries}");
    Ok(())
}
