//! What the supervisor reads from executables and libraries, so that the job need not.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSymbol, ReadCache};
use vramscope_wire::driver::NativeFrame;

const LONGEST_NAME: usize = 200;

/// Names the functions in native stacks. Ranks repeat each other's, so each address is looked up once.
#[derive(Default)]
pub struct Symbols(HashMap<(String, u64), Option<String>>);

impl Symbols {
    pub fn resolve(&mut self, frames: &mut [NativeFrame]) {
        let mut unknown: Vec<(String, u64)> =
            frames.iter().map(|frame| (frame.library.clone(), frame.offset)).collect();
        unknown.retain(|key| !self.0.contains_key(key));
        unknown.sort();
        for keys in unknown.chunk_by(|a, b| a.0 == b.0) {
            self.0.extend(keys.iter().map(|key| (key.clone(), None)));
            self.look_up(keys);
        }
        for frame in frames {
            frame.symbol = self.0[&(frame.library.clone(), frame.offset)].clone();
        }
    }

    /// The keys are of one library, in order.
    fn look_up(&mut self, keys: &[(String, u64)]) -> Option<()> {
        let file = ReadCache::new(File::open(&keys[0].0).ok()?);
        let library = ElfFile64::<Endianness, _>::parse(&file).ok()?;
        for symbol in library.dynamic_symbols().chain(library.symbols()) {
            // A return address may be just past the end of a function that ends in a call.
            let first = keys.partition_point(|key| key.1 <= symbol.address());
            for key in keys[first..].iter().take_while(|key| key.1 - symbol.address() <= symbol.size()) {
                self.0.insert(key.clone(), symbol.name().ok().map(readable));
            }
        }
        Some(())
    }
}

fn readable(name: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let demangled =
        cpp_demangle::Symbol::new(name).ok().and_then(|symbol| symbol.demangle_with_options(&options).ok());
    demangled.as_deref().unwrap_or(name).chars().take(LONGEST_NAME).collect()
}

/// Whether it is a program that the dynamic loader, and so `LD_PRELOAD`, has no part in.
pub fn is_static(program: &Path) -> bool {
    let Ok(file) = File::open(program).map(ReadCache::new) else { return false };
    ElfFile64::<Endianness, _>::parse(&file).is_ok_and(|elf| {
        elf.elf_program_headers().iter().all(|header| header.p_type(elf.endian()) != object::elf::PT_INTERP)
    })
}
