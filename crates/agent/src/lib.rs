//! The library that `vramscope run` preloads, and `vramscope attach` loads late. It turns calls into events,
//! and otherwise does nothing: a process that never reaches PyTorch or CUDA never gets a ring.
//!
//! Each layer uses only those above it in this table.
//!
//! | Layer | Is |
//! |---|---|
//! | `libraries`, `symbols`, `cuda`, `unwinding` | Finding and calling other libraries' functions. |
//! | `state` | What is known of this process. |
//! | `session` | One value that has all of that state, and the connection to the supervisor. |
//! | `identify` | Which stack and operation an allocation comes from. |
//! | `redirect`, `tasks` | Work that needs the GIL, such as a census. |
//! | `blocks` | The events of allocations, whichever hook saw them. |
//! | `short_path` | The same events, written sooner where a job repeats itself. |
//! | `driver`, `torch` | The hooks. |
//! | `attach` | Joining a process that is already running. |
//!
//! Three rules keep it from harming the job:
//!
//! - C++ exceptions pass through the wrappers, and the unwinder that is linked in here cannot resume
//!   another's. So a wrapper has no destructor or `catch_unwind` around the real call, and does its own
//!   work inside [`session::record`], or in code that cannot panic.
//! - Hooks run under the allocator's lock, so they never take the GIL.
//! - Thread-locals have no destructors, because tensors are freed after those have run.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("vramscope runs on x86-64 Linux with glibc");

mod attach;
mod blocks;
mod cuda;
mod driver;
mod identify;
mod libraries;
mod redirect;
mod session;
mod short_path;
mod state;
mod symbols;
mod tasks;
mod torch;
mod unwinding;

// With the shared libgcc_s, preloading would pin the system's copy and break libraries that bring a newer one.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // Before the job can clear its environment.
        session::own_run();
    }
    on_load
};

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn on_exit() {
        exiting();
    }
    on_exit
};

fn exiting() {
    // The child of a `vfork` shares its parent's memory, and so its session.
    if let Some(session) = session::current().filter(|session| session.pid == std::process::id()) {
        torch::allocator::report_failed_request();
        session.ring.exit();
    }
}

/// `multiprocessing` ends its children with this, which runs no destructors.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: std::ffi::c_int) -> ! {
    session::note_status(status);
    exiting();
    loop {
        // SAFETY: this is all that glibc's own does. Looking that up would not be safe in a signal handler.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

/// Records an encoded event on behalf of the census library.
///
/// # Safety
/// `bytes` is null, or points to `length` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_submit(bytes: *const u8, length: usize) {
    session::record(|session| {
        assert!(!bytes.is_null(), "the census library is broken");
        // SAFETY: the caller's promise.
        session.ring.encoded_detail(unsafe { std::slice::from_raw_parts(bytes, length) })
    });
}
