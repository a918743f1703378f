//! Where a verdict goes, and the exit status that it earns.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use serde::Serialize;
use vramscope_report::render::{self, Detail, Style};
use vramscope_report::{Report, Severity};
use vramscope_timeline::page::Machine;

use crate::accept::Accepted;

/// The options that `run`, `report` and `explain` share.
#[derive(clap::Args)]
pub struct Output {
    /// Write the verdict as JSON too; `-` writes it to stdout in place of the text
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// Write the verdict and its timelines as one page that works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also show what fills the peak, and what each change to the job would save
    #[arg(long)]
    remedies: bool,

    /// Also show every note, all the evidence, and each device's memory by process and line
    #[arg(long)]
    full: bool,

    /// Exit with 1 if there is a finding of this severity or worse, or if the recording has gaps
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<FailOn>,

    /// A known finding that --fail-on ignores: KIND, KIND@FILE, KIND@FILE:LINE or KIND@FILE:FUNCTION
    #[arg(long, value_name = "FINDING")]
    accept: Vec<Accepted>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum FailOn {
    Warning,
    Error,
}

impl From<FailOn> for Severity {
    fn from(level: FailOn) -> Severity {
        match level {
            FailOn::Warning => Severity::Warning,
            FailOn::Error => Severity::Error,
        }
    }
}

impl Output {
    /// A mistyped path should show now, not after a week's run. `recording` is a folder yet to be made.
    pub fn check_destinations(&self, recording: Option<&Path>) -> anyhow::Result<()> {
        anyhow::ensure!(!replaces_text(self.html.as_deref()), "--html cannot write to stdout: name a file");
        anyhow::ensure!(
            self.json.is_none() || self.json != self.html,
            "--json and --html name the same file: give each its own"
        );
        let files = self.json.iter().filter(|path| !replaces_text(Some(path))).chain(&self.html);
        files.into_iter().try_for_each(|path| check_destination(path, recording))
    }

    pub fn wants_page(&self) -> bool {
        self.html.is_some()
    }

    /// Writes the report in every form asked for, its text to `terminal`. Only a page needs `machines`.
    pub fn emit<'a>(
        &self,
        report: Report,
        machines: impl FnOnce() -> Vec<Machine<'a>>,
        terminal: impl Write + IsTerminal,
    ) -> anyhow::Result<ExitCode> {
        let (report, status) = self.judge(report);
        self.write(&report, None, machines, terminal).map(|()| status)
    }

    /// Marks the accepted findings, and gives the exit status that the others earn.
    pub fn judge(&self, mut report: Report) -> (Report, ExitCode) {
        vramscope_fit::suggest(&mut report);
        for finding in &mut report.findings {
            finding.accepted = self.accept.iter().any(|accepted| accepted.covers(finding));
        }
        let threshold = self.fail_on.map(Severity::from);
        let has_finding = threshold.is_some() && report.worst() >= threshold;
        let is_unproven = threshold.is_some() && report.approximate && !has_finding;
        if is_unproven {
            report.notices.push(
                "--fail-on fails, because a recording with gaps cannot show that nothing was wrong".into(),
            );
        }
        let fails = has_finding || is_unproven;
        (report, ExitCode::from(u8::from(fails)))
    }

    /// A form that cannot be written does not keep the others from being written. The text tells the reader to ask
    /// `recording` for more, where the command would run the job again.
    pub fn write<'a>(
        &self,
        report: &Report,
        recording: Option<&Path>,
        machines: impl FnOnce() -> Vec<Machine<'a>>,
        terminal: impl Write + IsTerminal,
    ) -> anyhow::Result<()> {
        let style = style_for(&terminal);
        let text = (!replaces_text(self.json.as_deref())).then(|| {
            let recording = recording.map(|folder| folder.to_string_lossy());
            let recording = recording
                .and_then(|folder| Some(shlex::try_quote(style.shorten(&folder)).ok()?.into_owned()));
            let detail = Detail { remedies: self.remedies, full: self.full, recording };
            print(terminal, &render::text(report, &style, &detail))
        });
        let json = self.json.as_ref().map(|path| write_json(path, report));
        let page = self.html.as_ref().map(|path| {
            // Replaying a long recording takes a while, and the verdict looked like the end.
            if io::stderr().is_terminal() {
                crate::say(format_args!("writing {}", path.display()));
            }
            write_file(path, vramscope_timeline::page::html(report, machines(), &style))
        });
        [json, page, text].into_iter().flatten().collect()
    }
}

pub fn check_destination(path: &Path, recording: Option<&Path>) -> anyhow::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let will_exist = folder.is_dir() || recording.is_some_and(|recording| recording.starts_with(folder));
    anyhow::ensure!(will_exist, "cannot write {}: there is no folder {}", path.display(), folder.display());
    let is_folder = path.is_dir() || recording == Some(path) || path.to_string_lossy().ends_with('/');
    anyhow::ensure!(!is_folder, "cannot write {}: it is a folder, so name a file", path.display());
    // Opening a pipe would end its reader's input, and a file that is there must last until it is replaced.
    let writable = match path.metadata() {
        Ok(_) => rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(io::Error::from),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        Err(_) if !folder.is_dir() => Ok(()),
        Err(_) => tempfile::tempfile_in(folder).map(drop),
    };
    writable.with_context(|| format!("cannot write {}", path.display()))
}

pub fn style_for(terminal: &impl IsTerminal) -> Style {
    let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    Style { colour: terminal.is_terminal() && !refused, folder: std::env::current_dir().ok() }
}

/// Whether this `--json` argument takes stdout.
pub fn replaces_text(json: Option<&Path>) -> bool {
    json == Some(Path::new("-"))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    let json = serde_json::to_string_pretty(value)? + "\n";
    if replaces_text(Some(path)) {
        return print(io::stdout(), &json);
    }
    write_file(path, json)
}

pub fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> anyhow::Result<()> {
    std::fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(mut to: impl Write, text: &str) -> anyhow::Result<()> {
    match to.write_all(text.as_bytes()).and_then(|()| to.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot print"),
        _ => Ok(()),
    }
}
