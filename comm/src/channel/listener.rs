//! Accepts channels in the background, so that a caller who stays silent delays no one.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::connect::RETRY;
use super::{Channel, Credentials, Error};
use crate::lock;

/// How long a caller may stay silent before its first message has come.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How many handshakes may be under way. The oldest make way.
const MAX_PENDING: usize = 128;

/// A listening socket. Dropping it frees the port, and leaves the accepted channels open.
pub struct Listener {
    address: SocketAddr,
    handshakes: Arc<Handshakes>,
    thread: Option<JoinHandle<()>>,
}

struct Handshakes {
    credentials: Credentials,
    /// By the order of arrival.
    pending: Mutex<BTreeMap<u64, TcpStream>>,
    is_closed: AtomicBool,
}

impl Listener {
    /// Admits those who have `credentials`. On a thread of its own for each caller, `accept` gets
    /// the caller's address, and its channel and first message or why it was refused.
    pub fn open<H: DeserializeOwned>(
        socket: TcpListener,
        credentials: Credentials,
        accept: impl Fn(SocketAddr, Result<(Channel, H), Error>) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let (pending, is_closed) = Default::default();
        let handshakes = Arc::new(Handshakes { credentials, pending, is_closed });
        let (address, shared, accept) =
            (socket.local_addr()?, handshakes.clone(), Arc::new(accept));
        let listen = move || {
            for number in 0.. {
                let arrival = socket.accept();
                if shared.is_closed.load(Ordering::SeqCst) {
                    break;
                }
                let (shared, accept) = (shared.clone(), accept.clone());
                let started = arrival.and_then(|(socket, from)| {
                    shared.add(number, socket.try_clone()?);
                    let greet = move || accept(from, shared.greet(number, socket));
                    thread::Builder::new().name("hetr channel".into()).spawn(greet)
                });
                // Such as too many open files, which may pass.
                if started.is_err() {
                    thread::sleep(RETRY);
                }
            }
            lock(&shared.pending).values().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        };
        let thread = Some(thread::Builder::new().name("hetr listener".into()).spawn(listen)?);
        Ok(Self { address, handshakes, thread })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Handshakes {
    fn add(&self, number: u64, socket: TcpStream) {
        let mut pending = lock(&self.pending);
        pending.insert(number, socket);
        if pending.len() > MAX_PENDING {
            pending.pop_first().inspect(|(_, oldest)| _ = oldest.shutdown(Shutdown::Both));
        }
    }

    fn greet<H: DeserializeOwned>(
        &self,
        number: u64,
        socket: TcpStream,
    ) -> Result<(Channel, H), Error> {
        let channel = self.credentials.demand(socket, TIMEOUT);
        let is_evicted = lock(&self.pending).remove(&number).is_none();
        let mut channel = if is_evicted { Err(Error::TimedOut) } else { channel }?;
        channel.set_timeout(Some(TIMEOUT));
        let hello = channel.receive()?;
        channel.set_timeout(None);
        Ok((channel, hello))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.handshakes.is_closed.store(true, Ordering::SeqCst);
        let mut own = self.address;
        match own {
            _ if !own.ip().is_unspecified() => {}
            SocketAddr::V4(_) => own.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => own.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        // Nothing but a caller wakes `accept` on every system.
        if TcpStream::connect_timeout(&own, Duration::from_secs(1)).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
