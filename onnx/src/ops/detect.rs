//! What detectors do after their convolutions.

use hetr_graph::op::Suppress;
use hetr_graph::{DType, Element, Reduction, Type, Val, contract};

use super::select::positions_of;
use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("NonMaxSuppression", suppress).known(&[2]).settings(&[3, 4]),
    one("RoiAlign", align).formula(),
];

fn suppress<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let [boxes, scores] =
        [c.ranked(0, 3..=3)?, c.ranked(1, 3..=3)?].map(|x| x.cast(DType::F32).detach());
    ensure!(boxes.len(2) == 4, "a box has 4 numbers, not {}", boxes.len(2));
    let most =
        c.optional(2).map_or(Ok(0), |_| c.known_scalar::<i64>(2))?.clamp(0, scores.len(2) as i64);
    let number = |position| c.optional(position).map(|x| x.reshape(&[]).cast(DType::F32));
    let [a, b] = [0..2, 2..4].map(|half| boxes.slice(2, half));
    let corners = if c.flag("center_point_box", false) {
        [a - b / 2.0, a + b / 2.0]
    } else {
        [a.min(b), a.max(b)]
    };
    let scores =
        number(4).map_or(scores, |least| scores.gt(least).select(scores, f64::NEG_INFINITY));
    let ty = Type {
        dtype: DType::I64,
        dims: vec![scores.dims()[0], scores.dims()[1], c.emitter.dim(most as usize)],
    };
    let picks = c
        .emitter
        .concat(&corners, 2)
        .apply(Suppress {}, &[scores, number(3).unwrap_or(a.like(0))], ty)
        .flat();

    let found = positions_of(picks.ge(0), &[picks])?;
    let (list, classes) = (found / most.max(1), scores.len(1).max(1));
    Ok(c.emitter.stack(&[list / classes, list.remainder(classes), picks.take(0, found)], 1))
}

/// Where one axis of each region is sampled: `[region, bin, sample, 2]` of the two neighbours of each
/// point, and of their weights. Regions that need fewer samples than others weigh the rest with zero.
struct Taps<'a> {
    indices: Val<'a>,
    weights: Val<'a>,
    /// How many samples each region has, as `[region, 1, 1, 1]`.
    counts: Val<'a>,
}

fn taps<'a>(c: &Call<'a>, ends: [Val<'a>; 2], bins: usize, len: usize) -> Result<Taps<'a>> {
    let usual = if c.opset() < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_centred = c
        .choice("coordinate_transformation_mode", &[usual, "half_pixel", "output_half_pixel"])?
        == "half_pixel";
    let [start, end] = ends.map(|end| {
        end.trailing(4) * c.float("spatial_scale", 1.0) - if is_centred { 0.5 } else { 0.0 }
    });
    let bin = if is_centred { end - start } else { (end - start).max(1) } / bins;
    let (counts, most) = match c.counts("sampling_ratio", 1, 0)?[0] {
        0 => {
            let most =
                bin.ceil().cast(DType::I64).max(1).reduce_keepdims(Reduction::Max, &[0]).max(1);
            (bin.ceil(), call::length(most.known()?.scalars().map(i64::from_scalar).sum())?)
        }
        ratio => (bin.fill(ratio), ratio),
    };
    let along = |count, axis| c.emitter.iota(c.emitter.dim(count)).cast(bin.dtype()).along(axis, 4);
    let at = start + along(bins, 1) * bin + (along(most, 2) + 0.5) * bin / counts.max(1);
    let is_inside = at.ge(-1) & at.le(len) & along(most, 2).lt(counts);
    let at = at.masked(is_inside).clamp(0, len - 1);
    let (low, share) = (at.floor(), at - at.floor());
    let indices = c.emitter.concat(&[low, (low + 1).min(len - 1)], 3).cast(DType::I64);
    Ok(Taps {
        indices,
        weights: c.emitter.concat(&[1.0 - share, share], 3).masked(is_inside),
        counts,
    })
}

fn align<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, regions) = (c.ranked(0, 4..=4)?, c.ranked(1, 2..=2)?);
    ensure!(
        regions.len(1) == 4 && x.len(2) * x.len(3) > 0,
        "regions {:?} do not fit {:?}",
        regions.shape(),
        x.shape()
    );
    let image = c.ranked(2, 1..=1)?.cast(DType::I64).checked_on(x.dims()[0]).trailing(5);
    let rows = taps(c, [1, 3].map(|at| regions.at(1, at)), c.count("output_height")?, x.len(2))?;
    let columns = taps(c, [0, 2].map(|at| regions.at(1, at)), c.count("output_width")?, x.len(3))?;
    // `[region, row, column, tap of the row, tap of the column]`
    let down = |x: Val<'a>| x.merge(2..4).unsqueeze(2).unsqueeze(4);
    let across = |x: Val<'a>| x.merge(2..4).unsqueeze(1).unsqueeze(3);
    let indices =
        ((image * x.len(2) + down(rows.indices)) * x.len(3) + across(columns.indices)).merge(3..5);
    let weights = (down(rows.weights) * across(columns.weights)).merge(3..5);
    let values = x.move_axis(1, 3).merge(0..3).take(0, indices);
    let y = if c.choice("mode", &["avg", "max"])? == "avg" {
        contract(
            [(weights / (rows.counts * columns.counts).max(1), b"nhwt"), (values, b"nhwtc")],
            b"nhwc",
        )
    } else {
        let is_used =
            |taps: &Taps<'a>| taps.indices.positions(2).cast(x.dtype()).lt(taps.counts.max(1));
        let is_used = (down(is_used(&rows)) & across(is_used(&columns))).merge(3..5).trailing(5);
        is_used
            .select(values * weights.trailing(5), f64::NEG_INFINITY)
            .reduce_keepdims(Reduction::Max, &[3])
            .squeeze(&[3])
    };
    Ok(y.move_axis(3, 1))
}
