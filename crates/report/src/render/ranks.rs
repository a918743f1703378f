//! Groups ranks that use memory alike, so that a thousand of them read in a line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Bytes, Count, Device, Kind, MIB, Numbered, ProcessReport, Report};

use crate::render::writer::Writer;

const FEWEST_RANKS: usize = 3;
const GROUPS_SHOWN: usize = 8;
/// Neighbouring peaks this close are alike: within a tenth, or within what is no alarm anywhere else.
const TOLERANCE: (u64, u64) = (10, 32 * MIB);

/// Ranks with the same findings, on as many GPUs, whose peaks have no gap between them.
pub struct RankGroup<'a> {
    /// By rising peak.
    pub members: Vec<&'a ProcessReport>,
    pub kinds: Vec<Kind>,
    pub gpus: usize,
}

impl RankGroup<'_> {
    pub fn ranks(&self) -> Vec<u32> {
        let mut ranks: Vec<u32> = self.members.iter().filter_map(|process| process.rank).collect();
        ranks.sort();
        ranks
    }
}

/// Its tensors' peak on its fullest GPU, or on the CPU if it uses none.
fn peak(process: &ProcessReport) -> u64 {
    let peaks = process.devices.iter().map(|usage| (usage.device != Device::Cpu, usage.peak_allocated_bytes));
    peaks.max().map_or(0, |(_, peak)| peak)
}

/// The largest group first. There are none where there are too few ranks to need them.
pub fn rank_groups(report: &Report) -> Vec<RankGroup<'_>> {
    // A rank that was restarted counts once, by its fullest life.
    let mut by_rank = BTreeMap::<u32, &ProcessReport>::new();
    for (rank, process) in report.processes.iter().filter_map(|process| Some((process.rank?, process))) {
        let known = by_rank.entry(rank).or_insert(process);
        *known = std::cmp::max_by_key(*known, process, |process| peak(process));
    }
    if by_rank.len() < FEWEST_RANKS {
        return Vec::new();
    }
    let mut kinds = BTreeMap::<u32, Vec<Kind>>::new();
    for finding in report.findings.iter().filter(|finding| finding.is_alarm()) {
        for rank in finding.processes.iter().filter_map(|process| process.rank) {
            let kinds = kinds.entry(rank).or_default();
            kinds.extend(Some(finding.kind).filter(|kind| !kinds.contains(kind)));
        }
    }
    let mut sorts = BTreeMap::<(Vec<Kind>, usize), Vec<&ProcessReport>>::new();
    for (rank, process) in by_rank {
        let gpus = process.devices.iter().filter(|usage| usage.device != Device::Cpu).count();
        sorts.entry((kinds.remove(&rank).unwrap_or_default(), gpus)).or_default().push(process);
    }
    let mut groups = Vec::new();
    for ((kinds, gpus), mut members) in sorts {
        members.sort_by_key(|process| peak(process));
        let mut rest = &members[..];
        while let Some(&lightest) = rest.first() {
            let (alike, heavier) = rest.split_at(like_the_lightest(rest, peak(lightest)));
            groups.push(RankGroup { members: alike.to_vec(), kinds: kinds.clone(), gpus });
            rest = heavier;
        }
    }
    groups.sort_by_key(|group| (Reverse(group.members.len()), group.kinds.len(), peak(group.members[0])));
    groups
}

/// How many ranks go with the first. Small gaps must not add up to a group of light and heavy ranks.
fn like_the_lightest(members: &[&ProcessReport], lightest: u64) -> usize {
    let reach = |peak: u64| (peak / TOLERANCE.0).max(TOLERANCE.1);
    let follows = |pair: &&[&ProcessReport]| {
        let (previous, next) = (peak(pair[0]), peak(pair[1]));
        next - previous <= reach(previous) && next - lightest <= 2 * reach(lightest)
    };
    1 + members.windows(2).take_while(follows).count()
}

/// The ranks outside the largest group. Where that group has a problem, a rank that has none is no oddity.
pub fn differing_ranks(groups: &[RankGroup]) -> Vec<u32> {
    let stands_out = |group: &&RankGroup| groups[0].kinds.is_empty() || !group.kinds.is_empty();
    let mut ranks: Vec<u32> = groups.iter().skip(1).filter(stands_out).flat_map(RankGroup::ranks).collect();
    ranks.sort();
    ranks
}

/// Such as "1,024 ranks: 1,023 alike, rank 517 differs".
pub fn rank_sentence(groups: &[RankGroup]) -> Option<String> {
    let (usual, others) = groups.split_first()?;
    let differing = differing_ranks(groups);
    let mut healthy: Vec<u32> = others.iter().flat_map(RankGroup::ranks).collect();
    let (all, alike) =
        (Count((usual.members.len() + healthy.len()) as u64), Count(usual.members.len() as u64));
    healthy.retain(|rank| differing.binary_search(rank).is_err());
    healthy.sort();
    let clause = |ranks: &[u32], one: &str, many: &str| match ranks.len() {
        0 => String::new(),
        count => format!(", {} {}", Numbered("rank", ranks), if count == 1 { one } else { many }),
    };
    let clauses =
        clause(&differing, "differs", "differ") + &clause(&healthy, "shows no problem", "show no problem");
    Some(match usual.members.len() {
        _ if others.is_empty() => format!("{all} ranks, all alike"),
        1 => format!("{all} ranks, no two alike"),
        _ => format!("{all} ranks: {alike} alike{clauses}"),
    })
}

pub(crate) fn write(out: &mut Writer, groups: &[RankGroup]) {
    let Some(sentence) = rank_sentence(groups) else { return };
    out.strong(&sentence);
    let row = |group: &RankGroup| {
        let [least, most] =
            [0, group.members.len() - 1].map(|end| Bytes(peak(group.members[end])).to_string());
        let size = if least == most { most } else { format!("{least} to {most}") };
        let mut remarks: Vec<String> = group.kinds.iter().map(Kind::to_string).collect();
        if groups.iter().any(|other| other.gpus != group.gpus) {
            remarks.insert(0, format!("on {} GPU{}", group.gpus, if group.gpus == 1 { "" } else { "s" }));
        }
        vec![
            Numbered("rank", &group.ranks()).to_string(),
            format!("tensors peak at {size}"),
            remarks.join(", "),
        ]
    };
    out.table(2, &[], &groups.iter().take(GROUPS_SHOWN).map(row).collect::<Vec<_>>());
    if groups.len() > GROUPS_SHOWN {
        out.line(&format!("  and {} smaller groups", groups.len() - GROUPS_SHOWN));
    }
    out.blank();
}

#[cfg(test)]
mod tests {
    use crate::DeviceUse;

    use super::*;

    fn sentence(peaks: impl IntoIterator<Item = u64>) -> Option<String> {
        let process = |(rank, peak): (u32, u64)| {
            let usage = format!(
                r#"{{"device": "gpu:0", "allocations": 1, "frees": 0, "peak_allocated_bytes": {}, "allocated_bytes": 0,
                    "reserved_bytes": 0, "peak_reserved_bytes": 0, "imported_bytes": 0, "peak_lines": []}}"#,
                peak * MIB
            );
            let devices = vec![serde_json::from_str::<DeviceUse>(&usage).unwrap()];
            ProcessReport { rank: Some(rank), devices, ..ProcessReport::default() }
        };
        let report = Report { processes: (0..).zip(peaks).map(process).collect(), ..Report::default() };
        rank_sentence(&rank_groups(&report))
    }

    #[test]
    fn the_odd_rank_is_named() {
        let peaks = (0..1024).map(|rank| if rank == 517 { 9000 } else { 6000 + rank % 50 });
        assert_eq!(sentence(peaks).unwrap(), "1,024 ranks: 1,023 alike, rank 517 differs");
        assert_eq!(sentence([100, 110, 120]).unwrap(), "3 ranks, all alike");
        assert_eq!(sentence([100, 200, 400]).unwrap(), "3 ranks, no two alike");
        assert_eq!(sentence([100, 900]), None);
    }

    #[test]
    fn a_slope_is_not_called_alike() {
        assert!(sentence((0..64).map(|rank| 1000 + 50 * rank)).unwrap().contains("differ"));
    }
}
