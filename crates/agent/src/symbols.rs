//! Finds the real functions behind the names that the agent takes over.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::libraries;

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The next `dlsym`, found without calling `dlsym` and without allocating: other allocators' start-up
/// code gets here.
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if NEXT.load(Relaxed) == 0 {
        // SAFETY: the strings are terminated, and every x86-64 glibc has this version of the symbol.
        unsafe {
            let in_glibc = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr());
            // A later preload that interposes dlsym has no version, and must stay in the chain.
            let next =
                std::mem::transmute::<*mut c_void, Dlsym>(in_glibc)(libc::RTLD_NEXT, c"dlsym".as_ptr());
            let in_chain = !next.is_null() && !libraries::is_agent(next as usize);
            NEXT.store(if in_chain { next } else { in_glibc } as usize, Relaxed);
        }
    }
    // SAFETY: that is the address of a dlsym.
    unsafe { std::mem::transmute::<usize, Dlsym>(NEXT.load(Relaxed)) }
}

/// A symbol that is not the agent's own, in a handle's scope.
fn lookup(handle: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is a loaded library or a pseudo-handle, and the name is terminated.
    let address = unsafe { next_dlsym()(handle, name.as_ptr()) } as usize;
    if address == 0 {
        // SAFETY: no preconditions. It clears an error that the job would take for its own.
        unsafe { libc::dlerror() };
    }
    Some(address).filter(|&address| address != 0 && !libraries::is_agent(address))
}

/// A symbol in a library that is already loaded. Python loads them with local scope, out of `RTLD_NEXT`'s sight.
pub fn in_library(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: the name is terminated. The handle is kept, so the address stays valid.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!handle.is_null()).then(|| lookup(handle, name))?
}

pub fn global(name: &CStr) -> Option<usize> {
    lookup(libc::RTLD_DEFAULT, name)
}

/// Whether the process's calls of this function reach the agent.
pub fn is_taken_over(name: &CStr) -> bool {
    // SAFETY: the name is terminated.
    libraries::is_agent(unsafe { next_dlsym()(libc::RTLD_DEFAULT, name.as_ptr()) } as usize)
}

/// The agent's own handle and path.
pub fn agent() -> Option<(*mut c_void, &'static CStr)> {
    // SAFETY: the loader fills in the description, whose name lasts while the agent is loaded. The handle is kept.
    unsafe {
        let mut about = std::mem::zeroed();
        (libc::dladdr(agent as *const c_void, &mut about) != 0).then_some(())?;
        let handle = libc::dlopen(about.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!handle.is_null()).then(|| (handle, CStr::from_ptr(about.dli_fname)))
    }
}

/// The agent's wrapper of this name. A reference to it in Rust could be bound to the real function.
pub fn own(name: &CStr) -> Option<usize> {
    // SAFETY: the handle is the agent's, and the name is terminated.
    Some(unsafe { next_dlsym()(agent()?.0, name.as_ptr()) } as usize).filter(|&at| libraries::is_agent(at))
}

/// What a call of `name` would have reached without the agent.
fn behind_agent(library: &CStr, name: &CStr) -> Option<usize> {
    // The last resort is for repackaged libraries, which get other names.
    let anywhere = || libraries::loaded().iter().find_map(|library| in_library(&library.path, name));
    lookup(libc::RTLD_NEXT, name).or_else(|| in_library(library, name)).or_else(anywhere)
}

/// A function of type `F` in another library, found on first use. It takes no lock, so a fork is harmless.
pub struct Real<F> {
    library: &'static CStr,
    name: &'static CStr,
    /// It is kept apart, so that the addresses of several functions share a cache line.
    address: &'static AtomicUsize,
    signature: PhantomData<F>,
}

impl<F: Copy> Real<F> {
    /// # Safety
    /// `F` is a function pointer type that can call `name`. `address` is 0, and nothing else uses it.
    pub const unsafe fn new(
        library: &'static CStr,
        name: &'static CStr,
        address: &'static AtomicUsize,
    ) -> Self {
        Real { library, name, address, signature: PhantomData }
    }

    #[inline(always)]
    pub fn get(&self) -> Option<F> {
        let address = match self.address.load(Relaxed) {
            0 => self.find()?,
            address => address,
        };
        // SAFETY: the promise made to `new`.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }

    #[cold]
    #[inline(never)]
    fn find(&self) -> Option<usize> {
        behind_agent(self.library, self.name).inspect(|&address| self.address.store(address, Relaxed))
    }
}

/// Declares statics of type [`Real`].
macro_rules! real {
    ($($(#[$place:meta])? $visibility:vis $constant:ident: $signature:ty = $library:expr, $name:expr;)*) => {$(
        $visibility static $constant: $crate::symbols::Real<$signature> = {
            $(#[$place])?
            static ADDRESS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
            // SAFETY: each declaration gives the signature from the library's header.
            unsafe { $crate::symbols::Real::new($library, $name, &ADDRESS) }
        };
    )*};
}
pub(crate) use real;

/// Exports each function under the symbol that it wraps, and lists those symbols as `WRAPPED`. The first
/// parameter is bound to the real function, which takes the other parameters.
///
/// The hooks' code lies together, as do the statics that they read, so that they touch few pages.
macro_rules! hooks {
    ($(
        $(#[doc = $doc:literal])*
        #[wraps($library:literal, $symbol:literal)]
        fn $name:ident($real:ident: Real, $($parameter:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )*) => {
        pub const WRAPPED: &[&std::ffi::CStr] = &[$($crate::symbols::terminated(concat!($symbol, "\0"))),*];
        $(
            $(#[doc = $doc])*
            #[unsafe(export_name = $symbol)]
            #[unsafe(link_section = ".text.hot")]
            extern "C-unwind" fn $name($($parameter: $type),*) $(-> $result)? {
                $crate::symbols::real! {
                    #[unsafe(link_section = ".data.hot")]
                    REAL: extern "C-unwind" fn($($type),*) $(-> $result)?
                        = $library, $crate::symbols::terminated(concat!($symbol, "\0"));
                }
                // Whatever calls this symbol was linked against a library that has it.
                let Some($real) = REAL.get() else { return Default::default() };
                $body
            }
        )*
    };
}
pub(crate) use hooks;

pub const fn terminated(name: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("not terminated"),
    }
}
