//! Where a job's Python has code that is not the user's own.

use serde::{Deserialize, Serialize};

/// A folder that Python imports installed code from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Folder {
    /// As the job spells it, with a slash at the end.
    pub path: String,
    pub contents: Contents,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// The standard library.
    Standard,
    /// Installed packages, as in site-packages.
    Packages,
    /// This one package, as in a library's source tree. The rest of the folder is the user's.
    Package(String),
}
