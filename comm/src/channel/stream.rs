//! The bytes under a channel: a socket with or without TLS, and waiting for it.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Error;
use super::tls::{Session, Tls};
use crate::clock::Instant;

/// Some systems refuse to poll for very long.
const MAX_SLEEP: Duration = Duration::from_secs(60);

/// Its clones share the connection. A write that would block must be repeated with the same bytes.
#[derive(Clone)]
pub struct Stream(Arc<(TcpStream, Option<Session>)>);

impl Stream {
    /// Completes the handshake of `tls`. Until a channel takes over, reads block for `timeout`.
    pub fn new(socket: TcpStream, tls: &Tls, timeout: Duration) -> Result<Self, Error> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        let session = tls.handshake(&socket)?;
        Ok(Self(Arc::new((socket, Some(session)))))
    }

    /// What both ends of its TLS session know, and no one else.
    pub fn binding(&self) -> Result<[u8; 32], Error> {
        self.0.1.as_ref().ok_or(Error::Closed)?.binding()
    }

    /// Goes on without TLS.
    pub fn in_the_clear(mut self) -> Self {
        Arc::get_mut(&mut self.0).expect("only channels clone it").1 = None;
        self
    }

    pub fn is_encrypted(&self) -> bool {
        self.0.1.is_some()
    }

    pub fn socket(&self) -> &TcpStream {
        &self.0.0
    }
}

impl Read for Stream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        match &self.0.1 {
            Some(session) => session.read(self.socket(), room),
            None => self.socket().read(room),
        }
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.0.1 {
            Some(session) => session.write(self.socket(), parts),
            None => self.socket().write_vectored(parts),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The bytes that a read or a write has moved, which are none if it would have blocked.
pub fn nonblocking(moved: io::Result<usize>) -> Result<usize, Error> {
    match moved {
        Ok(0) => Err(Error::Closed),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        moved => Ok(moved?),
    }
}

/// Times out one direction of a channel.
#[derive(Clone, Copy, Default)]
pub struct Timer {
    timeout: Option<Duration>,
    /// Set from the first attempt that has moved nothing.
    deadline: Option<Instant>,
}

impl Timer {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, deadline: None }
    }

    /// Takes in how many bytes an attempt has moved.
    pub fn note(&mut self, moved: usize) -> Result<(), Error> {
        let Some(timeout) = self.timeout.filter(|_| moved == 0) else {
            self.deadline = None;
            return Ok(());
        };
        match self.deadline.get_or_insert_with(|| Instant::after(timeout)).remaining() {
            Duration::ZERO => Err(Error::TimedOut),
            _ => Ok(()),
        }
    }

    /// Sleeps until another attempt is worthwhile. Whatever goes wrong shows in that attempt.
    pub fn wait(&self, socket: &TcpStream, flags: PollFlags) {
        let left = self.deadline.map(|deadline| deadline.remaining().min(MAX_SLEEP));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        _ = poll(&mut [PollFd::new(socket, flags)], left.as_ref());
    }
}
