//! Losses. Each gives one value per element, for the caller to average. Those of f16 and bf16
//! are f32.

use super::axis::without;
use super::{Axes, Axis, Tensor};
use crate::{DType, Kind};

/// Losses.
///
/// ```
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let (batch, class) = (g.axis("batch", 2), g.axis("class", 4));
/// let (x, target) = (g.constant(&[0f32, 4.], batch), g.constant(&[1f32, 1.], batch));
/// assert_eq!(values(x.squared_error(target)), [1., 9.]);
/// assert_eq!(values(x.huber_error(target, 1.0)), [0.5, 2.5]);
/// assert_eq!(values(x.binary_cross_entropy(target)), [0.693, 0.018]);
///
/// // The first sample is padding. Equal logits for four classes lose ln 4.
/// let (logits, labels) = (g.zeros::<f32>([batch, class]), g.constant(&[-100i64, 3], batch));
/// assert_eq!(values(logits.masked_cross_entropy(labels, class, labels.ge(0))), [1.386]);
/// assert_eq!(values(x.masked_mean(labels.ge(0), batch)), [4.]);
/// ```
impl<'g> Tensor<'g> {
    /// `(x - target)²`. As in the other losses, one of the two must have all the axes of the other.
    #[track_caller]
    pub fn squared_error(self, target: Self) -> Self {
        self.loss("squared_error", Some(target), |x| {
            let error = x - target.beside(x);
            error * error
        })
    }

    /// Half the squared error up to an error of `delta`, and linear beyond.
    #[track_caller]
    pub fn huber_error(self, target: Self, delta: f64) -> Self {
        self.loss("huber_error", Some(target), |x| {
            let error = (x - target.beside(x)).abs();
            let near = error.minimum(delta);
            near * (error - near * 0.5)
        })
    }

    /// The cross-entropy of `sigmoid(self)` against `targets`, which are bools or probabilities.
    #[track_caller]
    pub fn binary_cross_entropy(self, targets: Self) -> Self {
        self.loss("binary_cross_entropy", Some(targets), |x| {
            let targets = targets.cast(x.dtype());
            x.softplus() * (1.0 - targets) + (-x).softplus() * targets
        })
    }

    /// The mean along `axes` of the elements where `mask` is true, or zero if there are none. The
    /// count is that of the whole tensor, however it is split. For a finite gradient, what the
    /// other elements are computed from must be finite too.
    #[track_caller]
    pub fn masked_mean(self, mask: Self, axes: impl Axes<'g>) -> Self {
        let axes = axes.into_vec();
        self.formula("masked_mean", |x| {
            let kept = mask.select(x, 0);
            let count = mask.broadcast(kept.axes()).cast(DType::I64).sum(&axes[..]);
            match x.dtype().kind() {
                Kind::Float => kept.sum(axes) / count.maximum(1).cast(x.dtype()),
                _ => x.mean(axes),
            }
        })
    }

    /// The mean [`cross_entropy`](Self::cross_entropy) of the labels where `mask` is true. The other
    /// labels may be anything, such as -100.
    #[track_caller]
    pub fn masked_cross_entropy(self, labels: Self, classes: Axis<'g>, mask: Self) -> Self {
        self.loss("masked_cross_entropy", None, |x| {
            let losses = x.cross_entropy(mask.select(labels, 0), classes);
            losses.masked_mean(mask, losses.axes())
        })
    }

    #[track_caller]
    fn loss(self, name: &str, target: Option<Self>, formula: impl FnOnce(Self) -> Self) -> Self {
        // A misnamed axis would compare every prediction with every target, and still train.
        let has_own_axis = |x: Self, other: Self| !without(&x.axes(), &other.axes()).is_empty();
        if let Some(target) =
            target.filter(|&target| has_own_axis(self, target) && has_own_axis(target, self))
        {
            let problem =
                format!("{self} and its target {target} each have an axis that the other lacks");
            return self.graph.refuse(name, problem);
        }
        let wide = self.dtype().widened();
        self.graph
            .compose(name, || formula(if wide == self.dtype() { self } else { self.cast(wide) }))
    }

    /// Widened, if that gives it the dtype of `wide`.
    fn beside(self, wide: Self) -> Self {
        if self.dtype().widened() == wide.dtype() { self.cast(wide.dtype()) } else { self }
    }
}
