//! Whether a simulated job fits.

use crate::render::writer::{Style, Writer};
use crate::{Bytes, Count, Device, Ending, Fit, GpuNeed, Numbered, Unit, Verdict};

const GUESSES_SHOWN: usize = 4;

/// The last line of the text, and the page's heading.
pub(super) fn verdict(fit: &Fit) -> String {
    let subject = match (&fit.searched, fit.largest, fit.trials.first()) {
        (Some(name), Some(largest), _) => format!("the largest {name} that fits is {largest}. It"),
        (Some(name), None, Some(lowest)) => format!("no {name} in the range fits. At {} it", lowest.value),
        _ => "the job".into(),
    };
    format!("{subject} {}", fit_sentence(fit))
}

/// Such as "fits, with 3 GiB to spare: ...". It lacks its subject.
pub fn fit_sentence(fit: &Fit) -> String {
    let bytes = fit.fullest().map_or(0, |gpu| fit.need_on(gpu));
    let unit = Unit::for_largest(bytes.max(fit.total_bytes));
    let [need, total, gap] =
        [bytes, fit.total_bytes, bytes.abs_diff(fit.total_bytes)].map(|it| unit.show(it));
    let figures = format!("it needs {need}, and the card has {total}");
    match fit.verdict {
        Verdict::Fits => format!("fits, with {gap} to spare: {figures}"),
        Verdict::WithinMargin => {
            format!("is within the margin of error, with only {gap} to spare: {figures}")
        }
        Verdict::Leaks => format!("does not fit for long, as it leaks: so far {figures}"),
        Verdict::DoesNotFit if fit.ending == Ending::RanOut => "does not fit: it ran out of memory".into(),
        Verdict::DoesNotFit => format!("does not fit, by {gap}: {figures}"),
    }
}

/// What limits the verdict, a sentence each.
pub fn fit_notes(fit: &Fit, style: &Style) -> Vec<String> {
    let mut lines: Vec<String> = (fit.guessed.iter().take(GUESSES_SHOWN))
        .map(|guess| format!("{}:{}", style.shorten(&guess.file), guess.line))
        .collect();
    let rest = fit.guessed.len() - lines.len();
    lines.extend((rest > 0).then(|| format!("and {rest} more lines, which --json lists")));
    let guesses = (!lines.is_empty()).then(|| {
        format!("values were made up at {}. If they decide sizes, the real job differs", lines.join(", "))
    });
    [ending(fit)].into_iter().chain(guesses).collect()
}

fn ending(fit: &Fit) -> String {
    const LATER: &str = "Whatever comes later, such as an evaluation or a longer batch, was not reached";
    let when = match fit.steps {
        0 => String::new(),
        1 => " after 1 step".into(),
        steps => format!(" after {} steps", Count(steps)),
    };
    let how = match fit.ending {
        Ending::Finished => "ran to its end".into(),
        Ending::RanOut => format!("ran out of memory{when}"),
        _ if fit.verdict == Verdict::DoesNotFit => format!("was stopped{when}"),
        Ending::Settled => {
            format!("was stopped{when}, as the peak had settled. {LATER}; --steps N runs further")
        }
        Ending::Growing => {
            format!("was stopped{when}, with the peak still rising. {LATER}; --steps N runs further")
        }
        Ending::Steps => format!("was stopped{when}. {LATER}"),
    };
    format!("the simulated job {how}")
}

/// Each GPU's figures, and which of them are estimates.
pub(super) fn write_table(out: &mut Writer, fit: &Fit) {
    let row = |gpu: &GpuNeed| {
        let place = match gpu.ranks.as_slice() {
            [_, _, ..] if gpu.device != Device::Gpu(0) => Numbered("rank", &gpu.ranks).to_string(),
            _ => gpu.device.to_string(),
        };
        let sizes = [gpu.simulated_bytes, gpu.estimated_bytes, gpu.needs_bytes, gpu.least_bytes];
        [place].into_iter().chain(sizes.map(|bytes| Bytes(bytes).to_string())).collect()
    };
    let header =
        ["", "tensors and cache", "context and libraries (estimated)", "in all", "without idle cache"];
    out.table(2, &header.map(String::from), &fit.gpus.iter().map(row).collect::<Vec<_>>());
    out.blank();
}
