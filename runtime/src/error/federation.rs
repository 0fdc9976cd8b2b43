//! What a federation can refuse or lose.

/// What went wrong between the members of a federation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FederationError {
    /// Rank 0 could not listen, or another could not reach it.
    #[error("cannot connect at {address}: {problem}")]
    #[non_exhaustive]
    Connect {
        /// The address of rank 0.
        address: String,
        /// What is wrong.
        problem: String,
    },
    /// A connection has ended.
    #[error("rank {rank} is gone: {cause}")]
    #[non_exhaustive]
    Gone {
        /// The other end.
        rank: usize,
        /// Why.
        cause: String,
    },
    /// A package was not sent.
    #[error("rank {rank} is not connected, or takes no more packages")]
    #[non_exhaustive]
    Timeout {
        /// The receiver.
        rank: usize,
    },
    /// A package cannot be used. The connection still can.
    #[error("rank {rank} sent a bad package: {problem}")]
    #[non_exhaustive]
    Malformed {
        /// The sender.
        rank: usize,
        /// What is wrong.
        problem: String,
    },
    /// The server does not take these clients.
    #[error("the server refused: {0}")]
    Refused(String),
    /// A round could not start.
    #[error("only {present} clients are connected, and a round needs {quorum}")]
    #[non_exhaustive]
    TooFew {
        /// Those that came in time.
        present: usize,
        /// The least that will do.
        quorum: usize,
    },
}
