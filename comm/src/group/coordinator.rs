//! The one place that decides whether a job has failed, and through whom.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::{
    BEAT, DEFAULT_SILENCE, DIED, FROM_COORDINATOR, Hello, LEFT_EARLY, MAX_FRAME, News, RankInfo,
    Report, Settings, credentials, heartbeat_timeout, silent_for,
};
use crate::net::{self, Arrival, Credentials, Error, Listener, Secret, read_frame, write_frame};
use crate::{Failure, lock};

/// The centre of a job. When it is dropped, the members learn that it has gone.
pub struct Coordinator {
    address: SocketAddr,
    for_members: Credentials,
    state: Arc<Mutex<State>>,
}

struct State {
    members: Vec<Option<(RankInfo, TcpStream)>>,
    has_left: Vec<bool>,
    failure: Option<Failure>,
    /// Connections to shut down on a failure.
    tied: Vec<TcpStream>,
}

impl Coordinator {
    /// Gathers `size` members. `host_rank` is the one whose process this is, if any.
    pub fn start(
        socket: TcpListener,
        secret: &Secret,
        size: usize,
        host_rank: Option<usize>,
    ) -> Result<Self, Error> {
        Self::with_settings(
            socket,
            secret,
            size,
            Settings { silence: heartbeat_timeout()?, host_rank },
        )
    }

    pub(super) fn with_settings(
        socket: TcpListener,
        secret: &Secret,
        size: usize,
        settings: Settings,
    ) -> Result<Self, Error> {
        let listener = Listener::open(socket, credentials(secret, "hub"))?;
        let members = (0..size).map(|_| None).collect();
        let state = State { members, has_left: vec![false; size], failure: None, tied: Vec::new() };
        let coordinator = Self {
            address: listener.address(),
            for_members: credentials(secret, "member"),
            state: Arc::new(Mutex::new(state)),
        };
        let state = Arc::downgrade(&coordinator.state);
        thread::Builder::new()
            .name("hetr hub".into())
            .spawn(move || run(&listener, &state, &settings))?;
        Ok(coordinator)
    }

    /// Where members find it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The first failure.
    pub fn failure(&self) -> Option<Failure> {
        lock(&self.state).failure.clone()
    }

    /// The info of each rank that has come.
    pub fn rank_infos(&self) -> Vec<Option<RankInfo>> {
        lock(&self.state).rank_infos().collect()
    }

    /// Ends the job, unless it has failed before. Returns the first failure.
    pub fn fail(&self, rank: Option<usize>, cause: String) -> Failure {
        lock(&self.state).fail(rank, cause)
    }

    /// Notes that the process of `rank` has ended well, even if it never came.
    pub fn note_exit(&self, rank: usize) {
        lock(&self.state).leave(rank);
    }

    /// One more connection to a member that has come. A failure of the job ends any write to it.
    pub fn call(&self, rank: usize) -> Result<TcpStream, Error> {
        let info = lock(&self.state).members[rank].as_ref().map(|(info, _)| info.address);
        let stream = net::connect(info.ok_or(Error::Closed)?, &self.for_members, DEFAULT_SILENCE)?;
        write_frame(&stream, &FROM_COORDINATOR)?;
        let mut state = lock(&self.state);
        match state.failure {
            Some(_) => stream.shutdown(Shutdown::Write)?,
            None => state.tied.push(stream.try_clone()?),
        }
        Ok(stream)
    }
}

fn run(listener: &Listener, shared: &Weak<Mutex<State>>, settings: &Settings) {
    let mut last_beat = Instant::now();
    loop {
        let arrival = listener.accept(BEAT / 5);
        let Some(state) = shared.upgrade() else { return };
        match arrival {
            Some(Arrival { stream: Ok(stream), from }) => {
                let _ = welcome(stream, &state, settings)
                    .inspect_err(|error| crate::warn!("lost a caller from {from}: {error}"));
            }
            Some(Arrival { stream: Err(error @ Error::Protocol { .. }), from }) => {
                lock(&state).fail(None, format!("a process at {} cannot join: {error}", from.ip()));
            }
            Some(Arrival { stream: Err(error), from }) => {
                tracing::debug!(%from, %error, "refused a caller")
            }
            None => {}
        }
        if last_beat.elapsed() >= BEAT {
            lock(&state).announce(&News::Beat);
            last_beat = Instant::now();
        }
    }
}

fn welcome(stream: TcpStream, state: &Arc<Mutex<State>>, settings: &Settings) -> Result<(), Error> {
    stream.set_read_timeout(Some(settings.silence))?;
    stream.set_write_timeout(Some(BEAT))?;
    write_frame(&stream, settings)?;
    let (state, silence) = (Arc::downgrade(state), settings.silence);
    thread::Builder::new().spawn(move || attend(&stream, &state, silence))?;
    Ok(())
}

/// Listens to one member until it or the coordinator has gone.
fn attend(stream: &TcpStream, state: &Weak<Mutex<State>>, silence: Duration) -> Option<()> {
    let hello: Hello = read_frame(stream, MAX_FRAME).ok()?;
    let rank = hello.rank;
    lock(&*state.upgrade()?).admit(hello, stream.try_clone().ok()?)?;
    loop {
        let (report, state) = (read_frame(stream, MAX_FRAME), state.upgrade()?);
        let mut state = lock(&state);
        let cause = match report {
            Ok(Report::Beat) => continue,
            Ok(Report::Abort { rank, cause }) => {
                state.fail(Some(rank), cause);
                continue;
            }
            Ok(Report::GiveUp(timeout)) => {
                state.name_the_late(timeout);
                continue;
            }
            Ok(Report::Leave) => {
                state.leave(rank);
                return None;
            }
            Err(Error::Silent) => silent_for(silence),
            Err(Error::Closed) => DIED.into(),
            Err(error) => format!("its connection failed: {error}"),
        };
        state.fail(Some(rank), cause);
        return None;
    }
}

impl State {
    fn rank_infos(&self) -> impl Iterator<Item = Option<RankInfo>> {
        self.members.iter().map(|it| it.as_ref().map(|(info, _)| info.clone()))
    }

    fn announce(&self, news: &News) {
        // A member that cannot be written to is noticed by the thread that reads from it.
        self.members.iter().flatten().for_each(|(_, stream)| _ = write_frame(stream, news));
    }

    fn admit(&mut self, Hello { rank, size, info }: Hello, stream: TcpStream) -> Option<()> {
        let expected = self.members.len();
        if size != expected {
            self.fail(None, format!(
                "a process on {} sees a job of {size} ranks, not {expected}; under mpirun, it may \
                 have been built for another MPI",
                info.host
            ));
        } else if !matches!(self.members.get(rank), Some(None)) {
            self.fail(None, format!("two processes claim rank {rank}, one on {}", info.host));
        }
        self.miss_the_absent(true);
        if let Some(failure) = &self.failure {
            let _ = write_frame(&stream, &News::Failed(failure.clone()));
            return None;
        }
        self.members[rank] = Some((info, stream));
        if self.members.iter().all(Option::is_some) {
            self.announce(&News::Ready(self.rank_infos().flatten().collect()));
        }
        Some(())
    }

    fn leave(&mut self, rank: usize) {
        self.has_left[rank] = true;
        self.announce(&News::Left(rank));
        self.miss_the_absent(self.members.iter().any(Option::is_some));
    }

    fn name_the_late(&mut self, timeout: Duration) {
        let size = self.members.len();
        let late = Vec::from_iter((0..size).filter(|&rank| self.members[rank].is_none()));
        if !late.is_empty() {
            self.fail(None, format!("of {size} ranks, {late:?} did not come within {timeout:?}"));
        }
    }

    /// A rank that ends without coming is a failure only if another needs it.
    fn miss_the_absent(&mut self, is_anyone_waiting: bool) {
        let is_lost = |&rank: &usize| self.has_left[rank] && self.members[rank].is_none();
        if let Some(rank) = (0..self.members.len()).find(is_lost).filter(|_| is_anyone_waiting) {
            self.fail(Some(rank), LEFT_EARLY.into());
        }
    }

    fn fail(&mut self, rank: Option<usize>, cause: String) -> Failure {
        if let Some(first) = &self.failure {
            return first.clone();
        }
        let host = |rank: usize| match self.members.get(rank) {
            Some(Some((info, _))) => info.host.clone(),
            _ => "its host".into(),
        };
        let failure = Failure { origin: rank.map(|rank| (rank, host(rank))), cause };
        tracing::debug!(%failure, "the job ends");
        self.announce(&News::Failed(failure.clone()));
        self.tied.drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Write));
        self.failure.insert(failure).clone()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.members.iter().flatten().for_each(|(_, stream)| _ = stream.shutdown(Shutdown::Write));
    }
}
