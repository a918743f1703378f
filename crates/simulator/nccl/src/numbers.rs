//! NCCL's types of item, and arithmetic on them.

// `ncclRedOp_t`
pub const SUM: i32 = 0;
const PRODUCT: i32 = 1;
const MAXIMUM: i32 = 2;
const MINIMUM: i32 = 3;
const MEAN: i32 = 4;

/// Pickled objects travel as bytes, and can be long. Many floats are weights, which have no values here.
const MOST_INTEGER_BYTES: usize = 4 << 20;
const MOST_FLOAT_BYTES: usize = 16 << 10;

/// `ncclDataType_t`
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Type(i32);

impl Type {
    pub fn is_integer(self) -> bool {
        self.0 <= 5
    }

    /// The size of a message, if it is one that travels.
    pub fn carried(self, count: usize) -> Option<usize> {
        let size = match self.0 {
            6 | 9 => 2,
            2 | 3 | 7 => 4,
            4 | 5 | 8 => 8,
            _ => 1,
        };
        let most = if self.is_integer() { MOST_INTEGER_BYTES } else { MOST_FLOAT_BYTES };
        Some(count * size).filter(|&bytes| bytes <= most)
    }

    /// Types of less than single precision are left as the first rank has them.
    pub fn reduce(self, operation: i32, messages: &[Vec<u8>]) -> Vec<u8> {
        macro_rules! reduce_as {
            ($item:ty, $wide:ty) => {{
                const SIZE: usize = size_of::<$item>();
                let column = |at: usize| {
                    let items = messages.iter().filter_map(|message| message.as_chunks::<SIZE>().0.get(at));
                    let items = items.map(|&bytes| <$wide>::from(<$item>::from_ne_bytes(bytes)));
                    let result = items.reduce(|a, b| match operation {
                        PRODUCT => (a as $item as $wide) * b,
                        MAXIMUM => a.max(b),
                        MINIMUM => a.min(b),
                        _ => a + b,
                    });
                    let divisor = if operation == MEAN { messages.len() } else { 1 };
                    ((result.unwrap_or_default() / divisor as $wide) as $item).to_ne_bytes()
                };
                (0..messages[0].len() / SIZE).flat_map(column).collect()
            }};
        }
        match self.0 {
            0 => reduce_as!(i8, i128),
            1 => reduce_as!(u8, i128),
            2 | 3 => reduce_as!(i32, i128),
            4 | 5 => reduce_as!(i64, i128),
            7 => reduce_as!(f32, f64),
            8 => reduce_as!(f64, f64),
            _ => messages[0].clone(),
        }
    }
}
