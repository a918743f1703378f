//! Snapshots go through the ledger, and meet the rules for recordings. This works out who their ranks are.

use std::collections::BTreeSet;

use vramscope_import::snapshot::Snapshot;
use vramscope_ledger::Ledger;

const EVENTS_PER_UPDATE: u64 = 1 << 16;
/// A larger number in a file's name is a PID or a time.
const HIGHEST_UNLABELLED_RANK: u32 = 1023;

/// A snapshot that has been through the ledger, which is far smaller than it.
pub struct Replayed {
    pub name: String,
    pub ledger: Ledger,
    pub has_history: bool,
    /// The allocator's settings ask for expandable segments.
    pub expandable: bool,
}

impl Replayed {
    /// `advance` is told now and then how many more events are done.
    pub fn new(name: String, snapshot: &Snapshot, mut advance: impl FnMut(u64)) -> Replayed {
        let (mut ledger, mut applied) = (Ledger::default(), 0u64);
        snapshot.replay(|entry| {
            ledger.apply(entry);
            applied += 1;
            if applied.is_multiple_of(EVENTS_PER_UPDATE) {
                advance(EVENTS_PER_UPDATE);
            }
        });
        Replayed { name, ledger, has_history: snapshot.events() > 0, expandable: snapshot.expandable }
    }
}

/// Gives each snapshot its rank. Returns whether that had to be guessed from their order.
pub fn assign_ranks(snapshots: &mut [Replayed]) -> bool {
    let names: Vec<String> = snapshots.iter().map(|snapshot| snapshot.name.clone()).collect();
    let (ranks, is_guess) = match ranks(&names) {
        Ranks::Named(ranks) => (ranks, false),
        Ranks::None => (Vec::new(), false),
        Ranks::InOrder => ((0..).take(names.len()).collect(), true),
    };
    for (snapshot, rank) in snapshots.iter_mut().zip(ranks) {
        snapshot.ledger.processes[0].identity.rank = Some(rank);
    }
    is_guess
}

#[derive(Debug, PartialEq)]
enum Ranks {
    Named(Vec<u32>),
    InOrder,
    /// One process, perhaps at several times.
    None,
}

fn ranks(names: &[String]) -> Ranks {
    let numbers: Vec<Vec<(String, u32)>> = names.iter().map(|name| labelled_numbers(name)).collect();
    let all_differ = |ranks: &Vec<u32>| ranks.iter().collect::<BTreeSet<_>>().len() == names.len();
    let after_rank =
        |own: &Vec<(String, u32)>| Some(own.iter().rfind(|(label, _)| label.ends_with("rank"))?.1);
    if let Some(ranks) = numbers.iter().map(after_rank).collect::<Option<Vec<u32>>>() {
        return if all_differ(&ranks) { Ranks::Named(ranks) } else { Ranks::None };
    }
    if names.len() < 2 {
        return Ranks::None;
    }
    let mut guess = Ranks::InOrder;
    for (position, (label, _)) in numbers[0].iter().enumerate().rev() {
        let column: Option<Vec<u32>> = numbers.iter().map(|own| Some(own.get(position)?.1)).collect();
        let Some(column) = column.filter(all_differ) else { continue };
        if ["step", "iter", "epoch"].iter().any(|word| label.contains(word)) {
            guess = Ranks::None;
        } else if column.iter().all(|&rank| rank <= HIGHEST_UNLABELLED_RANK) {
            return Ranks::Named(column);
        }
    }
    guess
}

/// Each number in a name, with the word before it.
fn labelled_numbers(name: &str) -> Vec<(String, u32)> {
    let (mut numbers, mut label) = (Vec::new(), String::new());
    let class = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_alphabetic());
    for run in name.as_bytes().chunk_by(|one, next| class(one) == class(next)) {
        let text = String::from_utf8_lossy(run);
        match class(&run[0]) {
            (true, _) => numbers.push((std::mem::take(&mut label), text.parse().unwrap_or(u32::MAX))),
            (_, true) => label = text.to_ascii_lowercase(),
            _ => {}
        }
    }
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_come_from_names() {
        let of = |names: &[&str]| ranks(&names.iter().map(|&name| name.into()).collect::<Vec<_>>());
        assert_eq!(of(&["step9/rank_12.pickle", "step9/rank_3.pickle"]), Ranks::Named(vec![12, 3]));
        assert_eq!(of(&["run7/mem-1.pickle", "run7/mem-0.pickle"]), Ranks::Named(vec![1, 0]));
        assert_eq!(of(&["pid-40417.pickle", "pid-40418.pickle"]), Ranks::InOrder);
        assert_eq!(of(&["step10.pickle", "step20.pickle"]), Ranks::None);
        assert_eq!(of(&["rank0-a.pickle", "rank0-b.pickle"]), Ranks::None);
        assert_eq!(of(&["v2.pickle"]), Ranks::None);
    }
}
