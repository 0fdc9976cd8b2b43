//! Reductions, running results and sorting.

use hetr_graph::{DType, Reduction, Val};

use super::Lower::{Many, Map, One};
use super::Operator;
use super::call::Call;

pub const TABLE: &[Operator] = &[
    ("sum sum.dim_IntList", Map(|c, x| x.sum(&c.axes("dim", x)))),
    ("mean mean.dim", Map(|c, x| x.mean(&c.axes("dim", x)))),
    ("prod prod.dim_int", Map(|c, x| c.axes("dim", x).into_iter().fold(x, Val::prod))),
    ("amax max", Map(|c, x| x.reduce_keepdims(Reduction::Max, &c.axes("dim", x)))),
    ("amin min", Map(|c, x| x.reduce_keepdims(Reduction::Min, &c.axes("dim", x)))),
    ("any any.dim any.dims", One(|c| quantify(c, Reduction::Max))),
    ("all all.dim all.dims", One(|c| quantify(c, Reduction::Min))),
    ("argmax", One(|c| extreme(c, Reduction::Max)[1])),
    ("argmin", One(|c| extreme(c, Reduction::Min)[1])),
    ("max.dim", Many(|c| extreme(c, Reduction::Max))),
    ("min.dim", Many(|c| extreme(c, Reduction::Min))),
    ("var.correction", Map(variance)),
    ("std.correction", Map(|c, x| variance(c, x).root(2.0))),
    ("logsumexp", Map(log_sum_exp)),
    ("linalg_vector_norm", Map(norm)),
    ("cumsum", Map(|c, x| c.along(x).0.cumulative_sum(c.along(x).1, false))),
    ("cumprod", Map(|c, x| c.along(x).0.scan(c.along(x).1, false, |a, b| a * b))),
    ("sort sort.stable", Many(|c| sorted(c, c.flag("descending")))),
    ("topk", Many(|c| sorted(c, c.flag("largest")))),
];

/// Unlike in the other reductions, an empty list of axes means none.
fn quantify<'a>(c: &Call<'a>, which: Reduction) -> Val<'a> {
    let x = c.value_as("self", DType::Bool);
    if c.has("dim") && c.ints("dim").is_empty() {
        x
    } else {
        x.reduce_keepdims(which, &c.axes("dim", x))
    }
}

/// The first extreme gets all the gradient.
fn extreme<'a>(c: &Call<'a>, which: Reduction) -> Vec<Val<'a>> {
    let (x, axis) = c.along(c.tensor("self"));
    let value = match c.trains && x.is_float() {
        true => x.first_extreme(which, axis),
        false => x.reduce_keepdims(which, &[axis]),
    };
    vec![value, x.arg_extreme(which, axis, false)]
}

fn variance<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let axes = c.axes("dim", x);
    let count: usize = axes.iter().map(|&axis| x.len(axis)).product();
    let correction = if c.has("correction") { c.float("correction") } else { 1.0 };
    let centred = x - x.mean(&axes);
    (centred * centred).sum(&axes) / (count as f64 - correction).max(0.0)
}

fn log_sum_exp<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    x.log_sum_exp(&c.axes("dim", x))
}

fn norm<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let axes = c.axes("dim", x);
    match c.float("ord") {
        0.0 => x.ne(0).cast(x.dtype()).sum(&axes),
        1.0 => x.abs().sum(&axes),
        2.0 => (x * x).sum(&axes).root(2.0),
        f64::INFINITY => x.abs().reduce_keepdims(Reduction::Max, &axes),
        f64::NEG_INFINITY => x.abs().reduce_keepdims(Reduction::Min, &axes),
        // A zero gets no gradient, where the power's would be infinite.
        p => x.eq(0).select(x.detach(), x).abs().pow(p).sum(&axes).root(p),
    }
}

fn sorted<'a>(c: &Call<'a>, descending: bool) -> Vec<Val<'a>> {
    let (x, axis) = c.along(c.tensor("self"));
    let x = if x.dtype() == DType::Bool { x.cast(DType::I32) } else { x };
    x.top_k(axis, c.shape().get(axis).copied().unwrap_or(1), descending).into()
}
