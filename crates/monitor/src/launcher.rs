//! Recognises the programs that start a job's ranks.

use vramscope_libraries::{Launcher, Library};

/// MPI's and Slurm's programs. Those of Python libraries are in `vramscope_libraries`.
const PROGRAMS: &[&str] = &[
    "hydra_pmi_proxy",
    "mpiexec",
    "mpiexec.hydra",
    "mpirun",
    "orted",
    "orterun",
    "prted",
    "prterun",
    "slurmstepd",
    "srun",
];

/// Whether this command line is a launcher's: torchrun, `accelerate launch`, mpirun and their kin.
///
/// Only the program counts, so `python train.py --launcher torchrun` is none.
pub fn is_launcher<S: AsRef<str>>(command: &[S]) -> bool {
    let is_module = |module| Library::has_launcher(Launcher::Module(module));
    let mut words = command.iter().map(AsRef::as_ref);
    let Some(mut program) = words.next().map(file_name) else { return false };
    if program.starts_with("python") {
        program = loop {
            match words.next() {
                None | Some("-c") => return false,
                Some("-m") => return words.next().is_some_and(is_module),
                Some("-W" | "-X") => drop(words.next()),
                Some(option) if option.starts_with("-m") => return is_module(&option[2..]),
                Some(option) if option.starts_with('-') => {}
                Some(script) => break file_name(script),
            }
        };
    }
    // slurmstepd renames itself to "slurmstepd: [job.step]".
    let program = program.split(':').next().unwrap_or(program);
    PROGRAMS.contains(&program)
        || Library::has_launcher(Launcher::Program(program))
        || words.next().is_some_and(|word| Library::has_launcher(Launcher::Subcommand(program, word)))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::is_launcher;

    fn launches(line: &str) -> bool {
        is_launcher(&line.split_whitespace().collect::<Vec<_>>())
    }

    #[test]
    fn launchers() {
        for line in [
            "torchrun --nproc-per-node 2 train.py",
            "/env/bin/python3.12 /env/bin/torchrun train.py",
            "python -u -W ignore -m torch.distributed.run train.py",
            "python -mtorch.distributed.launch train.py",
            "python /env/bin/accelerate launch train.py",
            "python -u -m deepspeed.launcher.launch --world_info=x train.py",
            "/usr/bin/mpirun -n 4 python train.py",
            "slurmstepd: [12.0]",
        ] {
            assert!(launches(line), "{line}");
        }
    }

    #[test]
    fn programs_that_only_mention_one() {
        for line in [
            "",
            "python",
            "python train.py --launcher torchrun",
            "python train.py -m torch.distributed.run",
            "python -c torchrun",
            "accelerate config",
            "vim torchrun",
        ] {
            assert!(!launches(line), "{line}");
        }
    }
}
