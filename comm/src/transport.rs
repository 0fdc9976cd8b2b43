//! What threads, shared memory, TCP and MPI have in common.

use crate::{Error, PIECE};

/// Reliable, ordered messages between ranks.
pub trait Transport {
    /// This rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// A number that is the same for the ranks of one host.
    fn host(&self, _rank: usize) -> usize {
        0
    }

    /// The size of message, up to 1 MiB, that travels best to and from `rank`.
    fn piece(&self, _rank: usize) -> usize {
        PIECE
    }

    /// Whether the job has failed.
    fn is_aborted(&self) -> bool;

    /// Sends and receives, and returns when both buffers are free. A send may or may not wait for
    /// its receive. Callers must go in rounds, with each send in the round of its receive.
    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error>;
}

/// A rank and what goes to it, if anything is sent.
pub type Sent<'a> = Option<(usize, &'a [u8])>;

type Reader<'a> = &'a mut dyn FnMut(&[u8]);

/// A message that is expected.
pub struct Receive<'a> {
    pub(crate) from: usize,
    /// It has the length of the message.
    pub(crate) room: &'a mut [u8],
    read: Option<Reader<'a>>,
}

impl<'a> Receive<'a> {
    pub(crate) fn fill(from: usize, room: &'a mut [u8]) -> Option<Self> {
        Some(Self { from, room, read: None })
    }

    /// Hands the message to `read`: where it lies if it comes in one part, and otherwise in `room`.
    pub(crate) fn read(from: usize, room: &'a mut [u8], read: Reader<'a>) -> Option<Self> {
        Some(Self { from, room, read: Some(read) })
    }

    /// Refuses a message of another length.
    pub(crate) fn check(&self, sent: usize) -> Result<(), Error> {
        let (from, expected) = (self.from, self.room.len());
        if sent == expected { Ok(()) } else { Err(Error::Size { from, sent, expected }) }
    }

    /// Takes the next part of the message, which starts at `offset`.
    pub(crate) fn put(&mut self, offset: usize, part: &[u8]) {
        if let Some(read) = self.read.as_mut().filter(|_| part.len() == self.room.len()) {
            return read(part);
        }
        self.room[offset..][..part.len()].copy_from_slice(part);
        if offset + part.len() == self.room.len() {
            self.finish();
        }
    }

    /// Says that the whole message is in `room`.
    pub(crate) fn finish(&mut self) {
        self.read.iter_mut().for_each(|read| read(self.room));
    }
}

impl<T: Transport + ?Sized> Transport for Box<T> {
    fn is_aborted(&self) -> bool {
        (**self).is_aborted()
    }

    fn place(&self) -> (usize, usize) {
        (**self).place()
    }

    fn host(&self, rank: usize) -> usize {
        (**self).host(rank)
    }

    fn piece(&self, rank: usize) -> usize {
        (**self).piece(rank)
    }

    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error> {
        (**self).send_receive(send, receive)
    }
}
