//! The native half of the Python code that `vramscope fit` puts into a job.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, mem, ptr};

use vramscope_sim_machine::setup::PYTHON_VARIABLE;

/// Launches of kernels that belong to no operator that Python follows.
#[unsafe(no_mangle)]
static vramscope_sim_foreign_launches: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// While an operator runs: whether it has read from the GPU.
    static HAS_READ: Cell<Option<bool>> = const { Cell::new(None) };
}

pub fn count_launch() {
    if HAS_READ.get().is_none() {
        vramscope_sim_foreign_launches.fetch_add(1, Relaxed);
    }
}

/// An operator that reads back what its own kernels made would find an earlier tensor's bytes there.
pub fn reads_blindly() -> bool {
    HAS_READ.set(HAS_READ.get().map(|_| true));
    HAS_READ.get().is_some()
}

/// Runs as each process starts, because launch scripts often replace `PYTHONPATH`.
#[used]
#[unsafe(link_section = ".init_array")]
static EXTEND_PATH: extern "C" fn() = {
    extern "C" fn extend_path() {
        let Some(ours) = env::var_os(PYTHON_VARIABLE) else { return };
        let theirs = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let rest = theirs.iter().flat_map(env::split_paths).filter(|folder| *folder != ours);
        if let Ok(path) = env::join_paths([ours.clone().into()].into_iter().chain(rest)) {
            // SAFETY: a preloaded library starts before the process has a second thread.
            unsafe { env::set_var("PYTHONPATH", path) };
        }
    }
    extend_path
};

type Object = *mut c_void;

/// The part of CPython's stable interface that is needed. It is looked up, as most processes lack it.
struct Python {
    call: unsafe extern "C" fn(Object, Object, Object) -> Object,
    call_with: unsafe extern "C" fn(Object, ...) -> Object,
    call_method: unsafe extern "C" fn(Object, *const c_char, *const c_char, ...) -> Object,
    next: unsafe extern "C" fn(Object) -> Object,
    item: unsafe extern "C" fn(Object, isize) -> Object,
    release: unsafe extern "C" fn(Object),
    fetch_error: unsafe extern "C" fn(*mut Object, *mut Object, *mut Object),
    restore_error: unsafe extern "C" fn(Object, Object, Object),
    new_function: unsafe extern "C" fn(&'static Method, Object, Object) -> Object,
}

/// `PyMethodDef`
#[repr(C)]
struct Method {
    name: &'static u8,
    function: unsafe extern "C-unwind" fn(Object, Object, Object) -> Object,
    flags: c_int,
    documentation: usize,
}

fn python() -> &'static Python {
    /// # Safety
    /// `F` is the type of the function, which the process has.
    unsafe fn find<F>(name: &CStr) -> F {
        // SAFETY: as the caller vouches.
        unsafe { mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
    }
    static PYTHON: OnceLock<Python> = OnceLock::new();
    // SAFETY: only Python calls into this module, and the types are those of its headers.
    PYTHON.get_or_init(|| unsafe {
        Python {
            call: find(c"PyObject_Call"),
            call_with: find(c"PyObject_CallFunctionObjArgs"),
            call_method: find(c"PyObject_CallMethod"),
            next: find(c"PyIter_Next"),
            item: find(c"PyTuple_GetItem"),
            release: find(c"Py_DecRef"),
            fetch_error: find(c"PyErr_Fetch"),
            restore_error: find(c"PyErr_Restore"),
            new_function: find(c"PyCFunction_NewEx"),
        }
    })
}

/// Makes a function that runs an operator with no Python frame of ours on the stack, where it would be
/// taken for the line that allocated. `parts` is `(follow, set_eval_frame, None)`.
///
/// `follow` makes a generator from the operator's arguments. It yields the call to make, is sent the result
/// and whether the call read from the GPU, and yields what to return. `set_eval_frame` hides it from Dynamo.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_sim_frameless(parts: Object) -> Object {
    const TAKES_KEYWORDS: c_int = 3;
    static METHOD: Method =
        Method { name: &b"follow\0"[0], function: run, flags: TAKES_KEYWORDS, documentation: 0 };
    // SAFETY: the caller holds the GIL.
    unsafe { (python().new_function)(&METHOD, parts, ptr::null_mut()) }
}

unsafe extern "C-unwind" fn run(parts: Object, arguments: Object, keywords: Object) -> Object {
    let (python, null) = (python(), ptr::null_mut::<c_void>());
    // SAFETY: Python holds the GIL and the arguments. Every new reference but the result is released, and
    // nothing is called with null or with an error pending.
    unsafe {
        let [follow, set_eval_frame, none] = [0, 1, 2].map(|index| (python.item)(parts, index));
        let then = |object: Object, step: &dyn Fn(Object) -> Object| {
            if object.is_null() { null } else { step(object) }
        };
        let compiler = (python.call_with)(set_eval_frame, none, null);
        let steps = then(compiler, &|_| (python.call)(follow, arguments, keywords));
        let call = then(steps, &|steps| (python.next)(steps));
        let outer = HAS_READ.replace(Some(false));
        let result = then(call, &|call| (python.call_with)(call, null));
        let has_read = c_int::from(HAS_READ.replace(outer) == Some(true));
        let answer = then(result, &|result| {
            (python.call_method)(steps, c"send".as_ptr(), c"((Oi))".as_ptr(), result, has_read)
        });

        let mut error = [null; 3];
        (python.fetch_error)(&raw mut error[0], &raw mut error[1], &raw mut error[2]);
        for object in [result, call, steps] {
            (python.release)(object);
        }
        (python.release)(then(compiler, &|compiler| (python.call_with)(set_eval_frame, compiler, null)));
        (python.release)(compiler);
        (python.restore_error)(error[0], error[1], error[2]);
        answer
    }
}
