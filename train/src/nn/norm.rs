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
