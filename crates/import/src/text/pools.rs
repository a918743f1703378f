//! The out-of-memory messages of other libraries that keep a pool of their own.

use vramscope_libraries::{Library, cupy, faiss, jax, llama_cpp, ollama, onnxruntime, rapids, tensorflow};

use crate::text::messages::Found;
use crate::text::{Message, size};

/// The libraries that print a wording. One that is built on another comes first, as its log names both.
type Authors = &'static [&'static Library];

pub(super) static XLA: Authors = &[&jax::LIBRARY, &tensorflow::LIBRARY];
static TENSORFLOW: Authors = &[&tensorflow::LIBRARY];
static GGML: Authors = &[&ollama::LIBRARY, &llama_cpp::LIBRARY];
static CUPY: Authors = &[&cupy::LIBRARY];
static ONNX_RUNTIME: Authors = &[&onnxruntime::LIBRARY];
static RMM: Authors = &[&rapids::LIBRARY];
static FAISS: Authors = &[&faiss::LIBRARY];

/// In bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolFailure {
    pub authors: Authors,
    pub on_tpu: bool,
    pub device: Option<u32>,
    pub requested: Option<u64>,
    /// Such as `float[64, 1024]`.
    pub shape: Option<String>,
    /// What the pool has taken so far.
    pub reserved: Option<u64>,
    pub limit: Option<u64>,
    /// All that one compiled function needs: arguments, results and temporaries.
    pub program: Option<u64>,
}

fn failure(authors: Authors) -> PoolFailure {
    PoolFailure {
        authors,
        on_tpu: false,
        device: None,
        requested: None,
        shape: None,
        reserved: None,
        limit: None,
        program: None,
    }
}

pub(super) fn xla(found: &Found) -> Option<Message> {
    Some(Message::Pool(PoolFailure {
        device: found.number(regex!(r"^[^:]{0,80}ondeviceordinal([0-9]+)")),
        requested: found
            .request(regex!(r"^[a-z]*[0-9.]+[a-z]+\(([0-9]+b)\)"))
            .or_else(|| found.request(regex!(r"^[a-z]*{size}"))),
        program: found.amount(regex!(r"totalallocation:{size}")),
        ..failure(XLA)
    }))
}

/// With `TF_GPU_ALLOCATOR=cuda_malloc_async`, or JAX's `cuda_async`.
pub(super) fn xla_async(found: &Found) -> Option<Message> {
    Some(Message::Pool(PoolFailure {
        device: regex!(r"gpu_async_([0-9]+)$").captures(found.lead).and_then(|index| index[1].parse().ok()),
        requested: found.request(regex!(r"^[a-z]*{size}")),
        ..failure(XLA)
    }))
}

/// Its sizes have a prefix and no unit.
pub(super) fn tpu(found: &Found) -> Option<Message> {
    let bytes = |pattern| size::amount(&format!("{}b", found.capture(pattern)?));
    Some(Message::Pool(PoolFailure {
        requested: bytes(regex!(r"^attempting[a-z]*([0-9.]+[kmg])")),
        program: bytes(regex!(r"^[a-z]*\.used([0-9.]+[kmg])of")),
        on_tpu: true,
        ..failure(XLA)
    }))
}

pub(super) fn rmm(found: &Found) -> Option<Message> {
    let requested = found.request(regex!(r"^[^(]{0,300}\(failedtoallocate{size}"));
    Some(Message::Pool(PoolFailure { requested, ..failure(RMM) }))
}

pub(super) fn faiss(found: &Found) -> Option<Message> {
    let is_faiss = found.lead.contains("faiss") || found.matched.starts_with("standardgpuresources");
    let message = PoolFailure {
        device: found.number(regex!(r"^[a-z0-9:]{0,100}?(?:ondevice|dev)([0-9]+)(?:\(|space)")),
        requested: found.request(regex!(r"^[a-z0-9:]{0,160}?(?:cudamalloc|size)([0-9]+bytes)")),
        ..failure(FAISS)
    };
    Some(if is_faiss { Message::Pool(message) } else { Message::Driver })
}

/// The allocator's own warning, which comes before the exception.
pub(super) fn bfc(found: &Found) -> Option<Message> {
    // A search for the fastest algorithm tries some that do not fit, and goes on.
    if regex!(r"^[^.]*\.?[0-9a-z]*withfreed_by_count").is_match(found.text) {
        return None;
    }
    let requested = found.request(regex!(r"^[^:]{0,60}trying[a-z]*{size}"));
    let Some(device) = found.number(regex!(r"^allocator\(gpu_([0-9]+)_bfc")) else {
        return Some(Message::Host { requested, pinned: found.matched.contains("host") });
    };
    Some(Message::Pool(PoolFailure { device: Some(device), requested, ..failure(XLA) }))
}

pub(super) fn tensorflow(found: &Found) -> Option<Message> {
    const ELEMENTS: [(&str, u64); 12] = [
        ("bool", 1),
        ("int8", 1),
        ("uint8", 1),
        ("half", 2),
        ("bfloat16", 2),
        ("int16", 2),
        ("float", 4),
        ("int32", 4),
        ("double", 8),
        ("int64", 8),
        ("complex64", 8),
        ("complex128", 16),
    ];
    let sizes = found.capture(regex!(r"^[a-z]*\[([0-9,]{1,200})\]"));
    let dtype = found.capture(regex!(r"^[^\]]*\]andtype([a-z0-9]{1,12}?)on/"));
    let bytes = || {
        let (_, element) = ELEMENTS.into_iter().find(|&(name, _)| Some(name) == dtype)?;
        sizes?.split(',').try_fold(element, |bytes, size| bytes.checked_mul(size.parse().ok()?))
    };
    if regex!(r"^[^/]*/[a-z0-9:/]*device:cpu").is_match(found.text) {
        return Some(Message::Host { requested: bytes(), pinned: false });
    }
    Some(Message::Pool(PoolFailure {
        device: found.number(regex!(r"^[^/]*/[a-z0-9:/]*device:gpu:([0-9]+)")),
        requested: bytes(),
        shape: sizes.map(|sizes| format!("{}[{}]", dtype.unwrap_or(""), sizes.replace(',', ", "))),
        ..failure(TENSORFLOW)
    }))
}

pub(super) fn tensorflow_without_figures(_: &Found) -> Option<Message> {
    Some(Message::Pool(failure(TENSORFLOW)))
}

/// That allocator asks for most of the card at once, and for less each time that the driver refuses.
pub(super) fn smaller(found: &Found) -> Option<Message> {
    let requested = found.request(regex!(r"^[a-z]*[0-9.]+[a-z]+\(([0-9]+bytes)\)"));
    Some(Message::AllocatorRetry { device: None, requested, free: None, total: None })
}

pub(super) fn onnx(found: &Found) -> Option<Message> {
    let bytes = found.capture(regex!(r"^[a-z]*([0-9]+)"));
    let requested = bytes.and_then(|bytes| size::request(&format!("{bytes}b")));
    Some(Message::Pool(PoolFailure { requested, ..failure(ONNX_RUNTIME) }))
}

pub(super) fn cupy(found: &Found) -> Option<Message> {
    // GCC has the same words, for the host's memory.
    if found.matched.ends_with("bytes") && !found.lead.contains("outofmemoryerror") {
        return None;
    }
    let bytes = |pattern| Some(found.capture(pattern)?.replace(',', "") + "b");
    let requested = bytes(regex!(r"^[a-z]*([0-9,]+)bytes")).and_then(|bytes| size::request(&bytes));
    // Before version 7 the figure in brackets counts the request too.
    let with_request = bytes(regex!(r"^[^(]*\(total([0-9,]+)bytes")).and_then(|bytes| size::amount(&bytes));
    let reserved = bytes(regex!(r"allocatedsofar:?([0-9,]+)bytes")).and_then(|bytes| size::amount(&bytes));
    Some(Message::Pool(PoolFailure {
        requested,
        reserved: reserved.or_else(|| with_request?.checked_sub(requested?)),
        limit: bytes(regex!(r"limitsetto:([0-9,]+)bytes")).and_then(|bytes| size::amount(&bytes)),
        ..failure(CUPY)
    }))
}

/// On CUDA, ROCm and Vulkan.
pub(super) fn ggml(found: &Found) -> Option<Message> {
    let exact =
        found.capture(regex!(r"^[a-z_:]*size([0-9]+)")).and_then(|bytes| size::request(&format!("{bytes}b")));
    Some(Message::Pool(PoolFailure {
        device: found.number(regex!(r"^[a-z0-9.]*ondevice([0-9]+):")),
        requested: exact.or_else(|| found.request(regex!(r"^allocating{size}"))),
        ..failure(GGML)
    }))
}

pub(super) fn direct_ml(found: &Found) -> Option<Message> {
    Some(Message::Pool(PoolFailure { requested: found.request(regex!(r"^[a-z]*{size}")), ..failure(&[]) }))
}

/// PaddlePaddle's wording.
pub(super) fn with_device(found: &Found) -> Option<Message> {
    Some(Message::Pool(PoolFailure {
        device: found.number(regex!(r"^[a-z]*([0-9]+)")),
        requested: found.request(regex!(r"cannotallocate{size}")),
        reserved: found.amount(regex!(r"{size}memoryhasbeenallocated")),
        ..failure(&[])
    }))
}
