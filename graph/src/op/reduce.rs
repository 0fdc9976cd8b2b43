//! Sums, maxima and minima along axes.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::factors::carrying;
use super::{Applied, Factors, Primitive, Rules, Signature, are_distinct, ensure, pick};
use crate::emit::other_axes;
use crate::{Array, Compare, Reduction, Type, Val, for_each_index};

/// Combines the elements along `axes`, which the result lacks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reduce {
    /// How they combine.
    pub reduction: Reduction,
    /// In ascending order; at least one.
    pub axes: Vec<usize>,
}

impl Rules for Reduce {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x] = types.exactly()?;
        let valid =
            !self.axes.is_empty() && self.axes.is_sorted() && are_distinct(&self.axes, x.rank());
        ensure!(
            valid && types.result.rank() + self.axes.len() == x.rank(),
            "bad axes {:?}",
            self.axes
        );
        ensure!(
            self.reduction.binary().accepts(x.dtype.kind()),
            "it is not defined on {}",
            x.dtype
        );
        types.same_dtype(&[x])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let rank = types.operands[0].rank();
        let result = carrying(other_axes(rank, &self.axes));
        Factors { reduction: self.reduction, ..Factors::new(vec![carrying(0..rank)], result) }
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let (x, axes) = (applied.operands[0], &self.axes);
        if self.reduction == Reduction::Sum {
            return Some(applied.grad.spread(axes, x));
        }
        // Ties share equally: "the first" would depend on the order of the shards.
        let wins = x.compare(Compare::Eq, applied.result.spread(axes, x));
        let winners = wins.cast(x.ty().dtype).reduce(Reduction::Sum, axes);
        Some((applied.grad / winners).spread(axes, x).masked(wins))
    }

    fn is_additive(&self) -> bool {
        self.reduction == Reduction::Sum
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        types.operands[0].elements() as u64
    }
}

impl Primitive for Reduce {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let x = operands[0];
        let mut at = vec![0; x.shape().len()];
        let kept: Vec<_> = other_axes(at.len(), &self.axes).collect();
        Array::from_fn(result.dtype, result.shape(), |outer| {
            kept.iter().zip(outer).for_each(|(&axis, &i)| at[axis] = i);
            let mut total = self.reduction.identity(result.dtype);
            for_each_index(&pick(x.shape(), &self.axes), |inner| {
                self.axes.iter().zip(inner).for_each(|(&axis, &i)| at[axis] = i);
                total = self.reduction.binary().eval(total, x.get(&at));
            });
            total
        })
    }
}

impl fmt::Display for Reduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "reduce_{}{:?}", self.reduction, self.axes)
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
