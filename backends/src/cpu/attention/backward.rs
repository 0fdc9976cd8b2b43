//! The gradient of attention. One thread sums all blocks of a head's key and value gradients, in
//! order.

use std::slice::from_raw_parts_mut;

use hetr_graph::DType;
use hetr_graph::half::bf16;
use hetr_graph::program::{BadIndex, Call, View};

use super::masks::{Masks, per_query};
use super::{Block, Shared, Tiles, cycles};
use crate::cpu::convert::Converter;
use crate::cpu::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Word;
use crate::problem::{Heads, results};

pub fn backward(call: &Call, target: Target) -> Box<dyn Prepared> {
    let mut space = Space::default();
    let shared = Shared::new(Heads::of(call), target, &mut space);
    let Shared { ref products, ref heads, keys, block, .. } = shared;
    let (&Heads { head_dim, value_dim, .. }, scores) = (heads, block * shared.score_stride());
    let stored = |view: View| (Converter::new(target.instructions, DType::F32, view.dtype), view);
    let sums = [(block, head_dim), (heads.keys, head_dim), (heads.keys, value_dim)];
    Box::new(Backward {
        out_grad: call.inputs[3].view.clone(),
        grads: results(call).map(|view| view.map(stored)),
        keys: space.take::<Word>(products.right_len(keys, head_dim)),
        values_transposed: space.take::<Word>(products.right_len(value_dim, keys)),
        score_grads: space.take::<f32>(scores),
        dropped: space.take::<f32>(if heads.dropout.is_some() { scores } else { 0 }),
        block: space.take::<Word>(products.right_len(block, head_dim.max(value_dim))),
        sums: sums.map(|(m, n)| space.take::<f32>(products.padded(m) * products.padded(n))),
        per_thread: space.bytes,
        shared,
    })
}

struct Backward {
    shared: Shared,
    out_grad: View,
    grads: [Option<(Converter, View)>; 3],
    keys: Part,
    values_transposed: Part,
    score_grads: Part,
    /// The weights after dropout.
    dropped: Part,
    /// A block's rows of `q` or of `out_grad`, packed.
    block: Part,
    /// The gradients of a block's queries, of all keys and of all values.
    sums: [Part; 3],
    per_thread: usize,
}

impl Backward {
    /// Adds the transpose of a block's `factors` times its `rows`, of `n` columns, to those of `sums`
    /// that belong to its keys.
    unsafe fn add(
        &self,
        (tiles, scratch): (&mut Tiles, *mut u8),
        Block { queries, keys }: &Block,
        [sums, factors]: [Matrix<f32>; 2],
        (rows, n): (Matrix<u8>, usize),
    ) {
        let (Shared { products, left, .. }, [m, k]) = (&self.shared, [keys.len(), queries.len()]);
        // SAFETY: the views were checked, and the buffers were sized for these operands.
        unsafe {
            let rows =
                products.right(self.block.within(scratch), rows.skip(queries.start, 0), [k, n]);
            let factors = products.left(
                &products.floats,
                left.within(scratch),
                factors.transposed().bytes(),
                [m, k],
            );
            products.multiply(
                tiles,
                (sums.skip(keys.start, 0), true),
                (factors, m),
                (rows, 0..k, 0..n),
            );
        }
    }

    unsafe fn head(&self, context: &Context, head: usize, scratch: *mut u8) {
        let shared @ Shared { heads, products, .. } = &self.shared;
        let Heads { head_dim, value_dim, .. } = *heads;
        let matrix = |view| shared.matrix(context, view, head);
        let [q, k, v, out_grad] = [&heads.q, &heads.k, &heads.v, &self.out_grad].map(matrix);
        let [wants_q, wants_k, wants_v] = self.grads.each_ref().map(Option::is_some);
        let widths = [head_dim, head_dim, value_dim];
        let sums @ [query_sums, key_sums, value_sums] = [0, 1, 2].map(|at| {
            Matrix::row_major(self.sums[at].within::<f32>(scratch), products.padded(widths[at]))
        });
        let [grads, dropped] = [self.score_grads, self.dropped]
            .map(|part| Matrix::row_major(part.within::<f32>(scratch), shared.score_stride()));
        let (masks, left) = (Masks::of(context, heads, head), shared.left.within(scratch));
        let tiles = &mut (products.multiplier.start(), shared.ahead(context, head + 1));

        // SAFETY: the views were checked, the buffers were sized for these operands, and only this
        // task writes the head's results.
        unsafe {
            let store = |which: usize, first: usize, rows: usize| {
                if let Some((converter, view)) = &self.grads[which] {
                    (converter.copy)(
                        matrix(view).skip(first, 0),
                        sums[which].bytes(),
                        rows,
                        widths[which],
                    );
                }
            };
            let (keys_transposed, unpadded) =
                (shared.pack_keys(k, scratch), masks.unpadded(shared.keys));
            let all_keys = products.right(self.keys.within(scratch), k, [shared.keys, head_dim]);
            let buffer = self.values_transposed.within(scratch);
            let values_transposed =
                products.right(buffer, v.transposed(), [value_dim, shared.keys]);
            sums[1..].iter().for_each(|all| all.start.write_bytes(0, shared.keys * all.row_stride));

            for block in (0..shared.block_count()).map(|number| shared.block(number, &unpadded)) {
                let (Block { queries, keys }, m) = (&block, block.queries.len());
                let (weights, mut rows) =
                    shared.weights((tiles, scratch), &block, (q, keys_transposed), &masks);
                if let Some([_, log_sum_exp]) = &heads.totals {
                    let all = per_query::<f32>(context, log_sum_exp, &heads.batch, head);
                    for (row, query) in rows.iter_mut().zip(queries.clone()) {
                        row.sum = (*all.at(query, 0) - row.most).exp();
                    }
                }
                (shared.softmax.normalise)(weights, &rows[..m], keys.len());
                if wants_q || wants_k || masks.drops() {
                    let own = products.left(
                        &products.operands,
                        left,
                        out_grad.skip(queries.start, 0),
                        [m, value_dim],
                    );
                    products.multiply(
                        tiles,
                        (grads, false),
                        (own, m),
                        (values_transposed, 0..value_dim, keys.clone()),
                    );
                }
                for (row, query) in queries.clone().enumerate().take_while(|_| masks.drops()) {
                    dropped.at(row, 0).copy_from(weights.at(row, 0), keys.len());
                    let rows =
                        [dropped, grads].map(|all| from_raw_parts_mut(all.at(row, 0), keys.len()));
                    masks.drop(rows, [query, keys.start], shared.draws);
                }
                if wants_v {
                    let weights = if masks.drops() { dropped } else { weights };
                    self.add(
                        (tiles, scratch),
                        &block,
                        [value_sums, weights],
                        (out_grad, value_dim),
                    );
                }
                for (row, query) in queries.clone().enumerate().take_while(|_| wants_q || wants_k) {
                    let seen = shared.seen(&block, query);
                    let [grad, weight] = [grads, weights].map(|all| all.at(row, seen.start));
                    let mean = heads.totals.as_ref().map(|[out, _]| {
                        dot(
                            [matrix(out), out_grad].map(|all| all.skip(query, 0)),
                            out.dtype,
                            value_dim,
                        )
                    });
                    (shared.softmax.gradient)(grad, weight, seen.len(), heads.scale as f32, mean);
                    shared.hide(grads.at(row, 0), seen, keys.len());
                }
                if wants_q {
                    let own = products.left(&products.floats, left, grads.bytes(), [m, keys.len()]);
                    products.multiply(
                        tiles,
                        (query_sums, false),
                        (own, m),
                        (all_keys, keys.clone(), 0..head_dim),
                    );
                    store(0, queries.start, m);
                }
                if wants_k {
                    self.add((tiles, scratch), &block, [key_sums, grads], (q, head_dim));
                }
            }
            for which in [1, 2] {
                // The padding of tiles may have reached keys that no query sees.
                let unseen = sums[which].skip(shared.keys, 0);
                unseen.start.write_bytes(0, (heads.keys - shared.keys) * unseen.row_stride);
                store(which, 0, heads.keys);
            }
        }
    }
}

/// The dot product of the first rows of two matrices, which have `len` columns of f32 or bf16.
unsafe fn dot(rows: [Matrix<u8>; 2], dtype: DType, len: usize) -> f32 {
    // SAFETY: the caller vouches for the rows.
    let read = |row: Matrix<u8>, at| unsafe {
        match dtype {
            DType::BF16 => row.at(0, at).cast::<bf16>().read().to_f32(),
            _ => row.at(0, at).cast::<f32>().read(),
        }
    };
    (0..len).map(|at| read(rows[0], at) * read(rows[1], at)).sum()
}

impl Prepared for Backward {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let cycles = cycles(&self.shared.heads, self.shared.keys).saturating_mul(2);
        context.share(self.shared.head_count(), cycles, |scratch, heads| {
            // SAFETY: the contract is the same, and each head goes to one thread.
            heads.for_each(|head| unsafe { self.head(context, head, scratch) });
        });
        Ok(())
    }
}
