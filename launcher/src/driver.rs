//! Driving children that are other processes.
//!
//! The driver is the coordinator of the job, and has one more channel to each child, for requests.
//! On that it sends a `Setup` and then messages, each of which the child answers with an `Outcome`.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hetr_comm::channel::{self, Channel, Sender};
use hetr_comm::group::{Coordinator, DIED};
use hetr_comm::{AbortSignal, poll};
use hetr_graph::Device;

use crate::child::{Cause, Fault, Outcome};
use crate::wire::{self, Message};
use crate::{LaunchError, Reply};

/// How long a child lasts after the job has failed, to say what it was doing.
pub const REPORT_GRACE: Duration = Duration::from_millis(300);

pub struct Driver {
    /// By rank.
    pub devices: Vec<Device>,
    senders: Vec<Sender>,
    outcomes: mpsc::Receiver<(usize, Result<Outcome, channel::Error>)>,
    /// What each rank has answered, and no call has taken yet.
    replies: Vec<VecDeque<Reply>>,
    coordinator: Coordinator,
}

impl Driver {
    /// For a job whose members have all come. `call` makes the channel to a rank.
    pub fn connect(
        devices: Vec<Device>,
        coordinator: Coordinator,
        mut call: impl FnMut(&Coordinator, usize) -> Result<Channel, channel::Error>,
    ) -> Result<Self, LaunchError> {
        let (arrivals, outcomes) = mpsc::channel();
        let replies = devices.iter().map(|_| VecDeque::new()).collect();
        let mut driver = Self { devices, senders: Vec::new(), outcomes, replies, coordinator };
        for rank in 0..driver.devices.len() {
            let connected = call(&driver.coordinator, rank).and_then(|channel| {
                let (mut channel, arrivals) = (wire::prepare(channel), arrivals.clone());
                driver.senders.push(channel.sender().clone());
                let forward = move || {
                    loop {
                        let outcome = Outcome::receive(&mut channel);
                        let is_last = outcome.is_err();
                        if arrivals.send((rank, outcome)).is_err() || is_last {
                            break;
                        }
                    }
                };
                Ok(thread::Builder::new().spawn(forward)?)
            });
            if let Err(error) = connected {
                return Err(driver.fail(
                    rank,
                    format!("the driver cannot reach it: {error}"),
                    None,
                ));
            }
        }
        Ok(driver)
    }

    /// The replies to `messages`, in their order.
    pub fn ask<'a>(
        &mut self,
        messages: Vec<(usize, impl Message<'a>)>,
    ) -> Result<Vec<Reply>, LaunchError> {
        let ranks = Vec::from_iter(messages.iter().map(|(rank, _)| *rank));
        self.send(messages)?;
        self.receive(&ranks)
    }

    pub fn send<'a>(
        &mut self,
        messages: Vec<(usize, impl Message<'a>)>,
    ) -> Result<(), LaunchError> {
        for (rank, message) in messages {
            if message.send(&self.senders[rank]).is_err() {
                return Err(self.fail(rank, DIED.into(), None));
            }
        }
        Ok(())
    }

    /// The next reply of each of these ranks.
    pub fn receive(&mut self, ranks: &[usize]) -> Result<Vec<Reply>, LaunchError> {
        while ranks.iter().any(|&rank| self.replies[rank].is_empty()) {
            let arrived = poll(|| self.outcomes.try_recv().ok())
                .or_else(|| self.outcomes.recv_timeout(AbortSignal::PERIOD).ok());
            let (rank, cause, op) = match arrived {
                Some((rank, Ok(Ok(reply)))) => {
                    self.replies[rank].push_back(reply);
                    continue;
                }
                Some((rank, Ok(Err(Fault { cause: Cause::Own(cause), op })))) => (rank, cause, op),
                Some((rank, Ok(Err(Fault { cause: Cause::Peer(error), op })))) => {
                    (rank, error.to_string(), op)
                }
                Some((rank, Err(channel::Error::Closed))) => (rank, DIED.into(), None),
                Some((rank, Err(error))) => (rank, format!("its connection failed: {error}"), None),
                None if self.coordinator.failure().is_some() => (0, String::new(), None),
                None => continue,
            };
            return Err(self.fail(rank, cause, op));
        }
        Ok(ranks.iter().filter_map(|&rank| self.replies[rank].pop_front()).collect())
    }

    /// Ends the job. An earlier failure wins over this one.
    fn fail(&mut self, rank: usize, cause: String, op: Option<String>) -> LaunchError {
        let failure = self.coordinator.fail(Some(rank), cause);
        let mut late_outcomes =
            std::iter::from_fn(|| self.outcomes.recv_timeout(REPORT_GRACE).ok());
        let op = op.or_else(|| late_outcomes.find_map(|(_, outcome)| outcome.ok()?.err()?.op));
        LaunchError::of(failure, &self.devices, op)
    }

    /// Sends each child its `last` message, which it does not answer.
    pub fn dismiss<'a, M: Message<'a>>(&self, last: impl Fn() -> M) {
        self.senders.iter().for_each(|sender| _ = last().send(sender));
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // A child closes its channel only when it has given back its memory.
        while self.outcomes.recv_timeout(2 * REPORT_GRACE).is_ok() {}
        self.senders.iter().for_each(Sender::close);
    }
}
