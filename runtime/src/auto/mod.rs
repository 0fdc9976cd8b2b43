//! Choosing a transformer's strategy, when it compiles its first plan.

mod cache;
mod calibrate;
mod network;
mod page;
pub mod report;

use std::collections::BTreeSet;
use std::sync::Arc;

use hetr_graph::{Binding, Function, Module};
use hetr_launcher::Method;
use hetr_launcher::nodes::LOCAL;
use hetr_passes::auto::{Machine, Problem, Trial, search};
use hetr_passes::compress;

use crate::compile::capabilities;
use crate::config::Config;
use crate::progress::Task;
use crate::session::Session;
use crate::{Device, Error, Result, Split};

/// What a server or a rank takes besides its plan, at most.
const PROCESS_BYTES: u64 = 36 << 20;

impl Config {
    /// The strategy in a few words.
    pub fn strategy(&self) -> String {
        let recomputed = if self.division.recompute { ", recomputed" } else { "" };
        match (self.has_hints, self.division.devices.is_empty()) {
            (true, true) => format!("as hinted{recomputed}"),
            (true, false) => format!("as hinted, and any other ops by {}", self.division),
            (false, true) => format!("{} alone{recomputed}", self.default_device),
            (false, false) => self.division.to_string(),
        }
    }

    /// The placement file that gives the same plans without a search.
    pub fn pinned(&self) -> String {
        let (file, mut division) =
            (self.placement.as_ref().map(|(_, file)| file), self.division.clone());
        if let Some(file) =
            file.filter(|file| file.strategy.is_some() || division.devices.is_empty())
        {
            return file.text.clone();
        } else if division.devices.is_empty() {
            division.devices.push(self.default_device.clone());
        }
        // Without those that were left out, a hostfile would deal the devices to other hosts.
        if let Method::Servers(cluster) = &self.method
            && cluster.listed.len() > division.devices.len()
            && cluster.attach.is_none()
            && !self.has_hints
            && let Ok(hosts) = self.method.hosts(&division.devices)
        {
            for (device, host) in
                division.devices.iter_mut().zip(hosts).filter(|(_, host)| host != "localhost")
            {
                *device = device.clone().on(&host).unwrap_or(device.clone());
            }
        }
        format!("{}\n{}", file.map_or("version = 1\n", |file| &file.text), division.to_toml())
    }
}

impl Session {
    /// The module for `binding`, with all hints written in.
    pub fn bind(&mut self, function: &Function, binding: &Binding) -> Result<Module> {
        let mut module = self.config.bind(function, binding, &self.homes)?;
        self.config.has_hints =
            module.source_ops.iter().any(|source_op| source_op.hint.devices.is_some());
        if self.config.division.split.is_auto() {
            self.choose(&module)?;
        } else if self.config.may_search && !self.config.has_hints {
            self.fit_alone(&module)?;
        }
        self.config.may_search = false;
        self.config.division.write_hints(&mut module, &self.homes)?;
        self.config.compress.into_iter().for_each(|codec| compress(&mut module, codec));
        Ok(module)
    }

    /// Gives one device the search that several get, if `module` as it is would be over its budget.
    fn fit_alone(&mut self, module: &Module) -> Result<()> {
        let (given, device) = (self.config.division.clone(), self.config.default_device.clone());
        let Some(budget) = self.config.budget(&device) else { return Ok(()) };
        let mut plain = module.clone();
        given.write_hints(&mut plain, &self.homes)?;
        let plain = self.config.compile(&plain, &plain.hints(), &self.homes)?;
        if plain.shown_parts().iter().all(|part| part.peak_bytes() as u64 <= budget) {
            return Ok(());
        }
        self.config.division.split = Split::AUTO;
        self.config.division.devices = vec![given.devices.first().cloned().unwrap_or(device)];
        self.choose(module).map_err(|error| {
            self.config.division = given;
            match error {
                Error::NothingFits { device, needed, budget, .. } => {
                    Error::OverBudget { device, needed, budget }
                }
                other => other,
            }
        })
    }

    fn choose(&mut self, module: &Module) -> Result<()> {
        let _task = Task::start("choosing a placement");
        let (given, hints) = (self.config.division.clone(), module.hints());
        let hinted = hints.iter().flat_map(|hint| &hint.devices).flat_map(|group| group.iter());
        let all = given.devices.iter().chain(&given.offload).chain(hinted).chain(&self.devices);
        let mut all: BTreeSet<_> = all.cloned().collect();
        all.extend(hetr_passes::stand_ins(
            module,
            &Vec::from_iter(all.iter().cloned()),
            &crate::compile::of_kind,
        ));
        let listed = Vec::from_iter(all.iter().cloned());
        listed.iter().try_for_each(|device| capabilities(device).map(drop))?;
        // Measuring takes a second, and what will most likely be refused should not wait for that.
        let machine = match self.config.machine.is_none() && self.overfills(module, &listed)? {
            true => Arc::new(calibrate::guess(&listed)),
            false => self.machine(all)?,
        };
        let within = |memory| {
            search(&Problem {
                module,
                homes: &self.homes,
                machine: &machine,
                given: &given,
                memory,
                overlap: self.config.overlap,
                sends_weights: self.nodes() > 0,
                capabilities: &crate::compile::of_kind,
            })
            .map_err(Error::Internal)
        };
        // Where a device is a process, a plan that leaves room for the rest of that comes first.
        let is_process = matches!(self.config.method, Method::Servers(_) | Method::Ranks(_));
        let ample = self.config.memory.filter(|&bytes| is_process && bytes > 2 * PROCESS_BYTES);
        let roomy = ample.map(|bytes| within(Some(bytes - PROCESS_BYTES))).transpose()?;
        let trials = roomy
            .filter(|trials| trials[0].fits())
            .map_or_else(|| within(self.config.memory), Ok)?;
        let best = &trials[0];
        if let Trial { fullest: (device, needed), budget: Some(budget), division, .. } = best
            && !best.fits()
        {
            return Err(Error::NothingFits {
                smallest: division.to_string(),
                device: device.clone(),
                needed: *needed,
                budget: *budget,
            });
        }
        tracing::info!(choice = %best.division, seconds = best.time, "chose a placement");
        if self.config.default_device == given.devices[0] {
            self.config.default_device = best.division.devices[0].clone();
        }
        self.config.division = best.division.clone();
        self.config.trials = trials.into();
        Ok(())
    }

    /// What `devices` can do: as the cluster file says, or as they were measured.
    pub fn machine(&mut self, devices: BTreeSet<Device>) -> Result<Arc<Machine>> {
        let known = self.config.machine.clone();
        match known.as_ref().map(|machine| {
            (machine, devices.iter().find(|device| !machine.speeds.contains_key(*device)))
        }) {
            Some((machine, None)) => return Ok(machine.clone()),
            Some((machine, Some(absent))) if machine.is_described => {
                let first = machine
                    .speeds
                    .get_index(0)
                    .map(|(device, _)| device.to_string())
                    .unwrap_or_default();
                return Err(Error::Setting(format!(
                    "the cluster file has no {absent}; its devices have names such as {first}"
                )));
            }
            _ => {}
        }
        let devices = Vec::from_iter(devices);
        let (hosts, key) =
            (self.config.method.hosts(&devices)?, format!("{devices:?} {:?}", self.config.options));
        let (method, gpus) = (self.config.method.name(), std::env::var_os("CUDA_VISIBLE_DEVICES"));
        let kinds = devices.iter().map(Device::kind).chain([Device::default().kind()]);
        let found =
            Vec::from_iter(BTreeSet::from_iter(kinds).into_iter().flat_map(hetr_backends::probe));
        let mut key =
            format!("{key} {hosts:?} {method} {} {gpus:?} {found:?}", self.config.precision);
        if let Method::Nodes(nodes) = &self.config.method {
            let others = nodes.surveys().filter(|(name, _)| *name != LOCAL);
            key.extend(others.map(|(_, survey)| format!(" {:x}", survey.instance)));
        }
        let may_be_cached = !self.config.measures_afresh;
        let cached = || Ok(may_be_cached.then(|| cache::read(&key)).flatten());
        let mut machine = match self.on_first_rank("looking for a calibration", cached)? {
            Some(machine) => machine,
            None => calibrate::measure(self, &devices, &hosts)
                .inspect(|machine| cache::write(&key, machine))?,
        };
        // Free memory changes too fast to be cached.
        if let Method::Nodes(nodes) = &self.config.method {
            for (device, speed) in &mut machine.speeds {
                speed.memory = nodes.budget(device, &devices).or(speed.memory);
            }
        }
        Ok(self.config.machine.insert(Arc::new(machine)).clone())
    }
}
