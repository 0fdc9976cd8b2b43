//! What clients and nodes say to each other, once they have proved that they hold the key.

use std::borrow::Cow;
use std::slice;
use std::time::Duration;

use hetr_comm::channel::{Channel, Credentials, Error, Secret, connect};
use hetr_graph::Device;
use hetr_graph::program::{Program, VariableSlot};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::KEY;
use super::cache::Hash;
use crate::wire::Message;
use crate::world::rendezvous_address;

/// How long a node may take to answer a [`Hello`], in which it may wait for a failed job to end.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

pub fn credentials(key: &Secret, trusts_network: bool) -> Credentials {
    hetr_comm::group::credentials(key, "node").trusting_network(trusts_network)
}

/// What a job is known by. No one can guess it.
pub type JobId = [u8; 16];

/// The first message to a node. It answers with a `Result<_, String>`.
#[derive(Serialize, Deserialize)]
pub enum Hello {
    /// The answer is a [`Survey`].
    Survey,
    /// Makes it this rank of a job, in which each rank is on one of `nodes`. The connection goes on
    /// to the job's coordinator.
    Join { job: JobId, rank: usize, nodes: Vec<String> },
    /// The connection goes on to that rank.
    Call { job: JobId, rank: usize },
    /// Both ends send heartbeats from now on, often enough for this timeout.
    Watch(Duration),
}

/// Says `hello` to the node at `address`, which may be silent for `timeout` before it has proved
/// itself.
pub fn greet<T: DeserializeOwned>(
    address: &str,
    credentials: &Credentials,
    hello: &Hello,
    timeout: Duration,
) -> Result<(Channel, T), Error> {
    let address =
        rendezvous_address(address, None).map_err(|error| Error::Setting(error.to_string()))?;
    let mut channel = connect(address, credentials, timeout).map_err(in_terms_of_keys)?;
    channel.set_timeout(Some(ANSWER_TIMEOUT));
    channel.send(hello, &[])?;
    let answer = channel.receive::<Result<T, String>>()?.map_err(Error::Setting)?;
    channel.set_timeout(None);
    Ok((channel, answer))
}

pub fn in_terms_of_keys(error: Error) -> Error {
    match error {
        Error::WrongSecret => Error::Setting(format!("the two ends have different keys in {KEY}")),
        error => error,
    }
}

/// What a node offers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// It changes whenever the node starts.
    pub instance: u64,
    /// What its machine calls itself.
    pub host: String,
    /// A description of its processor.
    pub cpu: String,
    /// The threads that its CPU devices share.
    pub threads: usize,
    /// The bytes that those may still take.
    pub memory: u64,
    /// Its accelerators, each kind in the order of their numbers.
    pub gpus: Vec<Accelerator>,
    /// Whether it agrees to do without encryption.
    pub trusts_network: bool,
}

/// One of a node's GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Accelerator {
    /// What its node calls it.
    pub device: Device,
    /// A line about it.
    pub description: String,
    /// Whether it is used without being named.
    pub is_offered: bool,
}

/// All that a client can ask of a child on a node. None of it names a file.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// The program comes without its constants.
    Load {
        id: u64,
        program: Program,
        stale: Vec<u64>,
        constants: Vec<Content>,
    },
    /// The bodies are the inputs.
    Run {
        ids: Vec<u64>,
        is_timed: bool,
    },
    Read(VariableSlot),
    Write(VariableSlot, Content),
    Memory,
}

/// Bytes that are either a body of the message or in the node's cache.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Content {
    pub bytes: usize,
    /// If they are worth keeping.
    pub hash: Option<Hash>,
    pub is_sent: bool,
}

impl Order {
    pub fn contents(&mut self) -> &mut [Content] {
        match self {
            Self::Load { constants, .. } => constants,
            Self::Write(_, content) => slice::from_mut(content),
            _ => &mut [],
        }
    }
}

/// An order with its bodies. It travels as the order alone would, and none ends the job.
#[derive(Serialize, Deserialize)]
pub struct Parcel<'a>(pub Option<Order>, #[serde(skip)] pub Vec<Cow<'a, [u8]>>);

impl<'a> Message<'a> for Parcel<'a> {
    fn take_bodies(&mut self) -> Vec<Cow<'a, [u8]>> {
        std::mem::take(&mut self.1)
    }
}
