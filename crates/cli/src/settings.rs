//! Reads the files that hold a job's settings, so that an edit can change a value where the user set it.

use std::fs;

use vramscope_capacity::edits::settings_to_read;
use vramscope_ledger::Ledger;
use vramscope_source::Source;

/// A larger file is data, and not settings.
const MOST_BYTES: u64 = 1 << 20;

/// Only a job that may be too large has a use for them. A relative path starts from the current folder.
pub fn read_into(ledger: &mut Ledger) {
    let has_failed = ledger.processes.iter().any(|process| !process.failures.is_empty());
    let Some(job) = ledger.job.as_ref().filter(|job| job.is_simulated || has_failed) else { return };
    for name in settings_to_read(&ledger.code, &job.command) {
        if let Ok(path) = fs::canonicalize(name)
            && fs::metadata(&path).is_ok_and(|it| it.is_file() && it.len() <= MOST_BYTES)
            && let Ok(bytes) = fs::read(&path)
        {
            ledger.code.settings.insert(path.to_string_lossy().into(), Source::decode(&bytes));
        }
    }
}
