//! A stand-in for `libcuda.so.1`: contexts and every kind of memory, charged to the simulated machine.
//!
//! Device memory is untouched anonymous memory of the host, so it has addresses but costs nothing.

#![allow(non_snake_case)]

mod callers;
mod device;
mod kernels;
mod linear;
mod lookup;
mod missing;
mod pages;
mod pool;
mod state;
mod vmm;
