//! Turns evidence into typed findings. Everything here is a pure function of the evidence, and writes no prose.
//!
//! A recording and a snapshot are both replayed into a ledger, and so meet the same rules. A log has no
//! history, only the figures of one moment. It fills an `Occupancy`, as a ledger's failure does, and that
//! classifies both.
//!
//! | Modules | Are |
//! |---|---|
//! | `case`, `paths`, `occupancy`, `scene` | Facts: the ledger with the user's source, and the card at a failure. |
//! | `holders`, `retainer`, `unused`, `growth` | What grows, what keeps it, and whether it is used again. |
//! | `edits` | Fixes as changes to the source. |
//! | `finding`, `lines` | What a rule returns. |
//! | `kinds` | One file for each kind, with its check, its evidence and its manual page. |
//! | `failure`, `rules` | The order in which the rules run, and which of them explains a failure. |
//! | `verdict` | One finding for each cause, across the job's machines. |
//! | `postmortem` | The rules for logs, monitors' tables and snapshots. |

mod case;
pub mod edits;
mod failure;
mod finding;
pub mod growth;
pub mod holders;
mod idioms;
pub mod idle;
pub mod in_the_way;
pub mod kinds;
mod lines;
pub mod occupancy;
mod order;
mod paths;
pub mod placement;
pub mod postmortem;
mod program;
mod reads;
mod retainer;
mod rules;
pub mod scene;
pub mod thresholds;
mod unused;
mod verdict;
mod workers;

pub use case::Case;
pub use finding::{Doubt, Failed, Finding};
pub use holders::Held;
pub use lines::{Label, Line};
pub use verdict::{affected, findings};
