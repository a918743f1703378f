//! The calling thread's Python stack, as a small number.
//!
//! A thread inside a C call cannot change its own frames, so they are read without the GIL. The usual
//! cost is one pass that hashes each frame's position. Only a new stack takes a lock.
//!
//! A stack also says which `nn.Module` each call is of, so like layers that run the same lines are told apart.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use rustc_hash::FxHashMap;
use vramscope_internals::calls::{class_address, class_of};
use vramscope_internals::python::{self, Code, Layout, StackHasher};
use vramscope_libraries::torch::MODULE_CALL;
use vramscope_wire::operation::ModuleCall;
use vramscope_wire::{Detail, Frame, Function, Ring, StackId};

use super::memo::{LARGEST_ID, Memo, mix};
use super::shortcuts;
use super::thread::Thread;
use crate::symbols;

/// The tables start afresh at this size, which keeps them under 8 MB.
const MOST_FRAMES: usize = 100_000;
const DEEPEST: usize = 256;

/// The parts of CPython that may be called without the GIL.
pub struct Python {
    layout: &'static Layout,
    pub own_thread: extern "C" fn() -> usize,
    thread_id: extern "C" fn(usize) -> u64,
    pub is_initialized: extern "C" fn() -> c_int,
    pub is_finalizing: extern "C" fn() -> c_int,
    /// CPython's own.
    pub destructors: Destructors,
    /// Whether the layout has been tried on a real stack, and whether it failed.
    is_tested: AtomicBool,
    has_failed: AtomicBool,
}

impl Python {
    /// The layout is tested on the first stack that has frames. `thread` is the caller's own state.
    #[cold]
    fn test(&self, thread: usize, ring: &Ring) -> bool {
        // SAFETY: this thread is inside a C call.
        let passes =
            (!self.has_failed.load(Relaxed)).then(|| unsafe { self.layout.passes_on(thread) }).flatten();
        if passes == Some(false) && !self.has_failed.swap(true, Relaxed) {
            let notice = "lines and holders are not seen: this Python's frames are not laid out as those of its version";
            ring.detail(&Detail::Notice(notice.into()));
        }
        self.is_tested.fetch_or(passes == Some(true), Relaxed);
        passes == Some(true)
    }
}

type Destructor = unsafe extern "C-unwind" fn(usize);

/// `PyCode_Type.tp_dealloc` and `PyType_Type.tp_dealloc`.
pub struct Destructors {
    pub code: Destructor,
    pub class: Destructor,
}

static PYTHON: OnceLock<Python> = OnceLock::new();

pub fn python() -> Option<&'static Python> {
    PYTHON.get()
}

/// Says why there will be no lines, if so. A process with no Python at all needs no explanation.
///
/// The `wrappers` take the place of CPython's destructors.
pub fn find_python(wrappers: &Destructors) -> Result<(), String> {
    let Some(version) = python::version().filter(|_| python().is_none()) else { return Ok(()) };
    Layout::of_this_process().and_then(|layout| attach(layout, wrappers)).ok_or_else(|| {
        let number = version.split(' ').next().unwrap_or_default();
        format!("lines and holders are not seen in this Python ({number}): they need {}", python::SUPPORTED)
    })
}

fn attach(layout: &'static Layout, wrappers: &Destructors) -> Option<()> {
    let finalizing = symbols::global(c"Py_IsFinalizing").or_else(|| symbols::global(c"_Py_IsFinalizing"))?;
    let (own_thread, initialized) =
        (symbols::global(c"PyGILState_GetThisThreadState")?, symbols::global(c"Py_IsInitialized")?);
    let thread_id = symbols::global(c"PyThreadState_GetID")?;
    let slots = [python::dealloc_slot(c"PyCode_Type")?, python::dealloc_slot(c"PyType_Type")?];
    // SAFETY: the signatures are those of CPython's headers, and each slot is an aligned, writable pointer.
    unsafe {
        use std::mem::transmute;
        let [code, class] = slots.map(|slot| AtomicUsize::from_ptr(slot as *mut usize));
        let read = |slot: &AtomicUsize| transmute::<usize, Destructor>(slot.load(Relaxed));
        PYTHON.get_or_init(|| Python {
            layout,
            own_thread: transmute::<usize, extern "C" fn() -> usize>(own_thread),
            thread_id: transmute::<usize, extern "C" fn(usize) -> u64>(thread_id),
            is_initialized: transmute::<usize, extern "C" fn() -> c_int>(initialized),
            is_finalizing: transmute::<usize, extern "C" fn() -> c_int>(finalizing),
            destructors: Destructors { code: read(code), class: read(class) },
            is_tested: false.into(),
            has_failed: false.into(),
        });
        code.store(wrappers.code as usize, Release);
        class.store(wrappers.class as usize, Release);
    }
    Some(())
}

pub struct Stacks {
    known: &'static Memo<{ 1 << 15 }>,
    /// Mixed into every hash, so that changing it empties `known`.
    epoch: AtomicU64,
    /// The address of the code of [`MODULE_CALL`], or one that no code has.
    module_call: AtomicUsize,
    tables: Mutex<Tables>,
    /// At exit CPython frees other threads' states under them, so those must have stopped walking.
    closed: AtomicBool,
    walkers: AtomicU32,
}

/// A module's address and its class's number. The address alone can be reused by a module of another class.
type Module = (usize, StackId);

#[derive(Default)]
struct Tables {
    codes: FxHashMap<usize, KnownCode>,
    functions: FxHashMap<(String, String), u32>,
    /// A number for each live class of a module, by its address: that of the newest frame when it was first seen.
    classes: FxHashMap<usize, StackId>,
    /// By caller, function, line, instruction and module.
    frames: FxHashMap<(StackId, u32, u32, u32, Module), StackId>,
    /// Each frame's function and instruction.
    positions: FxHashMap<StackId, (u32, u32)>,
    /// The tables have filled once. A job that keeps making modules would fill them again and again.
    ignores_modules: bool,
    last_function: u32,
    last_frame: StackId,
}

/// A frame, its code and its instruction.
type Running<'a> = (python::Frame<'a>, (Code<'a>, u32));

struct KnownCode {
    function: u32,
    is_module_call: bool,
    /// Each instruction's line and expression.
    lines: FxHashMap<u32, (u32, u32)>,
}

impl Stacks {
    pub fn new() -> Stacks {
        Stacks {
            known: Default::default(),
            epoch: AtomicU64::new(0),
            module_call: AtomicUsize::new(usize::MAX),
            tables: Mutex::default(),
            closed: AtomicBool::new(false),
            walkers: AtomicU32::new(0),
        }
    }

    /// This thread's stack, continued from `base`. `None` if a definition was dropped: it is tried again next time.
    pub fn capture(&self, ring: &Ring, base: StackId) -> Option<StackId> {
        let look_up = |python: &Python, thread| {
            // SAFETY: the state is this thread's own, and this thread is inside a C call.
            unsafe {
                if python.layout.frames(thread).next().is_none() {
                    return Some(base);
                }
                let (hash, _) = self.hash_frames(python, thread, base, 0);
                self.known.get(hash).or_else(|| self.learn(python, thread, ring, base, hash))
            }
        };
        self.with_own_thread(ring, look_up).unwrap_or(Some(base))
    }

    /// A hash of all that decides what [`Stacks::capture`] gives, and the count of frames. It is quickest if that
    /// count is the `expected` one.
    pub fn hash(&self, ring: &Ring, base: StackId, expected: u8) -> (u64, u8) {
        // SAFETY: the state is this thread's own, and this thread is inside a C call.
        let hash = |python: &Python, thread| unsafe { self.hash_frames(python, thread, base, expected) };
        self.with_own_thread(ring, hash).unwrap_or_else(|| (self.seed(base), 0))
    }

    /// This thread's hasher, if its frames can be read. Also says whether its state is Python's first, which from
    /// 3.11 is static, and so is never freed.
    pub fn hasher(&self, ring: &Ring) -> Option<(StackHasher, bool)> {
        self.with_own_thread(ring, |python, thread| {
            (python.layout.stack_hasher(thread), python.layout.minor > 10 && (python.thread_id)(thread) == 1)
        })
    }

    pub fn seed(&self, base: StackId) -> u64 {
        mix(u64::MAX, self.epoch.load(Acquire) << 32 | u64::from(base))
    }

    pub fn module_call(&self) -> usize {
        self.module_call.load(Relaxed)
    }

    /// The function and instruction of a stack's innermost frame.
    pub fn position(&self, stack: StackId) -> Option<(u32, u32)> {
        self.tables.lock().ok()?.positions.get(&stack).copied()
    }

    pub fn newest(&self) -> StackId {
        self.tables.lock().map_or(0, |tables| tables.last_frame)
    }

    /// A number that no stack has, for something that stands in a stack's place.
    pub fn new_id(&self) -> Option<StackId> {
        let mut tables = self.tables.lock().ok()?;
        (tables.last_frame < LARGEST_ID).then(|| {
            tables.last_frame += 1;
            tables.last_frame
        })
    }

    pub fn clear(&self) {
        _ = self.tables.lock().map(|mut tables| *tables = Tables::default());
    }

    /// Called on the thread that will finalise Python, whose own state cannot be freed under it.
    pub fn adopt_main_thread(&self) {
        Thread::current().is_main.set(true);
    }

    pub fn close_to_other_threads(&self) {
        self.closed.store(true, SeqCst);
        shortcuts::invalidate();
        let deadline = vramscope_wire::now() + 100_000_000;
        while self.walkers.load(SeqCst) > 0 && vramscope_wire::now() < deadline {
            std::thread::yield_now();
        }
    }

    /// Gives `read` this thread's `PyThreadState`, if it has one whose frames can be read.
    fn with_own_thread<T>(&self, ring: &Ring, read: impl FnOnce(&Python, usize) -> T) -> Option<T> {
        let (python, is_main) = (python()?, Thread::current().is_main.get());
        if !is_main {
            self.walkers.fetch_add(1, SeqCst);
        }
        let thread = if is_main || !self.closed.load(SeqCst) { (python.own_thread)() } else { 0 };
        let is_readable = thread != 0
            && (python.is_finalizing)() == 0
            && (python.is_tested.load(Relaxed) || python.test(thread, ring));
        let result = if is_readable { Some(read(python, thread)) } else { None };
        if !is_main {
            self.walkers.fetch_sub(1, Release);
        }
        result
    }

    /// # Safety
    /// `thread` is the caller's own state.
    unsafe fn hash_frames(&self, python: &Python, thread: usize, base: StackId, expected: u8) -> (u64, u8) {
        let hasher = python.layout.stack_hasher(thread);
        // SAFETY: the caller's promise, and a freed `module_call` is forgotten.
        unsafe { hasher.hash(self.seed(base), self.module_call(), &Thread::current().frames, expected) }
    }

    fn begin_epoch(&self) {
        self.epoch.fetch_add(1, Release);
        shortcuts::invalidate();
    }

    /// # Safety
    /// `thread` is the caller's own state.
    #[cold]
    unsafe fn learn(
        &self,
        python: &Python,
        thread: usize,
        ring: &Ring,
        base: StackId,
        hash: u64,
    ) -> Option<StackId> {
        // SAFETY: the caller's promise, and this thread is inside a C call.
        let frames = unsafe { python.layout.frames(thread) };
        let running: Vec<Running> = frames.filter_map(|frame| Some((frame, frame.running()?))).collect();
        self.intern(ring, base, &running).inspect(|&stack| self.known.insert(hash, stack))
    }

    fn intern(&self, ring: &Ring, base: StackId, running: &[Running]) -> Option<StackId> {
        let mut tables = self.tables.lock().ok()?;
        if tables.frames.len() > MOST_FRAMES {
            *tables = Tables {
                last_function: tables.last_function,
                last_frame: tables.last_frame,
                ignores_modules: true,
                ..Tables::default()
            };
            self.module_call.store(usize::MAX, Relaxed);
            self.begin_epoch();
        }
        let kept = |(index, _): &(usize, _)| *index < DEEPEST / 2 || index + DEEPEST / 2 >= running.len();
        let mut outermost_first = running.iter().rev().enumerate().filter(kept);
        outermost_first.try_fold(base, |caller, (_, &running)| {
            let (stack, is_module_call) = tables.frame(ring, caller, running)?;
            let code = running.0.code_address();
            if is_module_call && self.module_call.swap(code, Relaxed) != code {
                self.begin_epoch();
            }
            Some(stack)
        })
    }

    pub fn forget_code(&self, code: usize) {
        if self.tables.lock().is_ok_and(|mut tables| tables.codes.remove(&code).is_some()) {
            _ = self.module_call.compare_exchange(code, usize::MAX, Relaxed, Relaxed);
            self.begin_epoch();
        }
    }

    pub fn forget_class(&self, class: usize) {
        if self.tables.lock().is_ok_and(|mut tables| tables.classes.remove(&class).is_some()) {
            self.begin_epoch();
        }
    }
}

impl Tables {
    /// Also says whether it is a module's call.
    fn frame(&mut self, ring: &Ring, caller: StackId, running: Running) -> Option<(StackId, bool)> {
        let (frame, (code, instruction)) = running;
        if !self.codes.contains_key(&code.address) {
            let function = self.function(ring, code)?;
            let is_module_call =
                !self.ignores_modules && code.name() == MODULE_CALL.1 && code.file().ends_with(MODULE_CALL.0);
            self.codes
                .insert(code.address, KnownCode { function, is_module_call, lines: FxHashMap::default() });
        }
        let KnownCode { function, is_module_call, lines } = self.codes.get_mut(&code.address)?;
        let (line, instruction) = *lines
            .entry(instruction)
            .or_insert_with(|| (code.line(instruction), code.expression(instruction)));
        // SAFETY: that code is a method's, so it has a first variable.
        let module = is_module_call.then(|| unsafe { frame.local(0) }).flatten();
        // SAFETY: the frame holds a reference to the module.
        let class = module.map(|module| unsafe { class_address(module) });
        let class = class.map(|class| *self.classes.entry(class).or_insert(self.last_frame));
        let identity = module.zip(class).unwrap_or_default();
        let key = (caller, *function, line, instruction, identity);
        if let Some(&id) = self.frames.get(&key) {
            return Some((id, module.is_some()));
        }
        let frame = Frame { id: self.last_frame + 1, caller, function: *function, line, instruction };
        (frame.id <= LARGEST_ID && ring.detail(&Detail::Frame(frame))).then_some(())?;
        self.last_frame = frame.id;
        self.positions.insert(frame.id, (frame.function, instruction));
        if let Some(module) = module {
            // SAFETY: the frame holds a reference to it.
            let (address, class) = (module as u64, unsafe { class_of(module) });
            ring.detail(&Detail::ModuleCall(ModuleCall { frame: frame.id, address, class })).then_some(())?;
        }
        Some((*self.frames.entry(key).or_insert(frame.id), module.is_some()))
    }

    fn function(&mut self, ring: &Ring, code: Code) -> Option<u32> {
        let key = (code.file(), code.name());
        if let Some(&id) = self.functions.get(&key) {
            return Some(id);
        }
        let id = self.last_function + 1;
        ring.detail(&Detail::Function(Function { id, file: key.0.clone(), name: key.1.clone() })).then(|| {
            self.last_function = id;
            *self.functions.entry(key).or_insert(id)
        })
    }
}
