//! What ends the waits of a transport whose peers are other processes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Error, clock, lock};

/// What a rank sent before it left arrives within this time.
const IN_FLIGHT: Duration = Duration::from_secs(3);
/// After waiting this long for a peer, the way to it is tested.
const SUSPICIOUS: Duration = Duration::from_secs(2);

/// The first thing that went wrong in a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The rank that failed, and its host. None if it was the job as a whole.
    pub origin: Option<(usize, String)>,
    /// Why.
    pub cause: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Some((rank, host)) => write!(f, "rank {rank} on {host} failed: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

/// What a rank knows of the fate of the others. A transport that waits must [`check`](Self::check)
/// it at least every [`Self::PERIOD`].
#[derive(Debug, Default)]
pub struct AbortSignal {
    failure: OnceLock<Failure>,
    left: Mutex<BTreeMap<usize, clock::Instant>>,
    awaited: Mutex<BTreeSet<usize>>,
}

impl AbortSignal {
    /// The longest that a transport sleeps at a time.
    pub const PERIOD: Duration = Duration::from_millis(50);

    /// Whether it is still worth waiting for `peer`, from whom nothing has come `since`.
    pub fn check(&self, peer: usize, since: Instant) -> Result<(), Error> {
        if self.failure.get().is_some() {
            return Err(Error::Aborted);
        } else if since.elapsed() > SUSPICIOUS {
            if lock(&self.left).get(&peer).is_some_and(|left| left.elapsed() > IN_FLIGHT) {
                return Err(Error::Gone { rank: peer });
            }
            lock(&self.awaited).insert(peer);
        }
        Ok(())
    }

    /// Why the job has ended, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    /// Ends all waits. The first failure stays.
    pub fn raise(&self, failure: Failure) {
        let _ = self.failure.set(failure);
    }

    pub(crate) fn note_left(&self, rank: usize) {
        lock(&self.left).entry(rank).or_insert_with(clock::Instant::now);
    }

    pub(crate) fn has_left(&self, rank: usize) -> bool {
        lock(&self.left).contains_key(&rank)
    }

    /// The peers that have kept this rank waiting since the last call.
    pub(crate) fn take_awaited(&self) -> BTreeSet<usize> {
        std::mem::take(&mut lock(&self.awaited))
    }
}
