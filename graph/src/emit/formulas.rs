//! Functions that have no op of their own, written so that they and their gradients stay finite.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, TAU};

use super::Val;
use super::math::Operand;
use crate::{Binary, DType, Dim, Elementwise, Reduction, Scalar};

/// The most work that goes into finding out whether a mask hides nothing.
const MASK_WORK: u64 = 1 << 14;

impl<'e> Val<'e> {
    /// Its values, with the gradient of the finite value `other`.
    pub fn with_gradient_of(self, other: Self) -> Self {
        self.detach() + (other - other.detach())
    }

    /// The `p`-th root of a sum of powers. As in PyTorch, a norm of zero has no gradient.
    pub fn root(self, p: f64) -> Self {
        let (is_zero, root) =
            (self.eq(0), |x: Self| if p == 2.0 { x.sqrt() } else { x.pow(1.0 / p) });
        is_zero.select(self.like(0), root(is_zero.select(self.like(1), self)))
    }

    /// The remainder that has the sign of the divisor.
    pub fn modulo(self, divisor: impl Operand<'e>) -> Self {
        let (divisor, rest) = (divisor.beside(self), self.remainder(divisor));
        (rest.ne(0) & rest.lt(0).ne(divisor.lt(0))).select(rest + divisor, rest)
    }

    /// `&`. Masks are often joined with one that hides nothing, which would only add to their axes.
    pub fn and_mask(self, other: Self) -> Self {
        let is_all_true = |x: Self| {
            let known = x.known_base(MASK_WORK).filter(|_| self.dtype() == other.dtype());
            known.is_some_and(|known| known.scalars().all(|element| element == Scalar::Bool(true)))
        };
        match [(self, other), (other, self)].into_iter().find(|&(x, _)| is_all_true(x)) {
            Some((_, x)) => x.expand(&x.emitter.broadcast_dims([self.dims(), other.dims()])),
            None => self & other,
        }
    }

    /// `pow` for any two dtypes. Squares and cubes are products.
    pub fn power(self, exponent: Self) -> Self {
        let dims = self.emitter.broadcast_dims([self.dims(), exponent.dims()]);
        let in_doubles = || self.cast(DType::F64).pow(exponent.cast(DType::F64)).cast(self.dtype());
        match exponent.number() {
            Some(2.0) => (self * self).expand(&dims),
            Some(3.0) => (self * self * self).expand(&dims),
            _ if self.is_float() => self.pow(exponent.cast(self.dtype())),
            _ if exponent.is_float() => in_doubles(),
            _ => {
                // By squaring, which is exact. A higher power overflows unless the base is -1, 0 or 1.
                let exponent = exponent.cast(DType::I64);
                let (mut square, mut product) = (self, self.like(1));
                for bit in 0..6 {
                    let is_set = exponent.binary(Binary::BitAnd, 1 << bit).ne(0);
                    product = is_set.select(product * square, product);
                    square = square * square;
                }
                (exponent.ge(0) & exponent.lt(64)).select(product, in_doubles())
            }
        }
    }

    /// Two equal operands share the gradient.
    pub fn extreme_of_two(self, op: Binary, other: Self) -> Self {
        self.eq(other).select(self * 0.5 + other * 0.5, self.binary(op, other))
    }

    pub fn ceil(self) -> Self {
        -(-self).floor()
    }

    pub fn tan(self) -> Self {
        self.sin() / self.cos()
    }

    pub fn asin(self) -> Self {
        (self / ((1.0 - self) * (1.0 + self)).sqrt()).atan()
    }

    pub fn acos(self) -> Self {
        2.0 * ((1.0 - self) / (1.0 + self)).sqrt().atan()
    }

    pub fn sinh(self) -> Self {
        (self.expm1() - (-self).expm1()) * 0.5
    }

    pub fn cosh(self) -> Self {
        (self - LN_2).exp() + (-self - LN_2).exp()
    }

    pub fn acosh(self) -> Self {
        (self - 1.0 + (self - 1.0).sqrt() * (self + 1.0).sqrt()).log1p()
    }

    pub fn atanh(self) -> Self {
        (self.log1p() - (-self).log1p()) * 0.5
    }

    /// The exact form, by the error function.
    pub fn gelu(self) -> Self {
        self * 0.5 * ((self * FRAC_1_SQRT_2).erf() + 1.0)
    }

    pub fn asinh(self) -> Self {
        let sign = self.lt(0).select(self.like(-1), 1);
        // The square of a large value would overflow, and the ones no longer matter.
        let (large, near) = ((self * sign).max(1e9), (self * sign).min(1e9));
        let of_near = (near + near * near / (1.0 + (1.0 + near * near).sqrt())).log1p();
        sign * large.gt(1e9).select(large.log() + LN_2, of_near)
    }

    pub fn elu(self, alpha: f64) -> Self {
        // The inner select keeps an overflow in the unused branch out of the gradient.
        self.gt(0).select(self, self.gt(0).select(self.like(0), self).expm1() * alpha)
    }

    pub fn softplus(self) -> Self {
        self.gt(0).select(self, 0) + self.gt(0).select(-self, self).exp().log1p()
    }

    pub fn log_add_exp(self, other: Self) -> Self {
        let unequal = self.max(other) + (-(self - other).abs()).exp().log1p();
        self.eq(other).select(self + LN_2, unequal)
    }

    pub fn log_sum_exp(self, axes: &[usize]) -> Self {
        let maximum = self.reduce_keepdims(Reduction::Max, axes);
        let shift = maximum.abs().lt(f64::INFINITY).select(maximum, 0);
        (self - shift).exp().sum(axes).log() + shift
    }

    pub fn log_softmax(self, axis: usize) -> Self {
        let shifted = self - self.reduce_keepdims(Reduction::Max, &[axis]);
        shifted - shifted.exp().sum(&[axis]).log()
    }

    /// Zeros where softmax gives NaNs, as for a query that sees no key. None gets into the gradient.
    pub fn safe_softmax(self, axis: usize) -> Self {
        let is_finite = self.reduce_keepdims(Reduction::Max, &[axis]).abs().lt(f64::INFINITY);
        is_finite.select(is_finite.select(self, 0).softmax(axis), 0)
    }

    /// The mean and the biased variance.
    pub fn moments(self, axes: &[usize]) -> (Self, Self) {
        let mean = self.mean(axes);
        (mean, ((self - mean) * (self - mean)).mean(axes))
    }

    /// Normalises `[batch, channel, ..]` over each of `groups` of channels, and leaves those apart.
    pub fn group_norm(self, groups: usize, epsilon: f64) -> Self {
        let grouped = self.split(1, groups);
        let (mean, variance) = grouped.moments(&Vec::from_iter(2..grouped.rank()));
        (grouped - mean) * (1.0 / (variance + epsilon).sqrt())
    }

    /// Each element's row-major position.
    pub fn flat_positions(self) -> Self {
        let next = |position: Self, axis| position * self.len(axis) + self.positions(axis);
        (0..self.rank()).fold(self.emitter.scalar(DType::I64, 0), next)
    }

    /// Floats drawn uniformly from `[0, 1)` with this i64 as the key.
    pub fn uniform(self, dtype: DType, dims: &[Dim]) -> Self {
        let keys = self.expand(dims);
        keys.elementwise(Elementwise::Random, &[keys.flat_positions()], dtype.widened())
    }

    /// Normal draws from these uniform ones and `other`, by the Box-Muller transform.
    pub fn normal(self, other: Self) -> Self {
        ((-self).log1p() * -2.0).sqrt() * (other * TAU).cos()
    }

    /// Multiplies one half by the other until one element is left.
    pub fn prod(mut self, axis: usize) -> Self {
        while self.len(axis) != 1 {
            let half = self.len(axis).div_ceil(2).max(1);
            let even = self.pad(axis, [0, 2 * half - self.len(axis)], 1);
            let (first, second) = (even.slice(axis, 0..half), even.slice(axis, half..2 * half));
            self = if self.dtype() == DType::Bool { first & second } else { first * second };
        }
        self
    }

    /// The running results of an associative `op`. Each round doubles how far they reach (Hillis
    /// and Steele).
    pub fn scan(self, axis: usize, reverse: bool, op: fn(Self, Self) -> Self) -> Self {
        let len = self.len(axis);
        let reaches = (0..usize::BITS).map(|round| 1 << round).take_while(|&reach| reach < len);
        reaches.fold(self, |x, reach| {
            let paired = op(x.slice(axis, 0..len - reach), x.slice(axis, reach..len));
            match reverse {
                true => x.emitter.concat(&[paired, x.slice(axis, len - reach..len)], axis),
                false => x.emitter.concat(&[x.slice(axis, 0..reach), paired], axis),
            }
        })
    }

    /// The position of the first or the last extreme. A NaN is one.
    pub fn arg_extreme(self, which: Reduction, axis: usize, last: bool) -> Self {
        (self.eq(self.reduce_keepdims(which, &[axis])) | self.is_nan()).find(axis, last)
    }

    /// The extreme along `axis`, all of whose gradient goes to the first element that has it.
    pub fn first_extreme(self, which: Reduction, axis: usize) -> Self {
        let is_first = self.positions(axis).eq(self.arg_extreme(which, axis, false));
        is_first.select(self, which.identity(self.dtype())).reduce_keepdims(which, &[axis])
    }
}
