use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    pub file: String,
    pub line: u32,
    pub function: Option<String>,
    /// The line's text when the job ran.
    pub source: Option<String>,
    /// What happens there, such as "kept here".
    pub label: Option<String>,
    /// The first column that is meant, and the one after the last. Absent where it is the whole line.
    pub columns: Option<(u32, u32)>,
    /// The line only leads to the others.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_caller: bool,
}
