//! The channel that each worker and parameter server keeps to `hetr launch`. By it the launcher
//! finds a process that is stopped or cut off, and a server learns that the job is ending.
//!
//! The process sends a `Hello` and then heartbeats, and the launcher sends each new [`Phase`].

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use hetr_comm::channel::{Channel, Error, Listener, Secret, Sender, connect, retry};
use hetr_comm::group::{cause_of, credentials, heartbeat_timeout};
use hetr_comm::{lock, net};
use serde::{Deserialize, Serialize};

use crate::LaunchError;
use crate::world::environment::{start_timeout, variable};

/// The id of a process, which a restart changes, and where the launcher listens.
const LAUNCHER: &str = "HETR_KVSTORE_LAUNCHER";
/// Set in a server: where it has listened before, or [`ANYWHERE`].
pub(super) const LISTEN: &str = "HETR_KVSTORE_LISTEN";
pub(super) const ANYWHERE: &str = "anywhere";
const PURPOSE: &str = "parameter servers";

/// The peers of a silent process notice first, since they can say which call it has held up.
const HEAD_START: Duration = Duration::from_secs(1);

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// A process that fails may be started again.
    #[default]
    Running,
    /// No process will be started again.
    Ending,
    /// All workers have ended.
    Over,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    id: String,
    heartbeat_timeout: Duration,
    listens_at: Option<SocketAddr>,
}

/// What a server knows of the launcher that has started it.
#[derive(Debug)]
pub struct Supervision {
    phase: Arc<Mutex<Phase>>,
    /// Whether it takes the place of a server of the same job.
    pub is_restart: bool,
}

impl Supervision {
    /// As the launcher has last said.
    pub fn phase(&self) -> Phase {
        *lock(&self.phase)
    }
}

/// Where this process is to listen, if it was started as a parameter server.
pub fn report_as_server() -> Result<Option<(TcpListener, Supervision)>, LaunchError> {
    let (Some(launcher), Some(address)) = (variable(LAUNCHER), variable(LISTEN)) else {
        return Ok(None);
    };
    let (timeout, is_restart) = (start_timeout()?, address != ANYWHERE);
    let report = || {
        // Before the call, since the launcher does not wait as long as the old port may take.
        let old = is_restart.then(|| retry(timeout, |_| Ok(TcpListener::bind(&address)?)));
        let (old, (channel, id)) = (old.transpose()?, call(&launcher, timeout)?);
        let socket = match old {
            Some(socket) => socket,
            // The way to the launcher is the way to the other hosts.
            None => net::bind(channel.socket().local_addr()?.ip())?,
        };
        let (heartbeat_timeout, listens_at) = (heartbeat_timeout()?, Some(socket.local_addr()?));
        let phase = follow(channel, &Hello { id, heartbeat_timeout, listens_at })?;
        Ok(Some((socket, Supervision { phase, is_restart })))
    };
    report().map_err(|error: Error| LaunchError::Start(format!("a server cannot listen: {error}")))
}

/// If `hetr launch` has started this process, has it taken for dead after so long a silence.
pub fn report_as_worker(heartbeat_timeout: Duration) -> Result<(), LaunchError> {
    let Some(launcher) = variable(LAUNCHER) else { return Ok(()) };
    call(&launcher, start_timeout()?)
        .and_then(|(channel, id)| {
            follow(channel, &Hello { id, heartbeat_timeout, listens_at: None })
        })
        .map(drop)
        .map_err(|error| {
            LaunchError::Start(format!("a worker cannot reach `hetr launch`: {error}"))
        })
}

fn call(launcher: &str, timeout: Duration) -> Result<(Channel, String), Error> {
    let (id, address) = launcher.split_once('@').unwrap_or_default();
    let credentials = credentials(&Secret::from_environment()?, PURPOSE);
    Ok((connect(address, &credentials, timeout)?, id.into()))
}

/// Keeps `channel` alive for as long as the process lasts, and follows the phase.
fn follow(mut channel: Channel, hello: &Hello) -> Result<Arc<Mutex<Phase>>, Error> {
    channel.send(hello, &[])?;
    channel.keep_alive(hello.heartbeat_timeout)?;
    let phase = Arc::new(Mutex::new(Phase::Running));
    let latest = phase.clone();
    thread::Builder::new().name("hetr phase".into()).spawn(move || {
        while let Ok(phase) = channel.receive() {
            *lock(&latest) = phase;
        }
    })?;
    Ok(phase)
}

/// What the launcher hears of a process.
pub(super) enum Event {
    Listens(SocketAddr),
    /// Its heartbeats have stopped, as this says.
    Silent(String),
}

/// The phase of the job, and the servers that are told of it.
type Phases = Mutex<(Phase, Vec<Sender>)>;

/// The launcher's end of the channels.
pub(super) struct Monitor {
    listener: Listener,
    phases: Arc<Phases>,
    events: mpsc::Receiver<(String, Event)>,
}

impl Monitor {
    pub fn open(socket: TcpListener, secret: &Secret) -> Result<Self, Error> {
        let (phases, (sender, events)) = (Arc::<Phases>::default(), mpsc::channel());
        let shared = phases.clone();
        let accept = move |_, arrival| {
            if let Ok((channel, hello)) = arrival {
                watch(channel, hello, &shared, &sender);
            }
        };
        let listener = Listener::open(socket, credentials(secret, PURPOSE), accept)?;
        Ok(Self { listener, phases, events })
    }

    /// What tells the process of this `id` where to call.
    pub fn variable(&self, id: &str) -> (&'static str, String) {
        (LAUNCHER, format!("{id}@{}", self.listener.address()))
    }

    pub fn announce(&self, phase: Phase) {
        let (current, servers) = &mut *lock(&self.phases);
        if std::mem::replace(current, phase) != phase {
            servers.retain(|server| server.send(&phase, &[]).is_ok());
        }
    }

    /// What has happened since the last call, by the ids of the processes.
    pub fn events(&self) -> Vec<(String, Event)> {
        self.events.try_iter().collect()
    }
}

fn watch(
    mut channel: Channel,
    hello: Hello,
    phases: &Phases,
    events: &mpsc::Sender<(String, Event)>,
) {
    let Hello { id, heartbeat_timeout, listens_at } = hello;
    channel.set_timeout(Some(heartbeat_timeout.saturating_add(HEAD_START)));
    if let Some(address) = listens_at {
        let (phase, servers) = &mut *lock(phases);
        _ = channel.send(phase, &[]);
        servers.push(channel.sender().clone());
        _ = events.send((id.clone(), Event::Listens(address)));
    }
    // After any other ending, its exit status tells why.
    if let Err(error @ Error::TimedOut) = channel.receive::<()>() {
        _ = events.send((id, Event::Silent(cause_of(&error, heartbeat_timeout))));
    }
}
