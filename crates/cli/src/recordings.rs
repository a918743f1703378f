//! Folders from the command line, as the ledgers of one job.

use std::collections::HashSet;
use std::path::PathBuf;

use rayon::prelude::*;
use vramscope_ledger::Ledger;
use vramscope_recording::Part;
use vramscope_report::Report;
use vramscope_timeline::page::{Machine, trace};

/// One part and one ledger for each node, in the nodes' order.
pub struct Recording {
    pub parts: Vec<Part>,
    pub ledgers: Vec<Ledger>,
    /// What is missing or in doubt, a sentence each.
    pub notices: Vec<String>,
}

impl Recording {
    pub fn open(folders: &[PathBuf]) -> anyhow::Result<Recording> {
        let mut parts = Vec::new();
        for folder in folders {
            parts.extend(Part::find(folder)?);
        }
        let mut seen = HashSet::new();
        parts.retain(|part| seen.insert(part.folder.canonicalize().unwrap_or_else(|_| part.folder.clone())));
        let loaded: Vec<_> = parts.into_par_iter().map(|part| (Ledger::load(&part), part)).collect();
        let (mut nodes, mut errors) = (Vec::new(), Vec::new());
        for (loaded, part) in loaded {
            errors.extend(loaded.errors);
            nodes.extend(Some((part, loaded.ledger)).filter(|(_, ledger)| ledger.job.is_some()));
        }
        if nodes.is_empty() {
            let empty = || {
                let folder = folders[0].display();
                anyhow::anyhow!(
                    "the recording in {folder} stops before its job starts: try again once it has"
                )
            };
            return Err(errors.pop().map_or_else(empty, Into::into));
        }
        vramscope_ledger::nodes::sort(&mut nodes, |(_, ledger)| ledger);
        let (parts, ledgers): (Vec<_>, Vec<_>) = nodes.into_iter().unzip();
        let mut notices: Vec<String> = vramscope_ledger::nodes::check(&ledgers)?.into_iter().collect();
        notices.extend(errors.iter().map(ToString::to_string));
        notices.extend(vramscope_ledger::nodes::gaps(&ledgers));
        Ok(Recording { parts, ledgers, notices })
    }

    pub fn report(&self) -> Report {
        let mut report = vramscope_diagnose::report(&self.ledgers);
        report.notices.extend_from_slice(&self.notices);
        report
    }

    pub fn machines(&self) -> Vec<Machine<'_>> {
        let nodes = self.ledgers.par_iter().zip(&self.parts);
        nodes
            .map(|(ledger, part)| Machine { ledger, timelines: trace(ledger, part, self.parts.len()) })
            .collect()
    }
}
