//! Compiles the classes of `calls` to a seccomp filter.

use std::io;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    SECCOMP_RET_TRACE, sock_filter,
};

use crate::calls::{self, FREE, FREE_FCNTLS, FREE_IOCTLS};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
/// Above every call that `calls` knows.
const CALL_NUMBERS: i64 = 512;
/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// Libraries take this error to mean an older kernel, and fall back to an older call.
const UNKNOWN: u32 = error(libc::ENOSYS);
const FORBIDDEN: u32 = error(libc::EPERM);
/// A child made with one of these would not be traced, or would see other files and addresses than the tracer.
const ESCAPING_CLONES: i32 =
    libc::CLONE_UNTRACED | libc::CLONE_NEWNS | libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNET;

pub fn install() -> io::Result<()> {
    let mut program = program();
    let header = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: the header describes `program`, which the kernel copies.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &header) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn program() -> Vec<sock_filter> {
    let mut program = vec![load(NUMBER)];
    let mut rule = |number: i64, body: Vec<sock_filter>| program.extend(when(BPF_JEQ, number as u32, body));
    let by_flags = |index, flags: i32, if_any, otherwise| {
        [vec![argument(index)], when(BPF_JSET, flags as u32, vec![finish(if_any)]), vec![finish(otherwise)]]
            .concat()
    };
    rule(libc::SYS_clone, by_flags(0, ESCAPING_CLONES, FORBIDDEN, SECCOMP_RET_ALLOW));
    // These are `fstat` in some C libraries, and too frequent to stop for.
    rule(libc::SYS_newfstatat, by_flags(3, libc::AT_EMPTY_PATH, SECCOMP_RET_ALLOW, SECCOMP_RET_TRACE));
    rule(libc::SYS_statx, by_flags(2, libc::AT_EMPTY_PATH, SECCOMP_RET_ALLOW, SECCOMP_RET_TRACE));
    let ioctls = FREE_IOCTLS.iter().map(|&request| request as u32);
    rule(libc::SYS_ioctl, by_value(1, ioctls, SECCOMP_RET_ALLOW, error(libc::ENOTTY)));
    let fcntls = FREE_FCNTLS.iter().map(|&command| command as u32);
    rule(libc::SYS_fcntl, by_value(1, fcntls, SECCOMP_RET_ALLOW, error(libc::EINVAL)));
    // The tracer could not read the paths of a process that is not dumpable, so that request does nothing.
    rule(libc::SYS_prctl, by_value(0, [libc::PR_SET_DUMPABLE as u32], error(0), SECCOMP_RET_ALLOW));
    for &number in FREE {
        rule(number, vec![finish(SECCOMP_RET_ALLOW)]);
    }
    for number in (0..CALL_NUMBERS).filter(|&number| calls::checked(number).is_some()) {
        rule(number, vec![finish(SECCOMP_RET_TRACE)]);
    }
    // The 32-bit calls have other numbers.
    let native = jump(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0);
    [vec![load(ARCHITECTURE), native, finish(UNKNOWN)], program, vec![finish(UNKNOWN)]].concat()
}

/// Ends the filter with one of two actions, by whether an argument has one of the values.
fn by_value(
    index: u32,
    values: impl IntoIterator<Item = u32>,
    if_any: u32,
    otherwise: u32,
) -> Vec<sock_filter> {
    let tests = values.into_iter().flat_map(|value| when(BPF_JEQ, value, vec![finish(if_any)]));
    [argument(index)].into_iter().chain(tests).chain([finish(otherwise)]).collect()
}

const fn error(number: i32) -> u32 {
    SECCOMP_RET_ERRNO | number as u32
}

/// Runs `body` if the loaded word passes the test. `body` must end the filter.
fn when(test: u32, operand: u32, mut body: Vec<sock_filter>) -> Vec<sock_filter> {
    let length = u8::try_from(body.len()).expect("a rule is short enough to jump over");
    body.insert(0, jump(test, operand, 0, length));
    body
}

fn jump(test: u32, operand: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt: if_true, jf: if_false, k: operand }
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

/// Loads the argument's lower half.
fn argument(index: u32) -> sock_filter {
    load(ARGUMENTS + 8 * index)
}

fn finish(action: u32) -> sock_filter {
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: action }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_call_is_both_free_and_checked() {
        let both: Vec<_> = FREE.iter().filter(|&&number| calls::checked(number).is_some()).collect();
        assert!(both.is_empty(), "{both:?}");
    }
}
