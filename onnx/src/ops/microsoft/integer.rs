//! Ops on bytes: those that quantize their input in each call, and those between two fixed scales.

use std::ops::Range;

use hetr_graph::{DType, Val};

use super::fused::embedded;
use super::{on_images, plus};
use crate::call::Call;
use crate::ops::integer::{Levels, Product};
use crate::ops::linear::transposed;
use crate::ops::quantize::{quantized_dynamically, saturated};
use crate::ops::{Operator, Values, many, one, recurrent};
use crate::{Result, ensure};

const UNARY: &[usize] = &[1, 3];

pub const TABLE: &[Operator] = &[
    one("com.microsoft.DynamicQuantizeMatMul", |c| {
        Ok(plus(c, dynamic_matmul(c.ranked(0, 1..)?, Quantized::at(c, [1, 2, 3])?), 4))
    })
    .settings(&[2]),
    one("com.microsoft.MatMulIntegerToFloat", |c| {
        Ok(plus(c, Quantized::at(c, [0, 2, 4])?.times(Quantized::at(c, [1, 3, 5])?), 6)
            .cast(c.input(2)?.dtype()))
    })
    .settings(&[2, 3]),
    many("com.microsoft.DynamicQuantizeLSTM", dynamic_lstm).settings(&[5, 6, 8, 10]),
    one("com.microsoft.QGemm", gemm).settings(&[1, 4, 7]),
    many("com.microsoft.QEmbedLayerNormalization", |c| {
        embedded(c, None, |at, values| {
            Ok(Quantized { values, ..Quantized::at(c, [at, at + 6, at + 11])? }.restored())
        })
    })
    .settings(&[8, 9, 10, 11, 12]),
    one("com.microsoft.QLinearConv", |c| {
        on_images(c, "QLinearConv", c.operands.clone(), c.flag("channels_last", false))
    })
    .settings(&[1, 4, 6]),
    one("com.microsoft.QLinearAdd", add).settings(&[1, 4, 6]),
    one("com.microsoft.QLinearMul", |c| stored(c, restored(c, 0)? * restored(c, 3)?, 6))
        .settings(&[1, 4, 6]),
    one("com.microsoft.QLinearSigmoid", |c| unary(c, "Sigmoid")).settings(UNARY),
    one("com.microsoft.QLinearLeakyRelu", |c| unary(c, "LeakyRelu")).settings(UNARY),
    one("com.microsoft.QLinearReduceMean", |c| unary(c, "ReduceMean")).settings(UNARY),
    one("com.microsoft.QLinearSoftmax", softmax).settings(UNARY),
    one("com.microsoft.QLinearAveragePool", |c| pool(c, "AveragePool")).settings(UNARY),
    one("com.microsoft.QLinearGlobalAveragePool", |c| pool(c, "GlobalAveragePool")).settings(UNARY),
    one("com.microsoft.QLinearConcat", concat).settings(&[0, 3, 6, 9, 12, 15, 18, 21, 24]),
    one("com.microsoft.QLinearWhere", |c| {
        let chosen = c.input(0)?.select(restored(c, 1)?, restored(c, 4)?);
        stored_like(c, chosen / c.input(7)?, 8, c.input(1)?)
    })
    .settings(&[2, 5, 7]),
];

/// Integers that stand for floats.
#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    pub values: Val<'a>,
    scale: Val<'a>,
    zero: Val<'a>,
}

impl<'a> Quantized<'a> {
    /// From the positions of its values, its scale and its zero point.
    pub fn at(c: &Call<'a>, [values, scale, zero]: [usize; 3]) -> Result<Self> {
        let (values, lone) =
            (
                c.ranked(values, 0..)?,
                |x: Val<'a>| if x.elements() == 1 { x.reshape(&[]) } else { x },
            );
        Ok(Self {
            values,
            scale: lone(c.input(scale)?).cast(DType::F32),
            zero: c.optional(zero).map_or(values.like(0), lone),
        })
    }

    fn restored(self) -> Val<'a> {
        (self.values.cast(DType::F32) - self.zero.cast(DType::F32)) * self.scale
    }

    fn sums(self, other: Self) -> Val<'a> {
        if self.values.rank().min(other.values.rank()) == 0 {
            return self.values.emitter.fail("a scalar is no matrix".into(), self.values);
        }
        let [a, b] = [self, other].map(|own| Levels { values: own.values, zero: own.zero });
        Product::Matmul.of_levels(a, b)
    }

    /// Their matmul, in f32.
    pub fn times(self, other: Self) -> Val<'a> {
        self.sums(other).cast(DType::F32) * (self.scale * other.scale)
    }
}

fn dynamic_matmul<'a>(x: Val<'a>, weights: Quantized<'a>) -> Val<'a> {
    let [values, scale, zero] = quantized_dynamically(x);
    Quantized { values, scale, zero }.times(weights)
}

/// Its weights are `[direction, input, unit]`, and it quantizes its state anew in each round.
fn dynamic_lstm<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let of = |input: usize| {
        let values = c.ranked(input, 3..=3)?;
        let fitted = |position| {
            let own = c.ranked(position, 1..=2)?;
            ensure!(
                own.len(0) == values.len(0),
                "input {position} is not for {} directions",
                values.len(0)
            );
            Ok(own)
        };
        Result::Ok([values, fitted(6 + 2 * input)?, fitted(7 + 2 * input)?])
    };
    let all = [of(1)?, of(2)?];
    let multiply = |x, [input, direction]: [usize; 2], _: Range<usize>| {
        let [values, scale, zero] = all[input - 1].map(|own| own.at(0, direction));
        dynamic_matmul(x, Quantized { values, scale, zero })
    };
    recurrent::layer(
        c,
        &recurrent::LONG_SHORT,
        all.map(|own| own[0].move_axis(2, 1).shape()),
        &multiply,
    )
}

fn gemm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let operand = |first: usize, name| {
        let values = transposed(c.ranked(first, 2..=2)?, c.flag(name, false));
        Result::Ok(Quantized { values, ..Quantized::at(c, [first, first + 1, first + 2])? })
    };
    let (a, b) = (operand(0, "transA")?, operand(3, "transB")?);
    let (sums, scale) =
        (plus(c, a.sums(b), 6).cast(DType::F32), a.scale * b.scale * c.float("alpha", 1.0));
    c.optional(7).map_or(Ok(sums * scale), |own| stored_like(c, sums * (scale / own), 8, a.values))
}

/// The input at `first`, whose scale and zero point follow it.
fn restored<'a>(c: &Call<'a>, first: usize) -> Result<Val<'a>> {
    Ok(Quantized::at(c, [first, first + 1, first + 2])?.restored())
}

/// `steps` from the zero point at a position, in the dtype of that or else of `like`.
fn stored_like<'a>(c: &Call<'a>, steps: Val<'a>, zero: usize, like: Val<'a>) -> Result<Val<'a>> {
    let zero = c.optional(zero).map_or(like.like(0), |zero| zero.reshape(&[]));
    Ok(saturated(steps.round() + zero.cast(DType::F32), zero.dtype()))
}

/// `y` quantized by the scale at a position, and the zero point after it.
fn stored<'a>(c: &Call<'a>, y: Val<'a>, scale: usize) -> Result<Val<'a>> {
    stored_like(c, y / c.input(scale)?.reshape(&[]), scale + 1, c.input(0)?)
}

fn add<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (a, b, scale) =
        (Quantized::at(c, [0, 1, 2])?, Quantized::at(c, [3, 4, 5])?, c.input(6)?.reshape(&[]));
    let steps = |own: Quantized<'a>| Quantized { scale: own.scale / scale, ..own }.restored();
    stored_like(c, steps(a) + steps(b), 7, a.values)
}

fn unary<'a>(c: &Call<'a>, op: &str) -> Result<Val<'a>> {
    stored(c, c.lower_as(op, vec![Some(restored(c, 0)?)])?[0], 3)
}

fn pool<'a>(c: &Call<'a>, op: &str) -> Result<Val<'a>> {
    stored(c, on_images(c, op, vec![Some(restored(c, 0)?)], c.flag("channels_last", false))?, 3)
}

fn softmax<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = restored(c, 0)?;
    let axis = c.axis(-1, x.rank())?;
    let classes = if c.int("opset", 13) < 13 { x.merge(axis..x.rank()) } else { x };
    stored(c, classes.softmax(axis).reshape_to(&x.dims()), 3)
}

fn concat<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let part = |first| {
        stored_like(c, restored(c, first)? / c.input(0)?.reshape(&[]), 1, c.input(first)?).map(Some)
    };
    let parts = (2..c.operands.len()).step_by(3).map(part).collect::<Result<_>>()?;
    Ok(c.lower_as("Concat", parts)?[0])
}
