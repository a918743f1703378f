//! One finding, laid out like a compiler's message.

use crate::{Finding, Location};

use crate::render::page::Page;

const LONGEST_SOURCE_LINE: usize = 160;

pub(crate) fn write(page: &mut Page, finding: &Finding) {
    let accepted = if finding.accepted { " (accepted)" } else { "" };
    let tag = format!("{}[{}]{accepted}", finding.severity, finding.kind);
    page.headline(finding.severity, &tag, &finding.summary);
    let gutter = finding.locations.iter().map(|at| at.line.to_string().len()).max().unwrap_or(0).max(2);
    if let Some(table) = &finding.table {
        page.table(gutter + 2, &table.header, &table.rows);
    }
    let mut shown_file = None;
    for location in &finding.locations {
        excerpt(page, location, gutter, shown_file != Some(&location.file));
        shown_file = Some(&location.file);
    }
    let lead = format!("{:gutter$} = ", "");
    if let Some(holder) = &finding.holder {
        page.paragraph(&lead, &format!("held by: {holder}"));
    }
    for detail in &finding.details {
        page.paragraph(&lead, detail);
    }
    if let Some(fix) = &finding.fix {
        page.paragraph(&lead, &format!("fix: {fix}"));
    }
}

fn excerpt(page: &mut Page, location: &Location, gutter: usize, new_file: bool) {
    let arrow = format!("{:gutter$}--> {}", "", page.place(location));
    let Some(source) = &location.source else {
        return page
            .line(&location.label.as_ref().map_or(arrow.clone(), |label| format!("{arrow}, {label}")));
    };
    if new_file {
        page.line(&arrow);
    }
    let source: String = source.trim().chars().take(LONGEST_SOURCE_LINE).collect();
    page.line(&format!("{:>gutter$} |     {source}", location.line));
    if let Some(label) = &location.label {
        page.line(&format!("{:gutter$} |     ^ {label}", ""));
    }
}
