//! What every finding about leaked or wasted memory says.

use vramscope_diagnose::Finding;
use vramscope_diagnose::growth::leak::{Extent, Unseen};
use vramscope_ledger::Process;
use vramscope_report::{Bytes, Device, Growth};

use crate::finding::Words;
use crate::phrases::{counted, in_whom, who};

/// `what` completes "240 MiB on GPU 0 in rank 1 ...".
pub fn amount(finding: &Finding, processes: &[&Process], what: &str, fix: impl Into<String>) -> Words {
    let (bytes, device, growth) =
        (Bytes(finding.bytes.unwrap_or(0)), finding.device, finding.growth.as_ref());
    let summary = format!(
        "{bytes} on {device}{} {what}{}",
        in_whom(finding.case, processes),
        growth.map_or(String::new(), pace)
    );
    let forecast = growth.filter(|_| finding.is_alarm()).and_then(|growth| forecast(device, growth));
    Words { details: Vec::from_iter(forecast), ..Words::new(summary, fix) }
}

pub fn words(finding: &Finding, extent: &Extent, what: &str, fix: impl Into<String>) -> Words {
    let mut words = amount(finding, &extent.here, what, fix);
    if let Some((bytes, is_whole)) = extent.earlier {
        let more = if is_whole { "" } else { ", and it may hold more: there was no time to count it all" };
        words.details.push(format!("{} of this was there before vramscope attached{more}", Bytes(bytes)));
    }
    if !extent.elsewhere.is_empty() {
        words.details.push(format!("the same happens in {}", who(finding.case, &extent.elsewhere)));
    }
    let unseen = extent.unseen.map(|unseen| match unseen {
        Unseen::BeyondPython => "no Python name holds it",
        Unseen::CensusWasPartial => "its holder is unknown: the census was partial, since it ran out of time",
        Unseen::RunTooShort => {
            "its holder is unknown: no census saw enough of it. A longer run would show it"
        }
    });
    words.details.extend(unseen.map(String::from));
    words
}

/// The growth in one step as the user counts them, and the name of such a step.
fn per_step(growth: &Growth) -> Option<(f64, &'static str)> {
    let accumulated = growth.bytes_per_optimizer_step.map(|bytes| (bytes, "optimizer step"));
    accumulated.or(growth.bytes_per_step.map(|bytes| (bytes, "step")))
}

fn pace(growth: &Growth) -> String {
    per_step(growth).map_or(", and growing".into(), |(bytes, step)| {
        format!(", growing {} per {step}", Bytes(bytes as u64))
    })
}

fn forecast(device: Device, growth: &Growth) -> Option<String> {
    let (bytes, step) = per_step(growth)?;
    let steps = (growth.steps_until_full? as f64 * (growth.bytes_per_step? / bytes)) as u64;
    let unit = 10u64.pow(steps.max(1).ilog10().saturating_sub(1));
    Some(format!(
        "at this rate {device} is full in about {}",
        counted(steps / unit * unit, &format!("more {step}"))
    ))
}
