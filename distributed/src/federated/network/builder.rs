//! Listening and calling.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use hetr_comm::channel::tls::{Certificates, Tls};
use hetr_comm::channel::{self, Channel, Credentials, Listener, Secret, connect_from, retry};
use hetr_comm::net;
use hetr_launcher::world::rendezvous_address;
use hetr_runtime::internal::{at, errors, trusts_network};
use hetr_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Network;
use super::connection::Connection;
use super::event_loop::EventLoop;
use crate::federated::LOG;
use crate::setting;

/// It changes with the encoding of packages, and with the messages of rounds.
const PROTOCOL: &str = "federated 2";
const MAX_PEM_BYTES: u64 = 16 << 20;
/// Heartbeats cannot keep up with less.
const MIN_TIMEOUT: Duration = Duration::from_millis(100);

/// The first message of each end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hello {
    pub rank: usize,
    pub world_size: usize,
    /// The silence after which this end gives up on the other.
    pub timeout: Duration,
}

impl Hello {
    /// The connection to `peer`, if that fits this end.
    fn meet(self, peer: Self, mut channel: Channel) -> Result<Connection, channel::Error> {
        let (Self { rank, world_size, timeout }, own) = (peer, self.world_size);
        if world_size != own || rank >= own || (rank == 0) == (self.rank == 0) {
            let problem =
                format!("it is rank {rank} of {world_size}, and the world here has {own}");
            return Err(channel::Error::Setting(problem));
        }
        channel.set_timeout(Some(self.timeout));
        channel.keep_alive(timeout).map(|()| Connection::new(channel))
    }
}

/// The settings of a network, from [`Network::builder`].
///
/// ```
/// use std::time::Duration;
///
/// use hetr::Error;
/// use hetr::federated::{FederationError, Network};
///
/// let (certificate, key) = ("certificate.pem", "key.pem");
/// # let certificate = "../tests/it/fixtures/tls/server.pem";
/// # let key = "../tests/it/fixtures/tls/server.key";
/// let secret = "at least 16 characters";
/// let server = Network::builder("127.0.0.1:0", 3, 0, secret)
///     .tls_identity(certificate, key)
///     .timeout(Duration::from_secs(30))
///     .limit(64 << 20)
///     .connect()?;
/// let address = server.address().to_string();
/// let client = Network::builder(&address, 3, 1, secret).tls_trust(certificate).connect()?;
///
/// let stranger = Network::builder(&address, 3, 2, "another secret altogether");
/// let refused = stranger.tls_trust(certificate).connect();
/// assert!(matches!(refused, Err(Error::Federation(FederationError::Connect { .. }))));
///
/// // The settings for a private network.
/// let private = Network::builder("node1:7000", 3, 1, secret).interface("ib0").allow_plaintext();
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NetworkBuilder {
    address: String,
    world_size: usize,
    rank: usize,
    secret: Result<Secret, channel::Error>,
    interface: Option<String>,
    timeout: Duration,
    limit: u64,
    identity: Option<(PathBuf, PathBuf)>,
    authorities: Option<PathBuf>,
    allows_plaintext: bool,
}

impl Network {
    /// The settings for `rank` of `world_size`, where rank 0 listens at `address`, a `HOST:PORT`.
    /// All must know `secret`, which has at least 16 characters.
    pub fn builder(address: &str, world_size: usize, rank: usize, secret: &str) -> NetworkBuilder {
        NetworkBuilder {
            address: address.into(),
            world_size,
            rank,
            secret: Secret::new(secret),
            interface: None,
            timeout: Duration::from_secs(10),
            limit: 1 << 30,
            identity: None,
            authorities: None,
            allows_plaintext: false,
        }
    }
}

impl NetworkBuilder {
    /// Listens on, or calls from, the address of this interface, such as `eth0`.
    pub fn interface(self, name: &str) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// How long to wait for the other end to be there, to take a package, or to show that it is
    /// alive: 10 s by default, and at least 100 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.max(MIN_TIMEOUT), ..self }
    }

    /// Drops the connection of a rank that announces a package of more bytes: 1 GiB by default.
    pub fn limit(self, bytes: u64) -> Self {
        Self { limit: bytes, ..self }
    }

    /// For rank 0: proves who it is with the certificate chain and the private key in these PEM files.
    pub fn tls_identity(self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { identity: Some((chain.into(), key.into())), ..self }
    }

    /// For the other ranks: trusts only the certificates in this PEM file. That of
    /// rank 0 must name the host in the address.
    pub fn tls_trust(self, authorities: impl Into<PathBuf>) -> Self {
        Self { authorities: Some(authorities.into()), ..self }
    }

    /// Does without encryption where the other end says so too, as `HETR_TRUSTED_NETWORK` does. Anyone
    /// on the path can then read and change what is sent. It has no effect beside certificates.
    pub fn allow_plaintext(self) -> Self {
        Self { allows_plaintext: true, ..self }
    }

    /// Rank 0 listens and returns at once, since the others may come and go at any time. Another
    /// rank calls until it is let in, or for the timeout.
    pub fn connect(self) -> Result<Network> {
        let Self { rank, world_size, .. } = self;
        if rank >= world_size || u32::try_from(world_size).is_err() {
            return Err(Error::Setting(format!("there is no rank {rank} of {world_size}")));
        }
        let lacks = match (rank, &self.identity, &self.authorities) {
            (0, None, Some(_)) => Some("tls_identity"),
            (1.., Some(_), None) => Some("tls_trust"),
            _ => None,
        };
        if let Some(setting) = lacks {
            return Err(Error::Setting(format!("for TLS, rank {rank} needs `{setting}`")));
        }
        let events = Arc::new(EventLoop::new(self.limit).map_err(|error| self.fail(error))?);
        let listener = (rank == 0).then(|| self.listen(events.clone())).transpose()?;
        let address =
            listener.as_ref().map_or_else(|| self.call(&events), |own| Ok(own.address()))?;
        let (shared, timeout) = (events.clone(), self.timeout);
        let thread = thread::Builder::new().name("hetr network".into());
        let thread = thread.spawn(move || shared.run(timeout)).map_err(|error| self.fail(error))?;
        Ok(Network { settings: self, address, events, listener, thread: Some(thread) })
    }

    pub(super) fn hello(&self) -> Hello {
        Hello { rank: self.rank, world_size: self.world_size, timeout: self.timeout }
    }

    fn fail(&self, problem: impl ToString) -> Error {
        let (address, problem) = (self.address.clone(), problem.to_string());
        errors::federation_connect(address, problem).into()
    }

    fn credentials(&self, tls: Option<Tls>) -> Result<Credentials> {
        let secret = self.secret.as_ref().map_err(setting)?;
        let is_trusted = trusts_network(self.allows_plaintext.then_some(true))?;
        Ok(Credentials::new(secret, PROTOCOL).with_tls(tls).trusting_network(is_trusted))
    }

    fn interface_address(&self) -> Result<Option<IpAddr>> {
        self.interface.as_deref().map(net::interface_address).transpose().map_err(setting)
    }

    /// What the address stands for, on `host` if one is given.
    fn resolve(&self, host: Option<IpAddr>) -> Result<Vec<SocketAddr>> {
        let address = rendezvous_address(&self.address, self.interface.clone());
        let all = address
            .map_err(|error| self.fail(error))?
            .to_socket_addrs()
            .map_err(|error| self.fail(error))?;
        let on_host = |address: SocketAddr| {
            host.map_or(address, |host| SocketAddr::new(host, address.port()))
        };
        Ok(all.map(on_host).collect())
    }

    fn listen(&self, events: Arc<EventLoop>) -> Result<Listener> {
        let identity = |(chain, key): &(PathBuf, PathBuf)| {
            let chain = read_pem(chain, Certificates::from_pem)?;
            read_pem(key, |key| Tls::listener(chain, key))
        };
        let credentials = self.credentials(self.identity.as_ref().map(identity).transpose()?)?;
        let addresses = self.resolve(self.interface_address()?)?;
        let socket = TcpListener::bind(&addresses[..]).map_err(|error| self.fail(error))?;
        let own = self.hello();
        let admit = move |(channel, peer): (Channel, Hello)| {
            // Under the lock, so that two calls of one rank are admitted in their order.
            let state = &mut *events.state();
            channel.send(&own, &[])?;
            // A rank may know before this one does that its connection broke.
            if state.connections.insert(peer.rank, own.meet(peer, channel)?).is_some() {
                hetr_comm::warn!(target: LOG, "rank {} has connected again, or two claim that rank", peer.rank);
                state.inbox.push_back((peer.rank, Err(channel::Error::Closed)));
            }
            events.wake();
            Ok(())
        };
        let accept = move |from, arrival: Result<_, channel::Error>| {
            _ = arrival
                .and_then(&admit)
                .map_err(|error| hetr_comm::warn!(target: LOG, "refused {from}: {error}"));
        };
        Listener::open(socket, credentials, accept).map_err(|error| self.fail(error))
    }

    /// Gives `events` a connection to rank 0, and returns its address.
    pub(super) fn call(&self, events: &EventLoop) -> Result<SocketAddr> {
        let host =
            self.address.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
        let trust = |path| read_pem(path, |pem| Tls::caller(Certificates::from_pem(pem)?, host));
        let credentials = self.credentials(self.authorities.as_deref().map(trust).transpose()?)?;
        let (from, own) = (self.interface_address()?, self.hello());
        let addresses = self.resolve(None)?;
        let attempt = |left: Duration| {
            let left = left.max(MIN_TIMEOUT);
            let mut channel = connect_from(from, &addresses[..], &credentials, left)?;
            let address = channel.socket().peer_addr()?;
            channel.set_timeout(Some(left));
            channel.send(&own, &[])?;
            Ok((own.meet(channel.receive()?, channel)?, address))
        };
        let (connection, address) =
            retry(self.timeout, attempt).map_err(|error| self.fail(error))?;
        events.state().connections.insert(0, connection);
        events.wake();
        Ok(address)
    }
}

/// What `parse` makes of a file.
fn read_pem<T>(path: &Path, parse: impl FnOnce(&[u8]) -> io::Result<T>) -> Result<T> {
    let text = hetr_io::read_text(path, "a PEM file", MAX_PEM_BYTES)?;
    at(path, |_| parse(text.as_bytes()))
}
