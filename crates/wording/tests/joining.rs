//! Joins ledgers of a made-up job whose ranks take a step a second.

use vramscope_ledger::Ledger;
use vramscope_ledger::nodes::{Layout, check};
use vramscope_recording::{Entry, Job, Process, Record, Time};
use vramscope_wire::{Alloc, Backward, Detail, Event, Frame, Function, Identity, Space};
use vramscope_wording::summary::{gaps, of_job};

const SECOND: u64 = 10_000;

struct Node {
    job: Job,
    rank: u32,
    /// When training begins, in its own seconds.
    begins: u64,
    uses_ddp: bool,
}

/// Node `number` of four, which starts when its own clock says `started`.
fn node(number: u32, started: u64) -> Node {
    let job = Job {
        command: vec!["torchrun".into(), format!("--node-rank={number}"), "t.py".into()],
        host: format!("h{number}"),
        started_unix_micros: started * 1_000_000,
        shared_id: Some("4 nodes".into()),
        node: Some(number),
        nodes: Some(4),
        ..Job::default()
    };
    Node { job, rank: number, begins: 0, uses_ddp: true }
}

fn ledger(Node { job, rank, begins, uses_ddp }: Node) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.apply(&Entry::record(Time(0), Record::Job(job)));
    ledger.apply(&Entry::record(Time(0), Record::Process(Process { pid: Some(7), ..Process::default() })));
    let mut at = |second: u64, event: Event| ledger.apply(&Entry::Event(Time(second * SECOND), 0, event));
    let name = if uses_ddp { "_ddp_init_helper" } else { "f" }.into();
    at(0, Detail::Identity(Identity { rank: Some(rank), world_size: Some(4), ..Identity::default() }).into());
    at(0, Detail::Function(Function { id: 0, file: "torch/nn/parallel/distributed.py".into(), name }).into());
    at(0, Detail::Frame(Frame { id: 1, caller: 0, function: 0, line: 1, instruction: 0 }).into());
    for step in 0..500 {
        let alloc = Alloc { address: 1, size: 512, stack: 1, space: Space::Cpu, in_backward: false };
        at(begins + step, Event::Alloc(alloc));
        at(begins + step, Detail::Backward(Backward::default()).into());
    }
    ledger.apply(&Entry::record(ledger.now, Record::End(0)));
    ledger
}

#[test]
fn missing_and_late_nodes_are_named() {
    let waiting = |number| ledger(Node { begins: 90, ..node(number, 1000) });
    let ledgers = [waiting(0), waiting(1), ledger(node(3, 1090))];
    assert_eq!(check(&ledgers), Ok(None));
    assert_eq!(
        gaps(&ledgers),
        [
            "missing from the recording, and so from this verdict: node 2 of 4, with rank 2",
            "node 3 (h3) started 90 s late"
        ]
    );
    let report = of_job(&Layout::of(&ledgers), &ledgers);
    assert_eq!(
        report.devices.iter().map(|device| device.peak.seconds.unwrap()).collect::<Vec<_>>(),
        [90.0; 3]
    );
}

#[test]
fn a_wrong_clock_is_corrected_only_by_steps_that_are_taken_together() {
    let ledgers = [ledger(node(0, 1000)), ledger(node(1, 1120))];
    assert_eq!(Layout::of(&ledgers).offset(1), 0.0);
    assert!(gaps(&ledgers)[1].starts_with("node 1's clock is 120.0 s ahead of node 0's"));
    let apart =
        [0, 1].map(|number| ledger(Node { uses_ddp: false, ..node(number, 1000 + 120 * u64::from(number)) }));
    assert_eq!(Layout::of(&apart).offset(1), 120.0);
}

#[test]
fn different_jobs_are_refused() {
    let refusal = |other: Node| check(&[ledger(node(0, 1000)), ledger(other)]).unwrap_err().to_string();
    assert!(refusal(node(0, 1000)).contains("two of them are node 0"));
    assert!(refusal(node(1, 2000)).contains("did not run at the same time"));
    let mut other = node(1, 1000);
    other.job.shared_id = Some("job b".into());
    assert!(refusal(other).contains("another of \"job b\""));
}

#[test]
fn a_doubtful_join_is_not_silent() {
    let mut other = node(1, 1000);
    other.job.command.push("--lr=3".into());
    assert!(check(&[ledger(node(0, 1000)), ledger(other)]).unwrap().unwrap().contains("commands differ"));
    let unnamed = |number, rank| {
        let node = node(number, 1000);
        ledger(Node {
            job: Job { shared_id: None, node: None, nodes: None, ..node.job.clone() },
            rank,
            ..node
        })
    };
    assert!(check(&[unnamed(0, 0), unnamed(1, 1)]).unwrap().unwrap().contains("taken for one job"));
    assert!(check(&[unnamed(0, 0), unnamed(1, 0)]).unwrap_err().to_string().contains("have a rank 0"));
}
