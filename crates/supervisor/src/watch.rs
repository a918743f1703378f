//! Records a job that is already running, for a while.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Context;
use vramscope_attach::{Agent, Method, Refusal, Target};
use vramscope_ledger::Ledger;
use vramscope_monitor::process;
use vramscope_recording::Job;
use vramscope_wire::handshake::{self, Listener};
use vramscope_wire::task::{CENSUS, LEAVE, SEARCH};

use crate::destination::{self, Destination, Storage};
use crate::journal::Journal;
use crate::launch::{self, Installation};
use crate::members::Member;
use crate::recorder::Recorder;
use crate::say;
use crate::sources::Sources;

/// How often new descendants are looked for.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(1);
/// A census may wait two seconds for a backward pass.
const FOR_A_CENSUS: Duration = Duration::from_secs(3);
const TO_LEAVE: Duration = Duration::from_secs(1);

const UNKNOWABLE: &str = "memory from before the attach has a holder but no line, and \
    steps, peaks and times count from the attach";
const DRIVER_UNSEEN: &str = "an attach does not see the CUDA driver: NCCL's and other libraries' memory counts as \
    context or as unexplained, and tensors received by CUDA IPC are not seen. `vramscope run` sees both";

type Loading = JoinHandle<Result<Option<Method>, Refusal>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Process,
    Descendants,
}

pub struct Watch {
    target: Target,
    reach: Reach,
    installation: Installation,
    recorder: Recorder,
    destination: Option<Destination>,
    /// The processes that have handed over a ring.
    arrived: Arc<Mutex<HashSet<u32>>>,
    tried: HashSet<u32>,
    loading: Vec<(u32, Loading)>,
    searched: Instant,
    pub methods: BTreeSet<Method>,
    refusals: BTreeMap<u32, Refusal>,
}

/// The processes that have PyTorch, each after its parent.
pub fn candidates(target: &Target, reach: Reach) -> Vec<u32> {
    let mut pids = if reach == Reach::Process { vec![target.pid] } else { process::descendants(target.pid) };
    pids.retain(|&pid| vramscope_attach::has_torch(pid) == Some(true));
    pids
}

impl Watch {
    /// Returns once a process is being recorded. With no storage, no recording is kept.
    pub fn begin(target: Target, reach: Reach, storage: Option<&Storage>) -> anyhow::Result<Watch> {
        let (pid, installation) = (target.pid, Installation::find()?);
        anyhow::ensure!(!candidates(&target, reach).is_empty(), target.lacks_torch());
        let command: Vec<OsString> = process::command(pid).into_iter().flatten().map(Into::into).collect();
        let (job, run) = (crate::describe(&command, Job::default()), handshake::attach_run(pid));
        let rings = Listener::bind_for(&run, target.user).ok();
        let rings = rings.with_context(|| {
            format!("process {pid} is being watched by another attach: wait until that ends")
        })?;
        if let Some(folder) = storage.and_then(|storage| storage.folder) {
            destination::check(folder, &job, false)?.into_iter().for_each(say);
        }
        let (destination, writer) = storage.map(|storage| destination::create(storage, &job)).unzip();
        let mut journal = Journal::new(job, vramscope_wire::now(), writer);
        // Each process's own start says which files it may have loaded another text of.
        journal.sources = Sources::new(UNIX_EPOCH);
        let (arrived, tried, loading, methods, refusals) = Default::default();
        let mut watch = Watch {
            recorder: Recorder::new(journal, rings, &run, pid),
            destination: destination.flatten(),
            searched: Instant::now(),
            target,
            reach,
            installation,
            arrived,
            tried,
            loading,
            methods,
            refusals,
        };
        watch.search();
        // One that is stuck must not hold up the rest for long.
        let began = Instant::now();
        watch.until(|watch| watch.loading.is_empty() || watch.count() > 0 && began.elapsed() > FOR_A_CENSUS);
        if watch.count() == 0 {
            watch.destination.take().into_iter().for_each(Destination::discard);
            let refusal = watch.refusals.into_values().next();
            return Err(refusal.unwrap_or(Refusal::Gone(pid)).into());
        }
        // Growth counts from a process's first census, which it takes unasked.
        let arrived = watch.members().map(|(pid, _)| (pid, 0)).collect::<Vec<_>>();
        watch.await_censuses(&arrived);
        Ok(watch)
    }

    /// How many processes have joined.
    pub fn count(&self) -> usize {
        self.arrived.lock().map_or(0, |arrived| arrived.len())
    }

    fn members(&self) -> impl Iterator<Item = (u32, &Member)> {
        let members = self.recorder.members.by_pid.iter();
        members.filter(|(_, member)| member.ring.is_some()).map(|(&pid, member)| (pid, member))
    }

    pub fn has_ended(&self) -> bool {
        self.members().next().is_none() && !self.target.is_alive()
    }

    pub fn until(&mut self, is_done: impl Fn(&Watch) -> bool) {
        while !is_done(self) {
            self.turn();
        }
    }

    pub fn turn(&mut self) {
        self.recorder.turn();
        if let Ok(mut arrived) = self.arrived.lock() {
            arrived.extend(self.members().map(|(pid, _)| pid));
        }
        for (pid, loading) in self.loading.extract_if(.., |(_, loading)| loading.is_finished()) {
            match loading.join() {
                Ok(Ok(method)) => self.methods.extend(method),
                Ok(Err(Refusal::Gone(_))) | Err(_) => (),
                Ok(Err(refusal)) => _ = self.refusals.insert(pid, refusal),
            }
        }
        if self.reach == Reach::Descendants && self.searched.elapsed() >= BETWEEN_SEARCHES {
            self.search();
        }
    }

    fn search(&mut self) {
        for pid in candidates(&self.target, self.reach).into_iter().filter(|&pid| self.tried.insert(pid)) {
            // They answer in any order, and a parent has to be known before its children.
            self.recorder.members.expect(pid, &mut self.recorder.journal);
            let (library, arrived) = (self.installation.agent.clone(), self.arrived.clone());
            let loading = thread::spawn(move || {
                let agent = Agent { library: &library, private_folder: launch::private_folder };
                Target::find(pid)?.load(&agent, || arrived.lock().is_ok_and(|arrived| arrived.contains(&pid)))
            });
            self.loading.push((pid, loading));
        }
        self.searched = Instant::now();
    }

    /// Has each process say what holds its memory now.
    pub fn take_census(&mut self) {
        let before: Vec<(u32, u64)> = self.censuses().collect();
        before.iter().for_each(|&(pid, _)| self.recorder.members.request(pid, CENSUS | SEARCH));
        self.await_censuses(&before);
    }

    /// Each pid, and how many it has taken.
    fn censuses(&self) -> impl Iterator<Item = (u32, u64)> {
        let processes = &self.recorder.journal.ledger.processes;
        self.members().map(|(pid, member)| (pid, processes[member.id as usize].census.count))
    }

    fn await_censuses(&mut self, before: &[(u32, u64)]) {
        let deadline = Instant::now() + FOR_A_CENSUS;
        self.until(|watch| {
            Instant::now() >= deadline || !watch.censuses().any(|count| before.contains(&count))
        });
    }

    /// A process that misses this, or whose `attach` is killed, leaves once it finds that nobody listens.
    pub fn end(mut self) -> (Ledger, Option<Destination>) {
        self.reach = Reach::Process;
        let deadline = Instant::now() + TO_LEAVE;
        self.until(|watch| {
            let stays = |(_, member): &(u32, &Member)| {
                member.ring.as_ref().is_some_and(|ring| ring.exited_at().is_none())
            };
            let staying =
                watch.members().filter(stays).inspect(|&(pid, _)| watch.recorder.members.request(pid, LEAVE));
            staying.count() == 0 || Instant::now() >= deadline
        });
        let unanswered = self.recorder.members.by_pid.iter().filter(|(pid, member)| {
            member.ring.is_none() && self.tried.contains(pid) && !self.refusals.contains_key(pid)
        });
        let unanswered =
            unanswered.map(|(pid, _)| format!("process {pid} had not answered when the watch ended"));
        let mut processes = self.recorder.journal.ledger.processes.iter();
        let uses_gpu = processes.any(|process| !process.driver.contexts.is_empty());
        let refusals = self.refusals.values().map(|refusal| format!("left out: {refusal}"));
        let limits = [UNKNOWABLE].into_iter().chain(uses_gpu.then_some(DRIVER_UNSEEN)).map(String::from);
        let notices = limits.chain(refusals).chain(unanswered).collect();
        (self.recorder.finish(notices), self.destination)
    }
}
