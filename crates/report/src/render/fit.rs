//! Whether a simulated job fits.

use crate::render::page::{Page, Style};
use crate::{Bytes, Count, Ending, Fit, Numbered, Verdict};

const GUESSES_SHOWN: usize = 8;

pub(super) fn write(page: &mut Page, fit: &Fit, style: &Style) {
    page.blank();
    let row = |gpu: &crate::GpuNeed| {
        let place = match gpu.ranks.as_slice() {
            [_, _, ..] if gpu.device != crate::Device::Gpu(0) => Numbered("rank", &gpu.ranks).to_string(),
            _ => gpu.device.to_string(),
        };
        let sizes = [gpu.simulated_bytes, gpu.estimated_bytes, gpu.needs_bytes, gpu.least_bytes];
        [place].into_iter().chain(sizes.map(|bytes| Bytes(bytes).to_string())).collect()
    };
    let header = ["", "simulated", "estimated", "in all", "without cache"].map(String::from);
    page.table(2, &header, &fit.gpus.iter().map(row).collect::<Vec<_>>());
    let source = if fit.card_measured { "this card" } else { "an H100, and scaled to this card" };
    page.paragraph(
        "  = ",
        &format!(
            "simulated: PyTorch's tensors and cache. Estimated: contexts and libraries, measured on {source}."
        ),
    );
    page.paragraph("  = ", &ending(fit));
    if !fit.guessed.is_empty() {
        page.paragraph(
            "  = ",
            "these lines read values that were made up. If they decide sizes, the real job differs:",
        );
        for guess in fit.guessed.iter().take(GUESSES_SHOWN) {
            let inner = guess
                .read_in
                .as_ref()
                .map_or(String::new(), |inner| format!(", in {}", style.shorten(inner)));
            page.line(&format!("      {}:{}{inner}", style.shorten(&guess.file), guess.line));
        }
        if fit.guessed.len() > GUESSES_SHOWN {
            page.line(&format!("      and {} more, which --json lists", fit.guessed.len() - GUESSES_SHOWN));
        }
    }
    let prefix = match (&fit.searched, fit.largest, fit.trials.first()) {
        (Some(name), Some(largest), _) => format!("the largest {name} that fits is {largest}. It "),
        (Some(name), None, Some(lowest)) => format!("no {name} in the range fits. At {} it ", lowest.value),
        _ => "the job ".into(),
    };
    let mark = if fit.guessed.is_empty() { "" } else { " (with made-up values)" };
    page.strong(&format!("vramscope: {prefix}{}{mark}", fit_sentence(fit)));
}

/// Such as "fits, with 3 GiB to spare: ...". It lacks its subject.
pub fn fit_sentence(fit: &Fit) -> String {
    let gap = Bytes(fit.total_bytes.abs_diff(fit.least_bytes));
    let (least, total, card) = (Bytes(fit.least_bytes), Bytes(fit.total_bytes), &fit.card);
    let figures = format!("{least} of the {total} on one {card}");
    match fit.verdict {
        Verdict::Fits => format!("fits, with {gap} to spare: it needs {figures}"),
        Verdict::WithinMargin => {
            format!("is within the margin of error, with only {gap} to spare: it needs {figures}")
        }
        Verdict::Leaks => format!("does not fit for long, as it leaks: so far it needs {figures}"),
        Verdict::DoesNotFit if fit.ending == Ending::RanOut => {
            format!("does not fit: it ran out of memory on one {card}")
        }
        Verdict::DoesNotFit => {
            format!("does not fit, by {gap}: it needs {least}, and one {card} has {total}")
        }
    }
}

fn ending(fit: &Fit) -> String {
    const LATER: &str = "Whatever comes later, such as an evaluation or a longer batch, was not reached";
    let when = match fit.steps {
        0 => String::new(),
        1 => " after 1 step".into(),
        steps => format!(" after {} steps", Count(steps)),
    };
    match fit.ending {
        Ending::Finished => "the job ran to its end.".into(),
        Ending::RanOut => format!("the job ran out of memory{when}, so it needs more than is shown."),
        Ending::Settled => {
            format!("stopped{when}, as the peak had settled. {LATER}; --steps N runs further.")
        }
        Ending::Growing => {
            format!("stopped{when}, with the peak still rising. {LATER}; --steps N runs further.")
        }
        Ending::Steps => format!("stopped{when}. {LATER}."),
    }
}
