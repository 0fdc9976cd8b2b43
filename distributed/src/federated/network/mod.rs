//! Packages between rank 0 and the other ranks.

mod builder;
mod connection;
mod event_loop;
pub(super) mod package;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use builder::Hello;
pub use builder::NetworkBuilder;
use event_loop::{EventLoop, State};
use hetr_comm::channel::{Listener, Prefix};
use hetr_comm::clock::Instant;
use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
pub use package::Package;
pub(super) use package::{Outgoing, payload};

use super::{FederationError, LOG};

/// Bytes in one direction. The two ends of a connection count alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Volume {
    /// Those of the elements of arrays.
    pub payload: u64,
    /// Those of whole messages, with codes, names and shapes. Handshakes, heartbeats, TLS and TCP are
    /// left out.
    pub wire: u64,
}

impl Volume {
    fn add(&mut self, payload: u64, wire: u64) {
        (self.payload, self.wire) = (self.payload + payload, self.wire + wire);
    }
}

/// One rank of a star: rank 0 exchanges [`Package`]s with each of the others, in order.
///
/// Threads may share it. Dropping it waits, at most for its timeout, until what was sent has
/// arrived.
///
/// ```
/// use std::time::Duration;
///
/// use hetr::data::Arrays;
/// use hetr::federated::{Network, Package, Volume};
///
/// let (secret, wait) = ("at least 16 characters", Duration::from_secs(10));
/// let server = Network::builder("127.0.0.1:0", 2, 0, secret).connect()?;
/// let client = Network::builder(&server.address().to_string(), 2, 1, secret).connect()?;
///
/// let package = Package::new(7, Arrays::new().with("w", &[0.5f32, 1.5]));
/// client.send(0, &package)?;
/// assert_eq!(server.receive(None, wait)?, Some((1, package.clone())));
///
/// client.send_uncounted(0, &package)?;
/// server.receive_uncounted(Some(1), wait)?;
/// assert!(matches!(client.sent(), Volume { payload: 8, .. }));
/// assert_eq!(server.received(), client.sent());
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Network {
    settings: NetworkBuilder,
    address: SocketAddr,
    events: Arc<EventLoop>,
    listener: Option<Listener>,
    thread: Option<JoinHandle<()>>,
}

impl Network {
    /// Where rank 0 listens. It tells which port the system chose for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Queues `package` for rank `to`. It waits, at most for the timeout, until that rank is
    /// connected and less than 4 MiB are queued for it.
    pub fn send(&self, to: usize, package: &Package) -> Result<()> {
        self.transmit(to, package, true)
    }

    /// The same, but left out of [`sent`](Self::sent).
    pub fn send_uncounted(&self, to: usize, package: &Package) -> Result<()> {
        self.transmit(to, package, false)
    }

    /// The next package from one rank or from any, and its sender. `None` if none comes within
    /// `wait`. It fails if the only rank that could have sent one leaves, or for a bad package.
    pub fn receive(&self, from: Option<usize>, wait: Duration) -> Result<Option<(usize, Package)>> {
        self.collect(from, wait, true)
    }

    /// The same, but left out of [`received`](Self::received).
    pub fn receive_uncounted(
        &self,
        from: Option<usize>,
        wait: Duration,
    ) -> Result<Option<(usize, Package)>> {
        self.collect(from, wait, false)
    }

    /// All that it has sent.
    pub fn sent(&self) -> Volume {
        self.events.state().sent
    }

    /// All that it has received.
    pub fn received(&self) -> Volume {
        self.events.state().received
    }

    fn check_peer(&self, peer: usize) -> Result<()> {
        let Hello { rank, world_size, .. } = self.settings.hello();
        match peer < world_size && (peer == 0) != (rank == 0) {
            true => Ok(()),
            false => Err(Error::Setting(format!(
                "rank {rank} of {world_size} has no connection to rank {peer}; packages go between \
                 rank 0 and the others"
            ))),
        }
    }

    fn transmit(&self, to: usize, package: &Package, is_counted: bool) -> Result<()> {
        self.check_peer(to)?;
        let content = vec![Arc::new(package.content.clone())];
        let mut outgoing = Some(Outgoing::new(package.code, content, None)?);
        let outcome = self.events.wait(Instant::after(self.timeout()), |state| {
            match state.connections.get(&to).map(|connection| connection.has_room()) {
                Some(true) => {
                    outgoing.take().map(|package| state.push(to, package, is_counted)).map(Ok)
                }
                None if to == 0 => Some(Err(server_gone())),
                _ => None,
            }
        });
        outcome.unwrap_or(Err(errors::federation_timeout(to)))?;
        self.events.wake();
        tracing::debug!(target: LOG, "sent rank {to} {package:?}");
        Ok(())
    }

    fn collect(
        &self,
        from: Option<usize>,
        wait: Duration,
        is_counted: bool,
    ) -> Result<Option<(usize, Package)>> {
        from.map_or(Ok(()), |from| self.check_peer(from))?;
        let deadline = Instant::after(wait);
        loop {
            match self.next(from, deadline, is_counted) {
                Err(FederationError::Gone { rank: 1.., .. }) if from.is_none() => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    /// [`Self::receive`], which also tells of every rank that leaves.
    pub(super) fn next(
        &self,
        from: Option<usize>,
        deadline: Instant,
        is_counted: bool,
    ) -> Result<Option<(usize, Package)>, FederationError> {
        let arrival = self.events.wait(deadline, |state| {
            match state.inbox.iter().position(|arrival| from.is_none_or(|from| from == arrival.0)) {
                Some(at) => state.inbox.remove(at).map(Ok),
                None if self.rank() > 0 && state.connections.is_empty() => Some(Err(server_gone())),
                None => None,
            }
        });
        let Some((rank, incoming)) = arrival.transpose()? else { return Ok(None) };
        let incoming =
            incoming.map_err(|error| errors::federation_gone(rank, error.to_string()))?;
        let (prefix, package) = (incoming.prefix, incoming.decode());
        // That has made room for another.
        self.events.wake();
        let package = package.map_err(|problem| errors::federation_malformed(rank, problem))?;
        if is_counted {
            self.events.state().received.add(prefix.bodies, Prefix::BYTES as u64 + prefix.total());
        }
        tracing::debug!(target: LOG, "received from rank {rank} {package:?}");
        Ok(Some((rank, package)))
    }

    /// Queues a package without waiting, if `to` is connected.
    pub(super) fn post(&self, to: usize, package: Outgoing) {
        tracing::debug!(target: LOG, "sent rank {to} a package of {} bytes", package.wire());
        self.events.state().push(to, package, true);
        self.events.wake();
    }

    /// Waits, at most for the timeout, while much is queued for `to`.
    pub(super) fn await_room(&self, to: usize) {
        let has_room = |state: &mut State| {
            state.connections.get(&to).is_none_or(|connection| connection.has_room())
        };
        self.events.wait(Instant::after(self.timeout()), |state| has_room(state).then_some(()));
    }

    pub(super) fn peers(&self) -> Vec<usize> {
        self.events.state().connections.keys().copied().collect()
    }

    pub(super) fn reconnect(&self) -> Result<()> {
        self.settings.call(&self.events).map(drop)
    }

    /// Changes the limit on packages, and returns what it was.
    pub(super) fn replace_limit(&self, limit: impl FnOnce(u64) -> u64) -> u64 {
        let context = &mut self.events.state().context;
        let new = limit(context.limit);
        std::mem::replace(&mut context.limit, new)
    }

    pub(super) fn rank(&self) -> usize {
        self.settings.hello().rank
    }

    pub(super) fn timeout(&self) -> Duration {
        self.settings.hello().timeout
    }
}

impl State {
    fn push(&mut self, to: usize, package: Outgoing, is_counted: bool) {
        let Some(connection) = self.connections.get_mut(&to) else { return };
        if is_counted {
            self.sent.add(package.payload, package.wire());
        }
        connection.push(package);
    }
}

fn server_gone() -> FederationError {
    errors::federation_gone(0, "the connection has ended".into())
}

impl Drop for Network {
    fn drop(&mut self) {
        self.listener = None;
        self.events.state().context.is_closing = true;
        self.events.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Network");
        fields.field("address", &self.address).field("rank", &self.rank()).finish_non_exhaustive()
    }
}
