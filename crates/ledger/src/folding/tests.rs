//! Made-up jobs whose steps change at random moments give the same ledger, folded or not.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rmpv::Value;
use vramscope_recording::{Listed, Time};
use vramscope_wire::driver::Driver;
use vramscope_wire::{Alloc, Backward, Frame, Function, Space};

use super::*;

const FORWARD: (&str, &str) = ("/env/site-packages/torch/nn/modules/module.py", "_call_impl");
const LINES: u32 = 8;
const RESERVED: u64 = 1 << 34;

/// A statement. It names variables by number.
#[derive(Clone, Copy)]
enum Statement {
    Assign { variable: usize, line: u32, size: u64, space: Space },
    Delete(usize),
    Save(usize),
    Backward { accumulates: bool, retain_graph: bool },
    BackwardEnd,
}

#[derive(Default)]
struct Program {
    step: Vec<Statement>,
    next: usize,
    variables: [Option<u64>; 12],
    in_backward: bool,
}

struct Job {
    chance: TestRng,
    now: Time,
    programs: Vec<Program>,
    free_addresses: Vec<u64>,
    addresses: u64,
    neighbour: u64,
    folding: Folding,
    /// What only the plain ledger has had so far.
    batch: Vec<Entry>,
    folded: Ledger,
    plain: Ledger,
}

impl Job {
    fn new(seed: u8) -> Job {
        let chance = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let (now, programs, free_addresses, addresses, neighbour, folding, batch, folded, plain) =
            Default::default();
        let mut job = Job {
            chance,
            now,
            programs,
            free_addresses,
            addresses,
            neighbour,
            folding,
            batch,
            folded,
            plain,
        };
        (0..1 + u32::from(seed) % 2).for_each(|id| job.start_process(id));
        job
    }

    fn below(&mut self, bound: usize) -> usize {
        self.chance.next_u64() as usize % bound
    }

    fn add(&mut self, entry: Entry) {
        self.plain.apply(&entry);
        self.batch.push(entry);
        if self.batch.len() == 7 {
            self.folding.apply(&mut self.folded, &std::mem::take(&mut self.batch));
        }
    }

    fn event(&mut self, id: ProcessId, event: impl Into<Event>) {
        self.add(Entry::Event(self.now, id, event.into()));
    }

    /// Its odd lines call a model.
    fn start_process(&mut self, id: ProcessId) {
        self.add(Entry::record(self.now, Record::Process(Default::default())));
        for (function, (file, name)) in (1..).zip([("/job/train.py", "<module>"), FORWARD]) {
            self.event(id, Detail::Function(Function { id: function, file: file.into(), name: name.into() }));
        }
        for line in 1..=LINES {
            let (caller, function) = if line % 2 == 0 { (line - 1, 2) } else { (0, 1) };
            self.event(id, Detail::Frame(Frame { id: line, caller, function, line, instruction: 0 }));
        }
        self.event(
            id,
            Detail::Driver(Driver::Device { device: 0, uuid: "GPU-0".into(), total: 4 * RESERVED }),
        );
        let (thread, native) = Default::default();
        self.event(id, Detail::Driver(Driver::Context { id: 1, device: 0, stack: 0, thread, native }));
        self.event(id, Detail::Reserved { device: 0, bytes: RESERVED });
        let step = self.new_step();
        self.programs.push(Program { step, ..Program::default() });
    }

    fn statement(&mut self) -> Statement {
        let variable = self.below(12);
        match self.below(4) {
            0 => Statement::Delete(variable),
            1 => Statement::Save(variable),
            _ => Statement::Assign {
                variable,
                line: 1 + self.below(LINES as usize) as u32,
                size: [8, 512, 1 << 16, 1 << 20, 3 << 20][self.below(5)],
                space: [Space::Gpu(0), Space::Gpu(0), Space::Cpu, Space::Shared][self.below(4)],
            },
        }
    }

    fn new_step(&mut self) -> Vec<Statement> {
        let mut step = Vec::new();
        for _ in 0..1 + self.below(2) {
            step.extend((0..8).map(|_| self.statement()));
            step.push(Statement::Backward {
                accumulates: self.below(4) > 0,
                retain_graph: self.below(4) == 0,
            });
            step.extend((0..6).map(|_| self.statement()));
            step.push(Statement::BackwardEnd);
        }
        step
    }

    /// Addresses are reused in no order.
    fn address(&mut self) -> u64 {
        if self.free_addresses.len() < 4 {
            self.addresses += 1 << 24;
            return self.addresses;
        }
        let index = self.below(self.free_addresses.len());
        self.free_addresses.swap_remove(index)
    }

    fn assign(&mut self, id: ProcessId, variable: usize, value: Option<u64>) {
        if let Some(address) = std::mem::replace(&mut self.programs[id as usize].variables[variable], value) {
            self.event(id, Event::Free { address });
            self.free_addresses.push(address);
        }
    }

    fn run(&mut self, id: ProcessId, statement: Statement) {
        let Program { in_backward, variables, .. } = self.programs[id as usize];
        match statement {
            Statement::Assign { variable, line, size, space } => {
                let address = self.address();
                self.event(id, Event::Alloc(Alloc { address, size, stack: line, space, in_backward }));
                self.assign(id, variable, Some(address));
            }
            Statement::Delete(variable) => self.assign(id, variable, None),
            Statement::Save(variable) => {
                variables[variable].into_iter().for_each(|address| self.event(id, Event::Saved { address }))
            }
            Statement::Backward { accumulates, retain_graph } => {
                self.programs[id as usize].in_backward = true;
                self.event(
                    id,
                    Detail::Backward(Backward { stack: 1, accumulates, retain_graph, create_graph: false }),
                );
            }
            Statement::BackwardEnd => {
                self.programs[id as usize].in_backward = false;
                self.event(id, Detail::BackwardEnd);
            }
        }
    }

    fn sample(&mut self) {
        let listed = |id| Listed {
            pid: id,
            process: Some(id),
            bytes: Some(RESERVED + (1 << 29)),
            ..Listed::default()
        };
        let mut processes: Vec<Listed> = (0..self.programs.len() as u32).map(listed).collect();
        processes.push(Listed { pid: 99, bytes: Some(self.neighbour), ..Listed::default() });
        let used = processes.iter().map(|listed| listed.bytes).sum();
        self.add(Entry::record(self.now, Record::Sample(Sample { gpu: 0, used, processes })));
    }

    /// Usually runs the next statement of one of the programs.
    fn advance(&mut self) {
        self.now.0 += self.below(3) as u64;
        let id = self.below(self.programs.len()) as ProcessId;
        match self.below(12_000) {
            0 => self.programs[id as usize].step = self.new_step(),
            1 | 2 => {
                let extra = self.statement();
                self.run(id, extra);
            }
            // A leak.
            3 => self.programs[id as usize].variables[0] = None,
            4 => self.event(id, Detail::Mark("epoch".into())),
            5 => self.neighbour = (self.below(3) as u64) << 30,
            6 | 7 => self.compare(),
            8..200 => self.sample(),
            _ => {
                let program = &mut self.programs[id as usize];
                program.next = (program.next + 1) % program.step.len();
                let statement = program.step[program.next];
                if !matches!(statement, Statement::Backward { .. }) || !program.in_backward {
                    self.run(id, statement);
                }
            }
        }
    }

    fn compare(&mut self) {
        self.folding.apply(&mut self.folded, &std::mem::take(&mut self.batch));
        self.folding.catch_up(&mut self.folded);
        let [folded, plain] = [&self.folded, &self.plain].map(|ledger| {
            let mut leaves = Vec::new();
            list_leaves("", &rmpv::decode::read_value(&mut &ledger.checkpoint()[..]).unwrap(), &mut leaves);
            leaves.sort();
            leaves
        });
        let difference = folded.iter().zip(&plain).find(|(folded, plain)| folded != plain);
        assert_eq!((difference, folded.len()), (None, plain.len()));
        for (folded, plain) in self.folded.processes[0].heaps.iter().zip(&self.plain.processes[0].heaps) {
            let [folded, plain] = [folded, plain].map(|heap| &heap.phases.turns.0);
            let phase_at =
                |sequence| folded.iter().rfind(|turn| turn.start <= sequence).and_then(|turn| turn.phase);
            let named = plain.iter().filter(|turn| turn.phase.is_some()).step_by(7);
            named.for_each(|turn| assert!([None, turn.phase].contains(&phase_at(turn.start)), "{turn:?}"));
        }
    }
}

fn list_leaves(path: &str, value: &Value, leaves: &mut Vec<String>) {
    match value {
        _ if path.ends_with("/\"phases\"/\"turns\"") => (),
        Value::Map(fields) => {
            fields.iter().for_each(|(key, value)| list_leaves(&format!("{path}/{key}"), value, leaves))
        }
        Value::Array(items) => {
            (0..).zip(items).for_each(|(index, item)| list_leaves(&format!("{path}/{index}"), item, leaves))
        }
        // Where in its step a skipped bucket ended is not known, and nothing reads it.
        _ if path.contains("/\"series\"/") && path.ends_with("/3") => (),
        _ => leaves.push(format!("{path} = {value}")),
    }
}

#[test]
fn a_folded_ledger_equals_one_that_applied_every_event() {
    let skipped = (0..12).map(|seed| {
        println!("seed {seed}");
        let mut job = Job::new(seed);
        (0..20_000).for_each(|_| job.advance());
        // As if it were killed, which is usually in the middle of a step.
        job.add(Entry::record(job.now, Record::Exit(0)));
        job.compare();
        job.folding.skipped_steps()
    });
    let skipped: Vec<u64> = skipped.collect();
    assert!(skipped.iter().filter(|&&steps| steps > 100).count() > skipped.len() / 4, "{skipped:?}");
}

#[test]
fn a_block_that_lives_through_a_neighbours_peak_still_gets_its_role_there() {
    let assign = |variable, size| Statement::Assign { variable, line: 1, size, space: Space::Gpu(0) };
    for gap in 1..6 {
        let mut job = Job::new(1);
        for step in 0..600 {
            job.now.0 += 1;
            [Statement::Save(0), assign(0, 1 << 20)].into_iter().for_each(|statement| job.run(0, statement));
            if [0, 500, 500 + gap].contains(&step) {
                let peak = [assign(0, (10 + step) << 20), Statement::Delete(0)];
                peak.into_iter().for_each(|statement| job.run(1, statement));
            }
            job.run(0, Statement::Backward { accumulates: true, retain_graph: false });
            job.run(0, Statement::BackwardEnd);
        }
        job.compare();
        assert!(job.folding.skipped_steps() > 50);
    }
}
