//! Compiling a run's computations, which shows what is wrong with its data before the first step.

use hetr_graph::Function;
use hetr_runtime::internal::ComputationExt;
use hetr_runtime::{Computation, Error, Mode, Plan, Result, Tensor, Transformer};

use crate::data::{Dataset, Loader};
use crate::train::Fit;
use crate::train::evaluate::{check_names, feeds, no_samples};
use crate::train::metric::Measure;

impl<'g> Fit<'g, '_> {
    /// The training step, compiled for a whole batch. That gives the variables their homes, so that
    /// each device can load its own slices.
    pub(in crate::train) fn compile(
        &self,
        hetr: &Transformer,
        data: &dyn Dataset,
    ) -> Result<(Computation, Plan)> {
        let step = self.computation(hetr)?;
        let advice = if self.command.is_some() { "" } else { ", or use `Loader::drop_last`" };
        let plan = check_batches(&step, &self.loader, data, advice)?;
        Ok((step, plan))
    }

    pub(super) fn computation(&self, hetr: &Transformer) -> Result<Computation> {
        check_names(&self.measures)?;
        hetr.computation_in(Mode::Train, self.outputs())
    }

    fn outputs(&self) -> Vec<Tensor<'g>> {
        let outputs = Measure::outputs(&self.measures).chain([self.loss]);
        outputs.chain(self.method.outputs.iter().copied()).chain(self.method.norm).collect()
    }

    /// What runs on each batch of a step but the last, if a step has several.
    pub(super) fn accumulating(&self, hetr: &Transformer) -> Result<Option<Computation>> {
        let Some(accumulation) = &self.method.accumulation else { return Ok(None) };
        let outputs = Measure::outputs(&self.measures).chain([self.loss, accumulation.add]);
        hetr.computation_in(Mode::Train, outputs).map(Some)
    }

    /// The names of the inputs that a step reads.
    pub(in crate::train) fn reads(&self) -> Result<Vec<String>> {
        let step = Function::in_mode(&self.outputs(), Some(Mode::Train))?;
        Ok(step.inputs().map(String::from).collect())
    }
}

/// The plan for the first batch. A short last one is tried too, rather than an epoch later.
pub(super) fn check_batches(
    computation: &Computation,
    loader: &Loader,
    data: &dyn Dataset,
    advice: &str,
) -> Result<Plan> {
    let read = data.read_by(&Vec::from_iter(computation.function().inputs().map(String::from)))?;
    let data = read.as_deref().unwrap_or(data);
    let (len, size) = (data.len(), loader.batch_size());
    let batches = batches(loader, data)?;
    let plan = |rows: usize| {
        let batch = data.batch(&Vec::from_iter(0..rows))?;
        computation.plan_of(computation.function().binding(&feeds(computation, &batch))?)
    };
    let first = plan(size.min(len))?;
    if batches > len / size {
        plan(len % size).map_err(|error| match error {
            Error::Input(error) => Error::data(format!(
                "{len} samples leave a last batch of {}, and {error}; make the batch an open \
                     axis{advice}",
                len % size
            )),
            other => other,
        })?;
    }
    Ok(first)
}

/// Says that a fault of the data is one of the validation set.
pub(super) fn in_validation(error: Error) -> Error {
    match error {
        Error::Input(_) | Error::Data(_) => Error::data(format!("in validation: {error}")),
        other => other,
    }
}

/// The number of batches in an epoch, which must have some.
pub(super) fn batches(loader: &Loader, data: &dyn Dataset) -> Result<usize> {
    data.check()?;
    match (loader.batches(data.len()), data.len()) {
        (0, 0) => Err(no_samples()),
        (0, len) => {
            Err(Error::data(format!("{len} samples make no batch of {}", loader.batch_size())))
        }
        (batches, _) => Ok(batches),
    }
}
