//! The three roles of a convolution in one form.
//!
//! `output[window, column] = sum of source[window + tap, channel] * filter[tap, channel, column]`,
//! for each of some independent sets. That is the forward pass, and the filter's gradient relates
//! the same tensors. The input's gradient has this form too, with the filter flipped, in each
//! *phase*: the positions that leave one remainder when divided by the stride.

use std::array::from_fn;
use std::ops::Range;

use hetr_graph::op::Role;
use hetr_graph::program::View;

use crate::cpu::grid::{AXES, Grid, Scattered, dot};
use crate::cpu::kernel::Context;
use crate::window::{Convolution, Space};

/// Windows along one axis, in one phase. Tap `t` of window `w` is element
/// `first + w * stride + t * dilation` of the source, which is zero outside `0..len`.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub len: usize,
    pub windows: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub first: isize,
    /// Where the first window lies along the output's axis.
    pub window_start: usize,
    /// Where the first tap lies along the filter's axis.
    pub tap_start: usize,
}

impl Sweep {
    /// Where a tap of a window lies. That may be outside the source.
    pub fn position(&self, window: usize, tap: usize) -> usize {
        (window * self.stride + tap * self.dilation).wrapping_add_signed(self.first)
    }

    /// Those of `windows` for which all `taps` are inside.
    pub fn inside(&self, windows: &Range<usize>, taps: Range<usize>) -> Range<usize> {
        let before = |end: usize, tap: usize| {
            let distance = end as isize - self.position(0, tap) as isize;
            let count = match self.stride {
                1 => distance.max(0) as usize,
                stride => (distance.max(0) as usize).div_ceil(stride),
            };
            count.clamp(windows.start, windows.end)
        };
        let start = before(0, taps.start);
        start..before(self.len, taps.end - 1).max(start)
    }
}

/// One of the tensors, with a stride for each thing that it may vary with.
#[derive(Clone)]
pub struct Tensor {
    pub view: View,
    /// Along the batch and space.
    pub axes: [usize; AXES],
    pub set: usize,
    pub channel: usize,
    pub column: usize,
}

impl Tensor {
    /// The first element of a set, from this column on.
    pub fn bytes(&self, context: &Context, set: usize, column: usize) -> *mut u8 {
        let offset = set.wrapping_mul(self.set).wrapping_add(column.wrapping_mul(self.column));
        context.address::<u8>(&self.view).wrapping_add(offset.wrapping_mul(self.view.dtype.size()))
    }

    /// The same, in a tensor of f32.
    pub fn start(&self, context: &Context, set: usize, column: usize) -> *mut f32 {
        self.bytes(context, set, column).cast()
    }

    fn scattered(&self, start: *mut f32, (corner, rows): (usize, Grid)) -> Scattered {
        Scattered {
            start: start.wrapping_byte_add(corner.wrapping_mul(self.view.dtype.size())),
            rows,
            column_stride: self.column,
        }
    }

    fn strides(&self, steps: &[usize; AXES]) -> [usize; AXES] {
        from_fn(|axis| steps[axis].wrapping_mul(self.axes[axis]))
    }
}

pub struct Correlation {
    /// For the batch and each axis of space.
    pub phases: [Vec<Sweep>; AXES],
    /// From one window of a phase to the next, along the output's axes.
    pub window_steps: [usize; AXES],
    /// From one tap of a phase to the next, along the filter's axes. It wraps.
    pub tap_steps: [usize; AXES],
    pub sets: usize,
    pub channels: usize,
    pub columns: usize,
    /// Whether the source varies along the columns, and not with the set. Normally the sets are the
    /// groups, but groups too narrow to fill a vector become the columns.
    pub is_lanewise: bool,
    /// Whether the sum takes all taps of one channel before the next channel, because the filter
    /// lies in memory that way, as those of PyTorch and ONNX do.
    pub is_channel_major: bool,
    /// Whether it makes the input's gradient, so that its source is the convolution's output.
    pub is_backward: bool,
    pub source: Tensor,
    pub filter: Tensor,
    pub output: Tensor,
}

impl Correlation {
    /// The kernel's output is not empty. Its input may be, if the output is the result. It is
    /// lanewise only for vectors of some `lanes`.
    pub fn new(kernel: &Convolution, lanes: Option<usize>) -> Self {
        let &Convolution { batch, groups, inputs, outputs, .. } = kernel;
        let batch = Space { len: batch, windows: batch, ..Space::POINT };
        let space: [Space; AXES] =
            from_fn(|axis| axis.checked_sub(1).map_or(batch, |axis| kernel.space[axis]));
        let is_backward = kernel.result == Role::Input;
        let [mut source, filter, mut output] = kernel.views.each_ref();
        let (mut channels, mut columns) = (inputs, outputs);
        let (mut channel, set, mut column) = (AXES - 1, AXES, AXES + 1);
        if is_backward {
            (source, output, channels, columns) = (output, source, columns, channels);
            (channel, column) = (column, channel);
        }

        let tensor = |view: &View, axes, [set, channel, column]: [usize; 3]| Tensor {
            view: view.clone(),
            axes,
            set,
            channel,
            column,
        };
        let image = |view: &View| from_fn(|axis| view.strides[axis]);
        let taps = from_fn(|axis| axis.checked_sub(1).map_or(0, |axis| filter.strides[axis]));
        let mut tensors = [
            tensor(source, image(source), [source.strides[set], source.strides[set + 1], 0]),
            tensor(filter, taps, [set, channel, column].map(|axis| filter.strides[axis])),
            tensor(output, image(output), [output.strides[set], 0, output.strides[set + 1]]),
        ];
        let is_small = lanes.is_some_and(|lanes| columns == 1 || 8 * columns <= lanes);
        let (mut sets, is_lanewise) = (groups, is_small && groups >= 2 * columns);
        if is_lanewise {
            (sets, columns) = (columns, sets);
            tensors
                .iter_mut()
                .for_each(|tensor| (tensor.set, tensor.column) = (tensor.column, tensor.set));
        }

        let [source, filter, output] = tensors;
        let taps = (0..AXES).filter(|&axis| space[axis].size > 1).map(|axis| filter.axes[axis]);
        let is_channel_major =
            kernel.result == Role::Output && taps.max().is_some_and(|tap| tap < filter.channel);
        let either = |backward: fn(Space) -> usize| {
            space.map(|axis| if is_backward { backward(axis) } else { 1 })
        };
        Self {
            phases: space.map(|axis| if is_backward { phases(axis) } else { vec![forward(axis)] }),
            window_steps: either(|axis| axis.window_axis.stride),
            tap_steps: either(|axis| period(axis).wrapping_neg()),
            sets,
            channels,
            columns,
            is_lanewise,
            is_channel_major,
            source,
            filter,
            output,
            is_backward,
        }
    }

    /// The terms of a sum, in its order, in a tensor with these strides for taps and channels.
    pub fn summed(&self, sweeps: &[Sweep; AXES], taps: [usize; AXES], channel: usize) -> Grid {
        let mut axes = [
            with_channels(sweeps.map(|sweep| sweep.taps), self.channels),
            with_channels(taps, channel),
        ];
        axes.iter_mut().for_each(|lengths| lengths.rotate_right(self.is_channel_major.into()));
        Grid::new(axes[0], axes[1])
    }

    /// Where the first tap of a phase lies in the filter, and from there each tap and channel.
    pub fn tap_rows(&self, sweeps: &[Sweep; AXES]) -> (usize, Grid) {
        let Self { filter, tap_steps, .. } = self;
        let corner = dot(sweeps.map(|sweep| sweep.tap_start), filter.axes);
        (corner, self.summed(sweeps, filter.strides(tap_steps), filter.channel))
    }

    /// The same for these windows in the output.
    pub fn window_rows(&self, sweeps: &[Sweep; AXES]) -> (usize, Grid) {
        let Self { output, window_steps, .. } = self;
        let corner = dot(sweeps.map(|sweep| sweep.window_start), output.axes);
        (corner, Grid::new(sweeps.map(|sweep| sweep.windows), output.strides(window_steps)))
    }

    /// The filter of a phase, with a row for each tap and channel, from this column on.
    pub fn taps(
        &self,
        context: &Context,
        sweeps: &[Sweep; AXES],
        set: usize,
        column: usize,
    ) -> Scattered {
        self.filter.scattered(self.filter.start(context, set, column), self.tap_rows(sweeps))
    }

    /// The output, with a row for each of these windows, from this column on.
    pub fn windows(
        &self,
        context: &Context,
        sweeps: &[Sweep; AXES],
        set: usize,
        column: usize,
    ) -> Scattered {
        self.output.scattered(self.output.start(context, set, column), self.window_rows(sweeps))
    }

    /// Along each axis, a sweep with as many windows and taps as any phase has.
    pub fn largest(&self) -> [Sweep; AXES] {
        self.phases.each_ref().map(|phases| Sweep {
            taps: phases.iter().map(|sweep| sweep.taps).max().unwrap_or(0),
            ..phases[0]
        })
    }
}

/// Values along the batch and space, as those along space and the channels.
pub fn with_channels([_, z, y, x]: [usize; AXES], channels: usize) -> [usize; AXES] {
    [z, y, x, channels]
}

fn forward(Space { len, size, windows, window_axis }: Space) -> Sweep {
    let (stride, dilation, first) =
        (window_axis.stride, window_axis.dilation, -(window_axis.padding[0] as isize));
    Sweep { len, windows, taps: size, stride, dilation, first, window_start: 0, tap_start: 0 }
}

/// The taps from one that falls on a phase to the next that does.
fn period(Space { window_axis, .. }: Space) -> usize {
    let (mut divisor, mut rest) = (window_axis.stride, window_axis.dilation);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    window_axis.stride / divisor
}

/// The sweeps over the output that make the input's gradient. The first has the most windows.
fn phases(axis @ Space { len, size, windows, window_axis }: Space) -> Vec<Sweep> {
    let (stride, padding) = (window_axis.stride as isize, window_axis.padding[0] as isize);
    let untouched = |phase: usize| Sweep {
        len: windows,
        windows: (len - phase).div_ceil(window_axis.stride),
        window_start: phase,
        taps: 0,
        ..forward(Space::POINT)
    };
    let mut phases: Vec<_> = (0..window_axis.stride.min(len)).map(untouched).collect();
    // The last tap of a phase reads the earliest window, so it comes first.
    for tap in 0..size {
        let reach = (tap * window_axis.dilation) as isize - padding;
        if let Some(sweep) = phases.get_mut(reach.rem_euclid(stride) as usize) {
            (sweep.taps, sweep.tap_start) = (sweep.taps + 1, tap);
            sweep.first = -reach.div_euclid(stride);
        }
    }
    let dilation = window_axis.dilation / (window_axis.stride / period(axis));
    phases.into_iter().map(|sweep| Sweep { dilation, ..sweep }).collect()
}
