//! The kind of each message, taken alone.

use vramscope_import::text::{Failure, Message, PoolFailure, Refusal};
use vramscope_libraries::Purpose;
use vramscope_report::{GIB, Kind, Severity};

use super::allocation::Shortage;
use super::context::Context;
use crate::occupancy::LARGEST_CONTEXT;

const LARGER_THAN_ANY_CARD: u64 = 512 * GIB;
/// No single tensor of this size is meant.
const GIANT_ON_HOST: u64 = 1024 * GIB;

#[derive(Clone)]
pub struct Explained {
    pub failure: Failure,
    pub context: Context,
    pub kind: Kind,
    pub severity: Severity,
    /// For a message of one of PyTorch's device allocators.
    pub shortage: Option<Shortage>,
}

impl Explained {
    pub fn new(failure: Failure) -> Explained {
        let context = Context::of(&failure);
        let shortage = match &failure.message {
            Message::Allocator(message) => Some(Shortage::new(message, &context)),
            _ => None,
        };
        let kind = match &shortage {
            Some(shortage) => shortage.cause.kind(),
            None => kind(&failure.message, &context),
        };
        Explained { severity: severity(&failure), failure, context, kind, shortage }
    }
}

fn kind(message: &Message, context: &Context) -> Kind {
    match message {
        Message::Pool(pool) => kind_in_pool(pool),
        Message::Server(_, refusal) => kind_of_refusal(refusal, context),
        Message::WeightsOffloaded => Kind::OomCapacity,
        Message::MetalBuffer { .. } => Kind::OomGiantRequest,
        Message::AddressSpace => Kind::OomMemoryCap,
        Message::Host { requested: Some(GIANT_ON_HOST..), .. } => Kind::OomGiantRequest,
        // The driver has the same words for pinned host memory as for the card's.
        Message::Driver if context.failed_in(Purpose::PinsMemory) => Kind::OomHost,
        Message::Host { .. }
        | Message::HostTooSmall { .. }
        | Message::Mapping { .. }
        | Message::PagingFile
        | Message::SharedMemory { .. }
        | Message::OomKill { .. }
        | Message::Killed { loader_worker: true } => Kind::OomHost,
        Message::ProducerExited => Kind::IpcProducerExit,
        Message::ProducerLimbo => Kind::IpcHeld,
        _ => Kind::Undetermined,
    }
}

fn kind_in_pool(pool: &PoolFailure) -> Kind {
    let needed = pool.reserved.unwrap_or(0).saturating_add(pool.requested.unwrap_or(0));
    if pool.requested >= Some(LARGER_THAN_ANY_CARD) {
        Kind::OomGiantRequest
    } else if pool.limit.is_some_and(|limit| needed > limit) {
        Kind::OomMemoryCap
    } else {
        Kind::OomCapacity
    }
}

fn kind_of_refusal(refusal: &Refusal, context: &Context) -> Kind {
    match *refusal {
        // The engine's own context, or a desktop, takes up to this much of any card.
        Refusal::Occupied { free, total, .. } if total.saturating_sub(free) <= LARGEST_CONTEXT => {
            Kind::OomCapacity
        }
        Refusal::Occupied { .. } | Refusal::Unbalanced { .. } | Refusal::Disturbed => Kind::OomOtherProcesses,
        Refusal::HostCache => Kind::OomHost,
        Refusal::Mapping if context.activity != Some(Purpose::LoadsServedWeights) => Kind::Undetermined,
        Refusal::Mapping
        | Refusal::CacheTooSmall { .. }
        | Refusal::NoCache { .. }
        | Refusal::TooFewStates { .. }
        | Refusal::WarmUp { .. }
        | Refusal::CacheFull { .. } => Kind::OomCapacity,
    }
}

fn severity(failure: &Failure) -> Severity {
    match failure.message {
        Message::KernelResources { .. }
        | Message::AllocatorRetry { .. }
        | Message::DeviceAssertion
        | Message::WorkerCrashed
        | Message::ForkedCuda
        | Message::AddressInUse
        | Message::Exited
        | Message::Exception { .. } => Severity::Note,
        Message::ProducerExited | Message::ProducerLimbo => Severity::Warning,
        // Without a traceback, nothing shows that the job died of it.
        Message::Unrecognised { .. } if failure.frames.is_empty() => Severity::Warning,
        _ => Severity::Error,
    }
}
