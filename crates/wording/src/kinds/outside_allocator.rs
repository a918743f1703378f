use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::outside_allocator::OutsideAllocator;
use vramscope_libraries::Binary;

use crate::finding::Words;
use crate::{failure, leak};

pub fn words(finding: &Finding, OutsideAllocator { library, scene }: &OutsideAllocator) -> Words {
    let fix = match library {
        Some(library) => match Binary::named(library).and_then(|binary| binary.cure) {
            Some(cure) => cure.into(),
            None => format!(
                "free or reuse what this line takes through {library}; nothing in PyTorch can give it back"
            ),
        },
        None => "look for driver objects that are made each step and never destroyed: CUDA graphs, streams, \
                 events, compiled kernels, or video and graphics buffers"
            .into(),
    };
    match (scene, library) {
        (Some(scene), Some(library)) => {
            failure::by_cause(finding.case, scene, &format!(", most of it through {library}"), fix)
        }
        (Some(scene), None) => {
            failure::by_cause(finding.case, scene, ", through calls that vramscope does not see", fix)
        }
        (None, Some(library)) => {
            let what = format!("belongs to {library}, outside PyTorch's allocator");
            leak::amount(finding, &finding.processes, &what, fix)
        }
        (None, None) => {
            leak::amount(finding, &finding.processes, "was taken by no call that vramscope sees", fix)
        }
    }
}
