//! Methods that rearrange, pick and add up elements.

use std::ops::{Bound, RangeBounds};

use super::axis::without;
use super::{Axes, Axis, Built, Graph, OpBuilder, Tensor};
use crate::length::Length;
use crate::op::{Broadcast, Concat, Gather, Reshape, Scatter, ScatterAdd, Slice};
use crate::{Binary, DType, GraphError, Op, Scalar};

/// The axes of the three tensors of a gather or a scatter, in the order that the ops take them.
struct Indexing<'g> {
    batch: usize,
    table: Vec<Axis<'g>>,
    indices: Vec<Axis<'g>>,
    rows: Vec<Axis<'g>>,
}

impl<'g> OpBuilder<'g> {
    /// `x` with exactly `axes`, which must include its own.
    pub(crate) fn expand(&self, x: Tensor<'g>, axes: &[Axis<'g>]) -> Built<'g> {
        let own = x.axes();
        if own == axes {
            return Ok(x);
        }
        let position = |axis: &Axis<'g>| {
            axis.position_in(axes).ok_or_else(|| {
                self.mistake(format!("axis \"{axis}\" of {x} is not among {axes:?}"))
            })
        };
        let positions = own.iter().map(position).collect::<Result<_, _>>()?;
        self.op(Broadcast { axes: positions }, &[x], x.dtype(), axes)
    }

    /// The axes of `x` with `new` in the place of `old`, and that place.
    fn replaced(
        &self,
        x: Tensor<'g>,
        old: Axis<'g>,
        new: &[Axis<'g>],
    ) -> Result<(Vec<Axis<'g>>, usize), GraphError> {
        let (axes, at) = (x.axes(), self.find(x, old)?);
        Ok(([&axes[..at], new, &axes[at + 1..]].concat(), at))
    }

    /// Applies `op`, which works along the last axis, along `axis`. That becomes `new`.
    pub(crate) fn along_last(
        &self,
        op: impl Into<Op>,
        x: Tensor<'g>,
        axis: Axis<'g>,
        new: Axis<'g>,
        dtype: DType,
    ) -> Built<'g> {
        let ((axes, at), others) = (self.replaced(x, axis, &[new])?, without(&x.axes(), &[axis]));
        let operand = self.expand(x, &[&others[..], &[x.axes()[at]]].concat())?;
        self.expand(self.op(op, &[operand], dtype, &[others, vec![new]].concat())?, &axes)
    }

    fn indexing(
        &self,
        table: Tensor<'g>,
        axis: Axis<'g>,
        indices: Tensor<'g>,
    ) -> Result<Indexing<'g>, GraphError> {
        let entries = table.axes()[self.find(table, axis)?];
        let others = without(&table.axes(), &[axis]);
        let (picks, row) = (without(&indices.axes(), &others), without(&others, &indices.axes()));
        let batch = without(&others, &row);
        Ok(Indexing {
            batch: batch.len(),
            table: [&batch[..], &[entries], &row].concat(),
            indices: [&batch[..], &picks].concat(),
            rows: [batch, picks, row].concat(),
        })
    }

    fn concat(&self, parts: &[Tensor<'g>], axis: Axis<'g>) -> Built<'g> {
        let first =
            *parts.first().ok_or_else(|| self.mistake("there is nothing to join".into()))?;
        let (mut aligned, mut lengths) = (Vec::new(), Vec::new());
        for &part in parts {
            let own = part.axes()[self.find(part, axis)?];
            aligned.push(self.expand(part, &self.replaced(first, axis, &[own])?.0)?);
            lengths.push(own);
        }
        let joined = self.graph.define_axis(&axis.name(), Length::Sum(self.axis_ids(&lengths)?));
        let (axes, at) = self.replaced(first, axis, &[joined])?;
        self.op(Concat { axis: at }, &aligned, first.dtype(), &axes)
    }
}

impl Graph {
    /// Joins `parts` along the axis that they all have under the name of `axis`.
    #[track_caller]
    pub fn concat<'g>(
        &'g self,
        parts: impl IntoIterator<Item = Tensor<'g>>,
        axis: Axis<'g>,
    ) -> Tensor<'g> {
        let parts: Vec<_> = parts.into_iter().collect();
        self.build("concat", |op| op.concat(&parts, axis))
    }
}

/// Shapes and indexing.
///
/// ```
/// use hetr::ndarray::array;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let (row, column, cell) = (g.axis("row", 2), g.axis("column", 2), g.axis("cell", 4));
/// let x = g.constant(&array![[1f32, 2.], [3., 4.]], [row, column]);
/// assert_eq!(values(x.transpose([column, row])), [1., 3., 2., 4.]);
/// assert_eq!(values(x.sum(column).broadcast([row, column])), [3., 3., 7., 7.]);
/// assert_eq!(values(x.slice(row, 1..).pad(column, 1, 0)), [0., 3., 4.]);
/// assert_eq!(x.rename(row, row.renamed("y")).to_string(), "f32[y=2, column=2]");
/// assert_eq!(x.flatten([row, column], "cell").axes(), [cell]);
/// assert_eq!(x.reshape(cell).unflatten(cell, [row, column]).axes(), x.axes());
///
/// let (table, pick) = (x.reshape(cell), g.axis("pick", 2));
/// let (indices, updates) = (g.constant(&[3i64, 0], pick), g.constant(&[10f32, 20.], pick));
/// assert_eq!(values(table.gather(cell, indices)), [4., 1.]);
/// assert_eq!(values(table.scatter(cell, indices, updates)), [20., 2., 3., 10.]);
/// assert_eq!(values(table.scatter_add(cell, indices, updates)), [21., 2., 3., 14.]);
/// ```
impl<'g> Tensor<'g> {
    /// The tensor with exactly `axes`, in their order, repeated along those that it lacks.
    #[track_caller]
    pub fn broadcast(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("broadcast", |op| op.expand(self, &axes.into_vec()))
    }

    /// The same axes in another order.
    #[track_caller]
    pub fn transpose(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("transpose", |op| {
            let axes = axes.into_vec();
            axes.iter().try_for_each(|&axis| op.find(self, axis).map(drop))?;
            op.expand(self, &axes)
        })
    }

    /// The same elements with axis `to` in the place of `from`, which has the same length.
    #[track_caller]
    pub fn rename(self, from: Axis<'g>, to: Axis<'g>) -> Self {
        self.graph.build("rename", |op| {
            let (axes, _) = op.replaced(self, from, &[to])?;
            op.op(Broadcast { axes: (0..axes.len()).collect() }, &[self], self.dtype(), &axes)
        })
    }

    /// The same elements, in row-major order, under other axes.
    #[track_caller]
    pub fn reshape(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("reshape", |op| op.op(Reshape {}, &[self], self.dtype(), &axes.into_vec()))
    }

    /// Merges `axes`, outermost first, into one called `name`. It stands where the first of them
    /// did.
    #[track_caller]
    pub fn flatten(self, axes: impl Axes<'g>, name: &str) -> Self {
        self.graph.build("flatten", |op| {
            let own = self.axes();
            let positions = axes.into_vec().into_iter().map(|axis| op.find(self, axis));
            let positions = positions.collect::<Result<Vec<_>, _>>()?;
            let parts: Vec<_> = positions.iter().map(|&at| own[at]).collect();
            let merged = op.graph.define_axis(name, Length::Product(op.axis_ids(&parts)?));
            let (before, after) = own.split_at(positions.first().copied().unwrap_or(0));
            let (before, after) = (without(before, &parts), without(after, &parts));
            let ordered = op.expand(self, &[&before[..], &parts, &after].concat())?;
            op.op(Reshape {}, &[ordered], self.dtype(), &[&before[..], &[merged], &after].concat())
        })
    }

    /// Splits `axis` into `parts`, outermost first.
    #[track_caller]
    pub fn unflatten(self, axis: Axis<'g>, parts: impl Axes<'g>) -> Self {
        self.graph.build("unflatten", |op| {
            op.op(Reshape {}, &[self], self.dtype(), &op.replaced(self, axis, &parts.into_vec())?.0)
        })
    }

    /// The elements at `range` along `axis`, which keeps its name. Along an open axis the range
    /// needs an end.
    #[track_caller]
    pub fn slice(self, axis: Axis<'g>, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => Some(last.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => axis.as_in(self).len(),
        };
        self.graph.build("slice", |op| {
            let endless =
                || op.mistake(format!("axis \"{axis}\" is open, so the range needs an end"));
            let range = start..end.ok_or_else(endless)?;
            if range.start > range.end {
                return Err(op.mistake(format!("the range {range:?} runs backwards")));
            }
            let (axes, at) =
                op.replaced(self, axis, &[op.graph.axis(&axis.name(), range.len())])?;
            op.op(Slice { axis: at, start: range.start }, &[self], self.dtype(), &axes)
        })
    }

    /// Adds zeros before and after the elements along `axis`, which keeps its name.
    #[track_caller]
    pub fn pad(self, axis: Axis<'g>, before: usize, after: usize) -> Self {
        self.graph.build("pad", |op| {
            let zeros = |len| {
                let (axes, _) = op.replaced(self, axis, &[op.graph.axis(&axis.name(), len)])?;
                op.expand(op.scalar(self.dtype(), Scalar::Int(0))?, &axes)
            };
            op.concat(&[zeros(before)?, self, zeros(after)?], axis)
        })
    }

    /// Picks along `axis` by the integers `indices`, whose axes take its place. Along an axis that
    /// both have, each position picks for itself. An index out of range fails the call. With
    /// `g.scalar(3i64)` it picks one position, and drops the axis.
    #[track_caller]
    pub fn gather(self, axis: Axis<'g>, indices: Self) -> Self {
        self.graph.build("gather", |op| {
            let at = op.indexing(self, axis, indices)?;
            let operands = [op.expand(self, &at.table)?, op.expand(indices, &at.indices)?];
            let rows =
                op.op(Gather { batch: at.batch, start: 0 }, &operands, self.dtype(), &at.rows)?;
            op.expand(rows, &op.replaced(self, axis, &at.indices[at.batch..])?.0)
        })
    }

    /// This table with `updates` at the positions along `axis` that `indices` gives. Of repeated
    /// indices the last counts. If the table is a variable, and the result is assigned to it, only
    /// those positions are written.
    #[track_caller]
    pub fn scatter(self, axis: Axis<'g>, indices: Self, updates: Self) -> Self {
        self.graph.build("scatter", |op| {
            let at = op.indexing(self, axis, indices)?;
            let operands = [
                op.expand(self, &at.table)?,
                op.expand(updates, &at.rows)?,
                op.expand(indices, &at.indices)?,
            ];
            let scatter = Scatter { batch: at.batch, start: 0 };
            op.expand(op.op(scatter, &operands, self.dtype(), &at.table)?, &self.axes())
        })
    }

    /// This table plus `updates`, each added at the position along `axis` that `indices` gives. It
    /// is the reverse of [`gather`](Self::gather), and repeated indices add up.
    #[track_caller]
    pub fn scatter_add(self, axis: Axis<'g>, indices: Self, updates: Self) -> Self {
        self.graph.build("scatter_add", |op| {
            let at = op.indexing(self, axis, indices)?;
            let operands = [op.expand(updates, &at.rows)?, op.expand(indices, &at.indices)?];
            let sums = op.op(
                ScatterAdd { batch: at.batch, start: 0 },
                &operands,
                self.dtype(),
                &at.table,
            )?;
            op.binary(Binary::Add, self, sums)
        })
    }
}
