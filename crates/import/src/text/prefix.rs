//! What launchers, loggers and mail programs put before a line. Prefixes stack in any order.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};
use vramscope_libraries::{Library, sglang, vllm};

use crate::text::time;

const MOST_PREFIXES: usize = 12;

/// Who wrote a line and when, as far as its prefixes say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Writer {
    /// The same for all lines of one process, and 0 where nothing tells processes apart.
    pub id: u64,
    pub rank: Option<u32>,
    pub engine: Option<&'static Library>,
    pub seconds: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Tells {
    Nothing,
    Time,
    /// SGLang's has the time, and may have ranks. Only the first line of a message has it.
    Sglang,
    /// vLLM's has a level, a date without its year, and a place in its source.
    Vllm,
    Writer,
    /// The last number in it is a rank within one node, or a task that may start several ranks.
    LocalRank,
    /// The last number in it is the rank.
    Rank,
}

const PREFIXES: [(Tells, &str); 16] = [
    // Quoting, a box, and pytest's margin.
    (Tells::Nothing, r">+|│|E   "),
    (Tells::Rank, r"\[(?i:rank) ?[0-9]+\]:?"),
    // mpirun --tag-output, and Horovod.
    (Tells::Rank, r"\[(?:[0-9]+,)?[0-9]+\] ?<std(?:out|err)>:"),
    // torchrun --tee.
    (Tells::LocalRank, r"\[[A-Za-z][A-Za-z0-9_.:-]*[0-9]\]:"),
    // srun -l.
    (Tells::LocalRank, r"[0-9]{1,5}:(?: |$)"),
    // Ray and vLLM.
    (Tells::Writer, r"\([^()]{0,80}pid=[0-9]+[^()]{0,80}\)"),
    // pdsh, kubectl --prefix and docker compose.
    (Tells::Writer, r"[a-z0-9][a-z0-9_.-]*[0-9]:(?: |$)"),
    (Tells::Writer, r"\[pod/[^\]]*\]"),
    (Tells::Writer, r"[a-z][A-Za-z0-9_.-]*[-_][0-9]+ +\|(?: |$)"),
    (Tells::Sglang, r"\[[0-9-]{10} [0-9:.]{8,}(?: [A-Z_]{2,}[0-9]+)+\]"),
    (
        Tells::Time,
        r"\[?[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}[T ][0-9:]{8}(?:[.,][0-9]+)?(?:Z|[+-][0-9:]{4,5})?\]?:?",
    ),
    (Tells::Nothing, r"std(?:out|err) [FP](?: |$)"),
    (Tells::Vllm, r"(?:ERROR|WARNING|INFO|CRITICAL) [0-9-]{5} [0-9:.]{8,} \[?[^ \]]*\]"),
    (Tells::Nothing, r"[EWIF][0-9]{4} [0-9:.]{8,} +[0-9]+ [^ \]]*\]"),
    (Tells::Nothing, r"\| (?:ERROR|WARNING|INFO) +\| [^ ]+ [|-]"),
    (Tells::Nothing, r"(?:- [^ ]+ )?- (?:ERROR|WARNING|INFO) -|\[(?:ERROR|WARNING|INFO)\]"),
];

/// Splits a line into its writer and its own text.
pub(super) fn split(mut line: &str) -> (Writer, &str) {
    static ANY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new_many(&PREFIXES.map(|(_, pattern)| pattern)).expect("valid patterns"));
    let mut writer = Writer::default();
    for _ in 0..MOST_PREFIXES {
        let rest = line.trim_start();
        let Some(found) = ANY.find(Input::new(rest).anchored(Anchored::Yes)) else { break };
        let (prefix, text) = rest.split_at(found.end());
        line = if prefix.ends_with(' ') { text } else { text.strip_prefix(' ').unwrap_or(text) };
        let tells = PREFIXES[found.pattern()].0;
        if matches!(tells, Tells::Writer | Tells::LocalRank | Tells::Rank) {
            let mut hasher = DefaultHasher::new();
            (writer.id, prefix.trim_end()).hash(&mut hasher);
            writer.id = hasher.finish();
        }
        writer.rank = match tells {
            Tells::Rank => last_number(prefix),
            Tells::LocalRank => writer.rank.or(last_number(prefix)),
            Tells::Writer => {
                regex!(r"rank=[0-9]+").find(prefix).map_or(writer.rank, |rank| last_number(rank.as_str()))
            }
            Tells::Nothing | Tells::Time | Tells::Sglang | Tells::Vllm => writer.rank,
        };
        match tells {
            Tells::Time => writer.seconds = time::find(prefix),
            Tells::Sglang => writer.engine = Some(&sglang::LIBRARY),
            Tells::Vllm => writer.engine = Some(&vllm::LIBRARY),
            Tells::Writer if regex!(r"^\((?:Vllm|EngineCore|Worker_[A-Z]P)").is_match(prefix) => {
                writer.engine = Some(&vllm::LIBRARY)
            }
            _ => (),
        }
    }
    (writer, line)
}

fn last_number(text: &str) -> Option<u32> {
    text.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacked_prefixes_leave_the_text_and_the_global_rank() {
        for (prefix, rank) in [
            ("", None),
            ("> > ", None),
            (" 1: [default2]:[rank10]: ", Some(10)),
            ("[node07:1]:", Some(1)),
            ("[1,5]<stderr>:", Some(5)),
            ("(VllmWorker rank=3 pid=1090) ERROR 06-05 06:18:13 [worker.py:470] ", Some(3)),
            ("2031-01-02T03:04:05.678901234Z stderr F [rank4]: ", Some(4)),
            ("10.0.0.7: trainer-1  | ", None),
        ] {
            let line = format!("{prefix}  File \"a.py\"");
            let (writer, text) = split(&line);
            assert_eq!((writer.rank, text.trim_start()), (rank, "File \"a.py\""), "{prefix}");
        }
    }
}
