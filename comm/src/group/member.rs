//! One process's place in a job.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread;
use std::time::Duration;

use super::{
    ANSWER_TIMEOUT, Event, FROM_COORDINATOR, Hello, LEFT_EARLY, RankInfo, Report, Settings,
    cause_of, credentials,
};
use crate::channel::{self, Channel, Credentials, Listener, Secret, Sender, connect, retry};
use crate::clock::{Instant, wait_until};
use crate::tcp::TcpTransport;
use crate::{AbortSignal, Error, Failure, lock, net};

/// The coordinator tells of a failure sooner than this, so news that takes longer is not coming.
const FAILURE_DELAY: Duration = Duration::from_secs(1);
/// A forwarded port may stay open after the coordinator behind it has gone.
const ABANDONED: Duration = Duration::from_secs(600);
/// How often the peers that keep this rank waiting are probed.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// The number of a transport, and the higher rank that calls for it.
pub type Caller = (u64, usize);

/// How a member calls the others.
pub trait Peers: Send + Sync {
    /// One attempt to reach `rank`, which may be silent for `timeout`.
    fn call(
        &self,
        rank: usize,
        info: &RankInfo,
        is_trusted: bool,
        timeout: Duration,
    ) -> Result<Channel, channel::Error>;
}

/// Each member listens at an address of its own.
impl Peers for Credentials {
    fn call(
        &self,
        _: usize,
        info: &RankInfo,
        is_trusted: bool,
        timeout: Duration,
    ) -> Result<Channel, channel::Error> {
        connect(info.address, &self.clone().trusting_network(is_trusted), timeout)
    }
}

/// A rank of a job. Dropping it leaves the job, which fails only those who then wait for it.
pub struct Member {
    shared: Arc<Shared>,
    mesh: Mutex<Mesh>,
    _listener: Option<Listener>,
}

struct Shared {
    rank: usize,
    settings: Settings,
    coordinator: Sender,
    infos: OnceLock<Vec<RankInfo>>,
    abort_signal: Arc<AbortSignal>,
    peers: Box<dyn Peers>,
}

struct Mesh {
    transports: u64,
    calls: mpsc::Receiver<(Channel, Caller)>,
    early: HashMap<Caller, Channel>,
}

impl Member {
    /// Joins the job whose coordinator is at `address`, and waits for all others. The coordinator
    /// may be late by `connect_timeout`, and the others by `timeout`.
    pub fn join(
        address: &str,
        secret: &Secret,
        (rank, size): (usize, usize),
        connect_timeout: Duration,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let unreachable = |error| Failure {
            origin: Some((rank, net::host_name())),
            cause: format!("it cannot join the job at {address}: {error}"),
        };
        let member =
            Self::introduce(address, secret, rank, size, connect_timeout).map_err(unreachable)?;
        member.await_others(timeout)
    }

    /// Joins a job whose coordinator has called on `channel`, and waits for all others. Whoever
    /// listens in its place passes on the `calls` of the other members, and watches the way to them.
    pub fn over(
        channel: Channel,
        place: (usize, usize),
        info: RankInfo,
        peers: Box<dyn Peers>,
        calls: mpsc::Receiver<(Channel, Caller)>,
    ) -> Result<Self, Failure> {
        let origin = Some((place.0, info.host.clone()));
        Self::greet(channel, place, info, peers, calls, Some(ABANDONED))
            .map_err(|error| Failure { origin, cause: format!("it cannot join the job: {error}") })?
            .await_others(ANSWER_TIMEOUT)
    }

    fn await_others(self, timeout: Duration) -> Result<Self, Failure> {
        let since = Instant::now();
        while self.shared.infos.get().is_none() {
            if let Some(failure) = self.abort_signal().failure() {
                return Err(failure.clone());
            } else if since.elapsed() > timeout {
                // Only the coordinator knows who is missing. Losing it aborts this wait too.
                self.shared.report(&Report::GiveUp(timeout));
            }
            thread::sleep(since.elapsed().div_f32(10.0).min(AbortSignal::PERIOD));
        }
        Ok(self)
    }

    fn introduce(
        address: &str,
        secret: &Secret,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Self, channel::Error> {
        let for_coordinator = credentials(secret, "coordinator");
        let channel =
            retry(timeout, |left| connect(address, &for_coordinator, left.max(ANSWER_TIMEOUT)))?;
        let (credentials, (sender, calls)) = (credentials(secret, "member"), mpsc::channel());
        // A probe hangs up before its first message.
        let accept = move |_, arrival: Result<_, _>| _ = arrival.map(|call| _ = sender.send(call));
        let socket = net::bind(channel.socket().local_addr()?.ip())?;
        // A caller is of the same job, and says for each transport whether to encrypt it.
        let listener = Listener::open(socket, credentials.clone().trusting_network(true), accept)?;
        let info = RankInfo { address: listener.address(), ..RankInfo::here() };
        let mut member =
            Self::greet(channel, (rank, size), info, Box::new(credentials), calls, None)?;
        let shared = Arc::downgrade(&member.shared);
        thread::Builder::new().name("hetr member".into()).spawn(move || {
            while shared.upgrade().map(|shared| shared.probe_awaited()).is_some() {
                thread::sleep(PROBE_INTERVAL);
            }
        })?;
        member._listener = Some(listener);
        Ok(member)
    }

    fn greet(
        mut channel: Channel,
        (rank, size): (usize, usize),
        info: RankInfo,
        peers: Box<dyn Peers>,
        calls: mpsc::Receiver<(Channel, Caller)>,
        longest_pause: Option<Duration>,
    ) -> Result<Self, channel::Error> {
        channel.set_timeout(Some(ANSWER_TIMEOUT));
        channel.send(&Hello { rank, size, info }, &[])?;
        let settings: Settings = channel.receive()?;
        channel.keep_alive(settings.heartbeat_timeout)?;
        // A driver may pause, as in a debugger, while its system goes on acknowledging heartbeats.
        channel
            .set_timeout(settings.host_rank.map(|_| settings.heartbeat_timeout).or(longest_pause));
        hetr_system::limit_unacknowledged(channel.socket(), settings.heartbeat_timeout)?;

        let (coordinator, (infos, abort_signal)) = (channel.sender().clone(), Default::default());
        let shared = Arc::new(Shared { rank, settings, coordinator, infos, abort_signal, peers });
        let weak = Arc::downgrade(&shared);
        thread::Builder::new().name("hetr member".into()).spawn(move || follow(channel, &weak))?;
        let mesh = Mutex::new(Mesh { transports: 0, calls, early: HashMap::new() });
        Ok(Self { shared, mesh, _listener: None })
    }

    /// After this long without a heartbeat, a process counts as dead.
    pub fn heartbeat_timeout(&self) -> Duration {
        self.shared.settings.heartbeat_timeout
    }

    /// Whether the environment of every rank says that the network is trusted.
    pub fn all_trust_network(&self) -> bool {
        self.rank_infos().iter().all(|info| info.trusts_network)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// Where each rank is.
    pub fn rank_infos(&self) -> &[RankInfo] {
        self.shared.infos.get().expect("`join` waits for all ranks")
    }

    /// Its position among the ranks on its host, and their number.
    pub fn local_place(&self) -> (usize, usize) {
        let is_here = |info: &&RankInfo| info.host == self.rank_infos()[self.rank()].host;
        let count = |infos: &[RankInfo]| infos.iter().filter(is_here).count();
        (count(&self.rank_infos()[..self.rank()]), count(self.rank_infos()))
    }

    /// What its transports must watch.
    pub fn abort_signal(&self) -> &Arc<AbortSignal> {
        &self.shared.abort_signal
    }

    /// Ends the job because of `rank`. Returns the first failure, which all ranks agree on.
    pub fn abort(&self, rank: usize, cause: String) -> Failure {
        self.shared.abort(rank, cause)
    }

    /// Ends the job after a transport has failed. Returns the first failure likewise.
    pub fn abort_on(&self, error: &Error) -> Failure {
        let Error::Gone { rank } = *error else {
            return self.abort(self.rank(), error.to_string());
        };
        // Its own report may still be on its way through the coordinator.
        self.shared.await_news(|signal| signal.has_left(rank));
        let has_left = self.abort_signal().has_left(rank);
        self.abort(rank, if has_left { LEFT_EARLY } else { "its connection broke" }.into())
    }

    /// New connections to all others, which are encrypted between hosts unless the network
    /// `is_trusted`. All ranks make their transports in the same order.
    pub fn transport(&self, is_trusted: bool) -> Result<TcpTransport, Failure> {
        let (mut mesh, own) = (lock(&self.mesh), self.rank());
        mesh.transports += 1;
        let number = mesh.transports;
        let peer = |rank: usize| match rank.cmp(&own) {
            Ordering::Less => self.call(rank, number, is_trusted).map(Some),
            Ordering::Equal => Ok(None),
            Ordering::Greater => self.await_call(&mut mesh, (number, rank)).map(Some),
        };
        let peers = (0..self.rank_infos().len()).map(peer).collect::<Result<_, _>>()?;
        Ok(TcpTransport::new(own, peers, self.abort_signal().clone()))
    }

    /// The other end of [`Coordinator::call`](super::Coordinator::call).
    pub fn await_coordinator(&self) -> Result<Channel, Failure> {
        self.await_call(&mut lock(&self.mesh), FROM_COORDINATOR)
    }

    fn await_call(&self, mesh: &mut Mesh, caller: Caller) -> Result<Channel, Failure> {
        let since = std::time::Instant::now();
        loop {
            if let Some(channel) = mesh.early.remove(&caller) {
                return Ok(channel);
            }
            self.abort_signal().check(caller.1, since).map_err(|error| self.abort_on(&error))?;
            let call = mesh.calls.recv_timeout(AbortSignal::PERIOD);
            mesh.early.extend(call.map(|(channel, caller)| (caller, channel)));
        }
    }

    fn call(&self, rank: usize, transport: u64, is_trusted: bool) -> Result<Channel, Failure> {
        let (hello, reached) = ((transport, self.rank()), self.shared.reach(rank, is_trusted));
        let greeted = reached.and_then(|channel| channel.send(&hello, &[]).map(|_| channel));
        greeted.map_err(|error| self.shared.abort_unreachable(rank, &error))
    }

    /// Says that this rank has ended its part well. It still hears of failures.
    pub fn leave(&self) {
        self.shared.report(&Report::Leave);
        // Exiting sooner could lose the report, and look like a death.
        let both = [Some(self.rank()), self.shared.settings.host_rank];
        self.shared.await_news(|signal| both.iter().flatten().any(|&rank| signal.has_left(rank)));
    }

    /// Leaves a job that has failed, and waits up to `timeout` for the others to. The rank that
    /// failed may be dead, so it is not waited for.
    pub fn leave_together(&self, timeout: Duration) {
        self.shared.report(&Report::Leave);
        let signal = self.abort_signal();
        let failed = signal.failure().and_then(|failure| Some(failure.origin.as_ref()?.0));
        let is_done = |rank| signal.has_left(rank) || failed == Some(rank);
        wait_until(timeout, || (0..self.rank_infos().len()).all(is_done));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.leave();
        self.shared.coordinator.finish();
    }
}

impl Shared {
    fn report(&self, report: &Report) {
        // A coordinator that has gone is noticed by the thread that reads from it.
        _ = self.coordinator.send(report, &[]);
    }

    fn origin(&self, rank: usize) -> (usize, String) {
        (rank, self.infos.get().map_or_else(net::host_name, |infos| infos[rank].host.clone()))
    }

    /// Waits briefly for the coordinator to tell of a failure, or until what is asked `is_known`.
    fn await_news(&self, is_known: impl Fn(&AbortSignal) -> bool) {
        let signal = &*self.abort_signal;
        wait_until(FAILURE_DELAY, || signal.failure().is_some() || is_known(signal));
    }

    fn abort(&self, rank: usize, cause: String) -> Failure {
        self.report(&Report::Abort { rank, cause: cause.clone() });
        self.await_news(|_| false);
        self.abort_signal.raise(Failure { origin: Some(self.origin(rank)), cause });
        self.abort_signal.failure().expect("it was just raised").clone()
    }

    fn reach(&self, rank: usize, is_trusted: bool) -> Result<Channel, channel::Error> {
        let info = &self.infos.get().ok_or(channel::Error::TimedOut)?[rank];
        retry(self.settings.heartbeat_timeout, |left| match self.abort_signal.has_left(rank) {
            true => Err(channel::Error::Setting(LEFT_EARLY.into())),
            false => self.peers.call(rank, info, is_trusted, left),
        })
    }

    fn abort_unreachable(&self, rank: usize, error: &channel::Error) -> Failure {
        let (own, host) = self.origin(self.rank);
        self.abort(rank, format!("rank {own} on {host} cannot reach it: {error}"))
    }

    fn probe_awaited(&self) {
        for rank in self.abort_signal.take_awaited() {
            if let Some(error) =
                self.reach(rank, false).err().filter(|_| !self.abort_signal.has_left(rank))
            {
                self.abort_unreachable(rank, &error);
            }
        }
    }
}

/// Takes in what the coordinator says, until it or the member has gone.
fn follow(mut channel: Channel, shared: &Weak<Shared>) -> Option<()> {
    loop {
        let (event, shared) = (channel.receive(), shared.upgrade()?);
        let Shared { abort_signal, settings: Settings { heartbeat_timeout, host_rank }, .. } =
            &*shared;
        let cause = match (event, *host_rank) {
            (Ok(event), _) => {
                match event {
                    Event::Ready(infos) => _ = shared.infos.set(infos),
                    Event::Left(rank) => abort_signal.note_left(rank),
                    Event::Failed(failure) => abort_signal.raise(failure),
                }
                continue;
            }
            (Err(_), Some(rank)) if abort_signal.has_left(rank) => return None,
            (Err(error), Some(_)) => cause_of(&error, *heartbeat_timeout),
            (Err(error), None) => format!("the program that started the job is lost: {error}"),
        };
        abort_signal.raise(Failure { origin: host_rank.map(|rank| shared.origin(rank)), cause });
        return None;
    }
}
