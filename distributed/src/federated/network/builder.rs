//! Listening and calling.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hetr_comm::net::{self, Credentials, Listener, Secret};
use hetr_launcher::world::meeting_point;
use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
use rustix::net::{AddressFamily, SocketType};
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, ServerConnection};

use super::Network;
use super::connection::{Connection, Greeting, MIN_TIMEOUT};
use super::package::HEADER_BYTES;
use super::pump::Pump;
use super::stream::{Stream, client_config, server_config};

/// It changes with the frames, and with the messages of rounds.
const PROTOCOL: &str = "federated 1";

/// The settings of a network, from [`Network::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NetworkBuilder {
    address: String,
    world_size: usize,
    rank: usize,
    secret: Result<Secret, net::Error>,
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

    /// For rank 0: speaks TLS, with the certificate chain and the private key in these PEM files.
    pub fn tls_identity(self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { identity: Some((chain.into(), key.into())), ..self }
    }

    /// For the other ranks: speaks TLS, and trusts only the certificates in this PEM file. That of
    /// rank 0 must name the host in the address.
    pub fn tls_trust(self, authorities: impl Into<PathBuf>) -> Self {
        Self { authorities: Some(authorities.into()), ..self }
    }

    /// Allows an address beyond loopback without TLS. Anyone on the path can then read and change
    /// what is sent.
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
        let pump = Arc::new(Pump::new(self.greeting(), self.limit).map_err(|it| self.fail(it))?);
        let (listener, address) = match rank {
            0 => self.listen().map(|it| (it.address(), it)).map(|(at, it)| (Some(it), at))?,
            _ => (None, self.call(&pump)?),
        };
        let mut network = Network { settings: self, address, pump, threads: Vec::new() };
        network.spawn(Pump::run)?;
        if let Some(listener) = listener {
            network.spawn(move |pump| pump.admit(&listener))?;
        }
        Ok(network)
    }

    pub(super) fn greeting(&self) -> Greeting {
        Greeting { rank: self.rank, world_size: self.world_size, timeout: self.timeout }
    }

    fn fail(&self, problem: impl ToString) -> Error {
        let (address, problem) = (self.address.clone(), problem.to_string());
        errors::federation_connect(address, problem).into()
    }

    fn credentials(&self) -> Result<Credentials> {
        let secret = self.secret.as_ref().map_err(|error| Error::Setting(error.to_string()))?;
        Ok(Credentials::new(secret, PROTOCOL))
    }

    fn interface_address(&self) -> Result<Option<IpAddr>> {
        let address = self.interface.as_deref().map(net::interface_address).transpose();
        address.map_err(|error| Error::Setting(error.to_string()))
    }

    /// What the address stands for, on `host` if one is given.
    fn resolve(&self, host: Option<IpAddr>, has_tls: bool) -> Result<Vec<SocketAddr>> {
        let address = meeting_point(&self.address, self.interface.clone());
        let all = address
            .map_err(|error| self.fail(error))?
            .to_socket_addrs()
            .map_err(|error| self.fail(error))?;
        let on_host = |it: SocketAddr| host.map_or(it, |host| SocketAddr::new(host, it.port()));
        let all = Vec::from_iter(all.map(on_host));
        match all.iter().find(|it| !it.ip().to_canonical().is_loopback()) {
            Some(address) if !has_tls && !self.allows_plaintext => Err(Error::Setting(format!(
                "{address} is beyond loopback, so set up TLS, or else allow plaintext"
            ))),
            _ => Ok(all),
        }
    }

    fn listen(&self) -> Result<Listener<Stream>> {
        let credentials = self.credentials()?;
        let tls =
            self.identity.as_ref().map(|(chain, key)| server_config(chain, key)).transpose()?;
        let addresses = self.resolve(self.interface_address()?, tls.is_some())?;
        let socket = TcpListener::bind(&addresses[..]).map_err(|error| self.fail(error))?;
        let wrap = move |socket| {
            let tls = tls.clone().map(ServerConnection::new).transpose();
            Ok(Stream::new(socket, tls.map_err(io::Error::other)?.map(Into::into))?)
        };
        Listener::wrapping(socket, credentials, wrap).map_err(|error| self.fail(error))
    }

    /// Gives `pump` a connection to rank 0, and returns its address.
    pub(super) fn call(&self, pump: &Pump) -> Result<SocketAddr> {
        let (credentials, from) = (self.credentials()?, self.interface_address()?);
        let host = self.address.rsplit_once(':').map_or("", |it| it.0).trim_matches(['[', ']']);
        let name = || ServerName::try_from(host.to_owned()).map_err(io::Error::other);
        let tls = self.authorities.as_deref().map(client_config).transpose()?;
        let (addresses, own) = (self.resolve(None, tls.is_some())?, self.greeting());
        let attempt = |left: Duration| {
            let left = left.max(MIN_TIMEOUT);
            let socket = match from {
                Some(from) => dial_from(from, &addresses, left)?,
                None => net::dial(&addresses[..], left)?,
            };
            let address = socket.peer_addr()?;
            let start = |config| ClientConnection::new(config, name()?).map_err(io::Error::other);
            let tls = tls.clone().map(start).transpose()?;
            let mut stream = Stream::new(socket, tls.map(Into::into)).map_err(|error| {
                // A certificate does not get better by waiting.
                match error.kind() {
                    io::ErrorKind::InvalidData => net::Error::Setting(format!("TLS: {error}")),
                    _ => error.into(),
                }
            })?;
            credentials.present(&mut stream)?;
            let mut answer = [0; HEADER_BYTES];
            stream.read_exact(&mut answer)?;
            stream.write_all(&own.to_bytes()).and_then(|()| stream.flush())?;
            Ok((Connection::new(stream, own, Some(own.answer(answer)?))?, address))
        };
        let (connection, address) = net::persist(self.timeout, attempt).map_err(|it| match it {
            net::Error::Closed => self.fail(format!("{it}; does only one end speak TLS?")),
            _ => self.fail(it),
        })?;
        pump.state().connections.insert(0, connection);
        pump.wake();
        Ok(address)
    }
}

impl Network {
    fn spawn(&mut self, work: impl FnOnce(&Pump) + Send + 'static) -> Result<()> {
        let (builder, pump) =
            (thread::Builder::new().name("hetr network".into()), self.pump.clone());
        self.threads.push(builder.spawn(move || work(&pump)).map_err(|it| self.settings.fail(it))?);
        Ok(())
    }
}

/// [`net::dial`], from an address of this host.
fn dial_from(from: IpAddr, to: &[SocketAddr], timeout: Duration) -> io::Result<TcpStream> {
    let to = to.iter().find(|it| it.is_ipv4() == from.is_ipv4());
    let to = to.ok_or_else(|| io::Error::other(format!("{from} is of another version of IP")))?;
    let family = if from.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = TcpStream::from(rustix::net::socket(family, SocketType::STREAM, None)?);
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    // The timeout for writing bounds connecting too.
    socket.set_write_timeout(Some(timeout)).and(socket.set_read_timeout(Some(timeout)))?;
    rustix::net::bind(&socket, &SocketAddr::new(from, 0))?;
    rustix::net::connect(&socket, to)?;
    socket.set_nodelay(true).map(|()| socket)
}
