//! Makes writes fail, with Landlock. It needs no privilege, so it works in most containers.

use std::path::PathBuf;
use std::{env, fs};

use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules};

use crate::Scratch;

pub fn enter(kept: &[PathBuf], scratch: &Scratch) -> anyhow::Result<()> {
    let writes = AccessFs::from_write(ABI::V3);
    // Terminals, and the shared memory of data loaders, are under /dev.
    let writable = kept.iter().cloned().chain(["/dev", "/proc"].map(PathBuf::from));
    let rules = Ruleset::default().handle_access(writes)?.create()?;
    let status = rules.add_rules(path_beneath_rules(writable, writes))?.restrict_self()?;
    anyhow::ensure!(status.ruleset != RulesetStatus::NotEnforced, "Landlock is not enabled");
    let temporary = scratch.shared().join("tmp");
    fs::create_dir(&temporary)?;
    // SAFETY: the process has one thread.
    unsafe { env::set_var("TMPDIR", temporary) };
    Ok(())
}
