use serde::{Deserialize, Serialize};

use crate::allocator::{Growth, Settings, Totals};
use crate::census::{Census, Release};
use crate::driver::Driver;
use crate::operation::{ModuleCall, Operation, Operator, Shape};

/// A Python stack, named by its innermost [`Frame`]. 0 is the empty stack.
pub type StackId = u32;

/// Something that happened in one process. The first three are nearly all of the traffic.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Alloc(Alloc),
    Free {
        address: u64,
    },
    /// Autograd saved the block for a backward pass.
    Saved {
        address: u64,
    },
    Detail(Box<Detail>),
}

impl From<Detail> for Event {
    fn from(detail: Detail) -> Event {
        Event::Detail(Box::new(detail))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alloc {
    pub address: u64,
    pub size: u64,
    pub stack: StackId,
    pub space: Space,
    pub in_backward: bool,
}

/// Which of PyTorch's allocators a block came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Space {
    Cpu,
    /// Shared memory and mapped files.
    Shared,
    /// By the process's own CUDA ordinal.
    Gpu(u8),
}

impl Space {
    pub fn to_byte(self) -> u8 {
        match self {
            Space::Cpu => 255,
            Space::Shared => 254,
            Space::Gpu(ordinal) => ordinal,
        }
    }

    pub fn from_byte(byte: u8) -> Space {
        match byte {
            255 => Space::Cpu,
            254 => Space::Shared,
            ordinal => Space::Gpu(ordinal),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Detail {
    Function(Function),
    Frame(Frame),
    /// The caching allocator's total changed.
    Reserved {
        device: u8,
        bytes: u64,
    },
    Oom(Oom),
    Backward(Backward),
    BackwardEnd,
    /// PyTorch lent the block to another process.
    Sent {
        address: u64,
        stack: StackId,
    },
    Driver(Driver),
    Identity(Identity),
    Census(Census),
    Release(Release),
    Mark(String),
    /// Something cannot be seen in this process.
    Notice(String),
    ModuleCall(ModuleCall),
    Operator(Operator),
    Operation(Operation),
    /// The operation is about to allocate a tensor of this shape.
    Shape {
        operation: StackId,
        shape: Shape,
    },
    AllocatorSettings(Settings),
    Growth(Growth),
    /// The process was running before it was recorded. This is its first event.
    Attached,
    Totals(Totals),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub id: u32,
    pub file: String,
    pub name: String,
}

/// One call site. Two expressions of one line are two frames.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub id: StackId,
    pub caller: StackId,
    pub function: u32,
    pub line: u32,
    pub instruction: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backward {
    pub stack: StackId,
    pub retain_graph: bool,
    pub create_graph: bool,
    /// `backward()` writes to `.grad`, and `autograd.grad()` does not.
    pub accumulates: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Oom {
    pub space: Space,
    /// 0 where it was a context that did not fit.
    pub requested: u64,
    pub stack: StackId,
    pub in_backward: bool,
    /// The library whose own request failed, if it was not PyTorch's allocator.
    pub library: Option<String>,
    /// The allocator refused without asking the driver, which only a memory cap makes it do.
    pub capped: bool,
    pub free: Option<u64>,
    pub total: Option<u64>,
    pub native: Vec<crate::driver::NativeFrame>,
}

/// What a process is, as far as it knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// From `torch.distributed`, else from `mp.spawn`, else from the environment.
    pub rank: Option<u32>,
    /// The rank is only an environment variable, which helpers inherit.
    pub rank_is_inherited: bool,
    pub world_size: Option<u32>,
    pub loader_worker: Option<u32>,
    /// The function that `multiprocessing` started it with.
    pub target: Option<String>,
    /// That function's file. The first release's recordings do not have it.
    pub target_file: Option<String>,
    /// Its number among its parent's `multiprocessing` children.
    pub child_number: Option<u32>,
}
