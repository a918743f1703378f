//! Frames, functions and their variables. `f_locals` is never read: before 3.13 that keeps every local alive.

use vramscope_internals::python::{Code, Frame};
use vramscope_libraries::Purpose;

use super::object::{Builtin, Object};
use super::{Pause, cpython as c};

/// The states of the interpreter's threads, newest first.
///
/// # Safety
/// The caller holds the GIL, without which a state could be freed, while the result is in use.
pub(super) unsafe fn threads() -> impl Iterator<Item = usize> {
    // SAFETY: the caller's promise.
    unsafe {
        let first = c::PyInterpreterState_ThreadHead(c::PyInterpreterState_Get());
        std::iter::successors(Some(first), |&thread| {
            Some(c::PyThreadState_Next(thread)).filter(|&next| next != 0)
        })
    }
}

impl Pause {
    /// Every thread's calls: the oldest thread's first, and the outermost first.
    pub fn calls(&self) -> Vec<Call<'_>> {
        // SAFETY: with the GIL held no thread's frames change.
        let frames = unsafe { threads().flat_map(|thread| self.layout.frames(thread)) };
        // Only a frame's link is read here, which is quick. The outer calls matter most, so they come first.
        let frames: Vec<Frame> = frames.take_while(|_| self.step()).collect();
        frames
            .into_iter()
            .rev()
            .take_while(|_| self.long_step())
            .filter_map(|frame| Call::new(self, frame))
            .collect()
    }

    /// Whether Python has no other thread, which could be inside an operator.
    pub fn is_only_thread(&self) -> bool {
        // SAFETY: the GIL is held.
        unsafe { threads() }.nth(1).is_none()
    }

    /// The exception that this thread is handling.
    pub fn handled_exception(&self) -> Option<Object<'_>> {
        let [mut class, mut value, mut traceback] = [0; 3];
        // SAFETY: each comes back as a new reference, or null. The thread's state has another.
        unsafe {
            c::PyErr_GetExcInfo(&mut class, &mut value, &mut traceback);
            [class, value, traceback].into_iter().for_each(|object| c::Py_DecRef(object));
            (value != 0).then(|| self.object(value)).filter(|value| value.is_exception())
        }
    }
}

/// A function's code.
#[derive(Clone, Copy)]
pub struct Function<'s> {
    pause: &'s Pause,
    code: Code<'static>,
}

impl<'s> Function<'s> {
    pub fn name(self) -> String {
        self.code.name()
    }

    pub fn file(self) -> String {
        self.code.file()
    }

    pub fn first_line(self) -> u32 {
        self.code.first_line()
    }

    /// How many arguments it takes by position.
    pub fn arguments(self) -> usize {
        self.code.arguments() as usize
    }

    /// The names of its frame's slots: arguments first, and free variables last.
    pub fn variables(self) -> impl Iterator<Item = Object<'s>> {
        // SAFETY: the code keeps those tuples.
        self.code.variables().flat_map(move |names| unsafe { self.pause.object(names) }.items())
    }
}

impl<'s> Object<'s> {
    /// Of a Python function, or of a method that is bound to one.
    pub fn function(self) -> Option<Function<'s>> {
        // SAFETY: each call gets the kind of object that it takes, which keeps what it returns.
        unsafe {
            match self.builtin()? {
                Builtin::Method => self
                    .part(c::PyMethod_Function(self.address()))
                    .filter(|inner| inner.builtin() == Some(Builtin::Function))?
                    .function(),
                Builtin::Function => Some(Function {
                    pause: self.pause,
                    code: self.pause.layout.code(c::PyFunction_GetCode(self.address())),
                }),
                _ => None,
            }
        }
    }

    /// Of a Python function: the tuple of its cells.
    pub fn closure(self) -> Option<Object<'s>> {
        // SAFETY: it is one.
        self.part(
            (self.builtin()? == Builtin::Function)
                .then(|| unsafe { c::PyFunction_GetClosure(self.address()) })?,
        )
    }

    /// Of a frame object, a generator or a coroutine: its function, and the variable that is bound to `value`.
    pub fn variable_for(self, value: Object) -> Option<(String, String)> {
        let layout = self.pause.layout;
        // SAFETY: each gets the kind of live object that it takes, and the GIL is held.
        let frame = unsafe {
            match self.builtin()? {
                Builtin::Frame => layout.frame_of(self.address()),
                Builtin::Generator => {
                    layout.frame_of_generator(self.address(), &raw const c::PyCode_Type as usize)?
                }
                _ => return None,
            }
        };
        // Its slots are only compared, since those of a call that has ended may be stale.
        let call = Call::new(self.pause, frame)?;
        let name = call.slots().find(|slot| slot.value == value)?.name.text()?;
        Some((call.function, name))
    }
}

/// A call that is in progress.
pub struct Call<'s> {
    frame: Frame<'static>,
    code: Function<'s>,
    instruction: u32,
    pub file: String,
    pub function: String,
}

/// A bound variable. One that a closure shares is its cell.
pub struct Slot<'s> {
    pub name: Object<'s>,
    pub value: Object<'s>,
    /// It only borrows its object from the caller, and is not among its references.
    pub is_borrowed: bool,
}

impl<'s> Call<'s> {
    fn new(pause: &'s Pause, frame: Frame<'static>) -> Option<Call<'s>> {
        let (code, instruction) = frame.running()?;
        Some(Call {
            frame,
            code: Function { pause, code },
            instruction,
            file: code.file(),
            function: code.name(),
        })
    }

    pub fn is_for(&self, purpose: Purpose) -> bool {
        purpose.is_served_by(&self.file, &self.function)
    }

    pub fn runs_backward(&self) -> bool {
        self.is_for(Purpose::Backward)
    }

    pub fn is_worker_loop(&self) -> bool {
        self.is_for(Purpose::LoaderWorker)
    }

    pub fn line(&self) -> u32 {
        self.code.code.line(self.instruction)
    }

    pub fn globals(&self) -> Object<'s> {
        // SAFETY: the frame keeps its globals.
        unsafe { self.code.pause.object(self.frame.globals()) }
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot<'s>> + use<'s> {
        let frame = self.frame;
        // SAFETY: there is a slot for each of those names, and the frame keeps what is in it.
        let slot = move |(index, name): (usize, Object<'s>)| unsafe {
            Some(Slot { name, value: name.part(frame.local(index)?)?, is_borrowed: frame.borrows(index) })
        };
        self.code.variables().enumerate().filter_map(slot)
    }

    pub fn local(&self, name: &str) -> Option<Object<'s>> {
        self.slots().find(|slot| slot.name.is_text(name)).map(|slot| slot.value)
    }
}
