//! Sampling at coordinates that are computed.

use hetr_graph::{DType, Val, contract};

use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("GridSample", grid_sample).formula(),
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
