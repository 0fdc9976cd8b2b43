//! Moves tensors between processes. A [`channel::Channel`] connects two of them. Between the ranks
//! of a job, a [`Transport`] does one thing, send to one rank while receiving from another, and a
//! [`Communicator`] builds all else on that.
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
mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use abort::{AbortSignal, Failure};
pub use communicator::{Communicator, Memory};
pub use gather::all_gather;
pub use link::{Link, link};
pub use mpi::Mpi;
pub use poll::{never_poll, poll};
pub use reduce::{Reducer, blend, scale};
pub use transport::{Receive, Sent, Transport};

/// Messages go in pieces of at most this size, which bounds the memory that they need on the way.
const PIECE: usize = 1 << 20;

/// Why a message did not arrive. The job cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// Another rank failed.
    #[error("another rank failed")]
    Aborted,
    /// This rank cannot go on.
    #[error("{0}")]
    Own(String),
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

/// So many bytes of `words`, which grow as needed and are aligned for every dtype.
fn aligned(words: &mut Vec<u64>, bytes: usize) -> &mut [u8] {
    words.resize(words.len().max(bytes.div_ceil(size_of::<u64>())), 0);
    &mut bytemuck::cast_slice_mut(words)[..bytes]
}

/// Locks `mutex` even after a panic, which must not keep the others from hearing of it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
