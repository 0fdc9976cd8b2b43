//! Weights in [blocks](BlockFormat) of bytes.
//!
//! The last two axes of such a weight are `[part, bytes]`, where a part is some whole blocks. Only
//! the parts have a factor, so a split never cuts a block.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::factors::carrying;
use super::{Applied, Canonical, Composite, Factors, Rules, Signature, ensure, gcd};
use crate::blocks::{Bits, NON_LINEAR, Packed};
use crate::{Axis, BlockFormat, DType, Reduction, Tensor, Type, Val, autodiff, contract};

/// This many activations share a factor when they are rounded to bytes.
pub const ACTIVATION_GROUP: usize = 32;
/// A group is scaled as if it had an element at least this large, so that zeros stay zeros.
pub const MIN_ACTIVATION: f32 = 1e-30;

/// From this many rows on, restoring a weight costs less than a second product with its blocks.
const MIN_RESTORING_ROWS: usize = 96;

/// Checks that the last axis of `blocks` holds that of `floats`.
pub(super) fn check_blocks(
    format: BlockFormat,
    blocks: &Type,
    floats: &Type,
) -> Result<(), String> {
    ensure!(blocks.dtype == DType::U8 && floats.dtype == DType::F32, "it takes bytes and f32");
    let last = |ty: &Type| ty.dims.last().map(|dim| dim.len);
    let bytes = last(floats).and_then(|len| format.bytes_of(len));
    ensure!(
        bytes.is_some() && bytes == last(blocks),
        "the last axis is no whole blocks of {format}"
    );
    Ok(())
}

/// `blocks[.., bytes]` to the f32 `[.., element]` that they stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dequantize {
    /// That of the blocks.
    pub format: BlockFormat,
}

impl Rules for Dequantize {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [blocks] = types.exactly()?;
        ensure!(blocks.rank() == types.result.rank(), "the ranks differ");
        check_blocks(self.format, blocks, types.result)
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(types.result.rank() - 1))
    }

    fn gradient<'e>(&self, _: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        None
    }
}

impl Composite for Dequantize {
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let (layout, emitter) = (self.format.layout(), operands[0].emitter);
        let count = result.elements() / layout.elements;
        // Blocks lie along the last axis, so that a byte of each is one row to gather.
        let bytes = operands[0].cast(DType::I32).reshape(&[count, layout.bytes]).permute(&[1, 0]);
        let table = |value: &dyn Fn(usize) -> i64| {
            emitter.table(DType::I32, &[layout.elements], |at| value(at[0]))
        };
        let column = |value: &dyn Fn(usize) -> i64| table(value).unsqueeze(1);
        let bits = |of: &dyn Fn(usize) -> Bits| {
            let shifted =
                bytes.gather(0, table(&|at| of(at).byte as i64)) / column(&|at| 1 << of(at).shift);
            shifted.remainder(column(&|at| 1 << of(at).width))
        };
        let integer = |of: &dyn Fn(usize) -> Packed| {
            let high = bits(&|at| of(at).high) * column(&|at| 1 << of(at).low.width);
            // To flip the highest bit of a byte is to add it, and drop the carry.
            let flipped = bits(&|at| of(at).low) + high + column(&|at| of(at).flip.into());
            flipped.remainder(256) - column(&|at| of(at).zero.into())
        };
        let half = |first: usize| {
            let [low, high] = [first, first + 1].map(|byte| bytes.at(0, byte));
            let (exponent, fraction) = ((high / 4).remainder(32), high.remainder(4) * 256 + low);
            let units = emitter.table(DType::F32, &[32], |at| match at[0] {
                31 => f64::INFINITY,
                exponent => 2f64.powi(exponent.max(1) as i32 - 25),
            });
            let mantissa = (fraction + exponent.min(1) * 1024) * (high / 128 * -2 + 1);
            mantissa.cast(DType::F32) * units.gather(0, exponent)
        };
        let single = |first: usize| {
            let [low, middle, high, top] = [0, 1, 2, 3].map(|byte| bytes.at(0, first + byte));
            let exponent = top.remainder(128) * 2 + high / 128;
            let units = emitter.table(DType::F64, &[256], |at| match at[0] {
                255 => f64::INFINITY,
                exponent => 2f64.powi(exponent.max(1) as i32 - 150),
            });
            let fraction = (high.remainder(128) * 256 + middle) * 256 + low;
            let mantissa = (fraction + exponent.min(1) * (1 << 23)) * (top / 128 * -2 + 1);
            (mantissa.cast(DType::F64) * units.gather(0, exponent)).cast(DType::F32)
        };
        let of_group = |which: usize, factor: usize| {
            let integers = integer(&|at| layout.scale_and_min(at / layout.group)[which]);
            integers.cast(DType::F32)
                * if layout.is_factor_f32 { single(factor) } else { half(factor) }
        };
        let mut quants = integer(&|at| layout.quant(at));
        if layout.is_non_linear {
            quants = emitter.vector(DType::I32, &NON_LINEAR.map(i64::from)).gather(0, quants);
        }
        let scaled = of_group(0, layout.factor) * quants.cast(DType::F32);
        let elements = layout.min_factor.map_or(scaled, |factor| scaled - of_group(1, factor));
        elements.permute(&[1, 0]).reshape_to(&result.dims)
    }
}

impl fmt::Display for Dequantize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dequantize {}", self.format)
    }
}

impl Val<'_> {
    /// The elements of these blocks.
    pub fn dequantized(self, format: BlockFormat) -> Self {
        let (layout, last) = (format.layout(), self.rank() - 1);
        let ty = self.ty().with_len(last, self.len(last) / layout.bytes * layout.elements);
        self.apply(Dequantize { format }, &[], ty.with_dtype(DType::F32))
    }

    /// The product of these f32 `[row.., input]` with `weight[column, block, bytes]`. Kernels round their
    /// operand to bytes. If it `is_exact`, they also multiply what that rounding leaves out, which
    /// together has about 15 bits, or else the weight is restored for many rows.
    pub fn quantized_matmul(self, weight: Self, format: BlockFormat, is_exact: bool) -> Self {
        let rows = self.rank() - 1;
        if is_exact && self.elements() >= MIN_RESTORING_ROWS * self.len(rows) {
            return self.matmul(weight.dequantized(format).merge(1..3).move_axis(0, 1));
        }
        let mut x = self.split(rows, weight.len(1));
        if is_exact {
            let most =
                x.abs().reduce_keepdims(Reduction::Max, &[rows + 1]).max(f64::from(MIN_ACTIVATION));
            let rounded = ((x * (127.0 / most)).round() * (most / 127.0)).detach();
            x = self.emitter.stack(&[rounded, x - rounded], rows);
        }
        let dims = [&x.dims()[..x.rank() - 2], &weight.dims()[..1]].concat();
        let y = x.apply(QuantizedMatmul { format }, &[weight], x.ty_with(&dims));
        if is_exact { y.at(rows, 0) + y.at(rows, 1) } else { y }
    }

    /// Each [group](ACTIVATION_GROUP) of its elements rounded to 255 levels. The gradient passes
    /// straight through.
    pub(super) fn rounded_by_groups(self) -> Self {
        let x = self.reshape(&[self.elements() / ACTIVATION_GROUP, ACTIVATION_GROUP]);
        let most = x.abs().reduce_keepdims(Reduction::Max, &[1]).max(f64::from(MIN_ACTIVATION));
        let rounded = (x * (most.fill(127.0) / most)).round() * (most / 127.0);
        rounded.with_gradient_of(x).reshape_to(&self.dims())
    }
}

/// `(x[row.., part, element], weight[column.., part, bytes])` to `[row.., column..]`. As in
/// llama.cpp, groups of `x` are rounded to bytes first, so that kernels multiply integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuantizedMatmul {
    /// That of the weight.
    pub format: BlockFormat,
}

/// The elements of all axes but the last two, and of those.
fn sides(ty: &Type) -> [usize; 2] {
    let shape = ty.shape();
    let (outer, inner) = shape.split_at(shape.len() - 2);
    [outer, inner].map(|axes| axes.iter().product())
}

impl Rules for QuantizedMatmul {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x, weight] = types.exactly()?;
        let fits =
            x.rank().min(weight.rank()) >= 2 && x.rank() + weight.rank() == types.result.rank() + 4;
        ensure!(fits, "the ranks do not fit");
        check_blocks(self.format, weight, x)?;
        types.same_dtype(&[x])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let (rows, all) = (types.operands[0].rank() - 2, types.result.rank());
        let operands =
            [0..rows, rows..all].map(|own| [carrying(own), vec![Some(all), None]].concat());
        Factors::new(operands.into(), carrying(0..all))
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        (2 * types.result.elements() as u64).saturating_mul(sides(types.operands[0])[1] as u64)
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        let [[m, k], [n, bytes]] = [0, 1].map(|at| sides(types.operands[at]));
        let shapes = vec![vec![m, 1, k], vec![n, 1, bytes], vec![m, n]];
        Some(Canonical { op: (*self).into(), shapes })
    }
}

impl Composite for QuantizedMatmul {
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let [x, weight] = [operands[0].rounded_by_groups(), operands[1].dequantized(self.format)]
            .map(|operand| operand.reshape(&sides(&operand.ty())));
        contract([(x, b"mk"), (weight, b"nk")], b"mn").reshape_to(&result.dims)
    }
}

impl fmt::Display for QuantizedMatmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "quantized_matmul {}", self.format)
    }
}

fn length(axes: &[Axis<'_>]) -> usize {
    axes.iter().map(|axis| axis.len().unwrap_or(1)).product()
}

impl BlockFormat {
    /// The axes `[part, bytes]` that hold the elements along `axes`, if those are whole blocks. The
    /// parts are as many as can be split like the first axis.
    pub fn axes_for<'g>(self, axes: &[Axis<'g>]) -> Option<[Axis<'g>; 2]> {
        let (first, bytes) = (axes.first()?, self.bytes_of(length(axes))?);
        let parts = gcd(first.len()?, bytes / self.layout().bytes).max(1);
        let g = first.graph();
        Some([g.axis(&format!("{first}_block"), parts), g.axis("byte", bytes / parts)])
    }
}

#[doc(hidden)]
impl<'g> Tensor<'g> {
    /// The elements of these blocks, along `axes` in the place of those that
    /// [`axes_for`](BlockFormat::axes_for) gave.
    #[track_caller]
    pub fn dequantize(self, format: BlockFormat, axes: &[Axis<'g>]) -> Self {
        self.graph().build("dequantize", |op| {
            let (outer, part) = op.in_parts(self, axes)?;
            let floats = [&outer[..], &part].concat();
            let floats = op.op(Dequantize { format }, &[self], DType::F32, &floats)?;
            op.op(super::Reshape {}, &[floats], DType::F32, &[&outer, axes].concat())
        })
    }

    /// Multiplies by a weight whose blocks hold the axes `inputs`, and sums along those.
    #[track_caller]
    pub fn quantized_matmul(self, weight: Self, format: BlockFormat, inputs: &[Axis<'g>]) -> Self {
        self.graph().build("quantized_matmul", |op| {
            let (columns, part) = op.in_parts(weight, inputs)?;
            let mut rows = self.axes();
            rows.retain(|axis| inputs.iter().all(|input| input.name() != axis.name()));
            let x = op.expand(self, &[&rows, inputs].concat())?;
            let x = op.op(super::Reshape {}, &[x], x.dtype(), &[&rows[..], &part].concat())?;
            op.op(QuantizedMatmul { format }, &[x, weight], x.dtype(), &[rows, columns].concat())
        })
    }
}

impl<'g> crate::builder::OpBuilder<'g> {
    /// The axes of `blocks` before its parts, and `[part, element]` for the axes that it holds.
    fn in_parts(
        &self,
        blocks: Tensor<'g>,
        held: &[Axis<'g>],
    ) -> Result<(Vec<Axis<'g>>, [Axis<'g>; 2]), crate::GraphError> {
        let [ref outer @ .., part, _] = blocks.axes()[..] else {
            return Err(self.mistake(format!("{blocks} holds no blocks")));
        };
        let elements = length(held) / length(&[part]).max(1);
        Ok((outer.into(), [part, blocks.graph().axis("element", elements)]))
    }
}
