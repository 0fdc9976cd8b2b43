//! The losses whose decompositions would be slow, or have gradients that are not finite.

use hetr_graph::op::CrossEntropy;
use hetr_graph::{DType, Val};

use super::Lower::Map;
use super::Operator;
use super::call::Call;
use super::linear::unflattened;

pub const TABLE: &[Operator] =
    &[("cross_entropy_loss", Map(cross_entropy)), ("binary_cross_entropy", Map(binary))];

/// `count` is what a mean divides by.
fn reduced<'a>(c: &Call<'a>, losses: Val<'a>, count: Val<'a>) -> Val<'a> {
    let total = |x: Val<'a>| x.sum(&Vec::from_iter(0..x.rank()));
    match c.int("reduction") {
        0 => losses,
        1 => total(losses) / total(count),
        _ => total(losses),
    }
}

/// For integer labels. Tracing decomposes that of probabilities.
fn cross_entropy<'a>(c: &Call<'a>, logits: Val<'a>) -> Val<'a> {
    let (logits, axis) = match unflattened(c.tensor("self")).cast(logits.dtype()) {
        rows if logits.rank() == 2 => (rows, rows.rank() - 1),
        _ => (logits, logits.rank().min(2) - 1),
    };
    let (classes, mut ty) = (logits.dims()[axis], logits.ty());
    ty.dims.remove(axis);
    let labels = c.value_as("target", DType::I64).reshape(&ty.shape());
    let counts = labels.ne(c.int("ignore_index"));
    let labels = labels.masked(counts).checked_on(classes);
    let weights = c.optional_value("weight");
    let own = weights.map_or(logits.like(1), |weights| weights.take(0, labels));
    let mut losses = logits.apply(CrossEntropy { axis }, &[labels], ty) * own;
    let smoothing = c.float("label_smoothing");
    if smoothing > 0.0 {
        let logs = logits.log_softmax(axis);
        let logs = weights.map_or(logs, |weights| logs * weights.along(axis, logs.rank()));
        losses = losses * (1.0 - smoothing) - logs.mean(&[axis]).squeeze(&[axis]) * smoothing;
    }
    reduced(c, losses.masked(counts), counts.select(own, 0))
}

/// As in PyTorch, the logarithms stop at -100, and the gradient's divisor at 1e-12.
fn binary<'a>(c: &Call<'a>, p: Val<'a>) -> Val<'a> {
    let (target, fixed) = (c.value("target"), p.detach());
    let losses = (target - 1.0) * (-fixed).log1p().max(-100) - target * fixed.log().max(-100);
    let slope = (fixed - target.detach()) / (fixed * (1.0 - fixed)).max(1e-12);
    let losses = if c.trains { losses + (p - fixed) * slope } else { losses };
    let losses = c.optional_value("weight").map_or(losses, |weight| losses * weight);
    reduced(c, losses, p.like(p.elements()))
}
