use super::{Cure, Known, Sign};

pub const HOLDERS: &[Known] = &[Known {
    signs: &[Sign::Items("_models"), Sign::Items("_optimizers"), Sign::Items("_schedulers")],
    cure: Some(Cure {
        holder: "the models and optimizers that {name} has prepared",
        fix: "an Accelerator keeps all that it prepares: call {name}.free_memory() when a model is done with",
        calls: &["prepare", "prepare_model"],
        ..Cure::PLAIN
    }),
}];
