//! The ordinary calls into Python, none of which is made during a census: two hooks, a rank, the
//! allocator's totals, and a release.
//!
//! Only functions that are written in C are called, so one that the job has patched is left alone.
//!
//! A release runs the job's finalisers, and CPython ends a thread that wants the GIL too late by unwinding
//! it. So no frame here has a destructor while it calls, and none catches panics.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::allocator::Totals;

use crate::inert::cpython::{
    _Py_NoneStruct, _Py_TrueStruct, Address, Py_DecRef, PyErr_Clear, PyGC_Disable, PyGC_Enable,
    PyImport_GetModuleDict, PyLong_Type, PyModule_GetDict, PyModule_Type, PyTuple_GetItem, PyType_IsSubtype,
};

type Callback = extern "C-unwind" fn(Address, Address) -> Address;

/// `PyMethodDef`, for a function that takes a tuple of arguments.
#[repr(C)]
struct Definition(*const c_char, Callback, c_int, *const c_char);

unsafe extern "C-unwind" {
    fn PyDict_GetItemString(dict: Address, key: *const c_char) -> Address;
    fn PyInstanceMethod_Function(method: Address) -> Address;
    fn PyObject_CallFunctionObjArgs(function: Address, ...) -> Address;
    fn PyCMethod_New(
        definition: *const Definition,
        this: Address,
        module: Address,
        class: Address,
    ) -> Address;
    fn PyLong_FromLong(number: c_long) -> Address;
    fn PyLong_AsLong(number: Address) -> c_long;
    fn PyImport_ImportModule(name: *const c_char) -> Address;
    fn PyEval_SaveThread() -> usize;
    fn PyEval_RestoreThread(thread: usize);
    fn Py_IncRef(object: Address);
    static PyCFunction_Type: u8;
    static PyInstanceMethod_Type: u8;
}

/// Proof that the calling thread holds the GIL.
#[derive(Clone, Copy)]
pub struct Gil(std::marker::PhantomData<*const ()>);

impl Gil {
    /// # Safety
    /// It does, whenever the result is used.
    pub unsafe fn assume() -> Gil {
        Gil(std::marker::PhantomData)
    }

    fn is_instance(self, object: Address, class: *const u8) -> bool {
        // SAFETY: the object is alive, and its class follows its count.
        object != 0 && unsafe { PyType_IsSubtype(*((object + 8) as *const Address), class as Address) } != 0
    }

    /// Borrowed from a module that has been imported, or null.
    fn global(self, module: &CStr, name: &CStr) -> Address {
        // SAFETY: the GIL is held, and each call gets the kind of object that it takes.
        unsafe {
            let module = PyDict_GetItemString(PyImport_GetModuleDict(), module.as_ptr());
            match self.is_instance(module, &raw const PyModule_Type) {
                true => PyDict_GetItemString(PyModule_GetDict(module), name.as_ptr()),
                false => 0,
            }
        }
    }

    /// Calls a C function with no argument or one, and gives its result if that is a number, or else 0.
    fn call(self, function: Address, argument: Address) -> Option<i64> {
        self.is_instance(function, &raw const PyCFunction_Type).then_some(())?;
        // SAFETY: the GIL is held, and the arguments end with null.
        unsafe {
            let result = PyObject_CallFunctionObjArgs(function, argument, 0usize);
            let number = (result != 0).then(|| {
                if self.is_instance(result, &raw const PyLong_Type) { PyLong_AsLong(result) } else { 0 }
            });
            Py_DecRef(result);
            PyErr_Clear();
            number
        }
    }

    /// As [`Gil::call`], with an argument that has just been made.
    fn call_with_new(self, function: Address, argument: Address) -> Option<i64> {
        let result = (argument != 0).then(|| self.call(function, argument)).flatten();
        // SAFETY: the reference is ours.
        unsafe {
            Py_DecRef(argument);
            PyErr_Clear();
        }
        result
    }

    fn register(self, function: Address, name: &'static CStr, callback: Callback) {
        let definition = Box::leak(Box::new(Definition(name.as_ptr(), callback, 1, std::ptr::null())));
        self.without_collector(|| {
            // SAFETY: the definition lasts for good.
            self.call_with_new(function, unsafe { PyCMethod_New(definition, 0, 0, 0) })
        });
    }

    /// Making an object could otherwise run a finaliser of the job's.
    fn without_collector<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the GIL is held.
        unsafe {
            let was_on = PyGC_Disable() == 1;
            let result = work();
            was_on.then(|| PyGC_Enable());
            result
        }
    }

    fn call_for_device(self, function: &CStr, device: i64) -> Option<i64> {
        // SAFETY: the GIL is held.
        self.call_with_new(self.global(c"torch._C", function), unsafe { PyLong_FromLong(device) })
    }

    /// PyTorch must have started CUDA. Using any other device would open a context on it.
    fn devices_in_use(self) -> Option<impl Iterator<Item = i64>> {
        let count = self.call(self.global(c"torch._C", c"_cuda_getDeviceCount"), 0)?;
        Some(
            (0..count)
                .filter(move |&device| self.call_for_device(c"_cuda_hasPrimaryContext", device) == Some(1)),
        )
    }

    pub fn has_started_cuda(self) -> bool {
        self.global(c"torch.cuda", c"_initialized") == &raw const _Py_TrueStruct as Address
            && self.call(self.global(c"torch._C", c"_cuda_isInBadFork"), 0) == Some(0)
    }

    /// Calls a pybind11 method that takes nothing and returns a number.
    ///
    /// # Safety
    /// Both are alive.
    pub unsafe fn call_method(self, method: Address, object: Address) -> Option<u32> {
        self.is_instance(method, &raw const PyInstanceMethod_Type).then_some(())?;
        // SAFETY: the caller's promise. The extra reference covers a method that lets go of the GIL.
        unsafe {
            Py_IncRef(object);
            self.call_with_new(PyInstanceMethod_Function(method), object)?.try_into().ok()
        }
    }
}

fn new_none() -> Address {
    let none = &raw const _Py_NoneStruct as Address;
    // SAFETY: only callbacks call this, and they have the GIL.
    unsafe { Py_IncRef(none) };
    none
}

/// At exit a script's globals are still there for a last census, and the agent's threads must then let go.
pub fn watch_for_exit(gil: Gil) {
    extern "C-unwind" fn at_exit(_: Address, _: Address) -> Address {
        crate::agent::take_last_census();
        // SAFETY: Python calls this with the GIL, which the agent's helper may be waiting for.
        unsafe {
            let thread = PyEval_SaveThread();
            crate::agent::python_is_exiting();
            PyEval_RestoreThread(thread);
        }
        new_none()
    }
    static WATCHING: AtomicBool = AtomicBool::new(false);
    let register = if WATCHING.load(Relaxed) { 0 } else { gil.global(c"atexit", c"register") };
    if register != 0 {
        WATCHING.store(true, Relaxed);
        gil.register(register, c"vramscope_at_exit", at_exit);
    }
}

/// A census that waited for the next bytecode would come after the stack had unwound.
pub fn watch_for_oom(gil: Gil) {
    /// Its arguments are the device, the request, the most allowed, and what is free.
    extern "C-unwind" fn observer(_: Address, arguments: Address) -> Address {
        // SAFETY: PyTorch calls this with the GIL, and a tuple of numbers.
        let allowed = unsafe {
            let allowed = PyLong_AsLong(PyTuple_GetItem(arguments, 2));
            PyErr_Clear();
            allowed
        };
        crate::agent::take_census_at_failure(allowed.try_into().unwrap_or(0));
        new_none()
    }
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Relaxed) && gil.has_started_cuda() {
        WATCHING.store(true, Relaxed);
        // cudaMallocAsync takes no observers.
        gil.register(
            gil.global(c"torch._C", c"_cuda_attach_out_of_memory_observer"),
            c"vramscope_at_oom",
            observer,
        );
    }
}

/// What the allocator holds on each GPU. PyTorch must have started CUDA.
pub fn totals(gil: Gil) -> Vec<Totals> {
    let function = gil.global(c"torch._C", c"_cuda_memoryStats");
    // SAFETY: the GIL is held. The function returns new, nested dicts of numbers, and a missing key gives null.
    let of_device = |device: i64| unsafe {
        gil.is_instance(function, &raw const PyCFunction_Type).then_some(())?;
        let number = PyLong_FromLong(device);
        let statistics = PyObject_CallFunctionObjArgs(function, number, 0usize);
        let current = |name: &CStr| {
            let inside = |dict, key: &CStr| (dict != 0).then(|| PyDict_GetItemString(dict, key.as_ptr()));
            let value = [name, c"all", c"current"].into_iter().try_fold(statistics, inside)?;
            gil.is_instance(value, &raw const PyLong_Type).then(|| PyLong_AsLong(value) as u64)
        };
        let totals = current(c"allocated_bytes").zip(current(c"reserved_bytes"));
        [statistics, number].into_iter().for_each(|object| Py_DecRef(object));
        PyErr_Clear();
        totals.map(|(live, reserved)| Totals { device: device as u8, live, reserved, is_exact: false })
    };
    gil.without_collector(|| gil.devices_in_use().into_iter().flatten().filter_map(of_device).collect())
}

/// Collects garbage, sweeps what IPC receivers have let go, and empties the cache. The error says what failed.
///
/// It changes the calling thread's current device, so call it on a thread that is not the job's.
///
/// # Safety
/// The calling thread holds the GIL.
pub unsafe fn release() -> Result<(), &'static str> {
    // SAFETY: the caller's promise. Unlike `PyGC_Collect`, `gc.collect` works where the collector is off.
    let gil = unsafe {
        Py_DecRef(PyImport_ImportModule(c"gc".as_ptr()));
        PyErr_Clear();
        Gil::assume()
    };
    gil.call(gil.global(c"gc", c"collect"), 0).ok_or("gc.collect() failed")?;
    if !gil.has_started_cuda() {
        return Ok(());
    }
    let function = |name| gil.global(c"torch._C", name);
    // Freeing opens a context on the thread's current device, so that must be one that has its own already.
    let Some(device) = gil.devices_in_use().ok_or("PyTorch could not count its GPUs")?.next() else {
        return Ok(());
    };
    gil.call_for_device(c"_cuda_setDevice", device).ok_or("PyTorch could not select its GPU")?;
    gil.call(function(c"_cuda_ipc_collect"), 0).ok_or("torch.cuda.ipc_collect() failed")?;
    gil.call(function(c"_cuda_emptyCache"), 0).map(drop).ok_or("torch.cuda.empty_cache() failed")
}
