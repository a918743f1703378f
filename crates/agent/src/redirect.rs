//! Points PyTorch's calls at the agent's wrappers for a late session, and back again afterwards.

use std::ffi::CStr;
use std::sync::Mutex;

use vramscope_internals::imports::{self, Slot};

use crate::symbols;

/// Each redirected slot, with what it held. It is locked only with the GIL, so never at a fork.
static REDIRECTED: Mutex<Vec<(Slot, usize)>> = Mutex::new(Vec::new());

/// The caller holds the GIL. The agent exports a wrapper under each of these names.
pub fn to_agent(names: &[&CStr]) {
    if let Ok(mut redirected) = REDIRECTED.lock()
        && redirected.is_empty()
    {
        // SAFETY: a wrapper has the signature of its name, and the agent is never unloaded. The GIL is held.
        let redirect = |slot: Slot| Some((slot, unsafe { slot.replace(symbols::own(names[slot.name])?) }?));
        redirected.extend(imports::slots(names).into_iter().filter_map(redirect));
    }
}

/// The caller holds the GIL.
pub fn undo() {
    if let Ok(mut redirected) = REDIRECTED.lock() {
        // SAFETY: each gets back the function that it held. The GIL is held.
        redirected.drain(..).for_each(|(slot, function)| _ = unsafe { slot.replace(function) });
    }
}
