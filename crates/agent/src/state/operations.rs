//! Tells apart the ways in which one Python stack allocates, and describes each of them once.
//!
//! One call such as `cross_entropy` runs several operators, which allocate at different depths of the
//! native stack. So that depth identifies an operator at no cost, and the native stack is unwound only for
//! one that is new.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use rustc_hash::FxHashMap;
use vramscope_wire::operation::{Operation, Operator};
use vramscope_wire::{Detail, Ring, StackId};

use super::shapes::{SentShapes, Signature};
use super::stacks::Stacks;
use super::thread::Thread;
use crate::{libraries, symbols};

/// Past this, allocations go by their stacks alone. It keeps the tables under 8 MB.
const MOST_OPERATIONS: usize = 50_000;
/// Deep enough to pass the dispatcher's layers around five nested operators.
const NATIVE_FRAMES: usize = 64;
const CUDA: i8 = 1;

pub struct Operations {
    tables: Mutex<Tables>,
    torch: OnceLock<Torch>,
}

/// What tells one stack's operations apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub forward: StackId,
    pub depth: u32,
    pub grad_enabled: bool,
}

impl Variant {
    /// A word that no other variant has, and that is not 0.
    #[inline(always)]
    pub fn word(self) -> u64 {
        u64::from(self.depth) << 32 | u64::from(self.forward) << 2 | u64::from(self.grad_enabled) << 1 | 1
    }
}

type Key = (StackId, Variant);

#[derive(Default)]
struct Tables {
    operations: FxHashMap<Key, Known>,
    operator_of: FxHashMap<StackId, u32>,
    /// By innermost Python instruction, forward operator and depth, which like layers share.
    operators: FxHashMap<((u32, u32), u32, u32), u32>,
}

struct Known {
    id: StackId,
    shapes: SentShapes,
}

/// What is needed of PyTorch. Any of it may be missing from another release.
pub struct Torch {
    /// Whether autograd's nodes are held by `shared_ptr`, which moves their fields.
    pub has_shared_nodes: bool,
    node_count: Option<extern "C" fn() -> u64>,
    is_grad_enabled: Option<extern "C" fn() -> bool>,
    is_autocast_enabled: Option<extern "C-unwind" fn(i8) -> bool>,
    /// The library that holds the operators: its path, its base and its addresses.
    library: Option<(String, usize, Range<usize>)>,
}

impl Torch {
    fn find() -> Torch {
        let grad = symbols::in_library(c"libc10.so", c"_ZN3c108GradMode10is_enabledEv");
        let find = |name| symbols::in_library(c"libtorch_cpu.so", name);
        let autocast = find(c"_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE");
        let count = find(c"_ZN2at15sequence_number4peekEv");
        let unpack = find(c"_ZNK5torch8autograd13SavedVariable6unpackESt10shared_ptrINS0_4NodeEE");
        let library = libraries::loaded().into_iter().find(|library| library.name() == "libtorch_cpu.so");
        use std::mem::transmute;
        // SAFETY: the signatures are those of PyTorch's headers.
        unsafe {
            Torch {
                has_shared_nodes: unpack.is_some(),
                node_count: count.map(|at| transmute::<usize, extern "C" fn() -> u64>(at)),
                is_grad_enabled: grad.map(|at| transmute::<usize, extern "C" fn() -> bool>(at)),
                is_autocast_enabled: autocast
                    .map(|at| transmute::<usize, extern "C-unwind" fn(i8) -> bool>(at)),
                library: library.map(|found| (found.path.to_string_lossy().into(), found.base, found.span)),
            }
        }
    }

    pub fn is_grad_enabled(&self) -> bool {
        self.is_grad_enabled.is_some_and(|is_enabled| is_enabled())
    }

    /// How many autograd nodes this thread has made.
    pub fn node_count(&self) -> u64 {
        self.node_count.map_or(0, |count| count())
    }
}

/// Where an operation is described, and what numbers it.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    pub ring: &'a Ring,
    pub stacks: &'a Stacks,
}

impl Operations {
    pub fn new() -> Operations {
        Operations { tables: Mutex::default(), torch: OnceLock::new() }
    }

    pub fn clear(&self) {
        _ = self.tables.lock().map(|mut tables| *tables = Tables::default());
    }

    #[inline]
    pub fn torch(&self) -> &Torch {
        self.torch.get().unwrap_or_else(|| self.find_torch())
    }

    /// The same, if [`Operations::torch`] has looked for it already.
    pub fn known_torch(&self) -> Option<&Torch> {
        self.torch.get()
    }

    #[cold]
    fn find_torch(&self) -> &Torch {
        // No thread waits here for another, which may be waiting for the loader's lock that this one holds.
        let found = Torch::find();
        self.torch.get_or_init(|| found)
    }

    /// Numbers an operation, and sends what is new about it and about its tensor.
    ///
    /// `None` if a definition was dropped. It is tried again next time.
    pub fn describe(&self, sink: Sink, key: Key, tensor: Signature) -> Option<(StackId, SentShapes)> {
        let mut tables = self.tables.lock().ok()?;
        if !tables.operations.contains_key(&key) {
            if tables.operations.len() >= MOST_OPERATIONS {
                return Some((key.0, SentShapes::NONE_WANTED));
            }
            tables.define(sink, self.torch(), key)?;
        }
        let Known { id, shapes: sent } = tables.operations.get_mut(&key)?;
        if tensor != Signature::NONE && !sent.cover(tensor) {
            let shape = Thread::current().tensor.latest();
            sink.ring.detail(&Detail::Shape { operation: *id, shape }).then_some(())?;
            sent.add(tensor);
        }
        Some((*id, *sent))
    }
}

impl Tables {
    fn define(&mut self, sink: Sink, torch: &Torch, key: Key) -> Option<()> {
        let operator = self.operator(sink, torch, key)?;
        let (stack, Variant { forward, grad_enabled, .. }) = key;
        let autocast = torch.is_autocast_enabled.is_some_and(|is_enabled| is_enabled(CUDA));
        let id = sink.stacks.new_id()?;
        let operation = Operation { id, stack, operator, forward, grad_enabled, autocast };
        sink.ring.detail(&Detail::Operation(operation)).then(|| {
            self.operations.insert(key, Known { id, shapes: SentShapes::default() });
            self.operator_of.insert(id, operator);
        })
    }

    fn operator(&mut self, sink: Sink, torch: &Torch, (stack, variant): Key) -> Option<u32> {
        let Some((library, base, span)) = &torch.library else { return Some(0) };
        let forward = self.operator_of.get(&variant.forward).copied().unwrap_or(!variant.forward);
        let place = (sink.stacks.position(stack).unwrap_or((0, stack)), forward, variant.depth);
        if let Some(&id) = self.operators.get(&place) {
            return Some(id);
        }
        let id = self.operators.len() as u32 + 1;
        let addresses = libraries::return_addresses(NATIVE_FRAMES);
        let inside = addresses.into_iter().filter(|address| span.contains(address));
        let offsets = inside.map(|address| (address - base) as u64).collect();
        let operator = Operator { id, library: library.clone(), offsets, names: Vec::new() };
        sink.ring.detail(&Detail::Operator(operator)).then(|| *self.operators.entry(place).or_insert(id))
    }
}
