//! Starting anew after the servers have failed.

use hetr_launcher::Method;

use super::Session;
use crate::Device;
use crate::config::Config;

impl Session {
    /// Whether it started its own servers, and `names` are all the variables that they held.
    pub fn can_restart(&self, names: &[String]) -> bool {
        matches!(&self.config.method, Method::Servers(cluster) if cluster.attach.is_none())
            && self.resident.iter().all(|name| names.contains(name))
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
        let Method::Servers(cluster) = &self.config.method else { return None };
        let layout = cluster.layout(&Vec::from_iter(self.devices.iter().cloned()));
        let (host, _) = layout.iter().find(|(_, placed)| placed == device)?;
        let there =
            layout.iter().filter(|(name, _)| name == host).map(|(_, device)| device.clone());
        Some((host.clone(), there.collect()))
    }
}

impl Config {
    /// Goes on without `host`, unless it was the last. A strategy loses the devices that were there
    /// if it can do with the rest; otherwise they crowd onto the other hosts.
    pub fn give_up(&mut self, host: &str, lost: &[Device]) -> bool {
        let Method::Servers(cluster) = &mut self.method else { return false };
        let had_hosts = cluster.hosts.slots() > 0;
        cluster.hosts.remove(|name| name == host);
        cluster.least = 0;
        let is_hopeless = had_hosts && cluster.hosts.slots() == 0;

        let mut division = self.division.clone();
        let mut is_kept = division.devices.iter().map(|device| !lost.contains(device));
        if let Some(shares) =
            division.shares.as_mut().filter(|shares| shares.len() == division.devices.len())
        {
            shares.retain(|_| is_kept.next() == Some(true));
        }
        division.devices.retain(|device| !lost.contains(device));
        if division.check().is_ok() && !division.devices.is_empty() {
            if lost.contains(&self.default_device) {
                self.default_device = division.devices[0].clone();
            }
            cluster.listed.clone_from(&division.devices);
            self.division = division;
        }
        !is_hopeless
    }
}
