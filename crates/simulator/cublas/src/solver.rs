//! cuSOLVER's dense routines, with the workspaces that version 12.0 asked for on an H100.

use vramscope_sim_machine::abi::{Code, Out, Status, code};
use vramscope_sim_machine::{export_alike, export_missing, library};

const NOT_INITIALIZED: Code = code(1);
const ALLOC_FAILED: Code = code(2);
const NOT_SUPPORTED: Code = code(9);
const HANDLE_BYTES: usize = 96 << 20;

#[unsafe(no_mangle)]
extern "C" fn cusolverDnCreate(handle: Out<usize>) -> Status {
    library::bind().or(Err(NOT_INITIALIZED))?;
    handle.give(library::allocate(HANDLE_BYTES).or(Err(ALLOC_FAILED))?)
}

#[unsafe(no_mangle)]
extern "C" fn cusolverDnDestroy(handle: usize) -> Status {
    library::cuMemFree(handle).or(Err(NOT_INITIALIZED))
}

fn factorise_qr(columns: usize) -> usize {
    1024 * (512 + columns.max(256))
}

fn diagonalise(order: usize) -> usize {
    4 * order * order + 160 * order
}

/// Exports functions that give a workspace's size in items. Every argument before that takes one register or
/// stack slot, and those that are used are `int`s.
macro_rules! export_items {
    ($([$($name:ident),+] $arguments:tt => $items:expr;)+) => {
        $($(export_items! { $name $arguments => $items })+)+
    };
    ($name:ident($($argument:ident),+) => $items:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: u32),+, items: Out<i32>) -> Status {
            $(let $argument = $argument as usize;)+
            items.give(i32::try_from($items).or(Err(NOT_SUPPORTED))?)
        }
    };
}

export_items! {
    [cusolverDnSgeqrf_bufferSize, cusolverDnDgeqrf_bufferSize,
     cusolverDnCgeqrf_bufferSize, cusolverDnZgeqrf_bufferSize]
        (_h, _m, n, _a, _lda) => factorise_qr(n);
    [cusolverDnSorgqr_bufferSize, cusolverDnDorgqr_bufferSize,
     cusolverDnCungqr_bufferSize, cusolverDnZungqr_bufferSize]
        (_h, m, n, _k, _a, _lda, _tau) => 128 * m + 272 * n;
    [cusolverDnSormqr_bufferSize, cusolverDnDormqr_bufferSize,
     cusolverDnCunmqr_bufferSize, cusolverDnZunmqr_bufferSize]
        (_h, _side, _transposed, m, n, _k, _a, _lda, _tau, _c, _ldc) => m * n + n * n + 400 * (m + n);
    [cusolverDnSgesvd_bufferSize, cusolverDnDgesvd_bufferSize,
     cusolverDnCgesvd_bufferSize, cusolverDnZgesvd_bufferSize]
        (_h, m, n) => 3 * m * n + 400 * m.max(n);
    [cusolverDnSgesvdj_bufferSize, cusolverDnDgesvdj_bufferSize,
     cusolverDnCgesvdj_bufferSize, cusolverDnZgesvdj_bufferSize]
        (_h, _job, _economy, m, n, _a, _lda, _s, _u, _ldu, _v, _ldv) => m * n + m.min(n).pow(2) + m.abs_diff(n) * 320 + 64 * (m + n);
    [cusolverDnSgesvdjBatched_bufferSize, cusolverDnDgesvdjBatched_bufferSize,
     cusolverDnCgesvdjBatched_bufferSize, cusolverDnZgesvdjBatched_bufferSize]
        (_h, _job, _m, n, _a, _lda, _s, _u, _ldu, _v, _ldv) => 32 * n;
    [cusolverDnSgetrf_bufferSize, cusolverDnDgetrf_bufferSize,
     cusolverDnCgetrf_bufferSize, cusolverDnZgetrf_bufferSize]
        (_h, _m, n, _a, _lda) => 4 * n;
    [cusolverDnSpotrf_bufferSize, cusolverDnDpotrf_bufferSize,
     cusolverDnCpotrf_bufferSize, cusolverDnZpotrf_bufferSize]
        (_h, _side, n, _a, _lda) => 2 * n;
    [cusolverDnSsyevd_bufferSize, cusolverDnDsyevd_bufferSize,
     cusolverDnCheevd_bufferSize, cusolverDnZheevd_bufferSize]
        (_h, _job, _side, n, _a, _lda, _w) => diagonalise(n);
    [cusolverDnSsyevj_bufferSize, cusolverDnDsyevj_bufferSize,
     cusolverDnCheevj_bufferSize, cusolverDnZheevj_bufferSize]
        (_h, _job, _side, n, _a, _lda, _w) => n * n + 40 * n;
    [cusolverDnSsyevjBatched_bufferSize, cusolverDnDsyevjBatched_bufferSize,
     cusolverDnCheevjBatched_bufferSize, cusolverDnZheevjBatched_bufferSize]
        (_h, _job, _side, n, _a, _lda, _w) => 32 * n;
    [cusolverDnSsytrf_bufferSize, cusolverDnDsytrf_bufferSize,
     cusolverDnCsytrf_bufferSize, cusolverDnZsytrf_bufferSize]
        (_h, n, _a, _lda) => 64 * n;
}

/// The same for the newer functions, which take any `cudaDataType` and answer in bytes. Sizes are 64 bits wide.
macro_rules! export_bytes {
    ($($name:ident($($argument:ident),+; $($last:ident)?) => $items:expr, of $kind:ident;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: usize),+, device: Out<usize>, host: Out<usize>, $($last: usize)?) -> Status {
            let item_bytes = match $kind as i32 {
                0 => 4,
                5 => 16,
                _ => 8,
            };
            device.give($items * item_bytes)?;
            host.give(0)
        }
    )+};
}

export_bytes! {
    cusolverDnXgeqrf_bufferSize(_h, _p, _m, n, kind, _a, _lda, _tau_kind, _tau, _compute;)
        => factorise_qr(n), of kind;
    cusolverDnXpotrf_bufferSize(_h, _p, _side, n, kind, _a, _lda, _compute;) => 2 * n, of kind;
    cusolverDnXsyevd_bufferSize(_h, _p, _job, _side, n, kind, _a, _lda, _w_kind, _w, _compute;)
        => diagonalise(n), of kind;
    cusolverDnXsyevBatched_bufferSize(_h, _p, _job, _side, n, kind, _a, _lda, _w_kind, _w, _compute; batch)
        => batch * (diagonalise(n) + 84_000), of kind;
}

export_alike! { Ok(()) =>
    cusolverDnCgeqrf, cusolverDnCgesvd, cusolverDnCgesvdj, cusolverDnCgesvdjBatched, cusolverDnCgetrf,
    cusolverDnCgetrs, cusolverDnCheevd, cusolverDnCheevj, cusolverDnCheevjBatched, cusolverDnCpotrf,
    cusolverDnCpotrfBatched, cusolverDnCpotrs, cusolverDnCpotrsBatched, cusolverDnCreateGesvdjInfo,
    cusolverDnCreateParams, cusolverDnCreateSyevjInfo, cusolverDnCsytrf, cusolverDnCungqr, cusolverDnCunmqr,
    cusolverDnDestroyGesvdjInfo, cusolverDnDestroyParams, cusolverDnDestroySyevjInfo, cusolverDnDgeqrf,
    cusolverDnDgesvd, cusolverDnDgesvdj, cusolverDnDgesvdjBatched, cusolverDnDgetrf, cusolverDnDgetrs,
    cusolverDnDorgqr, cusolverDnDormqr, cusolverDnDpotrf, cusolverDnDpotrfBatched, cusolverDnDpotrs,
    cusolverDnDpotrsBatched, cusolverDnDsyevd, cusolverDnDsyevj, cusolverDnDsyevjBatched, cusolverDnDsytrf,
    cusolverDnSetStream, cusolverDnSgeqrf, cusolverDnSgesvd, cusolverDnSgesvdj, cusolverDnSgesvdjBatched,
    cusolverDnSgetrf, cusolverDnSgetrs, cusolverDnSorgqr, cusolverDnSormqr, cusolverDnSpotrf,
    cusolverDnSpotrfBatched, cusolverDnSpotrs, cusolverDnSpotrsBatched, cusolverDnSsyevd, cusolverDnSsyevj,
    cusolverDnSsyevjBatched, cusolverDnSsytrf, cusolverDnXgeqrf, cusolverDnXgesvdjSetMaxSweeps,
    cusolverDnXgesvdjSetSortEig, cusolverDnXgesvdjSetTolerance, cusolverDnXpotrf, cusolverDnXpotrs,
    cusolverDnXsyevBatched, cusolverDnXsyevd, cusolverDnXsyevjSetSortEig, cusolverDnZgeqrf, cusolverDnZgesvd,
    cusolverDnZgesvdj, cusolverDnZgesvdjBatched, cusolverDnZgetrf, cusolverDnZgetrs, cusolverDnZheevd,
    cusolverDnZheevj, cusolverDnZheevjBatched, cusolverDnZpotrf, cusolverDnZpotrfBatched, cusolverDnZpotrs,
    cusolverDnZpotrsBatched, cusolverDnZsytrf, cusolverDnZungqr, cusolverDnZunmqr,
}

// The approximate SVD, the general eigenvalue problem and `ldl_solve` were not measured.
export_missing! { NOT_SUPPORTED =>
    cusolverDnSgesvdaStridedBatched_bufferSize, cusolverDnDgesvdaStridedBatched_bufferSize,
    cusolverDnCgesvdaStridedBatched_bufferSize, cusolverDnZgesvdaStridedBatched_bufferSize,
    cusolverDnXgeev_bufferSize, cusolverDnXsytrs_bufferSize,
}
