//! What the cache on the devices holds, in all pools together.
//!
//! It changes when tokens are scheduled, before they are computed. Calls run in order, and each
//! writes all of its keys before a token attends, so a page is ready for whoever finds it.

use ring::digest::{Context, SHA256};

use super::pages::{Key, PAGE, Pages, Pool};

pub struct Cache {
    pub pools: Vec<Pages>,
    /// Those of each sequence's first pages, as far as they have been needed.
    keys: Vec<Vec<Key>>,
}

/// All tokens of a sequence, whether or not they are in the cache.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
    /// See [`Description::is_long`](crate::description::Description::is_long).
    pub is_long: bool,
}

impl Cache {
    pub fn new(sequences: usize, context: usize, pools: Vec<Pool>) -> Self {
        let pools = pools.into_iter().map(|pool| Pages::new(sequences, context, pool));
        Self { pools: pools.collect(), keys: vec![Vec::new(); sequences] }
    }

    fn hash_pages(&mut self, text: Text<'_>, count: usize) {
        let keys = &mut self.keys[text.sequence];
        for page in text.tokens.chunks(PAGE).take(count).skip(keys.len()) {
            let mut hash = Context::new(&SHA256);
            hash.update(keys.last().unwrap_or(&[text.is_long.into(); _]));
            page.iter().for_each(|token| hash.update(&token.to_le_bytes()));
            keys.push(hash.finish().as_ref().try_into().expect("it has 32 bytes"));
        }
    }

    /// Gives a sequence that has `read` tokens the longest prefix that is there, and returns how
    /// many it then has. Its last token is left, for the sake of its logits.
    pub fn reuse(&mut self, text: Text<'_>, read: usize) -> usize {
        let most = (text.tokens.len() - 1) / PAGE;
        if most * PAGE <= read {
            return read;
        }
        self.hash_pages(text, most);
        let (keys, mut is_usable) = (&self.keys[text.sequence][..most], vec![true; most]);
        for pool in &self.pools {
            is_usable.iter_mut().zip(pool.can_resume(keys)).for_each(|(all, own)| *all &= own);
        }
        let count = is_usable.iter().rposition(|&is_usable| is_usable).map_or(0, |at| at + 1);
        if count * PAGE > read {
            self.pools.iter_mut().for_each(|pool| pool.resume(text.sequence, &keys[..count]));
        }
        read.max(count * PAGE)
    }

    /// Makes room for the next token of a sequence, unless the cache is full.
    pub fn append(&mut self, text: Text<'_>, position: usize) -> Option<()> {
        self.pools.iter_mut().try_for_each(|pool| pool.reserve(text.sequence, position))?;
        if (position + 1).is_multiple_of(PAGE) {
            self.hash_pages(text, position / PAGE + 1);
            let key = self.keys[text.sequence][position / PAGE];
            self.pools.iter_mut().for_each(|pool| pool.publish(text.sequence, key));
        }
        Some(())
    }

    /// Ends a sequence. Its full pages stay until their room is needed.
    pub fn release(&mut self, sequence: usize) {
        self.keys[sequence].clear();
        self.pools.iter_mut().for_each(|pool| pool.release(sequence));
    }

    /// Whether these sequences can all grow to these numbers of tokens.
    pub fn has_room(&self, lengths: &[(usize, usize)]) -> bool {
        self.pools.iter().all(|pool| pool.has_room(lengths))
    }

    /// The share of the fullest pool that sequences have.
    pub fn usage(&self) -> f64 {
        self.pools.iter().map(Pages::usage).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use hetr_graph::random::threefry;

    use super::*;

    /// Plays the devices: a slot holds the tokens up to the one that was written there.
    #[test]
    fn a_token_sees_its_own_past_whatever_is_shared_or_written_over() {
        let pools = [(None, 12, 20), (Some(40), 3, 7)];
        let pools = pools.map(|(window, each, total)| Pool { window, each, total });
        let (mut cache, mut draws) = (Cache::new(4, 12 * PAGE, pools.into()), 0..);
        let mut below = |end: usize| threefry(1, draws.next().unwrap()) as usize % end;
        let mut slots = pools.map(|pool| vec![Vec::new(); pool.total * PAGE]);
        let mut texts = [(); 4].map(|()| (Vec::new(), 0));
        let (mut reused, mut refused) = (0, 0);
        for _ in 0..3000 {
            let sequence = below(4);
            let (tokens, read) = &mut texts[sequence];
            if *read == tokens.len() || below(20) == 0 {
                cache.release(sequence);
                let (turn, end) = (50 * below(5), below(3) as u32);
                *tokens = (0..1 + below(12 * PAGE)).map(|at| end * u32::from(at > turn)).collect();
                *read = 0;
            }
            let text = Text { sequence, tokens, is_long: false };
            let before = std::mem::replace(read, cache.reuse(text, *read));
            reused += *read - before;
            for position in (*read..tokens.len()).take(below(40)) {
                if cache.append(text, position).is_none() {
                    refused += 1;
                    break;
                }
                *read += 1;
                for ((pool, pages), slots) in pools.iter().zip(&cache.pools).zip(&mut slots) {
                    slots[pages.slot(sequence, position) as usize] = tokens[..=position].to_vec();
                    let first =
                        pool.window.map_or(0, |window| (position + 1).saturating_sub(window));
                    for seen in (first..=position).step_by(7) {
                        assert_eq!(slots[pages.slot(sequence, seen) as usize], tokens[..=seen]);
                    }
                }
            }
        }
        assert!(reused > 10_000 && refused > 100, "{reused} {refused}");
        (0..4).for_each(|sequence| cache.release(sequence));
        assert_eq!(cache.usage(), 0.0);
    }
}
