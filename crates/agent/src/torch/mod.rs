//! Wrappers for C++ functions that PyTorch calls through its PLT. Nothing is compiled against PyTorch.

pub mod allocator;
pub mod autograd;
mod cache;
mod nodes;
pub mod operations;
mod shapes;
mod sizes;
pub mod workers;
