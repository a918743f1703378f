//! The modules and optimizers that a process's censuses have found.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use vramscope_wire::census::{Census, Module, Optimizer};
use vramscope_wire::task;

use crate::{Phase, Process};

/// A job that keeps making modules starts afresh at this many.
const MODULES_KEPT: usize = 100_000;
/// No model nests its modules deeper than this.
const DEEPEST: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Models {
    /// By address, each as it was last seen.
    pub modules: FxHashMap<u64, FoundModule>,
    pub optimizers: Vec<Optimizer>,
    /// A trainer's, by name.
    pub arguments: Vec<(String, u64)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FoundModule {
    pub module: Module,
    /// When the block of each of its parameters was born, which identifies it in a window.
    pub births: Vec<Option<u64>>,
}

impl Models {
    /// The outermost module around the one at this address.
    fn root(&self, address: u64) -> Option<&Module> {
        let found = |address: u64| self.modules.get(&address).map(|found| &found.module);
        // An address that was used again can make a loop.
        std::iter::successors(found(address), |module| found(module.parent?)).take(DEEPEST).last()
    }
}

impl Process {
    /// The models that run in another of the phases and never in this one, with their weights' bytes at its peak.
    pub fn idle_models(&self, phase: &Phase, all: &[Phase]) -> Vec<(&str, u64)> {
        let running = |phase: &Phase| -> FxHashSet<u64> {
            let called =
                phase.modules_called.iter().filter_map(|&it| self.operations.modules.get(it as usize));
            called.filter_map(|module| Some(self.models.root(module.address)?.address)).collect()
        };
        let (here, anywhere): (_, FxHashSet<u64>) = (running(phase), all.iter().flat_map(running).collect());
        // A phase that calls no model, as one that saves them, uses their weights in other ways.
        if here.is_empty() {
            return Vec::new();
        }
        let (mut used, mut idle) = (FxHashSet::default(), FxHashMap::<u64, &str>::default());
        for found in self.models.modules.values() {
            let Some(root) = self.models.root(found.module.address) else { continue };
            let births = found.births.iter().flatten().copied();
            if here.contains(&root.address) {
                used.extend(births);
            } else if anywhere.contains(&root.address) {
                idle.extend(births.map(|born| (born, root.name.as_str())));
            }
        }
        let mut models = BTreeMap::<&str, u64>::new();
        for (born, size) in phase.weights.iter().filter(|(born, _)| !used.contains(born)) {
            if let Some(&name) = idle.get(born) {
                *models.entry(name).or_default() += size;
            }
        }
        models.into_iter().collect()
    }

    pub(crate) fn join_models(&mut self, census: &Census) {
        if self.models.modules.len() > MODULES_KEPT {
            self.models.modules.clear();
        }
        for module in &census.modules {
            // By its exit a program may have moved its model, or changed its mode.
            if census.tasks & task::EXIT != 0 && self.models.modules.contains_key(&module.address) {
                continue;
            }
            let births = module.parameters.iter().map(|p| self.block(p.address).map(|b| b.born)).collect();
            self.models.modules.insert(module.address, FoundModule { module: module.clone(), births });
        }
        if !census.trainer_arguments.is_empty() {
            self.models.arguments = census.trainer_arguments.clone();
        }
        if !census.optimizer_settings.is_empty() {
            self.models.optimizers = census.optimizer_settings.clone();
        }
    }
}
