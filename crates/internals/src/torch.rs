//! PyTorch's tensors and storages.
//!
//! No offset is taken on trust. [`layout`] has PyTorch make a tensor whose every field is known, and looks
//! where they went.

mod dtypes;
pub mod graph;
mod locals;
mod specimen;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub use dtypes::Dtype;
pub use locals::ThreadLocals;

use crate::field;

const CPU: u8 = 0;
const CUDA: u8 = 1;
/// A tensor of more dimensions keeps its sizes elsewhere.
const INLINE_DIMENSIONS: usize = 5;
/// From the count of dimensions to the count of elements: sizes, strides and the offset lie between.
const ELEMENTS: usize = 8 + 16 * INLINE_DIMENSIONS + 8;
/// In the counts of an `intrusive_ptr_target`, from PyTorch 2.10: one reference is its Python object's.
const HAS_PYTHON_OBJECT: u64 = 1 << 63;

/// Where this PyTorch keeps what is read here.
pub struct Layout {
    /// Where the fields of a tensor or a storage begin, after the reference counts.
    start: usize,
    /// Where a tensor keeps its count of dimensions. The address of its Python object comes just before.
    dimensions: usize,
    /// The vtable of `TensorImpl` itself. Its subclasses keep their sizes in their own ways.
    plain_class: usize,
    autograd: Option<Autograd>,
    /// Where a tensor points to its `VersionCounter`.
    counter: Option<usize>,
}

struct Autograd {
    /// Where a tensor points to its `AutogradMeta`, and where that keeps the gradient. The node follows.
    meta: usize,
    gradient: usize,
    /// What stands for "no tensor".
    undefined: usize,
    /// Where the `AutogradMeta` of a view keeps its base.
    base: usize,
    // These two only read fields. The first takes a handle.
    is_view: extern "C-unwind" fn(&usize) -> bool,
    requires_grad: extern "C-unwind" fn(usize) -> bool,
}

/// `None` if PyTorch is not loaded, or fails the test. It needs no GIL, and takes no lock that a fork could strand.
pub fn layout() -> Option<&'static Layout> {
    const UNTESTED: usize = 0;
    const FAILED: usize = 1;
    static LAYOUT: AtomicUsize = AtomicUsize::new(UNTESTED);
    if LAYOUT.load(Acquire) == UNTESTED {
        LAYOUT.store(
            specimen::measure().map_or(FAILED, |layout| Box::into_raw(layout.into()) as usize),
            Release,
        );
    }
    let address = LAYOUT.load(Acquire);
    // SAFETY: any greater value is the address of a leaked layout.
    (address > FAILED).then(|| unsafe { &*(address as *const Layout) })
}

impl Layout {
    pub fn knows_autograd(&self) -> bool {
        self.autograd.is_some()
    }

    /// The tensor in an `at::Tensor`, or in a `SavedVariable`, which starts with one.
    ///
    /// # Safety
    /// `handle` points to one of those, and nothing frees its tensor while the result is in use.
    #[inline]
    pub unsafe fn tensor_in(&'static self, handle: usize) -> Option<Tensor> {
        // SAFETY: a handle is one pointer.
        let address: usize = unsafe { field(handle, 0) };
        let is_undefined = self.autograd.as_ref().is_some_and(|autograd| autograd.undefined == address);
        (address != 0 && !is_undefined).then_some(Tensor { address, layout: self })
    }

    /// Where a Python tensor keeps its handle, which has moved between releases. The known answer is that
    /// the tensor points back to the object.
    pub fn find_handle(&self, object: usize) -> Option<usize> {
        let points_back = |tensor| crate::probe::word(tensor, self.dimensions - 8).map(|back| back & !1);
        [16, 24]
            .into_iter()
            .find(|&offset| crate::probe::word(object, offset).and_then(points_back) == Some(object))
    }
}

/// A live `c10::TensorImpl`.
#[derive(Clone, Copy)]
pub struct Tensor {
    address: usize,
    layout: &'static Layout,
}

/// A tensor's Python object.
#[derive(Clone, Copy)]
pub struct Wrapper {
    pub address: usize,
    /// One of its references is the tensor's, so that its attributes last while C++ uses the tensor.
    pub is_kept: bool,
    /// One of the tensor's references is its.
    pub keeps: bool,
}

impl Tensor {
    #[inline]
    fn read<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the tensor is alive, by the promise that made it, and offsets come from its layout.
        unsafe { field(self.address, offset) }
    }

    pub fn address(self) -> usize {
        self.address
    }

    /// How many handles refer to it.
    pub fn owners(self) -> u32 {
        self.read(8)
    }

    /// Its memory, if it has any on the CPU or a CUDA device.
    #[inline]
    pub fn storage(self) -> Option<Storage> {
        let start = self.layout.start;
        let address = Some(self.read::<usize>(start)).filter(|&storage| storage != 0)?;
        // SAFETY: the tensor owns its storage.
        unsafe { StorageImpl { address, start }.read() }
    }

    pub fn wrapper(self) -> Option<Wrapper> {
        // Before 2.10, the low bit says that Python has let go, and that the two have changed places.
        let slot: usize = self.read(self.layout.dimensions - 8);
        let is_shared = self.read::<u64>(8) & HAS_PYTHON_OBJECT != 0 && self.owners() > 1;
        (slot > 1).then_some(Wrapper {
            address: slot & !1,
            is_kept: slot & 1 == 1 || is_shared,
            keeps: slot & 1 == 0,
        })
    }

    fn is_plain(self) -> bool {
        self.read::<usize>(0) == self.layout.plain_class
    }

    pub fn dtype(self) -> Option<Dtype> {
        Dtype::numbered(self.read(self.layout.dimensions + ELEMENTS + 8))
    }

    /// A tensor of many dimensions keeps its sizes in a block from `malloc`, which resizing frees before it
    /// changes the count. So those are read only if `no_thread_resizes`.
    pub fn sizes(self, no_thread_resizes: bool) -> Option<Vec<u64>> {
        let count: usize = self.read(self.layout.dimensions);
        let inline = self.layout.dimensions + 8;
        let sizes = if count <= INLINE_DIMENSIONS {
            self.address + inline
        } else {
            no_thread_resizes.then(|| self.read(inline))?
        };
        // SAFETY: that many sizes are there.
        self.is_plain().then(|| (0..count).map(|index| unsafe { field(sizes, 8 * index) }).collect())
    }

    /// The bytes of its elements, which for a view may be fewer than its storage's.
    pub fn bytes(self) -> Option<u64> {
        let elements = self.is_plain().then(|| self.read::<u64>(self.layout.dimensions + ELEMENTS))?;
        elements.checked_mul(self.dtype()?.bytes)
    }

    /// How many in-place operations it and its views have had. A tensor of inference mode does not count them.
    pub fn version(self) -> Option<u32> {
        let counter = Some(self.read::<usize>(self.layout.counter?)).filter(|&counter| counter != 0)?;
        // SAFETY: the tensor keeps its counter, whose one field follows the reference counts.
        Some(unsafe { field(counter, self.layout.start) })
    }

    /// The address of the gradient's handle.
    fn autograd(self) -> Option<(&'static Autograd, usize)> {
        let autograd = self.layout.autograd.as_ref()?;
        let meta = Some(self.read::<usize>(autograd.meta)).filter(|&meta| meta != 0)?;
        Some((autograd, meta + autograd.gradient))
    }

    /// This makes a virtual call, so it is only for a tensor that Python holds, which no other thread can destroy.
    pub fn requires_grad(self) -> bool {
        self.autograd().is_some_and(|(autograd, _)| (autograd.requires_grad)(self.address))
    }

    /// # Safety
    /// No backward pass runs while the result is in use.
    pub unsafe fn gradient(self) -> Option<Tensor> {
        // SAFETY: the tensor keeps its gradient.
        unsafe { self.layout.tensor_in(self.autograd()?.1) }
    }

    /// The address of the node that it has now. PyTorch's own `grad_fn` may build a new one for a view.
    pub fn node(self) -> Option<usize> {
        // SAFETY: the tensor keeps its `AutogradMeta`.
        Some(unsafe { field(self.autograd()?.1, 8) }).filter(|&node| node != 0)
    }

    /// The tensor that autograd knows it to be a view of.
    pub fn base(self) -> Option<Tensor> {
        let (autograd, gradient) = self.autograd()?;
        // PyTorch's own getter throws if another thread has destroyed the view since `is_view`.
        let handle =
            (autograd.is_view)(&self.address).then_some(gradient - autograd.gradient + autograd.base)?;
        // SAFETY: a view keeps its base.
        unsafe { self.layout.tensor_in(handle) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub data: u64,
    pub bytes: u64,
    pub on_gpu: bool,
    /// On a GPU: CUDA's number for it in this process.
    pub ordinal: u8,
    /// How many tensors and Python storage objects refer to it.
    pub owners: u32,
    pub of: StorageImpl,
}

/// Where a `c10::StorageImpl` is. That outlasts its memory for as long as a weak reference does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageImpl {
    pub address: usize,
    start: usize,
}

impl StorageImpl {
    /// Its memory, if it still has any.
    ///
    /// # Safety
    /// A strong or a weak reference to it exists.
    #[inline]
    pub unsafe fn read(self) -> Option<Storage> {
        let StorageImpl { address, start } = self;
        // SAFETY: the caller's promise. A `DataPtr` is (data, deleter, context, device), and the size follows it.
        let (owners, data, [device, ordinal], bytes): (u32, u64, [u8; 2], i64) = unsafe {
            (field(address, 8), field(address, start), field(address, start + 24), field(address, start + 32))
        };
        let real = owners > 0 && data != 0 && bytes > 0 && matches!(device, CPU | CUDA);
        real.then_some(Storage {
            data,
            bytes: bytes as u64,
            on_gpu: device == CUDA,
            ordinal,
            owners,
            of: self,
        })
    }

    /// Whether one of its references is that of a Python object, of `class`, which only it keeps.
    pub fn has_idle_wrapper(self, class: usize) -> bool {
        let is_idle = |slot| crate::python::wrapper_in(self.address, slot, class).is_some_and(is_only_kept);
        has_wrapper(self.address) && (self.start + 40..self.start + 104).step_by(8).any(is_idle)
    }

    /// Does what `UntypedStorage._weak_ref` does, with no Python object. `_free_weak_ref` undoes it.
    ///
    /// # Safety
    /// A strong reference to it exists.
    pub unsafe fn add_weak_reference(self) {
        // The weak count is the last of the header: a word of its own, or the upper half of one.
        let one = if self.start == 24 { 1 } else { 1 << 32 };
        // SAFETY: the word is live and aligned, and PyTorch changes it only atomically.
        unsafe { AtomicU64::from_ptr((self.address + self.start - 8) as *mut u64) }.fetch_add(one, Relaxed);
    }
}

fn has_wrapper(target: usize) -> bool {
    crate::probe::word(target, 8).is_some_and(|counts| counts as u64 & HAS_PYTHON_OBJECT != 0)
}

fn is_only_kept(wrapper: usize) -> bool {
    crate::probe::word(wrapper, 0).is_some_and(|references| references as u32 == 1)
}
