//! Reads what the job's processes have said. Their side is python/vramscope_fit/notes.py and the stand-ins.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use vramscope_report::{Guess, Unreached};
use vramscope_sim_machine::notes::{MISSING, NEEDS_ALL_RANKS, NO_WORKSPACE};

use crate::hub;
use crate::ranks::{Layout, RankTests, parse_list};

/// Written by the recorder once it is in the sandbox, with what becomes of the job's writes.
pub const CONTAINED: &str = "contained";

/// A file and a line of the user's.
pub type Place = (String, u32);

#[derive(Default)]
pub struct Notes {
    pub containment: Option<String>,
    pub recorder: Option<u32>,
    pub missing: BTreeSet<String>,
    /// What the job did that needs absent ranks, and the ranks that must run, unless all must.
    pub needs_ranks: Option<(String, Option<Vec<u32>>)>,
    /// How many ranks the job starts, if it was given fewer GPUs than that on several nodes.
    pub too_many_ranks: Option<u32>,
    /// The largest workspace that a convolution had to do without.
    pub refused_workspace: u64,
    pub audit: crate::Audit,
    /// The version of a PyTorch that was built without CUDA.
    pub cpu_only: Option<String>,
    /// The version of a PyTorch in which values cannot be followed.
    pub too_old: Option<String>,
    /// The processes in which values are followed.
    pub followed: BTreeSet<u32>,
    pub layout: Option<Layout>,
    pub rank_tests: RankTests,
    /// The processes of ranks that were started, and were ended because another rank stands for them.
    pub absent: BTreeSet<u32>,
    pub guessed: Vec<Guess>,
    /// The version of the job's PyTorch, and the architectures that it has kernels for.
    pub kernels: Option<(String, String)>,
    /// By process and identity.
    pub optimizers: BTreeMap<(u32, String), Optimizer>,
    /// The processes that have run a backward pass.
    pub training: BTreeSet<u32>,
    /// How often a loop has skipped iterations.
    pub skips: u64,
    /// What the job is running towards, such as "the largest batch".
    pub goal: Option<String>,
    /// A loop's growth fills the card before the loop ends.
    pub fills: bool,
    /// The job is a server, and was stopped before its first request.
    pub is_serving: bool,
    /// The processes that have used a GPU.
    on_gpu: BTreeSet<u32>,
    /// Those in a loop that has no end: one that only repeats its work on a GPU, or one that has used no GPU.
    pub endless: BTreeSet<u32>,
    endless_on_host: BTreeSet<u32>,
    /// Those that only answer calls, until their framework kills them.
    pub serving_calls: BTreeSet<u32>,
    /// The child for which each is waiting, or zero for all its children.
    waits: BTreeMap<u32, u32>,
    /// The conditions that have a branch which a second run could take, and the way to take it.
    pub untaken: BTreeMap<Place, String>,
    /// The conditions whose branch has run after all.
    pub reached: BTreeSet<Place>,
    /// The lines that took a likely size: how many times as large it could be, and what decides it.
    pub bounded: BTreeMap<Place, (f64, String)>,
    /// The first line at which a made-up mask selected everything.
    pub selected_all: Option<Place>,
    /// The loops whose stream was not read to its end, with the number of its batches that were read and were alike.
    pub alike: BTreeMap<Place, u64>,
    pub has_read_card_size: bool,
    /// What each process has not reached, and why.
    unreached: BTreeMap<(u32, Place), String>,
    /// For each process: what its skipped iterations would have added to its memory, and the loop that adds most.
    pub growth: BTreeMap<u32, (u64, Place)>,
    /// How many of a model's parts a library kept off the GPU, and how many there are.
    pub offloaded: Option<(u32, u32)>,
    pub hub: hub::Notes,
    /// Why a library found too little GPU memory to start.
    pub refusal: Option<String>,
}

#[derive(Default)]
pub struct Optimizer {
    pub made_at: Place,
    pub steps: u64,
}

impl Notes {
    pub fn steps(&self) -> u64 {
        self.optimizers.values().map(|optimizer| optimizer.steps).max().unwrap_or(0)
    }

    /// Of the living processes, those that may yet do something new. `is_helper` says whether an endless process
    /// started one, as it does its loader's workers.
    pub fn unfinished(&self, living: &[u32], is_helper: impl Fn(u32) -> bool) -> Vec<u32> {
        let may_use_gpu = |pid: &u32| {
            let is_starting = self.followed.contains(pid) && !self.endless_on_host.contains(pid);
            self.on_gpu.contains(pid) || (is_starting && !is_helper(*pid))
        };
        let waits =
            |pid: &u32| self.waits.get(pid).is_some_and(|child| *child == 0 || living.contains(child));
        living
            .iter()
            .copied()
            .filter(|pid| may_use_gpu(pid) && !self.endless.contains(pid) && !waits(pid))
            .collect()
    }

    pub fn unreached(&self) -> impl Iterator<Item = Unreached> {
        let by_place: BTreeMap<_, _> = self.unreached.iter().map(|((_, place), why)| (place, why)).collect();
        by_place.into_iter().map(|((file, line), why)| Unreached {
            file: file.clone(),
            line: *line,
            why: why.clone(),
        })
    }

    fn take(&mut self, line: &str) -> Option<()> {
        let fields: Vec<&str> = line.split('\t').collect();
        let pid = fields[0].parse().ok()?;
        let place = |file: &str, line: &str| Some((file.to_owned(), line.parse().ok()?));
        match fields[1..] {
            [CONTAINED, how] => (self.containment, self.recorder) = (Some(how.into()), Some(pid)),
            [MISSING, function] => _ = self.missing.insert(function.into()),
            [NEEDS_ALL_RANKS, reason] => _ = self.needs_ranks.get_or_insert((reason.into(), None)),
            ["needs-ranks", ranks, reason] => {
                _ = self.needs_ranks.get_or_insert((reason.into(), parse_list(ranks)))
            }
            ["unlike-rank", file, line, column, rank] => {
                self.rank_tests.unlike.insert((place(file, line)?, column.parse().ok()?), rank.parse().ok()?);
            }
            ["not-rank", file, line, column] => {
                self.rank_tests.of_other_numbers.insert((place(file, line)?, column.parse().ok()?));
            }
            ["absent"] => _ = self.absent.insert(pid),
            ["too-many-ranks", world] => self.too_many_ranks = world.parse().ok(),
            [NO_WORKSPACE, bytes] => self.refused_workspace = self.refused_workspace.max(bytes.parse().ok()?),
            ["audit", fact] => self.audit.take(fact)?,
            ["cpu-only", version] => self.cpu_only = Some(version.into()),
            ["too-old", version] => self.too_old = Some(version.into()),
            ["refused", why] => self.refusal = Some(why.into()),
            ["hub", event, name] => self.hub.take(event, name),
            ["followed"] => _ = self.followed.insert(pid),
            ["ranks", world, node_size, ranks, gpus] => {
                let running = parse_list(ranks)?.into_iter().zip(parse_list(gpus)?).collect();
                self.layout =
                    Some(Layout { world: world.parse().ok()?, node_size: node_size.parse().ok()?, running });
            }
            ["kernels", version, built] => self.kernels = Some((version.into(), built.into())),
            ["optimizer", id, file, line] => {
                let optimizer = Optimizer { made_at: place(file, line)?, steps: 0 };
                self.optimizers.insert((pid, id.into()), optimizer);
            }
            ["optimizer-gone", id] if !self.training.contains(&pid) => {
                self.optimizers.retain(|key, optimizer| optimizer.steps > 0 || *key != (pid, id.into()))
            }
            ["backward"] => _ = self.training.insert(pid),
            ["step", id] if !self.endless.contains(&pid) => {
                self.optimizers.entry((pid, id.into())).or_default().steps += 1
            }
            ["skip"] => self.skips += 1,
            ["goal", goal] => self.goal = Some(goal.into()),
            ["gpu"] => {
                self.on_gpu.insert(pid);
                // A child that was forked after PyTorch was imported has not said so itself.
                self.followed.insert(pid);
            }
            ["endless"] => _ = self.endless.insert(pid),
            ["serving"] => {
                self.is_serving = true;
                // Every process that has come this far, such as the engine's, now only waits for requests.
                self.endless.extend(self.on_gpu.iter().chain([&pid]));
            }
            ["endless-on-host"] => _ = self.endless_on_host.insert(pid),
            ["serves-calls"] => _ = self.serving_calls.insert(pid),
            ["waits", child] => _ = self.waits.insert(pid, child.parse().ok()?),
            ["resumes"] => _ = self.waits.remove(&pid),
            ["fills"] => self.fills = true,
            ["read-card-size"] => self.has_read_card_size = true,
            ["alike", file, line, count] => _ = self.alike.insert(place(file, line)?, count.parse().ok()?),
            ["selected-all", file, line] => _ = self.selected_all.get_or_insert(place(file, line)?),
            ["untaken", file, line, way, outcome] => {
                self.untaken.insert(place(file, line)?, format!("{way}\t{outcome}"));
            }
            ["bounded", file, line, ratio, what] => {
                self.bounded.insert(place(file, line)?, (ratio.parse().ok()?, what.into()));
            }
            ["unreached", file, line, why] => {
                _ = self.unreached.insert((pid, place(file, line)?), why.into())
            }
            ["reached", file, line] => {
                let place = place(file, line)?;
                self.unreached.remove(&(pid, place.clone()));
                if !self.unreached.keys().any(|(_, other)| *other == place) {
                    self.untaken.remove(&place);
                }
                self.reached.insert(place);
            }
            ["growth", file, line, bytes] => {
                let growth = (bytes.parse().ok()?, place(file, line)?);
                if self.growth.get(&pid).is_none_or(|known| *known < growth) {
                    self.growth.insert(pid, growth);
                }
            }
            ["offloaded", parts, all] => self.offloaded = Some((parts.parse().ok()?, all.parse().ok()?)),
            ["guess", file, line, inner] => {
                let read_in = Some(inner.to_owned()).filter(|inner| !inner.is_empty());
                let guess = Guess { file: file.into(), line: line.parse().ok()?, read_in };
                if !self.guessed.iter().any(|known| (&known.file, known.line) == (&guess.file, guess.line)) {
                    self.guessed.push(guess);
                }
            }
            _ => {}
        }
        Some(())
    }
}

pub struct Reader {
    file: File,
    /// The start of a line that is still being written.
    unread: Vec<u8>,
}

impl Reader {
    pub fn create(path: &Path) -> io::Result<Reader> {
        Ok(Reader { file: File::create_new(path)?, unread: Vec::new() })
    }

    pub fn update(&mut self, notes: &mut Notes) -> io::Result<()> {
        self.file.read_to_end(&mut self.unread)?;
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for line in String::from_utf8_lossy(self.unread.drain(..whole).as_slice()).lines() {
            notes.take(line);
        }
        Ok(())
    }
}
