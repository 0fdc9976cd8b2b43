//! Many queries, as in a prompt. Each lane of a vector has one, so the softmax never works across
//! lanes, and neither keys nor values are transposed.

use std::ops::Range;

use super::{Row, Task, bounds, masked};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{MAX_LANES, Single, inlined, math};

/// The vectors of queries of a task.
pub const VECTORS: usize = 3;
pub const MAX_QUERIES: usize = VECTORS * MAX_LANES;
const MAX_TILE_ROWS: usize = 8;

/// `out = out * decays + lhs * rhs` for `rows` rounded up to whole tiles, or else just the product.
/// `out` and `rhs` have a column for each query. The caller vouches for all three.
#[inline(always)]
unsafe fn multiply<S: Single>(
    [out, lhs, rhs]: [Matrix<f32>; 3],
    [rows, depth]: [usize; 2],
    decays: Option<[S; VECTORS]>,
) {
    let tile_rows = S::REGISTERS / 4;
    // SAFETY: the contract is the same.
    unsafe {
        let load =
            inlined!(|from: Matrix<f32>, row, at| S::load(from.at(row, at * S::LANES), S::LANES));
        for first in (0..rows).step_by(tile_rows) {
            let mut sums = [[S::zero(); VECTORS]; MAX_TILE_ROWS];
            if let Some(decays) = decays {
                for row in 0..tile_rows {
                    for at in 0..VECTORS {
                        sums[row][at] = load(out, first + row, at).mul(decays[at]);
                    }
                }
            }
            for step in 0..depth {
                let right = [load(rhs, step, 0), load(rhs, step, 1), load(rhs, step, 2)];
                for row in 0..tile_rows {
                    let left = S::splat(*lhs.at(first + row, step));
                    for at in 0..VECTORS {
                        sums[row][at] = left.mul_add(right[at], sums[row][at]);
                    }
                }
            }
            for row in 0..tile_rows {
                for at in 0..VECTORS {
                    sums[row][at].store(out.at(first + row, at * S::LANES), S::LANES);
                }
            }
        }
    }
}

/// The contract is that of the [`Task`].
pub(super) unsafe fn attend<S: Single>(task: &Task) {
    // SAFETY: the scratch has room for all of these rows, which are whole tiles of whole vectors.
    S::enable(inlined!(move || unsafe {
        let (kernel, count, width) = (task.kernel, task.queries.len(), VECTORS * S::LANES);
        let (head_dim, padded_dim) = (kernel.problem.head_dim, kernel.padded_dim);
        let [queries, sums, scores] = [kernel.queries, kernel.sums, kernel.scores]
            .map(|part| Matrix::<f32>::row_major(part.within(task.scratch), width));
        let mut seen: [Range<usize>; MAX_QUERIES] = std::array::from_fn(|_| 0..0);
        queries.start.write_bytes(0, width * head_dim);
        sums.start.write_bytes(0, width * padded_dim);
        for query in 0..count {
            let row = task.rows(query)[0];
            (0..head_dim).for_each(|at| *queries.at(at, query) = *row.add(at));
            seen[query] = task.seen(query);
        }
        let (mut most, mut totals) = ([S::splat(f32::MIN); VECTORS], [S::zero(); VECTORS]);
        for chunk in Task::chunks(&seen) {
            let Some(bias) = task.bias(&chunk) else { continue };
            let keys = task.widen::<S>(1, chunk.clone());
            multiply::<S>([scores, keys, queries], [chunk.len(), head_dim], None);
            let (mut limits, mut decays) = ([[0.0; MAX_QUERIES]; 2], [S::zero(); VECTORS]);
            for query in 0..count {
                [limits[0][query], limits[1][query]] = bounds(&seen[query], &chunk);
            }
            for vector in 0..VECTORS {
                let (first, mut top) = (vector * S::LANES, most[vector]);
                let load = inlined!(|from: *const f32| S::load(from.add(first), S::LANES));
                let limits = [load(limits[0].as_ptr()), load(limits[1].as_ptr())];
                for key in 0..chunk.len() {
                    let own = task.scores(load(scores.at(key, 0))).add(S::splat(bias[key]));
                    let own = masked(own, S::splat(key as f32), limits);
                    own.store(scores.at(key, first), S::LANES);
                    top = top.if_less(own, own, top);
                }
                decays[vector] = math::exp_of_negative(most[vector].sub(top));
                let mut total = totals[vector].mul(decays[vector]);
                for key in 0..chunk.len() {
                    let weights = math::exp_of_negative(load(scores.at(key, 0)).sub(top));
                    weights.store(scores.at(key, first), S::LANES);
                    total = total.add(weights);
                }
                (most[vector], totals[vector]) = (top, total);
            }
            let values = task.widen::<S>(2, chunk.clone()).transposed();
            multiply::<S>([sums, values, scores], [head_dim, chunk.len()], Some(decays));
        }
        let totals = [totals[0].lanes(), totals[1].lanes(), totals[2].lanes()];
        let most = [most[0].lanes(), most[1].lanes(), most[2].lanes()];
        for query in 0..count {
            let (vector, lane) = (query / S::LANES, query % S::LANES);
            let share =
                task.finish(query, Row { most: most[vector][lane], sum: totals[vector][lane] });
            let out = task.rows(query)[1];
            (0..head_dim).for_each(|at| *out.add(at) = *sums.at(at, query) * share);
        }
    }));
}
