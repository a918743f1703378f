//! The whole verdict on each recording in tests/cases/kept, with the lines that its edits make.
//!
//! `scripts/renew-verdicts` accepts changed verdicts, and records programs again.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use vramscope_ledger::Ledger;
use vramscope_recording::Part;
use vramscope_report::render::{Style, finding_text};
use vramscope_report::{Finding, Position};
use vramscope_source::{Change, Source};

fn edited_lines(ledger: &Ledger, finding: &Finding) -> String {
    let mut lines = String::new();
    for (file, text) in ledger.code.users_files() {
        let source = Source::parse(text);
        let offset = |at: Position| source.offset(at.line, at.column).unwrap();
        let edits = finding.edits.iter().filter(|edit| edit.file == file);
        let changes: Vec<Change> = edits
            .map(|edit| Change { bytes: offset(edit.start)..offset(edit.end), text: edit.text.clone() })
            .collect();
        let edited = source.changed(&changes).unwrap();
        assert!(Source::parse(&edited).is_valid(), "{edited}");
        for line in edited.lines().filter(|line| !text.lines().any(|old| old == *line)) {
            writeln!(lines, "+ {line}").unwrap();
        }
    }
    lines
}

#[test]
fn each_program_keeps_its_verdict() {
    let (mut changed, style) = (Vec::new(), Style { colour: false, folder: Some("/job".into()) });
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases/kept");
    for kept in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let parts = Part::find(&kept).unwrap();
        let loaded = Ledger::load(&parts[0]);
        assert!(loaded.errors.is_empty(), "{:?}", loaded.errors);
        let findings = vramscope_wording::findings(std::slice::from_ref(&loaded.ledger));
        let text = |finding: &Finding| finding_text(finding, &style) + &edited_lines(&loaded.ledger, finding);
        let verdict = findings.iter().map(text).collect::<Vec<_>>().join("\n");
        let path = kept.join("verdict.txt");
        if std::env::var_os("UPDATE_VERDICTS").is_some() {
            fs::write(&path, &verdict).unwrap();
        }
        if fs::read_to_string(&path).ok().as_ref() != Some(&verdict) {
            changed.push(format!("{} is now:\n{verdict}", path.display()));
        }
    }
    assert!(changed.is_empty(), "{}\nIf that is right, run scripts/renew-verdicts", changed.join("\n"));
}
