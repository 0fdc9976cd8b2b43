//! Federated learning. `hetr/federated.py` has the interface, and the types that are read here.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hetr::data::Arrays;
use hetr::federated::{
    Clients, FedAvg, Mixing, Network, Partition, Round, Server, Staleness, Trainer,
};
use hetr_train::internal::ArraysExt;
use pyo3::prelude::*;

use crate::error::{Result, misuse};
use crate::tensor::{Output, Shared};

type Model = Vec<(String, Output)>;

fn exported(model: &Arrays) -> Model {
    model.iter().map(|(name, array)| (name.to_owned(), array.clone().into())).collect()
}

fn imported(model: &[(String, Shared)]) -> PyResult<Arrays> {
    let mut arrays = Arrays::new();
    for (name, tensor) in model {
        arrays.insert(name, tensor.to_array()?);
    }
    Ok(arrays)
}

fn duration(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| misuse(format!("{seconds} is not a time in seconds")))
}

/// Carries the first exception of a callback past the Rust code that called it.
#[derive(Default)]
struct Callbacks(Mutex<Option<PyErr>>);

impl Callbacks {
    fn call<T>(&self, callback: impl FnOnce(Python<'_>) -> PyResult<T>) -> hetr::Result<T> {
        Python::attach(callback).map_err(|error| {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            hetr::Error::data("a callback has raised an exception")
        })
    }

    fn clients<'a>(&'a self, (first, end): (usize, usize), train: &'a Py<PyAny>) -> Clients<'a> {
        let trainer = Trainer::new(move |client, round, model| {
            self.call(|py| {
                let trained = train.call1(py, (client, round, exported(model)))?;
                let (model, samples): (Vec<_>, _) = trained.extract(py)?;
                Ok((imported(&model)?, samples))
            })
        });
        Clients::new(first..end, [trainer])
    }

    fn finish<T>(self, outcome: hetr::Result<T>) -> Result<T> {
        let raised = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        raised.map_or_else(|| Ok(outcome?), |error| Err(error.into()))
    }
}

#[derive(FromPyObject)]
pub struct Link {
    address: String,
    world_size: usize,
    rank: usize,
    secret: String,
    timeout: f64,
    tls_identity: Option<(PathBuf, PathBuf)>,
    tls_trust: Option<PathBuf>,
    allow_plaintext: bool,
    interface: Option<String>,
    limit: u64,
}

impl Link {
    fn connect(self, py: Python<'_>) -> Result<Network> {
        let builder = Network::builder(&self.address, self.world_size, self.rank, &self.secret);
        let mut builder = builder.timeout(duration(self.timeout)?).limit(self.limit);
        if let Some(name) = &self.interface {
            builder = builder.interface(name);
        }
        if let Some((chain, key)) = self.tls_identity {
            builder = builder.tls_identity(chain, key);
        }
        let builder =
            self.tls_trust.into_iter().fold(builder, |builder, path| builder.tls_trust(path));
        let builder = if self.allow_plaintext { builder.allow_plaintext() } else { builder };
        Ok(py.detach(|| builder.connect())?)
    }
}

#[derive(FromPyObject)]
pub struct Rounds {
    clients: usize,
    rounds: u64,
    sample: f64,
    seed: u64,
    deadline: f64,
    quorum: usize,
    weighted: bool,
    mixing: Option<f64>,
    compress: String,
    keep_local: Vec<String>,
    checkpoint: Option<PathBuf>,
}

/// Runs the rounds over `train` in this process, or else over the clients that join `link`.
#[pyfunction]
pub fn run_server(
    py: Python<'_>,
    model: Vec<(String, Shared)>,
    rounds: Rounds,
    on_round: Py<PyAny>,
    train: Option<Py<PyAny>>,
    link: Option<Link>,
) -> Result<Model> {
    let callbacks = Callbacks::default();
    let report = |round: &Round, model: &Arrays| {
        let Round { number, accepted, lost, rejected, samples, uploaded, failure, .. } = round;
        let fields =
            (number, accepted, lost, rejected, samples, uploaded, failure, exported(model));
        let stops = callbacks.call(|py| on_round.call1(py, fields)?.is_truthy(py))?;
        Ok(if stops { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    let server = Server::new(imported(&model)?, rounds.clients)
        .rounds(rounds.rounds)
        .sample(rounds.sample, rounds.seed)
        .deadline(duration(rounds.deadline)?)
        .quorum(rounds.quorum)
        .compress(rounds.compress.parse().map_err(misuse)?)
        .on_round(report);
    let server =
        rounds.keep_local.iter().fold(server, |server, pattern| server.keep_local(pattern));
    let server = match rounds.checkpoint.into_iter().fold(server, Server::checkpoint) {
        server if rounds.weighted => server,
        server => server.aggregator(FedAvg::unweighted()),
    };
    let mixing = rounds.mixing.map(|rate| Mixing::new(rate, Staleness::HINGE));
    let server =
        mixing.into_iter().fold(server, |server, rule| server.asynchronous().aggregator(rule));
    let outcome = match (&train, link) {
        (Some(train), _) => {
            py.detach(|| server.simulate(callbacks.clients((0, rounds.clients), train)))
        }
        (None, link) => {
            let network = link.ok_or_else(|| misuse("a server needs an address"))?.connect(py)?;
            py.detach(move || server.serve(&network))
        }
    };
    callbacks.finish(outcome).map(|model| exported(&model))
}

#[pyfunction]
pub fn run_clients(
    py: Python<'_>,
    numbers: (usize, usize),
    train: Py<PyAny>,
    link: Link,
) -> Result<()> {
    let (callbacks, network) = (Callbacks::default(), link.connect(py)?);
    let clients = callbacks.clients(numbers, &train);
    let outcome = py.detach(move || clients.join(&network));
    callbacks.finish(outcome)
}

#[pyfunction]
pub fn partition(
    labels: Vec<i64>,
    clients: usize,
    rule: &str,
    number: f64,
    seed: u64,
) -> Result<Vec<Vec<usize>>> {
    let rule = match rule {
        "iid" => Partition::Iid,
        "shards" | "labels" if number.fract() != 0.0 || number < 0.0 => {
            return Err(misuse(format!("{rule} takes a whole number, not {number}")));
        }
        "shards" => Partition::Shards(number as usize),
        "dirichlet" => Partition::Dirichlet(number),
        "balanced_dirichlet" => Partition::BalancedDirichlet(number),
        "labels" => Partition::Labels(number as usize),
        "unbalanced" => Partition::Unbalanced(number),
        _ => return Err(misuse(format!("there is no partition {rule:?}"))),
    };
    Ok(rule.split(labels, clients, seed)?)
}
