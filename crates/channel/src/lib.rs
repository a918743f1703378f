//! Passes tensors between processes through fixed, shared buffers: the engine of `vramscope.Channel` and
//! `vramscope.Broadcast`.
//!
//! The creator owns a [`buffer`] of equal slots and a [`control`] block that says who may touch which. The
//! control block has no lock, and each change of ownership is one atomic write that names the owner. So a
//! process may be killed at any instruction, and what it held can be told from the block alone.
//!
//! Messages need nothing else. A socket to the creator's [`keeper`] thread hands a new process the memory,
//! and afterwards only serves to hang up, which is how each side learns that the other has gone.

mod background;
mod board;
mod buffer;
mod context;
mod control;
mod copy;
mod cuda;
mod dlpack;
mod endpoint;
mod error;
mod fork;
mod handshake;
mod keeper;
mod lease;
mod pattern;
mod python;
mod queue;
mod wait;
