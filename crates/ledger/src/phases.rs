//! The phases that a process takes turns at, and what each finds left on the device by the others.
//!
//! A heap's allocations are cut into spans wherever the kind of call changes, or gradients are turned on or off.
//! A span is classified as it ends, since only then is it known whether it ran a model or built a graph.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use vramscope_libraries::Purpose;
use vramscope_terms::Role;
use vramscope_wire::StackId;

use crate::turns::Turns;
use crate::{Account, Block, Code, LatestCall, Process, Routine, Site, Stack, Turn};

/// A job that puts a counter in its marks has no end of names. Past this many phases, new names are ignored.
const PHASES_KEPT: usize = 16;
/// A job that leaks sets a record in every step. Its blocks are listed again once the peak is higher by one part in this.
const NOTABLE_RISE: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// Building, loading or moving a model.
    #[default]
    Setup,
    Train,
    /// Running a model and building no graph, outside any library's loop that would say what for.
    Inference,
    Generate,
    Evaluate,
    Save,
}

impl Activity {
    fn name(self) -> &'static str {
        match self {
            Activity::Setup => "setup",
            Activity::Train => "train",
            Activity::Inference => "inference",
            Activity::Generate => "generate",
            Activity::Evaluate => "evaluate",
            Activity::Save => "save",
        }
    }

    pub fn is_inference(self) -> bool {
        matches!(self, Activity::Inference | Activity::Generate | Activity::Evaluate)
    }

    /// Whether its own work has no use for a tensor of this role that was there before it began.
    fn ignores(self, role: Role) -> bool {
        match role {
            Role::Gradient | Role::Communication => self.is_inference() || self == Activity::Save,
            Role::OptimizerState => self.is_inference(),
            _ => false,
        }
    }
}

/// What a stack says about the phase of its allocations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Hint {
    Shows(Activity),
    /// It depends on whether gradients are on.
    GradMode,
    /// PyTorch turns gradients off here in any phase.
    #[default]
    Nothing,
}

impl Hint {
    pub(crate) fn of(code: &Code, stack: Stack, routine: Option<Routine>) -> Hint {
        let through = |purpose| code.passes_through(stack, purpose);
        let communicates = code.places(stack).next().is_some_and(|innermost| {
            innermost.is_for(Purpose::Distributed) || innermost.is_for(Purpose::Ddp)
        });
        Hint::Shows(match routine {
            Some(Routine::Backward | Routine::OptimizerStep) => Activity::Train,
            _ if through(Purpose::Save) => Activity::Save,
            _ if through(Purpose::Generation) => Activity::Generate,
            _ if through(Purpose::Evaluation) => Activity::Evaluate,
            Some(Routine::Build | Routine::Load) => Activity::Setup,
            _ if through(Purpose::CompiledTraining) => Activity::Train,
            _ if communicates || through(Purpose::Autograd) || through(Purpose::ActivationCheckpointing) => {
                return Hint::Nothing;
            }
            _ => return Hint::GradMode,
        })
    }
}

/// All the spans of one name, as of the fullest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Phase {
    pub name: String,
    pub activity: Activity,
    pub peak: u64,
    /// The gradients, optimizer state and DDP buckets that were there at its peak, and that work of its kind has no
    /// use for. The user's own code may still read them.
    pub unused: Vec<Account>,
    /// The heap's sites that allocated in it.
    pub sites: BTreeSet<u32>,
    /// At a failure in inference: the peak that it was heading for, as an earlier turn from the same line ran.
    pub projected_peak: Option<u64>,
    /// When each weight that was there at its peak was born, and its size.
    pub(crate) weights: Vec<(u64, u64)>,
    /// Indices among the process's modules.
    pub(crate) modules_called: FxHashSet<u32>,
    /// The peak at which `unused` and `weights` were listed.
    listed_at: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum Mode {
    Known(Activity),
    #[default]
    Gradients,
    NoGradients,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Span {
    mode: Mode,
    /// The ledger's sequence number at its start.
    start: u64,
    first_origin: StackId,
    /// What was live before it.
    base: u64,
    /// The number of the first call of a model in it.
    first_call: Option<u64>,
    has_graph: bool,
    peak: u64,
    modules_called: FxHashSet<u32>,
    sites: Vec<u32>,
    /// Lasting blocks from before its start that have been freed since its peak.
    freed: Vec<Block>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Phases {
    /// In the order of their first turns.
    all: Vec<Phase>,
    open: Span,
    /// That of the latest span that showed one. A span that shows none continues it.
    activity: Activity,
    /// The latest mark. It names the activity that follows it, and ends with that.
    mark: Option<(String, Option<Activity>)>,
    /// Where spans of inference have begun, since a rollout makes its cache before it calls its model. Each has the
    /// most that its latest span took and gave back.
    starts_of_inference: FxHashMap<StackId, u64>,
    /// What was live after the latest allocation or free.
    level: u64,
    /// The latest call of a model that had gradients on.
    call_with_gradients: Option<u64>,
    pub(crate) turns: Turns,
    /// By site: the start of the latest span that lists it.
    listed_in: Vec<Option<u64>>,
    /// By index among the process's modules.
    pub(crate) latest_calls: Vec<Option<LatestCall>>,
}

/// The entry at this index, after the list has been lengthened to hold it.
#[inline]
fn slot<T: Default>(list: &mut Vec<T>, index: u32) -> &mut T {
    let index = index as usize;
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

fn is_lasting(role: Role) -> bool {
    matches!(role, Role::Parameter | Role::Gradient | Role::OptimizerState | Role::Communication)
}

impl Phases {
    #[inline]
    pub(crate) fn note_level(&mut self, live: u64) {
        self.level = live;
        if live > self.open.peak {
            self.open.peak = live;
            self.open.freed.clear();
        }
    }

    #[inline]
    pub(crate) fn note_free(&mut self, block: &Block) {
        self.level = self.level.saturating_sub(block.size);
        if block.born < self.open.start && is_lasting(block.role) && self.open.peak > 0 {
            self.open.freed.push(*block);
        }
    }

    #[inline]
    pub(crate) fn note_save(&mut self) {
        self.open.has_graph = true;
    }

    /// What the open span shows by itself.
    fn shown(&self) -> Option<Activity> {
        let Span { mode, first_call, has_graph, first_origin, .. } = self.open;
        match mode {
            Mode::Known(activity) => Some(activity),
            Mode::Gradients if has_graph => Some(Activity::Train),
            _ if first_call.is_some() => Some(Activity::Inference),
            Mode::NoGradients if self.starts_of_inference.contains_key(&first_origin) => {
                Some(Activity::Inference)
            }
            _ => None,
        }
    }

    /// The open span's name and activity.
    fn current(&self) -> (&str, Activity) {
        let activity = self.shown().unwrap_or(self.activity);
        let has_room = |name: &str| self.all.len() < PHASES_KEPT || self.all.iter().any(|it| it.name == name);
        match &self.mark {
            Some((name, named)) if named.is_none_or(|named| named == activity) && has_room(name) => {
                (name, activity)
            }
            _ => (activity.name(), activity),
        }
    }

    /// Adds the open span to its phase, and opens `next`.
    fn close<'a>(&mut self, next: Span, live: impl Iterator<Item = &'a Block>, sites: &[Site], code: &Code) {
        let (shown, (name, activity)) = (self.shown(), self.current());
        let known = self.all.iter().position(|phase| phase.name == name);
        let new = known.is_none().then(|| Phase { name: name.into(), ..Phase::default() });
        let span = std::mem::replace(&mut self.open, Span { base: self.level, ..next });
        if span.peak == 0 {
            return;
        }
        self.activity = activity;
        if let Some(shown) = shown {
            self.mark.take_if(|(_, named)| *named.get_or_insert(shown) != shown);
        }
        if span.mode != Mode::Gradients && span.first_call.is_some() && activity.is_inference() {
            let taken = span.peak.saturating_sub(span.base.max(self.level));
            self.starts_of_inference.insert(span.first_origin, taken);
        }
        let index = known.unwrap_or(self.all.len());
        self.all.extend(new);
        self.turns.begin(span.start, index);
        let phase = &mut self.all[index];
        phase.sites.extend(span.sites);
        phase.modules_called.extend(span.modules_called);
        phase.peak = phase.peak.max(span.peak);
        if span.peak > phase.listed_at + phase.listed_at / NOTABLE_RISE && activity != Activity::Setup {
            let earlier = live.filter(|block| block.born < span.start).copied().chain(span.freed);
            (phase.activity, phase.listed_at) = (activity, span.peak);
            phase.list(earlier, sites, code);
        }
    }
}

impl Phase {
    /// `earlier` are the blocks that it found there.
    fn list(&mut self, earlier: impl Iterator<Item = Block>, sites: &[Site], code: &Code) {
        let mut unused = BTreeMap::<(u32, Role), u64>::new();
        self.weights.clear();
        for block in earlier {
            if block.role == Role::Parameter {
                self.weights.push((block.born, block.size));
            } else if self.activity.ignores(block.role) {
                *unused.entry((block.site, block.role)).or_default() += block.size;
            }
        }
        // FSDP's buffers hold the weights that a model runs on.
        unused.retain(|&(site, role), _| {
            role != Role::Communication || code.passes_through(sites[site as usize].stack, Purpose::Ddp)
        });
        self.unused = unused.into_iter().map(|((site, role), bytes)| Account { site, role, bytes }).collect();
    }
}

impl Process {
    /// The phases of the heap of this index so far, in the order of their first turns, and those turns.
    pub fn phases(&self, heap: usize, code: &Code) -> (Vec<Phase>, Vec<Turn>) {
        let mut phases = self.heaps[heap].phases.clone();
        let live = self.blocks.values().filter(|block| usize::from(block.heap) == heap);
        phases.close(Span::default(), live, &self.heaps[heap].sites, code);
        // With no work of a known kind to follow, it was not setting up for any.
        if let [only] = &mut phases.all[..]
            && only.name == Activity::Setup.name()
        {
            only.name = "other".into();
        }
        // What `autograd.grad` returns is the program's to use, in any phase.
        if !self.backward_sites.values().any(|pass| pass.accumulates) {
            phases.all.iter_mut().for_each(|phase| phase.unused.retain(|it| it.role != Role::Gradient));
        }
        (phases.all, phases.turns.0)
    }

    /// The phase that the heap is in, with what lies unused at this moment.
    pub(crate) fn phase_now(&self, heap: usize, code: &Code) -> Phase {
        let (phases, sites) = (&self.heaps[heap].phases, &self.heaps[heap].sites);
        let (name, activity) = phases.current();
        let mut phase = Phase { name: name.into(), activity, peak: phases.open.peak, ..Phase::default() };
        let is_earlier = |block: &&Block| usize::from(block.heap) == heap && block.born < phases.open.start;
        phase.list(self.blocks.values().filter(is_earlier).copied(), sites, code);
        let taken =
            phases.starts_of_inference.get(&phases.open.first_origin).filter(|_| activity.is_inference());
        let known = phases.all.iter().filter(|known| known.name == name).flat_map(|known| &known.sites);
        Phase {
            weights: Vec::new(),
            sites: known.chain(&phases.open.sites).copied().collect(),
            projected_peak: taken.map(|taken| phases.open.base + taken),
            ..phase
        }
    }

    /// Opens a new span if this request is of another kind than those before it.
    #[inline(always)]
    pub(crate) fn follow_phase(&mut self, heap: usize, request: Request, code: &Code, now: u64) {
        let Request { origin, site, hint, call } = request;
        let phases = &mut self.heaps[heap].phases;
        let mode = match hint {
            Hint::Shows(activity) => Mode::Known(activity),
            // A model in training may run a part of itself without gradients.
            _ if call.is_some() && call == phases.call_with_gradients => Mode::Gradients,
            Hint::Nothing => phases.open.mode,
            Hint::GradMode => match self.operations.get(origin).map(|operation| operation.grad_enabled) {
                Some(true) => {
                    phases.call_with_gradients = call;
                    if call.is_some() && call == phases.open.first_call {
                        phases.open.mode = Mode::Gradients;
                    }
                    Mode::Gradients
                }
                Some(false) => Mode::NoGradients,
                // A small block does not say, but a model's call is no part of setting up or of saving.
                None if call.is_some() && phases.open.mode != Mode::NoGradients => Mode::Gradients,
                None => phases.open.mode,
            },
        };
        // A single layer saves only its input, which it does before it allocates.
        phases.open.has_graph |= matches!(mode, Mode::Known(Activity::Train));
        let ends_setup = call.is_some() && phases.activity == Activity::Setup && phases.shown().is_none();
        if mode != phases.open.mode || (ends_setup && matches!(mode, Mode::Gradients)) {
            self.close_span(heap, Span { mode, start: now, first_origin: origin, ..Span::default() }, code);
        }
        let Phases { open, listed_in, latest_calls, .. } = &mut self.heaps[heap].phases;
        open.first_call = open.first_call.or(call);
        let module = call.and_then(|_| self.operations.module_of(origin));
        open.modules_called.extend(module);
        let Some(site) = site else { return };
        if slot(listed_in, site).replace(open.start) != Some(open.start) {
            open.sites.push(site);
        }
        if let Some(module) = module {
            let with_gradients = matches!(mode, Mode::Gradients | Mode::Known(Activity::Train));
            *slot(latest_calls, module) = Some(LatestCall {
                sequence: now,
                site,
                backwards: self.backwards,
                with_gradients,
                follows_a_save: open.has_graph,
            });
        }
    }

    #[cold]
    fn close_span(&mut self, index: usize, next: Span, code: &Code) {
        let heap = &mut self.heaps[index];
        let live = self.blocks.values().filter(|block| usize::from(block.heap) == index);
        heap.phases.close(next, live, &heap.sites, code);
    }

    /// Ends each heap's open span, at a mark or at the process's end.
    pub(crate) fn close_spans(&mut self, mark: Option<&str>, code: &Code, now: u64) {
        for heap in 0..self.heaps.len() {
            self.close_span(heap, Span { start: now, ..Span::default() }, code);
            self.heaps[heap].phases.mark = mark.map(|name| (name.into(), None));
        }
    }
}

/// A request for memory, whether or not it was granted.
pub(crate) struct Request {
    pub origin: StackId,
    /// Absent if it was refused.
    pub site: Option<u32>,
    pub hint: Hint,
    /// The number of the call of a model that it is in.
    pub call: Option<u64>,
}
