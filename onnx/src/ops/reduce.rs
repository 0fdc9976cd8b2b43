//! Reductions, running sums and losses.

use hetr_graph::{DType, Reduction, Val};

use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

const fn reduction(
    name: &'static str,
    lower: for<'a> fn(&Call<'a>) -> Result<Val<'a>>,
) -> Operator {
    one(name, lower).formula().known(&[1])
}

pub const TABLE: &[Operator] = &[
    reduction("ReduceSum", |c| over_axes(c, |x, axes| x.sum(axes))),
    reduction("ReduceMean", |c| over_axes(c, mean)),
    reduction("ReduceMax", |c| extremes(c, Reduction::Max)),
    reduction("ReduceMin", |c| extremes(c, Reduction::Min)),
    reduction("ReduceProd", |c| over_axes(c, |x, axes| axes.iter().copied().fold(x, Val::prod))),
    reduction("ReduceL1", |c| over_axes(c, |x, axes| x.abs().sum(axes))),
    reduction("ReduceL2", |c| {
        over_axes(c, |x, axes| real(x * x).sum(axes).root(2.0).cast(x.dtype()))
    }),
    reduction("ReduceSumSquare", |c| over_axes(c, |x, axes| (x * x).sum(axes))),
    reduction("ReduceLogSum", |c| over_axes(c, |x, axes| real(x).sum(axes).log().cast(x.dtype()))),
    reduction("ReduceLogSumExp", |c| {
        over_axes(c, |x, axes| real(x).log_sum_exp(axes).cast(x.dtype()))
    }),
    reduction("CumSum", |c| running(c, 0, Val::cumulative_sum)),
    reduction("CumProd", |c| running(c, 1, |x, axis, reverse| x.scan(axis, reverse, |a, b| a * b))),
    one("LogCumSumExp", |c| {
        Ok(c.input(0)?.scan(c.axis(0, c.input(0)?.rank())?, false, Val::log_add_exp))
    })
    .formula(),
    one("NegativeLogLikelihoodLoss", |c| likelihood_loss(c, c.ranked(0, 2..)?))
        .formula()
        .settings(&[2]),
    many("SoftmaxCrossEntropyLoss", cross_entropy).formula().settings(&[2]),
];

/// That of nothing is zero, as in ONNX Runtime. PyTorch's export of an empty embedding bag relies on it.
fn mean<'a>(x: Val<'a>, axes: &[usize]) -> Val<'a> {
    if x.elements() == 0 { x.sum(axes) } else { x.mean(axes) }
}

fn real(x: Val<'_>) -> Val<'_> {
    if x.is_float() { x } else { x.cast(DType::F64) }
}

fn reduced_axes(c: &Call<'_>) -> Result<Vec<usize>> {
    let rank = c.input(0)?.rank();
    let axes = call::axes(&c.ints_or_input("axes", 1)?.unwrap_or_default(), rank)?;
    let is_all = axes.is_empty() && !c.flag("noop_with_empty_axes", false);
    Ok(if is_all { (0..rank).collect() } else { axes })
}

fn over_axes<'a>(
    c: &Call<'a>,
    reduce: impl FnOnce(Val<'a>, &[usize]) -> Val<'a>,
) -> Result<Val<'a>> {
    let axes = reduced_axes(c)?;
    let reduced = reduce(c.input(0)?, &axes);
    Ok(if c.flag("keepdims", true) { reduced } else { reduced.squeeze(&axes) })
}

/// Ties share the gradient, but in PyTorch's `max(dim)` and `min(dim)` the first gets it.
fn extremes<'a>(c: &Call<'a>, which: Reduction) -> Result<Val<'a>> {
    over_axes(c, |x, axes| match (&*c.node.aten.op, axes) {
        ("max.dim" | "min.dim", &[axis]) if c.trains => x.first_extreme(which, axis),
        _ => x.reduce_keepdims(which, axes),
    })
}

fn running<'a>(
    c: &Call<'a>,
    identity: i32,
    scan: fn(Val<'a>, usize, bool) -> Val<'a>,
) -> Result<Val<'a>> {
    let (mut x, reverse) = (c.input(0)?, c.flag("reverse", false));
    let axis = call::axis(c.known_scalar(1)?, x.rank())?;
    if c.flag("exclusive", false) {
        let first = usize::from(reverse);
        x = x.pad(axis, [1 - first, first], identity).slice(axis, first..first + x.len(axis));
    }
    Ok(scan(x, axis, reverse))
}

fn cross_entropy<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let logs = c.ranked(0, 2..)?.log_softmax(1);
    Ok(vec![likelihood_loss(c, logs)?, logs])
}

fn likelihood_loss<'a>(c: &Call<'a>, logs: Val<'a>) -> Result<Val<'a>> {
    let labels = c.input(1)?.cast(DType::I64);
    ensure!(labels.rank() + 1 == logs.rank(), "labels {:?} do not fit its scores", labels.shape());
    let counts = match c.ints("ignore_index") {
        Some(_) => labels.ne(c.int("ignore_index", 0)),
        None => c.emitter.scalar(DType::Bool, 1).expand(&labels.dims()),
    };
    let labels = counts.select(labels, 0).checked_on(logs.dims()[1]);
    let weights = c
        .optional(2)
        .map_or(logs.like(1), |weights| weights.reshape(&[logs.len(1)]).take(0, labels));
    let picked = logs.take_along(1, labels.unsqueeze(1)).squeeze(&[1]);
    let (losses, all) = (counts.select(-picked * weights, 0), Vec::from_iter(0..labels.rank()));
    Ok(match c.choice("reduction", &["mean", "sum", "none"])? {
        "none" => losses,
        "sum" => losses.sum(&all).squeeze(&all),
        _ => (losses.sum(&all) / counts.select(weights, 0).sum(&all)).squeeze(&all),
    })
}
