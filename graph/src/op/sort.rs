//! Sorting, and the greatest elements.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Composite, Factors, Gather, Meaning, Rules, ScatterAdd, Signature, ensure};
use crate::builder::OpBuilder;
use crate::{Axis, Binary, Compare, DType, Dim, Op, Scalar, Tensor, Type, Unary, Val};

/// The first elements along the last axis once it is sorted, and their positions.
/// NaN is greater than all else, and equal elements keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TopK {
    /// How many, if not all.
    pub k: Option<usize>,
    /// Whether the greatest comes first.
    pub descending: bool,
    /// Whether this is the second result, the positions.
    pub positions: bool,
}

impl Rules for TopK {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let ([x], result) = (types.exactly()?, types.result);
        ensure!(x.rank() == result.rank() && x.rank() > 0, "the ranks do not fit");
        let (all, kept) = (x.dims[x.rank() - 1], result.dims[x.rank() - 1]);
        let k = self.k.unwrap_or(all.len);
        ensure!(k <= all.len, "k is {k}, but there are only {}", all.len);
        ensure!(kept.agrees(Dim { len: k, ..kept }), "the result differs in length");
        let dtype = if self.positions { DType::I64 } else { x.dtype };
        ensure!(result.dtype == dtype, "the result must be {dtype}");
        Ok(())
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(types.result.rank() - 1))
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let (x, ty) = (applied.operands[0], applied.result.ty().with_dtype(DType::I64));
        let scatter = ScatterAdd { batch: ty.rank() - 1, start: 0 };
        let positions = x.apply(Self { positions: true, ..*self }, &[], ty);
        Some(applied.grad.apply(scatter, &[positions], x.ty()))
    }

    fn meaning(&self) -> Meaning<'_> {
        Meaning::Composite(self)
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        let x = types.operands[0];
        x.elements() as u64 * u64::from(x.dims[x.rank() - 1].len.max(2).ilog2().pow(2))
    }

    fn results(&self) -> Vec<Op> {
        [false, true].map(|positions| Self { positions, ..*self }.into()).into()
    }
}

impl TopK {
    /// Where `a` belongs before `b` by its value.
    fn precedes<'e>(self, a: Val<'e>, b: Val<'e>) -> Val<'e> {
        let (less, greater) = if self.descending { (b, a) } else { (a, b) };
        let not_less = greater.compare(Compare::Le, less).unary(Unary::Not);
        not_less.binary(Binary::Min, less.compare(Compare::Eq, less))
    }

    /// One layer of a sorting network: of each element and its `partner`, the one that belongs
    /// first gets the lower place. A partner beyond the end changes nothing.
    fn exchange<'e>(self, own: [Val<'e>; 2], partner: Val<'e>) -> [Val<'e>; 2] {
        let ([value, position], ty) = (own, own[0].ty());
        let last = ty.rank() - 1;
        let (place, partner) = (value.positions(last), partner.broadcast(vec![last], &ty.dims));
        let other = own.map(|x| x.apply(Gather { batch: last, start: 0 }, &[partner], x.ty()));
        let wins_tie = self.precedes(other[0], value).unary(Unary::Not);
        let wins_tie = wins_tie.binary(Binary::Min, position.compare(Compare::Lt, other[1]));
        let is_first = self.precedes(value, other[0]).binary(Binary::Max, wins_tie);
        let is_alone = place.fill(ty.dims[last].len as f64).compare(Compare::Le, partner);
        let stays = is_first.compare(Compare::Eq, place.compare(Compare::Lt, partner));
        [0, 1].map(|which| stays.binary(Binary::Max, is_alone).select(own[which], other[which]))
    }
}

impl Composite for TopK {
    /// Batcher's bitonic sort. Each merge mirrors its second half, so any length works.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let (x, last) = (operands[0], result.rank() - 1);
        let all = x.ty().dims[last];
        let place = x.emitter.full(&Type { dtype: DType::I64, dims: vec![all] }, Scalar::Int(0));
        let place = place.positions(0);
        let within = |size: usize| place.binary(Binary::Rem, place.fill(size as f64));
        let mut sorted = [x, x.positions(last)];
        for merge in 0..all.len.next_power_of_two().ilog2() {
            let size = 2 << merge;
            sorted = self.exchange(sorted, place + (size - 1) as f64 - within(size) * 2.0);
            for distance in (0..merge).rev().map(|power| 1 << power) {
                let upper = within(2 * distance) - within(distance);
                sorted = self.exchange(sorted, place + distance as f64 - upper * 2.0);
            }
        }
        sorted[usize::from(self.positions)].slice(last, 0..result.dims[last].len)
    }
}

impl fmt::Display for TopK {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.descending { "descending" } else { "ascending" };
        write!(f, "top_k {order}{}", if self.positions { " positions" } else { "" })
    }
}

impl<'g> Tensor<'g> {
    /// The `k` greatest elements along `axis`, greatest first, and their positions as i64. The axis
    /// keeps its name. NaN is greater than all else, and of equal elements the earlier comes first.
    #[track_caller]
    pub fn top_k(self, axis: Axis<'g>, k: usize) -> (Self, Self) {
        self.first_sorted("top_k", axis, Some(k), true)
    }

    /// The elements in ascending order along `axis`, and their positions as i64. NaNs come last,
    /// and equal elements keep their order.
    #[track_caller]
    pub fn sort(self, axis: Axis<'g>) -> (Self, Self) {
        self.first_sorted("sort", axis, None, false)
    }

    /// [`sort`](Self::sort) in descending order, with NaNs first.
    #[track_caller]
    pub fn sort_descending(self, axis: Axis<'g>) -> (Self, Self) {
        self.first_sorted("sort", axis, None, true)
    }

    #[track_caller]
    fn first_sorted(
        self,
        name: &str,
        axis: Axis<'g>,
        k: Option<usize>,
        descending: bool,
    ) -> (Self, Self) {
        let kept = k.map_or(axis.as_in(self), |k| self.graph().axis(&axis.name(), k));
        let result = |positions, dtype| {
            let op = TopK { k, descending, positions };
            move |builder: &OpBuilder<'g>| builder.along_last(op, self, axis, kept, dtype)
        };
        let values = self.graph().build(name, result(false, self.dtype()));
        (values, self.graph().build(&format!("{name}.positions"), result(true, DType::I64)))
    }
}
