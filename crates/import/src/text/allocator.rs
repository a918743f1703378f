//! The out-of-memory messages of PyTorch's device allocators.
//!
//! Each figure is looked for on its own, so a message that was cut short still gives those that it has.

use crate::text::messages::Found;
use crate::text::{Allocation, Backend, Message, Neighbour, size};

const EXBIBYTE: u64 = 1 << 60;

/// The caching allocator, on CUDA, ROCm and XPU.
pub(super) fn native(found: &Found) -> Option<Message> {
    let overflowed = found.text[found.matched.len()..].starts_with("morethan1eb");
    let refused_by_limit = regex!(r"^[a-z.]*allocationwaspreemptivelyrejected").is_match(found.text);
    let requested = found.request(regex!(r"^[a-z.]*triedtoallocate{size}|^[a-z._]*requestedsize:{size}"));
    let allocated = found.amount(regex!(r"{size}(?:alreadyallocated|isallocatedbypytorch)"));
    // Up to 1.3, "cached" is the idle part alone.
    let idle = found.amount(regex!(r"free;{size}cached|{size}isreservedbypytorchbutunallocated"));
    let reserved = found.amount(regex!(r"{size}reservedintotal"));
    let allocation = Allocation {
        backend: match &found.matched[..3] {
            "hip" => Backend::Rocm,
            "xpu" => Backend::Xpu,
            _ => Backend::Cuda,
        },
        device: device(found),
        requested: if overflowed { Some(EXBIBYTE) } else { requested },
        overflowed,
        total: found.amount(regex!(r"{size}totalcapacity|totalcapaci?tyof{size}|hastotal{size}")),
        free: found.amount(regex!(r";{size}free|ofwhich{size}isfree")),
        allocated,
        reserved: reserved.or(allocated.zip(idle).map(|(allocated, idle)| allocated + idle)),
        private_pools: found.amount(regex!(r"with{size}allocatedinprivatepools")),
        limit: found.amount(regex!(r"{size}allowed;")),
        refused_by_limit,
        other_allocations: None,
        this_process: found.amount(regex!(r"thisprocesshas{size}memory")),
        processes: neighbours(found),
        hint: regex!(r"ifreserved(?:memory|butunallocated)").is_match(found.text),
        expandable: found.text.contains("expandable_segmentsisenabled"),
        custom_pool: found.text.contains("backingthismempoolreturnednullptr"),
        old_wording: found.text.contains("alreadyallocated"),
    };
    // Other libraries say "tried to allocate" too, and people and programs write about the error in prose.
    let is_message = if found.matched == "triedtoallocate" {
        requested.is_some() && (allocation.total.is_some() || found.lead.ends_with("outofmemoryerror:"))
    } else {
        let is_quoted =
            found.lead.is_empty() || regex!(r#"(?:error|exception)[:("']+$"#).is_match(found.lead);
        allocation.requested.is_some() || refused_by_limit || is_quoted
    };
    // Figures that follow a bare mention are those of some later message.
    let is_bare = allocation.requested.is_none() && !refused_by_limit;
    let bare = Allocation { backend: allocation.backend, ..Allocation::default() };
    is_message.then_some(Message::Allocator(if is_bare { bare } else { allocation }))
}

fn device(found: &Found) -> Option<u32> {
    // Pagers show the raw byte of PyTorch 2.3 as ^A.
    let raw_byte =
        || Some(u32::from(found.capture(regex!(r"gpu\^([a-o])hasatotal"))?.as_bytes()[0] - b'a') + 1);
    found.number(regex!(r"\(gpu([0-9]+);|gpu#?([0-9]+)hasa?total")).or_else(raw_byte)
}

fn neighbours(found: &Found) -> Vec<Neighbour> {
    let sentences = regex!(r"process([0-9]+)has{size}memory").captures_iter(found.text);
    sentences
        .filter_map(|said| Some(Neighbour { pid: said[1].parse().ok()?, bytes: size::amount(&said[2])? }))
        .collect()
}

pub(super) fn malloc_async(found: &Found) -> Option<Message> {
    let device = found.number(regex!(r"^allocationondevice([0-9]+)would"));
    // From 2.3 a NUL ends the message after these three words.
    let is_whole = regex!(r"^allocationondevice[^w]{0,3}wouldexceed").is_match(found.text);
    let is_raised =
        found.lead.is_empty() || regex!(r#"(?:error|exception|message|!!!)[:("']*$"#).is_match(found.lead);
    let allocation = Allocation {
        backend: Backend::CudaMallocAsync,
        device,
        requested: found.request(regex!(r"requested:{size}")),
        total: found.amount(regex!(r"devicelimit:{size}")),
        free: found.amount(regex!(r"free\(accordingtocuda\):{size}")),
        allocated: found.amount(regex!(r"currentlyallocated:{size}")),
        limit: found.amount(regex!(r"memoryfraction\):{size}")),
        ..Allocation::default()
    };
    (is_whole || is_raised).then_some(Message::Allocator(allocation))
}

pub(super) fn mps(found: &Found) -> Option<Message> {
    Some(Message::Allocator(Allocation {
        backend: Backend::Mps,
        requested: found.request(regex!(r"triedtoallocate{size}")),
        allocated: found.amount(regex!(r"mpsallocated:{size}")),
        other_allocations: found.amount(regex!(r"otherallocations:{size}")),
        limit: found.amount(regex!(r"maxallowed:{size}")),
        ..Allocation::default()
    }))
}
