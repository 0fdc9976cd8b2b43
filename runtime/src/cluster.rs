//! Which launcher runs a transformer's children, and on which hosts.

use std::path::{Path, PathBuf};

use hetr_comm::channel::Secret;
use hetr_comm::net::{self, interface_address, is_this_host};
use hetr_io::read_text;
use hetr_launcher::nodes::Nodes;
use hetr_launcher::world::environment::{INTERFACE, variable};
use hetr_launcher::world::{place, spans_ranks};
use hetr_launcher::{Cluster, Hostfile, MAX_DEVICES, Method};

use crate::{Device, Error, Result};

const MAX_HOSTFILE_BYTES: u64 = 1 << 20;

/// How child transformers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Launcher {
    /// As threads of this process. Needs nothing installed.
    Threads,
    /// As `hetr server` processes, started with mpirun.
    Mpi,
    /// One in each rank of this program, which `hetr launch`, mpirun or srun has started.
    Spmd,
}

/// This process's rank, if `hetr launch`, `mpirun`, `srun` or `torchrun` has started it, and otherwise 0.
///
/// ```
/// if hetr::rank() == 0 {
///     println!("only one rank prints this");
/// }
/// ```
pub fn rank() -> usize {
    place().ok().flatten().map_or(0, |(rank, _)| rank)
}

/// How many ranks were started with this one, or 1.
///
/// ```
/// // One device for each rank.
/// let devices = hetr::Devices::cpu(0..hetr::ranks() as u32);
/// assert!(hetr::rank() < devices.iter().len());
/// ```
pub fn ranks() -> usize {
    place().ok().flatten().map_or(1, |(_, size)| size)
}

/// What a builder has been told about launching.
#[derive(Clone, Debug, Default)]
pub struct Launching {
    pub launcher: Option<Launcher>,
    pub hostfile: Option<PathBuf>,
    pub cluster: Cluster,
    /// Addresses, with commas between them.
    pub nodes: Option<String>,
    pub key: Option<Result<Secret>>,
}

impl Launching {
    /// The method, and how many devices the job has room for if that is given.
    pub fn resolve(
        self,
        devices: &[Device],
        is_described: bool,
    ) -> Result<(Method, Option<usize>)> {
        let Self { launcher, hostfile, mut cluster, nodes, key } = self;
        let is_told = hostfile.is_some() || cluster.attach.is_some();
        if let Some(list) = nodes {
            if is_told || launcher.is_some() || spans_ranks()? {
                let problem = "nodes are a launcher of their own; use no other launcher, hostfile or \
                    ranks beside them";
                return Err(Error::Setting(problem.into()));
            }
            return Ok((Method::Nodes(Nodes::survey(&list, key.transpose()?)?), None));
        }
        match launcher {
            Some(Launcher::Threads | Launcher::Spmd) if is_told => {
                return Err(Error::Setting(
                    "a hostfile or an address to attach at needs the mpi launcher".into(),
                ));
            }
            Some(Launcher::Threads) => return Ok((Method::Threads, None)),
            Some(Launcher::Spmd) => return Ok((Method::Ranks(Default::default()), Some(ranks()))),
            None if spans_ranks()? => {
                return Self { launcher: Some(Launcher::Spmd), hostfile, cluster, nodes, key }
                    .resolve(devices, is_described);
            }
            // Ranks that communicate by hand. A lone one, as in a shell under srun, may have servers.
            None if !is_told && ranks() > 1 => return Ok((Method::Threads, None)),
            None | Some(Launcher::Mpi) => {}
        }

        let hostfile = hostfile.or_else(|| variable("HETR_SERVER_HOSTFILE").map(PathBuf::from));
        let hosts = hostfile.as_deref().map(read_hostfile).transpose()?;
        let count = variable("HETR_SERVER_NUM").map(|text| match text.parse() {
            Ok(count @ 1..=MAX_DEVICES) => Ok(count),
            _ => Err(Error::Setting(format!(
                "HETR_SERVER_NUM is {text:?}, not a number from 1 to {MAX_DEVICES}"
            ))),
        });
        let count = count.transpose()?;
        let room = count.or(hosts.as_ref().map(Hostfile::slots));
        // The hosts of a cluster file may not exist, so their names are not looked up.
        let is_here =
            |host: &str| if is_described { host == "localhost" } else { is_this_host(host) };
        let is_elsewhere = |device: &Device| !device.host().is_none_or(is_here);
        if launcher.is_none() && !is_told && room.is_none() && !devices.iter().any(is_elsewhere) {
            return Ok((Method::Threads, None));
        }
        (cluster.hosts, cluster.least) = (hosts.unwrap_or_default(), count.unwrap_or(0));
        (cluster.interface, cluster.is_described) = (interface(cluster.interface)?, is_described);
        Ok((Method::Servers(Box::new(cluster)), room))
    }
}

/// The interface that is `given` or in the environment, if this host has it.
pub fn interface(given: Option<String>) -> Result<Option<String>> {
    let name = given.or_else(|| variable(INTERFACE));
    name.as_deref()
        .map(interface_address)
        .transpose()
        .map_err(|error| Error::Setting(error.to_string()))?;
    Ok(name)
}

/// Whether the network is trusted: as `given`, or else as the environment says.
pub fn trusts_network(given: Option<bool>) -> Result<bool> {
    net::is_trusted(given).map_err(|error| Error::Setting(error.to_string()))
}

/// The hosts that the file at `path` lists.
pub fn read_hostfile(path: &Path) -> Result<Hostfile> {
    let text = read_text(path, "a hostfile", MAX_HOSTFILE_BYTES)?;
    text.parse().map_err(|problem| Error::File { path: path.into(), problem })
}
