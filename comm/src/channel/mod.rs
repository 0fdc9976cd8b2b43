//! The connection between two processes that share a secret. Jobs, the key-value store and
//! federation all use it.
//!
//! Both ends first prove that they know the secret, inside TLS. They keep TLS unless they are on one
//! host or both trust the network. Only then is any message parsed. A message is a typed header, in
//! postcard, and raw bodies that go from the sender's memory to the receiver's with no serializer
//! between.
//!
//! A peer fails in one of three ways, each an [`Error`]: it closes the connection, it is silent for
//! the timeout, or it sends what the receiver refuses. A peer that is only slow sends heartbeats.
//! The time for which this process is stopped counts towards no timeout.
//!
//! The socket never blocks. The `try_` methods return at once, for a thread that serves several
//! channels, and the others wait in `poll`.

mod buffer;
mod connect;
mod error;
mod handshake;
mod heartbeat;
mod listener;
pub mod sealed;
mod secret;
mod sender;
mod stream;
#[cfg(test)]
mod tests;
pub mod tls;

use std::io::{BufReader, Read};
use std::net::TcpStream;
use std::time::Duration;

pub use connect::{connect, connect_from, retry};
pub use error::Error;
pub use handshake::Credentials;
pub use listener::Listener;
use rustix::event::PollFlags;
pub use secret::{Secret, random};
pub use sender::Sender;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stream::{Stream, Timer, nonblocking};

/// The longest message, unless [`Channel::set_limit`] says otherwise.
pub const DEFAULT_LIMIT: u64 = 1 << 24;
/// How often the system tests a connection that is [held open](Channel::hold_open).
const IDLE: Duration = Duration::from_secs(20);
/// A heartbeat is this byte alone, so it is never half sent. A message starts with another.
const HEARTBEAT: u8 = 0;
/// More heartbeats in a row than sockets hold are a flood, which must not keep a reader for ever.
const MAX_HEARTBEATS: usize = 1 << 24;

/// What a message starts with: the lengths of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The bytes of the header.
    pub header: u64,
    /// Those of all bodies.
    pub bodies: u64,
}

impl Prefix {
    /// Its own length: a 1, and both numbers in little-endian order.
    pub const BYTES: usize = 17;

    /// As it is sent.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [1; Self::BYTES];
        bytes[1..9].copy_from_slice(&self.header.to_le_bytes());
        bytes[9..].copy_from_slice(&self.bodies.to_le_bytes());
        bytes
    }

    fn from_bytes([_, lengths @ ..]: [u8; Self::BYTES]) -> Self {
        let [header, bodies] = [0, 1].map(|at| u64::from_le_bytes(lengths.as_chunks().0[at]));
        Self { header, bodies }
    }

    /// The bytes that follow it.
    pub fn total(self) -> u64 {
        self.header.saturating_add(self.bodies)
    }
}

/// All of a message but its `bodies` bytes of bodies.
pub fn encode(header: &impl Serialize, bodies: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = postcard::to_extend(header, vec![0; Prefix::BYTES])?;
    let prefix = Prefix { header: (bytes.len() - Prefix::BYTES) as u64, bodies };
    bytes[..Prefix::BYTES].copy_from_slice(&prefix.to_bytes());
    Ok(bytes)
}

/// One end of a connection. One thread receives from it, and any may send through its [`Sender`].
/// It closes when it and all its senders are dropped. After an error it is of no more use.
pub struct Channel {
    reader: BufReader<Stream>,
    sender: Sender,
    timer: Timer,
    limit: u64,
    /// What has come of the next prefix.
    prefix: Vec<u8>,
    /// What is left of the present message.
    unread: u64,
}

impl Channel {
    fn new(stream: Stream) -> Result<Self, Error> {
        stream.socket().set_nonblocking(true)?;
        Ok(Self {
            reader: BufReader::with_capacity(0, stream.clone()),
            sender: Sender::new(stream),
            timer: Timer::default(),
            limit: DEFAULT_LIMIT,
            prefix: Vec::with_capacity(Prefix::BYTES),
            unread: 0,
        })
    }

    /// Reads ahead by up to 16 KiB, so that a small message takes one system call.
    pub fn buffered(mut self) -> Self {
        if self.reader.capacity() == 0 {
            self.reader = BufReader::with_capacity(16 << 10, self.reader.into_inner());
        }
        self
    }

    /// Gives up on the peer when sending or receiving has made no progress for this long. At first
    /// there is no timeout.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timer = Timer::new(timeout);
        self.sender.set_timeout(timeout);
    }

    /// Refuses a message of more bytes before it takes memory for any.
    pub fn set_limit(&mut self, bytes: u64) {
        self.limit = bytes;
    }

    /// Sends heartbeats from now on, often enough for a peer with this timeout.
    pub fn keep_alive(&self, peer_timeout: Duration) -> Result<(), Error> {
        heartbeat::start(&self.sender, peer_timeout)
    }

    /// Has the system test the connection while it is idle, which needs nothing of the other
    /// process. A router then does not forget the connection, or is found to have.
    pub fn hold_open(&self) -> Result<(), Error> {
        let probes = socket2::TcpKeepalive::new().with_time(IDLE).with_interval(IDLE);
        Ok(socket2::SockRef::from(self.socket()).set_tcp_keepalive(&probes)?)
    }

    /// Whether what it carries is encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.reader.get_ref().is_encrypted()
    }

    /// The sending half, which can be cloned.
    pub fn sender(&self) -> &Sender {
        &self.sender
    }

    /// The socket, for its addresses and options, and to be polled.
    pub fn socket(&self) -> &TcpStream {
        self.sender.socket()
    }

    /// See [`Sender::send`].
    pub fn send(&self, header: &impl Serialize, bodies: &[&[u8]]) -> Result<u64, Error> {
        self.sender.send(header, bodies)
    }

    /// Waits for the next message, and returns its header. Its bodies must be read next.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        self.receive_within(u64::MAX)
    }

    /// The same, with a `limit` for the header alone.
    pub fn receive_within<T: DeserializeOwned>(&mut self, limit: u64) -> Result<T, Error> {
        loop {
            match self.try_begin()? {
                Some(Prefix { header: len, .. }) if len > limit => {
                    return Err(Error::TooLarge { len, limit });
                }
                Some(prefix) => return Ok(postcard::from_bytes(&self.read_vec(prefix.header)?)?),
                None => self.timer.wait(self.socket(), PollFlags::IN),
            }
        }
    }

    /// The bytes of the present message that are still to be read.
    pub fn unread(&self) -> u64 {
        self.unread
    }

    /// Fills `room` with the next bytes of the present message.
    pub fn read_into(&mut self, mut room: &mut [u8]) -> Result<(), Error> {
        self.check_unread(room.len() as u64)?;
        while !room.is_empty() {
            match self.try_read(room)? {
                0 => self.timer.wait(self.socket(), PollFlags::IN),
                count => room = &mut room[count..],
            }
        }
        Ok(())
    }

    /// Its next `len` bytes. The system gives them memory only as they arrive.
    pub fn read_vec(&mut self, len: u64) -> Result<Vec<u8>, Error> {
        self.check_unread(len)?;
        let no_room = || Error::Malformed(format!("there is no room for {len} bytes"));
        let mut bytes = buffer::zeroed(len as usize).ok_or_else(no_room)?;
        self.read_into(&mut bytes).map(|()| bytes)
    }

    /// Reads the rest of the present message, and keeps none of it.
    pub fn discard(&mut self) -> Result<(), Error> {
        let mut room = vec![0; self.unread.min(1 << 16) as usize];
        while self.unread > 0 {
            let len = self.unread.min(room.len() as u64);
            self.read_into(&mut room[..len as usize])?;
        }
        Ok(())
    }

    /// Skips heartbeats, and starts on the next message if its prefix has come.
    pub fn try_begin(&mut self) -> Result<Option<Prefix>, Error> {
        if self.unread > 0 {
            return Err(Error::Malformed(format!("it has {} bytes too many", self.unread)));
        }
        for _ in 0..MAX_HEARTBEATS / Prefix::BYTES {
            let mut bytes = [0; Prefix::BYTES];
            let count = self.read(&mut bytes[..Prefix::BYTES - self.prefix.len()])?;
            if count == 0 {
                return Ok(None);
            }
            let is_first = self.prefix.is_empty();
            self.prefix.extend(bytes[..count].iter().skip_while(|&&b| is_first && b == HEARTBEAT));
            let Ok(prefix) = self.prefix[..].try_into().map(Prefix::from_bytes) else { continue };
            self.prefix.clear();
            self.unread = prefix.total();
            return match self.unread {
                len if len > self.limit => Err(Error::TooLarge { len, limit: self.limit }),
                _ => Ok(Some(prefix)),
            };
        }
        Err(Error::Malformed("it is a flood of heartbeats".into()))
    }

    /// Reads what has come of the present message into `room`, and returns how much that is.
    pub fn try_read(&mut self, room: &mut [u8]) -> Result<usize, Error> {
        let wanted = self.unread.min(room.len() as u64) as usize;
        let count = if wanted > 0 { self.read(&mut room[..wanted])? } else { 0 };
        self.unread -= count as u64;
        Ok(count)
    }

    fn read(&mut self, room: &mut [u8]) -> Result<usize, Error> {
        let count = nonblocking(self.reader.read(room))?;
        self.timer.note(count).map(|()| count)
    }

    fn check_unread(&self, wanted: u64) -> Result<(), Error> {
        match wanted.saturating_sub(self.unread) {
            0 => Ok(()),
            missing => Err(Error::Malformed(format!("it has {missing} bytes too few"))),
        }
    }
}
