//! The advice on each setting, for recordings, snapshots and logs alike.

use vramscope_wire::allocator::Settings;

pub const CHECK_SHAPES: &str = "check the shapes on this line for a wrong size, an unintended broadcast \
                                ([N, 1] with [N] makes N x N) or a product that is quadratic in the input; if \
                                they are meant, compute it in chunks";

pub const ONE_GPU_EACH: &str = "give each rank one GPU before it touches CUDA: \
                                       torch.cuda.set_device(local_rank) first, and map_location=\"cpu\" in \
                                       any torch.load. If the contexts stay, narrow each rank's \
                                       CUDA_VISIBLE_DEVICES to its own entry of the list that the job was given";

pub const WORKERS_OFF_GPU: &str =
    "keep CUDA out of worker processes: return CPU tensors, and move them in the parent";

pub const SET_DEVICE: &str = "call torch.cuda.set_device(local_rank) before anything else touches CUDA";

pub const ONE_VISIBLE: &str = "give each rank one GPU before CUDA starts: set CUDA_VISIBLE_DEVICES to the local \
                               rank's entry in its present list, or to the local rank if it is unset. Then use \
                               device 0, but keep the real rank in init_process_group";

pub const RAISE_CAP: &str = "raise or remove the cap: set_per_process_memory_fraction(), or \
                             per_process_memory_fraction in the allocator's settings";

/// The cure for fragmentation that needs no setting.
pub const REUSE_BLOCKS: &str = "run the largest batch first, or pad to a few sizes";

/// For evidence that does not show which variable the job reads.
pub const SET_EXPANDABLE: &str = "add expandable_segments:True to PYTORCH_ALLOC_CONF (to PYTORCH_CUDA_ALLOC_CONF \
                                  if you set that, or if PyTorch is older than 2.10)";

pub fn set_expandable(settings: Option<&Settings>) -> String {
    match settings {
        Some(Settings { variable, value, .. }) if value.is_empty() => {
            // A PyTorch that reads only the older name may be too old for the setting, and would refuse to start.
            let since = if variable.contains("CUDA") { " (PyTorch 2.1 or later)" } else { "" };
            format!("set {variable}=expandable_segments:True{since}")
        }
        Some(Settings { variable, .. }) => format!("add expandable_segments:True to {variable}"),
        None => SET_EXPANDABLE.into(),
    }
}
