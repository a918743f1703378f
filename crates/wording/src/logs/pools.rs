//! Other libraries' own allocators.

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_import::text::PoolFailure;
use vramscope_libraries::{Purpose, Setting};
use vramscope_report::{Device, Figures, Finding, Kind, MIB};

use super::phrases::{Size, detailed, monitor, when, who, worded};
use super::remedies;
use crate::advice::CHECK_SHAPES;

/// Any card has room for a compiled function that needs less than this.
const SMALL_FUNCTION: u64 = 256 * MIB;

pub fn finding(explained: &Explained, message: &PoolFailure) -> Finding {
    let &PoolFailure { device, requested, reserved, limit, program, on_tpu, .. } = message;
    let author = explained.context.author;
    let place = match device {
        _ if on_tpu => "a TPU".into(),
        Some(index) => Device::Gpu(index).to_string(),
        None => "the GPU".into(),
    };
    let shape = message.shape.as_ref().map_or(String::new(), |shape| format!(" for {shape}"));
    let failed =
        requested.map_or("ran out of memory".into(), |bytes| format!("could not get {}{shape}", Size(bytes)));
    let opening = format!("{} {failed} on {place}{}", subject(explained), when(explained));
    let finding = match (explained.kind, limit) {
        (Kind::OomGiantRequest, _) => {
            Finding { bytes: requested, ..worded(format!("{opening}: no card has that much"), CHECK_SHAPES) }
        }
        (Kind::OomMemoryCap, Some(limit)) => {
            let summary = format!("{opening}: that would take its pool past its limit of {}", Size(limit));
            let setting = author
                .and_then(|author| author.setting(Setting::PoolLimit))
                .unwrap_or("the pool's own setting");
            Finding { bytes: Some(limit), ..worded(summary, format!("raise or remove the limit: {setting}")) }
        }
        _ => {
            let held = reserved.map_or(String::new(), |bytes| format!(", when it held {}", Size(bytes)));
            let program =
                program.map(|bytes| format!("the function that it was running needs {} in all", Size(bytes)));
            let mut details: Vec<String> = program.into_iter().collect();
            if on_tpu {
                details.push(
                    "each core has its own memory, and an array that is not sharded must fit in one".into(),
                );
            } else {
                details.extend(author.and_then(|author| author.logs.pool_habit).map(String::from));
                details.push(format!(
                    "the message does not give the card's size, so another process may have left it too little; {} shows that",
                    monitor(explained.context.system)
                ));
            }
            Finding { details, ..worded(opening + &held, cure(explained, message)) }
        }
    };
    let figures = Figures {
        requested_bytes: requested,
        reserved_bytes: reserved,
        limit_bytes: limit,
        ..Figures::default()
    };
    Finding { device: device.map(Device::Gpu), figures: Some(figures), ..finding }
}

/// Compiled code lies outside the pool.
pub fn outside_pool(explained: &Explained) -> Finding {
    let setting = explained.context.author.and_then(|author| author.setting(Setting::SmallerPool));
    detailed(
        format!("{} found no room on the GPU for its compiled code", subject(explained)),
        "that lies outside its pool, which takes most of the card as the program starts",
        format!(
            "leave more outside the pool{}. See what else is on the card in {}",
            setting.map_or(String::new(), |setting| format!(": {setting}")),
            monitor(explained.context.system)
        ),
    )
}

fn subject(explained: &Explained) -> String {
    explained.context.author.map_or_else(|| who(explained), |author| author.name.into())
}

fn cure(explained: &Explained, message: &PoolFailure) -> String {
    if message.on_tpu {
        return "use a smaller batch or rematerialisation, or shard the arrays over more cores".into();
    }
    let context = &explained.context;
    let own = |purpose| context.author?.logs.remedies.iter().find(|(purposes, _)| purposes == &[purpose]);
    let cure = match (context.activity.and_then(own).or_else(|| own(Purpose::OwnPool)), context.activity) {
        (Some(&(_, remedy)), _) => remedy.into(),
        (None, Some(Purpose::ComputeBuffer | Purpose::MakesKvCache)) => {
            "use a smaller batch, context or image".into()
        }
        (None, Some(_)) => remedies::need_less(explained),
        (None, None) => "use a smaller batch, input or model".into(),
    };
    if message.program.is_some_and(|bytes| bytes < SMALL_FUNCTION) {
        return format!(
            "the card was full before this small function ran: look for another process on it, or a second \
             framework in this one. Otherwise {cure}"
        );
    }
    cure
}
