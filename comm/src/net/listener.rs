//! Accepts connections in the background, so that a stranger who stays silent delays no one.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Credentials, Error, RETRY};
use crate::lock;

/// How long a caller may stay silent during the handshake.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How many handshakes may be under way. The oldest make way.
const MAX_UNPROVEN: usize = 128;
/// How many arrivals may wait to be accepted. Further refusals go unreported.
const MAX_WAITING: usize = 1024;

/// Someone who called.
pub struct Arrival<S> {
    /// From where.
    pub from: SocketAddr,
    /// The authenticated connection, with no timeouts set, or why it was refused.
    pub stream: Result<S, Error>,
}

/// A listening socket. Dropping it frees the port.
pub struct Listener<S = TcpStream> {
    address: SocketAddr,
    arrivals: Mutex<Receiver<Arrival<S>>>,
    is_closed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

struct Gate<S, W> {
    credentials: Credentials,
    wrap: W,
    /// By the order of arrival.
    unproven: Mutex<BTreeMap<u64, TcpStream>>,
    arrivals: SyncSender<Arrival<S>>,
}

impl Listener {
    /// Admits those who have `credentials`.
    pub fn open(socket: TcpListener, credentials: Credentials) -> Result<Self, Error> {
        Self::wrapping(socket, credentials, Ok)
    }
}

impl<S: Read + Write + Send + 'static> Listener<S> {
    /// The same, with the handshake inside what `wrap` makes of each connection, such as TLS.
    pub fn wrapping(
        socket: TcpListener,
        credentials: Credentials,
        wrap: impl Fn(TcpStream) -> Result<S, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let (address, (sender, arrivals)) = (socket.local_addr()?, sync_channel(MAX_WAITING));
        let gate =
            Arc::new(Gate { credentials, wrap, unproven: Mutex::default(), arrivals: sender });
        let is_closed = Arc::new(AtomicBool::new(false));
        let has_closed = is_closed.clone();
        let accept = move || {
            for (stream, number) in socket.incoming().zip(0..) {
                if has_closed.load(Ordering::SeqCst) {
                    break;
                }
                // Such as too many open files, which may pass.
                if stream.map_err(Error::from).and_then(|it| gate.meet(number, it)).is_err() {
                    thread::sleep(RETRY);
                }
            }
            lock(&gate.unproven).values().for_each(|it| _ = it.shutdown(Shutdown::Both));
        };
        let thread = Some(thread::Builder::new().name("hetr listener".into()).spawn(accept)?);
        Ok(Self { address, arrivals: Mutex::new(arrivals), is_closed, thread })
    }
}

impl<S> Listener<S> {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next caller whose handshake has ended, well or not. `None` after `timeout`.
    pub fn accept(&self, timeout: Duration) -> Option<Arrival<S>> {
        lock(&self.arrivals).recv_timeout(timeout).ok()
    }
}

impl<S, W> Gate<S, W>
where
    S: Read + Write + Send + 'static,
    W: Fn(TcpStream) -> Result<S, Error> + Send + Sync + 'static,
{
    fn meet(self: &Arc<Self>, number: u64, stream: TcpStream) -> Result<(), Error> {
        let (gate, from) = (self.clone(), stream.peer_addr()?);
        let mut unproven = lock(&self.unproven);
        unproven.insert(number, stream.try_clone()?);
        if unproven.len() > MAX_UNPROVEN {
            unproven.pop_first().inspect(|(_, oldest)| _ = oldest.shutdown(Shutdown::Both));
        }
        thread::Builder::new().spawn(move || {
            let stream = gate.prove(stream);
            let socket = lock(&gate.unproven).remove(&number).ok_or(Error::Silent);
            match stream.and_then(|stream| Ok(socket?.set_read_timeout(None).map(|()| stream)?)) {
                stream @ Ok(_) => _ = gate.arrivals.send(Arrival { from, stream }),
                stream => _ = gate.arrivals.try_send(Arrival { from, stream }),
            }
        })?;
        Ok(())
    }

    fn prove(&self, stream: TcpStream) -> Result<S, Error> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut stream = (self.wrap)(stream)?;
        self.credentials.demand(&mut stream).map(|()| stream)
    }
}

impl<S> Drop for Listener<S> {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        let mut own = self.address;
        if own.ip().is_unspecified() {
            own.set_ip(if own.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        // Nothing but a caller wakes `accept` on every system.
        if TcpStream::connect_timeout(&own, Duration::from_secs(1)).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
