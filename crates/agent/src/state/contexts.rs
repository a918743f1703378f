//! What is known of this process's use of the driver.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use vramscope_wire::StackId;
use vramscope_wire::driver::Owner;

use super::memo::Memo;

#[derive(Default)]
pub struct Contexts {
    /// Bit sets of devices.
    pub described: AtomicU64,
    pub primary: AtomicU64,
    /// The contexts that it has that are not primary ones.
    pub created: Mutex<Vec<u64>>,
    /// How many contexts it has ever opened.
    pub opened: AtomicU64,
    pub code_loaded_at: AtomicU64,
    /// The kernels and modules that have been asked for.
    pub found_code: &'static Memo<{ 1 << 11 }>,
    pub captures: AtomicU64,
    /// By Python stack and depth of the native one, since unwinding is too slow to do for every tensor.
    pub pool_owners: Mutex<FxHashMap<(StackId, usize), Owner>>,
    /// Each pool's device and last size.
    pub pools: Mutex<FxHashMap<u64, (u8, u64)>>,
}

impl Contexts {
    pub fn is_capturing(&self) -> bool {
        self.captures.load(Relaxed) > 0
    }
}
