//! Optimizers as data, for a parameter server that keeps their state outside any graph.

use hetr_runtime::Tensor;
use serde::{Deserialize, Serialize};

use super::settings::Rule;
use super::{Adam, AdamW, Schedule, Sgd};

/// Snapshots hold this as JSON, so a field that an optimizer gains needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Portable {
    Sgd(Sgd),
    Adam(Adam),
    AdamW(AdamW),
}

impl Portable {
    fn rule(&self) -> &dyn Rule {
        match self {
            Self::Sgd(rule) => rule,
            Self::Adam(rule) => rule,
            Self::AdamW(rule) => rule,
        }
    }

    fn rule_mut(&mut self) -> &mut dyn Rule {
        match self {
            Self::Sgd(rule) => rule,
            Self::Adam(rule) => rule,
            Self::AdamW(rule) => rule,
        }
    }

    /// What its state is named after.
    pub fn name(&self) -> &str {
        &self.rule().settings().name
    }

    /// Refuses numbers that are out of range, and patterns that match none of `names`, if any.
    pub fn check(&self, names: &[String]) -> Result<(), String> {
        self.rule().check().and_then(|()| self.rule().settings().check_patterns(names))
    }

    /// Without the patterns that do not concern `name`, so that parameters which are treated alike
    /// have equal optimizers.
    pub fn narrowed_to(mut self, name: &str) -> Self {
        self.rule_mut().settings_mut().multipliers.retain(|multiplier| multiplier.applies_to(name));
        self
    }

    pub fn with_schedule(mut self, schedule: Schedule) -> Self {
        self.rule_mut().settings_mut().schedule = schedule;
        self
    }

    /// The value of the parameter `name` and each state that `state` makes, all with their next
    /// values.
    pub fn step<'g>(
        &self,
        name: &str,
        [value, gradient]: [Tensor<'g>; 2],
        state: fn(&str, Tensor<'g>) -> Tensor<'g>,
    ) -> Vec<[Tensor<'g>; 2]> {
        self.rule().settings().step(name, [value, gradient], state).take(self.rule())
    }
}
