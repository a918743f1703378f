//! Which module and operator each of a process's stacks stands for.
//!
//! The process numbers a stack anew for each module instance and operation. The rest of the ledger folds
//! those into one [`Stack`], so that a line is one site however many layers run it.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_wire::operation::{self as wire, FIRST_SHAPES, ModuleCall, Shape};
use vramscope_wire::{Frame, StackId};

use crate::Stack;
use crate::code::Numbering;

/// The process sends an operation's first few shapes, and then each that is larger than the last.
const SHAPES_KEPT: usize = 12;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Operations {
    /// Every module that allocated, or called one that did. A caller comes before those that it calls.
    pub modules: Vec<Module>,
    module_index: FxHashMap<(u64, String, Option<u32>), u32>,
    module_of: FxHashMap<StackId, u32>,
    operators: FxHashMap<u32, Vec<String>>,
    operations: FxHashMap<StackId, Operation>,
}

/// An instance of `nn.Module`, as it was first called. One that several others call has an entry for each.
#[derive(Clone, Serialize, Deserialize)]
pub struct Module {
    pub address: u64,
    pub class: String,
    pub caller: Option<u32>,
    pub stack: Stack,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Operation {
    operator: u32,
    /// The process's own number for its stack, which all the operators of one call share.
    pub call: StackId,
    /// In a backward pass: the origin whose gradient it computes, and that one's stack.
    pub forward: Option<(StackId, Stack)>,
    pub grad_enabled: bool,
    pub autocast: bool,
    shapes: Vec<Shape>,
}

impl Operation {
    /// The shape that fills a block of this size. The allocator leaves up to a MiB over in a large one.
    /// Of two shapes of one size, it is the first.
    pub fn shape(&self, size: u64) -> Option<&Shape> {
        let slack = if size > 1 << 20 { 1 << 20 } else { 0 } + 512;
        let fitting =
            self.shapes.iter().filter(|shape| (size.saturating_sub(slack)..=size).contains(&shape.bytes()));
        fitting.rev().max_by_key(|shape| shape.bytes())
    }

    /// Whether a block of this size may have another shape than [`Operation::shape`] gives. The process sends a second
    /// shape of one size, but past the first few shapes it compares only with the largest.
    pub fn may_have_other_shape(&self, size: u64) -> bool {
        self.shape(size).is_some_and(|shape| {
            let others = || self.shapes.iter().filter(|other| *other != shape);
            let is_among_first = self.shapes.iter().take(FIRST_SHAPES).any(|first| first == shape);
            let is_compared = self.shapes.len() <= FIRST_SHAPES
                || (is_among_first && size - shape.bytes() < 512)
                || others().all(|other| other.bytes() < shape.bytes());
            !is_compared || others().any(|other| other.bytes() == shape.bytes())
        })
    }
}

impl Operations {
    /// The index of the innermost module that a block's origin lies in.
    pub fn module_of(&self, origin: StackId) -> Option<u32> {
        self.module_of.get(&origin).copied()
    }

    pub fn get(&self, origin: StackId) -> Option<&Operation> {
        self.operations.get(&origin)
    }

    pub fn has_autocast(&self) -> bool {
        self.operations.values().any(|operation| operation.autocast)
            || self.operators.values().flatten().any(|name| name == "autocast")
    }

    /// The operators that were running, outermost first.
    pub fn operators(&self, origin: StackId) -> &[String] {
        self.get(origin)
            .and_then(|operation| self.operators.get(&operation.operator))
            .map_or(&[], Vec::as_slice)
    }

    /// The indices of the modules whose own code called this operator in a forward pass.
    pub fn modules_running(&self, operator: &str) -> impl Iterator<Item = u32> {
        let is_it =
            move |origin: &StackId| self.operators(*origin).first().is_some_and(|name| name == operator);
        self.operations.keys().copied().filter(is_it).filter_map(|origin| self.module_of(origin))
    }

    fn inherit_module(&mut self, id: StackId, from: StackId) {
        if let Some(module) = self.module_of(from) {
            self.module_of.insert(id, module);
        }
    }

    pub(crate) fn define_frame(&mut self, frame: &Frame) {
        self.inherit_module(frame.id, frame.caller);
    }

    pub(crate) fn define_module(&mut self, call: &ModuleCall, numbering: &Numbering) {
        let caller = self.module_of(call.frame);
        let index =
            *self.module_index.entry((call.address, call.class.clone(), caller)).or_insert_with(|| {
                let stack = numbering.stack(call.frame);
                self.modules.push(Module { address: call.address, class: call.class.clone(), caller, stack });
                self.modules.len() as u32 - 1
            });
        // Checkpointing calls it again from the backward pass, where it has no caller.
        self.module_index.entry((call.address, call.class.clone(), None)).or_insert(index);
        self.module_of.insert(call.frame, index);
    }

    pub(crate) fn define_operator(&mut self, operator: &wire::Operator) {
        self.operators.insert(operator.id, operator.names.clone());
    }

    pub(crate) fn define(&mut self, operation: &wire::Operation, numbering: &mut Numbering) {
        let wire::Operation { id, stack, operator, forward, grad_enabled, autocast } = *operation;
        numbering.alias(id, stack);
        self.inherit_module(id, stack);
        let forward = (forward != 0).then(|| (forward, numbering.stack(forward)));
        let operation =
            Operation { operator, call: stack, forward, grad_enabled, autocast, shapes: Vec::new() };
        self.operations.insert(id, operation);
    }

    pub(crate) fn add_shape(&mut self, operation: StackId, shape: &Shape) {
        let Some(Operation { shapes, .. }) = self.operations.get_mut(&operation) else { return };
        if shapes.len() == SHAPES_KEPT {
            shapes.remove(SHAPES_KEPT / 2);
        }
        shapes.reserve_exact(1);
        shapes.push(shape.clone());
    }
}
