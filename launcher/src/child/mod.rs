//! The executor: one device's back end, its programs and its end of the job's transport.

mod action;
mod comm_thread;
mod mapping;
mod messages;
mod peers;
mod run;
mod timings;

use std::borrow::Cow;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use hetr_backends::{Access, Client, Peers, Settings};
use hetr_comm::{Communicator, Transport};
use hetr_graph::Device;
use hetr_graph::program::{Program, VariableSlot};
use serde_bytes::ByteBuf;

use self::action::{Action, Kind};
use self::comm_thread::CommThread;
use self::mapping::Mapping;
pub use self::messages::{
    Cause, Fault, Interrupt, MAX_CALLS, Outcome, Refusal, Reply, Request, Setup,
};
use self::peers::Kin;
use self::run::Run;
use self::timings::Record;
pub use self::timings::{CommStep, Timings};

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
