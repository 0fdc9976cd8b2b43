//! Stochastic gradient descent.

use hetr_runtime::Tensor;

use super::Schedule;
use super::settings::{Rule, Settings, Step, common_settings};

/// Stochastic gradient descent: `v = momentum * v + gradient + weight_decay * w`, then
/// `w = w - rate * v`. The state of a variable `w` is `sgd.w.velocity`, and with a schedule
/// `sgd.w.step`.
///
/// ```
/// use hetr::optim::{Optimizer, Sgd};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let [a, b] = ["a", "b"].map(|name| g.variable::<f32>(name, [], hetr::Init::Constant(1.0)));
/// let heavy = Sgd::new(0.5).momentum(0.5).weight_decay(1.0).scale_decay("a", 0.5);
/// let nesterov = Sgd::new(0.5).nesterov(0.5).scale_rate("b", 2.0);
///
/// // Both gradients are 1.
/// hetr.computation([heavy.minimize(a * 1.0), nesterov.minimize(b * 1.0)])?.run([])?;
/// assert_eq!(hetr.get::<f32>(a)?[[]], 1.0 - 0.5 * (1.0 + 0.5));
/// assert_eq!(hetr.get::<f32>(b)?[[]], 1.0 - 1.0 * (1.0 + 0.5));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[must_use]
pub struct Sgd {
    settings: Settings,
    momentum: f64,
    nesterov: bool,
}

common_settings!(Sgd, "0");

impl Sgd {
    /// With this learning rate, a number or a [`Schedule`], and no momentum.
    pub fn new(rate: impl Into<Schedule>) -> Self {
        Self { settings: Settings::new("sgd", rate.into(), 0.0), momentum: 0.0, nesterov: false }
    }

    /// Sets the momentum.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, nesterov: false, ..self }
    }

    /// Sets the momentum, in Nesterov's form: the step is along `gradient + momentum * v`.
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { momentum, nesterov: true, ..self }
    }
}

impl Rule for Sgd {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn settings_mut(&mut self) -> &mut Settings {
        &mut self.settings
    }

    fn next<'g>(&self, step: &mut Step<'g, '_>) -> Tensor<'g> {
        let (w, mut direction) = (step.value, step.decayed_gradient());
        if self.momentum != 0.0 {
            let velocity = step.advance("velocity", w, |v| v * self.momentum + direction);
            direction = if self.nesterov { direction + velocity * self.momentum } else { velocity };
        }
        match step.constant_rate() {
            Some(rate) => w - direction * rate,
            None => {
                let count = step.count();
                w - direction * step.rate(count).cast(w.dtype())
            }
        }
    }
}
