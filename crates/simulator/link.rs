//! The build script of every stand-in library.

fn main() {
    // As in NVIDIA's libraries, neither internal calls nor the pointers handed out bind to an interposer.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // They keep the machine open and mapped for the life of the process.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    match std::env::var("CARGO_PKG_NAME").as_deref() {
        Ok("vramscope-sim-driver") => println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1"),
        Ok("vramscope-sim-nvml") => println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnvidia-ml.so.1"),
        _ => {}
    }
    println!("cargo::rerun-if-changed=../link.rs");
}
