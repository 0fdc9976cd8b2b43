//! Learning rates that change from step to step.

use std::f64::consts::PI;

use hetr_runtime::{DType, Tensor};

/// A learning rate for each step, counted from 0. The graph works it out from a count that is part
/// of the optimizer's state, so it needs no recompiling and resumes from a checkpoint.
///
/// A number converts into the schedule that stays at it.
///
/// ```
/// use hetr::optim::{Optimizer, Schedule, Sgd};
///
/// let g = hetr::Graph::new();
/// let half = g.variable::<f32>("half", [], hetr::Init::Constant(0.5));
/// let cases = [
///     (Schedule::steps(8.0, 0.5, [1, 3]), [8., 4., 4., 2.]),
///     (Schedule::cosine(8.0, 0.0, 3), [8., 6., 2., 0.]),
///     (Schedule::linear(8.0, 0.0, 4).warm_up(2), [4., 8., 8., 4.]),
///     (Schedule::from(8.0).scaled_by(half), [4.; 4]),
/// ];
/// for (number, (schedule, rates)) in cases.into_iter().enumerate() {
///     // The gradient is -1, so each step from zero is the rate.
///     let w = g.variable::<f32>(&format!("w{number}"), [], hetr::Init::Zeros);
///     let hetr = hetr::Transformer::new();
///     let step = hetr.computation([Sgd::new(schedule).minimize(-w)])?;
///     for rate in rates {
///         hetr.set(w, &hetr::ndarray::arr0(0f32))?;
///         step.run([])?;
///         assert!((hetr.get::<f32>(w)?[[]] - rate).abs() < 1e-5);
///     }
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[must_use]
pub struct Schedule {
    peak: f64,
    decay: Decay,
    warm_up: u64,
    /// The name of an input or variable.
    factor: Option<String>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
enum Decay {
    None,
    Steps { factor: f64, at: Vec<u64> },
    Cosine { floor: f64, end: u64 },
    Linear { floor: f64, end: u64 },
}

impl From<f64> for Schedule {
    fn from(rate: f64) -> Self {
        Self { peak: rate, decay: Decay::None, warm_up: 0, factor: None }
    }
}

impl Schedule {
    /// Starts at `rate`, and is multiplied by `factor` from each of the steps `at` on.
    pub fn steps(rate: f64, factor: f64, at: impl IntoIterator<Item = u64>) -> Self {
        Self { decay: Decay::Steps { factor, at: at.into_iter().collect() }, ..rate.into() }
    }

    /// Falls from `rate` along half a cosine, reaches `floor` at step `end`, and stays there.
    pub fn cosine(rate: f64, floor: f64, end: u64) -> Self {
        Self { decay: Decay::Cosine { floor, end }, ..rate.into() }
    }

    /// Falls from `rate` along a straight line, reaches `floor` at step `end`, and stays there.
    pub fn linear(rate: f64, floor: f64, end: u64) -> Self {
        Self { decay: Decay::Linear { floor, end }, ..rate.into() }
    }

    /// Rises linearly first: step `i` of these `steps` has `(i + 1) / steps` of its rate. A cosine
    /// or a line starts to fall afterwards.
    pub fn warm_up(self, steps: u64) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// Multiplies the rate by a scalar input, or by a scalar variable that you
    /// [`set`](hetr_runtime::Transformer::set) as training goes.
    pub fn scaled_by(self, factor: Tensor<'_>) -> Self {
        Self { factor: Some(factor.name()), ..self }
    }

    /// Whether it reads nothing from a graph.
    pub(super) fn is_self_contained(&self) -> bool {
        self.factor.is_none()
    }

    /// Its rates and factors.
    pub(super) fn numbers(&self) -> impl Iterator<Item = f64> {
        let other = match self.decay {
            Decay::None => None,
            Decay::Steps { factor: number, .. }
            | Decay::Cosine { floor: number, .. }
            | Decay::Linear { floor: number, .. } => Some(number),
        };
        [self.peak].into_iter().chain(other)
    }

    pub(super) fn constant(&self) -> Option<f64> {
        (self.decay == Decay::None && self.warm_up <= 1 && self.factor.is_none())
            .then_some(self.peak)
    }

    /// What the graph works out in [`rate`](Self::rate), unless that reads one of its tensors.
    pub(crate) fn at(&self, step: u64) -> Option<f64> {
        let progress = |end: u64| {
            let span = end.saturating_sub(self.warm_up).max(1);
            (step.saturating_sub(self.warm_up) as f64 / span as f64).min(1.0)
        };
        let rate = match &self.decay {
            Decay::None => self.peak,
            Decay::Steps { factor, at } => {
                at.iter().filter(|&&at| step >= at).fold(self.peak, |rate, _| rate * factor)
            }
            &Decay::Cosine { floor, end } => {
                ((progress(end) * PI).cos() + 1.0) * (0.5 * (self.peak - floor)) + floor
            }
            &Decay::Linear { floor, end } => (1.0 - progress(end)) * (self.peak - floor) + floor,
        };
        let risen = ((step as f64 + 1.0) / self.warm_up as f64).min(1.0);
        self.is_self_contained().then_some(rate * risen)
    }

    /// The rate at `step`. Both are f64.
    pub(super) fn rate<'g>(&self, step: Tensor<'g>) -> Tensor<'g> {
        let (g, warm_up) = (step.graph(), self.warm_up as f64);
        let progress =
            |end: u64| ((step - warm_up) / (end as f64 - warm_up).max(1.0)).clamp(0.0, 1.0);
        let mut rate = g.scalar(self.peak);
        match &self.decay {
            Decay::None => {}
            Decay::Steps { factor, at } => {
                at.iter().for_each(|&at| rate = step.ge(at).select(rate * *factor, rate))
            }
            &Decay::Cosine { floor, end } => {
                rate = ((progress(end) * PI).cos() + 1.0) * (0.5 * (self.peak - floor)) + floor;
            }
            &Decay::Linear { floor, end } => {
                rate = (1.0 - progress(end)) * (self.peak - floor) + floor;
            }
        }
        if self.warm_up > 1 {
            rate = rate * ((step + 1.0) / warm_up).minimum(1.0);
        }
        match self.factor.as_ref().map(|name| (name, g.tensor(name))) {
            None => rate,
            Some((_, Some(factor))) if factor.axes().is_empty() => rate * factor.cast(DType::F64),
            Some((name, _)) => g.refuse("schedule", format!("the graph has no scalar {name:?}")),
        }
    }
}
