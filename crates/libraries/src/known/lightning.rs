use crate::{Behaviour, Container, Cure, Flag, Intent, Launcher, Layer, Library, Purpose, Setting, Sign};

pub static LIBRARY: Library = Library {
    name: "Lightning",
    layer: Layer::Application,
    packages: &["lightning", "pytorch_lightning"],
    launchers: &[Launcher::Subcommand("fabric", "run")],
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
    flags: &[(Flag::TrainerOptimizes, "_automatic_optimization")],
    settings: &[
        (Setting::TrainBatch, "batch_size"),
        (Setting::Accumulation, "accumulate_grad_batches"),
        (Setting::Bfloat16Autocast, "give Trainer `precision=\"bf16-mixed\"`"),
        (Setting::Float16Autocast, "give Trainer `precision=\"16-mixed\"`"),
        (Setting::Bfloat16Weights, "give Trainer `precision=\"bf16-true\"`"),
        (Setting::Float16Weights, "give Trainer `precision=\"16-true\"`"),
        (
            Setting::ClearGradients,
            "override LightningModule.optimizer_step, and call `optimizer.zero_grad()` after the inherited method",
        ),
        (
            Setting::FusedOptimizerCaveat,
            "or `foreach=False`, if Trainer clips gradients under mixed precision",
        ),
        (Setting::BucketView, "give Trainer `strategy=DDPStrategy(gradient_as_bucket_view=True)`"),
        (Setting::OffloadShards, "give FSDPStrategy `cpu_offload=True`"),
        (Setting::ShardModel, "give Trainer `strategy=FSDPStrategy(auto_wrap_policy={{blocks}})`"),
    ],
    containers: CONTAINERS,
    calls: &[
        (&["lightning", "lightning.pytorch", "pytorch_lightning"], "Trainer", Behaviour::Object),
        (
            &["lightning.*()", "lightning.pytorch.*()", "pytorch_lightning.*()"],
            "fit predict test validate",
            Behaviour::Runs,
        ),
        (
            &["lightning.*()", "lightning.pytorch.*()", "pytorch_lightning.*()"],
            "log log_dict",
            Behaviour::Reads,
        ),
    ],
    ..Library::EMPTY
};

/// The classes whose hooks a trainer calls.
pub const HOOK_CLASSES: [&str; 2] = ["LightningModule", "Callback"];
/// The hooks that run for each batch, and the one that ends their epoch.
pub const EPOCH_HOOKS: [([&str; 2], &str); 3] = [
    (["training_step", "on_train_batch_end"], "on_train_epoch_end"),
    (["validation_step", "on_validation_batch_end"], "on_validation_epoch_end"),
    (["test_step", "on_test_batch_end"], "on_test_epoch_end"),
];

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

/// The arguments and values that edits write or look for.
pub mod names {
    pub const PRECISION: &str = "precision";
    pub const BFLOAT16_AUTOCAST: &str = "bf16-mixed";
    pub const FLOAT16_AUTOCAST: &str = "16-mixed";
    pub const BFLOAT16_WEIGHTS: &str = "bf16-true";
    pub const FLOAT16_WEIGHTS: &str = "16-true";
    pub const TRAINING_LOADER: &str = "train_dataloaders";
    /// Arguments of Lightning's `Trainer` that count batches, where they are whole numbers.
    pub const COUNTING_BATCHES: [&str; 2] = ["limit_train_batches", "val_check_interval"];
}
