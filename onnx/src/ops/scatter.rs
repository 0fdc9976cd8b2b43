//! Ops that write by index.

use hetr_graph::{DType, Reduction, Scalar, Val};

use super::indexed::flat_indices;
use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Scatter", scatter_elements).formula(),
    one("ScatterElements", scatter_elements).formula(),
    one("ScatterND", scatter_nd).formula(),
    one("TensorScatter", tensor_scatter),
    one("MaxUnpool", unpool).known(&[2]),
];

const REDUCTIONS: &[&str] = &["none", "add", "mul", "max", "min", "mean"];

/// Combines `rows[batch.., pick, row..]` into `table[batch.., entry, row..]`, at
/// `indices[batch.., pick]`. Rows that replace one entry, which ONNX forbids, are averaged.
fn scatter<'a>(table: Val<'a>, indices: Val<'a>, rows: Val<'a>, how: &str) -> Val<'a> {
    if table.dtype() == DType::Bool {
        return scatter(table.cast(DType::I32), indices, rows.cast(DType::I32), how)
            .cast(DType::Bool);
    }
    let (batch, dims, dtype) = (indices.rank() - 1, table.dims(), table.dtype());
    let (table, rows) = (table.widened(), rows.widened());
    let sums = || rows.scatter_add(batch, indices, &dims);
    let counts = || {
        let ones = table.like(1).expand(&indices.dims());
        ones.scatter_add(batch, indices, &dims[..=batch]).trailing(dims.len())
    };
    // Each entry against each row: `[batch.., entry, pick, row..]`.
    let spread = |identity| {
        let hits = indices.unsqueeze(batch).eq(table.emitter.iota(dims[batch]).unsqueeze(1));
        hits.trailing(dims.len() + 1).select(rows.unsqueeze(batch), rows.like(identity))
    };
    let extreme = |which: Reduction| {
        let best = spread(which.identity(rows.dtype())).reduce_keepdims(which, &[batch + 1]);
        table.binary(which.binary(), best.squeeze(&[batch + 1]))
    };
    match how {
        "add" => table + sums(),
        "mul" => table * spread(Scalar::Int(1)).prod(batch + 1).squeeze(&[batch + 1]),
        "max" => extreme(Reduction::Max),
        "min" => extreme(Reduction::Min),
        "mean" if table.is_float() => (table + sums()) / (counts() + 1),
        "mean" => {
            let (total, count) = (table + sums(), counts() + 1);
            (total - total.modulo(count)) / count
        }
        _ => counts().gt(0).select(sums() / counts().max(1), table),
    }
    .cast(dtype)
}

fn scatter_elements<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let (axis, rank) = (c.axis(0, x.rank())?, x.rank());
    let (mut indices, mut rows) =
        (c.ranked(1, rank..=rank)?.indices_on(x.dims()[axis]), c.ranked(2, rank..=rank)?);
    for other in (0..rank).filter(|&other| other != axis) {
        let margins = [0, x.len(other).saturating_sub(indices.len(other))];
        (indices, rows) = (indices.pad(other, margins, -1), rows.pad(other, margins, 0));
    }
    let [x, indices, rows] = [x, indices, rows].map(|operand| operand.move_axis(axis, rank - 1));
    Ok(scatter(x, indices, rows, c.choice("reduction", REDUCTIONS)?).move_axis(rank - 1, axis))
}

fn scatter_nd<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, tuples, rows) = (c.input(0)?, c.ranked(1, 1..)?, c.input(2)?);
    let (picks, indexed) = (tuples.rank() - 1, tuples.len(tuples.rank() - 1));
    let expected = x.shape().get(indexed..).map(|row| [&tuples.shape()[..picks], row].concat());
    ensure!(expected == Some(rows.shape()), "updates {:?} do not fit its indices", rows.shape());
    let indices = flat_indices(tuples, &x.dims()[..indexed]).merge(0..picks);
    let how = c.choice("reduction", REDUCTIONS)?;
    Ok(scatter(x.merge(0..indexed), indices, rows.merge(0..picks), how).reshape_to(&x.dims()))
}

fn tensor_scatter<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let cache = c.ranked(0, 2..)?;
    let (axis, update) = (c.axis(-2, cache.rank())?, c.ranked(1, cache.rank()..=cache.rank())?);
    let start =
        c.optional(2).map_or(c.emitter.scalar(DType::I64, 0), |start| start.along(0, axis + 1));
    let mut from = c.emitter.iota(cache.dims()[axis]) - start;
    if c.choice("mode", &["linear", "circular"])? == "circular" {
        from = from.modulo(cache.len(axis));
    }
    let from = from.expand(&cache.dims()[..=axis]);
    let is_new = (from.ge(0) & from.lt(update.len(axis))).trailing(cache.rank());
    Ok(is_new.select(update.gather(axis, from), cache))
}

fn unpool<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, indices) = (c.ranked(0, 3..)?, c.input(1)?);
    let space = x.rank() - 2;
    let (sizes, strides) = (c.counts("kernel_shape", space, 1)?, c.counts("strides", space, 1)?);
    let (pads, mut shape) = (c.counts("pads", 2 * space, 0)?, x.shape());
    for (axis, len) in shape[2..].iter_mut().enumerate() {
        *len = (len.saturating_sub(1) * strides[axis] + sizes[axis])
            .saturating_sub(pads[axis] + pads[space + axis]);
    }
    let shape =
        c.ints_or_input("output_shape", 2)?.map_or(Ok(shape), |given| call::shape(&given))?;
    let zeros = x.like(0).expand(&c.emitter.dims(&shape)).merge(0..shape.len());
    let indices = indices.merge(0..indices.rank()).indices_on(zeros.dims()[0]);
    Ok(scatter(zeros, indices, x.merge(0..x.rank()), "none").reshape(&shape))
}
