//! Folders from the command line, as the ledgers of one job.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rayon::{ThreadBuilder, ThreadPoolBuilder};
use vramscope_ledger::Ledger;
use vramscope_recording::Part;
use vramscope_report::{Numbered, Report};
use vramscope_timeline::page::{Machine, trace};

type Node = (Part, Ledger);

/// One part and one ledger for each node, in the nodes' order.
pub struct Recording {
    pub parts: Vec<Part>,
    pub ledgers: Vec<Ledger>,
    /// What is missing or in doubt, a sentence each.
    pub notices: Vec<String>,
    /// Some of its files could not be read to their end.
    is_damaged: bool,
}

impl Recording {
    /// Of a folder that holds several runs, this takes the latest.
    pub fn open(folders: &[PathBuf]) -> anyhow::Result<Recording> {
        Recording::open_run(folders, None)
    }

    /// Runs are numbered from 1, oldest first.
    pub fn open_run(folders: &[PathBuf], run: Option<u32>) -> anyhow::Result<Recording> {
        let (mut parts, mut seen) = (Vec::new(), HashSet::new());
        for (index, folder) in folders.iter().enumerate() {
            let is_new = |part: &Part| seen.insert(part.folder.canonicalize().unwrap_or(part.folder.clone()));
            parts.extend(Part::find(folder)?.into_iter().filter(is_new).map(|part| (index, part)));
        }
        // A pool that outlived this would take the signals that a later supervisor has to pass on.
        let load = || parts.into_par_iter().map(|(index, part)| (index, Ledger::load(&part), part)).collect();
        let loaded: Vec<_> =
            ThreadPoolBuilder::new().build_scoped(ThreadBuilder::run, |pool| pool.install(load))?;
        let (mut by_folder, mut errors) = (BTreeMap::<usize, Vec<Node>>::new(), Vec::new());
        for (index, loaded, part) in loaded {
            errors.extend(loaded.errors);
            if loaded.ledger.job.is_some() {
                by_folder.entry(index).or_default().push((part, loaded.ledger));
            }
        }
        let (mut nodes, mut notices) = (Vec::new(), Vec::new());
        for (index, found) in by_folder {
            nodes.extend(choose_run(&folders[index], found, run, &mut notices)?);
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
        notices.extend(vramscope_ledger::nodes::check(&ledgers)?);
        notices.extend(errors.iter().map(ToString::to_string));
        notices.extend(vramscope_wording::summary::gaps(&ledgers));
        Ok(Recording { parts, ledgers, notices, is_damaged: !errors.is_empty() })
    }

    /// Adds the files of settings, for a report whose edits may change them.
    pub fn with_settings(mut self) -> Recording {
        self.ledgers.iter_mut().for_each(crate::settings::read_into);
        self
    }

    pub fn report(&self) -> Report {
        let mut report = vramscope_wording::report(&self.ledgers);
        report.notices.extend_from_slice(&self.notices);
        report.approximate |= self.is_damaged;
        report
    }

    pub fn machines(&self) -> Vec<Machine<'_>> {
        let nodes = self.ledgers.par_iter().zip(&self.parts);
        nodes
            .map(|(ledger, part)| Machine { ledger, timelines: trace(ledger, part, self.parts.len()) })
            .collect()
    }
}

fn choose_run(
    folder: &Path,
    found: Vec<Node>,
    run: Option<u32>,
    notices: &mut Vec<String>,
) -> anyhow::Result<Vec<Node>> {
    let mut runs = vramscope_ledger::nodes::runs(found, |(_, ledger)| ledger);
    let (folder, count) = (folder.display(), runs.len() as u32);
    let chosen = run.unwrap_or(count);
    anyhow::ensure!((1..=count).contains(&chosen), "{folder} has no run {chosen}: its latest is run {count}");
    if count > 1 {
        let has_failed =
            |run: &[Node]| run.iter().any(|(_, ledger)| ledger.exit_status.is_some_and(|status| status != 0));
        let others = (1..).zip(&runs).filter(|(number, run)| *number != chosen && has_failed(run));
        let failed: Vec<u32> = others.map(|(number, _)| number).collect();
        let failed =
            if failed.is_empty() { String::new() } else { format!("; {} failed", Numbered("run", &failed)) };
        notices.push(format!(
            "this is run {chosen} of the {count} in {folder}{failed}; `vramscope report {folder} --run N` shows another"
        ));
    }
    Ok(runs.swap_remove(chosen as usize - 1))
}
