//! Moves tensors between the ranks of a job. A [`Transport`] does one thing, send to one rank while
//! receiving from another, and a [`Communicator`] builds all else on that.
//!
//! This crate is internal to `hetr` and has no stable API.

mod abort;
pub mod channel;
pub mod clock;
pub mod codec;

mod communicator;
pub mod engine;
pub mod frame;
mod gather;
pub mod group;
mod link;
pub mod log;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
pub mod net;
mod poll;
mod reduce;
mod shared;
mod tcp;
pub mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use abort::{AbortSignal, Failure};
pub use communicator::{Communicator, Memory};
pub use gather::all_gather;
pub use link::{Link, link};
pub use mpi::Mpi;
pub use poll::{never_poll, poll};
pub use reduce::{Reducer, blend, scale};

/// Messages go in pieces of at most this size, which bounds the memory that they need on the way.
const PIECE: usize = 1 << 20;

/// Why a message did not arrive. The job cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// Another rank failed.
    #[error("another rank failed")]
    Aborted,
    /// A rank that this one waited for has left, or its connection broke.
    #[error("rank {rank} is gone")]
    Gone {
        /// That rank.
        rank: usize,
    },
    /// A message makes no sense.
    #[error("rank {from} sent a message that makes no sense")]
    Garbled {
        /// The sender.
        from: usize,
    },
    /// The ranks disagree on the size of a message.
    #[error("rank {from} sent {sent} bytes where {expected} were expected")]
    Size {
        /// The sender.
        from: usize,
        /// What it sent.
        sent: usize,
        /// What was expected.
        expected: usize,
    },
}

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

    /// Sends and receives, and returns when both buffers are free. A send may or may not wait for
    /// its receive. Callers must go in rounds, with each send in the round of its receive.
    fn send_receive(
        &mut self,
        send: Option<(usize, &[u8])>,
        receive: Option<(usize, &mut [u8])>,
    ) -> Result<(), Error>;

    /// The same, but hands what arrives to `read`. A transport that can show the message where it
    /// lies leaves `room` alone.
    fn send_read(
        &mut self,
        send: Option<(usize, &[u8])>,
        (from, room): (usize, &mut [u8]),
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Error> {
        self.send_receive(send, Some((from, room))).map(|()| read(room))
    }
}

impl<T: Transport + ?Sized> Transport for Box<T> {
    fn place(&self) -> (usize, usize) {
        (**self).place()
    }

    fn host(&self, rank: usize) -> usize {
        (**self).host(rank)
    }

    fn piece(&self, rank: usize) -> usize {
        (**self).piece(rank)
    }

    fn send_receive(
        &mut self,
        send: Option<(usize, &[u8])>,
        receive: Option<(usize, &mut [u8])>,
    ) -> Result<(), Error> {
        (**self).send_receive(send, receive)
    }

    fn send_read(
        &mut self,
        send: Option<(usize, &[u8])>,
        receive: (usize, &mut [u8]),
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Error> {
        (**self).send_read(send, receive, read)
    }
}

/// So many bytes of `words`, which grow as needed and are aligned for every dtype.
fn aligned(words: &mut Vec<u64>, bytes: usize) -> &mut [u8] {
    words.resize(words.len().max(bytes.div_ceil(size_of::<u64>())), 0);
    &mut bytemuck::cast_slice_mut(words)[..bytes]
}

/// Locks `mutex` even after a panic, which must not keep the others from hearing of it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
