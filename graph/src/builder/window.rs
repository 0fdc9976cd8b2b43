//! Convolution and pooling.

use super::axis::without;
use super::{Axes, Axis, Built, OpBuilder, Tensor};
use crate::length::Length;
use crate::op::{Convolution, Pool, Reshape, Role, WindowAxis};
use crate::{Binary, GraphError, Reduction};

/// A window that slides along some axes, for convolution and pooling. The axes keep their names in
/// the result, with one element for each place that the window takes.
///
/// `Window::new([y, x], 3).padding(1)` is 3 by 3 and keeps an image's size. For axes that differ,
/// join windows: `Window::new(y, 1).and(Window::new(x, 7).padding(3))`.
///
/// ```
/// use hetr::Window;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let (y, x) = (g.axis("y", 1), g.axis("x", 5));
/// let image = g.constant(&[1f32, 2., 3., 4., 5.], x).broadcast([y, x]);
/// let pool = |window| values(image.max_pool(&window));
/// assert_eq!(pool(Window::new(x, 3).stride(1).padding(1)), [2., 3., 4., 5., 5.]);
/// assert_eq!(pool(Window::new(x, 2).stride(1).dilation(2)), [3., 4., 5.]);
/// assert_eq!(pool(Window::new(x, 2).uneven_padding(0, 1)), [2., 4., 5.]);
///
/// let wide = Window::new(y, 1).and(Window::new(x, 3));
/// assert_eq!(wide.axes(), [g.axis("y", 1), g.axis("x", 3)]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Window<'g> {
    sides: Vec<Side<'g>>,
}

#[derive(Clone, Copy, Debug)]
struct Side<'g> {
    axis: Axis<'g>,
    size: usize,
    stride: Option<usize>,
    dilation: usize,
    padding: [usize; 2],
}

impl<'g> Window<'g> {
    /// A window of `size` elements along each of `axes`.
    pub fn new(axes: impl Axes<'g>, size: usize) -> Self {
        let side = |axis| Side { axis, size, stride: None, dilation: 1, padding: [0, 0] };
        Self { sides: axes.into_vec().into_iter().map(side).collect() }
    }

    /// How far it moves at a time. The default is 1 in a convolution, and its size in pooling.
    pub fn stride(self, stride: usize) -> Self {
        self.with(|side| side.stride = Some(stride))
    }

    /// How far apart its elements are. The default is 1.
    pub fn dilation(self, dilation: usize) -> Self {
        self.with(|side| side.dilation = dilation)
    }

    /// How far it may reach beyond each end of its axes. The default is 0.
    pub fn padding(self, padding: usize) -> Self {
        self.uneven_padding(padding, padding)
    }

    /// How far it may reach before the first element, and after the last.
    pub fn uneven_padding(self, before: usize, after: usize) -> Self {
        self.with(|side| side.padding = [before, after])
    }

    /// The window along the axes of both.
    pub fn and(mut self, other: Self) -> Self {
        self.sides.extend(other.sides);
        self
    }

    /// Its axes, each as long as the window is, as a filter has them.
    pub fn axes(&self) -> Vec<Axis<'g>> {
        self.sides.iter().map(|side| side.axis.graph.axis(&side.axis.name(), side.size)).collect()
    }

    fn with(mut self, change: impl Fn(&mut Side<'g>)) -> Self {
        self.sides.iter_mut().for_each(change);
        self
    }

    fn window_axes(&self, default_stride: fn(usize) -> usize) -> Vec<(usize, WindowAxis)> {
        let window_axis = |&Side { size, stride, dilation, padding, .. }: &Side<'g>| {
            (size, WindowAxis { stride: stride.unwrap_or(default_stride(size)), dilation, padding })
        };
        self.sides.iter().map(window_axis).collect()
    }
}

/// The axes that a window slides along, in the operand and in the result.
struct Space<'g> {
    before: Vec<Axis<'g>>,
    after: Vec<Axis<'g>>,
}

impl<'g> Space<'g> {
    /// `axes` with the lengths that they have in the result.
    fn applied(&self, axes: Vec<Axis<'g>>) -> Vec<Axis<'g>> {
        axes.into_iter()
            .map(|axis| axis.position_in(&self.after).map_or(axis, |at| self.after[at]))
            .collect()
    }
}

impl<'g> OpBuilder<'g> {
    fn space(
        &self,
        x: Tensor<'g>,
        window: &Window<'g>,
        window_axes: &[(usize, WindowAxis)],
        result: Role,
    ) -> Result<Space<'g>, GraphError> {
        let own = window.sides.iter().map(|side| Ok(x.axes()[self.find(x, side.axis)?]));
        let before = own.collect::<Result<Vec<_>, GraphError>>()?;
        let windows = |(axis, &(size, window_axis)): (&Axis<'g>, _)| {
            let length = match result {
                Role::Input => Length::Covered { windows: axis.id, size, window_axis },
                _ => Length::Windows { along: axis.id, size, window_axis },
            };
            self.graph.define_axis(&axis.name(), length)
        };
        Ok(Space { after: before.iter().zip(window_axes).map(windows).collect(), before })
    }

    fn reshape(&self, x: Tensor<'g>, axes: &[&[Axis<'g>]]) -> Built<'g> {
        self.op(Reshape {}, &[x], x.dtype(), &axes.concat())
    }

    /// `result` is [`Role::Input`] for a transposed convolution.
    fn convolve(
        &self,
        result: Role,
        x: Tensor<'g>,
        filter: Tensor<'g>,
        window: &Window<'g>,
        channel: Axis<'g>,
    ) -> Built<'g> {
        let (window_axes, taps) = (window.window_axes(|_| 1), window.axes());
        let space = self.space(x, window, &window_axes, result)?;
        let (channel, inputs) =
            (x.axes()[self.find(x, channel)?], filter.axes()[self.find(filter, channel)?]);
        let &[feature] = &without(&without(&filter.axes(), &taps), &[channel])[..] else {
            return Err(self.mistake(format!(
                "the filter {filter} needs one axis besides \"{channel}\" and {taps:?}"
            )));
        };
        let groups = match [channel, inputs, feature].map(Axis::len) {
            [Some(all @ 1..), Some(each @ 1..), Some(_)] if all % each == 0 => all / each,
            _ => {
                return Err(self.mistake(format!(
                    "{channel:?} and {feature:?} must be fixed, and the first a multiple of the \
                     filter's {inputs:?}"
                )));
            }
        };
        if feature.len().is_some_and(|len| len % groups != 0) {
            return Err(self.mistake(format!("{feature:?} does not divide into {groups} groups")));
        }
        let group = self.graph.axis(&format!("{channel}.group"), groups);
        let outputs = self.graph.axis(&feature.name(), feature.len().unwrap_or(0) / groups);

        let batch = without(&without(&x.axes(), &space.before), &[channel]);
        let image = self.expand(x, &[&batch[..], &space.before, &[channel]].concat())?;
        let filter = self.expand(filter, &[&taps[..], &[inputs, feature]].concat())?;
        let image = self.reshape(image, &[&batch, &space.before, &[group, inputs]])?;
        let filter = self.reshape(filter, &[&taps, &[inputs, group, outputs]])?;
        let operands = match result {
            Role::Input => {
                [self.expand(filter, &[&taps[..], &[outputs, group, inputs]].concat())?, image]
            }
            _ => [image, filter],
        };
        let op = Convolution {
            result,
            window_axes: window_axes.into_iter().map(|(_, window_axis)| window_axis).collect(),
        };
        let grouped = self.op(
            op,
            &operands,
            x.dtype(),
            &[&batch[..], &space.after, &[group, outputs]].concat(),
        )?;
        let order = x.axes().into_iter().map(|axis| if axis == channel { feature } else { axis });
        self.expand(
            self.reshape(grouped, &[&batch, &space.after, &[feature]])?,
            &space.applied(order.collect()),
        )
    }

    fn pool(&self, reduction: Reduction, x: Tensor<'g>, window: &Window<'g>) -> Built<'g> {
        let windows = window.window_axes(|size| size);
        let space = self.space(x, window, &windows, Role::Output)?;
        let mut batch = without(&x.axes(), &space.before);
        let lone = batch.is_empty().then(|| self.graph.axis("pool.channel", 1));
        let channel = Vec::from_iter(batch.pop().or(lone));
        let operand = self.expand(x, &[&batch[..], &space.before, &channel].concat())?;
        let pooled = self.op(
            Pool { reduction, windows },
            &[operand],
            x.dtype(),
            &[&batch[..], &space.after, &channel].concat(),
        )?;
        let pooled = if lone.is_some() { self.reshape(pooled, &[&space.after])? } else { pooled };
        self.expand(pooled, &space.applied(x.axes()))
    }
}

/// Convolution and pooling.
///
/// ```
/// use hetr::Window;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let (time, channel, out) = (g.axis("time", 4), g.axis("channel", 1), g.axis("out", 1));
/// let x = g.constant(&[1f32, 3., 6., 2.], time).broadcast([time, channel]);
/// let window = Window::new(time, 2);
/// assert_eq!(values(x.max_pool(&window)), [3., 6.]);
/// assert_eq!(values(x.average_pool(&window)), [2., 4.]);
///
/// let taps = window.axes()[0];
/// let filter = g.constant(&[-1f32, 1.], taps).broadcast([taps, channel, out]);
/// assert_eq!(values(x.convolve(filter, &window, channel)), [2., 3., -4.]);
/// assert_eq!(values(x.convolve_transposed(filter, &window, channel)), [-1., -2., -3., 4., 2.]);
/// ```
impl<'g> Tensor<'g> {
    /// The convolution with `filter`, which is not flipped, as in PyTorch. Padding is zero.
    ///
    /// The filter has the window's [`axes`](Window::axes), an axis named like `channel`, and one
    /// more, which takes the place of `channel` in the result. If the filter's `channel` is `n`
    /// times shorter than this tensor's, both kinds of channel form `n` independent groups. It is
    /// fastest with `channel` last.
    #[track_caller]
    pub fn convolve(self, filter: Self, window: &Window<'g>, channel: Axis<'g>) -> Self {
        self.graph.build("convolve", |op| op.convolve(Role::Output, self, filter, window, channel))
    }

    /// The transposed convolution: each element adds its multiple of `filter` to a window of the
    /// result, from whose ends the padding is cut. The filter has the axes that it has in
    /// [`convolve`](Self::convolve).
    ///
    /// For PyTorch's `padding=p` and `output_padding=o`, give the window `uneven_padding(p, p - o)`.
    /// If `o` is the greater, give it `uneven_padding(p, 0)`, and [`pad`](Self::pad) the rest before
    /// adding any bias. A weight of PyTorch's `ConvTranspose2d` with `g` groups becomes a filter by
    /// `w.unflatten(0, (g, -1)).permute(3, 4, 1, 0, 2).flatten(3)`.
    #[track_caller]
    pub fn convolve_transposed(self, filter: Self, window: &Window<'g>, channel: Axis<'g>) -> Self {
        self.graph.build("convolve_transposed", |op| {
            op.convolve(Role::Input, self, filter, window, channel)
        })
    }

    /// The greatest element of each window. Of equal ones, the first gets the gradient.
    #[track_caller]
    pub fn max_pool(self, window: &Window<'g>) -> Self {
        self.graph.build("max_pool", |op| op.pool(Reduction::Max, self, window))
    }

    /// The mean of each window of floats. Padding counts as zeros, as in PyTorch.
    #[track_caller]
    pub fn average_pool(self, window: &Window<'g>) -> Self {
        self.graph.build("average_pool", |op| {
            let wide = op.cast(op.float(self)?, self.dtype().widened())?;
            let sums = op.pool(Reduction::Sum, wide, window)?;
            let count: f64 = window.sides.iter().map(|side| side.size as f64).product();
            op.downcast(op.binary(Binary::Div, sums, count)?, self.dtype())
        })
    }
}
