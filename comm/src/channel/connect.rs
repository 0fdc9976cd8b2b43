//! Calling a [`Listener`](super::Listener).

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::{Channel, Credentials, Error};
use crate::clock::Instant;

/// The pause before another attempt.
pub(super) const RETRY: Duration = Duration::from_millis(20);

/// One attempt to connect and authenticate, in which the other end may be silent for `timeout`. The
/// listener then expects a first message.
pub fn connect(
    address: impl ToSocketAddrs,
    credentials: &Credentials,
    timeout: Duration,
) -> Result<Channel, Error> {
    connect_from(None, address, credentials, timeout)
}

/// The same, `from` one address of this host.
pub fn connect_from(
    from: Option<IpAddr>,
    address: impl ToSocketAddrs,
    credentials: &Credentials,
    timeout: Duration,
) -> Result<Channel, Error> {
    let timeout = timeout.max(RETRY);
    let dial = |to: SocketAddr| -> io::Result<TcpStream> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        from.map_or(Ok(()), |from| socket.bind(&SocketAddr::new(from, 0).into()))?;
        socket.connect_timeout(&to.into(), timeout).map(|()| socket.into())
    };
    let mut socket = Err(io::Error::other("the name has no address"));
    for to in address.to_socket_addrs()? {
        socket = socket.or_else(|_| dial(to));
    }
    credentials.present(socket?, timeout)
}

/// Repeats `attempt`, which is told the time that is left, while its error is transient.
pub fn retry<T>(
    timeout: Duration,
    mut attempt: impl FnMut(Duration) -> Result<T, Error>,
) -> Result<T, Error> {
    let since = Instant::now();
    loop {
        match attempt(timeout.saturating_sub(since.elapsed())) {
            Err(error) if error.is_transient() && since.elapsed() < timeout => thread::sleep(RETRY),
            outcome => return outcome,
        }
    }
}
