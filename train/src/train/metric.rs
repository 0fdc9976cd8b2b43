//! Figures that are averaged over a data set.

use std::fmt;
use std::ops::Index;

use hetr_graph::Kind;
use hetr_runtime::internal::ResultsExt;
use hetr_runtime::{Axis, DType, Result, Results, Tensor};
use indexmap::IndexMap;

/// A figure to average over a data set. Every sample counts once, however the batches and the
/// devices divide them.
///
/// ```
/// use hetr::train::{Metric, evaluate};
/// use hetr::{data::Arrays, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let (batch, class) = (g.open_axis("batch"), g.axis("class", 3));
/// let (logits, y) = (g.input::<f32>("logits", [batch, class]), g.input::<i64>("y", batch));
/// let metrics = [
///     Metric::accuracy(logits, y, class),
///     Metric::top_k(2, logits, y, class),
///     Metric::accuracy(logits, y, class).masked(y.eq(1)).named("recall"),
///     Metric::mean("greatest", logits.max(class)),
/// ];
///
/// let data = Arrays::new().with("logits", &array![[3f32, 2., 1.], [5., 4., 0.]]);
/// let found = evaluate(&hetr, &metrics, &data.with("y", &[0i64, 1]), 2)?;
/// let names = ["accuracy", "top_2", "recall", "greatest"];
/// assert_eq!(names.map(|name| found[name]), [0.5, 1.0, 0.0, 4.0]);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Metric<'g> {
    name: String,
    values: Tensor<'g>,
    mask: Option<Tensor<'g>>,
}

impl<'g> Metric<'g> {
    /// The mean of all the elements of `values`, which may be bools. A scalar, such as a loss,
    /// counts as the mean of its batch.
    pub fn mean(name: &str, values: Tensor<'g>) -> Self {
        Self { name: name.into(), values, mask: None }
    }

    /// `accuracy`: how often the label has the greatest logit along `classes`.
    #[track_caller]
    pub fn accuracy(logits: Tensor<'g>, labels: Tensor<'g>, classes: Axis<'g>) -> Self {
        Self::top_k(1, logits, labels, classes).named("accuracy")
    }

    /// `top_5` and the like: how often the label is among the `k` greatest logits. Of equal logits
    /// the first counts as greater, and a NaN is a miss.
    #[track_caller]
    pub fn top_k(k: usize, logits: Tensor<'g>, labels: Tensor<'g>, classes: Axis<'g>) -> Self {
        let (g, name) = (logits.graph(), format!("top_{k}"));
        let hits = g.layer(&name, || {
            if labels.dtype().kind() == Kind::Float
                || labels.axes().iter().any(|axis| axis.name() == classes.name())
            {
                return g.refuse(
                    "labels",
                    format!("they are {labels}, not one class number per sample"),
                );
            }
            let (class, label) = (g.iota(classes.as_in(logits)), labels.cast(DType::I64));
            let is_label = class.eq(label);
            let own = is_label.select(logits, 0).sum(classes);
            let is_behind = logits.lt(own) | logits.eq(own) & class.ge(label);
            (!is_behind).cast(DType::I64).sum(classes).lt(k as u64)
                & is_label.max(classes)
                & own.eq(own)
        });
        Self::mean(&name, hits)
    }

    /// Counts only the elements where the bool tensor `mask` is true. A scalar then counts as the
    /// mean of those.
    pub fn masked(self, mask: Tensor<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Reports it under another name.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Adds the ops that work it out for one batch.
    #[track_caller]
    pub(super) fn measure(&self) -> Measure<'g> {
        let (Self { name, values, mask }, g) = (self.clone(), self.values.graph());
        if values.axes().is_empty() && mask.is_none() {
            return Measure { name, total: values, count: None };
        }
        let (total, count) = g.layer(&name, || {
            let mask = mask.unwrap_or_else(|| g.scalar(true));
            let kept = mask.select(values.cast(DType::F64), 0);
            (kept.sum(kept.axes()), mask.broadcast(kept.axes()).cast(DType::I64).sum(kept.axes()))
        });
        Measure { name, total, count: Some(count) }
    }
}

/// A metric as scalars of the graph.
#[derive(Clone, Debug)]
pub(super) struct Measure<'g> {
    pub name: String,
    /// A sum of `count` values, or without a count the mean of the batch.
    total: Tensor<'g>,
    pub count: Option<Tensor<'g>>,
}

impl<'g> Measure<'g> {
    pub fn outputs(measures: &[Self]) -> impl Iterator<Item = Tensor<'g>> {
        measures.iter().flat_map(|measure| [measure.total].into_iter().chain(measure.count))
    }
}

/// The sums of some measures over batches.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Tally(Vec<[f64; 2]>);

impl Tally {
    pub fn add(&mut self, measures: &[Measure<'_>], results: &Results, rows: usize) -> Result<()> {
        self.0.resize(measures.len(), [0.0; 2]);
        for (Measure { total, count, .. }, [sum, weight]) in measures.iter().zip(&mut self.0) {
            let total = results.number(*total)?;
            let count = count.map(|count| results.number(count)).transpose()?;
            *sum += if count.is_some() { total } else { total * rows as f64 };
            *weight += count.unwrap_or(rows as f64);
        }
        Ok(())
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), [0.0; 2]);
        self.0.iter_mut().zip(&other.0).for_each(|(a, b)| *a = [a[0] + b[0], a[1] + b[1]]);
    }

    /// The sum and the weight of the first measure.
    pub fn loss(&self) -> [f64; 2] {
        self.0.first().copied().unwrap_or_default()
    }

    pub fn means(&self, measures: &[Measure<'_>]) -> Metrics {
        Metrics(
            measures
                .iter()
                .zip(&self.0)
                .map(|(measure, [sum, weight])| (measure.name.clone(), sum / weight))
                .collect(),
        )
    }
}

/// The values of metrics, by name. Indexing by a name that is not there panics, as with any map.
///
/// ```
/// use hetr::train::{Metric, Metrics, evaluate};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let x = g.input::<f32>("x", g.open_axis("batch"));
/// let data = hetr::data::Arrays::new().with("x", &[1f32, 3.]);
/// let metrics: Metrics = evaluate(&hetr, &[Metric::mean("x", x)], &data, 2)?;
/// assert_eq!((metrics["x"], metrics.get("y")), (2.0, None));
/// assert!(metrics.iter().eq([("x", 2.0)]));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(pub(super) IndexMap<String, f64>);

impl Metrics {
    /// The value of the metric called `name`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    /// The names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

impl Index<&str> for Metrics {
    type Output = f64;

    fn index(&self, name: &str) -> &f64 {
        &self.0[name]
    }
}

/// Such as `loss 0.3126, accuracy 0.8870`.
impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |(name, value): (&str, f64)| match value.abs() {
            0.0 | 1e-3..1e6 => format!("{name} {value:.4}"),
            _ => format!("{name} {value:.3e}"),
        };
        f.write_str(&self.iter().map(show).collect::<Vec<_>>().join(", "))
    }
}
