//! The memory budget. A device holds all its variables, and one arena that every plan shares.

use std::cmp::Reverse;

use hetr_graph::Function;
use hetr_launcher::Method;

use super::Session;
use super::variables::shards;
use crate::compile::Compiled;
use crate::config::Config;
use crate::{Device, Error, Result};

impl Config {
    /// The bytes that `device` may use.
    pub fn budget(&self, device: &Device) -> Option<u64> {
        let limit = match &self.method {
            Method::Nodes(nodes) => nodes.budget(device, &self.division.devices),
            _ => None,
        };
        let limit = limit.into_iter().chain(self.memory).min();
        self.machine.as_ref().map_or(limit, |machine| machine.budget(device, limit))
    }
}

impl Session {
    /// Counts `compiled`, and the plan that will initialise its variables, unless either is over
    /// the budget.
    pub(super) fn admit(&mut self, compiled: &Compiled, function: &Function) -> Result<()> {
        let budget = |device: &Device| self.config.budget(device);
        if compiled.devices.iter().all(|device| budget(device).is_none()) {
            return Ok(());
        }
        let initialiser = self.initialiser(&compiled.homes, function)?;
        let mut working = self.working.clone();
        for part in initialiser.iter().chain([compiled]).flat_map(Compiled::shown_parts) {
            let (cost, bytes) = (part.cost(), working.entry(part.device.clone()).or_default());
            *bytes = (*bytes).max(cost.peak_bytes - cost.variable_bytes);
        }

        let mut needs = working.clone();
        let new = compiled.homes.iter().filter(|(name, _)| !self.homes.contains_key(*name));
        for (name, home) in self.homes.iter().chain(new) {
            for (member, slot, _) in shards(name, home) {
                *needs.entry(home.placement.mesh.devices[member].clone()).or_default() +=
                    slot.bytes;
            }
        }
        let needs = needs
            .into_iter()
            .filter_map(|(device, needed)| Some((needed as u64, budget(&device)?, device)));
        let over = needs.filter(|(needed, budget, _)| needed > budget);
        if let Some((needed, budget, device)) =
            over.min_by_key(|(needed, budget, _)| Reverse(needed - budget))
        {
            return Err(Error::OverBudget { device, needed, budget });
        }
        self.working = working;
        Ok(())
    }
}
