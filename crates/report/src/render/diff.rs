//! Two runs side by side.

use crate::diff::{Change, Diff, FindingChange, LineChange, RoleChange, Status};
use crate::{Bytes, Count};

use crate::render::writer::Writer;
use crate::render::{Style, finding};

const ROWS_SHOWN: usize = 10;

pub fn diff_text(diff: &Diff, style: &Style) -> String {
    let mut out = Writer::new(style);
    if let Some((first, others)) = diff.devices.split_first() {
        out.strong(&format!("peak on {}: {}", first.name(), from_to(first.change)));
        section(&mut out, "by role", diff.roles.iter().map(|role| (role.change, role_label(role))).collect());
        let lines = diff.lines.iter().map(|line| (line.change, line_label(&out, line))).collect();
        section(&mut out, "by line", lines);
        section(
            &mut out,
            "other devices",
            others.iter().map(|device| (device.change, device.name())).collect(),
        );
        out.blank();
    }
    let growth = [("step", diff.growth_per_step), ("second", diff.growth_per_second)];
    if let Some((unit, growth)) = growth.into_iter().find(|(_, growth)| *growth != Change::default()) {
        out.strong(&format!("growth per {unit}: {}", from_to(growth)));
        out.blank();
    }
    diff.findings.iter().for_each(|change| finding_change(&mut out, change));
    diff.notices.iter().for_each(|notice| out.paragraph("vramscope: ", notice));
    out.strong(&format!("vramscope: {}", tally(diff)));
    diff.failures.iter().for_each(|failure| out.strong(&format!("vramscope: failed: {failure}")));
    out.finish()
}

fn signed(change: Change) -> String {
    format!(
        "{}{}",
        if change.change_bytes < 0 { '-' } else { '+' },
        Bytes(change.change_bytes.unsigned_abs())
    )
}

fn from_to(change: Change) -> String {
    let (before, after) = (Bytes(change.before_bytes), Bytes(change.after_bytes));
    match (change.change_bytes, change.before_bytes) {
        (0, _) => format!("{after}, as before"),
        (_, 0) => format!("{before} -> {after}"),
        (bytes, base) => {
            format!("{before} -> {after} ({}, {:+.1}%)", signed(change), 100.0 * bytes as f64 / base as f64)
        }
    }
}

fn section(out: &mut Writer, title: &str, mut rows: Vec<(Change, String)>) {
    rows.retain(|(change, _)| change.change_bytes != 0);
    if rows.is_empty() {
        return;
    }
    let rest = rows.split_off(rows.len().min(ROWS_SHOWN)).len() as u64;
    let cells = |(change, label): (Change, String)| {
        vec![
            signed(change),
            Bytes(change.before_bytes).to_string(),
            "->".into(),
            Bytes(change.after_bytes).to_string(),
            label,
        ]
    };
    out.line(&format!("  {title}:"));
    out.table(4, &[], &rows.into_iter().map(cells).collect::<Vec<_>>());
    if rest > 0 {
        out.line(&format!("    and {} smaller changes; --json has them", Count(rest)));
    }
}

fn role_label(RoleChange { category, role, name, .. }: &RoleChange) -> String {
    name.clone().or(role.map(|role| role.to_string())).unwrap_or(category.to_string())
}

fn line_label(out: &Writer, line: &LineChange) -> String {
    let (at, aside) = match (&line.before, &line.after) {
        (None, None) => return "all else: cache, context, libraries and unnamed lines".into(),
        (Some(old), Some(new)) if old.line != new.line => (new, format!(" (was {})", old.line)),
        (Some(old), None) => (old, " (before)".into()),
        (_, Some(new)) => (new, String::new()),
    };
    let source: String = at.source.as_deref().unwrap_or("").trim().chars().take(80).collect();
    format!("{}{aside}  {source}", out.place(at))
}

fn finding_change(out: &mut Writer, change: &FindingChange) {
    let Some(shown) = change.after.as_ref().or(change.before.as_ref()) else { return };
    let was = change
        .before
        .as_ref()
        .filter(|before| before.summary != shown.summary || before.severity != shown.severity);
    let status = status_word(change.status);
    if shown.is_alarm() && matches!(change.status, Status::New | Status::Worse) {
        out.strong(&format!("{status}:"));
        finding::write(out, shown, false);
    } else {
        out.headline(
            shown.severity,
            &format!("{status}: {}[{}]", shown.severity, shown.kind),
            &shown.summary,
        );
    }
    if let Some(was) = was {
        out.paragraph("   = ", &format!("was {}: {}", was.severity, was.summary));
    }
    out.blank();
}

fn status_word(status: Status) -> &'static str {
    match status {
        Status::New => "new",
        Status::Worse => "worse",
        Status::Unconfirmed => "unconfirmed",
        Status::Fixed => "fixed",
        Status::Better => "better",
        Status::Remains => "still there",
    }
}

fn tally(diff: &Diff) -> String {
    let is_problem =
        |change: &&FindingChange| change.before.iter().chain(&change.after).any(|finding| finding.is_alarm());
    let statuses: Vec<Status> = diff.findings.iter().filter(is_problem).map(|change| change.status).collect();
    let counts: Vec<String> =
        statuses.chunk_by(Status::eq).map(|run| format!("{} {}", run.len(), status_word(run[0]))).collect();
    if counts.is_empty() {
        "no problems in either run".into()
    } else {
        format!("problems: {}", counts.join(", "))
    }
}
