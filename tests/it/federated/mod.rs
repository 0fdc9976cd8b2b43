//! Federated learning. All sockets are on loopback, at ports that the system chooses.

mod checkpoints;
mod fuzz;
mod network;
mod partitions;
mod processes;
mod rounds;
mod survival;
mod training;

use std::net::TcpStream;
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hetr::data::Arrays;
use hetr::federated::*;
use hetr::ndarray::{Array2, arr1};
use hetr::{Codec, Error};
use hetr_comm::channel::{Credentials, Prefix, Secret, connect};
use tempfile::tempdir;

use crate::common::*;

const SECRET: &str = "known to the tests alone";
/// For what is sure to come.
const LONG: Duration = Duration::from_secs(60);

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/fixtures").join(name)
}

fn listener(world_size: usize) -> NetworkBuilder {
    Network::builder("127.0.0.1:0", world_size, 0, SECRET).timeout(LONG)
}

fn caller(server: &Network, world_size: usize, rank: usize) -> NetworkBuilder {
    Network::builder(&server.address().to_string(), world_size, rank, SECRET).timeout(LONG)
}

/// Rank 0, and all the others.
fn star(world_size: usize) -> (Network, Vec<Network>) {
    let server = listener(world_size).connect().unwrap();
    let call = |rank| caller(&server, world_size, rank).connect().unwrap();
    let others = (1..world_size).map(call).collect();
    (server, others)
}

/// The socket of a rank that has been let in, for bytes that a `Network` would never send.
fn bare(server: &Network, world_size: u32, rank: u32) -> TcpStream {
    let credentials = Credentials::new(&Secret::new(SECRET).unwrap(), "federated 2");
    let mut channel = connect(server.address(), &credentials, LONG).unwrap();
    channel.send(&(rank, world_size, Duration::MAX), &[]).unwrap();
    channel.receive::<()>().unwrap();
    channel.socket().set_nonblocking(false).unwrap();
    channel.socket().try_clone().unwrap()
}

/// A message of the rounds, for tests that play a client by hand.
fn message(code: u32, fields: impl serde::Serialize, w: &[f32]) -> Package {
    let content = Arrays::new().with("__metadata__", &postcard::to_stdvec(&fields).unwrap()[..]);
    Package::new(code, if w.is_empty() { content } else { content.with("w", w) })
}

fn offer(clients: Range<usize>) -> Package {
    message(5, clients, &[])
}

/// For one sample.
fn upload(round: u64, client: usize, w: &[f32]) -> Package {
    message(1, (round, vec![client], Vec::<usize>::new(), 1u64), w)
}

fn next(network: &Network) -> Package {
    network.receive(None, LONG).unwrap().unwrap().1
}

fn vector(w: &[f32]) -> Arrays {
    Arrays::new().with("w", w)
}

fn elements(model: &Arrays) -> Vec<f32> {
    model.get::<f32>("w").unwrap().iter().copied().collect()
}

/// Clients whose updates do not depend on the model.
fn scripted<'a>(
    numbers: Range<usize>,
    answer: impl Fn(usize, u64) -> (Arrays, u64) + Send + 'a,
) -> Clients<'a> {
    Clients::new(numbers, [Trainer::new(move |client, round, _| Ok(answer(client, round)))])
}

/// Clients that each pull the model halfway to a matrix of their own.
fn pulling<'a>(numbers: Range<usize>) -> Clients<'a> {
    Clients::new(numbers, [(); 2].map(|()| Trainer::new(|client, _, model| pull(client, model))))
}

fn pull(client: usize, model: &Arrays) -> hetr::Result<(Arrays, u64)> {
    let w = model.get::<f32>("w")?;
    let target = noise(w.shape(), client as u64).mapv(|value| value as f32);
    Ok((Arrays::new().with("w", &((&w + &target) / 2.0)), client as u64 + 1))
}

fn matrix() -> Arrays {
    Arrays::new().with("w", &Array2::<f32>::zeros((8, 25)))
}

/// The report and the model of each round.
type History = Arc<Mutex<Vec<(Round, Arrays)>>>;

fn recorded(server: Server) -> (Server, History) {
    let history = History::default();
    let own = history.clone();
    let record = move |round: &Round, model: &Arrays| {
        own.lock().unwrap().push((round.clone(), model.clone()));
        Ok(ControlFlow::Continue(()))
    };
    (server.on_round(record), history)
}

fn simulated(server: Server, clients: Clients) -> Vec<(Round, Arrays)> {
    let (server, history) = recorded(server);
    server.simulate(clients).unwrap();
    history.lock().unwrap().clone()
}

fn served(server: Server, network: &Network) -> Vec<(Round, Arrays)> {
    let (server, history) = recorded(server);
    server.serve(network).unwrap();
    history.lock().unwrap().clone()
}

/// What this thread logs during `work`.
fn logged(work: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    let subscriber = subscriber.with_writer(file.reopen().unwrap()).without_time().finish();
    // With a lone subscriber, another thread's lack of one can switch an event off for good.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::subscriber::with_default(subscriber, work);
    std::fs::read_to_string(file.path()).unwrap()
}
