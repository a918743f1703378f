use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::fragmentation::Fragmentation;
use vramscope_report::Bytes;

use crate::advice::{REUSE_BLOCKS, set_expandable};
use crate::failure;
use crate::finding::Words;
use crate::phrases::in_whom;

pub fn words(finding: &Finding, evidence: &Fragmentation) -> Words {
    let (case, heap) = (finding.case, evidence.heap);
    let Some(scene) = &evidence.scene else {
        let when = if heap.first_reserved > 0 { "live in what the snapshot shows" } else { "ever live" };
        let summary = format!(
            "the allocator{} reserves {} on {}, though at most {} is {when}",
            in_whom(case, &finding.processes),
            Bytes(heap.peak_reserved),
            finding.device,
            Bytes(heap.peak)
        );
        return Words::new(summary, fix(evidence, &format!("{REUSE_BLOCKS}, so that blocks are reused")));
    };
    match &scene.failure.oom.library {
        // A library's request goes to the driver, so the size of the cached blocks is beside the point.
        Some(library) => failure::words(
            case,
            scene,
            &format!(
                " while {} sat idle in PyTorch's cache, where {library} cannot use it",
                Bytes(scene.idle())
            ),
            "call torch.cuda.empty_cache() before this line, or make this call before the cache grows",
        ),
        None => {
            let fix = fix(evidence, "allocate the tensors that last before the large temporary ones");
            failure::by_cause(case, scene, "", fix)
        }
    }
}

/// `otherwise` is the cure that needs no setting.
fn fix(Fragmentation { process, streams, .. }: &Fragmentation, otherwise: &str) -> String {
    if let Some(streams) = streams {
        return format!(
            "the cache is split among {streams} CUDA streams, and none can use another's blocks: make a few \
             streams once and reuse them, or call torch.cuda.empty_cache() when a stream's work is done"
        );
    }
    if process.allocator.is_expandable {
        return format!("expandable segments are on already: {otherwise}");
    }
    let caveat = match process.sends.is_empty() {
        true => "",
        false => " (sending such tensors to other processes needs pidfd_getfd, which containers may refuse)",
    };
    let setting = set_expandable(process.allocator.settings.as_ref());
    format!("{setting}, which lets freed blocks join{caveat}; or {otherwise}")
}
