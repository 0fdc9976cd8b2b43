//! Attention in which each query has a position, as over a cache. Only the keys that a block sees
//! are read, so a call costs what the cache holds and not what it could hold.

use hetr_graph::program::BadIndex;

use super::masks::per_query;
use super::{BLOCK, Block, Forward};
use crate::cpu::kernel::{Context, Prepared, Scratch};
use crate::cpu::matmul::{Ahead, DOTS, Size};
use crate::cpu::matrix::Matrix;
use crate::problem::Heads;

pub struct Positioned(pub Forward);

impl Positioned {
    /// Writes the scores of a block, whose queries start at `q`, under the contract of
    /// [`Prepared::run`].
    unsafe fn score(
        &self,
        scores: Matrix<f32>,
        [q, k]: [Matrix<f32>; 2],
        block: Block,
        scratch: *mut u8,
    ) {
        let (shared, Block { queries, keys, .. }) = (&self.0.shared, block);
        let (micro, head_dim) = (&shared.micro, shared.heads.head_dim);
        // SAFETY: the views were checked, the buffers were sized for all keys, and rows of scores
        // are padded to whole groups of dots.
        unsafe {
            if queries > DOTS || q.column_stride != 1 || k.column_stride != 1 {
                let buffer = shared.keys_transposed.within(scratch);
                let (packed, size) = (
                    micro.pack(buffer, k.transposed(), head_dim, keys),
                    Size { m: queries, n: keys, k: head_dim },
                );
                return micro.multiply(scores, q, packed, size, false, &mut Ahead::nothing());
            }
            // So few queries would not repay transposing the keys.
            for first in (0..keys).step_by(DOTS) {
                let group =
                    std::array::from_fn(|i| k.at((first + i).min(keys - 1), 0).cast_const());
                for query in 0..queries {
                    let dots = (micro.dots)(q.at(query, 0), group, head_dim);
                    scores.at(query, first).cast::<[f32; DOTS]>().write(dots);
                }
            }
        }
    }

    /// Computes one block of one head, under the contract of [`Prepared::run`].
    unsafe fn attend(&self, context: &Context, head: usize, block: Block, scratch: *mut u8) {
        let Forward { shared, out, values, .. } = &self.0;
        let (Heads { batch, q, k, v, value_dim, scale, last, .. }, micro) =
            (&shared.heads, &shared.micro);
        let (Some(out), Some(last)) = (out, last) else { unreachable!("the call was checked") };
        let [q, k, v, out] = [q, k, v, out].map(|view| shared.matrix(context, view, head));
        let positions = per_query::<i64>(context, last, batch, head).skip(block.first, 0);
        let weights = Matrix::row_major(shared.weights.within(scratch), shared.score_stride());
        // SAFETY: the views were checked, no position counts beyond the keys, the buffers were
        // sized for all of those, and only this task writes the block's results.
        unsafe {
            let mut seen = [0; BLOCK];
            for (query, seen) in seen[..block.queries].iter_mut().enumerate() {
                let count = (*positions.at(query, 0)).saturating_add(1);
                *seen = usize::try_from(count).unwrap_or(0).min(shared.keys);
            }
            let block = Block { keys: seen.into_iter().fold(0, usize::max), ..block };
            self.score(weights, [q.skip(block.first, 0), k], block, scratch);
            for (query, &seen) in seen[..block.queries].iter().enumerate() {
                (shared.softmax.weights)(weights.at(query, 0), seen, *scale as f32);
                shared.mask(weights.at(query, 0), seen, block);
            }
            let packed = || micro.pack(values.within(scratch), v, block.keys, *value_dim);
            let values = micro.in_place(v, *value_dim).unwrap_or_else(packed);
            let (out, size) =
                (out.skip(block.first, 0), Size { m: block.queries, n: *value_dim, k: block.keys });
            micro.multiply(out, weights, values, size, false, &mut Ahead::nothing());
        }
    }
}

impl Prepared for Positioned {
    fn scratch(&self) -> Scratch {
        self.0.scratch()
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let shared = &self.0.shared;
        let blocks = shared.block_count();
        context.share(shared.head_count() * blocks, shared.cycles(), |scratch, tasks| {
            for task in tasks {
                // SAFETY: the contract is the same, and each block goes to one thread.
                unsafe {
                    self.attend(context, task / blocks, shared.block(task % blocks), scratch)
                };
            }
        });
        Ok(())
    }
}
