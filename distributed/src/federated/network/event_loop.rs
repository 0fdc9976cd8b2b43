//! The one thread that serves all the connections of a network.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hetr_comm::channel::Error;
use hetr_comm::clock::Instant;
use hetr_comm::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Volume;
use super::connection::{Connection, Context, Incoming};
use crate::federated::LOG;

const MAX_SLEEP: Duration = Duration::from_secs(60);

pub struct State {
    pub context: Context,
    /// By rank.
    pub connections: BTreeMap<usize, Connection>,
    /// Each package with its sender, or why a rank's connection has ended.
    pub inbox: VecDeque<(usize, Result<Incoming, Error>)>,
    pub sent: Volume,
    pub received: Volume,
}

pub struct EventLoop {
    state: Mutex<State>,
    changed: Condvar,
    /// A byte into the first wakes the thread, which polls the second.
    waker: (UnixStream, UnixStream),
}

impl EventLoop {
    pub fn new(limit: u64) -> io::Result<Self> {
        let waker = UnixStream::pair()?;
        waker.0.set_nonblocking(true).and(waker.1.set_nonblocking(true))?;
        let (memory, connections, inbox, sent, received) = Default::default();
        let context = Context { limit, memory, is_closing: false, scratch: vec![0; 1 << 16] };
        let state = Mutex::new(State { context, connections, inbox, sent, received });
        Ok(Self { state, changed: Condvar::new(), waker })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn wake(&self) {
        // If it is full, the thread will wake anyway.
        _ = (&self.waker.0).write(&[0]);
    }

    /// Tries `attempt` after every change, until it gives something or `deadline` has passed.
    pub fn wait<T>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.state();
        loop {
            let (found, left) = (attempt(&mut state), deadline.remaining());
            if found.is_some() || left.is_zero() {
                return found;
            }
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Once the network closes, it goes on until the other ends have too, or for the `timeout`.
    pub fn run(&self, timeout: Duration) {
        let (mut end, mut next_check) = (None, Instant::now());
        loop {
            let mut state = self.state();
            // A channel finds that its peer is silent only when it is read.
            if next_check.remaining().is_zero() || state.context.is_closing && end.is_none() {
                state.connections.values_mut().for_each(|connection| connection.is_ready = true);
                next_check = Instant::after(MAX_SLEEP.min(timeout / 8));
            }
            state.advance();
            self.changed.notify_all();
            if state.context.is_closing {
                let end = end.get_or_insert(Instant::after(timeout));
                if state.connections.is_empty() || end.remaining().is_zero() {
                    for (rank, _) in state.connections.iter().filter(|(_, to)| to.has_unsent()) {
                        hetr_comm::warn!(target: LOG, "closed before rank {rank} had taken all that was sent");
                    }
                    return;
                }
            }
            let is_busy = state.connections.values().any(|connection| connection.is_ready);
            let interests = state.connections.iter().map(|(&rank, to)| (rank, to.interest()));
            // A socket that has hung up would end every poll at once.
            let interests = Vec::from_iter(interests.filter(|(_, (_, flags))| !flags.is_empty()));
            drop(state);

            let sources = interests.iter().map(|(_, (to, flags))| PollFd::new(to.socket(), *flags));
            let waker = PollFd::new(&self.waker.1, PollFlags::IN);
            let mut sources = Vec::from_iter(sources.chain([waker]));
            let sleep = if is_busy { Duration::ZERO } else { next_check.remaining() };
            _ = poll(&mut sources, Timespec::try_from(sleep).ok().as_ref());
            let State { context, connections, .. } = &mut *self.state();
            _ = (&self.waker.1).read(&mut context.scratch);
            for ((rank, _), source) in interests.iter().zip(&sources) {
                let has_event = !source.revents().is_empty();
                connections.entry(*rank).and_modify(|connection| connection.is_ready |= has_event);
            }
        }
    }
}

impl State {
    fn advance(&mut self) {
        let Self { context, connections, inbox, .. } = self;
        if context.is_closing {
            inbox.clear();
        }
        connections.retain(|&rank, connection| {
            let Some(arrival) = connection.advance(context).transpose() else { return true };
            if let Some(error) = arrival.as_ref().err().filter(|&error| *error != Error::Closed) {
                hetr_comm::warn!(target: LOG, "dropped rank {rank}: {error}");
            }
            let is_open = arrival.is_ok();
            inbox.push_back((rank, arrival));
            is_open
        });
    }
}
