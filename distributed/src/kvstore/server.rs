//! A parameter server.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hetr_comm::channel::{Listener, Secret};
use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_launcher::launch::heartbeats::{Phase, Supervision, report_as_server};
use hetr_launcher::launch::servers::{SNAPSHOT, SNAPSHOT_EVERY};
use hetr_launcher::signal::Catcher;
use hetr_launcher::world::environment::variable;
use hetr_launcher::world::{rendezvous_address, start_timeout};
use hetr_runtime::{Number, Result};
use ndarray::{ArrayViewD, ArrayViewMutD};

use super::Key;
use super::part::Updater;
use super::protocol::credentials;
use super::saver::Saver;
use super::session::{Shared, State};
use crate::{secret, setting};

const POLL: Duration = Duration::from_millis(20);
/// How long to wait for the first worker, unless `HETR_START_TIMEOUT` is longer.
const UNUSED: Duration = Duration::from_secs(600);
/// After a signal, how long the launcher may take to say that the whole job has got it.
const LAUNCHER_DELAY: Duration = Duration::from_secs(2);

/// Holds keys for the workers of one job, and learns from the first of them what job that is.
///
/// `hetr parameter-server` runs one. Run one from your own program to give it an
/// [`updater`](Self::updater).
///
/// ```
/// use std::time::Duration;
///
/// use hetr::kvstore::{KvStore, Server};
/// use hetr::ndarray::array;
///
/// // Under `hetr launch --servers 2 --own-servers`, this process may be a server.
/// if let Some(server) = Server::from_environment()? {
///     return Ok(server.run()?);
/// }
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let secret = "at least 16 characters";
/// let server = Server::bind("127.0.0.1:0")?
///     .secret(secret)
///     .trusted_network(false)
///     .snapshot(folder.join("server.safetensors"), Duration::from_secs(30))
///     .updater::<f32>(|_key, sum, mut stored| stored.scaled_add(2.0, &sum));
/// let worker = KvStore::builder("dist_sync").servers([server.address()]).rank(0, 1).secret(secret);
/// let serving = std::thread::spawn(|| server.run());
///
/// let (mut store, mut w) = (worker.build()?, array![1f32]);
/// store.init("w", &w)?;
/// store.pushpull("w", &array![3f32], &mut w)?;
/// assert_eq!(w[0], 7.0);
/// drop(store);
/// serving.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Server {
    socket: TcpListener,
    address: SocketAddr,
    secret: Option<Result<Secret>>,
    trusted_network: Option<bool>,
    snapshot: Option<(PathBuf, Duration)>,
    pub(super) updater: Option<Updater>,
    supervision: Option<Supervision>,
    /// Whether it is all that its process does, and so may catch signals.
    owns_process: bool,
}

/// Has `server` write a snapshot on SIGINT or SIGTERM, and only then end the process.
pub fn owning_process(server: Server) -> Server {
    Server { owns_process: true, ..server }
}

impl Server {
    /// Listens at `address`, which is `HOST:PORT`. Port 0 takes any that is free.
    pub fn bind(address: &str) -> Result<Self> {
        let socket = TcpListener::bind(rendezvous_address(address, None)?);
        Self::on(socket.map_err(|error| setting(format!("cannot listen at {address}: {error}")))?)
    }

    /// The server that `hetr launch` has started this process to be, or `None` in a worker.
    pub fn from_environment() -> Result<Option<Self>> {
        let Some((socket, supervision)) = report_as_server()? else { return Ok(None) };
        let every =
            variable(SNAPSHOT_EVERY).and_then(|text| text.parse().ok()).map(Duration::from_millis);
        let snapshot = variable(SNAPSHOT).map(PathBuf::from).zip(every);
        Ok(Some(owning_process(Self {
            snapshot,
            supervision: Some(supervision),
            ..Self::on(socket)?
        })))
    }

    fn on(socket: TcpListener) -> Result<Self> {
        let address = socket.local_addr().map_err(setting)?;
        let (secret, trusted_network, snapshot, updater, supervision) = Default::default();
        Ok(Self {
            socket,
            address,
            secret,
            trusted_network,
            snapshot,
            updater,
            supervision,
            owns_process: false,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What workers must know, in place of `HETR_JOB_SECRET`. It has at least 16 characters.
    pub fn secret(self, secret: &str) -> Self {
        Self { secret: Some(Secret::new(secret).map_err(setting)), ..self }
    }

    /// Does without encryption to the workers that say so too. The default is `HETR_TRUSTED_NETWORK`,
    /// or else false.
    pub fn trusted_network(self, is_trusted: bool) -> Self {
        Self { trusted_network: Some(is_trusted), ..self }
    }

    /// Starts from this file if it exists, and replaces it this often and at the end. A push
    /// returns only when it is in a log beside the file, so a server that is killed loses none.
    /// With no time between snapshots, it is then on the disk too.
    pub fn snapshot(self, path: impl Into<PathBuf>, every: Duration) -> Self {
        Self { snapshot: Some((path.into(), every)), ..self }
    }

    /// As [`KvStore::set_updater`](super::KvStore::set_updater). It sees this server's rows of a
    /// key that is spread over several.
    pub fn updater<T: Number>(
        self,
        updater: impl FnMut(&Key, ArrayViewD<'_, T>, ArrayViewMutD<'_, T>) + Send + 'static,
    ) -> Self {
        Self { updater: Some(Updater::new(updater)), ..self }
    }

    /// Serves until all workers have left. It fails if one has died and not come back, if none has
    /// come in ten minutes, or if the last snapshot cannot be written.
    pub fn run(self) -> Result<()> {
        let credentials = credentials(&secret(self.secret)?, self.trusted_network)?;
        let mut state = State::default();
        state.table.updaters.updater = self.updater;
        let open = |(path, every)| Saver::open(path, every, &mut state.table);
        let (saver, job) = self.snapshot.map(open).transpose()?.unzip();
        state.job = job.flatten();
        if self.supervision.as_ref().is_some_and(|supervision| !supervision.is_restart) {
            // Those were the workers of an earlier job.
            state.table.workers.clear();
        }
        let interrupts = self.owns_process.then(Catcher::for_supervisor);
        let (shared, unused) = (&Shared::new(state, saver), start_timeout()?.max(UNUSED));
        let (sender, arrivals) = mpsc::channel();
        let accept = move |from, arrival| match arrival {
            Ok(worker) => _ = sender.send(worker),
            Err(error) => hetr_comm::warn!("refused a caller from {from}: {error}"),
        };
        let _listener = Listener::open(self.socket, credentials, accept).map_err(setting)?;

        let ending = thread::scope(|scope| {
            // It has a thread of its own, so that a long update or snapshot keeps no worker waiting.
            let maintenance =
                scope.spawn(|| maintain(shared, self.supervision, interrupts, unused));
            while !maintenance.is_finished() {
                let Ok((channel, hello)) = arrivals.recv_timeout(POLL) else { continue };
                // Without a thread, or after an error, the channel closes, which its worker reports.
                let serve = move || shared.serve(channel, hello);
                let _ =
                    thread::Builder::new().name("hetr worker".into()).spawn_scoped(scope, serve);
            }
            maintenance.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let save = |saver| Saver::save(&mut lock(saver), lock(&shared.state), true);
        shared.saver.as_ref().map_or(Ok(()), save).and(ending)
    }
}

/// Writes the periodic snapshots, and returns how the job ends.
fn maintain(
    shared: &Shared,
    supervision: Option<Supervision>,
    interrupts: Option<Catcher>,
    unused: Duration,
) -> Result<()> {
    let (since, mut interrupt) = (Instant::now(), None);
    loop {
        thread::sleep(POLL);
        let phase = supervision.as_ref().map_or(Phase::Running, Supervision::phase);
        interrupt = interrupt.or_else(|| Some((interrupts.as_ref()?.received()?, Instant::now())));
        // If the whole job has got the signal, its workers need the server for their checkpoints.
        let fatal = interrupt.filter(|(_, when)| {
            phase == Phase::Running && (supervision.is_none() || when.elapsed() > LAUNCHER_DELAY)
        });
        if let Err(error) = shared.save(|saver, state| fatal.is_some() || saver.is_due(state)) {
            hetr_comm::error!("no snapshot was written: {error}");
        }
        if let Some((signal, _)) = fatal {
            let _no_snapshot_is_started = shared.saver.as_ref().map(lock);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }

        let mut state = lock(&shared.state);
        state.is_ending = phase != Phase::Running;
        match state.ending() {
            // The launcher says why it has ended the job.
            _ if phase == Phase::Over => return Ok(()),
            Some(ending) => return if state.is_ending { Ok(()) } else { ending },
            None if !state.has_opened() && since.elapsed() > unused => {
                return Err(setting(format!("no worker has come within {unused:?}")));
            }
            None => {}
        }
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
