//! A step's weights by model, and what becomes of them when they are kept on the host.

use std::collections::BTreeMap;
use std::ops::Range;

use vramscope_report::{Percent, Role};

use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Step, Tensor};
use crate::time::Time;
use crate::turns;
use crate::work::Work;

const LEAST_OF_WEIGHTS: Percent = Percent(10.0);

/// The model that this tensor is a weight of.
pub fn root_of(job: &Job, tensor: &Tensor) -> Option<ModuleId> {
    tensor.module.filter(|_| tensor.role == Role::Parameter).map(|id| job.model.root(id))
}

/// The bytes of each model that has weights on the card.
pub fn by_root(job: &Job, steps: &[Step]) -> BTreeMap<ModuleId, u64> {
    let mut most = BTreeMap::<ModuleId, u64>::new();
    for step in steps {
        let mut sizes = BTreeMap::<ModuleId, u64>::new();
        for tensor in &step.tensors {
            if let Some(root) = root_of(job, tensor) {
                *sizes.entry(root).or_default() += tensor.bytes;
            }
        }
        for (root, bytes) in sizes {
            most.entry(root).and_modify(|known| *known = bytes.max(*known)).or_insert(bytes);
        }
    }
    most
}

/// Weights that are on the card for a while.
pub fn visiting<'a>(bytes: u64, time: Range<Time>) -> Tensor<'a> {
    Tensor { bytes, role: Role::Parameter, work: Work::NONE, ..Tensor::default().living(time) }
}

/// Each of these models is moved to the card for each of its turns, and back afterwards, as `Module.to` does it.
pub fn keep_only_for_turns(job: &Job, step: &mut Step, roots: &[ModuleId]) {
    let (turns, sizes) = (turns::all(job, step), by_root(job, std::slice::from_ref(step)));
    let size = |root: ModuleId| sizes.get(&root).copied().filter(|_| roots.contains(&root));
    let mut visits = Vec::new();
    for (index, turn) in turns.iter().enumerate() {
        let Some(bytes) = size(turn.root) else { continue };
        let moved = bytes as f64 * turns::repeats(step, &turns, index);
        step.copies.to_card += moved;
        step.copies.to_host += moved;
        visits.push(visiting(bytes, turn.time.clone()));
    }
    step.host_bytes += roots.iter().filter_map(|&root| size(root)).sum::<u64>();
    step.tensors.retain(|tensor| root_of(job, tensor).is_none_or(|root| !roots.contains(&root)));
    step.add(visits);
}

/// The chosen modules' weights stay on the host. Accelerate's hooks copy each module's to the card for each of its calls,
/// and then drop the copy.
pub fn fetch_for_each_call(job: &Job, step: &mut Step, root: ModuleId, is_chosen: impl Fn(ModuleId) -> bool) {
    let mut sizes = BTreeMap::<ModuleId, u64>::new();
    step.tensors.retain(|tensor| {
        let module = tensor.module.filter(|&id| root_of(job, tensor) == Some(root) && is_chosen(id));
        module.inspect(|&id| *sizes.entry(id).or_default() += tensor.bytes).is_none()
    });
    let (calls, all) = (turns::calls(job, step, root), sizes.values().sum::<u64>());
    let passes = turns::passes(job, &calls);
    step.copies.to_card += all as f64 * passes;
    step.copies.weights_fetched += count(job, root, is_chosen) * passes;
    step.host_bytes += all;
    step.add(calls.into_iter().filter_map(|call| Some(visiting(*sizes.get(&call.module)?, call.time))));
}

/// How many weights of any size the chosen modules of a model have.
pub fn count(job: &Job, root: ModuleId, is_chosen: impl Fn(ModuleId) -> bool) -> f64 {
    let chosen = (0..job.model.modules.len()).filter(|&id| job.model.root(id) == root && is_chosen(id));
    chosen.flat_map(|id| job.model.modules[id].weights()).count() as f64
}

/// In a job that does not train: the models that have a good share of its weights.
pub fn large_for_inference(job: &Job, steps: &[Step]) -> Vec<ModuleId> {
    let sizes = by_root(job, steps);
    let least = LEAST_OF_WEIGHTS.of(sizes.values().sum());
    sizes.into_iter().filter(|&(_, bytes)| !job.trains && bytes >= least).map(|(root, _)| root).collect()
}
