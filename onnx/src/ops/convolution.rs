//! Convolution and pooling.

use hetr_graph::op::WindowAxis;
use hetr_graph::{Reduction, Val, Windows};

use super::integer::Product;
use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("Conv", conv).formula().weights(&[1, 2]),
    one("ConvTranspose", conv_transpose).formula().weights(&[1, 2]),
    many("CausalConvWithState", causal_conv).formula().weights(&[1, 2]),
    many("MaxPool", max_pool),
    one("AveragePool", average_pool).formula(),
    one("LpPool", |c| lp(c, |x| Ok(x.pool(Reduction::Sum, &pool_windows(c, x)?)))).formula(),
    one("GlobalAveragePool", |c| c.ranked(0, 2..).map(|x| x.mean(&space(x)))).formula(),
    one("GlobalMaxPool", global_max_pool),
    one("GlobalLpPool", |c| lp(c, |x| Ok(x.sum(&space(x))))).formula(),
    one("Col2Im", col_to_image).formula().known(&[1, 2]),
];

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
        Windows::new(
            sizes[axis],
            WindowAxis { stride: strides[axis], dilation: dilations[axis], padding },
        )
    };
    Ok(((0..count).map(windows).collect(), auto))
}

fn windows(c: &Call<'_>, lengths: &[usize], sizes: &[usize]) -> Result<Vec<Windows>> {
    let (mut all, auto) = declared(c, sizes)?;
    for (windows, &len) in all.iter_mut().zip(lengths) {
        let (span, WindowAxis { stride, padding, .. }) = (windows.span(), &mut windows.window_axis);
        if auto.starts_with("SAME") {
            let total =
                (len.div_ceil(*stride).saturating_sub(1) * *stride + span).saturating_sub(len);
            let before = if auto == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
            *padding = [before, total - before];
        } else if c.flag("ceil_mode", false) {
            *windows = windows.with_ceil_mode(len);
        }
    }
    Ok(all)
}

fn check_ranks(x: Val<'_>, weights: Val<'_>) -> Result<()> {
    let fits = x.rank() > 2 && x.rank() == weights.rank();
    ensure!(fits, "a filter {:?} does not fit {:?}", weights.shape(), x.shape());
    Ok(())
}

pub fn conv_windows(c: &Call<'_>, x: Val<'_>, weights: Val<'_>) -> Result<Vec<Windows>> {
    check_ranks(x, weights)?;
    windows(c, &x.shape()[2..], &weights.shape()[2..])
}

fn conv<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let ([x, weights], bias) = (c.inputs()?, c.optional(2));
    let (windows, groups) = (conv_windows(c, x, weights)?, c.count("group")?);
    Ok(match Product::Convolution(groups, &windows).of_floats(x, weights) {
        Some(y) => bias.map_or(y, |bias| y + bias.along(1, y.rank())),
        None => x.conv(weights, bias, groups, &windows),
    })
}

fn causal_conv<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (x, weights, dilation) = (c.ranked(0, 3..=3)?, c.ranked(1, 3..=3)?, c.count("dilation")?);
    let windows = Windows::new(weights.len(2), WindowAxis { stride: 1, dilation, padding: [0; 2] });
    let past =
        c.optional(3).unwrap_or(x.like(0)).expand(&x.ty().with_len(2, windows.span() - 1).dims);
    let all = c.emitter.concat(&[past, x], 2);
    let y =
        if x.elements() == 0 { x } else { all.conv(weights, c.optional(2), x.len(1), &[windows]) };
    let is_plain = c.choice("activation", &["none", "silu", "swish"])? == "none";
    Ok(vec![if is_plain { y } else { y * y.sigmoid() }, all.slice(2, x.len(2)..all.len(2))])
}

fn conv_transpose<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let ([x, weights], groups) = (c.inputs()?, c.count("group")?);
    check_ranks(x, weights)?;
    let ((mut all, auto), space) = (declared(c, &weights.shape()[2..])?, x.rank() - 2);
    let mut extra = c.counts("output_padding", space, 0)?;
    let asked = c
        .ints("output_shape")
        .map(|shape| call::shape(&shape[shape.len().saturating_sub(space)..]))
        .transpose()?;
    ensure!(
        asked.as_ref().is_none_or(|shape| shape.len() == space),
        "its output shape is too short"
    );
    for (axis, windows) in all.iter_mut().enumerate() {
        let len = x.len(2 + axis);
        let reach = call::length(windows.reach(len).try_into().unwrap_or(i64::MAX))? as i64;
        let same = auto.starts_with("SAME").then_some(len * windows.window_axis.stride);
        if let Some(wanted) = asked.as_ref().map(|shape| shape[axis]).or(same) {
            let total = reach + extra[axis] as i64 - wanted as i64;
            let before = if auto == "SAME_UPPER" { total / 2 } else { total - total / 2 }.max(0);
            // Negative padding lengthens the output.
            extra[axis] += (before - total).max(0) as usize;
            windows.window_axis.padding = [before as usize, (total - before).max(0) as usize];
        }
    }
    Ok(x.conv_transpose(weights, c.optional(2), groups, &all, &extra))
}

fn pool_windows(c: &Call<'_>, x: Val<'_>) -> Result<Vec<Windows>> {
    ensure!(x.rank() > 2 && c.ints("kernel_shape").is_some(), "it lacks a window or axes of space");
    windows(c, &x.shape()[2..], &c.counts("kernel_shape", x.rank() - 2, 1)?)
}

fn max_pool<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let x = c.input(0)?;
    let all = pool_windows(c, x)?;
    let y = x.pool(Reduction::Max, &all);
    if !c.wants(1) {
        return Ok(vec![y]);
    }
    let mut order: Vec<_> = (0..x.rank()).collect();
    if c.flag("storage_order", false) {
        order[2..].reverse();
    }
    Ok(vec![y, x.max_pool_indices(y, &all, &order)])
}

fn average_pool<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let (all, counts_padding) = (pool_windows(c, x)?, c.flag("count_include_pad", false));
    // PyTorch and ONNX Runtime never count the overhang. The standard's tests do.
    let is_disputed = |windows: &Windows| windows.overhangs() && windows.window_axis.dilation > 1;
    ensure!(
        !(counts_padding && all.iter().any(is_disputed)),
        "runtimes disagree on ceil_mode with count_include_pad and dilations"
    );
    Ok(x.avg_pool(&all, counts_padding))
}

fn global_max_pool<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 2..)?;
    if !c.trains || x.rank() == 2 {
        return Ok(x.reduce_keepdims(Reduction::Max, &space(x)));
    }
    Ok(x.merge(2..x.rank()).first_extreme(Reduction::Max, 2).trailing(x.rank()))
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
    let counts: Vec<_> = all.iter().zip(&image).map(|(windows, &len)| windows.count(len)).collect();
    let channels = x.len(1) / block.iter().product::<usize>().max(1);
    let mut y = x.regroup(1..3, &[&[channels], &block[..], &counts].concat());
    // Each round folds the first block axis and the first window axis into a last axis of space.
    for (number, windows) in all.iter().enumerate() {
        let last = y.rank() - 1;
        let rows = y.move_axis(2 + space - number, last).move_axis(2, last);
        let at = windows.positions(c.emitter, counts[number]).expand(&rows.dims());
        y = rows.scatter_add(
            last - 1,
            at,
            &[&rows.dims()[..last - 1], &[c.emitter.dim(image[number])]].concat(),
        );
    }
    Ok(y)
}
