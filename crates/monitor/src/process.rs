//! Readers of /proc. Each gives `None` where the process has vanished or the file is closed to us.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;

pub use crate::launcher::is_launcher;

// From linux/sched.h.
const PF_EXITING: u64 = 0x4;
const PF_FORKNOEXEC: u64 = 0x40;

/// The fields of `/proc/PID/stat` that matter here. gVisor leaves the numeric ones but `ppid` at zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    /// The kernel's short name: 15 bytes of the process's own choosing.
    pub name: String,
    pub state: char,
    /// The process has exited, and so has given its GPU memory back or is about to.
    pub zombie: bool,
    /// It was forked and has not called exec since.
    pub forked: bool,
    /// Its main thread has begun to exit. Until it is a zombie, it may still have files open.
    pub exiting: bool,
    pub ppid: u32,
    pub process_group: u32,
    pub session: u32,
    pub minor_faults: u64,
    /// Clock ticks of CPU time, with those of the children that it has waited for.
    pub cpu_ticks: u64,
    /// Clock ticks since boot. With the PID it identifies a process.
    pub start_time: u64,
    pub rss_bytes: u64,
    /// Kept by fork and changed by exec. Zero for another user's process.
    pub start_stack: u64,
    /// For a zombie, what `waitpid` will give its parent.
    pub wait_status: i32,
}

/// A process's resident pages, by whether fork still shares them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub anonymous_bytes: u64,
    pub private_dirty_bytes: u64,
    pub shared_dirty_bytes: u64,
}

/// The text of `/proc/PID/status`.
pub struct Status(String);

impl Status {
    /// The words of the field of this name.
    pub fn field(&self, name: &str) -> impl Iterator<Item = &str> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().split_whitespace()
    }

    pub fn number(&self, name: &str, index: usize) -> Option<u32> {
        self.field(name).nth(index)?.parse().ok()
    }
}

/// The environment that a process was started with. What it has set since is not in it.
#[derive(Clone, Debug, Default)]
pub struct Environment(Vec<u8>);

impl Environment {
    pub fn get(&self, name: &str) -> Option<String> {
        let mut entries = self.0.split(|&byte| byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    }

    /// The global rank that a launcher gave the process, or one of its ancestors.
    pub fn rank(&self) -> Option<u32> {
        let number = |name: &str| self.get(name)?.parse::<u32>().ok();
        ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"]
            .into_iter()
            .find_map(number)
            // Slurm gives every batch script a task number, ranks or no ranks.
            .or_else(|| number("SLURM_PROCID").filter(|_| number("SLURM_NTASKS") > Some(1)))
            .or_else(|| number("LOCAL_RANK").filter(|_| number("NODE_RANK").unwrap_or(0) == 0))
    }
}

pub fn stat(pid: u32) -> Option<Stat> {
    parse_stat(&read_text(pid, "stat")?)
}

/// A thread's id works too.
pub fn status(pid: u32) -> Option<Status> {
    read_text(pid, "status").map(Status)
}

/// The command line; empty for a zombie or a kernel thread.
pub fn command(pid: u32) -> Option<Vec<String>> {
    let line = read(pid, "cmdline")?;
    // A process that renames itself pads the old command line with zeros.
    let end = line.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let words = line[..end].split(|&byte| byte == 0).filter(|_| end > 0);
    Some(words.map(|word| String::from_utf8_lossy(word).into_owned()).collect())
}

/// The kernel walks the process's page tables for this, so it costs milliseconds per resident GiB.
pub fn memory(pid: u32) -> Option<Memory> {
    // gVisor, and Linux before 4.14, have only the long form.
    parse_memory(&read_text(pid, "smaps_rollup").or_else(|| read_text(pid, "smaps"))?)
}

/// The real user id.
pub fn owner(pid: u32) -> Option<u32> {
    status(pid)?.number("Uid", 0)
}

pub fn environment(pid: u32) -> Option<Environment> {
    read(pid, "environ").map(Environment)
}

/// The process's id in each PID namespace that it is in, ours first and its own last.
pub fn namespace_pids(pid: u32) -> Option<Vec<u32>> {
    let pids: Vec<u32> = status(pid)?.field("NSpid").filter_map(|pid| pid.parse().ok()).collect();
    Some(if pids.is_empty() { vec![pid] } else { pids })
}

/// Whether the process has loaded the GPU driver. One that has not is on no GPU, whatever NVML says of its PID.
pub fn has_loaded_driver(pid: u32) -> Option<bool> {
    let maps = mappings(pid)?;
    Some(
        ["/libcuda.so", "/dev/nvidia", "_nvidia.so", "/nvidia_drv.so"].iter().any(|name| maps.contains(name)),
    )
}

/// Whether the process has mapped a file whose name starts so, such as `libcuda.so`.
pub fn has_mapped(pid: u32, file_name: &str) -> Option<bool> {
    Some(mappings(pid)?.contains(&format!("/{file_name}")))
}

/// Whether our PIDs are the host's, as they are outside any container.
pub fn is_host_namespace() -> bool {
    // The kernel's `PROC_PID_INIT_INO`.
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link.as_os_str() == "pid:[4026531836]")
}

/// Every process that is visible from here.
pub fn all() -> Vec<u32> {
    numbered_entries("/proc")
}

/// The ids of a process's threads.
pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// The process itself, and then all that descend from it, each after its parent.
pub fn descendants(pid: u32) -> Vec<u32> {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for child in all() {
        children.entry(stat(child).map_or(0, |stat| stat.ppid)).or_default().push(child);
    }
    let (mut found, mut next) = (vec![pid], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(children.remove(&parent).unwrap_or_default());
        next += 1;
    }
    found
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn mappings(pid: u32) -> Option<String> {
    read_text(pid, "maps").filter(|maps| !maps.is_empty())
}

fn read(pid: u32, name: &str) -> Option<Vec<u8>> {
    // These files report a size of zero, so `fs::read` would start with a buffer of a few bytes.
    let mut bytes = Vec::with_capacity(2048);
    File::open(format!("/proc/{pid}/{name}")).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn read_text(pid: u32, name: &str) -> Option<String> {
    let text = String::from_utf8(read(pid, name)?);
    Some(text.unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

fn parse_stat(text: &str) -> Option<Stat> {
    // The name may hold spaces and parentheses of its own.
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_ascii_whitespace().collect();
    // Numbered as in proc_pid_stat(5), where the state is the third.
    let number = |field: usize| fields.get(field - 3).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
    let state = fields.first()?.chars().next()?;
    Some(Stat {
        name: name.to_owned(),
        state,
        // A main thread that exits before its other threads is also shown as Z.
        zombie: matches!(state, 'Z' | 'X') && number(20) <= 1,
        forked: number(9) & PF_FORKNOEXEC != 0,
        exiting: number(9) & PF_EXITING != 0,
        ppid: number(4) as u32,
        process_group: number(5) as u32,
        session: number(6) as u32,
        minor_faults: number(10),
        cpu_ticks: (14..=17).map(number).sum(),
        start_time: number(22),
        rss_bytes: number(24).saturating_mul(rustix::param::page_size() as u64),
        start_stack: number(28),
        wait_status: number(52) as i32,
    })
}

fn parse_memory(text: &str) -> Option<Memory> {
    let mut memory: Option<Memory> = None;
    for (key, value) in text.lines().filter_map(|line| line.split_once(':')) {
        let total = match key {
            "Anonymous" => &mut memory.get_or_insert_default().anonymous_bytes,
            "Private_Dirty" => &mut memory.get_or_insert_default().private_dirty_bytes,
            "Shared_Dirty" => &mut memory.get_or_insert_default().shared_dirty_bytes,
            _ => continue,
        };
        *total += value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024;
    }
    memory
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

    use super::*;

    #[test]
    fn a_process_while_it_lives_as_a_zombie_and_once_it_has_gone() {
        let mut child = Command::new("sh")
            .args(["-c", "echo; read line", "", "a b"])
            .env("RANK", "3")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let pid = child.id();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

        let alive = stat(pid).unwrap();
        assert_eq!((alive.name.as_str(), alive.ppid, alive.zombie), ("sh", std::process::id(), false));
        assert_eq!(command(pid).unwrap(), ["sh", "-c", "echo; read line", "", "a b"]);
        assert_eq!(environment(pid).unwrap().rank(), Some(3));
        assert_eq!(environment(pid).unwrap().get("RAN"), None);
        assert_eq!(owner(pid), Some(rustix::process::getuid().as_raw()));
        assert_eq!(namespace_pids(pid).unwrap()[0], pid);
        assert!(memory(pid).unwrap().anonymous_bytes > 0);
        assert_eq!(has_loaded_driver(pid), Some(false));
        assert!(all().contains(&pid));

        drop(child.stdin.take());
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), unreaped).unwrap();
        assert!(stat(pid).unwrap().zombie);
        assert_eq!((command(pid), memory(pid)), (Some(vec![]), None));

        child.wait().unwrap();
        assert_eq!((stat(pid), command(pid), owner(pid)), (None, None, None));
    }

    #[test]
    fn only_a_global_rank_is_a_rank() {
        let rank = |entries: &str| Environment(entries.replace(' ', "\0").into_bytes()).rank();
        assert_eq!(rank("SLURM_PROCID=1 SLURM_NTASKS=2 LOCAL_RANK=3 RANK=11"), Some(11));
        assert_eq!(rank("SLURM_PROCID=1 SLURM_NTASKS=2"), Some(1));
        assert_eq!(rank("SLURM_PROCID=0"), None);
        assert_eq!(rank("LOCAL_RANK=3"), Some(3));
        assert_eq!(rank("LOCAL_RANK=3 NODE_RANK=1"), None);
    }

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        let stat = parse_stat("7 (a) Z 1 (b) S 42 7 7 0").unwrap();
        assert_eq!((stat.name.as_str(), stat.state, stat.ppid, stat.start_time), ("a) Z 1 (b", 'S', 42, 0));
    }

    #[test]
    fn the_long_form_of_smaps_is_summed() {
        let mapping =
            "55-56 rw-p 0 00:00 0 [heap]\nShared_Dirty: 1 kB\nPrivate_Dirty: 2 kB\nAnonymous: 3 kB\n";
        let expected = Memory { anonymous_bytes: 6144, private_dirty_bytes: 4096, shared_dirty_bytes: 2048 };
        assert_eq!(parse_memory(&mapping.repeat(2)), Some(expected));
    }
}
