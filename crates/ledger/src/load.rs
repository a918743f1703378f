//! From a recording on disk to a ledger, and from a ledger to a checkpoint.

use std::path::PathBuf;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use vramscope_recording::{Entry, Part, ReadError, Reading, Segment, message};

use crate::{Ledger, Process, migration};

/// A fact that an older checkpoint lacks would load as zero, and count as evidence. So raw events are
/// preferred to any checkpoint of another version. The first release's have none, which reads as 0.
const CHECKPOINT_VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Checkpoint<L> {
    #[serde(default)]
    version: u32,
    ledger: Option<L>,
}

/// As much of a part as could be read.
pub struct Loaded {
    pub ledger: Ledger,
    pub errors: Vec<ReadError>,
}

impl Ledger {
    pub fn checkpoint(&self) -> Vec<u8> {
        message::encode(&Checkpoint { version: CHECKPOINT_VERSION, ledger: Some(self) })
    }

    /// A checkpoint without the tensors' lifetimes, which are most of one and serve only the remedies.
    pub fn lean_checkpoint(&self) -> Vec<u8> {
        let mut lean = self.clone();
        let heaps = lean.processes.iter_mut().flat_map(|process| &mut process.heaps);
        heaps.for_each(|heap| heap.tape = Default::default());
        lean.notice(
            "--max-size left no room for earlier steps, so parts and remedies rest only on the last ones",
        );
        lean.checkpoint()
    }

    /// The state at the end of a part, from its newest readable checkpoint if this version wrote that.
    pub fn load(part: &Part) -> Loaded {
        let is_outdated = part.segments.last().is_some_and(|newest| has_another_version(newest));
        let loaded = match is_outdated {
            true => Ledger::replay_batches(part, Reading::default(), Ledger::apply_all),
            false => Ledger::replay_from(
                part,
                (0..part.segments.len()).rev(),
                Reading::default(),
                Ledger::apply_all,
            ),
        };
        // At its size cap, a running writer can delete a segment between the listing and the reading.
        let lost_one = loaded.errors.iter().any(ReadError::is_missing_file);
        lost_one.then(|| part.moved_on()).flatten().map_or(loaded, |now| Ledger::load(&now))
    }

    /// Replays every raw event that a part still has. `observe` sees each entry just after it is applied.
    pub fn replay(part: &Part, mut observe: impl FnMut(&Ledger, &Entry)) -> Loaded {
        Ledger::replay_by(part, |ledger, entry| {
            ledger.apply(entry);
            observe(ledger, entry);
        })
    }

    /// The same, but `apply` applies each entry itself, so it can look both before and after.
    pub fn replay_by(part: &Part, mut apply: impl FnMut(&mut Ledger, &Entry)) -> Loaded {
        Ledger::replay_batches(part, Reading::default(), |ledger, entries| {
            entries.iter().for_each(|entry| apply(ledger, entry))
        })
    }

    /// The same, with many entries in each call.
    pub fn replay_batches(part: &Part, reading: Reading, apply: impl FnMut(&mut Ledger, &[Entry])) -> Loaded {
        Ledger::replay_from(part, 0..part.segments.len(), reading, apply)
    }

    /// Starts at the first of `starts` that has a usable beginning.
    fn replay_from(
        part: &Part,
        starts: impl Iterator<Item = usize>,
        reading: Reading,
        mut apply: impl FnMut(&mut Ledger, &[Entry]),
    ) -> Loaded {
        let mut errors = Vec::new();
        for start in starts {
            match beginning(&part.segments[start]) {
                Ok(Some(mut ledger)) => {
                    // Segments that already failed as a start would only fail again.
                    let segments = part.segments[start..].iter().take_while(|path| !names(&errors, path));
                    let replayed = segments
                        .collect::<Vec<_>>()
                        .into_iter()
                        .try_for_each(|path| ledger.read(path, reading, &mut apply));
                    errors.extend(replayed.err());
                    return Loaded { ledger, errors };
                }
                Ok(None) => (),
                Err(error) => errors.push(error),
            }
        }
        Loaded { ledger: Ledger::default(), errors }
    }

    fn read(
        &mut self,
        path: &std::path::Path,
        reading: Reading,
        apply: &mut impl FnMut(&mut Ledger, &[Entry]),
    ) -> Result<(), ReadError> {
        let mut segment = Segment::open(path)?;
        segment.read_all(reading, |entries| apply(self, entries))?;
        if segment.unknown_records > 0 {
            self.notice(&format!(
                "{} has records that this vramscope does not know: upgrade it",
                path.display()
            ));
        }
        Ok(())
    }
}

fn names(errors: &[ReadError], segment: &PathBuf) -> bool {
    errors.iter().any(|error| match error {
        ReadError::Io { path, .. } | ReadError::Newer { path, .. } | ReadError::Damaged(path) => {
            path == segment
        }
        ReadError::NoRecording(_) => false,
    })
}

fn has_another_version(path: &std::path::Path) -> bool {
    let state = Segment::open(path).ok().and_then(|mut segment| {
        segment.next_batch(&mut Vec::new()).ok()?;
        segment.checkpoint
    });
    state.and_then(|state| version_of(&state)).is_some_and(|version| version != CHECKPOINT_VERSION)
}

fn version_of(state: &[u8]) -> Option<u32> {
    Some(message::decode::<Checkpoint<IgnoredAny>>(state)?.version)
}

fn restore(state: &[u8]) -> Option<Ledger> {
    let mut ledger = match version_of(state)? {
        0 => migration::unversioned_checkpoint(message::decode(state)?),
        _ => message::decode::<Checkpoint<Ledger>>(state)?.ledger?,
    };
    ledger.code.classify_again();
    ledger.processes.iter_mut().for_each(Process::complete_blocks);
    Some(ledger)
}

/// The state at a segment's start, or `None` if its writer was killed before the checkpoint was whole.
fn beginning(path: &std::path::Path) -> Result<Option<Ledger>, ReadError> {
    let mut segment = Segment::open(path)?;
    if segment.is_first() {
        return Ok(Some(Ledger::default()));
    }
    segment.next_batch(&mut Vec::new())?;
    segment.checkpoint.map(|state| restore(&state).ok_or_else(|| ReadError::Damaged(path.into()))).transpose()
}
