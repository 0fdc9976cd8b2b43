//! Weights of a few bits, with a scale for each block. Those that have been [repacked](super::repack) go
//! to the kernels for blocks, and any others are restored to floats in each call.

use hetr_graph::{Binary, BlockFormat, DType, Val};

use super::{plus, repack};
use crate::call::{self, Call};
use crate::ops::{Operator, one};
use crate::{Result, ensure, narrow};

pub const TABLE: &[Operator] = &[
    one("com.microsoft.MatMulNBits", restoring_matmul)
        .formula()
        .settings(&[2, 3])
        .prepared(repack::matmul),
    one("com.microsoft.MatMulBnb4", table_matmul).formula().settings(&[2]),
    one("com.microsoft.GatherBlockQuantized", gather).settings(&[2]).prepared(narrow::note::<0>),
];

/// `(x, blocks[output, block, byte], offsets[output, group], bias)`. The offsets are what the blocks of
/// each `block_size` inputs are too large by.
pub const REPACKED: &Operator = &one("com.microsoft.MatMulNBits", |c| {
    let (x, blocks) = (c.ranked(0, 1..)?, c.input(1)?);
    let (last, inputs, padded) = (x.rank() - 1, c.int("K", 0) as usize, 32 * blocks.len(1));
    ensure!(x.len(last) == inputs, "{:?} does not end in its {inputs} inputs", x.shape());
    let format = if blocks.len(2) == BlockFormat::Q4_F.layout().bytes {
        BlockFormat::Q4_F
    } else {
        BlockFormat::Q8_F
    };
    let wide = x.cast(DType::F32).pad(last, [0, padded - inputs], 0);
    let y = wide.quantized_matmul(blocks, format, c.int("accuracy_level", 0) != 4);
    let sums =
        |offsets: Val<'_>| wide.split(last, offsets.len(1)).sum(&[last + 1]).squeeze(&[last + 1]);
    let y = c.optional(2).map_or(y, |offsets| y - sums(offsets).matmul(offsets.move_axis(0, 1)));
    Ok(plus(c, y.cast(x.dtype()), 3))
})
.formula()
.settings(&[2]);

/// The `bits` of a node.
pub fn bits(given: i64) -> Result<usize> {
    ensure!([2, 4, 8].contains(&given), "it has {given} bits, not 2, 4 or 8");
    Ok(given as usize)
}

/// The numbers that the bytes along the last axis hold, from their lowest bits on.
fn unpacked(bytes: Val<'_>, bits: usize) -> Val<'_> {
    let (rank, places) =
        (bytes.rank(), bytes.emitter.table(DType::I32, &[8 / bits], |at| 1 << (bits * at[0])));
    (bytes.cast(DType::I32).unsqueeze(rank) / places)
        .binary(Binary::BitAnd, (1 << bits) - 1)
        .merge(rank - 1..rank + 1)
}

/// Each element of `x` along `axis` for a whole block, up to this length.
fn by_block(x: Val<'_>, axis: usize, block: usize, len: usize) -> Val<'_> {
    x.repeated(axis + 1, block).merge(axis..axis + 2).slice(axis, 0..len)
}

fn restoring_matmul<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    ensure!(
        !c.flag("weight_prepacked", false),
        "weights that are packed for a GPU are not supported"
    );
    let (x, bits, block) = (c.ranked(0, 1..)?, bits(c.int("bits", 4))?, c.count("block_size")?);
    let [inputs, outputs] = [call::length(c.int("K", 0))?, call::length(c.int("N", 0))?];
    let rows = |x: Val<'a>| x.reshape(&[outputs, x.elements() / outputs.max(1)]);
    let (scales, quants) =
        (rows(c.input(2)?).cast(x.dtype()), unpacked(rows(c.input(1)?), bits).slice(1, 0..inputs));
    let zeros = match c.optional(3).map(rows) {
        Some(zeros) if zeros.is_float() => zeros,
        Some(zeros) => unpacked(zeros, bits).slice(1, 0..scales.len(1)),
        None => scales.fill(1 << (bits - 1)),
    };
    let spread = |x: Val<'a>| match c.optional(4) {
        Some(groups) => x.take(1, groups.flat().slice(0, 0..inputs).checked_on(x.dims()[1])),
        None => by_block(x, 1, block, inputs),
    };
    let weights = (quants.cast(x.dtype()) - spread(zeros.cast(x.dtype()))) * spread(scales);
    Ok(plus(c, x.matmul(weights.move_axis(0, 1)), 5))
}

/// The values of the 4-bit formats of bitsandbytes: half of FP4, whose highest bit is a sign, and the
/// NormalFloat of Dettmers et al. (2023).
const FP4: [f64; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
#[rustfmt::skip]
const NF4: [f64; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

fn table_matmul<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, shape) = (c.ranked(0, 1..)?, call::shape(&[c.int("N", 0), c.int("K", 0)])?);
    let value = |at: &[usize]| {
        if c.flag("quant_type", false) {
            NF4[at[0]]
        } else {
            FP4[at[0] % 8] * [1.0, -1.0][at[0] / 8]
        }
    };
    let (table, bytes, count) = (
        c.emitter.table(x.dtype(), &[16], value),
        c.input(1)?.flat().cast(DType::I32),
        shape[0] * shape[1],
    );
    // Here the high half of a byte comes first.
    let codes = c.emitter.stack(&[bytes / 16, bytes.remainder(16)], 1).flat().slice(0, 0..count);
    let weights = (table.take(0, codes)
        * by_block(c.input(2)?.flat(), 0, c.count("block_size")?, count))
    .reshape(&shape);
    Ok(x.matmul(if c.flag("transB", true) { weights.move_axis(0, 1) } else { weights }))
}

/// Only the rows that are picked are restored.
fn gather<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (table, indices, rank) = (c.ranked(0, 1..)?, c.input(1)?, c.input(0)?.rank());
    let [axis, blocked] =
        [call::axis(c.int("gather_axis", 0), rank)?, call::axis(c.int("quantize_axis", 1), rank)?];
    ensure!(axis != blocked, "blocks along the axis that it picks from are not supported");
    let indices = indices.cast(DType::I64);
    let indices = indices.lt(0).select(indices + table.len(axis), indices);
    let pick = |position| Result::Ok(c.ranked(position, rank..=rank)?.take(axis, indices));
    // A table of int4 has a byte for each element here, and one of bytes has several in each.
    let bits = Some(bits(c.int("bits", 4))?).filter(|_| !c.flag("narrow_type", false));
    let numbers = |x: Val<'a>| bits.map_or(x, |bits| unpacked(x, bits));
    let (quants, scales) = (numbers(pick(0)?), pick(2)?.widened());
    let blocked = if blocked > axis { blocked + indices.rank() - 1 } else { blocked };
    c.emitter.check()?;
    let zeros = match c.optional(3) {
        Some(_) => numbers(pick(3)?).slice(scales.rank() - 1, 0..scales.len(scales.rank() - 1)),
        None => scales.fill(bits.map_or(0, |bits| 1 << (bits - 1))),
    };
    let block = c.ints("block_size").map_or(Ok(128), |_| c.count("block_size"))?;
    let spread = |x: Val<'a>| by_block(x.cast(scales.dtype()), blocked, block, quants.len(blocked));
    Ok(((quants.cast(scales.dtype()) - spread(zeros)) * spread(scales)).cast(c.input(2)?.dtype()))
}
