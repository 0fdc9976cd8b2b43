//! Which epoch of a run is its best, and how checkpoints record that.

use hetr_io::safetensors::Metadata;
use hetr_runtime::internal::checkpoint::BEST_STEP;

use super::Metrics;
use super::metric::Measure;

const EPOCH: &str = "best.epoch";
const RULE: &str = "best.by";
const DATA: &str = "best.data";
const VALIDATED: &str = "best.validated";
const METRICS: &str = "best.validation.";

/// The validation metric that decides which weights [`Fit::keep_best`](super::Fit::keep_best) keeps.
///
/// ```
/// use hetr::train::{Best, BestEpoch, Fit, Metric};
/// use hetr::{data::Arrays, optim::Sgd};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let batch = g.open_axis("batch");
/// # let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
/// # let loss = w.squared_error(g.input::<f32>("y", batch)).mean(batch);
/// // `w` goes to 4, 6 and 7 on its way to 8, and validation wants 6.
/// let [training, validation] = [8f32, 6.].map(|y| Arrays::new().with("y", &[y]));
/// for (best, expected) in [(Best::lowest("loss"), 2), (Best::highest("w"), 3)] {
///     let fit = Fit::new(loss, Sgd::new(0.25)).metric(Metric::mean("w", w)).epochs(3);
///     let fit = fit.validate(&validation).keep_best(best);
///     let epochs = fit.run(&hetr::Transformer::new(), &training)?;
///     assert!(matches!(epochs[2].best, Some(BestEpoch { epoch, .. }) if epoch == expected));
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Best {
    pub(super) metric: String,
    is_highest: bool,
}

impl Best {
    /// The epoch at which `metric`, such as `loss`, is lowest.
    pub fn lowest(metric: &str) -> Self {
        Self { metric: metric.into(), is_highest: false }
    }

    /// The epoch at which `metric`, such as `accuracy`, is highest.
    pub fn highest(metric: &str) -> Self {
        Self { metric: metric.into(), is_highest: true }
    }

    /// Of equal epochs the first is best, and a NaN never is.
    pub(super) fn prefers(&self, new: &Metrics, old: Option<&Metrics>) -> bool {
        let score = |metrics: &Metrics| {
            let value = metrics.get(&self.metric).filter(|value| !value.is_nan())?;
            Some(if self.is_highest { value } else { -value })
        };
        score(new) > old.and_then(score)
    }

    fn in_words(&self) -> String {
        format!("{} {}", if self.is_highest { "highest" } else { "lowest" }, self.metric)
    }
}

/// The best epoch of a run so far, which may lie before the checkpoint that it resumed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BestEpoch {
    /// The epoch, counted from 1.
    pub epoch: u64,
    /// The steps up to its end.
    pub step: u64,
    /// The loss and the metrics on the validation set.
    pub validation: Metrics,
}

/// A run's choice so far.
pub(super) struct Choice {
    pub rule: Best,
    /// The checksum of the validation set.
    pub data: String,
    pub best: Option<BestEpoch>,
    /// The step of the last validation.
    pub validated: u64,
}

impl Choice {
    pub fn to_metadata(&self) -> Metadata {
        let Some(BestEpoch { epoch, step, validation }) = &self.best else {
            return Metadata::new();
        };
        let numbers = [(BEST_STEP, step), (EPOCH, epoch), (VALIDATED, &self.validated)];
        let numbers = numbers.map(|(key, number)| (key.into(), number.to_string()));
        let texts = [(RULE.into(), self.rule.in_words()), (DATA.into(), self.data.clone())];
        let metrics =
            validation.iter().map(|(name, value)| (format!("{METRICS}{name}"), value.to_string()));
        numbers.into_iter().chain(texts).chain(metrics).collect()
    }

    /// Goes on from the choice that a checkpoint records, or says why that cannot be compared with.
    pub fn resume(&mut self, stored: &Metadata, measures: &[Measure<'_>]) -> Result<(), String> {
        let (rule, number) = (self.rule.in_words(), |key| stored.get(key)?.parse::<u64>().ok());
        if let Some(other) = stored.get(RULE).filter(|other| **other != rule) {
            return Err(format!("it kept the weights with the {other}, not the {rule}"));
        } else if stored.get(DATA).is_some_and(|data| *data != self.data) {
            return Err("its best weights were chosen on other validation data".into());
        }
        let metric = |Measure { name, .. }: &Measure<'_>| {
            Some((name.clone(), stored.get(&format!("{METRICS}{name}"))?.parse().ok()?))
        };
        let validation = Metrics(measures.iter().filter_map(metric).collect());
        let best = number(EPOCH).zip(number(BEST_STEP));
        self.best = best.map(|(epoch, step)| BestEpoch { epoch, step, validation });
        self.validated = number(VALIDATED).unwrap_or(0);
        Ok(())
    }
}
