//! Attention by a fused kernel, which never writes out its matrix.

use vramscope_libraries::{Flag, Library, Purpose};

use super::{Effort, Replay, Results};
use crate::blocks;
use crate::job::Job;
use crate::step::{Label, Step, Tensor, tensors};

/// Why the matrix is written out.
#[derive(Clone, Debug, PartialEq)]
pub enum EfficientAttention {
    /// The user's own call of the fused operator has inputs that no fused kernel takes.
    NoKernelFits,
    /// PyTorch's attention layer is asked for its weights.
    WeightsAreReturned,
    /// A library's model has a switch for it, which is off.
    SwitchIsOff(&'static Library),
    /// The user's own code computes it.
    WrittenByHand,
}

impl Replay for EfficientAttention {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let matrices = tensors(steps).filter(|tensor| tensor.is(Label::Attention) && tensor.is_forward());
        let Some(matrix) = matrices.max_by_key(|matrix| matrix.bytes) else { return Vec::new() };
        let change = if matrix.operator.is_unfused_attention {
            // Where a library makes that call, the user has nothing left to switch on.
            matrix.route.ends_in_users_code.then_some(Self::NoKernelFits)
        } else if matrix.route.passes(Purpose::MultiheadAttention) {
            Some(Self::WeightsAreReturned)
        } else if matrix.route.passes(Purpose::Model) && !matrix.route.ends_in_users_code {
            matrix
                .module
                .and_then(|id| job.model.supporter(id, Flag::SupportsFusedAttention))
                .map(Self::SwitchIsOff)
        } else {
            Some(Self::WrittenByHand)
        };
        change.into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "efficient-attention"
    }

    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        // A bias that all the blocks share, as T5's is, becomes the fused kernel's mask.
        let calls = blocks::calls(job, step);
        for (call, next) in calls.iter().zip(calls.iter().skip(1)) {
            let is_shared = |t: &&mut Tensor| !t.is_saved() && t.operator.name == "add" && t.died > next.end;
            step.tensors[call.tensors.clone()]
                .iter_mut()
                .filter(is_shared)
                .for_each(|bias| bias.label = None);
        }
        step.tensors.retain(|tensor| !tensor.is(Label::Attention));
    }

    fn results(&self) -> Results {
        Results::Kept
    }

    fn effort(&self) -> Effort {
        Effort::FLIP_A_SWITCH
    }

    fn mends_mistake(&self) -> bool {
        matches!(self, Self::NoKernelFits | Self::WeightsAreReturned)
    }
}

#[cfg(test)]
mod tests {
    use vramscope_libraries::transformers;

    use super::*;
    use crate::route::Route;
    use crate::testing::{Network, only, peak_with, tensor};

    fn attending(network: Network, purposes: &[Purpose]) -> (Job<'static>, Vec<Step<'static>>) {
        let (job, mut steps) = network.build();
        let route = Route { all: purposes.iter().copied().collect(), ..Route::default() };
        let (label, module) = (Some(Label::Attention), Some(network.layer(3)));
        steps[0].add([Tensor { label, module, route, ..tensor("softmax", &[20, 512, 512], 131, 300) }]);
        (job, steps)
    }

    #[test]
    fn the_matrix_goes() {
        let (job, steps) = attending(Network::default(), &[]);
        let change = only::<EfficientAttention>(&job, &steps);
        assert_eq!((peak_with(&change, &job, &steps), change), (52.0, EfficientAttention::WrittenByHand));
    }

    #[test]
    fn a_librarys_model_must_declare_that_it_has_the_switch() {
        let found = |root_flags| {
            let network =
                Network { defined_in: "transformers.models.some", root_flags, ..Network::default() };
            let (job, steps) = attending(network, &[Purpose::Model]);
            EfficientAttention::find(&job, &steps)
        };
        let switch = EfficientAttention::SwitchIsOff(&transformers::LIBRARY);
        assert_eq!(found(&[(Flag::SupportsFusedAttention, true)]), [switch]);
        assert_eq!(found(&[(Flag::SupportsFusedAttention, false)]), []);
        assert_eq!(found(&[]), []);
    }
}
