//! Finds backward passes in a trace, which does not mark them.
//!
//! A pass begins with the gradient of the loss, which `backward()` allocates on the caller's thread. The rest
//! is allocated on autograd's threads, whose stacks are empty or start inside PyTorch.

use vramscope_libraries::{Installed, Purpose};
use vramscope_wire::{Backward, Detail, StackId};

use crate::snapshot::stacks::{Origin, Stacks};

/// Autograd's thread gets a cuBLAS workspace in its first pass, and keeps it as if it were a gradient.
const WORKSPACE_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Default)]
struct Facts {
    /// The call of `backward` or `grad` that the stack passes through.
    call: Option<Backward>,
    on_autograds_thread: bool,
}

pub(super) struct Passes {
    /// By stack.
    facts: Vec<Facts>,
    latest_call: Option<StackId>,
    is_open: bool,
    engine_has_run: bool,
    awaits_workspace: bool,
}

impl Passes {
    pub fn new(stacks: &Stacks) -> Passes {
        let mut facts = vec![Facts { call: None, on_autograds_thread: true }];
        for (site, stack) in stacks.sites.iter().zip(1..) {
            let function = &stacks.functions[site.function as usize];
            let class = Installed::classify_by_path(&function.file.replace('\\', "/"), &function.name);
            let mut own = facts[site.caller as usize];
            if site.caller == 0 {
                own.on_autograds_thread =
                    class.is_for(Purpose::Autograd) || class.is_for(Purpose::ActivationCheckpointing);
            }
            if own.call.is_none() && class.is_for(Purpose::Backward) {
                own.call =
                    Some(Backward { stack, accumulates: function.name == "backward", ..Backward::default() });
            }
            facts.push(own);
        }
        Passes { facts, latest_call: None, is_open: false, engine_has_run: false, awaits_workspace: false }
    }

    /// The stack that an allocation belongs to, and whether a backward pass made it.
    #[inline]
    pub fn place(&mut self, origin: Origin, mut emit: impl FnMut(Detail)) -> (StackId, bool) {
        let facts = self.facts[origin.stack as usize];
        if origin.in_engine || (facts.on_autograds_thread && self.latest_call.is_some()) {
            self.engine_has_run = true;
            return (self.latest_call.filter(|_| origin.stack == 0).unwrap_or(origin.stack), true);
        }
        if self.is_open && (facts.call.is_none() || self.engine_has_run) {
            self.is_open = false;
            emit(Detail::BackwardEnd);
        }
        if let Some(call) = facts.call.filter(|_| !self.is_open) {
            self.awaits_workspace = self.latest_call.is_none();
            (self.latest_call, self.is_open, self.engine_has_run) = (Some(call.stack), true, false);
            emit(Detail::Backward(call));
        }
        (origin.stack, false)
    }

    /// Whether this allocation of a backward pass is likely that workspace.
    pub fn is_workspace(&mut self, size: u64) -> bool {
        size == WORKSPACE_BYTES && std::mem::take(&mut self.awaits_workspace)
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }
}
