//! Names PyTorch's operators from return addresses, so that the job need not.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol, ReadCache};
use vramscope_wire::operation::Operator;

/// Each library's operators, in order of address.
#[derive(Default)]
pub struct Operators(HashMap<String, Vec<(Range<u64>, String)>>);

impl Operators {
    pub fn resolve(&mut self, operator: &mut Operator) {
        let library = std::mem::take(&mut operator.library);
        let table = self.0.entry(library).or_insert_with_key(|path| read(path).unwrap_or_default());
        let name = |address: u64| {
            // A return address may be just past the end of a function that ends in a call.
            let (span, name) = table[..table.partition_point(|(span, _)| span.start < address)].last()?;
            (address <= span.end).then(|| name.clone())
        };
        operator.names = std::mem::take(&mut operator.offsets).into_iter().rev().filter_map(name).collect();
        operator.names.dedup();
    }
}

fn read(path: &str) -> Option<Vec<(Range<u64>, String)>> {
    let file = ReadCache::new(File::open(path).ok()?);
    let library = ElfFile64::<Endianness, _>::parse(&file).ok()?;
    // One read of all the names takes a fraction of the time of a read for each.
    let names = object::ObjectSection::data(&library.section_by_name(".dynstr")?).ok()?;
    let mut table: Vec<_> = library
        .dynamic_symbols()
        .filter_map(|symbol| {
            let start = symbol.elf_symbol().st_name.get(library.endian()) as usize;
            let name = operator_name(names.get(start..)?)?;
            Some((symbol.address()..symbol.address() + symbol.size(), name.to_owned()))
        })
        .collect();
    table.sort_by_key(|(span, _)| span.start);
    Some(table)
}

/// Every call of an operator passes through `at::_ops::NAME::call` or `::redispatch`.
fn operator_name(mangled: &[u8]) -> Option<&str> {
    if mangled.starts_with(b"_ZN2at8autocast11cached_cast") {
        return Some("autocast");
    }
    let rest = mangled.strip_prefix(b"_ZN2at4_ops")?;
    let (length, rest) = rest.split_at(rest.iter().position(|byte| !byte.is_ascii_digit())?);
    let name = str::from_utf8(rest.get(..str::from_utf8(length).ok()?.parse().ok()?)?).ok()?;
    Some(without_overload(name))
}

/// `mul_Tensor` is `mul`, and `to_dtype_layout` is `to`.
fn without_overload(name: &str) -> &str {
    const LOWERCASE_OVERLOADS: [&str; 11] = [
        "_dtype_layout",
        "_dtype",
        "_device",
        "_memory_format",
        "_int",
        "_dim",
        "_other",
        "_self",
        "_vec",
        "_using_ints",
        "_input",
    ];
    let before_capital = name.find(char::is_uppercase).map(|at| name[..at].strip_suffix('_').unwrap_or(name));
    let name = before_capital.unwrap_or(name);
    LOWERCASE_OVERLOADS.iter().find_map(|overload| name.strip_suffix(overload)).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_are_named_as_in_python() {
        let name = |mangled: &'static str| operator_name(mangled.as_bytes());
        assert_eq!(name("_ZN2at4_ops10mul_Tensor4callERKNS_6TensorES4_"), Some("mul"));
        assert_eq!(name("_ZN2at4_ops11softmax_int4callERKNS_6TensorEl"), Some("softmax"));
        assert_eq!(name("_ZN2at4_ops15sum_dim_IntList10redispatchE"), Some("sum"));
        assert_eq!(name("_ZN2at4_ops15to_dtype_layout4callE"), Some("to"));
        assert_eq!(name("_ZN2at4_ops8_to_copy4callE"), Some("_to_copy"));
        assert_eq!(name("_ZN2at6native6matmulE"), None);
        assert_eq!(name("_ZN2at4_ops99short"), None);
    }
}
