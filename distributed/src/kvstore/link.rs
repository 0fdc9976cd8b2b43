//! A worker's channels to its servers, which are made again when they break.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hetr_comm::channel::{Channel, Credentials, Error, connect, retry};
use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_runtime::Result;
use hetr_runtime::internal::errors;

use super::Outcome;
use super::StoreError;
use super::protocol::{
    Answer, FromServer, FromWorker, Hello, Job, Op, Packing, REPORT_INTERVAL, Reply, Request,
    Welcome, prepare,
};
use crate::setting;

/// How often one call is sent to a server that keeps hanging up.
const MAX_ATTEMPTS: usize = 8;

/// What a call is doing at one server.
#[derive(Clone)]
enum Activity {
    Idle,
    Busy,
    /// When the server last said that it waits for other workers, and in what.
    Blocked(Instant, String),
}

struct Link {
    address: String,
    /// Or why it broke.
    channel: Mutex<Result<Channel, Error>>,
}

pub struct Shared {
    links: Vec<Link>,
    credentials: Credentials,
    pub hello: Mutex<Hello>,
    /// The number of the call, and its activity at each server.
    call: Mutex<(u64, Vec<Activity>)>,
    /// The bytes of calls that push.
    pub pushed: AtomicU64,
}

/// Dropping it says goodbye, unless the thread is panicking.
pub struct Links {
    pub shared: Arc<Shared>,
    /// What the servers said at first, as far as all had come.
    pub welcome: Welcome,
    /// Dropping one stops the thread that [watches](Shared::watch) a link.
    watchers: Vec<Sender<()>>,
    failure: Option<StoreError>,
}

impl Links {
    pub fn open(addresses: Vec<String>, credentials: Credentials, hello: Hello) -> Result<Self> {
        let (start, count) = (hello.timeouts.start, addresses.len());
        let link = |address| Link { address, channel: Mutex::new(Err(Error::Closed)) };
        let shared = Arc::new(Shared {
            links: addresses.into_iter().map(link).collect(),
            credentials,
            hello: Mutex::new(hello),
            call: Mutex::new((0, vec![Activity::Idle; count])),
            pushed: AtomicU64::new(0),
        });
        let mut links =
            Self { shared, welcome: Welcome::default(), watchers: Vec::new(), failure: None };
        for server in 0..count {
            let shared = links.shared.clone();
            let connected = retry(start, |_| shared.connect(server));
            let (channel, welcome) = connected.map_err(|error| shared.error(server, error))?;
            *lock(&shared.links[server].channel) = Ok(channel);
            if server == 0 {
                links.welcome = welcome;
            }
            let (watcher, stopped) = mpsc::channel();
            let watch = move || {
                while stopped.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    shared.watch(server);
                }
            };
            thread::Builder::new().name("hetr store".into()).spawn(watch).map_err(setting)?;
            links.watchers.push(watcher);
        }
        Ok(links)
    }

    /// Gives each server its requests, all at once.
    pub fn call(&mut self, requests: Vec<Vec<Request<'_>>>) -> Outcome<Vec<Reply>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let shared = &*self.shared;
        let activity = |own: &Vec<_>| if own.is_empty() { Activity::Idle } else { Activity::Busy };
        let mut call = lock(&shared.call);
        *call = (call.0 + 1, requests.iter().map(activity).collect());
        drop(call);
        let last = requests.iter().rposition(|own| !own.is_empty());
        let replies = thread::scope(|scope| {
            let start = |(server, mut requests): (usize, Vec<_>)| match requests.is_empty()
                || Some(server) == last
            {
                true => Ok(shared.call(server, &mut requests)),
                false => Err(scope.spawn(move || shared.call(server, &mut requests))),
            };
            let started = Vec::from_iter(requests.into_iter().enumerate().map(start));
            let end = |started: Result<_, thread::ScopedJoinHandle<'_, _>>| {
                started
                    .or_else(|thread| thread.join())
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            started.into_iter().map(end).collect::<Outcome<Vec<_>>>()
        });
        replies.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for (server, link) in self.shared.links.iter().enumerate() {
            let mut channel = lock(&link.channel);
            if let (Ok(channel), false) = (&mut *channel, thread::panicking()) {
                let _ = self.shared.exchange(server, channel, &mut [Request::new(Op::Leave)]);
            }
            *channel = Err(Error::Setting("the store was dropped".into()));
        }
    }
}

impl Shared {
    fn error(&self, server: usize, error: Error) -> StoreError {
        let (rank, address) = (lock(&self.hello).rank, self.links[server].address.clone());
        errors::store_server(rank, server, address, error.to_string())
    }

    fn rejoin(&self) -> Duration {
        lock(&self.hello).timeouts.rejoin
    }

    fn connect(&self, server: usize) -> Result<(Channel, Welcome), Error> {
        let mut hello = lock(&self.hello).clone();
        hello.job = Job { server, ..hello.job };
        let (address, heartbeat) = (&*self.links[server].address, hello.timeouts.heartbeat);
        let channel = connect(address, &self.credentials, heartbeat)?;
        let mut channel = prepare(channel, heartbeat)?;
        channel.send(&hello, &[])?;
        let welcome: Result<Welcome, String> = channel.receive()?;
        Ok((channel, welcome.map_err(Error::Setting)?))
    }

    /// The number of the call and what it waits for, if only other workers can help it on.
    fn status(&self) -> Option<(u64, String)> {
        let (call, mut blocked) = (lock(&self.call), None);
        for activity in &call.1 {
            match activity {
                Activity::Idle => {}
                Activity::Blocked(at, op) if at.elapsed() < 4 * REPORT_INTERVAL => {
                    _ = blocked.get_or_insert(op)
                }
                _ => return None,
            }
        }
        blocked.map(|op| (call.0, op.clone()))
    }

    /// Looks after a link that no call is using. It takes in the server's heartbeats, and tells the
    /// server of a call that is blocked at another, so that each can find a deadlock. It also finds
    /// a server that is back, lest that take a slow worker for lost.
    fn watch(&self, server: usize) {
        let Ok(mut channel) = self.links[server].channel.try_lock() else { return };
        match &mut *channel {
            Ok(open) => {
                let status = FromWorker::Status(self.status());
                if let Err(error) = open.try_begin().and_then(|_| open.send(&status, &[])) {
                    *channel = Err(error);
                }
            }
            Err(error) if error.is_transient() && !self.rejoin().is_zero() => {
                *channel = self.connect(server).map(|(channel, _)| channel);
            }
            Err(_) => {}
        }
    }

    fn call(&self, server: usize, requests: &mut [Request<'_>]) -> Outcome<Reply> {
        if requests.is_empty() {
            return Ok(Reply { answers: Vec::new(), error: None });
        }
        let (mut channel, mut attempts) = (lock(&self.links[server].channel), 0);
        let outcome = loop {
            let open = channel.as_mut().map_err(|error| error.clone());
            attempts += 1;
            match open.and_then(|open| self.exchange(server, open, requests)) {
                Err(error)
                    if error.is_transient()
                        && !self.rejoin().is_zero()
                        && attempts < MAX_ATTEMPTS =>
                {
                    hetr_comm::warn!("{}; waiting for it", self.error(server, error.clone()));
                    *channel = Err(error);
                    match retry(self.rejoin(), |_| self.connect(server)) {
                        Ok((new, _)) => *channel = Ok(new),
                        Err(error) => break Err(error),
                    }
                }
                outcome => break outcome,
            }
        };
        lock(&self.call).1[server] = Activity::Idle;
        outcome.map_err(|error| {
            *channel = Err(Error::Setting(error.to_string()));
            self.error(server, error)
        })
    }

    fn exchange(
        &self,
        server: usize,
        channel: &mut Channel,
        requests: &mut [Request<'_>],
    ) -> Result<Reply, Error> {
        let packing =
            |request: &Request<'_>| request.body.as_ref().map(|(packing, _)| packing.clone());
        let ops = requests.iter().map(|request| (request.op.clone(), packing(request)));
        let bodies = requests.iter().flat_map(|request| &request.body).map(|(_, bytes)| &**bytes);
        let sent = channel.send(&FromWorker::Call(ops.collect()), &Vec::from_iter(bodies))?;
        if requests.iter().any(|request| matches!(request.op, Op::Push(..))) {
            self.pushed.fetch_add(sent, Ordering::Relaxed);
        }
        let Reply { answers: announced, error } = loop {
            match channel.receive()? {
                FromServer::Reply(reply) => break reply,
                FromServer::Blocked(op) => {
                    lock(&self.call).1[server] = Activity::Blocked(Instant::now(), op);
                    channel.send(&FromWorker::Status(self.status()), &[])?;
                }
            }
        };
        lock(&self.call).1[server] = Activity::Busy;
        let mut answers = Vec::new();
        for (Answer { number, rows, arrays: types }, request) in announced.into_iter().zip(requests)
        {
            let mut arrays = Vec::new();
            for (name, ty) in types {
                match &mut request.sink {
                    Some(sink) if sink.len() == ty.height() * ty.row_bytes() => {
                        channel.read_into(sink)?
                    }
                    Some(_) => return Err(Error::Malformed(format!("no {ty} was pulled"))),
                    None => {
                        let packing = Packing { ty, codec: None };
                        let array = packing.unpack(packing.read(channel)?);
                        arrays.push((name, Arc::new(array.map_err(Error::Malformed)?)));
                    }
                }
            }
            answers.push(Answer { number, rows, arrays });
        }
        Ok(Reply { answers, error })
    }
}
