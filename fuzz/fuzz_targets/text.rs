#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| _ = vramscope_fuzz::text(data));
