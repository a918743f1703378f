//! Where a process has its code, read from its map and from its libraries' files.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSymbol, ReadCache, elf};

use crate::Target;

const PAGE: u64 = 4096;
/// With Python's own files, these have all the functions that are needed, and none is ever unloaded.
const LIBRARIES: [&str; 7] = ["libc.so", "libc-2.", "libdl", "libpthread", "libm.so", "libm-2.", "libstdc++"];

#[derive(Default)]
pub(crate) struct Image {
    /// The exported ones of Python and the C library.
    functions: HashMap<String, Range<u64>>,
    /// The unused ends of their pages of code.
    pub padding: Vec<Range<u64>>,
    /// PyTorch's operators.
    pub operators: Vec<Range<u64>>,
}

pub(crate) struct Mapping {
    pub addresses: Range<u64>,
    pub is_writable: bool,
    is_executable: bool,
    offset: u64,
    path: PathBuf,
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
}

pub(crate) fn is_python(executable: &Path) -> bool {
    is_named(executable, "python")
}

pub(crate) fn mappings(target: &Target) -> Vec<Mapping> {
    let map = fs::read(target.file("maps")).unwrap_or_default();
    map.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect()
}

impl Mapping {
    /// The line is "start-end access offset device inode path".
    fn parse(line: &[u8]) -> Option<Mapping> {
        let fields: Vec<&[u8]> = line.splitn(6, |&byte| byte == b' ').collect();
        let &[addresses, &[_, write, execute, _], offset, _, _, path] = &fields[..] else { return None };
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let (start, end) = str::from_utf8(addresses).ok()?.split_once('-')?;
        Some(Mapping {
            addresses: number(start)?..number(end)?,
            is_writable: write == b'w',
            is_executable: execute == b'x',
            offset: number(str::from_utf8(offset).ok()?)?,
            path: OsStr::from_bytes(path.trim_ascii_start()).into(),
        })
    }
}

impl Image {
    pub fn of(target: &Target) -> Image {
        let (executable, mut image) = (target.executable(), Image::default());
        for mapping in mappings(target).into_iter().filter(|mapping| mapping.is_executable) {
            let is = |start: &&str| is_named(&mapping.path, start);
            if is(&"libtorch_cpu.so") {
                image.operators.push(mapping.addresses);
            } else if is(&"libpython")
                || LIBRARIES.iter().any(is)
                || executable.as_ref() == Some(&mapping.path)
            {
                // The path of a file that has been replaced ends in " (deleted)", and so does not open.
                image.add(&mapping, &target.our_path(&mapping.path));
            }
        }
        image
    }

    fn add(&mut self, mapping: &Mapping, path: &Path) -> Option<()> {
        let cache = ReadCache::new(File::open(path).ok()?);
        let file = ElfFile64::<Endianness, _>::parse(&cache).ok()?;
        let order = file.endian();
        let segment = file.elf_program_headers().iter().find(|segment| {
            let (start, length) = segment.file_range(order);
            segment.p_type(order) == elf::PT_LOAD
                && segment.p_flags(order) & elf::PF_X != 0
                && (start / PAGE * PAGE..start + length).contains(&mapping.offset)
        })?;
        let start = (mapping.addresses.start + segment.p_offset(order)).checked_sub(mapping.offset)?;
        let (end, shift) = (start + segment.p_memsz(order), start.wrapping_sub(segment.p_vaddr(order)));
        if end.next_multiple_of(PAGE) == mapping.addresses.end {
            self.padding.push(end.next_multiple_of(16)..mapping.addresses.end);
        }
        for symbol in file.dynamic_symbols().filter(|symbol| symbol.elf_symbol().st_type() == elf::STT_FUNC) {
            let address = symbol.address().wrapping_add(shift);
            if let (true, Ok(name)) =
                (symbol.is_definition() && mapping.addresses.contains(&address), symbol.name())
            {
                self.functions.entry(name.into()).or_insert(address..address + symbol.size());
            }
        }
        Some(())
    }

    pub fn function(&self, name: &str) -> Option<Range<u64>> {
        self.functions.get(name).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_found_where_the_loader_put_them() {
        let image = Image::of(&Target::find(std::process::id()).unwrap());
        assert_eq!(image.function("pthread_detach").unwrap().start, libc::pthread_detach as *const () as u64);
        assert!(
            image.padding.iter().all(|padding| padding.end.is_multiple_of(PAGE)) && !image.padding.is_empty()
        );
    }

    #[test]
    fn a_path_may_have_spaces() {
        let mapping = Mapping::parse(b"7f00-7f10 r-xp 00002000 fe:00 12     /my env/libc.so.6").unwrap();
        assert_eq!((mapping.addresses, mapping.offset), (0x7f00..0x7f10, 0x2000));
        assert_eq!(mapping.path, Path::new("/my env/libc.so.6"));
        assert!(
            Mapping::parse(b"7f00-7f10 rw-p 00000000 00:00 0 ")
                .is_some_and(|it| it.is_writable && !it.is_executable)
        );
    }
}
