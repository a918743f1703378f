//! Has a library's object drop what it has gathered, once that has been read. Later reads then cover less, so the
//! edit is never safe.

use super::{Patch, Unproved};
use crate::case::Case;

/// Puts `name.reset()` after the one statement that calls `name.read()`, by the library's names for the two.
pub fn after_read<'a>(case: &'a Case, name: &str, (read, reset): (&str, &str)) -> Option<Patch<'a>> {
    let reads = case.calls(read).into_iter().filter_map(|call| call.receiver());
    let [object] = reads.filter(|it| it.last_name() == Some(name)).collect::<Vec<_>>()[..] else {
        return None;
    };
    let statement = object.statement().filter(|it| it.is_simple() && !it.text().starts_with("return"))?;
    let change = statement.insert_after(&format!("{}.{reset}()", object.text()))?;
    Patch::new(vec![(statement, change)], Err(Unproved::ForgetsEarlier))
}
