//! What the CUDA driver was asked to do. Devices are the process's own ordinals.

use serde::{Deserialize, Serialize};

use crate::StackId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Driver {
    /// Comes before any other mention of `device`.
    Device {
        device: u8,
        uuid: String,
        total: u64,
    },
    Context {
        id: u64,
        device: u8,
        stack: StackId,
        thread: String,
        native: Vec<NativeFrame>,
    },
    ContextEnd {
        id: u64,
    },
    /// `key` is an address, or for [`Route::Virtual`] a handle.
    Alloc {
        key: u64,
        size: u64,
        device: u8,
        route: Route,
        owner: Owner,
        stack: StackId,
    },
    Free {
        address: u64,
    },
    /// A handle's memory lasts until it is both released and unmapped.
    Map {
        address: u64,
        size: u64,
        handle: u64,
    },
    Unmap {
        address: u64,
        size: u64,
    },
    Retain {
        handle: u64,
    },
    Release {
        handle: u64,
    },
    /// A stream-ordered pool's size changed.
    Pool {
        pool: u64,
        device: u8,
        bytes: u64,
    },
    /// `token` is a hash of the IPC handle, so it is the same in exporter and importer.
    Export {
        address: u64,
        token: u64,
        stack: StackId,
    },
    Import {
        address: u64,
        size: u64,
        token: u64,
        device: u8,
        stack: StackId,
    },
    ImportEnd {
        address: u64,
    },
    ExportHandle {
        handle: u64,
        stack: StackId,
    },
    ImportHandle {
        handle: u64,
        device: u8,
        owner: Owner,
        stack: StackId,
    },
    /// Kernels were loaded, or something else that takes memory inside the driver.
    CodeLoaded,
    /// The block just allocated belongs to this context, which is not a primary one.
    InContext {
        address: u64,
        context: u64,
    },
    /// The unmapping that follows is not the allocator's doing, so it goes on counting what it has there.
    Sleep {
        address: u64,
        size: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Route {
    Linear,
    Virtual,
    /// Carved from a stream-ordered pool.
    Pool,
    /// May live on either side, and NVML does not charge it to the process.
    Managed,
    Pinned,
    /// Pinned, and held by a handle.
    PinnedVirtual,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Owner {
    /// PyTorch's CUDA allocator.
    Allocator,
    /// By file name.
    Library(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NativeFrame {
    pub library: String,
    pub offset: u64,
    /// Filled in by the supervisor.
    pub symbol: Option<String>,
}
