//! What a child is asked, and what it answers.

use std::borrow::Cow;
use std::sync::Arc;

use hetr_backends::Loan;
use hetr_comm::Failure;
use hetr_comm::group::Member;
use hetr_graph::Device;
use hetr_graph::program::{BadIndex, Program, VariableSlot};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::files;

/// What a child needs to know besides its rank.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The device of each rank.
    pub devices: Vec<Device>,
    /// Whether each rank is on this host.
    pub is_near: Vec<bool>,
    pub threads: usize,
    /// Which of its host's accelerators it is, if its name does not say.
    pub ordinal: Option<u32>,
    pub tf32: bool,
    /// Whether all children are in one process.
    pub shares_process: bool,
    pub trusts_network: bool,
}

/// Says whether the caller wants a call to stop. Any device's thread may ask, before each kernel.
#[derive(Clone)]
pub struct Interrupt(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl std::fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Interrupt")
    }
}

/// The most programs that one request runs.
pub const MAX_CALLS: usize = 16;

/// What the driver asks of a child.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Request<'a> {
    /// Prepares a program, after freeing the programs `stale`.
    Load { id: u64, program: Program, stale: Vec<u64> },
    /// Runs programs in turn, so that a stage of a pipeline goes on to the next while later stages
    /// work. The reply is their results, laid end to end, and then the [`Timings`](super::Timings) if
    /// it is timed. A child in this process reads the inputs where they are, and replies in `buffer`.
    Run {
        /// At most [`MAX_CALLS`].
        ids: Vec<u64>,
        inputs: Vec<Cow<'a, [u8]>>,
        is_timed: bool,
        #[serde(skip)]
        buffer: Vec<u8>,
        /// It counts until the commit, so the plan must have one or write no variable.
        #[serde(skip)]
        interrupt: Option<Interrupt>,
    },
    /// The reply is this device's shard of a variable.
    Read(VariableSlot),
    /// The reply is the bytes that plans may use, as a u64, or nothing if it shares the host's.
    Memory,
    /// Replaces that shard.
    Write(VariableSlot, ByteBuf),
    /// Moves its shards to or from a file. The reply is one [`files::Digest`] for each.
    File(files::Request),
    /// Starts or ends a loan, to a child in this process. The reply is 1 if it has taken one.
    #[serde(skip)]
    Lend(VariableSlot, Option<Loan>),
}

/// Why a child did not do as asked. Nothing has changed, and the job goes on.
#[derive(Debug, Serialize, Deserialize)]
pub enum Refusal {
    /// It met an index out of range.
    BadIndex(BadIndex),
    /// Another device did.
    Stopped,
    /// It was interrupted.
    Interrupted,
    /// Its back end could not, as when memory ran out.
    Backend(String),
    /// A file could not be read or written.
    File(String),
    /// Its node's cache lacks what the request only named.
    NotCached,
}

impl From<hetr_backends::Error> for Refusal {
    fn from(error: hetr_backends::Error) -> Self {
        Self::Backend(error.to_string())
    }
}

/// What a child answers.
pub type Reply = Result<ByteBuf, Refusal>;

/// Why a child cannot go on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub cause: Cause,
    /// What it was doing.
    pub op: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Cause {
    Own(String),
    /// Another child failed first.
    Peer(hetr_comm::Error),
}

impl Fault {
    pub fn own(cause: impl ToString) -> Self {
        Self { cause: Cause::Own(cause.to_string()), op: None }
    }

    /// Ends the job of `member` for it. Returns the job's first failure.
    pub fn report(&self, member: &Member) -> Failure {
        match &self.cause {
            Cause::Own(cause) => member.abort(member.rank(), cause.clone()),
            Cause::Peer(error) => member.abort_on(error),
        }
    }
}

impl From<hetr_comm::Error> for Fault {
    fn from(error: hetr_comm::Error) -> Self {
        match error {
            hetr_comm::Error::Size { .. } => Self::own(error),
            error => Self { cause: Cause::Peer(error), op: None },
        }
    }
}

impl From<hetr_backends::Error> for Fault {
    fn from(error: hetr_backends::Error) -> Self {
        Self::own(error)
    }
}

/// A reply, or the end of the job.
pub type Outcome = Result<Reply, Fault>;
