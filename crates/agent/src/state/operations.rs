//! Tells apart the ways in which one Python stack allocates, and describes each of them once.
//!
//! One call such as `cross_entropy` runs several operators, which allocate at different depths of the
//! native stack. So that depth identifies an operator at no cost, and the native stack is unwound only for
//! one that is new. The usual cost is one look-up.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use rustc_hash::FxHashMap;
use vramscope_wire::operation::{Operation, Operator, SMALLEST_DESCRIBED};
use vramscope_wire::{Detail, Ring, StackId};

use super::memo::{Memo, mix};
use super::nodes::{self, Nodes};
use super::shapes::{self, Request};
use super::stacks::Stacks;
use crate::{libraries, symbols};

/// Past this, allocations go by their stacks alone. It keeps the tables under 8 MB.
const MOST_OPERATIONS: usize = 50_000;
/// An operation's later shapes are sent only if they are its largest, so that varying lengths cost little.
const SHAPES_SENT: usize = 6;
/// Deep enough to pass the dispatcher's layers around five nested operators.
const NATIVE_FRAMES: usize = 64;
const CUDA: i8 = 1;

pub struct Operations {
    /// By key and size.
    known: Memo<{ 1 << 13 }>,
    tables: Mutex<Tables>,
    torch: OnceLock<Torch>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    stack: StackId,
    forward: StackId,
    depth: u32,
    grad_enabled: bool,
}

#[derive(Default)]
struct Tables {
    operations: FxHashMap<Key, Known>,
    operator_of: FxHashMap<StackId, u32>,
    /// By innermost Python instruction, forward operator and depth, which like layers share.
    operators: FxHashMap<((u32, u32), u32, u32), u32>,
}

struct Known {
    id: StackId,
    /// The sizes whose shapes were sent. The last place is for the largest of those that found no room.
    sizes: [u64; SHAPES_SENT],
}

/// What is needed of PyTorch. Any of it may be missing from another release.
pub struct Torch {
    pub nodes: Nodes,
    is_grad_enabled: Option<extern "C" fn() -> bool>,
    is_autocast_enabled: Option<extern "C-unwind" fn(i8) -> bool>,
    /// The library that holds the operators: its path, its base and its addresses.
    library: Option<(String, usize, Range<usize>)>,
}

impl Torch {
    fn find() -> Torch {
        let grad = symbols::in_library(c"libc10.so", c"_ZN3c108GradMode10is_enabledEv");
        let autocast = symbols::in_library(
            c"libtorch_cpu.so",
            c"_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE",
        );
        let library = libraries::loaded().into_iter().find(|library| library.name() == "libtorch_cpu.so");
        use std::mem::transmute;
        // SAFETY: the signatures are those of PyTorch's headers.
        unsafe {
            Torch {
                nodes: Nodes::new(),
                is_grad_enabled: grad.map(|at| transmute::<usize, extern "C" fn() -> bool>(at)),
                is_autocast_enabled: autocast
                    .map(|at| transmute::<usize, extern "C-unwind" fn(i8) -> bool>(at)),
                library: library.map(|found| (found.path.to_string_lossy().into(), found.base, found.span)),
            }
        }
    }
}

/// How far down this thread's native stack the caller is, give or take a constant.
#[inline(always)]
fn depth() -> u32 {
    thread_local! {
        // A thread's variables lie just above its stack, so all threads but the first measure alike.
        static ANCHOR: u8 = const { 0 };
    }
    let here = 0u8;
    ANCHOR.with(|anchor| (&raw const *anchor as usize).wrapping_sub(&raw const here as usize) as u32)
}

/// Where an operation is described, and what numbers it.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    pub ring: &'a Ring,
    pub stacks: &'a Stacks,
}

impl Operations {
    /// What an allocation from `stack` is to be recorded under: its operation, or else just the stack.
    #[inline(always)]
    pub fn identify(&self, sink: Sink, size: u64, (stack, in_backward): (StackId, bool)) -> StackId {
        let id = if size < SMALLEST_DESCRIBED || stack == 0 {
            stack
        } else {
            let key = Key {
                stack,
                forward: if in_backward { nodes::FORWARD.get() } else { 0 },
                depth: depth(),
                grad_enabled: self.torch().is_grad_enabled.is_some_and(|is_enabled| is_enabled()),
            };
            self.look_up(sink, key, shapes::take(size))
        };
        if let Some(torch) = self.torch.get() {
            torch.nodes.note_allocation(id, in_backward);
        }
        id
    }

    pub fn new() -> Operations {
        Operations { known: Memo::new(), tables: Mutex::default(), torch: OnceLock::new() }
    }

    pub fn clear(&self) {
        _ = self.tables.lock().map(|mut tables| *tables = Tables::default());
    }

    #[inline]
    pub fn torch(&self) -> &Torch {
        self.torch.get().unwrap_or_else(|| self.find_torch())
    }

    #[cold]
    fn find_torch(&self) -> &Torch {
        // No thread waits here for another, which may be waiting for the loader's lock that this one holds.
        let found = Torch::find();
        self.torch.get_or_init(|| found)
    }

    #[inline(always)]
    fn look_up(&self, sink: Sink, key: Key, request: Option<Request>) -> StackId {
        let words = [
            u64::from(key.stack) << 32 | u64::from(key.forward),
            u64::from(key.depth) << 1 | u64::from(key.grad_enabled),
            request.map_or(0, |request| request.bytes),
        ];
        let hash = words.into_iter().fold(0, mix);
        let describe = || self.describe(sink, key, request).inspect(|&id| self.known.insert(hash, id));
        self.known.get(hash).or_else(describe).unwrap_or(key.stack)
    }

    /// `None` if a definition was dropped. It is tried again next time.
    #[cold]
    #[inline(never)]
    fn describe(&self, sink: Sink, key: Key, request: Option<Request>) -> Option<StackId> {
        let mut tables = self.tables.lock().ok()?;
        if !tables.operations.contains_key(&key) {
            if tables.operations.len() >= MOST_OPERATIONS {
                return Some(key.stack);
            }
            tables.define(sink, self.torch(), key)?;
        }
        let Known { id, sizes } = tables.operations.get_mut(&key)?;
        if let Some(request) = request.filter(|request| !sizes.contains(&request.bytes)) {
            let place = sizes.iter().position(|&size| size == 0).unwrap_or(SHAPES_SENT - 1);
            if request.bytes > sizes[place] {
                sink.ring.detail(&Detail::Shape { operation: *id, shape: request.shape() }).then_some(())?;
                sizes[place] = request.bytes;
            }
        }
        Some(*id)
    }
}

impl Tables {
    fn define(&mut self, sink: Sink, torch: &Torch, key: Key) -> Option<()> {
        let operator = self.operator(sink, torch, key)?;
        let Key { stack, forward, grad_enabled, .. } = key;
        let autocast = torch.is_autocast_enabled.is_some_and(|is_enabled| is_enabled(CUDA));
        let id = sink.stacks.new_id()?;
        let operation = Operation { id, stack, operator, forward, grad_enabled, autocast };
        sink.ring.detail(&Detail::Operation(operation)).then(|| {
            self.operations.insert(key, Known { id, sizes: [0; SHAPES_SENT] });
            self.operator_of.insert(id, operator);
        })
    }

    fn operator(&mut self, sink: Sink, torch: &Torch, key: Key) -> Option<u32> {
        let Some((library, base, span)) = &torch.library else { return Some(0) };
        let forward = self.operator_of.get(&key.forward).copied().unwrap_or(!key.forward);
        let place = (sink.stacks.position(key.stack).unwrap_or((0, key.stack)), forward, key.depth);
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
