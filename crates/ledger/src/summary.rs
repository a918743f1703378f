//! The ledger's part of a report.

use std::collections::BTreeMap;

use vramscope_report::{
    Category, Device, DeviceReport, DeviceUse, Job, LineUse, Moment, ProcessReport, Report, Role, Row,
};
use vramscope_wire::Space;

use crate::{Account, DeviceState, Heap, HeapKind, Ledger, Process, Share, Split};

const LINES_KEPT: usize = 20;

impl Ledger {
    /// Everything but the findings.
    pub fn summary(&self) -> Report {
        let mut devices: Vec<(usize, &DeviceState)> =
            self.devices.iter().enumerate().filter(|(_, d)| d.was_used()).collect();
        devices.sort_by_key(|(_, device)| device.device);
        let mut notices = self.notices.clone();
        if self.dropped_events() > 0 {
            let count = vramscope_report::Count(self.dropped_events());
            notices.push(format!(
                "{count} events were dropped, so figures are approximate; findings rest only on what followed"
            ));
        }
        Report {
            dropped_events: self.dropped_events(),
            approximate: self.dropped_events() > 0,
            processes: self.processes.iter().map(|process| self.process_report(process)).collect(),
            devices: devices.into_iter().map(|(index, device)| self.device_report(index, device)).collect(),
            notices,
            job: self.job.as_ref().map(|job| Job {
                command: job.command.clone(),
                seconds: self.now.seconds(),
                exit_status: self.exit_status,
                signal: self.fatal_signal.clone(),
            }),
            ..Report::default()
        }
    }

    fn host(&self) -> Option<String> {
        self.job.as_ref().map(|job| job.host.clone())
    }

    fn is_running(&self) -> bool {
        self.job.is_some() && self.exit_status.is_none()
    }

    fn process_report(&self, process: &Process) -> ProcessReport {
        let use_of = |heap: &Heap| {
            let beside = |wanted: fn(HeapKind) -> bool| {
                process.heaps.iter().filter(move |other| other.device == heap.device && wanted(other.kind))
            };
            let on_cpu = heap.kind == HeapKind::Tensors(Space::Cpu);
            DeviceUse {
                device: self.device_of(heap).device,
                allocations: heap.allocations,
                frees: heap.frees,
                peak_allocated_bytes: heap.peak,
                allocated_bytes: heap.live,
                reserved_bytes: if on_cpu { heap.live } else { heap.reserved },
                peak_reserved_bytes: if on_cpu { heap.peak } else { heap.peak_reserved },
                imported_bytes: beside(|kind| matches!(kind, HeapKind::Imported(_)))
                    .map(|heap| heap.live)
                    .sum(),
                peak_shared_bytes: beside(|kind| kind == HeapKind::Tensors(Space::Shared))
                    .map(|heap| heap.peak)
                    .sum(),
                peak_pinned_bytes: beside(|kind| kind == HeapKind::Pinned).map(|heap| heap.peak).sum(),
                peak_managed_bytes: beside(|kind| matches!(kind, HeapKind::Managed(_)))
                    .map(|heap| heap.peak)
                    .sum(),
                peak_lines: self.lines(heap, &heap.accounts_at_peak()),
                capacity: Default::default(),
            }
        };
        let mut used: Vec<usize> = process
            .heaps
            .iter()
            .map(|heap| heap.device)
            .chain(process.driver.remainders.keys().copied())
            .collect();
        used.sort_by_key(|&device| self.devices[device].device);
        used.dedup();
        let on = |device: usize| match process.tensors_on(device) {
            Some(heap) => use_of(heap),
            None => use_of(&Heap::new(HeapKind::Pinned, device)),
        };
        ProcessReport {
            pid: process.about.pid,
            role: self.role_of(process),
            rank: self.rank_of(process),
            host: self.host(),
            node: None,
            running: self.is_running() && process.ended.is_none(),
            steps: process.steps(&self.code),
            censuses: process.census.count,
            partial_censuses: process.census.partial_count,
            census_seconds: process.census.pause_micros as f64 / 1e6,
            longest_census_seconds: process.census.longest_pause_micros as f64 / 1e6,
            devices: used.into_iter().map(on).collect(),
        }
    }

    /// Accounts merged by role and by the line that they are blamed on, largest first. The smallest are
    /// summed by role alone.
    pub fn lines(&self, heap: &Heap, accounts: &[Account]) -> Vec<LineUse> {
        self.lines_up_to(LINES_KEPT, heap, accounts)
    }

    /// The same, naming as many as `kept`.
    pub fn lines_up_to(&self, kept: usize, heap: &Heap, accounts: &[Account]) -> Vec<LineUse> {
        let mut merged = BTreeMap::<_, u64>::new();
        for account in accounts {
            *merged
                .entry((self.code.blame(heap.sites[account.site as usize].stack), account.role))
                .or_default() += account.bytes;
        }
        let mut merged: Vec<_> = merged.into_iter().collect();
        merged.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let mut rest = BTreeMap::<Role, u64>::new();
        for ((_, role), bytes) in merged.split_off(merged.len().min(kept)) {
            *rest.entry(role).or_default() += bytes;
        }
        let named = merged.into_iter().map(|((place, role), bytes)| LineUse {
            location: place.map(|p| self.code.location(p)),
            role,
            bytes,
        });
        named.chain(rest.into_iter().map(|(role, bytes)| LineUse { location: None, role, bytes })).collect()
    }

    fn device_report(&self, index: usize, device: &DeviceState) -> DeviceReport {
        let mark = device.peak.mark;
        let peak = self.rows(index, &device.peak.split, mark, |heap| heap.accounts_at_device_peak(mark));
        let moment = |rows: Vec<Row>, seconds| Moment {
            used_bytes: rows.iter().map(|row| row.bytes).sum(),
            seconds: Some(seconds),
            rows,
        };
        DeviceReport {
            device: device.device,
            host: self.host(),
            node: None,
            source: None,
            name: device.name.clone(),
            uuid: device.uuid.clone(),
            total_bytes: device.total,
            peak: moment(peak, device.peak.time.seconds()),
            now: self.is_running().then(|| moment(self.rows_now(index), self.now.seconds())),
        }
    }

    /// How the device of this index divides after the latest entry.
    pub fn rows_now(&self, index: usize) -> Vec<Row> {
        self.rows(index, &self.devices[index].split, self.sequence, Heap::live_accounts)
    }

    fn rows(
        &self,
        device: usize,
        split: &Split,
        moment: u64,
        accounts: impl Fn(&Heap) -> Vec<Account>,
    ) -> Vec<Row> {
        let row = |pid, category, bytes| Row { pid, category, bytes, name: None, lines: Vec::new() };
        let alive = self.processes.iter().filter(|process| process.was_alive_at(moment));
        // The CPU has no split: it is only ever tensors.
        let on_cpu = self.devices[device].device == Device::Cpu;
        let cpu_shares: Vec<Share> =
            alive.filter(|_| on_cpu).map(|p| Share { process: p.id, ..Share::default() }).collect();
        let mut rows = Vec::new();
        for share in split.shares.iter().chain(&cpu_shares) {
            let process = &self.processes[share.process as usize];
            let pid = process.about.pid;
            rows.push(row(pid, Category::Context, share.context));
            for (library, &bytes) in &share.libraries {
                rows.push(Row { name: Some(library.clone()), ..row(pid, Category::Library, bytes) });
            }
            let mut idle = share.reserved;
            if let Some(heap) = process.tensors_on(device) {
                let (sent, kept): (Vec<_>, Vec<_>) =
                    accounts(heap).into_iter().partition(|account| account.role == Role::Sent);
                for (category, accounts) in [(Category::Tensors, kept), (Category::Ipc, sent)] {
                    let bytes = accounts.iter().map(|account| account.bytes).sum();
                    idle = idle.saturating_sub(bytes);
                    rows.push(Row { lines: self.lines(heap, &accounts), ..row(pid, category, bytes) });
                }
            }
            rows.push(row(pid, Category::IdleCache, idle));
            rows.push(Row {
                name: Some("its sender has exited".into()),
                ..row(pid, Category::Ipc, share.inherited)
            });
            rows.push(row(pid, Category::Unexplained, share.unexplained));
        }
        for other in &split.others {
            rows.push(Row {
                name: other.name.clone(),
                ..row(Some(other.pid), Category::OtherProcesses, other.bytes.unwrap_or(0))
            });
        }
        rows.extend([
            row(None, Category::OtherProcesses, split.hidden),
            row(None, Category::Unexplained, split.unexplained),
        ]);
        rows.retain(|row| row.bytes > 0);
        rows
    }
}
