//! Contraction.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::factors::carrying;
use super::{Applied, Factors, Primitive, Rules, Signature, are_distinct, ensure, pick};
use crate::{Array, Binary, Kind, Reduction, Type, Val, for_each_index};

/// An einsum of two tensors. Axis `i` of the result is factor `i`, and later factors are summed.
/// Each factor is on at least two of the three tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dot {
    /// The factor of each axis of the left operand.
    pub lhs: Vec<usize>,
    /// The factor of each axis of the right operand.
    pub rhs: Vec<usize>,
}

impl Dot {
    /// The einsum whose three tensors carry these factors, numbered in any way.
    pub fn new<F: PartialEq>(lhs: &[F], rhs: &[F], result: &[F]) -> Self {
        let summed = lhs.iter().filter(|factor| !result.contains(factor));
        let order: Vec<_> = result.iter().chain(summed).collect();
        let number =
            |factor| order.iter().position(|&other| other == factor).unwrap_or(order.len());
        Self { lhs: lhs.iter().map(number).collect(), rhs: rhs.iter().map(number).collect() }
    }

    /// `[batch.., m, k]` times `[batch.., k, n]`, which is the one form that kernels get.
    pub fn matmul(batch: usize) -> Self {
        let [m, n, k] = [batch, batch + 1, batch + 2];
        Self { lhs: (0..batch).chain([m, k]).collect(), rhs: (0..batch).chain([k, n]).collect() }
    }

    fn factor_count(&self) -> usize {
        self.lhs.iter().chain(&self.rhs).max().map_or(0, |last| last.saturating_add(1))
    }

    fn lengths(&self, lhs: &[usize], rhs: &[usize]) -> Vec<usize> {
        let mut lengths = vec![0; self.factor_count()];
        let axes = self.lhs.iter().zip(lhs).chain(self.rhs.iter().zip(rhs));
        axes.for_each(|(&factor, &len)| lengths[factor] = len);
        lengths
    }
}

impl Rules for Dot {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [lhs, rhs] = types.exactly()?;
        let (count, rank) = (self.factor_count(), types.result.rank());
        let fits = |factors: &[usize], ty: &Type| {
            factors.len() == ty.rank() && are_distinct(factors, count)
        };
        let tensors = |factor: &usize| {
            [self.lhs.contains(factor), self.rhs.contains(factor), *factor < rank]
                .into_iter()
                .filter(|&on| on)
                .count()
        };
        let paired = (0..count.max(rank)).all(|factor| tensors(&factor) >= 2);
        ensure!(fits(&self.lhs, lhs) && fits(&self.rhs, rhs) && paired, "the axes do not pair up");
        types.same_dtype(&[lhs, rhs])?;
        types.of_kind(&[Kind::Int, Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let operands = [&self.lhs, &self.rhs].map(|factors| carrying(factors.iter().copied()));
        Factors::new(operands.into(), carrying(0..types.result.rank()))
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let &Applied { operands: &[lhs, rhs], grad, .. } = applied else { return None };
        let result: Vec<_> = (0..grad.ty().rank()).collect();
        Some(match operand {
            0 => grad.apply(Self::new(&result, &self.rhs, &self.lhs), &[rhs], lhs.ty()),
            _ => lhs.apply(Self::new(&self.lhs, &result, &self.rhs), &[grad], rhs.ty()),
        })
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        let lengths = self.lengths(&types.operands[0].shape(), &types.operands[1].shape());
        lengths.iter().fold(2, |flops: u64, &len| flops.saturating_mul(len as u64))
    }

    fn accumulates(&self) -> bool {
        true
    }
}

impl Primitive for Dot {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let (lhs, rhs) = (operands[0], operands[1]);
        let lengths = self.lengths(lhs.shape(), rhs.shape());
        Array::from_fn(result.dtype, result.shape(), |outer| {
            let mut total = Reduction::Sum.identity(result.dtype);
            for_each_index(&lengths[outer.len()..], |inner| {
                let at = [outer, inner].concat();
                let (a, b) = (lhs.get(&pick(&at, &self.lhs)), rhs.get(&pick(&at, &self.rhs)));
                total = Binary::Add.eval(total, Binary::Mul.eval(a, b));
            });
            total
        })
    }
}

impl fmt::Display for Dot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dot{:?}{:?}", self.lhs, self.rhs)
    }
}
