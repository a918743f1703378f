//! `vramscope export`: a recording for Perfetto, or one of its processes for PyTorch's viewer.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use vramscope_ledger::nodes::Layout;
use vramscope_ledger::{Ledger, Process};
use vramscope_recording::Part;
use vramscope_report::Device;
use vramscope_timeline::export::{perfetto, snapshot};

use crate::output::{check_destination, write_file};
use crate::recordings::Recording;
use crate::say;

const CANDIDATES_NAMED: usize = 8;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("format").required(true).multiple(true))]
pub struct Args {
    /// Folders that `vramscope run` recorded into
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,

    /// Write the whole job as a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE", group = "format")]
    perfetto: Option<PathBuf>,

    /// Write one process as a snapshot for pytorch.org/memory_viz
    #[arg(long, value_name = "FILE", group = "format")]
    snapshot: Option<PathBuf>,

    /// The snapshot's process, by its rank
    #[arg(long, value_name = "N", requires = "snapshot")]
    rank: Option<u32>,

    /// The snapshot's process, by its PID
    #[arg(long, value_name = "PID", requires = "snapshot")]
    pid: Option<u32>,
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    part: &'a Part,
    ledger: &'a Ledger,
    node: Option<u32>,
    process: &'a Process,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.perfetto.iter().chain(&args.snapshot).try_for_each(|path| check_destination(path, None))?;
    let recording = Recording::open(&args.folders)?;
    recording.notices.iter().for_each(say);
    if let Some(path) = &args.snapshot {
        write_snapshot(path, choose(&recording, args.rank, args.pid)?)?;
    }
    if let Some(path) = &args.perfetto {
        let write = |file| {
            perfetto::write(BufWriter::new(file), &recording.report(), &recording.ledgers, &recording.parts)
        };
        File::create(path).and_then(write).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write_snapshot(path: &Path, chosen: Candidate) -> anyhow::Result<()> {
    let name = chosen.name();
    let snapshot = snapshot::of(chosen.ledger, chosen.process, chosen.part).with_context(|| {
        format!("the raw events of {name} are gone: record again with a larger --max-size")
    })?;
    snapshot.notices.iter().for_each(|notice| say(format_args!("{name}: {notice}")));
    write_file(path, snapshot.pickle)
}

fn choose(recording: &Recording, rank: Option<u32>, pid: Option<u32>) -> anyhow::Result<Candidate<'_>> {
    let layout = Layout::of(&recording.ledgers);
    let mut all = Vec::new();
    for (index, (ledger, part)) in recording.ledgers.iter().zip(&recording.parts).enumerate() {
        let node = layout.node(index).map(|node| node.node);
        all.extend(ledger.processes.iter().map(|process| Candidate { part, ledger, node, process }));
    }
    all.retain(|candidate| candidate.devices().next().is_some());
    let is_wanted = |Candidate { ledger, process, .. }: &Candidate| {
        (rank.is_none() || ledger.rank_of(process) == rank) && (pid.is_none() || process.about.pid == pid)
    };
    let mut wanted: Vec<Candidate> = all.iter().copied().filter(is_wanted).collect();
    // Loader workers are seldom what is meant.
    let uses_gpu = |candidate: &Candidate| candidate.devices().any(|device| device != Device::Cpu);
    if rank.is_none() && pid.is_none() && wanted.iter().any(uses_gpu) {
        wanted.retain(uses_gpu);
    }
    match wanted[..] {
        [only] => Ok(only),
        [] if all.is_empty() => bail!("no process in this recording allocated a tensor"),
        [] => bail!("no such process allocated a tensor; these did: {}", listed(&all)),
        _ => bail!("a snapshot is of one process, so choose with --rank, --pid or both: {}", listed(&wanted)),
    }
}

fn listed(candidates: &[Candidate]) -> String {
    let mut names: Vec<String> = candidates.iter().take(CANDIDATES_NAMED).map(Candidate::name).collect();
    names.extend(
        (candidates.len() > CANDIDATES_NAMED)
            .then(|| format!("and {} more", candidates.len() - CANDIDATES_NAMED)),
    );
    names.join(", ")
}

impl Candidate<'_> {
    fn devices(&self) -> impl Iterator<Item = Device> {
        let used = self.process.heaps.iter().filter(|heap| heap.is_tensors() && heap.allocations > 0);
        used.map(|heap| self.ledger.device_of(heap).device)
    }

    fn name(&self) -> String {
        let node = self.node.map_or(String::new(), |node| format!(" on node {node}"));
        format!("{} (pid {}{node})", self.ledger.role_of(self.process), self.process.about.pid.unwrap_or(0))
    }
}
