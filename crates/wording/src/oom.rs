//! Each cause of a failed allocation has one message, whichever evidence showed it.

use std::fmt::Display;

use vramscope_diagnose::occupancy::{Cause, Occupancy};

/// What follows "rank 0 could not get 2 GiB on GPU 0: ". A log's sizes are written in the unit of its message.
pub fn reason<S: Display>(cause: Cause, card: &Occupancy, size: fn(u64) -> S) -> String {
    let Occupancy { live, request, .. } = *card;
    let total = card.total.unwrap_or(0);
    match cause {
        Cause::GiantRequest => match (card.whole().filter(|&whole| request > whole), card.limit) {
            (Some(_), _) if request > total => format!("that is more than the whole card, {}", size(total)),
            (Some(whole), _) => {
                format!("that is more than the {} that its context leaves of the card", size(whole))
            }
            (None, limit) => format!("that is more than all {} allowed", size(limit.unwrap_or(0))),
        },
        Cause::Capacity => match live + request > total {
            true if !card.overcommitted => {
                format!("with {} of live tensors, that is more than the card", size(live))
            }
            false if request > live => {
                format!(
                    "its {} of live tensors and its context leave too little of {}",
                    size(live),
                    size(total)
                )
            }
            _ => format!("its own live tensors take {} of {}", size(live), size(total)),
        },
        Cause::Cap => {
            let cap = card
                .limit
                .map_or("its memory fraction".into(), |limit| format!("its cap of {}", size(limit)));
            let room = card
                .free
                .map_or(String::new(), |free| format!(", though {} of the card is free", size(free)));
            format!("that would take it past {cap}{room}")
        }
        Cause::Fragmentation => {
            format!("{} of its cache is idle, but in pieces too small for it", size(card.idle.unwrap_or(0)))
        }
        Cause::GraphPools => {
            format!("{} lies idle in the private pools of CUDA graphs", size(card.graph_pools))
        }
        Cause::StrayContexts => format!(
            "{} other processes hold {} there, each no more than a context",
            card.bare_context_count,
            size(card.bare_contexts)
        ),
        Cause::OtherProcesses => format!("other processes hold {} of it", size(card.others)),
        Cause::OutsideAllocator => {
            format!("it holds {} outside PyTorch's allocator", size(card.outside.unwrap_or(0)))
        }
        Cause::Foreign => format!("{} of the card is not this allocator's", size(card.unowned)),
        Cause::RoomLeft => {
            format!("yet {} was free, so the figures do not say why", size(card.free.unwrap_or(0)))
        }
        Cause::TooFewFigures => {
            "live tensors do not fill the card, and the message does not say what does".into()
        }
    }
}
