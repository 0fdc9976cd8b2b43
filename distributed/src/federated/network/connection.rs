//! The packages that are queued for one channel, and the memory of those that arrive from it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hetr_comm::channel::{Channel, Error, Prefix, Sender};
use rustix::event::PollFlags;

use super::package::{Outgoing, Package, decode};

/// The memory for packages that are arriving or wait to be received, over all connections. One
/// package alone may be larger. Beyond it each connection gets one package, in a temporary file
/// unless it is small, so that neither many senders fill the memory nor a slow one holds up others.
const BUDGET: u64 = 1 << 22;
/// The least that a package counts for.
const SMALL: u64 = 1 << 10;
/// How many reads or writes a connection gets before the next is served.
const MAX_CALLS: usize = 32;

/// A count of bytes in use.
#[derive(Clone, Default)]
pub struct Usage(Arc<AtomicU64>);

/// Bytes that count until this is dropped.
struct Reservation(Usage, u64);

impl Usage {
    fn bytes(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn reserve(&self, bytes: u64) -> Reservation {
        self.0.fetch_add(bytes, Relaxed);
        Reservation(self.clone(), bytes)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

/// A package that is arriving, or has arrived.
pub struct Incoming {
    pub prefix: Prefix,
    bytes: Vec<u8>,
    file: Option<File>,
    _reservations: [Reservation; 2],
}

impl Incoming {
    /// Gives up its room too.
    pub fn decode(self) -> Result<Package, String> {
        let Some(mut file) = self.file else { return decode(self.prefix, &self.bytes[..]) };
        file.rewind().map_err(|error| error.to_string())?;
        decode(self.prefix, BufReader::new(file))
    }
}

/// What the connections of a network share.
pub struct Context {
    /// Of one package, in bytes.
    pub limit: u64,
    pub memory: Usage,
    pub is_closing: bool,
    pub scratch: Vec<u8>,
}

pub struct Connection {
    channel: Channel,
    /// Whether it may get on without waiting for its socket.
    pub is_ready: bool,
    /// The next package, while it waits for room.
    paused: Option<Prefix>,
    incoming: Option<Incoming>,
    /// Its packages that have not been received.
    waiting: Usage,
    outbox: VecDeque<Outgoing>,
    /// How much of the first in `outbox` has gone.
    sent: usize,
}

impl Connection {
    pub fn new(channel: Channel) -> Self {
        let (paused, incoming, waiting, outbox, sent) = Default::default();
        Self { channel, is_ready: true, paused, incoming, waiting, outbox, sent }
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.outbox.iter().map(|package| package.wire().max(SMALL)).sum::<u64>() < BUDGET
    }

    pub fn push(&mut self, package: Outgoing) {
        // Models of past rounds must not pile up for a slow rank. The first may be under way.
        let mut is_first = true;
        self.outbox.retain(|queued| {
            std::mem::take(&mut is_first)
                || queued.expires.is_none_or(|end| !end.remaining().is_zero())
        });
        self.outbox.push_back(package);
        self.is_ready = true;
    }

    /// What holds its socket, and what it waits for there.
    pub fn interest(&self) -> (Sender, PollFlags) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.paused.is_none());
        flags.set(PollFlags::OUT, self.has_unsent());
        (self.channel.sender().clone(), flags)
    }

    /// Writes and reads for a while, or up to the end of a package. An error ends the connection.
    pub fn advance(&mut self, context: &mut Context) -> Result<Option<Incoming>, Error> {
        if !self.is_ready && self.paused.is_none() {
            return Ok(None);
        }
        self.is_ready = (0..MAX_CALLS).all(|_| self.write(context));
        for _ in 0..MAX_CALLS {
            if !self.read(context)? {
                return Ok(None);
            } else if self.incoming.is_some() && self.channel.unread() == 0 {
                break;
            }
        }
        self.is_ready = true;
        Ok(self.incoming.take_if(|_| self.channel.unread() == 0))
    }

    /// Whether anything moved.
    fn write(&mut self, context: &Context) -> bool {
        let (sender, before) = (self.channel.sender(), self.sent);
        let Some(package) = self.outbox.front() else {
            if context.is_closing {
                // Closing outright would discard what the other end has yet to read.
                sender.finish();
            }
            return false;
        };
        match sender.try_send(package.parts(), &mut self.sent) {
            Ok(false) => return self.sent > before,
            Ok(true) => _ = self.outbox.pop_front(),
            // What the other end sent before it left is still to be read.
            Err(_) => self.outbox.clear(),
        }
        self.sent = 0;
        true
    }

    /// Whether anything moved.
    fn read(&mut self, context: &mut Context) -> Result<bool, Error> {
        let Some(package) = &mut self.incoming else {
            if self.paused.is_none() {
                self.channel.set_limit(context.limit);
                self.paused = self.channel.try_begin()?;
            }
            let Some(prefix) = self.paused else { return Ok(false) };
            self.incoming = self.make_room(prefix, &context.memory)?;
            return Ok(self.paused.take_if(|_| self.incoming.is_some()).is_some());
        };
        let count = self.channel.try_read(&mut context.scratch)?;
        match &mut package.file {
            Some(file) => file.write_all(&context.scratch[..count])?,
            None => package.bytes.extend_from_slice(&context.scratch[..count]),
        }
        Ok(count > 0)
    }

    fn make_room(&self, prefix: Prefix, memory: &Usage) -> Result<Option<Incoming>, Error> {
        let (cost, held) = (prefix.total().max(SMALL), memory.bytes());
        let fits = held == 0 || held.saturating_add(cost) <= BUDGET;
        if !fits && self.waiting.bytes() > 0 {
            return Ok(None);
        }
        let no_file = |error| Error::Io(format!("no temporary file for its package: {error}"));
        let file = (!fits && cost > SMALL).then(tempfile::tempfile).transpose().map_err(no_file)?;
        let (in_memory, mut bytes) = (if file.is_some() { 0 } else { cost }, Vec::new());
        bytes.try_reserve_exact(in_memory as usize).map_err(io::Error::from)?;
        let _reservations = [memory.reserve(in_memory), self.waiting.reserve(cost)];
        Ok(Some(Incoming { prefix, bytes, file, _reservations }))
    }
}
