//! The transport over one TCP connection to each other rank. A message is its length, as 8
//! little-endian bytes, and its bytes.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{AbortSignal, Error, Transport, poll};

const HEADER: usize = size_of::<u64>();

/// One rank's connections. [`Member::transport`](crate::group::Member::transport) makes them.
pub struct TcpTransport {
    rank: usize,
    /// None at its own rank.
    peers: Vec<Option<TcpStream>>,
    abort_signal: Arc<AbortSignal>,
}

/// A message on its way in or out.
struct Passage<'a, B> {
    peer: usize,
    stream: &'a TcpStream,
    header: [u8; HEADER],
    body: B,
    done: usize,
}

impl<B: AsRef<[u8]>> Passage<'_, B> {
    fn is_open(&self) -> bool {
        self.done < HEADER + self.body.as_ref().len()
    }

    /// How much of the header and of the body is through.
    fn offsets(&self) -> (usize, usize) {
        (self.done.min(HEADER), self.done.saturating_sub(HEADER))
    }

    /// Whether anything moved.
    fn count(&mut self, moved: io::Result<usize>) -> Result<bool, Error> {
        match moved.map_err(|error| error.kind()) {
            Ok(count @ 1..) => self.done += count,
            Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => return Ok(false),
            _ => return Err(Error::Gone { rank: self.peer }),
        }
        Ok(true)
    }
}

impl Passage<'_, &[u8]> {
    fn write(&mut self) -> Result<bool, Error> {
        let (header, body) = self.offsets();
        let rest = [&self.header[header..], &self.body[body..]].map(IoSlice::new);
        let moved = self.stream.write_vectored(&rest);
        self.count(moved)
    }
}

impl Passage<'_, &mut [u8]> {
    fn read(&mut self) -> Result<bool, Error> {
        let ((header, body), expected) = (self.offsets(), self.body.len());
        let mut rest = [&mut self.header[header..], &mut self.body[body..]].map(IoSliceMut::new);
        let moved = self.stream.read_vectored(&mut rest);
        let has_moved = self.count(moved)?;
        match u64::from_le_bytes(self.header) as usize {
            sent if self.done < HEADER || sent == expected => Ok(has_moved),
            sent => Err(Error::Size { from: self.peer, sent, expected }),
        }
    }
}

impl TcpTransport {
    pub(crate) fn new(
        rank: usize,
        peers: Vec<Option<TcpStream>>,
        abort_signal: Arc<AbortSignal>,
    ) -> io::Result<Self> {
        peers.iter().flatten().try_for_each(|stream| stream.set_nonblocking(true))?;
        Ok(Self { rank, peers, abort_signal })
    }

    fn passage<B: AsRef<[u8]>>(&self, (peer, body): (usize, B)) -> Passage<'_, B> {
        let stream = self.peers[peer].as_ref().expect("no rank sends to itself");
        Passage { peer, stream, header: (body.as_ref().len() as u64).to_le_bytes(), body, done: 0 }
    }
}

impl Transport for TcpTransport {
    fn place(&self) -> (usize, usize) {
        (self.rank, self.peers.len())
    }

    fn send_receive(
        &mut self,
        send: Option<(usize, &[u8])>,
        receive: Option<(usize, &mut [u8])>,
    ) -> Result<(), Error> {
        let (mut outgoing, mut incoming) =
            (send.map(|it| self.passage(it)), receive.map(|it| self.passage(it)));
        let period = Timespec::try_from(AbortSignal::PERIOD).expect("the period is short");
        let mut silent_since = None;
        while outgoing.is_some() || incoming.is_some() {
            let mut advance = || {
                let wrote = outgoing.as_mut().map_or(Ok(false), Passage::write)?;
                Ok(incoming.as_mut().map_or(Ok(false), Passage::read)? || wrote)
            };
            let has_moved = match silent_since {
                None => poll(|| Some(advance()).filter(|moved| *moved != Ok(false)))
                    .unwrap_or(Ok(false)),
                Some(_) => advance(),
            };
            if has_moved? {
                (outgoing, incoming) =
                    (outgoing.filter(Passage::is_open), incoming.filter(Passage::is_open));
                silent_since = None;
                continue;
            }
            let since = *silent_since.get_or_insert_with(Instant::now);
            let writes =
                outgoing.iter().map(|it| (it.peer, PollFd::new(it.stream, PollFlags::OUT)));
            let reads = incoming.iter().map(|it| (it.peer, PollFd::new(it.stream, PollFlags::IN)));
            let (peers, mut sockets): (Vec<_>, Vec<_>) = writes.chain(reads).unzip();
            peers.into_iter().try_for_each(|peer| self.abort_signal.check(peer, since))?;
            // Whatever went wrong shows in the next attempt.
            let _ = rustix::event::poll(&mut sockets, Some(&period));
        }
        Ok(())
    }
}
