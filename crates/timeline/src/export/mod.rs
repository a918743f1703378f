//! Recordings in the formats that other viewers open.

pub mod perfetto;
pub mod snapshot;
