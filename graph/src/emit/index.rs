//! Picking and adding by index. An index out of range reads zero and adds nothing.

use super::Val;
use crate::op::{CheckIndex, Gather, ScatterAdd};
use crate::{DType, Dim, Kind, Reduction, Scalar, Type};

/// The most work that goes into checking constant indices at compile time.
const CHECK_WORK: u64 = 1 << 14;

impl Val<'_> {
    /// Each element's position along `axis`, as i64.
    pub fn positions(self, axis: usize) -> Self {
        let dims = self.dims();
        self.emitter.iota(dims[axis]).broadcast(&[axis], &dims)
    }

    /// These indices, which may count from the end of `axis`, as i64 from its start. A call with
    /// one out of range is refused.
    pub fn indices_on(self, axis: Dim) -> Self {
        if self.dtype().kind() != Kind::Int {
            self.emitter.fail(format!("indices must be integers, not {}", self.dtype()), ());
        }
        let (x, len) = (self.cast(DType::I64), axis.len as i128);
        let wrapped = || (x.lt(0) & x.ge(Scalar::Int(-len))).select(x + axis.len, x);
        let Some(known) = x.base().0.known_within(CHECK_WORK).filter(|_| x.elements() > 0) else {
            return wrapped().checked_on(axis);
        };
        let valid = Scalar::Int(-len)..Scalar::Int(len);
        if let Some(index) = known.scalars().find(|index| !valid.contains(index)) {
            self.emitter.fail(format!("index {index} is out of range for length {len}"), ());
        }
        if known.scalars().any(|index| index < Scalar::Int(0)) { wrapped() } else { x }
    }

    /// These indices. A call in which one is not on `axis` is refused.
    pub fn checked_on(self, axis: Dim) -> Self {
        if self.elements() > 0 {
            self.emitter.apply(CheckIndex { axis }, &[self.base().0], Type::unit());
        }
        self
    }

    /// Picks along `axis` by `indices`, whose axes take its place.
    pub fn take(self, axis: usize, indices: Self) -> Self {
        let (dims, picks) = (self.dims(), indices.dims());
        let whole = [&dims[..axis], &picks, &dims[axis + 1..]].concat();
        let ((table, order), (indices, picked)) = (self.base(), indices.base());
        let (table, order) =
            if order.contains(&axis) { (table, order) } else { (self, (0..dims.len()).collect()) };
        let (at, own) = (order.iter().take_while(|&&other| other != axis).count(), table.dims());
        let batched = [&own[..at], &indices.dims()].concat();
        let indices = indices.broadcast(&(at..batched.len()).collect::<Vec<_>>(), &batched);
        let moved = |&from: &usize| match from {
            _ if from == axis => picked.iter().map(|pick| axis + pick).collect(),
            _ if from < axis => vec![from],
            _ => vec![from + picks.len() - 1],
        };
        table
            .gather(at, indices)
            .broadcast(&order.iter().flat_map(moved).collect::<Vec<_>>(), &whole)
    }

    /// Picks from a table `[batch.., entry, row..]` by indices `[batch.., pick..]`.
    pub fn gather(self, batch: usize, indices: Self) -> Self {
        let dims = [&indices.dims(), &self.dims()[batch + 1..]].concat();
        if self.elements() == 0 {
            return self.like(0).broadcast(&[], &dims);
        }
        self.apply(Gather { batch, start: 0 }, &[indices], self.ty_with(&dims))
    }

    /// For `indices` of its own rank, picks along `axis` for each position on the other axes.
    pub fn take_along(self, axis: usize, indices: Self) -> Self {
        let last = self.rank() - 1;
        let picked = self.move_axis(axis, last).gather(last, indices.move_axis(axis, last));
        picked.move_axis(last, axis)
    }

    /// The reverse of [`gather`](Self::gather): the sum of these rows for each entry of a table.
    pub fn scatter_add(self, batch: usize, indices: Self, table: &[Dim]) -> Self {
        if self.elements() == 0 {
            return self.like(0).broadcast(&[], table);
        }
        self.apply(ScatterAdd { batch, start: 0 }, &[indices], self.ty_with(table))
    }

    /// `count` elements along `axis`, `step` apart.
    pub fn strided(self, axis: usize, start: i64, step: i64, count: usize) -> Self {
        if step == 1 || count <= 1 {
            let start = if count == 0 { 0 } else { start as usize };
            return self.slice(axis, start..start + count);
        }
        self.take(axis, self.emitter.iota(Dim { len: count, ..self.dims()[axis] }) * step + start)
    }

    pub fn flip(self, axis: usize) -> Self {
        self.strided(axis, self.len(axis) as i64 - 1, -1, self.len(axis))
    }

    /// The position along `axis`, which stays with length one, of the first or the last element
    /// that is true.
    pub fn find(self, axis: usize, last: bool) -> Self {
        let (which, none) =
            if last { (Reduction::Max, 0) } else { (Reduction::Min, self.len(axis)) };
        self.select(self.positions(axis), none).reduce_keepdims(which, &[axis])
    }
}
