//! The pickle stack machine, less every instruction that names or calls an object.

use std::io::Read;

use crate::pickle::bytes::ByteReader;
use crate::pickle::{
    DEEPEST, LONGEST_STRING, MEMORY_ALLOWANCE, MEMORY_PER_BYTE, MOST_BYTES, Pickle, PickleError,
    TALLEST_STACK, Value,
};

/// The limits on size are checked after this many instructions.
const CHECK_INTERVAL: usize = 1024;
/// Writers number the memo from 0 or 1, without gaps. A far index would only make it huge.
const LARGEST_MEMO_GAP: usize = 1024;

/// The opcodes, under the names that Python's `pickletools` gives them.
mod op {
    pub const MARK: u8 = b'(';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const DUP: u8 = b'2';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const EMPTY_DICT: u8 = b'}';
    pub const APPEND: u8 = b'a';
    pub const DICT: u8 = b'd';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const PROTO: u8 = 0x80;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;

    /// The name of an opcode that imports, calls or builds an object.
    pub fn running_code(opcode: u8) -> Option<&'static str> {
        Some(match opcode {
            b'c' => "GLOBAL",
            0x93 => "STACK_GLOBAL",
            b'R' => "REDUCE",
            b'b' => "BUILD",
            b'i' => "INST",
            b'o' => "OBJ",
            0x81 | 0x92 => "NEWOBJ",
            0x82..=0x84 => "EXT",
            b'P' | b'Q' => "PERSID",
            _ => return None,
        })
    }
}

struct Machine<R> {
    source: ByteReader<R>,
    pickle: Pickle,
    stack: Vec<Value>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: Vec<Value>,
}

/// Reads one pickle, and gives its values and the outermost of them.
pub(crate) fn load(source: impl Read) -> Result<(Pickle, Value), PickleError> {
    let (stack, marks, memo) = Default::default();
    let mut machine =
        Machine { source: ByteReader::new(source), pickle: Pickle::default(), stack, marks, memo };
    loop {
        for _ in 0..CHECK_INTERVAL {
            match machine.source.unsigned::<1>()? as u8 {
                op::STOP => return machine.top().map(|root| (machine.pickle, root)),
                opcode => machine.step(opcode)?,
            }
        }
        machine.check_size()?;
    }
}

impl<R: Read> Machine<R> {
    #[inline]
    fn step(&mut self, opcode: u8) -> Result<(), PickleError> {
        let value = match opcode {
            op::BINGET => self.recall::<1>()?,
            op::LONG_BINGET => self.recall::<4>()?,
            op::MEMOIZE => return self.remember(self.memo.len()),
            op::BINPUT => return self.source.unsigned::<1>().and_then(|index| self.remember(index as usize)),
            op::LONG_BINPUT => {
                return self.source.unsigned::<4>().and_then(|index| self.remember(index as usize));
            }

            op::NEWTRUE => Value::TRUE,
            op::NEWFALSE => Value::FALSE,
            op::NONE => Value::OPAQUE,
            op::BINFLOAT => self.source.take(8).map(|_| Value::OPAQUE)?,
            op::BININT1 => self.pickle.add_int(self.source.unsigned::<1>()?)?,
            op::BININT2 => self.pickle.add_int(self.source.unsigned::<2>()?)?,
            op::BININT => self.signed(4)?,
            op::LONG1 => self.length::<1>().and_then(|length| self.signed(length))?,
            op::LONG4 => self.length::<4>().and_then(|length| self.signed(length))?,
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING | op::SHORT_BINBYTES => self.string::<1>()?,
            op::BINUNICODE | op::BINSTRING | op::BINBYTES => self.string::<4>()?,
            op::BINUNICODE8 | op::BINBYTES8 | op::BYTEARRAY8 => self.string::<8>()?,

            op::EMPTY_DICT => self.pickle.add_container(true)?,
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => self.pickle.add_container(false)?,
            op::MARK => return self.open_mark(),
            op::SETITEMS => return self.close_mark().and_then(|start| self.add_to_container(start, true)),
            op::APPENDS | op::ADDITEMS => {
                return self.close_mark().and_then(|start| self.add_to_container(start, false));
            }
            op::SETITEM => return self.start_of_last(2).and_then(|start| self.add_to_container(start, true)),
            op::APPEND => return self.start_of_last(1).and_then(|start| self.add_to_container(start, false)),
            op::TUPLE | op::LIST | op::FROZENSET | op::DICT => {
                self.close_mark().and_then(|start| self.collect(start, opcode == op::DICT))?
            }
            op::TUPLE1..=op::TUPLE3 => self
                .start_of_last(usize::from(opcode - op::TUPLE1) + 1)
                .and_then(|start| self.collect(start, false))?,

            op::DUP => self.top()?,
            op::POP => return self.start_of_last(1).map(|start| self.stack.truncate(start)),
            op::POP_MARK => return self.close_mark().map(|start| self.stack.truncate(start)),
            op::PROTO => return self.source.take(1).map(drop),
            op::FRAME => return self.source.take(8).map(drop),
            other => {
                return Err(
                    op::running_code(other).map_or(self.damaged("an unknown opcode"), PickleError::RunsCode)
                );
            }
        };
        self.stack.push(value);
        Ok(())
    }

    fn check_size(&self) -> Result<(), PickleError> {
        let read = self.source.offset();
        let memory =
            self.pickle.memory() + (size_of_val(&self.memo[..]) + size_of_val(&self.stack[..])) as u64;
        if read > MOST_BYTES {
            Err(PickleError::PastLimit("16 GiB"))
        } else if self.stack.len() > TALLEST_STACK {
            Err(PickleError::PastLimit("16 million values in one batch"))
        } else if memory > MEMORY_ALLOWANCE + MEMORY_PER_BYTE * read {
            Err(PickleError::PastLimit("4 bytes of memory for each byte of the file"))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn damaged(&self, reason: &'static str) -> PickleError {
        PickleError::Damaged { offset: self.source.offset(), reason }
    }

    #[inline]
    fn top(&self) -> Result<Value, PickleError> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    /// Nothing may be taken from under the latest mark.
    #[inline]
    fn start_of_last(&self, count: usize) -> Result<usize, PickleError> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= floor);
        start.ok_or_else(|| self.damaged("too few values on the stack"))
    }

    #[inline]
    fn open_mark(&mut self) -> Result<(), PickleError> {
        if self.marks.len() == usize::from(DEEPEST) {
            return Err(PickleError::PastLimit("32 levels of nesting"));
        }
        self.marks.push(self.stack.len());
        Ok(())
    }

    #[inline]
    fn close_mark(&mut self) -> Result<usize, PickleError> {
        self.marks.pop().ok_or_else(|| self.damaged("no mark is open"))
    }

    #[inline]
    fn recall<const N: usize>(&mut self) -> Result<Value, PickleError> {
        let index = self.source.unsigned::<N>()? as usize;
        self.memo
            .get(index)
            .copied()
            .filter(|&value| value != Value::ABSENT)
            .ok_or_else(|| self.damaged("a reference to nothing"))
    }

    #[inline]
    fn remember(&mut self, index: usize) -> Result<(), PickleError> {
        let value = self.top()?;
        if index == self.memo.len() {
            self.memo.push(value);
        } else if index <= self.memo.len() + LARGEST_MEMO_GAP {
            self.memo.resize(self.memo.len().max(index + 1), Value::ABSENT);
            self.memo[index] = value;
        } else {
            return Err(self.damaged("a memo index far past the last"));
        }
        Ok(())
    }

    #[inline]
    fn length<const N: usize>(&mut self) -> Result<usize, PickleError> {
        match self.source.unsigned::<N>()? {
            length if length <= LONGEST_STRING => Ok(length as usize),
            _ => Err(PickleError::PastLimit("16 MiB in one string")),
        }
    }

    fn string<const N: usize>(&mut self) -> Result<Value, PickleError> {
        let length = self.length::<N>()?;
        self.pickle.add_string(self.source.take(length)?)
    }

    /// A little-endian number in two's complement. Only one that fits a `u64` is kept.
    #[inline]
    fn signed(&mut self, length: usize) -> Result<Value, PickleError> {
        let bytes = self.source.take(length)?;
        let (low, high) = bytes.split_at(length.min(8));
        if bytes.last().is_some_and(|last| last & 0x80 != 0) || high.iter().any(|&byte| byte != 0) {
            return Ok(Value::OPAQUE);
        }
        self.pickle.add_int(low.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Moves the values from `start` upwards into the container beneath them.
    fn add_to_container(&mut self, start: usize, is_dict: bool) -> Result<(), PickleError> {
        let target = start.checked_sub(1).map_or(Value::OPAQUE, |below| self.stack[below]);
        self.move_into(target, start, is_dict)
    }

    /// Moves the values from `start` upwards into a new container.
    fn collect(&mut self, start: usize, is_dict: bool) -> Result<Value, PickleError> {
        let target = self.pickle.add_container(is_dict)?;
        self.move_into(target, start, is_dict).map(|()| target)
    }

    fn move_into(&mut self, target: Value, start: usize, is_dict: bool) -> Result<(), PickleError> {
        if !self.pickle.extend(target, is_dict, &self.stack[start..])? {
            return Err(self.damaged("items with no container of their sort"));
        }
        self.stack.truncate(start);
        Ok(())
    }
}
