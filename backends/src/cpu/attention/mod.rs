//! Attention and its gradient, a block of queries at a time.
//!
//! Only one block's scores exist at once, and under a causal mask only up to the last key that the
//! block sees.
#![allow(unsafe_code)]

mod backward;
mod masks;
mod positioned;
mod softmax;

use std::slice::from_raw_parts_mut;

use hetr_graph::program::{BadIndex, Call, View};

pub use self::backward::backward;
use self::masks::{Draws, Masks, per_query};
use self::positioned::Positioned;
use self::softmax::Softmax;
use super::kernel::{Context, Prepared, Scratch, Target};
use super::matmul::{Ahead, Micro, Panels, Size};
use super::matrix::Matrix;
use super::simd::MAX_LANES;
use crate::problem::{Heads, results};

/// The queries of a block. More would compute more masked scores.
const BLOCK: usize = 32;

pub fn forward(call: &Call, target: Target) -> Box<dyn Prepared> {
    let (heads, mut space) = (Heads::of(call), Space::default());
    let shared = Shared::new(&heads, target, &mut space);
    let values = space.take(shared.micro.packed_len(shared.keys, heads.value_dim));
    let [out, log_sum_exp] = results(call);
    let forward = Forward { shared, out, log_sum_exp, values, space };
    if heads.last.is_some() { Box::new(Positioned(forward)) } else { Box::new(forward) }
}

/// The layout of a thread's scratch, in elements.
#[derive(Default)]
struct Space {
    len: usize,
}

/// A part of a [`Space`].
#[derive(Clone, Copy)]
struct Buffer(usize);

impl Space {
    fn take(&mut self, len: usize) -> Buffer {
        let start = self.len;
        self.len += len.next_multiple_of(MAX_LANES);
        Buffer(start)
    }

    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.len * size_of::<f32>() }
    }
}

impl Buffer {
    fn within(self, scratch: *mut u8) -> *mut f32 {
        scratch.cast::<f32>().wrapping_add(self.0)
    }
}

/// A block of one head's queries.
#[derive(Clone, Copy)]
struct Block {
    first: usize,
    queries: usize,
    /// The keys that its last query sees.
    keys: usize,
}

/// What both directions need to compute the weights.
///
/// Its unsafe methods, and those of both kernels, have the contract of [`Prepared::run`], and take
/// the calling thread's scratch.
struct Shared {
    heads: Heads,
    micro: Micro<f32>,
    softmax: Softmax,
    draws: Draws,
    /// The keys that any query sees.
    keys: usize,
    keys_transposed: Buffer,
    weights: Buffer,
}

impl Shared {
    fn new(heads: &Heads, target: Target, space: &mut Space) -> Self {
        let micro: Micro<f32> = target.instructions.specialise();
        let keys = if heads.causal { heads.keys.min(heads.queries) } else { heads.keys };
        Self {
            keys_transposed: space.take(micro.packed_len(heads.head_dim, keys)),
            weights: space.take(BLOCK * score_stride(keys)),
            heads: heads.clone(),
            softmax: target.instructions.specialise(),
            draws: target.instructions.specialise(),
            micro,
            keys,
        }
    }

    fn score_stride(&self) -> usize {
        score_stride(self.keys)
    }

    fn head_count(&self) -> usize {
        self.heads.batch.iter().product()
    }

    fn block_count(&self) -> usize {
        self.heads.queries.div_ceil(BLOCK)
    }

    fn cycles(&self) -> usize {
        let Heads { queries, head_dim, value_dim, .. } = self.heads;
        let scores = (self.head_count() * (queries + 8)).saturating_mul(self.keys);
        scores.saturating_mul(head_dim + value_dim + 32) / 32
    }

    fn matrix(&self, context: &Context, view: &View, head: usize) -> Matrix<f32> {
        context.matrix(view, &self.heads.batch, head)
    }

    fn keys_seen_by(&self, query: usize) -> usize {
        if self.heads.causal { self.keys.min(query + 1) } else { self.keys }
    }

    fn block(&self, number: usize) -> Block {
        let first = number * BLOCK;
        let queries = BLOCK.min(self.heads.queries - first);
        Block { first, queries, keys: self.keys_seen_by(first + queries - 1) }
    }

    /// The keys and values of `head`, to be prefetched while the head before it is worked on.
    fn ahead(&self, context: &Context, head: usize) -> Ahead<f32> {
        let mut ahead = Ahead::nothing();
        ahead.push(self.matrix(context, &self.heads.k, head), self.keys, self.heads.head_dim);
        ahead.push(self.matrix(context, &self.heads.v, head), self.keys, self.heads.value_dim);
        ahead
    }

    unsafe fn pack_keys(&self, k: Matrix<f32>, scratch: *mut u8) -> Panels<f32> {
        let buffer = self.keys_transposed.within(scratch);
        // SAFETY: `k` was checked, and the buffer was sized for this.
        unsafe { self.micro.pack(buffer, k.transposed(), self.heads.head_dim, self.keys) }
    }

    /// The weights before dropout that the queries of `block`, which start at `q`, give to its keys,
    /// and the log-sum-exp of each query.
    unsafe fn weights(
        &self,
        block: Block,
        (q, keys_transposed): (Matrix<f32>, Panels<f32>),
        masks: Masks,
        scratch: *mut u8,
        ahead: &mut Ahead<f32>,
    ) -> (Matrix<f32>, [f32; BLOCK]) {
        let weights = Matrix::row_major(self.weights.within(scratch), self.score_stride());
        let size = Size { m: block.queries, n: block.keys, k: self.heads.head_dim };
        let mut log_sums = [0.0; BLOCK];
        // SAFETY: `q` was checked, and the buffer has a padded row for each query.
        unsafe {
            self.micro.multiply(weights, q, keys_transposed, size, false, ahead);
            for (query, log_sum) in log_sums[..block.queries].iter_mut().enumerate() {
                let (row, seen) = (weights.at(query, 0), self.keys_seen_by(block.first + query));
                let scores = from_raw_parts_mut(row, seen);
                let scale = masks.add_bias(scores, block.first + query, self.heads.scale as f32);
                *log_sum = (self.softmax.weights)(row, seen, scale);
                self.mask(row, seen, block);
            }
        }
        (weights, log_sums)
    }

    /// Zeroes the rest of a row of `block` in which the softmax has handled `seen` keys.
    unsafe fn mask(&self, row: *mut f32, seen: usize, block: Block) {
        let padded = seen.next_multiple_of(self.micro.lanes);
        if padded < block.keys {
            // SAFETY: the row holds all keys of the block.
            unsafe { row.add(padded).write_bytes(0, block.keys - padded) };
        }
    }
}

/// An odd number of cache lines, so that the elements of a column do not evict each other.
fn score_stride(keys: usize) -> usize {
    (keys.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

pub struct Forward {
    shared: Shared,
    out: Option<View>,
    log_sum_exp: Option<View>,
    values: Buffer,
    space: Space,
}

impl Prepared for Forward {
    fn scratch(&self) -> Scratch {
        self.space.scratch()
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let shared @ Shared { heads, micro, .. } = &self.shared;
        let blocks = shared.block_count();
        context.share(shared.head_count() * blocks, shared.cycles(), |scratch, tasks| {
            let (mut packed, mut ahead) = (None, Ahead::nothing());
            for task in tasks {
                let (head, block) = (task / blocks, shared.block(task % blocks));
                let matrix = |view| shared.matrix(context, view, head);
                let [q, k, v] = [&heads.q, &heads.k, &heads.v].map(matrix);
                let masks = Masks::of(context, heads, head);
                // SAFETY: the views were checked, the buffers were sized for these operands, and
                // only this task writes the block's results.
                unsafe {
                    let (keys, values) = match packed {
                        Some((packed_head, panels)) if packed_head == head => panels,
                        _ => {
                            ahead = shared.ahead(context, head + 1);
                            let buffer = self.values.within(scratch);
                            let values = micro.pack(buffer, v, shared.keys, heads.value_dim);
                            packed.insert((head, (shared.pack_keys(k, scratch), values))).1
                        }
                    };
                    let operands = (q.skip(block.first, 0), keys);
                    let (weights, log_sums) =
                        shared.weights(block, operands, masks, scratch, &mut ahead);
                    if let Some(view) = &self.log_sum_exp {
                        let column = per_query(context, view, &heads.batch, head);
                        let own = (block.first..).zip(&log_sums[..block.queries]);
                        own.for_each(|(query, log_sum)| *column.at(query, 0) = *log_sum);
                    }
                    let Some(out) = &self.out else { continue };
                    for query in (0..block.queries).filter(|_| masks.drops()) {
                        let row = from_raw_parts_mut(weights.at(query, 0), block.keys);
                        masks.drop([row], block.first + query, shared.draws);
                    }
                    let out = matrix(out).skip(block.first, 0);
                    let size = Size { m: block.queries, n: heads.value_dim, k: block.keys };
                    micro.multiply(out, weights, values, size, false, &mut ahead);
                }
            }
        });
        Ok(())
    }
}
