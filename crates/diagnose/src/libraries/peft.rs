use super::table::{Cure, Known, Sign};

pub const HOLDERS: &[Known] = &[Known {
    signs: &[
        Sign::Frame("peft/", "load_adapter"),
        Sign::Frame("peft/", "add_adapter"),
        Sign::Frame("peft.py", "load_adapter"),
    ],
    cure: Some(Cure {
        holder: "the model's adapters",
        fix: "an adapter stays loaded when another is set: call delete_adapter(name) on the model once it has served",
        calls: &["load_adapter", "add_adapter"],
        ..Cure::PLAIN
    }),
}];
