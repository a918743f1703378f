//! Turns a trial and its report into the verdict, or into the reason why there is none.

use anyhow::{bail, ensure};
use vramscope_report::{
    Bytes, Category, Count, Device, DeviceUse, Ending, Fit, GpuNeed, Kind, Numbered, Report, Row, Unreached,
    Verdict,
};

use crate::notes::Place;
use crate::ranks::Layout;
use crate::trial::Stall;
use crate::{NoKernels, Plan, Trial, Writes, containment};

const RUN_FURTHER: &str = "To settle it, give --steps N with more steps than the job takes";

/// `death` is the status of a process that used a GPU and then failed, which a pipe or a launcher may have hidden.
pub fn judge(plan: &Plan, trial: &Trial, death: Option<i32>, report: &mut Report) -> anyhow::Result<Fit> {
    let ran_out = check(plan, trial, death, report)?;
    // A rank that was ended at its start has opened a context and done no work, which is not the job's doing.
    let is_absent = |pid: &u32| trial.notes.absent.contains(pid);
    report.findings.retain(|finding| finding.pids.is_empty() || !finding.pids.iter().all(is_absent));
    // What grew before a server's first request is its start-up.
    report.findings.retain(|finding| !trial.notes.is_serving || finding.growth.is_none());
    let total_bytes = plan.card.usable_bytes;
    let margin_bytes = total_bytes - plan.card.room();
    let gpus: Vec<_> = (0..plan.machine_gpus()).filter_map(|gpu| need_on(gpu, plan, trial, report)).collect();
    let least_bytes = gpus.iter().map(|gpu| gpu.least_bytes).max().unwrap_or(0);
    let needs_bytes = gpus.iter().map(|gpu| gpu.needs_bytes).max().unwrap_or(0);
    let ending = if ran_out { Ending::RanOut } else { trial.ending.unwrap_or(Ending::Finished) };
    let leaks = report.findings.iter().any(|finding| {
        finding.is_alarm()
            && finding.growth.is_some()
            && finding.device.is_some_and(|device| device != Device::Cpu)
    });
    let notes = &trial.notes;
    let mut unreached = unreached(trial, report);
    let growth = notes.growth.values().max();
    let outgrows = growth.filter(|(bytes, _)| least_bytes.saturating_add(*bytes) > plan.card.room());
    if let Some((bytes, place)) = outgrows {
        let why = format!(
            "this loop's memory keeps growing, and at that rate it fills the card before the loop ends{}",
            if leaks { String::new() } else { format!(", with {} more. {RUN_FURTHER}", Bytes(*bytes)) }
        );
        unreached.insert(0, at(place, why));
    }
    let verdict = match () {
        () if ran_out || least_bytes > total_bytes => Verdict::DoesNotFit,
        () if leaks && (outgrows.is_some() || ending == Ending::Growing) => Verdict::Leaks,
        () if least_bytes + margin_bytes > total_bytes => Verdict::WithinMargin,
        () if !unreached.is_empty() => Verdict::Unproven,
        () => Verdict::Fits,
    };
    if verdict == Verdict::DoesNotFit {
        unreached.clear();
    }
    if let Some((bytes, (file, line))) = growth.filter(|it| verdict.has_room() && it.0 > margin_bytes) {
        let more = Bytes(*bytes);
        report.notices.push(format!("by its end, the loop at {file}:{line} adds {more} to the need below"));
    }
    for ((file, line), &count) in notes.alike.iter().filter(|_| verdict.has_room()) {
        report.notices.push(format!(
            "the stream at {file}:{line} is taken to keep its size: its first {} batches were alike, and no counter \
             was found that enlarges them",
            Count(count)
        ));
    }
    if let Some((parts, all)) = notes.offloaded.filter(|_| verdict.has_room()) {
        report.notices.push(format!(
            "it has room only because {parts} of the model's {all} parts were offloaded to the CPU or disk, which is slow"
        ));
    }
    report.notices.extend(notes.layout.as_ref().and_then(|layout| ranks_notice(plan, layout)));
    if let Some((file, line)) = notes.selected_all.as_ref().filter(|_| verdict == Verdict::DoesNotFit) {
        report.notices.push(format!(
            "the mask at {file}:{line} depends on real values, and was taken to select everything, so the job may \
             need less"
        ));
    }
    report.notices.extend(notes.refusal.clone().filter(|_| ran_out));
    let uses = report.processes.iter().flat_map(|process| &process.devices);
    let managed = uses.map(|used| used.peak_managed_bytes).max();
    if let Some(bytes) = managed.filter(|&bytes| bytes > margin_bytes && !plan.card.shares_hosts_memory()) {
        report.notices.push(format!(
            "the need leaves out {} of managed memory, such as a paged optimizer's state. What the card has no \
             room for moves to the host, which is slow",
            Bytes(bytes)
        ));
    }
    if plan.card.shares_hosts_memory() && verdict.has_room() {
        report.notices.push(
            "the need leaves out what the job takes on the CPU, which shares this card's memory".into(),
        );
    }
    let for_benchmarks = trial.usage.iter().map(|usage| usage.peak - usage.peak_without_benchmarks).max();
    if let Some(bytes) = for_benchmarks.filter(|&bytes| bytes > margin_bytes && verdict.has_room()) {
        report.notices.push(format!(
            "{} of the need is for the kernels that `cudnn.benchmark` tries. On a fuller card it leaves those out",
            Bytes(bytes)
        ));
    }
    if notes.refused_workspace > 0 && verdict != Verdict::DoesNotFit {
        let notice =
            "the card is too full for some convolutions' workspaces, so they will run on slower kernels";
        report.notices.push(notice.into());
    }
    Ok(Fit {
        fits: verdict == Verdict::Fits,
        verdict,
        card: plan.card.chip.name().into(),
        card_measured: plan.card.is_measured,
        needs_bytes,
        least_bytes,
        total_bytes,
        margin_bytes,
        gpus,
        steps: notes.steps(),
        ending,
        guessed: notes.guessed.clone(),
        unreached,
        ..Fit::default()
    })
}

fn ranks_notice(plan: &Plan, layout: &Layout) -> Option<String> {
    let Layout { world, running, .. } = layout;
    if *world < plan.gpus && plan.gpus > plan.machine_gpus() {
        let gpus = plan.gpus;
        return Some(format!(
            "the job started {world} ranks on its {gpus} GPUs; torchrun's --nnodes starts more"
        ));
    }
    let ran: Vec<_> = running.iter().map(|(rank, _)| *rank).collect();
    let all = if *world <= plan.machine_gpus() { "; --all-ranks runs them all" } else { "" };
    match ran[..] {
        _ if layout.is_whole() => None,
        [0, 1] => Some(format!("rank 1 ran for {} too{all}", Numbered("rank", &Vec::from_iter(2..*world)))),
        _ => Some(format!("{} ran for all {world} ranks{all}", Numbered("rank", &ran))),
    }
}

fn at((file, line): &Place, why: String) -> Unreached {
    Unreached { file: file.clone(), line: *line, why }
}

/// All that could raise the peak, and was not seen.
fn unreached(trial: &Trial, report: &Report) -> Vec<Unreached> {
    let notes = &trial.notes;
    let mut found: Vec<_> = notes.unreached().collect();
    let nowhere = Place::default();
    if trial.was_stopped() && !notes.fills && !trial.is_seen_whole {
        let busiest = notes.optimizers.values().max_by_key(|optimizer| optimizer.steps);
        let why =
            format!("the job was stopped before its end, so what comes later was not seen. {RUN_FURTHER}");
        found.push(at(busiest.map_or(&nowhere, |optimizer| &optimizer.made_at), why));
    }
    for ((pid, _), optimizer) in &notes.optimizers {
        if optimizer.steps == 0 && (notes.training.contains(pid) || trial.was_stopped()) {
            let why = format!(
                "this optimizer never took a step, so its state is not counted{}. Turn off what skips the step, \
                 such as a check for overflow, and try again",
                guesses(trial)
            );
            found.push(at(&optimizer.made_at, why));
        }
    }
    for (place, rank) in notes.rank_tests.unlike_ranks() {
        let why = format!("rank {rank} differs here from those that ran. To settle it, try fewer ranks");
        found.push(at(place, why));
    }
    let is_followed = |pid: Option<u32>| pid.is_some_and(|pid| notes.followed.contains(&pid));
    let uses_gpu =
        |devices: &[DeviceUse]| devices.iter().any(|used| used.device != Device::Cpu && used.allocations > 0);
    if report.processes.iter().any(|process| uses_gpu(&process.devices) && !is_followed(process.pid)) {
        let why = "a process did not load fit's Python code, so every value that it read from the GPU was made up. \
                   Start Python without -I, -E or -S";
        found.push(at(&nowhere, why.into()));
    }
    found.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    found.dedup();
    found
}

/// Fails where the trial says nothing of memory. Returns whether the job ended by running out of it.
fn check(plan: &Plan, trial: &Trial, death: Option<i32>, report: &Report) -> anyhow::Result<bool> {
    let notes = &trial.notes;
    let peak = trial.usage.iter().map(|usage| usage.peak).max().unwrap_or(0);
    if let Some(version) = notes.cpu_only.as_ref().filter(|_| peak == 0) {
        bail!(
            "PyTorch {version} is a CPU-only build. Install a CUDA build (`pip install torch`), which needs no GPU"
        );
    }
    if let Some(version) = &notes.too_old {
        bail!(
            "fit needs PyTorch 2.4 or later, and the job has {version}. Try it in an environment with a newer one"
        );
    }
    notes.kernels.iter().try_for_each(|kernels| NoKernels::check(&plan.card, kernels))?;
    if let Some(world) = notes.too_many_ranks {
        bail!("the job starts {world} ranks, and --gpus is {}. Give it the GPUs of all the nodes", plan.gpus);
    }
    if let Some((reason, _)) = &notes.needs_ranks {
        bail!(
            "no answer: more than {} ranks would have to run, because of {reason}. Try a smaller job of the same shape",
            plan.machine_gpus()
        );
    }
    notes.hub.check(&trial.scratch)?;
    if !notes.missing.is_empty() {
        let calls: Vec<_> = notes.missing.iter().map(String::as_str).collect();
        bail!("no answer: the simulator has no stand-in for {}", calls.join(", or for "));
    }
    let mut hints =
        guesses(trial) + &notes.hub.hints(&trial.scratch) + &containment::refusals(&trial.scratch);
    match trial.ending {
        Err(Stall::Idle) => {
            bail!("no answer: the job did nothing for a minute, holding {}{hints}", Bytes(peak))
        }
        Err(Stall::Timeout) => bail!(
            "no answer: the job had not shown its peak after {} s. A longer --timeout lets it go on{hints}",
            plan.timeout.as_secs()
        ),
        Ok(_) => {}
    }
    let status = death.or(report.job.as_ref().and_then(|job| job.exit_status)).unwrap_or(1);
    if status != 0 {
        // The card's own limit stops nothing here, so only these can.
        let is_capped =
            report.findings.iter().any(|finding| finding.is_alarm() && finding.kind == Kind::OomMemoryCap);
        if is_capped
            || notes.refusal.is_some()
            || trial.usage.iter().any(|usage| usage.peak_demand > usage.peak)
        {
            return Ok(true);
        }
        if notes.containment.as_deref() == Some(Writes::Deny.name()) {
            hints += ". Writing files was denied to it; in a throw-away copy, --writes allow permits that";
        }
        if !trial.ran_every_rank() && plan.gpus == plan.machine_gpus() {
            hints += ". Only some of its ranks ran; --all-ranks runs them all";
        }
        if plan.gpus == 1 && report.processes.iter().any(|process| process.rank > Some(0)) {
            hints += ". It was given one GPU; --gpus gives it more";
        }
        bail!(
            "no answer: the job failed with status {status}, and not for want of GPU memory. Its error is above{hints}"
        );
    }
    ensure!(peak > 0, "no answer: the job ended without using a GPU. Check that it selects `cuda`{hints}");
    Ok(false)
}

/// A sentence to add to an error, since a made-up value may be its cause.
fn guesses(trial: &Trial) -> String {
    trial.notes.guessed.last().map_or(String::new(), |guess| {
        format!(". The simulation made up a value that it read at {}:{}", guess.file, guess.line)
    })
}

fn need_on(gpu: u32, plan: &Plan, trial: &Trial, report: &Report) -> Option<GpuNeed> {
    let (usage, layout) = (trial.usage[gpu as usize], trial.notes.layout.as_ref());
    let device = Device::Gpu(gpu);
    let rows = &report.devices.iter().find(|found| found.device == device && usage.peak > 0)?.peak.rows;
    let sum = |wanted: &dyn Fn(&Row) -> bool| {
        rows.iter().filter(|row| wanted(row)).map(|row| row.bytes).sum::<u64>()
    };
    let uses = || {
        let on_gpu = report
            .processes
            .iter()
            .map(|process| (process, process.devices.iter().find(|used| used.device == device)));
        on_gpu.filter_map(|(process, used)| Some((process, used?)))
    };
    let mut ranks: Vec<u32> = uses().filter_map(|(process, _)| process.rank).collect();

    // What a rank leaves on a GPU that is not its own, each absent rank that is like it would leave there too.
    let absent_alike = |row: &Row| {
        let rank = report.processes.iter().find(|process| process.pid == row.pid)?.rank?;
        let layout = layout.filter(|layout| !layout.running.contains(&(rank, gpu)))?;
        Some(layout.absent_beside(rank))
    };
    let repeated = |wanted: &dyn Fn(&Row) -> bool| {
        rows.iter()
            .filter(|row| wanted(row))
            .map(|row| row.bytes * absent_alike(row).unwrap_or(0))
            .sum::<u64>()
    };
    if let Some(layout) = layout {
        let absent = |&rank: &u32| {
            layout.absent_after(rank).filter(move |_| layout.running.iter().any(|it| it.0 == rank))
        };
        ranks.extend(ranks.iter().flat_map(absent).collect::<Vec<_>>());
    }
    ranks.sort_unstable();
    ranks.dedup();

    let is_estimated =
        |row: &Row| matches!(row.category, Category::Context | Category::Library | Category::Unexplained);
    let idle: u64 =
        uses().map(|(_, used)| used.peak_reserved_bytes.saturating_sub(used.peak_allocated_bytes)).sum();
    let managed = uses().map(|(_, used)| used.peak_managed_bytes).filter(|_| plan.card.shares_hosts_memory());
    let added = repeated(&|_| true) + managed.sum::<u64>();
    let needs_bytes = usage.peak + added;
    let estimated_bytes = sum(&is_estimated) + repeated(&is_estimated);
    Some(GpuNeed {
        device,
        ranks,
        needs_bytes,
        least_bytes: usage.peak_demand.max(usage.peak_without_benchmarks.saturating_sub(idle)) + added,
        simulated_bytes: needs_bytes.saturating_sub(estimated_bytes),
        estimated_bytes,
    })
}
