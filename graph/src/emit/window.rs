//! Convolution and pooling of `[batch, channel, space..]`. The graph's ops have the channels last.

use super::{Emitter, Val};
use crate::op::{Convolution, Pool, Role, WindowAxis};
use crate::{DType, Dim, Reduction};

/// The windows along one axis.
#[derive(Clone, Copy)]
pub struct Windows {
    pub size: usize,
    pub window_axis: WindowAxis,
    /// How much of the padding at the end is there only because of `ceil_mode`.
    overhang: usize,
}

impl Windows {
    pub fn new(size: usize, window_axis: WindowAxis) -> Self {
        Self { size, window_axis, overhang: 0 }
    }

    /// With padding for a last window that reaches beyond the padded axis of `len`.
    pub fn with_ceil_mode(mut self, len: usize) -> Self {
        let (span, WindowAxis { stride, padding: [before, after], .. }) =
            (self.span(), self.window_axis);
        let padded = len + before + after;
        let last = padded.saturating_sub(span).next_multiple_of(stride);
        // A window may not start in the padding at the end.
        let last = if last >= len + before { last.saturating_sub(stride) } else { last };
        self.window_axis.padding[1] = (last + span).saturating_sub(len + before);
        Self { overhang: (last + span).saturating_sub(padded), ..self }
    }

    pub fn overhangs(self) -> bool {
        self.overhang > 0
    }

    /// From the first element of a window to the last.
    pub fn span(self) -> usize {
        self.size.saturating_sub(1) * self.window_axis.dilation + 1
    }

    /// From the first element of `count` windows to the last.
    pub fn reach(self, count: usize) -> usize {
        count.saturating_sub(1).saturating_mul(self.window_axis.stride).saturating_add(self.span())
    }

    /// How many fit on an axis of `len`. If none does, the op's own check says so.
    pub fn count(self, len: usize) -> usize {
        self.window_axis.count(len, self.size).unwrap_or(1)
    }

    /// Where each element of each window lies: `[window, element]`.
    pub fn positions(self, emitter: &Emitter, count: usize) -> Val<'_> {
        let [starts, steps] = [count, self.size].map(|len| emitter.iota(emitter.dim(len)));
        (starts * self.window_axis.stride).unsqueeze(1) + steps * self.window_axis.dilation
            - self.window_axis.padding[0]
    }
}

/// Gives the axes of space, which start at the second of `dims`, the number of their windows.
fn count_windows(dims: &mut [Dim], all: &[Windows]) {
    dims[1..].iter_mut().zip(all).for_each(|(dim, windows)| dim.len = windows.count(dim.len));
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
fn ungrouped<'e>(y: Val<'e>, bias: Option<Val<'e>>) -> Val<'e> {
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

impl Val<'_> {
    /// With `weights[out, in, space..]`.
    pub fn conv(self, weights: Self, bias: Option<Self>, groups: usize, all: &[Windows]) -> Self {
        self.centred_conv(weights, bias, groups, all, None)
    }

    /// [`conv`](Self::conv), with any [zero points](crate::Op::zero_points).
    pub fn centred_conv(
        self,
        weights: Self,
        bias: Option<Self>,
        groups: usize,
        all: &[Windows],
        zero_points: Option<[Self; 2]>,
    ) -> Self {
        let (x, filter, space) = (grouped(self, groups), filter(weights, groups), all.len());
        let mut dims = [&x.dims()[..space + 2], &filter.dims()[space + 2..]].concat();
        count_windows(&mut dims, all);
        let window_axes = all.iter().map(|windows| windows.window_axis).collect();
        let op = Convolution { result: Role::Output, window_axes };
        ungrouped(x.product(op, filter, zero_points, dims), bias)
    }

    /// With `weights[in, out, space..]`. The padding is cut off each axis of the result, and then
    /// its `output_padding` is added at the end.
    pub fn conv_transpose(
        self,
        weights: Self,
        bias: Option<Self>,
        groups: usize,
        all: &[Windows],
        output_padding: &[usize],
    ) -> Self {
        let (x, filter, space) = (grouped(self, groups), filter(weights, groups), all.len());
        let mut dims = [&x.dims()[..space + 2], &filter.dims()[space..=space]].concat();
        let mut window_axes = Vec::new();
        for ((dim, windows), &extra) in dims[1..].iter_mut().zip(all).zip(output_padding) {
            let [before, after] = windows.window_axis.padding;
            let padding = [before, after.saturating_sub(extra)];
            dim.len =
                windows.reach(dim.len).checked_sub(before + padding[1]).unwrap_or_else(|| {
                    self.emitter.fail("its padding is longer than its output".into(), 1)
                });
            window_axes.push(WindowAxis { padding, ..windows.window_axis });
        }
        let op = Convolution { result: Role::Input, window_axes };
        // What no window reaches is added afterwards.
        let pad = |y: Self, axis: usize| {
            y.pad(
                1 + axis,
                [0, output_padding[axis].saturating_sub(all[axis].window_axis.padding[1])],
                0,
            )
        };
        ungrouped((0..space).fold(filter.apply(op, &[x], filter.ty_with(&dims)), pad), bias)
    }

    pub fn pool(self, reduction: Reduction, all: &[Windows]) -> Self {
        let x = self.move_axis(1, self.rank() - 1);
        let mut dims = x.dims();
        count_windows(&mut dims, all);
        let windows = all.iter().map(|windows| (windows.size, windows.window_axis)).collect();
        x.apply(Pool { reduction, windows }, &[], x.ty_with(&dims)).move_axis(x.rank() - 1, 1)
    }

    /// The overhang never counts.
    pub fn avg_pool(self, all: &[Windows], count_include_pad: bool) -> Self {
        let (sums, mut count) = (self.pool(Reduction::Sum, all), self.like(1));
        for (axis, windows) in (2..).zip(all) {
            let [before, after] = windows.window_axis.padding;
            let counted = match count_include_pad {
                true => [before, after.saturating_sub(windows.overhang)],
                false => [0, 0],
            };
            let at = windows.positions(self.emitter, sums.len(axis)) + counted[0];
            let inside = at.ge(0) & at.lt(self.len(axis) + counted[0] + counted[1]);
            let along_axis = match counted == [before, after] {
                true => self.like(windows.size),
                false => inside.cast(self.dtype()).sum(&[1]).along(axis, self.rank()),
            };
            count = count * along_axis;
        }
        sums / count
    }

    /// The flat position of each of the `maxima` of its windows, if its axes are stored in `order`.
    pub fn max_pool_indices(self, maxima: Self, all: &[Windows], order: &[usize]) -> Self {
        // Unfolds the elements and their positions, counted from one so that padding reads zero.
        let flat = |flat: Self, &axis: &usize| flat * self.len(axis) + self.positions(axis);
        let flat = order.iter().fold(self.emitter.scalar(DType::I64, 0), flat) + 1;
        let unfold = |x: Self, (axis, windows): (usize, &Windows)| {
            let positions = windows.positions(self.emitter, maxima.len(axis));
            x.take(axis, positions).move_axis(axis + 1, x.rank())
        };
        let rank = self.rank();
        let [elements, flat] = [self, flat]
            .map(|whole| (2..).zip(all).fold(whole, unfold).merge(rank..rank + all.len()));
        let wins = (elements.eq(maxima.unsqueeze(rank)) | elements.is_nan()) & flat.gt(0);
        flat.take_along(rank, wins.find(rank, false)).squeeze(&[rank]) - 1
    }
}
