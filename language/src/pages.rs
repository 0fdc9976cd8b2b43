//! Which pages of one pool each sequence has. A full page can be found by the tokens that lead up to
//! its end, and is then shared.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use ndarray::Array2;

/// The tokens of a page.
pub const PAGE: usize = 32;

/// A hash of all tokens up to the end of a page.
pub type Key = [u8; 32];

/// The size of the cache that layers with the same window have.
#[derive(Clone, Copy)]
pub struct Pool {
    pub window: Option<usize>,
    /// The pages that a sequence has at most. Beyond them it gives up its oldest.
    pub each: usize,
    pub total: usize,
}

#[derive(Default)]
struct Page {
    users: usize,
    key: Option<Key>,
    /// When its last user left.
    left: u64,
}

pub struct Pages {
    /// For each sequence, where each of its pages is. Entries stay when a page is given up, since
    /// earlier tokens of the same batch may still attend to it.
    pub table: Array2<i32>,
    /// The entries of its row that each sequence holds.
    held: Vec<Range<usize>>,
    pool: Pool,
    /// Those that have ever been used. The system gives memory to no others.
    pages: Vec<Page>,
    by_key: HashMap<Key, usize>,
    /// Those without a user or a key.
    blank: Vec<usize>,
    /// Those with a key and no user, by when the last left.
    idle: BTreeMap<u64, usize>,
    clock: u64,
}

impl Pages {
    /// For sequences that each have up to `context` tokens.
    pub fn new(sequences: usize, context: usize, pool: Pool) -> Self {
        let table = Array2::zeros((sequences, context.div_ceil(PAGE)));
        let (pages, by_key, blank, idle) = Default::default();
        Self { table, held: vec![0..0; sequences], pool, pages, by_key, blank, idle, clock: 0 }
    }

    /// How many no sequence has.
    fn available(&self) -> usize {
        self.pool.total - self.pages.len() + self.blank.len() + self.idle.len()
    }

    /// The share that sequences have.
    pub fn usage(&self) -> f64 {
        1.0 - self.available() as f64 / self.pool.total as f64
    }

    /// Whether these sequences can all grow to these numbers of tokens.
    pub fn has_room(&self, lengths: &[(usize, usize)]) -> bool {
        let lacking = |&(sequence, len): &(usize, usize)| {
            len.div_ceil(PAGE).min(self.pool.each).saturating_sub(self.held[sequence].len())
        };
        lengths.iter().map(lacking).sum::<usize>() <= self.available()
    }

    /// Where a token goes, for which there is a page.
    pub fn slot(&self, sequence: usize, position: usize) -> i32 {
        self.table[[sequence, position / PAGE]] * PAGE as i32 + (position % PAGE) as i32
    }

    /// Gives a sequence the page of its next token, unless the pool is full.
    pub fn reserve(&mut self, sequence: usize, position: usize) -> Option<()> {
        let Range { start, end } = self.held[sequence];
        if position / PAGE < end {
            return Some(());
        }
        if end - start == self.pool.each {
            self.leave(self.table[[sequence, start]] as usize);
            self.held[sequence].start += 1;
        }
        let page = self.take()?;
        self.pages[page].users = 1;
        self.table[[sequence, end]] = page as i32;
        self.held[sequence].end += 1;
        Some(())
    }

    /// A page without a user, and if possible one that holds nothing of use.
    fn take(&mut self) -> Option<usize> {
        if self.blank.is_empty() && self.pages.len() < self.pool.total {
            self.pages.push(Page::default());
            return Some(self.pages.len() - 1);
        }
        let page = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        if let Some(key) = self.pages[page].key.take() {
            self.by_key.remove(&key);
        }
        Some(page)
    }

    fn leave(&mut self, number: usize) {
        let page = &mut self.pages[number];
        page.users -= 1;
        if page.users == 0 && page.key.is_some() {
            self.clock += 1;
            page.left = self.clock;
            self.idle.insert(page.left, number);
        } else if page.users == 0 {
            self.blank.push(number);
        }
    }

    /// Lets others find the last page of a sequence, which is full.
    pub fn publish(&mut self, sequence: usize, key: Key) {
        let page = self.table[[sequence, self.held[sequence].end - 1]] as usize;
        if *self.by_key.entry(key).or_insert(page) == page {
            self.pages[page].key = Some(key);
        }
    }

    /// The pages that the token after this many attends to.
    fn visible(&self, count: usize) -> Range<usize> {
        self.pool.window.map_or(0, |window| (count * PAGE).saturating_sub(window) / PAGE)..count
    }

    /// For each key, whether the pool has all that a sequence needs to go on after its page.
    pub fn can_resume(&self, keys: &[Key]) -> impl Iterator<Item = bool> {
        (1..).zip(keys).scan(0, |run, (count, key)| {
            *run = if self.by_key.contains_key(key) { *run + 1 } else { 0 };
            Some(*run >= self.visible(count).len())
        })
    }

    /// Gives a sequence those pages, in place of its own.
    pub fn resume(&mut self, sequence: usize, keys: &[Key]) {
        self.release(sequence);
        self.held[sequence] = self.visible(keys.len());
        for at in self.held[sequence].clone() {
            let number = self.by_key[&keys[at]];
            self.table[[sequence, at]] = number as i32;
            self.idle.remove(&self.pages[number].left);
            self.pages[number].users += 1;
        }
    }

    /// Gives back all that a sequence has. Its last pages are the first to be written over.
    pub fn release(&mut self, sequence: usize) {
        for at in std::mem::take(&mut self.held[sequence]).rev() {
            self.leave(self.table[[sequence, at]] as usize);
        }
    }
}
