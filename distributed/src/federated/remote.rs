//! The two ends of rounds across a network.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
use hetr_train::data::Arrays;

use super::network::Package;
use super::protocol::{Exit, Join, Message, Task, Upload};
use super::round_tracker::{Event, Pool};
use super::{FederationError, LOG, Network};

/// How long a process listens to the server before it looks after its trainers.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A connection that breaks this often in this time would only use up the rounds.
const FLAPPING: (usize, Duration) = (4, Duration::from_secs(2));

/// The clients of the other ranks, as rank 0 sees them.
pub struct Remote<'n> {
    network: &'n Network,
    /// Those that may join.
    clients: Range<usize>,
    by_rank: BTreeMap<usize, Range<usize>>,
    /// The network's own limit on packages.
    limit: u64,
}

impl<'n> Remote<'n> {
    pub fn new(network: &'n Network, clients: Range<usize>) -> Result<Self> {
        if network.rank() != 0 {
            return Err(Error::Setting(format!("rank 0 serves, not rank {}", network.rank())));
        }
        let limit = network.replace_limit(|limit| limit);
        Ok(Self { network, clients, by_rank: BTreeMap::new(), limit })
    }

    /// Tells all that training is over.
    pub fn end_training(&self) -> Result<()> {
        let peers = self.network.peers();
        peers.into_iter().try_for_each(|rank| Exit(None).post(self.network, rank, None, None))
    }

    fn read(&mut self, rank: usize, package: Package) -> Result<Event, String> {
        if package.code != Join::CODE {
            let (upload, content) = Upload::open(package)?;
            let own = self.by_rank.get(&rank).ok_or("it has not joined")?;
            return match upload
                .clients
                .iter()
                .chain(&upload.missing)
                .find(|client| !own.contains(client))
            {
                Some(client) => Err(format!("client {client} is not one of its own")),
                None => Ok(Event::Upload(upload, content)),
            };
        }
        let (Join(new), _) = Join::open(package)?;
        let overlaps = |old: &Range<usize>| old.start < new.end && new.start < old.end;
        let problem =
            match self.by_rank.iter().find(|joined| *joined.0 != rank && overlaps(joined.1)) {
                Some((other, old)) => format!("clients {new:?} overlap {old:?} of rank {other}"),
                None if new.is_empty()
                    || new.start < self.clients.start
                    || new.end > self.clients.end =>
                {
                    format!("clients {new:?} are not among {:?}", self.clients)
                }
                None => {
                    tracing::info!(target: LOG, "rank {rank} has joined with clients {new:?}");
                    self.by_rank.insert(rank, new);
                    return Ok(Event::Joined);
                }
            };
        _ = Exit(Some(problem.clone())).post(self.network, rank, None, None);
        Err(problem)
    }
}

impl Pool for Remote<'_> {
    fn present(&self) -> Vec<Range<usize>> {
        self.by_rank.values().cloned().collect()
    }

    fn assign(&mut self, task: &Task, model: &Arc<Arrays>) -> Result<()> {
        self.network
            .replace_limit(|_| self.limit.min(task.encoding.limit(model, self.clients.len())));
        let mut share = task.clone();
        for (&rank, own) in &self.by_rank {
            share.clients =
                task.clients.iter().copied().filter(|client| own.contains(client)).collect();
            if !share.clients.is_empty() {
                share.post(self.network, rank, Some(model.clone()), Some(task.due()))?;
            }
        }
        Ok(())
    }

    fn next(&mut self, deadline: Instant) -> Result<Option<Event>> {
        let event = match self.network.next(None, deadline, true) {
            Ok(None) => return Ok(None),
            Ok(Some((rank, package))) => self
                .read(rank, package)
                .map_err(|problem| errors::federation_malformed(rank, problem)),
            Err(error @ FederationError::Gone { rank, .. }) => {
                tracing::info!(target: LOG, "{error}");
                Ok(Event::Left(self.by_rank.remove(&rank).unwrap_or_default()))
            }
            Err(error) => Err(error),
        };
        Ok(Some(
            event
                .inspect_err(|error| hetr_comm::warn!(target: LOG, "{error}"))
                .unwrap_or(Event::Garbled),
        ))
    }
}

impl Drop for Remote<'_> {
    fn drop(&mut self) {
        self.network.replace_limit(|_| self.limit);
    }
}

/// The server, as a process of clients sees it.
pub struct Upstream<'n> {
    network: &'n Network,
    clients: Range<usize>,
    /// When the connection last broke, as far back as [`FLAPPING`] looks.
    breaks: Mutex<Vec<Instant>>,
}

pub enum Command {
    Train(Task, Arc<Arrays>),
    /// The connection is a new one, and the tasks of the old are void.
    Forget,
    Wait,
    Exit,
}

impl<'n> Upstream<'n> {
    pub fn join(network: &'n Network, clients: Range<usize>) -> Result<Self> {
        if network.rank() == 0 {
            return Err(Error::Setting("rank 0 is the server, and cannot join it".into()));
        }
        Join(clients.clone()).post(network, 0, None, None)?;
        Ok(Self { network, clients, breaks: Mutex::default() })
    }

    /// It connects again if it must. Heartbeats tell whether a silent server is still there.
    pub fn next(&self) -> Result<Command> {
        let malformed = |problem| errors::federation_malformed(0, problem);
        let package = match self.network.next(Some(0), Instant::after(POLL_INTERVAL), true) {
            Ok(Some((_, package))) => package,
            Ok(None) => return Ok(Command::Wait),
            Err(FederationError::Gone { rank, cause, .. }) => {
                let mut breaks = lock(&self.breaks);
                breaks.retain(|moment| moment.elapsed() < FLAPPING.1);
                breaks.push(Instant::now());
                if breaks.len() == FLAPPING.0 {
                    let own = self.network.rank();
                    let cause =
                        format!("{cause}, again and again; is another process rank {own} too?");
                    return Err(errors::federation_gone(rank, cause).into());
                }
                hetr_comm::warn!(target: LOG, "rank {rank} is gone: {cause}; connecting again");
                self.network.reconnect()?;
                return Self::join(self.network, self.clients.clone()).map(|_| Command::Forget);
            }
            Err(error) => return Err(error.into()),
        };
        if package.code == Exit::CODE {
            let (Exit(reason), _) = Exit::open(package).map_err(malformed)?;
            return reason
                .map_or(Ok(Command::Exit), |reason| Err(FederationError::Refused(reason).into()));
        }
        let (task, model) = Task::open(package).map_err(malformed)?;
        match task.clients.iter().find(|client| !self.clients.contains(client)) {
            Some(client) => Err(malformed(format!("client {client} is not here")).into()),
            None => Ok(Command::Train(task, model.into())),
        }
    }

    pub fn upload(&self, upload: &Upload, content: Arrays) -> Result<()> {
        // A thousand clients must not queue a thousand models for a slow link.
        self.network.await_room(0);
        upload.post(self.network, 0, Some(content.into()), None)
    }
}
