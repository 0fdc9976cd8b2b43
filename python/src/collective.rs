//! Collectives. `hetr/collective.py` has the interface.

use std::sync::Mutex;

use hetr::collective::Reduce;
use hetr_distributed::internal::{Kind, group};
use pyo3::prelude::*;

use crate::error::{Result, misuse};
use crate::tensor::{Output, Shared};

#[pyclass(module = "hetr._hetr", frozen)]
pub struct Group {
    group: Mutex<Option<hetr::collective::Group>>,
    /// Its rank and size, and then those on its host.
    #[pyo3(get)]
    place: (usize, usize, usize, usize),
}

impl Group {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&hetr::collective::Group) -> hetr::Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| {
            let group = self.group.lock().map_err(misuse)?;
            Ok(work(group.as_ref().ok_or_else(|| misuse("the group has been shut down"))?)?)
        })
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>) -> Result<Self> {
        let group = py.detach(hetr::collective::Group::init)?;
        let place = (group.rank(), group.size(), group.local_rank(), group.local_size());
        Ok(Self { group: Mutex::new(Some(group)), place })
    }

    fn declare(&self, py: Python<'_>, name: &str, priority: i32, codec: &str) -> Result<()> {
        let codec = codec.parse().map_err(misuse)?;
        self.with(py, |own| own.declare(name, priority, codec))
    }

    /// Starts a call on a copy of `tensor`, and returns its ticket. `numbers` holds whether to take
    /// the mean, the root, or the rows for each rank.
    fn start(
        &self,
        py: Python<'_>,
        kind: &str,
        name: &str,
        tensor: Shared,
        numbers: Vec<usize>,
    ) -> Result<u64> {
        let (array, first) = (tensor.to_array()?, numbers.first().copied().unwrap_or(0));
        if array.dtype() == hetr::DType::Bool {
            return Err(misuse(format!("collective {name:?} takes numbers, not bools")));
        }
        self.with(py, |own| {
            let kind = match kind {
                "push_pull" => {
                    group::push_pull(own, name, if first == 1 { Reduce::Mean } else { Reduce::Sum })
                }
                "broadcast" => Kind::Broadcast { root: first },
                "all_gather" => Kind::AllGather,
                "reduce_scatter" => Kind::ReduceScatter { is_mean: first == 1 },
                _ => Kind::AllToAll { rows: numbers },
            };
            Ok(group::start(own, name, kind, array))
        })
    }

    fn is_done(&self, py: Python<'_>, ticket: u64) -> Result<bool> {
        self.with(py, |own| Ok(group::is_done(own, ticket)))
    }

    fn wait(&self, py: Python<'_>, name: &str, ticket: u64) -> Result<(Output, Vec<usize>)> {
        self.with(py, |own| group::wait(own, name, ticket))
            .map(|(array, rows)| (array.into(), rows))
    }

    fn barrier(&self, py: Python<'_>) -> Result<()> {
        self.with(py, hetr::collective::Group::barrier)
    }

    fn join(&self, py: Python<'_>) -> Result<usize> {
        self.with(py, hetr::collective::Group::join)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.group.lock().map(|mut group| group.take())));
    }
}
