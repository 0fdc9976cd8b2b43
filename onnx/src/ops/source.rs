//! Ops that make tensors from their attributes, from shapes, or at random.

use std::f64::consts::TAU;

use hetr_graph::{DType, Dim, Val};

use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Constant", constant),
    one("ConstantOfShape", constant_of_shape).known(&[0]),
    one("MelWeightMatrix", mel_weights).known(&[0, 1, 2, 3, 4]).settings(&[3, 4]),
    one("Range", range).known(&[0, 1, 2]),
    one("EyeLike", eye),
    one("HannWindow", |c| window(c, [0.5, 0.5, 0.0])).known(&[0]),
    one("HammingWindow", hamming).known(&[0]),
    one("BlackmanWindow", |c| window(c, [0.42, 0.5, 0.08])).known(&[0]),
    one("RandomUniform", |c| random(c, None, false)),
    one("RandomUniformLike", |c| random(c, Some(c.input(0)?), false)),
    one("RandomNormal", |c| random(c, None, true)),
    one("RandomNormalLike", |c| random(c, Some(c.input(0)?), true)),
];

fn constant<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let name = c.node.attributes.keys().find(|name| name.contains("value"));
    Ok(match name.map_or("", |name| name) {
        "value" => c.emitter.constant(c.tensor("value")?.ok_or("its value is not a tensor")?),
        name @ "value_int" => c.emitter.scalar(DType::I64, c.int(name, 0)),
        name @ "value_ints" => c.emitter.vector(DType::I64, c.ints(name).unwrap_or_default()),
        name @ "value_float" => c.emitter.scalar(DType::F32, c.float(name, 0.0)),
        name @ "value_floats" => {
            let floats = c.floats(name).unwrap_or_default();
            c.emitter.table(DType::F32, &[floats.len()], |at| f64::from(floats[at[0]]))
        }
        name => return Err(format!("a value given as {name:?} is not supported")),
    })
}

fn constant_of_shape<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let value = c
        .tensor("value")?
        .map_or(c.emitter.scalar(DType::F32, 0), |value| c.emitter.constant(value));
    Ok(value.reshape(&[]).expand(&c.emitter.dims(&call::shape(&c.known_as(0)?)?)))
}

fn range<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let first = c.input(0)?.reshape(&[]);
    let count = if first.is_float() {
        let [start, limit, step] = [0, 1, 2].map(|position| c.known_scalar::<f64>(position));
        let count = ((limit? - start?) / step?).ceil();
        ensure!(count.is_finite(), "it has {count} elements");
        count as i64
    } else {
        let [start, limit, step] =
            [0, 1, 2].map(|position| c.known_scalar::<i64>(position).map(i128::from));
        let (span, step) = (limit? - start?, step?);
        ensure!(step != 0, "its step is zero");
        ((span + step - step.signum()) / step).clamp(0, i64::MAX.into()) as i64
    };
    let counter =
        c.emitter.iota(c.emitter.dim(call::length(count.max(0))?)).cast(first.dtype().widened());
    let step = c.input(2)?.reshape(&[]);
    Ok(match (first.number(), step.number()) {
        (Some(0.0), Some(1.0)) => counter,
        _ => counter * step.widened() + first.widened(),
    }
    .cast(first.dtype()))
}

fn eye<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 2..=2)?;
    Ok((x.positions(1) - x.positions(0)).eq(c.int("k", 0)).cast(c.dtype("dtype", x.dtype())?))
}

fn hamming<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    match c.opset() {
        ..29 => window(c, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
        _ => window(c, [c.float("alpha", 0.54), c.float("beta", 0.46), 0.0]),
    }
}

fn window<'a>(c: &Call<'a>, [a, b, d]: [f64; 3]) -> Result<Val<'a>> {
    let len = call::length(c.known_scalar(0)?)?;
    let step = TAU / (len as f64 - if c.flag("periodic", true) { 0.0 } else { 1.0 });
    let element = |angle: f64| a - b * angle.cos() + d * (2.0 * angle).cos();
    Ok(c.emitter
        .table(c.dtype("output_datatype", DType::F32)?, &[len], |at| element(at[0] as f64 * step)))
}

/// Triangles whose corners are evenly spaced in mels, each rounded down to a bin of the spectrum.
fn mel_weights<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (bands, len, rate) = (
        call::length(c.known_scalar(0)?)?,
        call::length(c.known_scalar(1)?)?,
        c.known_scalar::<f64>(2)?,
    );
    let [low, high] =
        [c.known_scalar::<f64>(3)?, c.known_scalar(4)?].map(|hertz| (hertz / 700.0).ln_1p());
    let corner = |at: usize| {
        let hertz = 700.0 * (low + (high - low) * at as f64 / (bands + 2) as f64).exp_m1();
        ((len + 1) as f64 * hertz / rate).floor()
    };
    Ok(c.emitter.table(c.dtype("output_datatype", DType::F32)?, &[len / 2 + 1, bands], |at| {
        let (bin, [left, top, right]) = (at[0] as f64, [0, 1, 2].map(|step| corner(at[1] + step)));
        let foot = if bin < top { left } else { right };
        if bin == top {
            1.0
        } else {
            ((bin - foot) / (top - foot)).max(0.0) * f64::from(foot != top)
        }
        .max(0.0)
    }))
}

/// Draws from `[0, 1)` that depend on the call, the node, the `stream` and the position.
pub fn uniform<'a>(c: &Call<'a>, stream: i64, dtype: DType, dims: &[Dim]) -> Result<Val<'a>> {
    let key = (c.random()? * (1i64 << 53)).cast(DType::I64) + stream;
    Ok(key.uniform(dtype, dims))
}

fn random<'a>(c: &Call<'a>, like: Option<Val<'a>>, is_normal: bool) -> Result<Val<'a>> {
    let dtype = c.dtype("dtype", like.map_or(DType::F32, Val::dtype))?;
    let shape = call::shape(c.ints("shape").unwrap_or_default())?;
    let dims = like.map_or(c.emitter.dims(&shape), Val::dims);
    let draw = |stream| match c.is_evaluated() {
        true => Ok(c.emitter.scalar(dtype.widened(), 0.5).expand(&dims)),
        false => uniform(c, stream, dtype, &dims),
    };
    let value = if is_normal {
        let normal = draw(0)?.normal(draw(1)?);
        normal * c.float("scale", 1.0) + c.float("mean", 0.0)
    } else {
        draw(0)? * (c.float("high", 1.0) - c.float("low", 0.0)) + c.float("low", 0.0)
    };
    Ok(value.cast(dtype))
}
