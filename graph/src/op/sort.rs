//! Sorting, and the greatest elements.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Composite, Factors, Rules, ScatterAdd, Signature, ensure};
use crate::builder::OpBuilder;
use crate::{Axis, DType, Dim, Op, Reduction, Tensor, Type, Val};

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
        !greater.le(less) & !less.is_nan()
    }

    /// One layer of a sorting network: of each element and its `partner`, the one that belongs
    /// first gets the lower place. A partner beyond the end changes nothing.
    fn exchange<'e>(self, own: [Val<'e>; 2], partner: Val<'e>) -> [Val<'e>; 2] {
        let ([value, position], last) = (own, own[0].rank() - 1);
        let (place, partner) = (value.positions(last), partner.broadcast(&[last], &value.dims()));
        let other = own.map(|x| x.gather(last, partner));
        let wins_tie = !self.precedes(other[0], value) & position.lt(other[1]);
        let is_first = self.precedes(value, other[0]) | wins_tie;
        let stays = is_first.eq(place.lt(partner)) | partner.ge(value.len(last));
        [0, 1].map(|which| stays.select(own[which], other[which]))
    }

    /// The positions of the first `k`, found one after another.
    fn by_reductions<'e>(self, x: Val<'e>, k: usize) -> Val<'e> {
        let (last, is_nan) = (x.rank() - 1, x.is_nan());
        let (place, len) = (x.positions(last), x.len(last));
        let which = if self.descending { Reduction::Max } else { Reduction::Min };
        let (mut is_left, mut found) = (is_nan.fill(1), Vec::new());
        for _ in 0..k {
            let keys = (is_left & !is_nan).select(x, x.fill(which.identity(x.dtype())));
            let is_best = x.eq(keys.reduce(which, &[last]).spread(&[last], x));
            // NaNs come before the best number or after it, and any other number after both.
            let nan_rank = if self.descending { place } else { place + 2 * len };
            let rank = is_nan.select(nan_rank, is_best.select(place + len, place + 3 * len));
            let first = is_left.select(rank, place + 4 * len).reduce(Reduction::Min, &[last]);
            let first = first.remainder(len);
            is_left = is_left & place.ne(first.spread(&[last], x));
            found.push(first.broadcast(&Vec::from_iter(0..last), &x.ty().with_len(last, 1).dims));
        }
        x.emitter.concat(&found, last)
    }

    /// Batcher's bitonic sort. Each merge mirrors its second half, so any length works.
    fn by_network<'e>(self, x: Val<'e>) -> [Val<'e>; 2] {
        let last = x.rank() - 1;
        let place = x.emitter.iota(x.dims()[last]);
        let mut sorted = [x, x.positions(last)];
        for merge in 0..x.len(last).next_power_of_two().ilog2() {
            let size: usize = 2 << merge;
            sorted = self.exchange(sorted, place + (size - 1) - place.remainder(size) * 2);
            for distance in (0..merge).rev().map(|power| 1usize << power) {
                let upper = place.remainder(2 * distance) - place.remainder(distance);
                sorted = self.exchange(sorted, place + distance - upper * 2);
            }
        }
        sorted
    }
}

impl Composite for TopK {
    /// By whichever takes fewer passes over the operand.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let (x, last) = (operands[0], result.rank() - 1);
        let (k, merges) = (result.dims[last].len, x.len(last).next_power_of_two().ilog2());
        if !(1..=(merges * (merges + 1) / 2) as usize / 2).contains(&k) {
            return self.by_network(x)[usize::from(self.positions)].slice(last, 0..k);
        }
        let positions = self.by_reductions(x, k);
        if self.positions { positions } else { x.gather(last, positions) }
    }
}

impl fmt::Display for TopK {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.descending { "descending" } else { "ascending" };
        write!(f, "top_k {order}{}", if self.positions { " positions" } else { "" })
    }
}

impl Val<'_> {
    /// The first `k` elements along `axis` once it is sorted, and their positions.
    pub fn top_k(self, axis: usize, k: usize, descending: bool) -> [Self; 2] {
        let last = self.rank() - 1;
        let x = self.move_axis(axis, last);
        [(false, x.dtype()), (true, DType::I64)].map(|(positions, dtype)| {
            let ty = x.ty().with_len(last, k).with_dtype(dtype);
            x.apply(TopK { k: Some(k), descending, positions }, &[], ty).move_axis(last, axis)
        })
    }
}

/// Sorting.
///
/// ```
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let n = g.axis("n", 3);
/// let x = g.constant(&[5f32, 9., 7.], n);
/// let (greatest, positions) = x.top_k(n, 2);
/// assert_eq!((values(greatest), values(positions)), (vec![9., 7.], vec![1., 2.]));
/// assert_eq!(values(x.sort(n).0), [5., 7., 9.]);
/// assert_eq!(values(x.sort_descending(n).1), [1., 2., 0.]);
/// ```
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
            move |builder: &OpBuilder<'g>| match k.zip(axis.as_in(self).len()) {
                Some((k, len)) if k > len => {
                    Err(builder.mistake(format!("k is {k}, but axis \"{axis}\" has length {len}")))
                }
                _ => builder.along_last(op, self, axis, kept, dtype),
            }
        };
        let values = self.graph().build(name, result(false, self.dtype()));
        (values, self.graph().build(&format!("{name}.positions"), result(true, DType::I64)))
    }
}
