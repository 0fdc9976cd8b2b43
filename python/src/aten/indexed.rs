//! Ops that read or write by index. A call with an index out of range is refused.

use hetr_graph::{Combine, DType, Dim, Reduction, Val};

use super::Lower::One;
use super::Operator;
use super::call::Call;

pub const TABLE: &[Operator] = &[
    ("embedding", One(embedding)),
    ("index_select", One(index_select)),
    ("gather", One(gather)),
    ("index.Tensor", One(|c| index(c, Val::indices_on))),
    (
        "_unsafe_index.Tensor",
        One(|c| index(c, |index, dim| index.cast(DType::I64).modulo(dim.len))),
    ),
    ("index_put _unsafe_index_put", One(index_put)),
    ("scatter.src scatter.value", One(|c| scatter(c, Combine::Replace))),
    ("scatter_add", One(|c| scatter(c, Combine::Sum))),
    ("scatter_reduce.two scatter.reduce scatter.value_reduce", One(scatter_reduce)),
    ("masked_scatter", One(masked_scatter)),
];

/// For the ops whose indices cannot count from the end.
fn checked(indices: Val<'_>, dim: Dim) -> Val<'_> {
    indices.cast(DType::I64).checked_on(dim)
}

/// The padding's row gets no gradient.
fn embedding<'a>(c: &Call<'a>) -> Val<'a> {
    let table = c.tensor("weight");
    let indices = checked(c.tensor("indices"), table.dims()[0]);
    let (rows, padding) = (table.take(0, indices), c.int("padding_idx"));
    if padding < 0 || !c.trains {
        return rows;
    }
    indices.eq(padding).trailing(rows.rank()).select(rows.detach(), rows)
}

fn index_select<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, axis) = c.along(c.tensor("self"));
    x.take(axis, checked(c.tensor("index"), x.dims()[axis]))
}

/// `x`, as short as `indices` on all axes but `whole`.
fn cut_to<'a>(x: Val<'a>, indices: Val<'a>, whole: Option<usize>) -> Val<'a> {
    let axes = (0..x.rank()).filter(|&axis| Some(axis) != whole);
    axes.fold(x, |x, axis| x.slice(axis, 0..indices.len(axis)))
}

fn gather<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, axis) = c.along(c.tensor("self"));
    let indices = checked(c.tensor("index").trailing(1), x.dims()[axis]);
    cut_to(x, indices, Some(axis)).take_along(axis, indices)
}

/// NumPy's advanced indexing, as indices into one axis.
struct Advanced<'a> {
    /// The tensor with its indexed axes as one, at `axis`.
    table: Val<'a>,
    axis: usize,
    flat: Val<'a>,
    /// The order and the lengths of the axes before they were merged.
    order: Vec<usize>,
    dims: Vec<Dim>,
}

impl<'a> Advanced<'a> {
    fn new(c: &Call<'a>, prepare: fn(Val<'a>, Dim) -> Val<'a>) -> Self {
        let x = c.tensor("self");
        let given = c.tensors("indices").into_iter().enumerate();
        let (indexed, indices): (Vec<_>, Vec<_>) =
            given.filter_map(|(axis, index)| Some((axis, prepare(index?, x.dims()[axis])))).unzip();
        let next = |flat: Val<'a>, (&axis, &index): (&usize, &Val<'a>)| flat * x.len(axis) + index;
        let flat = indexed.iter().zip(&indices).skip(1).fold(indices[0], next);
        // Indexed axes that are apart go first.
        let are_adjacent = indexed[indexed.len() - 1] - indexed[0] < indexed.len();
        let axis = if are_adjacent { indexed[0] } else { 0 };
        let mut order = Vec::from_iter((0..x.rank()).filter(|axis| !indexed.contains(axis)));
        order.splice(axis..axis, indexed.iter().copied());
        let x = x.permute(&order);
        Self { table: x.merge(axis..axis + indexed.len()), axis, flat, order, dims: x.dims() }
    }
}

fn index<'a>(c: &Call<'a>, prepare: fn(Val<'a>, Dim) -> Val<'a>) -> Val<'a> {
    let (x, given) = (c.tensor("self"), c.tensors("indices"));
    let (first, count) =
        (given.iter().take_while(|index| index.is_none()).count(), given.iter().flatten().count());
    // Where each index runs along an axis of its own, as in upsampling, the axes can stay apart.
    let line = |(at, index): (usize, &Option<Val<'a>>)| {
        let index = index.filter(|index| (count - at..=count).contains(&index.rank()))?;
        let len = index.len(index.rank() + at - count);
        (len == index.elements()).then(|| index.reshape(&[len]))
    };
    let lines: Option<Vec<_>> = given[first..].iter().take(count).enumerate().map(line).collect();
    if let Some(lines) = lines.filter(|_| count > 1) {
        // Those that shrink the most go first, so that nothing between is larger than both ends.
        let mut lines = Vec::from_iter((first..).zip(lines));
        let growth = |&(axis, line): &(usize, Val<'a>)| line.elements() as f64 / x.len(axis) as f64;
        lines.sort_by(|a, b| growth(a).total_cmp(&growth(b)));
        return lines
            .into_iter()
            .fold(x, |x, (axis, line)| x.take(axis, prepare(line, x.dims()[axis])));
    }
    let Advanced { table, axis, flat, .. } = Advanced::new(c, prepare);
    table.take(axis, flat)
}

fn index_put<'a>(c: &Call<'a>) -> Val<'a> {
    let Advanced { table, axis, flat, order, dims } = Advanced::new(c, Val::indices_on);
    let picked = [&table.dims()[..axis], &flat.dims(), &table.dims()[axis + 1..]].concat();
    let values = c.value_as("values", c.dtype());
    let values = values.squeeze(&Vec::from_iter(0..values.rank().saturating_sub(picked.len())));
    let rows = values.expand(&picked).merge(axis..axis + flat.rank()).move_axis(axis, 0);
    let how = if c.flag("accumulate") { Combine::Sum } else { Combine::Replace };
    let written = table.move_axis(axis, 0).scatter(flat.merge(0..flat.rank()), rows, how, true);
    written.move_axis(0, axis).reshape_to(&dims).broadcast(&order, &c.tensor("self").dims())
}

fn scatter<'a>(c: &Call<'a>, how: Combine) -> Val<'a> {
    let ((x, axis), indices) = (c.along(c.tensor("self")), c.tensor("index").trailing(1));
    if indices.elements() == 0 {
        return x;
    }
    let rows = match c.optional("src") {
        Some(source) => cut_to(source.trailing(1), indices, None),
        None => c.value_as("value", c.dtype()).expand(&indices.dims()),
    };
    let include_self = !c.has("include_self") || c.flag("include_self");
    x.scatter_along(axis, checked(indices, x.dims()[axis]), rows, how, include_self)
}

fn scatter_reduce<'a>(c: &Call<'a>) -> Val<'a> {
    let how = match c.text("reduce") {
        "prod" | "multiply" => Combine::Product,
        "mean" => Combine::Mean,
        "amax" | "max" => Combine::Extreme(Reduction::Max),
        "amin" | "min" => Combine::Extreme(Reduction::Min),
        _ => Combine::Sum,
    };
    scatter(c, how)
}

fn masked_scatter<'a>(c: &Call<'a>) -> Val<'a> {
    let (mask, source) = (c.tensor("mask").expand(&c.dims()), c.tensor("source").flat());
    let next = mask.flat().cast(DType::I64).cumulative_sum(0, false).reshape(c.shape()) - 1;
    let next = if source.elements() > 0 { checked(next.max(0), source.dims()[0]) } else { next };
    mask.select(source.take(0, next), c.tensor("self"))
}
