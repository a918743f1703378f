//! What is known of each library: how to recognise its objects, and its own cure for each.

mod accelerate;
mod lightning;
mod peft;
mod python;
mod table;
pub mod torch;
mod torchmetrics;
mod transformers;

use vramscope_ledger::Stack;
use vramscope_wire::census::Path;

pub use self::table::{Cure, Known, Purpose};
use crate::case::Case;

/// The first that matches is taken, so a library comes before those that it builds on.
const TABLES: [&[Known]; 7] = [
    transformers::HOLDERS,
    torchmetrics::HOLDERS,
    lightning::HOLDERS,
    peft::HOLDERS,
    accelerate::HOLDERS,
    torch::HOLDERS,
    python::HOLDERS,
];

pub fn recognise(case: &Case, path: Option<&Path>, allocated: Stack) -> Option<&'static Known> {
    let mut all = TABLES.into_iter().flatten();
    all.find(|known| known.signs.iter().any(|sign| sign.shows(case, path, allocated)))
}
