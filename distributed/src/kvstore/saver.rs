//! When a server writes a snapshot, and how that takes over from the log.

use std::path::PathBuf;
use std::sync::MutexGuard;
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_io::AtomicFile;
use hetr_runtime::Result;
use hetr_runtime::internal::at;

use super::journal::{self, Journal};
use super::protocol::Job;
use super::session::State;
use super::snapshot::Snapshot;
use super::table::Table;

/// A log may grow to this many bytes, or to [`LOG_GROWTH`] times the values if that is more.
const LOG_BYTES: u64 = 256 << 20;
const LOG_GROWTH: u64 = 8;

pub struct Saver {
    pub path: PathBuf,
    pub every: Duration,
    last: Instant,
    /// The table's changes, and whether the job was over, as the file has them.
    saved: Option<(u64, bool)>,
    /// Whether the file leads to the log that is being written.
    pub has_log: bool,
}

impl Saver {
    /// Fills an empty `table` from the snapshot at `path` and its log, and returns their job.
    pub fn open(path: PathBuf, every: Duration, table: &mut Table) -> Result<(Self, Option<Job>)> {
        let job = at(&path, |path| {
            let job = path.try_exists()?.then(|| Snapshot::restore(path, table)).transpose()?;
            AtomicFile::prepare(path).map(|()| job)
        })?;
        Ok((Self { path, every, last: Instant::now(), saved: None, has_log: false }, job))
    }

    /// Whether its time has come, or the log has grown long.
    pub fn is_due(&self, state: &State) -> bool {
        let values = state.table.parts.values().map(|part| part.value.bytes().len() as u64);
        let limit = LOG_BYTES.max(LOG_GROWTH * values.sum::<u64>());
        self.last.elapsed() > self.every
            || state.journal.as_ref().is_some_and(|journal| journal.bytes > limit)
    }

    /// Writes a snapshot if there is news, while the table goes on. The last one of a job, after
    /// which `is_last` promises no change, leaves no log.
    pub fn save(&mut self, mut state: MutexGuard<'_, State>, is_last: bool) -> Result<()> {
        let (now, wants_log) = ((state.table.changes, state.is_over()), !is_last);
        let has_news = self.saved != Some(now) || self.has_log != wants_log;
        let Some(job) = state.job.filter(|_| state.has_opened() && has_news) else { return Ok(()) };
        self.last = Instant::now();
        let snapshot = at(&self.path, |_| Snapshot::of(&state.table, job, now.1))?;
        let journal = &mut state.journal;
        let next = wants_log.then(|| Journal::start(&self.path, journal.as_mut()));
        match at(&self.path, |_| next.transpose()) {
            Ok(next) => *journal = next,
            Err(error) => {
                // The old file may now end in half a record.
                state.cannot_save(&error);
                return Err(error);
            }
        }
        let log = journal.as_ref().map(|journal| journal.id);
        drop(state);

        self.has_log &= wants_log;
        at(&self.path, |path| snapshot.write(path, log))?;
        (self.last, self.saved, self.has_log) = (Instant::now(), Some(now), wants_log);
        at(&self.path, |path| journal::remove(path, log))
    }
}
