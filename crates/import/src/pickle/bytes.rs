//! Buffered bytes, with reads of a few at a time made cheap.

use std::io::{self, Read};

use crate::pickle::PickleError;

const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct ByteReader<R> {
    inner: R,
    buffer: Vec<u8>,
    position: usize,
    /// How many bytes came before the buffer's.
    passed: u64,
}

impl<R: Read> ByteReader<R> {
    pub fn new(inner: R) -> Self {
        ByteReader { inner, buffer: Vec::new(), position: 0, passed: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.passed + self.position as u64
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&[u8], PickleError> {
        if self.buffer.len() - self.position < length {
            self.refill(length)?;
        }
        self.position += length;
        Ok(&self.buffer[self.position - length..self.position])
    }

    /// A little-endian number of `N` bytes.
    #[inline]
    pub fn unsigned<const N: usize>(&mut self) -> Result<u64, PickleError> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N)?);
        Ok(u64::from_le_bytes(bytes))
    }

    #[cold]
    fn refill(&mut self, length: usize) -> Result<(), PickleError> {
        self.passed += self.position as u64;
        self.buffer.drain(..self.position);
        self.position = 0;
        let wanted = length.max(BUFFER_BYTES);
        let outcome = self.inner.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof || self.buffer.len() < length => {
                Err(error.into())
            }
            _ if self.buffer.len() < length => {
                Err(PickleError::Truncated(self.passed + self.buffer.len() as u64))
            }
            _ => Ok(()),
        }
    }
}
