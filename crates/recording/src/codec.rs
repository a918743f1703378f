//! Entries as bytes that zstd packs well.
//!
//! A training step repeats the one before it, except for its times and, on the CPU, its addresses. So
//! times go in a column of their own, and addresses are named by how recently they were last mentioned.

use std::hint::select_unpredictable;
use std::iter::once_with;
use std::ops::Range;

use serde::Serialize;
use vramscope_wire::{Alloc, Event, Space};

use crate::column::{Column, Cursor, take, take_bytes};
use crate::{Entry, ProcessId, Time, message};

const ALLOC: u8 = 0;
const ALLOC_IN_BACKWARD: u8 = 1;
const FREE: u8 = 2;
const SAVED: u8 = 3;
const DETAIL: u8 = 4;
const RECORD: u8 = 5;
/// The events that follow are this process's.
const SWITCH: u8 = 6;
const CHECKPOINT: u8 = 7;

/// How far back an address can be referred to.
const HISTORY: usize = 1 << 14;
/// Processes share histories, so that memory stays bounded however many there are.
const HISTORIES: usize = u64::BITS as usize;

/// At most so many allocations, frees and saves are encoded together.
const RUN: usize = 128;

/// So many entries are decoded at a time. A whole block's would push the ledger out of the processor's cache.
const BATCH: usize = 2048;

/// The addresses of recent events.
struct History {
    addresses: Box<[u64; HISTORY]>,
    /// For the writer: where each address last was, by its hash.
    positions: Box<[u16; HISTORY]>,
    next: usize,
    last_new: u64,
}

impl History {
    #[cold]
    fn new() -> History {
        History { addresses: Box::new([0; HISTORY]), positions: Box::new([0; HISTORY]), next: 0, last_new: 0 }
    }

    #[inline(always)]
    fn remember(&mut self, address: u64) {
        self.addresses[self.next % HISTORY] = address;
        self.next = (self.next + 1) % HISTORY;
    }

    /// For each address: a distance back, or 0 and then a difference from the last new address.
    #[inline(always)]
    fn write(&mut self, addresses: &[u64], column: &mut Cursor) {
        // The look-ups miss the cache. In a loop of their own, with no branch to mispredict, they overlap.
        let mut distances = [0; RUN];
        for (distance, &address) in distances.iter_mut().zip(addresses) {
            let slot = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % HISTORY;
            let position =
                usize::from(std::mem::replace(&mut self.positions[slot], self.next as u16)) % HISTORY;
            let is_there = self.addresses[position] == address;
            *distance = select_unpredictable(is_there, self.next.wrapping_sub(position) % HISTORY, 0) as u16;
            self.remember(address);
        }
        for (distance, &address) in distances.into_iter().zip(addresses) {
            column.number(distance.into());
            if distance == 0 {
                column.number(zigzag(address.wrapping_sub(self.last_new)));
                self.last_new = address;
            }
        }
    }

    #[inline(always)]
    fn read(&mut self, bytes: &mut &[u8]) -> Option<u64> {
        let address = match take(bytes)? as usize % HISTORY {
            0 => {
                self.last_new = self.last_new.wrapping_add(unzigzag(take(bytes)?));
                self.last_new
            }
            distance => self.addresses[(self.next + HISTORY - distance) % HISTORY],
        };
        self.remember(address);
        Some(address)
    }
}

/// What both sides keep from one block of a segment to the next.
pub struct Codec {
    pub time: Time,
    process: ProcessId,
    histories: [Option<History>; HISTORIES],
    /// For the reader: a bit set of the histories that no wanted process uses.
    unwanted: u64,
}

#[derive(Default)]
pub struct Columns {
    rows: Column,
    addresses: Column,
    times: Column,
}

impl Columns {
    #[inline]
    pub fn len(&self) -> usize {
        self.rows.len() + self.addresses.len() + self.times.len()
    }

    pub fn checkpoint(&mut self, state: &[u8]) {
        self.rows.append(1, |rows| rows.byte(CHECKPOINT));
        self.rows.append_with_length(state);
    }

    /// Empties the columns into a block's payload.
    pub fn take_block(&mut self) -> Column {
        let mut block = Column::with_capacity(self.len() + 64);
        for column in [&mut self.rows, &mut self.addresses, &mut self.times] {
            block.append_with_length(column.bytes());
            column.clear();
        }
        block
    }
}

/// A block that is being read.
#[derive(Default)]
pub struct Block {
    payload: Vec<u8>,
    /// What is left of each column.
    unread: [Range<usize>; 3],
}

impl Block {
    pub fn new(payload: Vec<u8>) -> Option<Block> {
        let mut rest = &payload[..];
        let mut column = || {
            let length = take_bytes(&mut rest)?.len();
            let end = payload.len() - rest.len();
            Some(end - length..end)
        };
        Some(Block { unread: [column()?, column()?, column()?], payload })
    }

    pub fn is_finished(&self) -> bool {
        self.unread[0].is_empty()
    }
}

impl Codec {
    pub fn new() -> Codec {
        Codec { time: Time(0), process: 0, histories: [const { None }; HISTORIES], unwanted: 0 }
    }

    /// See [`crate::Reading::addresses_of`].
    pub fn read_addresses_only_of(&mut self, processes: &[ProcessId]) {
        self.unwanted = !processes.iter().fold(0, |set, &process| set | 1 << (process as usize % HISTORIES));
    }

    #[inline]
    fn history(&mut self) -> &mut History {
        self.histories[self.process as usize % HISTORIES].get_or_insert_with(History::new)
    }

    pub fn encode(&mut self, mut entries: &[Entry], columns: &mut Columns) {
        while let Some(first) = entries.first() {
            let elapsed = first.time().0.wrapping_sub(self.time.0);
            self.time = first.time();
            columns.times.append(1, |times| times.number(zigzag(elapsed)));
            if let &Entry::Event(_, process, _) = first
                && process != std::mem::replace(&mut self.process, process)
            {
                columns.rows.append(2, |rows| {
                    rows.byte(SWITCH);
                    rows.number(process.into());
                });
            }
            let encoded = match first {
                Entry::Record(_, record) => encode_message(RECORD, record, &mut columns.rows),
                Entry::Event(_, _, Event::Detail(detail)) => {
                    encode_message(DETAIL, detail, &mut columns.rows)
                }
                Entry::Event(..) => self.encode_tensors(entries, columns),
            };
            columns.times.append_zeros(encoded - 1);
            entries = &entries[encoded..];
        }
    }

    /// Encodes the leading allocations, frees and saves that have the current time and process. Returns how many.
    fn encode_tensors(&mut self, entries: &[Entry], columns: &mut Columns) -> usize {
        let (current, mut addresses, mut count) = ((self.time, self.process), [0; RUN], 0);
        columns.rows.append(3 * RUN, |rows| {
            for (entry, slot) in entries.iter().zip(&mut addresses) {
                *slot = match *entry {
                    Entry::Event(time, process, _) if (time, process) != current => break,
                    Entry::Event(_, _, Event::Alloc(alloc)) => {
                        rows.byte(if alloc.in_backward { ALLOC_IN_BACKWARD } else { ALLOC });
                        rows.byte(alloc.space.to_byte());
                        rows.number(alloc.stack.into());
                        rows.number(alloc.size);
                        alloc.address
                    }
                    Entry::Event(_, _, Event::Free { address }) => {
                        rows.byte(FREE);
                        address
                    }
                    Entry::Event(_, _, Event::Saved { address }) => {
                        rows.byte(SAVED);
                        address
                    }
                    _ => break,
                };
                count += 1;
            }
        });
        columns.addresses.append(2 * count, |column| self.history().write(&addresses[..count], column));
        count
    }

    #[inline(always)]
    fn read_address(&mut self, bytes: &mut &[u8]) -> Option<u64> {
        if self.unwanted >> (self.process as usize % HISTORIES) & 1 == 0 {
            return self.history().read(bytes);
        }
        if (take(bytes)? as usize).is_multiple_of(HISTORY) {
            take(bytes)?;
        }
        Some(0)
    }

    /// Decodes the next batch of a block. Returns how many records were of kinds that this release does not know,
    /// or `None` if the block is malformed.
    pub fn decode(
        &mut self,
        block: &mut Block,
        checkpoint: &mut Option<Vec<u8>>,
        entries: &mut Vec<Entry>,
    ) -> Option<u64> {
        let [mut rows, mut addresses, mut times] = block.unread.clone().map(|range| &block.payload[range]);
        let mut unknown = 0;
        while entries.len() < BATCH
            && let Some(&tag) = rows.split_off_first()
        {
            if !matches!(tag, SWITCH | CHECKPOINT) {
                self.time = Time(self.time.0.wrapping_add(unzigzag(take(&mut times)?)));
            }
            let (time, process) = (self.time, self.process);
            // Each arm builds its entry in place. One that is built first and moved later stalls the processor.
            match tag {
                SWITCH => self.process = take(&mut rows)? as ProcessId,
                CHECKPOINT => *checkpoint = Some(take_bytes(&mut rows)?.to_vec()),
                ALLOC | ALLOC_IN_BACKWARD => {
                    let alloc = Alloc {
                        space: Space::from_byte(*rows.split_off_first()?),
                        stack: take(&mut rows)? as u32,
                        size: take(&mut rows)?,
                        address: self.read_address(&mut addresses)?,
                        in_backward: tag == ALLOC_IN_BACKWARD,
                    };
                    entries.extend(once_with(|| Entry::Event(time, process, Event::Alloc(alloc))));
                }
                FREE => {
                    let address = self.read_address(&mut addresses)?;
                    entries.extend(once_with(|| Entry::Event(time, process, Event::Free { address })));
                }
                SAVED => {
                    let address = self.read_address(&mut addresses)?;
                    entries.extend(once_with(|| Entry::Event(time, process, Event::Saved { address })));
                }
                DETAIL | RECORD => match rare_entry(tag, time, process, take_bytes(&mut rows)?) {
                    Some(entry) => entries.push(entry),
                    None => unknown += 1,
                },
                _ => return None,
            }
        }
        for (range, left) in block.unread.iter_mut().zip([rows, addresses, times]) {
            range.start = range.end - left.len();
        }
        Some(unknown)
    }
}

#[cold]
fn rare_entry(tag: u8, time: Time, process: ProcessId, bytes: &[u8]) -> Option<Entry> {
    Some(match tag {
        DETAIL => Entry::Event(time, process, Event::Detail(message::decode(bytes)?)),
        _ => Entry::Record(time, message::decode(bytes)?),
    })
}

/// Returns how many entries that was, which is one.
#[cold]
fn encode_message(tag: u8, message: &impl Serialize, rows: &mut Column) -> usize {
    rows.append(1, |rows| rows.byte(tag));
    rows.append_with_length(&message::encode(message));
    1
}

#[inline]
fn zigzag(difference: u64) -> u64 {
    difference << 1 ^ (difference as i64 >> 63) as u64
}

fn unzigzag(value: u64) -> u64 {
    value >> 1 ^ (value & 1).wrapping_neg()
}
