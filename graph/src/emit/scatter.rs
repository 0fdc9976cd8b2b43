//! Writing rows into a table by index.

use super::{Val, other_axes};
use crate::op::Scatter;
use crate::{DType, Reduction, Scalar};

/// What becomes of an entry that rows are written to.
#[derive(Clone, Copy, PartialEq)]
pub enum Combine {
    /// The last row wins.
    Replace,
    Sum,
    Product,
    /// Integers are rounded down.
    Mean,
    /// Ties share the gradient.
    Extreme(Reduction),
}

impl Val<'_> {
    /// Combines `rows[batch.., pick, row..]` into this table `[batch.., entry, row..]`, at
    /// `indices[batch.., pick]`. The entry itself counts among its rows if `include_self`.
    pub fn scatter(self, indices: Self, rows: Self, how: Combine, include_self: bool) -> Self {
        let (batch, dims, dtype) = (indices.rank() - 1, self.dims(), self.dtype());
        if self.elements() == 0 || rows.elements() == 0 {
            return self;
        } else if how == Combine::Replace {
            return self.apply(Scatter { batch, start: 0 }, &[rows, indices], self.ty());
        }
        let wide = if dtype == DType::Bool { DType::I32 } else { dtype.widened() };
        let (table, rows) = (self.cast(wide), rows.cast(wide));
        let counts = || {
            let ones = table.like(1).expand(&indices.dims());
            ones.scatter_add(batch, indices, &dims[..=batch]).trailing(dims.len())
        };
        let own = |identity| match include_self {
            true => table,
            false => counts().eq(0).select(table, table.like(identity)),
        };
        let sums = || own(Scalar::Int(0)) + rows.scatter_add(batch, indices, &dims);
        // Each entry against itself and each row: `[batch.., entry, pick, row..]`.
        let spread = |identity| {
            let hits = indices.unsqueeze(batch).eq(self.emitter.iota(dims[batch]).unsqueeze(1));
            let hit = hits.trailing(dims.len() + 1).select(rows.unsqueeze(batch), identity);
            self.emitter.concat(&[own(identity).unsqueeze(batch + 1), hit], batch + 1)
        };
        match how {
            Combine::Product => spread(Scalar::Int(1)).prod(batch + 1).squeeze(&[batch + 1]),
            Combine::Extreme(which) => spread(which.identity(wide)).reduce(which, &[batch + 1]),
            Combine::Mean => {
                let (total, count) = (sums(), (counts() + i32::from(include_self)).max(1));
                if total.is_float() { total / count } else { (total - total.modulo(count)) / count }
            }
            Combine::Sum | Combine::Replace => sums(),
        }
        .cast(dtype)
    }

    /// The reverse of [`take_along`](Self::take_along). On the other axes, `indices` and `rows` may
    /// be shorter than the table.
    pub fn scatter_along(
        self,
        axis: usize,
        mut indices: Self,
        mut rows: Self,
        how: Combine,
        include_self: bool,
    ) -> Self {
        let last = self.rank() - 1;
        for other in other_axes(self.rank(), &[axis]) {
            let margins = [0, self.len(other).saturating_sub(indices.len(other))];
            (indices, rows) = (indices.pad(other, margins, -1), rows.pad(other, margins, 0));
        }
        let [table, indices, rows] = [self, indices, rows].map(|x| x.move_axis(axis, last));
        table.scatter(indices, rows, how, include_self).move_axis(last, axis)
    }
}
