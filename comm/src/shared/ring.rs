//! A queue of messages from one process to another, in the receiver's segment.
//!
//! A segment starts with the word on which its owner sleeps, and then has a ring for each sender:
//! the count of slots that have been read, and the slots. A slot holds its number in the order of
//! writing, the length of the whole message, and a part of that.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

/// Words that different cores write lie this far apart.
const LINE: usize = 128;
const SLOTS: usize = 4;
/// A small message shares a cache line with it.
const HEADER: usize = 2 * size_of::<u64>();
/// What a rank's rings may take together, unless it has very many neighbours.
const BUDGET: usize = 4 << 20;

/// The sizes of the segments of one host.
#[derive(Clone, Copy)]
pub struct Shape {
    senders: usize,
    /// The bytes that a slot holds.
    pub slot: usize,
}

impl Shape {
    pub fn new(senders: usize) -> Self {
        let slot = (BUDGET / SLOTS / senders.max(1)).clamp(4 << 10, 128 << 10);
        Self { senders, slot: 1 << slot.ilog2() }
    }

    fn ring_at(self, sender: usize) -> usize {
        LINE + sender * (LINE + SLOTS * (LINE + self.slot))
    }

    pub fn bytes(self) -> usize {
        self.ring_at(self.senders)
    }
}

/// One end of a ring. There must be only one that writes, and one that reads.
pub struct Ring {
    segment: Arc<MmapRaw>,
    start: usize,
    slot: usize,
    /// The slots that this end is done with.
    done: u64,
    /// What the writer last saw of the reader's count.
    read: u64,
}

impl Ring {
    pub fn new(segment: Arc<MmapRaw>, shape: Shape, sender: usize) -> Self {
        assert!(sender < shape.senders && segment.len() == shape.bytes());
        Self { segment, start: shape.ring_at(sender), slot: shape.slot, done: 0, read: 0 }
    }

    /// It is 1 while the reader sleeps, for the sake of any ring.
    pub fn waker(&self) -> &AtomicU32 {
        // SAFETY: a mapping is aligned, and this word is only ever used atomically.
        unsafe { AtomicU32::from_ptr(self.segment.as_mut_ptr().cast()) }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers name aligned words of this ring, which are only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.segment.as_mut_ptr().add(offset).cast()) }
    }

    fn next_slot(&self) -> usize {
        self.start + LINE + self.done as usize % SLOTS * (LINE + self.slot)
    }

    /// If a slot is free, fills it from `rest` of a message of `len` bytes, and says with how many.
    pub fn write(&mut self, len: usize, rest: &[u8]) -> Option<usize> {
        if self.done - self.read == SLOTS as u64 {
            self.read = self.word(self.start).load(Acquire);
        }
        (self.done - self.read < SLOTS as u64).then(|| {
            let (at, count) = (self.next_slot(), rest.len().min(self.slot));
            // SAFETY: the slot has room, and its reader has left it until its number changes.
            unsafe {
                self.segment
                    .as_mut_ptr()
                    .add(at + HEADER)
                    .copy_from_nonoverlapping(rest.as_ptr(), count)
            };
            self.done += 1;
            self.word(at + size_of::<u64>()).store(len as u64, Relaxed);
            self.word(at).store(self.done, Release);
            count
        })
    }

    /// If a slot is full, shows `read` the length of its message, and its part from `offset` on.
    pub fn read<R>(&mut self, offset: usize, read: impl FnOnce(usize, &[u8]) -> R) -> Option<R> {
        let at = self.next_slot();
        (self.word(at).load(Acquire) == self.done + 1).then(|| {
            let len = self.word(at + size_of::<u64>()).load(Relaxed) as usize;
            let count = len.saturating_sub(offset).min(self.slot);
            // SAFETY: the slot has these bytes, and its writer keeps away until the count changes.
            let part = unsafe {
                std::slice::from_raw_parts(self.segment.as_ptr().add(at + HEADER), count)
            };
            let outcome = read(len, part);
            self.done += 1;
            self.word(self.start).store(self.done, Release);
            outcome
        })
    }
}
