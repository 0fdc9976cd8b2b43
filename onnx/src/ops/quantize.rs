//! Ops on quantized tensors.

use hetr_graph::{DType, Reduction, Val};

use super::convolution::conv_windows;
use super::integer::{Levels, Product, requantized};
use super::{Operator, many, one};
use crate::call::Call;
use crate::{Result, ensure, narrow};

pub const TABLE: &[Operator] = &[
    one("QuantizeLinear", |c| Ok(levels(c)?[1])).settings(&[1]).prepared(narrow::note::<2>),
    one("DequantizeLinear", dequantize).settings(&[1]),
    many("DynamicQuantizeLinear", |c| Ok(quantized_dynamically(c.input(0)?).into())),
    one("MatMulInteger", |c| matmul(c, [0, 2], [1, 3])),
    one("ConvInteger", |c| convolution(c, [0, 2], [1, 3])),
    one("QLinearMatMul", |c| {
        rescaled(c, matmul(c, [0, 2], [3, 5])?, per_row(c.input(1)?), c.input(4)?)
    })
    .settings(&[1, 4, 6]),
    one("QLinearConv", quantized_convolution).settings(&[1, 4, 6]),
];

/// Whole floats as the nearest values of an integer dtype.
pub fn saturated(x: Val<'_>, dtype: DType) -> Val<'_> {
    x.clamp(Reduction::Max.identity(dtype), Reduction::Min.identity(dtype)).cast(dtype)
}

/// A scale or a zero point, which is for all of `x`, for each index of an axis or for each block.
fn spread<'a>(c: &Call<'a>, parameter: Val<'a>, x: Val<'a>) -> Result<Val<'a>> {
    if parameter.elements() == 1 {
        return Ok(parameter.reshape(&[]));
    }
    let (axis, block) = (c.axis(1, x.rank())?, c.counts("block_size", 1, 0)?[0]);
    ensure!(parameter.rank() == if block == 0 { 1 } else { x.rank() }, "its scale does not fit");
    Ok(match block {
        0 => parameter.along(axis, x.rank()),
        _ => parameter.repeated(axis + 1, block).merge(axis..axis + 2).slice(axis, 0..x.len(axis)),
    })
}

/// `(x, scale, zero point, bounds)` through `QuantizeLinear`, perhaps `Clip`, and `DequantizeLinear`.
/// As in PyTorch, the gradient passes straight through where nothing is cut off.
pub const FAKE_QUANTIZE: &Operator = &one("DequantizeLinear", |c| {
    let ([x, scale], [levels, stored]) = (c.inputs()?, levels(c)?);
    let stored = c.optional(3).map_or(stored, |low| stored.max(low));
    let stored = c.optional(4).map_or(stored, |high| stored.min(high));
    let y = restored(c, stored)?.cast(scale.dtype());
    let fits = stored.cast(levels.dtype()).eq(levels);
    Ok(if c.trains { y.with_gradient_of(fits.select(x.cast(y.dtype()), 0)) } else { y })
})
.settings(&[1]);

/// The whole floats that stand for the first input, and the nearest integers that its type has.
fn levels<'a>(c: &Call<'a>) -> Result<[Val<'a>; 2]> {
    let [x, scale] = c.inputs()?;
    let narrow = narrow::of(c.int("narrow_type", c.int("output_dtype", 0)));
    let usual = c.optional(2).map_or(DType::U8, Val::dtype);
    let dtype = narrow.map_or_else(|| c.dtype("output_dtype", usual), |(dtype, _)| Ok(dtype))?;
    let precision = c.dtype("precision", scale.dtype())?;
    let [x, scale] = [x, spread(c, scale, x)?].map(|operand| operand.rounded_to(precision));
    let quotient = requantized(x, scale).unwrap_or_else(|| x / scale);
    let steps = quotient.widened().rounded_to(precision).widened().round();
    let zero = c.optional(2).map_or(Ok(steps.like(0)), |zero| spread(c, zero, x))?;
    let levels = steps + zero.cast(steps.dtype());
    let bounded = narrow
        .map(narrow::range)
        .map_or(levels, |range| levels.clamp(*range.start(), *range.end()));
    Ok([levels, saturated(bounded, dtype)])
}

/// The floats that the quantized `x` stands for.
fn restored<'a>(c: &Call<'a>, x: Val<'a>) -> Result<Val<'a>> {
    let scale = c.input(1)?;
    let zero = c.optional(2).map_or(Ok(x.like(0)), |zero| spread(c, zero, x))?;
    let float = scale.dtype().widened();
    let steps = match x.dtype().size() {
        // Their difference is exact.
        1 => x.cast(float) - zero.cast(float),
        _ => (x.widened() - zero.widened()).cast(float),
    };
    Ok(steps * spread(c, scale, x)?.widened())
}

fn dequantize<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    Ok(restored(c, c.input(0)?)?.cast(c.dtype("output_dtype", c.input(1)?.dtype())?))
}

/// Bytes that span the range of `x`, their scale and their zero point.
pub fn quantized_dynamically(x: Val<'_>) -> [Val<'_>; 3] {
    let (x_base, _) = x.base();
    let axes: Vec<_> = (0..x_base.rank()).collect();
    let (others, last) = axes.split_at(axes.len().saturating_sub(1));
    // Both extremes of each row come first, since one kernel can find them as it computes the row.
    let by_row =
        [Reduction::Min, Reduction::Max].map(|which| (which, x_base.reduce_keepdims(which, last)));
    let [low, high] = by_row.map(|(which, rows)| {
        rows.reduce_keepdims(which, others).squeeze(&axes).binary(which.binary(), 0)
    });
    let scale = high.gt(low).select((high - low) / 255.0, 1);
    let zero = (-low / scale).clamp(0, 255).round();
    [saturated((x / scale).round() + zero, DType::U8), scale, zero.cast(DType::U8)]
}

/// A left operand's parameter may be a vector with an element for each row.
fn per_row(parameter: Val<'_>) -> Val<'_> {
    if parameter.rank() == 1 { parameter.along(0, 2) } else { parameter }
}

/// The input at the first position, with the zero point at the second, which `place` arranges.
fn operand<'a>(
    c: &Call<'a>,
    [position, zero]: [usize; 2],
    place: impl Fn(Val<'a>) -> Val<'a>,
) -> Result<Levels<'a>> {
    let values = c.ranked(position, 1..)?;
    let placed = |zero: Val<'a>| if zero.elements() == 1 { zero.reshape(&[]) } else { place(zero) };
    Ok(Levels { values, zero: c.optional(zero).map_or(values.like(0), placed) })
}

fn matmul<'a>(c: &Call<'a>, a: [usize; 2], b: [usize; 2]) -> Result<Val<'a>> {
    Ok(Product::Matmul.of_levels(operand(c, a, per_row)?, operand(c, b, |zero| zero)?))
}

fn convolution<'a>(c: &Call<'a>, x: [usize; 2], weights: [usize; 2]) -> Result<Val<'a>> {
    let rank = c.ranked(0, 3..)?.rank();
    let x = operand(c, x, |zero| zero.along(1, rank))?;
    let weights = operand(c, weights, |zero| zero.along(0, rank))?;
    let windows = conv_windows(c, x.values, weights.values)?;
    Ok(Product::Convolution(c.count("group")?, &windows).of_levels(x, weights))
}

fn quantized_convolution<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let sums = convolution(c, [0, 2], [3, 5])?;
    let sums = c.optional(8).map_or(sums, |bias| sums + bias.along(1, sums.rank()));
    rescaled(c, sums, c.input(1)?, c.input(4)?.along(1, sums.rank()))
}

/// Sums of products of two quantized tensors with these scales, quantized for the output.
fn rescaled<'a>(c: &Call<'a>, sums: Val<'a>, a: Val<'a>, b: Val<'a>) -> Result<Val<'a>> {
    let (factor, zero) = (a.widened() * b.widened() / c.input(6)?.widened(), c.input(7)?);
    let steps = (sums.cast(factor.dtype()) * factor).round();
    Ok(saturated(steps + zero.cast(steps.dtype()), zero.dtype()))
}
