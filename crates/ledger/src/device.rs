//! Each device's total, and how it divides.
//!
//! NVML's figure is the truth. Events say what most of it is, and carry it from one sample to the next.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vramscope_recording::{Gpu, Listed, ProcessId, Sample, Time};
use vramscope_terms::{Device, LARGEST_CONTEXT};

use crate::share::take;
use crate::{Account, Engine, Heap, LARGEST_BLOCK, Ledger, Process, Share};

/// An idle GPU has a few MiB in use that are the driver's own.
const SMALLEST_PROCESS: u64 = 32 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceState {
    pub device: Device,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub total: Option<u64>,
    /// It is simulated, and lets a job go past `total` so that the job's need can be seen.
    #[serde(default)]
    pub can_be_overdrawn: bool,
    /// The tensors of all recorded processes.
    pub live: u64,
    pub split: Arc<Split>,
    /// The job's own fullest moment.
    pub peak: Peak,
    /// The card's fullest moment, if other processes made that another one.
    #[serde(default)]
    pub card_peak: Option<CardPeak>,
    #[serde(default)]
    pub engine: Option<Engine>,
    pub(crate) residents: Vec<ProcessId>,
    others: Vec<Listed>,
    /// What NVML counts as used, and lists under no process.
    unlisted: u64,
    /// The most of that which can be others': how much there was before the job had a context.
    unlisted_before: u64,
    /// NVML has said how much of it is in use.
    #[serde(default)]
    is_measured: bool,
}

/// Of the moments when it was fullest, the one with the most live tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Peak {
    pub split: Arc<Split>,
    pub live: u64,
    pub time: Time,
    /// The ledger's sequence number.
    pub mark: u64,
}

/// It moves only when the split does, which is seldom enough to copy each process's live tensors.
#[derive(Clone, Serialize, Deserialize)]
pub struct CardPeak {
    pub peak: Peak,
    pub accounts: BTreeMap<ProcessId, Vec<Account>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Split {
    pub used: u64,
    pub shares: Vec<Share>,
    /// Processes that are not recorded, and recorded ones that have exited but are still listed.
    pub others: Vec<Listed>,
    /// Processes that NVML does not list, such as other containers'.
    pub hidden: u64,
    pub unexplained: u64,
}

impl Split {
    /// The job's part of `used`.
    pub fn ours(&self) -> u64 {
        self.shares.iter().map(Share::total).sum()
    }

    fn allocated(&self) -> u64 {
        self.shares.iter().map(Share::allocated).sum()
    }

    /// Between two samples an allocation can succeed in room that was freed unseen. The figures that only a
    /// sample refreshes give way first.
    fn fit_into(&mut self, total: u64) {
        let over = &mut self.used.saturating_sub(total);
        if *over == 0 {
            return;
        }
        self.used = total;
        self.others.sort_by_key(|other| Reverse((other.process.is_some(), other.bytes)));
        let others = self.others.iter_mut().filter_map(|other| other.bytes.as_mut());
        others.chain([&mut self.unexplained, &mut self.hidden]).for_each(|bytes| _ = take(bytes, over));
        let steps: [fn(&mut Share, &mut u64); 4] = [
            |share, over| _ = take(&mut share.unexplained, over) + take(&mut share.inherited, over),
            Share::trim_libraries,
            Share::trim_allocator,
            |share, over| _ = take(&mut share.context, over),
        ];
        steps.iter().for_each(|step| self.shares.iter_mut().for_each(|share| step(share, over)));
    }

    /// A MIG card's instances share no memory, so a process's neighbours are those on its own.
    pub(crate) fn keep_instance_of(&mut self, process: &Process, device: usize, all: &[Process]) {
        let instance_of = |process: &Process| process.driver.remainders.get(&device)?.instance;
        if let own @ Some(_) = instance_of(process) {
            self.shares.retain(|share| instance_of(&all[share.process as usize]) == own);
            self.others.retain(|other| other.instance == own);
            let others: u64 = self.others.iter().filter_map(|other| other.bytes).sum();
            self.used = self.ours() + others + self.hidden + self.unexplained;
        }
    }

    /// A failure can come before NVML has been asked about a new context. The driver's own figure for the
    /// whole device then shows what those contexts cost.
    pub(crate) fn catch_up(&mut self, used: u64) {
        let unmeasured = self.shares.iter().filter(|share| share.context == 0).count() as u64;
        if let Some(each) =
            used.saturating_sub(self.used).checked_div(unmeasured).filter(|&each| each <= LARGEST_CONTEXT)
        {
            self.shares.iter_mut().filter(|share| share.context == 0).for_each(|share| share.context = each);
            self.used += each * unmeasured;
        }
    }
}

pub(crate) fn index_of(devices: &mut Vec<DeviceState>, device: Device) -> usize {
    devices.iter().position(|known| known.device == device).unwrap_or_else(|| {
        let (uuid, name, total, live, split, peak, residents, others, unlisted, unlisted_before) =
            Default::default();
        devices.push(DeviceState {
            device,
            uuid,
            name,
            total,
            can_be_overdrawn: false,
            live,
            split,
            peak,
            card_peak: None,
            engine: None,
            residents,
            others,
            unlisted,
            unlisted_before,
            is_measured: false,
        });
        devices.len() - 1
    })
}

/// A GPU that NVML did not describe gets its ordinal as its index, or else the next free one.
pub(crate) fn index_of_uuid(devices: &mut Vec<DeviceState>, uuid: &str, ordinal: u8, total: u64) -> usize {
    let known = devices.iter().position(|known| known.uuid.as_deref() == Some(uuid));
    let index = known.unwrap_or_else(|| {
        let is_free =
            |device: &Device| !devices.iter().any(|known| known.device == *device && known.uuid.is_some());
        let free = (u32::from(ordinal)..).map(Device::Gpu).find(is_free).filter(|_| !uuid.is_empty());
        index_of(devices, free.unwrap_or(Device::Gpu(ordinal.into())))
    });
    let device = &mut devices[index];
    device.uuid = device.uuid.take().or(Some(uuid.into()).filter(|_| !uuid.is_empty()));
    device.total = device.total.or(Some(total).filter(|&total| total > 0));
    index
}

impl DeviceState {
    pub(crate) fn describe(&mut self, gpu: &Gpu) {
        (self.uuid, self.name, self.total) = (Some(gpu.uuid.clone()), gpu.name.clone(), gpu.total);
    }

    /// The most that can be in use at once.
    fn limit(&self) -> u64 {
        self.total.filter(|_| !self.can_be_overdrawn).unwrap_or(u64::MAX)
    }

    /// Whether any recorded process ever used it.
    pub fn was_used(&self) -> bool {
        self.peak.mark > 0
    }

    /// Whether it is a GPU that has nothing on it now but bare contexts of the job's.
    pub(crate) fn is_empty(&self) -> bool {
        let bare = self.split.shares.iter().map(|share| share.context).sum::<u64>();
        self.is_measured && self.live == 0 && self.split.used.saturating_sub(bare) < SMALLEST_PROCESS
    }

    #[inline(always)]
    pub(crate) fn tensors_grew(&mut self, bytes: u64, sequence: u64, now: Time) {
        let sets_peak = self.would_peak_with(bytes);
        self.live += bytes;
        if sets_peak {
            self.set_peak(sequence, now);
        }
    }

    /// Whether a new tensor of this size would make the job's fullest moment.
    #[inline]
    pub(crate) fn would_peak_with(&self, bytes: u64) -> bool {
        let live = self.live + bytes;
        (live > self.peak.live || (live == self.peak.live && self.card_peak.is_some()))
            && self.would_peak_at(live)
    }

    #[inline(never)]
    fn would_peak_at(&self, live: u64) -> bool {
        let (split, peak) = (&self.split, &self.peak);
        // A few kernels that are loaded after the tensors have gone do not make a moment worth showing.
        let is_trifle = live < peak.live
            && split.allocated() <= peak.split.allocated()
            && split.ours() < peak.split.ours() + SMALLEST_PROCESS;
        !is_trifle && (split.ours(), live, split.used) > (peak.split.ours(), peak.live, peak.split.used)
    }

    #[inline(never)]
    fn set_peak(&mut self, mark: u64, time: Time) {
        self.peak = Peak { split: self.split.clone(), live: self.live, time, mark };
        self.card_peak.take_if(|card| card.peak.split.used <= self.split.used);
    }

    /// Now that the neighbours hold less, the job's peak can move and leave the card's behind.
    fn may_leave_card_peak(&self) -> bool {
        let neighbours = |split: &Split| split.used - split.ours();
        self.card_peak.is_none() && neighbours(&self.split) < neighbours(&self.peak.split)
    }

    fn is_card_fullest(&self) -> bool {
        let fullest = self.card_peak.as_ref().map_or(&self.peak, |card| &card.peak);
        (self.split.used, self.live) > (fullest.split.used, fullest.live)
    }

    /// Whether a sample that leaves the split as it is would leave the peaks too.
    pub(crate) fn has_current_peaks(&self) -> bool {
        self.split.ours() == 0
            || !(self.may_leave_card_peak() || self.would_peak_at(self.live) || self.is_card_fullest())
    }

    pub(crate) fn forget_peak(&mut self) {
        (self.peak, self.card_peak) = Default::default();
    }

    /// The card's fullest moment, unless that is the job's own.
    pub fn other_peak(&self) -> Option<&CardPeak> {
        self.card_peak.as_ref().filter(|card| card.peak.mark != self.peak.mark)
    }

    fn consider_peaks(&mut self, index: usize, processes: &[Process], mark: u64, time: Time) {
        let copy = |peak: Peak, accounts: &dyn Fn(&Heap) -> Vec<Account>| {
            let of = |share: &Share| {
                Some((share.process, accounts(processes[share.process as usize].tensors_on(index)?)))
            };
            Some(CardPeak { accounts: peak.split.shares.iter().filter_map(of).collect(), peak })
        };
        if self.may_leave_card_peak() {
            self.card_peak = copy(self.peak.clone(), &|heap| heap.accounts_at_device_peak(self.peak.mark));
        }
        if self.would_peak_at(self.live) {
            self.set_peak(mark, time);
        }
        if self.is_card_fullest() {
            self.card_peak =
                copy(Peak { split: self.split.clone(), live: self.live, time, mark }, &Heap::live_accounts);
        }
    }

    /// A sample shows only that something was taken since the one before. If the peak came in between, a
    /// context was there by then, and the rest is taken to have been unless memory has been returned since.
    fn backdate(&mut self, process: &Process, index: usize, last_sample: Option<Time>) {
        let is_in_between = last_sample.is_none_or(|sampled| sampled <= self.peak.time);
        let at = self.peak.split.shares.iter().position(|share| share.process == process.id);
        let Some(at) = at.filter(|_| is_in_between) else { return };
        let limit = self.limit();
        let (now, split) = (process.share(index), Arc::make_mut(&mut self.peak.split));
        let then = &mut split.shares[at];
        let before = then.total();
        if now.allocated() >= then.allocated() && now.total() > before {
            (then.context, then.inherited, then.unexplained) = (now.context, now.inherited, now.unexplained);
        } else if last_sample.is_none() {
            then.context = now.context;
        }
        split.used = split.used - before + then.total();
        split.fit_into(limit);
        self.card_peak.take_if(|card| card.peak.split.used <= split.used);
    }
}

impl Ledger {
    /// A simulated card refuses workspaces, so that the job does without them as it would on a real one. Such
    /// failures are no news unless the job died.
    pub fn only_simulates_failures(&self, device: &DeviceState) -> bool {
        device.can_be_overdrawn && self.exit_status == Some(0)
    }

    /// A device's split in `earlier`, a past state of this ledger, with what later samples showed about it.
    pub fn split_in_hindsight(&self, earlier: &Ledger, index: usize) -> Option<Arc<Split>> {
        let device = self.devices.get(index)?;
        if earlier.sequence == device.peak.mark {
            return Some(device.peak.split.clone());
        }
        let mut split = earlier.devices.get(index)?.split.clone();
        for at in 0..split.shares.len() {
            let id = split.shares[at].process as usize;
            let [then, now] =
                [earlier, self].map(|ledger| ledger.processes.get(id)?.driver.remainders.get(&index));
            let is_unmeasured = then.is_some_and(|remainder| remainder.sampled.is_none());
            if let Some(context) = now.and_then(|remainder| remainder.first_context).filter(|_| is_unmeasured)
            {
                let split = Arc::make_mut(&mut split);
                (split.shares[at].context, split.used) = (context, split.used + context);
                split.fit_into(device.limit());
            }
        }
        Some(split)
    }

    pub(crate) fn apply_sample(&mut self, sample: &Sample) {
        let index = index_of(&mut self.devices, Device::Gpu(sample.gpu));
        let device = &mut self.devices[index];
        let bytes = |listed: &Listed| listed.bytes.map(|bytes| bytes.min(LARGEST_BLOCK));
        let mut accounted: u64 = sample.processes.iter().filter_map(bytes).sum();
        for id in device.residents.clone() {
            let process = &mut self.processes[id as usize];
            let listed = sample.processes.iter().find(|listed| listed.process == Some(id));
            let last_sample = process.driver.remainders.get(&index).and_then(|remainder| remainder.sampled);
            if let Some(bytes) = listed.and_then(bytes) {
                process.reconcile(index, bytes, self.now);
                device.backdate(process, index, last_sample);
            } else if last_sample.is_none() {
                // NVML gives no figure for it, so its context stays among the device's unexplained.
                accounted += process.share(index).allocated();
            }
            process.driver.remainders.entry(index).and_modify(|remainder| {
                remainder.gone = last_sample.is_some() && listed.and_then(bytes).is_none();
                remainder.instance = listed.and_then(|listed| listed.instance);
            });
        }
        let is_other = |listed: &&Listed| !listed.process.is_some_and(|id| device.residents.contains(&id));
        let others = sample
            .processes
            .iter()
            .filter(is_other)
            .filter(|listed| listed.bytes.is_some_and(|bytes| bytes > 0));
        let known = |id: &ProcessId| (*id as usize) < self.processes.len();
        let other = |listed: &Listed| Listed {
            bytes: bytes(listed),
            process: listed.process.filter(known),
            ..listed.clone()
        };
        device.is_measured = sample.used.is_some();
        device.others = others.map(other).collect();
        device.unlisted = sample.used.unwrap_or(0).min(LARGEST_BLOCK).saturating_sub(accounted);
        if device.residents.is_empty() && !device.was_used() {
            device.unlisted_before = if device.unlisted >= SMALLEST_PROCESS { device.unlisted } else { 0 };
        }
        self.recount(index);
    }

    /// Brings a GPU's split up to date, after anything but a tensor has changed.
    pub(crate) fn recount(&mut self, index: usize) {
        let device = &mut self.devices[index];
        if device.device == Device::Cpu {
            return;
        }
        let residents = device.residents.iter().map(|&id| &self.processes[id as usize]);
        let present =
            residents.filter(|process| !process.driver.remainders.get(&index).is_some_and(|r| r.gone));
        let shares: Vec<Share> = present.map(|process| process.share(index)).collect();
        for share in shares.iter().filter(|share| share.asleep > 0) {
            let remainder =
                self.processes[share.process as usize].driver.remainders.entry(index).or_default();
            remainder.peak_asleep = remainder.peak_asleep.max(share.asleep);
        }
        let hidden = device.unlisted.min(device.unlisted_before);
        let ours: u64 = shares.iter().map(Share::total).sum();
        let used = ours + device.others.iter().filter_map(|other| other.bytes).sum::<u64>() + device.unlisted;
        let mut split = Split {
            used,
            shares,
            others: device.others.clone(),
            hidden,
            unexplained: device.unlisted - hidden,
        };
        split.fit_into(device.limit());
        if *device.split != split {
            device.split = Arc::new(split);
        }
        device.follow_engine(index, &self.processes);
        if ours > 0 {
            device.consider_peaks(index, &self.processes, self.sequence, self.now);
        }
    }
}
