//! The bytes of one message, wherever they lie.

use std::ops::Range;

use hetr_graph::program::Collective;

/// Equal runs of bytes at a constant distance: some columns of a matrix.
#[derive(Clone, Copy)]
pub struct Runs {
    start: usize,
    count: usize,
    len: usize,
    stride: usize,
}

impl Runs {
    /// The columns that `member` owns of the whole matrix.
    pub fn columns(collective: &Collective, member: usize) -> Self {
        let at =
            |member: usize| collective.bounds[member] * collective.width * collective.dtype.size();
        let (len, stride) = (at(member + 1) - at(member), at(collective.group.len()));
        Self { start: at(member), count: collective.rows, len, stride }
    }

    /// At most `most` bytes from `offset` into the runs laid end to end, if they reach that far.
    pub fn block(self, offset: usize, most: usize) -> Option<Block> {
        let bytes = self.count * self.len;
        (offset < bytes).then(|| Block { runs: self, dense: offset..bytes.min(offset + most) })
    }
}

/// A part of some [`Runs`].
pub struct Block {
    runs: Runs,
    /// Where it would lie if they were laid end to end.
    pub dense: Range<usize>,
}

impl Block {
    pub fn len(&self) -> usize {
        self.dense.len()
    }

    /// Where it lies in memory, if it lies in one run.
    pub fn contiguous(&self) -> Option<Range<usize>> {
        self.parts().next().map(|(memory, _)| memory).filter(|memory| memory.len() == self.len())
    }

    /// Each part of it that lies in one run: where in memory, and where in the block.
    pub fn parts(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let Self { runs, dense } = self;
        (dense.start / runs.len..dense.end.div_ceil(runs.len)).map(move |run| {
            let (from, to) = (dense.start.max(run * runs.len), dense.end.min((run + 1) * runs.len));
            let start = runs.start + run * runs.stride + from - run * runs.len;
            (start..start + to - from, from - dense.start..to - dense.start)
        })
    }

    /// Copies it to the start of `room`, and returns the copy.
    pub fn pack<'a>(&self, memory: &[u8], room: &'a mut [u8]) -> &'a [u8] {
        self.parts().for_each(|(from, to)| room[to].copy_from_slice(&memory[from]));
        &room[..self.len()]
    }

    pub fn unpack(&self, packed: &[u8], memory: &mut [u8]) {
        self.parts().for_each(|(to, from)| memory[to].copy_from_slice(&packed[from]));
    }

    /// Its bytes, which go through `room` only if they are scattered.
    pub fn read<'a>(&self, memory: &'a [u8], room: &'a mut [u8]) -> &'a [u8] {
        match self.contiguous() {
            Some(range) => &memory[range],
            None => self.pack(memory, room),
        }
    }
}

/// Where messages lie. Other threads may be using the rest of it.
pub trait Memory {
    /// Two ranges that lie apart, to read and to write.
    fn lend(&mut self, read: Range<usize>, write: Range<usize>) -> (&[u8], &mut [u8]);
}

impl Memory for &mut [u8] {
    fn lend(&mut self, read: Range<usize>, write: Range<usize>) -> (&[u8], &mut [u8]) {
        // An empty range may point into the other.
        let ranges = [read, write].map(|range| if range.is_empty() { 0..0 } else { range });
        let [read, write] = self.get_disjoint_mut(ranges).expect("messages lie apart");
        (read, write)
    }
}

/// Sends from the first and receives into the second.
pub struct Separate<'a>(pub &'a [u8], pub &'a mut [u8]);

impl Memory for Separate<'_> {
    fn lend(&mut self, read: Range<usize>, write: Range<usize>) -> (&[u8], &mut [u8]) {
        (&self.0[read], &mut self.1[write])
    }
}
