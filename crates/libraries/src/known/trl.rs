use crate::{Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "TRL",
    packages: &["trl"],
    frames: &[
        ("trl/trainer/sft_trainer.py", "", Purpose::CanOffloadActivations),
        ("trl/trainer/dpo_trainer.py", "", Purpose::CanOffloadActivations),
        ("trl/trainer/kto_trainer.py", "", Purpose::CanOffloadActivations),
        ("trl/trainer/reward_trainer.py", "", Purpose::CanOffloadActivations),
    ],
    settings: &[(Setting::OffloadActivations, "set `activation_offloading=True` in the trainer's config")],
    ..Library::EMPTY
};

/// The arguments and values that edits write or look for.
pub mod names {
    pub const OFFLOAD_ACTIVATIONS: &str = "activation_offloading";
}
