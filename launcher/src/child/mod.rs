//! The executor: one device's back end, its programs and its end of the job's transport.

mod action;
mod comm_thread;
mod mapping;
mod peers;
mod run;
mod timings;

use std::borrow::Cow;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use hetr_backends::{Access, Client, Loan, Peers, Settings};
use hetr_comm::group::Member;
use hetr_comm::{Communicator, Failure, Transport};
use hetr_graph::Device;
use hetr_graph::program::{BadIndex, Program, VariableSlot};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use self::action::{Action, Kind};
use self::comm_thread::CommThread;
use self::mapping::Mapping;
use self::peers::Kin;
use self::run::Run;
use self::timings::Record;
pub use self::timings::{CommStep, Timings};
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
    /// work. The reply is their results, laid end to end, and then the [`Timings`] if it is timed. A
    /// child in this process reads the inputs where they are, and replies in `buffer`.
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

struct Loaded {
    actions: Arc<[Action]>,
    overlaps: bool,
    /// How many it has.
    inputs: usize,
}

pub struct Child<T> {
    /// It is dropped before the back end, whose arena it may be using.
    comm: CommThread<T>,
    /// A GPU that cannot be opened refuses every request, and the other devices still work.
    backend: Result<Box<dyn Client>, String>,
    /// They are dropped after the back end, which has been lent parts of them.
    mappings: Vec<Mapping>,
    ranks: HashMap<Device, usize>,
    programs: HashMap<u64, Loaded>,
    /// How far the present call has come.
    position: Option<Position>,
    /// After a fault a transfer may still be under way, so nothing more is done.
    fault: Option<Fault>,
}

#[derive(Clone, Copy)]
struct Position {
    program: u64,
    /// The action that it is in, or whose preceding kernels it runs.
    action: usize,
    computes: bool,
}

impl<T: Transport + Send + 'static> Child<T> {
    /// The children of a job open at the same time, since accelerators wait for each other.
    pub fn open(setup: Setup, transport: T) -> Result<Self, String> {
        let Setup { threads, ordinal, tf32, shares_process, .. } = setup;
        let warn = Some((|message| hetr_comm::warn!("{message}")) as fn(&str));
        let settings = Settings { threads, ordinal, tf32, shares_process, warn };
        let mut communicator = Communicator::new(transport);
        let device = &setup.devices[communicator.rank()];
        let mut kin = Kin::of(&mut communicator, &setup);
        let backend =
            hetr_backends::open(device, settings, kin.as_mut().map(|kin| kin as &mut dyn Peers));
        let backend = match backend.map_err(|error| error.to_string()) {
            Err(cause) if !device.is_accelerator() => return Err(cause),
            backend => backend,
        };
        Ok(Self {
            backend,
            comm: CommThread::new(communicator),
            mappings: Vec::new(),
            fault: None,
            ranks: setup.devices.into_iter().zip(0..).collect(),
            programs: HashMap::new(),
            position: None,
        })
    }

    /// A panic becomes a fault, so that the other children are not left waiting.
    pub fn handle(&mut self, request: Request) -> Outcome {
        self.fault.clone().map_or(Ok(()), Err)?;
        self.position = None;
        let outcome = guarded(|| match request {
            Request::Run { ids, inputs, is_timed, mut buffer, interrupt } => {
                let (mut inputs, mut done) = (&inputs[..], Ok(()));
                buffer.clear();
                // After a refusal too, since the others may not know of it.
                for id in ids {
                    let own = inputs.split_off(..self.programs[&id].inputs).unwrap_or_default();
                    done = done.and(self.run(id, own, is_timed, &mut buffer, interrupt.clone())?);
                }
                Ok(done.map(|()| buffer.into()))
            }
            Request::Load { id, program, stale } => Ok(self.load(id, &program, &stale)),
            Request::Read(slot) => Ok(self.read(&slot)),
            Request::Memory => Ok(self.backend().map(|client| {
                let bytes =
                    client.memory().into_iter().flat_map(|bytes| (bytes as u64).to_le_bytes());
                Vec::from_iter(bytes).into()
            })),
            Request::Write(slot, value) => Ok(self.write(&slot, &value)),
            Request::Lend(slot, loan) => Ok(self
                .backend()
                .and_then(|client| Ok(vec![u8::from(client.lend(&slot, loan)?)].into()))),
            Request::File(request) => Ok(self.use_file(&request)),
        });
        outcome.map_err(|Fault { cause, op }| {
            let op = op.or_else(|| self.op());
            self.fault.insert(Fault { cause, op }).clone()
        })
    }

    /// What the present call is doing.
    fn op(&self) -> Option<String> {
        let Position { program, action, computes } = self.position?;
        let actions = &self.programs.get(&program)?.actions;
        Some(match (actions.get(action), computes) {
            (Some(action), false) => action.label.clone(),
            (Some(action), true) => format!("the kernels before {}", action.label),
            (None, _) => format!("the kernels after {}", actions.last()?.label),
        })
    }

    fn backend(&mut self) -> Result<&mut dyn Client, Refusal> {
        match &mut self.backend {
            Ok(backend) => Ok(&mut **backend),
            Err(cause) => Err(Refusal::Backend(cause.clone())),
        }
    }

    /// Calls `work` once with the bytes of a variable.
    pub fn variable(
        &mut self,
        slot: &VariableSlot,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Refusal> {
        Ok(self.backend()?.variable(slot, access, work)?)
    }

    fn read(&mut self, slot: &VariableSlot) -> Reply {
        let mut value = ByteBuf::new();
        self.variable(slot, Access::Read, &mut |bytes| value.extend_from_slice(bytes))?;
        Ok(value)
    }

    fn write(&mut self, slot: &VariableSlot, value: &[u8]) -> Reply {
        self.variable(slot, Access::Replace, &mut |bytes| bytes.copy_from_slice(value))?;
        Ok(ByteBuf::new())
    }

    fn load(&mut self, id: u64, program: &Program, stale: &[u64]) -> Reply {
        for id in stale {
            self.backend()?.unload(*id);
            self.programs.remove(id);
        }
        let steps = self.backend()?.load(id, program)?;
        let actions = Action::all(program, steps, &self.ranks);
        let overlaps = actions.iter().any(|action| matches!(action.kind, Kind::Wait(_)));
        let inputs = program.inputs.len();
        self.programs.insert(id, Loaded { actions: actions.into(), overlaps, inputs });
        Ok(ByteBuf::new())
    }

    fn run(
        &mut self,
        id: u64,
        inputs: &[Cow<'_, [u8]>],
        is_timed: bool,
        reply: &mut Vec<u8>,
        interrupt: Option<Interrupt>,
    ) -> Result<Result<(), Refusal>, Fault> {
        let Self { backend, comm, programs, position, .. } = self;
        let (program, record) = (&programs[&id], is_timed.then(Record::new));
        let position = position.insert(Position { program: id, action: 0, computes: true });
        let backend = backend.as_mut().map_err(|cause| Fault::own(cause.clone()))?;
        if program.overlaps {
            comm.begin(is_timed)?;
        }
        let mut run = Run {
            program,
            comm,
            position,
            inputs,
            reply,
            record,
            goes_on: Ok(true),
            interrupt,
            was_interrupted: false,
        };
        let bad_index = backend.run(id, &mut run);
        let Run { reply, record, goes_on, was_interrupted, .. } = run;
        match (goes_on?, bad_index?) {
            _ if was_interrupted => return Ok(Err(Refusal::Interrupted)),
            (_, Some(bad_index)) => return Ok(Err(Refusal::BadIndex(bad_index))),
            (false, None) => return Ok(Err(Refusal::Stopped)),
            (true, None) => {}
        }
        if let Some(mut record) = record {
            record.transfers = comm.times();
            record.append(comm.communicator().rank(), &program.actions, reply);
        }
        Ok(Ok(()))
    }
}

/// Turns a panic of `work` into a fault.
fn guarded<R>(work: impl FnOnce() -> Result<R, Fault>) -> Result<R, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Fault::own(format!("it panicked: {}", message.unwrap_or("no message"))))
    })
}
