use crate::{Container, Cure, Intent, Layer, Library, Purpose, Sign};

pub static LIBRARY: Library = Library {
    name: "Lightning",
    layer: Layer::Application,
    packages: &["lightning", "pytorch_lightning"],
    landmark: Some("lightning/pytorch/trainer/trainer.py"),
    frames: &[
        ("lightning/pytorch/", "", Purpose::Trainer),
        ("pytorch_lightning/", "", Purpose::Trainer),
        ("lightning/pytorch/loops/evaluation_loop.py", "", Purpose::Evaluation),
        ("lightning/pytorch/loops/prediction_loop.py", "", Purpose::Evaluation),
        ("pytorch_lightning/loops/evaluation_loop.py", "", Purpose::Evaluation),
        ("pytorch_lightning/loops/prediction_loop.py", "", Purpose::Evaluation),
        ("lightning/pytorch/loops/optimization/", "closure", Purpose::Closure),
        ("pytorch_lightning/loops/optimization/", "closure", Purpose::Closure),
    ],
    module_classes: &["LightningModule"],
    containers: CONTAINERS,
    ..Library::EMPTY
};

const CONTAINERS: &[Container] = &[Container {
    signs: &[Sign::Attribute("_PredictionLoop", "_predictions")],
    cure: Some(Cure {
        holder: "the predictions that Lightning gathers",
        fix: "return less from predict_step, or call predict(..., return_predictions=False) and write each batch out \
              with a BasePredictionWriter",
        calls: &["predict"],
        intent: Intent::Requested,
        ..Cure::PLAIN
    }),
}];
