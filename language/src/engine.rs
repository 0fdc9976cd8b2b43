//! A model that answers requests from any thread, in one batch.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use flume::{Receiver, RecvTimeoutError, Sender};
use hetr_comm::lock;
use hetr_runtime::internal::errors;
use hetr_runtime::{Builder, Error, Result};

use super::intake::{Intake, refuse};
use super::row::Row;
use super::runner::Runner;
use super::scheduler::Scheduler;
use super::{LanguageModel, Reply, Request, Stream};

/// How often idle devices are checked, and lost ones are sought.
const PERIOD: Duration = Duration::from_secs(1);

/// What an [`Engine`] is doing, and has done since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// Why it refuses requests, while its devices are lost.
    pub failure: Option<Error>,
    /// The replies that are being made.
    pub running: usize,
    /// Those that wait for room in the batch or the cache.
    pub waiting: usize,
    /// The share of the cache that running replies hold.
    pub cache_usage: f64,
    /// The tokens of the prompts of all replies that have started.
    pub prompt_tokens: u64,
    /// Those of them that were in the cache.
    pub cached_tokens: u64,
    /// The tokens of replies.
    pub generated_tokens: u64,
    /// How often a reply had to wait again, because the cache was full.
    pub preemptions: u64,
    /// How often the devices were lost.
    pub failures: u64,
}

/// Where the pieces of one reply go.
struct Outlet {
    pieces: Sender<Result<Reply>>,
    /// Those of the prompt, until they are counted.
    prompt_tokens: Option<usize>,
}

type Rows = Vec<(Row, Outlet)>;

/// A [`LanguageModel`] on its devices, from [`LanguageModel::engine`]. Requests join and leave its
/// batch at any step, and reuse the prefixes that others have read. If a device is lost, requests fail
/// until it is back. Dropping the engine ends them all.
///
/// ```
/// use hetr::language::{LanguageModel, Request, Sampling, Status};
///
/// let name = "openai-community/gpt2";
/// # let name = "../tests/it/fixtures/language/llama";
/// let engine = LanguageModel::open(name)?.engine(hetr::Transformer::builder())?;
/// let request = Request::text("Once upon a time").sampling(Sampling::new(4));
/// let mut text = String::new();
/// for piece in engine.stream(&request)? {
///     text += &piece?.text;
/// }
/// assert_eq!(engine.complete(&request)?[0].text, text);
/// assert!(matches!(engine.status(), Status { failure: None, waiting: 0, .. }));
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Engine {
    intake: Intake,
    status: Arc<Mutex<Status>>,
    /// The worker ends when this is dropped.
    inbox: Sender<Rows>,
    _worker: Joined,
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        _ = self.0.take().map(JoinHandle::join);
    }
}

impl Engine {
    pub(super) fn start(model: LanguageModel, settings: Builder) -> Result<Self> {
        let (intake, status) = (Intake::new(model.clone())?, Arc::<Mutex<Status>>::default());
        let ((inbox, rows), (report, started)) = (flume::unbounded(), flume::bounded(1));
        let worker = Worker { model, settings, rows, status: status.clone() };
        let work = move || match Runner::start_for_serving(&worker.model, &worker.settings) {
            Ok(runner) => {
                _ = report.send(Ok(()));
                worker.run(runner)
            }
            Err(error) => _ = report.send(Err(error)),
        };
        let thread = thread::Builder::new().name("hetr-engine".into()).spawn(work);
        let thread =
            thread.map_err(|error| Error::Setting(format!("no thread starts: {error}")))?;
        let engine = Self { intake, status, inbox, _worker: Joined(Some(thread)) };
        started.recv().unwrap_or(Err(Error::Closed)).map(|()| engine)
    }

    pub(crate) fn model(&self) -> &LanguageModel {
        &self.intake.model
    }

    /// Checks a request and queues it. A full queue is [`Error::QueueFull`].
    pub fn stream(&self, request: &Request) -> Result<Stream> {
        self.check_room(&lock(&self.status), 1)?;
        let (rows, prompt_tokens) = self.intake.rows(request)?;
        let (sender, pieces) = flume::unbounded();
        let stream = Stream::new(pieces, rows.len(), prompt_tokens);
        let outlet = |row: Row| {
            if let Some(reply) = row.blank_reply() {
                _ = sender.send(Ok(reply));
                return None;
            }
            let prompt_tokens = Some(row.tokens.len());
            Some((row, Outlet { pieces: sender.clone(), prompt_tokens }))
        };
        let rows = Vec::from_iter(rows.into_iter().filter_map(outlet));
        // Under the lock, so that a failure finds the rows or refuses them.
        let mut status = lock(&self.status);
        self.check_room(&status, rows.len())?;
        status.waiting += rows.len();
        self.inbox.send(rows).map(|()| stream).map_err(|_| Error::Closed)
    }

    /// The whole replies to a request.
    pub fn complete(&self, request: &Request) -> Result<Vec<Reply>> {
        self.stream(request)?.finish()
    }

    /// What it is doing now.
    pub fn status(&self) -> Status {
        let status = lock(&self.status).clone();
        let failure = status.failure.or(self.inbox.is_disconnected().then_some(Error::Closed));
        Status { failure, ..status }
    }

    fn check_room(&self, status: &Status, rows: usize) -> Result<()> {
        let &LanguageModel { batch, queue, .. } = self.model();
        let most = batch.saturating_add(queue);
        match &status.failure {
            Some(failure) => Err(failure.clone()),
            None if rows > most => {
                refuse("n", format!("the batch and the queue hold only {most} replies"))
            }
            None if status.running + status.waiting + rows > most => Err(errors::queue_full(queue)),
            None => Ok(()),
        }
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("model", &self.model().config).finish_non_exhaustive()
    }
}

/// The thread that owns the devices.
struct Worker {
    model: LanguageModel,
    settings: Builder,
    rows: Receiver<Rows>,
    status: Arc<Mutex<Status>>,
}

impl Worker {
    fn run(&self, mut runner: Runner) {
        loop {
            let mut scheduler = Scheduler::new(&mut runner);
            let Err(failure) = self.serve(&mut scheduler) else { return };
            hetr_comm::warn!("{failure}; requests fail until the model can be placed again");
            let mut status = lock(&self.status);
            (status.running, status.waiting, status.cache_usage) = (0, 0, 0.0);
            (status.failure, status.failures) = (Some(failure.clone()), status.failures + 1);
            drop(status);
            self.rows.drain().flatten().for_each(|(row, outlet)| scheduler.add(row, outlet));
            scheduler.retain(|outlet| {
                _ = outlet.pieces.send(Err(failure.clone()));
                false
            });
            drop(scheduler);
            drop(runner);
            let Some(new) = self.restart() else { return };
            // New threads hold the new weights, so the allocator would keep the old beside them.
            hetr_launcher::nodes::trim_memory();
            hetr_comm::warn!("the model is placed again");
            (runner, lock(&self.status).failure) = (new, None);
        }
    }

    /// Tries until the devices are back, or the engine is dropped.
    fn restart(&self) -> Option<Runner> {
        let mut last = None;
        while let Err(RecvTimeoutError::Timeout) = self.rows.recv_timeout(PERIOD) {
            match Runner::start_for_serving(&self.model, &self.settings) {
                Ok(runner) => return Some(runner),
                Err(error) if last.as_ref() != Some(&error) => {
                    hetr_comm::warn!("{error}; trying again");
                    last = Some(error);
                }
                Err(_) => {}
            }
        }
        None
    }

    /// Until the engine is dropped, or the devices fail.
    fn serve(&self, scheduler: &mut Scheduler<'_, Outlet>) -> Result<()> {
        while !self.rows.is_disconnected() {
            let first = scheduler.is_idle().then(|| self.rows.recv_timeout(PERIOD).ok());
            if let Some(None) = first {
                scheduler.runner().check_devices()?;
            }
            let arrivals = first.flatten().into_iter().chain(self.rows.drain()).flatten();
            arrivals.for_each(|(row, outlet)| scheduler.add(row, outlet));
            let (mut pieces, mut ended) = (Vec::new(), 0);
            scheduler.retain(|outlet| {
                let has_left = outlet.pieces.is_disconnected();
                ended += usize::from(has_left);
                !has_left
            });
            self.note(scheduler, ended, Vec::new());
            scheduler.step(|outlet, piece| {
                let prompt_tokens = outlet.prompt_tokens.take();
                pieces.push((Outlet { pieces: outlet.pieces.clone(), prompt_tokens }, piece));
                ControlFlow::Continue(())
            })?;
            self.note(scheduler, 0, pieces);
        }
        Ok(())
    }

    /// Counts what has happened, and only then sends the pieces: a caller that has its reply finds
    /// its place in the queue free.
    fn note(
        &self,
        scheduler: &mut Scheduler<'_, Outlet>,
        mut ended: usize,
        pieces: Vec<(Outlet, Result<Reply>)>,
    ) {
        let mut status = lock(&self.status);
        for (outlet, piece) in &pieces {
            ended += usize::from(!piece.as_ref().is_ok_and(|piece| piece.end.is_none()));
            status.generated_tokens += u64::from(piece.is_ok());
            if let (Some(prompt_tokens), Ok(piece)) = (outlet.prompt_tokens, piece) {
                status.prompt_tokens += prompt_tokens as u64;
                status.cached_tokens += piece.cached_tokens as u64;
            }
        }
        status.waiting = status.running + status.waiting - ended - scheduler.running();
        (status.running, status.cache_usage) = (scheduler.running(), scheduler.cache.usage());
        status.preemptions += std::mem::take(&mut scheduler.preemptions);
        drop(status);
        pieces.into_iter().for_each(|(outlet, piece)| _ = outlet.pieces.send(piece));
    }
}
