//! A worker's connections to its servers, which are kept alive and made again when they break.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_comm::lock;
use hetr_comm::net::{self, Credentials};
use hetr_runtime::Result;
use hetr_runtime::internal::errors;

use super::Outcome;
use super::StoreError;
use super::builder::setting;
use super::protocol::{Answer, BEAT, Down, Hello, Job, Op, Order, Packing, Reply, Up, Welcome};
use super::wire::{Reader, Writer, split};

/// How often one call is sent to a server that keeps hanging up.
const MAX_ATTEMPTS: usize = 8;

/// What a call is doing at one server.
#[derive(Clone)]
enum Activity {
    Idle,
    Busy,
    /// When the server last said that it waits for other workers, and in what.
    Held(Instant, String),
}

struct Link {
    address: String,
    /// Or why it broke.
    wire: Mutex<Result<(Reader, Writer), net::Error>>,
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
    /// Dropping one stops a thread that sends heartbeats.
    keepers: Vec<Sender<()>>,
    failure: Option<StoreError>,
}

impl Links {
    pub fn open(addresses: Vec<String>, credentials: Credentials, hello: Hello) -> Result<Self> {
        let (start, count) = (hello.patience.start, addresses.len());
        let link = |address| Link { address, wire: Mutex::new(Err(net::Error::Closed)) };
        let shared = Arc::new(Shared {
            links: addresses.into_iter().map(link).collect(),
            credentials,
            hello: Mutex::new(hello),
            call: Mutex::new((0, vec![Activity::Idle; count])),
            pushed: AtomicU64::new(0),
        });
        let mut links =
            Self { shared, welcome: Welcome::default(), keepers: Vec::new(), failure: None };
        for server in 0..count {
            let shared = links.shared.clone();
            let connected = net::persist(start, |_| shared.connect(server));
            let (wire, welcome) = connected.map_err(|error| shared.error(server, error))?;
            *lock(&shared.links[server].wire) = Ok(wire);
            if server == 0 {
                links.welcome = welcome;
            }
            let (keeper, stopped) = channel();
            let keep = move || {
                while stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                    shared.beat(server);
                }
            };
            thread::Builder::new().name("hetr heartbeat".into()).spawn(keep).map_err(setting)?;
            links.keepers.push(keeper);
        }
        Ok(links)
    }

    /// Gives each server its orders, all at once.
    pub fn call(&mut self, orders: Vec<Vec<Order<'_>>>) -> Outcome<Vec<Reply>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let shared = &*self.shared;
        let activity = |it: &Vec<_>| if it.is_empty() { Activity::Idle } else { Activity::Busy };
        let mut call = lock(&shared.call);
        *call = (call.0 + 1, orders.iter().map(activity).collect());
        drop(call);
        let last = orders.iter().rposition(|it| !it.is_empty());
        let replies = thread::scope(|scope| {
            let start = |(server, mut orders): (usize, Vec<_>)| match orders.is_empty()
                || Some(server) == last
            {
                true => Ok(shared.call(server, &mut orders)),
                false => Err(scope.spawn(move || shared.call(server, &mut orders))),
            };
            let started = Vec::from_iter(orders.into_iter().enumerate().map(start));
            let end = |it: Result<_, thread::ScopedJoinHandle<'_, _>>| {
                it.or_else(|thread| thread.join())
                    .unwrap_or_else(|it| std::panic::resume_unwind(it))
            };
            started.into_iter().map(end).collect::<Outcome<Vec<_>>>()
        });
        replies.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for (server, link) in self.shared.links.iter().enumerate() {
            let mut wire = lock(&link.wire);
            if let (Ok(wire), false) = (&mut *wire, thread::panicking()) {
                let _ = self.shared.exchange(server, wire, &mut [Order::new(Op::Leave)]);
            }
            *wire = Err(net::Error::Setting("the store was dropped".into()));
        }
    }
}

impl Shared {
    fn error(&self, server: usize, error: net::Error) -> StoreError {
        let (rank, address) = (lock(&self.hello).rank, self.links[server].address.clone());
        errors::store_server(rank, server, address, error.to_string())
    }

    fn rejoin(&self) -> Duration {
        lock(&self.hello).patience.rejoin
    }

    fn connect(&self, server: usize) -> Result<((Reader, Writer), Welcome), net::Error> {
        let mut hello = lock(&self.hello).clone();
        hello.job = Job { server, ..hello.job };
        let (address, silence) = (&*self.links[server].address, hello.patience.silence);
        let (mut reader, mut writer) =
            split(&net::connect(address, &self.credentials, silence)?, silence)?;
        writer.send(&hello, [])?;
        loop {
            if let Down::Welcome(welcome) = reader.frame()? {
                return Ok(((reader, writer), welcome.map_err(net::Error::Setting)?));
            }
        }
    }

    /// A heartbeat, which says whether nothing but other workers can help the call on.
    fn heartbeat(&self) -> Up {
        let (call, mut held) = (lock(&self.call), None);
        for activity in &call.1 {
            match activity {
                Activity::Idle => {}
                Activity::Held(at, op) if at.elapsed() < 4 * BEAT => _ = held.get_or_insert(op),
                _ => return Up::Beat(None),
            }
        }
        Up::Beat(held.map(|op| (call.0, op.clone())))
    }

    /// Between calls. It also finds a server that is back, lest that take a slow worker for lost.
    fn beat(&self, server: usize) {
        let Ok(mut wire) = self.links[server].wire.try_lock() else { return };
        match &mut *wire {
            Ok((_, writer)) => {
                if let Err(error) = writer.send(&self.heartbeat(), []) {
                    *wire = Err(error);
                }
            }
            Err(error) if error.may_pass() && !self.rejoin().is_zero() => {
                *wire = self.connect(server).map(|(wire, _)| wire);
            }
            Err(_) => {}
        }
    }

    fn call(&self, server: usize, orders: &mut [Order<'_>]) -> Outcome<Reply> {
        if orders.is_empty() {
            return Ok(Reply { answers: Vec::new(), error: None });
        }
        let (mut wire, mut attempts) = (lock(&self.links[server].wire), 0);
        let outcome = loop {
            let open = wire.as_mut().map_err(|error| error.clone());
            attempts += 1;
            match open.and_then(|open| self.exchange(server, open, orders)) {
                Err(error)
                    if error.may_pass() && !self.rejoin().is_zero() && attempts < MAX_ATTEMPTS =>
                {
                    hetr_comm::warn!("{}; waiting for it", self.error(server, error.clone()));
                    *wire = Err(error);
                    match net::persist(self.rejoin(), |_| self.connect(server)) {
                        Ok((new, _)) => *wire = Ok(new),
                        Err(error) => break Err(error),
                    }
                }
                outcome => break outcome,
            }
        };
        lock(&self.call).1[server] = Activity::Idle;
        outcome.map_err(|error| {
            *wire = Err(net::Error::Setting(error.to_string()));
            self.error(server, error)
        })
    }

    fn exchange(
        &self,
        server: usize,
        (reader, writer): &mut (Reader, Writer),
        orders: &mut [Order<'_>],
    ) -> Result<Reply, net::Error> {
        let ops = orders.iter().map(|it| (it.op.clone(), it.body.as_ref().map(|it| it.0.clone())));
        writer.sent = 0;
        writer.send(
            &Up::Call(ops.collect()),
            orders.iter().flat_map(|it| &it.body).map(|it| &*it.1),
        )?;
        if orders.iter().any(|it| matches!(it.op, Op::Push(..))) {
            self.pushed.fetch_add(writer.sent, Ordering::Relaxed);
        }
        let Reply { answers: announced, error } = loop {
            match reader.frame()? {
                Down::Reply(reply) => break reply,
                Down::Held(op) => {
                    lock(&self.call).1[server] = Activity::Held(Instant::now(), op);
                    writer.send(&self.heartbeat(), [])?;
                }
                Down::Beat | Down::Welcome(_) => {}
            }
        };
        lock(&self.call).1[server] = Activity::Busy;
        let mut answers = Vec::new();
        for (Answer { number, rows, arrays: forms }, order) in announced.into_iter().zip(orders) {
            let mut arrays = Vec::new();
            for (name, form) in forms {
                match &mut order.sink {
                    Some(sink) if sink.len() == form.height() * form.row_bytes() => {
                        reader.fill(sink)?
                    }
                    Some(_) => return Err(net::Error::Malformed(format!("no {form} was pulled"))),
                    None => {
                        let packing = Packing { form, codec: None };
                        let array = packing.unpack(reader.body(&packing)?);
                        arrays.push((name, Arc::new(array.map_err(net::Error::Malformed)?)));
                    }
                }
            }
            answers.push(Answer { number, rows, arrays });
        }
        Ok(Reply { answers, error })
    }
}
