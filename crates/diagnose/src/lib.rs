//! Turns evidence into findings. Everything here is a pure function of it.
//!
//! A recording and a snapshot are both replayed into a ledger, and so meet the same rules. A log has no
//! history, only the figures of one moment. It fills an `Occupancy`, as a ledger's failure does, and that
//! classifies both.
//!
//! Each layer uses only those above it in this table.
//!
//! | Layer | Is |
//! |---|---|
//! | `case`, `paths`, `occupancy`, `scene` | Facts: the ledger with the user's source, and the card at a failure. |
//! | `libraries` | Tables of what is known about each library. |
//! | `holders`, `retainer`, `unused`, `growth` | What grows, what keeps it, and whether it is used again. |
//! | `edits` | Fixes as changes to the source. |
//! | `kinds` | One file for each kind, with its check, its wording and its manual page. |
//! | `failure`, `in_the_way`, `rules` | The order in which they run, and which of them explains a failure. |
//! | `duplicates`, `verdict` | One finding for each cause, across the job's machines. |
//! | `postmortem` | The verdict on logs, monitors' tables and snapshots. |

mod case;
mod duplicates;
mod edits;
mod failure;
mod growth;
mod holders;
mod in_the_way;
mod kinds;
mod libraries;
mod occupancy;
mod paths;
pub mod postmortem;
mod retainer;
mod rules;
mod scene;
mod thresholds;
mod unused;
mod verdict;

pub use verdict::{findings, live_report, report};
