//! The objects that a running call works for: a Python method's `self`, and an autograd node.

use crate::field;
use crate::python::class_name;

/// # Safety
/// `object` is a live Python object.
pub unsafe fn class_of(object: usize) -> String {
    // SAFETY: an object's type follows its reference count, and lives as long as it does.
    unsafe { class_name(field(object, 8)) }.to_string_lossy().into()
}

/// The number that a `torch::autograd::Node` was given when the forward pass made it.
///
/// # Safety
/// `node` is a live node.
#[inline]
pub unsafe fn sequence_number(node: usize, held_by_shared_ptr: bool) -> u64 {
    // SAFETY: it is the first field, after the vtable pointer and either a `weak_ptr` or one word of counts.
    unsafe { field(node, if held_by_shared_ptr { 24 } else { 16 }) }
}
