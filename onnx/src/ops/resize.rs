//! Resizing. Along each axis, an output is a weighted sum of a few inputs, which are found here.

use hetr_graph::{DType, Val};

use super::shape::axes_or_first;
use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Resize", resize).formula().known(&[1, 2, 3]),
    one("Upsample", resize).formula().known(&[1]),
];

const TRANSFORMS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// What happens to one axis.
#[derive(Clone, Copy)]
struct Stretch {
    from: usize,
    to: usize,
    scale: f64,
    /// The part of the input to cover, as fractions of it.
    region: [f64; 2],
}

impl Stretch {
    /// Where in the input an output lies.
    fn source(self, transform: &str, output: usize) -> f64 {
        let (at, from, to) = (output as f64, self.from as f64, self.to as f64);
        let (centred, [low, high]) = ((at + 0.5) / self.scale, self.region);
        match transform {
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "tf_crop_and_resize" if self.to == 1 => (low + high) / 2.0 * (from - 1.0),
            "align_corners" | "tf_crop_and_resize" => {
                at * (high - low) * (from - 1.0) / (to - 1.0) + low * (from - 1.0)
            }
            "asymmetric" => at / self.scale,
            "tf_half_pixel_for_nn" => centred,
            "half_pixel_symmetric" => (from - to / self.scale) / 2.0 + centred - 0.5,
            _ => centred - 0.5,
        }
    }
}

/// The axes to resize, each with its stretch.
fn stretches(c: &Call<'_>, x: Val<'_>, crops: bool) -> Result<Vec<(usize, Stretch)>> {
    let given = |position| c.optional(position).is_some_and(|input| input.elements() > 0);
    let has_sizes = c.opset() > 10 && given(3);
    let numbers: Vec<f64> = match c.floats("scales") {
        Some(scales) => scales.iter().map(|&scale| scale.into()).collect(),
        None if c.opset() < 11 || c.node.operator.name == "Upsample" => c.known_as(1)?,
        None => c.known_as(if has_sizes { 3 } else { 2 })?,
    };
    let axes = axes_or_first(c.ints("axes").map(Vec::from), numbers.len(), x.rank())?;
    let whole = || [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat();
    let regions: Vec<f64> = if crops && given(1) { c.known_as(1)? } else { whole() };
    ensure!(regions.len() == 2 * axes.len(), "its region does not fit {} axes", axes.len());
    let ratios = || numbers.iter().zip(&axes).map(|(size, &axis)| size / x.len(axis) as f64);
    let common =
        match c.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
            "not_larger" => ratios().reduce(f64::min),
            "not_smaller" => ratios().reduce(f64::max),
            _ => None,
        };
    let stretch = |(number, &axis): (usize, &usize)| {
        let (from, given) = (x.len(axis), numbers[number]);
        let (scale, to) = match common {
            _ if !has_sizes => (given, (given as f32 * from as f32).into()),
            Some(scale) => (scale, scale * from as f64 + 0.5),
            None => (given / from as f64, given),
        };
        let (to, region) =
            (call::length(to as i64)?, [regions[number], regions[axes.len() + number]]);
        ensure!(to == 0 || from > 0 && scale > 0.0, "a length of {from} cannot become {to}");
        Ok((axis, Stretch { from, to, scale, region }))
    };
    axes.iter().enumerate().map(stretch).collect()
}

/// Keys's cubic kernel.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        d @ ..=1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
        d @ ..2.0 => (((d - 5.0) * d + 8.0) * d - 4.0) * a,
        _ => 0.0,
    }
}

fn resize<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, mode) = (c.input(0)?, c.choice("mode", &["nearest", "linear", "cubic", "bilinear"])?);
    let transform = if c.opset() < 11 {
        "asymmetric"
    } else {
        c.choice("coordinate_transformation_mode", TRANSFORMS)?
    };
    let crops = transform == "tf_crop_and_resize";
    let mut y = if x.is_float() || mode == "nearest" { x } else { x.cast(DType::F64) };
    for (axis, stretch) in stretches(c, x, crops)? {
        let source = |output| stretch.source(transform, output);
        y = match mode {
            _ if stretch.to == 0 => y.slice(axis, 0..0),
            _ if (stretch.to, stretch.scale, stretch.region) == (stretch.from, 1.0, [0.0, 1.0]) => {
                continue;
            }
            "nearest" => nearest(c, y, axis, stretch, source)?,
            _ => interpolate(c, y, axis, stretch, mode == "cubic", source)?,
        };
        if crops {
            let is_inside = |at: &[usize]| {
                i32::from((0.0..=stretch.from as f64 - 1.0).contains(&source(at[0])))
            };
            let inside =
                c.emitter.table(DType::Bool, &[stretch.to], is_inside).along(axis, x.rank());
            y = inside.select(y, c.float("extrapolation_value", 0.0));
        }
    }
    Ok(if y.dtype() == x.dtype() { y } else { super::quantize::saturated(y.round(), x.dtype()) })
}

fn nearest<'a>(
    c: &Call<'a>,
    x: Val<'a>,
    axis: usize,
    stretch: Stretch,
    source: impl Fn(usize) -> f64,
) -> Result<Val<'a>> {
    let round: fn(f64) -> f64 = match c
        .choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?
    {
        _ if c.opset() < 11 => {
            if stretch.scale < 1.0 {
                f64::ceil
            } else {
                f64::floor
            }
        }
        "round_prefer_floor" => |at| (at - 0.5).ceil(),
        "round_prefer_ceil" => |at| (at + 0.5).floor(),
        "floor" => f64::floor,
        _ => f64::ceil,
    };
    // In f32, as PyTorch and ONNX Runtime round it.
    let index =
        |at: &[usize]| (round((source(at[0]) as f32).into()) as usize).min(stretch.from - 1);
    Ok(x.take(axis, c.emitter.table(DType::I64, &[stretch.to], index)))
}

fn interpolate<'a>(
    c: &Call<'a>,
    x: Val<'a>,
    axis: usize,
    stretch: Stretch,
    is_cubic: bool,
    source: impl Fn(usize) -> f64,
) -> Result<Val<'a>> {
    let narrowing = if c.flag("antialias", false) { stretch.scale.min(1.0) } else { 1.0 };
    let reach = call::length((if is_cubic { 2.0 } else { 1.0 } / narrowing).ceil() as i64)?;
    let (a, excludes) = (c.float("cubic_coeff_a", -0.75), c.flag("exclude_outside", false));
    let tap = |at: &[usize]| source(at[0]).floor() + (at[1] + 1) as f64 - reach as f64;
    let weight = |at: &[usize]| match (tap(at) - source(at[0])) * narrowing {
        _ if excludes && !(0.0..stretch.from as f64).contains(&tap(at)) => 0.0,
        distance if is_cubic => cubic(distance, a),
        distance => (1.0 - distance.abs()).max(0.0),
    };
    let shape = [stretch.to, 2 * reach];
    let mut total = 1.0;
    let weights = c.emitter.table(x.dtype(), &shape, |at| {
        if at[1] == 0 {
            total = (0..shape[1]).map(|tap| weight(&[at[0], tap])).sum();
        }
        if total == 0.0 { 0.0 } else { weight(at) / total }
    });
    let taps = x.take(
        axis,
        c.emitter.table(DType::I64, &shape, |at| (tap(at) as usize).min(stretch.from - 1)),
    );
    Ok((taps * weights.trailing(x.rank() + 1 - axis)).sum(&[axis + 1]).squeeze(&[axis + 1]))
}
