//! What a store can refuse or lose.

use serde::{Deserialize, Serialize};

use crate::Key;

/// Why a call of a `KvStore` failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StoreError {
    /// The call does not fit a key.
    #[error("key {key} {problem}")]
    #[non_exhaustive]
    Key {
        /// The key.
        key: Key,
        /// What is wrong.
        problem: String,
    },
    /// A worker is gone, has never come, or does not fit the others.
    #[error("rank {rank} {problem}")]
    #[non_exhaustive]
    Worker {
        /// Its rank.
        rank: usize,
        /// What became of it.
        problem: String,
    },
    /// A server is gone, or has refused this worker. The store is of no more use.
    #[error("rank {rank} cannot use server {server} at {address}: {problem}")]
    #[non_exhaustive]
    Server {
        /// The rank of this worker.
        rank: usize,
        /// The server's place in the list.
        server: usize,
        /// Its address.
        address: String,
        /// What is wrong.
        problem: String,
    },
    /// Every worker waits for another, in the calls that this lists.
    #[error("the workers wait for each other: {0}")]
    Deadlock(String),
}
