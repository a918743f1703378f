//! What is written beside each line of source.

use vramscope_diagnose::{Case, Label, Line};
use vramscope_report::{Bytes, Count, Location};

use crate::phrases::{counted, role};

pub fn location(case: &Case, line: &Line) -> Location {
    let labels: Vec<String> = line.labels.iter().map(|&label| text(case, label)).collect();
    Location {
        label: Some(labels.join(", and ")),
        columns: line.columns,
        is_caller: matches!(line.labels[..], [Label::Caller]),
        ..case.ledger.code.location(line.place)
    }
}

fn text(case: &Case, label: Label) -> String {
    let pass = |in_backward| if in_backward { ", in the backward pass" } else { "" };
    match label {
        Label::Caller => "called from here".into(),

        Label::Leaks { bytes, blocks, in_backward } => {
            let what = blocks
                .map_or(Bytes(bytes).to_string(), |(count, shape)| format!("{} x {shape}", Count(count)));
            format!("allocated here{}: {what}", pass(in_backward))
        }
        Label::Kept => "kept here".into(),
        Label::MayBeKept => "may be kept here".into(),
        Label::StartsKeeping(cure) => cure.label.into(),
        Label::AllUsed => "all used here".into(),
        Label::Read => "read here".into(),
        Label::ReadButNeverEmptied => "read here, but never emptied".into(),
        Label::ClosesCycle => "the cycle is closed here".into(),
        Label::RegistersHook => "C++ keeps this hook, and all that it refers to".into(),
        Label::Allocated => "allocated here".into(),
        Label::LastUsed => "last used here".into(),
        Label::GraphKept => "this call's graph is kept".into(),

        Label::GradientsEnabled => "runs with gradients enabled".into(),
        Label::Saved => "saved here".into(),
        Label::GradGetsGraph => {
            "create_graph=True stores a gradient in .grad whose graph refers back to the \
                                 tensor, a cycle that gc cannot see"
                .into()
        }
        Label::AssignsGrad => {
            "this gradient's graph leads back to its own tensor, a cycle that gc cannot see".into()
        }
        Label::PacksItself => {
            "the node that made this tensor now keeps it, a cycle that gc cannot see".into()
        }
        Label::MissesTensor => "this pass leaves a part of the graph unused, and so does not free it".into(),
        Label::CreatesGraph => "create_graph=True keeps each iteration's graph for an outer pass".into(),
        Label::RetainsGraph => "retain_graph=True keeps the activations after this pass".into(),

        Label::Failed { requested, library, in_backward } => {
            let asker = library.map_or("asked".into(), |library| format!("{library} asked"));
            let what = if requested == 0 { "a context".into() } else { Bytes(requested).to_string() };
            format!("{asker} for {what} here{}, and failed", pass(in_backward))
        }
        Label::Reserves { times, bytes } => {
            format!(
                "found no cached block to reuse {}, and reserved {}",
                counted(times, "time"),
                Bytes(bytes)
            )
        }
        Label::LibraryAllocates(library) => format!("{library} allocates here"),
        Label::SetsCap => "the cap is set here".into(),
        Label::MakesState => "the state is put on the GPU here".into(),
        Label::LoadsOntoGpu => "the checkpoint is read onto the GPU here".into(),
        Label::OldValueAlive => "the old value is still alive while this runs".into(),
        Label::ClearsGradientsLate => "the gradients are not dropped until here".into(),
        Label::SkipsSync => "FSDP does not shard the gradients under this".into(),
        Label::LeavesBuckets => "the weights leave the GPU here, and DDP's buckets stay".into(),
        Label::LastRuns => "the idle model last ran here".into(),
        Label::BreaksGraph => "the compiled graph breaks here".into(),
        Label::TakenBy(process) => format!("{} took it here", role(case, process)),

        Label::OpensContext => "the context is opened here".into(),
        Label::OpensContextNearby => {
            "a library's thread opened the context while this line, or one soon after, ran".into()
        }
        Label::SetsVisibleDevices => "CUDA has already started when this runs".into(),
        Label::StartsWorkers => "workers start here, and are sent CUDA tensors".into(),
        Label::ChoosesWorkerArguments => "the workers' arguments are chosen here".into(),
        Label::MakesDataset { class, length, bytes } => {
            format!("a {class} of {} Python objects, about {}", Count(length), Bytes(bytes))
        }
        Label::CopiesPage => "reading an object writes its reference count, which copies its page".into(),
        Label::MakesMessage => "what is sent is made here".into(),
        Label::MakesHandle => "the handle is made here".into(),
        Label::Queued => "queued here".into(),
        Label::MakesQueue => "the queue is made here".into(),
        Label::AllocatedInSender => "allocated here, in the sender".into(),
        Label::Received => "received here".into(),
        Label::Differs(ranks) => ranks
            .map(|((case, process), bytes)| format!("{} in {}", Bytes(bytes), role(case, process)))
            .join(", "),
    }
}
