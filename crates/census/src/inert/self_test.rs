//! Tries each private layout on something whose answer is known. One that fails is never followed.
//!
//! The GIL orders all use of the statics here.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_internals::probe;
use vramscope_internals::python::{Attributes, Generations, Layout, is_object};

use super::object::Object;
use super::{Pause, cpython};

/// What a census does without, if its layout fails.
#[derive(Clone, Copy)]
pub enum Feature {
    Frames,
    Attributes,
    Garbage,
    Tensors,
    Graphs,
    SavedTensors,
}

static FAILED: AtomicU32 = AtomicU32::new(0);

impl Feature {
    const ALL: [Feature; 6] = [
        Feature::Frames,
        Feature::Attributes,
        Feature::Garbage,
        Feature::Tensors,
        Feature::Graphs,
        Feature::SavedTensors,
    ];

    /// Passes the result of its test through, and remembers a failure.
    pub(super) fn tested<T>(self, result: Option<T>) -> Option<T> {
        FAILED.fetch_or(u32::from(result.is_none()) << self as u32, Relaxed);
        result
    }

    pub fn notice(self) -> String {
        let (loss, what) = match self {
            Feature::Frames => ("lines and holders are not seen", "Python's frames"),
            Feature::Attributes => ("attributes have no names in holders", "Python's objects"),
            Feature::Garbage => ("reference cycles are not seen", "Python's collector"),
            Feature::Tensors => ("holders are not seen", "PyTorch's tensors"),
            Feature::Graphs => ("gradients and autograd graphs have no holders", "PyTorch's graphs"),
            Feature::SavedTensors => {
                ("tensors that autograd saves have no holders", "PyTorch's saved tensors")
            }
        };
        format!("{loss}: the layout of this version of {what} is not one that vramscope knows")
    }
}

pub fn failed_features() -> impl Iterator<Item = Feature> {
    Feature::ALL.into_iter().filter(|&feature| FAILED.load(Relaxed) >> feature as u32 & 1 == 1)
}

/// The caller holds the GIL. With no frame in any thread there is nothing to test, and so no answer yet.
pub(super) fn layout() -> Option<&'static Layout> {
    static TESTED: OnceLock<Option<&'static Layout>> = OnceLock::new();
    if TESTED.get().is_none() {
        let layout = Layout::of_this_process();
        // SAFETY: with the GIL held, no thread's frames change.
        let passes =
            |layout: &Layout| unsafe { super::calls::threads().find_map(|thread| layout.passes_on(thread)) };
        // A wrong layout may find no frame at all, so CPython is asked whether this thread has one.
        // SAFETY: the GIL is held.
        let has_frame = unsafe { cpython::PyEval_GetGlobals() } != 0;
        let passes = layout.map_or(Some(false), passes).or(has_frame.then_some(false))?;
        _ = TESTED.set(Feature::Frames.tested(layout.filter(|_| passes)));
    }
    *TESTED.get()?
}

/// The known answers are that a module's `__spec__` has a `name`, and that this is the module's.
pub(super) fn attributes_pass(pause: &Pause) -> bool {
    static PASSES: OnceLock<bool> = OnceLock::new();
    let as_object = |address: usize| {
        // SAFETY: its class has been read, and what is done with it goes by that class's flags.
        is_object(address).then(|| unsafe { pause.object(address) })
    };
    let attribute = |object: Object<'_>, name: &str| match pause.layout.probe_attributes(object.address())? {
        Attributes::Dict(dict) => as_object(dict)?.get(name),
        shared => {
            let is_wanted =
                |&(key, _): &_| probe(key, 0).and_then(as_object).is_some_and(|key| key.is_text(name));
            as_object(probe(shared.slots().take(32).find(is_wanted)?.1, 0)?)
        }
    };
    let test = || {
        let is_built_in =
            |(name, _): &(Object, _)| ["sys", "builtins", "_imp", "_io"].iter().any(|all| name.is_text(all));
        let agrees = |(name, module): (Object, Object)| {
            let found = attribute(module, "__spec__").and_then(|spec| attribute(spec, "name")?.text());
            found.is_some() && found == name.text()
        };
        Feature::Attributes
            .tested(pause.modules().filter(is_built_in).take(4).all(agrees).then_some(()))
            .is_some()
    };
    *PASSES.get_or_init(test)
}

pub(super) fn generations(_: &Pause) -> Option<Generations> {
    static FOUND: OnceLock<Option<Generations>> = OnceLock::new();
    *FOUND.get_or_init(|| {
        // SAFETY: the GIL is held and the collector is off. The cell is ours alone.
        unsafe {
            let newest = cpython::PyCell_New(0);
            let found = (newest != 0).then(|| Generations::find(newest)).flatten();
            cpython::Py_DecRef(newest);
            cpython::PyErr_Clear();
            Feature::Garbage.tested(found)
        }
    })
}
