//! Asks NVML for each GPU's true figures, on a thread of its own, since the driver can be slow to answer.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use vramscope_monitor::{Gpu, Gpus};
use vramscope_recording::{ProcessId, Record, Sample, Time};
use vramscope_report::Device;

use crate::journal::Journal;
use crate::members::Members;
use crate::pids::Pids;
use crate::wakeup::Wakeup;

const INTERVAL: Duration = Duration::from_millis(50);
/// While the job leaves the driver alone, only other processes can change the figures.
const SETTLED_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_millis(2500);
/// An unchanged sample is recorded this often, to show that nothing changed.
const REPEAT_SECONDS: f64 = 0.25;
const START_PATIENCE: Duration = Duration::from_secs(5);

type Round = (Vec<(u32, vramscope_monitor::Sample)>, Duration);

pub struct Sampler {
    /// Asks for a round, and says whether its answer should end the supervisor's sleep.
    ask: Sender<bool>,
    answers: Receiver<Round>,
    /// While a round is under way: the driver calls that had been made before it.
    asked_at: Option<Vec<(ProcessId, u64)>>,
    /// The driver calls before the last good round.
    sampled_at: Vec<(ProcessId, u64)>,
    answered: Instant,
    cost: Duration,
    recorded: HashMap<u32, (Time, Sample)>,
    pids: Pids,
}

impl Sampler {
    /// Fails with the reason why there is no NVML.
    pub fn start(journal: &mut Journal, wakeup: Wakeup) -> Result<Sampler, String> {
        let ((ask, asked), (answer, answers), (open, opened)) = (channel(), channel(), channel());
        std::thread::spawn(move || {
            let gpus = Gpus::open();
            let _ = open.send(gpus.as_ref().map(|gpus| gpus.devices().to_vec()).map_err(ToString::to_string));
            while let (Ok(gpus), Ok(is_urgent)) = (&gpus, asked.recv()) {
                let began = Instant::now();
                let samples = gpus.devices().iter().map(|gpu| (gpu.index, gpus.sample(gpu.index))).collect();
                let _ = answer.send((samples, began.elapsed()));
                if is_urgent {
                    wakeup.wake();
                }
            }
        });
        for Gpu { index, uuid, name, total_bytes } in
            opened.recv_timeout(START_PATIENCE).map_err(|_| "NVML does not answer")??
        {
            journal.record(Record::Gpu(vramscope_recording::Gpu {
                index,
                uuid,
                name: Some(name),
                total: total_bytes,
            }));
        }
        let (sampled_at, cost, recorded, pids) = Default::default();
        let _ = ask.send(true);
        Ok(Sampler {
            ask,
            answers,
            asked_at: Some(Vec::new()),
            sampled_at,
            answered: Instant::now(),
            cost,
            recorded,
            pids,
        })
    }

    /// A finished round. Take it before draining, and give it to `advance` afterwards.
    pub fn answer(&self) -> Option<Round> {
        self.answers.try_recv().ok()
    }

    /// A round counts only if no process was in the driver from before it until after the drain. Then
    /// NVML and the ledger describe the same moment.
    pub fn advance(
        &mut self,
        round: Option<Round>,
        is_settled: bool,
        members: &Members,
        journal: &mut Journal,
    ) {
        let calls = members.driver_calls();
        if let Some((samples, cost)) = round {
            (self.answered, self.cost) = (Instant::now(), cost.min(INTERVAL));
            samples.iter().for_each(|(gpu, sample)| self.pids.note(*gpu, sample, journal.ledger.now));
            if let Some(asked_at) = self.asked_at.take().filter(|asked_at| calls.as_ref() == Some(asked_at)) {
                self.sampled_at = asked_at;
                samples.into_iter().for_each(|(gpu, sample)| self.record(gpu, &sample, journal));
            }
        }
        let Some(calls) = calls.filter(|_| self.asked_at.is_none()) else { return };
        let pause = if calls != self.sampled_at {
            self.cost * 4
        } else if is_settled {
            (self.cost * 800).clamp(SETTLED_INTERVAL, LONGEST_INTERVAL)
        } else {
            INTERVAL.max(self.cost * 50)
        };
        if self.answered.elapsed() >= pause && self.ask.send(!is_settled).is_ok() {
            self.asked_at = Some(calls);
        }
    }

    fn record(&mut self, gpu: u32, sample: &vramscope_monitor::Sample, journal: &mut Journal) {
        let Some(mut processes) = self.pids.identify(gpu, sample, &journal.ledger) else { return };
        // On a MIG card, the job's GPU is the instances that it is on.
        let ours: Vec<u32> =
            processes.iter().filter(|listed| listed.process.is_some()).map(|listed| listed.pid).collect();
        let own_instances = sample.on_instances_of(&ours);
        if let Some(own) = &own_instances {
            processes.retain(|listed| own.processes.iter().any(|process| process.pid == listed.pid));
            resize(gpu, own, journal);
        } else if sample.instances.len() > 1 {
            processes.clear();
        }
        let is_others_card = own_instances.is_none() && sample.instances.len() > 1;
        let used = own_instances.as_ref().unwrap_or(sample).used_bytes.filter(|_| !is_others_card);
        let (sample, now) = (Sample { gpu, used, processes }, journal.time(vramscope_wire::now()));
        let in_use = !ours.is_empty();
        let is_old_news = |(then, last): &(Time, Sample)| {
            *last == sample && (!in_use || now.seconds_since(*then) < REPEAT_SECONDS)
        };
        if !self.recorded.get(&gpu).is_some_and(is_old_news) {
            self.recorded.insert(gpu, (now, sample.clone()));
            journal.record(Record::Sample(sample));
        }
    }
}

/// Gives a MIG card the size of the job's instances: the most of them that it has used at once.
fn resize(index: u32, instances: &vramscope_monitor::Sample, journal: &mut Journal) {
    const SUFFIX: &str = ", the job's MIG instances";
    let total = instances.used_bytes.zip(instances.free_bytes).map(|(used, free)| used + free);
    let Some(card) = journal.ledger.devices.iter().find(|card| card.device == Device::Gpu(index)) else {
        return;
    };
    let (name, uuid) = (card.name.as_deref().unwrap_or_default(), card.uuid.clone().unwrap_or_default());
    if !name.ends_with(SUFFIX) || total > card.total {
        let name = Some(format!("{}{SUFFIX}", name.trim_end_matches(SUFFIX)));
        journal.record(Record::Gpu(vramscope_recording::Gpu { index, uuid, name, total }));
    }
}
