//! The softmax of one row of scores, and its gradient, in place.
//!
//! Rows are in scratch and padded to whole vectors; the padding may be read and written.

use crate::cpu::simd::{Single, Specialised, Vector, inlined, math};

pub struct Softmax {
    pub weights: unsafe fn(*mut f32, usize, f32) -> f32,
    pub gradient: unsafe fn(*mut f32, *const f32, usize, f32),
}

impl Specialised for Softmax {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self { weights: weights::<S>, gradient: gradient::<S> }
    }
}

/// Replaces the `keys` scores of `row` with `softmax(scale * row)`, and their padding with zeros.
/// Returns their log-sum-exp. If all are minus infinity, the weights are zeros.
unsafe fn weights<S: Single>(row: *mut f32, keys: usize, scale: f32) -> f32 {
    // SAFETY: the sweeps stay within the padded row.
    S::enable(inlined!(move || unsafe {
        let load = inlined!(|at: usize| S::load(row.add(at), S::LANES));
        let (scale, lowest) = (S::splat(scale), S::splat(f32::MIN));
        // A NaN need not win here, since it reaches every weight through the sum.
        let greater = inlined!(|a: S, b: S| a.if_less(b, b, a));
        let mut top = lowest;
        S::sweep(keys, inlined!(|at, n| top = greater(top, load(at).mul(scale).first(n, lowest))));
        let most = top.fold(greater);
        let top = S::splat(most);

        let mut sum = S::zero();
        S::sweep(
            keys,
            inlined!(|at, lanes| {
                let weight = math::exp(load(at).mul(scale).sub(top)).first(lanes, S::zero());
                weight.store(row.add(at), S::LANES);
                sum = sum.add(weight);
            }),
        );
        let sum = sum.fold(S::add);
        let share = S::splat(if sum == 0.0 { 0.0 } else { sum.recip() });
        S::sweep(keys, inlined!(|at, _| load(at).mul(share).store(row.add(at), S::LANES)));
        most + sum.ln()
    }))
}

/// Replaces the gradient of the `keys` `weights` with that of the scores that they came from.
unsafe fn gradient<S: Single>(row: *mut f32, weights: *const f32, keys: usize, scale: f32) {
    // SAFETY: the sweeps stay within the padded rows.
    S::enable(inlined!(move || unsafe {
        let weight = inlined!(|at: usize| S::load(weights.add(at), S::LANES));
        let mut mean = S::zero();
        S::sweep(keys, inlined!(|at, n| mean = weight(at).mul_add(S::load(row.add(at), n), mean)));
        let (mean, scale) = (S::splat(mean.fold(S::add)), S::splat(scale));
        S::sweep(
            keys,
            inlined!(|at, lanes| {
                let centred = S::load(row.add(at), S::LANES).sub(mean);
                centred
                    .mul(weight(at).mul(scale))
                    .first(lanes, S::zero())
                    .store(row.add(at), S::LANES);
            }),
        );
    }));
}
