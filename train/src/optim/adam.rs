//! Adam, with either kind of weight decay.

use hetr_runtime::Tensor;

use super::Schedule;
use super::settings::{Rule, Settings, Step, common_settings};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Moments {
    betas: [f64; 2],
    epsilon: f64,
}

impl Moments {
    /// The next value of the variable. `decouples` shrinks it rather than adding to its gradient.
    fn next<'g>(self, step: &mut Step<'g, '_>, decouples: bool) -> Tensor<'g> {
        let (w, count, [beta1, beta2]) = (step.value, step.count(), self.betas);
        let (rate, bias) = (step.rate(count), |beta| 1.0 - w.graph().scalar(beta).pow(count));
        let scalars = [rate / bias(beta1), 1.0 / bias(beta2), 1.0 - rate * step.weight_decay];
        let [step_size, v_scale, kept] = scalars.map(|scalar| scalar.cast(w.dtype()));

        let gradient = if decouples { step.gradient } else { step.decayed_gradient() };
        let m = step.advance("m", w, |m| m * beta1 + gradient * (1.0 - beta1));
        let v = step.advance("v", w, |v| v * beta2 + gradient * gradient * (1.0 - beta2));
        let change = m * step_size / ((v * v_scale).sqrt() + self.epsilon);
        if decouples { w * kept - change } else { w - change }
    }
}

macro_rules! adam {
    ($(#[$doc:meta])* $optimizer:ident, $name:literal, $decay:literal, $decouples:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[must_use]
        pub struct $optimizer {
            settings: Settings,
            moments: Moments,
        }

        common_settings!($optimizer, $decay);

        impl $optimizer {
            /// With this learning rate, a number or a [`Schedule`].
            pub fn new(rate: impl Into<Schedule>) -> Self {
                let moments = Moments { betas: [0.9, 0.999], epsilon: 1e-8 };
                Self { settings: Settings::new($name, rate.into(), $decay), moments }
            }

            /// Sets how slowly the means of the gradient and of its square move. The defaults are
            /// 0.9 and 0.999.
            pub fn betas(mut self, first: f64, second: f64) -> Self {
                self.moments.betas = [first, second];
                self
            }

            /// Sets what is added to the denominator. The default is 1e-8.
            pub fn epsilon(mut self, epsilon: f64) -> Self {
                self.moments.epsilon = epsilon;
                self
            }
        }

        impl Rule for $optimizer {
            fn settings(&self) -> &Settings {
                &self.settings
            }

            fn settings_mut(&mut self) -> &mut Settings {
                &mut self.settings
            }

            fn check(&self) -> Result<(), String> {
                let Moments { betas, epsilon } = self.moments;
                if !betas.iter().all(|beta| (0.0..1.0).contains(beta)) || epsilon < 0.0 {
                    return Err(format!("betas {betas:?} or epsilon {epsilon} is out of range"));
                }
                self.settings.check()
            }

            fn next<'g>(&self, step: &mut Step<'g, '_>) -> Tensor<'g> {
                self.moments.next(step, $decouples)
            }
        }
    };
}

adam! {
    /// Adam (Kingma and Ba), whose weight decay adds to the gradient.
    ///
    /// The state of a variable `w` is `adam.w.m`, `.v` and `.step`.
    ///
    /// ```
    /// use hetr::optim::{Adam, Optimizer};
    ///
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// let w = g.variable::<f32>("w", [], hetr::Init::Constant(1.0));
    /// let adam = Adam::new(0.1).betas(0.9, 0.95).epsilon(1e-6).weight_decay(0.01);
    /// let adam = adam.scale_rate("w", 2.0).scale_decay("w", 0.0);
    /// hetr.computation([adam.minimize(w * 5.0)])?.run([])?;
    ///
    /// // The first step is as long as the rate, whatever the gradient.
    /// assert!((hetr.get::<f32>(w)?[[]] - 0.8).abs() < 1e-6);
    /// # Ok::<(), hetr::Error>(())
    /// ```
    Adam, "adam", 0.0, false
}

adam! {
    /// Adam with decoupled weight decay (Loshchilov and Hutter).
    ///
    /// The state of a variable `w` is `adamw.w.m`, `.v` and `.step`.
    ///
    /// ```
    /// use hetr::optim::{AdamW, Optimizer};
    ///
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// let w = g.variable::<f32>("w", [], hetr::Init::Constant(1.0));
    /// let adamw = AdamW::new(0.1).betas(0.9, 0.95).epsilon(1e-6).weight_decay(0.1);
    /// let adamw = adamw.scale_rate("w", 2.0).scale_decay("w", 0.5);
    /// hetr.computation([adamw.minimize(w * 5.0)])?.run([])?;
    ///
    /// // The decay takes 0.2 × 0.05, and the first step 0.2.
    /// assert!((hetr.get::<f32>(w)?[[]] - 0.79).abs() < 1e-6);
    /// # Ok::<(), hetr::Error>(())
    /// ```
    AdamW, "adamw", 0.01, true
}
