//! Attention in which each query has a position, as over a cache. Only the keys that a block sees
//! are read, so a call costs what the cache holds and not what it could hold.

use hetr_graph::program::{BadIndex, Call, View};

use super::masks::per_query;
use super::softmax::{Row, Softmax};
use super::{cycles, score_stride};
use crate::cpu::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::cpu::matmul::{Ahead, DOTS, Micro, Size};
use crate::cpu::matrix::Matrix;
use crate::problem::{Heads, results};

/// The queries of a block. More would compute more hidden scores.
const BLOCK: usize = 32;

pub fn positioned(call: &Call, target: Target) -> Box<dyn Prepared> {
    let (heads, mut space) = (Heads::of(call), Space::default());
    let micro: Micro<f32> = target.instructions.specialise();
    let [out, log_sum_exp] = results(call);
    Box::new(Positioned {
        out,
        log_sum_exp,
        softmax: target.instructions.specialise(),
        keys: space.take::<f32>(micro.packed_len(heads.head_dim, heads.keys)),
        values: space.take::<f32>(micro.packed_len(heads.keys, heads.value_dim)),
        weights: space.take::<f32>(BLOCK * score_stride(heads.keys)),
        per_thread: space.bytes,
        heads,
        micro,
    })
}

struct Positioned {
    heads: Heads,
    out: Option<View>,
    log_sum_exp: Option<View>,
    micro: Micro<f32>,
    softmax: Softmax,
    keys: Part,
    values: Part,
    weights: Part,
    per_thread: usize,
}

impl Positioned {
    /// Writes the scores of a block, whose queries start at `q`, under the contract of
    /// [`Prepared::run`].
    unsafe fn score(
        &self,
        scores: Matrix<f32>,
        [q, k]: [Matrix<f32>; 2],
        [queries, keys]: [usize; 2],
        scratch: *mut u8,
    ) {
        let (micro, head_dim) = (&self.micro, self.heads.head_dim);
        // SAFETY: the views were checked, the buffers were sized for all keys, and rows of scores
        // are padded to whole groups of dots.
        unsafe {
            if queries > DOTS || q.column_stride != 1 || k.column_stride != 1 {
                let buffer = self.keys.within(scratch);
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

    /// Computes the block of one head that starts at the query `first`, under the contract of
    /// [`Prepared::run`].
    unsafe fn attend(&self, context: &Context, head: usize, first: usize, scratch: *mut u8) {
        let Self {
            heads: heads @ Heads { batch, q, k, v, value_dim, scale, .. },
            micro,
            softmax,
            ..
        } = self;
        let last = heads.last.as_ref().expect("the call was checked");
        let [q, k, v] = [q, k, v].map(|view| context.matrix(view, batch, head));
        let positions = per_query::<i64>(context, last, batch, head).skip(first, 0);
        let weights = Matrix::row_major(self.weights.within(scratch), score_stride(heads.keys));
        let (mut seen, mut rows, queries) =
            ([0; BLOCK], [Row::default(); BLOCK], BLOCK.min(heads.queries - first));
        // SAFETY: the views were checked, no position counts beyond the keys, the buffers were
        // sized for all of those, and only this task writes the block's results.
        unsafe {
            for (query, seen) in seen[..queries].iter_mut().enumerate() {
                let count = (*positions.at(query, 0)).saturating_add(1);
                *seen = usize::try_from(count).unwrap_or(0).min(heads.keys);
            }
            let keys = seen.into_iter().fold(0, usize::max);
            self.score(weights, [q.skip(first, 0), k], [queries, keys], scratch);
            for (query, &seen) in seen[..queries].iter().enumerate() {
                let row = weights.at(query, 0);
                let most = (softmax.scores)(row, seen, *scale as f32, None);
                rows[query] = Row { most, sum: (softmax.powers)(row, seen, most) };
                row.add(seen).write_bytes(0, keys - seen);
            }
            if let Some(view) = &self.log_sum_exp {
                let column = per_query::<f32>(context, view, batch, head).skip(first, 0);
                (0..queries).for_each(|query| *column.at(query, 0) = rows[query].log_sum_exp());
            }
            let Some(out) = self.out.as_ref().map(|view| context.matrix(view, batch, head)) else {
                return;
            };
            (softmax.normalise)(weights, &rows[..queries], keys);
            let packed = || micro.pack(self.values.within(scratch), v, keys, *value_dim);
            let values = micro.in_place(v, *value_dim).unwrap_or_else(packed);
            let size = Size { m: queries, n: *value_dim, k: keys };
            micro.multiply(out.skip(first, 0), weights, values, size, false, &mut Ahead::nothing());
        }
    }
}

impl Prepared for Positioned {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let (heads, blocks) = (&self.heads, self.heads.queries.div_ceil(BLOCK));
        let tasks = heads.batch.iter().product::<usize>() * blocks;
        // SAFETY: the contract is the same, and each block goes to one thread.
        context.share(tasks, cycles(heads, heads.keys), |scratch, tasks| unsafe {
            tasks.for_each(|task| {
                self.attend(context, task / blocks, task % blocks * BLOCK, scratch)
            });
        });
        Ok(())
    }
}
