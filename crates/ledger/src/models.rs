//! The modules and optimizers that a process's censuses have found.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_wire::census::{Census, Module, Optimizer};
use vramscope_wire::task;

use crate::Process;

/// A job that keeps making modules starts afresh at this many.
const MODULES_KEPT: usize = 100_000;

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

impl Process {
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
