//! The system calls that a job may make. A call that is not here fails with `ENOSYS`.
//!
//! `filter` adds the few that are free or not by their arguments, such as `clone` and `prctl`.
//!
//! Left out on purpose are those that would get round the tracer (`io_uring`, `openat2`, `clone3`, file handles,
//! `ptrace`, mounts and namespaces), and those whose objects are shared with other programs and outlast the job
//! (System V IPC, message queues and keys).

#![allow(non_upper_case_globals)]

use libc::*;

const SYS_io_pgetevents: c_long = 333;

/// These act only on the caller, its children, or a descriptor in the mode that it was opened with.
#[rustfmt::skip]
pub const FREE: &[c_long] = &[
    // Descriptors.
    SYS_read, SYS_write, SYS_close, SYS_fstat, SYS_lseek, SYS_pread64, SYS_pwrite64, SYS_readv, SYS_writev,
    SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_close_range, SYS_dup, SYS_dup2, SYS_dup3,
    SYS_fsync, SYS_fdatasync, SYS_sync, SYS_syncfs, SYS_sync_file_range, SYS_ftruncate, SYS_fallocate,
    SYS_fadvise64, SYS_readahead, SYS_getdents, SYS_getdents64, SYS_fchdir, SYS_fstatfs, SYS_fgetxattr,
    SYS_flistxattr, SYS_sendfile, SYS_splice, SYS_tee, SYS_vmsplice, SYS_copy_file_range, SYS_pipe, SYS_pipe2,
    SYS_memfd_create, SYS_umask, SYS_io_setup, SYS_io_destroy, SYS_io_submit, SYS_io_cancel, SYS_io_getevents,
    SYS_io_pgetevents,
    // Sockets, where no address is named.
    SYS_socketpair, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_shutdown, SYS_getsockopt, SYS_setsockopt,
    // Waiting.
    SYS_futex, SYS_futex_waitv, SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6, SYS_epoll_create, SYS_epoll_create1,
    SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd, SYS_eventfd2, SYS_signalfd,
    SYS_signalfd4, SYS_inotify_init, SYS_inotify_init1, SYS_inotify_rm_watch, SYS_nanosleep, SYS_clock_nanosleep,
    SYS_pause, SYS_sched_yield, SYS_wait4, SYS_waitid, SYS_restart_syscall,
    // Memory.
    SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_brk, SYS_madvise, SYS_msync, SYS_mincore, SYS_mlock,
    SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_membarrier, SYS_mbind, SYS_get_mempolicy,
    SYS_set_mempolicy, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, SYS_process_vm_readv,
    // The caller's own signals and timers.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigsuspend,
    SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_alarm, SYS_getitimer, SYS_setitimer, SYS_timer_create,
    SYS_timer_settime, SYS_timer_gettime, SYS_timer_getoverrun, SYS_timer_delete, SYS_timerfd_create,
    SYS_timerfd_settime, SYS_timerfd_gettime,
    // The caller's own life and identity.
    SYS_fork, SYS_vfork, SYS_exit, SYS_exit_group, SYS_arch_prctl, SYS_set_tid_address,
    SYS_set_robust_list, SYS_rseq, SYS_setsid, SYS_setpgid, SYS_capset, SYS_setuid, SYS_setgid,
    SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setfsuid, SYS_setfsgid, SYS_setgroups,
    // Questions.
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getpgid, SYS_getpgrp, SYS_getsid, SYS_getuid, SYS_geteuid, SYS_getgid,
    SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups, SYS_capget, SYS_getrlimit, SYS_getrusage,
    SYS_getpriority, SYS_ioprio_get, SYS_get_robust_list, SYS_sched_getaffinity, SYS_sched_getparam,
    SYS_sched_getscheduler, SYS_sched_getattr, SYS_sched_get_priority_max, SYS_sched_get_priority_min,
    SYS_sched_rr_get_interval, SYS_getcpu, SYS_pidfd_open, SYS_uname, SYS_sysinfo, SYS_times, SYS_time,
    SYS_gettimeofday, SYS_clock_gettime, SYS_clock_getres, SYS_getrandom,
];

/// Other commands of `fcntl` fail with `EINVAL`. Some have signals sent to any process, or hold up other programs.
#[rustfmt::skip]
pub const FREE_FCNTLS: &[c_int] = &[
    F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK,
    F_OFD_SETLK, F_OFD_SETLKW, F_GETPIPE_SZ, F_SETPIPE_SZ, F_GET_SEALS, F_ADD_SEALS,
];

const PIDFD_GET_INFO: Ioctl = 0xc040_ff0b;

/// Other requests fail with `ENOTTY`. Some change a file through a descriptor that was opened only for reading.
#[rustfmt::skip]
pub const FREE_IOCTLS: &[Ioctl] = &[
    FIOCLEX, FIONCLEX, FIONBIO, FIONREAD, FIOASYNC, FS_IOC_GETFLAGS, PIDFD_GET_INFO,
    // Terminals.
    TCGETS, TCSETS, TCSETSW, TCSETSF, TCGETS2, TCSETS2, TCSETSW2, TCSETSF2, TCFLSH, TCSBRK, TIOCGWINSZ, TIOCSWINSZ,
    TIOCGPGRP, TIOCSPGRP, TIOCGSID, TIOCSCTTY, TIOCNOTTY, TIOCOUTQ, TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER,
    // Questions about network interfaces.
    SIOCGIFCONF, SIOCGIFNAME, SIOCGIFINDEX, SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK, SIOCGIFBRDADDR,
    SIOCGIFHWADDR, SIOCGIFMTU,
];

/// A call that waits for the tracer. Numbers in the variants are positions of arguments.
pub enum Checked {
    File(FileCall),
    Socket(SocketCall),
    Process(ProcessCall),
}

pub enum FileCall {
    /// Reads a file's attributes.
    Look(PathArgument),
    Watch(PathArgument),
    Lock,
    /// The path, and `argv`.
    Execute(PathArgument, usize),
    StatFileSystem(PathArgument),
    ChangeFolder(PathArgument),
    GetFolder,
    /// The buffer and its size come after the path.
    ReadLink(PathArgument),
    /// The flags come after the path.
    Open(PathArgument),
    Creat,
    /// Changes the length or attributes of a file that exists.
    Change(PathArgument),
    /// The same through a descriptor. The field is the number of the call that takes a path in its place.
    ChangeOpened(c_long),
    /// Makes a folder, a symbolic link or a special file.
    Make(PathArgument),
    Link(PathArgument, PathArgument),
    /// The last field is the flags, if the call has any.
    Rename(PathArgument, PathArgument, Option<usize>),
    Unlink,
    RemoveFolder,
    UnlinkAt,
}

pub enum SocketCall {
    Socket,
    Bind,
    Listen,
    Accept,
    Connect,
    SendTo,
    SendMessage,
    SendMessages,
    GetName,
}

pub enum ProcessCall {
    Kill,
    /// The first argument is a process or a thread, or 0 for the caller.
    ById,
    Limit,
    /// The first argument says what kind of ID the second is. The field is the kind that means a process.
    ByKindAndId(u64),
    ByDescriptor,
}

#[derive(Clone, Copy)]
pub struct PathArgument {
    pub path: usize,
    /// The descriptor of the folder that a relative path starts from.
    pub folder: Option<usize>,
    pub last_link: LastLink,
}

/// Whether a symbolic link at the path's end is followed.
#[derive(Clone, Copy)]
pub enum LastLink {
    Followed,
    Kept,
    FollowedUnless(usize, c_int),
    FollowedIf(usize, c_int),
}

pub const fn plain(path: usize, last_link: LastLink) -> PathArgument {
    PathArgument { path, folder: None, last_link }
}

/// A path that comes after its folder's descriptor, as in `openat`.
pub const fn at(path: usize, last_link: LastLink) -> PathArgument {
    PathArgument { path, folder: Some(path - 1), last_link }
}

pub fn checked(number: c_long) -> Option<Checked> {
    (file_call(number).map(Checked::File))
        .or_else(|| socket_call(number).map(Checked::Socket))
        .or_else(|| process_call(number).map(Checked::Process))
}

fn file_call(number: c_long) -> Option<FileCall> {
    use FileCall::*;
    use LastLink::*;
    let by_flags = |flags| at(1, FollowedUnless(flags, AT_SYMLINK_NOFOLLOW));
    Some(match number {
        SYS_stat | SYS_access | SYS_getxattr | SYS_listxattr => Look(plain(0, Followed)),
        SYS_lstat | SYS_lgetxattr | SYS_llistxattr => Look(plain(0, Kept)),
        SYS_faccessat => Look(at(1, Followed)),
        SYS_newfstatat | SYS_faccessat2 => Look(by_flags(3)),
        SYS_statx => Look(by_flags(2)),
        SYS_flock => Lock,
        SYS_inotify_add_watch => Watch(plain(1, FollowedUnless(2, IN_DONT_FOLLOW as c_int))),
        SYS_execve => Execute(plain(0, Followed), 1),
        SYS_execveat => Execute(by_flags(4), 2),
        SYS_statfs => StatFileSystem(plain(0, Followed)),
        SYS_chdir => ChangeFolder(plain(0, Followed)),
        SYS_getcwd => GetFolder,
        SYS_readlink => ReadLink(plain(0, Kept)),
        SYS_readlinkat => ReadLink(at(1, Kept)),
        SYS_open => Open(plain(0, FollowedUnless(1, O_NOFOLLOW))),
        SYS_openat => Open(at(1, FollowedUnless(2, O_NOFOLLOW))),
        SYS_creat => Creat,
        SYS_truncate | SYS_chmod | SYS_chown | SYS_utime | SYS_utimes | SYS_setxattr | SYS_removexattr => {
            Change(plain(0, Followed))
        }
        SYS_lchown | SYS_lsetxattr | SYS_lremovexattr => Change(plain(0, Kept)),
        SYS_fchmodat | SYS_futimesat => Change(at(1, Followed)),
        SYS_fchmodat2 | SYS_utimensat => Change(by_flags(3)),
        SYS_fchownat => Change(by_flags(4)),
        SYS_fchmod => ChangeOpened(SYS_chmod),
        SYS_fchown => ChangeOpened(SYS_chown),
        SYS_fsetxattr => ChangeOpened(SYS_setxattr),
        SYS_fremovexattr => ChangeOpened(SYS_removexattr),
        SYS_mkdir | SYS_mknod => Make(plain(0, Kept)),
        SYS_mkdirat | SYS_mknodat => Make(at(1, Kept)),
        SYS_symlink => Make(plain(1, Kept)),
        SYS_symlinkat => Make(at(2, Kept)),
        SYS_link => Link(plain(0, Kept), plain(1, Kept)),
        SYS_linkat => Link(at(1, FollowedIf(4, AT_SYMLINK_FOLLOW)), at(3, Kept)),
        SYS_rename => Rename(plain(0, Kept), plain(1, Kept), None),
        SYS_renameat => Rename(at(1, Kept), at(3, Kept), None),
        SYS_renameat2 => Rename(at(1, Kept), at(3, Kept), Some(4)),
        SYS_unlink => Unlink,
        SYS_rmdir => RemoveFolder,
        SYS_unlinkat => UnlinkAt,
        _ => return None,
    })
}

fn socket_call(number: c_long) -> Option<SocketCall> {
    Some(match number {
        SYS_socket => SocketCall::Socket,
        SYS_bind => SocketCall::Bind,
        SYS_listen => SocketCall::Listen,
        SYS_accept | SYS_accept4 => SocketCall::Accept,
        SYS_connect => SocketCall::Connect,
        SYS_sendto => SocketCall::SendTo,
        SYS_sendmsg => SocketCall::SendMessage,
        SYS_sendmmsg => SocketCall::SendMessages,
        SYS_getsockname | SYS_getpeername => SocketCall::GetName,
        _ => return None,
    })
}

fn process_call(number: c_long) -> Option<ProcessCall> {
    const IOPRIO_WHO_PROCESS: u64 = 1;
    Some(match number {
        SYS_kill => ProcessCall::Kill,
        SYS_prlimit64 => ProcessCall::Limit,
        SYS_tkill
        | SYS_tgkill
        | SYS_rt_sigqueueinfo
        | SYS_rt_tgsigqueueinfo
        | SYS_sched_setaffinity
        | SYS_sched_setparam
        | SYS_sched_setscheduler
        | SYS_sched_setattr
        | SYS_process_vm_writev
        | SYS_move_pages => ProcessCall::ById,
        SYS_setpriority => ProcessCall::ByKindAndId(PRIO_PROCESS as u64),
        SYS_ioprio_set => ProcessCall::ByKindAndId(IOPRIO_WHO_PROCESS),
        SYS_pidfd_send_signal => ProcessCall::ByDescriptor,
        _ => return None,
    })
}
