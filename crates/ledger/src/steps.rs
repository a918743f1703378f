//! Infers how many times a process's main loop has come round.

use std::collections::BTreeMap;

use crate::{Code, Heap, Process, Site};

/// A loop may train only every few iterations. One that does so more seldom is taken for an inner loop.
const MOST_ITERATIONS_PER_BACKWARD: u64 = 8;
/// Below this many passes a step, the difference is a skipped step now and then, as a gradient scaler makes.
const FEWEST_ACCUMULATED: f64 = 1.5;

impl Process {
    /// Whether any line has run a second backward pass. A step with a gradient penalty has two lines that run one.
    pub fn repeats_backward(&self) -> bool {
        self.backward_sites.values().any(|site| site.calls > 1)
    }

    /// By its commonest `backward` call, or else by the outermost lines that allocate all through the run.
    pub fn steps(&self, code: &Code) -> Option<u64> {
        let outermost = self.outermost_recurring(code);
        // An optimizer step needs a pass that writes gradients, and a penalty's `autograd.grad` is none.
        let commonest = self.backward_sites.values().map(|site| (site.accumulates, site.calls)).max();
        let Some((_, calls)) = commonest.filter(|&(_, calls)| calls > 1) else {
            let mut votes = BTreeMap::<u64, usize>::new();
            // In `x + 1` the number becomes tensors too, so such a line allocates several times each iteration.
            let wraps_numbers =
                |site: &Site| site.smallest_block <= 8 && site.largest_block > site.smallest_block;
            outermost
                .iter()
                .filter(|site| !wraps_numbers(site))
                .for_each(|site| *votes.entry(site.allocations).or_default() += 1);
            return votes.into_iter().rev().max_by_key(|&(_, votes)| votes).map(|(count, _)| count);
        };
        // An inner loop's iterations look the same as those that skip training, so a count of steps is trusted over both.
        if self.optimizer_steps > 1 {
            return Some(calls);
        }
        // One operation can allocate several tensors of different sizes each iteration.
        let top_of_loop = outermost
            .iter()
            .min_by_key(|site| site.first_tick)
            .filter(|site| site.smallest_block == site.largest_block)
            .map(|site| site.allocations);
        let is_main_loop = |iterations: &u64| {
            calls >= 8
                && iterations.is_multiple_of(calls)
                && *iterations <= calls * MOST_ITERATIONS_PER_BACKWARD
        };
        Some(top_of_loop.filter(is_main_loop).unwrap_or(calls))
    }

    /// How many backward passes go to each step of its optimizer, where one line's gradients are accumulated.
    pub fn passes_per_optimizer_step(&self) -> Option<f64> {
        let writing = self.backward_sites.values().filter(|site| site.accumulates);
        let share = writing.map(|site| site.calls).max()? as f64 / self.backwards as f64;
        let passes = self.backwards_stepped as f64 / self.optimizer_steps as f64;
        // A longer wait than usual means that its steps are no longer seen.
        let is_regular = self.backwards.saturating_sub(self.backwards_stepped) as f64 <= passes.ceil();
        (is_regular && passes * share >= FEWEST_ACCUMULATED).then_some(passes)
    }

    /// The optimizer step that a backward pass belongs to, where gradients are accumulated. Both count from 1.
    pub fn optimizer_step_of(&self, pass: u64) -> Option<u64> {
        self.passes_per_optimizer_step()?;
        Some(match pass > self.backwards_stepped {
            true => self.optimizer_steps + 1,
            false => pass.saturating_mul(self.optimizer_steps).div_ceil(self.backwards_stepped),
        })
    }

    fn outermost_recurring(&self, code: &Code) -> Vec<&Site> {
        let sites = self.heaps.iter().filter(|heap| Heap::is_tensors(heap)).flat_map(|heap| &heap.sites);
        let recurs = |site: &&Site| {
            !site.in_backward
                && site.allocations >= 3
                && (site.last_tick - site.first_tick) * 3 >= self.clock.ticks
        };
        let by_depth: Vec<(usize, &Site)> =
            sites.filter(recurs).map(|site| (code.places(site.stack).count(), site)).collect();
        let shallowest =
            by_depth.iter().map(|&(depth, _)| depth).filter(|&depth| depth > 0).min().unwrap_or(1);
        by_depth
            .into_iter()
            .filter(|(depth, _)| (shallowest..=shallowest + 1).contains(depth))
            .map(|(_, site)| site)
            .collect()
    }
}
