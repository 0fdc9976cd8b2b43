//! Which parts of the cache each sequence has.

use ndarray::Array2;

/// The tokens of a page.
pub const PAGE: usize = 32;

/// A sequence gets a page when it reaches it. Those that have been used are used again first, so
/// the system gives memory to no more than were ever needed at once.
pub struct Pages {
    /// For each sequence, where each of its pages is.
    pub table: Array2<i32>,
    /// How many each has.
    counts: Vec<usize>,
    free: Vec<i32>,
    /// Those that none has had yet.
    fresh: std::ops::Range<i32>,
}

impl Pages {
    /// `total` pages, for sequences that each have up to `context` tokens.
    pub fn new(sequences: usize, context: usize, total: usize) -> Self {
        let table = Array2::zeros((sequences, context.div_ceil(PAGE)));
        Self { table, counts: vec![0; sequences], free: Vec::new(), fresh: 0..total as i32 }
    }

    /// Where a token of a sequence goes, unless the cache is full.
    pub fn slot(&mut self, sequence: usize, position: usize) -> Option<i32> {
        let count = &mut self.counts[sequence];
        while *count <= position / PAGE {
            self.table[[sequence, *count]] = self.free.pop().or_else(|| self.fresh.next())?;
            *count += 1;
        }
        Some(self.table[[sequence, position / PAGE]] * PAGE as i32 + (position % PAGE) as i32)
    }

    /// Gives back all that a sequence has.
    pub fn release(&mut self, sequence: usize) {
        let count = std::mem::take(&mut self.counts[sequence]);
        self.free.extend(self.table.row(sequence).iter().take(count).rev());
    }
}
