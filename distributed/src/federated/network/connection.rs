//! Frames in and out of one socket that never blocks.
//!
//! Each end first sends a [`Greeting`]. After that come frames, and heartbeats when it has nothing
//! else to say.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_comm::net::Error;
use rustix::event::PollFlags;

use super::package::{HEADER_BYTES, Records, header, parse_header};
use super::stream::Stream;

/// The memory for frames that are arriving or wait to be received, over all connections. One frame
/// alone may be larger. Beyond it each connection gets one frame, in a temporary file unless it is
/// small, so that neither many senders fill the memory nor a slow one holds up the others.
const BUDGET: u64 = 1 << 22;
/// The least that a frame counts for.
const SMALL: u64 = 1 << 10;
/// The length in the header of a heartbeat.
const HEARTBEAT: u64 = u64::MAX;
/// Heartbeats cannot keep up with less.
pub const MIN_TIMEOUT: Duration = Duration::from_millis(100);
/// How many reads or writes a connection gets before the next has its turn.
const TURN: usize = 32;

#[derive(Clone, Copy)]
pub struct Greeting {
    pub rank: usize,
    pub world_size: usize,
    /// The silence after which this end gives up on the other.
    pub timeout: Duration,
}

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        let milliseconds = self.timeout.as_millis().try_into().unwrap_or(u32::MAX);
        [self.rank as u32, self.world_size as u32, milliseconds].map(u32::to_le_bytes).concat()
    }

    /// The other end's, if it fits this one.
    pub fn answer(self, bytes: [u8; HEADER_BYTES]) -> Result<Self, Error> {
        let word = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]);
        let (rank, world_size, own) = (word(0) as usize, word(1) as usize, self.world_size);
        if world_size != own || rank >= own || (rank == 0) == (self.rank == 0) {
            let problem =
                format!("it is rank {rank} of {world_size}, and the world here has {own}");
            return Err(Error::Setting(problem));
        }
        Ok(Self {
            rank,
            world_size,
            timeout: Duration::from_millis(word(2).into()).max(MIN_TIMEOUT),
        })
    }
}

/// A count of bytes in use.
#[derive(Clone, Default)]
pub struct Account(Arc<AtomicU64>);

struct Charge(Account, u64);

impl Account {
    fn balance(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn charge(&self, bytes: u64) -> Charge {
        self.0.fetch_add(bytes, Relaxed);
        Charge(self.clone(), bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

/// A frame that is arriving, or has arrived.
pub struct Incoming {
    pub code: u32,
    pub len: u64,
    missing: u64,
    bytes: Vec<u8>,
    file: Option<File>,
    _charges: [Charge; 2],
}

impl Incoming {
    /// Its records.
    pub fn read(&mut self) -> io::Result<&[u8]> {
        if let Some(mut file) = self.file.take() {
            file.rewind()?;
            file.read_to_end(&mut self.bytes)?;
        }
        Ok(&self.bytes)
    }
}

/// A frame that is to be sent.
pub struct Outgoing {
    header: Vec<u8>,
    records: Vec<Arc<Records>>,
    sent: usize,
    /// When it is no longer worth starting.
    pub expires: Option<Instant>,
}

impl Outgoing {
    pub fn new(code: u32, records: Vec<Arc<Records>>) -> Self {
        let len = records.iter().map(|it| it.bytes.len() as u64).sum();
        Self { records, ..Self::raw(header(code, len)) }
    }

    fn raw(header: Vec<u8>) -> Self {
        Self { header, records: Vec::new(), sent: 0, expires: None }
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        [&self.header[..]].into_iter().chain(self.records.iter().map(|it| &it.bytes[..]))
    }

    pub fn wire(&self) -> u64 {
        self.parts().map(|part| part.len() as u64).sum()
    }

    pub fn payload(&self) -> u64 {
        self.records.iter().map(|it| it.payload).sum()
    }

    fn next_bytes(&self) -> Option<&[u8]> {
        let mut skip = self.sent;
        self.parts().find_map(|part| {
            let rest = part.get(skip..).filter(|rest| !rest.is_empty());
            skip = skip.saturating_sub(part.len());
            rest
        })
    }
}

/// What the connections of a network share.
pub struct Terms {
    pub own: Greeting,
    /// Of the records of one frame, in bytes.
    pub limit: u64,
    pub memory: Account,
    pub is_closing: bool,
}

pub enum Heard {
    Greeting,
    Frame(Incoming),
}

pub struct Connection {
    stream: Stream,
    /// Once it has greeted.
    pub peer: Option<Greeting>,
    header: Vec<u8>,
    incoming: Option<Incoming>,
    /// Its frames that have not been received.
    waiting: Account,
    outbox: VecDeque<Outgoing>,
    /// What is worth trying, because it did not block when last tried.
    pub ready: PollFlags,
    /// Whether the next frame has to wait for room.
    is_paused: bool,
    is_writing: bool,
    is_shut: bool,
    heard: Instant,
    spoke: Instant,
}

impl Connection {
    /// Without a `peer`, the greetings are still to be exchanged.
    pub fn new(stream: Stream, own: Greeting, peer: Option<Greeting>) -> io::Result<Self> {
        stream.socket.set_nonblocking(true)?;
        Ok(Self {
            stream,
            peer,
            header: Vec::new(),
            incoming: None,
            waiting: Account::default(),
            outbox: peer.is_none().then(|| Outgoing::raw(own.to_bytes())).into_iter().collect(),
            ready: PollFlags::IN | PollFlags::OUT,
            is_paused: false,
            is_writing: true,
            is_shut: false,
            heard: Instant::now(),
            spoke: Instant::now(),
        })
    }

    pub fn has_unsent(&self) -> bool {
        self.outbox.iter().any(|it| !it.records.is_empty())
    }

    pub fn has_room(&self) -> bool {
        self.outbox.iter().map(|it| it.wire().max(SMALL)).sum::<u64>() < BUDGET
    }

    pub fn push(&mut self, frame: Outgoing) {
        let now = Instant::now();
        self.outbox.retain(|it| it.sent > 0 || it.expires.is_none_or(|moment| moment > now));
        self.outbox.push_back(frame);
        self.is_writing = true;
    }

    /// Its socket, and what it has to do there.
    pub fn interest(&self) -> (Arc<TcpStream>, PollFlags) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, !self.is_paused);
        flags.set(PollFlags::OUT, self.is_writing);
        (self.stream.socket.clone(), flags)
    }

    /// Reads and writes for a turn. An error ends the connection.
    pub fn advance(&mut self, terms: &Terms, scratch: &mut [u8]) -> Result<Option<Heard>, Error> {
        if !self.is_writing && self.peer.is_some_and(|it| self.spoke.elapsed() > it.timeout / 4) {
            self.push(Outgoing::raw(header(0, HEARTBEAT)));
        }
        match self.write(terms) {
            Err(error) if would_block(&error) => self.ready.remove(PollFlags::OUT),
            // What the other end sent before it left is still to be read.
            Err(_) => self.is_shut = true,
            Ok(()) => {}
        }
        for _ in 0..TURN {
            if let Some(frame) = self.incoming.take_if(|frame| frame.missing == 0) {
                return Ok(Some(Heard::Frame(frame)).filter(|_| !terms.is_closing));
            }
            if let Ok(header) = <[u8; HEADER_BYTES]>::try_from(&self.header[..]) {
                self.heard = Instant::now();
                if self.peer.is_none() {
                    self.peer = Some(terms.own.answer(header)?);
                    self.header.clear();
                    return Ok(Some(Heard::Greeting));
                }
                self.begin(parse_header(header), terms)?;
                if self.is_paused {
                    break;
                }
            } else if !self.ready.contains(PollFlags::IN) || !self.read(scratch)? {
                self.ready.remove(PollFlags::IN);
                return match self.heard.elapsed() > terms.own.timeout {
                    true => Err(Error::Silent),
                    false => Ok(None),
                };
            }
        }
        Ok(None)
    }

    /// Finds room for the frame that a header announces, or pauses.
    fn begin(&mut self, (code, len): (u32, u64), terms: &Terms) -> Result<(), Error> {
        if len != HEARTBEAT {
            if len > terms.limit {
                return Err(Error::TooLarge { len, limit: terms.limit });
            }
            let (cost, held) = (len.max(SMALL), terms.memory.balance());
            let fits = held == 0 || held.saturating_add(cost) <= BUDGET;
            self.is_paused = !fits && self.waiting.balance() > 0;
            if self.is_paused {
                return Ok(());
            }
            let no_file = |error| Error::Io(format!("no temporary file for its frame: {error}"));
            let file = (!fits && len > SMALL).then(tempfile::tempfile).transpose();
            let (file, mut bytes) = (file.map_err(no_file)?, Vec::new());
            let in_memory = if file.is_some() { 0 } else { cost };
            bytes.try_reserve_exact(in_memory as usize).map_err(io::Error::from)?;
            let _charges = [terms.memory.charge(in_memory), self.waiting.charge(cost)];
            self.incoming = Some(Incoming { code, len, missing: len, bytes, file, _charges });
        }
        self.header.clear();
        Ok(())
    }

    /// Whether there was anything to read.
    fn read(&mut self, scratch: &mut [u8]) -> Result<bool, Error> {
        let wanted = match &self.incoming {
            Some(frame) => frame.missing.min(scratch.len() as u64) as usize,
            None => HEADER_BYTES - self.header.len(),
        };
        let bytes = match self.stream.read(&mut scratch[..wanted]) {
            Err(error) if would_block(&error) => return Ok(false),
            Ok(0) => return Err(Error::Closed),
            count => &scratch[..count?],
        };
        self.heard = Instant::now();
        let Some(frame) = &mut self.incoming else {
            self.header.extend_from_slice(bytes);
            return Ok(true);
        };
        frame.missing -= bytes.len() as u64;
        match &mut frame.file {
            Some(file) => file.write_all(bytes)?,
            None => frame.bytes.extend_from_slice(bytes),
        }
        Ok(true)
    }

    fn write(&mut self, terms: &Terms) -> io::Result<()> {
        if self.is_shut {
            self.outbox.clear();
            (self.is_writing, self.spoke) = (false, Instant::now());
            return Ok(());
        }
        for _ in 0..if self.ready.contains(PollFlags::OUT) { TURN } else { 0 } {
            let Some(frame) = self.outbox.front_mut() else {
                self.stream.flush()?;
                (self.is_writing, self.is_shut) = (false, terms.is_closing);
                // Closing outright would discard what the other end has yet to read.
                return if self.is_shut {
                    self.stream.socket.shutdown(Shutdown::Write)
                } else {
                    Ok(())
                };
            };
            match frame.next_bytes() {
                Some(bytes) => frame.sent += self.stream.write(bytes)?,
                None => _ = self.outbox.pop_front(),
            }
            self.spoke = Instant::now();
        }
        Ok(())
    }
}

fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
