//! Reads what the job's processes have said. Their side is python/vramscope_fit/notes.py and the stand-ins.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use vramscope_report::Guess;
use vramscope_sim_machine::notes::{MISSING, NEEDS_ALL_RANKS, NO_WORKSPACE};

/// Written by the recorder once it is in the sandbox, with what becomes of the job's writes.
pub const CONTAINED: &str = "contained";

#[derive(Default)]
pub struct Notes {
    pub containment: Option<String>,
    pub recorder: Option<u32>,
    pub missing: BTreeSet<String>,
    pub needs_all_ranks: Option<String>,
    pub lacked_workspace: bool,
    /// The version of a PyTorch that was built without CUDA.
    pub cpu_only: Option<String>,
    /// The version of a PyTorch in which values cannot be followed.
    pub too_old: Option<String>,
    /// The processes in which values are followed.
    pub followed: BTreeSet<u32>,
    /// The ranks that did not run.
    pub folded: BTreeSet<u32>,
    pub guessed: Vec<Guess>,
    /// The steps of each optimizer, by its process and identity.
    pub optimizers: BTreeMap<(u32, String), u64>,
    /// For each process: the most that its tensors have come to between steps, and at all.
    pub tensors: BTreeMap<u32, [u64; 2]>,
}

impl Notes {
    pub fn steps(&self) -> u64 {
        self.optimizers.values().copied().max().unwrap_or(0)
    }

    /// An optimizer makes its state in its first step.
    pub fn awaits_state(&self) -> bool {
        self.optimizers.values().any(|&steps| steps == 0)
    }

    fn take(&mut self, line: &str) -> Option<()> {
        let fields: Vec<&str> = line.split('\t').collect();
        let pid = fields[0].parse().ok()?;
        match fields[1..] {
            [CONTAINED, how] => (self.containment, self.recorder) = (Some(how.into()), Some(pid)),
            [MISSING, function] => _ = self.missing.insert(function.into()),
            [NEEDS_ALL_RANKS, reason] => self.needs_all_ranks = Some(reason.into()),
            [NO_WORKSPACE, _] => self.lacked_workspace = true,
            ["cpu-only", version] => self.cpu_only = Some(version.into()),
            ["too-old", version] => self.too_old = Some(version.into()),
            ["followed"] => _ = self.followed.insert(pid),
            ["folded", rank] => _ = self.folded.insert(rank.parse().ok()?),
            ["optimizer", id] => _ = self.optimizers.insert((pid, id.into()), 0),
            ["optimizer-gone", id] => {
                self.optimizers.retain(|key, steps| *steps > 0 || *key != (pid, id.into()))
            }
            ["step", id, floor, peak] => {
                *self.optimizers.entry((pid, id.into())).or_default() += 1;
                let most = self.tensors.entry(pid).or_default();
                *most = [most[0].max(floor.parse().ok()?), most[1].max(peak.parse().ok()?)];
            }
            ["guess", file, line, inner] => {
                let read_in = Some(inner.to_owned()).filter(|inner| !inner.is_empty());
                let guess = Guess { file: file.into(), line: line.parse().ok()?, read_in };
                if !self.guessed.iter().any(|known| (&known.file, known.line) == (&guess.file, guess.line)) {
                    self.guessed.push(guess);
                }
            }
            _ => {}
        }
        Some(())
    }
}

pub struct Reader {
    file: File,
    /// The start of a line that is still being written.
    unread: Vec<u8>,
}

impl Reader {
    pub fn create(path: &Path) -> io::Result<Reader> {
        Ok(Reader { file: File::create_new(path)?, unread: Vec::new() })
    }

    pub fn update(&mut self, notes: &mut Notes) -> io::Result<()> {
        self.file.read_to_end(&mut self.unread)?;
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for line in String::from_utf8_lossy(self.unread.drain(..whole).as_slice()).lines() {
            notes.take(line);
        }
        Ok(())
    }
}
