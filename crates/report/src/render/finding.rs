//! One finding, laid out like a compiler's message.

use annotate_snippets::{Annotation, AnnotationKind, Group, Level, Snippet};

use crate::render::writer::Writer;
use crate::{Applicability, Finding, Location, Severity, printable};

/// A job that is too large has no one faulty line. Without `all_evidence`, its table stands for the details, and only
/// the line that failed and the expressions that are to be changed are quoted.
pub(crate) fn write(out: &mut Writer, finding: &Finding, all_evidence: bool) {
    let is_short = !all_evidence && finding.is_alarm() && finding.need.is_some();
    let is_shown = |&(index, at): &(usize, &Location)| !is_short || index == 0 || at.columns.is_some();
    let locations = finding.locations.iter().enumerate().filter(is_shown).map(|(_, at)| at);
    let accepted = if finding.accepted { " (accepted)" } else { "" };
    let tag = format!("{}[{}]{accepted}", finding.severity, finding.kind);
    out.headline(finding.severity, &tag, &finding.summary);
    let quoted_lines = locations.clone().filter(|at| at.source.is_some()).map(|at| at.line);
    let gutter = quoted_lines.max().map_or(2, |line| line.to_string().len());
    if let Some(table) = &finding.table {
        out.table(gutter + 2, &table.header, &table.rows);
    }
    let (quoted, unquoted): (Vec<_>, Vec<_>) = locations.partition(|at| at.source.is_some());
    if !quoted.is_empty() {
        let level = match finding.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
            Severity::Note => Level::NOTE,
        };
        let groups = quoted.iter().enumerate().map(|(index, location)| {
            let is_new_file = index == 0 || quoted[index - 1].file != location.file;
            let snippet =
                excerpt(location, index == 0).path(is_new_file.then(|| out.shorten(&location.file)));
            Group::with_level(level.clone()).element(snippet)
        });
        let columnless: Vec<String> =
            quoted.iter().filter(|at| !has_column(at)).map(|at| out.place(at)).collect();
        out.snippets(&groups.collect::<Vec<_>>(), &columnless);
    }
    for location in unquoted {
        let label = location.label.as_ref().map_or(String::new(), |label| format!(", {label}"));
        out.line(&format!("{:gutter$}--> {}{label}", "", out.place(location)));
    }
    let lead = format!("{:gutter$} = ", "");
    if let Some(holder) = &finding.holder {
        out.paragraph(&lead, &format!("held by: {holder}"));
    }
    for detail in finding.details.iter().filter(|_| !is_short) {
        out.paragraph(&lead, detail);
    }
    if let Some(fix) = &finding.fix {
        out.paragraph(&lead, &format!("fix: {fix}"));
    }
    match finding.applicability {
        Some(Applicability::Safe) => out.paragraph(&lead, "`vramscope fix` makes this edit"),
        Some(Applicability::Unsafe) => {
            let reason =
                finding.unsafe_because.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
            out.paragraph(
                &lead,
                &format!("`vramscope fix --unsafe` makes an edit, which may change the results{reason}"),
            )
        }
        None => (),
    }
}

/// A traceback prints each line without its indentation, so a line that has none may start at any column.
fn has_column(location: &Location) -> bool {
    location.columns.is_some() || location.source.as_ref().is_some_and(|line| line.starts_with([' ', '\t']))
}

fn excerpt(location: &Location, is_primary: bool) -> Snippet<'_, Annotation<'_>> {
    let line = location.source.as_deref().unwrap_or_default();
    let shown = printable(line.trim_end()).into_owned();
    // Escaping lengthens the text, so a column is found by escaping what comes before it.
    let offset = |column: u32| {
        let before: String = line.chars().take(column.saturating_sub(1) as usize).collect();
        printable(&before).len().min(shown.len())
    };
    let whole = shown.len() - shown.trim_start().len()..shown.len();
    let span = location.columns.map_or(whole, |(first, end)| offset(first)..offset(end.max(first)));
    let kind = if is_primary { AnnotationKind::Primary } else { AnnotationKind::Context };
    let annotation = kind.span(span).label(location.label.as_deref().map(printable));
    Snippet::source(shown).line_start(location.line as usize).annotation(annotation)
}
