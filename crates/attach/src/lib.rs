//! Gets the agent into a process that is already running.
//!
//! Every way ends with the process calling the agent's `vramscope_attach`, which does nothing unless an
//! `attach` is waiting for it. So a request that is acted on late, or twice, is harmless. And each way takes
//! effect by one last write, so there is no moment at which killing `attach` leaves work half done.

pub mod hook;
mod image;
mod refusal;
mod script;
mod stub;
mod target;
mod trace;
mod waits;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use refusal::Refusal;
pub use target::{Target, has_torch};

use crate::image::Image;

/// How long a process has to act on a request, before the next way is tried.
const TURN: Duration = Duration::from_millis(1500);
/// How long it has in all.
pub const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    Hook,
    /// PEP 768, from Python 3.14.
    RemoteExec,
    Ptrace,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Method::Hook => "the dormant hook",
            Method::RemoteExec => "sys.remote_exec",
            Method::Ptrace => "ptrace",
        })
    }
}

pub struct Agent<'a> {
    pub library: &'a Path,
    /// Makes a folder that only this user can write to, and that outlasts the command.
    pub private_folder: fn() -> Option<PathBuf>,
}

impl Target {
    /// Tries each way, gentlest first, until `has_arrived`. No method is given if it came by itself.
    pub fn load(&self, agent: &Agent, has_arrived: impl Fn() -> bool) -> Result<Option<Method>, Refusal> {
        let deadline = Instant::now() + PATIENCE;
        let arrives = |until: Instant| {
            while !has_arrived() && self.is_alive() && Instant::now() < until {
                std::thread::sleep(POLL);
            }
            has_arrived()
        };
        if has_arrived() {
            return Ok(None);
        }
        self.check_state()?;
        // The hook knows an agent of its own, and needs to see nothing of ours.
        let mut asked = hook::wake(self).then_some(Method::Hook);
        if asked.is_some() && arrives(Instant::now() + TURN) {
            return Ok(asked);
        }
        let others = self.check_can_read(agent.library).and_then(|()| {
            let image = Image::of(self);
            if script::send(self, &image, agent) {
                asked = Some(Method::RemoteExec);
                if arrives(Instant::now() + TURN) {
                    return Ok(());
                }
            }
            trace::start_thread(self, &image, agent.library, deadline).map(|()| asked = Some(Method::Ptrace))
        });
        match others {
            _ if asked.is_some() && arrives(deadline) => Ok(asked),
            _ if !self.is_alive() => Err(Refusal::Gone(self.pid)),
            Err(refusal) if asked.is_none() => Err(refusal),
            _ => Err(Refusal::Silent(self.pid)),
        }
    }
}
