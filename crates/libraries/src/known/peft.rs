use crate::{Container, Cure, InLogs, Library, Purpose, Setting, Sign};

pub static LIBRARY: Library = Library {
    name: "PEFT",
    packages: &["peft"],
    landmark: Some("peft/peft_model.py"),
    frames: &[
        ("peft/tuners/tuners_utils.py", "inject_adapter", Purpose::Build),
        ("peft/", "forward", Purpose::Forward),
        ("peft/", "prepare_model_for_kbit_training", Purpose::QuantisedPreparation),
    ],
    settings: &[(
        Setting::Adapters,
        "`model = peft.get_peft_model(model, peft.LoraConfig(target_modules=\"all-linear\"{arguments}))`",
    )],
    containers: CONTAINERS,
    logs: InLogs {
        remedies: &[(
            &[Purpose::QuantisedPreparation],
            "prepare_model_for_kbit_training casts every weight that is not quantised to float32: \
                 leave it out, and call the model's gradient_checkpointing_enable() and \
                 enable_input_require_grads() yourself",
        )],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};

const CONTAINERS: &[Container] = &[Container {
    signs: &[
        Sign::Frame("peft/", "load_adapter"),
        Sign::Frame("peft/", "add_adapter"),
        Sign::Frame("transformers/integrations/peft.py", "load_adapter"),
    ],
    cure: Some(Cure {
        holder: "the model's adapters",
        fix: "an adapter stays loaded when another is set: call delete_adapter(name) on the model once it has served",
        calls: &["load_adapter", "add_adapter"],
        ..Cure::PLAIN
    }),
}];
