//! What `hetr node` does: listens, and gives each connection to whom it is for.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::protocol::Accelerator;
use hetr_backends::Found;
use hetr_backends::quota;
use hetr_comm::channel::{Channel, Error, Listener, Secret, random};
use hetr_comm::clock::wait_until;
use hetr_comm::group::{Caller, RankInfo};
use hetr_comm::{AbortSignal, lock};
use hetr_graph::{DEVICE_KINDS, Device, DeviceKind};

use super::cache::Cache;
use super::protocol::{ANSWER_TIMEOUT, Hello, JobId, Survey, credentials, in_terms_of_keys};
use super::rank;
use crate::{LaunchError, MAX_DEVICES};

/// The most children at once, of all jobs.
const MAX_CHILDREN: usize = 64;

/// What a node offers, and to whom.
#[derive(Debug)]
pub struct Settings {
    /// What clients and other nodes must hold.
    pub key: Secret,
    /// The threads that its CPU devices share, if not one for each core.
    pub threads: Option<usize>,
    /// The folder of its cache of weights, and the most bytes in that.
    pub cache: Option<(PathBuf, u64)>,
    /// Whether it does without encryption where the other end agrees.
    pub trusts_network: bool,
    /// Tells its user of jobs and of refused callers.
    pub remark: fn(String),
}

/// A running node. Dropping it closes its port.
pub struct Node {
    shared: Arc<Shared>,
    listener: Listener,
}

pub(super) struct Shared {
    pub settings: Settings,
    /// Where its own children call it.
    pub address: SocketAddr,
    pub cache: Option<Cache>,
    /// All but the free memory.
    pub survey: Survey,
    children: Mutex<HashMap<(JobId, usize), Door>>,
}

/// The way to a child.
struct Door {
    calls: mpsc::Sender<(Channel, Caller)>,
    /// Once it has joined its job.
    abort_signal: Option<Arc<AbortSignal>>,
}

/// While this exists, a child gets its calls.
pub(super) struct Registration<'a>(&'a Shared, (JobId, usize));

impl Node {
    /// Serves on `socket`, on threads of its own.
    pub fn start(socket: TcpListener, settings: Settings) -> Result<Self, LaunchError> {
        let mut address = socket.local_addr().map_err(LaunchError::start)?;
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        let cache = settings.cache.clone().and_then(|(folder, limit)| {
            let unusable =
                |error: &_| hetr_comm::warn!("{} cannot be a cache: {error}", folder.display());
            Cache::open(folder.clone(), limit).inspect_err(unusable).ok()
        });
        let (RankInfo { host, cores, .. }, found) =
            (RankInfo::here(), |kind| hetr_backends::probe(kind).unwrap_or_default());
        let gpus = DEVICE_KINDS.iter().flat_map(|&(kind, _)| {
            (0..).zip(found(kind)).map(move |(id, found)| {
                let Found { description, is_offered } = found;
                Accelerator { device: Device::new(kind, id), description, is_offered }
            })
        });
        let gpus = gpus.filter(|own| own.device.is_accelerator());
        let survey = Survey {
            instance: u64::from_le_bytes(random()),
            host,
            cpu: found(DeviceKind::Cpu).into_iter().map(|cpu| cpu.description).collect(),
            threads: settings.threads.unwrap_or(cores),
            memory: 0,
            gpus: gpus.collect(),
            trusts_network: settings.trusts_network,
        };
        let credentials = credentials(&settings.key, settings.trusts_network);
        let shared =
            Arc::new(Shared { settings, address, cache, survey, children: Mutex::default() });
        let own = shared.clone();
        let accept = move |from: SocketAddr, arrival: Result<_, _>| {
            match arrival.and_then(|(channel, hello)| own.answer(from, channel, hello)) {
                Ok(()) => {}
                Err(error @ (Error::WrongSecret | Error::Protocol { .. } | Error::Unencrypted)) => {
                    (own.settings.remark)(format!(
                        "refused {}: {}",
                        from.ip(),
                        in_terms_of_keys(error)
                    ))
                }
                // Anyone can cause these, as often as they like.
                Err(error) => tracing::debug!(%from, %error, "dropped a connection"),
            }
        };
        let listener = Listener::open(socket, credentials, accept).map_err(LaunchError::start)?;
        Ok(Self { shared, listener })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// What it offers now.
    pub fn survey(&self) -> Survey {
        self.shared.survey()
    }
}

impl Shared {
    fn answer(&self, from: SocketAddr, mut channel: Channel, hello: Hello) -> Result<(), Error> {
        channel.set_timeout(Some(ANSWER_TIMEOUT));
        let reply =
            |channel: &Channel, answer: Result<(), &str>| channel.send(&answer, &[]).map(drop);
        match hello {
            Hello::Survey => channel.send(&Ok::<_, String>(self.survey()), &[]).map(drop),
            Hello::Join { rank, nodes, .. } if rank >= nodes.len() || nodes.len() > MAX_DEVICES => {
                reply(&channel, Err("that is no rank of a job"))
            }
            Hello::Join { job, rank, nodes } => {
                let Some((registration, calls)) = self.register(job, rank) else {
                    let problem =
                        format!("it already runs {MAX_CHILDREN} devices, which is its limit");
                    return reply(&channel, Err(&problem));
                };
                reply(&channel, Ok(()))?;
                let is_first = !nodes[..rank].contains(&nodes[rank]);
                let outcome = rank::serve(&registration, channel, nodes, calls);
                if let Some(failure) = outcome.err().filter(|_| is_first) {
                    (self.settings.remark)(format!("a job of {} has failed: {failure}", from.ip()));
                }
                Ok(())
            }
            Hello::Call { job, rank } => {
                let calls = lock(&self.children).get(&(job, rank)).map(|door| door.calls.clone());
                let absent =
                    "the job has ended there, or the address leads to another node from here";
                reply(&channel, calls.as_ref().map(drop).ok_or(absent))?;
                let caller = channel.receive()?;
                channel.set_timeout(None);
                calls.ok_or(Error::Closed)?.send((channel, caller)).or(Err(Error::Closed))
            }
            Hello::Watch(timeout) => {
                reply(&channel, Ok(()))?;
                channel.set_timeout(Some(timeout.saturating_add(ANSWER_TIMEOUT)));
                channel.keep_alive(timeout)?;
                channel.receive()
            }
        }
    }

    fn survey(&self) -> Survey {
        self.await_failed_jobs();
        let memory = hetr_system::memory::available().min(quota::left() as u64);
        Survey { memory, ..self.survey.clone() }
    }

    /// A job that starts again needs the memory of the one that has failed.
    fn await_failed_jobs(&self) {
        let has_failed = |door: &Door| {
            door.abort_signal.as_ref().is_some_and(|signal| signal.failure().is_some())
        };
        wait_until(ANSWER_TIMEOUT - Duration::from_secs(3), || {
            !lock(&self.children).values().any(has_failed)
        });
    }

    fn register(
        &self,
        job: JobId,
        rank: usize,
    ) -> Option<(Registration<'_>, mpsc::Receiver<(Channel, Caller)>)> {
        self.await_failed_jobs();
        let (mut children, (calls, receiver)) = (lock(&self.children), mpsc::channel());
        (children.len() < MAX_CHILDREN && !children.contains_key(&(job, rank))).then(|| {
            children.insert((job, rank), Door { calls, abort_signal: None });
            (Registration(self, (job, rank)), receiver)
        })
    }
}

impl Registration<'_> {
    pub fn node(&self) -> &Shared {
        self.0
    }

    /// Its job and its rank.
    pub fn place(&self) -> (JobId, usize) {
        self.1
    }

    pub fn note_joined(&self, abort_signal: Arc<AbortSignal>) {
        lock(&self.0.children)
            .entry(self.1)
            .and_modify(|door| door.abort_signal = Some(abort_signal));
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        lock(&self.0.children).remove(&self.1);
    }
}
