//! What a child reports of a call that is timed.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::action::{Action, Kind};

/// Where the time of one run went. All spans count from its start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Timings {
    /// The child.
    pub rank: usize,
    /// The start, by the clock of its host.
    pub began: SystemTime,
    /// All of it.
    pub total: Duration,
    /// Each kernel in order.
    pub kernels: Vec<Range<Duration>>,
    /// Each step that is no kernel, in order.
    pub comm_steps: Vec<CommStep>,
}

/// A step that is no kernel.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommStep {
    /// What it does or waits for, in the user's words.
    pub label: String,
    /// The ranks that take part. A wait has none.
    pub ranks: Vec<usize>,
    /// While it held up the kernels.
    pub span: Range<Duration>,
    /// While its messages travelled, if it only started them.
    pub beside: Option<Range<Duration>>,
    /// For a wait, how many of the communication steps it waits for.
    pub awaits: Option<usize>,
}

/// The instants of a run.
pub struct Record {
    began: SystemTime,
    since: Instant,
    pub kernels: Vec<Range<Instant>>,
    pub comm_steps: Vec<Range<Instant>>,
    /// Of the transfers that ran beside kernels.
    pub transfers: Vec<Range<Instant>>,
}

impl Record {
    pub fn new() -> Self {
        let (kernels, comm_steps, transfers) = Default::default();
        Self { began: SystemTime::now(), since: Instant::now(), kernels, comm_steps, transfers }
    }

    /// Puts the timings at the end of `reply`, and then their length.
    pub fn append(self, rank: usize, actions: &[Action], reply: &mut Vec<u8>) {
        let Self { began, since, kernels, comm_steps, transfers } = self;
        let span = |instants: Range<Instant>| instants.start - since..instants.end - since;
        let mut transfers = transfers.into_iter().map(span);
        let comm_step = |(action, held): (&Action, _)| CommStep {
            label: action.label.clone(),
            ranks: action.ranks.clone(),
            span: span(held),
            beside: action.is_transfer().then(|| transfers.next()).flatten(),
            awaits: if let Kind::Wait(count) = action.kind { Some(count) } else { None },
        };
        let (total, comm_steps) =
            (since.elapsed(), actions.iter().zip(comm_steps).map(comm_step).collect());
        let timings = Timings {
            rank,
            began,
            total,
            kernels: kernels.into_iter().map(span).collect(),
            comm_steps,
        };
        let bytes = postcard::to_stdvec(&timings).expect("times are plain data");
        reply.extend_from_slice(&bytes);
        reply.extend((bytes.len() as u64).to_le_bytes());
    }
}

impl Timings {
    /// Takes them off the end of a reply, which leaves the results.
    pub fn take(reply: &mut Vec<u8>) -> Self {
        let (rest, len) = reply.split_last_chunk().expect("a child of this version wrote it");
        let start = rest.len() - u64::from_le_bytes(*len) as usize;
        let timings =
            postcard::from_bytes(&rest[start..]).expect("a child of this version wrote it");
        reply.truncate(start);
        timings
    }
}
