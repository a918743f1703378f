//! A serving engine's and a trainer's shares of one card.

use vramscope_ledger::{DeviceState, Division, Ledger, Process, Wakefulness};
use vramscope_libraries::{Purpose, vllm};
use vramscope_report::{Engine, EnginePhase};

/// The share of the card that a safe setting leaves free. It is `fit`'s margin.
const MARGIN: f64 = 0.02;

pub(super) fn describe(ledger: &Ledger, index: usize, device: &DeviceState) -> Option<Engine> {
    // After a gap, nothing says whose the segments are.
    let engine = device.engine.as_ref().filter(|_| ledger.dropped_events() == 0)?;
    let turns = &engine.turns;
    let trains =
        |process: &Process| !process.backward_sites.is_empty() && process.tensors_on(index).is_some();
    let engines: Vec<_> = ledger.processes.iter().filter_map(|it| Some((it, it.engine_on(index)?))).collect();
    let serving = ledger.code.places(engines.first()?.1).find(|place| place.is_for(Purpose::Serving))?;
    let library = serving.class.library().filter(|_| ledger.processes.iter().any(trains))?;

    // A process of its own is all the engine's, with its context.
    let shares_process = engines.iter().any(|(process, _)| trains(process));
    let held = |moment: &Division| if shares_process { moment.engine } else { moment.processes };
    let phases = turns.peaks.iter().map(|(state, peak)| EnginePhase {
        name: match state {
            Wakefulness::Awake => "awake",
            Wakefulness::PartlyAwake => "partly awake",
            Wakefulness::Asleep => "asleep",
        }
        .into(),
        engine_bytes: held(peak),
        trainer_bytes: peak.used.saturating_sub(held(peak)),
    });
    let residues: Vec<u64> = turns.residues.iter().map(held).collect();
    let asleep_growth_bytes = growth(&residues, turns.sleeps);
    let has_ended_well = ledger.exit_status == Some(0) && !ledger.processes.iter().any(Process::has_died);
    // Other engines leave their activations out of the share that they are given.
    let total = device.total.filter(|_| *library == vllm::LIBRARY && engines.len() == 1);
    Some(Engine {
        library: library.name.into(),
        phases: phases.collect(),
        sleeps: turns.sleeps,
        asleep_bytes: residues.last().copied(),
        asleep_growth_bytes,
        largest_utilization: total.map(|total| largest_utilization(engine, total, has_ended_well)),
        is_safe: has_ended_well && asleep_growth_bytes.unwrap_or(0) == 0,
    })
}

/// The first sleep can come before the engine has warmed up, so the rate is taken from the second. Growth that
/// the last sleep did not continue has stopped.
fn growth(residues: &[u64], sleeps: u64) -> Option<u64> {
    let (&second, &[.., before, last]) = (residues.get(1).filter(|_| sleeps > 2)?, residues) else {
        return None;
    };
    Some(if last > before { last.saturating_sub(second) / (sleeps - 2) } else { 0 })
}

/// vLLM sizes its KV cache so that its own peak is this share of the card. So a share is safe if it leaves room
/// for the most that lay beside it while the engine was awake. The other phases do not depend on the share.
fn largest_utilization(engine: &vramscope_ledger::Engine, total: u64, has_ended_well: bool) -> f64 {
    let turns = &engine.turns;
    let beside = turns.beside_budget.max(if has_ended_well { 0 } else { turns.beside_budget_at_waking });
    let share = ((1.0 - MARGIN - beside as f64 / total as f64) * 100.0).floor() / 100.0;
    let overflows = turns.peaks.iter().any(|(state, peak)| *state != Wakefulness::Awake && peak.used > total);
    if overflows || share * total as f64 <= engine.weights as f64 { 0.0 } else { share }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_is_taken_from_the_second_sleep_and_only_while_it_goes_on() {
        assert_eq!(growth(&[10, 50], 2), None);
        assert_eq!(growth(&[10, 50, 80, 90], 6), Some(10));
        assert_eq!(growth(&[10, 50, 90, 90], 6), Some(0));
    }

    #[test]
    fn the_share_leaves_room_for_the_rest_and_for_the_margin() {
        let share = |weights, beside_budget, asleep, has_ended_well| {
            let mut engine = vramscope_ledger::Engine { weights, ..Default::default() };
            (engine.turns.beside_budget, engine.turns.beside_budget_at_waking) = (beside_budget, 405);
            engine.turns.peaks.push((Wakefulness::Asleep, Division { used: asleep, ..Division::default() }));
            largest_utilization(&engine, 1000, has_ended_well)
        };
        assert_eq!(share(100, 205, 900, true), 0.77);
        assert_eq!(share(100, 205, 900, false), 0.57);
        assert_eq!(share(800, 205, 900, true), 0.0);
        assert_eq!(share(100, 205, 1001, true), 0.0);
    }
}
