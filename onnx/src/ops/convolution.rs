//! Convolution and pooling. ONNX has the channels second, and the graph's ops have them last.

use hetr_graph::op::{Convolution, Pool, Role, Slide};
use hetr_graph::{DType, Dim, Reduction, Val};

use super::indexed::first_extreme;
use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Conv", |c| conv(c, c.input(0)?, c.input(1)?, c.optional(2))).formula().weights(&[1, 2]),
    one("ConvTranspose", conv_transpose).formula().weights(&[1, 2]),
    many("CausalConvWithState", causal_conv).formula().weights(&[1, 2]),
    many("MaxPool", max_pool),
    one("AveragePool", average_pool).formula(),
    one("LpPool", |c| lp(c, |x| Ok(pool(x, Reduction::Sum, &pool_windows(c, x)?)))).formula(),
    one("GlobalAveragePool", |c| c.ranked(0, 2..).map(|x| x.mean(&space(x)))).formula(),
    one("GlobalMaxPool", global_max_pool),
    one("GlobalLpPool", |c| lp(c, |x| Ok(x.sum(&space(x))))).formula(),
    one("Col2Im", col_to_image).formula().known(&[1, 2]),
];

/// The windows along one axis.
#[derive(Clone, Copy)]
struct Windows {
    size: usize,
    slide: Slide,
    /// How much of the padding at the end is there only because of `ceil_mode`.
    overhang: usize,
}

impl Windows {
    fn span(self) -> usize {
        self.size.saturating_sub(1) * self.slide.dilation + 1
    }

    /// The axis of the windows along `dim`. If none fits, the op's own check says so.
    fn along(self, dim: Dim) -> Dim {
        Dim { len: self.slide.count(dim.len, self.size).unwrap_or(1), ..dim }
    }

    /// Where each element of each window lies: `[window, element]`.
    fn positions(self, x: Val<'_>, count: usize) -> Val<'_> {
        let (starts, steps) =
            (x.emitter.iota(x.emitter.dim(count)), x.emitter.iota(x.emitter.dim(self.size)));
        (starts * self.slide.stride).unsqueeze(1) + steps * self.slide.dilation
            - self.slide.padding[0]
    }
}

fn space(x: Val<'_>) -> Vec<usize> {
    (2..x.rank()).collect()
}

/// The windows as the attributes give them, and the value of `auto_pad`.
fn declared(c: &Call<'_>, sizes: &[usize]) -> Result<(Vec<Windows>, &'static str)> {
    let count = sizes.len();
    let (strides, dilations) = (c.counts("strides", count, 1)?, c.counts("dilations", count, 1)?);
    let auto = c.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])?;
    let pads = if auto == "VALID" { vec![0; 2 * count] } else { c.counts("pads", 2 * count, 0)? };
    let windows = |axis: usize| {
        let padding = [pads[axis], pads[count + axis]];
        let slide = Slide { stride: strides[axis], dilation: dilations[axis], padding };
        Windows { size: sizes[axis], slide, overhang: 0 }
    };
    Ok(((0..count).map(windows).collect(), auto))
}

fn windows(c: &Call<'_>, lengths: &[usize], sizes: &[usize]) -> Result<Vec<Windows>> {
    let (mut all, auto) = declared(c, sizes)?;
    for (windows, &len) in all.iter_mut().zip(lengths) {
        let (span, Slide { stride, padding, .. }) = (windows.span(), &mut windows.slide);
        if auto.starts_with("SAME") {
            let total =
                (len.div_ceil(*stride).saturating_sub(1) * *stride + span).saturating_sub(len);
            let before = if auto == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
            *padding = [before, total - before];
        } else if c.flag("ceil_mode", false) {
            let padded = len + padding[0] + padding[1];
            let last = padded.saturating_sub(span).next_multiple_of(*stride);
            // A window may not start in the padding at the end.
            let last = if last >= len + padding[0] { last.saturating_sub(*stride) } else { last };
            padding[1] = (last + span).saturating_sub(len + padding[0]);
            windows.overhang = (last + span).saturating_sub(padded);
        }
    }
    Ok(all)
}

/// From `[batch, channel, space..]` to `[batch, space.., group, channel]`.
fn grouped(x: Val<'_>, groups: usize) -> Val<'_> {
    let last = x.rank() - 1;
    let x = x.move_axis(1, last);
    let mut dims = x.dims();
    // The label goes to the part that can be split.
    let parts = [groups, dims[last].len / groups];
    let labelled = |at: usize| {
        if (at == 0) == (groups > 1) {
            Dim { len: parts[at], ..dims[last] }
        } else {
            x.emitter.dim(parts[at])
        }
    };
    let parts = [0, 1].map(labelled);
    dims.splice(last.., parts);
    x.reshape_to(&dims)
}

/// Undoes [`grouped`], and adds the bias.
fn ungrouped<'a>(y: Val<'a>, bias: Option<Val<'a>>) -> Val<'a> {
    let (dims, last) = (y.dims(), y.rank() - 2);
    let label = dims[last + usize::from(dims[last].len == 1)].label;
    let channels = Dim { len: dims[last].len * dims[last + 1].len, label };
    let y = y.reshape_to(&[&dims[..last], &[channels]].concat());
    bias.map_or(y, |bias| y + bias.expand(&[channels])).move_axis(last, 1)
}

/// From `[out, in, space..]` to `[space.., in, group, out]`.
fn filter(weights: Val<'_>, groups: usize) -> Val<'_> {
    let order: Vec<_> = (3..=weights.rank()).chain([2, 0, 1]).collect();
    let parts = weights.split(0, groups);
    if groups == 1 { weights.unsqueeze(0) } else { parts }.permute(&order)
}

fn check_ranks(x: Val<'_>, weights: Val<'_>) -> Result<()> {
    let fits = x.rank() > 2 && x.rank() == weights.rank();
    ensure!(fits, "a filter {:?} does not fit {:?}", weights.shape(), x.shape());
    Ok(())
}

fn convolve<'a>(
    x: Val<'a>,
    weights: Val<'a>,
    bias: Option<Val<'a>>,
    groups: usize,
    windows: &[Windows],
) -> Val<'a> {
    let (x, filter, space) = (grouped(x, groups), filter(weights, groups), windows.len());
    let mut dims = [&x.dims()[..space + 2], &filter.dims()[space + 2..]].concat();
    dims[1..].iter_mut().zip(windows).for_each(|(dim, windows)| *dim = windows.along(*dim));
    let op =
        Convolution { result: Role::Output, slides: windows.iter().map(|it| it.slide).collect() };
    ungrouped(x.apply(op, &[filter], x.ty_with(&dims)), bias)
}

pub fn conv<'a>(
    c: &Call<'a>,
    x: Val<'a>,
    weights: Val<'a>,
    bias: Option<Val<'a>>,
) -> Result<Val<'a>> {
    check_ranks(x, weights)?;
    let windows = windows(c, &x.shape()[2..], &weights.shape()[2..])?;
    Ok(convolve(x, weights, bias, c.count("group")?, &windows))
}

fn causal_conv<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (x, weights, dilation) = (c.ranked(0, 3..=3)?, c.ranked(1, 3..=3)?, c.count("dilation")?);
    let windows = Windows {
        size: weights.len(2),
        slide: Slide { stride: 1, dilation, padding: [0; 2] },
        overhang: 0,
    };
    let past =
        c.optional(3).unwrap_or(x.like(0)).expand(&x.ty().with_len(2, windows.span() - 1).dims);
    let all = c.emitter.concat(&[past, x], 2);
    let y = if x.elements() == 0 {
        x
    } else {
        convolve(all, weights, c.optional(2), x.len(1), &[windows])
    };
    let is_plain = c.choice("activation", &["none", "silu", "swish"])? == "none";
    Ok(vec![if is_plain { y } else { y * y.sigmoid() }, all.slice(2, x.len(2)..all.len(2))])
}

fn conv_transpose<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let ([x, weights], groups) = (c.inputs()?, c.count("group")?);
    check_ranks(x, weights)?;
    let ((all, auto), space) = (declared(c, &weights.shape()[2..])?, x.rank() - 2);
    let extra = c.counts("output_padding", space, 0)?;
    let asked = c
        .ints("output_shape")
        .map(|it| call::shape(&it[it.len().saturating_sub(space)..]))
        .transpose()?;
    ensure!(asked.as_ref().is_none_or(|it| it.len() == space), "its output shape is too short");
    let (x, filter) = (grouped(x, groups), filter(weights, groups));
    let mut dims = [&x.dims()[..space + 2], &filter.dims()[space..=space]].concat();
    let (mut slides, mut margins) = (Vec::new(), Vec::new());
    for (axis, windows) in all.iter().enumerate() {
        let (len, Slide { stride, padding, .. }) = (x.len(1 + axis), windows.slide);
        let reach = len.saturating_sub(1).saturating_mul(stride).saturating_add(windows.span());
        let reach = call::length(reach.try_into().unwrap_or(i64::MAX))? as i64;
        let same = auto.starts_with("SAME").then_some(len * stride);
        let [before, after] = match asked.as_ref().map(|it| it[axis]).or(same) {
            None => padding.map(|it| it as i64),
            Some(wanted) => {
                let total = reach + extra[axis] as i64 - wanted as i64;
                let before =
                    if auto == "SAME_UPPER" { total / 2 } else { total - total / 2 }.max(0);
                [before, total - before]
            }
        };
        // What no window reaches is added afterwards.
        let after = after - extra[axis] as i64;
        dims[1 + axis].len = call::length(reach - before - after.max(0))?;
        slides.push(Slide { padding: [before as usize, after.max(0) as usize], ..windows.slide });
        margins.push([0, (-after).max(0) as usize]);
    }
    let y = filter.apply(Convolution { result: Role::Input, slides }, &[x], filter.ty_with(&dims));
    let y = (0..space).fold(y, |y, axis| y.pad(1 + axis, margins[axis], 0));
    Ok(ungrouped(y, c.optional(2)))
}

fn pool_windows(c: &Call<'_>, x: Val<'_>) -> Result<Vec<Windows>> {
    ensure!(x.rank() > 2 && c.ints("kernel_shape").is_some(), "it lacks a window or axes of space");
    windows(c, &x.shape()[2..], &c.counts("kernel_shape", x.rank() - 2, 1)?)
}

fn pool<'a>(x: Val<'a>, reduction: Reduction, windows: &[Windows]) -> Val<'a> {
    let x = x.move_axis(1, x.rank() - 1);
    let mut dims = x.dims();
    dims[1..].iter_mut().zip(windows).for_each(|(dim, windows)| *dim = windows.along(*dim));
    let op = Pool { reduction, windows: windows.iter().map(|it| (it.size, it.slide)).collect() };
    x.apply(op, &[], x.ty_with(&dims)).move_axis(x.rank() - 1, 1)
}

fn max_pool<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let x = c.input(0)?;
    let all = pool_windows(c, x)?;
    let y = pool(x, Reduction::Max, &all);
    if !c.wants(1) {
        return Ok(vec![y]);
    }
    // Unfolds the elements and their flat positions, counted from one so that padding reads zero.
    let mut order: Vec<_> = (0..x.rank()).collect();
    if c.flag("storage_order", false) {
        order[2..].reverse();
    }
    let flat = |flat: Val<'a>, &axis: &usize| flat * x.len(axis) + x.positions(axis);
    let flat = order.iter().fold(c.emitter.scalar(DType::I64, 0), flat) + 1;
    let [elements, flat] = [x, flat].map(|whole| {
        let unfold = |x: Val<'a>, (axis, windows): (usize, &Windows)| {
            x.take(2 + axis, windows.positions(x, y.len(2 + axis))).move_axis(3 + axis, x.rank())
        };
        all.iter().enumerate().fold(whole, unfold).merge(x.rank()..x.rank() + all.len())
    });
    let wins = (elements.eq(y.unsqueeze(x.rank())) | elements.is_nan()) & flat.gt(0);
    let first = flat.take_along(x.rank(), wins.find(x.rank(), false));
    Ok(vec![y, first.squeeze(&[x.rank()]) - 1])
}

fn average_pool<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let all = pool_windows(c, x)?;
    let (sums, mut count) = (pool(x, Reduction::Sum, &all), x.like(1));
    for (axis, windows) in (2..).zip(all) {
        let [before, after] = windows.slide.padding;
        // PyTorch and ONNX Runtime never count the overhang. The standard's tests do.
        ensure!(
            windows.overhang == 0
                || windows.slide.dilation == 1
                || !c.flag("count_include_pad", false),
            "runtimes disagree on ceil_mode with count_include_pad and dilations"
        );
        let counted = if c.flag("count_include_pad", false) {
            [before, after - windows.overhang.min(after)]
        } else {
            [0, 0]
        };
        let at = windows.positions(x, sums.len(axis)) + counted[0];
        let inside = (at.ge(0) & at.lt(x.len(axis) + counted[0] + counted[1])).cast(x.dtype());
        count = count
            * if counted == [before, after] {
                x.like(windows.size)
            } else {
                inside.sum(&[1]).along(axis, x.rank())
            };
    }
    Ok(sums / count)
}

fn global_max_pool<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 2..)?;
    if !c.trains || x.rank() == 2 {
        return Ok(x.reduce_keepdims(Reduction::Max, &space(x)));
    }
    Ok(first_extreme(x.merge(2..x.rank()), Reduction::Max, 2).trailing(x.rank()))
}

fn lp<'a>(c: &Call<'a>, sum: impl FnOnce(Val<'a>) -> Result<Val<'a>>) -> Result<Val<'a>> {
    let p = c.int("p", 2) as f64;
    Ok(sum(c.ranked(0, 2..)?.abs().pow(p))?.root(p))
}

fn col_to_image<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, image, block) =
        (c.ranked(0, 3..=3)?, call::shape(&c.known_as(1)?)?, call::shape(&c.known_as(2)?)?);
    ensure!(image.len() == block.len() && image.len() < 7, "its image and its block do not fit");
    let (all, space) = (declared(c, &block)?.0, image.len());
    let counts: Vec<_> =
        all.iter().zip(&image).map(|(it, &len)| it.along(c.emitter.dim(len)).len).collect();
    let channels = x.len(1) / block.iter().product::<usize>().max(1);
    let mut y = x.regroup(1..3, &[&[channels], &block[..], &counts].concat());
    // Each round folds the first block axis and the first window axis into a last axis of space.
    for (number, windows) in all.iter().enumerate() {
        let last = y.rank() - 1;
        let rows = y.move_axis(2 + space - number, last).move_axis(2, last);
        let at = windows.positions(x, counts[number]).expand(&rows.dims());
        y = rows.scatter_add(
            last - 1,
            at,
            &[&rows.dims()[..last - 1], &[c.emitter.dim(image[number])]].concat(),
        );
    }
    Ok(y)
}
