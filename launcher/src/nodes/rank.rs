//! One child's life on a node: joining its job, watching the way to the other nodes, and leaving.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, Scope};
use std::time::Duration;

use hetr_comm::channel::{Channel, Error, Secret, Sender};
use hetr_comm::group::{Caller, DIED, Member, Peers, RankInfo};
use hetr_comm::{AbortSignal, Failure};

use super::node::Registration;
use super::orders::Executor;
use super::protocol::{Hello, JobId, credentials, greet};
use crate::child::{Child, Setup};
use crate::driver::REPORT_GRACE;
use crate::wire::Message;

/// The coordinator notices a silent node first, since it can tell which end of a link is at fault.
const HEAD_START: Duration = Duration::from_secs(1);

/// Calls the other ranks of a job through their nodes.
#[derive(Clone)]
struct Directory {
    job: JobId,
    /// By rank.
    addresses: Vec<String>,
    key: Secret,
    trusts_network: bool,
}

impl Peers for Directory {
    fn call(
        &self,
        rank: usize,
        _: &RankInfo,
        is_trusted: bool,
        timeout: Duration,
    ) -> Result<Channel, Error> {
        let credentials = credentials(&self.key, is_trusted && self.trusts_network);
        let hello = Hello::Call { job: self.job, rank };
        greet(&self.addresses[rank], &credentials, &hello, timeout).map(|(channel, ())| channel)
    }
}

/// Ends a receive on the channel when it is dropped.
struct Closer(Sender);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Serves a job whose coordinator has called on `channel`, until that job ends. `nodes` has the node
/// of each rank.
pub fn serve(
    registration: &Registration<'_>,
    channel: Channel,
    nodes: Vec<String>,
    calls: mpsc::Receiver<(Channel, Caller)>,
) -> Result<(), Failure> {
    let (node, (job, rank)) = (registration.node(), registration.place());
    let address =
        |name: &String| if *name == nodes[rank] { node.address.to_string() } else { name.clone() };
    let directory = Directory {
        job,
        addresses: nodes.iter().map(address).collect(),
        key: node.settings.key.clone(),
        trusts_network: node.settings.trusts_network,
    };
    let info =
        RankInfo { host: nodes[rank].clone(), cores: node.survey.threads, ..RankInfo::here() };
    let peers = Box::new(directory.clone());
    // The client knows why its job has not started, and says so.
    let Ok(member) = &Member::over(channel, (rank, nodes.len()), info, peers, calls) else {
        return Ok(());
    };
    registration.note_joined(member.abort_signal().clone());

    let own = |error: &dyn std::fmt::Display| member.abort(rank, error.to_string());
    let mut channel = member.await_coordinator()?.buffered();
    let closer = Closer(channel.sender().clone());
    thread::scope(|scope| {
        let (_is_serving, is_over) = mpsc::channel::<()>();
        // The driver may be cut off, and then never closes its end.
        let hang_up = move || {
            let lasts = |time| is_over.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            while member.abort_signal().failure().is_none() && lasts(AbortSignal::PERIOD) {}
            lasts(REPORT_GRACE);
            drop(closer);
        };
        thread::Builder::new().spawn_scoped(scope, hang_up).map_err(|error| own(&error))?;

        let mut setup: Setup = Message::receive(&mut channel).map_err(|error| own(&error))?;
        setup.threads = setup.threads.clamp(1, node.survey.threads);
        let link = hetr_comm::link(member, None, setup.trusts_network)?;
        // The first rank of each node watches the nodes that it has called.
        let is_first = |rank: usize| !nodes[..rank].contains(&nodes[rank]);
        let watched = (0..rank).filter(|&other| is_first(rank) && is_first(other));
        let watches = watched.map(|other| watch(scope, member, &directory, other));
        let _watches = watches.collect::<Result<Vec<_>, _>>()?;
        let child = Child::open(setup, link).map_err(|cause| own(&cause))?;
        Executor::new(child, member, node.cache.as_ref()).run(&mut channel)
    })
}

/// Ends the job if the link to the node of `rank` is cut, which the coordinator would not notice.
/// It watches until the result is dropped.
fn watch<'a>(
    scope: &'a Scope<'a, '_>,
    member: &'a Member,
    directory: &Directory,
    rank: usize,
) -> Result<(mpsc::Sender<()>, Closer), Failure> {
    let unreachable = move |error: Error| match error {
        Error::Closed => member.abort(rank, DIED.into()),
        error => {
            let own = &member.rank_infos()[member.rank()].host;
            member.abort(rank, format!("the node {own} cannot reach it: {error}"))
        }
    };
    let (timeout, (is_watching, is_over)) = (member.heartbeat_timeout(), mpsc::channel::<()>());
    let start = || {
        let credentials = credentials(&directory.key, false);
        let (mut channel, ()) =
            greet(&directory.addresses[rank], &credentials, &Hello::Watch(timeout), timeout)?;
        channel.set_timeout(Some(timeout + HEAD_START));
        channel.keep_alive(timeout)?;
        let closer = Closer(channel.sender().clone());
        thread::Builder::new().spawn_scoped(scope, move || {
            let error = channel.receive::<()>().err();
            error.filter(|_| is_over.try_recv() == Err(mpsc::TryRecvError::Empty)).map(unreachable);
        })?;
        Ok((is_watching, closer))
    };
    start().map_err(unreachable)
}
