//! The softmax of one row of scores, and its gradient, in place.
//!
//! Rows are in scratch and padded to whole vectors; the padding may be read and written.

use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Single, Specialised, Vector, inlined, math};

/// The greatest score of a row, and the sum of its powers.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub most: f32,
    pub sum: f32,
}

impl Row {
    pub fn log_sum_exp(self) -> f32 {
        self.most + self.sum.ln()
    }
}

pub struct Softmax {
    pub lanes: usize,
    pub scores: unsafe fn(*mut f32, usize, f32, Option<*const f32>) -> f32,
    pub powers: unsafe fn(*mut f32, usize, f32) -> f32,
    pub normalise: unsafe fn(Matrix<f32>, &[Row], usize),
    pub gradient: unsafe fn(*mut f32, *const f32, usize, f32, Option<f32>),
}

impl Specialised for Softmax {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self {
            lanes: S::LANES,
            scores: scores::<S>,
            powers: powers::<S>,
            normalise: normalise::<S>,
            gradient: gradient::<S>,
        }
    }
}

/// Scales the `keys` products of `row` and adds any bias, which has that many elements. Returns the
/// greatest score, or the least finite number.
unsafe fn scores<S: Single>(
    row: *mut f32,
    keys: usize,
    scale: f32,
    bias: Option<*const f32>,
) -> f32 {
    // SAFETY: the sweep stays within the padded row and the bias.
    S::enable(inlined!(move || unsafe {
        let (scale, hidden) = (S::splat(scale), S::splat(f32::NEG_INFINITY));
        // A NaN need not win here, since it reaches every weight through the sum.
        let greater = inlined!(|a: S, b: S| a.if_less(b, b, a));
        let mut top = S::splat(f32::MIN);
        S::sweep(
            keys,
            inlined!(|at, lanes| {
                let product = S::load(row.add(at), S::LANES);
                let score = match bias {
                    Some(bias) => product.mul_add(scale, S::load(bias.add(at), lanes)),
                    None => product.mul(scale),
                };
                let score = score.first(lanes, hidden);
                score.store(row.add(at), S::LANES);
                top = greater(top, score);
            }),
        );
        top.fold(greater)
    }))
}

/// Replaces those scores with `exp(score - most)`, and their padding with zeros. Returns their sum.
unsafe fn powers<S: Single>(row: *mut f32, keys: usize, most: f32) -> f32 {
    // SAFETY: the loop stays within the padded row.
    S::enable(inlined!(move || unsafe {
        let (most, mut sum) = (S::splat(most), S::zero());
        for at in (0..keys).step_by(S::LANES) {
            let power = math::exp_of_negative(S::load(row.add(at), S::LANES).sub(most));
            power.store(row.add(at), S::LANES);
            sum = sum.add(power);
        }
        sum.fold(S::add)
    }))
}

/// Divides the `columns` of each row of `matrix` by the sum of one of `rows`, unless that is zero.
unsafe fn normalise<S: Single>(matrix: Matrix<f32>, rows: &[Row], columns: usize) {
    // SAFETY: the loop stays within the padded rows.
    S::enable(inlined!(move || unsafe {
        for (row, &Row { sum, .. }) in rows.iter().enumerate() {
            let (row, share) =
                (matrix.at(row, 0), S::splat(if sum == 0.0 { 0.0 } else { sum.recip() }));
            for at in (0..columns).step_by(S::LANES) {
                S::load(row.add(at), S::LANES).mul(share).store(row.add(at), S::LANES);
            }
        }
    }));
}

/// Replaces the gradient of the `keys` `weights` with that of the scores that they came from. If
/// there are more keys, it needs the weighted `mean` of that gradient over all of them.
unsafe fn gradient<S: Single>(
    row: *mut f32,
    weights: *const f32,
    keys: usize,
    scale: f32,
    mean: Option<f32>,
) {
    // SAFETY: the sweeps stay within the padded rows.
    S::enable(inlined!(move || unsafe {
        let weight = inlined!(|at: usize| S::load(weights.add(at), S::LANES));
        let (mut sum, summed) = (S::zero(), if mean.is_some() { 0 } else { keys });
        S::sweep(summed, inlined!(|at, n| sum = weight(at).mul_add(S::load(row.add(at), n), sum)));
        let (mean, scale) = (S::splat(mean.unwrap_or(sum.fold(S::add))), S::splat(scale));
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
