//! The variables and the Python code that a simulated job is started with.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use vramscope_sim_machine::setup::PYTHON_VARIABLE;

use crate::ranks::USUAL_NODE;
use crate::{Plan, bytecode, hub};

/// How many GPUs the job was given, on all its nodes.
const GPUS_VARIABLE: &str = "VRAMSCOPE_FIT_GPUS";
/// The ranks that run, of a job that has a GPU for each. Without it, all do.
const RANKS_VARIABLE: &str = "VRAMSCOPE_FIT_RANKS";
/// While it is set, made-up values are the least favourable, and the branches that it lists are taken.
const BOUNDS_VARIABLE: &str = "VRAMSCOPE_FIT_BOUNDS";
/// The bytes that a card has room for. While it is set, loops skip the iterations that repeat.
const SKIP_VARIABLE: &str = "VRAMSCOPE_FIT_SKIP";

macro_rules! sources {
    ($($path:literal),+ $(,)?) => {
        &[$(($path, include_str!(concat!("../python/", $path)))),+]
    };
}

const SOURCES: &[(&str, &str)] = sources![
    "sitecustomize.py",
    "vramscope_fit/__init__.py",
    "vramscope_fit/audit.py",
    "vramscope_fit/bounds.py",
    "vramscope_fit/bytecode.py",
    "vramscope_fit/collation.py",
    "vramscope_fit/conditions.py",
    "vramscope_fit/counters.py",
    "vramscope_fit/draws.py",
    "vramscope_fit/flows.py",
    "vramscope_fit/frameworks.py",
    "vramscope_fit/growth.py",
    "vramscope_fit/initial_weights.py",
    "vramscope_fit/installed.py",
    "vramscope_fit/instrument.py",
    "vramscope_fit/libraries.py",
    "vramscope_fit/loaders.py",
    "vramscope_fit/lockstep.py",
    "vramscope_fit/loops.py",
    "vramscope_fit/memory.py",
    "vramscope_fit/notes.py",
    "vramscope_fit/operators.py",
    "vramscope_fit/pace.py",
    "vramscope_fit/picks.py",
    "vramscope_fit/rank_tests.py",
    "vramscope_fit/ranks.py",
    "vramscope_fit/recipes.py",
    "vramscope_fit/rewriter.py",
    "vramscope_fit/row_mixing.py",
    "vramscope_fit/sizes.py",
    "vramscope_fit/streams.py",
    "vramscope_fit/survey.py",
    "vramscope_fit/stacks/__init__.py",
    "vramscope_fit/stacks/compiled.py",
    "vramscope_fit/stacks/deepspeed.py",
    "vramscope_fit/stacks/hub.py",
    "vramscope_fit/stacks/ray.py",
    "vramscope_fit/stacks/triton.py",
    "vramscope_fit/stacks/vllm.py",
    "vramscope_fit/stacks/weights.py",
];

const SWITCHES: &[(&str, &str)] = &[
    // With no network, these trackers would wait for their servers or end the job.
    ("WANDB_MODE", "disabled"),
    ("COMET_START_ONLINE", "0"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("SWANLAB_MODE", "disabled"),
    ("MLFLOW_ALLOW_FILE_STORE", "true"),
    ("VLLM_NO_USAGE_STATS", "1"),
    ("RAY_USAGE_STATS_ENABLED", "0"),
    // Ray and vLLM would ask for a route to the internet, to learn their own address.
    ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
    ("VLLM_HOST_IP", "127.0.0.1"),
    // These map other GPUs' memory, which simulated GPUs cannot. vLLM then uses NCCL.
    ("VLLM_ALLREDUCE_USE_SYMM_MEM", "0"),
    ("VLLM_ALLREDUCE_USE_FLASHINFER", "0"),
    // Even where the network is allowed, kernels that were never compiled must not reach a shared cache.
    ("TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE", "0"),
    ("TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE", "0"),
    ("TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE", "0"),
    // No kernel is compiled, so a pool of compilers would only take time to start.
    ("TORCHINDUCTOR_COMPILE_THREADS", "1"),
    // The job may be stopped with its output still in a buffer.
    ("PYTHONUNBUFFERED", "1"),
];

/// Variables that name a folder, and the folder's name. Findings leave out frames in `torchinductor_*`.
const FOLDERS: &[(&str, &str)] = &[
    ("TORCHINDUCTOR_CACHE_DIR", "torchinductor_fit"),
    ("TRITON_CACHE_DIR", "triton"),
    ("VLLM_CACHE_ROOT", "vllm-cache"),
    ("MLFLOW_TRACKING_URI", "mlruns"),
];

/// `shared` is the folder that holds the simulated machine.
pub fn prepare(command: &mut Command, shared: &Path, plan: &Plan) -> io::Result<()> {
    let python = shared.join("site-packages");
    fs::create_dir_all(python.join("vramscope_fit/stacks"))?;
    SOURCES.iter().try_for_each(|(name, text)| fs::write(python.join(name), text))?;
    // Without an installer's record, the recorder would take these files for the user's, and blame their lines.
    fs::create_dir(python.join("vramscope_fit-0.dist-info"))?;
    fs::write(python.join("vramscope_fit-0.dist-info/METADATA"), "Name: vramscope_fit\nVersion: 0\n")?;
    // Triton before 3.6 links to the driver by this name.
    symlink("libcuda.so.1", shared.join("libcuda.so"))?;
    for (variable, name) in FOLDERS {
        fs::create_dir(shared.join(name))?;
        command.env(variable, shared.join(name));
    }
    command
        .envs(SWITCHES.iter().copied())
        .env(GPUS_VARIABLE, plan.gpus.to_string())
        .envs(plan.ranks.as_ref().map(|ranks| (RANKS_VARIABLE, listed(ranks.iter().copied()))))
        .envs(plan.worst_case.as_ref().map(|branches| (BOUNDS_VARIABLE, branches)))
        .envs(plan.skips_repeats.then(|| (SKIP_VARIABLE, plan.card.room().to_string())))
        .envs(bytecode::cache().map(|cache| (bytecode::CACHE_VARIABLE, cache)))
        .envs((!plan.downloads).then_some(hub::STAND_INS_ANYWHERE))
        .envs(plan.is_audited.then_some((crate::audit::VARIABLE, "1")))
        .env(PYTHON_VARIABLE, python)
        .env("TRITON_LIBCUDA_PATH", shared)
        // The value that this shell has speaks of the machine's real GPUs.
        .env_remove("CUDA_VISIBLE_DEVICES");
    if plan.gpus > plan.machine_gpus() {
        command.env("CUDA_VISIBLE_DEVICES", listed(0..USUAL_NODE));
    }
    Ok(())
}

fn listed(numbers: impl Iterator<Item = u32>) -> String {
    numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(",")
}
