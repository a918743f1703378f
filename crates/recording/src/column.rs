//! Numbers as LEB128: seven bits to a byte, the lowest first.

/// The bit of each byte which says that a number goes on.
const CONTINUES: u64 = 0x8080_8080_8080_8080;
/// The most bytes that writing one number touches.
const NUMBER_BYTES: usize = 16;

/// Bytes that are being written. Room is made for many numbers at once, so that writing each costs little.
#[derive(Default)]
pub struct Column {
    /// What lies past `len` is room.
    buffer: Vec<u8>,
    len: usize,
}

impl Column {
    pub fn with_capacity(bytes: usize) -> Column {
        Column { buffer: Vec::with_capacity(bytes), len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// `write` may add up to so many `numbers`, or as many bytes as those could take.
    #[inline(always)]
    pub fn append<T>(&mut self, numbers: usize, write: impl FnOnce(&mut Cursor) -> T) -> T {
        let mut cursor = Cursor { room: self.room(numbers * NUMBER_BYTES), len: 0 };
        let result = write(&mut cursor);
        let written = cursor.len;
        self.len += written;
        result
    }

    pub fn append_zeros(&mut self, count: usize) {
        self.room(count).fill(0);
        self.len += count;
    }

    pub fn append_with_length(&mut self, bytes: &[u8]) {
        self.append(1, |cursor| cursor.number(bytes.len() as u64));
        self.buffer.truncate(self.len);
        self.buffer.extend_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline]
    fn room(&mut self, bytes: usize) -> &mut [u8] {
        let end = self.len + bytes;
        if self.buffer.len() < end {
            self.buffer.resize(end, 0);
        }
        &mut self.buffer[self.len..end]
    }
}

/// Writes at the end of a [`Column`].
pub struct Cursor<'a> {
    room: &'a mut [u8],
    len: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    pub fn byte(&mut self, byte: u8) {
        self.room[self.len] = byte;
        self.len += 1;
    }

    /// A loop over the bytes would be mispredicted for most sizes and addresses.
    #[inline(always)]
    pub fn number(&mut self, mut value: u64) {
        if value >> 14 == 0 {
            let is_long = u64::from(value >> 7 != 0);
            return self.word((value + (value & !0x7f)) | is_long << 7, 1 + is_long as usize);
        }
        if value >> 56 != 0 {
            self.word(spread(value) | CONTINUES, 8);
            value >>= 56;
        }
        let last = value.max(1).ilog2() / 7;
        self.word(spread(value) | CONTINUES & ((1 << (8 * last)) - 1), last as usize + 1);
    }

    /// Keeps the lowest so many `bytes` of the word.
    #[inline(always)]
    fn word(&mut self, word: u64, bytes: usize) {
        self.room[self.len..self.len + 8].copy_from_slice(&word.to_le_bytes());
        self.len += bytes;
    }
}

/// The lowest 56 bits, seven to a byte.
#[inline(always)]
fn spread(value: u64) -> u64 {
    let halves = value & 0x0fff_ffff | (value & 0x00ff_ffff_f000_0000) << 4;
    let quarters = halves & 0x0000_3fff_0000_3fff | (halves & 0x0fff_c000_0fff_c000) << 2;
    quarters & 0x007f_007f_007f_007f | (quarters & 0x3f80_3f80_3f80_3f80) << 1
}

#[inline(always)]
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
    let (value, rest) = match **bytes {
        [only @ ..0x80, ref rest @ ..] => (only.into(), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => take_long(bytes).map(|(value, length)| (value, &bytes[length..]))?,
    };
    *bytes = rest;
    Some(value)
}

/// A number and its length.
#[inline(always)]
fn take_long(bytes: &[u8]) -> Option<(u64, usize)> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some((value, index + 1));
        }
    }
    None
}

/// What [`Column::append_with_length`] wrote.
pub fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take(bytes)? as usize;
    bytes.split_off(..length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_on_both_sides_of_each_length_take_the_fewest_bytes() {
        for value in (0..64).flat_map(|bits| [(1 << bits) - 1, 1 << bits]).chain([u64::MAX]) {
            let mut column = Column::default();
            column.append(1, |cursor| cursor.number(value));
            assert_eq!(column.len() as u32, value.max(1).ilog2() / 7 + 1);
            assert_eq!(take(&mut column.bytes()), Some(value));
        }
    }
}
