//! What devices and the links between them can do.

use hetr_graph::Device;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// One device. Times are in seconds, and rates per second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// Its position in [`Machine::hosts`].
    pub host: usize,
    /// Operations of a large matmul.
    pub flops: f64,
    /// Bytes that a kernel reads and writes.
    pub bandwidth: f64,
    /// What any kernel takes.
    pub overhead: f64,
    /// Its memory in bytes, if that is known.
    pub memory: Option<u64>,
}

/// The way between two devices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// What any message takes.
    pub latency: f64,
    /// Bytes each way.
    pub bandwidth: f64,
    /// A link that is shaped saves up to this many seconds of its bandwidth while it is idle.
    pub burst: f64,
    /// The bandwidth at which it spends them.
    pub peak: f64,
}

/// The links of one host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// Between two of its devices.
    pub within: Link,
    /// To any other host. Its devices share the bandwidth.
    pub network: Link,
}

/// The ways that inputs and results take, if those are not in the devices' own memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    /// The host that it is on, if that has devices.
    pub host: Option<usize>,
    /// To each host. It feeds one device after the other.
    pub feeds: Vec<Link>,
    /// From each host.
    pub fetches: Vec<Link>,
    /// From all other hosts at once.
    pub intake: Link,
}

impl Caller {
    /// One on the first of `hosts`, with no way of its own.
    pub fn on_first(hosts: &[Host]) -> Self {
        let intake = hosts[0].network;
        let far = hosts[1..].iter().map(|host| host.network.and(intake));
        let feeds = Vec::from_iter([Link::FREE].into_iter().chain(far));
        Self { host: Some(0), fetches: feeds.clone(), feeds, intake }
    }

    /// One beside each device, by the link `near`, which gets all results from the others.
    pub fn in_each_rank(hosts: &[Host], near: Link) -> Self {
        let intake = hosts.iter().fold(near, |link, host| link.and(host.network));
        let intake = if hosts.len() > 1 { intake } else { near };
        Self {
            host: None,
            feeds: vec![near; hosts.len()],
            fetches: vec![intake; hosts.len()],
            intake,
        }
    }
}

/// Devices that were measured or described.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The devices.
    pub speeds: IndexMap<Device, Speed>,
    /// Their hosts.
    pub hosts: Vec<Host>,
    /// None if the devices are threads of the caller.
    pub caller: Option<Caller>,
    /// Whether there is a caller beside each device, which feeds it and gets all results.
    pub are_ranks: bool,
    /// Whether a CPU device that is left out leaves its cores to the others of its host.
    pub pools_cores: bool,
    /// Whether it comes from a cluster file.
    pub is_described: bool,
}

impl Machine {
    /// The machine that is left when only `devices` are in use.
    pub fn using(&self, devices: &[Device]) -> Self {
        let mut speeds = self.speeds.clone();
        let used: std::collections::HashSet<_> = devices.iter().collect();
        speeds.retain(|device, _| used.contains(device));
        let cpu_flops = |speeds: &IndexMap<Device, Speed>| {
            let mut totals = vec![0.0; self.hosts.len()];
            let cpus = speeds.iter().filter(|(device, _)| !device.is_accelerator());
            cpus.for_each(|(_, speed)| totals[speed.host] += speed.flops);
            totals
        };
        let (all, kept) = (cpu_flops(&self.speeds), cpu_flops(&speeds));
        for (_, speed) in
            speeds.iter_mut().filter(|(device, _)| self.pools_cores && !device.is_accelerator())
        {
            let gain = all[speed.host] / kept[speed.host];
            (speed.flops, speed.bandwidth) = (speed.flops * gain, speed.bandwidth * gain);
        }
        Self { speeds, ..self.clone() }
    }

    /// The bytes that `device` may use under a `limit` for all.
    pub fn budget(&self, device: &Device, limit: Option<u64>) -> Option<u64> {
        self.speeds.get(device).and_then(|speed| speed.memory).into_iter().chain(limit).min()
    }

    /// Whether its devices are on several hosts.
    pub fn is_spread(&self) -> bool {
        self.speeds.values().any(|speed| speed.host != self.speeds[0].host)
    }

    /// Each host's network as one of its devices gets it, when all of them use it at once.
    pub(super) fn network_shares(&self) -> Vec<Link> {
        let mut counts = vec![0.0f64; self.hosts.len()];
        self.speeds.values().for_each(|speed| counts[speed.host] += 1.0);
        let share = |(host, count): (&Host, f64)| Link {
            bandwidth: host.network.bandwidth / count.max(1.0),
            peak: host.network.peak / count.max(1.0),
            ..host.network
        };
        self.hosts.iter().zip(counts).map(share).collect()
    }
}

impl Link {
    /// One that takes no time.
    pub const FREE: Self = Self::steady(0.0, 1e15);

    /// One that has no bursts.
    pub const fn steady(latency: f64, bandwidth: f64) -> Self {
        Self { latency, bandwidth, burst: 0.0, peak: bandwidth }
    }

    /// The time of `messages` that hold `bytes` together.
    pub fn time(self, messages: f64, bytes: f64) -> f64 {
        messages * self.latency + bytes / self.bandwidth
    }

    /// What is left of two links that a message must both pass.
    pub fn and(self, other: Self) -> Self {
        let slower = if self.bandwidth <= other.bandwidth { self } else { other };
        Self { latency: self.latency.max(other.latency), peak: self.peak.min(other.peak), ..slower }
    }
}

/// How a group of devices lies on its hosts, as one member sees it.
#[derive(Clone, Copy)]
pub(super) struct Group {
    /// The members on this one's host.
    near: f64,
    all: f64,
    hosts: f64,
    within: Link,
    pub network: Link,
}

impl Group {
    /// `shares` are the machine's [`network_shares`](Machine::network_shares).
    pub fn of<'a>(
        members: impl Iterator<Item = &'a Device>,
        own: &Device,
        machine: &Machine,
        shares: &[Link],
    ) -> Self {
        let (mut hosts, own) = (
            Vec::from_iter(members.map(|member| machine.speeds[member].host)),
            machine.speeds[own].host,
        );
        let (all, near) =
            (hosts.len() as f64, hosts.iter().filter(|&&host| host == own).count() as f64);
        hosts.sort_unstable();
        hosts.dedup();
        let network = hosts.iter().fold(shares[own], |link, &host| link.and(shares[host]));
        Self { near, all, hosts: hosts.len() as f64, within: machine.hosts[own].within, network }
    }

    /// The time to reduce-scatter or all-gather a tensor. Each byte reaches a host only once.
    pub fn collective(self, bytes: f64) -> f64 {
        let Self { near, hosts, .. } = self;
        self.within.time(near - 1.0, bytes * (near - 1.0) / near)
            + self.network.time(hosts - 1.0, bytes / near * (hosts - 1.0) / hosts)
    }

    /// The time for each member to send its part of a tensor straight to all others.
    pub fn direct(self, bytes: f64) -> f64 {
        let (near, far) = (self.near - 1.0, self.all - self.near);
        self.within.time(near, bytes * near / self.all)
            + self.network.time(far, bytes * far / self.all)
    }
}
