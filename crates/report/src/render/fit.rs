//! Whether a simulated job fits.

use crate::render::writer::{Style, Writer};
use crate::{Bytes, Count, Device, Ending, Fit, GpuNeed, Numbered, Part, Report, Verdict};

const GUESSES_SHOWN: usize = 8;
const PARTS_SHOWN: usize = 5;

pub(super) fn write(out: &mut Writer, report: &Report, fit: &Fit, style: &Style) {
    if !fit.fits {
        write_remedies(out, report, fit);
    }
    out.blank();
    let row = |gpu: &GpuNeed| {
        let place = match gpu.ranks.as_slice() {
            [_, _, ..] if gpu.device != Device::Gpu(0) => Numbered("rank", &gpu.ranks).to_string(),
            _ => gpu.device.to_string(),
        };
        let sizes = [gpu.simulated_bytes, gpu.estimated_bytes, gpu.needs_bytes, gpu.least_bytes];
        [place].into_iter().chain(sizes.map(|bytes| Bytes(bytes).to_string())).collect()
    };
    let header = ["", "simulated", "estimated", "in all", "without cache"].map(String::from);
    out.table(2, &header, &fit.gpus.iter().map(row).collect::<Vec<_>>());
    let source = if fit.card_measured { "this card" } else { "an H100, and scaled to this card" };
    out.paragraph(
        "  = ",
        &format!(
            "simulated: PyTorch's tensors and cache. Estimated: contexts and libraries, measured on {source}."
        ),
    );
    out.paragraph("  = ", &ending(fit));
    if !fit.guessed.is_empty() {
        out.paragraph(
            "  = ",
            "these lines read values that were made up. If they decide sizes, the real job differs:",
        );
        for guess in fit.guessed.iter().take(GUESSES_SHOWN) {
            let inner = guess
                .read_in
                .as_ref()
                .map_or(String::new(), |inner| format!(", in {}", style.shorten(inner)));
            out.line(&format!("      {}:{}{inner}", style.shorten(&guess.file), guess.line));
        }
        if fit.guessed.len() > GUESSES_SHOWN {
            out.line(&format!("      and {} more, which --json lists", fit.guessed.len() - GUESSES_SHOWN));
        }
    }
    let prefix = match (&fit.searched, fit.largest, fit.trials.first()) {
        (Some(name), Some(largest), _) => format!("the largest {name} that fits is {largest}. It "),
        (Some(name), None, Some(lowest)) => format!("no {name} in the range fits. At {} it ", lowest.value),
        _ => "the job ".into(),
    };
    let mark = if fit.guessed.is_empty() { "" } else { " (with made-up values)" };
    out.strong(&format!("vramscope: {prefix}{}{mark}", fit_sentence(fit)));
}

/// Of the fullest process. No allocation has failed, so no finding gives these.
fn write_remedies(out: &mut Writer, report: &Report, fit: &Fit) {
    let uses = report.processes.iter().flat_map(|process| &process.devices);
    let fullest = uses.filter(|used| used.device != Device::Cpu).max_by_key(|used| used.peak_allocated_bytes);
    let Some(used) = fullest.filter(|used| !used.capacity.peak_parts.is_empty()) else { return };
    out.blank();
    out.strong(&format!("The largest of the {} of tensors at the peak", Bytes(used.peak_allocated_bytes)));
    let row = |part: &Part| {
        let shape = part.shape.as_ref().map(|shape| format!("{} x {shape}", Count(part.count)));
        let place = part.location.as_ref().map(|location| out.place(location));
        let facts = [Some(part.what()), shape, part.operation.clone(), part.module.clone(), place];
        vec![Bytes(part.bytes).to_string(), facts.into_iter().flatten().collect::<Vec<_>>().join(", ")]
    };
    let rows: Vec<_> = used.capacity.peak_parts.iter().take(PARTS_SHOWN).map(row).collect();
    out.table(2, &[], &rows);
    if !used.capacity.already_on.is_empty() {
        out.paragraph("  = ", &format!("already on: {}", used.capacity.already_on.join(", ")));
    }
    let remedies =
        used.capacity.remedies.iter().filter_map(|remedy| Some((remedy, remedy.peak_allocated_bytes?)));
    for (index, (remedy, peak)) in remedies.enumerate() {
        if index == 0 {
            out.paragraph("  = ", "what the job would need with each change:");
        }
        let need = (fit.least_bytes + peak).saturating_sub(used.peak_allocated_bytes);
        let fits = if need + fit.margin_bytes <= fit.total_bytes { "fits" } else { "" };
        let caution = if remedy.changes_results { " (changes the results)" } else { "" };
        out.paragraph(&format!("    {:>10} {fits:4}  ", Bytes(need)), &format!("{}{caution}", remedy.how));
    }
}

/// Such as "fits, with 3 GiB to spare: ...". It lacks its subject.
pub fn fit_sentence(fit: &Fit) -> String {
    let gap = Bytes(fit.total_bytes.abs_diff(fit.least_bytes));
    let (least, total, card) = (Bytes(fit.least_bytes), Bytes(fit.total_bytes), &fit.card);
    let figures = format!("{least} of the {total} on one {card}");
    match fit.verdict {
        // Not all of a cache can be given back, so it is not counted as spare.
        Verdict::Fits => {
            let (needs, spare) =
                (Bytes(fit.needs_bytes), Bytes(fit.total_bytes.saturating_sub(fit.needs_bytes)));
            format!("fits, with {spare} to spare: it takes {needs} of the {total} on one {card}")
        }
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
