//! Softmax and the normalisations.

use hetr_graph::{DType, Reduction, Val};

use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::program::Node;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Softmax", |c| over_classes(c, Val::softmax)),
    one("LogSoftmax", |c| over_classes(c, Val::log_softmax)).formula(),
    one("Hardmax", |c| over_classes(c, hardmax)),
    many("LayerNormalization", layer_norm).weights(&[1, 2]),
    one("RMSNormalization", rms_norm).weights(&[1]),
    many("BatchNormalization", batch_norm).formula().weights(&[1, 2]).statistics(&[3, 4]),
    one("InstanceNormalization", |c| group_norm(c, c.ranked(0, 2..)?.len(1)))
        .formula()
        .weights(&[1, 2]),
    one("GroupNormalization", |c| group_norm(c, c.count("num_groups")?)).formula().weights(&[1, 2]),
    one("MeanVarianceNormalization", mean_variance_norm).formula(),
    one("LpNormalization", lp_norm).formula(),
    one("LRN", local_response_norm).formula(),
];

/// `(x, old value)` to the next running mean and variance, with the attributes of their batch norm.
pub static RUNNING_STATISTICS: [Operator; 2] = [
    one("BatchNormalization", |c| running_statistic(c, false)).statistics(&[1]),
    one("BatchNormalization", |c| running_statistic(c, true)).statistics(&[1]),
];

/// Before opset 13, the classes are `axis` and all the axes after it.
fn over_classes<'a>(c: &Call<'a>, op: fn(Val<'a>, usize) -> Val<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    if c.opset() >= 13 {
        return Ok(op(x, c.axis(-1, x.rank())?));
    }
    let axis = c.axis(1, x.rank())?;
    Ok(op(x.merge(axis..x.rank()), axis).reshape_to(&x.dims()))
}

fn hardmax(x: Val<'_>, axis: usize) -> Val<'_> {
    x.positions(axis).eq(x.arg_extreme(Reduction::Max, axis, false)).cast(x.dtype())
}

fn layer_norm<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (x, epsilon) = (c.input(0)?.widened(), c.float("epsilon", 1e-5));
    let (axis, scale) = (c.axis(-1, x.rank())?, c.input(1)?);
    let y =
        x.merge(axis..x.rank()).layer_norm(axis, epsilon).reshape_to(&x.dims()) * scale.widened();
    let mut values = vec![c.optional(2).map_or(y, |bias| y + bias.widened()).cast(scale.dtype())];
    if c.wants(1) || c.wants(2) {
        let (mean, variance) = x.moments(&Vec::from_iter(axis..x.rank()));
        let stash = c.dtype("stash_type", DType::F32)?;
        values.extend(
            [mean, 1.0 / (variance + epsilon).sqrt()].map(|statistic| statistic.cast(stash)),
        );
    }
    Ok(values)
}

fn rms_norm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, scale) = (c.input(0)?.widened(), c.input(1)?);
    let square = (x * x).mean(&Vec::from_iter(c.axis(-1, x.rank())?..x.rank()));
    let y = x * (1.0 / (square + c.float("epsilon", 1e-5)).sqrt());
    Ok((y.cast(scale.dtype().widened()) * scale.widened()).cast(scale.dtype()))
}

/// Whether the file has it use the batch's statistics. Older opsets say so by its outputs.
pub fn batch_norm_trains(node: &Node) -> bool {
    let has_statistics = node.outputs.get(1).is_some_and(|name| !name.is_empty());
    node.int("training_mode").map_or(has_statistics, |mode| mode != 0)
}

fn batch_moments(x: Val<'_>) -> (Val<'_>, Val<'_>) {
    x.moments(&Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)))
}

/// The variance is the unbiased estimate, as in PyTorch. Instance norm is exported as a batch norm
/// that has the channels of all samples, and keeps their mean.
fn running_statistic<'a>(c: &Call<'a>, is_variance: bool) -> Result<Val<'a>> {
    let (x, old) = (c.ranked(0, 2..)?.widened(), c.input(1)?);
    let (count, channels) = (x.elements() / x.len(1).max(1), old.elements().max(1));
    if count <= usize::from(is_variance) {
        return Ok(old);
    }
    let (mean, variance) = batch_moments(x);
    let new = if is_variance { variance * (count as f64 / (count - 1) as f64) } else { mean };
    let new = match x.len(1) / channels {
        1 => new,
        samples => new.reshape(&[samples, channels]).mean(&[0]),
    };
    let (wide, kept) = (old.widened(), c.float("momentum", 0.9));
    Ok((wide * kept + new.reshape_to(&old.dims()).cast(wide.dtype()) * (1.0 - kept))
        .cast(old.dtype()))
}

fn batch_norm<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let [x, rest @ ..] = c.inputs::<5>()?;
    let rank = x.rank().max(2) - 1;
    ensure!(x.rank() > 0 && rest.iter().all(|input| input.rank() <= rank), "the ranks do not fit");
    let [scale, bias, mean, variance] = rest.map(|input| input.cast(x.dtype()).trailing(rank));
    let normal = |mean: Val<'a>, variance: Val<'a>| {
        (x - mean) * (scale / (variance + c.float("epsilon", 1e-5)).sqrt()) + bias
    };
    let trains = c.node.modes.follows_mode || batch_norm_trains(c.node);
    if !trains || c.is_evaluated() {
        return Ok(vec![normal(mean, variance), rest[2], rest[3], rest[2], rest[3]]);
    }
    let (new_mean, new_variance) = batch_moments(x);
    let [mean, variance] =
        [new_mean, new_variance].map(|statistic| statistic.merge(0..statistic.rank()));
    let kept = c.float("momentum", 0.9);
    let running = |old: Val<'a>, new: Val<'a>| old * kept + new.cast(old.dtype()) * (1.0 - kept);
    let y = normal(new_mean, new_variance);
    Ok(vec![y, running(rest[2], mean), running(rest[3], variance), mean, variance])
}

fn group_norm<'a>(c: &Call<'a>, groups: usize) -> Result<Val<'a>> {
    let (x, scale, bias) = (c.ranked(0, 2..)?, c.input(1)?, c.input(2)?);
    let y = x.group_norm(groups, c.float("epsilon", 1e-5));
    // Opset 18 has one scale for each group.
    let y = if scale.elements() == x.len(1) { y.reshape(&x.shape()) } else { y };
    Ok((y * scale.along(1, y.rank()) + bias.along(1, y.rank())).reshape(&x.shape()))
}

fn mean_variance_norm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let axes = call::axes(c.ints("axes").unwrap_or(&[0, 2, 3]), x.rank())?;
    let (mean, variance) = x.moments(&if axes.is_empty() { (0..x.rank()).collect() } else { axes });
    Ok((x - mean) / (variance.sqrt() + c.float("epsilon", 1e-9)))
}

fn lp_norm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let axes = [c.axis(-1, x.rank())?];
    let norm = if c.int("p", 2) == 1 { x.abs().sum(&axes) } else { (x * x).sum(&axes).root(2.0) };
    Ok(x / norm.eq(0).select(x.like(1), norm))
}

fn local_response_norm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, size) = (c.ranked(0, 2..)?, c.count("size")?);
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(x.len(1)));
    let (squares, starts) = ((x * x).pad(1, [before, after], 0), 0..=before + after);
    let sum = starts.fold(x.like(0), |sum, start| sum + squares.slice(1, start..start + x.len(1)));
    Ok(x / (sum * (c.float("alpha", 1e-4) / size as f64) + c.float("bias", 1.0))
        .pow(c.float("beta", 0.75)))
}
