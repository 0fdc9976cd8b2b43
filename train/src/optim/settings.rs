//! What all optimizers have: a rate and a weight decay, which may differ by variable.

use hetr_runtime::internal::checkpoint::RESIDUAL;
use hetr_runtime::{DType, Tensor};
use wildmatch::WildMatch;

use super::Schedule;
use crate::nn::converted;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Settings {
    /// What its ops and state are named after.
    pub name: String,
    pub schedule: Schedule,
    pub weight_decay: f64,
    pub multipliers: Vec<Multiplier>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Multiplier {
    pub pattern: String,
    pub rate: f64,
    pub decay: f64,
}

impl Multiplier {
    /// Whether the pattern matches the whole name, or an enclosing scope.
    pub fn applies_to(&self, name: &str) -> bool {
        let pattern = WildMatch::new(&self.pattern);
        name.match_indices('.')
            .map(|(end, _)| &name[..end])
            .chain([name])
            .any(|scope| pattern.matches(scope))
    }
}

/// One variable's step, in the dtype to compute in.
pub struct Step<'g, 'a> {
    stored: Tensor<'g>,
    residual: Option<Tensor<'g>>,
    pub value: Tensor<'g>,
    pub gradient: Tensor<'g>,
    pub weight_decay: f64,
    schedule: &'a Schedule,
    rate_multiplier: f64,
    /// Makes the state of this name, with the type of a tensor.
    state: fn(&str, Tensor<'g>) -> Tensor<'g>,
    /// Each state with its next value.
    states: Vec<[Tensor<'g>; 2]>,
}

/// The arithmetic of an optimizer, wherever its state is kept.
pub trait Rule {
    fn settings(&self) -> &Settings;

    fn settings_mut(&mut self) -> &mut Settings;

    /// Refuses numbers that are out of range.
    fn check(&self) -> Result<(), String> {
        self.settings().check()
    }

    /// The next value of the variable.
    fn next<'g>(&self, step: &mut Step<'g, '_>) -> Tensor<'g>;
}

impl<'g> Step<'g, '_> {
    /// Moves on the state called `name`, which starts at zero and has the type of `like`.
    pub fn advance(
        &mut self,
        name: &str,
        like: Tensor<'g>,
        next: impl FnOnce(Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        let state = (self.state)(name, like);
        let next = next(state);
        self.states.push([state, next]);
        next
    }

    /// The variable and each state, with the values that `rule` gives them.
    pub fn take(mut self, rule: &(impl Rule + ?Sized)) -> Vec<[Tensor<'g>; 2]> {
        let next = rule.next(&mut self);
        let rounded = converted(next, self.stored.dtype());
        let residual = self.residual.map(|state| [state, next - rounded.cast(next.dtype())]);
        [[self.stored, rounded]].into_iter().chain(self.states).chain(residual).collect()
    }

    /// The number of steps, this one included, as an f64.
    pub fn count(&mut self) -> Tensor<'g> {
        self.advance("step", self.value.graph().scalar(0i64), |steps| steps + 1).cast(DType::F64)
    }

    /// The rate, if it is the same at every step.
    pub fn constant_rate(&self) -> Option<f64> {
        self.schedule.constant().map(|rate| rate * self.rate_multiplier)
    }

    /// The rate as an f64, given the [`count`](Self::count).
    pub fn rate(&self, count: Tensor<'g>) -> Tensor<'g> {
        match self.constant_rate() {
            Some(rate) => count.graph().scalar(rate),
            None => self.schedule.rate(count - 1) * self.rate_multiplier,
        }
    }

    /// The gradient with that of an L2 penalty added.
    pub fn decayed_gradient(&self) -> Tensor<'g> {
        if self.weight_decay == 0.0 {
            self.gradient
        } else {
            self.gradient + self.value * self.weight_decay
        }
    }
}

impl Settings {
    pub fn new(name: &str, schedule: Schedule, weight_decay: f64) -> Self {
        Self { name: name.into(), schedule, weight_decay, multipliers: Vec::new() }
    }

    pub fn check(&self) -> Result<(), String> {
        let factors =
            self.multipliers.iter().flat_map(|multiplier| [multiplier.rate, multiplier.decay]);
        let mut numbers = self.schedule.numbers().chain([self.weight_decay]).chain(factors);
        let bad = numbers.find(|number| !(0.0..f64::INFINITY).contains(number));
        bad.map_or(Ok(()), |bad| Err(format!("a rate, decay or factor cannot be {bad}")))
    }

    /// Refuses a pattern that matches none of `names`.
    pub fn check_patterns(&self, names: &[String]) -> Result<(), String> {
        let is_idle =
            |multiplier: &&Multiplier| !names.iter().any(|name| multiplier.applies_to(name));
        match (self.multipliers.iter().find(is_idle), names.first()) {
            (Some(Multiplier { pattern, .. }), Some(name)) => {
                Err(format!("the pattern {pattern:?} matches no parameter; one is {name:?}"))
            }
            _ => Ok(()),
        }
    }

    /// The start of a step of the parameter called `name`.
    pub fn step<'g>(
        &self,
        name: &str,
        [stored, gradient]: [Tensor<'g>; 2],
        state: fn(&str, Tensor<'g>) -> Tensor<'g>,
    ) -> Step<'g, '_> {
        let multipliers = self.multipliers.iter().filter(|multiplier| multiplier.applies_to(name));
        let [value, gradient] = [stored, gradient].map(|x| converted(x, stored.dtype().widened()));
        let residual = stored.dtype().is_low_precision().then(|| state(RESIDUAL, value));
        // If the sum rounds to something else, the variable was set since the last step.
        let master = |residual: Tensor<'g>| {
            let sum = value + residual;
            sum.cast(stored.dtype()).eq(stored).select(sum, value)
        };
        Step {
            stored,
            residual,
            value: residual.map_or(value, master),
            gradient,
            weight_decay: multipliers
                .clone()
                .fold(self.weight_decay, |decay, multiplier| decay * multiplier.decay),
            schedule: &self.schedule,
            rate_multiplier: multipliers.map(|multiplier| multiplier.rate).product(),
            state,
            states: Vec::new(),
        }
    }
}

/// Gives each variable the value that `rule` works out. The ops and state for a variable are named
/// after the optimizer and the variable, and placed with it.
#[track_caller]
pub fn updates<'g>(rule: &impl Rule, gradients: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>> {
    let (settings, names) =
        (rule.settings(), Vec::from_iter(gradients.iter().map(|pair| pair.0.name())));
    if let Err(problem) = rule.check().and_then(|()| settings.check_patterns(&names)) {
        let Some((first, _)) = gradients.first() else { return Vec::new() };
        return vec![first.graph().refuse(&settings.name, problem)];
    }
    let update = |&(w, gradient): &(Tensor<'g>, Tensor<'g>)| {
        let g = w.graph();
        let body = || {
            let step = settings
                .step(&w.name(), [w, gradient], |name, like| like.graph().state(name, like));
            // With all assignments last, the whole rule fuses into one kernel.
            let assign = |[variable, next]: [Tensor<'g>; 2]| variable.assign(next);
            match Vec::from_iter(step.take(rule).into_iter().map(assign))[..] {
                [only] => only,
                ref all => g.group(all.iter().copied()),
            }
        };
        g.following(w, || g.scope(&format!("{}.{}", settings.name, w.name()), body))
    };
    gradients.iter().map(update).collect()
}

/// Makes a [`Rule`] an optimizer, with the setters of its `settings`.
macro_rules! common_settings {
    ($optimizer:ident, $decay:literal) => {
        impl super::Optimizer for $optimizer {
            fn updates<'g>(&self, gradients: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>> {
                super::settings::updates(self, gradients)
            }

            fn schedule(&self) -> Option<super::Schedule> {
                Some(self.settings.schedule.clone())
            }

            fn portable(&self) -> Option<super::Portable> {
                let is_closed = self.settings.schedule.is_self_contained();
                is_closed.then(|| super::Portable::$optimizer(self.clone()))
            }
        }

        impl $optimizer {
            #[doc = concat!("Sets the weight decay. The default is ", $decay, ".")]
            pub fn weight_decay(mut self, weight_decay: f64) -> Self {
                self.settings.weight_decay = weight_decay;
                self
            }

            /// Multiplies the rate of the parameters whose name, or one of whose scopes, matches
            /// `pattern`. In it `*` stands for any text and `?` for one character. A pattern that
            /// matches nothing is a mistake.
            pub fn scale_rate(self, pattern: &str, factor: f64) -> Self {
                self.scaled(pattern, factor, 1.0)
            }

            /// The same for the weight decay.
            pub fn scale_decay(self, pattern: &str, factor: f64) -> Self {
                self.scaled(pattern, 1.0, factor)
            }

            fn scaled(mut self, pattern: &str, rate: f64, decay: f64) -> Self {
                let pattern = pattern.into();
                self.settings.multipliers.push(super::settings::Multiplier {
                    pattern,
                    rate,
                    decay,
                });
                self
            }
        }
    };
}
pub(super) use common_settings;
