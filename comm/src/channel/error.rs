//! Why a channel could not be made or used.

use std::io::{self, ErrorKind};

/// Why a channel could not be made or used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The other end has gone.
    #[error("the connection was closed")]
    Closed,
    /// The other end has been silent for the timeout.
    #[error("there was no answer in time")]
    TimedOut,
    /// Any other failure of the socket.
    #[error("{0}")]
    Io(String),
    /// The other end does not open as hetr does.
    #[error("the other end is not hetr")]
    NotHetr,
    /// The other end opens as hetr did before it had encryption.
    #[error("the other end is hetr 0.1.0, which does not encrypt; use one version of hetr")]
    Unencrypted,
    /// The ends have different secrets.
    #[error("the two ends have different secrets")]
    WrongSecret,
    /// The ends share the secret, but not their role or version.
    #[error("the other end speaks {theirs:?} and this one {ours:?}; use one version of hetr")]
    Protocol {
        /// That of the other end.
        theirs: String,
        /// That of this end.
        ours: String,
    },
    /// A message is longer than its receiver allows.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    TooLarge {
        /// What it claims.
        len: u64,
        /// What is allowed.
        limit: u64,
    },
    /// A message does not hold what was expected.
    #[error("a message is malformed: {0}")]
    Malformed(String),
    /// A secret, a certificate, an address or an interface cannot be used.
    #[error("{0}")]
    Setting(String),
}

impl Error {
    /// Whether the other end may only be late, or starting again.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Closed | Self::TimedOut | Self::Io(_))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => Self::Closed,
            WouldBlock | TimedOut => Self::TimedOut,
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}
