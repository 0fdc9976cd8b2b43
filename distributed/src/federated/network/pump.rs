//! The one thread that serves all the connections of a network.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_comm::net::{Error, Listener};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Volume;
use super::connection::{Connection, Greeting, Heard, Incoming, Terms};
use super::stream::Stream;
use crate::federated::{after, until};

/// How often the listener looks whether the network has closed.
const TICK: Duration = Duration::from_millis(25);
const MAX_SLEEP: Duration = Duration::from_secs(60);

/// A frame from a rank, or why its connection ended.
pub type Arrival = (usize, Result<Incoming, Error>);

pub struct State {
    pub terms: Terms,
    /// Those that have greeted, by rank.
    pub connections: BTreeMap<usize, Connection>,
    newcomers: Vec<Connection>,
    pub inbox: VecDeque<Arrival>,
    pub sent: Volume,
    pub received: Volume,
}

pub struct Pump {
    state: Mutex<State>,
    changed: Condvar,
    /// A byte into the first wakes the thread, which polls the second.
    bell: (UnixStream, UnixStream),
}

impl Pump {
    pub fn new(own: Greeting, limit: u64) -> io::Result<Self> {
        let bell = UnixStream::pair()?;
        bell.0.set_nonblocking(true).and(bell.1.set_nonblocking(true))?;
        let state = State {
            terms: Terms { own, limit, memory: Default::default(), is_closing: false },
            connections: BTreeMap::new(),
            newcomers: Vec::new(),
            inbox: VecDeque::new(),
            sent: Volume::default(),
            received: Volume::default(),
        };
        Ok(Self { state: Mutex::new(state), changed: Condvar::new(), bell })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn wake(&self) {
        // If it is full, it is ringing already.
        _ = (&self.bell.0).write(&[0]);
    }

    /// Tries `attempt` after every change, until it gives something or `deadline` has passed.
    pub fn wait<T>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.state();
        loop {
            let (found, left) = (attempt(&mut state), until(deadline));
            if found.is_some() || left.is_zero() {
                return found;
            }
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Takes in those who prove the secret, until the network closes.
    pub fn admit(&self, listener: &Listener<Stream>) {
        let own = self.state().terms.own;
        while !self.state().terms.is_closing {
            let Some(arrival) = listener.accept(TICK) else { continue };
            match arrival.stream.and_then(|stream| Ok(Connection::new(stream, own, None)?)) {
                Ok(connection) => self.state().newcomers.push(connection),
                Err(error) => hetr_comm::warn!("refused {}: {error}", arrival.from),
            }
            self.wake();
        }
    }

    /// Once the network closes, it goes on until the other ends have too, or for the timeout.
    pub fn run(&self) {
        let (mut scratch, mut end) = (vec![0; 1 << 16], None);
        loop {
            let mut state = self.state();
            state.advance(&mut scratch);
            self.changed.notify_all();
            if state.terms.is_closing {
                let end = *end.get_or_insert(after(state.terms.own.timeout));
                if state.connections.is_empty() || until(end).is_zero() {
                    for (rank, _) in state.connections.iter().filter(|it| it.1.has_unsent()) {
                        hetr_comm::warn!("closed before rank {rank} had taken all that was sent");
                    }
                    return;
                }
            }
            // Often enough for heartbeats, which are due each quarter of the other end's timeout.
            let (mut sockets, mut wait) = (Vec::new(), MAX_SLEEP.min(state.terms.own.timeout / 8));
            for connection in state.all() {
                let (socket, flags) = connection.interest();
                wait = match connection.peer {
                    _ if flags.intersects(connection.ready) => Duration::ZERO,
                    Some(peer) => wait.min(peer.timeout / 8),
                    None => wait,
                };
                // A socket that has hung up would end every poll at once.
                sockets.extend((!flags.is_empty()).then_some((socket, flags)));
            }
            drop(state);

            let sources = sockets.iter().map(|(socket, flags)| PollFd::new(socket, *flags));
            let bell = PollFd::new(&self.bell.1, PollFlags::IN);
            let mut sources = Vec::from_iter(sources.chain([bell]));
            _ = poll(&mut sources, Timespec::try_from(wait).ok().as_ref());
            _ = (&self.bell.1).read(&mut scratch);
            let stirred = sockets.iter().zip(&sources).filter(|(_, it)| !it.revents().is_empty());
            let mut stirred = Vec::from_iter(stirred.map(|(it, _)| Arc::as_ptr(&it.0)));
            stirred.sort();
            for connection in self.state().all() {
                if stirred.binary_search(&Arc::as_ptr(&connection.interest().0)).is_ok() {
                    connection.ready = PollFlags::IN | PollFlags::OUT;
                }
            }
        }
    }
}

impl State {
    fn all(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.connections.values_mut().chain(&mut self.newcomers)
    }

    fn advance(&mut self, scratch: &mut [u8]) {
        let Self { terms, connections, newcomers, inbox, .. } = self;
        if terms.is_closing {
            inbox.clear();
        }
        connections.retain(|&rank, connection| match connection.advance(terms, scratch) {
            Ok(Some(Heard::Frame(frame))) => {
                inbox.push_back((rank, Ok(frame)));
                true
            }
            Ok(_) => true,
            Err(error) => {
                if error != Error::Closed {
                    hetr_comm::warn!("dropped rank {rank}: {error}");
                }
                inbox.push_back((rank, Err(error)));
                false
            }
        });
        for mut connection in std::mem::take(newcomers) {
            match (connection.advance(terms, scratch), connection.peer) {
                (Err(error), _) => hetr_comm::warn!("refused a caller: {error}"),
                (Ok(_), None) => newcomers.push(connection),
                // A rank may know before this one does that its connection broke.
                (Ok(_), Some(Greeting { rank, .. })) => {
                    if connections.insert(rank, connection).is_some() {
                        hetr_comm::warn!("rank {rank} has connected again, or two claim that rank");
                        inbox.push_back((rank, Err(Error::Closed)));
                    }
                }
            }
        }
    }
}
