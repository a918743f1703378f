//! Frames and code objects of CPython 3.10 to 3.15.

mod check;
mod objects;
mod stack_hash;

pub use check::{dealloc_slot, version};
pub use objects::{Attributes, Generations, is_object, wrapper_in};
pub use stack_hash::{FrameGuesses, StackHasher};

use crate::{field, lines, probe};

/// The Pythons that have a layout, in words.
pub const SUPPORTED: &str = "a standard build of 3.10 to 3.15";

/// Byte offsets in one version's thread state, frames and code objects.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub minor: u32,
    top_frame: usize,
    /// 3.11 and 3.12 reach the top frame through a `_PyCFrame`.
    c_frame: Option<usize>,
    previous: usize,
    code: usize,
    globals: usize,
    instruction: usize,
    owner: usize,
    locals: usize,
    bytecode: usize,
    first_traceable: usize,
    /// Followed by the name.
    file: usize,
    first_line: usize,
    line_table: usize,
    arguments: usize,
    /// The tuples that name a frame's slots, in their order. 3.10 has three: locals, cells and free variables.
    variables: &'static [usize],
    /// Where a generator or a coroutine keeps its frame. In 3.10 that is the address of a frame object.
    generator_frame: usize,
    /// Where a class keeps the keys that its instances share.
    shared_keys: usize,
}

#[rustfmt::skip]
const LAYOUTS: [Layout; 6] = {
    let v310 = Layout {
        minor: 10, top_frame: 24, c_frame: None, previous: 24, code: 32, globals: 48, instruction: 96, owner: 0,
        locals: 352, bytecode: 0, first_traceable: 0, file: 104, first_line: 40, line_table: 120, arguments: 16,
        variables: &[72, 88, 80], generator_frame: 16, shared_keys: 872,
    };
    let v311 = Layout {
        minor: 11, top_frame: 56, c_frame: Some(8), previous: 48, code: 32, globals: 8, instruction: 56, owner: 69,
        locals: 72, bytecode: 184, first_traceable: 168, file: 112, first_line: 72, line_table: 136, arguments: 56,
        variables: &[96], generator_frame: 80, shared_keys: 872,
    };
    let v312 = Layout {
        minor: 12, c_frame: Some(0), previous: 8, code: 0, globals: 24, owner: 70, bytecode: 192,
        first_traceable: 176, first_line: 68, arguments: 52, generator_frame: 72, shared_keys: 880, ..v311
    };
    let v313 = Layout { minor: 13, top_frame: 72, c_frame: None, bytecode: 200, first_traceable: 184, ..v312 };
    let v314 = Layout { minor: 14, owner: 74, locals: 80, bytecode: 208, first_traceable: 192, ..v313 };
    let v315 = Layout { minor: 15, shared_keys: 888, ..v314 };
    [v310, v311, v312, v313, v314, v315]
};

const OWNED_BY_GENERATOR: u8 = 1;
/// From here up, a frame only marks an entry from C.
const OWNED_BY_INTERPRETER: u8 = 3;
/// 3.14 keeps tags in the low bits of a frame's references.
const TAGS: usize = 3;

impl Layout {
    /// The layout for the text of `Py_GetVersion`, if that Python is known.
    fn of(version: &str) -> Option<&'static Layout> {
        let minor: u32 = version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        LAYOUTS.iter().find(|layout| layout.minor == minor && !version.contains("free-threading"))
    }

    /// A thread's frames, innermost first.
    ///
    /// # Safety
    /// `thread` is a live `PyThreadState` whose frames stay as they are while the result is in use: it is
    /// the calling thread's own, or the caller holds the GIL.
    #[inline]
    pub unsafe fn frames(&self, thread: usize) -> impl Iterator<Item = Frame<'_>> {
        // SAFETY: the caller's promise.
        let mut address = unsafe { self.top_frame_of(thread) };
        std::iter::from_fn(move || {
            let frame = (address != 0).then_some(Frame { layout: self, address })?;
            address = frame.read(self.previous);
            Some(frame)
        })
    }

    /// # Safety
    /// `thread` is a live `PyThreadState`.
    unsafe fn top_frame_of(&self, thread: usize) -> usize {
        // SAFETY: the caller's promise. 3.11 lists a new thread's state before it gives it a `_PyCFrame`.
        unsafe {
            let top = field(thread, self.top_frame);
            self.c_frame.filter(|_| top != 0).map_or(top, |offset| field(top, offset))
        }
    }

    /// The frame of a frame object.
    ///
    /// # Safety
    /// `object` is a live `PyFrameObject`, and the caller holds the GIL while the result is in use.
    pub unsafe fn frame_of(&self, object: usize) -> Frame<'_> {
        // SAFETY: from 3.11, `f_frame` follows the object's header and `f_back`.
        let address = if self.minor == 10 { object } else { unsafe { field(object, 24) } };
        Frame { layout: self, address }
    }

    /// The frame of a generator or a coroutine that has not finished. The known answer is that it has code.
    ///
    /// # Safety
    /// `object` is a live one, `code_class` is `PyCode_Type`, and the caller holds the GIL while the result is in use.
    pub unsafe fn frame_of_generator(&self, object: usize, code_class: usize) -> Option<Frame<'_>> {
        let address = match self.minor {
            10 => probe::word(object, self.generator_frame)?,
            _ => object + self.generator_frame,
        };
        let has_code = probe::word(probe::word(address, self.code)? & !TAGS, 8)? == code_class;
        has_code.then_some(Frame { layout: self, address })
    }

    /// # Safety
    /// `address` is a code object that stays alive while the result is in use.
    pub unsafe fn code(&self, address: usize) -> Code<'_> {
        Code { layout: self, address }
    }

    /// # Safety
    /// `text` is a live `str`.
    unsafe fn text(&self, text: usize) -> String {
        // SAFETY: a compact string's characters follow its header, `length` of them, each `kind` bytes.
        unsafe {
            let (length, state): (usize, u32) = (field(text, 16), field(text, 32));
            let (kind, compact, ascii) = (state >> 2 & 7, state >> 5 & 1 == 1, state >> 6 & 1 == 1);
            let start = match (self.minor >= 12, ascii) {
                (true, true) => 40,
                (true, false) => 56,
                (false, true) => 48,
                (false, false) => 72,
            };
            let character = |index: usize| match kind {
                1 => field::<u8>(text, start + index).into(),
                2 => field::<u16>(text, start + 2 * index).into(),
                _ => field::<u32>(text, start + 4 * index),
            };
            let length = if compact { length.min(4096) } else { 0 };
            (0..length).map(|index| char::from_u32(character(index)).unwrap_or('\u{fffd}')).collect()
        }
    }
}

/// A frame that cannot change or die while this value exists.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    layout: &'a Layout,
    address: usize,
}

impl<'a> Frame<'a> {
    #[inline]
    fn read<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the frame is alive, by the promise that made it, and offsets come from its layout.
        unsafe { field(self.address, offset) }
    }

    /// The address of its code object, to compare with a known one.
    #[inline]
    pub fn code_address(self) -> usize {
        self.read::<usize>(self.layout.code) & !TAGS
    }

    /// Its code and instruction, unless it is a frame that Python's own tracebacks leave out.
    pub fn running(self) -> Option<(Code<'a>, u32)> {
        let layout = self.layout;
        let code = Code { layout, address: self.read::<usize>(layout.code) & !TAGS };
        if layout.minor == 10 {
            return Some((code, self.read::<i32>(layout.instruction).max(0) as u32));
        }
        let owner: u8 = self.read(layout.owner);
        if owner >= OWNED_BY_INTERPRETER {
            return None;
        }
        let instruction =
            (self.read::<isize>(layout.instruction) - (code.address + layout.bytecode) as isize) / 2;
        let started = instruction >= code.read::<i32>(layout.first_traceable) as isize;
        (started || owner == OWNED_BY_GENERATOR).then_some((code, instruction.max(0) as u32))
    }

    /// The address of its globals dict.
    pub fn globals(self) -> usize {
        self.read(self.layout.globals)
    }

    /// The address of the object in a local variable's slot, if it is bound.
    ///
    /// # Safety
    /// `index` is less than the number of the code's local, cell and free variables.
    pub unsafe fn local(self, index: usize) -> Option<usize> {
        let reference: usize = self.read(self.layout.locals + 8 * index);
        let is_tagged_integer = reference & TAGS == TAGS;
        Some(reference & !TAGS).filter(|&address| address != 0 && !is_tagged_integer)
    }

    /// Whether that slot's reference is left out of the object's count, as an argument's may be from 3.14.
    ///
    /// # Safety
    /// As for [`Frame::local`].
    pub unsafe fn borrows(self, index: usize) -> bool {
        self.read::<usize>(self.layout.locals + 8 * index) & TAGS != 0
    }
}

/// A code object that a live [`Frame`] keeps alive. The fields read here never change.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    layout: &'a Layout,
    pub address: usize,
}

impl Code<'_> {
    fn read<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the frame holds a reference to the code, and offsets come from its layout.
        unsafe { field(self.address, offset) }
    }

    pub fn file(self) -> String {
        // SAFETY: `co_filename` is a string that the code owns.
        unsafe { self.layout.text(self.read(self.layout.file)) }
    }

    pub fn name(self) -> String {
        // SAFETY: `co_name` is a string that the code owns.
        unsafe { self.layout.text(self.read(self.layout.file + 8)) }
    }

    pub fn first_line(self) -> u32 {
        self.read(self.layout.first_line)
    }

    /// How many arguments it takes by position.
    pub fn arguments(self) -> u32 {
        self.read(self.layout.arguments)
    }

    /// The addresses of the tuples that name its frame's slots. The free variables come last.
    pub fn variables(self) -> impl Iterator<Item = usize> {
        self.layout.variables.iter().map(move |&offset| self.read(offset))
    }

    fn line_table(&self) -> &[u8] {
        let bytes: usize = self.read(self.layout.line_table);
        // SAFETY: the table is a `bytes` that the code owns, with its length at 16 and its data at 32.
        unsafe { std::slice::from_raw_parts((bytes + 32) as *const u8, field(bytes, 16)) }
    }

    pub fn line(self, instruction: u32) -> u32 {
        let decode = if self.layout.minor == 10 { lines::line_in_310 } else { lines::line_in_311 };
        decode(self.line_table(), self.first_line(), instruction)
    }

    /// One number for all the instructions of one expression. Once CPython has specialised a call or a
    /// subscript, a frame may rest at another of them than before.
    pub fn expression(self, instruction: u32) -> u32 {
        if self.layout.minor == 10 {
            instruction
        } else {
            lines::first_unit_in_311(self.line_table(), instruction)
        }
    }
}

/// A class's `tp_name`. `__name__` could be a metaclass's property.
///
/// # Safety
/// `class` is a live type object, and is not renamed while the result is in use.
pub unsafe fn class_name<'a>(class: usize) -> &'a std::ffi::CStr {
    // SAFETY: the name follows the header and the size, and is terminated.
    unsafe { std::ffi::CStr::from_ptr(field(class, 24)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_pythons_have_a_layout() {
        let minor = |version| Layout::of(version).map(|layout| layout.minor);
        assert_eq!(minor("3.10.14 (main, May  6 2024)"), Some(10));
        assert_eq!(minor("3.14.0 | packaged by conda-forge"), Some(14));
        for unknown in ["3.9.2 (default)", "3.99.0", "2.7.18", "3.14.0 free-threading build (main)", ""] {
            assert_eq!(minor(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn a_thread_that_has_not_begun_has_no_frames() {
        let thread = [0_usize; 32];
        for layout in &LAYOUTS {
            // SAFETY: a new thread's state is zeroed, and this is longer than any offset into one.
            assert_eq!(unsafe { layout.frames(thread.as_ptr() as usize) }.count(), 0, "3.{}", layout.minor);
        }
    }
}
