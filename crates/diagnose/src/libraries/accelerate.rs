use super::table::{Cure, Known, Sign};

pub const HOLDERS: &[Known] = &[Known {
    signs: &[
        Sign::Items("Accelerator", "_models"),
        Sign::Items("Accelerator", "_optimizers"),
        Sign::Items("Accelerator", "_schedulers"),
    ],
    cure: Some(Cure {
        holder: "the models and optimizers that {name} has prepared",
        fix: "an Accelerator keeps all that it prepares: call {name}.free_memory() when a model is done with",
        calls: &["prepare", "prepare_model"],
        ..Cure::PLAIN
    }),
}];
