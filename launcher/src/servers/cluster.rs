//! Where servers run, and how they are started.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;

use hetr_comm::net::host_name;
use hetr_graph::Device;

use crate::rank_mapping::is_same_host;
use crate::{Hostfile, LaunchError};

/// The settings of the MPI launcher.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    /// The `mpirun` to use, if not the usual one.
    pub mpirun: Option<PathBuf>,
    /// Further arguments for it.
    pub arguments: Vec<OsString>,
    /// The `hetr` to use, if not the usual one.
    pub server: Option<PathBuf>,
    /// Where devices go that are not pinned.
    pub hosts: Hostfile,
    /// The network interface between hosts.
    pub interface: Option<String>,
    /// Where to wait for servers that the user starts.
    pub attach: Option<String>,
    /// The fewest servers.
    pub least: usize,
    /// Devices that keep their slots even while they are not in use.
    pub listed: Vec<Device>,
    /// Whether the devices' hosts come from a cluster file, and so may be anyone's or no one's.
    pub is_described: bool,
}

impl Cluster {
    /// Refuses a host of `layout` that has only been described. It looks up no name.
    pub fn check_real(&self, layout: &[(String, Device)]) -> Result<(), LaunchError> {
        let own = ["localhost".into(), host_name()];
        let is_real = |host: &str| {
            self.hosts
                .hosts()
                .chain(own.iter().map(String::as_str))
                .any(|real| is_same_host(real, host))
        };
        let must_be_listed = self.is_described && self.attach.is_none();
        match layout.iter().find(|(host, _)| must_be_listed && !is_real(host)) {
            Some((host, _)) => Err(LaunchError::Start(format!(
                "the cluster file only describes {host}, for planning; to run there, name it in a \
                 hostfile or among the nodes too"
            ))),
            None => Ok(()),
        }
    }

    /// The host and the device of each rank. Those of one host are neighbours.
    pub fn layout(&self, devices: &[Device]) -> Vec<(String, Device)> {
        let spares = (0..).map(Device::cpu).filter(|spare| !devices.contains(spare));
        let mut all: Vec<_> =
            devices.iter().cloned().chain(spares).take(self.least.max(devices.len())).collect();
        let used: HashSet<_> = all.iter().cloned().collect();
        all.extend(self.listed.iter().filter(|device| !used.contains(device)).cloned());
        all.sort();
        let (pinned, free): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|device| device.host().is_some());
        // The hostfile may know the host's user or its full name.
        let listed = |pin: &str| {
            self.hosts.hosts().find(|host| is_same_host(host, pin)).unwrap_or(pin).to_owned()
        };
        let mut layout: Vec<_> =
            self.hosts.deal(free.len()).into_iter().map(String::from).zip(free).collect();
        layout
            .extend(pinned.into_iter().filter_map(|device| Some((listed(device.host()?), device))));
        layout.retain(|(_, device)| used.contains(device));
        let order: Vec<_> = layout.iter().map(|(host, _)| host.clone()).collect();
        layout.sort_by_cached_key(|(host, _)| order.iter().position(|other| other == host));
        layout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_fill_the_slots_unless_they_are_pinned() {
        let cluster =
            Cluster { hosts: "me@a:2\nb".parse().unwrap(), least: 5, ..Cluster::default() };
        let devices = ["cpu:1", "gpu:0@a", "cpu:0@c"].map(|name| name.parse().unwrap());
        let layout =
            cluster.layout(&devices).into_iter().map(|(host, device)| format!("{device} {host}"));
        assert_eq!(
            Vec::from_iter(layout),
            ["cpu:0 me@a", "cpu:1 me@a", "gpu:0@a me@a", "cpu:2 b", "cpu:0@c c"]
        );
    }
}
