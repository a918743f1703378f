//! The machine code that a borrowed thread runs.
//!
//! It starts a thread, restores every register, and goes back to where it was, all with no help from the
//! tracer. The new thread waits for the GIL and loads the agent. So the process is at one of Python's own safe
//! points when that happens, and no fork can come in the middle.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::image::Image;

/// The bytes below the stack pointer that the interrupted function may be using.
pub const RED_ZONE: u64 = 128;
/// More than the code and `pthread_create` need.
pub const STACK: u64 = 8192;

/// Their addresses follow the code in this order, and then comes the agent's path.
const CALLED: [&str; 9] = [
    "__errno_location",
    "pthread_create",
    "pthread_self",
    "pthread_detach",
    "Py_IsInitialized",
    "PyGILState_Ensure",
    "dlopen",
    "dlsym",
    "PyGILState_Release",
];

// It is entered with the address to go back to on top of the stack, just below the red zone.
std::arch::global_asm!(
    r#"
    .pushsection .rodata
    .balign 8
    .globl vramscope_stub, vramscope_stub_end
    .hidden vramscope_stub, vramscope_stub_end
vramscope_stub:
    pushfq
    .irp register, rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rbp
    push \register
    .endr
    cld
    mov rbp, rsp
    // A signal mask, the old mask, the thread and errno. From 64, the x87, SSE, AVX and AVX-512 registers.
    sub rsp, 64 + 3072
    and rsp, -64
    lea rdi, [rsp + 64 + 512]
    mov ecx, 8
    xor eax, eax
    rep stosq
    mov eax, 0xff
    xor edx, edx
    xsave64 [rsp + 64]
    call [rip + 5f]
    mov rbx, rax
    mov eax, [rbx]
    mov [rsp + 24], eax

    // The new thread inherits this mask, so it takes none of the job's signals. 32 and 33 are glibc's own.
    movabs rax, ~(3 << 31)
    mov [rsp], rax
    mov rsi, rsp
    lea rdx, [rsp + 8]
    call 2f
    lea rdi, [rsp + 16]
    xor esi, esi
    lea rdx, [rip + 3f]
    xor ecx, ecx
    call [rip + 5f + 8]

    mov eax, [rsp + 24]
    mov [rbx], eax
    mov eax, 0xff
    xor edx, edx
    xrstor64 [rsp + 64]
    // After this call only general registers are left to restore, so the tracer can take over.
    lea rsi, [rsp + 8]
    xor edx, edx
    call 2f
    mov rsp, rbp
    .irp register, rbp, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rbx, rax
    pop \register
    .endr
    popfq
    ret {red_zone}

2:  mov eax, {sigprocmask}
    mov edi, {setmask}
    mov r10d, 8
    syscall
    ret

    // The new thread.
3:  push rbx
    call [rip + 5f + 16]
    mov rdi, rax
    call [rip + 5f + 24]
    call [rip + 5f + 32]
    test eax, eax
    jz 4f
    call [rip + 5f + 40]
    mov ebx, eax
    lea rdi, [rip + 5f + 72]
    mov esi, {now}
    call [rip + 5f + 48]
    test rax, rax
    jz 6f
    mov rdi, rax
    lea rsi, [rip + 7f]
    call [rip + 5f + 56]
    test rax, rax
    jz 6f
    call rax
6:  mov edi, ebx
    call [rip + 5f + 64]
4:  pop rbx
    ret
7:  .asciz "vramscope_attach"
    .balign 8
5:
vramscope_stub_end:
    .popsection
    "#,
    red_zone = const RED_ZONE,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    setmask = const libc::SIG_SETMASK,
    now = const libc::RTLD_NOW,
);

fn code() -> &'static [u8] {
    unsafe extern "C" {
        static vramscope_stub: u8;
        static vramscope_stub_end: u8;
    }
    let (start, end) = (&raw const vramscope_stub, &raw const vramscope_stub_end);
    // SAFETY: these are the two ends of the constant bytes above.
    unsafe { std::slice::from_raw_parts(start, end as usize - start as usize) }
}

/// It can run at any address. The error is a function that the process lacks.
pub fn assemble(image: &Image, agent: &Path) -> Result<Vec<u8>, &'static str> {
    let mut bytes = code().to_vec();
    for name in CALLED {
        bytes.extend(image.function(name).ok_or(name)?.start.to_le_bytes());
    }
    bytes.extend(agent.as_os_str().as_bytes());
    bytes.push(0);
    Ok(bytes)
}
