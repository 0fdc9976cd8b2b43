//! One process's place in a job.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use super::{
    BEAT, DIED, FROM_COORDINATOR, Hello, LEFT_EARLY, MAX_FRAME, News, RankInfo, Report, Settings,
    credentials, silent_for,
};
use crate::clock::Instant;
use crate::net::{self, Credentials, Listener, Secret, read_frame, write_frame};
use crate::tcp::TcpTransport;
use crate::{AbortSignal, Error, Failure, lock};

/// The coordinator tells of a death sooner than this, so a verdict that takes longer is not coming.
const FAILURE_DELAY: Duration = Duration::from_secs(1);

/// A connection from a higher rank, under the number of its transport and that rank.
type Call = ((u64, usize), TcpStream);

/// A rank of a job. Dropping it leaves the job, which fails only those who then wait for it.
pub struct Member {
    shared: Arc<Shared>,
    mesh: Mutex<Mesh>,
}

struct Shared {
    rank: usize,
    settings: Settings,
    coordinator: Mutex<TcpStream>,
    infos: OnceLock<Vec<RankInfo>>,
    abort_signal: Arc<AbortSignal>,
    credentials: Credentials,
}

struct Mesh {
    made: u64,
    calls: Receiver<Call>,
    early: HashMap<(u64, usize), TcpStream>,
}

impl Member {
    /// Joins the job whose coordinator is at `address`, and waits for all others. The coordinator may be late by
    /// `connect_timeout`, and the others by `timeout`.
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
        let since = Instant::now();
        while member.shared.infos.get().is_none() {
            if let Some(failure) = member.abort_signal().failure() {
                return Err(failure.clone());
            } else if since.elapsed() > timeout {
                // Only the coordinator knows who is missing. If it is lost, that raises the abort signal too.
                member.shared.report(&Report::GiveUp(timeout));
            }
            thread::sleep(since.elapsed().div_f32(10.0).min(AbortSignal::PERIOD));
        }
        Ok(member)
    }

    fn introduce(
        address: &str,
        secret: &Secret,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Self, net::Error> {
        let for_coordinator = credentials(secret, "hub");
        let coordinator = net::persist(timeout, |left| {
            net::connect(address, &for_coordinator, left.max(10 * FAILURE_DELAY))
        })?;
        coordinator.set_read_timeout(Some(10 * FAILURE_DELAY))?;
        let settings: Settings = read_frame(&coordinator, MAX_FRAME)?;
        // A driver may pause, as in a debugger, while its system goes on acknowledging heartbeats.
        coordinator.set_read_timeout(settings.host_rank.map(|_| settings.silence))?;
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(
            &coordinator,
            settings.silence.as_millis().try_into().unwrap_or(0),
        )
        .map_err(std::io::Error::from)?;

        let credentials = credentials(secret, "member");
        let listener =
            Listener::open(net::bind(coordinator.local_addr()?.ip())?, credentials.clone())?;
        let info = RankInfo { address: listener.address(), ..RankInfo::here() };
        write_frame(&coordinator, &Hello { rank, size, info })?;
        let (news, (sender, calls)) = (coordinator.try_clone()?, channel());
        let (coordinator, infos, abort_signal) =
            (Mutex::new(coordinator), OnceLock::new(), Arc::default());
        let shared =
            Arc::new(Shared { rank, settings, coordinator, infos, abort_signal, credentials });
        repeat(&shared, |shared| shared.report(&Report::Beat), || thread::sleep(BEAT))?;
        repeat(&shared, Shared::probe_awaited, || thread::sleep(BEAT))?;
        repeat(&shared, |_| {}, move || answer(&listener, &sender))?;
        let weak = Arc::downgrade(&shared);
        thread::Builder::new().spawn(move || follow(&news, &weak))?;
        Ok(Self { shared, mesh: Mutex::new(Mesh { made: 0, calls, early: HashMap::new() }) })
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// Where each rank is.
    pub fn rank_infos(&self) -> &[RankInfo] {
        self.shared.infos.get().expect("`join` waits for the roster")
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
        match *error {
            Error::Gone { rank } => {
                // Its last words may still be on their way through the coordinator.
                self.shared.wait_until(|abort_signal| abort_signal.has_left(rank));
                self.abort(
                    rank,
                    if self.abort_signal().has_left(rank) {
                        LEFT_EARLY
                    } else {
                        "its connection broke"
                    }
                    .into(),
                )
            }
            _ => self.abort(self.rank(), error.to_string()),
        }
    }

    /// New connections to all others. All ranks make their transports in the same order.
    pub fn transport(&self) -> Result<TcpTransport, Failure> {
        let (mut mesh, own) = (lock(&self.mesh), self.rank());
        mesh.made += 1;
        let number = mesh.made;
        let mut peers = Vec::new();
        for rank in 0..self.rank_infos().len() {
            peers.push(match rank.cmp(&own) {
                std::cmp::Ordering::Less => Some(self.call(rank, number)?),
                std::cmp::Ordering::Equal => None,
                std::cmp::Ordering::Greater => Some(
                    mesh.await_call((number, rank), self.abort_signal())
                        .map_err(|it| self.abort_on(&it))?,
                ),
            });
        }
        TcpTransport::new(own, peers, self.abort_signal().clone())
            .map_err(|it| self.abort(own, it.to_string()))
    }

    /// The other end of [`Coordinator::call`](super::Coordinator::call).
    pub fn await_coordinator(&self) -> Result<TcpStream, Failure> {
        lock(&self.mesh)
            .await_call(FROM_COORDINATOR, self.abort_signal())
            .map_err(|error| self.abort_on(&error))
    }

    fn call(&self, rank: usize, transport: u64) -> Result<TcpStream, Failure> {
        let stream = self.shared.reach(rank);
        let stream = stream.and_then(|it| write_frame(&it, &(transport, self.rank())).map(|()| it));
        stream.map_err(|error| self.shared.abort_unreachable(rank, &error))
    }

    /// Says that this rank has ended its part well. It still hears of failures.
    pub fn leave(&self) {
        self.shared.report(&Report::Leave);
        // Exiting sooner could lose the report, and look like a death.
        let coordinator = self.shared.settings.host_rank;
        self.shared.wait_until(|it| {
            it.has_left(self.rank())
                || coordinator.is_some_and(|coordinator| {
                    coordinator != self.rank() && it.has_left(coordinator)
                })
        });
    }

    /// Leaves a job that has failed, and waits up to `timeout` for the others to. The rank that
    /// failed may be dead, so it is not waited for.
    pub fn leave_together(&self, timeout: Duration) {
        self.shared.report(&Report::Leave);
        let origin = self.abort_signal().failure().and_then(|failure| failure.origin.as_ref());
        let is_done =
            |rank| self.abort_signal().has_left(rank) || origin.is_some_and(|c| c.0 == rank);
        let since = Instant::now();
        while !(0..self.rank_infos().len()).all(is_done) && since.elapsed() < timeout {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.leave();
        let _ = lock(&self.shared.coordinator).shutdown(Shutdown::Write);
    }
}

impl Mesh {
    fn await_call(
        &mut self,
        caller: (u64, usize),
        abort_signal: &AbortSignal,
    ) -> Result<TcpStream, Error> {
        let since = std::time::Instant::now();
        loop {
            if let Some(stream) = self.early.remove(&caller) {
                return Ok(stream);
            }
            abort_signal.check(caller.1, since)?;
            self.early.extend(self.calls.recv_timeout(AbortSignal::PERIOD));
        }
    }
}

impl Shared {
    fn report(&self, report: &Report) {
        // A coordinator that has gone is noticed by the thread that reads from it.
        let _ = write_frame(&*lock(&self.coordinator), report);
    }

    fn origin(&self, rank: usize) -> (usize, String) {
        (rank, self.infos.get().map_or_else(net::host_name, |infos| infos[rank].host.clone()))
    }

    fn wait_until(&self, is_known: impl Fn(&AbortSignal) -> bool) {
        let since = Instant::now();
        while self.abort_signal.failure().is_none()
            && !is_known(&self.abort_signal)
            && since.elapsed() < FAILURE_DELAY
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn abort(&self, rank: usize, cause: String) -> Failure {
        self.report(&Report::Abort { rank, cause: cause.clone() });
        self.wait_until(|_| false);
        self.abort_signal.raise(Failure { origin: Some(self.origin(rank)), cause });
        self.abort_signal.failure().expect("it was just raised").clone()
    }

    fn reach(&self, rank: usize) -> Result<TcpStream, net::Error> {
        let address = self.infos.get().ok_or(net::Error::Silent)?[rank].address;
        net::persist(self.settings.silence, |left| match self.abort_signal.has_left(rank) {
            true => Err(net::Error::Setting(LEFT_EARLY.into())),
            false => net::connect(address, &self.credentials, left),
        })
    }

    fn abort_unreachable(&self, rank: usize, error: &net::Error) -> Failure {
        let (own, host) = self.origin(self.rank);
        self.abort(rank, format!("rank {own} on {host} cannot reach it: {error}"))
    }

    fn probe_awaited(&self) {
        for rank in self.abort_signal.take_awaited() {
            if let Some(error) =
                self.reach(rank).err().filter(|_| !self.abort_signal.has_left(rank))
            {
                self.abort_unreachable(rank, &error);
            }
        }
    }
}

/// Does `work` and `pause` in turn on a new thread, while the member lasts.
fn repeat(
    shared: &Arc<Shared>,
    work: fn(&Shared),
    pause: impl Fn() + Send + 'static,
) -> std::io::Result<()> {
    let shared = Arc::downgrade(shared);
    let turns = move || {
        while shared.upgrade().map(|shared| work(&shared)).is_some() {
            pause();
        }
    };
    thread::Builder::new().name("hetr member".into()).spawn(turns).map(drop)
}

/// Takes one call. One that only tests the way hangs up without a word.
fn answer(listener: &Listener, calls: &Sender<Call>) {
    if let Some(stream) = listener.accept(BEAT).and_then(|arrival| arrival.stream.ok()) {
        let _ = stream.set_read_timeout(Some(10 * FAILURE_DELAY));
        let caller = read_frame(&stream, MAX_FRAME);
        let _ = stream.set_read_timeout(None);
        let _ = caller.map(|caller| calls.send((caller, stream)));
    }
}

/// Takes in what the coordinator says, until it or the member has gone.
fn follow(coordinator: &TcpStream, shared: &Weak<Shared>) -> Option<()> {
    loop {
        let (news, shared) = (read_frame(coordinator, MAX_FRAME), shared.upgrade()?);
        let (Shared { abort_signal, settings, .. }, host_rank) =
            (&*shared, shared.settings.host_rank);
        let cause = match (news, host_rank) {
            (Ok(news), _) => {
                match news {
                    News::Beat => {}
                    News::Ready(infos) => _ = shared.infos.set(infos),
                    News::Left(rank) => abort_signal.note_left(rank),
                    News::Failed(failure) => abort_signal.raise(failure),
                }
                continue;
            }
            (Err(_), Some(rank)) if abort_signal.has_left(rank) => return None,
            (Err(net::Error::Silent), Some(_)) => silent_for(settings.silence),
            (Err(_), Some(_)) => DIED.into(),
            (Err(error), None) => format!("the program that started the job is lost: {error}"),
        };
        abort_signal.raise(Failure { origin: host_rank.map(|rank| shared.origin(rank)), cause });
        return None;
    }
}
