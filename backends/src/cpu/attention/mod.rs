//! Attention and its gradient, a block of queries at a time.
//!
//! Only one block's scores exist at once, and only for the keys that the block sees: those of its
//! band, less any padding at either end.
#![allow(unsafe_code)]

mod backward;
mod forward;
mod masks;
mod paged;
mod positioned;
mod products;
mod softmax;

use std::ops::Range;

use hetr_graph::program::View;

pub use self::backward::backward;
pub use self::forward::forward;
use self::masks::{Draws, Masks};
pub use self::paged::paged;
pub use self::positioned::positioned;
use self::products::{Panels, Products};
use self::softmax::{Row, Softmax};
use super::kernel::{Context, Part, Space, Target};
use super::matmul::Ahead;
use super::matrix::Matrix;
use super::packed::{Started, band_stride};
use super::simd::{MAX_LANES, Word};
use crate::problem::Heads;

/// The most queries of a block.
const MAX_BLOCK: usize = 64;

/// A block of one head's queries.
struct Block {
    queries: Range<usize>,
    /// Those that any of them sees, widened to whole vectors. Rows of scores start with the first.
    keys: Range<usize>,
}

/// A thread's tiles, and what they are to prefetch.
type Tiles<'a> = (Started<'a>, Ahead<Word>);

/// What both directions need to compute the weights.
///
/// Its unsafe methods, and those of both kernels, have the contract of `Prepared::run`, and take
/// the calling thread's scratch.
struct Shared {
    heads: Heads,
    products: Products,
    softmax: Softmax,
    draws: Draws,
    /// The queries of a block.
    block: usize,
    /// No query sees a later key.
    keys: usize,
    keys_transposed: Part,
    /// For the left operand of any one product.
    left: Part,
    weights: Part,
}

impl Shared {
    fn new(heads: Heads, target: Target, space: &mut Space) -> Self {
        let products = Products::new(heads.q.dtype, target);
        let keys =
            heads.queries.checked_sub(1).map_or(0, |last| heads.band.keys(last, heads.keys).end);
        // Under a band, more queries would compute more hidden scores.
        let most = if heads.band.is_full() || keys > 8 * MAX_BLOCK { 48 } else { 32 };
        let block = heads.queries.div_ceil(heads.queries.div_ceil(most).max(1)).max(1);
        let block = block.next_multiple_of(if products.multiplier.needs_padding() {
            products.multiplier.rows
        } else {
            2
        });
        let longest = keys.max(heads.head_dim).max(heads.value_dim);
        Self {
            keys_transposed: space.take::<Word>(products.right_len(heads.head_dim, keys)),
            left: space.take::<Word>(
                products.left_len(block, longest).max(products.left_len(keys, block)),
            ),
            weights: space.take::<f32>(block * score_stride(products.padded(keys))),
            softmax: target.instructions.specialise(),
            draws: target.instructions.specialise(),
            heads,
            products,
            block,
            keys,
        }
    }

    fn score_stride(&self) -> usize {
        score_stride(self.products.padded(self.keys))
    }

    fn head_count(&self) -> usize {
        self.heads.batch.iter().product()
    }

    fn block_count(&self) -> usize {
        self.heads.queries.div_ceil(self.block)
    }

    fn matrix(&self, context: &Context, view: &View, head: usize) -> Matrix<u8> {
        context.bytes(view, &self.heads.batch, head)
    }

    /// `unpadded` are the keys from the first that the bias leaves any weight to the last.
    fn block(&self, number: usize, unpadded: &Range<usize>) -> Block {
        let queries = number * self.block..self.heads.queries.min((number + 1) * self.block);
        let [first, last] =
            [queries.start, queries.end - 1].map(|query| self.heads.band.keys(query, self.keys));
        // A query that sees nothing but padding gives that its weight.
        let trims = first.end > unpadded.start && last.start < unpadded.end;
        let (start, end) = match trims {
            true => (first.start.max(unpadded.start), last.end.min(unpadded.end)),
            false => (first.start, last.end),
        };
        let start = start - start % self.products.multiplier.lanes;
        Block { queries, keys: start..self.products.padded(end).min(self.keys).max(start) }
    }

    /// The part of a row of scores that `query` sees.
    fn seen(&self, Block { keys, .. }: &Block, query: usize) -> Range<usize> {
        let Range { start, end } = self.heads.band.keys(query, self.keys);
        let within = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
        within(start)..within(end)
    }

    /// The keys and values of `head`, to be prefetched while the head before it is worked on.
    fn ahead(&self, context: &Context, head: usize) -> Ahead<Word> {
        let (Heads { k, v, head_dim, value_dim, .. }, mut ahead) = (&self.heads, Ahead::nothing());
        ahead.push_bytes(self.matrix(context, k, head), [self.keys, *head_dim], k.dtype.size());
        ahead.push_bytes(self.matrix(context, v, head), [self.keys, *value_dim], v.dtype.size());
        ahead
    }

    unsafe fn pack_keys(&self, k: Matrix<u8>, scratch: *mut u8) -> Panels {
        let buffer = self.keys_transposed.within(scratch);
        // SAFETY: `k` was checked, and the buffer was sized for this.
        unsafe { self.products.right(buffer, k.transposed(), [self.heads.head_dim, self.keys]) }
    }

    /// The weights before dropout that the queries of `block` give to its keys, and what each row is
    /// like. They are still to be divided by their sum.
    unsafe fn weights(
        &self,
        (tiles, scratch): (&mut Tiles, *mut u8),
        block @ Block { queries, keys }: &Block,
        (q, keys_transposed): (Matrix<u8>, Panels),
        masks: &Masks,
    ) -> (Matrix<f32>, [Row; MAX_BLOCK]) {
        let (Self { products, heads, softmax, .. }, m) = (self, queries.len());
        let weights = Matrix::row_major(self.weights.within(scratch), self.score_stride());
        let mut rows = [Row::default(); MAX_BLOCK];
        // SAFETY: `q` was checked, and the buffer has a padded row for each query.
        unsafe {
            let q = products.left(
                &products.operands,
                self.left.within(scratch),
                q.skip(queries.start, 0),
                [m, heads.head_dim],
            );
            products.multiply(
                tiles,
                (weights, false),
                (q, m),
                (keys_transposed, 0..heads.head_dim, keys.clone()),
            );
            // One pass after another, so that the rows of each overlap.
            for (row, query) in queries.clone().enumerate() {
                let seen = self.seen(block, query);
                let scores = weights.at(row, seen.start);
                let (scale, bias) = masks.bias(
                    scores,
                    query,
                    keys.start + seen.start..keys.start + seen.end,
                    heads.scale as f32,
                );
                rows[row].most = (softmax.scores)(scores, seen.len(), scale, bias);
            }
            for (row, query) in queries.clone().enumerate() {
                let seen = self.seen(block, query);
                rows[row].sum =
                    (softmax.powers)(weights.at(row, seen.start), seen.len(), rows[row].most);
                self.hide(weights.at(row, 0), seen, keys.len());
            }
        }
        (weights, rows)
    }

    /// Zeroes the rest of a row of `len` in which the softmax has handled the keys that are `seen`.
    #[inline]
    unsafe fn hide(&self, row: *mut f32, seen: Range<usize>, len: usize) {
        let handled = seen.start + seen.len().next_multiple_of(self.softmax.lanes);
        for hidden in [0..seen.start, handled..len].into_iter().filter(|range| !range.is_empty()) {
            // SAFETY: the range is within the row.
            unsafe { row.add(hidden.start).write_bytes(0, hidden.len()) };
        }
    }
}

/// With room for a last vector that starts anywhere.
fn score_stride(keys: usize) -> usize {
    band_stride(keys + MAX_LANES)
}

/// Roughly those of the forward pass, if queries see so many `keys`.
fn cycles(Heads { batch, queries, head_dim, value_dim, .. }: &Heads, keys: usize) -> usize {
    let scores = (batch.iter().product::<usize>() * (queries + 8)).saturating_mul(keys);
    scores.saturating_mul(head_dim + value_dim + 32) / 32
}
