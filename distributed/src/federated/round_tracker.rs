//! Which clients have been given a task, and in which round. Only an upload for such an assignment
//! counts, so a late or repeated one never does.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_runtime::{Codec, Result};
use hetr_train::data::Arrays;

use super::network::payload;
use super::protocol::{Encoding, Task, Upload};
use super::{Aggregator, LOG, Update};

/// How a round went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Round {
    /// Counted from 1. A round that fails counts too.
    pub number: u64,
    /// The clients whose updates were taken, in ascending order.
    pub accepted: Vec<usize>,
    /// Those who missed the deadline, left, or sent a bad update, likewise.
    pub lost: Vec<usize>,
    /// How many uploads were bad, late or repeated.
    pub rejected: usize,
    /// The samples behind the accepted updates.
    pub samples: u64,
    /// The bytes of their arrays, as uploaded.
    pub uploaded: u64,
    /// Why the model stayed as it was, if it did.
    pub failure: Option<String>,
}

/// Clients, wherever they are.
pub trait Pool {
    /// Those that can be given a task.
    fn present(&self) -> Vec<Range<usize>>;

    /// Returns without waiting for anyone.
    fn assign(&mut self, task: &Task, model: &Arc<Arrays>) -> Result<()>;

    /// `None` if nothing happens before `deadline`.
    fn next(&mut self, deadline: Instant) -> Result<Option<Event>>;
}

pub enum Event {
    Joined,
    Upload(Upload, Arrays),
    /// A package was of no use, and it is not known whose update it was.
    Garbled,
    /// No more will come of the tasks of these clients.
    Left(Range<usize>),
}

struct Assignment {
    round: u64,
    due: Instant,
    /// What a compressed update is relative to.
    base: Option<Arc<Arrays>>,
}

pub struct RoundTracker<'p> {
    pub pool: &'p mut dyn Pool,
    assignments: BTreeMap<usize, Assignment>,
    encoding: Encoding,
    /// Of the round under way.
    report: Round,
}

impl<'p> RoundTracker<'p> {
    pub fn new(pool: &'p mut dyn Pool) -> Self {
        Self {
            pool,
            assignments: BTreeMap::new(),
            encoding: Encoding::default(),
            report: Round::default(),
        }
    }

    /// How many clients are at work.
    pub fn busy(&self) -> usize {
        self.assignments.len()
    }

    /// For each of the first `clients`, whether it is present, and has had no task in this round.
    pub fn idle(&self, clients: usize) -> Vec<bool> {
        let mut idle = vec![false; clients];
        self.pool.present().into_iter().for_each(|range| idle[range].fill(true));
        self.assignments
            .keys()
            .chain(&self.report.accepted)
            .chain(&self.report.lost)
            .for_each(|&client| idle[client] = false);
        idle
    }

    /// While no one is at work: catches up with who has come and gone, and waits at most for
    /// `timeout` until `wanted` clients are present. Returns how many are.
    pub fn wait_for_clients(&mut self, wanted: usize, timeout: Duration) -> Result<usize> {
        let end = Instant::after(timeout);
        loop {
            let present = self.pool.present().iter().map(Range::len).sum();
            match self.pool.next(if present < wanted { end } else { Instant::now() })? {
                None => return Ok(present),
                Some(Event::Upload(upload, _)) => self.reject(&upload, "it is late or repeated"),
                Some(Event::Garbled) => self.report.rejected += 1,
                Some(_) => {}
            }
            if end.remaining().is_zero() {
                return Ok(self.pool.present().iter().map(Range::len).sum());
            }
        }
    }

    pub fn assign(&mut self, task: Task, model: &Arc<Arrays>) -> Result<()> {
        self.pool.assign(&task, model)?;
        let (round, due) = (task.round, task.due());
        let base = (task.encoding.codec != Codec::None).then(|| model.clone());
        let assignments = task
            .clients
            .iter()
            .map(|&client| (client, Assignment { round, due, base: base.clone() }));
        self.assignments.extend(assignments);
        self.encoding = task.encoding;
        Ok(())
    }

    /// Feeds `aggregator` until no client is at work, or `enough` have been accepted. With such a
    /// number, it also breaks off without a report when a process joins, which may be given work.
    pub fn collect(
        &mut self,
        (number, model): (u64, &Arrays),
        aggregator: &mut dyn Aggregator,
        enough: Option<usize>,
    ) -> Result<Option<Round>> {
        self.report.number = number;
        // No assignment falls due before this.
        let mut due = Instant::now();
        while enough.is_none_or(|enough| self.report.accepted.len() < enough)
            && !self.assignments.is_empty()
        {
            match self.pool.next(due)? {
                Some(Event::Upload(upload, content)) => {
                    if let Some(update) = self.accept(upload, content, model) {
                        aggregator.add(update)?;
                    }
                }
                Some(Event::Left(clients)) => self.mark_lost(|client, _| clients.contains(&client)),
                Some(Event::Garbled) => self.report.rejected += 1,
                Some(Event::Joined) if enough.is_some() => return Ok(None),
                Some(Event::Joined) | None => {}
            }
            let now = Instant::now();
            if due <= now {
                self.mark_lost(|_, assignment| assignment.due <= now);
                due =
                    self.assignments.values().map(|assignment| assignment.due).min().unwrap_or(now);
            }
        }
        self.report.accepted.sort_unstable();
        self.report.lost.sort_unstable();
        Ok(Some(std::mem::take(&mut self.report)))
    }

    fn is_assigned(&self, client: usize, round: u64) -> bool {
        self.assignments.get(&client).is_some_and(|assignment| assignment.round == round)
    }

    fn mark_lost(&mut self, is_lost: impl Fn(usize, &Assignment) -> bool) {
        self.assignments.retain(|&client, assignment| {
            let is_lost = is_lost(client, assignment);
            self.report.lost.extend(is_lost.then_some(client));
            !is_lost
        });
    }

    fn accept(&mut self, mut upload: Upload, content: Arrays, model: &Arrays) -> Option<Update> {
        let round = upload.round;
        for &client in &upload.missing {
            if self.is_assigned(client, round) {
                self.assignments.remove(&client);
                self.report.lost.push(client);
            }
        }
        upload.clients.sort_unstable();
        upload.clients.dedup();
        if !upload.clients.iter().all(|&client| self.is_assigned(client, round)) {
            self.reject(&upload, "it is late or repeated");
            return None;
        }
        let assignment =
            upload.clients.iter().fold(None, |_, client| self.assignments.remove(client))?;
        let bytes = payload(&content);
        match self.encoding.unpack(assignment.base.as_deref().unwrap_or(model), content) {
            Ok(model) => {
                let (Upload { clients, samples, .. }, report) = (upload, &mut self.report);
                report.accepted.extend(&clients);
                report.samples = report.samples.saturating_add(samples);
                report.uploaded += bytes;
                Some(Update { clients, samples, staleness: report.number - round, model })
            }
            Err(problem) => {
                self.reject(&upload, &problem);
                self.report.lost.extend(upload.clients);
                None
            }
        }
    }

    fn reject(&mut self, Upload { round, clients, .. }: &Upload, problem: &str) {
        hetr_comm::warn!(target: LOG, "rejected the update of clients {clients:?} for round {round}: {problem}");
        self.report.rejected += 1;
    }
}
