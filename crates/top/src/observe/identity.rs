//! What /proc says a process is, and who started it.

use std::collections::HashMap;
use std::sync::Arc;

use vramscope_monitor::process::{self, Stat};

use crate::snapshot::ProcessKind;

/// Parents are read one at a time while PIDs are being reused, so a chain could loop.
const MAX_ANCESTORS: usize = 32;
const KTHREADD: u32 = 2;
/// Programs that adopt orphans and start no workers of their own.
const REAPERS: &[&str] =
    &["catatonit", "containerd-shim", "docker-init", "dumb-init", "init", "systemd", "tini", "vramscope"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    pub pid: u32,
    pub short_name: String,
    pub command: Vec<String>,
    pub forked: bool,
    /// Zero if unknown.
    pub start_stack: u64,
    pub start_time: u64,
    pub zombie: bool,
    pub lasting: Arc<Lasting>,
    pub parent: Option<Arc<Identity>>,
}

/// What is read only once in a process's life.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lasting {
    pub user: Option<String>,
    pub is_another_users: bool,
    pub rank: Option<u32>,
    pub started_by_torchrun: bool,
    pub namespace_pids: Vec<u32>,
}

impl Identity {
    pub fn ancestors(&self) -> impl Iterator<Item = &Arc<Identity>> {
        std::iter::successors(self.parent.as_ref(), |ancestor| ancestor.parent.as_ref())
    }

    pub fn is_launcher(&self) -> bool {
        process::is_launcher(&self.command)
    }

    /// Started by multiprocessing's spawn or forkserver, whose command lines say nothing of the job.
    fn is_spawned(&self) -> bool {
        self.command.iter().any(|word| word.starts_with("from multiprocessing."))
    }

    fn is_loader(&self) -> bool {
        self.short_name == "pt_data_worker"
    }

    pub fn is_worker(&self) -> bool {
        self.forked || self.is_spawned() || self.is_loader()
    }

    pub fn is_python(&self) -> bool {
        self.command.first().is_some_and(|program| file_name(program).starts_with("python"))
    }

    fn is_reaper(&self) -> bool {
        REAPERS.contains(&self.short_name.as_str())
            || self.pid == 1 && !self.is_python() && !self.is_launcher()
    }

    /// A program left running by `nohup` has no parent either, but is no worker.
    pub fn is_orphan(&self) -> bool {
        let Some(parent) = &self.parent else { return false };
        if self.forked && self.start_stack != 0 && parent.start_stack != 0 {
            return self.start_stack != parent.start_stack;
        }
        let lost_launcher =
            self.lasting.started_by_torchrun && !self.ancestors().any(|ancestor| ancestor.is_launcher());
        parent.is_reaper() && parent.command != self.command && (self.is_worker() || lost_launcher)
    }

    pub fn kind(&self) -> ProcessKind {
        match () {
            () if self.is_launcher() => ProcessKind::Launcher,
            () if self.is_loader() => ProcessKind::LoaderWorker,
            () if self.is_worker() => ProcessKind::Worker,
            () if self.lasting.rank.is_some() => ProcessKind::Rank,
            () => ProcessKind::Main,
        }
    }

    pub fn role(&self) -> Option<String> {
        let kind = match self.kind() {
            ProcessKind::Launcher => return Some("launcher".into()),
            ProcessKind::LoaderWorker => "loader worker",
            ProcessKind::Worker => "worker",
            _ => return self.lasting.rank.map(|rank| format!("rank {rank}")),
        };
        Some(self.lasting.rank.map_or(kind.into(), |rank| format!("{kind} of rank {rank}")))
    }

    /// The script, module or program. A spawned worker goes by its parent's.
    pub fn name(&self) -> String {
        if let Some(parent) = self.parent.as_ref().filter(|_| self.is_spawned() && !self.is_orphan()) {
            return parent.name();
        }
        // A process that retitles itself may put its arguments in the first word.
        let Some(program) = self.command.first().and_then(|first| first.split(' ').next()) else {
            return self.short_name.clone();
        };
        let mut arguments = self.command.iter().skip(1).map(String::as_str).filter(|_| self.is_python());
        loop {
            match arguments.next() {
                None | Some("-c" | "-") => return file_name(program).into(),
                Some("-W" | "-X") => drop(arguments.next()),
                Some(option) if option.starts_with("-c") => return file_name(program).into(),
                Some(option) if option.starts_with("-m") && option.len() > 2 => return option[2..].into(),
                Some(option) if option.starts_with('-') => {}
                Some(script) => return file_name(script).into(),
            }
        }
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Reads identities, and remembers the costly parts for as long as they are asked for in every round.
#[derive(Default)]
pub(super) struct Directory {
    now: HashMap<u32, Arc<Identity>>,
    before: HashMap<u32, Arc<Identity>>,
    /// The start time of each process that is known to have loaded the driver.
    with_driver: HashMap<u32, u64>,
    users: HashMap<u32, String>,
}

impl Directory {
    pub fn next_round(&mut self) {
        self.before = std::mem::take(&mut self.now);
        self.with_driver.retain(|pid, _| self.before.contains_key(pid));
    }

    pub fn identify(&mut self, pid: u32) -> Option<Arc<Identity>> {
        self.read(pid, MAX_ANCESTORS)
    }

    /// `None` for another user's process, whose mappings are closed to us.
    pub fn has_loaded_driver(&mut self, identity: &Identity) -> Option<bool> {
        if self.with_driver.get(&identity.pid) == Some(&identity.start_time) {
            return Some(true);
        }
        let is_kernel_thread =
            identity.command.is_empty() && [identity.pid, parent_pid(identity)].contains(&KTHREADD);
        if is_kernel_thread && !identity.zombie {
            return Some(false);
        }
        let loaded = process::has_loaded_driver(identity.pid)?;
        if loaded {
            self.with_driver.insert(identity.pid, identity.start_time);
        }
        Some(loaded)
    }

    fn read(&mut self, pid: u32, ancestors: usize) -> Option<Arc<Identity>> {
        if let Some(known) = self.now.get(&pid) {
            return Some(known.clone());
        }
        let stat = process::stat(pid)?;
        let command = process::command(pid)?;
        let identity = Arc::new(Identity {
            pid,
            lasting: self.lasting(pid, &stat),
            parent: ancestors.checked_sub(1).and_then(|ancestors| self.read(stat.ppid, ancestors)),
            command,
            short_name: stat.name,
            forked: stat.forked,
            start_stack: stat.start_stack,
            start_time: stat.start_time,
            zombie: stat.zombie,
        });
        self.now.insert(pid, identity.clone());
        Some(identity)
    }

    fn lasting(&mut self, pid: u32, stat: &Stat) -> Arc<Lasting> {
        let same =
            |old: &&Arc<Identity>| (old.start_time, old.start_stack) == (stat.start_time, stat.start_stack);
        if let Some(old) = self.before.get(&pid).filter(same) {
            return old.lasting.clone();
        }
        let environment = process::environment(pid).unwrap_or_default();
        let owner = process::owner(pid);
        Arc::new(Lasting {
            is_another_users: owner.is_some_and(|uid| uid != uzers::get_effective_uid()),
            user: owner.map(|uid| self.users.entry(uid).or_insert_with(|| user_name(uid)).clone()),
            rank: environment.rank(),
            started_by_torchrun: environment.get("TORCHELASTIC_RUN_ID").is_some(),
            namespace_pids: process::namespace_pids(pid).unwrap_or_else(|| vec![pid]),
        })
    }
}

fn parent_pid(identity: &Identity) -> u32 {
    identity.parent.as_ref().map_or(0, |parent| parent.pid)
}

fn user_name(uid: u32) -> String {
    uzers::get_user_by_uid(uid).map_or(uid.to_string(), |user| user.name().to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{identity, rank};

    const SPAWNED: &str = "python|-c|from multiprocessing.spawn import spawn_main|--multiprocessing-fork";

    #[test]
    fn a_name_holds_no_arguments() {
        let main = identity(9, "python|-u|-W|ignore|src/train.py|--token|secret", None);
        for (command, name) in [
            ("/env/bin/python3.12|-m|vllm.serve|--key|secret", "vllm.serve"),
            ("python|-c|secret()", "python"),
            ("/usr/bin/ollama|secret", "ollama"),
            ("server --key secret", "server"),
            (SPAWNED, "train.py"),
        ] {
            assert_eq!(identity(10, command, Some(&main)).name(), name);
        }
    }

    #[test]
    fn only_a_worker_can_be_an_orphan() {
        let init = identity(1, "/sbin/init", None);
        assert!(identity(10, SPAWNED, Some(&init)).is_orphan());
        assert!(rank(10, 0, &init).is_orphan());
        assert!(!identity(10, "python|train.py", Some(&init)).is_orphan());

        // In a container the job itself is often PID 1.
        assert!(!identity(10, SPAWNED, Some(&identity(1, "python|train.py", None))).is_orphan());
        let torchrun = identity(1, "torchrun|train.py", None);
        assert!(!rank(10, 0, &torchrun).is_orphan());
        assert!(!rank(10, 0, &identity(9, "vramscope|run", Some(&torchrun))).is_orphan());
    }
}
