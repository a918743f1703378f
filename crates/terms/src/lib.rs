//! The plain values that both the ledger and the report name, so that neither depends on the other.
//!
//! They are part of the JSON and of checkpoints, so a field may be added but never renamed or removed.

mod device;
mod location;
mod node;
mod role;

pub use device::Device;
pub use location::Location;
pub use node::Node;
pub use role::Role;

/// No context, with its kernels loaded, is larger. Stray ones in public reports cost from 414 to 1387 MiB.
pub const LARGEST_CONTEXT: u64 = 3 << 29;
