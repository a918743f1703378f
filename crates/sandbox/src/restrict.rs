//! Limits that the kernel enforces by itself, whatever the tracer does.

use std::fs;
use std::path::{Path, PathBuf};

use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities, set_no_new_privs};

use crate::{Policy, Writes};

/// What root needs to read files, to write in the layer and to manage the job's own processes. Without the other
/// capabilities it cannot make a device, or change routes through netlink.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::IPC_LOCK)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_NICE)
    .union(CapabilitySet::SYS_RESOURCE);

/// Outside the layer, the tracer lets the job open some of what is in these for writing.
const SPECIAL: [&str; 9] = [
    "/dev/full",
    "/dev/null",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/random",
    "/dev/tty",
    "/dev/urandom",
    "/dev/zero",
    "/proc",
];

pub fn apply(policy: &Policy, scratch: &Path) -> anyhow::Result<()> {
    // This also keeps root from regaining its capabilities in `execve`.
    set_no_new_privs(true)?;
    let mut sets = capabilities(None)?;
    sets.effective &= KEPT;
    sets.permitted &= KEPT;
    sets.inheritable &= KEPT;
    set_capabilities(None, sets)?;
    // A limit of 1 also keeps the kernel from passing a dump to a program such as systemd-coredump.
    let maximum = getrlimit(Resource::Core).maximum;
    setrlimit(Resource::Core, Rlimit { current: Some(maximum.unwrap_or(1).min(1)), maximum })?;
    if policy.writes != Writes::Allow {
        confine_writes(policy, scratch)?;
    }
    Ok(())
}

/// Landlock is a second wall. Where a kernel or a container lacks it, this does nothing.
fn confine_writes(policy: &Policy, scratch: &Path) -> anyhow::Result<RulesetStatus> {
    let allowed = policy.exceptions.iter().filter(|(_, writes)| *writes == Writes::Allow);
    let streams =
        ["/proc/self/fd/1", "/proc/self/fd/2"].into_iter().filter_map(|link| fs::canonicalize(link).ok());
    let writable = allowed.map(|(place, _)| place.clone()).chain(streams).chain(SPECIAL.map(PathBuf::from));
    let access = AccessFs::from_write(ABI::V3);
    let rules = Ruleset::default().handle_access(access)?.create()?;
    let rules = rules.add_rules(path_beneath_rules(writable.chain([scratch.into()]), access))?;
    Ok(rules.restrict_self()?.ruleset)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Network;

    #[test]
    fn landlock_leaves_only_the_scratch_folder_writable() {
        let (scratch, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let policy = Policy { writes: Writes::Discard, exceptions: Vec::new(), network: Network::Deny };
        // Landlock binds only the thread that asks.
        std::thread::scope(|threads| {
            threads.spawn(|| {
                let is_enforced =
                    confine_writes(&policy, scratch.path()).unwrap() != RulesetStatus::NotEnforced;
                assert!(fs::write(scratch.path().join("file"), "").is_ok());
                assert_eq!(fs::write(outside.path().join("file"), "").is_err(), is_enforced);
            });
        });
    }
}
