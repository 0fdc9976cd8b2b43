//! Transcendental functions of f32 vectors, without branches, so that lanes are independent.
//!
//! The polynomials of `exp` and `log` are those of the Cephes library. All functions
//! propagate NaN.

use std::f32::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use hetr_graph::{GELU_CUBIC, GELU_LINEAR};

use super::Single;

// ln 2 in two parts. The first is short enough that its products with exponents are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = -2.121_944_4e-4;

/// π/2 in parts, of which the first are short enough that their products with a number of quarter
/// turns are exact, up to `MAX_ANGLE`.
const QUARTER_TURN: [f32; 4] = [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_283e-12];
const MAX_ANGLE: f32 = 8192.0;
/// Adding this to a small number leaves no bits for its fraction.
const ROUNDER: f32 = (3 << 22) as f32;

/// Coefficients come highest first.
#[inline(always)]
fn polynomial<S: Single, const N: usize>(x: S, coefficients: [f32; N]) -> S {
    let mut sum = S::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, S::splat(coefficient));
    }
    sum
}

/// `[n, y]` with `exp(x) = 2^n (1 + y)`, for a whole `n`.
#[inline(always)]
fn exp_parts<S: Single>(x: S) -> [S; 2] {
    let n = x.mul_add(S::splat(LOG2_E), S::splat(ROUNDER)).sub(S::splat(ROUNDER));
    let r = n.mul_add(S::splat(-LN_2_LOW), n.mul_add(S::splat(-LN_2_HIGH), x));
    // Two short chains of steps, which overlap, end sooner than one long one.
    let (square, high) =
        (r.mul(r), polynomial(r, [1.987_569_1e-4, 1.398_199_9e-3, 8.333_452e-3, 4.166_579_6e-2]));
    [n, high.mul_add(square, polynomial(r, [0.166_666_66, 0.5])).mul_add(square, r)]
}

#[inline(always)]
pub fn exp<S: Single>(x: S) -> S {
    // At these bounds the result has already rounded to zero or overflowed.
    let [n, y] = exp_parts(x.clamp(-104.0, 89.0));
    y.add(S::splat(1.0)).scale(n)
}

/// `exp(x) + term`, for a term near ±1 and an `x` from -87 to 88, where `2^n` is normal.
#[inline(always)]
fn exp_plus<S: Single>(x: S, term: f32) -> S {
    let [n, y] = exp_parts(x);
    let power = S::splat(1.0).scale_down(n);
    y.mul_add(power, power.add(S::splat(term)))
}

/// [`exp`] in fewer steps, for no positive number. A small result is less precise.
#[inline(always)]
pub fn exp_of_negative<S: Single>(x: S) -> S {
    let (power, low) = (x.mul(S::splat(LOG2_E)), S::splat(-127.0));
    let power = power.if_less(low, low, power);
    let n = power.round();
    let series =
        [1.535_336_2e-4, 1.339_887_4e-3, 9.618_437e-3, 5.550_332_5e-2, 0.240_226_48, LN_2, 1.0];
    polynomial(power.sub(n), series).scale_down(n)
}

#[inline(always)]
pub fn log<S: Single>(x: S) -> S {
    let (one, root) = (S::splat(1.0), S::splat(SQRT_2));
    let (mantissa, exponent) = x.split();
    let exponent = mantissa.if_less(root, exponent, exponent.add(one));
    let f = mantissa.if_less(root, mantissa, mantissa.mul(S::splat(0.5))).sub(one);
    let series = [
        7.037_683_6e-2,
        -0.115_146_1,
        0.116_769_984,
        -0.124_201_41,
        0.142_493_23,
        -0.166_680_57,
        0.200_007_14,
        -0.249_999_94,
        0.333_333_3,
        -0.5,
    ];
    let small = polynomial(f, series).mul_add(f.mul(f), exponent.mul(S::splat(LN_2_LOW)));
    let y = exponent.mul_add(S::splat(LN_2_HIGH), f.add(small));
    let y = x.if_less(S::splat(f32::MIN_POSITIVE), S::splat(f32::NEG_INFINITY), y);
    let y = x.if_less(S::zero(), S::splat(f32::NAN), y);
    x.if_less(S::splat(f32::INFINITY), y, x)
}

#[inline(always)]
pub fn expm1<S: Single>(x: S) -> S {
    // Near zero the difference would cancel, and Taylor's series is short.
    let series = const {
        let (mut series, mut power) = ([1.0; 8], 2);
        while power <= 8 {
            series[8 - power] = series[9 - power] / power as f32;
            power += 1;
        }
        series
    };
    x.abs().if_less(S::splat(0.5), polynomial(x, series).mul(x), exp(x).sub(S::splat(1.0)))
}

#[inline(always)]
pub fn log1p<S: Single>(x: S) -> S {
    let one = S::splat(1.0);
    let sum = x.add(one);
    // What rounding took from the sum, times the slope. It is NaN at both ends of the range.
    let lost = x.sub(sum.sub(one)).div(sum);
    sum.if_equal(one, x, log(sum).add(lost.if_nan(S::zero(), lost)))
}

#[inline(always)]
pub fn erf<S: Single>(x: S) -> S {
    let (one, size) = (S::splat(1.0), x.abs());
    // A fit of `erf(x) / x` to the square, up to 1.
    let series = [
        7.882_497_4e-5,
        -8.018_855e-4,
        5.189_312e-3,
        -2.685_432_9e-2,
        0.112_835_97,
        -0.376_126_26,
        FRAC_2_SQRT_PI,
    ];
    let near = polynomial(x.mul(x), series).mul(x);
    // A fit of `log(1 - erf(x))` to `x - 1`, from 1 to 4. Beyond that it keeps falling.
    let series =
        [-1.150_440_7e-3, 9.026_053e-3, -4.102_594_8e-2, -0.843_226_97, -2.638_958_5, -1.849_605_6];
    let far = one.sub(exp_of_negative(polynomial(size.sub(one), series)));
    size.if_less(one, near, x.if_less(S::zero(), far.neg(), far))
}

/// `sin(x + quarters * π / 2)`.
#[inline(always)]
fn turned_sine<S: Single>(x: S, quarters: f32) -> S {
    let rounded = |x: S| x.add(S::splat(ROUNDER)).sub(S::splat(ROUNDER));
    let n = rounded(x.mul(S::splat(FRAC_2_PI)));
    let mut r = x;
    for part in QUARTER_TURN {
        r = n.mul_add(S::splat(-part), r);
    }
    let square = r.mul(r);
    let sine = polynomial(square, [-1.951_529_6e-4, 8.332_161e-3, -0.166_666_55, 1.0]).mul(r);
    let cosine = polynomial(square, [2.443_315_7e-5, -1.388_731_6e-3, 4.166_664_6e-2, -0.5, 1.0]);
    // The quadrant is -1, 0, 1 or 2.
    let n = n.add(S::splat(quarters));
    let quadrant = rounded(n.mul_add(S::splat(0.25), S::splat(-0.125))).mul_add(S::splat(-4.0), n);
    let is_odd = quadrant.abs().sub(S::splat(1.0)).abs();
    let size = is_odd.if_less(S::splat(0.5), cosine, sine);
    quadrant.sub(S::splat(0.5)).abs().if_less(S::splat(1.0), size, size.neg())
}

/// `near` where `x` is small enough for [`turned_sine`], and `exact` of `x` elsewhere.
#[inline(always)]
fn where_reducible<S: Single>(x: S, near: S, exact: fn(f64) -> f64) -> S {
    let limit = S::splat(MAX_ANGLE);
    if limit.if_less(x.abs(), limit, S::zero()).fold(S::add) == 0.0 {
        return near;
    }
    limit.if_less(x.abs(), x.map(|x| exact(x.into()) as f32), near)
}

#[inline(always)]
pub fn sin<S: Single>(x: S) -> S {
    where_reducible(x, turned_sine(x, 0.0), f64::sin)
}

#[inline(always)]
pub fn cos<S: Single>(x: S) -> S {
    where_reducible(x, turned_sine(x, 1.0), f64::cos)
}

#[inline(always)]
pub fn tanh<S: Single>(x: S) -> S {
    // Beyond these bounds the result has rounded to ±1.
    let grown = exp_plus(x.add(x).clamp(-20.0, 20.0), -1.0);
    // A zero keeps its sign.
    x.if_equal(S::zero(), x, grown.div(grown.add(S::splat(2.0))))
}

#[inline(always)]
pub fn sigmoid<S: Single>(x: S) -> S {
    // At the upper bound the result is subnormal, and is flushed.
    S::splat(1.0).div(exp_plus(x.neg().clamp(-87.0, 88.0), 1.0))
}

#[inline(always)]
pub fn gelu<S: Single>(x: S) -> S {
    let slope = polynomial(x.mul(x), [-GELU_CUBIC as f32, -GELU_LINEAR as f32]);
    x.div(S::splat(1.0).add(exp(x.mul(slope))))
}
