//! Softmax and the normalisations.

use hetr_graph::Val;

use super::Lower::{Many, Map};
use super::Operator;
use super::call::Call;

pub const TABLE: &[Operator] = &[
    ("_softmax", Map(|c, x| c.along(x).0.softmax(c.along(x).1))),
    ("_safe_softmax", Map(|c, x| c.along(x).0.safe_softmax(c.along(x).1))),
    ("_log_softmax", Map(|c, x| c.along(x).0.log_softmax(c.along(x).1))),
    ("native_layer_norm", Many(layer_norm)),
    ("native_group_norm", Many(group_norm)),
    ("_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats", Many(batch_norm)),
    ("_native_batch_norm_legit_no_training", Many(batch_norm)),
];

/// `y` with the op's weight and bias, which `shaped` turns to fit it.
fn affine<'a>(c: &Call<'a>, y: Val<'a>, shaped: impl Fn(Val<'a>) -> Val<'a>) -> Val<'a> {
    let y = c.optional_value("weight").map_or(y, |weight| y * shaped(weight));
    c.optional_value("bias").map_or(y, |bias| y + shaped(bias))
}

/// `y`, the mean, and the reciprocal of the standard deviation.
fn with_statistics<'a>(c: &Call<'a>, y: Val<'a>, moments: (Val<'a>, Val<'a>)) -> Vec<Val<'a>> {
    vec![y, moments.0, 1.0 / (moments.1 + c.float("eps")).sqrt()]
}

fn layer_norm<'a>(c: &Call<'a>) -> Vec<Val<'a>> {
    let x = c.value("input");
    let first = x.rank() - c.ints("normalized_shape").len();
    let (mean, variance) = x.moments(&Vec::from_iter(first..x.rank()));
    let y = match c.float("eps") {
        eps @ 0.0.. => x.merge(first..x.rank()).layer_norm(first, eps).reshape_to(&x.dims()),
        eps => (x - mean) / (variance + eps).sqrt(),
    };
    with_statistics(c, affine(c, y, |x| x), (mean.detach(), variance.detach()))
}

fn group_norm<'a>(c: &Call<'a>) -> Vec<Val<'a>> {
    let (x, groups) = (c.value("input"), c.int("group") as usize);
    let y = x.group_norm(groups, c.float("eps")).reshape_to(&x.dims());
    let moments = x.split(1, groups).moments(&Vec::from_iter(2..=x.rank()));
    with_statistics(c, affine(c, y, |own| own.along(1, x.rank())), moments)
}

/// The last two results are the next running statistics, whose variance is the unbiased one.
fn batch_norm<'a>(c: &Call<'a>) -> Vec<Val<'a>> {
    let x = c.value("input");
    let shaped = |own: Val<'a>| own.along(1, x.rank());
    let running = c.has("running_mean").then(|| [c.value("running_mean"), c.value("running_var")]);
    let (mean, variance) = match running.filter(|_| !c.flag("training")) {
        Some([mean, variance]) => (shaped(mean), shaped(variance)),
        None => x.moments(&Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1))),
    };
    let scale = 1.0 / (variance + c.float("eps")).sqrt();
    let y = (x - mean) * c.optional_value("weight").map_or(scale, |weight| scale * shaped(weight));
    let y = c.optional_value("bias").map_or(y, |bias| y + shaped(bias));
    let (mean, variance) = (mean.detach(), variance.detach());
    let mut values = with_statistics(c, y, (mean, variance));
    let (count, momentum) = ((x.elements() / x.len(1).max(1)) as f64, c.float("momentum"));
    let next = |(old, new): (Val<'a>, Val<'a>)| match c.flag("training") {
        true => old * (1.0 - momentum) + new.reshape_to(&old.dims()) * momentum,
        false => old,
    };
    let unbiased = variance * (count / (count - 1.0));
    values.extend(running.into_iter().flatten().zip([mean, unbiased]).map(next));
    values
}
