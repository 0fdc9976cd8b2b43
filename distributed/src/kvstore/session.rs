//! A server's dealings with its workers: who is there, and who waits for whom.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hetr_comm::channel::{self, Channel, Sender};
use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_graph::Array;
use hetr_launcher::MAX_DEVICES;
use hetr_runtime::internal::{at, errors};
use hetr_runtime::{Error, Result};

use super::Outcome;
use super::StoreError;
use super::journal::Journal;
use super::protocol::{
    Answer, FromServer, FromWorker, Hello, Job, Op, REPORT_INTERVAL, Reply, Timeouts, Welcome,
    prepare,
};
use super::saver::Saver;
use super::table::{Progress, Table};
use super::tensor_type::TensorType;

/// How long all workers must be blocked at once. Far longer than their reports can be out of date.
const DEADLOCK: Duration = Duration::from_secs(2);

#[derive(Default)]
enum Presence {
    #[default]
    Absent,
    Here(Sender),
    /// With how it went, unless it said goodbye.
    Gone(Instant, Option<channel::Error>),
}

#[derive(Default)]
struct Peer {
    presence: Presence,
    host: String,
    session: u64,
    /// Counts its connections, so that the end of an old one means nothing.
    connection: u64,
    /// What ends the call in which it is blocked, and since when.
    deadlock: Option<(Instant, StoreError)>,
}

#[derive(Default)]
pub struct State {
    pub table: Table,
    /// That of the snapshot, until a worker has come.
    pub job: Option<Job>,
    pub journal: Option<Journal>,
    /// Whether no worker that is away will come, so that none is waited for.
    pub is_ending: bool,
    /// Why the server cannot keep its word, and so serves no more.
    failure: Option<String>,
    peers: Vec<Peer>,
    /// When the first worker came, and the timeouts of the latest.
    opened: Option<(Instant, Timeouts)>,
}

/// A worker's reports that one call of its waits for other workers.
struct Blocked {
    call: (u64, String),
    first: Instant,
    last: Instant,
}

#[derive(Default)]
pub struct Shared {
    pub state: Mutex<State>,
    pub saver: Option<Mutex<Saver>>,
    /// Whether each call is answered only when it is in the snapshot, and not just in the log.
    is_exact: bool,
    changed: Condvar,
    /// Apart from `state`, so that a slow update keeps no one from reporting.
    blocked: Mutex<std::collections::BTreeMap<usize, Blocked>>,
}

impl State {
    pub fn has_opened(&self) -> bool {
        self.opened.is_some()
    }

    /// Why `rank` is no longer waited for, if it is not.
    fn loss(&self, rank: usize) -> Option<String> {
        let ((opened, timeouts), Peer { presence, host, .. }) = (self.opened?, &self.peers[rank]);
        match presence {
            Presence::Absent if opened.elapsed() > timeouts.start => {
                Some(format!("has not come within {:?}", timeouts.start))
            }
            Presence::Absent if self.is_ending => Some("has not come before the job's end".into()),
            Presence::Gone(since, cause)
                if self.is_ending || since.elapsed() >= timeouts.rejoin =>
            {
                Some(match cause {
                    Some(cause) => format!("on {host} is gone ({cause})"),
                    None => format!("on {host} has dropped its store without `finish`"),
                })
            }
            _ => None,
        }
    }

    fn has_left(&self, rank: usize) -> bool {
        matches!(self.peers[rank].presence, Presence::Gone(_, None))
    }

    /// Whether all workers have said goodbye.
    pub fn is_over(&self) -> bool {
        (0..self.peers.len()).all(|rank| self.has_left(rank))
    }

    pub fn cannot_save(&mut self, error: &Error) {
        self.failure.get_or_insert(format!("it cannot save the pushes: {error}"));
    }

    /// Carries out `op` on the table, and logs it if that has changed.
    fn apply(&mut self, rank: usize, op: &Op, body: &mut Option<Arc<Array>>) -> Outcome<Progress> {
        let (before, logged) =
            (self.table.changes, self.journal.as_ref().and_then(|_| body.clone()));
        let mut progress = Ok(Progress::Done(Answer::number(0)));
        if self.failure.is_none() {
            progress = self.table.apply(rank, op, body);
        }
        let has_changed = self.table.changes != before || matches!(op, Op::SetWorkerState(_));
        if let Some(journal) = &mut self.journal
            && (has_changed && progress.is_ok() && self.failure.is_none())
            && let Err(error) =
                at(&journal.path.clone(), |_| journal.append(rank, op, logged.as_deref()))
        {
            self.cannot_save(&error);
        }
        if matches!(op, Op::Leave) { progress } else { self.check(rank).and(progress) }
    }

    /// Fails once the server cannot go on.
    fn check(&self, rank: usize) -> Outcome<()> {
        let Some(failure) = &self.failure else { return Ok(()) };
        let server = self.job.map_or(0, |job| job.server);
        Err(errors::store_worker(rank, format!("cannot use server {server}: {failure}")))
    }

    /// How the job has ended, once no worker is here or expected.
    pub fn ending(&self) -> Option<Result<()>> {
        let mut ending = self.opened.map(|_| Ok(()))?;
        for rank in (0..self.peers.len()).rev() {
            let is_here = matches!(self.peers[rank].presence, Presence::Here(_));
            if self.table.workers[rank].state.has_finished && self.has_left(rank) {
                continue;
            }
            let problem = self.loss(rank).filter(|_| !is_here)?;
            if !self.has_left(rank) && !self.table.workers[rank].state.has_finished {
                ending = Err(errors::store_worker(rank, problem).into());
            }
        }
        let failed = |failure| Err(Error::Setting(format!("the server has failed: {failure}")));
        Some(self.failure.as_ref().map_or(ending, failed))
    }

    fn open(&mut self, job: Job, timeouts: Timeouts) -> Result<(), String> {
        let place = |job: Job| (job.server, job.servers);
        match self.job {
            Some(own) if own != job && self.has_opened() => {
                return Err(format!("it is {own}, not {job}"));
            }
            Some(own) if place(own) != place(job) => {
                return Err(format!("its snapshot is that of {own}, not of {job}"));
            }
            _ if self.has_opened() => {}
            own => {
                if own != Some(job) || self.table.workers.len() != job.workers {
                    self.table.begin(job.workers, job.is_async);
                }
                self.peers.resize_with(job.workers, Peer::default);
            }
        }
        self.job = Some(job);
        self.opened = Some((self.opened.map_or_else(Instant::now, |(since, _)| since), timeouts));
        Ok(())
    }
}

impl Shared {
    pub fn new(state: State, saver: Option<Saver>) -> Self {
        let is_exact = saver.as_ref().is_some_and(|saver| saver.every.is_zero());
        Self { state: Mutex::new(state), saver: saver.map(Mutex::new), is_exact, ..Self::default() }
    }

    fn wait<'a>(&self, state: MutexGuard<'a, State>, most: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, most).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Writes a snapshot if one `is_due`, or if the workers have all left.
    pub fn save(&self, is_due: impl FnOnce(&Saver, &State) -> bool) -> Result<()> {
        let Some(mut saver) = self.saver.as_ref().map(lock) else { return Ok(()) };
        let state = lock(&self.state);
        let is_over = state.is_over();
        if is_over || is_due(&saver, &state) { saver.save(state, is_over) } else { Ok(()) }
    }

    /// Gives the worker its place, and returns the number of this connection.
    fn admit(&self, hello: &Hello, sender: Sender) -> Result<u64, String> {
        let &Hello { job, rank, session, timeouts, .. } = hello;
        if rank >= job.workers || job.workers > MAX_DEVICES {
            return Err(format!("there is no rank {rank} of {}", job.workers));
        }
        let (mut state, since) = (lock(&self.state), Instant::now());
        state.open(job, timeouts)?;
        while let Peer { presence: Presence::Here(old), session: theirs, host, .. } =
            &state.peers[rank]
        {
            if *theirs == session {
                old.close();
                break;
            } else if since.elapsed() > timeouts.heartbeat + 4 * REPORT_INTERVAL {
                // By now a dead one would have been found out.
                return Err(format!("another rank {rank} is there already, on {host}"));
            }
            state = self.wait(state, REPORT_INTERVAL);
        }
        let is_over = state.table.workers[rank].state.has_finished && state.has_left(rank);
        if is_over && timeouts.rejoin.is_zero() {
            return Err(format!("rank {rank} has finished, and servers serve only one store"));
        }
        let mut own = hello.pushes.iter().filter(|((server, _), _)| *server == job.server);
        if let Err(loss) = own.try_for_each(|((_, key), &n)| state.table.check_count(rank, key, n))
        {
            state.failure.get_or_insert(loss.to_string());
        }
        let _ =
            state.apply(rank, &Op::SetWorkerState(Box::new(hello.worker_state.clone())), &mut None);
        state.failure.clone().map_or(Ok(()), Err)?;
        let (connection, host) = (state.peers[rank].connection + 1, hello.host.clone());
        state.peers[rank] =
            Peer { presence: Presence::Here(sender), host, session, connection, deadlock: None };
        self.changed.notify_all();
        Ok(connection)
    }

    fn disconnect(&self, rank: usize, connection: u64, cause: Option<channel::Error>) {
        let peer = &mut lock(&self.state).peers[rank];
        if peer.connection == connection && matches!(peer.presence, Presence::Here(_)) {
            tracing::info!(rank, ?cause, "a worker has gone");
            peer.presence = Presence::Gone(Instant::now(), cause);
            self.note(rank, None);
            self.changed.notify_all();
        }
    }

    fn note(&self, rank: usize, call: Option<(u64, String)>) {
        let (mut blocked, last) = (lock(&self.blocked), Instant::now());
        let earlier = blocked.remove(&rank).filter(|report| Some(&report.call) == call.as_ref());
        let first = earlier.map_or(last, |report| report.first);
        blocked.extend(call.map(|call| (rank, Blocked { call, first, last })));
    }

    /// Fails the calls of all workers if none can go on.
    fn find_deadlock(&self, state: &mut State) -> Option<()> {
        let (blocked, ranks) = (lock(&self.blocked), state.table.active(|_, _| true));
        let all = ranks.iter().map(|rank| blocked.get(rank)).collect::<Option<Vec<_>>>()?;
        let (from, to) = (
            all.iter().map(|report| report.first).max()?,
            all.iter().map(|report| report.last).min()?,
        );
        (to - from >= DEADLOCK).then(|| {
            let calls =
                blocked.iter().map(|(rank, report)| format!("rank {rank} in {}", report.call.1));
            let error = StoreError::Deadlock(Vec::from_iter(calls).join(", "));
            for &rank in blocked.keys() {
                state.peers[rank].deadlock.get_or_insert((Instant::now(), error.clone()));
            }
        })
    }

    /// Serves one channel to its end.
    pub fn serve(&self, channel: Channel, hello: Hello) -> Result<(), channel::Error> {
        let channel = prepare(channel, hello.timeouts.heartbeat)?;
        let connection = match self.admit(&hello, channel.sender().clone()) {
            Ok(connection) => connection,
            Err(problem) => return channel.send(&Err::<Welcome, _>(problem), &[]).map(drop),
        };
        let Err(cause) = Session { shared: self, rank: hello.rank, connection, channel }.run();
        self.disconnect(hello.rank, connection, Some(cause));
        Ok(())
    }
}

struct Session<'a> {
    shared: &'a Shared,
    rank: usize,
    connection: u64,
    channel: Channel,
}

impl Session<'_> {
    fn run(&mut self) -> Result<std::convert::Infallible, channel::Error> {
        // A log is of use only once a snapshot leads to it.
        if let Err(error) = self.shared.save(|saver, _| !saver.has_log) {
            lock(&self.shared.state).cannot_save(&error);
        }
        let welcome = lock(&self.shared.state).table.welcome();
        self.channel.send(&Ok::<_, String>(welcome), &[])?;
        loop {
            let ops = match self.channel.receive()? {
                FromWorker::Call(ops) => ops,
                FromWorker::Status(call) => {
                    self.shared.note(self.rank, call);
                    continue;
                }
            };
            let mut bodies = Vec::new();
            for (_, packing) in &ops {
                bodies.push(packing.as_ref().map(|body| body.read(&mut self.channel)).transpose()?);
            }
            self.shared.note(self.rank, None);
            lock(&self.shared.state).peers[self.rank].deadlock = None;

            let mut reply = Reply { answers: Vec::new(), error: None };
            for ((op, packing), bytes) in ops.iter().zip(bodies) {
                let body = packing
                    .as_ref()
                    .zip(bytes)
                    .map(|(packing, bytes)| packing.unpack(bytes).map(Arc::new));
                match self.carry_out(op, body.transpose().map_err(channel::Error::Malformed)?)? {
                    Ok(answer) => reply.answers.push(answer),
                    Err(error) => {
                        reply.error = Some(error);
                        break;
                    }
                }
            }
            reply.error = reply.error.or(self.save_for(&ops).err());
            self.send(reply)?;
        }
    }

    /// The last values are on disk before their workers leave.
    fn save_for<P>(&self, ops: &[(Op, P)]) -> Outcome<()> {
        let has = |is: fn(&Op) -> bool| ops.iter().any(|(op, _)| is(op));
        let is_due = self.shared.is_exact || has(|op| matches!(op, Op::Finish));
        if (is_due || has(|op| matches!(op, Op::Leave)))
            && let Err(error) = self.shared.save(|_, _| is_due)
        {
            hetr_comm::error!("no snapshot was written: {error}");
            // Elsewhere the log has the pushes, and that is all that was promised.
            if self.shared.is_exact {
                let mut state = lock(&self.shared.state);
                state.cannot_save(&error);
                return state.check(self.rank);
            }
        }
        Ok(())
    }

    fn send(&self, Reply { answers, error }: Reply) -> Result<(), channel::Error> {
        let announce = |answer: &Answer| Answer {
            number: answer.number,
            rows: answer.rows.clone(),
            arrays: answer
                .arrays
                .iter()
                .map(|(name, array)| (name.clone(), TensorType::of(array)))
                .collect(),
        };
        let header =
            FromServer::Reply(Reply { answers: answers.iter().map(announce).collect(), error });
        let bodies =
            answers.iter().flat_map(|answer| &answer.arrays).map(|(_, array)| array.bytes());
        self.channel.send(&header, &Vec::from_iter(bodies)).map(drop)
    }

    /// Waits for as long as those whom `op` waits for are alive and can go on.
    fn carry_out(
        &mut self,
        op: &Op,
        mut body: Option<Arc<Array>>,
    ) -> Result<Outcome<Answer>, channel::Error> {
        let (shared, own) = (self.shared, self.rank);
        if matches!(op, Op::Leave) {
            shared.disconnect(own, self.connection, None);
        }
        let (mut state, mut probed) = (lock(&shared.state), Instant::now());
        loop {
            let before = state.table.changes;
            let progress = state.apply(own, op, &mut body);
            if !matches!(progress, Ok(Progress::Awaits(_))) || state.table.changes != before {
                shared.changed.notify_all();
            }
            let awaited = match progress {
                Ok(Progress::Awaits(ranks)) => ranks,
                Ok(Progress::Done(answer)) => return Ok(Ok(answer)),
                Err(error) => return Ok(Err(error)),
            };
            shared.find_deadlock(&mut state);
            // One that has died is likelier the cause than one that has left after it.
            let losses = awaited.into_iter().filter_map(|rank| Some((rank, state.loss(rank)?)));
            let lost = losses.min_by_key(|&(rank, _)| state.has_left(rank)).map(|(rank, loss)| {
                let problem = format!("{loss}, and rank {own} waits for it in {}", op.describe());
                errors::store_worker(rank, problem)
            });
            match (&state.peers[own].deadlock, lost) {
                // The worker stays blocked for a while, so that the other servers find the deadlock
                // too.
                (Some((since, error)), _) if since.elapsed() >= 4 * REPORT_INTERVAL => {
                    return Ok(Err(error.clone()));
                }
                (None, Some(error)) => return Ok(Err(error)),
                _ => {}
            }
            state = shared.wait(state, REPORT_INTERVAL.saturating_sub(probed.elapsed()));
            if probed.elapsed() >= REPORT_INTERVAL {
                drop(state);
                self.channel.send(&FromServer::Blocked(op.describe()), &[])?;
                match self.channel.receive()? {
                    FromWorker::Status(call) => shared.note(own, call),
                    FromWorker::Call(_) => {
                        return Err(channel::Error::Malformed("a call within a call".into()));
                    }
                }
                (state, probed) = (lock(&shared.state), Instant::now());
            }
        }
    }
}
