//! What a job may do.

use std::path::{Path, PathBuf};
use std::str::FromStr;

/// What becomes of a change to a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    /// It goes to a copy-on-write layer, which only the job sees.
    Discard,
    Deny,
    Allow,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    /// The job reaches its own processes, and can read from the model hub.
    Deny,
    Allow,
}

pub struct Policy {
    pub writes: Writes,
    /// Files and folders with a rule of their own. The innermost applies. They need not exist yet.
    pub exceptions: Vec<(PathBuf, Writes)>,
    pub network: Network,
}

impl Policy {
    /// `path` has no symbolic link in it.
    pub(crate) fn writes_to(&self, path: &Path) -> Writes {
        let matching = self.exceptions.iter().filter(|(place, _)| path.starts_with(place));
        matching.max_by_key(|(place, _)| place.as_os_str().len()).map_or(self.writes, |&(_, writes)| writes)
    }
}

/// Resolves the symbolic links in as much of `path` as exists.
pub(crate) fn canonical(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => canonical(parent).join(name),
        _ => path.clone(),
    })
}

impl Writes {
    pub fn name(self) -> &'static str {
        match self {
            Writes::Discard => "discard",
            Writes::Deny => "deny",
            Writes::Allow => "allow",
        }
    }
}

impl FromStr for Writes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Writes, Self::Err> {
        let all = [Writes::Discard, Writes::Deny, Writes::Allow];
        all.into_iter().find(|writes| writes.name() == text).ok_or("give discard, deny or allow")
    }
}

impl Network {
    pub fn name(self) -> &'static str {
        match self {
            Network::Deny => "deny",
            Network::Allow => "allow",
        }
    }
}

impl FromStr for Network {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Network, Self::Err> {
        let all = [Network::Deny, Network::Allow];
        all.into_iter().find(|network| network.name() == text).ok_or("give deny or allow")
    }
}
