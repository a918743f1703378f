//! The lines of source that a finding points at, and what happens on each.

use vramscope_ledger::{Place, Process, Stack};
use vramscope_libraries::Cure;
use vramscope_source::Node;

use crate::case::Case;

#[derive(Clone)]
pub struct Line<'a> {
    pub place: Place<'a>,
    /// The first column that is meant, and the one after the last. Absent where it is the whole line.
    pub columns: Option<(u32, u32)>,
    pub labels: Vec<Label<'a>>,
}

#[derive(Clone, Copy)]
pub enum Label<'a> {
    /// It only leads to the other lines.
    Caller,

    /// `blocks` is their number and shape, where all are alike.
    Leaks {
        bytes: u64,
        blocks: Option<(u64, &'a str)>,
        in_backward: bool,
    },
    Kept,
    MayBeKept,
    /// The user's call that makes a library keep tensors.
    StartsKeeping(&'static Cure),
    AllUsed,
    Read,
    ReadButNeverEmptied,
    ClosesCycle,
    RegistersHook,
    Allocated,
    LastUsed,
    /// The result of this call has a graph, and is kept.
    GraphKept,

    GradientsEnabled,
    Saved,
    /// A backward pass with `create_graph=True`, which writes to `.grad`.
    GradGetsGraph,
    AssignsGrad,
    /// A pack hook returns its own tensor.
    PacksItself,
    /// A backward pass that does not go through a tensor which is kept.
    MissesTensor,
    /// A backward pass with `create_graph=True`, in an inner loop.
    CreatesGraph,
    RetainsGraph,

    /// A request of 0 bytes is for a context.
    Failed {
        requested: u64,
        library: Option<&'a str>,
        in_backward: bool,
    },
    Reserves {
        times: u64,
        bytes: u64,
    },
    LibraryAllocates(&'a str),
    SetsCap,
    LoadsOntoGpu,
    MakesState,
    OldValueAlive,
    ClearsGradientsLate,
    SkipsSync,
    LeavesBuckets,
    /// A model's latest call.
    LastRuns,
    BreaksGraph,
    TakenBy(&'a Process),

    OpensContext,
    /// A thread with no Python frames opened it at about the time that the line ran.
    OpensContextNearby,
    SetsVisibleDevices,
    StartsWorkers,
    ChoosesWorkerArguments,
    MakesDataset {
        class: &'a str,
        length: u64,
        bytes: u64,
    },
    CopiesPage,
    MakesMessage,
    MakesHandle,
    Queued,
    MakesQueue,
    AllocatedInSender,
    Received,
    /// What the line holds in the heaviest rank and in a typical one.
    Differs([(RankOf<'a>, u64); 2]),
}

/// A process of any machine.
pub type RankOf<'a> = (&'a Case<'a>, &'a Process);

impl<'a> Line<'a> {
    pub fn at(place: Place<'a>, label: Label<'a>) -> Line<'a> {
        Line { place, columns: None, labels: vec![label] }
    }

    /// The line that a stack is blamed on.
    pub fn blamed(case: &Case<'a>, stack: Stack, label: Label<'a>) -> Option<Line<'a>> {
        case.ledger.code.blame(stack).map(|place| Line::at(place, label))
    }

    /// The user's line that calls the one that a stack is blamed on.
    pub fn caller(case: &Case<'a>, stack: Stack) -> Option<Line<'a>> {
        let mut users = case.ledger.code.places(stack).filter(|place| place.is_users);
        let inner = users.next()?;
        let outer = users.find(|outer| (outer.file, outer.line) != (inner.file, inner.line))?;
        let is_entry_point =
            case.sources.get(outer.file).is_some_and(|source| source.is_entry_point(outer.line));
        (!is_entry_point).then(|| Line::at(outer, Label::Caller))
    }

    /// The part of a node that is on its first line.
    pub fn of(case: &Case<'a>, node: Node<'a>, label: Label<'a>) -> Line<'a> {
        let (line, first) = node.source.position(node.bytes().start);
        let width = node.text().lines().next().unwrap_or_default().chars().count() as u32;
        let place = Place::in_users_file(case.file_of(node), line, node.function());
        Line { columns: Some((first, first + width)), ..Line::at(place, label) }
    }

    /// The line of the one node, if there is just one.
    pub fn only(
        case: &Case<'a>,
        nodes: impl IntoIterator<Item = Node<'a>>,
        label: Label<'a>,
    ) -> Option<Line<'a>> {
        let mut nodes = nodes.into_iter();
        nodes.next().filter(|_| nodes.next().is_none()).map(|node| Line::of(case, node, label))
    }

    pub fn position(&self) -> (&'a str, u32) {
        (self.place.file, self.place.line)
    }
}

/// Each line once, with the user's before a library's. A repeat that marks a part of the line adds its label.
pub fn in_order<'a>(lines: impl IntoIterator<Item = Option<Line<'a>>>) -> Vec<Line<'a>> {
    let mut kept: Vec<Line> = Vec::new();
    for line in lines.into_iter().flatten() {
        match kept.iter_mut().find(|known| known.position() == line.position()) {
            Some(known) if line.columns.is_some() => known.labels.extend(line.labels),
            Some(_) => (),
            None => kept.push(line),
        }
    }
    kept.sort_by_key(|line| !line.place.is_users);
    kept
}

/// Puts `new` after the first `kept` of the lines.
pub fn insert<'a>(lines: &mut Vec<Line<'a>>, kept: usize, new: Option<Line<'a>>) {
    let rest = lines.split_off(kept.min(lines.len()));
    *lines = in_order(lines.drain(..).chain(new).chain(rest).map(Some));
}
