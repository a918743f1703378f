//! `vramscope-sim`: sets up a simulated machine, then becomes the command.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, io};

use anyhow::Context;
use clap::Parser;
use vramscope_sim_machine::{Chip, MAX_GPUS, Quirk, Settings, setup};

const MAX_MIB: u64 = 1 << 20;

/// Runs a command, real PyTorch included, on simulated GPUs.
#[derive(Parser)]
#[command(name = "vramscope-sim", version)]
struct Cli {
    /// How many GPUs
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(..=MAX_GPUS as i64))]
    gpus: u32,

    /// The memory of each
    #[arg(long, value_name = "MiB", default_value_t = 16384, value_parser = clap::value_parser!(u64).range(1..=MAX_MIB))]
    memory: u64,

    /// What a context costs
    #[arg(long, value_name = "MiB", default_value_t = 520, value_parser = clap::value_parser!(u64).range(..=MAX_MIB))]
    context: u64,

    /// The most that a process may take of a GPU. Reports of free memory do not show it
    #[arg(long, value_name = "MiB", default_value_t = MAX_MIB, value_parser = clap::value_parser!(u64).range(..=MAX_MIB))]
    quota: u64,

    /// Added to the process ids that NVML reports, as if they were the host's in a container
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..1 << 30))]
    pid_offset: u32,

    /// Make NVML as unhelpful as it is on some platform
    #[arg(long, value_name = "PLATFORM")]
    like: Option<Platform>,

    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Platform {
    /// Processes are not listed
    Container,
    /// The card refuses queries, and its one instance answers them
    Mig,
    /// Only the first version of each call exists
    OldDriver,
    /// The card's memory is unknown
    UnifiedMemory,
    /// Each process's memory is unknown
    Wsl,
}

impl Cli {
    fn settings(&self) -> Settings {
        Settings {
            serial: std::process::id().into(),
            gpus: self.gpus,
            pid_offset: self.pid_offset,
            capacity: self.memory << 20,
            context_bytes: self.context << 20,
            quota: self.quota << 20,
            overdraft: 0,
            margin: 0,
            chip: Chip::default(),
            quirk: match self.like {
                None => Quirk::None,
                Some(Platform::Container) => Quirk::HiddenProcesses,
                Some(Platform::Mig) => Quirk::Mig,
                Some(Platform::OldDriver) => Quirk::OldDriver,
                Some(Platform::UnifiedMemory) => Quirk::UnifiedMemory,
                Some(Platform::Wsl) => Quirk::Wsl,
            },
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let (status, error) = match prepare(&cli) {
        Err(error) => (2, error),
        Ok(mut command) => {
            let error = command.exec();
            let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            (status, anyhow::Error::new(error).context(format!("cannot run {}", cli.command[0].display())))
        }
    };
    eprintln!("vramscope-sim: {error:#}");
    ExitCode::from(status)
}

fn prepare(cli: &Cli) -> anyhow::Result<Command> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    setup::install(folder.path(), &env::current_exe()?.with_file_name(""), cli.settings())
        .context("cannot create the simulated machine; run `cargo build --workspace`")?;
    remove_after_exit(folder.path()).context("cannot start sh")?;
    let mut command = Command::new(&cli.command[0]);
    setup::connect(command.args(&cli.command[1..]), &folder.keep());
    Ok(command)
}

/// This process becomes the command, so that signals and the exit status need no relaying. A detached
/// shell is left to clean up.
fn remove_after_exit(folder: &Path) -> io::Result<()> {
    Command::new("/bin/sh")
        .args(["-c", r#"(trap "" HUP; while kill -0 "$1"; do sleep 1; done; rm -r "$2") &"#, "vramscope-sim"])
        .arg(std::process::id().to_string())
        .arg(folder)
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .map(drop)
}
