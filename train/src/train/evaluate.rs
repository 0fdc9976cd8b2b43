//! Runs a model over a data set, in order and in [`Mode::Eval`].

use std::ops::ControlFlow;

use hetr_runtime::internal::{ComputationExt, errors};
use hetr_runtime::{Computation, Element, Error, Feed, Mode, Result, Results, Tensor, Transformer};
use ndarray::ArrayD;

use super::metric::{Measure, Tally};
use super::share::share;
use super::{Metric, Metrics};
use crate::data::{Arrays, Dataset, Loader};

/// The value of each of `metrics` over `data`, taken `batch` samples at a time.
///
/// ```
/// use hetr::data::Arrays;
/// use hetr::train::{Metric, evaluate};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let x = g.input::<f32>("x", g.open_axis("batch"));
/// let data = Arrays::new().with("x", &[1f32, 2., 6.]);
/// assert_eq!(evaluate(&hetr, &[Metric::mean("x", x)], &data, 2)?["x"], 3.0);
/// # Ok::<(), hetr::Error>(())
/// ```
#[track_caller]
pub fn evaluate(
    hetr: &Transformer,
    metrics: &[Metric<'_>],
    data: &dyn Dataset,
    batch: usize,
) -> Result<Metrics> {
    let mut measures = Vec::new();
    for metric in metrics {
        measures.push(metric.measure());
    }
    check_names(&measures)?;
    let computation = hetr.computation_in(Mode::Eval, Measure::outputs(&measures))?;
    Ok(measure(&computation, &measures, data, batch)?.means(&measures))
}

/// The value of `output` for every sample of `data`, in order, taken `batch` samples at a time. Its
/// first axis must be the batch.
///
/// ```
/// use hetr::{data::Arrays, ndarray::array, train::predict};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let x = g.input::<f32>("x", g.open_axis("batch"));
/// let data = Arrays::new().with("x", &[1f32, 2., 3.]);
/// assert_eq!(predict::<f32>(&hetr, x * x, &data, 2)?, array![1., 4., 9.].into_dyn());
/// # Ok::<(), hetr::Error>(())
/// ```
#[track_caller]
pub fn predict<T: Element>(
    hetr: &Transformer,
    output: Tensor<'_>,
    data: &dyn Dataset,
    batch: usize,
) -> Result<ArrayD<T>> {
    let mut all: Option<ArrayD<T>> = None;
    let misfit = || {
        errors::tensor(
            output.name(),
            format!("is {output}, which is not one value of one shape per sample"),
        )
    };
    let is_first = |input: &Tensor<'_>| {
        input.axes().first().map(|axis| axis.name())
            == output.axes().first().map(|axis| axis.name())
    };
    if output.axes().first().is_some_and(|axis| axis.len().is_some())
        && !output.graph().inputs().iter().any(is_first)
    {
        return Err(misfit());
    }
    for_each_batch(&hetr.computation_in(Mode::Eval, [output])?, data, batch, |rows, results| {
        let part = results.get::<T>(output)?;
        match &mut all {
            _ if part.shape().first() != Some(&rows) => return Err(misfit()),
            Some(all) => all.append(ndarray::Axis(0), part).map_err(|_| misfit())?,
            None => all = Some(part.to_owned()),
        }
        Ok(())
    })?;
    all.ok_or_else(no_samples)
}

pub(super) fn no_samples() -> Error {
    Error::data("the data set has no samples")
}

pub(super) fn check_names(measures: &[Measure<'_>]) -> Result<()> {
    let is_twin = |&at: &usize| measures[..at].iter().any(|other| other.name == measures[at].name);
    match (0..measures.len()).find(is_twin) {
        Some(at) => Err(Error::Setting(format!("two metrics are named {:?}", measures[at].name))),
        None => Ok(()),
    }
}

/// The arrays of `batch` that `computation` reads. A data set may have others, such as ids.
pub(super) fn feeds<'a>(computation: &Computation, batch: &'a Arrays) -> Vec<Feed<'a>> {
    batch
        .feeds()
        .filter(|feed| computation.function().inputs().any(|name| name == feed.name()))
        .collect()
}

fn for_each_batch(
    computation: &Computation,
    data: &dyn Dataset,
    batch: usize,
    mut visit: impl FnMut(usize, Results) -> Result<()>,
) -> Result<()> {
    let read = data.read_by(&Vec::from_iter(computation.function().inputs().map(String::from)))?;
    let data = read.as_deref().unwrap_or(data);
    data.check()?;
    if data.is_empty() {
        return Err(no_samples());
    }
    Loader::new(batch).for_each(&share([computation], data, batch)?, 0, 0, |rows, batch| {
        visit(rows.len(), computation.run(feeds(computation, &batch))?).map(ControlFlow::Continue)
    })
}

pub(super) fn measure(
    computation: &Computation,
    measures: &[Measure<'_>],
    data: &dyn Dataset,
    batch: usize,
) -> Result<Tally> {
    let mut tally = Tally::default();
    for_each_batch(computation, data, batch, |rows, results| tally.add(measures, &results, rows))?;
    Ok(tally)
}
