//! C's status codes and output parameters as Rust types, so that most entry points need no `unsafe`.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::num::NonZeroI32;

/// Has the ABI of a C `int` that is zero on success.
pub type Status = Result<(), Code>;
pub type Code = NonZeroI32;

pub const fn code(number: i32) -> Code {
    Code::new(number).expect("zero is success")
}

// The driver and the runtime agree on these numbers.
pub const INVALID_VALUE: Code = code(1);
pub const OUT_OF_MEMORY: Code = code(2);
pub const NOT_INITIALIZED: Code = code(3);
pub const NO_DEVICE: Code = code(100);
pub const INVALID_DEVICE: Code = code(101);
pub const INVALID_CONTEXT: Code = code(201);
pub const NOT_FOUND: Code = code(500);
pub const NOT_SUPPORTED: Code = code(801);

/// A pointer through which a C function gives a result. Null means that the caller does not want it.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    /// Never fails; it returns a status so that it can end an entry point.
    pub fn give(self, value: T) -> Status {
        if let Some(place) = self.0 {
            place.write(value);
        }
        Ok(())
    }
}

/// A caller's array, whose length comes in another argument. Only C can make one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Array<T>(*mut T);

impl<T: Copy> Array<T> {
    pub fn read(&self, length: usize) -> Vec<T> {
        if self.0.is_null() {
            return Vec::new();
        }
        // SAFETY: the caller vouches for `length` items.
        unsafe { std::slice::from_raw_parts(self.0, length) }.to_vec()
    }

    /// Writes `items` from the index `start` on.
    pub fn write(&self, start: usize, items: &[T]) {
        if !self.0.is_null() {
            // SAFETY: the caller vouches for room up to the length that it gave, which the items keep to.
            unsafe { self.0.add(start).copy_from(items.as_ptr(), items.len()) };
        }
    }
}

/// A C string from the caller. Only C can make one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn as_c_str(&self) -> &CStr {
        // SAFETY: C callers pass a terminated string that outlives the call.
        if self.0.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0) } }
    }

    pub fn as_str(&self) -> &str {
        self.as_c_str().to_str().unwrap_or_default()
    }
}

/// A caller's buffer for a C string. Only C can make one.
#[repr(transparent)]
pub struct TextBuffer(*mut u8);

impl TextBuffer {
    /// Writes as much of `text` as fits in the `size` that came with the buffer.
    pub fn give(self, size: u32, text: &str) -> Status {
        let length = text.len().min((size as usize).checked_sub(1).ok_or(INVALID_VALUE)?);
        // SAFETY: the caller vouches for `size` bytes, and `length` is less.
        unsafe {
            self.0.copy_from_nonoverlapping(text.as_ptr(), length);
            self.0.add(length).write(0);
        }
        Ok(())
    }
}

/// `CUipcMemHandle`: 64 opaque bytes, passed by value.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    pub fn from_words(words: [u64; 4]) -> IpcHandle {
        IpcHandle(std::array::from_fn(|at| words.get(at / 8).map_or(0, |word| word.to_le_bytes()[at % 8])))
    }

    pub fn words(&self) -> [u64; 4] {
        std::array::from_fn(|word| u64::from_le_bytes(std::array::from_fn(|byte| self.0[word * 8 + byte])))
    }
}

/// Exports functions that ignore their arguments and all return the same expression.
#[macro_export]
macro_rules! export_alike {
    ($result:expr => $($name:ident),+ $(,)?) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $crate::abi::Status {
            $result
        }
    )+};
}
