//! Convolution and pooling.

use hetr_graph::op::WindowAxis;
use hetr_graph::{DType, Reduction, Val, Windows};

use super::Lower::{Many, Map, One};
use super::Operator;
use super::call::Call;

pub const TABLE: &[Operator] = &[
    ("convolution", One(convolution)),
    ("max_pool2d_with_indices", Many(|c| max_pool(c, 2))),
    ("max_pool3d_with_indices", Many(|c| max_pool(c, 3))),
    ("avg_pool2d", Map(|c, x| avg_pool(c, x, 2))),
    ("avg_pool3d", Map(|c, x| avg_pool(c, x, 3))),
    ("_adaptive_avg_pool2d", Map(|c, x| adaptive_mean(c, x, 2))),
    ("_adaptive_avg_pool3d", Map(|c, x| adaptive_mean(c, x, 3))),
    ("adaptive_max_pool2d", Many(|c| adaptive_max(c, 2))),
    ("adaptive_max_pool3d", Many(|c| adaptive_max(c, 3))),
];

/// Without strides, windows lie end to end.
fn windows(c: &Call<'_>, x: Val<'_>, sizes: &[usize]) -> Vec<Windows> {
    let [strides, dilations, margins] =
        ["stride", "dilation", "padding"].map(|name| c.counts(name, sizes.len()));
    let along = |(axis, &size): (usize, &usize)| {
        let (stride, dilation) = (strides.get(axis).map_or(size, |&own| own), dilations.get(axis));
        let (dilation, padding) = (dilation.map_or(1, |&own| own), [margins[axis]; 2]);
        let windows = Windows::new(size, WindowAxis { stride, dilation, padding });
        if c.flag("ceil_mode") { windows.with_ceil_mode(x.len(2 + axis)) } else { windows }
    };
    sizes.iter().enumerate().map(along).collect()
}

fn convolution<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, weight, bias) = (c.tensor("input"), c.tensor("weight"), c.optional("bias"));
    let (all, groups) = (windows(c, x, &weight.shape()[2..]), c.int("groups") as usize);
    match c.flag("transposed") {
        true => {
            x.conv_transpose(weight, bias, groups, &all, &c.counts("output_padding", all.len()))
        }
        false => x.conv(weight, bias, groups, &all),
    }
}

/// `x` with a batch axis, and its windows.
fn pooled<'a>(c: &Call<'a>, x: Val<'a>, space: usize) -> (Val<'a>, Vec<Windows>) {
    let x = if x.rank() == space + 1 { x.unsqueeze(0) } else { x };
    (x, windows(c, x, &c.counts("kernel_size", space)))
}

fn max_pool<'a>(c: &Call<'a>, space: usize) -> Vec<Val<'a>> {
    let (x, all) = pooled(c, c.value("self"), space);
    let maxima = x.pool(Reduction::Max, &all);
    vec![maxima, x.max_pool_indices(maxima, &all, &Vec::from_iter(2..x.rank()))]
}

fn avg_pool<'a>(c: &Call<'a>, x: Val<'a>, space: usize) -> Val<'a> {
    let (x, all) = pooled(c, x, space);
    match c.has("divisor_override") {
        true => x.pool(Reduction::Sum, &all) / c.int("divisor_override"),
        false => x.avg_pool(&all, c.flag("count_include_pad")),
    }
}

/// Where each element of each of `count` windows lies on an axis of `len`, `[window, element]`,
/// and whether it is one. A short window is filled up with its last element.
fn adaptive_windows<'a>(c: &Call<'a>, len: usize, count: usize) -> [Val<'a>; 2] {
    let span = |window: usize| window * len / count..((window + 1) * len).div_ceil(count);
    let shape = [count, (0..count).map(|window| span(window).len()).max().unwrap_or(0)];
    let position = |at: &[usize]| (span(at[0]).start + at[1]).min(span(at[0]).end - 1);
    let is_inside = |at: &[usize]| i32::from(at[1] < span(at[0]).len());
    [c.emitter.table(DType::I64, &shape, position), c.emitter.table(DType::Bool, &shape, is_inside)]
}

fn adaptive_mean<'a>(c: &Call<'a>, x: Val<'a>, space: usize) -> Val<'a> {
    (x.rank() - space..x.rank()).fold(x, |x, axis| {
        let (len, count) = (x.len(axis), c.shape()[axis]);
        if len % count == 0 {
            return x.split(axis, count).mean(&[axis + 1]).squeeze(&[axis + 1]);
        }
        let [positions, inside] = adaptive_windows(c, len, count);
        let inside = inside.trailing(x.rank() + 1 - axis);
        let sums = x.take(axis, positions).masked(inside).sum(&[axis + 1]);
        (sums / inside.cast(x.dtype()).sum(&[1])).squeeze(&[axis + 1])
    })
}

fn adaptive_max<'a>(c: &Call<'a>, space: usize) -> Vec<Val<'a>> {
    let x = c.value("self");
    let (rank, axes) = (x.rank(), x.rank() - space..x.rank());
    let unfold = |x: Val<'a>, axis: usize| {
        let [positions, _] = adaptive_windows(c, x.len(axis), c.shape()[axis]);
        x.take(axis, positions).move_axis(axis + 1, x.rank())
    };
    let flat = x.like(0).expand(&x.dims()[axes.start..]).flat_positions().expand(&x.dims());
    let [elements, flat] =
        [x, flat].map(|whole| axes.clone().fold(whole, unfold).merge(rank..rank + space));
    let winner = elements.arg_extreme(Reduction::Max, rank, false);
    vec![elements.first_extreme(Reduction::Max, rank), flat.take_along(rank, winner)]
}
