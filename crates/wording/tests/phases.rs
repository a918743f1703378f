//! The phases of recordings in tests/cases/kept, against what their programs' sizes come to.

use std::path::Path;

use vramscope_ledger::Ledger;
use vramscope_recording::Part;
use vramscope_report::render::{Detail, Style, text};
use vramscope_report::{MIB, Phase, Report};

fn report(program: &str) -> Report {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases/kept").join(program);
    vramscope_wording::report(&[Ledger::load(&Part::find(&folder).unwrap()[0]).ledger])
}

fn phases(report: &Report) -> &[Phase] {
    &report.processes[0].devices[0].phases
}

#[test]
fn each_phase_has_what_the_others_left() {
    let report = report("healthy_turns_with_a_reward_model");
    let describe = |phase: &Phase| {
        let parts: Vec<String> =
            phase.unused.iter().map(|part| format!("{} {part}", part.bytes / MIB)).collect();
        format!("{}: {}", phase.name, parts.join(", "))
    };
    assert_eq!(
        phases(&report).iter().map(describe).collect::<Vec<_>>(),
        [
            "setup: ",
            "inference: 8 optimizer state in optimizer, 8 parameters in reward_model, 4 gradients in optimizer",
            "score: 8 optimizer state in optimizer, 4 gradients in optimizer, 4 parameters in policy",
            "train: 8 parameters in reward_model",
        ]
    );
    let highest = phases(&report).iter().map(|phase| phase.peak_allocated_bytes).max();
    assert_eq!(highest, Some(report.processes[0].devices[0].peak_allocated_bytes));
}

#[test]
fn a_checkpointed_model_only_trains() {
    let report = report("healthy_checkpointing");
    assert_eq!(phases(&report).iter().map(|phase| &phase.name).collect::<Vec<_>>(), ["setup", "train"]);
}

#[test]
fn the_text_has_phases_only_where_much_lay_unused() {
    let shows_them = |program| {
        let detail = Detail { full: true, ..Detail::default() };
        text(&report(program), &Style { colour: false, folder: None }, &detail).contains("unused gradients")
    };
    assert!(shows_them("oom_gradients_stay_through_sampling"));
    assert!(!shows_them("oom_gradients_stay_through_sampling_fixed"));
}
