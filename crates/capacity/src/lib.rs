//! What fills a device, what a failed step was heading for, and what each change to the job would save.
//!
//! The ledger keeps the lifetimes of the tensors in a process's fullest steps. A remedy rewrites those
//! lifetimes as its change would, and the peak is then found again, since it moves and savings do not add.

mod job;
mod labels;
mod model;
mod operators;
mod parts;
mod projection;
mod read;
mod remedies;
mod step;
mod words;

use vramscope_ledger::{Failure, Ledger, Process};
use vramscope_report::{Capacity, Part};

use crate::job::Job;
pub use crate::parts::{ATTENTION, LOGITS};
pub use crate::projection::Projected;
pub use crate::remedies::{Plan, Saving};
use crate::step::Step;

/// One process's tensors on one device.
pub struct Analysis<'a> {
    job: Job<'a>,
    /// The steps as they ran, or after a failure as they would have run.
    steps: Vec<Step<'a>>,
    /// The live tensors at the peak that the process did reach.
    peak_parts: Vec<Part>,
    /// What was added to a failed step.
    pub projected: Projected,
}

impl<'a> Analysis<'a> {
    /// `heap` is an index among the process's heaps. `failure` is its latest, if that is to be projected from.
    pub fn new(ledger: &'a Ledger, process: &'a Process, heap: usize, failure: Option<&Failure>) -> Self {
        let mut job = Job::new(ledger, process, heap);
        let mut steps: Vec<Step> = process.windows(heap).iter().map(|w| read::step(&job, w, None)).collect();
        let peak_parts = steps
            .iter()
            .max_by_key(|step| step.peak().bytes)
            .map_or(Vec::new(), |fullest| parts::of(&job, fullest, process.heaps[heap].peak));
        // Half a step cannot be replayed, and a whole one does the same work.
        if steps.iter().any(|step| step.backward.is_some() && !step.is_cut) {
            steps.retain(|step| step.backward.is_none() || !step.is_cut);
        }
        let mut projected = Projected::default();
        if let Some((failure, window)) = failure.zip(job.heap.tape.failed.as_ref()) {
            steps.retain(|step| step.start < window.start);
            let failed = read::step(&job, window, Some(failure));
            (steps, projected) = projection::complete(&job, failed, steps);
        }
        job.learn_from(&steps);
        Analysis { job, steps, peak_parts, projected }
    }

    /// The peak of live tensors that the job was heading for.
    pub fn needs(&self) -> u64 {
        step::highest(&self.steps).max(self.job.heap.peak)
    }

    /// How much more than was live at the failure the job would have needed from there on.
    pub fn still_to_come(&self) -> u64 {
        let live = self.job.heap.tape.failed.as_ref().map_or(0, |window| window.live);
        step::highest(&self.steps[..self.projected.steps]).saturating_sub(live)
    }

    /// The tensor that the allocator refused.
    pub fn refused(&self) -> Option<Part> {
        let tensor = self.steps.first().filter(|_| self.projected.steps > 0)?.tensors.last()?;
        parts::of(&self.job, &Step { tensors: vec![tensor.clone()], ..Step::default() }, 0).pop()
    }

    /// What would be live at the peak.
    pub fn needed_parts(&self) -> Vec<Part> {
        let fullest = self.steps.iter().max_by_key(|step| step.peak().bytes);
        fullest.map_or(Vec::new(), |step| parts::of(&self.job, step, step.peak().bytes))
    }

    /// Whether the steps have a backward pass, or would have had.
    pub fn trains(&self) -> bool {
        self.job.trains
    }

    /// The changes that are worth making singly, those that keep the results first.
    pub fn savings(&self) -> Vec<Saving> {
        remedies::singly(&self.job, &self.steps, self.needs())
    }

    /// The fewest changes that bring the peak under `room`, keeping the results if they can.
    pub fn plan(&self, room: u64) -> Option<Plan> {
        remedies::plan(&self.job, &self.steps, room)
    }

    pub fn already_on(&self) -> Vec<String> {
        remedies::already_on(&self.job, &self.steps)
    }

    pub fn report(&self) -> Capacity {
        Capacity {
            needs_allocated_bytes: Some(self.needs()),
            peak_parts: self.peak_parts.clone(),
            remedies: self.savings().into_iter().map(|saving| saving.remedy).collect(),
            already_on: self.already_on(),
        }
    }
}
