//! Splits a process into the job and its tracer.

use std::io::{self, Read, Write};
use std::path::Path;
use std::{env, fs, process};

use anyhow::{Context, ensure};
use rustix::process::{Signal, getpid, getppid, set_child_subreaper, set_parent_process_death_signal};

use crate::files::Files;
use crate::hub::Proxy;
use crate::network::{self, Sockets};
use crate::policy::canonical;
use crate::scratch::PRIVATE;
use crate::tracee::Tracee;
use crate::tracer::Tracer;
use crate::{Network, Policy, filter, restrict};

/// Returns in a child process that is inside the sandbox, as is all that it starts.
///
/// The calling process becomes the tracer. When the child ends, the tracer kills what is left of the job, and
/// exits with the child's status. When the tracer's own parent ends, the kernel kills the tracer and the job.
/// `scratch` is the path of a new [`Scratch`](crate::Scratch).
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn enter(mut policy: Policy, scratch: &Path) -> anyhow::Result<()> {
    let parent = getppid();
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid() == parent, "the process that asked for it has ended");
    set_child_subreaper(Some(getpid()))?;
    ensure!(
        fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&process::id().to_string())),
        "/proc is not mounted for this PID namespace"
    );
    policy.exceptions.iter_mut().for_each(|(place, _)| *place = canonical(place));
    fs::create_dir(scratch.join(PRIVATE))?;
    let mut files = Files::new(&policy, scratch)?;
    files.replace_inherited().context("cannot protect the files that are already open")?;
    if policy.network == Network::Deny {
        for (file, text) in network::local_names() {
            files.substitute(Path::new(file), &text)?;
        }
    }
    let proxy = Proxy::bind(policy.network, scratch).context("cannot listen on the loopback interface")?;
    let sockets = Sockets::new(policy.network, scratch, proxy.address())?;
    let (mut wait_for_tracer, mut release_job) = io::pipe()?;

    // SAFETY: the process has one thread, so the child can go on as the parent would have.
    let job = unsafe { libc::fork() };
    ensure!(job >= 0, "cannot fork: {}", io::Error::last_os_error());
    if job == 0 {
        for (name, value) in proxy.variables() {
            // SAFETY: the child has one thread too.
            unsafe { env::set_var(name, value) };
        }
        drop((release_job, proxy, sockets));
        if wait_for_tracer.read_exact(&mut [0]).is_err() {
            process::exit(1);
        }
        restrict::apply(&policy, scratch)?;
        return filter::install().context("this kernel or container refuses a seccomp filter");
    }

    // The terminal sends these to the job too, and the job decides whether they end it.
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Tracee(job).seize().context(
        "it may not trace its own child. Run it outside any debugger, where ptrace is allowed \
         (kernel.yama.ptrace_scope is 0 or 1)",
    )?;
    proxy.serve();
    release_job.write_all(&[0])?;
    process::exit(Tracer::new(files, sockets).run(Tracee(job)))
}
