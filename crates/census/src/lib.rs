//! Answers "what is this block, and who holds it?" from inside the job, with the GIL.
//!
//! The agent loads this library to run tasks, and the Python API is built on it.
//!
//! The job cannot observe a census. All that reads its heap is written against [`inert`], and may use no
//! `unsafe`. This crate links no binding to Python, so without `unsafe` there is no way to call out.

pub mod agent;
mod entry;
#[forbid(unsafe_code)]
pub mod heap;
#[forbid(unsafe_code)]
mod identity;
pub mod inert;
mod interpreter;
#[forbid(unsafe_code)]
mod missing;
mod survey;

pub use interpreter::release;
