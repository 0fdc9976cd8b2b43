//! Ops that only move elements.

use hetr_graph::{Combine, Val};

use super::Lower::One;
use super::Operator;
use super::call::{Call, wrapped};

pub const TABLE: &[Operator] = &[
    ("alias clone expand", One(|c| c.tensor("self"))),
    ("detach", One(|c| if c.trains { c.tensor("self").detach() } else { c.tensor("self") })),
    ("_to_copy", One(|c| c.tensor("self").rounded_to(c.dtype()))),
    ("copy", One(|c| c.value_as("src", c.dtype()))),
    ("view _unsafe_view", One(|c| c.tensor("self").reshape(c.shape()))),
    ("unsqueeze", One(|c| c.tensor("self").unsqueeze(wrapped(c.int("dim"), c.shape().len())))),
    ("squeeze squeeze.dim squeeze.dims", One(|c| c.tensor("self"))),
    ("permute", One(permute)),
    ("select.int", One(|c| c.tensor("self").at(selection(c).0, selection(c).1))),
    ("slice.Tensor", One(slice)),
    ("flip", One(flip)),
    ("repeat", One(repeat)),
    ("cat", One(concatenate)),
    ("constant_pad_nd", One(pad)),
    ("tril", One(|c| c.tensor("self").masked(diagonals(c).le(c.int("diagonal"))))),
    ("triu", One(|c| c.tensor("self").masked(diagonals(c).ge(c.int("diagonal"))))),
    ("select_scatter", One(select_scatter)),
    ("slice_scatter", One(slice_scatter)),
    // Tracing gives these two a vector.
    ("as_strided", One(|c| c.tensor("self").take(0, offsets(c)))),
    ("as_strided_scatter", One(strided_scatter)),
    // What a write without gradients leaves: the new values, in the old one's place for autodiff.
    ("overwrite", One(|c| c.value("src").with_gradient_of(c.value("self")))),
];

fn permute<'a>(c: &Call<'a>) -> Val<'a> {
    let x = c.tensor("self");
    x.permute(&Vec::from_iter(c.ints("dims").into_iter().map(|axis| wrapped(axis, x.rank()))))
}

/// An axis, and an index on it.
fn selection(c: &Call<'_>) -> (usize, usize) {
    let (x, axis) = c.along(c.tensor("self"));
    (axis, wrapped(c.int("index"), x.len(axis)))
}

fn start(c: &Call<'_>, len: usize) -> usize {
    let start = if c.has("start") { c.int("start") } else { 0 };
    (if start < 0 { start.saturating_add(len as i64) } else { start }).clamp(0, len as i64) as usize
}

fn slice<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, axis) = c.along(c.tensor("self"));
    x.strided(axis, start(c, x.len(axis)) as i64, c.int("step"), c.shape()[axis])
}

fn flip<'a>(c: &Call<'a>) -> Val<'a> {
    let x = c.tensor("self").trailing(1);
    c.ints("dims").into_iter().map(|axis| wrapped(axis, x.rank())).fold(x, Val::flip)
}

fn repeat<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, counts) = (c.tensor("self"), c.ints("repeats"));
    let x = (x.rank()..counts.len()).fold(x, |x, _| x.unsqueeze(0));
    counts.into_iter().enumerate().fold(x, |x, (axis, count)| match x.len(axis) {
        1 => x.expand(&x.ty().with_len(axis, count as usize).dims),
        _ if count == 1 => x,
        _ => x.repeated(axis, count as usize).merge(axis..axis + 2),
    })
}

fn concatenate<'a>(c: &Call<'a>) -> Val<'a> {
    let parts = c.tensors("tensors").into_iter().flatten().filter(|part| part.elements() > 0);
    let parts = Vec::from_iter(parts.map(|part| part.cast(c.dtype())));
    c.emitter.concat(&parts, c.axis("dim", parts[0]))
}

/// The margins start at the last axis, and negative ones cut.
fn pad<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, value) = (c.tensor("self"), c.value_as("value", c.dtype()));
    (0..x.rank()).rev().zip(c.ints("pad").chunks(2)).fold(x, |x, (axis, margins)| {
        let padded = x.pad_with(axis, [0, 1].map(|end| margins[end].max(0) as usize), value);
        let first = (-margins[0]).max(0) as usize;
        padded.slice(axis, first..first + c.shape()[axis])
    })
}

/// How far each element of the last two axes is above the main diagonal.
fn diagonals<'a>(c: &Call<'a>) -> Val<'a> {
    let dims = c.tensor("self").dims();
    let [rows, columns] = [2, 1].map(|back| c.emitter.iota(dims[dims.len() - back]));
    columns - rows.unsqueeze(1)
}

/// `x` with `part` from `start` on.
fn replaced<'a>(x: Val<'a>, axis: usize, start: usize, part: Val<'a>) -> Val<'a> {
    let after = x.slice(axis, start + part.len(axis)..x.len(axis));
    x.emitter.concat(&[x.slice(axis, 0..start), part, after], axis)
}

fn select_scatter<'a>(c: &Call<'a>) -> Val<'a> {
    let (axis, index) = selection(c);
    replaced(c.tensor("self"), axis, index, c.value_as("src", c.dtype()).unsqueeze(axis))
}

fn slice_scatter<'a>(c: &Call<'a>) -> Val<'a> {
    let ((x, axis), part) = (c.along(c.tensor("self")), c.value_as("src", c.dtype()));
    let (start, step) = (start(c, x.len(axis)), c.int("step"));
    if step == 1 {
        return replaced(x, axis, start, part);
    }
    let indices = c.emitter.iota(part.dims()[axis]) * step + start;
    let [table, rows] = [x, part].map(|x| x.move_axis(axis, 0));
    table.scatter(indices, rows, Combine::Replace, true).move_axis(0, axis)
}

fn offsets<'a>(c: &Call<'a>) -> Val<'a> {
    let first = c.emitter.scalar(hetr_graph::DType::I64, c.int("storage_offset"));
    c.ints("size").into_iter().zip(c.ints("stride")).fold(first, |offsets, (len, stride)| {
        offsets.unsqueeze(offsets.rank()) + c.emitter.iota(c.emitter.dim(len as usize)) * stride
    })
}

fn strided_scatter<'a>(c: &Call<'a>) -> Val<'a> {
    c.tensor("self").scatter(offsets(c).flat(), c.tensor("src").flat(), Combine::Replace, true)
}
