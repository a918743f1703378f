//! Finds where each class of node keeps the tensors that it saves, and what it calls them.
//!
//! The getter `_raw_saved_x` wraps the address of that field in a new object, without reading it. So it is
//! given a dummy of ours in place of a node, and the address that comes back is the answer. No node of the
//! job's is touched, and the object is freed at once. Looking through real nodes for something like a list
//! of tensors would not do: what an emptied list leaves behind looks like one too.

use vramscope_internals::probe;

use super::cpython::{self as c, Getter};
use super::object::Object;

const PREFIX: &str = "_raw_saved_";
/// Its only fields are two saved tensors.
pub const REFERENCE_CLASS: &str = "BmmBackward0";
const CONTEXT_FIELD: &str = "tensors";
const OBJECT_HEADER: usize = 16;
/// In words, far more than any node has.
const DUMMY: usize = 1024;
/// In a dummy, each list has this many items. That keeps the low byte of every word 0, and so the flag
/// after a list, which says that it has been released.
const LIST_LENGTH: usize = 256;

/// Of `Node` and of `SavedVariable`, in bytes.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub node: usize,
    pub saved: usize,
}

#[derive(Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub is_list: bool,
}

enum Answer {
    One(usize),
    /// Its first address, unless it is empty.
    List(Option<usize>),
}

pub fn sizes(reference: Object) -> Option<Sizes> {
    let offsets: Option<Vec<usize>> =
        getters(reference).map(|(_, getter)| offset_of_one(reference, getter)).collect();
    let [first, second] = <[usize; 2]>::try_from(offsets?).ok()?;
    Some(Sizes { node: first.min(second), saved: first.abs_diff(second) })
        .filter(|sizes| (16..=256).contains(&sizes.saved))
}

pub fn fields(class: Object, sizes: Sizes) -> Vec<Field> {
    let field = |(name, getter): (&str, _)| {
        let one = offset_of_one(class, getter);
        let in_list = || offset_of_list(sizes.node, sizes, |dummy| ask_node(class, getter, dummy));
        let offset = one.or_else(in_list)?;
        Some(Field { name: name.to_owned().leak(), offset, is_list: one.is_none() })
    };
    getters(class).filter_map(field).collect()
}

/// The list in a custom function's `ctx`, which is a Python object and has its fields in itself.
pub fn in_context(class: Object, sizes: Sizes) -> Option<Field> {
    let (_, getter) = getters(class).find(|&(name, _)| name == CONTEXT_FIELD)?;
    let offset = offset_of_list(OBJECT_HEADER, sizes, |dummy| ask(class, getter, dummy))?;
    Some(Field { name: CONTEXT_FIELD, offset, is_list: true })
}

fn getters<'s>(class: Object<'s>) -> impl Iterator<Item = (&'s str, &'s Getter)> {
    class.getters().filter_map(|(name, getter)| Some((name.to_str().ok()?.strip_prefix(PREFIX)?, getter)))
}

fn offset_of_one(class: Object, getter: &Getter) -> Option<usize> {
    let dummy = vec![0; DUMMY];
    let Answer::One(address) = ask_node(class, getter, &dummy)? else { return None };
    address.checked_sub(dummy.as_ptr() as usize).filter(|&offset| offset < 8 * DUMMY)
}

/// Past its `header` bytes, any two neighbouring words of the dummy make a list, whose start tells which two they were.
fn offset_of_list(header: usize, sizes: Sizes, ask: impl Fn(&[usize]) -> Option<Answer>) -> Option<usize> {
    let Answer::List(None) = ask(&vec![0; DUMMY])? else { return None };
    let span = LIST_LENGTH * sizes.saved;
    let dummy: Vec<usize> = (0..DUMMY).map(|word| if 8 * word < header { 0 } else { word * span }).collect();
    let Answer::List(first) = ask(&dummy)? else { return None };
    Some(8 * dummy.iter().position(|&word| Some(word) == first)?)
}

fn ask_node(class: Object, getter: &Getter, dummy: &[usize]) -> Option<Answer> {
    // A node's Python object is a header, and then the node's address.
    ask(class, getter, &[1, class.address(), dummy.as_ptr() as usize, 0])
}

fn ask(class: Object, getter: &Getter, object: &[usize]) -> Option<Answer> {
    // pybind11 keeps the address of an instance's value right after its header.
    let address_in = |saved: Object| {
        saved.class().name().ends_with("SavedTensor").then(|| probe(saved.address(), OBJECT_HEADER))?
    };
    // SAFETY: the getter computes addresses from the dummy. What it returns is new, and is ours alone.
    unsafe {
        let result = getter.get?(object.as_ptr() as usize, getter.closure);
        let answer = class.part(result).and_then(|result| match result.is_tuple() {
            true => Some(Answer::List(result.item(0).and_then(address_in))),
            false => address_in(result).map(Answer::One),
        });
        c::Py_DecRef(result);
        c::PyErr_Clear();
        answer
    }
}
