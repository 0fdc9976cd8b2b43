//! The loss that `hetr train` adds to a model.

use hetr_graph::{Head, Kind};
use hetr_runtime::{Axis, DType, Error, Result, Tensor};

use super::labels::{IGNORED, Labels};

use crate::data::ArrayFiles;
use crate::data::column::Column;
use crate::train::Metric;

/// A kind of loss.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Loss {
    /// The labels are classes, of which -100 is ignored, or rows of probabilities
    CrossEntropy,
    /// The mean squared error
    Mse,
}

/// How to compare a model's output with its labels.
pub struct Objective<'a> {
    /// The name of the labels.
    pub label: &'a str,
    /// The kind of loss.
    pub loss: Loss,
    /// The position of the classes among the output's axes, unless the labels are to show it.
    pub class_axis: Option<usize>,
}

/// A loss in a graph.
pub struct Criterion<'g> {
    /// The mean over a batch.
    pub loss: Tensor<'g>,
    /// For a classifier: where labels count, and how often they are met.
    pub accuracy: Option<(Tensor<'g>, Metric<'g>)>,
    output: Output<'g>,
    labels: Tensor<'g>,
    class_axis: Option<usize>,
}

/// The labels in the form that a loss takes.
struct Target {
    /// Classes as i64, or floats.
    column: Column,
    /// The position of the classes among the output's axes. Without one, each element stands alone.
    class_axis: Option<usize>,
}

/// The first output of a model, with a last softmax or sigmoid left to the loss.
struct Output<'g> {
    name: String,
    values: Tensor<'g>,
    is_sigmoid: bool,
}

impl Objective<'_> {
    /// Adds the loss of a named output to the graph, and the labels to `data` in the form that it takes.
    pub fn loss<'g>(
        &self,
        (name, values): &(String, Tensor<'g>),
        data: &mut ArrayFiles,
    ) -> Result<Criterion<'g>> {
        let head = values.probabilities().filter(|_| matches!(self.loss, Loss::CrossEntropy));
        let (logits, is_sigmoid) =
            (head.and_then(|_| values.logits()), head == Some(Head::Sigmoid));
        let output = Output { name: name.clone(), values: logits.unwrap_or(*values), is_sigmoid };
        let Target { column, class_axis } = self.target(&output, data, false)?;

        let x = match (head, logits) {
            (Some(_), None) => logits_of(*values, is_sigmoid || class_axis.is_none()),
            _ => output.values,
        };
        let (g, mut axes) = (values.graph(), x.axes());
        let class = class_axis.map(|at| axes[at]);
        let is_class = column.dtype.kind() == Kind::Int;
        axes.retain(|&axis| !is_class || Some(axis) != class);
        let labels = g.input_of(column.dtype, &format!("{} (labels)", self.label), &axes, false);
        data.insert(&labels.name(), column);

        let classified =
            |loss, counts, accuracy: Metric<'g>| (loss, Some((counts, accuracy.masked(counts))));
        let (loss, accuracy) = match (self.loss, class) {
            (Loss::Mse, _) => (x.squared_error(labels).mean(axes), None),
            (_, None) => {
                let (counts, hits) = (labels.ne(IGNORED), x.gt(0).eq(labels.gt(0.5)));
                let loss = x.binary_cross_entropy(labels).masked_mean(counts, axes);
                classified(loss, counts, Metric::mean("accuracy", hits))
            }
            (_, Some(class)) if is_class => {
                let counts = labels.ne(IGNORED);
                let loss = match is_sigmoid {
                    true => x
                        .binary_cross_entropy(g.iota(class).eq(labels))
                        .masked_mean(counts, x.axes()),
                    false => x.masked_cross_entropy(labels, class, counts),
                };
                classified(loss, counts, Metric::accuracy(x, labels, class))
            }
            (_, Some(class)) => {
                // A class that is ruled out has the logit -inf, and no share of the loss.
                let logs = x.cast(labels.dtype()).log_softmax(class);
                let losses = -labels.gt(0).select(logs * labels, 0).sum(class);
                let likeliest = labels.argmax(class);
                let accuracy = Metric::accuracy(x, likeliest, class);
                classified(losses.mean(losses.axes()), likeliest.ge(0), accuracy)
            }
        };
        Ok(Criterion { loss, accuracy, output, labels, class_axis })
    }

    /// Adds the labels to further `data`, in the form that the first set has settled.
    pub fn label(&self, criterion: &Criterion<'_>, data: &mut ArrayFiles) -> Result<()> {
        let Criterion { output, labels, class_axis, .. } = criterion;
        let settled = Objective { class_axis: class_axis.or(self.class_axis), ..*self };
        let target = settled.target(output, data, labels.dtype().kind() == Kind::Float)?;
        if (target.column.dtype, target.class_axis) != (labels.dtype(), *class_axis) {
            let form = if labels.dtype() == DType::I64 { "classes" } else { "probabilities" };
            let problem = format!("the labels {:?} must be {form}, as in training", self.label);
            return Err(Error::data(problem));
        }
        data.insert(&labels.name(), target.column);
        Ok(())
    }

    /// One-hot labels become classes, unless they are to `stay_rows`.
    fn target(&self, output: &Output<'_>, data: &ArrayFiles, stay_rows: bool) -> Result<Target> {
        let absent = || Error::data(format!("there is no array {:?} among {data:?}", self.label));
        let (name, column) = (self.label, data.column(self.label).ok_or_else(absent)?);
        let misfit = |need| {
            Error::data(format!(
                "the output {:?} is {}, and {name:?} is {}{:?}; the loss needs {need}",
                output.name, output.values, column.dtype, column.shape
            ))
        };
        let (axes, wide) = (output.values.axes(), output.values.dtype().widened());
        let places = match self.class_axis {
            Some(axis) => vec![axis],
            None => (1..axes.len()).filter(|&at| at == 1 || at == axes.len() - 1).collect(),
        };
        let whole = fitted(column, &axes);
        let is_binary = output.is_sigmoid || places.iter().all(|&at| axes[at].len() == Some(1));
        match (self.loss, &whole) {
            (Loss::Mse, None) => return Err(misfit("the same shape")),
            (Loss::Mse, Some(column)) => {
                return Ok(Target { column: column.cast(wide), class_axis: None });
            }
            (_, Some(column)) if is_binary => {
                return Ok(Target {
                    column: Labels { name, column }.probabilities()?,
                    class_axis: None,
                });
            }
            _ => {}
        }

        let mut readings = Vec::new();
        for at in places {
            let reading = match fitted(column, &[&axes[..at], &axes[at + 1..]].concat()) {
                Some(column) => Some(Labels { name, column: &column }.classes(axes[at].len())),
                None => whole
                    .as_ref()
                    .map(|column| Labels { name, column }.distributions(at, stay_rows)),
            };
            readings.extend(reading.map(|reading| (at, reading)));
        }
        if readings.len() > 1 && readings.iter().any(|(at, _)| axes[*at].len().is_some()) {
            readings.retain(|(at, _)| axes[*at].len().is_some());
        }
        if whole.is_some() && readings.iter().any(|(_, reading)| reading.is_ok()) {
            readings.retain(|(_, reading)| reading.is_ok());
        }
        match readings.pop() {
            None => Err(misfit("a class, or a row of probabilities, for each prediction")),
            Some((_, Ok(_))) if !readings.is_empty() => {
                Err(misfit("--class-axis 1 or --class-axis -1, since either fits"))
            }
            Some((at, column)) => {
                let column = column?;
                let is_class = column.dtype == DType::I64;
                Ok(Target {
                    column: if is_class { column } else { column.cast(wide) },
                    class_axis: Some(at),
                })
            }
        }
    }
}

/// `labels` with one length per axis, if adding or dropping last lengths of 1 makes them fit.
fn fitted(labels: &Column, axes: &[Axis<'_>]) -> Option<Column> {
    let fits = |(axis, &len): (&Axis<'_>, &usize)| axis.len().is_none_or(|own| own == len);
    labels.with_rank(axes.len()).filter(|labels| axes.iter().zip(&labels.shape).skip(1).all(fits))
}

/// Logits that give these probabilities, each on its own if they `are_binary`.
fn logits_of(probabilities: Tensor<'_>, are_binary: bool) -> Tensor<'_> {
    let p = probabilities.cast(probabilities.dtype().widened());
    let [log, log_of_rest] = [p, 1.0 - p].map(|p| p.maximum(f32::MIN_POSITIVE).log());
    if are_binary { log - log_of_rest } else { log }
}
