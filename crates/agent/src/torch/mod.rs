//! Wrappers for C++ functions that PyTorch calls through its PLT. Nothing is compiled against PyTorch.

pub mod allocator;
mod autograd;
mod cache;
mod shapes;

/// The name of each function that has a wrapper here.
pub fn wrapped() -> impl Iterator<Item = &'static std::ffi::CStr> {
    [allocator::WRAPPED, autograd::WRAPPED, shapes::WRAPPED].into_iter().flatten().copied()
}
