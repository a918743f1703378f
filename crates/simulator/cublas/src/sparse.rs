//! cuSPARSE's products of a sparse and a dense matrix. Its descriptors need no GPU, so they are the real ones.

use vramscope_sim_machine::abi::{Code, Out, Status, code};
use vramscope_sim_machine::{export_alike, export_missing, library};

const NOT_INITIALIZED: Code = code(1);
const NOT_SUPPORTED: Code = code(10);
/// On an H100 these took at most a third of a byte for each stored value, which is nothing beside the matrix.
const WORKSPACE: usize = 4096;

#[unsafe(no_mangle)]
extern "C" fn cusparseCreate(handle: Out<usize>) -> Status {
    library::bind().or(Err(NOT_INITIALIZED))?;
    handle.give(0x1000)
}

/// Each argument before the size takes one register or stack slot.
macro_rules! export_workspaces {
    ($($name:ident($($argument:ident),+);)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: usize),+, size: Out<usize>) -> Status {
            size.give(WORKSPACE)
        }
    )+};
}

export_workspaces! {
    cusparseSDDMM_bufferSize(_h, _op_a, _op_b, _alpha, _a, _b, _beta, _c, _compute, _algorithm);
    cusparseSpMM_bufferSize(_h, _op_a, _op_b, _alpha, _a, _b, _beta, _c, _compute, _algorithm);
    cusparseSpMV_bufferSize(_h, _op_a, _alpha, _a, _x, _beta, _y, _compute, _algorithm);
}

export_alike! { Ok(()) =>
    cusparseDestroy, cusparseSDDMM, cusparseSDDMM_preprocess, cusparseSetPointerMode, cusparseSetStream,
    cusparseSpMM, cusparseSpMV, cusparseXcoo2csr,
}

// The size of a sparse result depends on values. The rest were not measured.
export_missing! { NOT_SUPPORTED =>
    cusparseCbsrmm, cusparseCbsrmv, cusparseCbsrsm2_bufferSize, cusparseCbsrsv2_bufferSize,
    cusparseCcsrgeam2_bufferSizeExt, cusparseCreateIdentityPermutation, cusparseDbsrmm, cusparseDbsrmv,
    cusparseDbsrsm2_bufferSize, cusparseDbsrsv2_bufferSize, cusparseDcsrgeam2_bufferSizeExt, cusparseLtInit,
    cusparseSbsrmm, cusparseSbsrmv, cusparseSbsrsm2_bufferSize, cusparseSbsrsv2_bufferSize,
    cusparseScsrgeam2_bufferSizeExt, cusparseSpGEMM_workEstimation, cusparseSpSM_bufferSize,
    cusparseSpSV_bufferSize, cusparseXcoosort_bufferSizeExt, cusparseXcsrsort_bufferSizeExt, cusparseZbsrmm,
    cusparseZbsrmv, cusparseZbsrsm2_bufferSize, cusparseZbsrsv2_bufferSize, cusparseZcsrgeam2_bufferSizeExt,
}
