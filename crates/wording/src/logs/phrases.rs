//! Phrases that several findings share.

use std::fmt;

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_import::text::System;
use vramscope_libraries::Purpose;
use vramscope_report::{Bytes, Finding, GIB, Kind, Severity};

const NUMBERS_SHOWN: usize = 6;

/// A size in the unit that PyTorch's message has, so that the reader can find it there.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 > GIB { write!(f, "{:.2} GiB", gib(self.0)) } else { Bytes(self.0).fmt(f) }
    }
}

pub fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB as f64
}

/// A finding's words. Its kind and severity are the rules' to decide, and are filled in last.
pub fn worded(summary: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { fix: Some(fix.into()), ..Finding::new(Kind::Undetermined, Severity::Note, summary) }
}

pub fn detailed(summary: impl Into<String>, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { details: vec![detail.into()], ..worded(summary, fix) }
}

/// "rank 3", "ranks 1, 2 and 5", "PIDs 1, 2, 3, 4, 5, 6 and 9 more".
pub fn numbered(noun: &str, numbers: impl IntoIterator<Item = u32>) -> String {
    let mut numbers: Vec<u32> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.dedup();
    let ending = if numbers.len() == 1 { "" } else { "s" };
    format!("{noun}{ending} {}", first_of(numbers.iter().map(u32::to_string), NUMBERS_SHOWN))
}

/// "a, b, c and 9 more".
pub fn first_of(items: impl ExactSizeIterator<Item = String>, shown: usize) -> String {
    let more = (items.len() > shown).then(|| format!("{} more", items.len() - shown));
    crate::phrases::listed(items.take(shown).chain(more))
}

/// The subject of a sentence about a failure.
pub fn who(explained: &Explained) -> String {
    explained.failure.rank.map_or("the process".into(), |rank| format!("rank {rank}"))
}

/// Such as " while saving", or nothing where the log does not show it.
pub fn when(explained: &Explained) -> &'static str {
    match explained.context.activity {
        Some(Purpose::Waking) => " while waking from sleep mode",
        Some(Purpose::CapturesGraphs) => " while capturing CUDA graphs",
        Some(Purpose::Profiles) => " in the trial run at start-up",
        Some(Purpose::LoadsServedWeights | Purpose::Load) => " while loading weights",
        Some(Purpose::PromptLogprobs) => " while computing the prompt's logprobs",
        Some(Purpose::ComputeBuffer) => " for its compute buffer",
        Some(Purpose::MakesKvCache) => " for its KV cache",
        Some(Purpose::Save) => " while saving or copying the model's state",
        Some(Purpose::ImageDecoding) => " while decoding with the VAE",
        Some(Purpose::Generation) => " while generating text",
        Some(Purpose::MakesOptimizerState) => " while making the optimizer's state",
        Some(Purpose::OptimizerStep) => " in the optimizer's step",
        Some(Purpose::TorchLoad) => " while reading a checkpoint",
        Some(Purpose::Build | Purpose::QuantisedPreparation) => " while setting up or moving a model",
        Some(Purpose::GathersPredictions) => " while gathering predictions",
        Some(Purpose::Evaluation) => " during evaluation",
        Some(Purpose::Trainer) => " during training",
        Some(Purpose::Backward) => " in the backward pass",
        _ => "",
    }
}

/// The way to better evidence. vramscope records only on Linux, and `what` says what that would show.
pub fn record(system: System, what: &str) -> String {
    match system {
        System::Linux => format!("run the job again under `vramscope run -- COMMAND`{what}"),
        System::Windows => "print torch.cuda.memory_summary() as the job goes".into(),
        System::Mac => "print torch.mps.current_allocated_memory() as the job goes".into(),
    }
}

/// What lists a GPU's processes.
pub fn monitor(system: System) -> &'static str {
    match system {
        System::Linux => "`vramscope top` or nvidia-smi",
        System::Windows => "Task Manager (Details, with the column Dedicated GPU memory)",
        System::Mac => "Activity Monitor",
    }
}
