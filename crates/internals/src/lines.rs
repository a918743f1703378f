//! CPython's line tables. Instructions are counted in two-byte units.

/// 3.10: pairs of (bytes of bytecode, change of line), where a change of -128 means "no line".
pub fn line_in_310(table: &[u8], first_line: u32, instruction: u32) -> u32 {
    let (mut line, mut end) = (first_line, 0);
    for pair in table.chunks_exact(2) {
        if pair[1] as i8 != i8::MIN {
            line = line.wrapping_add_signed((pair[1] as i8).into());
        }
        end += u32::from(pair[0]);
        if end > instruction.saturating_mul(2) {
            break;
        }
    }
    line
}

/// What some units of bytecode were compiled from.
struct Entry {
    /// The unit after its last.
    end: u32,
    line: u32,
    /// How many lines it goes on for, its first column and its last.
    extent: Option<[u32; 3]>,
}

/// 3.11 and later: each entry starts with a byte `1 cccc nnn` that covers `nnn + 1` units in form `cccc`.
fn entries(table: &[u8], first_line: u32) -> impl Iterator<Item = Entry> {
    let (mut line, mut end) = (first_line, 0);
    table.chunk_by(|_, next| next & 0x80 == 0).map(move |entry| {
        let (form, rest) = (u32::from(entry[0] >> 3 & 0xf), &entry[1..]);
        let byte = |index: usize| rest.get(index).copied().map_or(0, u32::from);
        let mut numbers = rest.split_inclusive(|byte| byte & 0x40 == 0).map(varint);
        let mut next = || numbers.next().unwrap_or(0);
        let (change, extent) = match form {
            0..=9 => {
                let column = form * 8 + (byte(0) >> 4);
                (0, Some([0, column, column + (byte(0) & 0xf)]))
            }
            10..=12 => (form as i32 - 10, Some([0, byte(0), byte(1)])),
            13 => (signed(next()), None),
            // Here a column counts from 1, and 0 is unknown.
            14 => match (signed(next()), next(), next(), next()) {
                (change, lines, first @ 1.., last @ 1..) => (change, Some([lines, first - 1, last - 1])),
                (change, ..) => (change, None),
            },
            _ => (0, None),
        };
        (line, end) = (line.wrapping_add_signed(change), end + u32::from(entry[0] & 7) + 1);
        Entry { end, line, extent }
    })
}

pub fn line_in_311(table: &[u8], first_line: u32, instruction: u32) -> u32 {
    let mut line = first_line;
    for entry in entries(table, first_line) {
        line = entry.line;
        if entry.end > instruction {
            break;
        }
    }
    line
}

/// The first of the adjacent units that were compiled from the same expression as this one.
pub fn first_unit_in_311(table: &[u8], instruction: u32) -> u32 {
    let (mut first, mut start, mut last) = (0, 0, None);
    for Entry { end, line, extent } in entries(table, 0) {
        if extent.is_none() || last != Some((line, extent)) {
            first = start;
        }
        if end > instruction {
            return first;
        }
        (start, last) = (end, Some((line, extent)));
    }
    instruction
}

/// Six bits a byte, least significant first.
fn varint(bytes: &[u8]) -> u32 {
    (0..32).step_by(6).zip(bytes).fold(0, |value, (shift, byte)| value | u32::from(byte & 0x3f) << shift)
}

/// The sign is in the lowest bit.
fn signed(value: u32) -> i32 {
    if value & 1 == 1 { -((value >> 1) as i32) } else { (value >> 1) as i32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_go_forwards_and_backwards() {
        let old = [4, 1, 2, 128, 0, 127, 2, 3, 2, -100i8 as u8];
        assert_eq!([0, 1, 2, 3, 4].map(|at| line_in_310(&old, 10, at)), [11, 11, 11, 141, 41]);
        let new = [0x80, 0x00, 0xd9, 4, 9, 0xe8, 0x48, 0x03, 0xf0, 0x07, 0, 1, 1];
        assert_eq!([0, 1, 2, 3, 4].map(|at| line_in_311(&new, 10, at)), [10, 11, 11, 111, 108]);
    }

    #[test]
    fn a_calls_instructions_are_one_place_and_two_calls_are_two() {
        // 3.11's table for `lambda: f() + f()`. PRECALL is at 7 and 20, and CALL at 9 and 22.
        let table = [128, 0, 141, 1, 137, 3, 140, 3, 141, 97, 137, 99, 140, 99, 137, 9, 128, 0];
        let first = |instruction| first_unit_in_311(&table, instruction);
        assert_eq!([7, 9, 13, 20, 22].map(first), [7, 7, 7, 20, 20]);
    }
}
