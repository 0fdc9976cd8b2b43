//! Children as `hetr server` processes under `mpirun`.
//!
//! The driver links no MPI. It sends `Option<Request>`s, of which `None` ends the job. A server exits
//! when it loses either of its channels to the driver, so none outlives that.

mod cluster;
mod command_line;
mod mpirun;
mod server;
#[cfg(unix)]
mod suspend;

use std::thread;
use std::time::Duration;

pub use cluster::Cluster;
use hetr_comm::channel::Secret;
use hetr_comm::clock::Instant;
use hetr_comm::group::{Coordinator, DIED, RankInfo};
use hetr_comm::net;
use hetr_graph::Device;
use mpirun::Mpirun;
pub use server::serve;

use crate::driver::Driver;
use crate::{Children, LaunchError, Options, Reply, Request, rank_mapping, world};

pub struct Servers {
    /// None if the user started the servers. It does not wait for the ranks that it kills, so it is
    /// dropped before the driver, which does.
    mpirun: Option<Mpirun>,
    driver: Driver,
}

impl Servers {
    pub fn start(
        cluster: &Cluster,
        devices: &[Device],
        options: Options,
    ) -> Result<Self, LaunchError> {
        let (mut layout, timeout) = (cluster.layout(devices), world::start_timeout()?);
        cluster.check_real(&layout)?;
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
                let names = hosts.iter().copied().map(rank_mapping::without_user);
                let socket = net::bind_towards(names, cluster.interface.as_deref())
                    .map_err(LaunchError::start)?;
                let address = socket.local_addr().map_err(LaunchError::start)?;
                let (mpirun, secret) = Mpirun::spawn(cluster, &hosts, address, timeout)?;
                let coordinator = Coordinator::start(socket, &secret, hosts.len(), None)
                    .map_err(LaunchError::start)?;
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

        let call = |coordinator: &Coordinator, rank| coordinator.call(rank, options.trusts_network);
        let mut servers = Self { driver: Driver::connect(devices, coordinator, call)?, mpirun };
        let setup =
            |rank| (rank, rank_mapping::setup(rank, servers.devices(), &infos, options, false));
        let setups = (0..infos.len()).map(setup).collect();
        servers.driver.ask(setups).map_err(|error| servers.explain(error))?;
        tracing::info!("the job has started");
        Ok(servers)
    }

    /// Of any other failure than a death, mpirun knows only that servers have then exited.
    fn explain(&mut self, mut error: LaunchError) -> LaunchError {
        if let (Some(mut mpirun), LaunchError::Failed { device, host, cause, .. }) =
            (self.mpirun.take(), &mut error)
            && cause == DIED
        {
            *cause = mpirun.explain(DIED.into());
            // It kills the others at once, and a busy driver may notice one of those first.
            if let Some((rank, own)) = mpirun::first_to_die(cause)
                && let Some(first) = self.driver.devices.get(rank).filter(|first| *first != device)
            {
                (*device, *host) = (first.clone(), own.into());
            }
        }
        error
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
        &self.driver.devices
    }

    fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        let messages = requests.into_iter().map(|(rank, request)| (rank, Some(request))).collect();
        self.driver.ask(messages).map_err(|error| self.explain(error))
    }

    fn send(
        &mut self,
        requests: Vec<(usize, Request<'static>)>,
    ) -> Result<Option<Vec<Reply>>, LaunchError> {
        let messages = requests.into_iter().map(|(rank, request)| (rank, Some(request))).collect();
        self.driver.send(messages).map(|()| None).map_err(|error| self.explain(error))
    }

    fn receive(&mut self, ranks: &[usize]) -> Result<Vec<Reply>, LaunchError> {
        self.driver.receive(ranks).map_err(|error| self.explain(error))
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        self.driver.dismiss(|| None::<Request>);
    }
}
