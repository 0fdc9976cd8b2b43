//! Normalisations, each followed by a learnt gain.

use hetr_runtime::{Axis, Init, Tensor};

use super::{Variables, converted, variable_options};

const ONE: Init = Init::Constant(1.0);

variable_options!(LayerNorm, RmsNorm, BatchNorm);

macro_rules! epsilon_option {
    ($($layer:ident),*) => {$(
        impl $layer<'_> {
            /// Sets what is added under the root. The default is 1e-5.
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self { epsilon, ..self }
            }
        }
    )*};
}
epsilon_option!(LayerNorm, RmsNorm, BatchNorm);

/// [`Tensor::layer_norm`] times a `weight`, plus a `bias`.
///
/// ```
/// use hetr::nn::{LayerNorm, Weights};
/// use hetr::{DType, Init, data::Arrays};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let width = g.axis("width", 2);
/// let x = g.constant(&[1f32, 5.], width);
/// let fresh = LayerNorm::new("fresh", width).epsilon(1e-6).init(Init::Constant(2.0));
/// assert_eq!(values(fresh.dtype(DType::F32).apply(x)), [-2., 2.]);
///
/// Arrays::new().with("norm.weight", &[1f32, 2.]).with("norm.bias", &[10f32, 10.]).write(&path)?;
/// let pretrained = LayerNorm::new("norm", width).weights(&Weights::open(&path)?);
/// assert_eq!(values(pretrained.apply(x)), [9., 12.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct LayerNorm<'g> {
    variables: Variables<'g>,
    axis: Axis<'g>,
    epsilon: f64,
}

impl<'g> LayerNorm<'g> {
    /// A layer that normalises along `axis`.
    pub fn new(name: &str, axis: Axis<'g>) -> Self {
        Self { variables: Variables::new(name), axis, epsilon: 1e-5 }
    }

    /// The result has the axes of `x`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        let read = |name, init| self.variables.read(name, &[self.axis.as_in(x)], init, x);
        x.graph().layer(&self.variables.layer, || {
            x.layer_norm(self.axis, self.epsilon) * read("weight", ONE) + read("bias", Init::Zeros)
        })
    }
}

/// [`Tensor::rms_norm`] times a `weight`.
///
/// ```
/// use hetr::nn::{RmsNorm, Weights};
/// use hetr::{DType, Init, data::Arrays};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let width = g.axis("width", 2);
/// let x = g.constant(&[1f32, 7.], width); // Its root mean square is 5.
/// let fresh = RmsNorm::new("fresh", width).epsilon(1e-6).init(Init::Constant(2.0));
/// assert_eq!(values(fresh.dtype(DType::F32).apply(x)), [0.4, 2.8]);
///
/// Arrays::new().with("norm.weight", &[5f32, 10.]).write(&path)?;
/// let pretrained = RmsNorm::new("norm", width).weights(&Weights::open(&path)?);
/// assert_eq!(values(pretrained.apply(x)), [1., 14.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct RmsNorm<'g> {
    variables: Variables<'g>,
    axis: Axis<'g>,
    epsilon: f64,
}

impl<'g> RmsNorm<'g> {
    /// A layer that normalises along `axis`.
    pub fn new(name: &str, axis: Axis<'g>) -> Self {
        Self { variables: Variables::new(name), axis, epsilon: 1e-5 }
    }

    /// The result has the axes of `x`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.graph().layer(&self.variables.layer, || {
            x.rms_norm(self.axis, self.epsilon)
                * self.variables.read("weight", &[self.axis.as_in(x)], ONE, x)
        })
    }
}

/// Normalises each channel over all other axes, then applies a `weight` and a `bias`.
///
/// In training it uses the mean and biased variance of the whole batch, however that is split, and
/// moves `running_mean` and `running_var` towards them. As in PyTorch, the running variance takes
/// the unbiased estimate. In evaluation it uses the running statistics. A computation that trains
/// can apply one layer only once.
///
/// ```
/// use hetr::nn::{BatchNorm, Weights};
/// use hetr::{DType, Init, Mode, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let (batch, channel) = (g.axis("batch", 3), g.axis("channel", 1));
/// let x = g.constant(&array![[1f32], [3.], [5.]], [batch, channel]);
/// let layer = BatchNorm::new("old.norm", channel).momentum(1.0).epsilon(1e-6);
/// let y = g.in_mode(Mode::Train, || layer.init(Init::Constant(1.0)).dtype(DType::F32).apply(x));
/// assert_eq!(values(y), [-1.225, 0., 1.225]);
///
/// // That call left a running mean of 3 and a running variance of 4.
/// hetr.save(g.variables(), &path)?;
/// let weights = Weights::open(&path)?.without_prefix("old.");
/// assert_eq!(values(BatchNorm::new("norm", channel).weights(&weights).apply(x)), [-1., 0., 1.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct BatchNorm<'g> {
    variables: Variables<'g>,
    channel: Axis<'g>,
    epsilon: f64,
    momentum: f64,
}

impl<'g> BatchNorm<'g> {
    /// A layer with statistics for each position along `channel`.
    pub fn new(name: &str, channel: Axis<'g>) -> Self {
        Self { variables: Variables::new(name), channel, epsilon: 1e-5, momentum: 0.1 }
    }

    /// Sets how much each batch weighs in the running statistics. The default is 0.1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The result has the axes of `x`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.graph().layer(&self.variables.layer, || x.widely(|x| self.normalise(x)))
    }

    fn normalise(&self, x: Tensor<'g>) -> Tensor<'g> {
        let (g, channel, dtype) = (x.graph(), self.channel.as_in(x), x.dtype());
        if !x.axes().contains(&channel) {
            return g.refuse("apply", format!("{x} has no axis \"{channel}\""));
        }
        let [weight, bias] = [("weight", ONE), ("bias", Init::Zeros)]
            .map(|(name, init)| self.variables.variable(g, name, &[channel], init, dtype));
        let running = [("running_mean", Init::Zeros), ("running_var", ONE)].map(|(name, init)| {
            self.variables.once(name, || {
                g.following(weight, || {
                    self.variables.make(g, name, &[channel], init, dtype).freeze()
                })
            })
        });
        let gain =
            |variance: Tensor<'g>| converted(weight, dtype) / (variance + self.epsilon).sqrt();
        let bias = || converted(bias, dtype);
        let train = || {
            let others: Vec<_> = x.axes().into_iter().filter(|&axis| axis != channel).collect();
            let mean = x.mean(&others[..]);
            // The mean's gradient goes through `rest`, which is zero and has only the channels.
            // That saves the backward pass one sum over the batch.
            let (centred, rest) = (x - mean.detach(), mean - mean.detach());
            let variance = (centred * centred).mean(&others[..]) - rest * rest;
            let update = g.following(weight, || {
                let count =
                    others.iter().fold(g.scalar(1i64), |count, &axis| count * g.length(axis));
                let unbiased = variance * count.cast(dtype) / (count - 1).cast(dtype);
                // A mean needs one element, and a variance two.
                let blend = |(old, (new, least)): (Tensor<'g>, (Tensor<'g>, i64))| {
                    old.assign(
                        count
                            .ge(least)
                            .select(old * (1.0 - self.momentum) + new * self.momentum, old),
                    )
                };
                g.group(running.into_iter().zip([(mean, 1), (unbiased, 2)]).map(blend))
            });
            let gain = gain(variance);
            (centred * gain + (bias() - rest * gain)).with_update(update)
        };
        g.by_mode(train, || (x - running[0]) * gain(running[1]) + bias())
    }
}
