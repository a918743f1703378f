//! A snapshot as metrics. No label holds a PID, a rank's number or an argument, so the series stay few.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use vramscope_report::{Category, Device, printable};

use crate::snapshot::ProcessKind;
use crate::{Mark, ProcessUse, Snapshot};

const MAX_JOB_NAMES: usize = 32;
const LONGEST_JOB_NAME: usize = 64;
const NAME_KEPT_FOR: Duration = Duration::from_secs(3600);

const DRIVER_UP: Metric = ("driver_up", "Whether the NVIDIA driver could be queried");
const CAPACITY: Metric = ("gpu_capacity_bytes", "The GPU's memory");
const USED: Metric = ("gpu_used_bytes", "The GPU's used memory, as nvidia-smi shows it");
const MIG_CAPACITY: Metric = ("mig_capacity_bytes", "A MIG instance's memory");
const MIG_USED: Metric = ("mig_used_bytes", "A MIG instance's used memory");
const ASLEEP: Metric = ("asleep_bytes", "Memory that is off the card, and comes back when its job wakes");
const MEMORY: Metric = ("memory_bytes", "Used memory by job, role and category");
const STRAY: Metric = ("stray_context_bytes", "Memory of processes on a GPU where they do no work");
const ORPHANED: Metric = ("orphaned_bytes", "Memory of workers that outlived their parent");
const GROWTH: Metric = ("growth_bytes_per_second", "Steady growth found in recorded jobs");
const FINDINGS: Metric = ("findings", "Current findings of recorded jobs");

/// A name and its help.
type Metric = (&'static str, &'static str);
type Labels = Vec<(&'static str, String)>;

/// The values that the `job_name` label may take, with the time when each was last used.
#[derive(Default)]
pub(super) struct JobNames(HashMap<String, Instant>);

impl JobNames {
    fn label(&mut self, process: Option<&ProcessUse>, now: Instant) -> String {
        let Some(name) = process.and_then(|process| process.name.as_deref()) else { return "unknown".into() };
        let name: String = printable(name).chars().take(LONGEST_JOB_NAME).collect();
        self.0.retain(|_, used| now.duration_since(*used) < NAME_KEPT_FOR);
        if self.0.len() >= MAX_JOB_NAMES && !self.0.contains_key(&name) {
            return "other".into();
        }
        self.0.insert(name.clone(), now);
        name
    }
}

#[derive(Default)]
struct Sums(BTreeMap<Metric, Family<Labels, Gauge<f64, AtomicU64>>>);

impl Sums {
    fn add(&mut self, metric: Metric, labels: &[(&'static str, &str)], value: f64) {
        let labels = labels.iter().map(|&(key, value)| (key, value.to_owned())).collect();
        self.0.entry(metric).or_default().get_or_create(&labels).inc_by(value);
    }

    /// What is unknown is absent, never zero.
    fn add_bytes(&mut self, metric: Metric, labels: &[(&'static str, &str)], bytes: Option<u64>) {
        if let Some(bytes) = bytes {
            self.add(metric, labels, bytes as f64);
        }
    }
}

pub(super) fn encode(snapshot: &Snapshot, names: &mut JobNames, now: Instant) -> String {
    let mut sums = Sums::default();
    for gpu in &snapshot.devices {
        let on = ("gpu", &*gpu_label(Some(gpu.device)));
        let card = [on, ("uuid", gpu.uuid.as_deref().unwrap_or("unknown")), ("model", &gpu.name)];
        sums.add_bytes(CAPACITY, &card, gpu.total_bytes);
        sums.add_bytes(USED, &card, gpu.used_bytes);
        for instance in &gpu.instances {
            let labels = [on, ("mig", &instance.number.to_string())];
            sums.add_bytes(MIG_CAPACITY, &labels, instance.total_bytes);
            sums.add_bytes(MIG_USED, &labels, instance.used_bytes);
        }
        let nobody = [on, ("job_name", "unknown"), ("role", "unknown"), ("category", "unlisted")];
        sums.add_bytes(MEMORY, &nobody, gpu.unlisted_bytes);
        for process in &gpu.processes {
            let job = ("job_name", &*names.label(Some(process), now));
            let role = ("role", role_label(process.kind));
            if process.rows.is_empty() {
                sums.add_bytes(MEMORY, &[on, job, role, ("category", "unrecorded")], process.bytes);
            }
            for row in &process.rows {
                sums.add_bytes(
                    MEMORY,
                    &[on, job, role, ("category", category_label(row.category))],
                    Some(row.bytes),
                );
            }
            sums.add_bytes(ASLEEP, &[on, job], process.asleep_bytes.filter(|&bytes| bytes > 0));
            for mark in &process.marks {
                match mark {
                    Mark::StrayContext => {
                        sums.add_bytes(STRAY, &[on, job, ("evidence", "recorded")], process.bytes)
                    }
                    Mark::LikelyStrayContext => {
                        sums.add_bytes(STRAY, &[on, job, ("evidence", "inferred")], process.bytes)
                    }
                    Mark::Orphan => sums.add_bytes(ORPHANED, &[on, job], process.bytes),
                    Mark::PeerMapping | Mark::NotVisible => {}
                }
            }
        }
    }
    for finding in &snapshot.findings {
        let process =
            snapshot.uses().map(|(_, process)| process).find(|process| finding.pids.contains(&process.pid));
        let (on, job) = (("gpu", &*gpu_label(finding.device)), ("job_name", &*names.label(process, now)));
        let (kind, severity) = (finding.kind.to_string(), finding.severity.to_string());
        sums.add(FINDINGS, &[on, job, ("kind", &kind), ("severity", &severity)], 1.0);
        if let Some(rate) = finding.growth.as_ref().and_then(|growth| growth.bytes_per_second) {
            sums.add(GROWTH, &[on, job], rate);
        }
    }

    let mut registry = Registry::with_prefix("vramscope");
    let driver_up: Gauge = Gauge::default();
    driver_up.set((!snapshot.devices.is_empty()).into());
    registry.register(DRIVER_UP.0, DRIVER_UP.1, driver_up);
    for ((name, help), family) in sums.0 {
        registry.register(name, help, family);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String takes any text");
    text
}

fn gpu_label(device: Option<Device>) -> String {
    match device {
        Some(Device::Gpu(index)) => index.to_string(),
        Some(Device::Cpu) | None => "none".into(),
    }
}

fn role_label(kind: ProcessKind) -> &'static str {
    match kind {
        ProcessKind::Main => "main",
        ProcessKind::Launcher => "launcher",
        ProcessKind::Rank => "rank",
        ProcessKind::LoaderWorker => "loader",
        ProcessKind::Worker => "worker",
        ProcessKind::Other => "other",
        ProcessKind::Unknown => "unknown",
    }
}

fn category_label(category: Category) -> &'static str {
    match category {
        Category::Context => "context",
        Category::Library => "library",
        Category::Tensors => "tensors",
        Category::IdleCache => "idle-cache",
        Category::Ipc => "ipc",
        Category::OtherProcesses | Category::Unexplained => "unexplained",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{busy_machine, gpu, holding, identity};

    #[test]
    fn metrics() {
        let text = encode(&busy_machine(), &mut JobNames::default(), Instant::now());
        let mut series: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        series.sort_unstable();
        insta::assert_snapshot!(series.join("\n"));
    }

    #[test]
    fn a_workers_name_does_not_choose_its_label() {
        let worker = holding(&identity(7, "python|-c|from multiprocessing.spawn import spawn_main", None), 1);
        let named = crate::ProcessUse { role: Some("rank_candidates 1".into()), ..worker };
        let snapshot = Snapshot { devices: vec![gpu(0, vec![named])], ..Snapshot::default() };
        let text = encode(&snapshot, &mut JobNames::default(), Instant::now());
        assert!(text.contains(r#"role="worker""#), "{text}");
    }

    #[test]
    fn a_sweep_of_many_scripts_makes_few_series_and_loses_no_byte() {
        let sweep = |first: u32| {
            let trials =
                (first..first + 100).map(|n| holding(&identity(n, &format!("python|trial{n}.py"), None), 1));
            Snapshot { devices: vec![gpu(0, trials.collect())], ..Snapshot::default() }
        };
        let (mut names, start) = (JobNames::default(), Instant::now());
        let mut scrape = |first, at| {
            let text = encode(&sweep(first), &mut names, at);
            let values =
                text.lines().filter(|line| line.contains("unrecorded")).map(|line| line.rsplit(' ').next());
            let values: Vec<f64> = values.map(|value| value.unwrap().parse().unwrap()).collect();
            assert_eq!(values.iter().sum::<f64>(), f64::from(100 << 20));
            values.len()
        };
        assert_eq!(scrape(100, start), MAX_JOB_NAMES + 1);
        assert_eq!(scrape(200, start), 1);
        assert_eq!(scrape(200, start + NAME_KEPT_FOR), MAX_JOB_NAMES + 1);
    }
}
