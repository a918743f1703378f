//! The refusals of serving engines, which do their own arithmetic before PyTorch would run out.

use vramscope_libraries as libraries;

use crate::text::messages::Found;
use crate::text::{Message, size};

/// Sizes are in bytes, and lengths in tokens. A share is of the card's memory.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// Less is free at start-up than the engine's share.
    Occupied { device: Option<u32>, free: u64, total: u64, share: Option<f64> },
    /// The free memory of the fullest GPU of a group, and of this one.
    Unbalanced { least: Option<u64>, own: Option<u64> },
    /// Free memory rose while the engine was measuring its own use.
    Disturbed,
    /// The KV cache cannot hold one request of the longest length.
    CacheTooSmall { length: Option<u32>, longest: Option<u32>, needed: Option<u64>, available: Option<u64> },
    /// Nothing is left for the KV cache.
    NoCache { share: Option<f64>, least_share: Option<f64> },
    /// Some layers keep a state of a fixed size for each request, and those do not all fit.
    TooFewStates { requests: Option<u32>, states: Option<u32> },
    /// The part of the cache that is to be on the host does not fit there.
    HostCache,
    /// A trial run, after the KV cache was made, ran out.
    WarmUp { requests: Option<u32> },
    /// Its own allocator, which sleep mode uses, could not map memory.
    Mapping,
    /// The KV cache had no room for a batch, while serving.
    CacheFull { tokens: Option<u32> },
}

pub(super) fn vllm(refusal: Refusal) -> Option<Message> {
    Some(Message::Server(&libraries::vllm::LIBRARY, refusal))
}

pub(super) fn sglang(refusal: Refusal) -> Option<Message> {
    Some(Message::Server(&libraries::sglang::LIBRARY, refusal))
}

fn gibibytes(found: &Found, pattern: &regex::Regex) -> Option<u64> {
    size::amount(&format!("{}gib", found.capture(pattern)?))
}

fn share(found: &Found, pattern: &regex::Regex) -> Option<f64> {
    found.capture(pattern)?.parse().ok().filter(|share| (0.0..=1.0).contains(share))
}

pub(super) fn occupied(found: &Found) -> Option<Message> {
    vllm(Refusal::Occupied {
        device: found.number(regex!(r"^freememoryondevice[a-z]+:([0-9]+)")),
        free: gibibytes(found, regex!(r"\(([0-9.]+)/"))?,
        total: found.amount(regex!(r"/{size}\)"))?,
        share: share(found, regex!(r"utilization\(([0-9.]+),")),
    })
}

pub(super) fn cache_too_small(found: &Found) -> Option<Message> {
    vllm(Refusal::CacheTooSmall {
        length: found.number(regex!(r"^maxseqlen\(([0-9]+)\)")),
        longest: found.number(regex!(r"maximummodellengthis([0-9]+)|storedinkvcache\(([0-9]+)\)")),
        needed: found.amount(regex!(r"{size}kvcacheisneeded")),
        available: found.amount(regex!(r"availablekvcachememory\({size}")),
    })
}

pub(super) fn too_few_states(found: &Found) -> Option<Message> {
    vllm(Refusal::TooFewStates {
        requests: found.number(regex!(r"^max_num_seqs\(([0-9]+)\)")),
        states: found.number(regex!(r"cacheblocks\(([0-9]+)\)")),
    })
}

pub(super) fn warm_up(found: &Found) -> Option<Message> {
    vllm(Refusal::WarmUp { requests: found.number(regex!(r"^[a-z]*with([0-9]+)dummy")) })
}

pub(super) fn unbalanced(found: &Found) -> Option<Message> {
    // With its check turned off, it logs the same words and goes on.
    if !found.lead.contains("error") {
        return None;
    }
    sglang(Refusal::Unbalanced {
        least: gibibytes(found, regex!(r"(?:pre_model_load|min_per_gpu)_memory=([0-9]+\.?[0-9]*)")),
        own: gibibytes(found, regex!(r"local_gpu_memory=([0-9]+\.?[0-9]*)")),
    })
}

pub(super) fn no_static_memory(found: &Found) -> Option<Message> {
    sglang(Refusal::NoCache {
        share: share(found, regex!(r"^[^=]{0,120}static=([01]\.?[0-9]*)")),
        least_share: share(found, regex!(r"raise--mem-fraction-staticabove([01]\.[0-9]+)")),
    })
}

pub(super) fn cache_full(found: &Found) -> Option<Message> {
    sglang(Refusal::CacheFull { tokens: found.number(regex!(r"trytoallocate([0-9]+)tokens")) })
}
