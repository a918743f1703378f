//! What a log shows of the machine and the program that a failure happened in.

use crate::text::lines::Line;
use crate::text::{Engine, Frame, size};

/// This many lines before a failure are searched. A launcher's summary comes long after the cause.
const LINES_BACK: usize = 400;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum System {
    /// Or one that the log does not give away.
    #[default]
    Linux,
    Windows,
    Mac,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Program {
    #[default]
    Unknown,
    Server(Engine),
    /// ComfyUI, a Stable Diffusion web UI or a diffusers pipeline.
    ImageGenerator,
    /// `generate`, of transformers, or a server whose flags are not known.
    TextGenerator,
}

/// What a serving engine was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    LoadingWeights,
    Profiling,
    CapturingGraphs,
    Waking,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Setting {
    pub system: System,
    pub program: Program,
    pub stage: Option<Stage>,
    /// What a serving engine last said that its weights take.
    pub weights: Option<u64>,
    /// vLLM was given the size of its KV cache, and so ignores its share of the GPU.
    pub has_fixed_cache: bool,
    /// What DeepSpeed last said of the host's memory, in percent.
    pub host_use: Option<f64>,
}

/// By a part of a frame's file.
const PROGRAMS: [(&str, Program); 10] = [
    ("sglang/", Program::Server(Engine::Sglang)),
    ("vllm/", Program::Server(Engine::Vllm)),
    ("/comfy/", Program::ImageGenerator),
    ("ComfyUI/", Program::ImageGenerator),
    ("webui/modules/", Program::ImageGenerator),
    ("diffusers/pipelines/", Program::ImageGenerator),
    ("transformers/generation/", Program::TextGenerator),
    ("text_generation_server/", Program::TextGenerator),
    ("tensorrt_llm/", Program::TextGenerator),
    ("lmdeploy/", Program::TextGenerator),
];

/// By the words in which an engine quotes an error, on a line that may have no traceback of its own.
const QUOTES: [(&str, Engine, Stage); 2] = [
    ("Failed to load model - not enough GPU memory", Engine::Vllm, Stage::LoadingWeights),
    ("cuda graph failed", Engine::Sglang, Stage::CapturingGraphs),
];

/// By a frame's function.
const STAGES: [(&str, Stage); 12] = [
    ("wake_up", Stage::Waking),
    ("resume_memory_occupation", Stage::Waking),
    ("capture_model", Stage::CapturingGraphs),
    ("capture_one_batch_size", Stage::CapturingGraphs),
    ("capture_one_shape", Stage::CapturingGraphs),
    ("capture_cuda_graphs", Stage::CapturingGraphs),
    ("init_cuda_graphs", Stage::CapturingGraphs),
    ("init_device_graphs", Stage::CapturingGraphs),
    ("profile_run", Stage::Profiling),
    ("load_model", Stage::LoadingWeights),
    ("load_weights", Stage::LoadingWeights),
    ("create_weights", Stage::LoadingWeights),
];

/// `lines` end with the failure's own.
pub(super) fn of(frames: &[Frame], lines: &[Line]) -> Setting {
    let recent = || lines.iter().rev().take(LINES_BACK).map(|line| line.text.as_str());
    let files: Vec<String> = frames.iter().map(|frame| frame.file.replace('\\', "/")).collect();
    let in_frames = PROGRAMS.iter().find(|(part, _)| files.iter().any(|file| file.contains(part)));
    // A trainer may have a server beside it, so other lines count only where there is no traceback.
    let by_writer = || {
        let engine = lines.last().filter(|_| frames.is_empty())?.writer.engine?;
        Some(Program::Server(engine))
    };
    let is_windows = regex!(r#"(?:^|["' ])[A-Za-z]:[\\/][A-Za-z]|\[WinError |\(os error 1455\)"#);
    let system = match () {
        _ if frames
            .iter()
            .map(|frame| frame.file.as_str())
            .chain(recent().take(1))
            .any(|text| is_windows.is_match(text)) =>
        {
            System::Windows
        }
        _ if files.iter().any(|file| file.starts_with("/Users/") || file.starts_with("/opt/homebrew/")) => {
            System::Mac
        }
        _ => System::Linux,
    };
    let quote = QUOTES.iter().find(|(words, ..)| recent().take(2).any(|line| line.contains(words)));
    let quoting = quote.map(|&(_, engine, _)| Program::Server(engine));
    let program = in_frames.map(|&(_, program)| program).or(quoting).or_else(by_writer).unwrap_or_default();
    let functions = || frames.iter().filter_map(|frame| frame.function.as_deref());
    let stage = STAGES.iter().find(|(name, _)| functions().any(|function| function == *name));
    let stage = stage.map(|&(_, stage)| stage).or(quote.map(|&(.., stage)| stage));
    let last = |pattern: &regex::Regex| recent().find_map(|line| Some(pattern.captures(line)?[1].to_owned()));
    let weights =
        regex!(r"(?:odel (?:loading|weights) t[a-z]+|Load weight end.*mem usage=) ?([0-9.]+ ?Gi?B)");
    Setting {
        system,
        program,
        stage: stage.filter(|_| matches!(program, Program::Server(_))),
        weights: last(weights).and_then(|weights| size::amount(&weights)),
        has_fixed_cache: recent().any(|line| line.contains("as specified by kv_cache_memory")),
        host_use: last(regex!(r"CPU Virtual Memory: .*percent = ([0-9.]+)%"))
            .and_then(|used| used.parse().ok()),
    }
}
