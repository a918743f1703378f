//! One run of the job on a simulated machine.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use vramscope_monitor::process;
use vramscope_report::{Bytes, Count, Ending, printable};
use vramscope_sim_machine::{MAX_GPUS, Machine, Quirk, Settings, Usage, notes, setup};

use crate::notes::{Notes, Reader};
use crate::ranks::Layout;
use crate::settling::{Progress, Settling};
use crate::{Card, NoKernels, bytecode, environment, signals};

const POLL: Duration = Duration::from_millis(100);
/// How often a line says how far the job has come.
const PROGRESS: Duration = Duration::from_secs(10);
/// A job that uses under a fiftieth of a core for this long is waiting for something that will not come.
const IDLE: Duration = Duration::from_secs(60);
/// Past this many times the card's memory a job really runs out, which ends a loop that fills the card.
const OVERDRAFT: u64 = 64;
/// Two ranks are alike if their needs differ by less than one part in this.
const RANK_NOISE: u64 = 20;

#[derive(Clone)]
pub struct Plan {
    pub card: Card,
    /// On all the job's nodes.
    pub gpus: u32,
    /// The ranks that run, unless all do.
    pub ranks: Option<Vec<u32>>,
    /// For the second run that [`crate::bounds`] plans: the branches to take.
    pub worst_case: Option<String>,
    /// Whether loops skip the iterations that repeat.
    pub skips_repeats: bool,
    /// Stop after this many optimizer steps.
    pub steps: Option<u64>,
    pub timeout: Duration,
    /// Whether weights that are not in the cache are fetched, and not only their headers.
    pub downloads: bool,
    /// Whether the job's output goes to [`Trial::output`], and not to the terminal.
    pub is_quiet: bool,
    /// Whether what the job trains on is recorded for [`Trial::audit`].
    pub is_audited: bool,
    /// If the job or its command has been edited: the files that it sees with other contents. The files themselves
    /// do not change.
    pub edited: Option<Vec<(PathBuf, Vec<u8>)>>,
    /// Where the stand-ins are.
    pub libraries: PathBuf,
}

impl Plan {
    /// A larger job runs on this many too, since only some of its ranks run.
    pub fn machine_gpus(&self) -> u32 {
        self.gpus.min(MAX_GPUS as u32)
    }
}

/// The folder of one trial.
#[derive(Clone)]
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn at(path: PathBuf) -> Scratch {
        Scratch(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The part that holds the simulated machine.
    pub(crate) fn shared(&self) -> PathBuf {
        self.0.join("shared")
    }

    pub fn recording(&self) -> PathBuf {
        self.shared().join("recording")
    }
}

/// Why a job was stopped with no answer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stall {
    Idle,
    Timeout,
}

/// Dropping it removes everything that the job wrote.
pub struct Trial {
    pub scratch: Scratch,
    pub(crate) notes: Notes,
    /// By GPU.
    pub(crate) usage: Vec<Usage>,
    pub(crate) ending: Result<Ending, Stall>,
    /// It was stopped when every process had ended, or only repeated itself.
    pub(crate) is_seen_whole: bool,
    _folder: vramscope_sandbox::Scratch,
}

impl Trial {
    /// `recorder` makes the command that contains itself, and then records the job into the scratch folder.
    pub fn run(plan: &Plan, recorder: &dyn Fn(&Scratch) -> Command) -> anyhow::Result<Trial> {
        signals::catch_interruptions();
        let folder = vramscope_sandbox::Scratch::new("vramscope-fit-")
            .context("cannot make a temporary folder: set TMPDIR to one that can be written")?;
        let mut trial = Trial {
            scratch: Scratch(folder.path().into()),
            notes: Notes::default(),
            usage: Vec::new(),
            ending: Ok(Ending::Finished),
            is_seen_whole: false,
            _folder: folder,
        };
        let command = recorder(&trial.scratch);
        let watched = trial.start_and_watch(plan, command);
        bytecode::keep(&trial.scratch.shared().join(bytecode::FOLDER));
        watched.map(|()| trial)
    }

    /// Whether the job was ended from outside, so that its exit status means nothing.
    pub fn was_stopped(&self) -> bool {
        self.ending != Ok(Ending::Finished)
    }

    /// A job may count on having seen every item, and its ranks may wait for one that skipped.
    pub fn may_have_failed_by_skipping(&self) -> bool {
        let has_other_cause = !self.notes.missing.is_empty() || self.notes.needs_ranks.is_some();
        self.notes.skips > 0 && !has_other_cause && self.ending != Err(Stall::Timeout)
    }

    pub fn ran_every_rank(&self) -> bool {
        self.notes.layout.as_ref().is_none_or(Layout::is_whole)
    }

    /// Whether a process never ends by itself, so that another process has to end it.
    pub fn is_endless(&self, pid: u32) -> bool {
        self.notes.endless.contains(&pid) || self.notes.serving_calls.contains(&pid)
    }

    /// What the job did that needs absent ranks, and the ranks to run next time, unless all must.
    pub fn needs_ranks(&self, plan: &Plan) -> Option<(String, Option<Vec<u32>>)> {
        let waited = self.ending == Err(Stall::Idle) && !self.ran_every_rank();
        let needed = (self.notes.needs_ranks.clone())
            .or(waited.then(|| ("a wait for other ranks".into(), None)))
            .or_else(|| self.ranks_that_are_tested_for())
            .or_else(|| self.last_rank_if_needs_rise());
        let can_all_run = self.notes.layout.as_ref().is_none_or(|layout| layout.world <= plan.machine_gpus());
        needed.filter(|(_, ranks)| *ranks != plan.ranks && (ranks.is_some() || can_all_run))
    }

    fn ranks_that_are_tested_for(&self) -> Option<(String, Option<Vec<u32>>)> {
        let ((file, line), _) = self.notes.rank_tests.unlike_ranks().next()?;
        let running = self.notes.layout.as_ref()?.running.iter().map(|(rank, _)| *rank);
        let ranks: BTreeSet<_> = running.chain(self.notes.rank_tests.unlike_ranks().map(|it| it.1)).collect();
        (ranks.len() <= MAX_GPUS)
            .then(|| (printable(&format!("{file}:{line}")).into(), Some(Vec::from_iter(ranks))))
    }

    /// If rank 1 takes more than rank 0, each later rank may take more again.
    fn last_rank_if_needs_rise(&self) -> Option<(String, Option<Vec<u32>>)> {
        let layout = self.notes.layout.as_ref().filter(|layout| !layout.is_whole())?;
        let [(0, first), (1, second)] = layout.running[..] else { return None };
        let [first, second] = [first, second].map(|gpu| self.usage[gpu as usize].peak_without_benchmarks);
        (second > first + first / RANK_NOISE)
            .then(|| ("a need that rises with the rank".into(), Some(vec![0, 1, layout.world - 1])))
    }

    /// The bytes of the largest workspace that a convolution had to do without.
    pub fn refused_workspace(&self) -> u64 {
        self.notes.refused_workspace
    }

    pub fn audit(&self) -> &crate::Audit {
        &self.notes.audit
    }

    pub fn output(&self) -> Vec<u8> {
        fs::read(self.scratch.0.join("output")).unwrap_or_default()
    }

    /// The line that ends the first traceback in the job's output. A launcher's own comes later.
    pub fn error(&self) -> Option<String> {
        let output = String::from_utf8_lossy(&self.output()).into_owned();
        let mut lines = output.lines().skip_while(|line| !line.contains("Traceback (most recent call last)"));
        // Each rank's lines begin with its number.
        let lead = lines.next()?.find("Traceback")?;
        lines.filter_map(|line| line.get(lead..)).find(|line| !line.starts_with(' ')).map(str::to_owned)
    }

    fn start_and_watch(&mut self, plan: &Plan, mut command: Command) -> anyhow::Result<()> {
        let shared = self.scratch.shared();
        fs::create_dir(&shared)?;
        setup::install(&shared, &plan.libraries, settings(plan))
            .context("cannot set up the simulator; reinstalling vramscope may help")?;
        let machine =
            Machine::open(&shared.join(setup::MACHINE_FILE)).context("cannot open the simulated machine")?;
        let mut reader = Reader::create(&shared.join(notes::FILE))?;
        crate::containment::stage_edits(&self.scratch, plan.edited.as_deref().unwrap_or_default())?;
        setup::connect(&mut command, &shared);
        environment::prepare(&mut command, &shared, plan)?;
        if plan.is_quiet {
            let output = File::create(self.scratch.0.join("output"))?;
            command.stdout(output.try_clone()?).stderr(output);
        }
        // A prompt must fail, and not wait.
        if plan.is_quiet || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        let mut tracer = command.spawn().context("cannot start the sandbox")?;
        let watched = self.watch(plan, &machine, &mut reader, &mut tracer);
        let ended = self.end_job(&mut reader, &mut tracer);
        // After an error, the kernel ends the job along with the tracer.
        let _ = tracer.kill().and_then(|()| tracer.wait());
        self.ending = ended.and(watched)?;
        anyhow::ensure!(signals::interruption().is_none(), "interrupted");
        reader.update(&mut self.notes)?;
        self.usage = (0..plan.machine_gpus() as usize).map(|gpu| machine.usage(gpu)).collect();
        Ok(())
    }

    /// Spares the recorder, which outlives the job to finish the recording. The tracer ends when the recorder does.
    fn end_job(&mut self, reader: &mut Reader, tracer: &mut Child) -> io::Result<()> {
        while tracer.try_wait()?.is_none() {
            reader.update(&mut self.notes)?;
            self.processes(tracer).into_iter().for_each(signals::kill);
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Parents come first, so that a launcher that is killed does not live to report or restart its workers.
    fn processes(&self, tracer: &Child) -> Vec<u32> {
        let Some(recorder) = self.notes.recorder else { return Vec::new() };
        let mut job = process::descendants(tracer.id());
        job.retain(|pid| ![tracer.id(), recorder].contains(pid));
        job
    }

    /// The processes that may yet do something new. An endless one does not keep them from it.
    fn unfinished(&self, tracer: &Child) -> Vec<u32> {
        let mut living = self.processes(tracer);
        living.retain(|&pid| process::stat(pid).is_some_and(|process| !process.zombie));
        let helpers: Vec<_> = self.notes.endless.iter().flat_map(|&pid| process::descendants(pid)).collect();
        self.notes.unfinished(&living, |pid| helpers.contains(&pid))
    }

    fn show(&self, plan: &Plan, progress: Progress) {
        let first_goal = if plan.skips_repeats { "steps that repeat" } else { "the job's end" };
        let goal = printable(self.notes.goal.as_deref().unwrap_or(first_goal));
        let (steps, peak) = (Count(progress.steps), Bytes(progress.peak));
        // A closed stderr must not end the trial.
        let _ =
            writeln!(io::stderr(), "vramscope: steps run: {steps}; peak so far: {peak}; looking for {goal}");
    }

    fn watch(
        &mut self,
        plan: &Plan,
        machine: &Machine,
        reader: &mut Reader,
        tracer: &mut Child,
    ) -> io::Result<Result<Ending, Stall>> {
        let (began, mut settling) = (Instant::now(), Settling::default());
        let (mut shown, mut window) = (began, (began, 0));
        while tracer.try_wait()?.is_none() && signals::interruption().is_none() {
            thread::sleep(POLL);
            reader.update(&mut self.notes)?;
            let progress = Progress {
                peak: (0..plan.machine_gpus() as usize).map(|gpu| machine.usage(gpu).peak).max().unwrap_or(0),
                steps: self.notes.steps(),
                launches: machine.launches(),
                skips: self.notes.skips,
            };
            if shown.elapsed() >= PROGRESS && progress.peak > 0 {
                shown = Instant::now();
                self.show(plan, progress);
            }
            let ending = match plan.steps {
                Some(steps) => (progress.steps >= steps).then_some(Ending::Steps),
                None if self.notes.fills => Some(Ending::Growing),
                None if !self.notes.endless.is_empty() && self.unfinished(tracer).is_empty() => {
                    self.is_seen_whole = true;
                    Some(Ending::Settled)
                }
                None => settling.observe(progress),
            };
            if let Some(ending) = ending {
                return Ok(Ok(ending));
            }
            // Neither has an answer, so how this run ends does not matter.
            let lacks_kernels =
                self.notes.kernels.as_ref().is_some_and(|it| NoKernels::check(&plan.card, it).is_err());
            if self.notes.needs_ranks.is_some() || lacks_kernels {
                return Ok(Err(Stall::Idle));
            }
            if began.elapsed() >= plan.timeout {
                return Ok(Err(Stall::Timeout));
            }
            if window.0.elapsed() >= IDLE {
                let watched = if self.notes.endless.is_empty() {
                    self.processes(tracer)
                } else {
                    self.unfinished(tracer)
                };
                let job = watched.into_iter().filter_map(process::stat);
                let ticks: u64 = job.map(|process| process.cpu_ticks).sum();
                // Before it has taken any memory, it may only be downloading slowly.
                let has_begun = progress.peak > 0 || !self.ran_every_rank();
                if has_begun && ticks.abs_diff(window.1) < 2 * IDLE.as_secs() {
                    return Ok(if self.notes.endless.is_empty() {
                        Err(Stall::Idle)
                    } else {
                        Ok(Ending::Settled)
                    });
                }
                window = (Instant::now(), ticks);
            }
        }
        Ok(Ok(Ending::Finished))
    }
}

fn settings(plan: &Plan) -> Settings {
    Settings {
        serial: std::process::id().into(),
        capacity: plan.card.usable_bytes,
        context_bytes: plan.card.context_bytes,
        quota: u64::MAX,
        overdraft: OVERDRAFT * plan.card.usable_bytes,
        margin: plan.card.usable_bytes - plan.card.room(),
        chip: plan.card.chip,
        gpus: plan.machine_gpus(),
        pid_offset: 0,
        quirk: Quirk::None,
    }
}
