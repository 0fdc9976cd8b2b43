//! Ops that move elements without computing.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::factors::{carrying, gcd};
use super::{
    Applied, Factors, Part, Primitive, Rules, Signature, are_distinct, ensure, pick, within,
};
use crate::emit::other_axes;
use crate::{Array, Reduction, Scalar, Type, Val};

/// The operand itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Identity {
    /// A node of its own and nothing more.
    Copy,
    /// No gradient passes.
    Detach,
    /// Placed otherwise than its operand.
    #[serde(skip)]
    Transfer,
}

impl Rules for Identity {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x] = types.exactly()?;
        ensure!(x.rank() == types.result.rank(), "the ranks differ");
        types.same_dtype(&[x])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, None)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        (*self != Self::Detach).then_some(applied.grad)
    }
}

impl Primitive for Identity {
    fn evaluate(&self, operands: &[&Array], _: &Type) -> Array {
        operands[0].clone()
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Reorders axes and repeats along new ones. With no new axes it is a transpose.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Broadcast {
    /// Axis `i` of the operand is axis `axes[i]` of the result.
    pub axes: Vec<usize>,
}

impl Rules for Broadcast {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x] = types.exactly()?;
        let valid = self.axes.len() == x.rank() && are_distinct(&self.axes, types.result.rank());
        ensure!(valid, "bad axes {:?}", self.axes);
        types.same_dtype(&[x])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::new(vec![carrying(self.axes.iter().copied())], carrying(0..types.result.rank()))
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let new: Vec<_> = other_axes(applied.grad.ty().rank(), &self.axes).collect();
        let mut back: Vec<_> = (0..self.axes.len()).collect();
        back.sort_by_key(|&axis| self.axes[axis]);
        let summed = applied.grad.reduce(Reduction::Sum, &new);
        Some(summed.broadcast(&back, &applied.operands[0].ty().dims))
    }

    fn is_additive(&self) -> bool {
        true
    }
}

impl Primitive for Broadcast {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        Array::from_fn(result.dtype, result.shape(), |at| operands[0].get(&pick(at, &self.axes)))
    }
}

impl fmt::Display for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "broadcast{:?}", self.axes)
    }
}

/// The same elements in the same row-major order, under other axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reshape {}

impl Rules for Reshape {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x] = types.exactly()?;
        if !x.has_open_axis() && !types.result.has_open_axis() {
            let (from, to) = (x.elements(), types.result.elements());
            ensure!(from == to, "{from} elements cannot become {to}");
        }
        types.same_dtype(&[x])
    }

    /// Wherever both shapes have the same number of elements before an axis, the two axes start
    /// together and share their greatest common divisor as a factor.
    fn factors(&self, types: &Signature<'_>) -> Factors {
        let (from, to) = (types.operands[0].shape(), types.result.shape());
        let (mut operand, mut result) = (vec![None; from.len()], vec![None; to.len()]);
        let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
        if types.result.elements() > 0 {
            for (factor, &len) in from.iter().enumerate() {
                let shares = |&axis: &usize| {
                    let is_shared = gcd(len, to[axis]) > 1 || (len, to[axis]) == (1, 1);
                    is_shared
                        && result[axis].is_none()
                        && before(&to, axis) == before(&from, factor)
                };
                if let Some(axis) = (0..to.len()).find(shares) {
                    (operand[factor], result[axis]) = (Some(factor), Some(factor));
                }
            }
        }
        Factors::new(vec![operand], result)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        Some(applied.grad.apply(Self {}, &[], applied.operands[0].ty()))
    }

    fn is_additive(&self) -> bool {
        true
    }
}

impl Primitive for Reshape {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let mut elements = operands[0].scalars();
        Array::from_fn(result.dtype, result.shape(), |_| elements.next().expect("as many elements"))
    }
}

impl fmt::Display for Reshape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("reshape")
    }
}

fn is_most_of(part: &Type, whole: &Type, axis: usize) -> bool {
    part.dims[axis].len > whole.dims[axis].len / 2
}

/// Consecutive elements along one axis, as many as the result has.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slice {
    /// The axis.
    pub axis: usize,
    /// The first index.
    pub start: usize,
}

impl Rules for Slice {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x] = types.exactly()?;
        ensure!(x.rank() == types.result.rank() && self.axis < x.rank(), "bad axis {}", self.axis);
        let (from, to) = (x.dims[self.axis], types.result.dims[self.axis]);
        let end = self.start.saturating_add(to.len);
        ensure!(
            to.is_open() || end <= from.len,
            "{}..{end} is beyond length {}",
            self.start,
            from.len
        );
        types.same_dtype(&[x])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(self.axis))
    }

    /// A crop keeps most elements on their devices. Any smaller slice is better cut from the whole.
    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.factors(types);
        if is_most_of(types.result, types.operands[0], self.axis) {
            factors.add(Some(self.axis), &[], &[(0, self.axis)]);
        }
        factors
    }

    fn reach(&self, _: &Signature<'_>, _: (usize, usize), part: Range<usize>) -> Range<usize> {
        part.start + self.start..part.end + self.start
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let (whole, grad) = (applied.operands[0].ty(), applied.grad);
        let after = whole.dims[self.axis].len - self.start - grad.ty().dims[self.axis].len;
        let padded = grad.pad(self.axis, [self.start, after], Scalar::Int(0));
        Some(padded.broadcast(&Vec::from_iter(0..whole.rank()), &whole.dims))
    }

    fn is_additive(&self) -> bool {
        true
    }
}

impl Primitive for Slice {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        Array::from_fn(result.dtype, result.shape(), |index| {
            let mut at = index.to_vec();
            at[self.axis] += self.start;
            operands[0].get(&at)
        })
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "slice[{}] from {}", self.axis, self.start)
    }
}

/// The operands one after another along one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Concat {
    /// The axis.
    pub axis: usize,
}

impl Concat {
    /// Where an operand lies in the result.
    fn place(&self, types: &Signature<'_>, operand: usize) -> Range<usize> {
        let len = |ty: &&Type| ty.dims[self.axis].len;
        let start = types.operands[..operand].iter().map(len).sum();
        start..start + len(&types.operands[operand])
    }
}

impl Rules for Concat {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let (parts, rank) = (&types.operands, types.result.rank());
        ensure!(!parts.is_empty(), "there is nothing to join");
        ensure!(self.axis < rank && parts.iter().all(|ty| ty.rank() == rank), "the ranks differ");
        let len = parts.iter().fold(0, |len: usize, ty| len.saturating_add(ty.dims[self.axis].len));
        let joined = types.result.dims[self.axis];
        ensure!(
            joined.agrees(crate::Dim { len, ..joined }),
            "the lengths add up to {len}, not {}",
            joined.len
        );
        types.same_dtype(parts)
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(self.axis))
    }

    /// Padding keeps most elements on their devices. The margins stay whole.
    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.factors(types);
        let is_padded = |ty: &&Type| is_most_of(ty, types.result, self.axis);
        if let Some(operand) = types.operands.iter().position(is_padded) {
            factors.add(Some(self.axis), &[], &[(operand, self.axis)]);
        }
        factors
    }

    fn reach(
        &self,
        types: &Signature<'_>,
        (operand, _): (usize, usize),
        part: Range<usize>,
    ) -> Range<usize> {
        within(&part, &self.place(types, operand))
    }

    fn part<'e>(&self, part: &Part<'_, 'e>) -> Val<'e> {
        let (axis, mut start, mut pieces) = (self.axis, 0, Vec::new());
        for ((x, held), whole) in part.operands.iter().zip(part.held).zip(&part.whole.operands) {
            let own =
                within(&part.wanted[axis], &(start + held[axis].start..start + held[axis].end));
            pieces.extend((!own.is_empty()).then(|| x.slice(axis, own)));
            start += whole.dims[axis].len;
        }
        pieces[0].emitter.concat(&pieces, axis)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let start =
            applied.operands[..operand].iter().map(|part| part.ty().dims[self.axis].len).sum();
        let slice = Slice { axis: self.axis, start };
        Some(applied.grad.apply(slice, &[], applied.operands[operand].ty()))
    }
}

impl Primitive for Concat {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        Array::from_fn(result.dtype, result.shape(), |index| {
            let (mut at, mut part) = (index.to_vec(), 0);
            while at[self.axis] >= operands[part].shape()[self.axis] {
                at[self.axis] -= operands[part].shape()[self.axis];
                part += 1;
            }
            operands[part].get(&at)
        })
    }
}

impl fmt::Display for Concat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "concat[{}]", self.axis)
    }
}
