//! One request is larger than the whole GPU.
//!
//! No amount of freeing helps. It is nearly always a shape that was not meant, such as `[N, 1]` minus
//! `[N]` broadcasting to `[N, N]`, or a matrix of all pairs that has to be computed in pieces.
//!
//! ```python
//! error = prediction - target              # [N, 1] - [N] is [N, N]
//! error = prediction.squeeze(1) - target
//! ```

use std::rc::Rc;

use vramscope_report::{Part, PartKind};

use super::Evidence;
use crate::case::Case;
use crate::finding::Finding;
use crate::scene::Scene;

pub struct OomGiantRequest<'a> {
    pub scene: Rc<Scene<'a>>,
    /// The tensor that was asked for, if its shape is known.
    pub refused: Option<Part>,
    /// An attention matrix, or a row of logits for each token, is no accident.
    pub is_meant: bool,
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let refused = scene.analysis.refused().filter(|part| part.shape.is_some());
    let is_meant =
        matches!(refused.as_ref().and_then(|part| part.name), Some(PartKind::Attention | PartKind::Logits));
    let evidence = Evidence::OomGiantRequest(OomGiantRequest { scene: scene.clone(), refused, is_meant });
    Finding::of_failure(case, scene, evidence, scene.requested)
}
