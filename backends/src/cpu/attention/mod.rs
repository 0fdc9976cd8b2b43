//! Attention and its gradient, a block of queries at a time.
//!
//! Only one block's scores exist at once, and under a causal mask only up to the last key that the
//! block sees. One thread sums all blocks of a head's key and value gradients, in order.
#![allow(unsafe_code)]

mod positioned;
mod softmax;

use hetr_graph::program::{BadIndex, Call, View};

use self::positioned::Positioned;
use self::softmax::Softmax;
use super::kernel::{Context, Prepared, Scratch, Target};
use super::matmul::{Ahead, Micro, Panels, Size};
use super::matrix::{Matrix, clear};
use super::simd::MAX_LANES;
use crate::problem::{Heads, results};

/// The queries of a block. More would compute more masked scores.
const BLOCK: usize = 32;

pub fn forward(call: &Call, target: Target) -> Box<dyn Prepared> {
    let (heads, mut space) = (Heads::of(call), Space::default());
    let shared = Shared::new(&heads, target, &mut space);
    let values = space.take(shared.micro.packed_len(shared.keys, heads.value_dim));
    let forward = Forward { shared, out: call.output().view.clone(), values, space };
    match call.inputs.get(3) {
        Some(positions) => Box::new(Positioned::new(forward, &positions.view)),
        None => Box::new(forward),
    }
}

pub fn backward(call: &Call, target: Target) -> Box<dyn Prepared> {
    let (heads, mut space) = (Heads::of(call), Space::default());
    let shared = Shared::new(&heads, target, &mut space);
    let (micro, keys) = (&shared.micro, shared.keys);
    let Heads { head_dim, value_dim, .. } = heads;
    Box::new(Backward {
        out_grad: call.inputs[3].view.clone(),
        grads: results(call),
        keys: space.take(micro.packed_len(keys, head_dim)),
        values_transposed: space.take(micro.packed_len(value_dim, keys)),
        score_grads: space.take(BLOCK * shared.score_stride()),
        block: space.take(micro.packed_len(BLOCK, head_dim.max(value_dim))),
        key_sums: space.take(keys * head_dim),
        value_sums: space.take(keys * value_dim),
        shared,
        space,
    })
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

    /// The weights that the queries of `block`, which start at `q`, give to its keys.
    unsafe fn weights(
        &self,
        block: Block,
        q: Matrix<f32>,
        keys_transposed: Panels<f32>,
        scratch: *mut u8,
        ahead: &mut Ahead<f32>,
    ) -> Matrix<f32> {
        let weights = Matrix::row_major(self.weights.within(scratch), self.score_stride());
        let size = Size { m: block.queries, n: block.keys, k: self.heads.head_dim };
        // SAFETY: `q` was checked, and the buffer has a padded row for each query.
        unsafe {
            self.micro.multiply(weights, q, keys_transposed, size, false, ahead);
            for query in 0..block.queries {
                let (row, seen) = (weights.at(query, 0), self.keys_seen_by(block.first + query));
                (self.softmax.weights)(row, seen, self.heads.scale as f32);
                self.mask(row, seen, block);
            }
        }
        weights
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

struct Forward {
    shared: Shared,
    out: View,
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
                let [q, k, v, out] = [&heads.q, &heads.k, &heads.v, &self.out]
                    .map(|view| shared.matrix(context, view, head));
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
                    let (q, out) = (q.skip(block.first, 0), out.skip(block.first, 0));
                    let weights = shared.weights(block, q, keys, scratch, &mut ahead);
                    let size = Size { m: block.queries, n: heads.value_dim, k: block.keys };
                    micro.multiply(out, weights, values, size, false, &mut ahead);
                }
            }
        });
        Ok(())
    }
}

struct Backward {
    shared: Shared,
    out_grad: View,
    grads: [Option<View>; 3],
    keys: Buffer,
    values_transposed: Buffer,
    score_grads: Buffer,
    /// A block's rows of `q` or of `out_grad`, packed.
    block: Buffer,
    key_sums: Buffer,
    value_sums: Buffer,
    space: Space,
}

impl Backward {
    unsafe fn head(&self, context: &Context, head: usize, scratch: *mut u8) {
        let shared @ Shared { heads, micro, .. } = &self.shared;
        let Heads { head_dim, value_dim, .. } = *heads;
        let matrix = |view| shared.matrix(context, view, head);
        let [q, k, v, out_grad] = [&heads.q, &heads.k, &heads.v, &self.out_grad].map(matrix);
        let [q_grad, k_grad, v_grad] = self.grads.each_ref().map(|view| view.as_ref().map(matrix));
        let key_sums = Matrix::row_major(self.key_sums.within(scratch), head_dim);
        let value_sums = Matrix::row_major(self.value_sums.within(scratch), value_dim);
        let grads = Matrix::row_major(self.score_grads.within(scratch), shared.score_stride());
        let ahead = &mut shared.ahead(context, head + 1);

        // SAFETY: the views were checked, the buffers were sized for these operands, and only this
        // task writes the head's results.
        unsafe {
            let keys_transposed = shared.pack_keys(k, scratch);
            let keys = micro.pack(self.keys.within(scratch), k, shared.keys, head_dim);
            let buffer = self.values_transposed.within(scratch);
            let values_transposed = micro.pack(buffer, v.transposed(), value_dim, shared.keys);

            // The last block sees every key, so it comes first and starts the sums.
            for (done, number) in (0..shared.block_count()).rev().enumerate() {
                let block = shared.block(number);
                let (q, out_grad) = (q.skip(block.first, 0), out_grad.skip(block.first, 0));
                let sum = |sums, factors: Matrix<f32>, rows, n, ahead: &mut _| {
                    let rows = micro.pack(self.block.within(scratch), rows, block.queries, n);
                    let size = Size { m: block.keys, n, k: block.queries };
                    micro.multiply(sums, factors.transposed(), rows, size, done > 0, ahead);
                };

                let weights = shared.weights(block, q, keys_transposed, scratch, ahead);
                if v_grad.is_some() {
                    sum(value_sums, weights, out_grad, value_dim, ahead);
                }
                if q_grad.is_none() && k_grad.is_none() {
                    continue;
                }
                let size = Size { m: block.queries, n: block.keys, k: value_dim };
                micro.multiply(grads, out_grad, values_transposed, size, false, ahead);
                for query in 0..block.queries {
                    let (row, seen) =
                        (grads.at(query, 0), shared.keys_seen_by(block.first + query));
                    (shared.softmax.gradient)(row, weights.at(query, 0), seen, heads.scale as f32);
                    shared.mask(row, seen, block);
                }
                if let Some(q_grad) = q_grad {
                    let size = Size { m: block.queries, n: head_dim, k: block.keys };
                    micro.multiply(q_grad.skip(block.first, 0), grads, keys, size, false, ahead);
                }
                if k_grad.is_some() {
                    sum(key_sums, grads, q, head_dim, ahead);
                }
            }

            let seen = if heads.queries == 0 { 0 } else { shared.keys };
            for (grad, sums, n) in [(k_grad, key_sums, head_dim), (v_grad, value_sums, value_dim)] {
                let Some(grad) = grad else { continue };
                (micro.copy)(grad, sums, seen, n);
                clear(grad.skip(seen, 0), heads.keys - seen, n);
            }
        }
    }
}

impl Prepared for Backward {
    fn scratch(&self) -> Scratch {
        self.space.scratch()
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let cycles = self.shared.cycles().saturating_mul(2);
        context.share(self.shared.head_count(), cycles, |scratch, heads| {
            // SAFETY: the contract is the same, and each head goes to one thread.
            heads.for_each(|head| unsafe { self.head(context, head, scratch) });
        });
        Ok(())
    }
}
