//! Selects a GPU with `set_device`, in place of a `CUDA_VISIBLE_DEVICES` that came too late to be read.

use vramscope_source::{Form, Node};

use super::{Patch, Unproved};
use crate::case::Case;

/// `setting` is the statement that gives the variable one GPU's number.
pub fn in_place_of<'a>(case: &'a Case, setting: Node<'a>) -> Option<Patch<'a>> {
    let (_, value) = setting.assignment()?;
    let torch = setting.name_of_package("torch")?;
    // `cuda:0` would still be the first GPU of all.
    if case.sources.values().any(|source| !source.strings_with("cuda:").is_empty()) {
        return None;
    }
    let number = match value.form() {
        Form::Call(call) if call.name() == Some("str") => *call.arguments().first()?,
        _ => value,
    };
    let change = setting.replace(format!("{torch}.cuda.set_device(int({}))", number.text()));
    Patch::new(vec![(setting, change)], Err(Unproved::ChangesDevice))
}
