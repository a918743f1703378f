//! The types that a job keeps its weights in, and computes in.

use std::collections::BTreeMap;

use vramscope_report::Role;
use vramscope_wire::operation::Dtype;

use crate::step::{Step, Tensor, tensors};

/// The type of most of the weights' bytes.
pub fn weights_dtype(steps: &[Step]) -> Option<Dtype> {
    let mut bytes = BTreeMap::<Dtype, u64>::new();
    for weight in tensors(steps).filter(|tensor| tensor.is_weight()) {
        if let Some(dtype) = weight.dtype {
            *bytes.entry(dtype).or_default() += weight.bytes;
        }
    }
    bytes.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(dtype, _)| dtype)
}

pub fn has_float32_weights(steps: &[Step]) -> bool {
    weights_dtype(steps) == Some(Dtype::FLOAT32)
}

pub fn computes_in_half(steps: &[Step]) -> bool {
    let is_half_product =
        |t: &Tensor| t.is_forward() && t.operator.is_product() && t.dtype.is_some_and(Dtype::is_half);
    tensors(steps).any(|tensor| tensor.operator.is_autocast || is_half_product(tensor))
}

/// A tensor of unknown type is taken for float32. A workspace has no type.
pub fn is_float32(tensor: &Tensor) -> bool {
    tensor.dtype.map_or(tensor.role != Role::Workspace, |dtype| dtype == Dtype::FLOAT32)
}
