//! Makes axes longer by a whole factor.

use super::{Axes, Axis, Built, OpBuilder, Tensor};
use crate::length::Length;

impl<'g> OpBuilder<'g> {
    fn check_upsampling(&self, x: Tensor<'g>, axes: &[Axis<'g>], factor: usize) -> Built<'g> {
        for (at, &axis) in axes.iter().enumerate() {
            self.find(x, axis)?;
            if axis.position_in(&axes[..at]).is_some() {
                return Err(self.mistake(format!("axis \"{axis}\" appears twice")));
            }
        }
        match factor {
            1..=crate::MAX_ELEMENTS => Ok(x),
            _ => Err(self.mistake(format!("the factor cannot be {factor}"))),
        }
    }
}

/// Upsampling.
///
/// ```
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let n = g.axis("n", 2);
/// let x = g.constant(&[0f32, 4.], n);
/// assert_eq!(values(x.upsample(n, 2)), [0., 0., 4., 4.]);
/// assert_eq!(values(x.upsample_linear(n, 2)), [0., 1., 3., 4.]);
/// ```
impl<'g> Tensor<'g> {
    /// Repeats each element `factor` times along each of `axes`, which keep their names. This is
    /// PyTorch's `interpolate` in the mode `nearest`.
    #[track_caller]
    pub fn upsample(self, axes: impl Axes<'g>, factor: usize) -> Self {
        let (name, axes) = ("upsample", axes.into_vec());
        let checked = self.graph.build(name, |op| op.check_upsampling(self, &axes, factor));
        checked.each_axis(name, &axes, factor, |x, [old, copy, _]| {
            let with_copies = |axis| if axis == old { vec![old, copy] } else { vec![axis] };
            let axes: Vec<_> = x.axes().into_iter().flat_map(with_copies).collect();
            x.broadcast(&axes[..]).flatten([old, copy], &old.name())
        })
    }

    /// Makes each of `axes` `factor` times as long by linear interpolation of floats. This is
    /// PyTorch's `linear`, `bilinear` or `trilinear`, with `align_corners=False`.
    #[track_caller]
    pub fn upsample_linear(self, axes: impl Axes<'g>, factor: usize) -> Self {
        let (g, name, axes) = (self.graph, "upsample_linear", axes.into_vec());
        let checked = g.build(name, |op| op.check_upsampling(op.float(self)?, &axes, factor));
        let interpolate = |x: Self, [old, _, new]: [Axis<'g>; 3]| {
            // Where the centre of each new element lies, in units that keep it a whole number.
            let unit = 2 * factor as i64;
            let centre = (g.iota(new) * 2 + 1 - unit / 2).maximum(0);
            let (lower, last) = (centre / unit, g.length(old) - 1);
            let weight = (centre - lower * unit).cast(x.dtype()) / unit;
            let [low, high] = [lower, (lower + 1).minimum(last)].map(|at| x.gather(old, at));
            low * (1.0 - weight) + high * weight
        };
        checked.widely(|x| x.each_axis(name, &axes, factor, interpolate))
    }

    /// Applies `step` to each of `axes`, an axis of length `factor`, and their product.
    #[track_caller]
    fn each_axis(
        self,
        name: &str,
        axes: &[Axis<'g>],
        factor: usize,
        step: impl Fn(Self, [Axis<'g>; 3]) -> Self,
    ) -> Self {
        let g = self.graph;
        let copy = g.axis("upsample.copy", factor);
        let longer = |x: Self, axis: Axis<'g>| {
            let old = axis.as_in(x);
            step(x, [old, copy, g.define_axis(&old.name(), Length::Product(vec![old.id, copy.id]))])
        };
        match g.check() {
            Ok(()) => g.compose(name, || axes.iter().copied().fold(self, longer)),
            Err(_) => self,
        }
    }
}
