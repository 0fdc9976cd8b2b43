//! The clients of one process.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;

use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_runtime::{Error, Result};
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;

use super::Network;
use super::protocol::{Feedback, Task, Upload};
use super::remote::{Command, Upstream};
use super::round_tracker::{Event, Pool};

type Train<'a> = dyn FnMut(usize, u64, &Arrays) -> Result<(Arrays, u64)> + Send + 'a;

/// Trains one client after another. [`Training`](super::Training) makes the usual one.
///
/// ```
/// use hetr::data::Arrays;
/// use hetr::federated::{Clients, Server, Trainer};
///
/// let add_one = Trainer::new(|_client, _round, model| {
///     Ok((Arrays::new().with("w", &(&model.get::<f32>("w")? + 1.0)), 10))
/// });
/// let server = Server::new(Arrays::new().with("w", &[0f32]), 2).rounds(3);
/// assert_eq!(server.simulate(Clients::new(0..2, [add_one]))?.get::<f32>("w")?[0], 3.0);
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Trainer<'a>(Box<Train<'a>>);

impl<'a> Trainer<'a> {
    /// `train` gets the number of a client, the round and the model. It returns that client's
    /// model, and the number of its samples.
    pub fn new(
        train: impl FnMut(usize, u64, &Arrays) -> Result<(Arrays, u64)> + Send + 'a,
    ) -> Self {
        Self(Box::new(train))
    }
}

impl fmt::Debug for Trainer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Trainer(..)")
    }
}

/// The clients of this process.
///
/// ```
/// use hetr::federated::{Clients, Network, Server, Trainer};
///
/// let model = |w: f32| hetr::data::Arrays::new().with("w", &[w]);
/// let secret = "at least 16 characters";
/// # let listening = Network::builder("127.0.0.1:0", 2, 0, secret).connect()?;
/// # let address = listening.address().to_string();
/// # let server = std::thread::spawn(move || Server::new(model(0.), 3).serve(&listening));
/// let network = Network::builder(&address, 2, 1, secret).connect()?;
/// let trainer = Trainer::new(|client, _, _| Ok((model(client as f32), 1)));
/// Clients::new(0..3, [trainer]).join(&network)?;
/// # drop(network);
/// # assert_eq!(server.join().unwrap()?, model(1.));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Debug)]
pub struct Clients<'a> {
    numbers: Range<usize>,
    trainers: Vec<Trainer<'a>>,
}

/// What a client keeps between rounds.
#[derive(Default)]
struct Memory {
    local: Arrays,
    feedback: Feedback,
}

enum ClientState {
    Idle(Memory),
    /// With the latest job that has come since.
    Busy(Option<Job>),
}

struct Job {
    client: usize,
    task: Arc<Task>,
    model: Arc<Arrays>,
    due: Instant,
    /// It is void once the queue is in a later one.
    generation: u64,
}

/// Jobs for the trainers' threads. Dropping it ends them, after the jobs that they have begun.
struct Queue<'a> {
    jobs: Sender<Job>,
    generation: &'a AtomicU64,
}

impl<'a> Clients<'a> {
    /// The clients with these numbers. Each of `trainers` gets a thread and takes whichever client
    /// is next, so they must all train alike.
    pub fn new(numbers: Range<usize>, trainers: impl IntoIterator<Item = Trainer<'a>>) -> Self {
        Self { numbers, trainers: trainers.into_iter().collect() }
    }

    /// Trains for the server of `network` until it says that training is over. If the connection
    /// breaks, it calls again for as long as the network's timeout. An error of a trainer is
    /// returned, and the federation goes on without these clients.
    pub fn join(self, network: &Network) -> Result<()> {
        self.check()?;
        let (server, failure) = (Upstream::join(network, self.numbers.clone())?, Mutex::new(None));
        let deliver = |outcome: Result<(Upload, Arrays)>| {
            let sent = outcome.and_then(|(upload, content)| server.upload(&upload, content));
            _ = sent.map_err(|error| *lock(&failure) = Some(error));
        };
        self.run(deliver, |queue| {
            loop {
                lock(&failure).take().map_or(Ok(()), Err)?;
                match server.next()? {
                    Command::Train(task, model) => queue.push(&task, &model),
                    Command::Forget => queue.forget(),
                    Command::Wait => {}
                    Command::Exit => return Ok(()),
                }
            }
        })
    }

    /// Lends them to a server in this process that has `count` clients.
    pub(super) fn lend<T>(
        self,
        count: usize,
        serve: impl FnOnce(&mut dyn Pool) -> Result<T>,
    ) -> Result<T> {
        self.check()?;
        let numbers = self.numbers.clone();
        if numbers.end > count {
            return Err(Error::Setting(format!("clients {numbers:?} are not among 0..{count}")));
        }
        let (sender, uploads) = sync_channel(1);
        self.run(
            |upload| _ = sender.send(upload),
            |queue| serve(&mut Local { numbers, queue, uploads }),
        )
    }

    fn check(&self) -> Result<()> {
        match self.numbers.is_empty() || self.trainers.is_empty() {
            true => Err(Error::Setting("a process needs a client and a trainer".into())),
            false => Ok(()),
        }
    }

    /// Runs the trainers while `direct` gives them jobs.
    fn run<T>(
        self,
        deliver: impl Fn(Result<(Upload, Arrays)>) + Sync,
        direct: impl FnOnce(Queue<'_>) -> Result<T>,
    ) -> Result<T> {
        let ((sender, jobs), generation) = (channel::<Job>(), AtomicU64::new(0));
        let (jobs, states) = (Mutex::new(jobs), Mutex::new(HashMap::<usize, ClientState>::new()));
        let work = |mut trainer: Trainer<'_>| {
            let next = || lock(&jobs).recv().ok();
            for mut job in std::iter::from_fn(next) {
                // A client that is still at an earlier round finishes that first, and holds up no
                // other trainer meanwhile.
                let (client, mut all) = (job.client, lock(&states));
                let mut memory = match all.insert(client, ClientState::Busy(None)) {
                    Some(ClientState::Busy(_)) => {
                        all.insert(client, ClientState::Busy(Some(job)));
                        continue;
                    }
                    Some(ClientState::Idle(memory)) => memory,
                    None => Memory::default(),
                };
                loop {
                    drop(all);
                    if job.generation == generation.load(SeqCst) && !job.due.remaining().is_zero() {
                        deliver(job.run(&mut trainer, &mut memory));
                    }
                    all = lock(&states);
                    let Some(ClientState::Busy(Some(waiting))) =
                        all.insert(client, ClientState::Busy(None))
                    else {
                        break;
                    };
                    job = waiting;
                }
                all.insert(client, ClientState::Idle(memory));
            }
        };
        thread::scope(|scope| {
            let queue = Queue { jobs: sender, generation: &generation };
            for trainer in self.trainers {
                let thread = thread::Builder::new().name("hetr trainer".into());
                let spawned = thread.spawn_scoped(scope, || work(trainer));
                spawned.map_err(|error| Error::Setting(format!("no thread to train: {error}")))?;
            }
            direct(queue)
        })
    }
}

impl Job {
    fn run(&self, trainer: &mut Trainer<'_>, memory: &mut Memory) -> Result<(Upload, Arrays)> {
        let (client, Task { round, encoding, .. }) = (self.client, &*self.task);
        let mut own = None;
        for (name, array) in memory.local.iter().filter(|named| encoding.is_local(named.0)) {
            own.get_or_insert_with(|| Arrays::clone(&self.model)).insert(name, array.clone());
        }
        let train =
            AssertUnwindSafe(|| trainer.0(client, *round, own.as_ref().unwrap_or(&self.model)));
        let panicked = |_| Error::data(format!("the trainer of client {client} panicked"));
        let (trained, samples) = catch_unwind(train).map_err(panicked)??;
        if !encoding.local.is_empty() && super::protocol::check(&trained, &self.model).is_ok() {
            let local = trained.iter().filter(|named| encoding.is_local(named.0));
            local.for_each(|(name, array)| memory.local.insert(name, array.clone()));
        }
        let content = encoding.pack(&self.model, trained, client, &mut memory.feedback);
        Ok((Upload { round: *round, clients: vec![client], missing: Vec::new(), samples }, content))
    }
}

impl Queue<'_> {
    fn push(&self, task: &Task, model: &Arc<Arrays>) {
        let (shared, due, generation) =
            (Arc::new(task.clone()), task.due(), self.generation.load(SeqCst));
        for &client in &task.clients {
            _ = self.jobs.send(Job {
                client,
                task: shared.clone(),
                model: model.clone(),
                due,
                generation,
            });
        }
    }

    fn forget(&self) {
        self.generation.fetch_add(1, SeqCst);
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        self.forget();
    }
}

/// Clients in the server's own process.
struct Local<'a> {
    numbers: Range<usize>,
    queue: Queue<'a>,
    uploads: Receiver<Result<(Upload, Arrays)>>,
}

impl Pool for Local<'_> {
    fn present(&self) -> Vec<Range<usize>> {
        vec![self.numbers.clone()]
    }

    fn assign(&mut self, task: &Task, model: &Arc<Arrays>) -> Result<()> {
        self.queue.push(task, model);
        Ok(())
    }

    fn next(&mut self, deadline: Instant) -> Result<Option<Event>> {
        let upload = self.uploads.recv_timeout(deadline.remaining()).ok().transpose()?;
        Ok(upload.map(|(upload, content)| Event::Upload(upload, content)))
    }
}
