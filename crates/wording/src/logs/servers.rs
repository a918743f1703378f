//! A serving engine's own refusals, and its settings.

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_import::text::Refusal;
use vramscope_libraries::{Library, Purpose, Setting};
use vramscope_report::{Count, Device, Figures, Finding, Kind};

use super::phrases::{Size, detailed, monitor, worded};

/// With a smaller share of the card, an engine has too little to be worth starting.
const LEAST_USEFUL_PERCENT: u64 = 10;
/// A larger share leaves no room outside the KV cache.
const HIGHEST_USEFUL_SHARE: f64 = 0.95;

/// An engine's own names for its settings.
struct Settings {
    share: &'static str,
    requests: &'static str,
    batch: &'static str,
    fewer_graphs: &'static str,
    smaller_weights: String,
}

impl Settings {
    fn of(engine: &Library, explained: &Explained) -> Settings {
        let spelled = |setting| engine.setting(setting).unwrap_or_default();
        let fixed_cache =
            engine.setting(Setting::CacheSize).filter(|_| explained.failure.setting.has_fixed_cache);
        Settings {
            share: fixed_cache.unwrap_or(spelled(Setting::MemoryShare)),
            requests: spelled(Setting::ConcurrentRequests),
            batch: spelled(Setting::BatchedTokens),
            fewer_graphs: spelled(Setting::FewerGraphs),
            smaller_weights: format!(
                "use a quantised model, or spread it over more GPUs with {}",
                spelled(Setting::TensorParallelism)
            ),
        }
    }

    /// An engine fills its share with the KV cache, so after start-up it is the room outside that share that is short.
    fn need_less(&self, stage: Option<Purpose>) -> String {
        let Settings { share, requests, batch, fewer_graphs, smaller_weights } = self;
        match stage {
            Some(Purpose::LoadsServedWeights) => {
                format!("the weights do not fit, whatever {share} is: {smaller_weights}")
            }
            Some(Purpose::Profiles) => {
                format!("lower {batch} or {requests}, which size this trial run, or {smaller_weights}")
            }
            Some(Purpose::CapturesGraphs) => {
                format!("lower {share}, which leaves more room for CUDA graphs, or {fewer_graphs}")
            }
            Some(Purpose::Waking) => format!(
                "lower {share}, or have the trainer that shares the GPU offload its model and call \
                 torch.cuda.empty_cache() before the engine wakes"
            ),
            Some(Purpose::PromptLogprobs) => {
                format!(
                    "the trial run at start-up leaves no room for a prompt's logprobs: lower {share} or {batch}"
                )
            }
            _ => format!(
                "lower {share}, which leaves more room outside the KV cache, or lower {requests} or {batch}"
            ),
        }
    }
}

/// Absent unless the failure is in an engine whose settings are known.
pub fn need_less(explained: &Explained) -> Option<String> {
    let engine = explained.context.engine.filter(|engine| engine.setting(Setting::MemoryShare).is_some())?;
    Some(Settings::of(engine, explained).need_less(explained.context.activity))
}

fn name(explained: &Explained) -> &'static str {
    explained.context.author.map_or("the server", |engine| engine.name)
}

pub fn finding(explained: &Explained, engine: &Library, refusal: &Refusal) -> Finding {
    let (name, system, activity) = (name(explained), explained.context.system, explained.context.activity);
    let spelled = |setting| engine.setting(setting).unwrap_or_default();
    let settings = Settings::of(engine, explained);
    let Settings { share, requests, batch, smaller_weights, .. } = &settings;
    let stop_others = format!(
        "see what else is on the GPU in {}, and stop it; an earlier server's workers often outlive it",
        monitor(system)
    );
    let weights = explained
        .failure
        .setting
        .weights
        .map(|bytes| format!("its weights take {} on each GPU", Size(bytes)));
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
                ..occupied(explained, &settings, (free, total), wanted, &stop_others)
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
                ..worded(summary, stop_others)
            }
        }
        Refusal::Disturbed => worded(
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
            let [context_length, smaller_cache] =
                [Setting::ContextLength, Setting::QuantisedCache].map(spelled);
            let shorter =
                longest.filter(|&longest| longest > 0).map_or(format!("lower {context_length}"), |longest| {
                    format!("set {context_length} to {longest} or less")
                });
            let fix = format!(
                "{shorter}. For longer requests, halve the cache's size with {smaller_cache}, which can change the \
                 outputs, raise {share} if the card has room, or {smaller_weights}"
            );
            Finding {
                bytes: needed.zip(available).and_then(|(needed, available)| needed.checked_sub(available)),
                details: weights.into_iter().collect(),
                ..worded(format!("{name} would not start: one request of {request} {room}"), fix)
            }
        }
        Refusal::NoCache { share: given, least_share } => {
            let given = given.map_or(String::new(), |given| format!(", {given},"));
            let raise = match least_share {
                Some(least) if least < HIGHEST_USEFUL_SHARE => format!("raise {share} above {least}, or "),
                Some(_) => String::new(),
                None => format!("raise {share} if the card has room, or "),
            };
            let others = format!(
                "other processes on the GPU can count against that share too; {} shows them",
                monitor(system)
            );
            let summary = format!(
                "{name} would not start: its share of the GPU{given} has nothing left for the KV cache once the model is loaded"
            );
            Finding {
                details: weights.into_iter().chain([others]).collect(),
                ..worded(summary, raise + smaller_weights)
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
                ..worded(summary, format!("{fewer}, or raise {share} if the card has room"))
            }
        }
        Refusal::HostCache => Finding {
            device: Some(Device::Cpu),
            ..worded(
                format!("{name} would not start: the host has no room for its hierarchical cache"),
                format!("lower {}, which each rank takes again", spelled(Setting::HostCacheSize)),
            )
        },
        Refusal::WarmUp { requests: count } => {
            let count =
                count.map_or(String::new(), |count| format!(" with {} requests", Count(count.into())));
            let summary = format!("{name} ran out of memory in its warm-up{count}");
            worded(summary, format!("lower {requests}, which sizes the warm-up, or {share}"))
        }
        Refusal::Mapping if explained.kind == Kind::OomCapacity => worded(
            format!("{name} ran out of memory while loading its weights"),
            settings.need_less(activity),
        ),
        Refusal::Mapping => {
            let when = match activity {
                Some(Purpose::Waking) => "while waking from sleep mode",
                _ => "in the allocator of its sleep mode, which is usually at waking",
            };
            detailed(
                format!("{name} ran out of GPU memory {when}"),
                "an engine that wakes takes back all that it gave up. The log does not say what has filled that room since",
                settings.need_less(Some(Purpose::Waking)),
            )
        }
        Refusal::CacheFull { tokens } => {
            let batch_of =
                tokens.map_or("a batch".into(), |tokens| format!("{} more tokens", Count(tokens.into())));
            Finding {
                details: vec!["the cache is made at start-up, so the GPU itself may still have room".into()],
                ..worded(
                    format!("{name}'s KV cache had no room for {batch_of}"),
                    format!("lower {requests} or {batch}, or raise {share} if the card has room"),
                )
            }
        }
    }
}

fn occupied(
    explained: &Explained,
    Settings { share, .. }: &Settings,
    (free, total): (u64, u64),
    wanted: Option<f64>,
    stop_others: &str,
) -> Finding {
    let wanted = wanted.map_or("its share".into(), |wanted| {
        format!("{} ({share} {wanted})", Size((wanted * total as f64) as u64))
    });
    let summary = format!(
        "{} would not start: it wants {wanted}, and only {} of {} is free",
        name(explained),
        Size(free),
        Size(total)
    );
    let (used, percent) = (total.saturating_sub(free), free.min(total) * 100 / total.max(1));
    let lower = format!("set {share} to {:.2} or less", percent as f64 / 100.0);
    if explained.kind == Kind::OomCapacity {
        let detail = format!("the other {} is no more than its own context or a desktop takes", Size(used));
        return detailed(summary, detail, lower);
    }
    let fix = match percent >= LEAST_USEFUL_PERCENT {
        true => format!("{stop_others}. To share the GPU instead, {lower}, if the model fits in that"),
        false => stop_others.into(),
    };
    let detail = format!("{} was in use before it had loaded anything", Size(used));
    Finding { bytes: Some(used), ..detailed(summary, detail, fix) }
}
