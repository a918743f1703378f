use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Context;
use vramscope_fit::comparison::{self, Comparison};
use vramscope_fit::{
    Card, FIRST_RANKS, MOST_GPUS, Network, Plan, Range, Scratch, Search, Trial, Writes, bounds, containment,
    parse_size,
};
use vramscope_ledger::{Ledger, Process};
use vramscope_recording::Readers;
use vramscope_report::render::fit_sentence;
use vramscope_report::{Device, Fit, Numbered, Report, SearchTrial, Verdict};
use vramscope_supervisor::{Outcome, Storage};

use super::make_fit;
use crate::output::{Output, replaces_text};
use crate::recordings::Recording;
use crate::{BAD_INPUT, say};

const RECORDING_BYTES: u64 = 1 << 30;

#[derive(Clone)]
struct Cards(Vec<Card>);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("card").args(["gpu", "memory"]).required(true).multiple(true))]
pub struct Args {
    /// The card, such as h100, a100-40gb or 4090. Several, parted by commas, or `all` give a table
    #[arg(long, value_name = "MODEL", value_parser = |models: &str| Card::list(models).map(Cards))]
    gpu: Option<Cards>,

    /// The memory that the job may use of each card, such as 24GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// How many cards, on all the nodes together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_GPUS)))]
    gpus: u32,

    /// Find the largest value that fits; {NAME} in CMD stands for it
    #[arg(long, value_name = "NAME=LOW..HIGH")]
    search: Option<Range>,

    /// Run this many optimizer steps, skipping none, and then stop
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,

    /// Run every rank, and not only one of each kind
    #[arg(long)]
    all_ranks: bool,

    /// What becomes of the files that the job writes: discard, deny or allow
    #[arg(long, value_name = "HOW", default_value = "discard")]
    writes: Writes,

    /// Whether the job may reach more than its own processes and the model hub: deny or allow
    #[arg(long, value_name = "HOW", default_value = "deny")]
    network: Network,

    /// Fetch the weights that are not in the cache. By default their headers are enough
    #[arg(long)]
    download: bool,

    /// Give up on a run that has no answer after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,

    #[command(flatten)]
    fix: make_fit::Options,

    #[command(flatten)]
    verdict: Output,

    /// The command to simulate, after `--`
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The arguments of the process that `fit` starts on the simulated machine.
#[derive(clap::Args)]
pub struct JobArgs {
    scratch: PathBuf,
    writes: Writes,
    network: Network,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub struct Answer {
    pub report: Report,
    pub fit: Fit,
    pub recording: Recording,
    /// The recording lasts as long as this does.
    pub trial: Trial,
    /// What to say after the verdict.
    pub closing_lines: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.verdict.check_destinations(None)?;
    let mut cards = args.gpu.clone().map_or(Vec::new(), |Cards(cards)| cards);
    anyhow::ensure!(
        cards.len() < 2 || (args.memory.is_none() && args.search.is_none() && !args.fix.fix),
        "--memory, --search and --fix are for one card: give --gpu one model"
    );
    anyhow::ensure!(
        !(args.fix.diff && replaces_text(args.verdict.json.as_deref())),
        "--diff and the JSON cannot both go to stdout: give --json a file, which then has the edits too"
    );
    if let Some(bytes) = args.memory {
        cards = vec![Card::with_memory(cards.pop(), bytes)];
    }
    let mut plan = Plan {
        card: *cards.first().context("give --gpu or --memory")?,
        skips_repeats: args.steps.is_none(),
        gpus: args.gpus,
        ranks: (!args.all_ranks).then(|| FIRST_RANKS.into()),
        worst_case: None,
        steps: args.steps,
        timeout: Duration::from_secs(args.timeout),
        downloads: args.download,
        is_quiet: args.search.is_some() || cards.len() > 1 || args.fix.fix,
        is_audited: args.fix.fix,
        edited: None,
        libraries: vramscope_supervisor::library_folder()?,
    };
    anyhow::ensure!(
        !args.all_ranks || plan.gpus == plan.machine_gpus(),
        "--all-ranks is for up to {} GPUs. Leave it out, and one rank of each kind runs",
        plan.machine_gpus()
    );
    let answer = match &args.search {
        Some(range) => search(&args, &mut plan, range),
        None if cards.len() > 1 => compare(&args, &mut plan, &cards),
        None if args.fix.fix => simulate(&args, &mut plan, &args.command).and_then(|original| {
            make_fit::run(&args.fix, &plan, &args.command, original, &|plan, command| {
                simulate(&args, plan, command)
            })
        }),
        None => simulate(&args, &mut plan, &args.command),
    };
    if let Some(signal) = vramscope_fit::interruption() {
        return Ok(ExitCode::from(128 + signal as u8));
    }
    let Answer { report, mut fit, recording, trial: _trial, closing_lines } = answer?;
    if fit.cards.is_empty() {
        fit.cards.push(comparison::row(&plan.card, Ok(&fit)));
    }
    let fits = fit.fits;
    let mut report = Report { fit: Some(fit), ..report };
    vramscope_wording::add_needs(&recording.ledgers, &mut report);
    let status = args.verdict.emit(report, || recording.machines(), io::stderr())?;
    closing_lines.into_iter().for_each(say);
    Ok(if fits { status } else { ExitCode::FAILURE })
}

/// Runs the job, and runs it again with the least favourable values if those could change the verdict.
fn simulate(args: &Args, plan: &mut Plan, command: &[OsString]) -> anyhow::Result<Answer> {
    let mut answer = simulate_once(args, plan, command)?;
    if let Some(mut worst_plan) = bounds::worst_case(plan, &answer.trial, &answer.fit) {
        say(format_args!("made-up values decided a size or a branch; trying the least favourable ones"));
        let worst = simulate_once(args, &mut worst_plan, command).ok();
        let worst = worst.as_ref().map(|worst| (&worst.trial, &worst.fit));
        bounds::settle(plan, (&answer.trial, &mut answer.fit, &mut answer.report), worst);
    }
    Ok(answer)
}

fn simulate_once(args: &Args, plan: &mut Plan, command: &[OsString]) -> anyhow::Result<Answer> {
    let program = std::env::current_exe()?;
    let trial = Trial::run(plan, &|scratch| {
        let mut recorder = Command::new(&program);
        recorder
            .arg("fit-job")
            .arg(scratch.path())
            .args([args.writes.name(), args.network.name(), "--"])
            .args(command);
        if replaces_text(args.verdict.json.as_deref()) {
            recorder.stdout(io::stderr());
        }
        recorder
    })?;
    if let Some((reason, ranks)) = trial.needs_ranks(plan) {
        let who = ranks.as_ref().map_or("every rank".into(), |ranks| Numbered("rank", ranks).to_string());
        say(format_args!("starting again with {who}, because of {reason}"));
        plan.ranks = ranks;
        return simulate_once(args, plan, command);
    }
    let judged =
        Recording::open(&[trial.scratch.recording()]).ok().context("no answer: the job did not start");
    let judged = judged.and_then(|mut recording| {
        if plan.edited.is_none() && plan.worst_case.is_none() {
            recording = recording.with_settings();
        }
        recording.ledgers.iter_mut().for_each(|ledger| excuse_stops(ledger, &trial));
        // The ranks that did not run would be said to be missing.
        let folded =
            vramscope_wording::summary::missing(&recording.ledgers).filter(|_| !trial.ran_every_rank());
        recording.notices.retain(|notice| Some(notice) != folded.as_ref());
        let mut report = recording.report();
        let death = recording.ledgers.iter().find_map(death);
        let fit = vramscope_fit::judge(plan, &trial, death, &mut report)?;
        Ok((report, fit, recording))
    });
    // A failure on values that were forced on the job says nothing of the job, and is not shown.
    if plan.worst_case.is_some() {
        return judged.map(|(report, fit, recording)| Answer {
            report,
            fit,
            recording,
            trial,
            closing_lines: Vec::new(),
        });
    }
    if judged.is_err() && trial.may_have_failed_by_skipping() {
        say(format_args!("starting again with no step skipped, in case that is why the job failed"));
        plan.skips_repeats = false;
        return simulate_once(args, plan, command);
    }
    let (report, fit, recording) = judged.map_err(|error| {
        if plan.edited.is_some() {
            // The failure of an edited job is no news to the user.
            return trial.error().map_or(error, anyhow::Error::msg);
        }
        _ = io::stderr().write_all(&trial.output());
        error
    })?;
    Ok(Answer { report, fit, recording, trial, closing_lines: Vec::new() })
}

/// It is no failure that a process is killed when `fit` stops the job, or when it would never end by itself.
fn excuse_stops(ledger: &mut Ledger, trial: &Trial) {
    const KILLED: i32 = 128 + 9;
    if trial.was_stopped() {
        ledger.exit_status = Some(0);
    }
    for process in ledger.processes.iter_mut().filter(|process| process.status == Some(KILLED)) {
        if trial.was_stopped() || process.about.pid.is_some_and(|pid| trial.is_endless(pid)) {
            process.status = Some(0);
        }
    }
}

/// The status of a process that used a GPU and then failed.
fn death(ledger: &Ledger) -> Option<i32> {
    let uses_gpu =
        |process: &&Process| process.heaps.iter().any(|heap| ledger.device_of(heap).device != Device::Cpu);
    ledger.processes.iter().filter(uses_gpu).find(|process| process.has_died())?.status
}

/// Answers for the smallest card that fits, or else for the largest.
fn compare(args: &Args, plan: &mut Plan, cards: &[Card]) -> anyhow::Result<Answer> {
    let mut run_on = |card: &Card| {
        plan.card = *card;
        let answer = simulate(args, plan, &args.command);
        match &answer {
            Ok(answer) => say(format_args!("{}: the job {}", card.model, fit_sentence(&answer.fit))),
            Err(error) => say(format_args!("{}: {error:#}", card.model)),
        }
        answer
    };
    let (mut known, mut rows, mut best) = (Comparison::default(), Vec::new(), None);
    for (at, card) in cards.iter().enumerate().rev() {
        if let Some(row) = known.infer(card) {
            rows.insert(0, row);
            continue;
        }
        let answer = run_on(card);
        anyhow::ensure!(vramscope_fit::interruption().is_none(), "interrupted");
        known.record(card, answer.as_ref().map(|answer| (&answer.trial, &answer.fit)));
        rows.insert(0, comparison::row(card, answer.as_ref().map(|answer| &answer.fit)));
        best = answer
            .ok()
            .filter(|answer| answer.fit.fits || best.is_none())
            .map(|answer| (at, answer))
            .or(best);
    }
    let (ran, mut answer) = best.context("no answer for any of the cards")?;
    if let Some(at) = rows.iter().position(|row| row.verdict == Some(Verdict::Fits)).filter(|at| *at != ran) {
        answer = run_on(&cards[at])?;
        rows[at] = comparison::row(&cards[at], Ok(&answer.fit));
    }
    answer.fit.cards = rows;
    Ok(answer)
}

/// Answers for the largest value that fits, or else for the lowest.
fn search(args: &Args, plan: &mut Plan, range: &Range) -> anyhow::Result<Answer> {
    let (name, filled) =
        (&range.name, |value| args.command.iter().map(|word| range.fill(word, value)).collect::<Vec<_>>());
    anyhow::ensure!(
        filled(0) != args.command,
        "put {} in the command, where the value belongs",
        range.placeholder()
    );
    let (mut search, mut trials, mut best) = (Search::new(range, plan.card.room()), Vec::new(), None);
    say(format_args!("searching {name} from {} to {}", range.low, range.high));
    while let Some(value) = search.next_value() {
        let answer = simulate(args, plan, &filled(value)).with_context(|| format!("with {name}={value}"))?;
        let Fit { verdict, least_bytes, worst_bytes, .. } = answer.fit;
        let least_bytes = worst_bytes.unwrap_or(least_bytes);
        // Whatever else is unproven at one value is unproven at all, and the final verdict says so.
        let fits = verdict.has_room() && least_bytes <= plan.card.room();
        say(format_args!("{name}={value} {}", fit_sentence(&answer.fit)));
        search.record(value, least_bytes, fits);
        trials.push(SearchTrial { value, verdict, least_bytes });
        if fits || best.is_none() {
            best = Some(answer);
        }
    }
    let mut answer = best.context("the range is empty")?;
    answer.fit = Fit { searched: Some(name.clone()), largest: search.largest(), trials, ..answer.fit };
    if search.largest() == Some(range.high) {
        answer
            .report
            .notices
            .push(format!("{} is the top of the range, so a larger {name} may fit too", range.high));
    }
    Ok(answer)
}

/// Enters the sandbox, and records the job. The verdict is left to `fit`, which is outside.
pub fn run_job(args: JobArgs) -> anyhow::Result<ExitCode> {
    let scratch = Scratch::at(args.scratch);
    // SAFETY: no thread has been started.
    unsafe { containment::enter(args.writes, args.network, &scratch) }?;
    let storage =
        Storage { folder: Some(&scratch.recording()), cap: RECORDING_BYTES, readers: Readers::Owner };
    Ok(match vramscope_supervisor::supervise_simulated(&args.command, &storage)? {
        Outcome::NotStarted(_) => ExitCode::from(BAD_INPUT),
        Outcome::Finished(_) => ExitCode::SUCCESS,
    })
}
