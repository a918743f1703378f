//! The findings for a serving engine's own refusals, with its arithmetic and its flags.

use vramscope_import::text::{Engine, Failure, Refusal, Setting, Stage};
use vramscope_report::{Count, Device, Figures, Finding, Kind};

use crate::logs::advice::{Advice, Flags, smaller_weights};
use crate::logs::words::{Size, error};

/// Below this share of the card, an engine has too little to be worth starting.
const LEAST_USEFUL_SHARE: u64 = 10;

pub(super) fn finding(failure: &Failure, engine: Engine, refusal: &Refusal) -> Finding {
    let advice = Advice(failure.setting);
    let Flags { name, share, requests, batch, .. } = advice.flags(engine);
    let stop_others = format!(
        "see what else is on the GPU in {}, and stop it; an earlier server's workers often outlive it",
        advice.monitor()
    );
    let weights =
        failure.setting.weights.map(|bytes| format!("its weights take {} on each GPU", Size(bytes)));
    match *refusal {
        Refusal::Occupied { device, free, total, share: wanted } => {
            let figures = Figures {
                total_bytes: Some(total),
                free_bytes: Some(free),
                requested_bytes: wanted.map(|share| (share * total as f64) as u64),
                ..Figures::default()
            };
            Finding {
                device: device.map(Device::Gpu),
                figures: Some(figures),
                ..occupied(free, total, wanted, &stop_others)
            }
        }
        Refusal::Unbalanced { least, own } => {
            let figures = least
                .zip(own)
                .map(|(least, own)| format!("one has {} free, and another {}", Size(least), Size(own)));
            let summary =
                format!("{name} would not start, because one of its GPUs has much less free than the others");
            Finding {
                bytes: own.zip(least).and_then(|(own, least)| own.checked_sub(least)),
                details: figures
                    .into_iter()
                    .chain([
                        "most likely another process is on it; cards of different sizes do this too".into()
                    ])
                    .collect(),
                ..error(Kind::OomOtherProcesses, summary, stop_others)
            }
        }
        Refusal::Disturbed => error(
            Kind::OomOtherProcesses,
            format!(
                "{name} could not measure its own memory, because memory on its GPU was freed meanwhile, most likely by another process"
            ),
            "start it again once the other processes on the GPU have finished starting or stopping",
        ),
        Refusal::CacheTooSmall { length, longest, needed, available } => {
            let request = length
                .map_or("the longest length".into(), |length| format!("{} tokens", Count(length.into())));
            let room = match (needed.zip(available), longest) {
                (Some((needed, available)), _) => {
                    format!("needs {} of KV cache, and {} is left for it", Size(needed), Size(available))
                }
                (None, Some(longest)) => {
                    format!("does not fit in a KV cache of {} tokens", Count(longest.into()))
                }
                (None, None) => "does not fit in the KV cache".into(),
            };
            let shorter =
                longest.filter(|&longest| longest > 0).map_or("lower max_model_len".into(), |longest| {
                    format!("set max_model_len to {longest} or less")
                });
            let fix = format!(
                "{shorter}. For longer requests, halve the cache's size with kv_cache_dtype=fp8, which can change the \
                 outputs, raise {share} if the card has room, or {}",
                smaller_weights(engine)
            );
            Finding {
                bytes: needed.zip(available).and_then(|(needed, available)| needed.checked_sub(available)),
                details: weights.into_iter().collect(),
                ..error(
                    Kind::OomCapacity,
                    format!("{name} would not start: one request of {request} {room}"),
                    fix,
                )
            }
        }
        Refusal::NoCache { share: given, least_share } => {
            let given = given.map_or(String::new(), |given| format!(", {given},"));
            let raise = match least_share {
                Some(least) if least < 0.95 => format!("raise {share} above {least}, or "),
                Some(_) => String::new(),
                None => format!("raise {share} if the card has room, or "),
            };
            let others = format!(
                "other processes on the GPU can count against that share too; {} shows them",
                advice.monitor()
            );
            let summary = format!(
                "{name} would not start: its share of the GPU{given} has nothing left for the KV cache once the model is loaded"
            );
            Finding {
                details: weights.into_iter().chain([others]).collect(),
                ..error(Kind::OomCapacity, summary, raise + &smaller_weights(engine))
            }
        }
        Refusal::TooFewStates { requests: wanted, states } => {
            let room = wanted.zip(states).map_or("too few of those fit".into(), |(wanted, states)| {
                format!("{} of those fit, and {requests} is {}", Count(states.into()), Count(wanted.into()))
            });
            let fewer = states
                .filter(|&states| states > 0)
                .map_or(format!("lower {requests}"), |states| format!("set {requests} to {states} or less"));
            let summary =
                format!("{name} would not start: this model keeps a state for each request, and {room}");
            Finding {
                details: weights.into_iter().collect(),
                ..error(Kind::OomCapacity, summary, format!("{fewer}, or raise {share} if the card has room"))
            }
        }
        Refusal::HostCache => Finding {
            device: Some(Device::Cpu),
            ..error(
                Kind::OomHost,
                format!("{name} would not start: the host has no room for its hierarchical cache"),
                "lower --hicache-ratio or --hicache-size, which each rank takes again",
            )
        },
        Refusal::WarmUp { requests: count } => {
            let count =
                count.map_or(String::new(), |count| format!(" with {} requests", Count(count.into())));
            let summary = format!("{name} ran out of memory in its warm-up{count}");
            error(
                Kind::OomCapacity,
                summary,
                format!("lower {requests}, which sizes the warm-up, or {share}"),
            )
        }
        Refusal::Mapping if failure.setting.stage == Some(Stage::LoadingWeights) => error(
            Kind::OomCapacity,
            format!("{name} ran out of memory while loading its weights"),
            advice.for_server(engine),
        ),
        Refusal::Mapping => {
            let is_waking = failure.setting.stage == Some(Stage::Waking);
            let when = if is_waking {
                "while waking from sleep mode"
            } else {
                "in the allocator of its sleep mode, which is usually at waking"
            };
            let waking = Advice(Setting { stage: Some(Stage::Waking), ..failure.setting });
            Finding {
                details: vec!["an engine that wakes takes back all that it gave up. The log does not say what has filled that room since".into()],
                ..error(Kind::Undetermined, format!("{name} ran out of GPU memory {when}"), waking.for_server(engine))
            }
        }
        Refusal::CacheFull { tokens } => {
            let batch_of =
                tokens.map_or("a batch".into(), |tokens| format!("{} more tokens", Count(tokens.into())));
            Finding {
                details: vec!["the cache is made at start-up, so the GPU itself may still have room".into()],
                ..error(
                    Kind::OomCapacity,
                    format!("{name}'s KV cache had no room for {batch_of}"),
                    format!("lower {requests} or {batch}, or raise {share} if the card has room"),
                )
            }
        }
    }
}

fn occupied(free: u64, total: u64, wanted: Option<f64>, stop_others: &str) -> Finding {
    let share = wanted.map_or("its share".into(), |share| {
        format!("{} (gpu_memory_utilization {share})", Size((share * total as f64) as u64))
    });
    let summary =
        format!("vLLM would not start: it wants {share}, and only {} of {} is free", Size(free), Size(total));
    let (used, percent) = (total.saturating_sub(free), free.min(total) * 100 / total.max(1));
    let lower = format!("set gpu_memory_utilization to {:.2} or less", percent as f64 / 100.0);
    // Its own context, and a desktop, take this much of any card.
    if used <= vramscope_diagnose::occupancy::LARGEST_CONTEXT {
        let detail = format!("the other {} is no more than its own context or a desktop takes", Size(used));
        return Finding { details: vec![detail], ..error(Kind::OomCapacity, summary, lower) };
    }
    let fix = match percent >= LEAST_USEFUL_SHARE {
        true => format!("{stop_others}. To share the GPU instead, {lower}, if the model fits in that"),
        false => stop_others.into(),
    };
    Finding {
        bytes: Some(used),
        details: vec![format!("{} was in use before it had loaded anything", Size(used))],
        ..error(Kind::OomOtherProcesses, summary, fix)
    }
}
