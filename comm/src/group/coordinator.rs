//! The one place that decides whether a job has failed, and through whom.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::{
    ANSWER_TIMEOUT, DEFAULT_HEARTBEAT_TIMEOUT, Event, FROM_COORDINATOR, Hello, LEFT_EARLY,
    RankInfo, Report, Settings, cause_of, credentials, heartbeat_timeout,
};
use crate::channel::{Channel, Credentials, Error, Listener, Secret, Sender, connect};
use crate::{Failure, lock};

/// The centre of a job. When it is dropped, the members learn that it has gone.
pub struct Coordinator {
    /// None if it calls the members.
    listener: Option<(Listener, Credentials)>,
    settings: Settings,
    state: Arc<Mutex<State>>,
}

struct State {
    members: Vec<Option<(RankInfo, Sender)>>,
    has_left: Vec<bool>,
    failure: Option<Failure>,
    /// The channels that [`Coordinator::call`] has made.
    calls: Vec<Sender>,
}

impl Coordinator {
    /// Gathers `size` members. `host_rank` is the one whose process this is, if any.
    pub fn start(
        socket: TcpListener,
        secret: &Secret,
        size: usize,
        host_rank: Option<usize>,
    ) -> Result<Self, Error> {
        let settings = Settings { heartbeat_timeout: heartbeat_timeout()?, host_rank };
        Self::with_settings(socket, secret, size, settings)
    }

    pub(super) fn with_settings(
        socket: TcpListener,
        secret: &Secret,
        size: usize,
        settings: Settings,
    ) -> Result<Self, Error> {
        let state = State::new(size);
        let weak = Arc::downgrade(&state);
        let accept = move |from: SocketAddr, arrival| match arrival {
            Ok((channel, hello)) => _ = serve(channel, hello, &settings, &weak),
            Err(error @ Error::Protocol { .. }) => {
                let cause = format!("a process at {} cannot join: {error}", from.ip());
                weak.upgrade().map(|state| lock(&state).fail(None, cause));
            }
            // It has proved nothing, so it cannot end the job.
            Err(error @ Error::Unencrypted) => crate::warn!("refused {}: {error}", from.ip()),
            Err(error) => tracing::debug!(%from, %error, "refused a caller"),
        };
        let listener = Listener::open(socket, credentials(secret, "coordinator"), accept)?;
        Ok(Self { listener: Some((listener, credentials(secret, "member"))), settings, state })
    }

    /// For members that cannot call this process, so that it has called them: one channel to each
    /// rank, whose other end goes to [`Member::over`](super::Member::over).
    pub fn over(channels: Vec<Channel>) -> Result<Self, Error> {
        let settings = Settings { heartbeat_timeout: heartbeat_timeout()?, host_rank: None };
        let state = State::new(channels.len());
        for (rank, mut channel) in channels.into_iter().enumerate() {
            let state = Arc::downgrade(&state);
            channel.set_timeout(Some(ANSWER_TIMEOUT));
            let greet = move || match channel.receive() {
                Ok(hello) => serve(channel, hello, &settings, &state),
                Err(error) => {
                    lock(&*state.upgrade()?).fail(Some(rank), cause_of(&error, ANSWER_TIMEOUT));
                    None
                }
            };
            std::thread::Builder::new().name("hetr channel".into()).spawn(greet)?;
        }
        Ok(Self { listener: None, settings, state })
    }

    /// Where members find it, if it was [started](Self::start) on a socket.
    pub fn address(&self) -> SocketAddr {
        self.listener.as_ref().expect("it has a socket").0.address()
    }

    /// After this long without a heartbeat, a member counts as dead.
    pub fn heartbeat_timeout(&self) -> Duration {
        self.settings.heartbeat_timeout
    }

    /// The first failure.
    pub fn failure(&self) -> Option<Failure> {
        lock(&self.state).failure.clone()
    }

    /// Where each rank is, if it has come.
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

    /// One more channel to a member that has come, as [`greet`](Self::greet) leaves it.
    pub fn call(&self, rank: usize, is_trusted: bool) -> Result<Channel, Error> {
        let address = lock(&self.state).members[rank].as_ref().map(|(info, _)| info.address);
        let (address, (_, credentials)) =
            address.zip(self.listener.as_ref()).ok_or(Error::Closed)?;
        let credentials = credentials.clone().trusting_network(is_trusted);
        self.greet(connect(address, &credentials, DEFAULT_HEARTBEAT_TIMEOUT)?)
    }

    /// Introduces itself on a new `channel` to a member. A failure of the job ends any send on it.
    pub fn greet(&self, channel: Channel) -> Result<Channel, Error> {
        channel.send(&FROM_COORDINATOR, &[])?;
        let mut state = lock(&self.state);
        match state.failure {
            Some(_) => channel.sender().finish(),
            None => state.calls.push(channel.sender().clone()),
        }
        Ok(channel)
    }
}

/// Listens to one member until it or the coordinator has gone.
fn serve(
    mut channel: Channel,
    hello: Hello,
    settings: &Settings,
    state: &Weak<Mutex<State>>,
) -> Option<()> {
    let rank = hello.rank;
    channel.set_timeout(Some(settings.heartbeat_timeout));
    channel
        .send(settings, &[])
        .and_then(|_| channel.keep_alive(settings.heartbeat_timeout))
        .ok()?;
    lock(&*state.upgrade()?).admit(hello, channel.sender().clone())?;
    loop {
        let (report, state) = (channel.receive(), state.upgrade()?);
        let mut state = lock(&state);
        match report {
            Ok(Report::Abort { rank, cause }) => _ = state.fail(Some(rank), cause),
            Ok(Report::GiveUp(timeout)) => state.fail_if_late(timeout),
            Ok(Report::Leave) => {
                state.leave(rank);
                return None;
            }
            Err(error) => {
                state.fail(Some(rank), cause_of(&error, settings.heartbeat_timeout));
                return None;
            }
        }
    }
}

impl State {
    fn new(size: usize) -> Arc<Mutex<Self>> {
        let (members, has_left) = (vec![None; size], vec![false; size]);
        Arc::new(Mutex::new(Self { members, has_left, failure: None, calls: Vec::new() }))
    }

    fn rank_infos(&self) -> impl Iterator<Item = Option<RankInfo>> {
        self.members.iter().map(|member| Some(member.as_ref()?.0.clone()))
    }

    fn announce(&self, event: &Event) {
        // A member that cannot be written to is noticed by the thread that reads from it.
        self.members.iter().flatten().for_each(|(_, sender)| _ = sender.send(event, &[]));
    }

    fn admit(&mut self, Hello { rank, size, info }: Hello, sender: Sender) -> Option<()> {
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
        self.fail_if_absent(true);
        if let Some(failure) = &self.failure {
            _ = sender.send(&Event::Failed(failure.clone()), &[]);
            return None;
        }
        self.members[rank] = Some((info, sender));
        if self.members.iter().all(Option::is_some) {
            self.announce(&Event::Ready(self.rank_infos().flatten().collect()));
        }
        Some(())
    }

    fn leave(&mut self, rank: usize) {
        self.has_left[rank] = true;
        self.announce(&Event::Left(rank));
        self.fail_if_absent(self.members.iter().any(Option::is_some));
    }

    fn fail_if_late(&mut self, timeout: Duration) {
        let size = self.members.len();
        let late = Vec::from_iter((0..size).filter(|&rank| self.members[rank].is_none()));
        if !late.is_empty() {
            self.fail(None, format!("of {size} ranks, {late:?} did not come within {timeout:?}"));
        }
    }

    /// A rank that ends without coming is a failure only if another needs it.
    fn fail_if_absent(&mut self, is_anyone_waiting: bool) {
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
        self.announce(&Event::Failed(failure.clone()));
        self.calls.drain(..).for_each(|sender| sender.finish());
        self.failure.insert(failure).clone()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.members.iter().flatten().for_each(|(_, sender)| sender.finish());
    }
}
