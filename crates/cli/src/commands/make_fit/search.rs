//! Picks edits by the replay, tries them in the simulator, and corrects the replay by what each trial measured.

use vramscope_capacity::changes::Change;
use vramscope_capacity::edits::{Edited, Planner, Project, Weighting};
use vramscope_capacity::{Room, simulated};
use vramscope_fit::{Audit, Card};
use vramscope_report::Mismatch;
use vramscope_wording::capacity::plan::{self as words, Shortfall};

use super::Version;
use super::trials::{Trials, Tried};
use crate::commands::fit::Answer;

const MOST_TRIALS: usize = 8;
/// Once edits have fitted, milder ones get this many more trials.
const MOST_REFINEMENTS: usize = 2;
/// Other edits are tried only if they should be faster by this ratio.
const LEAST_GAIN: f64 = 1.01;
/// About what a job loses when its convolutions run without their workspaces, which the replay does not count.
const WITHOUT_WORKSPACES: f64 = 1.5;
/// With `--unsafe`, the results still stay the same unless changing them makes the job this many times as fast.
const WORTH_CHANGING_RESULTS: f64 = 3.0;
/// The replay errs both ways, so edits that it puts this far over the limit get a trial when no others do.
const REPLAY_ERROR: f64 = 1.03;

struct Search<'s, 'a> {
    planner: Planner<'s, 'a>,
    base: &'s Version,
    room: Room,
    /// The ways to weigh a split batch that have not been refuted. The first is tried next.
    weightings: Vec<Weighting>,
    /// Kinds of change whose edits broke the job or changed what it trains on.
    refuted: Vec<Change>,
    /// Kinds of change that could not be shown to keep the results.
    doubtful: Vec<Change>,
    /// Kinds of change whose edits have run.
    working: Vec<Change>,
    trials_left: usize,
}

struct Fitted {
    version: Version,
    changes: Vec<Change>,
    /// Over the original's.
    time: f64,
}

/// The latest edits that ran and did not fit.
struct TooLarge {
    changes: Vec<Change>,
    need: u64,
    /// The replayed peak that should fit, to judge by this trial.
    next_limit: u64,
}

fn has_kind(changes: &[Change], change: &Change) -> bool {
    changes.iter().any(|known| std::mem::discriminant(known) == std::mem::discriminant(change))
}

/// The inner error is what to tell the user where nothing fits.
pub fn run(
    allow_unsafe: bool,
    trials: &mut Trials,
    base: &Version,
) -> anyhow::Result<Result<Version, Vec<String>>> {
    let Answer { recording, fit, .. } = &base.answer;
    let fullest = fit.fullest().and_then(|gpu| simulated::analyse(&recording.ledgers, fit, gpu));
    let Some((_, analysis, room)) = fullest else {
        return Ok(Err(vec![words::NO_REPLAY.into()]));
    };
    // The rest of the need may be less than the context, where the peak of tensors was a workspace that can be left out.
    let estimated = fit.fullest().map_or(0, |gpu| gpu.estimated_bytes);
    let room = Room { overhead: room.overhead.max(estimated), ..room };
    let mut search = Search {
        planner: analysis.planner(),
        base,
        room,
        weightings: weightings(&trials.audit),
        refuted: Vec::new(),
        doubtful: Vec::new(),
        working: Vec::new(),
        trials_left: MOST_TRIALS,
    };
    let order = match allow_unsafe {
        false => &[false][..],
        true if search.is_slow_to_keep_results() => &[true, false],
        true => &[false, true],
    };
    let mut found = None;
    for &may_change_results in order {
        search.trials_left = MOST_TRIALS;
        found = search.fastest(trials, may_change_results)?;
        if found.is_some() {
            break;
        }
    }
    Ok(found.ok_or_else(|| words::shortfall(&search.shortfall(allow_unsafe))))
}

fn weightings(audit: &Audit) -> Vec<Weighting> {
    match audit.ignored_label() {
        _ if audit.sums_losses() => vec![Weighting::Sum, Weighting::Rows],
        // A causal language model pads its labels as it shifts them.
        Some((ignored, is_seen)) => {
            [is_seen, !is_seen].map(|skips_first| Weighting::Labels { ignored, is_seen, skips_first }).into()
        }
        None => vec![Weighting::Rows],
    }
}

impl Search<'_, '_> {
    fn project(&self) -> Project {
        let mut project = self.base.project.clone();
        project.weighting = self.weightings.first().copied();
        project
    }

    fn admission(&self, may_change_results: bool) -> impl Fn(&Change) -> bool + use<> {
        let (refuted, doubtful) = (self.refuted.clone(), self.doubtful.clone());
        move |change| {
            let keeps_results = !change.results().are_changed() && !has_kind(&doubtful, change);
            !has_kind(&refuted, change) && (keeps_results || may_change_results)
        }
    }

    /// The most bytes of tensors that could fit, if the allocator wasted nothing.
    fn most_tensors(&self) -> u64 {
        self.room.available.saturating_sub(self.room.overhead + self.room.slack)
    }

    /// As where the weights must either be fetched from the host in every step, or be quantised.
    fn is_slow_to_keep_results(&mut self) -> bool {
        let (project, limit) = (self.project(), self.room.with_slack());
        let [kept, changed] = [false, true].map(|may_change_results| {
            let admit = self.admission(may_change_results);
            Some(self.planner.fastest(&project, limit, &admit)?.plan.cost?.slowdown.max(1.0))
        });
        kept.zip(changed).is_some_and(|(kept, changed)| kept > changed * WORTH_CHANGING_RESULTS)
    }

    fn fastest(&mut self, trials: &mut Trials, may_change_results: bool) -> anyhow::Result<Option<Version>> {
        // A cache far above the usual comes from tensors too large for the card, which the changes do away with.
        let usual = Room::at_failure(self.most_tensors(), self.most_tensors()).with_slack();
        let (mut limit, mut too_large) = (self.room.with_slack().max(usual), u64::MAX);
        let (mut best, mut failed) = (None::<Fitted>, None::<TooLarge>);
        while self.trials_left > 0 {
            let (project, admit) = (self.project(), self.admission(may_change_results));
            let utmost = best.is_none().then(|| (self.most_tensors() as f64 * REPLAY_ERROR) as u64);
            let mut limits = [Some(limit), utmost].into_iter().flatten().map(|it| it.min(too_large - 1));
            let found = limits.find_map(|limit| self.planner.fastest(&project, limit, &admit));
            let Some(Edited { plan: replayed, project }) = found else { break };
            let mut plan = words::plan(&self.base.plan, &replayed);
            let slowdown = replayed.cost.map_or(1.0, |cost| cost.slowdown);
            if best
                .as_ref()
                .is_some_and(|best| best.changes == replayed.changes || best.time < slowdown * LEAST_GAIN)
            {
                break;
            }
            self.trials_left -= 1;
            let Ok(Tried { answer, mismatch }) = trials.run(&project, &plan)? else {
                self.blame_failure(&replayed.changes);
                continue;
            };
            self.working.extend(replayed.changes.iter().cloned());
            let is_doubt =
                matches!(mismatch, Some(Mismatch::LastBatch | Mismatch::LossUnknown | Mismatch::Collation));
            if let Some(mismatch) = mismatch.filter(|_| !(is_doubt && may_change_results)) {
                self.blame_mismatch(&replayed.changes, mismatch, is_doubt);
                continue;
            }
            plan.changes_results |= is_doubt;
            let (peak, need) =
                (replayed.peak.unwrap_or(limit), answer.fit.worst_bytes.unwrap_or(answer.fit.least_bytes));
            let measured = need.saturating_sub(self.room.overhead).max(1);
            let workspace = answer.trial.refused_workspace().min(measured / 2);
            limit = (peak as f64 * self.most_tensors() as f64 / (measured + workspace) as f64) as u64;
            if answer.fit.verdict.has_room() && measured <= self.most_tensors() {
                self.trials_left = self.trials_left.min(MOST_REFINEMENTS);
                let time = slowdown * if workspace > 0 { WITHOUT_WORKSPACES } else { 1.0 };
                let is_proven = answer.fit.fits;
                if best
                    .as_ref()
                    .is_none_or(|best| (!is_proven, time) < (!best.version.answer.fit.fits, best.time))
                {
                    best = Some(Fitted {
                        version: Version { answer, project, plan },
                        changes: replayed.changes,
                        time,
                    });
                }
            } else if let Some(earlier) = failed.as_ref().filter(|earlier| {
                earlier.changes.iter().all(|change| has_kind(&replayed.changes, change))
                    && earlier.need as f64 <= need as f64 * LEAST_GAIN
            }) {
                // What was added saved nothing, whatever the replay says. So its trials do not calibrate the rest.
                limit = earlier.next_limit;
                self.refuted.extend(replayed.changes.into_iter().filter(|it| !earlier.changes.contains(it)));
            } else {
                too_large = peak.max(1);
                failed = Some(TooLarge { changes: replayed.changes, need, next_limit: limit });
            }
        }
        Ok(best.map(|best| best.version))
    }

    /// Of the edits that have never run, the largest is the likeliest to have broken the job.
    fn blame_failure(&mut self, changes: &[Change]) {
        let suspect = changes.iter().max_by_key(|change| (!has_kind(&self.working, change), change.effort()));
        self.refuted.extend(suspect.cloned());
    }

    fn blame_mismatch(&mut self, changes: &[Change], mismatch: Mismatch, is_doubt: bool) {
        let Some(split) = changes.iter().find(|change| matches!(change, Change::SmallerBatch(_))) else {
            return self.blame_failure(changes);
        };
        match mismatch {
            Mismatch::LossWeights if self.weightings.len() > 1 => _ = self.weightings.remove(0),
            _ if is_doubt => self.doubtful.push(split.clone()),
            _ => self.refuted.push(split.clone()),
        }
    }

    fn shortfall(&mut self, allow_unsafe: bool) -> Shortfall {
        let (project, limit) = (self.project(), self.room.with_slack());
        let (allowed, any) = (self.admission(allow_unsafe), self.admission(true));
        let nearest = self.planner.lowest(&project, &allowed);
        let least = nearest.as_ref().and_then(|plan| plan.peak).map(|peak| self.room.need(peak).bytes);
        let as_it_is = self.base.answer.fit.least_bytes;
        let smallest = |need: u64| {
            Card::list("all")
                .ok()?
                .into_iter()
                .find(|card| card.is_whole_card() && card.room() >= need)
                .map(|card| card.model)
        };
        let with_unsafe = || {
            self.planner
                .fastest(&project, limit, &any)
                .map(|it| it.plan)
                .or_else(|| self.planner.lowest(&project, &any))
        };
        Shortfall {
            room: self.room,
            with_unsafe: (!allow_unsafe)
                .then(with_unsafe)
                .flatten()
                .filter(|plan| Some(plan) != nearest.as_ref()),
            in_words: self.planner.fastest_in_words(limit, &allowed),
            nearest,
            card_with_changes: least.and_then(smallest),
            card: smallest(as_it_is),
        }
    }
}
