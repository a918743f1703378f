//! Who holds what on each GPU, now.
//!
//! An [`Observer`] joins NVML, /proc and the supervisors of recorded jobs into a [`Snapshot`]. The live
//! screen, the one-off text, the metrics and `release` are all functions of snapshots.

pub mod control;
#[cfg(test)]
mod fixtures;
mod observe;
pub mod prometheus;
pub mod release;
pub mod screen;
mod snapshot;
mod view;

pub use observe::Observer;
pub use snapshot::{GpuUse, Instance, Mark, ProcessUse, Snapshot};
pub use view::text;
