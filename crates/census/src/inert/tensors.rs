//! Tensors, read from memory. PyTorch's own getters report to the tracer, and call modes and subclasses.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard};

use vramscope_internals::quarantine::Quarantine;
use vramscope_internals::torch::{self as native, Layout, Storage};

use super::graph::{Node, NodeClasses};
use super::object::Object;
use super::{Feature, Pause};

/// What has been measured in this process. Only a census locks it, and that holds the GIL throughout.
#[derive(Default)]
pub(super) struct Learned {
    /// Where a Python tensor keeps its handle.
    handle: Option<usize>,
    pub nodes: NodeClasses,
}

pub struct Torch<'s> {
    pub pause: &'s Pause,
    pub(super) layout: &'static Layout,
    pub(super) learned: RefCell<MutexGuard<'static, Learned>>,
    /// `torch._C`.
    pub(super) core: Object<'s>,
    pub(super) context_class: Option<Object<'s>>,
    tensor_class: Object<'s>,
    storage_class: Option<Object<'s>>,
    /// False while a backward pass may be freeing them.
    reads_graphs: bool,
    /// See [`super::graph`] for why it is needed, and why it is enough.
    _quarantine: Quarantine,
}

impl<'s> Torch<'s> {
    /// `None` if PyTorch has not been imported, or its tensors cannot be read.
    ///
    /// # Safety
    /// If it `reads_graphs`, no backward pass runs while the result is in use.
    pub unsafe fn find(pause: &'s Pause, reads_graphs: bool) -> Option<Torch<'s>> {
        static LEARNED: std::sync::LazyLock<Mutex<Learned>> = std::sync::LazyLock::new(Mutex::default);
        let (_, core) = pause.modules().find(|(name, _)| name.is_text("torch._C"))?;
        let class = |name| core.attribute(name).filter(|class| class.is_class());
        let tensor_class = class("TensorBase").or_else(|| class("_TensorBase"))?;
        // A second census cannot begin inside this one, so neither can a second quarantine.
        let learned = RefCell::new(LEARNED.try_lock().ok()?);
        // SAFETY: `pause` proves that the GIL is held.
        let (layout, quarantine) =
            Feature::Tensors.tested(native::layout().zip(unsafe { Quarantine::begin() }))?;
        let reads_graphs =
            Feature::Graphs.tested(layout.knows_autograd().then_some(reads_graphs)) == Some(true);
        Some(Torch {
            pause,
            layout,
            learned,
            _quarantine: quarantine,
            core,
            context_class: class("_FunctionBase"),
            tensor_class,
            storage_class: class("StorageBase"),
            reads_graphs,
        })
    }

    pub fn reads_graphs(&self) -> bool {
        self.reads_graphs
    }

    pub fn is_tensor(&self, object: Object) -> bool {
        object.is_instance(self.tensor_class)
    }

    /// The tensor that a Python object stands for, if it is one.
    pub fn tensor(&'s self, object: Object<'s>) -> Option<Tensor<'s>> {
        self.is_tensor(object).then_some(())?;
        let handle = &mut self.learned.borrow_mut().handle;
        if handle.is_none() {
            *handle = Feature::Tensors.tested(self.layout.find_handle(object.address()));
        }
        // SAFETY: that is the handle of a live Python tensor.
        unsafe { self.tensor_in(object.address() + (*handle)?) }
    }

    /// # Safety
    /// `handle` is a tensor's, in something that is alive.
    pub(super) unsafe fn tensor_in(&'s self, handle: usize) -> Option<Tensor<'s>> {
        // SAFETY: the caller's promise, and the quarantine.
        let native = unsafe { self.layout.tensor_in(handle) }?;
        // One with no owners is being destroyed, and may have freed its parts already.
        (native.owners() > 0).then_some(Tensor { native, torch: self })
    }

    /// How many tensors, and Python objects that are in use, refer to a storage.
    pub fn users_of(&self, storage: &Storage) -> u32 {
        let is_idle = self.storage_class.is_some_and(|class| storage.of.has_idle_wrapper(class.address()));
        storage.owners - u32::from(is_idle)
    }
}

/// A tensor that lives at least as long as the [`Pause`] that it came from. It need not have a Python object.
#[derive(Clone, Copy)]
pub struct Tensor<'s> {
    native: native::Tensor,
    torch: &'s Torch<'s>,
}

impl<'s> Tensor<'s> {
    pub fn fields(self) -> native::Tensor {
        self.native
    }

    pub fn sizes(self) -> Option<Vec<u64>> {
        self.native.sizes(self.torch.pause.is_only_thread())
    }

    /// Such as `float32[1024, 1024]`.
    pub fn shape(self) -> Option<String> {
        Some(format!("{}{:?}", self.native.dtype()?.name, self.sizes()?))
    }

    /// Its Python object, and whether one of that object's references is the tensor's.
    pub fn object(self) -> Option<(Object<'s>, bool)> {
        // The slot is tested along with the handle.
        self.torch.learned.borrow().handle?;
        let wrapper = self.native.wrapper()?;
        // SAFETY: the object empties the slot before it is freed, and does both with the GIL.
        let object = unsafe { self.torch.pause.object(wrapper.address) };
        (object.references() > 0).then_some((object, wrapper.is_kept))
    }

    fn with_graph(self) -> Option<native::Tensor> {
        self.torch.reads_graphs.then_some(self.native)
    }

    pub fn gradient(self) -> Option<Tensor<'s>> {
        // SAFETY: no backward pass is running.
        Some(Tensor { native: unsafe { self.with_graph()?.gradient() }?, ..self })
    }

    pub fn base(self) -> Option<Tensor<'s>> {
        Some(Tensor { native: self.with_graph()?.base()?, ..self })
    }

    pub fn node(self) -> Option<Node<'s>> {
        Node::of_tensor(self.torch, self.with_graph()?.node()?)
    }
}
