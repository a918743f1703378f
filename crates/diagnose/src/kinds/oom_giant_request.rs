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

use super::Evidence;
use crate::case::Case;
use crate::finding::Finding;
use crate::scene::Scene;

pub struct OomGiantRequest<'a> {
    pub scene: Rc<Scene<'a>>,
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let evidence = Evidence::OomGiantRequest(OomGiantRequest { scene: scene.clone() });
    Finding::of_failure(case, scene, evidence, scene.requested)
}
