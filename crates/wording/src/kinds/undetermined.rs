use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::undetermined::{Refuser, Undetermined};
use vramscope_libraries::torch::ADDRESSES_LIMIT;

use crate::failure;
use crate::finding::Words;

pub fn words(finding: &Finding, Undetermined { scene, refuser }: &Undetermined) -> Words {
    let fix = match refuser {
        Refuser::AddressLimit => format!(
            "the allocator refused without asking the driver: raise or remove {ADDRESSES_LIMIT} in its settings"
        ),
        Refuser::Allocator => {
            "the allocator refused without asking the driver, and no memory fraction was in \
                               the way: check the allocator of any torch.cuda.MemPool that is in use"
                .into()
        }
        Refuser::Driver => {
            "check for a quota (MPS, vGPU or a GPU-sharing container), and watch `vramscope top` \
                            for a neighbour that comes and goes"
                .into()
        }
    };
    failure::by_cause(finding.case, scene, "", fix)
}
