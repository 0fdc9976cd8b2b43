//! Activations that are formulas of other ops. They fuse like any others.

use std::f64::consts::FRAC_1_SQRT_2;

use super::{Operand, Tensor};

/// More activations.
///
/// ```
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let x = g.constant(&[-1f32, 2.], g.axis("n", 2));
/// assert_eq!(values(x.leaky_relu(0.1)), [-0.1, 2.]);
/// assert_eq!(values(x.elu(1.0)), [-0.632, 2.]);
/// assert_eq!(values(x.silu()), [-0.269, 1.762]);
/// assert_eq!(values((x / 2.0).exact_gelu()), [-0.154, 0.841]);
/// assert_eq!(values(x.softplus()), [0.313, 2.127]);
/// assert_eq!(values(x.clamp(0, 1)), [0., 1.]);
/// ```
impl<'g> Tensor<'g> {
    /// `x` where it is positive, and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(self, slope: f64) -> Self {
        self.formula("leaky_relu", |x| x.gt(0).select(x, x * slope))
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    #[track_caller]
    pub fn elu(self, alpha: f64) -> Self {
        // The inner select keeps an overflow in the unused branch out of the gradient.
        self.formula("elu", |x| x.gt(0).select(x, x.gt(0).select(0, x).exp_m1() * alpha))
    }

    /// `x * sigmoid(x)`, also called swish.
    #[track_caller]
    pub fn silu(self) -> Self {
        self.formula("silu", |x| x * x.sigmoid())
    }

    /// GELU by its definition, `x` times the normal distribution function.
    #[track_caller]
    pub fn exact_gelu(self) -> Self {
        self.formula("exact_gelu", |x| x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0))
    }

    /// `log(1 + exp(x))`, without its overflow.
    #[track_caller]
    pub fn softplus(self) -> Self {
        // Both terms take the same side of zero, so that the slope there is one half.
        self.formula("softplus", |x| x.gt(0).select(x, 0) + x.gt(0).select(-x, x).exp().log_1p())
    }

    /// The nearest value from `low` to `high`. `clamp(0, 6)` is ReLU6.
    #[track_caller]
    pub fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.graph.compose("clamp", || self.maximum(low).minimum(high))
    }

    #[track_caller]
    pub(super) fn formula(self, name: &str, formula: impl FnOnce(Self) -> Self) -> Self {
        self.graph.compose(name, || self.widely(formula))
    }
}
