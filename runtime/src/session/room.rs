//! Refusing what this machine cannot hold. The system hands out memory that it does not have, and
//! kills the process that then uses it, so waiting for an allocation to fail is not enough.

use hetr_graph::{Hint, Module};
use hetr_launcher::Method;
use hetr_launcher::nodes::LOCAL;
use hetr_launcher::world::World;
use hetr_passes::Homes;

use super::variables::shards;
use super::{Session, sole_result};
use crate::compile::Compiled;
use crate::config::Config;
use crate::{Device, Result, memory};

impl Session {
    /// Those of `devices` whose memory is this process's, or that of servers beside it.
    fn here(&self, devices: &[Device]) -> Result<Vec<Device>> {
        let mut here = match &self.config.method {
            Method::Threads => devices.into(),
            Method::Ranks(ranks) => vec![ranks.assign(devices)?.swap_remove(crate::rank())],
            Method::Nodes(nodes) => devices
                .iter()
                .filter(|device| nodes.host_of(device) == Ok(LOCAL))
                .cloned()
                .collect(),
            Method::Servers(cluster) if cluster.attach.is_some() => Vec::new(),
            Method::Servers(cluster) => {
                let own = ["localhost".into(), hetr_comm::net::host_name()];
                let all = self.devices.iter().chain(devices).cloned();
                let all = Vec::from_iter(all.collect::<std::collections::BTreeSet<_>>());
                let layout = cluster.layout(&all).into_iter();
                layout.filter(|(host, _)| own.contains(host)).map(|(_, device)| device).collect()
            }
        };
        here.retain(|device| !device.is_accelerator() && devices.contains(device));
        Ok(here)
    }

    /// Checks that `compiled` can be loaded and run beside the variables that the devices hold.
    pub fn check_room(&self, compiled: &Compiled) -> Result<()> {
        let (here, module) = (self.here(&compiled.devices)?, &compiled.plan.placed.module);
        let parts = here.iter().filter_map(|device| compiled.part(device));
        let held = self.homes.iter().filter(|(name, _)| {
            self.resident.contains(*name) && !compiled.homes.contains_key(*name)
        });
        let held = held.flat_map(|(name, home)| {
            let is_here = |member: usize| here.contains(&home.placement.mesh.devices[member]);
            shards(name, home).filter(move |(member, ..)| is_here(*member))
        });
        // Results are joined from the devices' replies, unless the one reply is the result.
        let copies = if sole_result(compiled).is_some() { 1 } else { 2 };
        let results = module.results.iter().map(|&id| copies * module[id].ty.bytes());
        let all = parts.map(|part| part.peak_bytes()).chain(held.map(|(_, slot, _)| slot.bytes));
        let needed = all.chain(results).fold(0, usize::saturating_add);
        let is_servers = matches!(self.config.method, Method::Servers(_));
        let limit = if is_servers { memory::shared_limit() } else { memory::limit() };
        memory::check(module, &here, needed as u64, limit)?;
        self.check_ranks_together(compiled, needed as u64)
    }

    /// Checks that the ranks of this host fit side by side, of which this one needs `own`.
    fn check_ranks_together(&self, compiled: &Compiled, own: u64) -> Result<()> {
        let Method::Ranks(ranks) = &self.config.method else { return Ok(()) };
        let infos = World::join()?.member().rank_infos();
        let placed = ranks.assign(&compiled.devices)?.into_iter().zip(infos);
        let here = placed.filter(|(device, info)| {
            !device.is_accelerator() && info.host == infos[crate::rank()].host
        });
        let (here, limit) =
            (Vec::from_iter(here.map(|(device, _)| device)), memory::shared_limit());
        // If they do not fit, one has more than its share. Only that one compiles the others' parts.
        if own.saturating_mul(here.len() as u64) <= limit {
            return Ok(());
        }
        let parts = compiled.all_parts().iter().filter(|part| here.contains(&part.device));
        let needed = parts.map(|part| part.peak_bytes() as u64).fold(0, u64::saturating_add);
        memory::check(&compiled.plan.placed.module, &here, needed, limit)
    }

    /// Whether all of `devices` share this machine's memory, and `module` as it is needs more.
    pub fn overfills(&self, module: &Module, devices: &[Device]) -> Result<bool> {
        let most =
            module.nodes.iter().fold(0, |sum: usize, node| sum.saturating_add(node.ty.bytes()));
        let is_rank = matches!(self.config.method, Method::Ranks(_));
        if most as u64 <= memory::limit() || is_rank || self.here(devices)?.len() < devices.len() {
            return Ok(false);
        }
        let unhinted = vec![Hint::default(); module.source_ops.len()];
        let alone = Config::default().compile(module, &unhinted, &Homes::new())?;
        Ok(alone.plan.parts.iter().any(|part| part.peak_bytes() as u64 > memory::limit()))
    }
}
