//! Ops that write by index.

use hetr_graph::{Combine, DType, Reduction, Val};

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

fn combination(c: &Call<'_>) -> Result<Combine> {
    Ok(match c.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "add" => Combine::Sum,
        "mul" => Combine::Product,
        "max" => Combine::Extreme(Reduction::Max),
        "min" => Combine::Extreme(Reduction::Min),
        "mean" => Combine::Mean,
        _ => Combine::Replace,
    })
}

fn scatter_elements<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let (axis, rank) = (c.axis(0, x.rank())?, x.rank());
    let (indices, rows) =
        (c.ranked(1, rank..=rank)?.indices_on(x.dims()[axis]), c.ranked(2, rank..=rank)?);
    Ok(x.scatter_along(axis, indices, rows, combination(c)?, true))
}

fn scatter_nd<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, tuples, rows) = (c.input(0)?, c.ranked(1, 1..)?, c.input(2)?);
    let (picks, indexed) = (tuples.rank() - 1, tuples.len(tuples.rank() - 1));
    let expected = x.shape().get(indexed..).map(|row| [&tuples.shape()[..picks], row].concat());
    ensure!(expected == Some(rows.shape()), "updates {:?} do not fit its indices", rows.shape());
    let indices = flat_indices(tuples, &x.dims()[..indexed]).merge(0..picks);
    let (table, how) = (x.merge(0..indexed), combination(c)?);
    Ok(table.scatter(indices, rows.merge(0..picks), how, true).reshape_to(&x.dims()))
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
    Ok(zeros.scatter(indices, x.merge(0..x.rank()), Combine::Replace, true).reshape(&shape))
}
