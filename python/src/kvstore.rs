//! The key-value store. `hetr/kvstore.py` has the interface.

use std::path::PathBuf;
use std::sync::Mutex;

use hetr::kvstore::{Key, Server};
use hetr::optim::{Adam, AdamW, Optimizer, Sgd};
use hetr_distributed::internal::store;
use hetr_graph::Array;
use pyo3::prelude::*;

use crate::error::{Result, misuse};
use crate::tensor::{Output, Shared};

#[derive(FromPyObject, IntoPyObject)]
enum PyKey {
    Int(i128),
    Name(String),
}

fn keys(given: Vec<PyKey>) -> Vec<Key> {
    let key = |key| match key {
        PyKey::Int(number) => Key::Int(number),
        PyKey::Name(name) => Key::Name(name),
    };
    given.into_iter().map(key).collect()
}

/// For each key, the values of its devices.
fn arrays(given: &[Vec<Shared>]) -> Result<Vec<Vec<Array>>> {
    let copy = |tensor: &Shared| match tensor.dtype {
        hetr::DType::Bool => Err(misuse("a store takes numbers, not bools")),
        _ => Ok(tensor.to_array()?),
    };
    given.iter().map(|devices| devices.iter().map(copy).collect()).collect()
}

/// `function` gets a key, a sum and a copy of the stored value, and returns the next value.
fn updater(function: Py<PyAny>) -> impl store::Update {
    move |key: &Key, sum: &Array, stored: &mut Array| {
        let key = match key {
            Key::Int(number) => PyKey::Int(*number),
            Key::Name(name) => PyKey::Name(name.clone()),
            other => PyKey::Name(other.to_string()),
        };
        let arguments = (key, Output::from(sum.clone()), Output::from(stored.clone()));
        Python::attach(|py| {
            let next = function.call1(py, arguments).and_then(|next| next.extract::<Shared>(py));
            let next = next.map_err(|error| format!("the updater raised {error}"))?;
            hetr_graph::ensure!(
                (next.dtype, &*next.shape) == (stored.dtype(), stored.shape()),
                "the updater has changed its dtype or shape"
            );
            stored.bytes_mut().copy_from_slice(next.bytes());
            Ok(())
        })
    }
}

/// Serves until the workers have left, if `hetr launch --own-servers` has made this a server.
#[pyfunction]
pub fn serve_store(py: Python<'_>, function: Option<Py<PyAny>>) -> Result<bool> {
    Ok(py.detach(|| {
        let Some(server) = Server::from_environment()? else { return Ok(false) };
        function.map(updater).into_iter().fold(server, store::with_updater).run().map(|()| true)
    })?)
}

#[pyclass(module = "hetr._hetr", frozen)]
pub struct KvStore {
    store: Mutex<hetr::kvstore::KvStore>,
    /// Its type, its rank and the number of workers.
    #[pyo3(get)]
    place: (&'static str, usize, usize),
}

impl KvStore {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut hetr::kvstore::KvStore) -> hetr::Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| Ok(work(&mut *self.store.lock().map_err(misuse)?)?))
    }
}

#[pymethods]
impl KvStore {
    #[new]
    fn new(py: Python<'_>, kind: &str, staleness: Option<u64>) -> Result<Self> {
        let builder = hetr::kvstore::KvStore::builder(kind);
        let builder = staleness.into_iter().fold(builder, |builder, most| builder.staleness(most));
        let store = py.detach(|| builder.build())?;
        Ok(Self { place: (store.kind(), store.rank(), store.num_workers()), store: store.into() })
    }

    /// Pushes, or creates the keys if it is the `first` value.
    fn push(
        &self,
        py: Python<'_>,
        given: Vec<PyKey>,
        values: Vec<Vec<Shared>>,
        first: bool,
    ) -> Result<()> {
        let arrays = arrays(&values)?;
        self.with(py, |own| {
            let values = Vec::from_iter(
                arrays.iter().map(|all| Vec::from_iter(all.iter().map(store::value))),
            );
            if first { own.init(keys(given), values) } else { own.push(keys(given), values) }
        })
    }

    /// Without `values`, it only pulls.
    fn pushpull(
        &self,
        py: Python<'_>,
        given: Vec<PyKey>,
        values: Vec<Vec<Shared>>,
    ) -> Result<Vec<Output>> {
        let arrays = arrays(&values)?;
        let pulled = self.with(py, |own| store::pushpull(own, &keys(given), &arrays))?;
        Ok(pulled.into_iter().map(Output::from).collect())
    }

    fn set_updater(&self, py: Python<'_>, function: Py<PyAny>) -> Result<()> {
        self.with(py, |own| store::set_updater(own, updater(function)))
    }

    /// `numbers` are the rate, the decay, and then the momentum or the betas and epsilon.
    fn set_optimizer(&self, py: Python<'_>, name: &str, numbers: Vec<f64>) -> Result<()> {
        let optimizer: Box<dyn Optimizer + Send> = match (name, &*numbers) {
            ("sgd", &[rate, decay, momentum]) => {
                Box::new(Sgd::new(rate).weight_decay(decay).momentum(momentum))
            }
            ("nesterov", &[rate, decay, momentum]) => {
                Box::new(Sgd::new(rate).weight_decay(decay).nesterov(momentum))
            }
            ("adam", &[rate, decay, a, b, epsilon]) => {
                Box::new(Adam::new(rate).weight_decay(decay).betas(a, b).epsilon(epsilon))
            }
            ("adamw", &[rate, decay, a, b, epsilon]) => {
                Box::new(AdamW::new(rate).weight_decay(decay).betas(a, b).epsilon(epsilon))
            }
            _ => return Err(misuse(format!("a store has no optimizer {name}"))),
        };
        self.with(py, move |own| own.set_optimizer(&optimizer))
    }

    fn set_learning_rate(&self, py: Python<'_>, rate: f64) -> Result<()> {
        self.with(py, |own| own.set_learning_rate(rate))
    }

    fn set_compression(&self, py: Python<'_>, codec: &str) -> Result<()> {
        let codec = codec.parse().map_err(misuse)?;
        self.with(py, |own| own.set_compression(codec))
    }

    fn save_optimizer_states(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        self.with(py, |own| own.save_optimizer_states(path))
    }

    fn load_optimizer_states(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        self.with(py, |own| own.load_optimizer_states(path))
    }

    fn resume(&self, py: Python<'_>, given: Vec<PyKey>) -> Result<u64> {
        self.with(py, |own| own.resume(keys(given)))
    }

    fn barrier(&self, py: Python<'_>) -> Result<()> {
        self.with(py, hetr::kvstore::KvStore::barrier)
    }

    fn finish(&self, py: Python<'_>) -> Result<()> {
        self.with(py, hetr::kvstore::KvStore::finish)
    }
}
