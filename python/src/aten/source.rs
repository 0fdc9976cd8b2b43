//! Tensors that come from nowhere, and random draws.

use hetr_graph::{DType, Kind, Val};

use super::Lower::{Many, One};
use super::Operator;
use super::call::Call;

pub const TABLE: &[Operator] = &[
    ("full", One(|c| c.value("fill_value"))),
    ("scalar_tensor", One(|c| c.value("s"))),
    ("fill.Scalar fill.Tensor", One(|c| c.value("value"))),
    ("empty.memory_format empty_strided", One(|c| c.emitter.scalar(c.dtype(), 0))),
    ("arange.start_step", One(range)),
    ("rand", One(rand)),
    ("randn", One(|c| uniform(c, 0).normal(uniform(c, 1)))),
    ("native_dropout", Many(dropout)),
];

fn range<'a>(c: &Call<'a>) -> Val<'a> {
    let dtype = if c.dtype().kind() == Kind::Float { DType::F64 } else { DType::I64 };
    let steps = c.emitter.iota(c.dims()[0]);
    match [c.float("start"), c.float("step")] {
        [0.0, 1.0] => steps,
        _ => steps.cast(dtype) * c.value_as("step", dtype) + c.value_as("start", dtype),
    }
}

fn uniform<'a>(c: &Call<'a>, stream: usize) -> Val<'a> {
    c.key(stream).uniform(c.dtype(), &c.dims())
}

/// Rounding to 16 bits must not give one.
fn rand<'a>(c: &Call<'a>) -> Val<'a> {
    match c.dtype() {
        DType::BF16 => uniform(c, 0).min(1.0 - 2f64.powi(-8)),
        DType::F16 => uniform(c, 0).min(1.0 - 2f64.powi(-11)),
        _ => uniform(c, 0),
    }
}

/// What is left of `x`, and where.
pub fn dropped<'a>(c: &Call<'a>, x: Val<'a>, rate: f64) -> Vec<Val<'a>> {
    let kept = c.key(0).uniform(DType::F32, &x.dims()).ge(rate);
    vec![(x * if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 }).masked(kept), kept]
}

fn dropout<'a>(c: &Call<'a>) -> Vec<Val<'a>> {
    let is_on = !c.has("train") || c.flag("train");
    dropped(c, c.value("input"), if is_on { c.float("p") } else { 0.0 })
}
