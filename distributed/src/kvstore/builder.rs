//! Making a store.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use hetr_comm::channel::Secret;
use hetr_comm::group::{heartbeat_timeout, seconds};
use hetr_comm::net::host_name;
use hetr_launcher::MAX_DEVICES;
use hetr_launcher::launch::heartbeats::report_as_worker;
use hetr_launcher::launch::servers::{REJOIN, SERVERS};
use hetr_launcher::world::environment::variable;
use hetr_launcher::world::{keep_transformers_local, place, rendezvous_address, start_timeout};
use hetr_runtime::Result;

use super::KvStore;
use super::kind::Kind;
use super::link::Links;
use super::protocol::{Hello, Job, Timeouts, WorkerState, credentials};
use super::store::Backing;
use super::table::Table;
use crate::{secret, setting};

/// A few heartbeats.
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);

/// The settings of a store, from [`KvStore::builder`]. What it is not told comes from the
/// environment, where `hetr launch` puts it.
///
/// ```
/// use std::time::Duration;
///
/// use hetr::kvstore::KvStore;
///
/// let secret = "at least 16 characters";
/// # let server = hetr::kvstore::Server::bind("127.0.0.1:0")?.secret(secret);
/// # let address = server.address();
/// # std::thread::spawn(|| server.run());
/// let mut store = KvStore::builder("dist_async")
///     .servers([address])
///     .rank(0, 1)
///     .secret(secret)
///     .trusted_network(false)
///     .staleness(4)
///     .start_timeout(Duration::from_secs(60))
///     .heartbeat_timeout(Duration::from_secs(30))
///     .rejoin_timeout(Duration::from_secs(300))
///     .build()?;
/// assert_eq!((store.kind(), store.num_workers()), ("dist_async", 1));
/// store.finish()?;
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct KvStoreBuilder {
    kind: String,
    servers: Option<Vec<String>>,
    place: Option<(usize, usize)>,
    secret: Option<Result<Secret>>,
    trusted_network: Option<bool>,
    heartbeat: Option<Duration>,
    start: Option<Duration>,
    rejoin: Option<Duration>,
    staleness: Option<u64>,
}

impl KvStore {
    /// Like [`create`](Self::create), with other settings.
    pub fn builder(kind: &str) -> KvStoreBuilder {
        let (servers, place, secret, heartbeat, start, rejoin, staleness) = Default::default();
        let (kind, trusted_network) = (kind.into(), None);
        KvStoreBuilder {
            kind,
            servers,
            place,
            secret,
            trusted_network,
            heartbeat,
            start,
            rejoin,
            staleness,
        }
    }
}

impl KvStoreBuilder {
    /// The servers, each as `HOST:PORT`, in the same order on all workers.
    pub fn servers(self, addresses: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            servers: Some(addresses.into_iter().map(|address| address.to_string()).collect()),
            ..self
        }
    }

    /// This worker's rank, and the number of workers.
    pub fn rank(self, rank: usize, workers: usize) -> Self {
        Self { place: Some((rank, workers)), ..self }
    }

    /// What the servers know too. It has at least 16 characters.
    pub fn secret(self, secret: &str) -> Self {
        Self { secret: Some(Secret::new(secret).map_err(setting)), ..self }
    }

    /// Does without encryption to the servers that say so too. The default is `HETR_TRUSTED_NETWORK`,
    /// or else false.
    pub fn trusted_network(self, is_trusted: bool) -> Self {
        Self { trusted_network: Some(is_trusted), ..self }
    }

    /// How long a peer may send no heartbeat before it counts as dead. It is at least a second.
    pub fn heartbeat_timeout(self, timeout: Duration) -> Self {
        Self { heartbeat: Some(timeout), ..self }
    }

    /// How long to wait for the servers to listen, and for the other workers to come.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start: Some(timeout), ..self }
    }

    /// How long to wait for a worker or a server that has died to come back.
    pub fn rejoin_timeout(self, timeout: Duration) -> Self {
        Self { rejoin: Some(timeout), ..self }
    }

    /// In an asynchronous store, makes a pull wait until no other worker is more than this many
    /// pushes of the key behind this one.
    pub fn staleness(self, pushes: u64) -> Self {
        Self { staleness: Some(pushes), ..self }
    }

    /// Makes the store, and for a distributed one connects to its servers.
    pub fn build(self) -> Result<KvStore> {
        let (name, kind) = Kind::named(&self.kind)?;
        if self.staleness.is_some() && kind != Kind::Asynchronous {
            return Err(setting(format!("a staleness bound needs dist_async, not {name}")));
        }
        let mut table = Box::<Table>::default();
        table.begin(1, false);
        let local = KvStore {
            name,
            kind,
            rank: 0,
            workers: 1,
            servers: 1,
            staleness: self.staleness,
            backing: Backing::Table(table),
            entries: Default::default(),
            worker_state: WorkerState::default(),
            codec: None,
            least_revision: 0,
            gatherings: 0,
        };
        if !kind.is_distributed() {
            return Ok(local);
        }
        let listed = || {
            let list = variable(SERVERS).unwrap_or_default();
            list.split([',', ' ']).filter(|address| !address.is_empty()).map(String::from).collect()
        };
        let servers: Vec<_> = self.servers.unwrap_or_else(listed);
        let (false, Some((rank, workers))) = (servers.is_empty(), self.place.or(place()?)) else {
            return Err(setting(format!(
                "a {name} store needs servers and a rank; start the program with `hetr launch -n N \
                 --servers M`, or set {SERVERS}, HETR_RANK and HETR_SIZE"
            )));
        };
        let has_port = |address: &&String| {
            address.rsplit_once(':').is_some_and(|halves| halves.1.parse::<u16>().is_ok())
        };
        if let Some(address) = servers.iter().find(|address| !has_port(address)) {
            return Err(setting(format!("the server {address:?} is not HOST:PORT")));
        } else if rank >= workers || workers > MAX_DEVICES {
            return Err(setting(format!(
                "{rank} of {workers} is no rank of at most {MAX_DEVICES}"
            )));
        }
        let heartbeat = self.heartbeat.unwrap_or(heartbeat_timeout().map_err(setting)?);
        let timeouts = Timeouts {
            heartbeat: heartbeat.max(MIN_HEARTBEAT_TIMEOUT),
            start: self.start.map_or_else(start_timeout, Ok)?,
            rejoin: self.rejoin.or(seconds(REJOIN).map_err(setting)?).unwrap_or_default(),
        };
        let is_async = kind == Kind::Asynchronous;
        let job = Job { workers, servers: servers.len(), server: 0, is_async };
        let (session, worker_state) = (RandomState::new().hash_one(()), WorkerState::default());
        let hello = Hello {
            job,
            rank,
            host: host_name(),
            session,
            timeouts,
            worker_state,
            pushes: Default::default(),
        };
        keep_transformers_local();
        report_as_worker(timeouts.heartbeat)?;
        let servers = servers
            .iter()
            .map(|address| rendezvous_address(address, None))
            .collect::<Result<_, _>>()?;
        let links =
            Links::open(servers, credentials(&secret(self.secret)?, self.trusted_network)?, hello)?;
        Ok(KvStore {
            rank,
            workers,
            servers: job.servers,
            backing: Backing::Servers(links),
            ..local
        })
    }
}
