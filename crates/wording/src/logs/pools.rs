//! The findings for other libraries' own allocators.

use vramscope_import::text::{Failure, Pool, PoolFailure};
use vramscope_report::{Device, Figures, Finding, GIB, Kind};

use crate::advice::CHECK_SHAPES;
use crate::logs::advice::Advice;
use crate::logs::words::{Size, error};

/// No GPU has this much.
const LARGER_THAN_ANY_CARD: u64 = 512 * GIB;

/// A library's name, how its pool takes memory, and its own way to make room.
fn words(pool: Pool) -> (&'static str, &'static str, &'static str) {
    match pool {
        Pool::Jax => (
            "JAX",
            "JAX takes 75% of the card as it starts, and by default no more",
            "use a smaller batch or jax.checkpoint. If the rest of the card is free, raise XLA_PYTHON_CLIENT_MEM_FRACTION",
        ),
        Pool::TensorFlow => (
            "TensorFlow",
            "TensorFlow takes nearly all that is free as it starts",
            "use a smaller batch or mixed precision",
        ),
        Pool::Xla => (
            "the allocator of JAX or TensorFlow",
            "this allocator takes its part of the card as the program starts",
            "use a smaller batch. In JAX, raise XLA_PYTHON_CLIENT_MEM_FRACTION if the rest of the card is free",
        ),
        Pool::Tpu => (
            "XLA",
            "each core has its own memory, and an array that is not sharded must fit in one",
            "use a smaller batch or rematerialisation (jax.checkpoint), or shard the arrays over more cores",
        ),
        Pool::Rmm => (
            "RAPIDS' allocator",
            "it cannot use the memory that PyTorch has cached, nor pass its own maximum_pool_size",
            "work on smaller partitions, or spill to the host with rmm.reinitialize(managed_memory=True). Beside \
             PyTorch, call torch.cuda.empty_cache() first",
        ),
        Pool::Faiss => (
            "Faiss",
            "each StandardGpuResources takes up to 1.5 GiB of scratch memory, and cannot use what PyTorch has cached",
            "make one StandardGpuResources and reuse it, lower its setTempMemory(), or use a compressed index. Beside \
             PyTorch, call torch.cuda.empty_cache() first",
        ),
        Pool::OnnxRuntime => (
            "ONNX Runtime",
            "its arena doubles as it grows, and keeps what it has taken. With the CPU provider this is the host's memory",
            "use a smaller batch or input. Give the CUDA provider arena_extend_strategy=kSameAsRequested, and check \
             its gpu_mem_limit",
        ),
        Pool::CuPy => (
            "CuPy",
            "CuPy gives back its idle blocks before it fails, but cannot use those that PyTorch has cached",
            "delete arrays that are done with, or work in chunks. Beside PyTorch, call torch.cuda.empty_cache() first",
        ),
    }
}

pub(super) fn finding(failure: &Failure, message: &PoolFailure) -> Finding {
    let &PoolFailure { pool, device, requested, reserved, limit, program, .. } = message;
    let (name, habit, cure) = words(pool);
    let somewhere = if pool == Pool::Tpu { "a TPU" } else { "the GPU" };
    let place = device.map_or(somewhere.into(), |index| Device::Gpu(index).to_string());
    let shape = message.shape.as_ref().map_or(String::new(), |shape| format!(" for {shape}"));
    let opening = match requested {
        Some(bytes) => format!("{name} could not get {}{shape} on {place}", Size(bytes)),
        None => format!("{name} ran out of memory on {place}"),
    };
    let needed = reserved.unwrap_or(0).saturating_add(requested.unwrap_or(0));
    let finding = if requested >= Some(LARGER_THAN_ANY_CARD) {
        Finding {
            bytes: requested,
            ..error(Kind::OomGiantRequest, format!("{opening}: no card has that much"), CHECK_SHAPES)
        }
    } else if let Some(limit) = limit.filter(|&limit| needed > limit) {
        let summary = format!("{opening}: that would take its pool past its limit of {}", Size(limit));
        let fix = "raise or remove the limit: CUPY_GPU_MEMORY_LIMIT, or the pool's set_limit()";
        Finding { bytes: Some(limit), ..error(Kind::OomMemoryCap, summary, fix) }
    } else {
        let held = reserved.map_or(String::new(), |bytes| format!(", when it held {}", Size(bytes)));
        let program =
            program.map(|bytes| format!("the function that it was running needs {} in all", Size(bytes)));
        let doubt = format!(
            "the message does not give the card's size, so another process may have left it too little; {} shows that",
            Advice(failure.setting).monitor()
        );
        let details =
            program.into_iter().chain([habit.into()]).chain((pool != Pool::Tpu).then_some(doubt)).collect();
        Finding { details, ..error(Kind::OomCapacity, opening + &held, cure) }
    };
    let figures = Figures {
        requested_bytes: requested,
        reserved_bytes: reserved,
        limit_bytes: limit,
        ..Figures::default()
    };
    Finding { device: device.map(Device::Gpu), figures: Some(figures), ..finding }
}
