//! The objects that a running call works for: a Python method's `self`, and an autograd node.

use crate::field;
use crate::python::class_name;

/// The address of its type.
///
/// # Safety
/// `object` is a live Python object.
#[inline(always)]
pub unsafe fn class_address(object: usize) -> usize {
    // SAFETY: an object's type follows its reference count.
    unsafe { field(object, 8) }
}

/// # Safety
/// `object` is a live Python object.
pub unsafe fn class_of(object: usize) -> String {
    // SAFETY: an object's type lives as long as the object does.
    unsafe { class_name(class_address(object)) }.to_string_lossy().into()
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

/// The address of the object that a `std::shared_ptr` holds.
///
/// # Safety
/// `pointer` is the address of a live one.
#[inline(always)]
pub unsafe fn pointee(pointer: usize) -> usize {
    // SAFETY: that is its first word.
    unsafe { field(pointer, 0) }
}
