//! The variables that a batch assigns to by itself, such as a batch norm's running statistics.
//! After each step all ranks have their mean, in which each counts as its gradients do.

use hetr_graph::{Array, Kind};
use hetr_runtime::internal::ComputationExt;
use hetr_runtime::{DType, Error, Result, Tensor};

use super::{Exchange, Exchanged, Round};

impl<'g> Exchanged<'g, '_> {
    pub(super) fn start_statistics(&mut self, mut assigned: Vec<Tensor<'g>>) -> Result<()> {
        // Each rank has random draws of its own.
        assigned.retain(|variable| !variable.is_counter());
        let names = Vec::from_iter(assigned.iter().map(|variable| variable.name()));
        self.statistics = assigned;
        self.with_statistics(|exchange, values| exchange.start_statistics(&names, values))
    }

    pub(super) fn average_statistics(&mut self, own: &Round, total: &Round) -> Result<()> {
        // Batches whose loss is all masked have still moved the statistics.
        let share = match total.weight > 0.0 {
            true => own.weight / total.weight,
            false => own.batches as f64 / total.batches as f64,
        };
        self.with_statistics(|exchange, values| {
            for value in &mut *values {
                hetr_comm::scale(DType::F64, value.bytes_mut(), share);
            }
            exchange.average(values)
        })
    }

    /// In f64 no codec touches them, and the mean of equal values rounds back to the same.
    pub(super) fn with_statistics(
        &mut self,
        change: impl FnOnce(&mut dyn Exchange, &mut [Array]) -> Result<()>,
    ) -> Result<()> {
        if self.statistics.is_empty() {
            return Ok(());
        }
        let apply = self.apply.as_ref().expect("it is compiled before it starts");
        let read = |variable: &Tensor<'_>| {
            let lost = || Error::Internal(format!("{:?} has lost its value", variable.name()));
            Ok(apply.session()?.get(&variable.name())?.ok_or_else(lost)?.cast(DType::F64))
        };
        let mut values = self.statistics.iter().map(read).collect::<Result<Vec<_>>>()?;
        change(&mut *self.exchange, &mut values).inspect_err(|_| self.has_failed = true)?;
        for (variable, mut value) in self.statistics.iter().zip(values) {
            if variable.dtype().kind() != Kind::Float {
                let numbers = bytemuck::cast_slice_mut::<_, f64>(value.bytes_mut());
                numbers.iter_mut().for_each(|number| *number = number.round());
            }
            apply.session()?.set(&variable.name(), value.cast(variable.dtype()))?;
        }
        Ok(())
    }
}
