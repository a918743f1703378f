//! Recognises that this `vramscope run` is one of several that make up a job.
//!
//! Every node must come to the same identity without talking to the others. docs/clusters.md lists the
//! variables that it may hold.

use std::ffi::OsString;

use vramscope_ledger::nodes::{JOB_VARIABLE, SLURM_STEP};
use vramscope_monitor::is_launcher;
use vramscope_recording::Job;

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, Default, PartialEq)]
struct Membership {
    id: String,
    node: Option<u32>,
    nodes: Option<u32>,
}

/// A job with nothing but its `shared_id`, `node` and `nodes`.
pub fn identify(command: &[OsString]) -> Job {
    // A script after `sh -c` is split too.
    let line = super::secrets::masked(command).join(" ");
    let words: Vec<&str> = line.split_whitespace().map(|word| word.trim_matches(['"', '\''])).collect();
    match membership(&words, &|name| std::env::var(name).ok().filter(|value| !value.is_empty())) {
        Some(Membership { id, node, nodes }) => Job { shared_id: Some(id), node, nodes, ..Job::default() },
        None => Job::default(),
    }
}

fn membership(words: &[&str], env: Environment) -> Option<Membership> {
    // The innermost launcher is the one that started this process.
    let under_torchrun = env("TORCHELASTIC_RUN_ID").and_then(|_| process_group(env));
    let found = under_torchrun
        .or_else(|| slurm(env))
        .or_else(|| open_mpi(env))
        .or_else(|| launcher(words, env))
        .or_else(|| process_group(env));
    match env(JOB_VARIABLE) {
        Some(name) => Some(Membership { id: format!("job {name}"), ..found.unwrap_or_default() }),
        None => found,
    }
}

/// One of several that a scheduler has numbered.
fn numbered(id: String, env: Environment, node: &str, nodes: &str) -> Option<Membership> {
    let (node, nodes) = (env(node)?.parse().ok()?, env(nodes)?.parse().ok()?);
    (nodes > 1).then_some(Membership { id, node: Some(node), nodes: Some(nodes) })
}

fn slurm(env: Environment) -> Option<Membership> {
    let restart = env("SLURM_RESTART_COUNT").map_or(String::new(), |count| format!(", restart {count}"));
    let id = format!("{SLURM_STEP} {}.{}{restart}", env("SLURM_JOB_ID")?, env("SLURM_STEP_ID")?);
    // What is typed into the shell of `srun --pty` runs once, whatever the step's count of tasks.
    numbered(id, env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS").filter(|_| env("SLURM_PTY_PORT").is_none())
}

fn open_mpi(env: Environment) -> Option<Membership> {
    let id = format!("MPI job {}", env("PMIX_NAMESPACE").unwrap_or_default());
    numbered(id, env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
}

fn process_group(env: Environment) -> Option<Membership> {
    let id = format!("{} ranks on port {}", env("WORLD_SIZE")?, env("MASTER_PORT")?);
    numbered(id, env, "RANK", "WORLD_SIZE")
}

/// The master's address is left out, since the master itself often goes by another.
fn launcher(words: &[&str], env: Environment) -> Option<Membership> {
    let words = &words[(0..words.len()).find(|&start| is_launcher(&words[start..]))?..];
    let script = words.iter().position(|word| word.ends_with(".py"));
    let options = &words[..script.unwrap_or(words.len())];
    let option = |names: &[&str]| {
        let from_environment = || env(&format!("PET_{}", names[0].to_uppercase()));
        names.iter().find_map(|name| value_of(options, name)).or_else(from_environment)
    };
    let range = option(&["nnodes", "num_machines", "num_nodes"])?;
    let (fewest, most) = range.split_once(':').unwrap_or((&range, &range));
    if most.parse::<u32>().is_ok_and(|most| most < 2) {
        return None;
    }
    let port = option(&["rdzv_endpoint"]).and_then(|endpoint| Some(endpoint.rsplit_once(':')?.1.to_owned()));
    let port = port.or_else(|| option(&["master_port", "main_process_port"]));
    let mut id = format!("{range} nodes");
    id.extend(script.and_then(|at| words[at].rsplit('/').next()).map(|name| format!(" of {name}")));
    id.extend(port.map(|port| format!(" on port {port}")));
    id.extend(option(&["rdzv_id"]).map(|name| format!(", rendezvous {name}")));
    // Any other rendezvous hands out the numbers itself, later.
    let is_static = option(&["rdzv_backend"]).is_none_or(|backend| backend == "static");
    let node =
        option(&["node_rank", "machine_rank"]).filter(|_| is_static).and_then(|node| node.parse().ok());
    Some(Membership { id, node, nodes: fewest.parse().ok() })
}

/// Of `--some_name value` or `--some-name=value`.
fn value_of(words: &[&str], name: &str) -> Option<String> {
    words.iter().enumerate().find_map(|(at, word)| {
        let (flag, value) = word.split_once('=').map_or((*word, None), |(flag, value)| (flag, Some(value)));
        let value = value.or(words.get(at + 1).copied())?;
        (flag.strip_prefix("--")?.replace('-', "_") == name).then(|| value.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(variables: &str, command: &str) -> Option<(String, Option<u32>, Option<u32>)> {
        let env = |name: &str| {
            variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        membership(&command.split(' ').collect::<Vec<_>>(), &env)
            .map(|found| (found.id, found.node, found.nodes))
    }

    #[test]
    fn nodes_of_one_launch_agree() {
        let id = || "2 nodes of t.py on port 7".to_owned();
        let first =
            "torchrun --nnodes 2 --node-rank 0 --master-addr localhost --master-port 7 a/t.py --nnodes 9";
        assert_eq!(of("", first), Some((id(), Some(0), Some(2))));
        let second =
            "sh -c cd x && python -m torch.distributed.run --nnodes=2 --node_rank=1 --master_port=7 t.py";
        assert_eq!(of("", second), Some((id(), Some(1), Some(2))));
        assert_eq!(of("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_PORT=7", "torchrun t.py"), of("", second));
        let elastic =
            "torchrun --nnodes 2:4 --node-rank 0 --rdzv-backend c10d --rdzv-id x --rdzv-endpoint h:7 -m t";
        assert_eq!(of("", elastic), Some(("2:4 nodes on port 7, rendezvous x".into(), None, Some(2))));
    }

    #[test]
    fn schedulers_number_their_tasks() {
        let step = "SLURM_JOB_ID=12 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4";
        assert_eq!(of(step, "bash launch.sh"), Some(("Slurm step 12.0".into(), Some(3), Some(4))));
        let rank = format!("{step} TORCHELASTIC_RUN_ID=x RANK=25 WORLD_SIZE=32 MASTER_PORT=7");
        assert_eq!(of(&rank, "python t.py"), Some(("32 ranks on port 7".into(), Some(25), Some(32))));
        assert_eq!(of("VRAMSCOPE_JOB=x", "ray start --block"), Some(("job x".into(), None, None)));
        assert_eq!(of(&format!("{step} SLURM_PTY_PORT=1"), "python t.py"), None);
    }

    #[test]
    fn a_single_node_is_no_member() {
        for command in
            ["torchrun --nproc-per-node 8 t.py", "torchrun --nnodes 1 t.py", "python t.py --nnodes 2"]
        {
            assert_eq!(of("SLURM_JOB_ID=12 SLURM_PROCID=0", command), None, "{command}");
        }
    }
}
