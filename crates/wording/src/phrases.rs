//! Phrases that many findings use.

use vramscope_diagnose::Case;
use vramscope_ledger::{Process, Title};
use vramscope_report::Count;

const NAMES_SPELLED_OUT: usize = 4;
const RANKS_SPELLED_OUT: usize = 8;

pub fn role(case: &Case, process: &Process) -> String {
    match case.ledger.title_of(process) {
        Title::Main => "the main process".into(),
        Title::Launcher => "the launcher".into(),
        Title::Other(name) => name,
    }
}

/// Such as "ranks 1 and 2", or "5 loader workers".
pub fn who(case: &Case, processes: &[&Process]) -> String {
    let ranks: Option<Vec<u32>> = processes.iter().map(|process| case.ledger.rank_of(process)).collect();
    match (processes, ranks) {
        ([], _) => "no process".into(),
        ([process], _) => role(case, process),
        (_, Some(ranks)) if ranks.len() > RANKS_SPELLED_OUT => format!("{} ranks", ranks.len()),
        (_, Some(mut ranks)) => {
            ranks.sort();
            format!("ranks {}", listed(ranks.iter().map(u32::to_string)))
        }
        _ if processes.iter().all(|process| process.is_loader_worker()) => {
            format!("{} loader workers", processes.len())
        }
        _ if processes.len() > NAMES_SPELLED_OUT => format!("{} processes", processes.len()),
        _ if case.ledger.title_of(processes[0]) == case.ledger.title_of(processes[1]) => {
            format!("{} processes", processes.len())
        }
        _ => listed(processes.iter().map(|process| role(case, process))),
    }
}

/// " in rank 3", or nothing where the job has only one process that matters.
pub fn in_whom(case: &Case, processes: &[&Process]) -> String {
    if matches!(processes, [only] if case.ledger.title_of(only) == Title::Main) {
        String::new()
    } else {
        format!(" in {}", who(case, processes))
    }
}

/// "a", "a and b", "a, b and c".
pub fn listed(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// "1 step", "1,200 steps".
pub fn counted(count: u64, noun: &str) -> String {
    let ending = if count == 1 {
        ""
    } else if noun.ends_with('s') {
        "es"
    } else {
        "s"
    };
    format!("{} {noun}{ending}", Count(count))
}
