//! Carrying out a client's orders on a node. Tensors go straight between the connection and their
//! variables, and all other room for them counts towards the node's memory limit.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use hetr_backends::Access;
use hetr_backends::quota::Reservation;
use hetr_comm::channel::{Channel, Error};
use hetr_comm::group::Member;
use hetr_comm::{Failure, Link};
use hetr_graph::program::Program;

use super::cache::Cache;
use super::protocol::{Content, Order};
use crate::child::{Child, MAX_CALLS, Outcome};
use crate::wire::{Message, send_reply};
use crate::{Interrupt, Refusal, Request};

/// The longest program, without its constants.
const MAX_PROGRAM_BYTES: u64 = 256 << 20;

pub struct Executor<'a> {
    child: Child<Link>,
    member: &'a Member,
    source: Source<'a>,
    /// For the inputs and results of any program that is loaded.
    in_transit: Reservation,
    /// The room for those, which is kept from call to call.
    inputs: Vec<u8>,
    reply: Vec<u8>,
}

/// Where the [`Content`]s of a job come from.
#[derive(Clone, Copy)]
struct Source<'a> {
    cache: Option<&'a Cache>,
    job_start: SystemTime,
}

impl Source<'_> {
    /// Returns whether `room` has been filled.
    fn fill(self, channel: &mut Channel, content: Content, room: &mut [u8]) -> Result<bool, Error> {
        let cached = self.cache.zip(content.hash);
        if !content.is_sent {
            return Ok(cached.is_some_and(|(cache, hash)| cache.read(&hash, room)));
        }
        channel.read_into(room)?;
        cached.into_iter().for_each(|(cache, hash)| cache.write(&hash, room, self.job_start));
        Ok(true)
    }
}

fn total(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.fold(0, usize::saturating_add)
}

impl<'a> Executor<'a> {
    pub fn new(child: Child<Link>, member: &'a Member, cache: Option<&'a Cache>) -> Self {
        let source = Source { cache, job_start: SystemTime::now() };
        let (in_transit, inputs, reply) = Default::default();
        Self { child, member, source, in_transit, inputs, reply }
    }

    /// Answers the setup, and then each order until the last.
    pub fn run(mut self, channel: &mut Channel) -> Result<(), Failure> {
        let member = self.member;
        let own = |error: Error| member.abort(member.rank(), error.to_string());
        let mut answer: Option<Outcome> = Some(Ok(Ok(Default::default())));
        channel.set_limit(u64::MAX);
        // Where the system refuses, the connection works all the same.
        _ = channel.hold_open();
        loop {
            if let Some(outcome) = answer {
                // The coordinator hears first, so that the driver names no child that only waited.
                let failure = outcome.as_ref().err().map(|fault| fault.report(member));
                channel.discard().and_then(|()| outcome.send(channel.sender())).map_err(own)?;
                failure.map_or(Ok(()), Err)?;
            }
            let (order, lengths) = channel.receive_within(MAX_PROGRAM_BYTES).map_err(own)?;
            let Some(order) = order else { return Ok(()) };
            answer = self.carry_out(channel, order, lengths).map_err(own)?;
        }
    }

    /// Returns the answer, unless it has been sent. `lengths` are those of the order's bodies.
    fn carry_out(
        &mut self,
        channel: &mut Channel,
        order: Order,
        lengths: Vec<u64>,
    ) -> Result<Option<Outcome>, Error> {
        Ok(Some(match order {
            Order::Load { id, mut program, stale, constants } => {
                match self.complete(channel, &mut program, &constants)? {
                    Ok(_constants) => self.child.handle(Request::Load { id, program, stale }),
                    Err(refusal) => Ok(Err(refusal)),
                }
            }
            Order::Run { ids, is_timed } => match self.compute(channel, ids, is_timed, &lengths)? {
                Ok(Ok(reply)) => {
                    self.reply = reply.into_vec();
                    return send_reply(channel.sender(), &self.reply).map(|()| None);
                }
                Ok(Err(Refusal::Interrupted)) => Err(hetr_comm::Error::Aborted.into()),
                outcome => outcome,
            },
            Order::Read(slot) => {
                let mut sent = Ok(());
                let mut send = |bytes: &mut [u8]| sent = send_reply(channel.sender(), bytes);
                match self.child.variable(&slot, Access::Read, &mut send) {
                    Ok(()) => return sent.map(|()| None),
                    Err(refusal) => Ok(Err(refusal)),
                }
            }
            Order::Write(slot, content) => {
                let (source, mut is_filled) = (self.source, Ok(true));
                let mut fill = |room: &mut [u8]| is_filled = source.fill(channel, content, room);
                let written = self.child.variable(&slot, Access::Replace, &mut fill);
                Ok(if is_filled? {
                    written.map(|()| Default::default())
                } else {
                    Err(Refusal::NotCached)
                })
            }
            Order::Memory => self.child.handle(Request::Memory),
        }))
    }

    /// Runs a program on the inputs that follow, which have these `lengths`.
    fn compute(
        &mut self,
        channel: &mut Channel,
        ids: Vec<u64>,
        is_timed: bool,
        lengths: &[u64],
    ) -> Result<Outcome, Error> {
        let (len, limit) =
            (total(lengths.iter().map(|&len| len as usize)), self.in_transit.bytes());
        // There is room for the inputs of one call, and those of more must find their own.
        let fits = ids.len() <= MAX_CALLS && len <= limit.saturating_mul(ids.len());
        let extra = Reservation::new(len.saturating_sub(limit), 0).ok().filter(|_| fits);
        if extra.is_none() {
            return Err(Error::TooLarge { len: len as u64, limit: limit as u64 });
        }
        self.inputs.resize(len, 0);
        channel.read_into(&mut self.inputs)?;
        let mut rest = &self.inputs[..];
        let inputs = lengths
            .iter()
            .filter_map(|&len| rest.split_off(..len as usize))
            .map(Into::into)
            .collect();
        // A server would exit, but a node must get its cores back.
        let signal = self.member.abort_signal().clone();
        let interrupt = Some(Interrupt(Arc::new(move || signal.failure().is_some())));
        let buffer = std::mem::take(&mut self.reply);
        let outcome = self.child.handle(Request::Run { ids, inputs, is_timed, buffer, interrupt });
        self.inputs.truncate(limit);
        self.inputs.shrink_to(limit);
        Ok(outcome)
    }

    /// Gives `program` its constants, and reserves room for its calls. Returns the reservation for
    /// this copy of the constants.
    fn complete(
        &mut self,
        channel: &mut Channel,
        program: &mut Program,
        constants: &[Content],
    ) -> Result<Result<Reservation, Refusal>, Error> {
        let in_transit = total(program.inputs.iter().chain(&program.results).map(Range::len));
        let mut reserve = || {
            if in_transit > self.in_transit.bytes() {
                self.in_transit = Reservation::new(in_transit, self.in_transit.bytes())?;
            }
            Reservation::new(total(constants.iter().map(|content| content.bytes)), 0)
        };
        let reservation = match reserve() {
            Ok(reservation) => reservation,
            Err(error) => return Ok(Err(error.into())),
        };
        program.constants.clear();
        for &content in constants {
            let mut room = vec![0; content.bytes];
            if !self.source.fill(channel, content, &mut room)? {
                return Ok(Err(Refusal::NotCached));
            }
            program.constants.push(room.into());
        }
        Ok(Ok(reservation))
    }
}
