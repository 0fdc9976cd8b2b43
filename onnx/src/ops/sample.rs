//! Sampling at coordinates that are computed.

use hetr_graph::op::WindowAxis;
use hetr_graph::{DType, Val, contract};

use super::convolution::conv_windows;
use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("GridSample", grid_sample).formula(),
    one("DeformConv", deformed).formula().weights(&[1, 3]),
    one("AffineGrid", affine_grid).formula().known(&[1]),
];

fn affine_grid<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (theta, size) = (c.ranked(0, 3..=3)?, call::shape(&c.known_as(1)?)?);
    let space = size
        .get(2..)
        .filter(|space| space.len() + 1 == theta.len(2))
        .ok_or("its size does not fit")?;
    let ones = theta.like(1).expand(&c.emitter.dims(space));
    let coordinate = |axis: usize| {
        let (at, len) = (ones.positions(axis).cast(theta.dtype()), space[axis] as f64);
        match c.flag("align_corners", false) {
            true => at * (2.0 / (len - 1.0).max(1.0)) - 1.0,
            false => (at * 2.0 + 1.0) / len - 1.0,
        }
    };
    let points: Vec<_> = (0..space.len()).rev().map(coordinate).chain([ones]).collect();
    let points = c.emitter.stack(&points, space.len()).merge(0..space.len());
    Ok(contract([(points, b"pj"), (theta, b"nij")], b"npi").regroup(1..2, space))
}

/// `at`, reflected at `low` and `high` until it lies between them.
fn reflected(at: Val<'_>, low: f64, high: f64) -> Val<'_> {
    let span = high - low;
    if span > 0.0 { high - ((at - low).modulo(2.0 * span) - span).abs() } else { at.fill(0) }
}

/// The indices and the weights of the inputs around each coordinate along an axis of `len`.
fn taps<'a>(c: &Call<'a>, unit: Val<'a>, len: usize) -> Result<Vec<(Val<'a>, Val<'a>)>> {
    let mode = c.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = c.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let (last, margin) = (len as f64 - 1.0, if c.flag("align_corners", false) { 0.0 } else { 0.5 });
    let bounded = |at: Val<'a>| match padding {
        "zeros" => at,
        "border" => at.clamp(0, last),
        _ => reflected(at, -margin, last + margin).clamp(0, last),
    };
    let at = (unit + 1.0) * ((last + 2.0 * margin) / 2.0) - margin;
    let at = if mode.ends_with("cubic") { at } else { bounded(at) };
    let (floor, part) = (at.floor(), at - at.floor());
    let near = |d: Val<'a>| (d * 1.25 - 2.25) * d * d + 1.0;
    let far = |d: Val<'a>| (((d - 5.0) * d + 8.0) * d - 4.0) * -0.75;
    let (first, weights) = match mode {
        "nearest" => (at.round(), vec![at.like(1)]),
        "linear" | "bilinear" => (floor, vec![1.0 - part, part]),
        _ => (floor - 1, vec![far(part + 1.0), near(part), near(1.0 - part), far(2.0 - part)]),
    };
    let tap = |(step, weight): (usize, Val<'a>)| {
        let at = bounded(first + step);
        (at.clamp(0, last).cast(DType::I64), (at.ge(0) & at.le(last)).select(weight, 0))
    };
    Ok(weights.into_iter().enumerate().map(tap).collect())
}

fn grid_sample<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 3..=6)?;
    let (last, grid) = (x.rank() - 1, c.ranked(1, x.rank()..=x.rank())?);
    ensure!(grid.len(last) == last - 1, "a grid {:?} does not fit {:?}", grid.shape(), x.shape());
    let mut corners = vec![(c.emitter.scalar(DType::I64, 0), grid.like(1))];
    for axis in 2..x.rank() {
        let taps = taps(c, grid.at(last, last - axis), x.len(axis))?;
        let refined = |(index, weight): (Val<'a>, Val<'a>)| {
            taps.iter().map(move |&(at, share)| (index * x.len(axis) + at, weight * share))
        };
        corners = corners.into_iter().flat_map(refined).collect();
    }
    let table = x.move_axis(1, last).merge(1..last).cast(grid.dtype());
    let term =
        |(index, weight): (Val<'a>, Val<'a>)| table.gather(1, index) * weight.unsqueeze(last);
    let sum = corners.into_iter().map(term).fold(grid.like(0), |sum, term| sum + term);
    Ok(sum.move_axis(last, 1).cast(x.dtype()))
}

/// A convolution whose taps are each moved by an offset, and read between the pixels.
fn deformed<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, filter, offsets) = (c.ranked(0, 4..=4)?, c.ranked(1, 4..=4)?, c.ranked(2, 4..=4)?);
    let (windows, groups, sets) =
        (conv_windows(c, x, filter)?, c.count("group")?, c.count("offset_group")?);
    let (height, width) = (filter.len(2), filter.len(3));
    // `[image, set of channels, tap row, tap column, axis, row, column]`
    let offsets = offsets.regroup(1..2, &[sets, height, width, 2]);
    let neighbours = |axis: usize| {
        let WindowAxis { stride, dilation, padding } = windows[axis].window_axis;
        let moved = offsets.at(4, axis);
        let usual =
            moved.positions(4 + axis) * stride + moved.positions(2 + axis) * dilation - padding[0];
        let at = usual.cast(x.dtype()) + moved;
        [(at.floor(), 1.0 - (at - at.floor())), (at.floor() + 1, at - at.floor())].map(
            |(at, share)| {
                let is_inside = at.ge(0) & at.lt(x.len(2 + axis));
                (at.masked(is_inside).cast(DType::I64), share.masked(is_inside))
            },
        )
    };
    let (table, mut taps) = (x.split(1, sets).move_axis(2, 4).merge(2..4), x.like(0));
    for (row, down) in neighbours(0) {
        for (column, across) in neighbours(1) {
            taps = taps + table.gather(2, row * x.len(3) + column) * (down * across).unsqueeze(6);
        }
    }
    if c.optional(4).is_some() {
        taps = taps * c.ranked(4, 4..=4)?.regroup(1..2, &[sets, height, width]).unsqueeze(6);
    }
    c.emitter.check()?;
    let taps = taps.move_axis(6, 2).merge(1..3).split(1, groups);
    let y =
        contract([(taps, b"ngcijhw"), (filter.split(0, groups), b"gocij")], b"ngohw").merge(1..3);
    Ok(c.optional(3).map_or(y, |bias| y + bias.along(1, 4)))
}
