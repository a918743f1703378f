//! One request is larger than the whole GPU.
//!
//! No amount of freeing helps. It is nearly always a shape that was not meant, such as `[N, 1]` minus
//! `[N]` broadcasting to `[N, N]`, or a matrix of all pairs that has to be computed in pieces.
//!
//! ```python
//! error = prediction - target              # [N, 1] - [N] is [N, N]
//! error = prediction.squeeze(1) - target
//! ```

use vramscope_capacity::{ATTENTION, LOGITS};
use vramscope_report::{Bytes, Finding, Kind};

use super::oom_capacity::Advice;
use crate::case::Case;
use crate::scene::Scene;

/// `whole` is all that the GPU could give the process.
pub fn finding(case: &Case, scene: &Scene, whole: Option<u64>) -> Finding {
    let limit = whole.filter(|&whole| scene.requested > whole).or(scene.cap).unwrap_or(0);
    let why = format!(
        " asking for {} at once, where {} can give it {} in all",
        Bytes(scene.requested),
        scene.device,
        Bytes(limit)
    );
    let mut finding = scene.finding(case, Kind::OomGiantRequest, &why, scene.requested);
    if let Some(library) = &scene.failure.oom.library {
        let fix = format!(
            "{library} asked for this itself, and not for a tensor: use a larger GPU, or a smaller input if this line has one"
        );
        return Finding { fix: Some(fix), ..finding };
    }
    let refused = scene.analysis.refused().filter(|part| part.shape.is_some());
    finding.details.extend(refused.iter().map(|part| format!("the request was for {part}")));
    let check =
        "check the shapes on this line: an unintended broadcast, such as [N, 1] with [N], makes N x N";
    // An attention matrix or a row of logits for each token is no accident.
    let is_meant = refused.is_some_and(|part| matches!(part.name.as_deref(), Some(ATTENTION | LOGITS)));
    let advice =
        scene.analysis.plan(scene.room()).map(|_| Advice::new(scene, &scene.analysis.savings(), &[]).fix);
    finding.fix = Some(match advice {
        Some(advice) if is_meant => advice,
        Some(advice) => format!("{check}. If the size is meant, compute it in chunks, or {advice}"),
        None => format!(
            "{check}. If the size is meant, compute it in chunks (for attention, with scaled_dot_product_attention)"
        ),
    });
    finding
}
