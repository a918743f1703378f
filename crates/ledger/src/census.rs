//! Joins a census, which knows holders by address, to the blocks, which know their lines.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use vramscope_recording::Time;
use vramscope_terms::Role;
use vramscope_wire::census::{Census, Container, Contents, Length, Path, Root, Seen, Step, Usage};
use vramscope_wire::task;

use crate::heap::Block;
use crate::ownership::Ownership;
use crate::{Books, Owned, Process, Site, roles};

const HOLDERS_PER_SITE: usize = 8;
/// Reference-counted shared memory keeps a header of this size before its data.
const SHARED_HEADER: u64 = 64;

/// One way in which a site's blocks were held, as of the census that found the most of them held so.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub path: Arc<Path>,
    pub bytes: u64,
    pub blocks: u64,
    /// This line's share of what the same holder had before the recording began. It is not in `bytes`.
    #[serde(default)]
    pub earlier: u64,
    /// How much of `bytes` the tensors cover.
    pub viewed: u64,
    /// Of each container on the path, in order. Older recordings have none.
    #[serde(default)]
    pub lengths: Vec<Length>,
    pub shape: Option<String>,
    pub usage: Option<Usage>,
    /// How many censuses found it.
    pub sightings: u64,
    /// A census found it just as an allocation failed.
    pub at_failure: bool,
    /// No census found it before the program had ended.
    #[serde(default)]
    pub only_at_exit: bool,
    pub time: Time,
    pub last_seen: Time,
    /// Of all the censuses that found it. It is plain if one says so, and none says otherwise.
    #[serde(default)]
    pub contents: Contents,
    /// How many blocks the census at exit found, if none of them had ever been written to.
    #[serde(default)]
    pub unwritten_at_exit: u64,
}

/// What censuses found besides holders.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CensusFacts {
    pub count: u64,
    pub partial_count: u64,
    pub pause_micros: u64,
    pub longest_pause_micros: u64,
    pub latest_is_partial: bool,
    /// In the latest census, most parameters belonged to modules in `eval()` mode.
    pub in_eval_mode: bool,
    pub optimizers: Vec<String>,
    pub owned: Vec<Owned>,
    /// The name and the file of each module of the user's.
    pub users_modules: BTreeSet<(String, String)>,
    pub has_hooks: bool,
    /// A loader worker's containers, each at its first size and at its largest.
    pub dataset: Vec<(u64, Container)>,
}

impl CensusFacts {
    fn add(&mut self, census: &Census) {
        self.count += 1;
        self.partial_count += u64::from(census.partial);
        self.pause_micros = self.pause_micros.saturating_add(census.pause_micros);
        self.longest_pause_micros = self.longest_pause_micros.max(census.pause_micros);
        self.latest_is_partial = census.partial;
        self.users_modules.extend(census.users_modules.iter().cloned());
        self.has_hooks |= census.has_hooks;
        if census.tasks & task::EXIT == 0 {
            self.in_eval_mode = census.eval_bytes > census.train_bytes;
        }
        if !census.optimizers.is_empty() {
            self.optimizers = census.optimizers.clone();
        }
    }

    fn add_dataset(&mut self, containers: &[Container]) {
        for container in containers {
            let has_room = self.dataset.len() < 16;
            match self.dataset.iter_mut().find(|(_, known)| known.path == container.path) {
                Some((_, known)) if container.bytes > known.bytes => *known = container.clone(),
                None if has_room => self.dataset.push((container.bytes, container.clone())),
                _ => (),
            }
        }
    }
}

impl Process {
    pub(crate) fn join_census(&mut self, census: &Census, books: &Books) {
        self.census.add_dataset(&census.dataset);
        if census.tasks & task::CENSUS == 0 {
            return;
        }
        self.census.add(census);
        if let Some(failure) = self.failures.last_mut().filter(|_| census.tasks & task::OOM != 0) {
            (failure.allowed, failure.in_eval_mode) = (census.allowed, self.census.in_eval_mode);
        }
        let (mut traced, mut ownership) = (FxHashSet::default(), Ownership::default());
        let only_at_exit = census.tasks & task::EXIT != 0;
        let at_failure = census.tasks & task::OOM != 0;
        // The exception that ends a program, or is being handled, holds its frames only in passing.
        let is_in_flight = |root: &Root| match root {
            Root::Handling => !at_failure,
            Root::Global { module, .. } => module == "sys" && only_at_exit,
            _ => false,
        };
        for holding in &census.holdings {
            let path = Arc::new(holding.path.clone());
            let is_saved = matches!(path.steps.last(), Some(Step::Graph { .. }));
            let mut by_site = FxHashMap::<(u16, u32), Holder>::default();
            for seen in &holding.blocks {
                let Some(block) = self.identify(seen, is_saved, books) else { continue };
                traced.insert(block.born);
                ownership.add(seen, &block, &path);
                by_site
                    .entry((block.heap, block.site))
                    .or_insert_with(|| Holder::new(&path, books.now))
                    .add(seen, &block);
            }
            by_site.values_mut().for_each(|holder| holder.lengths.clone_from(&holding.lengths));
            self.credit_earlier(&mut by_site);
            for ((heap, site), holder) in by_site.into_iter().filter(|_| !is_in_flight(&path.root)) {
                let contents = holding.contents;
                let unwritten_at_exit = if only_at_exit && contents.is_unwritten { holder.blocks } else { 0 };
                let holder = Holder { at_failure, only_at_exit, contents, unwritten_at_exit, ..holder };
                self.heaps[usize::from(heap)].sites[site as usize].add_holder(holder);
            }
        }
        self.keep_ownership(ownership, census);
        if !census.partial {
            self.note_untraced(&traced, census.exhaustive, books);
        }
    }

    pub(crate) fn is_shared(&self, seen: &Seen) -> bool {
        !seen.on_gpu && self.blocks.contains_key(&seen.address.wrapping_sub(SHARED_HEADER))
    }

    /// The block that a storage lies in, after giving it the role that the census saw.
    fn identify(&mut self, seen: &Seen, is_saved: bool, books: &Books) -> Option<Block> {
        let address = [seen.address, seen.address.wrapping_sub(SHARED_HEADER)]
            .into_iter()
            .find(|at| self.blocks.contains_key(at));
        let Some(block) = address.and_then(|address| self.blocks.get_mut(&address)) else {
            if let Some(pinned) = self.driver.block_at(seen.address).filter(|_| !seen.on_gpu) {
                return Some(pinned);
            }
            let (start, import) = self.driver.imports.range(..=seen.address).next_back()?;
            return (seen.address - start < import.block.size)
                .then_some(Block { size: seen.size.min(crate::LARGEST_BLOCK), ..import.block });
        };
        let heap = &mut self.heaps[usize::from(block.heap)];
        let role = match seen.usage {
            Some(Usage::Parameter) => Role::Parameter,
            Some(Usage::Buffer) => Role::Buffer,
            Some(Usage::Gradient) => Role::Gradient,
            Some(Usage::OptimizerState) => Role::OptimizerState,
            // Events tell this of any block that was saved while they were recorded.
            None if is_saved && heap.sites[block.site as usize].earlier.is_some() => Role::Activation,
            None => block.role,
        };
        // With gradient_as_bucket_view, gradients are views of the buckets.
        if role != block.role && !matches!(block.role, Role::Communication | Role::Sent) {
            heap.change_role(block, role, books.devices[heap.device].peak.mark);
        }
        Some(*block)
    }

    /// Of what Python cannot reach, a lasting block of a cuBLAS workspace's size is one.
    fn note_untraced(&mut self, traced: &FxHashSet<u64>, exhaustive: bool, books: &Books) {
        let mut untraced = FxHashMap::<(u16, u32), u64>::default();
        for block in self.blocks.values_mut().filter(|block| !traced.contains(&block.born)) {
            let heap = &mut self.heaps[usize::from(block.heap)];
            let site = &heap.sites[block.site as usize];
            let outlived_others =
                block.step < self.backwards as u32 || site.allocations > site.live_blocks + 1;
            let could_be_workspace = roles::WORKSPACE_SIZES.contains(&block.size)
                && matches!(block.role, Role::Other | Role::Gradient)
                && matches!(heap.kind, crate::HeapKind::Tensors(vramscope_wire::Space::Gpu(_)));
            if could_be_workspace && outlived_others && block.saved_in.is_none() && block.step <= 1 {
                heap.change_role(block, Role::Workspace, books.devices[heap.device].peak.mark);
            }
            *untraced.entry((block.heap, block.site)).or_default() += block.size;
        }
        for ((heap, site), bytes) in untraced.into_iter().filter(|_| exhaustive) {
            let site = &mut self.heaps[usize::from(heap)].sites[site as usize];
            site.untraced = site.untraced.max(bytes);
        }
    }
}

impl Holder {
    fn new(path: &Arc<Path>, now: Time) -> Holder {
        let (bytes, blocks, viewed, lengths, shape, usage) = Default::default();
        Holder {
            path: path.clone(),
            bytes,
            blocks,
            earlier: 0,
            viewed,
            lengths,
            shape,
            usage,
            only_at_exit: false,
            sightings: 1,
            at_failure: false,
            time: now,
            last_seen: now,
            contents: Contents::default(),
            unwritten_at_exit: 0,
        }
    }

    fn add(&mut self, seen: &Seen, block: &Block) {
        self.bytes += block.size;
        self.blocks += 1;
        self.viewed += seen.viewed.filter(|&viewed| viewed < seen.size).unwrap_or(block.size).min(block.size);
        self.shape = self.shape.take().or_else(|| seen.shape.clone());
        self.usage = self.usage.or(seen.usage);
    }

    /// Whether two paths are the same but for the length of an autograd chain.
    pub fn is_like(&self, other: &Holder) -> bool {
        let alike =
            |(a, b): (&Step, &Step)| matches!((a, b), (Step::Graph { .. }, Step::Graph { .. })) || a == b;
        let (a, b) = (&self.path, &other.path);
        a.root == b.root && a.steps.len() == b.steps.len() && a.steps.iter().zip(&b.steps).all(alike)
    }
}

impl Site {
    fn add_holder(&mut self, new: Holder) {
        match self.holders.iter_mut().find(|known| known.is_like(&new)) {
            Some(known) => {
                let sightings = known.sightings + u64::from(known.last_seen != new.time);
                let only_at_exit = known.only_at_exit && new.only_at_exit;
                let (last_seen, at_failure) = (new.time, known.at_failure || new.at_failure);
                let is_plain = [known.contents.is_plain, new.contents.is_plain].into_iter().flatten().min();
                let contents = Contents { is_plain, ..known.contents.and(new.contents) };
                let unwritten_at_exit = known.unwritten_at_exit + new.unwritten_at_exit;
                if new.bytes >= known.bytes {
                    *known = new;
                }
                *known = Holder {
                    sightings,
                    only_at_exit,
                    at_failure,
                    last_seen,
                    contents,
                    unwritten_at_exit,
                    ..known.clone()
                };
            }
            None => self.holders.push(new),
        }
        self.holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
        self.holders.truncate(HOLDERS_PER_SITE);
    }
}
