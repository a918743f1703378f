use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::rank_imbalance::{Excess, RankImbalance};
use vramscope_report::Bytes;

use crate::finding::Words;
use crate::phrases::role;

pub fn words(finding: &Finding, RankImbalance { heavy, typical, peers, excess }: &RankImbalance) -> Words {
    let rank = role(heavy.case, heavy.process);
    let others = match peers {
        1 => format!("{} needs", role(typical.case, typical.process)),
        _ => format!("its {peers} peers typically need"),
    };
    let (most, usual) = (Bytes(heavy.heap.peak), Bytes(typical.heap.peak));
    let fix = match excess {
        Excess::Weights => format!(
            "{rank} holds more parameters or state than its peers: divide the model by size, not by count, and \
             keep any extra copy of it on the CPU"),
        Excess::Inputs => "the ranks run the same lines on inputs of different sizes: share the data out evenly, \
                           such as by striding a batch that is sorted by length (items[rank::world_size]), or by \
                           a budget of tokens for each rank".into(),
        Excess::OwnWork => format!(
            "only {rank} runs this line: share that work among the ranks, or do it on the CPU or in smaller \
             pieces"),
    };
    Words::new(format!("{rank} needs {most} on {}, where {others} {usual}", finding.device), fix)
}
