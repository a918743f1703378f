//! Tells when a dead process's CUDA context is gone, and with it every copy that the process had queued.
//!
//! The driver destroys a context when the last descriptor of its files closes. The process's socket can close
//! before that. And a child that the process forked has those descriptors too, so the queued copies still run,
//! after any delay. So the context is gone only once the process and all such children have finished exiting.

use vramscope_monitor::process::{self, Stat};

const INIT: u32 = 1;

/// A process that may have queued work on a GPU.
pub struct ContextOwner {
    /// Its state when it attached.
    stat: Stat,
    /// The pid and start time of a process that keeps the context alive. At first that is the owner itself.
    holder: (u32, u64),
}

impl ContextOwner {
    /// `None` if /proc does not show the process.
    pub fn of(pid: u32) -> Option<Self> {
        process::stat(pid).map(|stat| Self { holder: (pid, stat.start_time), stat })
    }

    pub fn context_is_gone(&mut self, had_children: bool) -> bool {
        let (pid, start_time) = self.holder;
        // A holder that calls exec closes the driver's files too, but nothing shows when that is over.
        if process::stat(pid).is_some_and(|stat| stat.start_time == start_time && !stat.zombie) {
            return false;
        }
        // Where /proc does not show stacks, as under gVisor, the children cannot be found.
        if self.stat.start_stack == 0 {
            return !had_children;
        }
        // A process that forks and exits during one search can hide both from it.
        let orphan = self.find_orphan().or_else(|| self.find_orphan());
        self.holder = orphan.unwrap_or(self.holder);
        orphan.is_none()
    }

    /// If any fork of the dead owner lives, or any fork of those, then one of them has lost its parent.
    fn find_orphan(&self) -> Option<(u32, u64)> {
        // The stack's address is kept by fork, and is drawn anew by exec.
        let is_same_program = |stat: &Stat| stat.start_stack == self.stat.start_stack;
        // The owner's siblings, such as a fork server's other children, still have their parent.
        let is_orphan = |stat: &Stat| {
            stat.ppid == INIT || !process::stat(stat.ppid).is_some_and(|it| is_same_program(&it))
        };
        process::all().into_iter().find_map(|pid| {
            let stat = process::stat(pid)?;
            let is_later_fork = stat.forked && !stat.zombie && stat.start_time >= self.stat.start_time;
            // An exiting process loses its stack before it closes its files.
            let may_hold = is_later_fork && (stat.exiting || is_same_program(&stat) && is_orphan(&stat));
            may_hold.then_some((pid, stat.start_time))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::ContextOwner;

    #[test]
    fn a_context_lasts_until_its_owners_forked_child_has_exited() {
        let script = "exec 3<&0; (echo; read line <&3) & wait";
        let mut shell = Command::new("sh")
            .args(["-c", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let (mut owner, input) = (ContextOwner::of(shell.id()).unwrap(), shell.stdin.take());
        assert!(!owner.context_is_gone(true));
        shell.kill().unwrap();
        shell.wait().unwrap();
        assert!(!owner.context_is_gone(true));
        drop(input);
        while !owner.context_is_gone(true) {
            std::thread::yield_now();
        }
    }
}
