//! Which of a table's processes count.

use vramscope_import::text::{Smi, SmiProcess};

/// The processes that compute, with what they hold. A row of 0 MiB is a mapping of a peer, not a context.
pub(super) fn working(table: &Smi) -> impl Iterator<Item = (&SmiProcess, u64)> {
    let is_server =
        |process: &SmiProcess| process.name.as_ref().is_some_and(|name| name.ends_with("mps-server"));
    let computing = table.processes().iter().filter(move |process| process.computes && !is_server(process));
    computing.filter_map(|process| Some((process, process.bytes.filter(|&bytes| bytes > 0)?)))
}
