//! What workers and servers say to each other.
//!
//! A worker sends a call and waits for its reply. The tensors of either follow as its bodies.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use hetr_comm::channel::{self, Channel, Credentials, Secret};
use hetr_comm::codec::decode;
use hetr_graph::{Array, Type};
use hetr_runtime::internal::trusts_network;
use hetr_runtime::{Codec, DType};
use hetr_train::internal::Portable;
use serde::{Deserialize, Serialize};

use super::Outcome;
use super::tensor_type::TensorType;
use super::{Key, StoreError};

/// How often both ends report a call that waits for other workers.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// The longest call or reply.
const LIMIT: u64 = 1 << 40;

pub fn credentials(
    secret: &Secret,
    trusted_network: Option<bool>,
) -> hetr_runtime::Result<Credentials> {
    let protocol = concat!("hetr ", env!("CARGO_PKG_VERSION"), " kvstore 3");
    Ok(Credentials::new(secret, protocol).trusting_network(trusts_network(trusted_network)?))
}

/// Sets up either end of a worker's channel.
pub fn prepare(mut channel: Channel, timeout: Duration) -> Result<Channel, channel::Error> {
    channel.set_limit(LIMIT);
    channel.set_timeout(Some(timeout));
    channel.keep_alive(timeout).map(|()| channel.buffered())
}

/// What all workers must tell a server alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub workers: usize,
    pub servers: usize,
    /// Which of those this one is.
    pub server: usize,
    pub is_async: bool,
}

impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { workers, servers, server, is_async } = self;
        let mode = if *is_async { "asynchronous" } else { "synchronous" };
        write!(f, "server {server} of {servers} for {workers} {mode} workers")
    }
}

/// How long to wait for a peer that is silent, that has yet to come, and that has gone.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timeouts {
    pub heartbeat: Duration,
    pub start: Duration,
    pub rejoin: Duration,
}

/// A worker's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub job: Job,
    pub rank: usize,
    pub host: String,
    /// Tells a worker that calls again from another of the same rank.
    pub session: u64,
    pub timeouts: Timeouts,
    pub worker_state: WorkerState,
    /// How many of each key each server has acknowledged, so that one which has lost some says so.
    pub pushes: std::collections::BTreeMap<(usize, Key), u64>,
}

/// All that a server must know of a worker besides its pushes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerState {
    pub rule: Option<OptimizerConfig>,
    /// How many it has entered.
    pub barriers: u64,
    pub has_finished: bool,
}

/// An optimizer, and what has been changed since it was set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimizerConfig {
    /// Counts its worker's changes. The highest prevails.
    pub revision: u64,
    pub optimizer: Portable,
    pub rate: Option<f64>,
    pub gradient_scale: f64,
}

/// How far the job has come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Welcome {
    pub barriers: u64,
    pub revision: u64,
}

/// Which rows a pull wants.
#[derive(Clone, Serialize, Deserialize)]
pub enum Rows {
    /// It only waits.
    None,
    All,
    These(Vec<usize>),
    /// Those that have changed since a pull that answered with this version.
    Changed(u64),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Push {
    /// Counts this worker's pushes of the key, from 1.
    pub number: u64,
    pub rows: Option<Vec<usize>>,
    pub weight: Option<f64>,
    /// Whether the sum is stored as it is, whatever updater or optimizer there is.
    pub replaces: bool,
}

/// A part as a checkpoint has it. The bytes of its value and of each state follow as one tensor.
#[derive(Clone, Serialize, Deserialize)]
pub struct Restore {
    /// Those that the worker had made.
    pub pushes: u64,
    /// Without any, the server keeps its own.
    pub states: Option<Vec<(String, TensorType)>>,
}

/// Rows count from the start of the server's part. A server's log holds these too, so a change to
/// them changes its format.
#[derive(Clone, Serialize, Deserialize)]
pub enum Op {
    SetWorkerState(Box<WorkerState>),
    /// Tells the first server of a whole key.
    Declare(Key, TensorType),
    /// Waits until all have declared it alike.
    Agree(Key),
    /// Makes a part from the tensor, which is all of it or these rows, unless it exists.
    Create(Key, TensorType, Option<Vec<usize>>),
    /// Waits for the part, and answers how many pushes it has from this worker.
    Count(Key),
    Push(Key, Push),
    /// Comes after `pushes` of this worker, and waits for `floor` of each other.
    Pull {
        key: Key,
        pushes: u64,
        floor: u64,
        rows: Rows,
    },
    /// Answers with the optimizer's state, the value under any name that is given for it, and how
    /// many rounds were applied.
    States(Key, Option<String>),
    Restore(Key, Restore),
    /// Sets the state of this name, or without one clears them all.
    SetState(Key, Option<String>),
    Barrier(u64),
    /// Offers the tensor to the gathering of this number.
    Offer(u64),
    Gather(u64),
    /// Waits until all have finished.
    Finish,
    Leave,
}

/// How a tensor travels.
#[derive(Clone, Serialize, Deserialize)]
pub struct Packing {
    pub ty: TensorType,
    pub codec: Option<Codec>,
}

impl Packing {
    pub fn len(&self) -> Result<usize, String> {
        Type::check_shape(self.ty.shape.iter().copied())?;
        match (self.ty.dtype, self.codec) {
            (DType::F32, Some(codec)) => {
                codec.check().map_err(|error| error.to_string())?;
                Ok(codec.encoded_len(self.ty.elements()))
            }
            (DType::Bool, _) | (_, Some(_)) => Err(format!("{} cannot travel so", self.ty)),
            (dtype, None) => Ok(self.ty.elements() * dtype.size()),
        }
    }

    /// The bytes of the tensor, which are the next body of the present message.
    pub fn read(&self, channel: &mut Channel) -> Result<Vec<u8>, channel::Error> {
        channel.read_vec(self.len().map_err(channel::Error::Malformed)? as u64)
    }

    pub fn unpack(&self, bytes: Vec<u8>) -> Result<Array, String> {
        let Some(codec) = self.codec else {
            return Ok(Array::from_buffer(self.ty.dtype, self.ty.shape.clone(), bytes));
        };
        let mut array = self.ty.zeros()?;
        let decoded = decode(codec, &bytes, bytemuck::cast_slice_mut(array.bytes_mut()));
        decoded.map(|()| array).map_err(|error| error.to_string())
    }
}

/// An op as a worker holds it.
pub struct Request<'a> {
    pub op: Op,
    pub body: Option<(Packing, Cow<'a, [u8]>)>,
    /// Where the tensor of its answer goes, if not into a new array.
    pub sink: Option<&'a mut [u8]>,
}

impl<'a> Request<'a> {
    pub fn new(op: Op) -> Self {
        Self { op, body: None, sink: None }
    }

    pub fn with(op: Op, ty: TensorType, bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { op, body: Some((Packing { ty, codec: None }, bytes.into())), sink: None }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Answer<A = Arc<Array>> {
    /// A count of pushes, or the version of a part.
    pub number: u64,
    /// Those that were pulled, if only the server knows.
    pub rows: Option<Vec<usize>>,
    pub arrays: Vec<(String, A)>,
}

impl Answer {
    pub fn number(number: u64) -> Self {
        Self { number, rows: None, arrays: Vec::new() }
    }
}

/// The answers to a call's ops, up to the first that failed.
#[derive(Serialize, Deserialize)]
pub struct Reply<A = Arc<Array>> {
    pub answers: Vec<Answer<A>>,
    pub error: Option<StoreError>,
}

impl Reply {
    pub fn of(outcomes: impl Iterator<Item = Outcome<Answer>>) -> Self {
        let mut error = None;
        let answers = outcomes
            .map_while(|outcome| outcome.map_err(|cause| error = Some(cause)).ok())
            .collect();
        Self { answers, error }
    }
}

#[derive(Serialize, Deserialize)]
pub enum FromWorker {
    /// The number of its call and what that waits for, if only other workers can help it on.
    Status(Option<(u64, String)>),
    Call(Vec<(Op, Option<Packing>)>),
}

/// What follows the server's first message, which is a [`Welcome`] or why there is none.
#[derive(Serialize, Deserialize)]
pub enum FromServer {
    /// The call waits for other workers in this op. The worker answers with its status.
    Blocked(String),
    Reply(Reply<TensorType>),
}
