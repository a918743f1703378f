//! Each kind's summary and fix.

mod exception_pins_frames;
mod fragmentation;
mod grad_in_eval;
mod graph_retained;
mod host_growth;
mod ipc_held;
mod ipc_producer_exit;
mod oom_host;
mod oom_other_processes;
mod outside_allocator;
mod rank_imbalance;
mod reference_cycle;
mod stale_reference;
mod stray_context;
mod tensor_accumulation;
mod undetermined;
mod view_pins_storage;

use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::Evidence;

use crate::capacity;
use crate::finding::Words;

pub fn words(finding: &Finding) -> Words {
    match &finding.evidence {
        Evidence::ExceptionPinsFrames(evidence) => exception_pins_frames::words(finding, evidence),
        Evidence::Fragmentation(evidence) => fragmentation::words(finding, evidence),
        Evidence::GradInEval(evidence) => grad_in_eval::words(finding, evidence),
        Evidence::GraphRetained(evidence) => graph_retained::words(finding, evidence),
        Evidence::HostGrowth(evidence) => host_growth::words(finding, evidence),
        Evidence::IpcHeld(evidence) => ipc_held::words(finding, evidence),
        Evidence::IpcProducerExit(evidence) => ipc_producer_exit::words(finding, evidence),
        Evidence::OomCapacity(evidence) => capacity::capacity(finding, evidence),
        Evidence::OomGiantRequest(evidence) => capacity::giant_request(finding, evidence),
        Evidence::OomHost(evidence) => oom_host::words(finding, evidence),
        Evidence::OomMemoryCap(evidence) => capacity::memory_cap(finding, evidence),
        Evidence::OomOtherProcesses(evidence) => oom_other_processes::words(finding, evidence),
        Evidence::OutsideAllocator(evidence) => outside_allocator::words(finding, evidence),
        Evidence::RankImbalance(evidence) => rank_imbalance::words(finding, evidence),
        Evidence::ReferenceCycle(evidence) => reference_cycle::words(finding, evidence),
        Evidence::StaleReference(evidence) => stale_reference::words(finding, evidence),
        Evidence::StrayContext(evidence) => stray_context::words(finding, evidence),
        Evidence::TensorAccumulation(evidence) => tensor_accumulation::words(finding, evidence),
        Evidence::Undetermined(evidence) => undetermined::words(finding, evidence),
        Evidence::ViewPinsStorage(evidence) => view_pins_storage::words(finding, evidence),
    }
}
