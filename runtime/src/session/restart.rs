//! Starting anew after servers or nodes have failed.

use hetr_launcher::Method;

use super::Session;
use crate::Device;
use crate::config::Config;

impl Session {
    /// Whether it can start its children again, and `names` are all the variables that they held.
    pub fn can_restart(&self, names: &[String]) -> bool {
        let is_own = match &self.config.method {
            Method::Servers(cluster) => cluster.attach.is_none(),
            method => method.is_remote(),
        };
        is_own && self.resident.iter().all(|name| names.contains(name))
    }

    /// How many nodes it runs on.
    pub fn nodes(&self) -> usize {
        if let Method::Nodes(nodes) = &self.config.method { nodes.surveys().count() } else { 0 }
    }

    /// Forgets the failure, every plan, and the variables that were on the devices.
    pub fn restart(&mut self) {
        let (config, waiting) =
            (std::mem::take(&mut self.config), std::mem::take(&mut self.waiting));
        *self = Self { waiting, generation: self.generation + 1, ..Self::new(config) };
    }

    /// Takes over the job of `other`, if its servers cannot be started again.
    pub fn inherit_servers(&mut self, other: &mut Self) {
        if matches!(&self.config.method, Method::Servers(cluster) if cluster.attach.is_some()) {
            self.job = other.job.take();
        }
    }

    /// The host of `device`, and all devices on it, by the names that the settings use.
    pub fn host_of(&self, device: &Device) -> Option<(String, Vec<Device>)> {
        let devices = Vec::from_iter(self.devices.iter().cloned());
        let layout =
            Vec::from_iter(self.config.method.hosts(&devices).ok()?.into_iter().zip(devices));
        let (host, _) = layout.iter().find(|(_, placed)| placed == device)?;
        let there =
            layout.iter().filter(|(name, _)| name == host).map(|(_, device)| device.clone());
        Some((host.clone(), there.collect()))
    }
}

impl Config {
    /// Goes on without the nodes that no longer answer, or else without the `suspect`, which is a host
    /// and its devices. Returns their names, unless it has lost none or all. A strategy loses their
    /// devices if it can do with the rest; otherwise they crowd onto the other hosts. `auto` chooses
    /// again.
    pub fn give_up(&mut self, suspect: Option<(String, Vec<Device>)>) -> Option<String> {
        let (names, lost) = match &mut self.method {
            Method::Servers(cluster) => {
                let ((host, there), had_hosts) = (suspect?, cluster.hosts.slots() > 0);
                let listed = cluster.layout(&cluster.listed).into_iter();
                let unused = listed.filter(|(name, _)| *name == host).map(|(_, device)| device);
                let lost = Vec::from_iter(unused.chain(there));
                cluster.hosts.remove(|name| name == host);
                cluster.least = 0;
                (!had_hosts || cluster.hosts.slots() > 0).then_some((host, lost))?
            }
            Method::Nodes(nodes) => {
                let names = nodes.give_up(suspect.as_ref().map(|(host, _)| &**host))?.join(" and ");
                let all = self.asked.devices.iter().chain([&self.default_device]);
                (names, all.filter(|device| nodes.has_lost(device)).cloned().collect())
            }
            Method::Threads | Method::Ranks(_) => return None,
        };

        let mut division = self.asked.clone();
        let mut is_kept = division.devices.iter().map(|device| !lost.contains(device));
        if let Some(shares) =
            division.shares.as_mut().filter(|shares| shares.len() == division.devices.len())
        {
            shares.retain(|_| is_kept.next() == Some(true));
        }
        division.devices.retain(|device| !lost.contains(device));
        if division.check().is_ok() && !division.devices.is_empty() {
            let is_first = self.division.devices.first() == Some(&self.default_device);
            if is_first || lost.contains(&self.default_device) {
                self.default_device = division.devices[0].clone();
            }
            if let Method::Servers(cluster) = &mut self.method {
                cluster.listed.clone_from(&division.devices);
            }
            (self.asked, self.division) = (division.clone(), division);
        }
        Some(names)
    }
}
