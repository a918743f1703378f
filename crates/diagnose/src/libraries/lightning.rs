use super::table::{Cure, Known, Purpose, Sign};

pub const HOLDERS: &[Known] = &[Known {
    signs: &[Sign::Attribute("_PredictionLoop", "_predictions")],
    cure: Some(Cure {
        holder: "the predictions that Lightning gathers",
        fix: "return less from predict_step, or call predict(..., return_predictions=False) and write each batch out \
              with a BasePredictionWriter",
        calls: &["predict"],
        purpose: Purpose::Requested,
        ..Cure::PLAIN
    }),
}];
