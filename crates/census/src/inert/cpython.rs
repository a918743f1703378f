//! Every function of CPython's that a census calls, with the reason why the job cannot tell.
//!
//! None of them runs bytecode, looks at signals, raises an audit event or lets go of the GIL. There is no
//! way here to get an attribute, to call, compare, hash or print an object, or to import.

use std::ffi::{c_char, c_int, c_long, c_ulong, c_void};

/// The address of a `PyObject`.
pub type Address = usize;
pub type Visit = unsafe extern "C-unwind" fn(Address, *mut c_void) -> c_int;
/// `tp_traverse`. The collector calls it at any moment, so it may do nothing but report references.
pub type Traverse = unsafe extern "C-unwind" fn(Address, Visit, *mut c_void) -> c_int;

unsafe extern "C" {
    // These return a field, and count no reference.
    pub fn PyEval_GetGlobals() -> Address;
    pub fn PyImport_GetModuleDict() -> Address;
    pub fn PyInterpreterState_Get() -> usize;
    pub fn PyInterpreterState_ThreadHead(interpreter: usize) -> usize;
    pub fn PyThreadState_Next(thread: usize) -> usize;
    pub fn PyType_GetFlags(class: Address) -> c_ulong;
    pub fn PyType_GetSlot(class: Address, slot: c_int) -> usize;
    pub fn PyList_Size(list: Address) -> isize;
    pub fn PyList_GetItem(list: Address, index: isize) -> Address;
    pub fn PyTuple_Size(tuple: Address) -> isize;
    pub fn PyTuple_GetItem(tuple: Address, index: isize) -> Address;
    pub fn PyDict_Size(dict: Address) -> isize;
    pub fn PySet_Size(set: Address) -> isize;
    pub fn PyBytes_Size(bytes: Address) -> isize;
    pub fn PyUnicode_GetLength(text: Address) -> isize;
    pub fn PyUnicode_ReadChar(text: Address, index: isize) -> u32;
    pub fn PyFunction_GetCode(function: Address) -> Address;
    pub fn PyFunction_GetClosure(function: Address) -> Address;
    pub fn PyMethod_Function(method: Address) -> Address;
    pub fn PyModule_GetDict(module: Address) -> Address;

    // It compares the addresses in `__mro__`, and asks no `__subclasscheck__`.
    pub fn PyType_IsSubtype(class: Address, base: Address) -> c_int;
    // It steps through the table, so no key is hashed or compared.
    pub fn PyDict_Next(dict: Address, position: &mut isize, key: &mut Address, value: &mut Address) -> c_int;
    // Given exactly an `int` or a `float`, these read its value and raise nothing.
    pub fn PyLong_AsLongAndOverflow(number: Address, overflow: &mut c_int) -> c_long;
    pub fn PyFloat_AsDouble(number: Address) -> f64;

    // A flag, which is put back. With it off, no allocation starts a collection or books one.
    pub fn PyGC_Disable() -> c_int;
    pub fn PyGC_Enable() -> c_int;
    // An empty cell has no free list, so making and freeing one leaves the collector's count as it was.
    pub fn PyCell_New(content: Address) -> Address;
    // It counts three references, to objects that the thread's state keeps.
    pub fn PyErr_GetExcInfo(class: &mut Address, value: &mut Address, traceback: &mut Address);
    // Only for a reference that the census itself has just been given, so nothing of the job's can die.
    pub fn Py_DecRef(object: Address);
    // A census starts with no error set, so any that it clears is its own.
    pub fn PyErr_Clear();

    // Only their addresses are used.
    pub static _Py_NoneStruct: u8;
    pub static _Py_TrueStruct: u8;
    pub static _Py_FalseStruct: u8;
    pub static PyCell_Type: u8;
    pub static PyCode_Type: u8;
    pub static PyCoro_Type: u8;
    pub static PyFloat_Type: u8;
    pub static PyFrame_Type: u8;
    pub static PyFrozenSet_Type: u8;
    pub static PyFunction_Type: u8;
    pub static PyGen_Type: u8;
    pub static PyLong_Type: u8;
    pub static PyMethod_Type: u8;
    pub static PyModule_Type: u8;
    pub static PySet_Type: u8;
    pub static PyTraceBack_Type: u8;
    pub static PyType_Type: u8;
}

// From typeslots.h, object.h and descrobject.h, which are all part of the stable ABI.
pub const SLOT_BASE: c_int = 48;
pub const SLOT_DEALLOC: c_int = 52;
pub const SLOT_DEL: c_int = 53;
pub const SLOT_TRAVERSE: c_int = 71;
pub const SLOT_MEMBERS: c_int = 72;
pub const SLOT_GETTERS: c_int = 73;
pub const SLOT_FINALIZE: c_int = 80;
pub const IMMUTABLE_CLASS: c_ulong = 1 << 8;
pub const HEAP_CLASS: c_ulong = 1 << 9;
pub const COLLECTED: c_ulong = 1 << 14;
pub const LIST: c_ulong = 1 << 25;
pub const TUPLE: c_ulong = 1 << 26;
pub const BYTES: c_ulong = 1 << 27;
pub const TEXT: c_ulong = 1 << 28;
pub const DICT: c_ulong = 1 << 29;
pub const EXCEPTION: c_ulong = 1 << 30;
pub const CLASS: c_ulong = 1 << 31;
/// A member that is an object, as each of `__slots__` is.
pub const OBJECT_MEMBER: c_int = 16;

/// `PyVarObject`. Only a count of items has the third field.
#[repr(C)]
pub struct Header {
    /// The upper half has held flags since 3.12.
    pub references: u32,
    pub class: Address,
    pub items: isize,
}

/// `PyMemberDef`.
#[repr(C)]
pub struct Member {
    pub name: *const c_char,
    pub kind: c_int,
    pub offset: usize,
    flags: c_int,
    doc: *const c_char,
}

/// `PyGetSetDef`. A getter may do anything, so each use of one gives its own reason.
#[repr(C)]
pub struct Getter {
    pub name: *const c_char,
    pub get: Option<unsafe extern "C-unwind" fn(Address, usize) -> Address>,
    set: usize,
    doc: *const c_char,
    pub closure: usize,
}
