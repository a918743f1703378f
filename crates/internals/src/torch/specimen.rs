//! Measures a tensor whose every field is known.
//!
//! It is made over a buffer of ours, below the dispatcher, so no allocator, tracer, mode or profiler hears
//! of it. Python never sees it, and it is never freed.

use std::ffi::{CStr, c_void};

use super::{Autograd, ELEMENTS, INLINE_DIMENSIONS, Layout, StorageImpl};
use crate::probe::{covers, symbol, word};
use crate::rtti::is_instance;

const LIBRARY: Option<&CStr> = Some(c"libtorch_cpu.so");
pub const TENSOR_CLASS: &str = "N3c1010TensorImplE";
const COUNTER_CLASS: &str = "N3c1015VariableVersion14VersionCounterE";

const SIZES: [usize; 3] = [3, 5, 7];
const STRIDES: [usize; 3] = [35, 7, 1];
const COUNT: usize = 3 * 5 * 7;
const FLOAT64: u16 = 7;
static DATA: [f64; COUNT] = [0.0; COUNT];

pub fn measure() -> Option<Layout> {
    let tensor = through_stable_interface().or_else(through_dlpack)?;
    let start = [16, 24].into_iter().find(|&start| has_storage_at(tensor, start))?;
    let dimensions = (start + 16..256).step_by(8).find(|&at| has_shape_at(tensor, at))?;
    let autograd = measure_autograd(tensor, start + 8);
    let counts_versions =
        |&at: &usize| word(tensor, at).is_some_and(|counter| is_instance(counter, COUNTER_CLASS));
    let counter = (start..dimensions).step_by(8).find(counts_versions);
    Some(Layout { start, dimensions, counter, plain_class: word(tensor, 0)?, autograd })
}

/// From PyTorch 2.2.
fn through_stable_interface() -> Option<usize> {
    type Create = extern "C-unwind" fn(
        *const f64,
        usize,
        *const usize,
        *const usize,
        i64,
        i32,
        i32,
        i32,
        &mut usize,
    ) -> i32;
    // SAFETY: the signature is that of aoti_torch/c/shim.h.
    let create: Create = unsafe { symbol(LIBRARY, c"aoti_torch_create_tensor_from_blob") }?;
    let mut handle = 0;
    let status =
        create(DATA.as_ptr(), 3, SIZES.as_ptr(), STRIDES.as_ptr(), 0, FLOAT64.into(), 0, 0, &mut handle);
    word(handle, 0).filter(|_| status == 0)
}

fn through_dlpack() -> Option<usize> {
    /// `DLManagedTensor`, of dlpack.h.
    #[repr(C)]
    struct Managed {
        data: *const f64,
        device: [i32; 2],
        dimensions: i32,
        /// The kind of number, its bits, and two bytes of lanes.
        dtype: [u8; 4],
        sizes: *const usize,
        strides: *const usize,
        offset_context_and_deleter: [usize; 3],
    }
    type Convert = extern "C-unwind" fn(&mut usize, &Managed) -> *mut c_void;
    // SAFETY: it takes that structure, and returns a tensor through a hidden first argument.
    let convert: Convert = unsafe { symbol(LIBRARY, c"_ZN2at10fromDLPackEPK15DLManagedTensor") }?;
    let managed = Box::leak(Box::new(Managed {
        data: DATA.as_ptr(),
        device: [1, 0],
        dimensions: 3,
        dtype: [2, 64, 1, 0],
        sizes: SIZES.as_ptr(),
        strides: STRIDES.as_ptr(),
        offset_context_and_deleter: [0; 3],
    }));
    let mut tensor = 0;
    convert(&mut tensor, managed);
    Some(tensor)
}

/// One strong and one weak reference: in a word each, or sharing one.
fn has_fresh_counts(object: usize, start: usize) -> bool {
    has_words(object, 8, if start == 24 { &[1, 1] } else { &[1 << 32 | 1] })
}

fn has_words(object: usize, offset: usize, expected: &[usize]) -> bool {
    expected.iter().enumerate().all(|(index, &value)| word(object, offset + 8 * index) == Some(value))
}

fn has_storage_at(tensor: usize, start: usize) -> bool {
    let Some(address) = word(tensor, start).filter(|&storage| covers(storage, start + 40)) else {
        return false;
    };
    // SAFETY: all that it reads is readable.
    let storage = unsafe { StorageImpl { address, start }.read() };
    is_instance(tensor, TENSOR_CLASS)
        && [tensor, address].into_iter().all(|object| has_fresh_counts(object, start))
        && storage.is_some_and(|found| {
            (found.data, found.bytes, found.on_gpu)
                == (DATA.as_ptr() as u64, size_of_val(&DATA) as u64, false)
        })
}

fn has_shape_at(tensor: usize, at: usize) -> bool {
    // It has no Python object.
    has_words(tensor, at - 8, &[0, SIZES.len()])
        && has_words(tensor, at + 8, &SIZES)
        && has_words(tensor, at + 8 + 8 * INLINE_DIMENSIONS, &STRIDES)
        && has_words(tensor, at + ELEMENTS, &[COUNT])
        && word(tensor, at + ELEMENTS + 8).is_some_and(|dtype| dtype as u16 == FLOAT64)
}

fn measure_autograd(tensor: usize, meta: usize) -> Option<Autograd> {
    // SAFETY: the signatures are those of TensorImpl.h, TensorBase.h and variable.h.
    let (gradient_of, node_of, is_view, base_of, requires_grad) = unsafe {
        (
            symbol::<extern "C-unwind" fn(usize) -> usize>(LIBRARY, c"_ZN3c1010TensorImpl12mutable_gradEv")?,
            symbol::<extern "C-unwind" fn(&usize) -> usize>(
                LIBRARY,
                c"_ZN5torch8autograd4impl14grad_fn_unsafeERKN2at6TensorE",
            )?,
            symbol::<extern "C-unwind" fn(&usize) -> bool>(LIBRARY, c"_ZNK2at10TensorBase7is_viewEv")?,
            symbol::<extern "C-unwind" fn(&usize) -> usize>(LIBRARY, c"_ZNK2at10TensorBase5_baseEv")?,
            symbol(LIBRARY, c"_ZNK3c1010TensorImpl13requires_gradEv")?,
        )
    };
    // Asking for the gradient makes the `AutogradMeta`.
    let handle = has_words(tensor, meta, &[0]).then(|| gradient_of(tensor))?;
    let object =
        word(tensor, meta).filter(|&object| is_instance(object, "N5torch8autograd12AutogradMetaE"))?;
    let gradient = handle.checked_sub(object).filter(|&offset| offset < 128 && has_words(handle, 8, &[0]))?;
    const MARK: usize = 0x5eed;
    let slot = (handle + 8) as *mut usize;
    // SAFETY: the word is inside an object that only this function knows of, and is put back.
    let answer = unsafe {
        slot.write_volatile(MARK);
        let answer = node_of(&tensor);
        slot.write_volatile(0);
        answer
    };
    let undefined =
        word(handle, 0).filter(|&undefined| answer == MARK && is_instance(undefined, TENSOR_CLASS))?;
    // Every flag of this dummy is set, so it passes for a view. The getter only computes an address from it.
    let mut dummy_meta = [usize::from_ne_bytes([1; 8]); 128];
    let mut dummy = [0; 64];
    (dummy_meta[0], dummy[0]) = (word(object, 0)?, word(tensor, 0)?);
    dummy[meta / 8] = dummy_meta.as_ptr().expose_provenance();
    let view = dummy.as_ptr().expose_provenance();
    let base = is_view(&view).then(|| base_of(&view))?.checked_sub(dummy[meta / 8]);
    let base = base.filter(|&offset| offset < size_of_val(&dummy_meta))?;
    Some(Autograd { meta, gradient, undefined, is_view, base, requires_grad })
}
