//! Attention itself. A task is one block of one head.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use hetr_graph::DType;
use hetr_graph::program::{BadIndex, Call, View};

use super::masks::{Masks, per_query};
use super::{Panels, Shared, Tiles, cycles};
use crate::cpu::convert::Converter;
use crate::cpu::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::cpu::matmul::Ahead;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Word;
use crate::problem::{Heads, results};

pub fn forward(call: &Call, target: Target) -> Box<dyn Prepared> {
    let mut space = Space::default();
    let shared = Shared::new(Heads::of(call), target, &mut space);
    let (Shared { products, heads, .. }, [out, log_sum_exp]) = (&shared, results(call));
    Box::new(Forward {
        out: out.map(|view| (Converter::new(target.instructions, DType::F32, view.dtype), view)),
        log_sum_exp,
        values: space.take::<Word>(products.right_len(shared.keys, heads.value_dim)),
        sums: space.take::<f32>(shared.block * products.padded(heads.value_dim)),
        per_thread: space.bytes,
        shared,
    })
}

struct Forward {
    shared: Shared,
    out: Option<(Converter, View)>,
    log_sum_exp: Option<View>,
    values: Part,
    sums: Part,
    per_thread: usize,
}

/// What a thread keeps from one block of a head to the next.
struct Head {
    number: usize,
    keys: Panels,
    values: Panels,
    masks: Masks,
    unpadded: Range<usize>,
}

impl Forward {
    unsafe fn head(&self, context: &Context, scratch: *mut u8, number: usize) -> Head {
        let shared @ Shared { heads, products, .. } = &self.shared;
        let [k, v] = [&heads.k, &heads.v].map(|view| shared.matrix(context, view, number));
        let masks = Masks::of(context, heads, number);
        // SAFETY: the views were checked, and the buffers were sized for these operands.
        unsafe {
            let values =
                products.right(self.values.within(scratch), v, [shared.keys, heads.value_dim]);
            Head {
                number,
                keys: shared.pack_keys(k, scratch),
                values,
                unpadded: masks.unpadded(shared.keys),
                masks,
            }
        }
    }

    unsafe fn block(
        &self,
        context: &Context,
        (tiles, scratch): (&mut Tiles, *mut u8),
        head: &Head,
        number: usize,
    ) {
        let shared @ Shared { heads, products, .. } = &self.shared;
        let (block, q) =
            (shared.block(number, &head.unpadded), shared.matrix(context, &heads.q, head.number));
        let (queries, keys, n) = (block.queries.clone(), block.keys.clone(), heads.value_dim);
        // SAFETY: the views were checked, the buffers were sized for these operands, and only this
        // task writes the block's results.
        unsafe {
            let (weights, rows) =
                shared.weights((tiles, scratch), &block, (q, head.keys), &head.masks);
            if let Some(view) = &self.log_sum_exp {
                let column = per_query(context, view, &heads.batch, head.number);
                queries
                    .clone()
                    .zip(&rows)
                    .for_each(|(query, row)| *column.at(query, 0) = row.log_sum_exp());
            }
            let Some((converter, out)) = &self.out else { return };
            for (row, query) in queries.clone().enumerate().take_while(|_| head.masks.drops()) {
                let row = from_raw_parts_mut(weights.at(row, 0), keys.len());
                head.masks.drop([row], [query, keys.start], shared.draws);
            }
            let (m, sums) =
                (queries.len(), Matrix::row_major(self.sums.within(scratch), products.padded(n)));
            let weights = products.left(
                &products.floats,
                shared.left.within(scratch),
                weights.bytes(),
                [m, keys.len()],
            );
            products.multiply(tiles, (sums, false), (weights, m), (head.values, keys, 0..n));
            (shared.softmax.normalise)(sums, &rows[..m], n);
            (converter.copy)(
                shared.matrix(context, out, head.number).skip(queries.start, 0),
                sums.bytes(),
                m,
                n,
            );
        }
    }
}

impl Prepared for Forward {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let (shared, blocks) = (&self.shared, self.shared.block_count());
        // SAFETY: the contract is the same, and each block goes to one thread.
        context.share(
            shared.head_count() * blocks,
            cycles(&shared.heads, shared.keys),
            |scratch, tasks| unsafe {
                let (mut tiles, mut held) =
                    ((shared.products.multiplier.start(), Ahead::nothing()), None);
                for task in tasks {
                    held.take_if(|head: &mut Head| head.number != task / blocks);
                    let head = held.get_or_insert_with(|| {
                        tiles.1 = shared.ahead(context, task / blocks + 1);
                        self.head(context, scratch, task / blocks)
                    });
                    self.block(context, (&mut tiles, scratch), head, task % blocks);
                }
            },
        );
        Ok(())
    }
}
