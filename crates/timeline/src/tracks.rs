//! A timeline's figures, kept as changes from one moment to the next. Most memory sits still.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use vramscope_ledger::{Account, Ledger, Split};
use vramscope_recording::ProcessId;
use vramscope_report::{Category, EXITING, Role};

use crate::{Moment, Timeline};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    Recorded(ProcessId),
    Other { pid: u32, name: Option<String> },
    Nobody,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum What {
    /// `site` indexes the sites of the owner's tensors on this device. It is absent for a sum of several.
    Tensors {
        role: Role,
        site: Option<u32>,
    },
    /// Tensors of which only the total is known.
    Unsorted,
    Else {
        category: Category,
        name: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub owner: Owner,
    pub what: What,
}

/// One owner's bytes of one kind.
#[derive(Clone, Debug)]
pub struct Track {
    pub key: Key,
    /// The index of a moment, and the difference from the one before. In order.
    pub changes: Vec<(u32, i64)>,
}

impl Track {
    /// Each moment at which it changes, and its bytes from then on.
    pub fn levels(&self) -> impl Iterator<Item = (usize, u64)> {
        self.changes.iter().scan(0, |level, &(moment, change)| {
            *level += change;
            Some((moment as usize, *level as u64))
        })
    }

    pub fn highest(&self) -> u64 {
        self.levels().map(|(_, bytes)| bytes).max().unwrap_or(0)
    }
}

impl Timeline {
    /// Its tracks, summed by the key that each is given.
    pub fn sums<K: Ord>(&self, key: impl Fn(&Key) -> Option<K>) -> BTreeMap<K, Vec<u64>> {
        let mut changes = BTreeMap::<K, Vec<i64>>::new();
        for (key, track) in self.tracks.iter().filter_map(|track| Some((key(&track.key)?, track))) {
            let sum = changes.entry(key).or_insert_with(|| vec![0; self.moments.len()]);
            track.changes.iter().for_each(|&(moment, change)| sum[moment as usize] += change);
        }
        let levels = |changes: Vec<i64>| {
            let mut level = 0;
            changes
                .into_iter()
                .map(|change| {
                    level += change;
                    level as u64
                })
                .collect()
        };
        changes.into_iter().map(|(key, changes)| (key, levels(changes))).collect()
    }

    /// Sums the smallest sites by role, so that the rest take at most `room` changes. No total moves.
    pub fn simplify(&mut self, mut room: usize) {
        let mut tracks = std::mem::take(&mut self.tracks);
        tracks.sort_by_cached_key(|track| Reverse(track.highest()));
        let mut figures = Figures::default();
        for Track { mut key, changes } in tracks {
            // A site's own name takes room too.
            if let What::Tensors { site: site @ Some(_), .. } = &mut key.what {
                room = room.saturating_sub(changes.len() + 8);
                *site = site.filter(|_| room > 0);
            }
            let sum = figures.0.entry(key).or_default();
            changes.into_iter().for_each(|(moment, change)| sum.add(moment, change));
        }
        self.tracks = figures.into_tracks(self.moments.len());
    }
}

/// A track's changes while they are being gathered: in any order, and a moment may come more than once.
#[derive(Default)]
struct Changes(Vec<(u32, i64)>);

impl Changes {
    #[inline]
    fn add(&mut self, moment: u32, change: i64) {
        if let Some((_, sum)) = self.0.last_mut().filter(|(latest, _)| *latest == moment) {
            *sum += change;
            return;
        }
        // So the list stays within a few times the number of moments, however many blocks there are.
        if self.0.len() == self.0.capacity() {
            self.settle();
            self.0.reserve(self.0.len() / 2);
        }
        self.0.push((moment, change));
    }

    /// Leaves them in order, with one for each moment at which the bytes change.
    fn settle(&mut self) {
        self.0.sort_by_key(|&(moment, _)| moment);
        self.0.dedup_by(|later, earlier| (later.0 == earlier.0).then(|| earlier.1 += later.1).is_some());
        self.0.retain(|&(_, change)| change != 0);
    }
}

#[derive(Default)]
struct Figures(FxHashMap<Key, Changes>);

impl Figures {
    fn into_tracks(self, moments: usize) -> Vec<Track> {
        let track = |(key, mut changes): (Key, Changes)| {
            changes.settle();
            let Changes(mut changes) = changes;
            changes.retain(|&(moment, _)| (moment as usize) < moments);
            changes.shrink_to_fit();
            (!changes.is_empty()).then_some(Track { key, changes })
        };
        let mut tracks: Vec<Track> = self.0.into_iter().filter_map(track).collect();
        tracks.sort_by(|one, other| one.key.cmp(&other.key));
        tracks
    }
}

/// A timeline while it is being filled in.
pub(crate) struct Draft {
    pub device: usize,
    /// The process that allocates most on it.
    pub busiest: Option<usize>,
    pub moments: Vec<Moment>,
    pub peak: usize,
    pub failures: Vec<(usize, (u32, usize))>,
    figures: Figures,
    /// Live tensors that were not on the card, in order of moment.
    absent: Vec<Absent>,
}

struct Absent {
    moment: usize,
    process: ProcessId,
    /// Unknown where the driver just lists less than the events.
    site: Option<u32>,
    bytes: u64,
}

impl Draft {
    pub fn new(end: &Ledger, device: usize) -> Draft {
        let users = end
            .processes
            .iter()
            .filter_map(|p| Some((p.backwards, p.tensors_on(device)?.allocations, p.id as usize)));
        let (moments, peak, failures, figures, absent) = Default::default();
        Draft { device, busiest: users.max().map(|(.., id)| id), moments, peak, failures, figures, absent }
    }

    pub fn hold(&mut self, owner: Owner, what: What, moments: Range<usize>, bytes: u64) {
        if bytes > 0 && !moments.is_empty() {
            let changes = self.figures.0.entry(Key { owner, what }).or_default();
            changes.add(moments.start as u32, bytes as i64);
            changes.add(moments.end as u32, -(bytes as i64));
        }
    }

    /// Adds to the latest moment.
    pub fn add(&mut self, owner: Owner, what: What, bytes: u64) {
        self.hold(owner, what, self.moments.len() - 1..self.moments.len(), bytes);
    }

    pub fn add_else(&mut self, owner: Owner, category: Category, name: Option<&str>, bytes: u64) {
        self.add(owner, What::Else { category, name: name.map(Into::into) }, bytes);
    }

    pub fn add_accounts(&mut self, process: ProcessId, accounts: &[Account]) {
        for &Account { site, role, bytes } in accounts {
            self.add(Owner::Recorded(process), What::Tensors { role, site: Some(site) }, bytes);
        }
    }

    /// Everything but tensors. `live` gives each process's, which the idle cache is the rest of.
    pub fn add_split(&mut self, split: &Split, live: impl Fn(ProcessId) -> u64) {
        for share in &split.shares {
            let (moment, process) = (self.moments.len() - 1, share.process);
            let asleep = share.asleep_tensors.iter().map(|account| (Some(account.site), account.bytes));
            let on_card = share.live_on_card(live(process));
            let rest = (live(process) - on_card).saturating_sub(asleep.clone().map(|(_, bytes)| bytes).sum());
            let absent = asleep.chain([(None, rest)]).filter(|&(_, bytes)| bytes > 0);
            self.absent.extend(absent.map(|(site, bytes)| Absent { moment, process, site, bytes }));
            let libraries =
                share.libraries.iter().map(|(name, &bytes)| (Category::Library, Some(name.as_str()), bytes));
            let rows = [
                (Category::Context, None, share.context),
                (Category::IdleCache, None, share.reserved - on_card),
                (Category::Ipc, Some("its sender has exited"), share.inherited),
                (Category::Unexplained, None, share.unexplained),
            ];
            for (category, name, bytes) in libraries.chain(rows) {
                self.add_else(Owner::Recorded(share.process), category, name, bytes);
            }
        }
        for other in &split.others {
            let (stranger, bytes) =
                (Owner::Other { pid: other.pid, name: other.name.clone() }, other.bytes.unwrap_or(0));
            match other.process {
                Some(id) => self.add_else(Owner::Recorded(id), Category::Unexplained, Some(EXITING), bytes),
                None => self.add_else(stranger, Category::OtherProcesses, None, bytes),
            }
        }
        self.add_else(Owner::Nobody, Category::OtherProcesses, None, split.hidden);
        self.add_else(Owner::Nobody, Category::Unexplained, None, split.unexplained);
    }

    /// A tensor's track is known only once it has died, so what was off the card is taken out at the end.
    fn take_out_absent(&mut self) {
        let absent = std::mem::take(&mut self.absent);
        let is_in = |absent: &Absent, Key { owner, what }: &Key| {
            let is_of_site = match *what {
                What::Tensors { site, .. } => absent.site.is_none() || absent.site == site,
                What::Unsorted => true,
                What::Else { .. } => false,
            };
            is_of_site && *owner == Owner::Recorded(absent.process)
        };
        let mut tracks: Vec<_> = self.figures.0.iter_mut().collect();
        tracks.sort_by_key(|(key, _)| *key);
        let mut left: Vec<u64> = absent.iter().map(|absent| absent.bytes).collect();
        for (key, changes) in tracks {
            changes.settle();
            let (mut ahead, mut level, mut corrections) = (changes.0.iter().peekable(), 0, Vec::new());
            for (absent, left) in
                absent.iter().zip(&mut left).filter(|(absent, left)| **left > 0 && is_in(absent, key))
            {
                let moment = absent.moment as u32;
                while let Some((_, change)) = ahead.next_if(|(at, _)| *at <= moment) {
                    level += change;
                }
                let of_moment = corrections.iter().rev().take_while(|(at, _)| *at == moment);
                let taken_already: i64 = of_moment.map(|(_, taken)| taken).sum();
                let taken = (level - taken_already).clamp(0, *left as i64);
                *left -= taken as u64;
                corrections.push((moment, taken));
            }
            for (moment, taken) in corrections {
                changes.add(moment, -taken);
                changes.add(moment + 1, taken);
            }
        }
    }

    pub fn finish(mut self) -> Timeline {
        self.take_out_absent();
        let Draft { device, moments, peak, failures, figures, .. } = self;
        Timeline { device, tracks: figures.into_tracks(moments.len()), moments, peak, failures }
    }
}
