//! Finds out which statements a job runs. Most edited ones allocate nothing, and so leave no event.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;
use std::{env, fs};

use anyhow::Context;
use tempfile::TempDir;
use vramscope_ledger::Ledger;

pub struct Statement<'a> {
    /// With links followed.
    pub path: &'a Path,
    pub lines: RangeInclusive<u32>,
}

/// A folder with probe.py in it.
pub struct Probe<'a> {
    folder: TempDir,
    statements: &'a [Statement<'a>],
}

impl<'a> Probe<'a> {
    pub fn new(statements: &'a [Statement<'a>]) -> anyhow::Result<Probe<'a>> {
        let listed =
            statements.iter().map(|it| (it.path.to_string_lossy(), it.lines.start(), it.lines.end()));
        let write = || {
            let folder = tempfile::Builder::new().prefix("vramscope-fix-").tempdir()?;
            fs::write(folder.path().join("sitecustomize.py"), include_str!("probe.py"))?;
            fs::write(
                folder.path().join("statements.json"),
                serde_json::to_vec(&listed.collect::<Vec<_>>())?,
            )?;
            anyhow::Ok(Probe { folder, statements })
        };
        write().context("cannot make a temporary folder: set TMPDIR to one that can be written")
    }

    /// The variable that has Python load the probe.
    pub fn variable(&self) -> (&'static str, OsString) {
        let mut path = self.folder.path().as_os_str().to_owned();
        if let Some(own) = env::var_os("PYTHONPATH").filter(|own| !own.is_empty()) {
            path.extend([":".into(), own]);
        }
        ("PYTHONPATH", path)
    }

    /// A job that sets `PYTHONPATH` itself never loads the probe. An allocation still shows that its line ran.
    pub fn has_run(&self, index: usize, ledger: &Ledger) -> bool {
        let Statement { path, lines } = &self.statements[index];
        let sites = ledger.processes.iter().flat_map(|process| &process.heaps).flat_map(|heap| &heap.sites);
        let mut places = sites.flat_map(|site| ledger.code.places(site.stack));
        self.folder.path().join(format!("ran-{index}")).exists()
            || places.any(|place| {
                place.is_users
                    && lines.contains(&place.line)
                    && fs::canonicalize(place.file).is_ok_and(|it| it == *path)
            })
    }
}
