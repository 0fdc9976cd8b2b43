//! The memory budget. A device holds all its variables, and one arena that every plan shares.

use std::cmp::Reverse;

use hetr_graph::{Binding, Function, Phase};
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
    /// Compiles and registers a plan. If it is over the budget and recomputing activations brings it
    /// within, the transformer recomputes from then on.
    pub fn compile_within_budget(
        &mut self,
        function: &Function,
        binding: &Binding,
    ) -> Result<Compiled> {
        let compile = |session: &mut Self| {
            let module = session.bind(function, binding)?;
            session.config.compile(&module, &module.hints(), &session.homes)
        };
        let compiled = compile(self)?;
        let Err(refusal) = self.register(&compiled, function) else { return Ok(compiled) };
        let nodes = &compiled.plan.placed.module.nodes;
        let trains = nodes.iter().any(|node| node.origin.phase == Phase::Backward);
        let may_recompute = trains && !self.config.division.recompute;
        let (&Error::OverBudget { needed: before, .. }, true) = (&refusal, may_recompute) else {
            return Err(refusal);
        };
        self.config.division.recompute = true;
        let leaner = compile(self).and_then(|own| self.register(&own, function).map(|()| own));
        self.config.division.recompute = leaner.is_ok();
        leaner.inspect(|_| tracing::info!("recomputing activations to fit the budget")).map_err(
            |error| match error {
                Error::OverBudget { needed, .. } if needed < before => error,
                _ => refusal,
            },
        )
    }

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
