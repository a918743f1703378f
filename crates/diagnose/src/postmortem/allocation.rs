//! The cause of an out-of-memory message from one of PyTorch's device allocators.

use vramscope_import::text::{Allocation, Backend};
use vramscope_report::GIB;

use super::card::Card;
use super::context::Context;
use crate::occupancy::{Cause, IMPRECISION, LARGEST_CONTEXT, MUCH_IDLE, Occupancy};

/// Requests, in percent of the card.
const LARGE_PERCENT: u64 = 5;
const DOMINANT_PERCENT: u64 = 25;
const ABSURD_PERCENT: u64 = 10_000;
/// Where the message does not give the card's size, requests are measured against a large card.
const LARGE_CARD: u64 = 80 * GIB;
const NEARLY_FULL_PERCENT: u64 = 75;
/// A neighbour is named if it holds this share of what all neighbours hold.
const WORTH_NAMING_PERCENT: u64 = 10;

#[derive(Clone)]
pub struct Shortage {
    pub cause: Cause,
    /// Absent where the message lacks the figures, and on Apple's GPUs, whose memory is the host's.
    pub card: Option<Card>,
    pub request: Request,
    /// What else would have made room.
    pub obstacles: Vec<(Cause, u64)>,
    /// The job's own tensors are the cause, but with the card to itself it would have got this one request.
    pub would_pass_alone: bool,
    /// Live tensors take so much of the card that curing another cause may not be enough.
    pub is_nearly_full: bool,
    /// The neighbours that hold the most.
    pub large_neighbours: Vec<u32>,
    pub hint: Option<Hint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Request {
    /// It only happened to be the last, so the operation that made it says nothing of the cause.
    Small,
    Large,
    /// So much of the card that its shape may be wrong.
    Dominant,
    /// No shape that was meant comes to this.
    Absurd,
}

/// What PyTorch's stock advice about fragmentation is worth.
#[derive(Clone, Copy)]
pub enum Hint {
    Applies,
    /// Idle cache is not the main cause, but the request might have fitted in it.
    MayHelp {
        idle: u64,
    },
    /// The request cannot fit beside the live tensors, however they are laid out.
    NoLayoutFits,
    TooLittleIdle {
        idle: u64,
    },
}

impl Shortage {
    pub fn new(message: &Allocation, context: &Context) -> Shortage {
        let request = match message.requested.unwrap_or(0).saturating_mul(100)
            / message.total.unwrap_or(LARGE_CARD).max(1)
        {
            ABSURD_PERCENT.. => Request::Absurd,
            DOMINANT_PERCENT.. => Request::Dominant,
            LARGE_PERCENT.. => Request::Large,
            _ => Request::Small,
        };
        let bare = Shortage {
            cause: cause_without_card(message),
            card: None,
            request,
            obstacles: Vec::new(),
            would_pass_alone: false,
            is_nearly_full: false,
            large_neighbours: Vec::new(),
            hint: None,
        };
        let Some(card) = Card::new(message) else { return bare };
        let occupancy = occupancy(&card, context);
        let cause = occupancy.cause();
        let has_obstacles = !matches!(cause, Cause::Cap | Cause::RoomLeft | Cause::TooFewFigures)
            && card.live.saturating_add(card.request) <= card.total;
        let obstacles =
            occupancy.obstacles().into_iter().filter(|&(obstacle, _)| has_obstacles && obstacle != cause);
        let others = card.neighbours_bytes().max(card.foreign().saturating_sub(LARGEST_CONTEXT));
        let is_large = |bytes: u64| bytes * 100 >= card.others_bytes() * WORTH_NAMING_PERCENT;
        Shortage {
            cause,
            is_nearly_full: card.live.saturating_add(card.request) >= card.total * NEARLY_FULL_PERCENT / 100,
            obstacles: obstacles.collect(),
            would_pass_alone: cause == Cause::Capacity
                && has_obstacles
                && card.free.and(card.idle).is_some()
                && others > card.shortfall().max(card.total / IMPRECISION),
            large_neighbours: card
                .neighbours
                .iter()
                .filter(|it| is_large(it.bytes))
                .map(|it| it.pid)
                .collect(),
            hint: card.idle.filter(|_| message.hint).map(|idle| hint(cause, &card, idle)),
            card: Some(card),
            ..bare
        }
    }
}

fn occupancy(card: &Card, context: &Context) -> Occupancy {
    let occupancy = card.occupancy();
    if context.engine.is_none() {
        return occupancy;
    }
    // A serving engine starts helper processes, and then sizes its cache by what is left. So their contexts are
    // no fault: without them, the cache would have been that much larger.
    Occupancy { others: occupancy.others - occupancy.bare_contexts, bare_contexts: 0, ..occupancy }
}

fn cause_without_card(message: &Allocation) -> Cause {
    // On Apple's GPUs the limit is a multiple of what Metal recommends, and takes the place of a card's size.
    let is_apples = message.backend == Backend::Mps;
    let whole = if is_apples { message.limit } else { message.total };
    if message.overflowed || message.requested.zip(whole).is_some_and(|(request, whole)| request > whole) {
        return Cause::GiantRequest;
    }
    match (message.requested, message.allocated, message.other_allocations) {
        _ if message.refused_by_limit => Cause::Cap,
        (Some(request), Some(live), Some(other)) if other > live.max(request) => Cause::OutsideAllocator,
        (Some(_), Some(_), Some(_)) => Cause::Capacity,
        _ => Cause::TooFewFigures,
    }
}

fn hint(cause: Cause, card: &Card, idle: u64) -> Hint {
    let had_room = matches!(cause, Cause::RoomLeft | Cause::Cap);
    let would_make_room = !had_room && idle >= card.total / MUCH_IDLE && idle >= card.shortfall();
    match cause {
        Cause::Fragmentation => Hint::Applies,
        _ if card.live > card.total => Hint::NoLayoutFits,
        _ if card.live.saturating_add(card.request) > card.total && idle < card.request => Hint::NoLayoutFits,
        _ if idle >= card.request || would_make_room => Hint::MayHelp { idle },
        _ => Hint::TooLittleIdle { idle },
    }
}
