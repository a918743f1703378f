use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::host_growth::HostGrowth;
use vramscope_report::Bytes;

use crate::finding::Words;
use crate::leak;
use crate::phrases::who;

pub fn words(finding: &Finding, evidence: &HostGrowth) -> Words {
    let within = |name: &Option<&str>| name.map_or(String::new(), |name| format!(" in {name}"));
    let (workers, bytes) = (who(finding.case, &finding.processes), Bytes(finding.bytes.unwrap_or(0)));
    match evidence {
        HostGrowth::Pinned(extent, name) => {
            let fix = format!(
                "let go of the pinned tensors{} once they are copied, or reuse one pinned buffer of the \
                 largest size",
                within(name)
            );
            leak::words(finding, extent, "is pinned memory", fix)
        }
        HostGrowth::Shared(extent, name) => {
            let fix = format!(
                "a tensor from another process keeps its whole mapping: drop those{} once used, or keep a \
                 .clone() of only the part that you need",
                within(name)
            );
            leak::words(finding, extent, "is shared memory", fix)
        }
        HostGrowth::WorkersFill(name) => Words::new(
            format!("{workers} filled {bytes} of private memory, each with its own {name}"),
            format!(
                "each worker has its own copy of the dataset, so a cache in it is neither shared nor \
                 bounded: bound {name}, or remove it"
            ),
        ),
        HostGrowth::WorkersCopy(name) => Words::new(
            format!("{workers} copied {bytes} of the dataset's pages just by reading {name}"),
            format!(
                "hold {name} in one flat buffer, such as a numpy array of fixed-width items, a tensor or an \
                 Arrow table, which workers can read without copying"
            ),
        ),
    }
}
