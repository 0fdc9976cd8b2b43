//! Ops that pick by index, or find indices.

use hetr_graph::{DType, Dim, Reduction, Val};

use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Gather", gather).weights(&[0]),
    one("GatherElements", gather_elements),
    one("GatherND", gather_nd),
    one("OneHot", one_hot).known(&[1]).settings(&[2]),
    one("ReverseSequence", reverse_sequence),
    one("ArgMax", |c| arg(c, Reduction::Max)).formula(),
    one("ArgMin", |c| arg(c, Reduction::Min)).formula(),
    many("TopK", top).known(&[1]),
];

fn gather<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let [x, indices] = c.inputs()?;
    let axis = c.axis(0, x.rank())?;
    let indices = indices.indices_on(x.dims()[axis]);
    let rows = match indices.number() {
        Some(index) if indices.rank() == 0 && index >= 0.0 && index < x.len(axis) as f64 => {
            x.at(axis, index as usize)
        }
        _ => x.take(axis, indices),
    };
    Ok(if c.node.aten.is("embedding") { embedded(c, rows, indices, x.dims()[axis]) } else { rows })
}

/// The `rows` of an embedding, with the gradient that `padding_idx` and `scale_grad_by_freq` ask for.
fn embedded<'a>(c: &Call<'a>, mut rows: Val<'a>, indices: Val<'a>, table: Dim) -> Val<'a> {
    if c.node.aten.argument(3) == "True" && c.trains {
        let counts = indices.fill(1).scatter_add(0, indices, &[table]).take(0, indices);
        let (wide, counts) = (rows.widened(), counts.trailing(rows.rank()));
        rows = wide.with_gradient_of(wide / counts.cast(wide.dtype())).cast(rows.dtype());
    }
    match c.node.aten.argument(2).parse::<usize>() {
        Ok(padding) => indices.eq(padding).trailing(rows.rank()).select(rows.detach(), rows),
        Err(_) => rows,
    }
}

fn gather_elements<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let (axis, indices) = (c.axis(0, x.rank())?, c.ranked(1, x.rank()..=x.rank())?);
    let others = (0..x.rank()).filter(|&other| other != axis);
    let x = others.fold(x, |x, other| x.slice(other, 0..indices.len(other)));
    Ok(x.take_along(axis, indices.indices_on(x.dims()[axis])))
}

/// The row-major position among `dims` of each tuple along the last axis of `tuples`.
pub fn flat_indices<'a>(tuples: Val<'a>, dims: &[Dim]) -> Val<'a> {
    let last = tuples.rank() - 1;
    let part = |number: usize| tuples.at(last, number).indices_on(dims[number]);
    let flat = (1..dims.len()).fold(dims.first().map(|_| part(0)), |flat, number| {
        Some(flat? * dims[number].len + part(number))
    });
    flat.unwrap_or_else(|| tuples.emitter.scalar(DType::I64, 0).expand(&tuples.dims()[..last]))
}

fn gather_nd<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, tuples, batch) = (c.input(0)?, c.ranked(1, 1..)?, c.counts("batch_dims", 1, 0)?[0]);
    let indexed = batch..batch + tuples.len(tuples.rank() - 1);
    let fits = batch < tuples.rank() && indexed.end <= x.rank();
    ensure!(fits, "indices {:?} do not fit {:?}", tuples.shape(), x.shape());
    let (flat, table) = (flat_indices(tuples, &x.dims()[indexed.clone()]), x.merge(indexed));
    Ok(if batch == 0 { table.take(0, flat) } else { table.gather(batch, flat) })
}

fn one_hot<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (indices, depth) = (c.input(0)?.cast(DType::I64), call::length(c.known_scalar(1)?)?);
    let (axis, values) = (c.axis(-1, indices.rank() + 1)?, c.input(2)?.reshape(&[2]));
    let indices =
        if c.opset() < 11 { indices } else { indices.lt(0).select(indices + depth, indices) };
    let spread = indices.repeated(axis, depth);
    Ok(spread.eq(spread.positions(axis)).select(values.at(0, 1), values.at(0, 0)))
}

fn reverse_sequence<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 2..)?;
    let axes = call::axes(&[c.int("batch_axis", 1), c.int("time_axis", 0)], 2)?;
    Ok(reversed(x.move_axis(axes[0], 0), c.input(1)?).move_axis(0, axes[0]))
}

/// `x[batch, time, ..]` with the first `lengths[batch]` steps of each row in reverse.
fn reversed<'a>(x: Val<'a>, lengths: Val<'a>) -> Val<'a> {
    let (lengths, time) = (lengths.cast(DType::I64).along(0, 2), x.emitter.iota(x.dims()[1]));
    x.gather(1, time.lt(lengths).select(lengths - time - 1, time).expand(&x.dims()[..2]))
}

fn arg<'a>(c: &Call<'a>, which: Reduction) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let axis = c.axis(0, x.rank())?;
    let found = x.arg_extreme(which, axis, c.flag("select_last_index", false));
    Ok(if c.flag("keepdims", true) { found } else { found.squeeze(&[axis]) })
}

fn top<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let x = c.input(0)?;
    let axis = c.axis(-1, x.rank())?;
    let k = c.ints_or_input("k", 1)?.and_then(|k| k.first().copied()).ok_or("it lacks k")?;
    let (k, largest) = (call::length(k)?, c.flag("largest", true));
    ensure!(k <= x.len(axis), "k is {k}, but there are only {}", x.len(axis));
    Ok(x.top_k(axis, k, largest).into())
}
