//! Which parts of the cache each sequence has.

use ndarray::Array2;

/// The tokens of a page.
pub const PAGE: usize = 32;

/// The size of the cache that layers with the same window have.
#[derive(Clone, Copy)]
pub struct Pool {
    pub window: Option<usize>,
    /// The pages that a sequence has at most. Beyond them it writes over its oldest.
    pub each: usize,
    pub total: usize,
}

/// A sequence gets a page when it reaches it. Those that have been used are used again first, so
/// the system gives memory to no more than were ever needed at once.
pub struct Pages {
    /// For each sequence, where each of its pages is.
    pub table: Array2<i32>,
    /// How many each has reached.
    counts: Vec<usize>,
    each: usize,
    free: Vec<i32>,
    /// Those that none has had yet.
    fresh: std::ops::Range<i32>,
}

impl Pages {
    /// For sequences that each have up to `context` tokens.
    pub fn new(sequences: usize, context: usize, Pool { each, total, .. }: Pool) -> Self {
        let table = Array2::zeros((sequences, context.div_ceil(PAGE)));
        Self { table, counts: vec![0; sequences], each, free: Vec::new(), fresh: 0..total as i32 }
    }

    /// Where a token of a sequence goes, unless the cache is full.
    pub fn slot(&mut self, sequence: usize, position: usize) -> Option<i32> {
        let count = &mut self.counts[sequence];
        while *count <= position / PAGE {
            self.table[[sequence, *count]] = match count.checked_sub(self.each) {
                Some(oldest) => self.table[[sequence, oldest]],
                None => self.free.pop().or_else(|| self.fresh.next())?,
            };
            *count += 1;
        }
        Some(self.table[[sequence, position / PAGE]] * PAGE as i32 + (position % PAGE) as i32)
    }

    /// Gives back all that a sequence has.
    pub fn release(&mut self, sequence: usize) {
        let count = std::mem::take(&mut self.counts[sequence]).min(self.each);
        self.free.extend(self.table.row(sequence).iter().take(count).rev());
    }
}
