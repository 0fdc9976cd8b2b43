//! The connection that each worker and parameter server keeps to `hetr launch`. By it the launcher
//! finds a process that is stopped or cut off, and a server learns that the job is ending.
//!
//! After a `Hello`, the process sends a heartbeat and the launcher answers with the [`Phase`].

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hetr_comm::group::{credentials, heartbeat_timeout};
use hetr_comm::lock;
use hetr_comm::net::{self, Listener, Secret, read_frame, write_frame};
use serde::{Deserialize, Serialize};

use crate::LaunchError;
use crate::world::environment::{start_timeout, variable};

/// The id of a process, which a restart changes, and where the launcher listens.
const LAUNCHER: &str = "HETR_KVSTORE_LAUNCHER";
/// Set in a server: where it has listened before, or [`ANYWHERE`].
pub(super) const LISTEN: &str = "HETR_KVSTORE_LISTEN";
pub(super) const ANYWHERE: &str = "anywhere";
const PURPOSE: &str = "parameter servers";
const MAX_FRAME: u64 = 1 << 10;
const BEAT: Duration = Duration::from_millis(100);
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
    silence: Duration,
    listens_at: Option<SocketAddr>,
}

/// What a server knows of the launcher that has started it.
#[derive(Debug)]
pub struct Duty {
    phase: Arc<Mutex<Phase>>,
    /// Whether it takes the place of a server of the same job.
    pub is_restart: bool,
}

impl Duty {
    /// As the launcher has last said.
    pub fn phase(&self) -> Phase {
        *lock(&self.phase)
    }
}

/// Where this process is to listen, if it was started as a parameter server.
pub fn report_as_server() -> Result<Option<(TcpListener, Duty)>, LaunchError> {
    let (Some(launcher), Some(address)) = (variable(LAUNCHER), variable(LISTEN)) else {
        return Ok(None);
    };
    let (timeout, is_restart) = (start_timeout()?, address != ANYWHERE);
    let report = || {
        let (stream, id) = call(&launcher, timeout)?;
        let socket = match is_restart {
            true => net::persist(timeout, |_| Ok(TcpListener::bind(&address)?))?,
            // The way to the launcher is the way to the other hosts.
            false => net::bind(stream.local_addr()?.ip())?,
        };
        let (silence, listens_at) = (heartbeat_timeout()?, Some(socket.local_addr()?));
        let phase = beat(stream, &Hello { id, silence, listens_at })?;
        Ok(Some((socket, Duty { phase, is_restart })))
    };
    report()
        .map_err(|error: net::Error| LaunchError::Start(format!("a server cannot listen: {error}")))
}

/// If `hetr launch` has started this process, has it taken for dead after this much `silence`.
pub fn report_as_worker(silence: Duration) -> Result<(), LaunchError> {
    let Some(launcher) = variable(LAUNCHER) else { return Ok(()) };
    call(&launcher, start_timeout()?)
        .and_then(|(stream, id)| beat(stream, &Hello { id, silence, listens_at: None }))
        .map(drop)
        .map_err(|error| {
            LaunchError::Start(format!("a worker cannot reach `hetr launch`: {error}"))
        })
}

fn call(launcher: &str, timeout: Duration) -> Result<(TcpStream, String), net::Error> {
    let (id, address) = launcher.split_once('@').unwrap_or_default();
    let credentials = credentials(&Secret::from_environment()?, PURPOSE);
    Ok((net::connect(address, &credentials, timeout)?, id.into()))
}

/// Sends heartbeats for as long as the process lasts.
fn beat(stream: TcpStream, hello: &Hello) -> Result<Arc<Mutex<Phase>>, net::Error> {
    write_frame(&stream, hello)?;
    let phase = Arc::new(Mutex::new(Phase::Running));
    let heard = phase.clone();
    thread::Builder::new().name("hetr heartbeat".into()).spawn(move || {
        while let Ok(phase) =
            write_frame(&stream, &()).and_then(|()| read_frame(&stream, MAX_FRAME))
        {
            *lock(&heard) = phase;
            thread::sleep(BEAT);
        }
    })?;
    Ok(phase)
}

/// What the launcher hears of a process.
pub(super) enum Event {
    Listens(SocketAddr),
    /// It has sent no heartbeat for this long.
    Silent(Duration),
}

/// The launcher's end of the connections.
pub(super) struct Monitor {
    listener: Listener,
    phase: Arc<Mutex<Phase>>,
    sender: Sender<(String, Event)>,
    events: Receiver<(String, Event)>,
}

impl Monitor {
    pub fn open(socket: TcpListener, secret: &Secret) -> Result<Self, net::Error> {
        let (listener, (sender, events)) =
            (Listener::open(socket, credentials(secret, PURPOSE))?, channel());
        Ok(Self { listener, phase: Arc::default(), sender, events })
    }

    /// What tells the process of this `id` where to call.
    pub fn variable(&self, id: &str) -> (&'static str, String) {
        (LAUNCHER, format!("{id}@{}", self.listener.address()))
    }

    pub fn announce(&self, phase: Phase) {
        *lock(&self.phase) = phase;
    }

    /// Takes the calls that have come, and returns the news by the ids of the processes.
    pub fn events(&self) -> Vec<(String, Event)> {
        let arrivals = std::iter::from_fn(|| self.listener.accept(Duration::ZERO));
        for stream in arrivals.filter_map(|arrival| arrival.stream.ok()) {
            let (phase, events) = (self.phase.clone(), self.sender.clone());
            // Without a thread the connection closes, and the process goes unwatched.
            let _ = thread::Builder::new().spawn(move || watch(&stream, &phase, &events));
        }
        self.events.try_iter().collect()
    }
}

fn watch(stream: &TcpStream, phase: &Mutex<Phase>, events: &Sender<(String, Event)>) -> Option<()> {
    let Hello { id, silence, listens_at } = read_frame(stream, MAX_FRAME).ok()?;
    if let Some(address) = listens_at {
        events.send((id.clone(), Event::Listens(address))).ok()?;
    }
    stream.set_read_timeout(Some(silence.saturating_add(HEAD_START))).ok()?;
    loop {
        let phase = match read_frame(stream, MAX_FRAME) {
            Ok(()) => *lock(phase),
            Err(net::Error::Silent) => return events.send((id, Event::Silent(silence))).ok(),
            // Its exit status tells why.
            Err(_) => return None,
        };
        write_frame(stream, &phase).ok()?;
    }
}
