//! What fills a device, what a failed step was heading for, and what each change to the job would save.
//!
//! The ledger keeps the lifetimes of the tensors in a process's fullest steps. A change rewrites those lifetimes,
//! and the peak is then found again, since it moves and savings do not add up. This crate writes no sentence.

mod batch;
mod blocks;
pub mod changes;
mod cost;
pub mod edits;
mod inference;
mod job;
mod labels;
mod model;
mod operators;
mod owners;
mod parts;
mod plan;
mod precision;
mod projection;
mod read;
mod room;
mod route;
mod savings;
pub mod simulated;
mod step;
#[cfg(test)]
mod testing;
mod time;
mod turns;
mod weights;
mod work;

use std::collections::{BTreeMap, BTreeSet};

use vramscope_ledger::{Failure, Ledger, Process};
use vramscope_libraries::Purpose;
use vramscope_report::{Basis, Need, Part};

pub use crate::cost::Cost;
use crate::edits::{Planner, Project};
use crate::job::Job;
pub use crate::model::ModuleId;
pub use crate::plan::Plan;
pub use crate::projection::{Added, Missing, Projection};
use crate::read::Reader;
pub use crate::room::Room;
pub use crate::savings::Saving;
pub use crate::step::Fraction;
use crate::step::Step;

/// One process's tensors on one device.
pub struct Analysis<'a> {
    job: Job<'a>,
    command: &'a [String],
    /// The steps as they ran, or after a failure as they would have run.
    steps: Vec<Step<'a>>,
    /// The peak that the process did reach, and what was live then.
    peak: u64,
    peak_parts: Vec<Part>,
    /// The peak that it was heading for when it failed.
    peak_after_failure: u64,
    projection: Projection,
}

/// All that is known of one process's need of one device.
#[derive(Clone, Debug)]
pub struct Assessment {
    pub need: Need,
    pub room: Option<Room>,
    /// The tensors that make up the need.
    pub parts: Vec<Part>,
    /// The tensors at the peak that the process did reach.
    pub peak_parts: Vec<Part>,
    pub projection: Projection,
    /// The best way to make it fit, if it does not and there is one.
    pub plan: Option<Plan>,
    /// That plan as edits, where it can be written.
    pub edit: Option<edits::Patch>,
    /// The changes that are worth making alone.
    pub remedies: Vec<Plan>,
    pub already_on: Vec<Saving>,
}

impl Assessment {
    /// What the job would need with these changes made.
    pub fn need_with(&self, plan: &Plan) -> Option<Need> {
        let basis = match self.need.basis {
            Basis::Measured | Basis::Projected => Basis::Projected,
            Basis::Incomplete | Basis::LowerBound => Basis::Incomplete,
        };
        Some(room::need(plan.peak?, basis, self.room))
    }
}

impl<'a> Analysis<'a> {
    /// `heap` is an index among the process's heaps. `failure` is its latest, if that is to be projected from.
    pub fn new(ledger: &'a Ledger, process: &'a Process, heap: usize, failure: Option<&Failure>) -> Self {
        let (windows, heap) = (process.windows(heap), &process.heaps[heap]);
        let mut job = Job::new(ledger, process, heap);
        let mut reader = Reader::new(&job, process, heap);
        let mut steps: Vec<Step> = windows.iter().map(|window| reader.step(window, None)).collect();
        let fullest = steps.iter().max_by_key(|step| step.peak().bytes);
        let peak_parts = fullest.map_or(Vec::new(), |step| parts::of(&job, step, heap.peak));
        // Half a step cannot be replayed, and a whole one does the same work.
        if steps.iter().any(|step| step.backward.is_some() && !step.is_cut) {
            steps.retain(|step| step.backward.is_none() || !step.is_cut);
        }
        let (mut projection, mut peak_after_failure) = (Projection::default(), 0);
        if let Some((failure, window)) = failure.zip(heap.tape.failed.as_ref()) {
            steps.retain(|step| step.start < window.start);
            let failed = reader.step(window, Some(failure));
            job.loss_is_unseen = steps.iter().chain([&failed]).all(|step| step.backward.is_none());
            (steps, projection) = projection::complete(&job, failed, steps);
            let reached = step::highest(&steps[..projection.steps]);
            if let Some(peak) = failure.phase.projected_peak.filter(|&peak| peak > reached) {
                projection::add_rest_of_phase(&mut steps[0], peak, &mut projection);
            }
            // The failure's own count leaves out the tensors that a library has put to sleep.
            let to_come = step::highest(&steps[..projection.steps]).saturating_sub(window.live);
            peak_after_failure = failure.live + to_come.max(failure.oom.requested);
        }
        job.trains = steps.iter().any(|step| step.backward.is_some());
        job.operators_are_seen = !job.uses(Purpose::CompiledTraining)
            && step::tensors(&steps).any(|tensor| !tensor.dims.is_empty());
        inference::label(&job, &mut steps);
        job.batch = batch::of_job(&job, &steps);
        for step in &mut steps {
            work::assign(&job, step);
            turns::fold_iterations(&job, step);
        }
        mark_timed(&mut steps, &projection);
        let command = ledger.job.as_ref().map_or(&[][..], |job| &job.command);
        Analysis { job, command, steps, peak: heap.peak, peak_parts, peak_after_failure, projection }
    }

    /// The peak of live tensors that the job was heading for when it failed. An earlier peak may have been higher.
    pub fn peak_after_failure(&self) -> u64 {
        self.peak_after_failure
    }

    /// The peak of live tensors that the whole job needs.
    pub fn tensor_bytes(&self) -> u64 {
        step::highest(&self.steps).max(self.peak).max(self.peak_after_failure)
    }

    pub fn projection(&self) -> &Projection {
        &self.projection
    }

    /// The tensor that the allocator refused.
    pub fn refused(&self) -> Option<Part> {
        let tensor = self.steps.first().filter(|_| self.projection.steps > 0)?.tensors.last()?;
        parts::of(&self.job, &Step { tensors: vec![tensor.clone()], ..Step::default() }, 0).pop()
    }

    pub fn planner(&self) -> Planner<'_, 'a> {
        Planner::new(&self.job, &self.steps)
    }

    /// With `room`, it also looks for the changes that make the job fit.
    pub fn assess(&self, room: Option<Room>) -> Assessment {
        let has_failed = self.peak_after_failure > 0;
        let tensors = self.tensor_bytes();
        let basis = match (self.projection.added.is_empty(), self.projection.missing.is_empty()) {
            _ if !has_failed => Basis::Measured,
            (_, true) => Basis::Projected,
            (true, false) => Basis::LowerBound,
            (false, false) => Basis::Incomplete,
        };
        let parts = match self.steps.iter().max_by_key(|step| step.peak().bytes) {
            Some(fullest) if has_failed => parts::of(&self.job, fullest, tensors),
            _ => self.peak_parts.clone(),
        };
        let mut planner = self.planner();
        let lacks_room = |room: &Room| has_failed || tensors > room.with_slack();
        let (plan, edited) = room
            .filter(lacks_room)
            .and_then(|room| planner.best(&Project::new(self.job.code, self.command.into()), room, tensors))
            .unzip();
        Assessment {
            need: room::need(tensors, basis, room),
            room,
            parts,
            peak_parts: self.peak_parts.clone(),
            projection: self.projection.clone(),
            remedies: planner.singly(tensors),
            plan,
            edit: edited.flatten(),
            already_on: savings::already_on(&self.job, &self.steps),
        }
    }
}

/// Chooses the steps whose time stands for the job's. In training that is the latest one, since the first has the
/// setup in it. Otherwise the steps are parts of one run, and all count.
fn mark_timed(steps: &mut [Step], projection: &Projection) {
    // A failed step is followed by its completed copy.
    let steps = &mut steps[usize::from(projection.steps > 1)..];
    match steps.iter_mut().filter(|step| step.backward.is_some()).max_by_key(|step| step.start) {
        Some(latest) => latest.is_timed = true,
        None => steps.iter_mut().for_each(|step| step.is_timed = true),
    }
}

/// For each site of a heap, the names and classes of the modules whose tensors it makes.
pub fn modules_by_site(process: &Process, heap: usize) -> BTreeMap<u32, BTreeSet<String>> {
    let model = model::Model::new(process);
    let owners = model.owners();
    let mut pairs = BTreeSet::new();
    for life in process.windows(heap).iter().flat_map(|window| &window.lives) {
        let forward = process.operations.get(life.origin).and_then(|operation| operation.forward);
        let caller = process.operations.module_of(forward.map_or(life.origin, |(origin, _)| origin));
        let module = owners.get(&life.born).copied().or(caller.map(|id| id as usize));
        pairs.extend(module.map(|module| (life.site, module)));
    }
    let mut names = BTreeMap::<u32, BTreeSet<String>>::new();
    for (site, module) in pairs {
        let classes = model.lineage(module).map(|outer| model.modules[outer].class.to_owned());
        names.entry(site).or_default().extend(classes.chain([model.folded_name(module)]));
    }
    names
}
