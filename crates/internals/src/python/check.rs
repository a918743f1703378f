//! Tests a layout against the running interpreter before anything follows it. None of this needs the GIL.

use std::ffi::{CStr, c_char, c_int};

use super::objects::{DICT_SUBCLASS, has_flag, is_object};
use super::{Code, Frame, Layout, OWNED_BY_INTERPRETER, TAGS};
use crate::probe::{covers, symbol, word};

/// Where a type object keeps `tp_dealloc`, and that slot's number for `PyType_GetSlot`.
const DEALLOC: (usize, c_int) = (48, 52);
const FRAMES_TESTED: usize = 32;

/// The running Python's version, or `None` if this process has no Python.
pub fn version() -> Option<String> {
    // SAFETY: it takes nothing, and returns a static string.
    let text =
        unsafe { CStr::from_ptr(symbol::<extern "C" fn() -> *const c_char>(None, c"Py_GetVersion")?()) };
    Some(text.to_string_lossy().into())
}

fn address_of(name: &CStr) -> Option<usize> {
    // SAFETY: only its address is taken.
    unsafe { symbol(None, name) }
}

/// The address of the `tp_dealloc` of one of CPython's own types, if CPython agrees about what is in it.
pub fn dealloc_slot(name: &CStr) -> Option<usize> {
    // SAFETY: the signature is that of object.h. From 3.10 it takes any class.
    let slot_of: extern "C" fn(usize, c_int) -> usize = unsafe { symbol(None, c"PyType_GetSlot") }?;
    let class = address_of(name)?;
    (word(class, DEALLOC.0)? == slot_of(class, DEALLOC.1)).then_some(class + DEALLOC.0)
}

/// CPython's own answers.
struct Known {
    code: usize,
    text: usize,
    bytes: usize,
    tuple: usize,
    line_at: extern "C" fn(usize, c_int) -> c_int,
    character_at: extern "C" fn(usize, usize) -> u32,
}

impl Known {
    fn find() -> Option<Known> {
        Some(Known {
            code: address_of(c"PyCode_Type")?,
            text: address_of(c"PyUnicode_Type")?,
            bytes: address_of(c"PyBytes_Type")?,
            tuple: address_of(c"PyTuple_Type")?,
            // SAFETY: the signature is that of code.h. It only reads the code object.
            line_at: unsafe { symbol(None, c"PyCode_Addr2Line") }?,
            // SAFETY: the signature is that of unicodeobject.h. Given a valid index, it only reads the string.
            character_at: unsafe { symbol(None, c"PyUnicode_ReadChar") }?,
        })
    }
}

impl Layout {
    /// The table's entry for the running Python. It has yet to pass [`Layout::passes_on`].
    pub fn of_this_process() -> Option<&'static Layout> {
        // Free-threaded builds have a longer object header, and so until 3.13 do those that trace references.
        let exports = |name| address_of(name).is_some();
        Layout::of(&version()?).filter(|layout| {
            !exports(c"_Py_DecRefShared") && (layout.minor >= 13 || !exports(c"_Py_ForgetReference"))
        })
    }

    /// Whether a thread's frames read as CPython says they should, or `None` if it has none to try.
    ///
    /// # Safety
    /// As for [`Layout::frames`].
    pub unsafe fn passes_on(&self, thread: usize) -> Option<bool> {
        match self.count_good_frames(thread) {
            Some(0) => None,
            count => Some(count.is_some()),
        }
    }

    fn count_good_frames(&self, thread: usize) -> Option<usize> {
        let (known, top) = (Known::find()?, word(thread, self.top_frame)?);
        let mut address = match self.c_frame {
            Some(offset) if top != 0 => word(top, offset)?,
            _ => top,
        };
        let mut count = 0;
        for _ in 0..FRAMES_TESTED {
            if address == 0 {
                break;
            }
            let frame = covers(address, self.locals).then_some(Frame { layout: self, address })?;
            // A frame that only marks an entry from C may have no code, nor may one whose owner is misread.
            if self.minor == 10 || frame.read::<u8>(self.owner) < OWNED_BY_INTERPRETER {
                count += usize::from(self.test_frame(frame, &known)?);
            }
            address = frame.read(self.previous);
        }
        Some(count)
    }

    /// Says whether there was more to test than its code.
    fn test_frame(&self, frame: Frame, known: &Known) -> Option<bool> {
        let field_of_class =
            |object: usize, offset, class| word(object, offset).filter(|&at| word(at, 8) == Some(class));
        let address =
            Some(frame.read::<usize>(self.code) & !TAGS).filter(|&at| word(at, 8) == Some(known.code))?;
        field_of_class(address, self.line_table, known.bytes)?;
        for offset in self.variables {
            field_of_class(address, *offset, known.tuple)?;
        }
        for offset in [self.file, self.file + 8] {
            let text = field_of_class(address, offset, known.text)?;
            // SAFETY: it is a string that the code owns.
            let mut characters =
                unsafe { self.text(text) }.chars().map(u32::from).collect::<Vec<_>>().into_iter().enumerate();
            characters
                .all(|(index, found)| found == 0xfffd || found == (known.character_at)(text, index))
                .then_some(())?;
        }
        let Some((code, instruction)) = frame.running() else { return Some(false) };
        let is_in_code = self.minor == 10 || (instruction as usize) < word(address, 16)?;
        let line = is_in_code.then(|| (known.line_at)(address, 2 * instruction as c_int))?;
        let agrees = line <= 0 || line as u32 == code.line(instruction);
        (agrees && has_flag(frame.globals(), DICT_SUBCLASS) && has_objects(frame, code)).then_some(true)
    }
}

/// Whether each of its bound variables is an object.
fn has_objects(frame: Frame, code: Code) -> bool {
    let count = code.variables().map(|names| word(names, 16).unwrap_or(0)).sum::<usize>();
    (0..count).all(|index| {
        word(frame.address, frame.layout.locals + 8 * index).is_some()
            // SAFETY: the code has that many variables, and the slot is readable.
            && unsafe { frame.local(index) }.is_none_or(is_object)
    })
}
