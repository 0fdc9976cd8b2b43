//! Contraction.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::factors::carrying;
use super::{Applied, Factors, Primitive, Rules, Signature, are_distinct, centred, ensure};
use crate::{Array, Binary, Kind, Op, Reduction, Type, Val, for_each_index};

/// An einsum of two tensors. Axis `i` of the result is factor `i`, and later factors are summed.
/// Each factor is on at least two of the three tensors. It may have
/// [zero points](crate::Op::zero_points).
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
        let [lhs, rhs] = types.multiplicands()?;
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
        Factors::of_product(types, operands, carrying(0..types.result.rank()))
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

    fn multiplicands(&self) -> usize {
        2
    }

    fn plainer<'e>(&self, operands: &[Val<'e>]) -> Option<(Op, Vec<Val<'e>>)> {
        (operands.len() > 2).then(|| (self.clone().into(), centred(operands).into()))
    }

    fn bias_axes(&self) -> Option<usize> {
        Some(1)
    }
}

impl Primitive for Dot {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let lengths = self.lengths(operands[0].shape(), operands[1].shape());
        let [(lhs, lhs_terms), (rhs, rhs_terms)] =
            [(0, &self.lhs), (1, &self.rhs)].map(|(side, factors)| {
                let (operand, zero) = (operands[side], operands.get(2 + side));
                let zero = zero.and_then(|zero| zero.scalars().next());
                let centred = |x| zero.map_or(x, |zero| Binary::Sub.eval(x, zero));
                // Where each term of a sum lies, counted from the first.
                let (mut terms, outer) = (Vec::new(), vec![0; result.rank()]);
                for_each_index(&lengths[outer.len()..], |inner| {
                    terms.push(position(operand, factors, &[&outer, inner].concat()))
                });
                (Vec::from_iter(operand.scalars().map(centred)), terms)
            });
        Array::from_fn(result.dtype, result.shape(), |outer| {
            let lhs_first = position(operands[0], &self.lhs, outer);
            let rhs_first = position(operands[1], &self.rhs, outer);
            let terms = lhs_terms.iter().zip(&rhs_terms);
            terms.fold(Reduction::Sum.identity(result.dtype), |total, (a, b)| {
                Binary::Add.eval(total, Binary::Mul.eval(lhs[lhs_first + a], rhs[rhs_first + b]))
            })
        })
    }
}

/// The row-major position in `operand` at which the first factors are `index` and the rest zero.
fn position(operand: &Array, factors: &[usize], index: &[usize]) -> usize {
    let axes = factors.iter().zip(operand.shape());
    axes.fold(0, |position, (&factor, len)| position * len + index.get(factor).unwrap_or(&0))
}

impl fmt::Display for Dot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dot{:?}{:?}", self.lhs, self.rhs)
    }
}
