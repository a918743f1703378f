//! What an allocation is: which module and operator made it, in which modes, and with what shape.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::StackId;

/// Smaller blocks are not described. They are most of the allocations, and next to none of the bytes.
pub const SMALLEST_DESCRIBED: u64 = 16 << 10;

/// After so many sizes, an operation's shapes are sent only if they are its largest. Varying lengths then cost little.
pub const FIRST_SHAPES: usize = 5;

/// The frame is a call of this `nn.Module`, and so are the frames that it calls, up to the next such.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModuleCall {
    pub frame: StackId,
    pub address: u64,
    pub class: String,
}

/// A chain of calls among PyTorch's operators, such as `linear`, then `matmul`, then `mm`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Operator {
    pub id: u32,
    /// PyTorch's library, and return addresses in it, innermost first. The supervisor turns them into `names`.
    pub library: String,
    pub offsets: Vec<u64>,
    /// Outermost first.
    pub names: Vec<String>,
}

/// One way in which a stack allocates. Allocations name it by `id` in place of the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Operation {
    pub id: StackId,
    pub stack: StackId,
    pub operator: u32,
    /// In a backward pass: the stack or operation whose gradient is being computed, or else 0.
    pub forward: StackId,
    pub grad_enabled: bool,
    /// PyTorch turns autocast off inside the operators that it casts for, so only the others show it.
    pub autocast: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub dtype: Dtype,
    pub dims: Vec<u64>,
}

impl Shape {
    pub fn elements(&self) -> u64 {
        self.dims.iter().fold(1, |product, &dim| product.saturating_mul(dim))
    }

    pub fn bytes(&self) -> u64 {
        self.elements().saturating_mul(self.dtype.size())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype.name(), self.dims)
    }
}

/// A `c10::ScalarType`. PyTorch stores these numbers in its files, so they never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dtype(pub u8);

#[rustfmt::skip]
const DTYPES: [(&str, u64); 30] = [
    ("uint8", 1), ("int8", 1), ("int16", 2), ("int32", 4), ("int64", 8), ("float16", 2), ("float32", 4),
    ("float64", 8), ("complex32", 4), ("complex64", 8), ("complex128", 16), ("bool", 1), ("qint8", 1),
    ("quint8", 1), ("qint32", 4), ("bfloat16", 2), ("quint4x2", 1), ("quint2x4", 1), ("bits1x8", 1),
    ("bits2x4", 1), ("bits4x2", 1), ("bits8", 1), ("bits16", 2), ("float8_e5m2", 1), ("float8_e4m3fn", 1),
    ("float8_e5m2fnuz", 1), ("float8_e4m3fnuz", 1), ("uint16", 2), ("uint32", 4), ("uint64", 8),
];

impl Dtype {
    pub const FLOAT16: Dtype = Dtype(5);
    pub const FLOAT32: Dtype = Dtype(6);
    pub const BFLOAT16: Dtype = Dtype(15);

    /// The types past the table all take a byte.
    pub fn name(self) -> &'static str {
        DTYPES.get(usize::from(self.0)).map_or("bits8", |row| row.0)
    }

    #[inline]
    pub fn size(self) -> u64 {
        // The sizes' logarithms, four bits each. The agent finds a constant in its code, and would wait for a table.
        const LOGARITHMS: u128 = {
            let (mut packed, mut index) = (0, 0);
            while index < DTYPES.len() {
                packed |= (DTYPES[index].1.ilog2() as u128) << (4 * index);
                index += 1;
            }
            packed
        };
        1 << (LOGARITHMS >> (4 * self.0.min(31)) & 0xf)
    }

    pub fn is_complex(self) -> bool {
        self.name().starts_with("complex")
    }

    pub fn is_half(self) -> bool {
        matches!(self, Dtype::FLOAT16 | Dtype::BFLOAT16)
    }
}
