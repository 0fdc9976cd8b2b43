//! One process's place in a job.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use super::{
    BEAT, DIED, FROM_HUB, Hello, LEFT_EARLY, MAX_FRAME, News, Report, Seat, Terms, credentials,
    silent_for,
};
use crate::clock::Instant;
use crate::net::{self, Credentials, Listener, Secret, read_frame, write_frame};
use crate::tcp::TcpTransport;
use crate::{Alarm, Error, Failure, lock};

/// The hub tells of a death sooner than this, so a verdict that takes longer is not coming.
const VERDICT: Duration = Duration::from_secs(1);

/// A connection from a higher rank, under the number of its transport and that rank.
type Call = ((u64, usize), TcpStream);

/// A rank of a job. Dropping it leaves the job, which fails only those who then wait for it.
pub struct Member {
    shared: Arc<Shared>,
    mesh: Mutex<Mesh>,
}

struct Shared {
    rank: usize,
    terms: Terms,
    hub: Mutex<TcpStream>,
    roster: OnceLock<Vec<Seat>>,
    alarm: Arc<Alarm>,
    credentials: Credentials,
}

struct Mesh {
    made: u64,
    calls: Receiver<Call>,
    early: HashMap<(u64, usize), TcpStream>,
}

impl Member {
    /// Joins the job whose hub is at `address`, and waits for all others. The hub may be late by
    /// `hub_patience`, and the others by `patience`.
    pub fn join(
        address: &str,
        secret: &Secret,
        (rank, size): (usize, usize),
        hub_patience: Duration,
        patience: Duration,
    ) -> Result<Self, Failure> {
        let unreachable = |error| Failure {
            culprit: Some((rank, net::host_name())),
            cause: format!("it cannot join the job at {address}: {error}"),
        };
        let member =
            Self::introduce(address, secret, rank, size, hub_patience).map_err(unreachable)?;
        let since = Instant::now();
        while member.shared.roster.get().is_none() {
            if let Some(failure) = member.alarm().failure() {
                return Err(failure.clone());
            } else if since.elapsed() > patience {
                // Only the hub knows who is missing. If it is lost, that raises the alarm too.
                member.shared.report(&Report::GiveUp(patience));
            }
            thread::sleep(since.elapsed().div_f32(10.0).min(Alarm::PERIOD));
        }
        Ok(member)
    }

    fn introduce(
        address: &str,
        secret: &Secret,
        rank: usize,
        size: usize,
        patience: Duration,
    ) -> Result<Self, net::Error> {
        let for_hub = credentials(secret, "hub");
        let hub =
            net::persist(patience, |left| net::connect(address, &for_hub, left.max(10 * VERDICT)))?;
        hub.set_read_timeout(Some(10 * VERDICT))?;
        let terms: Terms = read_frame(&hub, MAX_FRAME)?;
        // A driver may pause, as in a debugger, while its system goes on acknowledging heartbeats.
        hub.set_read_timeout(terms.host_rank.map(|_| terms.silence))?;
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(
            &hub,
            terms.silence.as_millis().try_into().unwrap_or(0),
        )
        .map_err(std::io::Error::from)?;

        let credentials = credentials(secret, "member");
        let listener = Listener::open(net::bind(hub.local_addr()?.ip())?, credentials.clone())?;
        let seat = Seat { address: listener.address(), ..Seat::here() };
        write_frame(&hub, &Hello { rank, size, seat })?;
        let (news, (sender, calls)) = (hub.try_clone()?, channel());
        let (hub, roster, alarm) = (Mutex::new(hub), OnceLock::new(), Arc::default());
        let shared = Arc::new(Shared { rank, terms, hub, roster, alarm, credentials });
        repeat(&shared, |shared| shared.report(&Report::Beat), || thread::sleep(BEAT))?;
        repeat(&shared, Shared::test_the_awaited, || thread::sleep(BEAT))?;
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
    pub fn seats(&self) -> &[Seat] {
        self.shared.roster.get().expect("`join` waits for the roster")
    }

    /// Its position among the ranks on its host, and their number.
    pub fn local_place(&self) -> (usize, usize) {
        let is_here = |seat: &&Seat| seat.host == self.seats()[self.rank()].host;
        let count = |seats: &[Seat]| seats.iter().filter(is_here).count();
        (count(&self.seats()[..self.rank()]), count(self.seats()))
    }

    /// What its transports must watch.
    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.shared.alarm
    }

    /// Ends the job because of `rank`. Returns the first failure, which all ranks agree on.
    pub fn blame(&self, rank: usize, cause: String) -> Failure {
        self.shared.blame(rank, cause)
    }

    /// Ends the job after a transport has failed. Returns the first failure likewise.
    pub fn explain(&self, error: &Error) -> Failure {
        match *error {
            Error::Gone { rank } => {
                // Its last words may still be on their way through the hub.
                self.shared.wait_until(|alarm| alarm.has_left(rank));
                self.blame(
                    rank,
                    if self.alarm().has_left(rank) { LEFT_EARLY } else { "its connection broke" }
                        .into(),
                )
            }
            _ => self.blame(self.rank(), error.to_string()),
        }
    }

    /// New connections to all others. All ranks make their transports in the same order.
    pub fn transport(&self) -> Result<TcpTransport, Failure> {
        let (mut mesh, own) = (lock(&self.mesh), self.rank());
        mesh.made += 1;
        let number = mesh.made;
        let mut peers = Vec::new();
        for rank in 0..self.seats().len() {
            peers.push(match rank.cmp(&own) {
                std::cmp::Ordering::Less => Some(self.call(rank, number)?),
                std::cmp::Ordering::Equal => None,
                std::cmp::Ordering::Greater => Some(
                    mesh.await_call((number, rank), self.alarm())
                        .map_err(|it| self.explain(&it))?,
                ),
            });
        }
        TcpTransport::new(own, peers, self.alarm().clone())
            .map_err(|it| self.blame(own, it.to_string()))
    }

    /// The other end of [`Hub::call`](super::Hub::call).
    pub fn await_hub(&self) -> Result<TcpStream, Failure> {
        lock(&self.mesh).await_call(FROM_HUB, self.alarm()).map_err(|error| self.explain(&error))
    }

    fn call(&self, rank: usize, transport: u64) -> Result<TcpStream, Failure> {
        let stream = self.shared.reach(rank);
        let stream = stream.and_then(|it| write_frame(&it, &(transport, self.rank())).map(|()| it));
        stream.map_err(|error| self.shared.blame_the_way(rank, &error))
    }

    /// Says that this rank has ended its part well. It still hears of failures.
    pub fn leave(&self) {
        self.shared.report(&Report::Leave);
        // Exiting sooner could lose the report, and look like a death.
        let hub = self.shared.terms.host_rank;
        self.shared.wait_until(|it| {
            it.has_left(self.rank())
                || hub.is_some_and(|hub| hub != self.rank() && it.has_left(hub))
        });
    }

    /// Leaves a job that has failed, and waits up to `timeout` for the others to. The rank that
    /// failed may be dead, so it is not waited for.
    pub fn leave_together(&self, timeout: Duration) {
        self.shared.report(&Report::Leave);
        let culprit = self.alarm().failure().and_then(|failure| failure.culprit.as_ref());
        let is_done = |rank| self.alarm().has_left(rank) || culprit.is_some_and(|c| c.0 == rank);
        let since = Instant::now();
        while !(0..self.seats().len()).all(is_done) && since.elapsed() < timeout {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.leave();
        let _ = lock(&self.shared.hub).shutdown(Shutdown::Write);
    }
}

impl Mesh {
    fn await_call(&mut self, caller: (u64, usize), alarm: &Alarm) -> Result<TcpStream, Error> {
        let since = std::time::Instant::now();
        loop {
            if let Some(stream) = self.early.remove(&caller) {
                return Ok(stream);
            }
            alarm.check(caller.1, since)?;
            self.early.extend(self.calls.recv_timeout(Alarm::PERIOD));
        }
    }
}

impl Shared {
    fn report(&self, report: &Report) {
        // A hub that has gone is noticed by the thread that reads from it.
        let _ = write_frame(&*lock(&self.hub), report);
    }

    fn culprit(&self, rank: usize) -> (usize, String) {
        (rank, self.roster.get().map_or_else(net::host_name, |seats| seats[rank].host.clone()))
    }

    fn wait_until(&self, is_known: impl Fn(&Alarm) -> bool) {
        let since = Instant::now();
        while self.alarm.failure().is_none() && !is_known(&self.alarm) && since.elapsed() < VERDICT
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn blame(&self, rank: usize, cause: String) -> Failure {
        self.report(&Report::Blame { rank, cause: cause.clone() });
        self.wait_until(|_| false);
        self.alarm.raise(Failure { culprit: Some(self.culprit(rank)), cause });
        self.alarm.failure().expect("it was just raised").clone()
    }

    fn reach(&self, rank: usize) -> Result<TcpStream, net::Error> {
        let address = self.roster.get().ok_or(net::Error::Silent)?[rank].address;
        net::persist(self.terms.silence, |left| match self.alarm.has_left(rank) {
            true => Err(net::Error::Setting(LEFT_EARLY.into())),
            false => net::connect(address, &self.credentials, left),
        })
    }

    fn blame_the_way(&self, rank: usize, error: &net::Error) -> Failure {
        let (own, host) = self.culprit(self.rank);
        self.blame(rank, format!("rank {own} on {host} cannot reach it: {error}"))
    }

    fn test_the_awaited(&self) {
        for rank in self.alarm.take_awaited() {
            if let Some(error) = self.reach(rank).err().filter(|_| !self.alarm.has_left(rank)) {
                self.blame_the_way(rank, &error);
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
        let _ = stream.set_read_timeout(Some(10 * VERDICT));
        let caller = read_frame(&stream, MAX_FRAME);
        let _ = stream.set_read_timeout(None);
        let _ = caller.map(|caller| calls.send((caller, stream)));
    }
}

/// Takes in what the hub says, until it or the member has gone.
fn follow(hub: &TcpStream, shared: &Weak<Shared>) -> Option<()> {
    loop {
        let (news, shared) = (read_frame(hub, MAX_FRAME), shared.upgrade()?);
        let (Shared { alarm, terms, .. }, host_rank) = (&*shared, shared.terms.host_rank);
        let cause = match (news, host_rank) {
            (Ok(news), _) => {
                match news {
                    News::Beat => {}
                    News::Roster(seats) => _ = shared.roster.set(seats),
                    News::Left(rank) => alarm.note_left(rank),
                    News::Failed(failure) => alarm.raise(failure),
                }
                continue;
            }
            (Err(_), Some(rank)) if alarm.has_left(rank) => return None,
            (Err(net::Error::Silent), Some(_)) => silent_for(terms.silence),
            (Err(_), Some(_)) => DIED.into(),
            (Err(error), None) => format!("the program that started the job is lost: {error}"),
        };
        alarm.raise(Failure { culprit: host_rank.map(|rank| shared.culprit(rank)), cause });
        return None;
    }
}
