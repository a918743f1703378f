//! Writes plain data as a pickle of protocol 2. serde's writers cannot share a value, and a trace names
//! the same few stacks a million times.

use std::hash::Hash;

use rustc_hash::FxHashMap;

const PROTO: [u8; 2] = [0x80, 2];
const LONG1: u8 = 0x8a;
const TUPLE2: u8 = 0x86;
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;

/// `K` names the values that are written once.
pub struct Pickler<K> {
    bytes: Vec<u8>,
    memo: FxHashMap<Result<K, &'static str>, u32>,
}

impl<K: Eq + Hash> Pickler<K> {
    pub fn pickle(value: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut pickler = Pickler { bytes: PROTO.into(), memo: FxHashMap::default() };
        value(&mut pickler);
        pickler.bytes.push(b'.');
        pickler.bytes
    }

    fn with_argument(&mut self, opcode: u8, argument: u32) {
        self.bytes.push(opcode);
        self.bytes.extend(argument.to_le_bytes());
    }

    pub fn int(&mut self, value: u64) -> &mut Self {
        if value <= i32::MAX as u64 {
            self.with_argument(b'J', value as u32);
        } else {
            // It is signed, so the top bit must be clear.
            let length = (64 - value.leading_zeros() as usize) / 8 + 1;
            self.bytes.extend([LONG1, length as u8]);
            self.bytes.extend(&u128::from(value).to_le_bytes()[..length]);
        }
        self
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.bytes.push(if value { NEWTRUE } else { NEWFALSE });
        self
    }

    pub fn pair(&mut self, first: u64, second: u64) -> &mut Self {
        self.int(first).int(second).bytes.push(TUPLE2);
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.with_argument(b'X', text.len() as u32);
        self.bytes.extend(text.as_bytes());
        self
    }

    /// A key, or another text that recurs.
    pub fn word(&mut self, word: &'static str) -> &mut Self {
        self.once(Err(word), |pickler| _ = pickler.text(word))
    }

    pub fn shared(&mut self, key: K, value: impl FnOnce(&mut Self)) -> &mut Self {
        self.once(Ok(key), value)
    }

    fn once(&mut self, key: Result<K, &'static str>, value: impl FnOnce(&mut Self)) -> &mut Self {
        match self.memo.get(&key) {
            Some(&index) => match u8::try_from(index) {
                Ok(short) => self.bytes.extend([b'h', short]),
                Err(_) => self.with_argument(b'j', index),
            },
            None => {
                value(self);
                self.with_argument(b'r', self.memo.len() as u32);
                self.memo.insert(key, self.memo.len() as u32);
            }
        }
        self
    }

    /// `fields` writes keys and values by turns.
    pub fn dict(&mut self, fields: impl FnOnce(&mut Self)) -> &mut Self {
        self.bytes.extend(b"}(");
        fields(self);
        self.bytes.push(b'u');
        self
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut item: impl FnMut(&mut Self, T),
    ) -> &mut Self {
        self.bytes.extend(b"](");
        items.into_iter().for_each(|each| item(self, each));
        self.bytes.push(b'e');
        self
    }
}
