//! Children as `hetr server` processes under `mpirun`.
//!
//! The driver links no MPI. It is the coordinator of the job, and has one more channel to each
//! server, for requests. A server exits when it loses either, so none outlives its driver.
//!
//! On that channel the driver sends a `Setup` and then `Option<Request>`s, of which `None` ends
//! the job. The server answers each request, and the setup, with an `Outcome`.

mod cluster;
mod mpirun;
mod server;
#[cfg(unix)]
mod suspend;
mod wire;

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

pub use cluster::Cluster;
use hetr_comm::channel::{self, Secret, Sender};
use hetr_comm::clock::Instant;
use hetr_comm::group::{Coordinator, DIED, RankInfo};
use hetr_comm::{AbortSignal, net, poll};
use hetr_graph::Device;
use mpirun::Mpirun;
pub use server::serve;
use wire::Message;

use crate::child::{Cause, Fault, Outcome};
use crate::{Children, LaunchError, Options, Reply, Request, rank_mapping, world};

/// How long a server lasts after the job has failed, to say what it was doing.
const REPORT_GRACE: Duration = Duration::from_millis(300);

pub struct Servers {
    devices: Vec<Device>,
    senders: Vec<Sender>,
    outcomes: mpsc::Receiver<(usize, Result<Outcome, channel::Error>)>,
    coordinator: Coordinator,
    /// None if the user started the servers.
    mpirun: Option<Mpirun>,
}

impl Servers {
    pub fn start(
        cluster: &Cluster,
        devices: &[Device],
        options: Options,
    ) -> Result<Self, LaunchError> {
        let (mut layout, timeout) = (cluster.layout(devices), world::start_timeout()?);
        // Open MPI may give this host the first ranks, wherever it is listed.
        layout.sort_by_cached_key(|(host, _)| !net::is_this_host(rank_mapping::without_user(host)));
        let (coordinator, mut mpirun) = match &cluster.attach {
            Some(address) => {
                let secret = Secret::from_environment().map_err(LaunchError::start)?;
                let socket = world::listen_at(address, cluster.interface.clone())?;
                let coordinator = Coordinator::start(socket, &secret, layout.len(), None);
                (coordinator.map_err(LaunchError::start)?, None)
            }
            None => {
                let hosts: Vec<_> = layout.iter().map(|(host, _)| host.as_str()).collect();
                let (secret, names) =
                    (Secret::random(), hosts.iter().copied().map(rank_mapping::without_user));
                let socket = net::bind_towards(names, cluster.interface.as_deref());
                let coordinator = socket
                    .and_then(|socket| Coordinator::start(socket, &secret, hosts.len(), None))
                    .map_err(LaunchError::start)?;
                let mpirun = Mpirun::spawn(cluster, &hosts, coordinator.address(), &secret)?;
                (coordinator, Some(mpirun))
            }
        };
        tracing::info!(servers = layout.len(), address = %coordinator.address(), "waiting for servers");
        let infos = gather(&coordinator, mpirun.as_mut(), &layout, timeout).map_err(|cause| {
            let cause = coordinator.fail(None, cause).to_string();
            LaunchError::Start(mpirun.iter_mut().fold(cause, |cause, mpirun| mpirun.explain(cause)))
        })?;
        let devices = match mpirun {
            Some(_) => layout.into_iter().map(|(_, device)| device).collect(),
            None => {
                let mut taken = vec![None; infos.len()];
                rank_mapping::assign(devices, &infos, &mut taken).map_err(LaunchError::Start)?;
                rank_mapping::padded(&taken)
            }
        };

        let (arrivals, outcomes) = mpsc::channel();
        let mut servers = Self { devices, senders: Vec::new(), outcomes, coordinator, mpirun };
        for rank in 0..infos.len() {
            let connected = servers.coordinator.call(rank).and_then(|channel| {
                let (mut channel, arrivals) = (wire::prepare(channel), arrivals.clone());
                servers.senders.push(channel.sender().clone());
                let forward = move || {
                    loop {
                        let outcome = Outcome::receive(&mut channel);
                        let is_last = outcome.is_err();
                        if arrivals.send((rank, outcome)).is_err() || is_last {
                            break;
                        }
                    }
                };
                Ok(thread::Builder::new().spawn(forward)?)
            });
            if let Err(error) = connected {
                return Err(servers.fail(
                    rank,
                    format!("the driver cannot reach it: {error}"),
                    None,
                ));
            }
        }
        drop(arrivals);
        let setup =
            |rank| (rank, rank_mapping::setup(rank, &servers.devices, &infos, options, false));
        servers.ask((0..infos.len()).map(setup).collect())?;
        tracing::info!("the job has started");
        Ok(servers)
    }

    fn ask<'a>(
        &mut self,
        messages: Vec<(usize, impl Message<'a>)>,
    ) -> Result<Vec<Reply>, LaunchError> {
        let mut replies: Vec<Option<Reply>> = self.devices.iter().map(|_| None).collect();
        let ranks = Vec::from_iter(messages.iter().map(|(rank, _)| *rank));
        for (rank, message) in messages {
            if message.send(&self.senders[rank]).is_err() {
                return Err(self.fail(rank, DIED.into(), None));
            }
        }
        let mut awaited = ranks.len();
        while awaited > 0 {
            let arrived = poll(|| self.outcomes.try_recv().ok())
                .or_else(|| self.outcomes.recv_timeout(AbortSignal::PERIOD).ok());
            let (rank, cause, op) = match arrived {
                Some((rank, Ok(Ok(reply)))) => {
                    (replies[rank], awaited) = (Some(reply), awaited - 1);
                    continue;
                }
                Some((rank, Ok(Err(Fault { cause: Cause::Own(cause), op })))) => (rank, cause, op),
                Some((rank, Ok(Err(Fault { cause: Cause::Peer(error), op })))) => {
                    (rank, error.to_string(), op)
                }
                Some((rank, Err(channel::Error::Closed))) => (rank, DIED.into(), None),
                Some((rank, Err(error))) => (rank, format!("its connection failed: {error}"), None),
                None if self.coordinator.failure().is_some() => (0, String::new(), None),
                None => continue,
            };
            return Err(self.fail(rank, cause, op));
        }
        Ok(ranks.into_iter().filter_map(|rank| replies[rank].take()).collect())
    }

    /// Ends the job. An earlier failure wins over this one.
    fn fail(&mut self, rank: usize, cause: String, op: Option<String>) -> LaunchError {
        let mut failure = self.coordinator.fail(Some(rank), cause);
        let mut late_outcomes =
            std::iter::from_fn(|| self.outcomes.recv_timeout(REPORT_GRACE).ok());
        let op = op.or_else(|| late_outcomes.find_map(|(_, outcome)| outcome.ok()?.err()?.op));
        // Of any other failure, mpirun knows only that servers have then exited.
        if let Some(mut mpirun) = self.mpirun.take().filter(|_| failure.cause == DIED) {
            failure.cause = mpirun.explain(failure.cause);
        }
        LaunchError::of(failure, &self.devices, op)
    }
}

/// Waits for all servers, but not after a failure or after `mpirun` has ended.
fn gather(
    coordinator: &Coordinator,
    mut mpirun: Option<&mut Mpirun>,
    layout: &[(String, Device)],
    timeout: Duration,
) -> Result<Vec<RankInfo>, String> {
    let since = Instant::now();
    loop {
        let infos = coordinator.rank_infos();
        if let Some(failure) = coordinator.failure() {
            return Err(failure.cause);
        } else if infos.iter().all(Option::is_some) {
            return Ok(infos.into_iter().flatten().collect());
        }
        mpirun.as_mut().map_or(Ok(()), |mpirun| mpirun.check_alive())?;
        if since.elapsed() > timeout {
            let absent = layout.iter().zip(&infos).filter(|(_, info)| info.is_none());
            let mut hosts: Vec<_> = absent.map(|((host, _), _)| host).collect();
            let (count, address) = (hosts.len(), coordinator.address());
            hosts.dedup();
            let from = if mpirun.is_some() { format!(" from {hosts:?}") } else { String::new() };
            return Err(format!(
                "{count} of {} servers did not connect{from} to {address} within {timeout:?}",
                infos.len()
            ));
        }
        thread::sleep(Duration::from_millis(2));
    }
}

impl Children for Servers {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        self.ask(requests.into_iter().map(|(rank, request)| (rank, Some(request))).collect())
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        self.senders.iter().for_each(|sender| _ = None::<Request>.send(sender));
        drop(self.mpirun.take());
        // mpirun does not wait for the ranks that it kills, so this waits for their connections.
        while self.outcomes.recv_timeout(2 * REPORT_GRACE).is_ok() {}
        self.senders.iter().for_each(Sender::close);
    }
}
