//! Composites that need one axis whole: softmax, layer norm and cross-entropy.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::factors::carrying;
use super::{Applied, Composite, Factors, Real, Rules, Signature, ensure};
use crate::emit::other_axes;
use crate::{Compare, DType, Dim, Kind, Reduction, Type, Unary, Val};

/// `x` less its maximum along `axis`, so that `exp` cannot overflow.
fn shifted(x: Val<'_>, axis: usize) -> Val<'_> {
    x - x.reduce(Reduction::Max, &[axis]).spread(&[axis], x)
}

/// `exp(x)`, scaled to sum to one along `axis`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Softmax {
    /// The axis.
    pub axis: usize,
}

impl Softmax {
    pub(super) fn of(x: Val<'_>, axis: usize) -> Val<'_> {
        x.apply(Self { axis }, &[], x.ty())
    }

    /// The gradient of the operand, from the result `y` and its gradient.
    pub(super) fn backward<'e>(y: Val<'e>, grad: Val<'e>, axis: usize) -> Val<'e> {
        y * (grad - (grad * y).reduce(Reduction::Sum, &[axis]).spread(&[axis], y))
    }
}

impl Rules for Softmax {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        types.same_shape_along(self.axis)?;
        types.of_kind(&[Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(self.axis))
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        Some(Self::backward(applied.result, applied.grad, self.axis))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        5 * types.result.elements() as u64
    }
}

impl Composite for Softmax {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let weights = shifted(operands[0], self.axis).unary(Unary::Exp);
        weights * (1.0 / weights.reduce(Reduction::Sum, &[self.axis])).spread(&[self.axis], weights)
    }
}

impl fmt::Display for Softmax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "softmax[{}]", self.axis)
    }
}

/// `(x - mean) / sqrt(variance + epsilon)` along `axis`, with the biased variance.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerNorm {
    /// The axis.
    pub axis: usize,
    /// Added to the variance.
    pub epsilon: Real,
}

impl LayerNorm {
    /// Without the axis.
    fn mean<'e>(&self, x: Val<'e>) -> Val<'e> {
        x.reduce(Reduction::Sum, &[self.axis]) / x.len(self.axis)
    }

    /// `x` less its mean, and the factor that gives it unit variance.
    fn centred<'e>(&self, x: Val<'e>) -> (Val<'e>, Val<'e>) {
        let centred = x - self.mean(x).spread(&[self.axis], x);
        let variance = self.mean(centred * centred);
        (centred, (1.0 / (variance + self.epsilon.0).unary(Unary::Sqrt)).spread(&[self.axis], x))
    }
}

impl Rules for LayerNorm {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        ensure!((0.0..f64::INFINITY).contains(&self.epsilon.0), "epsilon is {}", self.epsilon.0);
        types.same_shape_along(self.axis)?;
        types.of_kind(&[Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(self.axis))
    }

    /// Devices that split the axis run its decomposition, and so reduce their statistics.
    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.factors(types);
        factors.add(Some(self.axis), &[(0, self.axis)], &[]);
        factors
    }

    // Normalising again costs less than storing the result, and needs only `x` to be kept.
    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let (centred, scale) = self.centred(applied.operands[0]);
        let (y, grad) = (centred * scale, applied.grad);
        let mean = |x: Val<'e>| self.mean(x).spread(&[self.axis], x);
        Some((grad - mean(grad) - y * mean(grad * y)) * scale)
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        5 * types.result.elements() as u64
    }
}

impl Composite for LayerNorm {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let (centred, scale) = self.centred(operands[0]);
        centred * scale
    }
}

impl fmt::Display for LayerNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer_norm[{}] epsilon {:?}", self.axis, self.epsilon.0)
    }
}

/// `(logits, labels)` to `-log softmax(logits)[label]`. The labels and the result lack `axis`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CrossEntropy {
    /// The axis of the classes.
    pub axis: usize,
}

impl CrossEntropy {
    fn one_hot<'e>(&self, logits: Val<'e>, labels: Val<'e>) -> Val<'e> {
        let labels = labels.cast(DType::I64).spread(&[self.axis], logits);
        logits.positions(self.axis).compare(Compare::Eq, labels)
    }
}

impl Rules for CrossEntropy {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [logits, labels] = types.exactly()?;
        ensure!(labels.dtype.kind() == Kind::Int, "labels must be integers, not {}", labels.dtype);
        let rank = types.result.rank();
        ensure!(
            logits.rank() == rank + 1 && labels.rank() == rank && self.axis <= rank,
            "the ranks do not fit"
        );
        types.same_dtype(&[logits])?;
        types.of_kind(&[Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = Factors::aligned(types, Some(self.axis));
        factors.result = carrying(other_axes(types.operands[0].rank(), &[self.axis]));
        factors.operands[1] = factors.result.clone();
        factors
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let &[logits, labels] = applied.operands else { return None };
        let target = self.one_hot(logits, labels).cast(logits.ty().dtype);
        Some((Softmax::of(logits, self.axis) - target) * applied.grad.spread(&[self.axis], logits))
    }

    fn indices(&self, types: &Signature<'_>) -> Option<(usize, Dim)> {
        Some((1, types.operands[0].dims[self.axis]))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        5 * types.operands[0].elements() as u64
    }
}

impl Composite for CrossEntropy {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let logits = shifted(operands[0], self.axis);
        let sum = |x: Val<'e>| x.reduce(Reduction::Sum, &[self.axis]);
        let picked = sum(logits.masked(self.one_hot(logits, operands[1])));
        sum(logits.unary(Unary::Exp)).unary(Unary::Log) - picked
    }
}

impl fmt::Display for CrossEntropy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cross_entropy[{}]", self.axis)
    }
}
