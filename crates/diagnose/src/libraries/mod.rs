//! How PyTorch code is written.

pub mod torch;
