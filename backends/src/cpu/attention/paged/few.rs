//! A few queries, as in decoding. The lanes of a vector lie along the head dimension.

use std::ops::Range;

use super::{CHUNK, Row, Task, bounds, masked};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{MAX_LANES, Single, inlined, math};

pub const MAX_QUERIES: usize = 4;

/// The contract is that of the [`Task`].
pub(super) unsafe fn attend<S: Single>(task: &Task) {
    let (kernel, count) = (task.kernel, task.queries.len());
    let (head_dim, padded_dim) = (kernel.problem.head_dim, kernel.padded_dim);
    let [queries, sums] = [kernel.queries, kernel.sums]
        .map(|part| Matrix::<f32>::row_major(part.within(task.scratch), padded_dim));
    let scores = Matrix::<f32>::row_major(kernel.scores.within(task.scratch), CHUNK);
    let numbers: [f32; MAX_LANES] = std::array::from_fn(|at| at as f32);
    // SAFETY: the scratch has room for all of these rows, which are whole vectors.
    S::enable(inlined!(move || unsafe {
        let load = inlined!(|from: *const f32| S::load(from, S::LANES));
        let mut seen: [Range<usize>; MAX_QUERIES] = Default::default();
        let (mut most, mut totals) = ([f32::MIN; MAX_QUERIES], [0.0; MAX_QUERIES]);
        queries.start.write_bytes(0, MAX_QUERIES * padded_dim);
        sums.start.write_bytes(0, MAX_QUERIES * padded_dim);
        scores.start.write_bytes(0, MAX_QUERIES * CHUNK);
        for query in 0..count {
            queries.at(query, 0).copy_from_nonoverlapping(task.rows(query)[0], head_dim);
            seen[query] = task.seen(query);
        }
        for chunk in Task::chunks(&seen) {
            let Some(bias) = task.bias(&chunk) else { continue };
            let (keys, mut decays) = (task.widen::<S>(1, chunk.clone()), [0.0; MAX_QUERIES]);
            for query in 0..count {
                let ([first, end], mut top) = (bounds(&seen[query], &chunk), S::splat(most[query]));
                let greater = inlined!(|a: S, b: S| a.if_less(b, b, a));
                for key in (0..chunk.len()).step_by(S::LANES) {
                    let mut products = [S::zero(); MAX_LANES];
                    for at in (0..padded_dim).step_by(S::LANES) {
                        let own = load(queries.at(query, at));
                        for lane in 0..S::LANES {
                            products[lane] =
                                load(keys.at(key + lane, at)).mul_add(own, products[lane]);
                        }
                    }
                    let own = task.scores(S::fold_each(products, inlined!(|a: S, b: S| a.add(b))));
                    let number = load(numbers.as_ptr()).add(S::splat(key as f32));
                    let own = masked(
                        own.add(load(bias.as_ptr().add(key))),
                        number,
                        [S::splat(first), S::splat(end)],
                    );
                    own.store(scores.at(query, key), S::LANES);
                    top = greater(top, own);
                }
                let (top, mut total) = (top.fold(greater), S::zero());
                for key in (0..chunk.len()).step_by(S::LANES) {
                    let weights =
                        math::exp_of_negative(load(scores.at(query, key)).sub(S::splat(top)));
                    weights.store(scores.at(query, key), S::LANES);
                    total = total.add(weights);
                }
                decays[query] = math::exp_of_negative(S::splat(most[query] - top)).lanes()[0];
                (most[query], totals[query]) =
                    (top, totals[query] * decays[query] + total.fold(S::add));
            }
            let values = task.widen::<S>(2, chunk.clone());
            for at in (0..padded_dim).step_by(S::LANES) {
                let mut own = [S::zero(); MAX_QUERIES];
                for query in 0..MAX_QUERIES {
                    own[query] = load(sums.at(query, at)).mul(S::splat(decays[query]));
                }
                for key in 0..chunk.len() {
                    let value = load(values.at(key, at));
                    for query in 0..MAX_QUERIES {
                        own[query] = value.mul_add(S::splat(*scores.at(query, key)), own[query]);
                    }
                }
                for query in 0..MAX_QUERIES {
                    own[query].store(sums.at(query, at), S::LANES);
                }
            }
        }
        for query in 0..count {
            let (out, share) = (
                task.rows(query)[1],
                task.finish(query, Row { most: most[query], sum: totals[query] }),
            );
            (0..head_dim).for_each(|at| *out.add(at) = *sums.at(query, at) * share);
        }
    }));
}
