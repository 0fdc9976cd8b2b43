//! Integers of a few bits each, and weights in the blocks of GGUF.

use hetr_graph::{BlockFormat, DType, Scalar, Val};

use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] =
    &[one("Pack", pack), one("Unpack", unpack).known(&[1]), one("DequantizePacked", dequantize)];

/// `1, base, base², ..` as u64.
fn powers(x: Val<'_>, base: u64, count: usize) -> Val<'_> {
    x.emitter.table(DType::U64, &[count], |at| Scalar::Int(base.pow(at[0] as u32).into()))
}

/// The `count` lowest digits of each element, the least first, along the last axis.
fn digits(x: Val<'_>, base: u64, count: usize) -> Val<'_> {
    let rank = x.rank();
    (x.cast(DType::U64).unsqueeze(rank) / powers(x, base, count))
        .remainder(base as usize)
        .merge(rank - 1..rank + 1)
}

/// The reverse. The last number may lack digits.
fn numbers(digits: Val<'_>, base: u64, count: usize) -> Val<'_> {
    let (last, len) = (digits.rank() - 1, digits.len(digits.rank() - 1));
    let whole = digits.cast(DType::U64).pad(last, [0, len.next_multiple_of(count) - len], 0);
    (whole.regroup(last..last + 1, &[len.div_ceil(count), count]) * powers(digits, base, count))
        .sum(&[last + 1])
        .squeeze(&[last + 1])
}

/// The base of the codes, how many form a group, and the bits of a group.
fn layout(c: &Call<'_>) -> Result<(u64, usize, usize)> {
    let (base, group) = match c.int("bits", 0) {
        0 => (c.count("radix")? as u64, c.count("group_size")?),
        bits => (if (1..=8).contains(&bits) { 1 << bits } else { 0 }, 1),
    };
    let groups = base
        .checked_pow(group as u32)
        .filter(|&count| (2..=256).contains(&base) && count < 1 << 63);
    Ok((
        base,
        group,
        groups
            .ok_or("it needs 1 to 8 bits, or a radix and a group size")?
            .next_power_of_two()
            .ilog2() as usize,
    ))
}

fn pack<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, (base, group, bits), dtype) =
        (c.ranked(0, 1..)?, layout(c)?, c.dtype("output_type", DType::U8)?);
    let (axis, last) = (c.axis(-1, x.rank())?, x.rank() - 1);
    let stream = digits(numbers(x.move_axis(axis, last), base, group), 2, bits);
    Ok(numbers(stream, 2, 8 * dtype.size()).cast(dtype).move_axis(last, axis))
}

fn unpack<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, (base, group, bits), count) =
        (c.ranked(0, 1..)?, layout(c)?, call::length(c.known_scalar(1)?)?);
    let (axis, last) = (c.axis(-1, x.rank())?, x.rank() - 1);
    let stream = digits(x.move_axis(axis, last), 2, 8 * x.dtype().size())
        .slice(last, 0..count.div_ceil(group) * bits);
    Ok(digits(numbers(stream, 2, bits), base, group)
        .slice(last, 0..count)
        .cast(DType::U8)
        .move_axis(last, axis))
}

fn dequantize<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let name = c.texts("format").and_then(<[_]>::first).map_or("", |name| name);
    let is_named = |own: &BlockFormat| {
        !own.layout().is_factor_f32 && name == format!("gguf:{own}").to_lowercase()
    };
    let format = BlockFormat::ALL
        .into_iter()
        .find(is_named)
        .ok_or(format!("the format {name:?} is not supported"))?;
    let (x, shape) = (c.ranked(0, 1..=1)?, call::shape(c.ints("shape").unwrap_or_default())?);
    ensure!(
        format.bytes_of(shape.iter().product()) == Some(x.len(0)),
        "{} bytes are not {shape:?} in {format}",
        x.len(0)
    );
    Ok(x.dequantized(format).reshape(&shape).cast(c.dtype("output_dtype", DType::F32)?))
}
