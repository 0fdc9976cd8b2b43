//! The OpenAI API over HTTP.

mod access;
mod metrics;
mod refusal;
mod routes;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use hetr_comm::channel::Secret;
use hetr_runtime::{Error, Result};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio_io_timeout::TimeoutStream;

use self::access::Access;
use crate::Engine;

/// How long a client may take over the head of a request, over its body, and to read on.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Further ones wait in the system's backlog.
const MAX_CONNECTIONS: usize = 512;
/// When stopping, how long clients may take to fetch replies that are complete.
const LINGER: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(50);
/// Those that tokenise prompts, compile schemas and write long bodies.
const WORKER_THREADS: usize = 4;

/// Offers an [`Engine`] through the OpenAI API.
///
/// ```
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicBool, Ordering};
///
/// use hetr::language::{LanguageModel, Server};
///
/// let name = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// # let name = "../tests/it/fixtures/language/llama";
/// let engine = Arc::new(LanguageModel::open(name)?.engine(hetr::Transformer::builder())?);
/// let server = Server::bind("127.0.0.1:0")?.allow_origin("http://localhost:3000")?;
/// assert_eq!(server.key(), None);
/// let server = server.with_key("at-least-16-characters")?;
/// println!("http://{}/v1", server.address());
///
/// let stop = AtomicBool::new(false); // For a signal handler or another thread to set.
/// # stop.store(true, Ordering::Relaxed);
/// server.run(engine, "smol", || stop.load(Ordering::Relaxed))?;
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    access: Access,
}

impl Server {
    /// Listens at `HOST:PORT`. Anywhere but on loopback it makes a [key](Self::key).
    pub fn bind(address: &str) -> Result<Self> {
        let failed = |error| Error::Setting(format!("cannot listen at {address}: {error}"));
        let listener = TcpListener::bind(address).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let key = (!address.ip().to_canonical().is_loopback()).then(Secret::random);
        Ok(Self { listener, address, access: Access { key, origins: Vec::new() } })
    }

    /// Has clients give this key, of at least 16 characters.
    pub fn with_key(mut self, key: &str) -> Result<Self> {
        self.access.key =
            Some(Secret::new(key).map_err(|error| Error::Setting(error.to_string()))?);
        Ok(self)
    }

    /// Lets the web pages of an origin call it, such as `http://localhost:3000`, or `*` for all.
    pub fn allow_origin(mut self, origin: &str) -> Result<Self> {
        self.access.origins.push(access::origin(origin)?);
        Ok(self)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What clients must give, if anything.
    pub fn key(&self) -> Option<&str> {
        self.access.key.as_ref().map(Secret::expose)
    }

    /// Serves the model under this `name` until `should_stop`, which it asks many times a second.
    /// Then it finishes the requests that it has taken. It blocks, so keep it off async threads.
    pub fn run(
        self,
        engine: Arc<Engine>,
        name: &str,
        should_stop: impl Fn() -> bool,
    ) -> Result<()> {
        let router = routes::router(engine.clone(), name, self.access);
        let is_idle = || {
            let status = engine.status();
            status.running + status.waiting == 0
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(WORKER_THREADS)
            .build();
        runtime
            .and_then(|runtime| {
                runtime.block_on(serve(self.listener, router, should_stop, is_idle))
            })
            .map_err(|error| Error::Setting(format!("cannot serve at {}: {error}", self.address)))
    }
}

/// `axum::serve` would wait for ever for a client that sends nothing, or reads nothing.
async fn serve(
    listener: TcpListener,
    router: Router,
    should_stop: impl Fn() -> bool,
    is_idle: impl Fn() -> bool,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (mut listener, connections) =
        (tokio::net::TcpListener::from_std(listener)?, GracefulShutdown::new());
    while !should_stop() {
        if connections.count() >= MAX_CONNECTIONS {
            tokio::time::sleep(TICK).await;
            continue;
        }
        let accepting = axum::serve::Listener::accept(&mut listener);
        let Ok((socket, _)) = tokio::time::timeout(TICK, accepting).await else { continue };
        _ = socket.set_nodelay(true);
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(TIMEOUT));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(TIMEOUT)
            .serve_connection(
                TokioIo::new(Box::pin(socket)),
                TowerToHyperService::new(router.clone()),
            );
        tokio::spawn(connections.watch(connection));
    }
    drop(listener);
    let (closing, mut last_busy) = (tokio::spawn(connections.shutdown()), Instant::now());
    while !closing.is_finished() && last_busy.elapsed() < LINGER {
        tokio::time::sleep(TICK).await;
        last_busy = if is_idle() { last_busy } else { Instant::now() };
    }
    Ok(())
}
