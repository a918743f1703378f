//! An autoencoder's own switches, by which it works on one sample at a time, or on one tile of a sample.

use std::rc::Rc;

use vramscope_libraries::Flag;

use super::{Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Fraction, Step, Tensor, tensors};

/// A batch of images has this many dimensions, and a batch of videos has one more.
const IMAGE_RANK: usize = 4;
/// Tiles overlap by a quarter of each side, so the work grows by this much.
const OVERLAP: f64 = 16.0 / 9.0;
/// diffusers blends each of a tile's two seams in a Python loop, with a turn for each row of the overlap.
const BLENDED_ROWS_PER_SIDE: f64 = 2.0 / 4.0;
const LAUNCHES_PER_BLENDED_ROW: f64 = 3.0;

#[derive(Clone, Debug, PartialEq)]
pub struct SlicedDecoding {
    pub module: ModuleId,
    pub tiles: bool,
    /// There is a batch to slice. With `tiles`, both switches are then meant.
    pub slices: bool,
    /// The share of one picture that a tile covers.
    tile: Fraction,
    /// The operators that blend one tile with its neighbours.
    blending: f64,
}

impl Replay for SlicedDecoding {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let modules = &job.model.modules;
        let mut degrees = Vec::new();
        for module in (0..modules.len()).filter(|&id| modules[id].flag(Flag::DecodesInSlices).is_some()) {
            let own = || tensors(steps).filter(move |tensor| is_made_by(job, tensor, module));
            // With gradients on, every slice's activations would be kept.
            let Some((batch, height, width)) = largest_images(own()).filter(|_| !own().any(Tensor::is_saved))
            else {
                continue;
            };
            let is_off = |flag| modules[module].flag(flag) == Some(false);
            let slices = batch > 1 && is_off(Flag::DecodesInSlices);
            let whole =
                SlicedDecoding { module, tiles: false, slices, tile: Fraction::one_in(1), blending: 0.0 };
            degrees.extend(slices.then(|| whole.clone()));
            if let Some(side) = modules[module].tile_side().filter(|_| is_off(Flag::DecodesInTiles)) {
                let tile = Fraction { times: side.min(height) * side.min(width), over: height * width };
                degrees.extend((tile.times < tile.over).then_some(SlicedDecoding {
                    tiles: true,
                    tile,
                    blending: side as f64 * BLENDED_ROWS_PER_SIDE * LAUNCHES_PER_BLENDED_ROW,
                    ..whole
                }));
            }
        }
        degrees
    }

    fn name(&self) -> &'static str {
        if self.tiles { "tiled-decoding" } else { "sliced-decoding" }
    }

    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        let is_own = |tensor: &Tensor| is_made_by(job, tensor, self.module);
        let (mut results, tile) = (Vec::new(), self.tile);
        for call in step.tensors.chunk_by_mut(|one, next| is_own(one) == is_own(next)) {
            let Some((batch, ..)) = largest_images(call.iter().filter(|tensor| is_own(tensor))) else {
                continue;
            };
            let parts = if self.slices { batch } else { 1 };
            // The pieces of the result pile up until they are joined.
            let (start, end) = (call[0].born, call[call.len() - 1].born);
            let left = call.iter().filter(|tensor| tensor.per_sample && tensor.died > end.after_next_event());
            let result = left.rev().find(|tensor| pixels(tensor).is_some());
            let pieces = parts as f64 * tile.over as f64 / tile.times as f64;
            results.extend(result.map(|result| {
                let mut joined = result.living(start..result.died);
                joined.work.launches += pieces * OVERLAP * self.blending;
                joined
            }));
            for tensor in call.iter_mut().filter(|tensor| tensor.per_sample) {
                tensor.bytes = tile.of(tensor.bytes) / parts;
                tensor.work.runs *= pieces;
                if self.tiles {
                    tensor.dims = of_tile(&tensor.dims, tile);
                    tensor.work.repeat(OVERLAP);
                }
            }
        }
        step.add(results);
    }

    fn results(&self) -> Results {
        if self.tiles { Results::Changed(Difference::Tiles) } else { Results::Kept }
    }

    fn may_be_slower_than_replayed(&self) -> bool {
        self.tiles
    }

    fn effort(&self) -> Effort {
        Effort::FLIP_A_SWITCH
    }

    fn subject(&self) -> usize {
        self.module
    }
}

/// The time depends only on the number of a tile's elements, so the whole share is taken from the last dimension.
fn of_tile(dims: &[u64], tile: Fraction) -> Rc<[u64]> {
    let Some((&last, others)) = dims.split_last() else { return Rc::default() };
    others.iter().copied().chain([tile.of(last).max(1)]).collect()
}

fn is_made_by(job: &Job, tensor: &Tensor, module: ModuleId) -> bool {
    tensor.is_forward() && tensor.module.is_some_and(|id| job.model.lineage(id).any(|outer| outer == module))
}

fn largest_images<'s, 'a: 's>(tensors: impl Iterator<Item = &'s Tensor<'a>>) -> Option<(u64, u64, u64)> {
    let results = tensors.filter(|tensor| tensor.operator.is_convolution()).filter_map(pixels);
    results.max_by_key(|&(_, height, width)| height * width)
}

/// The batch, height and width of images or videos.
fn pixels(tensor: &Tensor) -> Option<(u64, u64, u64)> {
    match *tensor.dims {
        [batch, .., height, width] if tensor.dims.len() >= IMAGE_RANK && tensor.per_sample => {
            Some((batch, height, width))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operators::Operator;
    use crate::testing::{Pipeline, peak_with, slowdown_with};

    #[test]
    fn slices_keep_the_results_and_tiles_go_further() {
        let (job, steps) = Pipeline { is_librarys: true, ..Pipeline::default() }.build();
        let degrees = SlicedDecoding::find(&job, &steps);
        let found: Vec<_> = degrees.iter().map(|it| (it.results(), peak_with(it, &job, &steps))).collect();
        // With tiles the denoiser's turn is the fullest.
        assert_eq!(found, [(Results::Kept, 40.0), (Results::Changed(Difference::Tiles), 36.0)]);
    }

    #[test]
    fn tiles_do_not_make_group_norm_faster() {
        let (job, mut steps) = Pipeline { is_librarys: true, ..Pipeline::default() }.build();
        let convolutions = steps[0].tensors.iter().filter(|tensor| tensor.operator.is_convolution());
        let norm = |it: &Tensor<'static>| Tensor {
            operator: Operator::named("group_norm"),
            ..it.living(it.born..it.died)
        };
        let norms: Vec<Tensor> = convolutions.flat_map(|it| vec![norm(it); 100]).collect();
        steps[0].add(norms);
        let tiled = SlicedDecoding::find(&job, &steps).pop().unwrap();
        assert!(slowdown_with(&tiled, &job, &steps) > OVERLAP);
    }
}
