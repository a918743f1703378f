//! The options of a launcher that the recorded command runs, such as torchrun or `accelerate launch`.

use std::path::{Path, PathBuf};

use vramscope_monitor::is_launcher;
use yaml_rust2::{Yaml, YamlLoader};

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// DeepSpeed uses this file, if there is one, when no other is named.
const DEEPSPEED_HOSTFILE: &str = "/job/hostfile";

pub struct Launcher<'a> {
    /// From its name up to the script.
    words: &'a [&'a str],
    pub script: Option<&'a str>,
    env: Environment<'a>,
    /// Accelerate's file of options.
    config: Yaml,
}

impl<'a> Launcher<'a> {
    pub fn within(command: &'a [&'a str], env: Environment<'a>) -> Option<Launcher<'a>> {
        let words = &command[(0..command.len()).find(|&start| is_launcher(&command[start..]))?..];
        let at = words.iter().position(|word| word.ends_with(".py"));
        let script = at.and_then(|at| words[at].rsplit('/').next());
        let launcher =
            Launcher { words: &words[..at.unwrap_or(words.len())], script, env, config: Yaml::Null };
        Some(Launcher { config: launcher.accelerate_config().unwrap_or(Yaml::Null), ..launcher })
    }

    /// The value of the first of these that is given: as a flag, a `PET_` variable or in Accelerate's file.
    pub fn option(&self, names: &[&str]) -> Option<String> {
        let configured = |name: &&str| match &self.config[*name] {
            Yaml::Integer(number) => Some(number.to_string()),
            other => other.as_str().map(str::to_owned),
        };
        (names.iter().find_map(|name| self.flag(name)))
            .or_else(|| (self.env)(&format!("PET_{}", names[0].to_uppercase())))
            .or_else(|| names.iter().find_map(configured))
    }

    /// Of `--some_name value` or `--some-name=value`. argparse also takes any beginning of a name.
    fn flag(&self, name: &str) -> Option<String> {
        self.words.iter().enumerate().find_map(|(at, word)| {
            let (flag, value) =
                word.split_once('=').map_or((*word, None), |(flag, value)| (flag, Some(value)));
            let flag = flag.strip_prefix("--").filter(|flag| !flag.is_empty())?.replace('-', "_");
            name.starts_with(&flag).then_some(value.or(self.words.get(at + 1).copied())?.into())
        })
    }

    fn is(&self, program: &str) -> bool {
        let before_options = self.words.iter().take_while(|word| !word.starts_with("--")).take(4);
        before_options.filter_map(|word| word.rsplit('/').next()).any(|name| name.starts_with(program))
    }

    fn has(&self, flags: &[&str]) -> bool {
        self.words.iter().filter_map(|word| word.split('=').next()).any(|flag| flags.contains(&flag))
    }

    fn accelerate_config(&self) -> Option<Yaml> {
        let folder = |variable, within| Some(PathBuf::from((self.env)(variable)?).join(within));
        let default = || {
            let cache =
                || folder("XDG_CACHE_HOME", "huggingface").or_else(|| folder("HOME", ".cache/huggingface"));
            Some(folder("HF_HOME", "").or_else(cache)?.join(vramscope_libraries::accelerate::DEFAULT_CONFIG))
        };
        let path =
            self.is("accelerate").then(|| self.flag("config_file").map(PathBuf::from).or_else(default))??;
        // Reading a pipe would take its contents from the job.
        let text = std::fs::read_to_string(Some(path).filter(|path| path.is_file())?).ok()?;
        YamlLoader::load_from_str(text.trim_start_matches('\u{feff}')).ok()?.into_iter().next()
    }

    /// Ranks on other machines do not descend from this command, so they never load the agent.
    pub fn out_of_reach(&self) -> Option<String> {
        let has_hosts =
            self.has(&["-H", "--host", "-host", "-hosts", "--hostfile", "-hostfile", "--machinefile"]);
        let (name, before) = if self.is("deepspeed") {
            let uses_ssh = (has_hosts || Path::new(DEEPSPEED_HOSTFILE).is_file()) && !self.has(&["--no_ssh"]);
            uses_ssh.then_some(("deepspeed", "deepspeed --no_python --no_local_rank"))?
        } else if self.is("srun") {
            ("srun", "srun")
        } else {
            let is_spread = has_hosts || (self.env)("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes != "1");
            (is_spread && (self.is("mpirun") || self.is("mpiexec"))).then_some(("MPI", "mpirun"))?
        };
        Some(format!(
            "ranks that {name} starts on other machines, or through ssh, are not recorded: put vramscope after the \
             launcher, as in `{before} vramscope run --output DIR -- python {}`",
            self.script.unwrap_or("train.py")
        ))
    }
}
