//! The gradient of attention. One thread sums all blocks of a head's key and value gradients, in
//! order.

use std::slice::from_raw_parts_mut;

use hetr_graph::program::{BadIndex, Call, View};

use super::masks::Masks;
use super::{BLOCK, Buffer, Shared, Space};
use crate::cpu::kernel::{Context, Prepared, Scratch, Target};
use crate::cpu::matmul::Size;
use crate::cpu::matrix::{Matrix, clear};
use crate::problem::{Heads, results};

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
        dropped: space.take(if heads.dropout.is_some() {
            BLOCK * shared.score_stride()
        } else {
            0
        }),
        block: space.take(micro.packed_len(BLOCK, head_dim.max(value_dim))),
        key_sums: space.take(keys * head_dim),
        value_sums: space.take(keys * value_dim),
        shared,
        space,
    })
}

struct Backward {
    shared: Shared,
    out_grad: View,
    grads: [Option<View>; 3],
    keys: Buffer,
    values_transposed: Buffer,
    score_grads: Buffer,
    /// The weights after dropout.
    dropped: Buffer,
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
        let dropped = Matrix::row_major(self.dropped.within(scratch), shared.score_stride());
        let masks = Masks::of(context, heads, head);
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

                let (weights, _) =
                    shared.weights(block, (q, keys_transposed), masks, scratch, ahead);
                let wants_scores = q_grad.is_some() || k_grad.is_some();
                if wants_scores || masks.drops() {
                    let size = Size { m: block.queries, n: block.keys, k: value_dim };
                    micro.multiply(grads, out_grad, values_transposed, size, false, ahead);
                }
                for query in (0..block.queries).filter(|_| masks.drops()) {
                    dropped.at(query, 0).copy_from(weights.at(query, 0), block.keys);
                    let rows = [dropped, grads]
                        .map(|all| from_raw_parts_mut(all.at(query, 0), block.keys));
                    masks.drop(rows, block.first + query, shared.draws);
                }
                if v_grad.is_some() {
                    let weights = if masks.drops() { dropped } else { weights };
                    sum(value_sums, weights, out_grad, value_dim, ahead);
                }
                if !wants_scores {
                    continue;
                }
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
