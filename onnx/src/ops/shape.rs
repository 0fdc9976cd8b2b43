//! Ops that measure, rearrange, cut and pad.

use hetr_graph::{DType, Val};

use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Shape", shape),
    one("Size", |c| Ok(c.emitter.scalar(DType::I64, c.input(0)?.elements()))),
    one("Reshape", reshape).known(&[1]),
    one("Flatten", flatten),
    one("Squeeze", squeeze).known(&[1]),
    one("Unsqueeze", unsqueeze).known(&[1]),
    one("Transpose", transpose),
    one("Expand", expand).known(&[1]),
    one("Tile", tile).known(&[1]),
    one("Concat", |c| Ok(c.emitter.concat(&c.all()?, c.axis(0, c.input(0)?.rank())?))),
    many("Split", split).known(&[1]),
    one("Slice", slice).known(&[1, 2, 3, 4]),
    one("Pad", pad).known(&[1, 3]).settings(&[2]),
    one("CenterCropPad", center_crop_pad).known(&[1]),
    one("DepthToSpace", depth_to_space),
    one("SpaceToDepth", space_to_depth),
    one("Trilu", triangle),
];

fn shape<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let shape = c.input(0)?.shape();
    let rank = shape.len() as i64;
    let bound = |at: i64| if at < 0 { (at + rank).max(0) } else { at.min(rank) } as usize;
    let range = bound(c.int("start", 0))..bound(c.int("end", rank));
    Ok(c.emitter.vector(DType::I64, shape.get(range).unwrap_or_default()))
}

fn reshape<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, asked) = (c.input(0)?, c.known_as::<i64>(1)?);
    let length = |(axis, &len): (usize, &i64)| match len {
        0 if !c.flag("allowzero", false) && axis < x.rank() => x.len(axis) as i64,
        -1 => 1,
        len => len,
    };
    let mut shape = call::shape(&asked.iter().enumerate().map(length).collect::<Vec<_>>())?;
    if let Some(free) = asked.iter().position(|&len| len == -1) {
        shape[free] = x.elements().checked_div(shape.iter().product()).unwrap_or(0);
    }
    let fits = shape.iter().product::<usize>() == x.elements();
    ensure!(fits, "{:?} cannot become {asked:?}", x.shape());
    Ok(x.reshape(&shape))
}

fn flatten<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, axis) = (c.input(0)?, c.int("axis", 1));
    let axis = if axis == x.rank() as i64 { x.rank() } else { call::axis(axis, x.rank())? };
    let shape = x.shape();
    Ok(x.reshape(&[shape[..axis].iter().product(), shape[axis..].iter().product()]))
}

fn squeeze<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let axes = match c.ints_or_input("axes", 1)? {
        Some(axes) => call::axes(&axes, x.rank())?,
        None => (0..x.rank()).filter(|&axis| x.len(axis) == 1).collect(),
    };
    ensure!(axes.iter().all(|&axis| x.len(axis) == 1), "{:?} is not 1 along {axes:?}", x.shape());
    Ok(x.squeeze(&axes))
}

fn unsqueeze<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, axes) = (c.input(0)?, c.ints_or_input("axes", 1)?.ok_or("it lacks axes")?);
    ensure!(axes.len() <= hetr_graph::MAX_RANK, "it adds too many axes");
    let mut axes = call::axes(&axes, x.rank() + axes.len())?;
    axes.sort();
    Ok(axes.into_iter().fold(x, Val::unsqueeze))
}

fn transpose<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let reversed = Ok((0..x.rank()).rev().collect());
    let order = c.ints("perm").map_or(reversed, |order| call::axes(order, x.rank()))?;
    ensure!(order.len() == x.rank(), "{order:?} does not order {} axes", x.rank());
    Ok(x.permute(&order))
}

fn expand<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, shape) = (c.input(0)?, call::shape(&c.known_as(1)?)?);
    Ok(x.expand(&c.emitter.broadcast_dims([x.dims(), c.emitter.dims(&shape)])))
}

fn tile<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, repeats) = (c.input(0)?, call::shape(&c.known_as(1)?)?);
    ensure!(repeats.len() == x.rank(), "there are {} repeats for {} axes", repeats.len(), x.rank());
    let repeat = |x: Val<'a>, (axis, count): (usize, usize)| match count {
        1 => x,
        _ => x.repeated(axis, count).merge(axis..axis + 2),
    };
    Ok(repeats.into_iter().enumerate().fold(x, repeat))
}

fn split<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (x, count) = (c.input(0)?, c.node.outputs.len().max(1));
    let axis = c.axis(0, x.rank())?;
    match c.ints_or_input("split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => cut(x, axis, &lengths),
        None => {
            let start = |part: usize| (part * x.len(axis).div_ceil(count)).min(x.len(axis));
            Ok((0..count).map(|part| x.slice(axis, start(part)..start(part + 1))).collect())
        }
    }
}

/// Consecutive parts of these lengths.
pub fn cut<'a>(x: Val<'a>, axis: usize, lengths: &[i64]) -> Result<Values<'a>> {
    x.emitter.count_unrolled(lengths.len())?;
    let (mut parts, mut end) = (Vec::new(), 0);
    for &len in lengths {
        let start = end;
        end += call::length(len)?;
        ensure!(end <= x.len(axis), "the parts are longer than {}", x.len(axis));
        parts.push(x.slice(axis, start..end));
    }
    ensure!(end == x.len(axis), "the parts add up to {end}, not {}", x.len(axis));
    Ok(parts)
}

/// The positions of `axes`, or else the first `count`.
pub fn axes_or_first(axes: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    let axes = call::axes(&axes.unwrap_or_else(|| (0..count as i64).collect()), rank)?;
    ensure!(axes.len() == count, "it names {} axes for {count} values", axes.len());
    Ok(axes)
}

fn slice<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let mut x = c.input(0)?;
    let starts = c.ints_or_input("starts", 1)?.ok_or("it lacks starts")?;
    let ends = c.ints_or_input("ends", 2)?.ok_or("it lacks ends")?;
    let axes = axes_or_first(c.ints_or_input("axes", 3)?, starts.len(), x.rank())?;
    let steps = c.ints_or_input("steps", 4)?.unwrap_or(vec![1; axes.len()]);
    ensure!(
        [ends.len(), steps.len()] == [axes.len(); 2],
        "its starts, ends and steps do not pair up"
    );
    ensure!(!steps.contains(&0), "a step is zero");
    for (number, &axis) in axes.iter().enumerate() {
        let (len, step) = (x.len(axis) as i64, steps[number]);
        let [start, end] =
            [starts[number], ends[number]].map(|at| if at < 0 { at + len } else { at });
        let (start, span) = match step {
            1.. => (start.clamp(0, len), end.clamp(0, len) - start.clamp(0, len)),
            _ => (start.max(0).min(len - 1), start.max(0).min(len - 1) - end.clamp(-1, len - 1)),
        };
        x = x.strided(
            axis,
            start,
            step,
            (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize,
        );
    }
    Ok(x)
}

fn pad<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (mut x, pads) = (c.input(0)?, c.ints_or_input("pads", 1)?.ok_or("it lacks pads")?);
    let axes = axes_or_first(c.ints_or_input("axes", 3)?, pads.len() / 2, x.rank())?;
    let value = c.optional(2).filter(|value| value.elements() > 0);
    let value = value.map_or(x.like(c.float("value", 0.0)), |value| value.reshape(&[]));
    let mode = c.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    for (number, &axis) in axes.iter().enumerate() {
        x = pad_axis(x, axis, [pads[number], pads[axes.len() + number]], mode, value)?;
    }
    Ok(x)
}

/// A negative margin cuts.
fn pad_axis<'a>(
    x: Val<'a>,
    axis: usize,
    margins: [i64; 2],
    mode: &str,
    value: Val<'a>,
) -> Result<Val<'a>> {
    let [before, after] = margins.map(|margin| call::length(margin.max(0)));
    let [front, back] = margins.map(|margin| call::length(margin.min(0).saturating_neg()));
    let (before, after, front, back) = (before?, after?, front?, back?);
    let whole = x.len(axis) + before + after;
    ensure!(front + back <= whole, "it cuts {margins:?} from a length of {}", x.len(axis));
    if mode == "constant" || before + after == 0 {
        return Ok(x.pad_with(axis, [before, after], value).slice(axis, front..whole - back));
    }
    ensure!(front + back < x.len(axis), "there is nothing to repeat");
    let x = x.slice(axis, front..x.len(axis) - back);
    let (len, at) = (x.len(axis), x.emitter.iota(x.emitter.dim(whole - front - back)) - before);
    let from = match mode {
        "wrap" => at.modulo(len),
        "reflect" if len > 1 => at.like(len - 1) - (at.modulo(2 * len - 2) - (len - 1)).abs(),
        _ => at.clamp(0, len - 1),
    };
    Ok(x.take(axis, from))
}

fn center_crop_pad<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (mut x, shape) = (c.input(0)?, call::shape(&c.known_as(1)?)?);
    let axes = axes_or_first(c.ints("axes").map(Vec::from), shape.len(), x.rank())?;
    for (axis, len) in axes.into_iter().zip(shape) {
        let more = len as i64 - x.len(axis) as i64;
        x = pad_axis(x, axis, [more / 2, more - more / 2], "constant", x.like(0))?;
    }
    Ok(x)
}

fn depth_to_space<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, block) = (c.ranked(0, 4..=4)?, c.count("blocksize")?);
    let depth = x.len(1) / (block * block);
    let blocks = match c.choice("mode", &["DCR", "CRD"])? {
        "DCR" => x.regroup(1..2, &[block, block, depth]).permute(&[0, 3, 4, 1, 5, 2]),
        _ => x.regroup(1..2, &[depth, block, block]).permute(&[0, 1, 4, 2, 5, 3]),
    };
    Ok(blocks.merge(4..6).merge(2..4))
}

fn space_to_depth<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, block) = (c.ranked(0, 4..=4)?, c.count("blocksize")?);
    let blocks = x.regroup(2..4, &[x.len(2) / block, block, x.len(3) / block, block]);
    let is_depth_last = c.choice("mode", &["DCR", "CRD"])? == "DCR";
    let order = if is_depth_last { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(blocks.permute(&order).merge(1..4))
}

fn triangle<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 2..)?;
    let diagonal = x.positions(x.rank() - 1) - x.positions(x.rank() - 2);
    let k = c.optional(1).map_or(diagonal.like(0), |k| k.reshape(&[]));
    Ok(if c.flag("upper", true) { diagonal.ge(k) } else { diagonal.le(k) }.select(x, 0))
}
