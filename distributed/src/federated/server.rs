//! Rounds.

use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hetr_runtime::internal::errors;
use hetr_runtime::{Codec, Error, Result};
use hetr_train::data::Arrays;
use wildmatch::WildMatch;

use super::checkpoint::{self, STATE_PREFIX};
use super::protocol::{Encoding, FIELDS, Task, check};
use super::random::Random;
use super::remote::Remote;
use super::round_tracker::{Pool, RoundTracker};
use super::{Aggregator, Clients, FedAvg, LOG, Network, Round};

/// Sampling takes time and memory for every client, present or not.
const MAX_CLIENTS: usize = 1 << 24;

type Callback<'a> = dyn FnMut(&Round, &Arrays) -> Result<ControlFlow<()>> + Send + 'a;

/// The owner of the global model. In each round it sends the model to some clients, and merges what
/// they return.
///
/// ```
/// use std::{ops::ControlFlow, thread, time::Duration};
///
/// use hetr::federated::{Clients, Mixing, Network, Round, Server, Staleness, Trainer};
/// use hetr::{Codec, data::Arrays};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let model = |w: f32, own: f32| Arrays::new().with("w", &[w]).with("own", &[own]);
/// let clients = move || Clients::new(0..4, [Trainer::new(move |_, _, _| Ok((model(8., 8.), 1)))]);
/// let trained = Server::new(model(0., 0.), 4)
///     .rounds(3)
///     .sample(0.5, 7)
///     .quorum(2)
///     .deadline(Duration::from_secs(60))
///     .compress(Codec::Bf16)
///     .keep_local("own")
///     .checkpoint(folder.join("server.safetensors"))
///     .on_round(|round: &Round, _model| {
///         assert_eq!(round.accepted.len(), 2);
///         Ok(ControlFlow::Continue(()))
///     })
///     .simulate(clients())?;
/// assert_eq!(trained, model(8., 0.));
///
/// // One round of FedAsync, with the clients across a network.
/// let secret = "at least 16 characters";
/// let network = Network::builder("127.0.0.1:0", 2, 0, secret).connect()?;
/// let remote = Network::builder(&network.address().to_string(), 2, 1, secret).connect()?;
/// thread::spawn(move || clients().join(&remote));
/// let server = Server::new(model(0., 0.), 4).asynchronous();
/// let trained = server.aggregator(Mixing::new(0.5, Staleness::Constant)).serve(&network)?;
/// assert_eq!(trained, model(4., 4.));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Server<'a> {
    model: Arc<Arrays>,
    clients: usize,
    rounds: u64,
    ratio: f64,
    seed: u64,
    deadline: Duration,
    quorum: usize,
    is_asynchronous: bool,
    aggregator: Box<dyn Aggregator + Send + 'a>,
    codec: Codec,
    local: Vec<String>,
    checkpoint: Option<PathBuf>,
    on_round: Vec<Box<Callback<'a>>>,
}

impl<'a> Server<'a> {
    /// One round of [`FedAvg`] from `model`, over all the clients numbered `0..clients`.
    pub fn new(model: Arrays, clients: usize) -> Self {
        Self {
            model: model.into(),
            clients,
            rounds: 1,
            ratio: 1.0,
            seed: 0,
            deadline: Duration::from_secs(600),
            quorum: 1,
            is_asynchronous: false,
            aggregator: Box::new(FedAvg::new()),
            codec: Codec::None,
            local: Vec::new(),
            checkpoint: None,
            on_round: Vec::new(),
        }
    }

    /// Where to stop, counting the rounds before a checkpoint and those that fail.
    pub fn rounds(self, rounds: u64) -> Self {
        Self { rounds, ..self }
    }

    /// Gives each round this part of all clients, rounded down but at least one. They are drawn
    /// from those that are present, by `seed` and the round.
    pub fn sample(self, ratio: f64, seed: u64) -> Self {
        Self { ratio, seed, ..self }
    }

    /// How long a client has for its update: 10 minutes by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// A round with the updates of fewer clients fails, and leaves the model as it was. The default
    /// is 1.
    pub fn quorum(self, clients: usize) -> Self {
        Self { quorum: clients, ..self }
    }

    /// Ends each round as soon as it has its quorum. The other clients work on, and their updates
    /// count in later rounds, as stale ones. It goes with [`Mixing`](super::Mixing).
    pub fn asynchronous(self) -> Self {
        Self { is_asynchronous: true, ..self }
    }

    /// Another rule than [`FedAvg`].
    pub fn aggregator(self, aggregator: impl Aggregator + Send + 'a) -> Self {
        Self { aggregator: Box::new(aggregator), ..self }
    }

    /// Has clients compress their changes to f32 arrays of two or more axes. What the codec leaves
    /// out is added to that client's next upload.
    pub fn compress(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// Lets each client keep its own arrays of the names that match, as in `"*.running_*"`. They
    /// are never uploaded, and the server's stay as they started.
    pub fn keep_local(mut self, pattern: &str) -> Self {
        self.local.push(pattern.into());
        self
    }

    /// Resumes from this file if it exists, and replaces it after every round.
    pub fn checkpoint(self, path: impl Into<PathBuf>) -> Self {
        Self { checkpoint: Some(path.into()), ..self }
    }

    /// Calls `callback` with the report and the model after every round. It may end training.
    pub fn on_round(
        mut self,
        callback: impl FnMut(&Round, &Arrays) -> Result<ControlFlow<()>> + Send + 'a,
    ) -> Self {
        self.on_round.push(Box::new(callback));
        self
    }

    /// Runs the rounds over `clients` in this process, and returns the last model.
    pub fn simulate(self, clients: Clients<'_>) -> Result<Arrays> {
        clients.lend(self.clients, |pool| self.run(pool, Duration::ZERO))
    }

    /// Runs the rounds over the clients that join `network`, tells them when training is over, and
    /// returns the last model. After an error they are not told, and wait for it to come back.
    ///
    /// For as long as the network's timeout, the first round waits for all the clients, and a later
    /// one for its quorum.
    pub fn serve(self, network: &Network) -> Result<Arrays> {
        let mut remote = Remote::new(network, 0..self.clients)?;
        let model = self.run(&mut remote, network.timeout())?;
        remote.end_training().map(|()| model)
    }

    fn cohort(&self) -> usize {
        // 0.29 * 100 is a little under 29.
        ((self.ratio * self.clients as f64 + 1e-6) as usize).max(1)
    }

    /// The encoding of uploads, if the settings make sense.
    fn prepare(&self) -> Result<Encoding, String> {
        let Self { clients, ratio, quorum, .. } = *self;
        if !(1..=MAX_CLIENTS).contains(&clients) {
            return Err(format!("a server has 1 to {MAX_CLIENTS} clients, not {clients}"));
        } else if !(ratio > 0.0 && ratio <= 1.0) {
            return Err(format!("the part to sample is above 0 and at most 1, not {ratio}"));
        } else if !(1..=self.cohort()).contains(&quorum) {
            return Err(format!("the quorum must be 1 to {}, not {quorum}", self.cohort()));
        } else if self.deadline.is_zero() {
            return Err("the deadline leaves no time".into());
        }
        let names = || self.model.names();
        if let Some(name) = names().find(|name| *name == FIELDS || name.starts_with(STATE_PREFIX)) {
            return Err(format!("the name {name:?} is reserved"));
        }
        check(&self.model, &self.model)
            .map_err(|problem| format!("in the first model, {problem}"))?;
        self.codec.check().map_err(|error| error.to_string())?;
        let mut local = Vec::new();
        for pattern in &self.local {
            let before = local.len();
            local.extend(
                names().filter(|name| WildMatch::new(pattern).matches(name)).map(String::from),
            );
            if local.len() == before {
                return Err(format!("{pattern:?} matches nothing in {:?}", self.model));
            }
        }
        Ok(Encoding { codec: self.codec, local })
    }

    /// Returns the number of rounds that are over.
    fn resume(&mut self) -> Result<u64> {
        let saved = self.checkpoint.as_ref().map(|path| checkpoint::open(path, &self.model));
        let Some(saved) = saved.transpose()?.flatten() else { return Ok(0) };
        tracing::info!(target: LOG, "resuming after round {}", saved.round);
        self.model = saved.model.into();
        if let Some(state) = self.aggregator.state() {
            *state = saved.state;
        }
        Ok(saved.round)
    }

    fn run(mut self, pool: &mut dyn Pool, timeout: Duration) -> Result<Arrays> {
        let encoding = self.prepare().map_err(Error::Setting)?;
        let (done, mut tracker) = (self.resume()?, RoundTracker::new(pool));
        tracker.wait_for_clients(self.clients, timeout)?;
        for number in (done..self.rounds).map(|before| before + 1) {
            if tracker.busy() == 0 {
                let (present, quorum) =
                    (tracker.wait_for_clients(self.quorum, timeout)?, self.quorum);
                if present < quorum {
                    return Err(errors::federation_too_few(present, quorum).into());
                }
            }
            let report = self.round(number, &encoding, &mut tracker)?;
            if let Some(path) = &self.checkpoint {
                checkpoint::save(path, number, &self.model, self.aggregator.state().as_deref())?;
            }
            let mut is_stopped = false;
            for callback in &mut self.on_round {
                is_stopped |= callback(&report, &self.model)?.is_break();
            }
            if is_stopped {
                break;
            }
        }
        Ok(Arc::unwrap_or_clone(self.model))
    }

    fn round(
        &mut self,
        number: u64,
        encoding: &Encoding,
        tracker: &mut RoundTracker<'_>,
    ) -> Result<Round> {
        let mut drawn = Vec::from_iter(0..self.clients);
        Random::new(b"sampling", self.seed, number).shuffle(&mut drawn);
        self.aggregator.begin(&self.model)?;
        let enough = self.is_asynchronous.then_some(self.quorum);
        let mut report = loop {
            let (idle, wanted) = (tracker.idle(self.clients), self.cohort() - tracker.busy());
            let clients =
                drawn.iter().copied().filter(|&client| idle[client]).take(wanted).collect();
            let task = Task {
                round: number,
                clients,
                deadline: self.deadline,
                encoding: encoding.clone(),
            };
            tracker.assign(task, &self.model)?;
            if let Some(report) =
                tracker.collect((number, &self.model), &mut *self.aggregator, enough)?
            {
                break report;
            }
        };
        let next = match report.accepted.len() {
            count if count < self.quorum => {
                Err(format!("{count} updates are short of the quorum of {}", self.quorum))
            }
            _ => self.aggregator.finish()?.ok_or_else(|| "the updates have no samples".into()),
        };
        let unsound = |problem| format!("the merged model is unsound: {problem}");
        match next.and_then(|next| check(&next, &self.model).map(|()| next).map_err(unsound)) {
            Ok(next) => self.model = next.into(),
            Err(failure) => {
                hetr_comm::warn!(target: LOG, "round {number} failed: {failure}");
                report.failure = Some(failure);
            }
        }
        tracing::info!(target: LOG, "{report:?}");
        Ok(report)
    }
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Server");
        fields.field("clients", &self.clients).field("rounds", &self.rounds).finish_non_exhaustive()
    }
}
