//! Preloaded in front of `libcudart`. Memory calls go on to the driver; kernels are not run.

#![allow(non_snake_case, non_upper_case_globals)]

mod capture;
mod device;
mod driver;
mod memory;
mod python;
mod work;
